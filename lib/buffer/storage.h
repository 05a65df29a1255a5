/* What the handles of a buffer share.
 *
 * Locks, in order: a workspace; storages, by address; the list of spillable storages, which only
 * try-locks them; then queues, pools and limits. Unless a comment says otherwise, a function
 * declared here is called with the storage locked. Offsets are in bytes.
 *
 * Calls change the states only after every step that can fail. The steps before only bring stale
 * bytes up to date, which changes no contents. */
#ifndef DP_BUFFER_STORAGE_H
#define DP_BUFFER_STORAGE_H

#include "buffer/block.h"

/* Who accesses a side: a thread the host, a queue the device. */
typedef struct dp_user {
    devpool_side side;
    dp_queue_ref queue;
    pthread_t thread;
} dp_user;

/* Acquires, not yet released, that gave one user the same address. */
typedef struct dp_hold {
    const devpool_buffer *handle;
    dp_user user;
    dp_extent extent;
    size_t count;
    bool writes, captured;
} dp_hold;

/* An address that a DLPack consumer or a graph may use at any moment. */
struct dp_loan {
    dp_loan *next;
    devpool_side side;
    dp_extent extent;
    bool writes;
    bool any_stream; /* not only `queue` */
    dp_queue_ref queue;
    uint64_t capture;  /* of a graph */
    atomic_int owners; /* the storage and the borrower */
};

typedef struct dp_storage {
    pthread_mutex_t lock;
    atomic_size_t references;
    devpool_type type;
    size_t element, size;
    dp_device *gpu; /* NULL if it has a host side only */
    devpool_pool *pools[2];
    dp_block *blocks[2];
    dp_states states;
    unsigned flags;
    bool read_only;
    bool scoped;         /* it ends with a workspace's scope */
    bool closing;        /* that scope may be about to close */
    const char *ended;   /* why it can no longer be used */
    atomic_int occupied; /* its lock is held by a call that may be waiting for memory */

    dp_hold *holds;
    size_t hold_count, hold_capacity;
    pthread_cond_t released;
    size_t waiters;
    size_t pointers[2]; /* that are out */
    dp_loan *loans;

    /* Guarded by the list of spillable storages; `listed_on` by the storage's lock as well. */
    struct dp_storage *older;
    _Atomic(struct dp_storage *) newer;
    const dp_device *listed_on;
    uint64_t tried_in; /* the last round of spilling that looked at it */

    uint64_t copies[2], copied_bytes[2]; /* to each side */
    uint64_t spills;
} dp_storage;

struct devpool_buffer {
    dp_storage *storage;
    bool is_view;
    dp_extent extent; /* of a view */
};

static inline dp_extent dp_whole(const dp_storage *storage)
{
    return (dp_extent){0, storage->size};
}

static inline dp_extent dp_extent_of(const devpool_buffer *buffer)
{
    return buffer->is_view ? buffer->extent : dp_whole(buffer->storage);
}

static inline const char *dp_side_name(devpool_side side)
{
    return side == DEVPOOL_HOST ? "host" : "device";
}

/* buffer.c */

/* Checks that the storage can be used, and brings what its loans may have done into account. */
devpool_status dp_storage_refresh(dp_storage *storage);

/* Locks a handle's storage and refreshes it. After a failure it is not locked. */
devpool_status dp_buffer_enter(const devpool_buffer *buffer);

/* The same, until the end of the enclosing block. Returns from the caller after a failure. */
#define DP_LOCK_BUFFER(buffer)                                                                     \
    DP_TRY(dp_buffer_enter(buffer));                                                               \
    DP_UNLOCK_AT_END(&(buffer)->storage->lock)

/* Makes room for one step of a call, and for the release of every hold. */
devpool_status dp_storage_reserve(dp_storage *storage);

/* Needs no lock. */
void dp_storage_unref(dp_storage *storage);

/* Gives up both sides and all loans. */
void dp_storage_clear(dp_storage *storage);

/* The bytes of `count` elements at `offset` in a handle. */
devpool_status dp_buffer_bounds(const devpool_buffer *buffer, size_t offset, size_t count,
                                dp_extent *extent);

/* The card that a buffer's device name stands for: NULL for a name of the host. Needs no lock. */
devpool_status dp_buffer_gpu(const char *name, dp_device **gpu, dp_device **host);

