/* Fences, and waiting for marks.
 *
 * A fence moves the clock on before its event is recorded. So whoever read the old tick had queued
 * their work by then. An event may be recorded again while a thread is about to wait for it; that
 * thread then waits for more of the same stream, which is safe. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/queue/queue.h"

devpool_status dp_queue_capture(const devpool_queue *queue, uint64_t *capture)
{
    return dp_stream_is_default(queue->stream)
               ? DP_CALL_RUNTIME(queue->device, stream_capture, queue->stream, capture)
               : queue->device->runtime->stream_capture(queue->stream, capture);
}

devpool_status dp_queue_not_capturing(const devpool_queue *queue)
{
    uint64_t capture;
    DP_TRY(dp_queue_capture(queue, &capture));
    return capture
               ? dp_fail(DEVPOOL_ERROR_CAPTURE, "the queue's stream is being captured into a graph")
               : DEVPOOL_OK;
}

/* The queue is locked, and its card current. */
static devpool_status record(devpool_queue *queue)
{
    const dp_runtime *runtime = queue->device->runtime;
    uint64_t capture;
    DP_TRY(runtime->stream_capture(queue->stream, &capture));
    if (capture)
        return dp_fail(DEVPOOL_ERROR_CAPTURE,
                       "a stream's earlier work cannot be waited for while it is being captured: "
                       "call devpool_capture_begin before the capture");
    size_t slot = queue->clock % DP_QUEUE_FENCES;
    if (!queue->fences[slot].event)
        DP_TRY(runtime->event_create(&queue->fences[slot].event));
    uint64_t tick = queue->clock++;
    DP_TRY(runtime->event_record(queue->fences[slot].event, queue->stream));
    queue->fences[slot].tick = queue->fenced = tick;
    return DEVPOOL_OK;
}

typedef struct fence {
    void *event; /* NULL if there is none */
    uint64_t tick;
} fence;

/* The earliest fence that covers the mark. Without `may_record`, there may be none. */
static devpool_status find_fence(dp_mark mark, bool may_record, fence *found)
{
    devpool_queue *queue = mark.queue;
    devpool_status status = DEVPOOL_OK;
    *found = (fence){0};
    if (queue->state == DP_QUEUE_FORKED)
        return dp_fail_forked();
    DP_LOCK_UNTIL_END(&queue->lock);
    if (queue->state == DP_QUEUE_RETIRED)
        mark.tick = dp_min(mark.tick, queue->fenced);
    else if (mark.tick > queue->fenced && may_record)
        status = DP_ON_GPU(queue->device->runtime, queue->device->gpu, record(queue));
    /* A record that failed leaves a tick with no fence. */
    uint64_t tick = dp_max(mark.tick, dp_excess(queue->fenced + 1, DP_QUEUE_FENCES));
    while (tick <= queue->fenced && queue->fences[tick % DP_QUEUE_FENCES].tick != tick)
        tick++;
    if (tick <= queue->fenced)
        *found = (fence){queue->fences[tick % DP_QUEUE_FENCES].event, tick};
    return status;
}

static void note_done(devpool_queue *queue, uint64_t tick)
{
    uint64_t done = queue->done;
    while (done < tick && !atomic_compare_exchange_weak(&queue->done, &done, tick))
        continue;
}

devpool_status dp_mark_fence(dp_mark mark)
{
    fence found;
    return dp_mark_done(mark) ? DEVPOOL_OK : find_fence(mark, true, &found);
}

bool dp_mark_poll(dp_mark mark)
{
    fence found;
    bool done = false;
    if (dp_mark_done(mark))
        return true;
    if (find_fence(mark, false, &found) != DEVPOOL_OK || !found.event ||
        DP_CALL_RUNTIME(mark.queue->device, event_query, found.event, &done) != DEVPOOL_OK || !done)
        return false;
    note_done(mark.queue, found.tick);
    return true;
}

devpool_status dp_mark_follow(dp_mark mark, devpool_queue *follower)
{
    fence found;
    if (dp_mark_done(mark) || mark.queue == follower)
        return DEVPOOL_OK;
    DP_TRY(find_fence(mark, true, &found));
    if (!found.event) /* the card was reset */
        return DEVPOOL_OK;
    if (follower && follower->device->runtime == mark.queue->device->runtime)
        return DP_CALL_RUNTIME(follower->device, stream_wait, follower->stream, found.event);
    DP_TRY(DP_CALL_RUNTIME(mark.queue->device, event_synchronize, found.event));
    note_done(mark.queue, found.tick);
    return DEVPOOL_OK;
}

devpool_status dp_mark_wait(dp_mark mark)
{
    return dp_mark_follow(mark, NULL);
}
