/* What a stream's owner tells the pool: bound streams and announced captures. */
#include "ctx/queue/queue.h"
#include "ctx/runtime/capture.h"
#include "ctx/runtime/gate.h"
#include "pool/block.h"

/* Binding changes nothing where frees are fenced at once or need no fence, or for the legacy
 * stream, which is always bound. */
static bool binding_matters(const devpool_pool *pool, devpool_stream stream)
{
    return pool->order.has_streams && !pool->is_host &&
           !(pool->order.legacy && (!stream || stream == DEVPOOL_STREAM_LEGACY));
}

devpool_status devpool_pool_bind_stream(devpool_pool *pool, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    if (dp_stream_is_none(stream) || stream == DEVPOOL_STREAM_PER_THREAD)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "only a handle that names the same stream on every thread can be bound");
    if (!binding_matters(pool, stream))
        return DEVPOOL_OK;
    dp_lane *lane;
    dp_pool_lock(pool);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    if (status == DEVPOOL_OK) {
        lane->holders--;
        if (lane->kind == DP_LANE_STREAM)
            dp_lane_bind(pool, lane, stream);
        else
            status = dp_fail(DEVPOOL_ERROR_CAPTURE, "a capturing stream cannot be bound");
    }
    dp_pool_unlock(pool);
    return status;
}

static devpool_status unbind(devpool_pool *pool, devpool_stream stream)
{
    uint64_t id, capture = 0;
    dp_lane *lane = dp_lane_if_bound(&pool->order, stream);
    if (!lane)
        return dp_fail(DEVPOOL_ERROR_INVALID, "stream %p is not bound to this pool", stream);
    if (lane->binds == 1)
        dp_stream_cache_close(pool, lane);
    if (lane->binds == 1 && lane->free.newest > lane->free.fenced) {
        DP_TRY(DP_CONTEXT(pool, stream_identify, stream, &id, &capture));
        if (capture)
            return dp_fail(DEVPOOL_ERROR_CAPTURE, "a capturing stream cannot be unbound");
        DP_TRY(dp_lane_fence(pool, lane, stream));
    }
    dp_lane_unbind(pool, lane);
    return DEVPOOL_OK;
}

devpool_status devpool_pool_unbind_stream(devpool_pool *pool, devpool_stream stream)
{
    DP_TRY(dp_pool_usable(pool));
    if (!binding_matters(pool, stream))
        return DEVPOOL_OK;
    /* Late events are recorded under `slow`, so none is under way once this returns. */
    dp_pool_enter(pool);
    devpool_status status = unbind(pool, stream);
    dp_pool_leave(pool);
    dp_regions_unbind(pool, stream);
    return status;
}

devpool_status devpool_pool_confine(devpool_pool *pool)
{
    DP_TRY(dp_pool_usable(pool));
    DP_EACH_OF_FAMILY (member, pool) {
        dp_pool_enter(member);
        member->order.confined = member->order.has_streams && !member->is_host;
        dp_pool_leave(member);
    }
    return DEVPOOL_OK;
}

static void fence_bound_streams(devpool_pool *pool, void *arg)
{
    (void)arg;
    if (pool->detour & DP_DETOUR_FORKED)
        return;
    dp_pool_enter(pool);
    dp_stream_caches_stop(pool);
    DP_EACH_LANE (lane, pool)
        dp_lane_fence_late(pool, lane);
    dp_pool_leave(pool);
}

devpool_status devpool_capture_begin(void)
{
    DP_INSIDE_GATE(); /* or a process that is away could give no more */
    /* Late events are barred from here on, and the capture may need what those streams freed. */
    dp_queues_fence();
    dp_pools_visit(fence_bound_streams, NULL);
    dp_capture_announce();
    return DEVPOOL_OK;
}

devpool_status devpool_capture_end(void)
{
    return dp_capture_withdraw();
}
