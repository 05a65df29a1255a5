/* Queues, and marks that name a point in one without costing an event.
 *
 * A queue has a clock that moves on at every fence, which is an event on its stream. A mark is the
 * tick of the next fence. That fence is recorded only when something needs to wait for the mark, so
 * work that stays on one queue records none.
 *
 * Queue objects are never freed. A destroyed one serves again once its work has completed, with its
 * clock running on, so marks need no reference counts. */
#ifndef DP_CTX_QUEUE_QUEUE_H
#define DP_CTX_QUEUE_QUEUE_H

#include "ctx/device/device.h"
#include <devpool/queue.h>
#include <pthread.h>
#include <stdatomic.h>

/* An older fence gives its event to a newer one, which covers it. */
#define DP_QUEUE_FENCES 128

typedef enum dp_queue_state {
    DP_QUEUE_RETIRED,
    DP_QUEUE_ALIVE,
    DP_QUEUE_FORKED
} dp_queue_state;

typedef enum dp_queue_kind {
    DP_QUEUE_CREATED,
    DP_QUEUE_WRAPPED,
    DP_QUEUE_OF_LIBRARY
} dp_queue_kind;

typedef struct dp_callback dp_callback;

struct devpool_queue {
    dp_device *device;
    devpool_stream stream;
    _Atomic dp_queue_state state;
    _Atomic uint64_t serial; /* of this life; unique in the process */
    _Atomic uint64_t clock;  /* the tick of the next fence */
    _Atomic uint64_t done;   /* marks up to here have completed */

    pthread_mutex_t lock; /* guards the fences, and keeps the stream from being destroyed */
    uint64_t fenced;
    struct {
        void *event;
        uint64_t tick;
    } fences[DP_QUEUE_FENCES];

    /* Guarded by the list of queues. */
    devpool_queue *next;
    dp_queue_kind kind;
    bool taken; /* has an owner, a thread or a job */

    /* Guarded by `lock`. */
    pthread_cond_t callbacks_changed;
    dp_callback *first_callback, *last_callback;
    uint64_t callbacks_added, callbacks_run;
    bool has_worker;
};

/* The work on a queue up to some moment. With no queue, none. */
typedef struct dp_mark {
    devpool_queue *queue;
    uint64_t tick;
} dp_mark;

/* One life of a queue, for those who may outlast it. */
typedef struct dp_queue_ref {
    devpool_queue *queue;
    uint64_t serial;
} dp_queue_ref;

static inline dp_queue_ref dp_queue_refer(devpool_queue *queue)
{
    return (dp_queue_ref){queue, queue ? queue->serial : 0};
}

/* The queue, or NULL if it has been destroyed. */
static inline devpool_queue *dp_queue_if_alive(dp_queue_ref ref)
{
    return ref.queue && ref.queue->serial == ref.serial && ref.queue->state != DP_QUEUE_RETIRED
               ? ref.queue
               : NULL;
}

/* All that is queued so far. */
static inline dp_mark dp_mark_now(devpool_queue *queue)
{
    return (dp_mark){queue, queue ? queue->clock : 0};
}

/* The same; of a destroyed queue, all that was queued while it lived. */
static inline dp_mark dp_mark_of_ref(dp_queue_ref ref)
{
    return dp_mark_now(ref.queue && ref.queue->serial == ref.serial ? ref.queue : NULL);
}

/* Whether the mark is already known to have completed. */
static inline bool dp_mark_done(dp_mark mark)
{
    return !mark.queue || mark.tick <= mark.queue->done;
}

/* These fail with CAPTURE if the mark has no fence yet and its stream is capturing. */
devpool_status dp_mark_fence(dp_mark mark);
devpool_status dp_mark_wait(dp_mark mark);
/* Makes the later work of `follower`, which is not capturing, wait for the mark. The host waits
 * instead if there is no follower, or the two are of different runtimes. */
devpool_status dp_mark_follow(dp_mark mark, devpool_queue *follower);
/* Asks the driver, if the mark has a fence. */
bool dp_mark_poll(dp_mark mark);

/* The id of the capture that the queue's stream is in, or 0. */
devpool_status dp_queue_capture(const devpool_queue *queue, uint64_t *capture);
/* Fails with CAPTURE if there is one. */
devpool_status dp_queue_not_capturing(const devpool_queue *queue);

/* Keeps a queue's stream from being destroyed. False, with nothing held, if it has been. */
bool dp_queue_pin(devpool_queue *queue);
void dp_queue_unpin(devpool_queue *queue);

/* Fences every queue that is not capturing, so that no mark needs a fence during a capture. */
void dp_queues_fence(void);

/* Ends a card's queues before its context is reset. */
void dp_queues_forget(const dp_device *gpu);

/* How many times a card has been reset. */
extern atomic_uint dp_resets;
/* Whether a device's memory has been dropped since `dp_resets` had this value. */
bool dp_reset_since(const dp_device *device, unsigned resets);

/* A queue of the library's own, taken until it is given back with its stream still alive. */
devpool_status dp_queue_borrow(dp_device *device, devpool_queue **queue);
void dp_queue_give_back(dp_queue_ref ref);

/* active.c */

/* A card by name, or the current GPU. */
devpool_status dp_gpu_get(const char *name, dp_device **device);

/* `given`, once checked to be usable and on `device`, or else the active queue there. A NULL device
 * is the given queue's, or the current GPU. */
devpool_status dp_queue_resolve(devpool_queue *given, dp_device *device, devpool_queue **queue);

/* Each card has a queue for each of these, so that they overlap. They never capture. */
typedef enum dp_queue_job {
    DP_JOB_UPLOADS,
    DP_JOB_DOWNLOADS,
    DP_JOB_FREES,
    DP_JOBS
} dp_queue_job;
devpool_status dp_queue_of_job(dp_device *device, dp_queue_job job, devpool_queue **queue);

#endif
