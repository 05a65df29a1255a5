/* Which lane a stream has, and how long lanes last. */
#include "ctx/capture.h"
#include "pool/stash.h"
#include <stdlib.h>

/* Past this many lanes, those of raw streams are given up: their streams may be long gone. */
#define MANY_LANES 64
/* The same in a confined pool, where a stream that does come back would have to grow again. */
#define MANY_CONFINED_LANES 1024

void dp_lane_init(devpool_pool *pool, dp_lane *lane, dp_lane_kind kind)
{
    lane->kind = kind;
    lane->id = DP_NO_LANE_ID;
    lane->serial = ++pool->lanes_made;
    if (kind == DP_LANE_IDLE || kind == DP_LANE_HOLES)
        return;
    lane->next = pool->lanes;
    pool->lanes = lane;
    pool->lane_count++;
}

static dp_lane *new_lane(devpool_pool *pool, dp_lane_kind kind)
{
    dp_lane *lane = calloc(1, sizeof *lane);
    if (lane)
        dp_lane_init(pool, lane, kind);
    return lane;
}

dp_lane *dp_lane_new(devpool_pool *pool, dp_lane_kind kind, uint64_t id)
{
    dp_lane *lane = new_lane(pool, kind);
    if (lane) {
        lane->id = id;
        lane->next_by_id = pool->by_id[dp_lane_slot(id)];
        pool->by_id[dp_lane_slot(id)] = lane;
    }
    return lane;
}

void dp_lane_bind(devpool_pool *pool, dp_lane *lane, devpool_stream stream)
{
    if (lane->binds++)
        return;
    dp_stash_close(pool, lane);
    lane->stream = stream;
    lane->next_bound = dp_bound_chain(pool, stream);
    pool->bound[dp_lane_slot((uintptr_t)stream)] = lane;
}

void dp_lane_unbind(devpool_pool *pool, dp_lane *lane)
{
    if (--lane->binds)
        return;
    dp_stash_close(pool, lane);
    dp_lane *earlier = dp_bound_chain(pool, lane->stream);
    if (earlier == lane) {
        pool->bound[dp_lane_slot((uintptr_t)lane->stream)] = lane->next_bound;
        return;
    }
    while (earlier->next_bound != lane)
        earlier = earlier->next_bound;
    earlier->next_bound = lane->next_bound;
}

static devpool_status graph_of(devpool_pool *pool, devpool_stream stream, uint64_t capture,
                               dp_lane **graph)
{
    const dp_device *device = pool->device;
    void *hold;
    if ((*graph = dp_lane_by_id(pool, DP_LANE_GRAPH, capture)))
        return DEVPOOL_OK;
    if (!device->context.graph_hold)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "the stream is capturing, and the context of %s cannot follow graphs",
                       device->name);
    DP_TRY(DP_CONTEXT(pool, graph_hold, stream, &hold));
    if (!(*graph = dp_lane_new(pool, DP_LANE_GRAPH, capture))) {
        (void)DP_UNLOCKED(pool, (device->context.graph_release(device->state, hold), DEVPOOL_OK));
        return dp_fail_metadata();
    }
    (*graph)->hold = hold;
    return DEVPOOL_OK;
}

/* A capturing stream cannot be asked for its id, so a branch is known by its handle. */
static devpool_status branch_of(devpool_pool *pool, devpool_stream stream, uint64_t capture,
                                dp_lane **out)
{
    uint64_t thread = stream == DEVPOOL_STREAM_PER_THREAD ? (uintptr_t)pthread_self() : 0;
    dp_lane *graph;
    DP_TRY(graph_of(pool, stream, capture, &graph));
    dp_lane *branch = pool->lanes;
    while (branch && (branch->graph != graph || branch->stream != stream || branch->id != thread))
        branch = branch->next;
    if (!branch) {
        if (!(branch = new_lane(pool, DP_LANE_BRANCH)))
            return dp_fail_metadata();
        branch->graph = graph;
        branch->stream = stream;
        branch->id = thread;
        graph->holders++;
    }
    *out = branch;
    return DEVPOOL_OK;
}

