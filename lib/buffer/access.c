/* Acquire and release, and the explicit style. With nothing to copy and no other queue to follow,
 * neither records an event. */
#include "buffer/storage.h"
#include "ctx/runtime/capture.h"

/* One access, once its arguments have been checked. */
typedef struct request {
    dp_storage *storage;
    dp_extent extent;
    bool reads, writes;
    dp_user user;
    devpool_queue *queue; /* on the host, as it was given */
} request;

static bool same_user(const dp_user *a, const dp_user *b)
{
    return a->side == b->side && (a->side == DEVPOOL_HOST ? pthread_equal(a->thread, b->thread)
                                                          : a->queue.serial == b->queue.serial);
}

devpool_status dp_check_holds(const dp_storage *storage, dp_extent extent, bool writes,
                              const dp_user *user)
{
    for (size_t i = 0; i < storage->hold_count && extent.start < extent.end; i++) {
        const dp_hold *hold = &storage->holds[i];
        if ((writes || hold->writes) && dp_overlap(hold->extent, extent) &&
            !(user && same_user(user, &hold->user)))
            return dp_fail(DEVPOOL_ERROR_BUSY,
                           "the buffer is busy: elements %zu to %zu are acquired for %s on the %s",
                           hold->extent.start / storage->element,
                           hold->extent.end / storage->element - 1,
                           hold->writes ? "writing" : "reading", dp_side_name(hold->user.side));
    }
    return DEVPOOL_OK;
}

static devpool_status name_user(const dp_storage *storage, devpool_side side, devpool_queue **queue,
                                dp_user *user)
{
    DP_TRY(dp_check_side(storage, side));
    if (side == DEVPOOL_DEVICE || *queue)
        DP_TRY(dp_storage_queue(storage, *queue, queue));
    *user = side == DEVPOOL_HOST ? (dp_user){.side = side, .thread = pthread_self()}
                                 : (dp_user){.side = side, .queue = dp_queue_refer(*queue)};
    return DEVPOOL_OK;
}

DP_INLINE devpool_status admit(dp_storage *storage, devpool_side side, unsigned access,
                               dp_extent extent, devpool_queue *queue, request *asked)
{
    if (dp_unlikely(!(access & DEVPOOL_READ_WRITE) ||
                    access & ~(DEVPOOL_READ_WRITE | DEVPOOL_WAIT_IF_BUSY)))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%#x is not an access: give DEVPOOL_READ, DEVPOOL_WRITE or both", access);
    asked->storage = storage;
    asked->extent = extent;
    asked->reads = access & DEVPOOL_READ;
    asked->writes = access & DEVPOOL_WRITE;
    if (asked->writes)
        DP_TRY(dp_check_writable(storage));
    for (;;) {
        asked->queue = queue;
        DP_TRY(name_user(storage, side, &asked->queue, &asked->user));
        devpool_status status = dp_check_holds(storage, extent, asked->writes, &asked->user);
        if (status == DEVPOOL_OK || !(access & DEVPOOL_WAIT_IF_BUSY))
            return status;
        storage->waiters++;
        pthread_cond_wait(&storage->released, &storage->lock);
        storage->waiters--;
        DP_TRY(dp_storage_refresh(storage));
    }
}

static bool is_empty(const request *asked)
{
    return asked->extent.start == asked->extent.end;
}

/* Queues all that the access needs. The host has still to wait for it. */
DP_INLINE devpool_status prepare(const request *asked)
{
    dp_storage *storage = asked->storage;
    devpool_side side = asked->user.side;
    if (dp_unlikely(!storage->blocks[side]))
        DP_TRY(dp_storage_provide(storage, side, asked->queue));
    if (asked->reads)
        DP_TRY(dp_storage_bring(storage, side, asked->extent, (dp_filter){0}, asked->queue));
    if (side == DEVPOOL_HOST)
        return DEVPOOL_OK;
    dp_spill_note_use(storage);
    return dp_block_order(storage->blocks[side], asked->extent, asked->writes, asked->queue);
}

/* A captured copy would run at each launch, and not now. So the side is made ready outside the
 * graph, and in full, since the graph may never be launched. */
