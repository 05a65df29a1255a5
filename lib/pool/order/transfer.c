/* Moving free ranges between lanes: to the idle lane when their work has completed, or to another
 * stream once that has waited for it. */
#include "pool/block.h"

/* The parts of a free range that `tick` covers, in `parts`. Returns how many there are. */
static int covered_parts(const dp_range *range, uint64_t tick, dp_interval parts[2])
{
    const dp_lane *lane = dp_lane_of(range);
    dp_interval whole = {range->start, dp_range_end(range)},
                recent = dp_range_recent(range, range->set);
    if (range->stamp > tick && (tick < lane->free.fenced || lane->kind == DP_LANE_BRANCH))
        return 0;
    if (range->stamp <= tick || !dp_interval_size(recent)) {
        parts[0] = whole;
        return 1;
    }
    int count = 0;
    if (recent.end < whole.end)
        parts[count++] = (dp_interval){recent.end, whole.end};
    if (whole.start < recent.start)
        parts[count++] = (dp_interval){whole.start, recent.start};
    return count;
}

/* Memory that needs no wait stays so. The rest is now safe behind the taker's own work. */
static void hand_over(devpool_pool *pool, dp_range *range, const dp_lane *from, dp_lane *to)
{
    bool complete = to == &pool->order.idle || range->stamp <= dp_lane_settled(&pool->order, from);
    if (!complete && !to->binds) {
        to->unfenced += range->size;
        to->due = true;
    }
    dp_lane_put(pool, to, range, complete ? 0 : pool->order.clock);
}

/* True if any moved. */
static bool transfer_tier(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick, int tier,
                          dp_selection which)
{
    /* What is left of a range goes to a bucket that may be met again, but has no covered part any
     * more. */
    bool any = false;
    const dp_buckets *buckets = &from->free.buckets[tier];
    for (dp_range *range = dp_buckets_descend(buckets, NULL, which.least), *next;
         range && which.count--; range = next) {
        dp_interval parts[2];
        next = dp_buckets_descend(buckets, range, which.least);
        int count = covered_parts(range, tick, parts);
        if (count && dp_interval_size(parts[0]) < range->size &&
            !dp_ranges_reserve(&pool->ranges, 2)) {
            from->free.swept = 0;
            continue;
        }
        /* The upper part comes first, so `range` is still the record of what lies below it. */
        for (int i = 0; i < count; i++) {
            if (dp_interval_size(parts[i]) < which.least)
                continue;
            hand_over(pool, dp_range_claim_part(&pool->ranges, range, parts[i].start, parts[i].end),
                      from, to);
            any = true;
        }
    }
    return any;
}

bool dp_lane_transfer(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick,
                      dp_selection which)
{
    DP_NEEDS_LOCK(pool);
    if (from == to || tick < from->free.swept)
        return false;
    if (which.tier != DP_ALL_TIERS)
        return transfer_tier(pool, from, to, tick, which.tier, which);
    /* Later frees are stamped from the clock. */
    from->free.swept = tick < pool->order.clock && !which.least ? tick + 1 : 0;
    bool any = transfer_tier(pool, from, to, tick, DP_SMALL, which);
    return transfer_tier(pool, from, to, tick, DP_LARGE, which) || any;
}

static void poll_graph(devpool_pool *pool, dp_lane *graph)
{
    const dp_device *device = pool->device;
    if (graph->done != UINT64_MAX &&
        !DP_UNLOCKED(pool, device->context.graph_done(device->state, graph->hold)
                               ? DEVPOOL_OK
                               : DEVPOOL_ERROR_BUSY))
        graph->done = UINT64_MAX;
}

/* A stream that was at work when another wanted its memory will be so again. Taking that memory
 * when it happens to be idle would only make the stream grow anew, and scatter both. A raw stream
 * must also show that it still exists. */
static bool works_beside_others(const devpool_pool *pool, const dp_lane *lane)
{
    return lane->found_busy &&
           (lane->binds || (lane->free.newest > lane->found_busy &&
                            lane->free.newest + 16 * DP_LONG_SILENCE > pool->order.clock));
}

