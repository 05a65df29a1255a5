/* Spilling: under pressure, the device sides that were used longest ago go to the host.
 *
 * A spill queues its copy and its free on the card's download queue, and waits for neither. The
 * pool then orders the block's next owner after both. So one buffer's download runs beside the
 * upload into the room that the one before it left. */
#include "buffer/storage.h"
#include "limit/counter.h"
#include "pool/pool.h"

/* How many allocations make their own room after the pool has had to ask for it. */
#define SPILLS_AHEAD 64
/* How long a storage that another thread has locked is waited for, if there is no other. */
#define PATIENCE_US 1000000
#define NAP_US 50

DP_FORK_SAFE_MUTEX(list_lock, DP_LAYER_ABOVE_POOL);
static dp_storage *oldest, *newest;
static atomic_size_t listed;
static _Atomic uint64_t rounds, departures;

DP_FORK_SAFE_MUTEX(start_lock, DP_LAYER_ABOVE_POOL);
static atomic_bool started;

static atomic_int ahead;
static _Thread_local bool spilling, host_refused;

bool dp_spill_allowed(const dp_storage *storage)
{
    const dp_block *block = storage->blocks[DEVPOOL_DEVICE];
    const dp_block *host = storage->blocks[DEVPOOL_HOST];
    return block && (block->origin == DP_FROM_POOL || block->origin == DP_OWNED) &&
           !(host && host->origin == DP_BORROWED) && !storage->scoped &&
           !(storage->flags & DEVPOOL_BUFFER_NO_SPILL);
}

static void unlink_storage(dp_storage *storage)
{
    dp_storage *older = storage->older, *newer = storage->newer;
    if (older)
        atomic_store_explicit(&older->newer, newer, memory_order_relaxed);
    else
        oldest = newer;
    *(newer ? &newer->older : &newest) = older;
    storage->listed_on = NULL;
}

void dp_spill_unlist(dp_storage *storage)
{
    if (!storage->listed_on)
        return;
    listed--;
    DP_LOCK_UNTIL_END(&list_lock);
    unlink_storage(storage);
}

void dp_spill_note_use(dp_storage *storage)
{
    if (!dp_spill_allowed(storage)) {
        dp_spill_unlist(storage);
        return;
    }
    if (storage->listed_on == storage->gpu && !storage->newer)
        return;
    DP_LOCK_UNTIL_END(&list_lock);
    if (storage->listed_on)
        unlink_storage(storage);
    else
        listed++;
    storage->older = newest;
    atomic_store_explicit(&storage->newer, NULL, memory_order_relaxed);
    if (newest)
        atomic_store_explicit(&newest->newer, storage, memory_order_relaxed);
    else
        oldest = storage;
    newest = storage;
    storage->listed_on = storage->gpu;
}

static bool lies_in(const dp_device *gpu, const dp_counter *scope)
{
    dp_counter *counter;
    return dp_counter_of_device(gpu, &counter) == DEVPOOL_OK && dp_counter_within(counter, scope);
}

/* Fails for a storage whose last handle has just gone. */
static bool take_reference(dp_storage *storage)
{
    size_t count = storage->references;
    while (count && !atomic_compare_exchange_weak(&storage->references, &count, count + 1))
        continue;
    return count != 0;
}

/* The oldest storage in `scope` that this round has not tried, locked and with a reference. */
static dp_storage *pick(const dp_counter *scope, uint64_t round, bool *contended)
{
    pthread_mutex_lock(&list_lock);
    dp_storage *storage = oldest;
    for (; storage; storage = storage->newer) {
        if (storage->tried_in == round || !lies_in(storage->listed_on, scope))
            continue;
        if (pthread_mutex_trylock(&storage->lock) != 0) {
            *contended |= !storage->occupied;
            continue;
        }
        /* What a later round has tried will do for this one, or two would undo each other's notes.
         */
        bool tried = storage->tried_in > round;
        storage->tried_in = dp_max(storage->tried_in, round);
        if (!tried && !storage->hold_count && take_reference(storage))
            break;
        pthread_mutex_unlock(&storage->lock);
    }
    pthread_mutex_unlock(&list_lock);
    return storage;
}

static devpool_status spill(dp_storage *storage)
{
    devpool_queue *downloads;
    DP_TRY(dp_storage_refresh(storage));
    if (dp_address_is_out(storage) || !dp_spill_allowed(storage))
        return DEVPOOL_ERROR_BUSY;
    DP_TRY(dp_queue_of_job(storage->gpu, DP_JOB_DOWNLOADS, &downloads));
    DP_TRY(dp_block_order(storage->blocks[DEVPOOL_DEVICE], dp_whole(storage), true, downloads));
    DP_TRY(dp_storage_vacate(storage, DEVPOOL_DEVICE, downloads, downloads));
    storage->spills++;
    dp_transfer_count(storage->gpu, DP_SPILL, storage->size);
    departures++;
    return DEVPOOL_OK;
}

