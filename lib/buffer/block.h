/* A block is the memory of one side, with the queued work that uses it. Its owner guards it. */
#ifndef DP_BUFFER_BLOCK_H
#define DP_BUFFER_BLOCK_H

#include "buffer/state.h"
#include "core/error.h"
#include "core/lock.h"
#include "ctx/queue/queue.h"

/* Makes a growing array hold at least `count` items. */
devpool_status dp_array_grow(void *items, size_t *capacity, size_t count, size_t item_size);
#define DP_ARRAY_RESERVE(items, capacity, count)                                                   \
    (dp_likely((count) <= (capacity))                                                              \
         ? DEVPOOL_OK                                                                              \
         : dp_array_grow(&(items), &(capacity), count, sizeof *(items)))

/* Queued work that reads or writes some bytes. */
typedef struct dp_touch {
    dp_extent extent;
    dp_mark mark;
    uint64_t follower; /* the serial of the last queue that waited for it */
    bool writes;
} dp_touch;

typedef enum dp_origin {
    DP_FROM_POOL,
    DP_FROM_WORKSPACE,
    DP_OWNED,
    DP_BORROWED /* its deleter, if any, tells the lender */
} dp_origin;

typedef struct dp_loan dp_loan;

typedef struct dp_block {
    char *ptr;
    size_t size;
    devpool_side side;
    dp_origin origin;
    const dp_device *device; /* whose memory it is */
    dp_device *gpu;          /* of its buffer, or NULL */
    devpool_pool *pool;
    devpool_deleter deleter;
    void *arg;
    size_t charged;
    unsigned resets; /* dp_resets when it was made */

    dp_touch *touches; /* oldest first */
    size_t touch_count, touch_capacity;
    /* It is passing between queues, so its next release is fenced at once. A late fence would also
     * cover, and so make others wait for, whatever was queued since. */
    bool in_demand;

    /* While it is parked. */
    struct dp_block *next;
    dp_loan *graphs;
    bool awaits_gpu; /* any stream may still be using it */
} dp_block;

static inline dp_extent dp_block_whole(const dp_block *block)
{
    return (dp_extent){0, block->size};
}

/* Of what workspaces and runners hand out. */
#define DP_WORKSPACE_ALIGNMENT 256

/* Host pools align to less than a card's, so a workspace's block has slack to align in. */
static inline size_t dp_block_slack(const dp_device *device)
{
    return dp_excess(DP_WORKSPACE_ALIGNMENT, device->context.alignment);
}

static inline char *dp_block_start(const dp_block *block)
{
    return (char *)dp_round_up((uintptr_t)block->ptr, DP_WORKSPACE_ALIGNMENT);
}

/* The bytes from that start on. NULL is allowed. */
static inline size_t dp_block_capacity(const dp_block *block)
{
    return block ? block->size - dp_block_slack(block->device) : 0;
}

/* touch.c */

/* The most touches that one step of a call adds to a block. */
#define DP_SPARE_TOUCHES 8

/* Makes room for a step's touches, and `more`. */
static inline devpool_status dp_block_reserve(dp_block *block, size_t more)
{
    return DP_ARRAY_RESERVE(block->touches, block->touch_capacity,
                            block->touch_count + DP_SPARE_TOUCHES + more);
}

/* Notes work that is queued already, in reserved room. */
void dp_block_touch(dp_block *block, dp_extent extent, bool writes, dp_mark mark);

/* The first touch, not known to have completed, that an access must follow; or NULL. */
dp_touch *dp_block_hazard(dp_block *block, dp_extent extent, bool writes,
                          const devpool_queue *queue);

/* Orders an access after the touches that it must follow: on `queue`, or with none on the host. */
devpool_status dp_block_order(dp_block *block, dp_extent extent, bool writes, devpool_queue *queue);

/* The host waits, for the sake of a capturing queue, for all that can be waited for. */
devpool_status dp_block_order_for_capture(dp_block *block, dp_extent extent, bool writes);

/* The queue that is already ordered after every touch, if there is one. */
devpool_queue *dp_block_last_user(const dp_block *block);

/* block.c */

/* Above 0 while this thread holds a lock of this layer and runs code that may call back into it. */
extern _Thread_local unsigned dp_calling_out;

/* Locks; but while calling out it fails with BUSY rather than wait, which could deadlock. */
devpool_status dp_lock_contended(pthread_mutex_t *lock);
static inline devpool_status dp_lock(pthread_mutex_t *lock)
{
    return dp_likely(pthread_mutex_trylock(lock) == 0) ? DEVPOOL_OK : dp_lock_contended(lock);
}

dp_device *dp_device_of_pool(devpool_pool *pool);

/* Makes a block like `model`. With a queue, all of it is first written by the work there so far. */
devpool_status dp_block_new(dp_block model, devpool_queue *queue, dp_block **out);

/* Frees the record alone. NULL is allowed. */
void dp_block_forget(dp_block *block);

/* In the order of `queue`. A host pool may be given none: its block is then free to use at once. */
devpool_status dp_block_alloc(devpool_pool *pool, size_t size, dp_device *gpu, devpool_queue *queue,
                              dp_block **out);

/* Whether a reset of the card has taken its memory. */
static inline bool dp_block_lost(const dp_block *block)
{
    return block && block->resets != dp_resets && dp_reset_since(block->device, block->resets);
}

/* Frees a block after its touches: on `queue`, one of the library's, if that is given. If it cannot
 * be done now, the block is parked. Leaves a workspace's block to the workspace. NULL is allowed.
 * Keeps the last error. */
void dp_block_discard(dp_block *block, devpool_queue *queue);

/* Tries the parked blocks again. Returns how many bytes it freed. */
size_t dp_blocks_reap(void);

/* transfer.c. These order and note nothing, unless they say so. */

devpool_status dp_queue_fill(devpool_queue *queue, void *to, unsigned char byte, size_t size);

/* `queue` is NULL from host to host, and only then. */
devpool_status dp_block_copy(dp_block *to, size_t to_offset, const dp_block *from, dp_extent extent,
                             devpool_queue *queue);

/* The same, ordered and noted. From host to host it ignores the queue. */
devpool_status dp_block_transfer(dp_block *to, size_t to_offset, dp_block *from, dp_extent extent,
                                 devpool_queue *queue);

#endif
