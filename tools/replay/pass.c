#include "replay/pass.h"
#include "core/lock.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Between two looks at the clock. */
#define BATCH_EVENTS 4096

static void host_fill(unsigned char *bytes, size_t size, uint64_t pattern)
{
    size_t at = 0;
    for (; at + sizeof pattern <= size; at += sizeof pattern)
        memcpy(bytes + at, &pattern, sizeof pattern);
    memcpy(bytes + at, &pattern, size - at);
}

static bool host_holds(const unsigned char *bytes, size_t size, uint64_t pattern)
{
    size_t head = dp_min(size, sizeof pattern);
    return memcmp(bytes, &pattern, head) == 0 && memcmp(bytes, bytes + head, size - head) == 0;
}

static devpool_status after_allocation(replayer *r, const trace_event *event)
{
    devpool_stream stream = r->streams[event->stream];
    if (r->options->verify && event->size) {
        /* An odd factor keeps patterns distinct, and varies every byte. */
        uint64_t pattern = ++r->blocks_filled * 0x9e3779b97f4a7c15u;
        r->patterns[event->slot] = pattern;
        if (r->gpu)
            DP_TRY(r->gpu->fill(stream, r->pointers[event->slot], event->size, pattern));
        else
            host_fill(r->pointers[event->slot], event->size, pattern);
    }
    return r->options->busy_ns ? r->workload->spin(stream, r->options->busy_ns) : DEVPOOL_OK;
}

static devpool_status before_free(replayer *r, const trace_event *event)
{
    devpool_stream stream = r->streams[event->stream];
    /* CUDA leaves this order to the program, and a log does not show how the program got it. */
    if (event->allocated_on != event->stream && r->workload) {
        DP_TRY(r->workload->runtime->event_record(r->handover, r->streams[event->allocated_on]));
        DP_TRY(r->workload->runtime->stream_wait(stream, r->handover));
    }
    if (!r->options->verify || !event->size)
        return DEVPOOL_OK;
    const void *block = r->pointers[event->slot];
    if (r->gpu)
        return r->gpu->check(stream, block, event->size, r->patterns[event->slot]);
    r->faults += !host_holds(block, event->size, r->patterns[event->slot]);
    return DEVPOOL_OK;
}

static devpool_status refused(const replayer *r, const trace_event *event, devpool_status status)
{
    const trace *t = r->options->trace;
    return dp_fail(status, "event %zu of %zu: %s",
                   dp_min((size_t)(event - t->events) + 1, t->event_count), t->event_count,
                   r->options->allocator->last_error());
}

/* Inlined once for each way of running, so that the plain loop holds only the calls. */
static inline __attribute__((always_inline)) devpool_status
run_events(replayer *r, const trace_event *event, const trace_event *end, bool works, bool sized)
{
    const allocator calls = *r->options->allocator;
    devpool_pool *pool = r->pool;
    const devpool_stream *streams = r->streams;
    void **pointers = r->pointers;

    for (; event < end; event++) {
        void **block = &pointers[event->slot];
        devpool_status status;
        if (event->allocated_on == TRACE_ALLOCATION) {
            status = calls.pool_alloc(pool, event->size, streams[event->stream], block);
            if (works && status == DEVPOOL_OK)
                DP_TRY(after_allocation(r, event));
        } else {
            if (works || event->allocated_on != event->stream)
                DP_TRY(before_free(r, event));
            status = sized
                         ? calls.pool_free_sized(pool, *block, event->size, streams[event->stream])
                         : calls.pool_free(pool, *block, streams[event->stream]);
            *block = NULL;
        }
        if (__builtin_expect(status != DEVPOOL_OK, 0))
            return refused(r, event, status);
    }
    return DEVPOOL_OK;
}

devpool_status replay_events(replayer *r, size_t first, size_t count)
{
    const trace_event *events = r->options->trace->events + first;
    bool sized = r->options->allocator->pool_free_sized != NULL;
    if (r->options->verify || r->options->busy_ns)
        return run_events(r, events, events + count, true, sized);
    return sized ? run_events(r, events, events + count, false, true)
                 : run_events(r, events, events + count, false, false);
}

devpool_status replay_events_timed(replayer *r, uint32_t *ns)
{
    for (size_t i = 0; i < r->options->trace->event_count; i++) {
        uint64_t start = dp_now_ns();
        DP_TRY(replay_events(r, i, 1));
        ns[i] = (uint32_t)dp_min(dp_now_ns() - start, UINT32_MAX);
    }
    return DEVPOOL_OK;
}

static devpool_status wait_for_device(const replayer *r)
{
    return r->workload ? r->workload->runtime->synchronize() : DEVPOOL_OK;
}

static devpool_status run_timed(replayer *r, size_t pass, pass_time *time)
{
    const replay_options *options = r->options;
    size_t count = options->trace->event_count;
    uint64_t spent = 0;
    for (size_t done = 0; done < count; done += BATCH_EVENTS) {
        if (options->on_progress)
            options->on_progress(options, pass, done);
        uint64_t start = dp_now_ns();
        DP_TRY(replay_events(r, done, dp_min(count - done, BATCH_EVENTS)));
        spent += dp_now_ns() - start;
    }
    uint64_t start = dp_now_ns();
    DP_TRY(wait_for_device(r));
    *time = (pass_time){(double)spent, (double)(spent + dp_now_ns() - start)};
    return DEVPOOL_OK;
}

static devpool_status collect_faults(replayer *r)
{
    uint64_t found = 0;
    if (r->options->verify && r->gpu)
        DP_TRY(r->gpu->faults(&found));
    r->faults += found;
    if (!r->faults)
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_DRIVER, "verification failed (faults: %" PRIu64 "): %s", r->faults,
                   found ? devpool_last_error() : "a live block's contents changed");
}

/* After a wait for the whole device, any stream is in order. */
static void abandon_blocks(const replayer *r)
{
    wait_for_device(r);
    for (size_t slot = 0; slot < r->options->trace->slot_count; slot++) {
        if (r->pointers[slot])
            r->options->allocator->pool_free(r->pool, r->pointers[slot], r->streams[0]);
        r->pointers[slot] = NULL;
    }
    wait_for_device(r);
}

static devpool_status end_pass(replayer *r, size_t pass, devpool_status status)
{
    const trace *t = r->options->trace;
    if (status == DEVPOOL_OK)
        status = replay_events(r, t->event_count, t->leftover_count);
    if (status == DEVPOOL_OK)
        status = wait_for_device(r);
    if (status == DEVPOOL_OK)
        return collect_faults(r);

    char cause[DP_MESSAGE_MAX];
    snprintf(cause, sizeof cause, "%s", devpool_last_error());
    abandon_blocks(r);
    /* Damage matters more than running out, and must not be left for the next replay to find. */
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
        DP_TRY(collect_faults(r));
    return dp_fail(status, "pass %zu, %s", pass + 1, cause);
}

devpool_status replay_pass(replayer *r, size_t pass, pass_time *time)
{
    return end_pass(r, pass, run_timed(r, pass, time));
}

devpool_status replay_tail_pass(replayer *r, size_t pass, call_tail *tail)
{
    size_t count = r->options->trace->event_count;
    uint32_t *ns = calloc(count, sizeof *ns);
    if (!ns)
        return dp_fail_metadata();
    devpool_status status = end_pass(r, pass, replay_events_timed(r, ns));
    if (status == DEVPOOL_OK)
        *tail = call_tail_of(ns, count);
    free(ns);
    return status;
}
