/* The life of a queue. */
#include "ctx/queue/queue.h"

#include "core/error.h"
#include "core/lock.h"
#include <stdlib.h>

DP_FORK_SAFE_MUTEX(queues_lock, DP_LAYER_CTX);
static _Atomic(devpool_queue *) queues; /* only ever grows, so it can be walked without the lock */
static _Atomic uint64_t last_serial;

atomic_uint dp_resets;
static atomic_uint reset_at[2][DP_MAX_GPUS]; /* real cards, then simulated ones */

DP_IN_FORKED_CHILD(note_fork, DP_LAYER_CTX)
{
    for (devpool_queue *queue = queues; queue; queue = queue->next)
        queue->state = DP_QUEUE_FORKED;
}

/* Takes a queue that has no owner: one of the library's with its stream, or a retired one. */
static devpool_queue *take_spare(const dp_device *device, dp_queue_state state)
{
    DP_LOCK_UNTIL_END(&queues_lock);
    devpool_queue *queue = queues;
    while (queue && (queue->taken || queue->device != device || queue->state != state ||
                     (state == DP_QUEUE_RETIRED && !dp_mark_poll(dp_mark_now(queue)))))
        queue = queue->next;
    if (queue)
        queue->taken = true;
    return queue;
}

static devpool_queue *add_new(dp_device *device)
{
    devpool_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return NULL;
    queue->device = device;
    queue->taken = true;
    pthread_mutex_init(&queue->lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&queue->callbacks_changed, &attributes);
    pthread_condattr_destroy(&attributes);
    DP_LOCK_UNTIL_END(&queues_lock);
    queue->next = queues;
    queues = queue;
    return queue;
}

void dp_queue_give_back(dp_queue_ref ref)
{
    DP_LOCK_UNTIL_END(&queues_lock);
    if (ref.queue && ref.queue->serial == ref.serial)
        ref.queue->taken = false;
}

static devpool_status start(dp_device *device, dp_queue_kind kind, bool high, devpool_stream stream,
                            devpool_queue **out)
{
    DP_TRY(dp_device_usable(device));
    devpool_queue *queue = take_spare(device, DP_QUEUE_RETIRED);
    if (!queue && !(queue = add_new(device)))
        return dp_fail_metadata();
    devpool_status status = kind == DP_QUEUE_WRAPPED
                                ? DEVPOOL_OK
                                : DP_CALL_RUNTIME(device, stream_create, high, &stream);
    if (status != DEVPOOL_OK) {
        dp_queue_give_back(dp_queue_refer(queue));
        return status;
    }
    pthread_mutex_lock(&queue->lock);
    queue->kind = kind;
    queue->stream = stream;
    queue->serial = ++last_serial;
    queue->clock++;
    queue->state = DP_QUEUE_ALIVE;
    pthread_mutex_unlock(&queue->lock);
    *out = queue;
    return DEVPOOL_OK;
}

devpool_status dp_queue_borrow(dp_device *device, devpool_queue **queue)
{
    *queue = take_spare(device, DP_QUEUE_ALIVE);
    return *queue ? DEVPOOL_OK : start(device, DP_QUEUE_OF_LIBRARY, false, NULL, queue);
}

devpool_status devpool_queue_create(const char *name, devpool_priority priority,
                                    devpool_queue **queue)
{
    dp_device *device;
    if (!queue)
        return dp_fail_null("queue");
    if (priority != DEVPOOL_PRIORITY_NORMAL && priority != DEVPOOL_PRIORITY_HIGH)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not a priority", (int)priority);
    DP_TRY(dp_gpu_get(name, &device));
    return start(device, DP_QUEUE_CREATED, priority == DEVPOOL_PRIORITY_HIGH, NULL, queue);
}

static devpool_status check_gpu(const dp_device *device, devpool_stream stream)
{
    uint64_t capture;
    int gpu = device->gpu;
    DP_TRY(device->runtime->stream_capture(stream, &capture));
    if (!capture)
        DP_TRY(device->runtime->stream_gpu(stream, &gpu));
    if (gpu != device->gpu)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the stream is on %s:%d, not on %s",
                       device->runtime->name, gpu, device->name);
    return DEVPOOL_OK;
}

