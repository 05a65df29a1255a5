/* Simulated streams and events. A new stream takes the handle that was destroyed last, while the
 * old stream's work may still be queued. */
#include "ctx/runtime/gate.h"
#include "ctx/runtime/sim/sim.h"
#include <stdlib.h>

#define FIRST_HANDLE 0x1000

static SIM_ARRAY(sim_stream *) handles;
static SIM_ARRAY(size_t) free_handles;
static _Thread_local sim_stream *per_thread;

static devpool_status find_default(sim_stream **slot, sim_stream **stream)
{
    if (!*slot || (*slot)->gpu != dp_sim_gpu)
        *slot = dp_sim_stream_new(dp_sim_gpu);
    *stream = *slot;
    return *slot ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY;
}

devpool_status dp_sim_find_stream(devpool_stream handle, sim_stream **stream)
{
    if (handle == DEVPOOL_STREAM_PER_THREAD)
        return find_default(&per_thread, stream);
    if (dp_stream_is_default(handle))
        return find_default(&dp_sim_gpus[dp_sim_gpu].legacy, stream);
    size_t index = (uintptr_t)handle - FIRST_HANDLE;
    if (index >= handles.count || !handles.items[index])
        return dp_sim_fault("stream %p is used, but does not exist or was destroyed", handle);
    *stream = handles.items[index];
    return DEVPOOL_OK;
}

devpool_status dp_sim_submit(devpool_stream handle, sim_work work)
{
    DP_INSIDE_GATE();
    SIM_CALL_ON(stream, handle);
    return stream->capture ? dp_sim_capture_work(stream, work) : dp_sim_queue(stream, work);
}

devpool_status dp_sim_copy(void *to, const void *from, size_t size, devpool_stream handle)
{
    sim_work work = {
        .kind = SIM_COPY, .address = (uintptr_t)to, .source = (uintptr_t)from, .size = size};
    return dp_sim_submit(handle, work);
}

static devpool_status check_on_gpu(const void *ptr, int gpu)
{
    SIM_LOCK();
    const sim_mapping *m = dp_sim_find_mapping((uintptr_t)ptr);
    return m && m->physical->gpu == gpu ? DEVPOOL_OK
                                        : dp_sim_fault("%p is not memory of sim:%d", ptr, gpu);
}

devpool_status dp_sim_copy_peer(void *to, int to_gpu, const void *from, int from_gpu, size_t size,
                                devpool_stream handle)
{
    DP_INSIDE_GATE();
    DP_TRY(check_on_gpu(to, to_gpu));
    DP_TRY(check_on_gpu(from, from_gpu));
    return dp_sim_copy(to, from, size, handle);
}

devpool_status dp_sim_fill(void *to, unsigned char byte, size_t size, devpool_stream handle)
{
    sim_work work = {.kind = SIM_FILL,
                     .address = (uintptr_t)to,
                     .size = size,
                     .pattern = byte * 0x0101010101010101u};
    DP_INSIDE_GATE();
    DP_TRY(check_on_gpu(to, dp_sim_gpu));
    return dp_sim_submit(handle, work);
}

devpool_status dp_sim_stream_capture(devpool_stream handle, uint64_t *capture)
{
    SIM_CALL_ON(stream, handle);
    *capture = dp_sim_capture_id(stream->capture);
    return DEVPOOL_OK;
}

devpool_status dp_sim_stream_id(devpool_stream handle, uint64_t *id)
{
    SIM_CALL_ON(stream, handle);
    *id = stream->id;
    return stream->capture ? dp_sim_ruin(stream->capture, "a stream id query") : DEVPOOL_OK;
}

devpool_status dp_sim_stream_gpu(devpool_stream handle, int *gpu)
{
    SIM_CALL_ON(stream, handle);
    *gpu = stream->gpu;
    return stream->capture ? dp_sim_ruin(stream->capture, "a stream card query") : DEVPOOL_OK;
}

devpool_status dp_sim_stream_create(bool high_priority, devpool_stream *handle)
{
    (void)high_priority;
    SIM_CALL();
    sim_stream *stream = dp_sim_stream_new(dp_sim_gpu);
    size_t index = free_handles.count ? free_handles.items[--free_handles.count] : handles.count;
    if (index == handles.count)
        SIM_PUSH(&handles, NULL);
    if (!stream || index == handles.count)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    handles.items[index] = stream;
    dp_sim_gpus[dp_sim_gpu].gauges.objects++;
    *handle = (devpool_stream)(FIRST_HANDLE + index);
    return DEVPOOL_OK;
}

