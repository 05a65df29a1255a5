#include "cli/message.h"
#include "commands/commands.h"
#include "report/of_plan.h"
#include "report/write.h"
#include "snapshot/source.h"
#include <stdlib.h>
#include <string.h>

enum {
    OUTPUT,
    LIMIT,
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {
    [OUTPUT] = {"output", "FILE", "the page, or - (default: the input's name with .html)", NULL},
    [LIMIT] = {"limit", "SIZE", "replay a trace under this limit, or hold a plan to it", NULL},
    [JSON] = {"json", NULL, "print the page's data as one JSON object instead", NULL},
};

static devpool_status print_json(FILE *to, const void *model)
{
    json_write(model, 0, to);
    return DEVPOOL_OK;
}

/* "runs/job.csv.xz" gives "job.html". */
static void name_after(const char *input, char *name, size_t capacity)
{
    static const char *const endings[] = {".xz", ".gz", ".csv", ".json"};
    const char *slash = strrchr(input, '/'), *base = slash ? slash + 1 : input;
    size_t length = strlen(base);
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        size_t size = strlen(endings[i]);
        if (length > size && strncmp(base + length - size, endings[i], size) == 0)
            length -= size;
    }
    snprintf(name, capacity, "%.*s.html", (int)length, strcmp(input, "-") == 0 ? "report" : base);
}

static devpool_status add_snapshot(json_t *model, const char *operand)
{
    snapshot s;
    DP_TRY(snapshot_source_read(operand, &s));
    model_of_snapshot(model, &s);
    snapshot_destroy(&s);
    return DEVPOOL_OK;
}

static int run(const arguments *args)
{
    const char *path = args->operands[0], *output = args->flags[OUTPUT];
    char name[512];
    dp_size limit = {0};
    bool is_snapshot = snapshot_source_is_process(path) || snapshot_is_likely(path);
    bool is_plan = !is_snapshot && plan_file_is_likely(path);
    const char *problem = args->flags[LIMIT] ? dp_size_parse(args->flags[LIMIT], &limit) : NULL;
    if (is_plan && limit.percent > 0)
        problem = "a plan has no device to take a share of";
    if (problem || (args->flags[LIMIT] && is_snapshot))
        return usage_error(args->command, "--limit '%s': %s", args->flags[LIMIT],
                           problem ? problem : "a snapshot has its own limit");
    name_after(path, name, sizeof name);
    if (!output)
        output = args->flags[JSON] ? "-" : name;
    if (is_same_file(path, output))
        return usage_error(args->command, "--output would replace the input");

    json_t *model = model_new(path);
    devpool_status status = is_snapshot ? add_snapshot(model, path)
                            : is_plan
                                ? model_of_plan(model, path, limit.bytes)
                                : model_of_trace(model, path, args->flags[LIMIT] ? &limit : NULL);
    progress_clear();
    if (status == DEVPOOL_OK)
        status = write_result(output, args->flags[JSON] ? print_json : report_print_page, model);
    json_decref(model);
    if (status == DEVPOOL_OK && output == name)
        message("wrote %s", name);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command report_command = {
    .name = "report",
    .summary = "Draw a trace, a snapshot, a process or a plan as one HTML page",
    .details = "The page shows memory over time, a map of the addresses and the largest owners,\n"
               "and needs no network. A trace is replayed on a simulated card.",
    .operands = "FILE|PID",
    .min_operands = 1,
    .max_operands = 1,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
