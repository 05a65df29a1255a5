/* The fast path: find the stream's lane, then carve a block from it or merge one into it. Whatever
 * cannot be done at once goes to dp_alloc_slow in miss.c, or dp_free_slow in free.c.
 *
 * Its time goes with its instructions. So the lock is taken before the function that does the work,
 * and that one leaves by tail calls, which spares both the saving of registers. */

/* GCC would update neighbouring fields as vectors, and a load that spans two recent stores stalls.
 */
#ifndef __clang__
#pragma GCC optimize("no-tree-slp-vectorize")
#endif

#include "ctx/runtime/capture.h"
#include "observe/trace.h"
#include "pool/block.h"

/* Why a call must leave the fast path, if it must. */
DP_INLINE unsigned detour_of(const devpool_pool *pool)
{
    return atomic_load_explicit(&pool->detour, memory_order_relaxed) |
           atomic_load_explicit(&dp_captures_announced, memory_order_relaxed) << 16;
}

DP_INLINE unsigned detour_past_regions(const devpool_pool *pool)
{
    return detour_of(pool) & ~(unsigned)DP_DETOUR_REGIONS;
}

DP_INLINE bool is_only_observed(const devpool_pool *pool)
{
    return !(detour_past_regions(pool) & ~(unsigned)(DP_DETOUR_OBSERVED | DP_DETOUR_STREAM_CACHES));
}

/* Finding the lane. These give it with the pool locked; or NULL, with it unlocked. */

DP_INLINE void lock_noting_waits(devpool_pool *pool)
{
    if (dp_unlikely(dp_pool_lock(pool)))
        dp_stream_caches_note_wait(pool);
}

/* A stream that is not bound has to be asked what it is. */
DP_INLINE dp_lane *lock_unbound(devpool_pool *pool, devpool_stream stream)
{
    const dp_device *device = pool->device;
    dp_stream_order *order = &pool->order;
    uint64_t id, capture;
    bool is_legacy = stream == DEVPOOL_STREAM_LEGACY && order->legacy;
    if (is_legacy || !order->has_streams || dp_stream_is_none(stream)) {
        lock_noting_waits(pool);
        return is_legacy ? order->legacy : &order->idle;
    }
    if (dp_unlikely(pool->is_host ||
                    device->context.stream_identify(device->state, stream, &id, &capture) !=
                        DEVPOOL_OK ||
                    capture))
        return NULL;
    lock_noting_waits(pool);
    dp_lane **presumed = &order->by_handle[dp_lane_slot((uintptr_t)stream)], *lane = *presumed;
    if (dp_likely(lane && lane->id == id))
        return lane;
    if (!(lane = dp_lane_by_id(order, DP_LANE_STREAM, id)))
        dp_pool_unlock(pool);
    else if (!dp_stream_is_default(stream) && lane->stream == stream)
        *presumed = lane;
    return lane;
}

DP_INLINE dp_lane *lock_lane(devpool_pool *pool, devpool_stream stream)
{
    if (dp_bound_chain(&pool->order, stream)) {
        lock_noting_waits(pool);
        dp_lane *lane = dp_lane_if_bound(&pool->order, stream);
        if (lane)
            return lane;
        dp_pool_unlock(pool);
    }
    return lock_unbound(pool, stream);
}

/* The usual case of that, with no call in it: a bound stream, on the thread that has the bias. */
DP_INLINE dp_lane *lock_lane_quickly(devpool_pool *pool, devpool_stream stream)
{
    if (!dp_bound_chain(&pool->order, stream) || !dp_biased_take_quickly(&pool->lock))
        return NULL;
    dp_lane *lane = dp_lane_if_bound(&pool->order, stream);
    if (dp_unlikely(!lane))
        dp_pool_unlock(pool);
    return lane;
}

/* Allocating. */

/* A hit, or NULL. Keeps the lock. */
DP_INLINE dp_range *hit(devpool_pool *pool, dp_lane *lane, size_t asked, void **ptr)
{
    dp_range *block = dp_block_carve(pool, lane, dp_round_up(asked, pool->alignment), asked);
    if (dp_unlikely(!block))
        return NULL;
    *ptr = (void *)block->start;
    dp_tally_allocation(pool->counts.tallies, asked);
    return block;
}

