/* The user's events. Unlike marks they are the runtime's own, so they work inside a capture. */
#include "core/error.h"
#include "ctx/queue/queue.h"
#include <stdlib.h>

struct devpool_event {
    dp_device *device;
    void *raw;
    atomic_bool captured; /* asking about it would ruin the capture */
};

#define RETURN_ON_EVENT(event, function, ...)                                                      \
    int cards;                                                                                     \
    DP_TRY(dp_runtime_start((event)->device->runtime, &cards));                                    \
    DP_RETURN_ON_QUEUE(event, function, __VA_ARGS__)

static devpool_status create_raw(devpool_event *event)
{
    RETURN_ON_EVENT(event, event_create, &event->raw);
}

static devpool_status destroy_raw(devpool_event *event)
{
    RETURN_ON_EVENT(event, event_destroy, event->raw);
}

static devpool_status record_raw(devpool_event *event, devpool_stream stream)
{
    RETURN_ON_EVENT(event, event_record, event->raw, stream);
}

static devpool_status query_raw(devpool_event *event, bool *done)
{
    RETURN_ON_EVENT(event, event_query, event->raw, done);
}

devpool_status devpool_event_create(const char *name, devpool_event **out)
{
    dp_device *device;
    if (!out)
        return dp_fail_null("event");
    DP_TRY(dp_card_get(name, &device));
    devpool_event *event = calloc(1, sizeof *event);
    if (!event)
        return dp_fail_metadata();
    event->device = device;
    devpool_status status = create_raw(event);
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
    devpool_status status = destroy_raw(event);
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
    DP_TRY(record_raw(event, queue->stream));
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
    DP_RETURN_ON_QUEUE(queue, stream_wait, queue->stream, event->raw);
}

/* The queue's card is current. */
static devpool_status follow(devpool_stream stream, const devpool_queue *queue)
{
    const dp_runtime *runtime = queue->device->runtime;
    uint64_t capture;
    void *event;
    DP_TRY(runtime->stream_capture(stream, &capture));
    if (capture)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream is being captured into a graph");
    DP_TRY(runtime->event_create(&event));
    devpool_status status = runtime->event_record(event, queue->stream);
    if (status == DEVPOOL_OK)
        status = runtime->stream_wait(stream, event);
    runtime->event_destroy(event);
    return status;
}

devpool_status devpool_stream_wait_queue(devpool_stream stream, devpool_queue *queue)
{
    if (stream == DEVPOOL_NO_STREAM)
        return dp_fail(DEVPOOL_ERROR_INVALID, "with no stream to wait, call devpool_queue_wait");
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    DP_TRY(dp_queue_not_capturing(queue));
    DP_RETURN_ON_CARD(queue->device->runtime, queue->device->card, follow(stream, queue));
}

static devpool_status check_observable(const devpool_event *event)
{
    if (!event)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the event is NULL");
    return event->captured
               ? dp_fail(DEVPOOL_ERROR_CAPTURE, "the event was last recorded in a graph capture")
               : DEVPOOL_OK;
}

devpool_status devpool_event_query(devpool_event *event, bool *done)
{
    bool answer;
    if (!done)
        return dp_fail_null("done");
    DP_TRY(check_observable(event));
    DP_TRY(query_raw(event, &answer));
    *done = answer;
    return DEVPOOL_OK;
}

devpool_status devpool_event_wait(devpool_event *event)
{
    DP_TRY(check_observable(event));
    RETURN_ON_EVENT(event, event_synchronize, event->raw);
}