devpool_status dp_check_size(size_t length, size_t element);
devpool_status dp_check_side(const dp_storage *storage, devpool_side side);
devpool_status dp_check_writable(const dp_storage *storage);
bool dp_address_is_out(const dp_storage *storage);
/* Fails with BUSY if it is acquired or its address is out. */
devpool_status dp_check_movable(const dp_storage *storage);

/* `given`, checked, or the active queue of the storage's card; NULL if it has none. */
devpool_status dp_storage_queue(const dp_storage *storage, devpool_queue *given,
                                devpool_queue **queue);
/* The same for a queue that is about to get a copy, and so must not be capturing. */
devpool_status dp_storage_copy_queue(const dp_storage *storage, devpool_queue *given,
                                     devpool_queue **queue);

/* sync.c. A queue is as the user gave it, unless noted. */

/* Allocates `size` bytes for a side, keeping this storage from being spilled meanwhile. */
devpool_status dp_storage_alloc(dp_storage *storage, devpool_side side, size_t size,
                                devpool_queue *queue, dp_block **block);

/* Makes sure that a side exists. */
devpool_status dp_storage_provide(dp_storage *storage, devpool_side side, devpool_queue *queue);

/* Replaces a side, and discards the old block as dp_block_discard does. Leaves the states alone. */
void dp_storage_replace(dp_storage *storage, devpool_side side, dp_block *block,
                        devpool_queue *free_on);

/* Queues what makes current on a side those bytes of an extent that pass a filter. */
devpool_status dp_storage_bring(dp_storage *storage, devpool_side side, dp_extent extent,
                                dp_filter filter, devpool_queue *queue);

/* Gives up a side after copying what only it has. */
devpool_status dp_storage_vacate(dp_storage *storage, devpool_side side, devpool_queue *queue,
                                 devpool_queue *free_on);

/* Waits until the host may access an extent, with the lock dropped meanwhile. */
devpool_status dp_storage_await(dp_storage *storage, dp_extent extent, bool writes);

static inline void dp_storage_count_copy(dp_storage *storage, devpool_side to, size_t bytes)
{
    storage->copies[to]++;
    storage->copied_bytes[to] += bytes;
}

/* access.c */

/* Fails with BUSY if an access clashes with a hold of anyone but `user`, which may be NULL. */
devpool_status dp_check_holds(const dp_storage *storage, dp_extent extent, bool writes,
                              const dp_user *user);

/* Syncs a side, and counts one more of its pointers as out. */
devpool_status dp_storage_lend(const devpool_buffer *buffer, devpool_side side, unsigned access,
                               devpool_queue *queue, void **ptr);

/* loan.c */

/* Adds a loan like `model`. Its borrower ends it with dp_loan_end, which needs no lock. */
devpool_status dp_loan_begin(dp_storage *storage, const dp_loan *model, dp_loan **out);
void dp_loan_end(void *arg);

/* Lends part of the device side to the graph that a queue is being captured into. */
devpool_status dp_loan_to_graph(dp_storage *storage, dp_extent extent, bool writes,
                                devpool_queue *queue, uint64_t capture);

/* Notes that each loan may have been used just now, and removes those that have ended. */
devpool_status dp_loans_settle(dp_storage *storage);

/* Removes the loans that have ended from a list. True if none is left. */
bool dp_loans_prune(dp_loan **loans);

/* spill.c */

/* Needs no lock. */
devpool_status dp_spill_start(void);

/* Whether it may be spilled whenever it is not in use. */
bool dp_spill_allowed(const dp_storage *storage);

/* Makes it the last to be spilled, or takes it off the list if it may not be. */
void dp_spill_note_use(dp_storage *storage);
void dp_spill_unlist(dp_storage *storage);

/* devpool_pool_alloc, for a card. */
devpool_status dp_spill_and_alloc(devpool_pool *pool, size_t size, devpool_queue *queue,
                                  void **ptr);

/* copy.c */

/* Copies what the device side holds, current or not, to any host memory, and waits for that. */
devpool_status dp_storage_peek(dp_storage *storage, dp_extent extent, devpool_queue *queue,
                               void *to);

/* reshape.c */

/* Makes outside memory, described by `model`, a side. Locks the storage itself. */
devpool_status dp_buffer_adopt(const devpool_buffer *buffer, dp_block model, devpool_queue *queue);

/* workspace.c */

/* Gives a storage that no other thread knows yet a side in the innermost scope. */
devpool_status dp_workspace_take_in(devpool_workspace *workspace, dp_storage *storage);

#endif
