/* Moving free ranges between lanes: to the idle lane when their work has completed, or to another
 * stream once that has waited for it. */
#include "pool/guard.h"
#include "pool/hot.h"

/* The parts of a free range that `tick` covers, in `parts`. Returns how many there are. */
static int covered_parts(const dp_range *range, uint64_t tick, dp_span parts[2])
{
    const dp_lane *lane = range->lane;
    dp_span whole = {range->start, dp_range_end(range)}, recent = dp_range_recent(range, lane);
    if (range->stamp > tick && (tick < lane->fenced || lane->kind == DP_LANE_BRANCH))
        return 0;
    if (range->stamp <= tick || !dp_span_size(recent)) {
        parts[0] = whole;
        return 1;
    }
    int count = 0;
    if (recent.end < whole.end)
        parts[count++] = (dp_span){recent.end, whole.end};
    if (whole.start < recent.start)
        parts[count++] = (dp_span){whole.start, recent.start};
    return count;
}

/* Memory that needs no wait stays so. The rest is now safe behind the taker's own work. */
static void hand_over(devpool_pool *pool, dp_range *range, const dp_lane *from, dp_lane *to)
{
    bool complete = to == &pool->idle || range->stamp <= dp_lane_settled(pool, from);
    if (!complete && !to->binds) {
        to->unfenced += range->size;
        to->due = true;
    }
    dp_range_release(pool, to, range, complete ? 0 : pool->clock);
}

/* Parts under `least` stay. */
static void transfer_tier(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick, int tier,
                          size_t least)
{
    /* What is left of a range goes to a bucket that may be met again, but has no covered part any
     * more. */
    const dp_buckets *buckets = &from->buckets[tier];
    for (dp_range *range = dp_buckets_first(buckets, least), *next; range; range = next) {
        dp_span parts[2];
        next = dp_buckets_next(buckets, range);
        int count = covered_parts(range, tick, parts);
        if (count && dp_span_size(parts[0]) < range->size && !dp_ranges_reserve(pool, 2))
            continue;
        /* The upper part comes first, so `range` is still the record of what lies below it. */
        for (int i = 0; i < count; i++)
            if (dp_span_size(parts[i]) >= least)
                hand_over(pool, dp_range_claim_part(pool, range, parts[i].start, parts[i].end),
                          from, to);
    }
}

void dp_lane_transfer(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick, int tier)
{
    for (int t = 0; t < DP_TIERS && from != to; t++)
        if (tier == DP_ALL_TIERS || tier == t)
            transfer_tier(pool, from, to, tick, t, 0);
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
    return lane->found_busy && (lane->binds || (lane->newest > lane->found_busy &&
                                                lane->newest + 16 * DP_LONG_SILENCE > pool->clock));
}

static bool keeps_memory(const devpool_pool *pool, const dp_lane *lane, const dp_request *request)
{
    return lane->kind == DP_LANE_BRANCH ||
           (request &&
            (lane == request->lane || (!request->was_short && works_beside_others(pool, lane))));
}

void dp_pool_collect(devpool_pool *pool, const dp_request *request, int tier)
{
    dp_guard_drain(pool);
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        if (lane->kind == DP_LANE_GRAPH)
            poll_graph(pool, lane);
        if (lane->held || lane->due)
            dp_lane_fence_late(pool, lane);
        dp_lane_poll(pool, lane);
    }
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next)
        dp_lane_advance_held(pool, lane);
    /* The rest of a stream's last page is of little use to others, and would split its addresses.
     */
    bool spares_rests = request && !request->was_short && tier == DP_LARGE;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        uint64_t settled = dp_lane_settled(pool, lane);
        if (keeps_memory(pool, lane, request))
            continue;
        if (spares_rests && !settled)
            transfer_tier(pool, lane, &pool->idle, 0, tier, pool->granule);
        else
            dp_lane_transfer(pool, lane, &pool->idle, settled, tier);
    }
    dp_lanes_prune(pool, false);
    dp_pages_flush(pool);
}

void dp_pool_await_graphs(devpool_pool *pool)
{
    for (int round = 0; round < 10; round++) {
        bool waiting = false;
        for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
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

/* Makes the request's stream wait for `from`. Gives the tick that is then covered. */
static bool wait_for(devpool_pool *pool, const dp_request *request, dp_lane *from, uint64_t *tick)
{
    dp_lane *to = request->lane;
    uint64_t id, capture;
    /* A wait on the legacy stream would ruin the capture of a stream that it blocks. */
    if (to == pool->legacy && DP_CONTEXT(pool, stream_identify, request->stream, &id, &capture))
        return false;
    dp_lane_fence_late(pool, from);
    pool->clock++;
    *tick = from->done;
    if (!from->fence_count)
        return true;
    dp_fence *fence = from->fences[from->fence_count - 1];
    *tick = fence->tick;
    if (fence->waiter == to->serial)
        return true;
    fence->holders++;
    bool waited = DP_CONTEXT(pool, stream_wait, request->stream, fence->event) == DEVPOOL_OK;
    if (waited) {
        fence->waiter = to->serial;
        pool->stream_waits++;
    }
    dp_fence_drop(pool, fence);
    return waited;
}

/* Whether a wait could bring anything: a raw stream's latest frees have no fence to wait for. */
static bool has_something(const devpool_pool *pool, const dp_lane *from, int tier)
{
    dp_span parts[2];
    if (from->kind != DP_LANE_STREAM && from->kind != DP_LANE_ORPHAN)
        return false;
    if (pool->pending && from->holders && from->newest > from->done)
        return true;
    for (int t = 0; t < DP_TIERS; t++) {
        if (tier != DP_ALL_TIERS && tier != t)
            continue;
        DP_EACH_RANGE (range, from, t)
            if (from->binds || covered_parts(range, from->fenced, parts))
                return true;
    }
    return false;
}

bool dp_take_all(devpool_pool *pool, const dp_request *request, dp_lane *from, int tier)
{
    uint64_t tick;
    if (from == request->lane || !has_something(pool, from, tier) ||
        !wait_for(pool, request, from, &tick))
        return false;
    if (pool->pending)
        dp_lane_take_held(pool, from, request->lane, tick);
    dp_lane_transfer(pool, from, request->lane, tick, tier);
    return true;
}
