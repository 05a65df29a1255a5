/* What surrounds the passes: streams, the pool and the figures. */
#include "replay/pass.h"
#include <stdio.h>
#include <stdlib.h>

static devpool_status relay(const replayer *r, devpool_status status)
{
    return allocator_relay(r->options->allocator, status);
}

static bool binds(const replayer *r)
{
    return !r->options->raw_streams && r->options->allocator->pool_bind_stream;
}

/* Streams that are not created stay NULL, the legacy stream. */
static devpool_status open_streams(replayer *r)
{
    const dp_runtime *runtime = r->workload->runtime;
    DP_TRY(runtime->event_create(&r->handover));
    for (size_t i = 0; i < r->options->trace->stream_count; i++) {
        if (i == TRACE_LEGACY_STREAM && !r->options->raw_streams)
            continue;
        DP_TRY(runtime->stream_create(false, &r->streams[i]));
        if (binds(r))
            DP_TRY(relay(r, r->options->allocator->pool_bind_stream(r->pool, r->streams[i])));
    }
    return DEVPOOL_OK;
}

static devpool_status set_up(replayer *r)
{
    const replay_options *options = r->options;
    const dp_device *device = options->device;
    r->streams = calloc(options->trace->stream_count, sizeof *r->streams);
    r->pointers = calloc(options->trace->slot_count, sizeof *r->pointers);
    r->patterns = calloc(options->trace->slot_count, sizeof *r->patterns);
    if (!r->streams || !r->pointers || !r->patterns)
        return dp_fail_metadata();

    if (device->runtime) {
        r->workload = device->runtime == &dp_sim_runtime ? &dp_sim_workload : &dp_cuda_workload;
        r->gpu = device->kind == DP_DEVICE_GPU ? r->workload : NULL;
        DP_TRY(r->workload->select(r->gpu ? device->gpu : 0));
    } else if (options->busy_ns) {
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s has no streams to keep busy; try sim:0",
                       device->name);
    }
    if (options->sets_limit)
        DP_TRY(relay(r, options->allocator->limit_set(device->name, options->limit_bytes)));
    DP_TRY(relay(r, options->allocator->pool_create(device->name, NULL, &r->pool)));
    return r->workload ? open_streams(r) : DEVPOOL_OK;
}

/* Keeps the first failure. */
static void note(replay_result *result, devpool_status status)
{
    if (status == DEVPOOL_OK || result->status != DEVPOOL_OK)
        return;
    result->status = status;
    snprintf(result->error, sizeof result->error, "%s", devpool_last_error());
}

/* The pool goes before the streams: PyTorch's allocator uses them as it releases memory. */
static void tear_down(replayer *r, replay_result *result)
{
    const allocator *calls = r->options->allocator;
    size_t stream_count = r->workload ? r->options->trace->stream_count : 0;
    for (size_t i = 0; i < stream_count; i++)
        if (r->streams[i] && binds(r))
            note(result, relay(r, calls->pool_unbind_stream(r->pool, r->streams[i])));
    if (r->pool)
        note(result, relay(r, calls->pool_destroy(r->pool)));
    for (size_t i = 0; i < stream_count; i++)
        if (r->streams[i])
            note(result, r->workload->runtime->stream_destroy(r->streams[i]));
    if (r->workload && r->handover)
        note(result, r->workload->runtime->event_destroy(r->handover));
    free(r->streams);
    free(r->pointers);
    free(r->patterns);
}

static int compare(const void *a, const void *b)
{
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static devpool_status run_passes(replayer *r, replay_result *result)
{
    size_t wanted = r->options->passes;
    double *calls = calloc(2 * wanted, sizeof *calls);
    if (!calls)
        return dp_fail_metadata();
    double *totals = calls + wanted;

    devpool_status status = DEVPOOL_OK;
    size_t done = 0;
    for (pass_time time = {0}; done < wanted; done++) {
        status = replay_pass(r, done, &time);
        if (status != DEVPOOL_OK)
            break;
        calls[done] = time.calls_ns;
        totals[done] = time.total_ns;
    }
    result->passes = done;
    result->cold = result->warm = (pass_time){calls[0], totals[0]};
    if (done > 1)
        result->warm = (pass_time){median(calls + 1, done - 1), median(totals + 1, done - 1)};
    free(calls);
    if (status == DEVPOOL_OK && r->options->tail)
        status = replay_tail_pass(r, done, &result->tail);
    return status;
}

void replay_run(const replay_options *options, replay_result *result)
{
    replayer r = {.options = options};
    *result = (replay_result){.stats.struct_size = sizeof result->stats};
    devpool_status status = set_up(&r);
    note(result, status == DEVPOOL_OK ? run_passes(&r, result) : status);
    if (r.pool)
        note(result, relay(&r, options->allocator->pool_get_stats(r.pool, &result->stats)));
    result->faults = r.faults;
    tear_down(&r, result);
    if (result->status != DEVPOOL_OK)
        dp_set_error("%s", result->error);
}
