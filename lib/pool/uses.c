/* Ranges that more than one stream, or a graph, may still use. Such a range waits on the lane of
 * one of its uses at a time, until a single stream is left that can simply reuse it in order. */
#include "pool/shadow.h"
#include <stdlib.h>

dp_use *dp_use_new(void)
{
    return calloc(1, sizeof(dp_use));
}

void dp_use_attach(dp_range *range, dp_use *use, dp_lane *lane)
{
    dp_use **link = &range->uses;
    while (*link && (*link)->lane != lane)
        link = &(*link)->next;
    if (*link) {
        free(use);
        return;
    }
    *use = (dp_use){.lane = lane};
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

/* Puts a range where it belongs now. It waits on `avoid` only if it must. */
static void advance(devpool_pool *pool, dp_range *range, const dp_lane *avoid)
{
    for (dp_use **link = &range->uses; *link;) {
        if ((*link)->stamp <= (*link)->lane->done)
            drop(link);
        else
            link = &(*link)->next;
    }
    const dp_use *use = range->uses;
    dp_lane *lane = use ? use->lane : &pool->idle;
    bool reusable = !use || (!use->next && !pool->is_host && lane->kind != DP_LANE_GRAPH);
    if (range->state == DP_VACATED && !use) {
        dp_range_retire(pool, range);
    } else if (range->state == DP_HELD && reusable) {
        uint64_t stamp = use ? use->stamp : 0;
        pool->pending -= range->size;
        dp_uses_clear(range);
        /* Not sooner: until now, queued copies and callbacks had every right to the bytes. */
        dp_shadow_forbid(pool, range->start, range->size);
        dp_range_release(pool, lane, range, stamp);
    } else {
        for (; use; use = use->next)
            if (lane == avoid || use->lane->kind == DP_LANE_GRAPH)
                lane = use->lane;
        range->next = lane->held;
        lane->held = range;
    }
}

static void stamp_use(dp_use *use, uint64_t stamp, size_t size)
{
    dp_lane *lane = use->lane;
    use->stamp = stamp;
    lane->newest = dp_max(lane->newest, stamp);
    if (stamp > lane->fenced && !lane->binds) {
        lane->due = true;
        lane->unfenced += size;
    }
}

void dp_range_hold(devpool_pool *pool, dp_range *range, dp_state state, uint64_t stamp)
{
    range->state = (uint8_t)state;
    pool->pending += state == DP_HELD ? range->size : 0;
    for (dp_use *use = range->uses; use; use = use->next)
        stamp_use(use, stamp, state == DP_HELD ? range->size : 0);
    advance(pool, range, NULL);
}

void dp_lane_advance_held(devpool_pool *pool, dp_lane *lane)
{
    if (lane->held_checked == lane->done)
        return;
    lane->held_checked = lane->done;
    dp_range *range = lane->held;
    lane->held = NULL;
    for (dp_range *next; range; range = next) {
        next = range->next;
        advance(pool, range, NULL);
    }
}

static void stand_in(devpool_pool *pool, dp_range *range, const dp_lane *from, dp_lane *to,
                     uint64_t tick)
{
    dp_use **link = &range->uses;
    while (*link && (*link)->lane != from)
        link = &(*link)->next;
    dp_use *use = *link;
    if (!use || use->stamp > tick)
        return;
    *link = use->next;
    use->lane->holders--;
    dp_use_attach(range, use, to);
    for (use = range->uses; use; use = use->next)
        if (use->lane == to)
            stamp_use(use, pool->clock, range->size);
}

void dp_lane_take_held(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick)
{
    /* A range with a use on `from` may be waiting on any lane. */
    dp_range *all = NULL;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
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
        stand_in(pool, range, from, to, tick);
        advance(pool, range, to);
    }
}

devpool_status devpool_pool_use(devpool_pool *pool, const void *ptr, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    if (stream == DEVPOOL_NO_STREAM)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a block cannot be used on DEVPOOL_NO_STREAM");
    if (!ptr)
        return DEVPOOL_OK;
    dp_use *use = dp_use_new();
    if (!use)
        return dp_fail_metadata();

    dp_lane *lane;
    dp_latch_take(&pool->lock);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    if (status == DEVPOOL_OK) {
        dp_range *block = dp_index_find_inside(pool, (uintptr_t)ptr);
        if (!block) {
            status = dp_fail_pointer(pool, ptr);
        } else if (lane != &pool->idle) {
            block->flags &= (uint8_t)~DP_GRAPH_BORN;
            dp_use_attach(block, use, lane->graph ? lane->graph : lane);
            use = NULL;
            if (lane->kind == DP_LANE_STREAM && lane->due)
                dp_lane_fence(pool, lane, stream);
        }
        lane->holders--;
    }
    dp_latch_drop(&pool->lock);
    free(use);
    return status;
}