static DP_NOINLINE devpool_status prepare_for_graph(const request *asked, uint64_t capture)
{
    dp_storage *storage = asked->storage;
    devpool_queue *uploads;
    DP_TRY(dp_queue_of_job(storage->gpu, DP_JOB_UPLOADS, &uploads));
    /* The pool sees only the other queue, and must not wait for the whole card. */
    dp_capture_announce();
    devpool_status status =
        dp_storage_bring(storage, DEVPOOL_DEVICE, asked->extent, (dp_filter){0}, uploads);
    dp_capture_withdraw();
    DP_TRY(status);
    DP_TRY(
        dp_block_order_for_capture(storage->blocks[DEVPOOL_DEVICE], asked->extent, asked->writes));
    return dp_loan_to_graph(storage, asked->extent, asked->writes, asked->queue, capture);
}

/* A release names only an address and a user, so acquires that agree in both share a hold. */
static void add_hold(const devpool_buffer *handle, const request *asked, bool captured)
{
    dp_storage *storage = asked->storage;
    for (dp_hold *hold = storage->holds; hold < storage->holds + storage->hold_count; hold++) {
        if (hold->extent.start != asked->extent.start || !same_user(&hold->user, &asked->user))
            continue;
        hold->extent.end = dp_max(hold->extent.end, asked->extent.end);
        hold->writes |= asked->writes;
        hold->captured &= captured;
        hold->count++;
        return;
    }
    storage->holds[storage->hold_count++] =
        (dp_hold){handle, asked->user, asked->extent, 1, asked->writes, captured};
}

static void drop_hold(dp_storage *storage, dp_hold *hold)
{
    if (--hold->count)
        return;
    const dp_hold *last = &storage->holds[--storage->hold_count];
    if (hold != last)
        *hold = *last;
    if (dp_unlikely(storage->waiters))
        pthread_cond_broadcast(&storage->released);
}

/* The hold that gave `ptr` to `user`; on the host, failing that, to any thread. */
static dp_hold *find_hold(dp_storage *storage, const void *ptr, const dp_user *user)
{
    dp_hold *found = NULL;
    for (dp_hold *hold = storage->holds; hold < storage->holds + storage->hold_count; hold++) {
        if (hold->user.side != user->side || !storage->blocks[user->side] ||
            storage->blocks[user->side]->ptr + hold->extent.start != ptr)
            continue;
        if (same_user(&hold->user, user))
            return hold;
        if (user->side == DEVPOOL_HOST || !dp_queue_if_alive(hold->user.queue))
            found = hold;
    }
    return found;
}

