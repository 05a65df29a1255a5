/* Host callbacks. CUDA's own may not call CUDA, so each queue that has some gets a worker thread,
 * which waits for their marks. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/queue/queue.h"
#include <errno.h>
#include <stdlib.h>
#include <time.h>

#define IDLE_SECONDS 1

struct dp_callback {
    dp_callback *next;
    devpool_callback run;
    void *arg;
    dp_mark after;
};

static _Thread_local const devpool_queue *served;

/* The queue is locked. NULL once it has had no callback for a while. */
static dp_callback *take_next(devpool_queue *queue)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += IDLE_SECONDS;
    while (!queue->first_callback &&
           pthread_cond_timedwait(&queue->callbacks_changed, &queue->lock, &deadline) != ETIMEDOUT)
        continue;
    dp_callback *callback = queue->first_callback;
    if (callback)
        queue->first_callback = callback->next;
    return callback;
}

static void *work(void *arg)
{
    devpool_queue *queue = arg;
    served = queue;
    pthread_mutex_lock(&queue->lock);
    for (dp_callback *callback; (callback = take_next(queue));) {
        pthread_mutex_unlock(&queue->lock);
        callback->run(callback->arg, dp_mark_wait(callback->after));
        free(callback);
        pthread_mutex_lock(&queue->lock);
        queue->callbacks_run++;
        pthread_cond_broadcast(&queue->callbacks_changed);
    }
    queue->has_worker = false;
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static devpool_status append(devpool_queue *queue, dp_callback *callback)
{
    if (!queue->has_worker && !(queue->has_worker = dp_thread_start("devpool-queue", work, queue)))
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "no thread can be started for callbacks: %m");
    *(queue->first_callback ? &queue->last_callback->next : &queue->first_callback) = callback;
    queue->last_callback = callback;
    queue->callbacks_added++;
    pthread_cond_broadcast(&queue->callbacks_changed);
    return DEVPOOL_OK;
}

devpool_status devpool_queue_add_callback(devpool_queue *queue, devpool_callback run, void *arg)
{
    if (!run)
        return dp_fail_null("callback");
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    dp_mark after = dp_mark_now(queue);
    DP_TRY(dp_mark_fence(after));
    dp_callback *callback = calloc(1, sizeof *callback);
    if (!callback)
        return dp_fail_metadata();
    *callback = (dp_callback){.run = run, .arg = arg, .after = after};
    pthread_mutex_lock(&queue->lock);
    devpool_status status = append(queue, callback);
    pthread_mutex_unlock(&queue->lock);
    if (status != DEVPOOL_OK)
        free(callback);
    return status;
}

devpool_status devpool_queue_wait_callbacks(devpool_queue *queue)
{
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    if (served == queue)
        return dp_fail(DEVPOOL_ERROR_BUSY, "a callback cannot wait for its own queue's callbacks");
    DP_LOCK_UNTIL_END(&queue->lock);
    for (uint64_t added = queue->callbacks_added; queue->callbacks_run < added;)
        pthread_cond_wait(&queue->callbacks_changed, &queue->lock);
    return DEVPOOL_OK;
}
