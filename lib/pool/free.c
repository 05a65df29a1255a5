/* Frees that the fast path leaves: without a stream, in a capture, of blocks with further uses, on
 * host pools, and all that go wrong. */
#include "ctx/runtime/capture.h"
#include "pool/block.h"
#include <stdlib.h>

/* Whether a freed range may go straight to a lane. The host's accesses follow no stream, and a
 * sanitizer is told when a hold ends. */
static bool needs_no_hold(const devpool_pool *pool)
{
    return !pool->is_host && !(pool->detour & DP_DETOUR_SHADOWED);
}

/* Frees a block when there is no host memory to record its last stream. An event over the device
 * covers any stream. Nothing covers a graph that the block has no record of, so then it never comes
 * back. `capture` is that of the stream, or 0. */
static devpool_status hold_unrecorded(devpool_pool *pool, dp_range **link, devpool_stream stream,
                                      uint64_t capture)
{
    dp_range *block = dp_block_end(pool, link, stream);
    const dp_use *use = block->uses;
    while (use && (use->lane->kind != DP_LANE_GRAPH || use->lane->id != capture))
        use = use->next;
    block->flags |= DP_AWAITS_DEVICE;
    block->device_stamp = capture && !use ? UINT64_MAX : pool->order.clock;
    dp_range_hold(pool, block, DP_HELD, pool->order.clock);
    return DEVPOOL_OK;
}

/* Frees a block after the work on `first` and `graph`, either of which may be NULL, and on the
 * streams it was marked for. The first is the stream that it is freed on. Never fails. */
static devpool_status hold(devpool_pool *pool, dp_range **link, devpool_stream stream,
                           dp_lane *first, dp_lane *graph, uint64_t stamp)
{
    dp_use *first_use = first ? dp_use_new() : NULL, *graph_use = graph ? dp_use_new() : NULL;
    if ((first && !first_use) || (graph && !graph_use)) {
        free(first_use);
        free(graph_use);
        return hold_unrecorded(pool, link, stream, graph ? graph->id : 0);
    }
    dp_range *block = dp_block_end(pool, link, stream);
    if (first)
        dp_use_attach(block, first_use, first, !pool->is_host && !(block->flags & DP_WHOLE));
    if (graph)
        dp_use_attach(block, graph_use, graph, false);
    dp_range_hold(pool, block, DP_HELD, stamp);
    return DEVPOOL_OK;
}

static devpool_status find(devpool_pool *pool, void *ptr, dp_range ***link)
{
    *link = dp_block_at(pool, ptr);
    if (!**link || ((**link)->flags & DP_IN_STREAM_CACHE && !dp_stream_cache_recall(pool, **link)))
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
    devpool_status status = dp_wait_for_device(pool, &tick);
    if (status != DEVPOOL_OK && status != DEVPOOL_ERROR_CAPTURE)
        return status;
    DP_TRY(find(pool, ptr, &link));
    /* Waiting would have ruined an open capture, so the block waits instead of the caller. */
    if (status == DEVPOOL_ERROR_CAPTURE)
        return hold(pool, link, stream, &pool->order.device_wide, NULL, pool->order.clock);
    return hold(pool, link, stream, NULL, NULL, tick);
}

static devpool_status free_in_capture(devpool_pool *pool, dp_range **link, dp_lane *branch,
                                      devpool_stream stream)
{
    dp_range *block = *link;
    bool only_graph = block->uses && block->uses->lane == branch->graph && !block->uses->next;
    if (only_graph && block->flags & DP_GRAPH_BORN && needs_no_hold(pool)) {
        dp_uses_clear(dp_block_end(pool, link, stream));
        dp_lane_put(pool, branch, block, pool->order.clock);
        return DEVPOOL_OK;
    }
    /* The graph may read the block at every replay, so nothing in it may reuse the block. And the
     * stream may have work from before the capture, which cannot be fenced now. */
    dp_lane *earlier = dp_lane_if_bound(&pool->order, branch->stream);
    if (only_graph && block->flags & DP_GRAPH_BORN)
        earlier = NULL;
    else if (!earlier)
        earlier = &pool->order.device_wide;
    return hold(pool, link, stream, earlier, branch->graph, pool->order.clock);
}

static devpool_status free_on_lane(devpool_pool *pool, void *ptr, dp_lane *lane,
                                   devpool_stream stream, bool in_hand)
{
    dp_range **link;
    DP_TRY(find(pool, ptr, &link));
    if (lane->kind == DP_LANE_BRANCH)
        return free_in_capture(pool, link, lane, stream);
    if ((*link)->flags & DP_ASLEEP)
        return hold(pool, link, stream, NULL, NULL, pool->away.tick);
    size_t size = (*link)->size;
    if ((*link)->uses || (*link)->flags & (DP_WHOLE | DP_DISPLACED) || !needs_no_hold(pool))
        DP_TRY(hold(pool, link, stream, lane, NULL, pool->order.clock));
    else
        dp_block_free_on(pool, lane, dp_block_end(pool, link, stream));
    if (!lane->binds &&
        dp_lane_should_fence(lane, size,
                             dp_lane_batch(&pool->order, lane, size, dp_reserved(pool))) &&
        in_hand)
        dp_lane_fence(pool, lane, stream);
    return DEVPOOL_OK;
}

