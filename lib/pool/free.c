/* Frees that the fast path leaves: without a stream, in a capture, of blocks with further uses, on
 * host pools, and all that go wrong. */
#include "pool/guard.h"
#include "pool/observed.h"
#include "pool/stash.h"
#include <stdlib.h>

/* Frees a block after the work on `first` and `second`, either of which may be NULL, and on the
 * streams it was marked for. */
static devpool_status hold(devpool_pool *pool, dp_range **link, devpool_stream stream,
                           dp_lane *first, dp_lane *second, uint64_t stamp)
{
    dp_use *first_use = first ? dp_use_new() : NULL, *second_use = second ? dp_use_new() : NULL;
    if ((first && !first_use) || (second && !second_use)) {
        free(first_use);
        free(second_use);
        return dp_fail_metadata();
    }
    dp_range *block = dp_block_close(pool, link, stream);
    if (first)
        dp_use_attach(block, first_use, first);
    if (second)
        dp_use_attach(block, second_use, second);
    dp_range_hold(pool, block, DP_HELD, stamp);
    return DEVPOOL_OK;
}

static devpool_status find(devpool_pool *pool, void *ptr, dp_range ***link)
{
    *link = dp_index_find(pool, (uintptr_t)ptr);
    if (!**link || ((**link)->flags & DP_STASHED && !dp_stash_recall(pool, **link)))
        return dp_fail_pointer(pool, ptr);
    if ((**link)->flags & DP_ON_LARGE_PAGES)
        pool->detour |= DP_DETOUR_LARGE_PAGES;
    return DEVPOOL_OK;
}

static devpool_status free_after_device(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_range **link;
    uint64_t tick;
    DP_TRY(find(pool, ptr, &link));
    devpool_status status = dp_pool_synchronize(pool, &tick);
    if (status != DEVPOOL_OK && status != DEVPOOL_ERROR_CAPTURE)
        return status;
    DP_TRY(find(pool, ptr, &link));
    /* Waiting would have ruined an open capture, so the block waits instead of the caller. */
    if (status == DEVPOOL_ERROR_CAPTURE)
        return hold(pool, link, stream, &pool->orphans, NULL, pool->clock);
    return hold(pool, link, stream, NULL, NULL, tick);
}

static devpool_status free_in_capture(devpool_pool *pool, dp_range **link, dp_lane *branch,
                                      devpool_stream stream)
{
    dp_range *block = *link;
    bool only_graph = block->uses && block->uses->lane == branch->graph && !block->uses->next;
    if (only_graph && block->flags & DP_GRAPH_BORN && !pool->is_host) {
        dp_uses_clear(dp_block_close(pool, link, stream));
        dp_range_release(pool, branch, block, pool->clock);
        return DEVPOOL_OK;
    }
    /* The graph may read the block at every replay, so nothing in it may reuse the block. And the
     * stream may have work from before the capture, which cannot be fenced now. */
    dp_lane *earlier = dp_lane_if_bound(pool, branch->stream);
    if (only_graph && block->flags & DP_GRAPH_BORN)
        earlier = NULL;
    else if (!earlier)
        earlier = &pool->orphans;
    return hold(pool, link, stream, branch->graph, earlier, pool->clock);
}

static devpool_status free_on_lane(devpool_pool *pool, void *ptr, dp_lane *lane,
                                   devpool_stream stream)
{
    dp_range **link;
    DP_TRY(find(pool, ptr, &link));
    if (lane->kind == DP_LANE_BRANCH)
        return free_in_capture(pool, link, lane, stream);
    size_t size = (*link)->size;
    if ((*link)->uses || pool->is_host)
        DP_TRY(hold(pool, link, stream, lane, NULL, pool->clock));
    else
        lane->unfenced += dp_range_free_on(pool, lane, dp_block_close(pool, link, stream));
    if (!lane->binds && dp_lane_should_fence(lane, size, dp_lane_batch(pool, lane, size)))
        dp_lane_fence(pool, lane, stream);
    return DEVPOOL_OK;
}

static devpool_status free_block(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_range **link;
    dp_lane *lane;
    if (stream == DEVPOOL_NO_STREAM || !pool->has_streams)
        return free_after_device(pool, ptr, stream);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    if (status == DEVPOOL_OK) {
        status = free_on_lane(pool, ptr, lane, stream);
        lane->holders--;
    } else if (status == DEVPOOL_ERROR_CAPTURE || status == DEVPOOL_ERROR_NO_DEVICE) {
        /* Cleaning up must work after a capture has been ruined, or the driver has shut down. */
        DP_TRY(find(pool, ptr, &link));
        status = hold(pool, link, stream, &pool->orphans, NULL, pool->clock);
    }
    return status;
}

devpool_status dp_free_slow(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    if (!ptr)
        return DEVPOOL_OK;
    devpool_status status = DEVPOOL_OK;
    if (!(pool->detour & DP_DETOUR_GUARD) || !dp_guard_free(pool, ptr, stream)) {
        dp_latch_take(&pool->lock);
        status = free_block(pool, ptr, stream);
        dp_latch_drop(&pool->lock);
    }

    bool unpooled = pool->options.policy == DEVPOOL_POLICY_UNPOOLED;
    if (status == DEVPOOL_OK && (unpooled || pool->detour & DP_DETOUR_OVER_LIMIT)) {
        dp_pool_enter(pool);
        if (unpooled)
            dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_WAIT, 0);
        else
            dp_pool_follow_limit(pool, DP_EFFORT_READY);
        dp_pool_leave(pool);
    }
    return status;
}
