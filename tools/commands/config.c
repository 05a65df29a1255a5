#include "cli/json.h"
#include "cli/message.h"
#include "commands/commands.h"
#include "ctx/device/device.h"
#include <string.h>

enum {
    JSON,
    MARKDOWN,
    FLAG_COUNT
};

static const flag flags[] = {
    [JSON] = {"json", NULL, "print one JSON object", NULL},
    [MARKDOWN] = {"markdown", NULL, "print the reference table: defaults and meanings", NULL},
};

#define MAX_ROWS (DP_OPTION_COUNT + 2 * DP_MAX_GPUS)

/* Every option, with each card's limit that is set after the row that stands for them all. */
static size_t collect(dp_option rows[MAX_ROWS])
{
    size_t count = 0;
    for (int id = 0; id < DP_OPTION_COUNT; id++) {
        rows[count++] = *dp_option_get(id);
        for (int gpu = 0; gpu < DP_MAX_GPUS; gpu++) {
            const dp_option *option = dp_option_numbered(id, gpu);
            if (option)
                rows[count++] = *option;
        }
    }
    return count;
}

static const char *source_of(const dp_option *option)
{
    if (!option->source)
        return "default";
    return strcmp(option->source, option->name) == 0 ? "environment" : option->source;
}

static void print_table(const dp_option *rows, size_t count)
{
    int width = 0;
    for (size_t i = 0; i < count; i++)
        width = (int)dp_max((size_t)width, strlen(rows[i].name));
    printf("%-*s  %-12s  %s\n", width, "VARIABLE", "VALUE", "SOURCE");
    for (const dp_option *row = rows; row < rows + count; row++) {
        printf("%-*s  %-12s  %s", width, row->name, printable(row->text).text, source_of(row));
        if (row->error)
            printf(" (cannot be read: %s)", printable(row->error).text);
        putchar('\n');
    }
    printf("\ncpu allocator: %s\n", dp_cpu_allocator_name());
}

static void print_json(const dp_option *rows, size_t count)
{
    json_t *report = json_report();
    json_t *options = json_array();
    for (const dp_option *row = rows; row < rows + count; row++) {
        json_t *option = json_object();
        json_put(option, "name", json_text(row->name));
        json_put(option, "value", json_text(row->text));
        json_put(option, "source", json_text(source_of(row)));
        json_put(option, "default", json_text(row->fallback));
        json_put(option, "takes", json_text(row->takes));
        json_put(option, "help", json_text(row->help));
        json_put(option, "error", json_text(row->error));
        json_array_append_new(options, option);
    }
    json_put(report, "version", json_text(devpool_version()));
    json_put(report, "cpu_allocator", json_text(dp_cpu_allocator_name()));
    json_put(report, "options", options);
    json_print(report, 2);
}

static void print_cell(const char *text)
{
    putchar(' ');
    for (; *text; text++) {
        if (strchr("|<*", *text))
            putchar('\\');
        putchar(*text);
    }
    fputs(" |", stdout);
}

static void print_markdown(void)
{
    puts("| Variable | Takes | Default | Meaning |\n|---|---|---|---|");
    for (int id = 0; id < DP_OPTION_COUNT; id++) {
        const dp_option *option = dp_option_get(id);
        printf("| `%s` |", option->name);
        print_cell(option->takes);
        print_cell(option->fallback);
        print_cell(option->help);
        putchar('\n');
    }
}

static int run(const arguments *args)
{
    if (args->flags[JSON] && args->flags[MARKDOWN])
        return usage_error(args->command, "give --json or --markdown, not both");
    if (args->flags[MARKDOWN]) {
        print_markdown();
        return EXIT_OK;
    }

    /* The table is most wanted when a value is bad, so it is printed either way. */
    dp_option rows[MAX_ROWS];
    size_t count = collect(rows);
    if (args->flags[JSON])
        print_json(rows, count);
    else
        print_table(rows, count);
    devpool_status status = dp_options_check();
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command config_command = {
    .name = "config",
    .summary = "Show every option, its value and where that came from",
    .details = "Exits with 2 if a value cannot be read.",
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