/* Spills at least `bytes` and `count` storages in `scope`, if it can. Returns how many bytes, or 1
 * if only another thread did meanwhile. */
static size_t spill_bytes(const dp_counter *scope, size_t bytes, size_t count, long patience_us)
{
    uint64_t round = ++rounds, departed = departures;
    size_t freed = 0;
    if (spilling)
        return 0;
    spilling = true;
    for (size_t spilled = 0; freed < bytes || spilled < count;) {
        bool contended = false;
        dp_storage *storage = pick(scope, round, &contended);
        if (storage) {
            devpool_status status = spill(storage);
            freed += status == DEVPOOL_OK ? storage->size : 0;
            spilled += status == DEVPOOL_OK;
            host_refused |= status == DEVPOOL_ERROR_OUT_OF_MEMORY;
            pthread_mutex_unlock(&storage->lock);
            dp_storage_unref(storage);
        } else if (!freed && contended && (patience_us -= NAP_US) > 0) {
            dp_sleep_us(NAP_US);
        } else {
            break;
        }
    }
    spilling = false;
    return freed ? freed : departures != departed;
}

static size_t reclaim(void *arg, const char *name, size_t bytes)
{
    dp_counter *scope;
    (void)arg;
    size_t freed = dp_blocks_reap();
    if (freed || dp_counter_of_scope(name, &scope) != DEVPOOL_OK)
        return freed;
    /* The pool asks for its whole request, though it may lack only a part; it will ask again.
     * But it asks only so many times, and small buffers may free no page until most are gone. */
    freed = spill_bytes(scope, bytes / 16, listed / 256 + 1, PATIENCE_US);
    if (freed)
        ahead = SPILLS_AHEAD;
    return freed;
}

devpool_status dp_spill_start(void)
{
    if (started)
        return DEVPOOL_OK;
    DP_LOCK_UNTIL_END(&start_lock);
    devpool_status status = started ? DEVPOOL_OK : devpool_reclaimer_add(reclaim, NULL);
    started = status == DEVPOOL_OK;
    return status;
}

/* Before the pool calls a reclaimer it waits for all that it has freed, which would let only one
 * copy be in flight. So while pressure lasts, what is sure to be lacking is spilled first. Every so
 * often the pool goes through its own steps again, in case others have memory to give. */
static void spill_ahead(devpool_pool *pool, size_t size, const dp_device *gpu)
{
    devpool_pool_stats stats = {.struct_size = offsetof(devpool_pool_stats, free_bytes)};
    dp_counter *counter;
    size_t free_bytes, total_bytes;
    if (dp_counter_of_device(gpu, &counter) != DEVPOOL_OK ||
        devpool_pool_get_stats(pool, &stats) != DEVPOOL_OK ||
        DP_CALL(gpu, memory_info, &free_bytes, &total_bytes) != DEVPOOL_OK)
        return;
    dp_room room = dp_counter_room(counter);
    if (size > total_bytes || (room.limit && size > room.limit))
        return;
    size_t at_hand =
        dp_min(room.room, free_bytes) + dp_excess(stats.reserved_bytes, stats.live_bytes);
    if (size > at_hand)
        spill_bytes(counter, size - at_hand, 0, 0);
}

devpool_status dp_spill_and_alloc(devpool_pool *pool, size_t size, devpool_queue *queue, void **ptr)
{
    if (ahead > 0 && ahead-- > 0)
        spill_ahead(pool, size, queue->device);
    host_refused = false;
    devpool_status status = devpool_pool_alloc(pool, size, queue->stream, ptr);
    if (status == DEVPOOL_OK) /* any thread may copy from it, to spill it */
        dp_pool_keep_in_place(pool, *ptr);
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY && host_refused)
        dp_set_error("the host has no room to spill to, and %s", devpool_last_error());
    return status;
}

devpool_status devpool_buffer_set_spillable(devpool_buffer *buffer, bool spillable)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    storage->flags &= ~DEVPOOL_BUFFER_NO_SPILL;
    storage->flags |= spillable ? 0 : DEVPOOL_BUFFER_NO_SPILL;
    if (!spillable || !storage->listed_on)
        dp_spill_note_use(storage);
    return DEVPOOL_OK;
}