/* The pool is locked, and this unlocks it. */
static DP_NOINLINE devpool_status alloc_on(devpool_pool *pool, size_t asked, devpool_stream stream,
                                           void **ptr, dp_lane *lane)
{
    dp_range *block = hit(pool, lane, asked, ptr);
    dp_pool_unlock(pool);
    return dp_likely(block) ? DEVPOOL_OK : dp_alloc_slow(pool, asked, 1, stream, NULL, ptr);
}

DP_NOINLINE devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream,
                                           void **ptr)
{
    dp_lane *lane = lock_lane(pool, stream);
    return dp_likely(lane) ? alloc_on(pool, size, stream, ptr, lane)
                           : dp_alloc_slow(pool, size, 1, stream, NULL, ptr);
}

DP_INLINE bool is_plain(const devpool_pool *pool, size_t size, void **ptr)
{
    return pool && ptr &&
           size - 1 < atomic_load_explicit(&pool->largest_fast, memory_order_relaxed);
}

/* A block is noted before the lock is dropped, so that a trace has the pool's order and peak. */
static DP_NOINLINE devpool_status alloc_detour(devpool_pool *pool, size_t size, size_t alignment,
                                               devpool_stream stream, void **ptr)
{
    DP_TRY(dp_pool_usable(pool));
    DP_TRY(dp_pool_of_thread(&pool, stream));
    const dp_site *site = dp_pool_site(pool, __builtin_return_address(0), true);
    bool may_hit = alignment == 1 && is_plain(pool, size, ptr) && is_only_observed(pool);
    if (may_hit && detour_past_regions(pool) == DP_DETOUR_STREAM_CACHES)
        return dp_stream_cache_alloc(pool, size, stream, ptr);
    dp_lane *lane = may_hit ? lock_lane(pool, stream) : NULL;
    if (lane) {
        dp_range *block = hit(pool, lane, size, ptr);
        if (block)
            dp_block_observe(pool, block, site, stream);
        dp_pool_unlock(pool);
        if (block)
            return DEVPOOL_OK;
    }
    return dp_alloc_slow(pool, size, alignment, stream, site, ptr);
}

devpool_status devpool_pool_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    unsigned detour = dp_likely(is_plain(pool, size, ptr)) ? detour_of(pool) : DP_DETOUR_POLICY;
    if (dp_unlikely(detour))
        return detour == DP_DETOUR_STREAM_CACHES ? dp_stream_cache_alloc(pool, size, stream, ptr)
                                                 : alloc_detour(pool, size, 1, stream, ptr);
    dp_lane *lane = lock_lane_quickly(pool, stream);
    return lane ? alloc_on(pool, size, stream, ptr, lane)
                : dp_alloc_shared(pool, size, stream, ptr);
}

devpool_status devpool_pool_alloc_aligned(devpool_pool *pool, size_t size, size_t alignment,
                                          devpool_stream stream, void **ptr)
{
    if (!dp_is_power2(alignment) || alignment > DP_GIB)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the alignment %zu is not a power of two up to 1 GiB",
                       alignment);
    if (pool && alignment <= pool->alignment)
        return devpool_pool_alloc(pool, size, stream, ptr);
    return alloc_detour(pool, size, alignment, stream, ptr);
}

/* Freeing. A raw stream is not asked for its id unless the free needs a fence; it is presumed to be
 * the stream that last had this handle.
 *
 * If a new stream has the handle by now, the block lands on the lane of a destroyed one, which is
 * safe. A lane's ranges are reused in order, and fenced, only after its id has been seen again, and
 * then its stream had the handle all along. Otherwise they wait for an event over the device. */

/* Unlocks the pool. If the fence fails, the block is still free; it only waits for a later one. */
static DP_NOINLINE devpool_status fence(devpool_pool *pool, dp_lane *lane, devpool_stream stream,
                                        bool presumed)
{
    uint64_t id = lane->id, capture = 0;
    lane->holders++;
    if ((!presumed || DP_CONTEXT(pool, stream_identify, stream, &id, &capture) == DEVPOOL_OK) &&
        !capture && id == lane->id)
        dp_lane_fence(pool, lane, stream);
    else
        lane->due = true; /* so that it is presumed no more */
    lane->holders--;
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}

