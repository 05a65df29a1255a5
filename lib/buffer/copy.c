/* Copying into and out of buffers, and setting them to zero. The source is first made current on
 * one side, so that a single copy, which is either queued or not, changes the target. */
#include "buffer/storage.h"
#include "buffer/type.h"
#include <string.h>

/* Whether others may look at a side without acquiring it. */
static bool is_exposed(const dp_storage *storage, devpool_side side)
{
    for (const dp_loan *loan = storage->loans; loan; loan = loan->next)
        if (loan->side == side)
            return true;
    return storage->blocks[side] &&
           (storage->pointers[side] || storage->blocks[side]->origin == DP_BORROWED);
}

/* The side that takes a copy from `source`: the one that is watched, or needs no allocation. */
static devpool_side choose_target(const dp_storage *storage, devpool_side source)
{
    devpool_side other = dp_other(source);
    if (!storage->gpu)
        return DEVPOOL_HOST;
    if (is_exposed(storage, other) && !is_exposed(storage, source))
        return other;
    return storage->blocks[other] && !storage->blocks[source] ? other : source;
}

static devpool_status check_target(const dp_storage *storage, dp_extent extent)
{
    DP_TRY(dp_check_writable(storage));
    return dp_check_holds(storage, extent, true, NULL);
}

static devpool_status zero(dp_storage *storage, dp_extent extent, devpool_queue *queue)
{
    dp_block *device = storage->blocks[DEVPOOL_DEVICE];
    dp_block *host = is_exposed(storage, DEVPOOL_HOST) ? storage->blocks[DEVPOOL_HOST] : NULL;
    DP_TRY(check_target(storage, extent));
    if (!dp_extent_size(extent))
        return DEVPOOL_OK;
    DP_TRY(dp_block_order(host, extent, true, NULL));
    if (device) {
        DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
        DP_TRY(dp_block_order(device, extent, true, queue));
        DP_TRY(dp_queue_fill(queue, device->ptr + extent.start, 0, dp_extent_size(extent)));
        dp_block_touch(device, extent, true, dp_mark_now(queue));
    }
    if (host)
        memset(host->ptr + extent.start, 0, dp_extent_size(extent));
    dp_states_set(&storage->states, extent,
                  DP_ZERO | (device ? DP_ON_DEVICE : 0) | (host ? DP_ON_HOST : 0));
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_zero(devpool_buffer *buffer, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    return zero(buffer->storage, dp_extent_of(buffer), queue);
}

/* The side that lacks the least, or else the one that suits the target. */
static devpool_side choose_source(const dp_storage *from, dp_extent extent, const dp_storage *to)
{
    if (!from->blocks[DEVPOOL_DEVICE] || !from->blocks[DEVPOOL_HOST])
        return from->blocks[DEVPOOL_DEVICE] ? DEVPOOL_DEVICE : DEVPOOL_HOST;
    size_t host = dp_states_count(&from->states, extent, (dp_filter){0, DP_ON_HOST | DP_ZERO});
    size_t device = dp_states_count(&from->states, extent, (dp_filter){0, DP_ON_DEVICE | DP_ZERO});
    if (host != device)
        return host < device ? DEVPOOL_HOST : DEVPOOL_DEVICE;
    return choose_target(to, DEVPOOL_DEVICE);
}

static devpool_queue *if_on_gpu(devpool_queue *queue, const dp_storage *storage)
{
    return queue && queue->device == storage->gpu ? queue : NULL;
}

static devpool_status copy(dp_storage *to, dp_extent target, dp_storage *from, dp_extent source,
                           devpool_queue *given)
{
    devpool_queue *to_queue = if_on_gpu(given, to), *from_queue = if_on_gpu(given, from);
    devpool_queue *queue = NULL;
    if (!dp_states_count(&from->states, source, (dp_filter){.without = DP_ZERO}))
        return zero(to, target, to_queue);
    devpool_side from_side = choose_source(from, source, to);
    devpool_side to_side = choose_target(to, from_side);
    if (from_side == DEVPOOL_DEVICE && to_side == DEVPOOL_DEVICE &&
        to->gpu->runtime != from->gpu->runtime)
        from_side = DEVPOOL_HOST;

    if (to_side == DEVPOOL_DEVICE)
        DP_TRY(dp_storage_copy_queue(to, to_queue, &queue));
    else if (from_side == DEVPOOL_DEVICE)
        DP_TRY(dp_storage_copy_queue(from, from_queue, &queue));
    DP_TRY(dp_storage_provide(to, to_side, to_queue));
    DP_TRY(dp_storage_bring(from, from_side, source, (dp_filter){0}, from_queue));
    DP_TRY(dp_block_transfer(to->blocks[to_side], target.start, from->blocks[from_side], source,
                             queue));
    dp_states_set(&to->states, target, dp_on(to_side));
    if (to_side != from_side)
        dp_storage_count_copy(to_side == DEVPOOL_DEVICE ? to : from, to_side,
                              dp_extent_size(source));
    if (from_side == DEVPOOL_DEVICE)
        dp_spill_note_use(from);
    if (to_side == DEVPOOL_DEVICE)
        dp_spill_note_use(to);
    return DEVPOOL_OK;
}

static devpool_status check_and_copy(const devpool_buffer *to, size_t to_offset,
                                     const devpool_buffer *from, size_t from_offset, size_t count,
                                     devpool_queue *queue)
{
    dp_storage *target = to->storage, *source = from->storage;
    dp_extent written, read;
    if (target->type != source->type)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a buffer of %s cannot be copied into one of %s",
                       dp_types[source->type].name, dp_types[target->type].name);
    DP_TRY(dp_buffer_bounds(to, to_offset, count, &written));
    DP_TRY(dp_buffer_bounds(from, from_offset, count, &read));
    if (queue && !if_on_gpu(queue, source))
        DP_TRY(dp_storage_queue(target->gpu ? target : source, queue, &queue));
    if (!count || (target == source && written.start == read.start))
        return DEVPOOL_OK;
    if (target == source && dp_overlap(written, read))
        return dp_fail(DEVPOOL_ERROR_INVALID, "the copy's source and target overlap");
    DP_TRY(check_target(target, written));
    DP_TRY(dp_check_holds(source, read, false, NULL));
    source->occupied++;
    target->occupied++;
    devpool_status status = copy(target, written, source, read, queue);
    source->occupied--;
    target->occupied--;
    return status;
}

