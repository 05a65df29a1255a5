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

#include "ctx/capture.h"
#include "observe/trace.h"
#include "pool/block.h"

/* Has the loader choose a copy with the shifts and bit counts of newer processors. It does so
 * before a sanitizer has started. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 &&                                 \
    !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) && !defined(NO_CLONES)
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU DP_NOINLINE
#endif

/* Why a call must leave the fast path, if it must. */
DP_INLINE unsigned detour_of(const devpool_pool *pool)
{
    return atomic_load_explicit(&pool->detour, memory_order_relaxed) |
           atomic_load_explicit(&dp_captures_announced, memory_order_relaxed) << 8;
}

DP_INLINE bool is_only_observed(const devpool_pool *pool)
{
    return !(detour_of(pool) & ~(unsigned)(DP_DETOUR_OBSERVED | DP_DETOUR_STREAM_CACHES));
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

/* A hit. The pool is locked, and this unlocks it. */
static FOR_EACH_CPU devpool_status alloc_on(devpool_pool *pool, size_t asked, devpool_stream stream,
                                            void **ptr, dp_lane *lane, const dp_site *site)
{
    dp_range *block = dp_block_carve(pool, lane, dp_round_up(asked, pool->alignment));
    if (dp_unlikely(!block)) {
        dp_pool_unlock(pool);
        return dp_alloc_slow(pool, asked, 1, stream, site, ptr);
    }
    *ptr = (void *)block->start;
    dp_block_begin(pool, block, asked, lane->id, site, stream);
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status alloc_at(devpool_pool *pool, size_t size, devpool_stream stream,
                                           void **ptr, const dp_site *site)
{
    dp_lane *lane = lock_lane(pool, stream);
    return dp_likely(lane) ? alloc_on(pool, size, stream, ptr, lane, site)
                           : dp_alloc_slow(pool, size, 1, stream, site, ptr);
}

devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr)
{
    return alloc_at(pool, size, stream, ptr, NULL);
}

DP_INLINE bool is_plain(const devpool_pool *pool, size_t size, void **ptr)
{
    return pool && ptr &&
           size - 1 < atomic_load_explicit(&pool->largest_fast, memory_order_relaxed);
}

static DP_NOINLINE devpool_status alloc_detour(devpool_pool *pool, size_t size, size_t alignment,
                                               devpool_stream stream, void **ptr)
{
    if (!pool)
        return dp_pool_usable(pool);
    const dp_site *site = dp_pool_site(pool, __builtin_return_address(0), true);
    return alignment == 1 && is_plain(pool, size, ptr) && is_only_observed(pool)
               ? alloc_at(pool, size, stream, ptr, site)
               : dp_alloc_slow(pool, size, alignment, stream, site, ptr);
}

devpool_status devpool_pool_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    unsigned detour = dp_likely(is_plain(pool, size, ptr)) ? detour_of(pool) : DP_DETOUR_POLICY;
    if (dp_unlikely(detour))
        return detour == DP_DETOUR_STREAM_CACHES ? dp_stream_cache_alloc(pool, size, stream, ptr)
                                                 : alloc_detour(pool, size, 1, stream, ptr);
    dp_lane *lane = lock_lane_quickly(pool, stream);
    return lane ? alloc_on(pool, size, stream, ptr, lane, NULL)
                : alloc_at(pool, size, stream, ptr, NULL);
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

/* The pool is locked, and this unlocks it. It goes on to dp_free_shared at most once.
 * NOLINTNEXTLINE(misc-no-recursion) */
static FOR_EACH_CPU devpool_status free_on(devpool_pool *pool, void *ptr, devpool_stream stream,
                                           dp_lane *lane, bool presumed)
{
    dp_range **link = dp_block_at(pool, ptr);
    if (dp_unlikely(!*link || (*link)->flags & ~DP_OBSERVED || lane == &pool->order.idle)) {
        dp_pool_unlock(pool);
        return dp_free_slow(pool, ptr, stream);
    }
    size_t size = (*link)->size;
    size_t batch = lane->binds ? 0 : dp_lane_batch(&pool->order, lane, size, dp_reserved(pool));
    if (dp_unlikely(presumed && lane->unfenced + size > batch)) {
        dp_pool_unlock(pool);
        return dp_free_shared(pool, ptr, stream);
    }
    dp_block_free_on(pool, lane, dp_block_end(pool, link, stream));
    if (!lane->binds && dp_unlikely(dp_lane_should_fence(lane, size, batch)))
        return fence(pool, lane, stream, presumed);
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
DP_NOINLINE devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_lane *lane = lock_lane(pool, stream);
    return lane ? free_on(pool, ptr, stream, lane, false) : dp_free_slow(pool, ptr, stream);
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
        return free_on(pool, ptr, stream, lane, true);
    dp_pool_unlock(pool);
    return dp_free_shared(pool, ptr, stream);
}

static DP_NOINLINE devpool_status free_detour(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (!pool || !ptr)
        return dp_pool_usable(pool);
    devpool_status status =
        (is_only_observed(pool) ? dp_free_shared : dp_free_slow)(pool, ptr, stream);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    unsigned detour = dp_likely(pool && ptr) ? detour_of(pool) : DP_DETOUR_POLICY;
    if (dp_unlikely(detour))
        return detour == DP_DETOUR_STREAM_CACHES ? dp_stream_cache_free(pool, ptr, stream)
                                                 : free_detour(pool, ptr, stream);
    dp_lane *lane = lock_lane_quickly(pool, stream);
    return lane ? free_on(pool, ptr, stream, lane, false) : free_presuming(pool, ptr, stream);
}