/* Where a block that the fast path may free is linked; or NULL, with the pool unlocked. */
DP_INLINE dp_range **find_plain(devpool_pool *pool, void *ptr)
{
    dp_range **link = dp_block_at(pool, ptr);
    if (dp_likely(*link && !(*link)->flags))
        return link;
    dp_pool_unlock(pool);
    return NULL;
}

/* For these three the pool is locked, and they unlock it. */
static DP_NOINLINE devpool_status free_on_bound(devpool_pool *pool, void *ptr,
                                                devpool_stream stream, dp_lane *lane)
{
    dp_range **link = find_plain(pool, ptr);
    if (!link)
        return dp_free_slow(pool, ptr, stream);
    dp_range_free(&pool->ranges, &lane->free, dp_block_remove(pool, link), ++pool->order.clock);
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}

/* It goes on to dp_free_shared at most once. NOLINTNEXTLINE(misc-no-recursion) */
static DP_NOINLINE devpool_status free_on_raw(devpool_pool *pool, void *ptr, devpool_stream stream,
                                              dp_lane *lane, bool presumed)
{
    dp_range **link = find_plain(pool, ptr);
    if (!link)
        return dp_free_slow(pool, ptr, stream);
    size_t size = (*link)->size, batch = dp_lane_batch(&pool->order, lane, size, dp_reserved(pool));
    if (dp_unlikely(presumed && lane->unfenced + size > batch)) {
        dp_pool_unlock(pool);
        return dp_free_shared(pool, ptr, stream);
    }
    dp_block_free_on(pool, lane, dp_block_remove(pool, link));
    if (dp_unlikely(dp_lane_should_fence(lane, size, batch)))
        return fence(pool, lane, stream, presumed);
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static devpool_status free_on(devpool_pool *pool, void *ptr, devpool_stream stream, dp_lane *lane)
{
    if (lane->binds)
        return free_on_bound(pool, ptr, stream, lane);
    if (lane != &pool->order.idle)
        return free_on_raw(pool, ptr, stream, lane, false);
    dp_pool_unlock(pool);
    return dp_free_slow(pool, ptr, stream);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
DP_NOINLINE devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_lane *lane = lock_lane(pool, stream);
    return lane ? free_on(pool, ptr, stream, lane) : dp_free_slow(pool, ptr, stream);
}

static DP_NOINLINE devpool_status free_presuming(devpool_pool *pool, void *ptr,
                                                 devpool_stream stream)
{
    const dp_device *device = pool->device;
    uint64_t capture;
    if (!pool->order.presumes || dp_bound_chain(&pool->order, stream) ||
        dp_stream_is_default(stream) || dp_stream_is_none(stream) ||
        device->context.stream_capture(device->state, stream, &capture) != DEVPOOL_OK || capture)
        return dp_free_shared(pool, ptr, stream);
    dp_pool_lock(pool);
    dp_lane *lane = pool->order.by_handle[dp_lane_slot((uintptr_t)stream)];
    if (dp_likely(lane && lane->stream == stream))
        return free_on_raw(pool, ptr, stream, lane, true);
    dp_pool_unlock(pool);
    return dp_free_shared(pool, ptr, stream);
}

static DP_NOINLINE devpool_status free_detour(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (!pool || !ptr)
        return dp_pool_usable(pool);
    dp_lane *lane = is_only_observed(pool) ? lock_lane(pool, stream) : NULL;
    dp_range *block = lane && lane != &pool->order.idle ? *dp_block_at(pool, ptr) : NULL;
    if (block && block->flags == DP_OBSERVED)
        dp_block_unobserve(pool, block, stream);
    devpool_status status =
        lane ? free_on(pool, ptr, stream, lane) : dp_free_slow(pool, ptr, stream);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    unsigned detour = dp_likely(pool && ptr) ? detour_past_regions(pool) : DP_DETOUR_POLICY;
    if (dp_unlikely(detour))
        return detour == DP_DETOUR_STREAM_CACHES ? dp_stream_cache_free(pool, ptr, stream)
                                                 : free_detour(pool, ptr, stream);
    dp_lane *lane = lock_lane_quickly(pool, stream);
    return lane ? free_on_bound(pool, ptr, stream, lane) : free_presuming(pool, ptr, stream);
}
