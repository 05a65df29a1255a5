/* Which lane a stream has, and how long lanes last. */
#include "ctx/runtime/capture.h"
#include "pool/block.h"
#include <stdlib.h>

/* Past this many lanes, those of raw streams are given up: their streams may be long gone. */
#define MANY_LANES 64
/* The same in a confined pool, where a stream that does come back would have to grow again. */
#define MANY_CONFINED_LANES 1024
#define LANES_PER_MISS 128

static void put_first(devpool_pool *pool, dp_lane *lane)
{
    if ((lane->next = pool->order.lanes))
        lane->next->link = &lane->next;
    *(lane->link = &pool->order.lanes) = lane;
}

static void take_out(const dp_lane *lane)
{
    if ((*lane->link = lane->next))
        lane->next->link = lane->link;
}

static void init_lane(devpool_pool *pool, dp_lane *lane, dp_lane_kind kind)
{
    lane->kind = kind;
    lane->id = DP_NO_LANE_ID;
    lane->serial = ++pool->order.lanes_made;
    if (kind == DP_LANE_IDLE)
        return;
    put_first(pool, lane);
    pool->order.lane_count++;
}

static dp_lane *new_lane(devpool_pool *pool, dp_lane_kind kind)
{
    dp_lane *lane = calloc(1, sizeof *lane);
    if (lane)
        init_lane(pool, lane, kind);
    return lane;
}

static dp_lane *new_with_id(devpool_pool *pool, dp_lane_kind kind, uint64_t id)
{
    dp_lane *lane = new_lane(pool, kind);
    if (lane) {
        lane->id = id;
        lane->next_by_id = pool->order.by_id[dp_lane_slot(id)];
        pool->order.by_id[dp_lane_slot(id)] = lane;
    }
    return lane;
}

devpool_status dp_order_init(devpool_pool *pool)
{
    const devpool_context *context = &pool->device->context;
    dp_stream_order *order = &pool->order;
    order->has_streams = context->stream_identify != NULL;
    order->presumes = order->has_streams && !pool->is_host && context->stream_capture;
    /* What no fence covers cannot be given back while the program makes no calls. */
    order->most_unfenced =
        dp_counter_of_group(pool->backing.counter) ? DP_LARGE_SIZE - 1 : SIZE_MAX;
    order->clock = 1;
    init_lane(pool, &order->idle, DP_LANE_IDLE);
    pool->away.unsorted.kind = pool->away.displaced.kind = pool->away.asleep.kind = DP_LANE_AWAY;
    init_lane(pool, &order->device_wide, DP_LANE_DEVICE_WIDE);
    if (!order->has_streams || pool->is_host || !(context->flags & DEVPOOL_CONTEXT_LEGACY_STREAM))
        return DEVPOOL_OK;
    if (!(order->legacy = new_with_id(pool, DP_LANE_STREAM, DP_LEGACY_LANE_ID)))
        return dp_fail_metadata();
    dp_lane_bind(pool, order->legacy, NULL);
    return DEVPOOL_OK;
}

void dp_lane_bind(devpool_pool *pool, dp_lane *lane, devpool_stream stream)
{
    if (lane->binds++)
        return;
    dp_stream_cache_close(pool, lane);
    lane->stream = stream;
    lane->next_bound = dp_bound_chain(&pool->order, stream);
    pool->order.bound[dp_lane_slot((uintptr_t)stream)] = lane;
}

