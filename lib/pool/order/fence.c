/* Fences: recording events on lanes, and learning that they have completed.
 *
 * A fence takes its tick before its event is recorded. So every free stamped up to that tick had
 * returned, with its work queued, when the event was recorded. */
#include "ctx/runtime/capture.h"
#include "pool/block.h"
#include <stdlib.h>
#include <string.h>

#define POLL_US 200

static bool takes_fences(const dp_lane *lane)
{
    return lane->kind == DP_LANE_STREAM || lane->kind == DP_LANE_DEVICE_WIDE;
}

void dp_fence_drop(devpool_pool *pool, dp_fence *fence)
{
    if (--fence->holders)
        return;
    fence->next = pool->order.spare_fences;
    pool->order.spare_fences = fence;
}

/* The caller holds the result. */
static devpool_status record(devpool_pool *pool, devpool_stream stream, dp_fence **out)
{
    dp_fence *fence = pool->order.spare_fences;
    if (fence) {
        pool->order.spare_fences = fence->next;
    } else {
        fence = calloc(1, sizeof *fence);
        devpool_status status =
            fence ? DP_CONTEXT(pool, event_create, &fence->event) : dp_fail_metadata();
        if (status != DEVPOOL_OK) {
            free(fence);
            return status;
        }
    }
    fence->holders = 1;
    fence->waiter = 0;
    fence->tick = pool->order.clock++;
    devpool_status status = DP_CONTEXT(pool, event_record, fence->event, stream);
    if (status == DEVPOOL_OK)
        *out = fence;
    else
        dp_fence_drop(pool, fence);
    return status;
}

static void note_fenced(dp_lane *lane, uint64_t tick)
{
    lane->free.fenced = dp_max(lane->free.fenced, tick);
    if (lane->free.newest <= tick) {
        lane->unfenced = 0;
        lane->due = false;
    }
}

/* When the list is full the newest fence gives way, so the oldest still complete in turn while the
 * host runs far ahead. */
static void publish(devpool_pool *pool, dp_lane *lane, dp_fence *fence)
{
    if (fence->tick <= lane->free.fenced)
        return;
    if (lane->fence_count == DP_LANE_FENCES)
        dp_fence_drop(pool, lane->fences[--lane->fence_count]);
    lane->fences[lane->fence_count++] = fence;
    fence->holders++;
    note_fenced(lane, fence->tick);
}

static void complete(devpool_pool *pool, dp_lane *lane, uint64_t tick)
{
    unsigned count = 0;
    lane->done = dp_max(lane->done, tick);
    note_fenced(lane, tick);
    while (count < lane->fence_count && lane->fences[count]->tick <= tick)
        dp_fence_drop(pool, lane->fences[count++]);
    lane->fence_count -= count;
    memmove(lane->fences, lane->fences + count, lane->fence_count * sizeof(dp_fence *));
}

devpool_status dp_lane_fence(devpool_pool *pool, dp_lane *lane, devpool_stream stream)
{
    DP_NEEDS_LOCK(pool);
    dp_fence *fence;
    lane->holders++;
    devpool_status status = record(pool, stream, &fence);
    lane->holders--;
    DP_TRY(status);
    pool->order.events++;
    publish(pool, lane, fence);
    dp_fence_drop(pool, fence);
    return DEVPOOL_OK;
}

void dp_lane_fence_by_handle(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_LOCK(pool);
    devpool_stream stream = lane->stream;
    uint64_t id, capture;
    lane->holders++;
    if (!DP_UNLOCKED(pool, dp_capture_suspend() ? DEVPOOL_OK : DEVPOOL_ERROR_CAPTURE)) {
        /* An event on the legacy stream would ruin the capture of a stream that it blocks. And a
         * default stream's handle may name another stream on this thread. */
        if (DP_CONTEXT(pool, stream_identify, stream, &id, &capture) == DEVPOOL_OK && !capture &&
            (lane->binds || id == lane->id))
            dp_lane_fence(pool, lane, stream);
        dp_capture_resume();
    }
    lane->holders--;
}

void dp_lane_fence_late(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_BOTH(pool);
    /* A confined pool learns nothing from one stream's event, except of blocks marked for it. */
    if (!lane->binds || lane->free.newest <= lane->free.fenced ||
        (pool->order.confined && !lane->due))
        return;
    if (lane->fence_count == DP_LANE_FENCES)
        dp_lane_poll(pool, lane);
    dp_lane_fence_by_handle(pool, lane);
}

