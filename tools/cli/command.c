#include "cli/command.h"
#include "cli/message.h"
#include "core/size.h"
#include "core/text.h"
#include "io/number.h"
#include <assert.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

/* getopt's code for the first flag, clear of every character. */
#define FIRST_FLAG 256

void command_help(const command *cmd, FILE *to)
{
    fprintf(to, "Usage: devpool %s [OPTIONS]%s%s\n\n%s.\n", cmd->name, cmd->operands ? " " : "",
            cmd->operands ? cmd->operands : "", cmd->summary);
    if (cmd->details)
        fprintf(to, "\n%s\n", cmd->details);
    fputs("\nOptions:\n", to);
    for (const flag *f = cmd->flags; f < cmd->flags + cmd->flag_count; f++) {
        char form[64];
        if (f->implied)
            snprintf(form, sizeof form, "--%s[=%s]", f->name, f->value);
        else
            snprintf(form, sizeof form, "--%s %s", f->name, f->value ? f->value : "");
        fprintf(to, "  %-23s%s\n", form, f->help);
    }
    fprintf(to, "  %-23s%s\n", "-h, --help", "show this help");
}

void command_complain(const command *cmd, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vmessage(format, values);
    va_end(values);
    fprintf(stderr, "Try 'devpool%s%s --help'.\n", cmd ? " " : "", cmd ? cmd->name : "");
}

static int bad_flag(const command *cmd, int code, const char *word)
{
    if (optopt >= FIRST_FLAG) {
        const flag *f = &cmd->flags[optopt - FIRST_FLAG];
        if (code == ':')
            return usage_error(cmd, "--%s needs a value: %s", f->name, f->value);
        return usage_error(cmd, "--%s takes no value", f->name);
    }
    if (optopt && optopt != 'h')
        return usage_error(cmd, "unknown option '-%c'", optopt);
    return usage_error(cmd, "unknown option '%s'", word);
}

/* getopt takes abbreviations, and a script that used one would break when a flag is added. */
static bool is_spelt_out(const char *word, const char *name)
{
    return strncmp(word + 2, name, strlen(name)) == 0;
}

int command_main(const command *cmd, int argc, char **argv)
{
    assert(cmd->flag_count <= MAX_FLAGS);
    struct option options[MAX_FLAGS + 2] = {[0] = {"help", no_argument, NULL, 'h'}};
    for (int i = 0; i < cmd->flag_count; i++) {
        const flag *f = &cmd->flags[i];
        int takes = f->implied ? optional_argument : f->value ? required_argument : no_argument;
        options[i + 1] = (struct option){f->name, takes, NULL, FIRST_FLAG + i};
    }

    arguments args = {.command = cmd};
    const char *letters = cmd->takes_program ? "+:h" : ":h";
    for (int code; (code = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (code == 'h') {
            command_help(cmd, stdout);
            return EXIT_OK;
        }
        if (code < FIRST_FLAG)
            return bad_flag(cmd, code, argv[optind - 1]);
        const flag *f = &cmd->flags[code - FIRST_FLAG];
        const char *word = argv[optind - (optarg == argv[optind - 1] ? 2 : 1)];
        if (!is_spelt_out(word, f->name))
            return usage_error(cmd, "unknown option '%s'; did you mean --%s?", word, f->name);
        args.flags[code - FIRST_FLAG] = optarg ? optarg : f->implied ? f->implied : "";
    }

    args.operands = argv + optind;
    args.operand_count = argc - optind;
    if (args.operand_count < cmd->min_operands)
        return usage_error(cmd, "%s needs %s", cmd->name, cmd->operands);
    if (args.operand_count > cmd->max_operands)
        return usage_error(cmd, "unexpected argument '%s'", args.operands[cmd->max_operands]);
    return cmd->run(&args);
}

bool flag_number(const arguments *args, int index, uint64_t min, uint64_t max, uint64_t *value)
{
    const char *text = args->flags[index];
    uint64_t number;
    if (!text)
        return true;
    if (!parse_decimal(text, strlen(text), &number) || number < min || number > max) {
        command_complain(args->command,
                         "--%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not '%s'",
                         args->command->flags[index].name, min, max, text);
        return false;
    }
    *value = number;
    return true;
}

bool flag_time(const arguments *args, int index, uint64_t min, uint64_t *milliseconds)
{
    const char *text = args->flags[index];
    char clean[32] = "";
    if (!text)
        return true;
    dp_text_clean(text, clean, sizeof clean);
    const char *problem = dp_duration_parse(clean, milliseconds);
    if (!problem && *milliseconds >= min)
        return true;
    command_complain(args->command, "--%s '%s': %s", args->command->flags[index].name, text,
                     problem ? problem : "it is too short");
    return false;
}

bool flag_overflow(const arguments *args, int index)
{
    const char *text = args->flags[index], *name = args->command->flags[index].name;
    char clean[32] = "";
    dp_size size = {0};
    if (!text)
        return true;
    dp_text_clean(text, clean, sizeof clean);
    if (!strcmp(clean, "off") || !strcmp(clean, "none") || !strcmp(clean, "0"))
        return true;
    const char *problem = dp_size_parse(text, &size);
    /* The words for no limit would turn it off, which is the opposite of what they say. */
    if (!problem && !size.bytes && !(size.percent > 0))
        problem = "it takes a size, a percentage of the host's memory, or off";
    if (problem)
        command_complain(args->command, "--%s '%s': %s", name, text, problem);
    else if (size.bytes && size.bytes < DP_MIB)
        message("warning: --%s %s is less than a page. A size with no unit is in bytes", name,
                text);
    return !problem;
}

devpool_status write_result(const char *path, dp_printer *print, const void *arg)
{
    return strcmp(path, "-") == 0 ? print(stdout, arg) : dp_output_write(path, print, arg);
}

int command_failed(devpool_status status)
{
    message("%s", devpool_last_error());
    switch (status) {
    case DEVPOOL_ERROR_OUT_OF_MEMORY:
        return EXIT_NO_MEMORY;
    case DEVPOOL_ERROR_INVALID:
    case DEVPOOL_ERROR_CONFIG:
    case DEVPOOL_ERROR_NO_DEVICE:
    case DEVPOOL_ERROR_UNSUPPORTED:
        return EXIT_USAGE;
    default:
        return EXIT_FAULT;
    }
}