void dp_lane_unbind(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_BOTH(pool);
    if (--lane->binds)
        return;
    dp_stream_cache_close(pool, lane);
    dp_lane *earlier = dp_bound_chain(&pool->order, lane->stream);
    if (earlier == lane) {
        pool->order.bound[dp_lane_slot((uintptr_t)lane->stream)] = lane->next_bound;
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
    if ((*graph = dp_lane_by_id(&pool->order, DP_LANE_GRAPH, capture)))
        return DEVPOOL_OK;
    if (!device->context.graph_hold)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "the stream is capturing, and the context of %s cannot follow graphs",
                       device->name);
    DP_TRY(DP_CONTEXT(pool, graph_hold, stream, &hold));
    if (!(*graph = new_with_id(pool, DP_LANE_GRAPH, capture))) {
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
    dp_lane *branch = pool->order.lanes;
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
    *lane = &pool->order.idle;
    if (!pool->order.has_streams || dp_stream_is_none(stream))
        return DEVPOOL_OK;
    *lane = pool->order.legacy;
    if (*lane && (!stream || stream == DEVPOOL_STREAM_LEGACY))
        return DEVPOOL_OK;
    if (!dp_captures_announced && (*lane = dp_lane_if_bound(&pool->order, stream)))
        return DEVPOOL_OK;

    DP_TRY(DP_CONTEXT(pool, stream_identify, stream, &id, &capture));
    if (capture) {
        dp_pool_unlock(pool);
        dp_pool_enter(pool);
        devpool_status status = branch_of(pool, stream, capture, lane);
        dp_pool_drop_slow(pool);
        return status;
    }
    if ((*lane = dp_lane_by_id(&pool->order, DP_LANE_STREAM, id)))
        return DEVPOOL_OK;
    if (!(*lane = new_with_id(pool, DP_LANE_STREAM, id)))
        return dp_fail_metadata();
    (*lane)->stream = stream;
    return DEVPOOL_OK;
}

devpool_status dp_lane_of_stream(devpool_pool *pool, devpool_stream stream, dp_lane **out)
{
    DP_NEEDS_LOCK(pool);
    dp_lane *lane;
    DP_TRY(find_lane(pool, stream, &lane));
    lane->holders++;
    if (lane->kind == DP_LANE_STREAM && pool->order.last_stream != lane->serial) {
        pool->order.has_many_streams |= pool->order.last_stream != 0;
        pool->order.last_stream = lane->serial;
    }
    /* Programs that make a stream for every task may never miss in the buckets. */
    if (pool->order.lane_count > pool->order.prune_at && dp_pool_try_slow(pool)) {
        dp_lanes_collect(pool, NULL, DP_EVERY_RANGE, false);
        pool->order.prune_at = pool->order.lane_count / 4 * 5 + MANY_LANES;
        dp_pool_drop_slow(pool);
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
    return lane->kind != DP_LANE_DEVICE_WIDE &&
           (lane->graph ? lane->graph : lane)->done == UINT64_MAX;
}

static void delete_lane(devpool_pool *pool, dp_lane *lane)
{
    const dp_device *device = pool->device;
    take_out(lane);
    pool->order.lane_count--;
    dp_lane **link = &pool->order.by_id[dp_lane_slot(lane->id)];
    while (*link && *link != lane)
        link = &(*link)->next_by_id;
    if (*link)
        *link = lane->next_by_id;
    link = &pool->order.by_handle[dp_lane_slot((uintptr_t)lane->stream)];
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
    return !lane->free.buckets[DP_SMALL].rows && !lane->free.buckets[DP_LARGE].rows;
}

void dp_lanes_prune(devpool_pool *pool, size_t count, bool all)
{
    DP_NEEDS_BOTH(pool);
    /* A branch is newer than its graph, so it goes first. A lane that has freed nothing for a
     * long time is taken to be gone; if its stream does come back, it gets a new one. */
    bool crowded =
        all || pool->order.lane_count > (pool->order.confined ? MANY_CONFINED_LANES : MANY_LANES);
    for (dp_lane *lane = pool->order.lanes, *next; lane && count--; lane = next) {
        next = lane->next;
        bool quiet = all || lane->free.newest + DP_LONG_SILENCE / 4 < pool->order.clock;
        if (!is_spent(lane, crowded && quiet))
            continue;
        uint64_t settled = lane->graph ? UINT64_MAX : dp_lane_settled(&pool->order, lane);
        /* A graph's memory moves with the live blocks. */
        bool may_be_away = lane->graph && pool->backing.host_counter;
        dp_lane_transfer(pool, lane, may_be_away ? &pool->away.unsorted : &pool->order.idle,
                         settled, DP_EVERY_RANGE);
        dp_lane_transfer(pool, lane, &pool->order.device_wide, UINT64_MAX, DP_EVERY_RANGE);
        if (is_empty(lane))
            delete_lane(pool, lane);
    }
}

size_t dp_lanes_for_miss(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_BOTH(pool);
    dp_stream_order *order = &pool->order;
    if (order->lane_count <= LANES_PER_MISS)
        return SIZE_MAX;
    if (lane) {
        take_out(lane);
        put_first(pool, lane);
    }
    return ++order->crowded_misses % (order->lane_count / 8) ? LANES_PER_MISS : order->lane_count;
}