void dp_lanes_collect(devpool_pool *pool, const dp_lane *taker, dp_selection which, bool has_room)
{
    DP_NEEDS_BOTH(pool);
    dp_guard_drain(pool);
    DP_FIRST_LANES (lane, pool, which.lanes) {
        if (lane->kind == DP_LANE_GRAPH)
            poll_graph(pool, lane);
        if (lane->held || lane->due)
            dp_lane_fence_late(pool, lane);
        dp_lane_poll(pool, lane);
    }
    DP_FIRST_LANES (lane, pool, which.lanes)
        dp_lane_advance_held(pool, lane);
    DP_FIRST_LANES (lane, pool, which.lanes) {
        uint64_t settled = dp_lane_settled(&pool->order, lane);
        if (lane == taker || lane->kind == DP_LANE_BRANCH ||
            (has_room && works_beside_others(pool, lane)))
            continue;
        dp_selection own = which;
        /* The rest of a stream's last page is of little use to others, and splits its addresses. */
        if (has_room && !settled && which.tier == DP_LARGE)
            own.least = dp_max(which.least, pool->backing.granule);
        dp_lane_transfer(pool, lane, &pool->order.idle, settled, own);
    }
    dp_lanes_prune(pool, which.lanes, false);
    dp_away_sort(pool);
    dp_pool_flush(pool);
}

void dp_await_graphs(devpool_pool *pool)
{
    for (int round = 0; round < 10; round++) {
        bool waiting = false;
        DP_EACH_LANE (lane, pool) {
            if (lane->kind == DP_LANE_GRAPH)
                poll_graph(pool, lane);
            waiting |= lane->kind == DP_LANE_GRAPH && lane->done != UINT64_MAX;
        }
        if (!waiting)
            return;
        dp_pool_leave(pool);
        dp_sleep_us(200);
        dp_pool_enter(pool);
    }
}

/* Makes the stream of `to` wait for `from`. Gives the tick that is then covered. */
static bool wait_for(devpool_pool *pool, dp_lane *to, devpool_stream stream, dp_lane *from,
                     uint64_t *tick)
{
    uint64_t id, capture;
    /* A wait on the legacy stream would ruin the capture of a stream that it blocks. */
    if (to == pool->order.legacy && DP_CONTEXT(pool, stream_identify, stream, &id, &capture))
        return false;
    dp_lane_fence_late(pool, from);
    pool->order.clock++;
    *tick = from->done;
    if (!from->fence_count)
        return true;
    dp_fence *fence = from->fences[from->fence_count - 1];
    *tick = fence->tick;
    if (fence->waiter == to->serial)
        return true;
    fence->holders++;
    bool waited = DP_CONTEXT(pool, stream_wait, stream, fence->event) == DEVPOOL_OK;
    if (waited) {
        fence->waiter = to->serial;
        pool->order.stream_waits++;
    }
    dp_fence_drop(pool, fence);
    return waited;
}

/* Whether a wait could bring anything: a raw stream's latest frees have no fence to wait for. */
static bool has_something(const devpool_pool *pool, const dp_lane *from, int tier)
{
    dp_interval parts[2];
    if (from->kind != DP_LANE_STREAM && from->kind != DP_LANE_DEVICE_WIDE)
        return false;
    if (pool->order.pending && from->holders && from->free.newest > from->done)
        return true;
    for (int t = 0; t < DP_TIERS; t++) {
        if (tier != DP_ALL_TIERS && tier != t)
            continue;
        DP_EACH_FREE (range, &from->free, t)
            if (from->binds || covered_parts(range, from->free.fenced, parts))
                return true;
    }
    return false;
}

bool dp_lane_take(devpool_pool *pool, dp_lane *to, devpool_stream stream, dp_lane *from,
                  dp_selection which)
{
    DP_NEEDS_BOTH(pool);
    uint64_t tick;
    if (from == to || !has_something(pool, from, which.tier) ||
        !wait_for(pool, to, stream, from, &tick))
        return false;
    bool any = pool->order.pending && dp_lane_take_held(pool, from, to, tick);
    return dp_lane_transfer(pool, from, to, tick, which) || any;
}