devpool_status dp_sim_stream_destroy(devpool_stream handle)
{
    SIM_CALL_ON(stream, handle);
    if (dp_stream_is_default(handle))
        return dp_sim_fault("a default stream is destroyed");
    size_t index = (uintptr_t)handle - FIRST_HANDLE;
    handles.items[index] = NULL;
    SIM_PUSH(&free_handles, index);
    dp_sim_gpus[stream->gpu].gauges.objects--;
    return DEVPOOL_OK;
}

/* Waits, if there is no place for the answer. */
devpool_status dp_sim_stream_query(devpool_stream handle, bool *done)
{
    SIM_CALL_ON(stream, handle);
    const char *call = done ? "a stream query" : "a stream synchronisation";
    if (stream->capture)
        return dp_sim_ruin(stream->capture, call);
    DP_TRY(dp_sim_needs_relaxed(call));
    sim_clock all = {0};
    dp_sim_clock_take(&all, stream);
    if (done)
        *done = dp_sim_poll(&all, true);
    else
        dp_sim_finish(&all);
    free(all.items);
    return DEVPOOL_OK;
}

devpool_status dp_sim_stream_synchronize(devpool_stream handle)
{
    return dp_sim_stream_query(handle, NULL);
}

devpool_status dp_sim_stream_wait(devpool_stream handle, void *event)
{
    const sim_event *e = event;
    SIM_CALL_ON(stream, handle);
    return stream->capture || e->capture ? dp_sim_capture_wait(stream, e)
                                         : dp_sim_queue_wait(stream, &e->clock);
}

devpool_status dp_sim_event_create(void **event)
{
    SIM_CALL();
    sim_event *e = dp_sim_new(sizeof *e);
    if (!e)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    e->gpu = dp_sim_gpu;
    dp_sim_gpus[e->gpu].gauges.objects++;
    *event = e;
    return DEVPOOL_OK;
}

/* Never fails on purpose: a caller could do nothing about it. */
devpool_status dp_sim_event_destroy(void *event)
{
    sim_event *e = event;
    SIM_LOCK();
    dp_sim_gpus[e->gpu].gauges.objects--;
    free(e->clock.items);
    free(e);
    return DEVPOOL_OK;
}

devpool_status dp_sim_event_record(void *event, devpool_stream handle)
{
    sim_event *e = event;
    SIM_CALL_ON(stream, handle);
    if (e->gpu != stream->gpu)
        return dp_fail(DEVPOOL_ERROR_DRIVER, "an event of sim:%d is recorded on a stream of sim:%d",
                       e->gpu, stream->gpu);
    e->clock.count = 0;
    e->capture = 0;
    if (stream->capture)
        return dp_sim_capture_record(stream, e);
    dp_sim_clock_take(&e->clock, stream);
    e->time = stream->spun;
    return DEVPOOL_OK;
}

devpool_status dp_sim_event_record_all(void *event)
{
    sim_event *e = event;
    SIM_CALL();
    DP_TRY(dp_sim_needs_no_capture("a context-wide event"));
    e->clock.count = 0;
    e->capture = 0;
    dp_sim_clock_take_gpu(&e->clock, dp_sim_gpu);
    return DEVPOOL_OK;
}

static devpool_status may_observe(const sim_event *event)
{
    if (event->capture)
        return dp_sim_fault("an event that was recorded in a capture is queried");
    return dp_sim_needs_relaxed("an event query");
}

devpool_status dp_sim_event_query(void *event, bool *done)
{
    const sim_event *e = event;
    SIM_CALL();
    DP_TRY(may_observe(e));
    *done = dp_sim_poll(&e->clock, true);
    return DEVPOOL_OK;
}

devpool_status dp_sim_event_synchronize(void *event)
{
    const sim_event *e = event;
    SIM_CALL();
    DP_TRY(may_observe(e));
    dp_sim_finish(&e->clock);
    return DEVPOOL_OK;
}

devpool_status dp_sim_event_elapsed(void *start, void *end, uint64_t *nanoseconds)
{
    const sim_event *first = start, *last = end;
    SIM_CALL();
    DP_TRY(may_observe(first));
    DP_TRY(may_observe(last));
    if (!dp_sim_poll(&first->clock, false) || !dp_sim_poll(&last->clock, false))
        return dp_sim_fault("an event is timed before it has completed");
    *nanoseconds = dp_excess(last->time, first->time);
    return DEVPOOL_OK;
}

devpool_status dp_sim_synchronize(void)
{
    sim_clock all = {0};
    SIM_CALL();
    DP_TRY(dp_sim_needs_no_capture("a device synchronisation"));
    dp_sim_clock_take_gpu(&all, dp_sim_gpu);
    dp_sim_finish(&all);
    free(all.items);
    return DEVPOOL_OK;
}
