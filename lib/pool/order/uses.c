/* Ranges that more than one stream, or a graph, may still use. Such a range waits on the lane of
 * one of its uses at a time, until only the stream that freed it is left, which reuses it in order.
 */
#include "pool/block.h"
#include <stdlib.h>

dp_use *dp_use_new(void)
{
    return calloc(1, sizeof(dp_use));
}

void dp_use_attach(dp_range *range, dp_use *use, dp_lane *lane, bool reuses)
{
    dp_use **link = &range->uses;
    while (*link && (*link)->lane != lane)
        link = &(*link)->next;
    if (*link) {
        (*link)->reuses |= reuses;
        free(use);
        return;
    }
    *use = (dp_use){.lane = lane, .reuses = reuses};
    *link = use;
    lane->holders++;
    range->flags |= DP_HAS_USES;
}

static void drop(dp_use **link)
{
    dp_use *use = *link;
    *link = use->next;
    use->lane->holders--;
    free(use);
}

void dp_uses_clear(dp_range *range)
{
    while (range->uses)
        drop(&range->uses);
}

static bool is_over(const devpool_pool *pool, const dp_use *use)
{
    return use->stamp <= (use->reuses ? dp_lane_settled(&pool->order, use->lane) : use->lane->done);
}

/* Puts a range where it belongs now. */
static void advance(devpool_pool *pool, dp_range *range)
{
    dp_lane *device = &pool->order.device_wide;
    if (range->flags & DP_AWAITS_DEVICE && range->device_stamp <= device->done)
        range->flags &= (uint16_t)~DP_AWAITS_DEVICE;
    dp_lane *awaited = range->flags & DP_AWAITS_DEVICE ? device : NULL;
    for (dp_use **link = &range->uses; *link;) {
        dp_use *use = *link;
        if (is_over(pool, use)) {
            drop(link);
            continue;
        }
        if (!use->reuses && (!awaited || use->lane->kind == DP_LANE_GRAPH))
            awaited = use->lane;
        else if (!awaited && range->flags & DP_AWAY) /* not even its own stream has it again */
            awaited = pool->order.confined ? device : use->lane;
        link = &use->next;
    }
    if (awaited) {
        range->next = awaited->held;
        awaited->held = range;
    } else if (range->state == DP_VACATED) {
        dp_range_retire(pool, range);
    } else {
        dp_lane *lane = range->uses ? range->uses->lane : &pool->order.idle;
        uint64_t stamp = range->uses ? range->uses->stamp : 0;
        pool->order.pending -= range->size;
        dp_uses_clear(range);
        /* Not sooner: until now, queued copies and callbacks had every right to the bytes. */
        dp_shadow_block(pool, range, false);
        if (range->flags & DP_WHOLE)
            dp_whole_cache(pool, range);
        else
            dp_lane_put(pool, range->flags & DP_AWAY ? &pool->away.unsorted : lane, range, stamp);
    }
}

static void stamp_use(const devpool_pool *pool, dp_use *use, uint64_t stamp, size_t size)
{
    dp_lane *lane = use->lane;
    use->stamp = stamp;
    lane->free.newest = dp_max(lane->free.newest, stamp);
    if (stamp > lane->free.fenced && (!lane->binds || (pool->order.confined && !use->reuses))) {
        lane->due = true;
        lane->unfenced += size;
    }
}

void dp_range_hold(devpool_pool *pool, dp_range *range, dp_state state, uint64_t stamp)
{
    DP_NEEDS_LOCK(pool);
    range->state = (uint8_t)state;
    pool->order.pending += state == DP_HELD ? range->size : 0;
    for (dp_use *use = range->uses; use; use = use->next)
        stamp_use(pool, use, stamp, state == DP_HELD ? range->size : 0);
    if (range->flags & DP_AWAITS_DEVICE)
        stamp_use(pool, &(dp_use){.lane = &pool->order.device_wide}, stamp, range->size);
    advance(pool, range);
}

void dp_lane_advance_held(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_BOTH(pool);
    if (lane->held_checked == lane->done)
        return;
    lane->held_checked = lane->done;
    dp_range *range = lane->held;
    lane->held = NULL;
    for (dp_range *next; range; range = next) {
        next = range->next;
        advance(pool, range);
    }
}

static bool stand_in(devpool_pool *pool, dp_range *range, const dp_lane *from, dp_lane *to,
                     uint64_t tick)
{
    dp_use **link = &range->uses;
    while (*link && (*link)->lane != from)
        link = &(*link)->next;
    dp_use *use = *link;
    if (!use || use->stamp > tick)
        return false;
    *link = use->next;
    use->lane->holders--;
    dp_use_attach(range, use, to, false);
    for (use = range->uses; use; use = use->next) {
        use->reuses = use->lane == to && !(range->flags & DP_WHOLE);
        if (use->lane == to)
            stamp_use(pool, use, pool->order.clock, range->size);
    }
    return true;
}

bool dp_lane_take_held(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick)
{
    DP_NEEDS_BOTH(pool);
    /* A range with a use on `from` may be waiting on any lane. */
    dp_range *all = NULL;
    bool any = false;
    DP_EACH_LANE (lane, pool) {
        for (dp_range **link = &lane->held; *link && lane->kind != DP_LANE_GRAPH;) {
            dp_range *range = *link;
            if (range->state != DP_HELD) {
                link = &range->next;
                continue;
            }
            *link = range->next;
            range->next = all;
            all = range;
        }
    }
    for (dp_range *range = all, *next; range; range = next) {
        next = range->next;
        any |= stand_in(pool, range, from, to, tick);
        advance(pool, range);
    }
    return any;
}

devpool_status devpool_pool_use(devpool_pool *pool, const void *ptr, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    if (dp_stream_is_none(stream))
        return dp_fail(DEVPOOL_ERROR_INVALID, "a block cannot be used on %s",
                       stream == DEVPOOL_NO_STREAM      ? "DEVPOOL_NO_STREAM"
                       : stream == DEVPOOL_STREAM_OWNER ? "DEVPOOL_STREAM_OWNER"
                                                        : "DEVPOOL_STREAM_USES");
    if (!ptr)
        return DEVPOOL_OK;
    dp_use *use = dp_use_new();
    if (!use)
        return dp_fail_metadata();

    dp_lane *lane;
    pool = dp_pool_holding(pool, ptr);
    dp_region_follow_binding(pool, stream);
    dp_pool_lock(pool);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    if (status == DEVPOOL_OK) {
        dp_range *block = dp_block_around(pool, ptr);
        if (!block) {
            status = dp_fail_pointer(pool, ptr);
        } else if (lane != &pool->order.idle) {
            block->flags &= (uint16_t)~DP_GRAPH_BORN;
            dp_use_attach(block, use, lane->graph ? lane->graph : lane, false);
            use = NULL;
            if (lane->kind == DP_LANE_STREAM && lane->due)
                dp_lane_fence(pool, lane, stream);
        }
        lane->holders--;
    }
    dp_pool_unlock(pool);
    free(use);
    return status;
}
