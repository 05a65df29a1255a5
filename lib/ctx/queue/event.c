/* The user's events. Unlike marks they are the runtime's own, so they work inside a capture. */
#include "core/error.h"
#include "ctx/queue/queue.h"
#include "ctx/runtime/capture.h"
#include <stdlib.h>

struct devpool_event {
    dp_device *device;
    void *raw;
    atomic_bool captured; /* asking about it would ruin the capture */
};

devpool_status devpool_event_create(const char *name, devpool_event **out)
{
    dp_device *device;
    if (!out)
        return dp_fail_null("event");
    DP_TRY(dp_gpu_get(name, &device));
    devpool_event *event = calloc(1, sizeof *event);
    if (!event)
        return dp_fail_metadata();
    event->device = device;
    devpool_status status = DP_CALL_RUNTIME(device, event_create, &event->raw);
    if (status == DEVPOOL_OK)
        *out = event;
    else
        free(event);
    return status;
}

devpool_status devpool_event_destroy(devpool_event *event)
{
    if (!event)
        return DEVPOOL_OK;
    DP_TRY(dp_device_usable(event->device));
    devpool_status status = DP_CALL_RUNTIME(event->device, event_destroy, event->raw);
    DP_TRY(status == DEVPOOL_ERROR_NO_DEVICE ? DEVPOOL_OK : status);
    free(event);
    return DEVPOOL_OK;
}

devpool_status devpool_event_record(devpool_event *event, devpool_queue *queue)
{
    uint64_t capture;
    if (!event)
        return dp_fail_null("event");
    DP_TRY(dp_queue_resolve(queue, event->device, &queue));
    DP_TRY(dp_queue_capture(queue, &capture));
    DP_TRY(DP_CALL_RUNTIME(event->device, event_record, event->raw, queue->stream));
    event->captured = capture != 0;
    return DEVPOOL_OK;
}

devpool_status devpool_queue_wait_event(devpool_queue *queue, devpool_event *event)
{
    if (!event)
        return dp_fail_null("event");
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    if (queue->device->runtime != event->device->runtime)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a queue on %s cannot wait for an event of %s",
                       queue->device->name, event->device->name);
    return DP_CALL_RUNTIME(queue->device, stream_wait, queue->stream, event->raw);
}

devpool_status devpool_stream_wait_queue(devpool_stream stream, devpool_queue *queue)
{
    uint64_t capture;
    if (stream == DEVPOOL_NO_STREAM)
        return dp_fail(
            DEVPOOL_ERROR_INVALID,
            "the stream is DEVPOOL_NO_STREAM: to make the host wait, call devpool_queue_wait");
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    DP_TRY(dp_queue_not_capturing(queue));
    const dp_device *device = queue->device;
    DP_TRY(DP_CALL_RUNTIME(device, stream_capture, stream, &capture));
    if (capture)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream is being captured into a graph");
    return DP_ON_GPU(device->runtime, device->gpu,
                     dp_stream_follow(device->runtime, device->gpu, stream, queue->stream));
}

static devpool_status check_observable(const devpool_event *event)
{
    if (!event)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the event is NULL");
    return event->captured
               ? dp_fail(DEVPOOL_ERROR_CAPTURE, "the event was last recorded in a graph capture")
               : dp_device_usable(event->device);
}

devpool_status devpool_event_query(devpool_event *event, bool *done)
{
    bool answer;
    if (!done)
        return dp_fail_null("done");
    DP_TRY(check_observable(event));
    DP_TRY(DP_CALL_RUNTIME(event->device, event_query, event->raw, &answer));
    *done = answer;
    return DEVPOOL_OK;
}

devpool_status devpool_event_wait(devpool_event *event)
{
    DP_TRY(check_observable(event));
    return DP_CALL_RUNTIME(event->device, event_synchronize, event->raw);
}