/* An owner without a lane is a capture, no stream at all, or one that has long been silent. */
static devpool_status free_on_owner(devpool_pool *pool, dp_range **link)
{
    dp_lane *lane = dp_lane_by_id(&pool->order, DP_LANE_STREAM, (*link)->owner);
    return lane ? free_on_lane(pool, (void *)(*link)->start, lane, lane->stream, false)
                : hold(pool, link, NULL, &pool->order.device_wide, NULL, pool->order.clock);
}

/* The events come first, while the block is live and its uses stay put. A use's stamp shows that
 * its stream has had its turn. */
static devpool_status free_after_uses(devpool_pool *pool, void *ptr, dp_range **link)
{
    uint64_t stamp = pool->order.clock;
    for (dp_use *use = (*link)->uses; use;) {
        if (use->stamp || use->lane->kind != DP_LANE_STREAM) {
            use = use->next;
            continue;
        }
        use->stamp = stamp;
        dp_lane_fence_by_handle(pool, use->lane);
        DP_TRY(find(pool, ptr, &link));
        use = (*link)->uses;
    }
    return hold(pool, link, NULL, NULL, NULL, stamp);
}

/* Gives the flags that the block had. */
static devpool_status free_block(devpool_pool *pool, void *ptr, devpool_stream stream,
                                 unsigned *flags)
{
    dp_range **link;
    dp_lane *lane;
    DP_TRY(find(pool, ptr, &link));
    *flags = (*link)->flags;
    if (stream == DEVPOOL_NO_STREAM || !pool->order.has_streams)
        return free_after_device(pool, ptr, stream);
    if (stream == DEVPOOL_STREAM_OWNER)
        return free_on_owner(pool, link);
    if (stream == DEVPOOL_STREAM_USES)
        return free_after_uses(pool, ptr, link);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    if (status == DEVPOOL_OK) {
        status = free_on_lane(pool, ptr, lane, stream, true);
        lane->holders--;
    } else if (status == DEVPOOL_ERROR_CAPTURE || status == DEVPOOL_ERROR_NO_DEVICE) {
        /* Cleaning up must work after a capture has been ruined, or the driver has shut down. */
        DP_TRY(find(pool, ptr, &link));
        status = hold(pool, link, stream, &pool->order.device_wide, NULL, pool->order.clock);
    } else if (status == DEVPOOL_ERROR_OUT_OF_MEMORY) {
        uint64_t id, capture;
        DP_TRY(DP_CONTEXT(pool, stream_identify, stream, &id, &capture));
        DP_TRY(find(pool, ptr, &link));
        status = hold_unrecorded(pool, link, stream, capture);
    }
    return status;
}

/* What a free leaves for the slow path. */
static void follow_up(devpool_pool *pool, unsigned flags)
{
    /* As in PyTorch, the events come now: later ones might cover work that waits for the program.
     */
    for (dp_lane *lane = pool->order.lanes; lane && pool->order.confined && flags & DP_HAS_USES;
         lane = lane->next)
        dp_lane_fence_late(pool, lane);
    /* As under pressure, which is how the block got there. */
    if (flags & DP_DISPLACED && pool->order.confined)
        dp_fence_device(pool);
    if (flags & DP_ASLEEP) {
        dp_away_sort(pool);
        dp_away_trim(pool, false);
    }
    if (flags & DP_IN_HEADROOM)
        dp_headroom_restore(pool);
    if (pool->options.policy == DEVPOOL_POLICY_UNPOOLED)
        dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_WAIT, false);
    else if (pool->detour & DP_DETOUR_OVER_LIMIT)
        dp_pool_follow_limit(pool, DP_EFFORT_READY);
}

devpool_status dp_free_slow(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    devpool_pool *holder = dp_pool_holding(pool, ptr);
    if (holder != pool)
        return devpool_pool_free(holder, ptr, stream);
    unsigned flags = 0, followed = DP_IN_HEADROOM | DP_AWAY;
    if (!(pool->detour & DP_DETOUR_GUARD) || !dp_guard_free(pool, ptr, stream)) {
        dp_pool_lock(pool);
        devpool_status status = free_block(pool, ptr, stream, &flags);
        /* The driver's free waits for the card, which only this kind of free has done anyway. */
        if (status == DEVPOOL_OK && flags & DP_WHOLE && stream == DEVPOOL_NO_STREAM &&
            !dp_captures_announced)
            dp_wholes_shed(pool);
        followed |= pool->order.confined ? DP_HAS_USES : 0;
        dp_pool_unlock(pool);
        DP_TRY(status);
    }
    if (flags & followed || pool->options.policy == DEVPOOL_POLICY_UNPOOLED ||
        pool->detour & DP_DETOUR_OVER_LIMIT) {
        dp_pool_enter(pool);
        follow_up(pool, flags);
        dp_pool_leave(pool);
    }
    return DEVPOOL_OK;
}
