/* The pressure steps that a pool takes with its own memory. limit/pressure.c has their order. */
#include "pool/miss.h"

/* While other threads free and allocate, memory can slip away between two steps. */
#define CONTENDED_ROUNDS 16

static dp_request *request_of(dp_shortage *shortage)
{
    return (dp_request *)((char *)shortage - offsetof(dp_request, shortage));
}

static bool may_wait(const dp_request *request)
{
    return request->lane->kind == DP_LANE_STREAM && !request->pool->order.confined &&
           request->pool->options.stream_waits == DEVPOOL_STREAM_WAITS_ON;
}

/* The stream whose range fits best goes first, so that one wait is usually enough. */
static bool take_fitting(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    const dp_range *best = NULL;
    if (!may_wait(r))
        return false;
    DP_FIRST_LANES (lane, r->pool, r->useful.lanes) {
        const dp_range *range =
            lane != r->lane && lane->kind != DP_LANE_BRANCH ? dp_pack_find(r, lane, r->tier) : NULL;
        best = range && (!best || range->size < best->size) ? range : best;
    }
    return best && dp_lane_take(r->pool, r->lane, r->stream, dp_lane_of(best), r->useful);
}

static bool move_pages(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    r->useful = DP_EVERY_RANGE;
    return !r->need.may_move && (r->need.may_move = true);
}

/* Other streams are waited for one at a time, and only while what is at hand is not enough. */
static bool take_any(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    DP_EACH_LANE (lane, r->pool)
        if (may_wait(r) && dp_lane_take(r->pool, r->lane, r->stream, lane, r->useful))
            return true;
    return false;
}

/* Gives back what cannot move, to make room for what is needed. What is left after that may still
 * hold the block, though it lies among blocks of the other tier. */
static bool release_unmovable(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    devpool_pool *pool = r->pool;
    size_t before = dp_reserved(pool);
    dp_lanes_collect(pool, NULL, DP_EVERY_RANGE, false);
    shortage->has_failed =
        dp_release_idle(pool, r->need.size, r->has_window) == DEVPOOL_ERROR_DRIVER;
    return !shortage->has_failed &&
           (dp_reserved(pool) < before || (!r->takes_any_tier && (r->takes_any_tier = true)));
}

void dp_request_fence_streams(const dp_request *request)
{
    DP_EACH_LANE (lane, request->pool) {
        if (lane == request->caller && !lane->binds && lane->free.newest > lane->free.fenced)
            dp_lane_fence(request->pool, lane, request->stream);
        dp_lane_fence_late(request->pool, lane);
    }
}

/* Waits for one lane at each call, until none is left that was fenced before the first. */
static bool wait_for_fences(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    if (!r->horizon) {
        dp_request_fence_streams(r);
        r->horizon = r->pool->order.clock;
    }
    if (dp_wait_for_a_lane(r->pool, r->horizon))
        return true;
    r->horizon = 0;
    return false;
}

/* A stream that can take and move everything has all that waiting could bring. */
static bool wait_for_streams(dp_shortage *shortage)
{
    const dp_request *r = request_of(shortage);
    return !(r->has_window && !r->pool->backing.large_pages && may_wait(r)) &&
           wait_for_fences(shortage);
}

/* This ruins a capture that the pool has not seen, so from now on the pool avoids the need. */
static bool fence_device(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    dp_stream_order *order = &r->pool->order;
    if (!r->fenced_device)
        dp_request_fence_streams(r);
    r->fenced_device = !r->fenced_device && dp_fence_device(r->pool);
    order->fences_every_free |= r->fenced_device && !order->confined;
    return r->fenced_device;
}

static uint64_t count_frees(const devpool_pool *pool)
{
    uint64_t frees = 0;
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        frees += pool->counts.tallies[i].frees;
    return frees;
}

/* Three tries in a round. The first is for the memory of graphs that have just been destroyed. The
 * second takes a plain allocation, since a GPU may hand out memory that it does not report as free,
 * as boards that share the host's do. The third is for blocks that others have freed meanwhile. */
static bool try_last(dp_shortage *shortage)
{
    dp_request *r = request_of(shortage);
    devpool_pool *pool = r->pool;
    unsigned round = r->last_tries / 3, try = r->last_tries++ % 3;
    r->need.is_plain = try == 1 && !r->need.refuser;
    if (try == 0)
        dp_await_graphs(pool);
    if (try < 2)
        return true;
    shortage->has_failed = dp_pool_probe(pool) != DEVPOOL_OK;
    uint64_t seen = r->frees_seen;
    r->frees_seen = count_frees(pool);
    if (shortage->has_failed || seen == r->frees_seen || round >= CONTENDED_ROUNDS ||
        dp_excess(dp_reserved(pool), pool->counts.live) < r->need.size)
        return false;
    shortage->reached = 0;
    return true;
}

static bool overflow(dp_shortage *shortage)
{
    return dp_request_overflow(request_of(shortage));
}

static void set_locked(dp_shortage *shortage, bool locked)
{
    (locked ? dp_pool_enter : dp_pool_leave)(request_of(shortage)->pool);
}

static const dp_own_steps own_steps = {
    {
        [DP_TAKE_FITTING] = take_fitting,
        [DP_MOVE_PAGES] = move_pages,
        [DP_TAKE_ANY] = take_any,
        [DP_RELEASE_UNMOVABLE] = release_unmovable,
        [DP_WAIT_FOR_STREAMS] = wait_for_streams,
        [DP_FENCE_DEVICE] = fence_device,
        [DP_WAIT_FOR_DEVICE] = wait_for_fences,
        [DP_LAST_OWN] = try_last,
        [DP_OVERFLOW] = overflow,
    },
    set_locked,
};

bool dp_request_relieve(dp_request *request)
{
    devpool_pool *pool = request->pool;
    DP_NEEDS_BOTH(pool);
    if (!request->is_short) {
        request->is_short = true;
        request->frees_seen = count_frees(pool);
        request->shortage = (dp_shortage){
            .counter = dp_home_counter(pool),
            .bytes = request->need.size,
            .missing = request->need.size,
            .own = &own_steps,
            .self = &pool->trimmable,
            .is_hasty = pool->backing.held[DP_PLACE_OVERFLOWED] && dp_pool_overflow_most(pool) &&
                        dp_overflow_room(&pool->backing) >= request->need.size};
        pool->counts.shortages++;
        /* They stay off, so that nothing that is freed meanwhile is parked again. */
        bool had_caches = pool->detour & DP_DETOUR_STREAM_CACHES;
        dp_stream_caches_suspend(pool);
        if (had_caches)
            return true;
    }
    request->shortage.refuser = request->need.refuser;
    return dp_relieve(&request->shortage);
}
