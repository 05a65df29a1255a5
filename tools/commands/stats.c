#include "cli/message.h"
#include "commands/commands.h"
#include "service/census.h"
#include "service/prometheus.h"
#include "service/tables.h"
#include "view/view.h"
#include <signal.h>

enum {
    BUCKETS = VIEW_FLAG_COUNT,
    JSON,
    PROMETHEUS,
    OUTPUT,
    INTERVAL,
    FLAG_COUNT
};

static const flag flags[] = {
    VIEW_FLAGS,
    [BUCKETS] = {"buckets", NULL, "add each size bucket to the tables, as a PID does", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
    [PROMETHEUS] = {"prometheus", NULL, "print metrics in Prometheus's text format", NULL},
    [OUTPUT] = {"output", "FILE", "write the JSON or metrics to FILE, replacing it atomically",
                NULL},
    [INTERVAL] = {"interval", "TIME", "rewrite FILE this often, until stopped: 15s, 1m", NULL},
};

typedef struct job {
    const arguments *args;
    selection selection;
    json_t *report;
} job;

static devpool_status print_metrics(FILE *to, const void *arg)
{
    prometheus_print(((const job *)arg)->report, to);
    return DEVPOOL_OK;
}

static devpool_status print_view(FILE *to, const void *arg)
{
    const job *j = arg;
    json_t *shown = selection_apply(&j->selection, j->report);
    if (j->args->flags[JSON]) {
        json_object_del(shown, "rows");
        json_object_del(shown, "filtered");
        json_write(shown, 2, to);
    } else {
        bool buckets = j->args->flags[BUCKETS] || j->args->operand_count;
        tables_print(shown, &(table_style){.buckets = buckets}, to);
    }
    json_decref(shown);
    return DEVPOOL_OK;
}

/* The metrics are devpool's alone, so they need no NVML. */
static devpool_status show(job *j)
{
    const char *target = j->args->operand_count ? j->args->operands[0] : NULL;
    const char *output = j->args->flags[OUTPUT] ? j->args->flags[OUTPUT] : "-";
    bool metrics = j->args->flags[PROMETHEUS];
    DP_TRY(metrics ? census_take(target, &j->report) : view_take(target, &j->report));
    devpool_status status = write_result(output, metrics ? print_metrics : print_view, j);
    json_decref(j->report);
    return status;
}

/* Signals are taken only between rounds, so no half-written file is left behind. After the first
 * round, a failure to write may pass, as a full disk does. */
static devpool_status keep_showing(job *j, uint64_t interval_ms)
{
    struct timespec interval = {(time_t)(interval_ms / 1000), (long)(interval_ms % 1000) * 1000000};
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    sigprocmask(SIG_BLOCK, &ending, NULL);
    DP_TRY(show(j));
    while (sigtimedwait(&ending, NULL, &interval) < 0) {
        devpool_status status = show(j);
        if (status != DEVPOOL_ERROR_SYSTEM)
            DP_TRY(status);
        else
            message("warning: %s", devpool_last_error());
    }
    return DEVPOOL_OK;
}

static int run(const arguments *args)
{
    uint64_t interval_ms = 0;
    job j = {.args = args, .selection.sort = BY_PID};
    for (int i = 0; i < VIEW_FLAG_COUNT; i++)
        if (args->flags[i] && args->flags[PROMETHEUS])
            return usage_error(args->command, "--prometheus takes no --%s; select by label",
                               flags[i].name);
    if (args->flags[JSON] && args->flags[PROMETHEUS])
        return usage_error(args->command, "give --json or --prometheus, not both");
    if (args->flags[OUTPUT] && !args->flags[JSON] && !args->flags[PROMETHEUS])
        return usage_error(args->command, "--output needs --json or --prometheus");
    if (args->flags[INTERVAL] && !args->flags[OUTPUT])
        return usage_error(args->command,
                           "--interval needs --output; 'devpool top' is the live view");
    if (!view_read_flags(args, &j.selection) || !flag_time(args, INTERVAL, 50, &interval_ms))
        return EXIT_USAGE;
    devpool_status status = interval_ms ? keep_showing(&j, interval_ms) : show(&j);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command stats_command = {
    .name = "stats",
    .summary = "Show what each GPU, process and group holds",
    .details =
        "Lists every process on the GPUs. Those that use devpool have more figures, if they\n"
        "are your own, or if you are root. For node_exporter:\n\n"
        "  devpool stats --prometheus --output DIR/devpool.prom --interval 15s",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