static devpool_status acquire(const devpool_buffer *buffer, devpool_side side, unsigned access,
                              dp_extent extent, devpool_queue *queue, void **out)
{
    dp_storage *storage = buffer->storage;
    request asked;
    uint64_t capture = 0;
    if (dp_unlikely(!out))
        return dp_fail(DEVPOOL_ERROR_INVALID, "the place for the address is NULL");
    DP_TRY(admit(storage, side, access, extent, queue, &asked));
    if (dp_unlikely(is_empty(&asked))) {
        *out = NULL;
        return DEVPOOL_OK;
    }
    DP_TRY(DP_ARRAY_RESERVE(storage->holds, storage->hold_capacity, storage->hold_count + 1));
    if (side == DEVPOOL_DEVICE)
        DP_TRY(dp_queue_capture(asked.queue, &capture));
    DP_TRY(dp_unlikely(capture) ? prepare_for_graph(&asked, capture) : prepare(&asked));

    void *ptr = storage->blocks[side]->ptr + extent.start;
    add_hold(buffer, &asked, capture != 0);
    if (side == DEVPOOL_HOST) {
        devpool_status status = dp_storage_await(storage, extent, asked.writes);
        if (status != DEVPOOL_OK) {
            dp_hold *hold = find_hold(storage, ptr, &asked.user);
            if (hold)
                drop_hold(storage, hold);
            return status;
        }
    }
    if (asked.writes)
        dp_states_set(&storage->states, extent, dp_on(side));
    *out = ptr;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_acquire(devpool_buffer *buffer, devpool_side side, unsigned access,
                                      devpool_queue *queue, void **ptr)
{
    DP_LOCK_BUFFER(buffer);
    return acquire(buffer, side, access, dp_extent_of(buffer), queue, ptr);
}

devpool_status devpool_buffer_acquire_range(devpool_buffer *buffer, devpool_side side,
                                            unsigned access, size_t offset, size_t count,
                                            devpool_queue *queue, void **ptr)
{
    dp_extent extent;
    DP_LOCK_BUFFER(buffer);
    DP_TRY(dp_buffer_bounds(buffer, offset, count, &extent));
    return acquire(buffer, side, access, extent, queue, ptr);
}

static void note_device_work(dp_block *block, dp_extent extent, bool writes, dp_mark mark)
{
    dp_block_touch(block, extent, writes, mark);
    if (dp_unlikely(block->in_demand)) {
        block->in_demand = false;
        dp_mark_fence(mark); /* if this fails, whoever needs the fence tries again */
    }
}

devpool_status devpool_buffer_release(devpool_buffer *buffer, const void *ptr, devpool_queue *queue)
{
    if (dp_unlikely(!buffer))
        return dp_fail_null("buffer");
    if (!ptr)
        return DEVPOOL_OK;
    dp_storage *storage = buffer->storage;
    DP_TRY(dp_lock(&storage->lock));
    DP_UNLOCK_AT_END(&storage->lock);
    dp_block *device = storage->blocks[DEVPOOL_DEVICE];
    bool on_device = device && (uintptr_t)ptr - (uintptr_t)device->ptr < device->size;
    dp_user user;
    if (!on_device)
        queue = NULL;
    DP_TRY(name_user(storage, on_device ? DEVPOOL_DEVICE : DEVPOOL_HOST, &queue, &user));
    dp_hold *hold = find_hold(storage, ptr, &user);
    if (dp_unlikely(!hold))
        return dp_fail(DEVPOOL_ERROR_BAD_POINTER,
                       "%p is not an address acquired from this buffer%s", ptr,
                       on_device ? " on this queue" : "");
    if (on_device && !hold->captured) {
        /* Each hold has room for one touch, and one that is shared may be released many times. */
        if (dp_unlikely(hold->count > 1))
            DP_TRY(dp_storage_reserve(storage));
        note_device_work(device, hold->extent, hold->writes, dp_mark_of_ref(hold->user.queue));
    }
    drop_hold(storage, hold);
    return DEVPOOL_OK;
}

static devpool_status check_not_capturing(const request *asked)
{
    return asked->user.side == DEVPOOL_DEVICE ? dp_queue_not_capturing(asked->queue) : DEVPOOL_OK;
}

/* `lent`, unless it is NULL, counts the side's address as out before the lock is dropped. */
static devpool_status sync_side(const devpool_buffer *buffer, devpool_side side, unsigned access,
                                devpool_queue *queue, size_t *lent)
{
    request asked;
    DP_TRY(admit(buffer->storage, side, access, dp_extent_of(buffer), queue, &asked));
    DP_TRY(check_not_capturing(&asked));
    if (!is_empty(&asked))
        DP_TRY(prepare(&asked));
    if (lent)
        lent[side]++;
    devpool_status status = side == DEVPOOL_HOST && !is_empty(&asked)
                                ? dp_storage_await(buffer->storage, asked.extent, asked.writes)
                                : DEVPOOL_OK;
    if (lent && status != DEVPOOL_OK)
        lent[side]--;
    return status;
}

devpool_status devpool_buffer_sync(devpool_buffer *buffer, devpool_side side, unsigned access,
                                   devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    return sync_side(buffer, side, access, queue, NULL);
}

devpool_status dp_storage_lend(const devpool_buffer *buffer, devpool_side side, unsigned access,
                               devpool_queue *queue, void **ptr)
{
    dp_storage *storage = buffer->storage;
    DP_TRY(sync_side(buffer, side, access, queue, storage->pointers));
    dp_extent extent = dp_extent_of(buffer);
    *ptr = dp_extent_size(extent) ? storage->blocks[side]->ptr + extent.start : NULL;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_get_pointer(devpool_buffer *buffer, devpool_side side,
                                          devpool_queue *queue, void **ptr)
{
    if (!ptr)
        return dp_fail_null("ptr");
    DP_LOCK_BUFFER(buffer);
    return dp_storage_lend(
        buffer, side, buffer->storage->read_only ? DEVPOOL_READ : DEVPOOL_READ_WRITE, queue, ptr);
}

devpool_status devpool_buffer_put_pointer(devpool_buffer *buffer, devpool_side side)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    DP_TRY(dp_check_side(storage, side));
    if (!storage->pointers[side])
        return dp_fail(DEVPOOL_ERROR_INVALID, "no pointer to the %s side is out",
                       dp_side_name(side));
    storage->pointers[side]--;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_mark(devpool_buffer *buffer, devpool_side side, unsigned access,
                                   size_t offset, size_t count, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_extent extent;
    request asked;
    DP_TRY(dp_buffer_bounds(buffer, offset, count, &extent));
    DP_TRY(admit(storage, side, access, extent, queue, &asked));
    if (is_empty(&asked))
        return DEVPOOL_OK;
    if (!storage->blocks[side])
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the %s side has no memory, so it cannot have been used",
                       dp_side_name(side));
    DP_TRY(check_not_capturing(&asked));
    if (side == DEVPOOL_DEVICE) {
        note_device_work(storage->blocks[side], extent, asked.writes, dp_mark_now(asked.queue));
        dp_spill_note_use(storage);
    }
    if (asked.writes)
        dp_states_set(&storage->states, extent, dp_on(side));
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_force_sync(devpool_buffer *buffer, devpool_side side,
                                         devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_extent extent = dp_extent_of(buffer);
    devpool_side other = dp_other(side);
    DP_TRY(dp_check_side(storage, side));
    DP_TRY(dp_check_writable(storage));
    DP_TRY(dp_check_holds(storage, extent, true, NULL));
    if (storage->blocks[other] && dp_extent_size(extent)) {
        DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
        DP_TRY(dp_storage_provide(storage, side, queue));
        /* Zeros that the other side was never given would be copied as garbage. */
        DP_TRY(dp_storage_bring(storage, other, extent, (dp_filter){.with = DP_ZERO}, queue));
        DP_TRY(dp_block_transfer(storage->blocks[side], extent.start, storage->blocks[other],
                                 extent, queue));
        dp_storage_count_copy(storage, side, dp_extent_size(extent));
        dp_states_set(&storage->states, extent, DP_ON_HOST | DP_ON_DEVICE);
        DP_TRY(dp_storage_reserve(storage));
    }
    return sync_side(buffer, side, DEVPOOL_READ, queue, NULL);
}

devpool_status devpool_buffer_is_current(devpool_buffer *buffer, devpool_side side, bool *current)
{
    if (!current)
        return dp_fail_null("current");
    DP_LOCK_BUFFER(buffer);
    DP_TRY(dp_check_side(buffer->storage, side));
    dp_walk stale = dp_walk_start(&buffer->storage->states, dp_extent_of(buffer),
                                  (dp_filter){.without = dp_on(side)});
    *current = !dp_walk_next(&stale);
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_prefetch(devpool_buffer *buffer, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_extent extent = dp_extent_of(buffer);
    DP_TRY(dp_check_side(storage, DEVPOOL_DEVICE));
    DP_TRY(queue ? dp_storage_queue(storage, queue, &queue)
                 : dp_queue_of_job(storage->gpu, DP_JOB_UPLOADS, &queue));
    /* What is being written on the device is current there already. */
    for (dp_walk stale =
             dp_walk_start(&storage->states, extent, (dp_filter){.without = DP_ON_DEVICE});
         dp_walk_next(&stale);)
        DP_TRY(dp_check_holds(storage, stale.part, false, NULL));
    DP_TRY(dp_storage_bring(storage, DEVPOOL_DEVICE, extent, (dp_filter){0}, queue));
    dp_spill_note_use(storage);
    return DEVPOOL_OK;
}
