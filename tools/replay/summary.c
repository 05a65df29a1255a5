#include "replay/summary.h"
#include "cli/message.h"
#include <inttypes.h>

#define LABEL "%-16s"

static bool simulated(const replay_options *options)
{
    return options->device->runtime == &dp_sim_runtime;
}

static size_t streams_used(const trace *t)
{
    return t->stream_count - !t->uses_legacy_stream;
}

static void put_trace(json_t *report, const trace *t)
{
    json_put(report, "events", json_count(t->event_count));
    json_put(report, "allocations", json_count(t->allocations));
    json_put(report, "blocks_left_live", json_count(t->leftover_count));
    json_put(report, "stream_count", json_count(streams_used(t)));
    json_put(report, "failed_allocations", json_count(t->failed_allocations));
    json_put(report, "refused_bytes", json_count(t->refusal.ended_job ? t->refusal.size : 0));
    json_put(report, "unknown_frees", json_count(t->unknown_frees));
    json_put(report, "missing_frees", json_count(t->missing_frees));
    json_put(report, "truncated", json_boolean(t->truncated_at));
    json_put(report, "peak_live_bytes", json_count(t->peak_live_bytes));
}

static void put_times(json_t *report, const trace *t, const replay_result *result)
{
    bool timed = result->passes > 0;
    double events = (double)t->event_count;
    json_put(report, "ns_per_call",
             timed ? json_real(result->warm.calls_ns / events) : json_null());
    json_put(report, "pass_ns", timed ? json_count((uint64_t)result->warm.total_ns) : json_null());
    json_put(report, "cold_ns_per_call",
             timed ? json_real(result->cold.calls_ns / events) : json_null());
    json_put(report, "cold_pass_ns",
             timed ? json_count((uint64_t)result->cold.total_ns) : json_null());
}

static void put_pool(json_t *report, const devpool_pool_stats *stats)
{
    json_put(report, "peak_reserved_bytes", json_count(stats->peak_reserved_bytes));
    json_put(report, "peak_overflow_bytes", json_count(stats->peak_overflow_bytes));
    json_put(report, "limit_bytes", json_count(stats->limit_bytes));
    json_put(report, "hit_rate", json_real(stats->hit_rate));
    json_put(report, "driver_calls", json_count(stats->driver_calls));
    json_put(report, "page_moves", json_count(stats->page_moves));
    json_put(report, "stream_waits", json_count(stats->stream_waits));
    json_put(report, "host_waits", json_count(stats->host_waits));
    json_put(report, "stream_events", json_count(stats->events));
    json_put(report, "device_events", json_count(stats->device_events));
    json_put(report, "pageable", json_boolean(stats->pageable));
}

void replay_put_tail(json_t *report, call_tail tail)
{
    json_put(report, "p999_ns", json_real(tail.p999_ns));
    json_put(report, "clock_ns", json_real(tail.clock_ns));
}

json_t *replay_json(const char *path, const replay_options *options, const replay_result *result)
{
    bool finished = result->status == DEVPOOL_OK;
    json_t *report = json_report();
    json_put(report, "trace", json_text(path));
    json_put(report, "device", json_text(options->device->name));
    json_put(report, "simulated", json_boolean(simulated(options)));
    json_put(report, "streams", json_text(options->raw_streams ? "raw" : "bound"));
    json_put(report, "busy_ns", json_count(options->busy_ns));
    json_put(report, "finished", json_boolean(finished));
    json_put(report, "out_of_memory", json_boolean(result->status == DEVPOOL_ERROR_OUT_OF_MEMORY));
    json_put(report, "error", json_text(finished ? NULL : result->error));
    json_put(report, "verified", json_boolean(finished && options->verify));
    json_put(report, "verify_faults", json_count(result->faults));
    json_put(report, "passes", json_count(result->passes));
    put_trace(report, options->trace);
    put_pool(report, &result->stats);
    put_times(report, options->trace, result);
    if (options->tail && finished)
        replay_put_tail(report, result->tail);
    return report;
}

void replay_print_size(const char *label, size_t bytes, const trace *t)
{
    printf(LABEL "%s", label, dp_size_format(bytes).text);
    if (t->peak_live_bytes)
        printf(", %.3f times peak live", (double)bytes / (double)t->peak_live_bytes);
    printf(" (%zu bytes)\n", bytes);
}

static void print_time(const char *label, pass_time time, const trace *t)
{
    printf(LABEL "%.1f ns per call, %.3f ms in all", label, time.calls_ns / (double)t->event_count,
           time.total_ns / 1e6);
}

void replay_print(const char *path, const replay_options *options, const replay_result *result)
{
    const trace *t = options->trace;
    const devpool_pool_stats *stats = &result->stats;
    printf(LABEL "%s\n", "trace", printable(path).text);
    printf(LABEL "%s%s%s\n", "device", options->device->name,
           simulated(options) ? " (simulated: the times are not a GPU's)" : "",
           stats->pageable ? " (ordinary memory, since there is no GPU)" : "");
    printf(LABEL "%zu on %zu stream%s\n", "events", t->event_count, streams_used(t),
           streams_used(t) == 1 ? "" : "s");
    printf(LABEL "%s\n", "peak live", dp_size_format(t->peak_live_bytes).text);
    replay_print_size("peak reserved", stats->peak_reserved_bytes, t);
    if (stats->peak_overflow_bytes)
        replay_print_size("peak overflow", stats->peak_overflow_bytes, t);
    if (stats->limit_bytes)
        replay_print_size("limit", stats->limit_bytes, t);

    print_time("cold pass", result->cold, t);
    putchar('\n');
    if (result->passes > 1) {
        print_time("warm pass", result->warm, t);
        printf(" (median of %zu)\n", result->passes - 1);
    }
    printf(LABEL "%.2f%% hits, %" PRIu64 " driver calls, %" PRIu64 " page moves\n", "pool",
           100 * stats->hit_rate, stats->driver_calls, stats->page_moves);
    if (options->device->runtime)
        printf(LABEL "%" PRIu64 " events, %" PRIu64 " stream waits, %" PRIu64 " host waits\n",
               "stream order", stats->events + stats->device_events, stats->stream_waits,
               stats->host_waits);
    if (options->verify)
        printf(LABEL "every block kept its contents\n", "verified");
}

static void show_reading(uint64_t line)
{
    progress("reading the trace: line %" PRIu64, line);
}

static void warn_about(const trace *t)
{
    if (t->truncated_at)
        message("warning: the trace is cut short at line %" PRIu64 "; replaying what comes before",
                t->truncated_at);
    if (t->refusal.ended_job && !t->refusal.is_replayed)
        message("warning: the job ran out when it asked for %s, which only 'replay "
                "--find-limit' asks for again (failed allocations in the trace: %zu)",
                dp_size_format(t->refusal.size).text, t->failed_allocations);
    else if (t->failed_allocations)
        message("warning: failed allocations in the trace, not replayed: %zu",
                t->failed_allocations);
    if (t->unknown_frees)
        message("warning: frees of unknown pointers in the trace, not replayed: %zu",
                t->unknown_frees);
    if (t->missing_frees)
        message("warning: pointers allocated again while live, taken as freed first: %zu",
                t->missing_frees);
}

devpool_status replay_load(const char *path, trace *loaded)
{
    DP_TRY(trace_read_rmm(path, show_reading, loaded));
    warn_about(loaded);
    return DEVPOOL_OK;
}