devpool_status devpool_buffer_copy(devpool_buffer *to, size_t to_offset, devpool_buffer *from,
                                   size_t from_offset, size_t count, devpool_queue *queue)
{
    if (!to || !from)
        return dp_fail_null(to ? "from" : "to");
    bool to_first = (uintptr_t)to->storage < (uintptr_t)from->storage;
    const devpool_buffer *first = to_first ? to : from, *second = to_first ? from : to;
    DP_LOCK_BUFFER(first);
    if (to->storage == from->storage)
        return check_and_copy(to, to_offset, from, from_offset, count, queue);
    first->storage->occupied++;
    devpool_status status = dp_buffer_enter(second);
    first->storage->occupied--;
    DP_TRY(status);
    status = check_and_copy(to, to_offset, from, from_offset, count, queue);
    pthread_mutex_unlock(&second->storage->lock);
    return status;
}

static devpool_status make_like(const devpool_buffer *buffer, size_t *length, devpool_buffer **like)
{
    DP_LOCK_BUFFER(buffer);
    const dp_storage *storage = buffer->storage;
    devpool_buffer_options options = {.struct_size = sizeof options,
                                      .flags = storage->flags,
                                      .host_pool = storage->pools[DEVPOOL_HOST],
                                      .device_pool = storage->pools[DEVPOOL_DEVICE]};
    *length = dp_extent_size(dp_extent_of(buffer)) / storage->element;
    return devpool_buffer_create(storage->gpu ? storage->gpu->name : "cpu", storage->type, *length,
                                 &options, like);
}

