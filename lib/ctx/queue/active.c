/* Which queue a call uses: the one given, the thread's active one, or one of the library's. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/queue/queue.h"
#include <stdlib.h>

/* A thread's queues on one card. */
typedef struct of_thread {
    struct of_thread *next;
    const dp_device *device;
    dp_queue_ref active, own;
} of_thread;

static _Thread_local of_thread *mine;
static pthread_key_t thread_end;
static bool has_thread_end;

DP_FORK_SAFE_MUTEX(jobs_lock, DP_LAYER_CTX + 1);
static dp_queue_ref jobs[2][DP_MAX_GPUS][DP_JOBS]; /* real cards, then simulated ones */

/* The thread's own queues go to later threads, so ending one makes no driver call. */
static void end_thread(void *arg)
{
    (void)arg;
    while (mine) {
        of_thread *entry = mine;
        mine = entry->next;
        dp_queue_give_back(entry->own);
        free(entry);
    }
}

__attribute__((constructor(DP_LAYER_CTX))) static void watch_threads(void)
{
    has_thread_end = pthread_key_create(&thread_end, end_thread) == 0;
}

static of_thread *entry_of(const dp_device *device)
{
    of_thread *entry = mine;
    while (entry && entry->device != device)
        entry = entry->next;
    if (entry || !(entry = calloc(1, sizeof *entry)))
        return entry;
    *entry = (of_thread){.next = mine, .device = device};
    if (has_thread_end)
        pthread_setspecific(thread_end, entry);
    return mine = entry;
}

/* Gives the queue that `ref` names, after making it name a live one. */
static devpool_status keep_borrowed(dp_device *device, dp_queue_ref *ref, devpool_queue **queue)
{
    if (!(*queue = dp_queue_if_alive(*ref))) {
        DP_TRY(dp_queue_borrow(device, queue));
        *ref = (dp_queue_ref){*queue, (*queue)->serial};
    }
    return DEVPOOL_OK;
}

static devpool_status active_on(dp_device *device, devpool_queue **queue)
{
    of_thread *entry = entry_of(device);
    if (!entry)
        return dp_fail_metadata();
    *queue = dp_queue_if_alive(entry->active);
    return *queue ? DEVPOOL_OK : keep_borrowed(device, &entry->own, queue);
}

devpool_status dp_gpu_get(const char *name, dp_device **device)
{
    if (!name) {
        int count, gpu;
        DP_TRY(dp_options_check());
        const dp_runtime *runtime = dp_default_runtime();
        DP_TRY(dp_runtime_start(runtime, &count));
        DP_TRY(runtime->gpu_current(&gpu));
        return dp_device_of_gpu(runtime, gpu, device);
    }
    DP_TRY(dp_device_get(name, device));
    if ((*device)->kind != DP_DEVICE_GPU)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s is not a card: write gpu:N or sim:N",
                       (*device)->name);
    return DEVPOOL_OK;
}

static devpool_status check(const devpool_queue *queue)
{
    dp_queue_state state = queue->state;
    if (dp_likely(state == DP_QUEUE_ALIVE))
        return DEVPOOL_OK;
    return state == DP_QUEUE_FORKED
               ? dp_fail_forked()
               : dp_fail(DEVPOOL_ERROR_INVALID, "the queue was destroyed, or its card was reset");
}

devpool_status dp_queue_resolve(devpool_queue *given, dp_device *device, devpool_queue **queue)
{
    if (!given) {
        if (!device)
            DP_TRY(dp_gpu_get(NULL, &device));
        DP_TRY(active_on(device, &given));
    }
    DP_TRY(check(given));
    if (device && given->device != device)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the queue is on %s, not on %s", given->device->name,
                       device->name);
    *queue = given;
    return DEVPOOL_OK;
}

devpool_status dp_queue_of_job(dp_device *device, dp_queue_job job, devpool_queue **queue)
{
    dp_queue_ref *of_gpu = jobs[device->runtime == &dp_sim_runtime][device->gpu];
    DP_LOCK_UNTIL_END(&jobs_lock);
    DP_TRY(keep_borrowed(device, &of_gpu[job], queue));
    return check(*queue);
}

devpool_status devpool_queue_active(const char *name, devpool_queue **queue)
{
    dp_device *device;
    if (!queue)
        return dp_fail_null("queue");
    DP_TRY(dp_gpu_get(name, &device));
    return dp_queue_resolve(NULL, device, queue);
}

devpool_status devpool_queue_activate(devpool_queue *queue, devpool_queue **previous)
{
    if (!queue)
        return dp_fail_null("queue");
    DP_TRY(check(queue));
    of_thread *entry = entry_of(queue->device);
    if (!entry)
        return dp_fail_metadata();
    if (previous)
        DP_TRY(dp_queue_resolve(NULL, queue->device, previous));
    entry->active = dp_queue_refer(queue);
    return DEVPOOL_OK;
}