static devpool_status find_lane(devpool_pool *pool, devpool_stream stream, dp_lane **lane)
{
    uint64_t id, capture;
    *lane = &pool->idle;
    if (!pool->has_streams || dp_stream_is_none(stream))
        return DEVPOOL_OK;
    *lane = pool->legacy;
    if (*lane && (!stream || stream == DEVPOOL_STREAM_LEGACY))
        return DEVPOOL_OK;
    if (!dp_captures_announced && (*lane = dp_lane_if_bound(pool, stream)))
        return DEVPOOL_OK;

    DP_TRY(DP_CONTEXT(pool, stream_identify, stream, &id, &capture));
    if (capture) {
        dp_latch_drop(&pool->lock);
        dp_pool_enter(pool);
        devpool_status status = branch_of(pool, stream, capture, lane);
        pthread_mutex_unlock(&pool->slow);
        return status;
    }
    if ((*lane = dp_lane_by_id(pool, DP_LANE_STREAM, id)))
        return DEVPOOL_OK;
    if (!(*lane = dp_lane_new(pool, DP_LANE_STREAM, id)))
        return dp_fail_metadata();
    (*lane)->stream = stream;
    return DEVPOOL_OK;
}

devpool_status dp_lane_of_stream(devpool_pool *pool, devpool_stream stream, dp_lane **out)
{
    dp_lane *lane;
    DP_TRY(find_lane(pool, stream, &lane));
    lane->holders++;
    if (lane->kind == DP_LANE_STREAM && pool->last_stream != lane->serial) {
        pool->has_many_streams |= pool->last_stream != 0;
        pool->last_stream = lane->serial;
    }
    /* Programs that make a stream for every task may never miss in the buckets. */
    if (pool->lane_count > pool->prune_at && pthread_mutex_trylock(&pool->slow) == 0) {
        dp_pool_collect(pool, NULL, DP_ALL_TIERS);
        pool->prune_at = pool->lane_count + MANY_LANES;
        pthread_mutex_unlock(&pool->slow);
    }
    *out = lane;
    return DEVPOOL_OK;
}

static bool is_spent(const dp_lane *lane, bool crowded)
{
    if (lane->holders || lane->binds || lane->held)
        return false;
    if (lane->kind == DP_LANE_STREAM)
        return crowded && !lane->fence_count;
    return lane->kind != DP_LANE_ORPHAN && (lane->graph ? lane->graph : lane)->done == UINT64_MAX;
}

static void delete_lane(devpool_pool *pool, dp_lane *lane)
{
    const dp_device *device = pool->device;
    dp_lane **link = &pool->lanes;
    while (*link != lane)
        link = &(*link)->next;
    *link = lane->next;
    pool->lane_count--;
    link = &pool->by_id[dp_lane_slot(lane->id)];
    while (*link && *link != lane)
        link = &(*link)->next_by_id;
    if (*link)
        *link = lane->next_by_id;
    link = &pool->by_handle[dp_lane_slot((uintptr_t)lane->stream)];
    if (*link == lane)
        *link = NULL;
    if (lane->graph)
        lane->graph->holders--;
    if (lane->hold)
        (void)DP_UNLOCKED(pool,
                          (device->context.graph_release(device->state, lane->hold), DEVPOOL_OK));
    free(lane);
}

static bool is_empty(const dp_lane *lane)
{
    return !lane->buckets[DP_SMALL].rows && !lane->buckets[DP_LARGE].rows;
}

void dp_lanes_prune(devpool_pool *pool, bool all)
{
    /* A branch is newer than its graph, so it goes first. A lane that has freed nothing for a
     * long time is taken to be gone; if its stream does come back, it gets a new one. */
    bool crowded = all || pool->lane_count > (pool->confined ? MANY_CONFINED_LANES : MANY_LANES);
    for (dp_lane *lane = pool->lanes, *next; lane; lane = next) {
        next = lane->next;
        bool quiet = all || lane->newest + DP_LONG_SILENCE / 4 < pool->clock;
        if (!is_spent(lane, crowded && quiet))
            continue;
        dp_lane_transfer(pool, lane, &pool->idle,
                         lane->graph ? UINT64_MAX : dp_lane_settled(pool, lane), DP_ALL_TIERS);
        dp_lane_transfer(pool, lane, &pool->orphans, UINT64_MAX, DP_ALL_TIERS);
        if (is_empty(lane))
            delete_lane(pool, lane);
    }
}