devpool_status devpool_buffer_clone(devpool_buffer *buffer, devpool_queue *queue,
                                    devpool_buffer **out)
{
    devpool_buffer *clone;
    size_t length;
    if (!out)
        return dp_fail_null("clone");
    DP_TRY(make_like(buffer, &length, &clone));
    devpool_status status = devpool_buffer_copy(clone, 0, buffer, 0, length, queue);
    if (status == DEVPOOL_OK)
        *out = clone;
    else
        devpool_buffer_destroy(clone);
    return status;
}

/* The caller's memory is not in stream order, so it goes to the device through a block. */
static devpool_status upload(dp_storage *storage, dp_extent extent, const void *from,
                             devpool_queue *queue)
{
    dp_block *stage;
    DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    DP_TRY(dp_storage_alloc(storage, DEVPOOL_HOST, dp_extent_size(extent), NULL, &stage));
    memcpy(stage->ptr, from, stage->size);
    devpool_status status = dp_block_transfer(storage->blocks[DEVPOOL_DEVICE], extent.start, stage,
                                              dp_block_whole(stage), queue);
    dp_block_discard(stage, NULL);
    DP_TRY(status);
    dp_storage_count_copy(storage, DEVPOOL_DEVICE, dp_extent_size(extent));
    dp_spill_note_use(storage);
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_write(devpool_buffer *buffer, size_t offset, const void *from,
                                    size_t count, devpool_queue *queue)
{
    if (!from && count)
        return dp_fail_null("from");
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_extent extent;
    DP_TRY(dp_buffer_bounds(buffer, offset, count, &extent));
    DP_TRY(check_target(storage, extent));
    if (!count)
        return DEVPOOL_OK;
    devpool_side side = choose_target(storage, DEVPOOL_HOST);
    if (side == DEVPOOL_DEVICE) {
        DP_TRY(upload(storage, extent, from, queue));
    } else {
        DP_TRY(dp_storage_provide(storage, side, NULL));
        DP_TRY(dp_block_order(storage->blocks[side], extent, true, NULL));
        memmove(storage->blocks[side]->ptr + extent.start, from, dp_extent_size(extent));
    }
    dp_states_set(&storage->states, extent, dp_on(side));
    return DEVPOOL_OK;
}

devpool_status dp_storage_peek(dp_storage *storage, dp_extent extent, devpool_queue *queue,
                               void *to)
{
    dp_block *stage;
    DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    DP_TRY(dp_storage_alloc(storage, DEVPOOL_HOST, dp_extent_size(extent), NULL, &stage));
    devpool_status status =
        dp_block_transfer(stage, 0, storage->blocks[DEVPOOL_DEVICE], extent, queue);
    if (status == DEVPOOL_OK)
        status = dp_block_order(stage, dp_block_whole(stage), false, NULL);
    if (status == DEVPOOL_OK)
        memcpy(to, stage->ptr, stage->size);
    dp_block_discard(stage, NULL);
    return status;
}

devpool_status devpool_buffer_read(devpool_buffer *buffer, size_t offset, void *to, size_t count,
                                   devpool_queue *queue)
{
    if (!to && count)
        return dp_fail_null("to");
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_block *host = storage->blocks[DEVPOOL_HOST];
    dp_extent extent;
    DP_TRY(dp_buffer_bounds(buffer, offset, count, &extent));
    DP_TRY(dp_check_holds(storage, extent, false, NULL));
    if (!count)
        return DEVPOOL_OK;
    if (host) {
        DP_TRY(dp_storage_bring(storage, DEVPOOL_HOST, extent, (dp_filter){0}, queue));
        DP_TRY(dp_block_order(host, extent, false, NULL));
        memmove(to, host->ptr + extent.start, dp_extent_size(extent));
        return DEVPOOL_OK;
    }
    if (dp_states_count(&storage->states, extent, (dp_filter){.without = DP_ZERO})) {
        DP_TRY(dp_storage_peek(storage, extent, queue, to));
        dp_storage_count_copy(storage, DEVPOOL_HOST, dp_extent_size(extent));
    }
    for (dp_walk zeros = dp_walk_start(&storage->states, extent, (dp_filter){.with = DP_ZERO});
         dp_walk_next(&zeros);)
        memset((char *)to + (zeros.part.start - extent.start), 0, dp_extent_size(zeros.part));
    return DEVPOOL_OK;
}
