#include "commands/commands.h"
#include "core/options.h"
#include <string.h>

/* One line of running text. */
static void print_roff(const char *text, size_t length)
{
    fputs("\\&", stdout);
    for (size_t i = 0; i < length && text[i]; i++) {
        if (text[i] == '\\' || text[i] == '-' || text[i] == '\'')
            fputs(text[i] == '\\' ? "\\e" : text[i] == '-' ? "\\-" : "\\(aq", stdout);
        else
            putchar(text[i]);
    }
    putchar('\n');
}

static void print_item(const char *bold, const char *italic, const char *text)
{
    fputs(".TP\n.B ", stdout);
    char tag[128];
    snprintf(tag, sizeof tag, "%s%s%s", bold, *italic ? " " : "", italic);
    print_roff(tag, sizeof tag);
    print_roff(text, SIZE_MAX);
}

/* An indented line is an example. */
static void print_details(const char *text)
{
    for (size_t length; *text; text += length + (text[length] != '\0')) {
        length = strcspn(text, "\n");
        fputs(!length ? ".PP\n" : *text == ' ' ? ".nf\n" : "", stdout);
        if (length)
            print_roff(text, length);
        fputs(*text == ' ' ? ".fi\n" : "", stdout);
    }
}

static void print_command(const command *cmd)
{
    char text[256];
    printf(".SS devpool %s%s%s\n", cmd->name, cmd->operands ? " " : "",
           cmd->operands ? cmd->operands : "");
    snprintf(text, sizeof text, "%s.", cmd->summary);
    print_roff(text, sizeof text);
    print_details(cmd->details ? cmd->details : "");
    for (const flag *f = cmd->flags; f && f < cmd->flags + cmd->flag_count; f++) {
        snprintf(text, sizeof text, f->implied ? "--%s[=%s]" : "--%s", f->name, f->value);
        print_item(text, f->value && !f->implied ? f->value : "", f->help);
    }
}

static int run(const arguments *args)
{
    (void)args;
    printf(".TH DEVPOOL 1 \"\" \"devpool %s\" \"User Commands\"\n"
           ".SH NAME\ndevpool \\- watch, limit and replay a pooled GPU memory allocator\n"
           ".SH SYNOPSIS\n.B devpool\n.I COMMAND\n.RI [ OPTIONS ]\n.SH COMMANDS\n",
           devpool_version());
    for (const command *const *cmd = commands; *cmd; cmd++)
        print_command(*cmd);
    puts(".SH ENVIRONMENT\nEvery program that uses the library reads these.");
    for (int id = 0; id < DP_OPTION_COUNT; id++) {
        const dp_option *option = dp_option_get(id);
        char text[512];
        snprintf(text, sizeof text, "%s Takes: %s. Default: %s.", option->help, option->takes,
                 option->fallback);
        print_item(option->name, "", text);
    }
    print_item("NO_COLOR", "", "Turns the command's colours off.");
    puts(".SH EXIT STATUS\nOnce its program has started, devpool run has that program's.");
    print_item("0", "", "Success.");
    print_item("1", "", "Memory ran out, or no plan fits.");
    print_item("2", "", "Bad usage or input.");
    print_item("3", "", "Any other failure.");
    return EXIT_OK;
}

const command manual_command = {
    .name = "manual",
    .summary = "Print the man page's source",
    .details = "'make install' installs it. Otherwise:\n\n  devpool manual | man -l -",
    .run = run,
};
