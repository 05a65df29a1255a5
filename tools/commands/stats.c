#include "cli/message.h"
#include "commands/commands.h"
#include "service/census.h"
#include "service/prometheus.h"
#include "service/tables.h"
#include <signal.h>

enum {
    BUCKETS,
    JSON,
    PROMETHEUS,
    OUTPUT,
    INTERVAL,
    FLAG_COUNT
};

static const flag flags[] = {
    [BUCKETS] = {"buckets", NULL, "add each size bucket to the tables, as a PID does", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
    [PROMETHEUS] = {"prometheus", NULL, "print metrics in Prometheus's text format", NULL},
    [OUTPUT] = {"output", "FILE", "write the JSON or metrics to FILE, replacing it atomically",
                NULL},
    [INTERVAL] = {"interval", "TIME", "rewrite FILE this often, until stopped: 15s, 1m", NULL},
};

typedef struct job {
    const arguments *args;
    json_t *report;
} job;

static devpool_status print(FILE *to, const void *arg)
{
    const job *j = arg;
    if (j->args->flags[PROMETHEUS])
        prometheus_print(j->report, to);
    else if (j->args->flags[JSON])
        json_write(j->report, 2, to);
    else
        tables_print(j->report, j->args->flags[BUCKETS] || j->args->operand_count, to);
    return DEVPOOL_OK;
}

static devpool_status show(const arguments *args)
{
    job j = {.args = args};
    DP_TRY(census_take(args->operand_count ? args->operands[0] : NULL, &j.report));
    devpool_status status =
        write_result(args->flags[OUTPUT] ? args->flags[OUTPUT] : "-", print, &j);
    json_decref(j.report);
    return status;
}

/* Signals are taken only between rounds, so no half-written file is left behind. After the first
 * round, a failure to write may pass, as a full disk does. */
static devpool_status keep_showing(const arguments *args, uint64_t interval_ms)
{
    struct timespec interval = {(time_t)(interval_ms / 1000), (long)(interval_ms % 1000) * 1000000};
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGTERM);
    sigprocmask(SIG_BLOCK, &ending, NULL);
    DP_TRY(show(args));
    while (sigtimedwait(&ending, NULL, &interval) < 0) {
        devpool_status status = show(args);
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
    if (args->flags[JSON] && args->flags[PROMETHEUS])
        return usage_error(args->command, "give --json or --prometheus, not both");
    if (args->flags[OUTPUT] && !args->flags[JSON] && !args->flags[PROMETHEUS])
        return usage_error(args->command, "--output needs --json or --prometheus");
    if (args->flags[INTERVAL] && !args->flags[OUTPUT])
        return usage_error(args->command,
                           "--interval needs --output; 'devpool top' is the live view");
    if (!flag_time(args, INTERVAL, 50, &interval_ms))
        return EXIT_USAGE;
    devpool_status status = interval_ms ? keep_showing(args, interval_ms) : show(args);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command stats_command = {
    .name = "stats",
    .summary = "Show what each running process and group holds",
    .details = "Lists the user's own processes, or every user's for root. For node_exporter:\n\n"
               "  devpool stats --prometheus --output DIR/devpool.prom --interval 15s",
    .operands = "[PID]",
    .max_operands = 1,
    .takes_pid = true,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