bool dp_fence_device(devpool_pool *pool)
{
    DP_NEEDS_BOTH(pool);
    dp_fence *fence;
    bool needed = false;
    DP_EACH_LANE (lane, pool) {
        /* A destroyed graph keeps its memory until its launches, on whichever streams, have run. */
        bool launches = lane->kind == DP_LANE_GRAPH && lane->done != UINT64_MAX;
        bool unsettled = pool->order.confined && lane->kind == DP_LANE_STREAM &&
                         lane->free.newest > pool->order.device_wide.free.fenced;
        if (launches || unsettled)
            pool->order.device_wide.free.newest = pool->order.clock;
        needed |=
            launches || unsettled || (takes_fences(lane) && lane->free.newest > lane->free.fenced);
    }
    if (!needed || record(pool, DEVPOOL_NO_STREAM, &fence) != DEVPOOL_OK)
        return false;
    pool->order.device_events++;
    DP_EACH_LANE (lane, pool)
        if (takes_fences(lane))
            publish(pool, lane, fence);
    dp_fence_drop(pool, fence);
    return true;
}

devpool_status dp_wait_for_device(devpool_pool *pool, uint64_t *tick)
{
    DP_NEEDS_LOCK(pool);
    const dp_device *device = pool->device;
    *tick = pool->order.clock++;
    if (pool->order.has_streams) {
        devpool_status status =
            DP_UNLOCKED(pool, dp_device_explain(device, device->context.synchronize(device->state),
                                                "synchronize"));
        /* Once the driver has shut down, no work runs. */
        DP_TRY(status == DEVPOOL_ERROR_NO_DEVICE ? DEVPOOL_OK : status);
    }
    DP_EACH_LANE (lane, pool)
        if (takes_fences(lane))
            complete(pool, lane, *tick);
    return DEVPOOL_OK;
}

static bool query(devpool_pool *pool, dp_lane *lane, dp_fence *fence)
{
    bool done = false;
    fence->holders++;
    done = DP_CONTEXT(pool, event_query, fence->event, &done) == DEVPOOL_OK && done;
    if (done)
        complete(pool, lane, fence->tick);
    dp_fence_drop(pool, fence);
    return done;
}

void dp_lane_poll(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_BOTH(pool);
    if (!lane->fence_count || query(pool, lane, lane->fences[lane->fence_count - 1]))
        return;
    while (lane->fence_count > 1 && query(pool, lane, lane->fences[0]))
        continue;
}

bool dp_await_device(devpool_pool *pool, uint64_t *patience_us)
{
    dp_lane *lane = &pool->order.device_wide;
    uint64_t tick = lane->free.newest = pool->order.clock;
    dp_fence_device(pool);
    for (dp_lane_poll(pool, lane); lane->fence_count && *patience_us; dp_lane_poll(pool, lane)) {
        *patience_us = dp_excess(*patience_us, POLL_US);
        dp_pool_leave(pool);
        dp_sleep_us(POLL_US);
        dp_pool_enter(pool);
    }
    return lane->done >= tick;
}

bool dp_wait_for_a_lane(devpool_pool *pool, uint64_t horizon)
{
    DP_NEEDS_BOTH(pool);
    dp_lane *first = NULL;
    dp_fence *fence = NULL;
    DP_EACH_LANE (lane, pool) {
        if (!lane->fence_count || lane->done + 1 >= horizon || lane->free.newest <= lane->done)
            continue;
        dp_fence *last = lane->fences[lane->fence_count - 1];
        if (!fence || last->tick < fence->tick) {
            first = lane;
            fence = last;
        }
    }
    if (!fence)
        return false;
    first->holders++;
    fence->holders++;
    pool->order.host_waits++;
    /* Whoever is holding the stream up may need the slow path first. */
    dp_pool_leave(pool);
    devpool_status status = DP_CALL(pool->device, event_synchronize, fence->event);
    dp_pool_enter(pool);
    if (status == DEVPOOL_OK)
        complete(pool, first, fence->tick);
    dp_fence_drop(pool, fence);
    first->holders--;
    return status == DEVPOOL_OK;
}

void dp_fences_destroy(devpool_pool *pool)
{
    const dp_device *device = pool->device;
    DP_EACH_LANE (lane, pool)
        if (takes_fences(lane))
            complete(pool, lane, pool->order.clock - 1);
    while (pool->order.spare_fences) {
        dp_fence *fence = pool->order.spare_fences;
        pool->order.spare_fences = fence->next;
        (void)DP_UNLOCKED(pool,
                          (device->context.event_destroy(device->state, fence->event), DEVPOOL_OK));
        free(fence);
    }
}
