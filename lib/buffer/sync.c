/* Giving a storage its sides, and copying between them only what is stale. */
#include "buffer/storage.h"
#include <string.h>

devpool_status dp_storage_alloc(dp_storage *storage, devpool_side side, size_t size,
                                devpool_queue *queue, dp_block **block)
{
    if (side == DEVPOOL_HOST)
        return dp_block_alloc(storage->pools[side], size, storage->gpu, NULL, block);
    DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    storage->occupied++;
    devpool_status status = dp_block_alloc(storage->pools[side], size, storage->gpu, queue, block);
    storage->occupied--;
    return status;
}

void dp_storage_replace(dp_storage *storage, devpool_side side, dp_block *block,
                        devpool_queue *free_on)
{
    dp_block *old = storage->blocks[side];
    storage->blocks[side] = block;
    if (side == DEVPOOL_DEVICE)
        dp_spill_note_use(storage);
    dp_block_discard(old, free_on);
}

devpool_status dp_storage_provide(dp_storage *storage, devpool_side side, devpool_queue *queue)
{
    dp_block *block;
    if (storage->blocks[side])
        return DEVPOOL_OK;
    DP_TRY(dp_storage_alloc(storage, side, storage->size, queue, &block));
    dp_storage_replace(storage, side, block, NULL);
    return dp_storage_reserve(storage);
}

/* The parts that a sync queues work for. Past a few, they are ordered and noted as one. */
typedef struct plan {
    dp_extent parts[DP_SPARE_TOUCHES];
    size_t count;
    bool joined, copies;
} plan;

static plan make_plan(const dp_states *states, dp_extent extent, dp_filter filter)
{
    plan made = {.count = 0};
    for (dp_walk walk = dp_walk_start(states, extent, filter); dp_walk_next(&walk);) {
        made.joined |= made.count == DP_SPARE_TOUCHES;
        made.copies |= !(walk.state & DP_ZERO);
        if (made.joined) {
            made.parts[0].end = walk.part.end;
            made.count = 1;
        } else {
            made.parts[made.count++] = walk.part;
        }
    }
    return made;
}

static devpool_status queue_parts(dp_storage *storage, devpool_side side, dp_extent extent,
                                  dp_filter filter, devpool_queue *queue)
{
    dp_block *to = storage->blocks[side];
    for (dp_walk walk = dp_walk_start(&storage->states, extent, filter); dp_walk_next(&walk);) {
        size_t size = dp_extent_size(walk.part);
        if (walk.state & DP_ZERO) {
            DP_TRY(dp_queue_fill(queue, to->ptr + walk.part.start, 0, size));
        } else {
            DP_TRY(dp_block_copy(to, walk.part.start, storage->blocks[dp_other(side)], walk.part,
                                 queue));
            dp_storage_count_copy(storage, side, size);
        }
    }
    return DEVPOOL_OK;
}

static devpool_status bring_by_queue(dp_storage *storage, devpool_side side, dp_extent extent,
                                     dp_filter filter, devpool_queue *queue)
{
    plan work = make_plan(&storage->states, extent, filter);
    if (!work.count)
        return DEVPOOL_OK;
    dp_block *to = storage->blocks[side];
    dp_block *from = work.copies ? storage->blocks[dp_other(side)] : NULL;
    DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    for (size_t i = 0; i < work.count; i++) {
        DP_TRY(dp_block_order(from, work.parts[i], false, queue));
        DP_TRY(dp_block_order(to, work.parts[i], true, queue));
    }
    /* After a failure some parts may be queued, so they are noted either way. */
    devpool_status status = queue_parts(storage, side, extent, filter, queue);
    dp_mark mark = dp_mark_now(queue);
    for (size_t i = 0; i < work.count; i++) {
        dp_block_touch(to, work.parts[i], true, mark);
        if (from)
            dp_block_touch(from, work.parts[i], false, mark);
    }
    to->in_demand = true;
    if (from)
        from->in_demand = true;
    DP_TRY(status);
    return dp_mark_fence(mark);
}

static devpool_status clear_on_host(dp_storage *storage, dp_extent extent, dp_filter filter)
{
    dp_block *host = storage->blocks[DEVPOOL_HOST];
    for (dp_walk walk = dp_walk_start(&storage->states, extent, filter); dp_walk_next(&walk);) {
        if (!(walk.state & DP_ZERO))
            continue;
        DP_TRY(dp_block_order(host, walk.part, true, NULL));
        memset(host->ptr + walk.part.start, 0, dp_extent_size(walk.part));
    }
    return DEVPOOL_OK;
}

devpool_status dp_storage_bring(dp_storage *storage, devpool_side side, dp_extent extent,
                                dp_filter filter, devpool_queue *queue)
{
    filter.without |= dp_on(side);
    dp_walk stale = dp_walk_start(&storage->states, extent, filter);
    if (dp_likely(!dp_walk_next(&stale)))
        return DEVPOOL_OK;
    DP_TRY(dp_storage_provide(storage, side, queue));
    if (side == DEVPOOL_DEVICE) {
        DP_TRY(bring_by_queue(storage, side, extent, filter, queue));
    } else {
        DP_TRY(clear_on_host(storage, extent, filter));
        dp_filter not_zero = {filter.with, filter.without | DP_ZERO};
        if (!(filter.with & DP_ZERO))
            DP_TRY(bring_by_queue(storage, side, extent, not_zero, queue));
    }
    dp_states_change(&storage->states, extent, filter, DP_ANY_STATE, dp_on(side));
    return dp_storage_reserve(storage);
}

devpool_status dp_storage_vacate(dp_storage *storage, devpool_side side, devpool_queue *queue,
                                 devpool_queue *free_on)
{
    DP_TRY(dp_storage_bring(storage, dp_other(side), dp_whole(storage),
                            (dp_filter){.without = DP_ZERO}, queue));
    dp_states_change(&storage->states, dp_whole(storage), (dp_filter){0}, ~dp_on(side), 0);
    dp_storage_replace(storage, side, NULL, free_on);
    return DEVPOOL_OK;
}

devpool_status dp_storage_await(dp_storage *storage, dp_extent extent, bool writes)
{
    for (const dp_touch *touch;
         (touch = dp_block_hazard(storage->blocks[DEVPOOL_HOST], extent, writes, NULL));) {
        dp_mark mark = touch->mark;
        pthread_mutex_unlock(&storage->lock);
        devpool_status status = dp_mark_wait(mark);
        pthread_mutex_lock(&storage->lock);
        DP_TRY(status);
    }
    return dp_storage_reserve(storage);
}