devpool_status devpool_queue_wrap(const char *name, devpool_stream stream, devpool_queue **queue)
{
    dp_device *device;
    if (!queue)
        return dp_fail_null("queue");
    if (stream == DEVPOOL_NO_STREAM || stream == DEVPOOL_STREAM_PER_THREAD)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "DEVPOOL_NO_STREAM and the per-thread stream cannot be wrapped: "
                       "devpool_queue_active gives each thread a queue of its own");
    DP_TRY(dp_gpu_get(name, &device));
    if (!dp_stream_is_default(stream))
        DP_TRY(check_gpu(device, stream));
    return start(device, DP_QUEUE_WRAPPED, false, stream, queue);
}

/* The clock goes back to the last fence, so that marks taken from now on have one too. */
static void retire(devpool_queue *queue)
{
    queue->state = DP_QUEUE_RETIRED;
    queue->clock = queue->fenced;
    if (queue->kind != DP_QUEUE_WRAPPED)
        (void)DP_CALL_RUNTIME(queue->device, stream_destroy, queue->stream);
}

devpool_status devpool_queue_destroy(devpool_queue *queue)
{
    if (!queue)
        return DEVPOOL_OK;
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    if (queue->kind == DP_QUEUE_OF_LIBRARY)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "a thread's own queue cannot be destroyed: it belongs to the library");
    DP_TRY(devpool_queue_wait_callbacks(queue));
    /* Once the driver has shut down at exit, no work runs. */
    devpool_status status = dp_mark_fence(dp_mark_now(queue));
    DP_TRY(status == DEVPOOL_ERROR_NO_DEVICE ? DEVPOOL_OK : status);
    pthread_mutex_lock(&queue->lock);
    retire(queue);
    pthread_mutex_unlock(&queue->lock);
    dp_queue_give_back(dp_queue_refer(queue));
    return DEVPOOL_OK;
}

bool dp_queue_pin(devpool_queue *queue)
{
    if (queue->state != DP_QUEUE_ALIVE)
        return false;
    pthread_mutex_lock(&queue->lock);
    if (queue->state == DP_QUEUE_ALIVE)
        return true;
    pthread_mutex_unlock(&queue->lock);
    return false;
}

void dp_queue_unpin(devpool_queue *queue)
{
    pthread_mutex_unlock(&queue->lock);
}

void dp_queues_fence(void)
{
    for (devpool_queue *queue = queues; queue; queue = queue->next)
        if (queue->state == DP_QUEUE_ALIVE)
            dp_mark_fence(dp_mark_now(queue));
}

/* The objects stay taken: their owners may still pass them, and are told that they are gone. */
void dp_queues_forget(const dp_device *gpu)
{
    reset_at[gpu->runtime == &dp_sim_runtime][gpu->gpu] = ++dp_resets;
    for (devpool_queue *queue = queues; queue; queue = queue->next) {
        if (queue->device != gpu)
            continue;
        if (queue->state == DP_QUEUE_ALIVE)
            devpool_queue_wait_callbacks(queue);
        pthread_mutex_lock(&queue->lock);
        queue->done = queue->fenced = queue->clock;
        if (queue->state == DP_QUEUE_ALIVE)
            retire(queue);
        for (size_t i = 0; i < DP_QUEUE_FENCES; i++) {
            if (queue->fences[i].event)
                (void)DP_CALL_RUNTIME(queue->device, event_destroy, queue->fences[i].event);
            queue->fences[i].event = NULL;
        }
        pthread_mutex_unlock(&queue->lock);
    }
}

bool dp_reset_since(const dp_device *device, unsigned resets)
{
    if (device->kind == DP_DEVICE_GPU)
        return reset_at[device->runtime == &dp_sim_runtime][device->gpu] > resets;
    return device->kind == DP_DEVICE_PINNED && dp_resets > resets;
}

devpool_stream devpool_queue_stream(const devpool_queue *queue)
{
    return queue->stream;
}

const char *devpool_queue_device(const devpool_queue *queue)
{
    return queue->device->name;
}

devpool_status devpool_queue_wait(devpool_queue *queue)
{
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    return dp_mark_wait(dp_mark_now(queue));
}

devpool_status devpool_queue_query(devpool_queue *queue, bool *done)
{
    bool answer;
    if (!done)
        return dp_fail_null("done");
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    DP_TRY(dp_queue_not_capturing(queue));
    DP_TRY(DP_CALL_RUNTIME(queue->device, stream_query, queue->stream, &answer));
    *done = answer;
    return DEVPOOL_OK;
}
