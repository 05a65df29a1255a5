#include "cli/message.h"
#include "commands/commands.h"
#include "replay/search.h"
#include "replay/summary.h"
#include "run/environment.h"
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum {
    DEVICE,
    LIMIT,
    OVERFLOW,
    FIND_LIMIT,
    REPEAT,
    VERIFY,
    BUSY,
    STREAMS,
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {
    [DEVICE] = {"device", "DEVICE", "gpu:N, sim:N, cpu or pinned (default: gpu:0)", NULL},
    [LIMIT] = {"limit", "SIZE", "the device's limit: 8G, 512MiB, 50%, bytes or none", NULL},
    [OVERFLOW] = {"overflow", "SIZE", "put up to SIZE in host memory rather than run out", NULL},
    [FIND_LIMIT] = {"find-limit", NULL, "find the tightest limit that works, up to --limit", NULL},
    [REPEAT] = {"repeat", "N", "make N passes on one pool (default: 1; 10 to find a limit)", NULL},
    [VERIFY] = {"verify", NULL, "fill each block, and check it before its free", NULL},
    [BUSY] = {"busy", "MICROSECONDS", "run a kernel after each allocation (default: 50)", "50"},
    [STREAMS] = {"streams", "bound|raw", "how the pool gets the streams (default: bound)", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
};

#define MAX_BUSY_US 1000000

static int read_flags(const arguments *args, replay_options *options, dp_size *limit)
{
    uint64_t passes = 1;
    uint64_t busy_us = 0;
    if (!flag_number(args, REPEAT, 1, REPLAY_MAX_PASSES, &passes) ||
        !flag_number(args, BUSY, 0, MAX_BUSY_US, &busy_us))
        return EXIT_USAGE;
    options->passes = passes;
    options->busy_ns = busy_us * 1000;
    options->verify = args->flags[VERIFY];

    const char *streams = args->flags[STREAMS] ? args->flags[STREAMS] : "bound";
    options->raw_streams = strcmp(streams, "raw") == 0;
    if (!options->raw_streams && strcmp(streams, "bound") != 0)
        return usage_error(args->command, "--streams takes bound or raw, not '%s'", streams);

    options->sets_limit = args->flags[LIMIT];
    const char *problem = options->sets_limit ? dp_size_parse(args->flags[LIMIT], limit) : NULL;
    if (problem)
        return usage_error(args->command, "--limit '%s': %s", args->flags[LIMIT], problem);
    if (args->flags[OVERFLOW] && args->flags[FIND_LIMIT])
        return usage_error(args->command,
                           "--find-limit finds what fits on the card, so it takes no --overflow");
    return flag_overflow(args, OVERFLOW) ? EXIT_OK : EXIT_USAGE;
}

static devpool_status open_device(const char *name, dp_device **device, size_t *total_bytes)
{
    devpool_status status = dp_device_get(name ? name : "gpu:0", device);
    if (status == DEVPOOL_ERROR_NO_DEVICE && !name)
        return dp_fail(status, "%s. Without a GPU, give --device sim:0 or --device cpu",
                       devpool_last_error());
    DP_TRY(status);
    return dp_device_total(*device, total_bytes);
}

static void show_replaying(const replay_options *options, size_t pass, size_t events_done)
{
    bool limited = options->limit_bytes;
    progress("replaying%s%s: pass %zu of %zu, %zu%%", limited ? " under " : "",
             limited ? dp_size_format(options->limit_bytes).text : "", pass + 1, options->passes,
             100 * events_done / options->trace->event_count);
}

static bool is_simulated_gpu(const dp_device *device)
{
    return device->kind == DP_DEVICE_GPU && device->runtime == &dp_sim_runtime;
}

/* Only on a simulated card, where it takes none of the host's memory. That run is not the user's,
 * so its warnings are dropped. */
static size_t find_overflow(const arguments *args, const replay_options *options)
{
    if (!is_simulated_gpu(options->device) || args->flags[FIND_LIMIT])
        return 0;
    replay_options plain = *options;
    plain.verify = false;
    message_show_log(false);
    size_t bytes = replay_find_overflow(&plain);
    message_show_log(true);
    progress_clear();
    return bytes;
}

static int report(const arguments *args, const replay_options *options, const replay_result *result)
{
    const char *path = args->operands[0];
    bool finished = result->status == DEVPOOL_OK;
    bool found = finished && args->flags[FIND_LIMIT];
    const trace_refusal *refusal = &options->trace->refusal;
    progress_clear();
    int status = finished ? EXIT_OK : command_failed(result->status);
    size_t overflow = status == EXIT_NO_MEMORY ? find_overflow(args, options) : 0;

    if (args->flags[JSON] && status != EXIT_USAGE) {
        json_t *json = replay_json(path, options, result);
        json_put(json, "tightest_limit_bytes",
                 found ? json_count(options->limit_bytes) : json_null());
        json_put(json, "is_lower_bound", json_boolean(found && refusal->ended_job));
        json_put(json, "needed_overflow_bytes", overflow ? json_count(overflow) : json_null());
        json_print(json, 2);
    } else if (finished) {
        replay_print(path, options, result);
        if (found)
            replay_print_size("tightest limit", options->limit_bytes, options->trace);
        if (found && refusal->ended_job)
            printf("This is a lower bound. It has room for the %s that the job was refused, but\n"
                   "the trace cannot show what the job would have asked for next.\n",
                   dp_size_format(refusal->size).text);
    } else if (status == EXIT_NO_MEMORY) {
        message("the trace's live blocks alone reach %s",
                dp_size_format(options->trace->peak_live_bytes).text);
        if (overflow)
            message("it would finish with --overflow %zuM", dp_round_up(overflow, DP_MIB) / DP_MIB);
    }
    size_t gpu = options->device->info.total_bytes;
    if (status == EXIT_NO_MEMORY && is_simulated_gpu(options->device) &&
        (!result->stats.limit_bytes || result->stats.limit_bytes >= gpu))
        message("the simulated card has %s; DEVPOOL_SIM_MEMORY can give it more",
                dp_size_format(gpu).text);
    return status;
}

/* The trace is read first if it may decide the simulated card's size. A GPU that is missing is
 * better reported before a long read. */
static devpool_status prepare(const arguments *args, const dp_size *limit, trace *loaded,
                              dp_device **device, size_t *total_bytes)
{
    const char *name = args->flags[DEVICE];
    bool is_simulated = name && strncasecmp(name, "sim", 3) == 0;
    /* These refusals are no job's, so they must not reach the event log and its alert. */
    if (is_simulated || args->flags[FIND_LIMIT])
        setenv("DEVPOOL_PUBLISH", "off", 0);
    if (is_simulated && (args->flags[LIMIT] || args->flags[FIND_LIMIT]))
        leave_groups();
    /* A replay must not push anyone off the card, and with overflow every limit would do. */
    DP_TRY(set_variable("DEVPOOL_SWAP", "off"));
    if (args->flags[OVERFLOW] || args->flags[FIND_LIMIT])
        DP_TRY(set_variable("DEVPOOL_OVERFLOW",
                            args->flags[OVERFLOW] ? args->flags[OVERFLOW] : "off"));
    if (!is_simulated)
        DP_TRY(open_device(name, device, total_bytes));
    devpool_status status = replay_load(args->operands[0], loaded);
    if (status == DEVPOOL_OK && args->flags[FIND_LIMIT])
        status = trace_replay_refusal(loaded);
    if (is_simulated) {
        bool is_open = args->flags[FIND_LIMIT] && !limit->bytes && !(limit->percent > 0);
        replay_size_simulated_gpus(loaded, is_open ? &(dp_size){.bytes = SIZE_MAX} : limit);
        DP_TRY(open_device(name, device, total_bytes));
    }
    return status;
}

static int run(const arguments *args)
{
    trace loaded = {0};
    replay_options options = {
        .trace = &loaded, .allocator = &linked_allocator, .on_progress = show_replaying};
    dp_size limit = {0};
    int exit_status = read_flags(args, &options, &limit);
    if (exit_status != EXIT_OK)
        return exit_status;
    if (strcmp(args->operands[0], "-") == 0 && isatty(STDIN_FILENO))
        message("reading the trace from the terminal");

    size_t total_bytes = 0;
    devpool_status status = prepare(args, &limit, &loaded, &options.device, &total_bytes);
    if (status == DEVPOOL_OK && args->flags[OVERFLOW] && options.device->kind != DP_DEVICE_GPU)
        status =
            dp_fail(DEVPOOL_ERROR_INVALID, "--overflow needs a card: %s is host memory already",
                    options.device->name);
    if (status != DEVPOOL_OK) {
        trace_destroy(&loaded);
        return command_failed(status);
    }

    replay_result result;
    options.limit_bytes = dp_size_resolve(limit, total_bytes);
    size_t ceiling = options.limit_bytes ? options.limit_bytes : total_bytes;
    if (!args->flags[FIND_LIMIT])
        replay_run(&options, &result);
    else if (args->flags[REPEAT])
        replay_find_limit(&options, ceiling, &result);
    else
        replay_find_lasting_limit(&options, ceiling, &result);
    exit_status = report(args, &options, &result);
    trace_destroy(&loaded);
    return exit_status;
}

const command replay_command = {
    .name = "replay",
    .summary = "Run a recorded allocation trace through the pool",
    .details = "TRACE is RMM's CSV log: plain, gzip or xz, or - for standard input. To see\n"
               "whether a job fits in 16 GiB, without a GPU:\n\n"
               "  devpool replay job.csv --device sim:0 --limit 16G",
    .operands = "TRACE",
    .min_operands = 1,
    .max_operands = 1,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
