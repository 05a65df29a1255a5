/* The fast path. Whatever it cannot do at once goes to dp_alloc_slow or dp_free_slow.
 *
 * Each function with an `observed` parameter is compiled twice, so that a pool which nobody
 * observes pays nothing for tags, stacks and traces. */

/* GCC would update neighbouring fields as vectors, and a load that spans two recent stores stalls.
 */
#ifndef __clang__
#pragma GCC optimize("no-tree-slp-vectorize")
#endif

#include "ctx/capture.h"
#include "pool/observed.h"
#include "pool/stash.h"

DP_INLINE bool must_detour(const devpool_pool *pool, bool observed)
{
    unsigned reasons = observed ? ~(unsigned)(DP_DETOUR_OBSERVED | DP_DETOUR_STASHES) : ~0u;
    return (atomic_load_explicit(&pool->detour, memory_order_relaxed) & reasons) |
           atomic_load_explicit(&dp_captures_announced, memory_order_relaxed);
}

DP_INLINE bool goes_to_stashes(const devpool_pool *pool)
{
    return atomic_load_explicit(&pool->detour, memory_order_relaxed) == DP_DETOUR_STASHES &&
           !atomic_load_explicit(&dp_captures_announced, memory_order_relaxed);
}

DP_INLINE void lock_noting_waits(devpool_pool *pool)
{
    if (dp_unlikely(dp_latch_take(&pool->lock)))
        dp_stashes_note_wait(pool);
}

/* The lane of a stream that is not bound, with the pool locked; or NULL, with it unlocked. */
DP_INLINE dp_lane *lock_unbound(devpool_pool *pool, devpool_stream stream)
{
    dp_lane *lane = &pool->idle;
    uint64_t id, capture;
    bool ordered = pool->has_streams && stream != DEVPOOL_NO_STREAM;
    if (ordered && stream == DEVPOOL_STREAM_LEGACY && pool->legacy) {
        lane = pool->legacy;
        ordered = false;
    }
    if (ordered && (pool->is_host ||
                    pool->device->context.stream_identify(pool->device->state, stream, &id,
                                                          &capture) != DEVPOOL_OK ||
                    capture))
        return NULL;
    lock_noting_waits(pool);
    if (!ordered)
        return lane;
    if (dp_unlikely(!(lane = dp_lane_by_id(pool, DP_LANE_STREAM, id)))) {
        dp_latch_drop(&pool->lock);
    } else if (!dp_stream_is_default(stream)) {
        lane->stream = stream;
        pool->by_handle[dp_lane_slot((uintptr_t)stream)] = lane;
    }
    return lane;
}

/* As lock_unbound, for a free that needs no fence, but without asking the stream for its id: the
 * lane is that of the stream that last had this handle.
 *
 * If a new stream has the handle by now, the block lands on the lane of a destroyed one, which is
 * safe. A lane's ranges are reused in order, and fenced, only after its id has been seen again, and
 * then its stream had the handle all along. Otherwise they wait for an event over the device. */
DP_INLINE dp_lane *lock_presumed(devpool_pool *pool, devpool_stream stream, const void *ptr,
                                 dp_range ***link)
{
    const dp_device *device = pool->device;
    uint64_t capture;
    if (!pool->has_streams || !device->context.stream_capture || dp_stream_is_default(stream) ||
        pool->is_host ||
        device->context.stream_capture(device->state, stream, &capture) != DEVPOOL_OK || capture)
        return NULL;
    dp_latch_take(&pool->lock);
    dp_lane *lane = pool->by_handle[dp_lane_slot((uintptr_t)stream)];
    *link = dp_index_find(pool, (uintptr_t)ptr);
    if (dp_likely(lane && lane->stream == stream && **link &&
                  lane->unfenced + (**link)->size <= dp_lane_batch(pool, lane, (**link)->size)))
        return lane;
    dp_latch_drop(&pool->lock);
    return NULL;
}

static DP_NOINLINE void fence_if_same(devpool_pool *pool, dp_lane *lane, devpool_stream stream)
{
    uint64_t id = 0, capture = 0;
    lane->holders++;
    if (DP_CONTEXT(pool, stream_identify, stream, &id, &capture) == DEVPOOL_OK && !capture &&
        id == lane->id)
        dp_lane_fence(pool, lane, stream);
    else
        lane->due = true; /* so that it is presumed no more */
    lane->holders--;
}

/* Makes a block of the front of a free range, and unlocks the pool. */
DP_INLINE devpool_status hand_out(devpool_pool *pool, dp_range *range, size_t size, size_t asked,
                                  devpool_stream stream, void **ptr, bool observed,
                                  const dp_site *site)
{
    *ptr = (void *)range->start;
    dp_range *block = dp_range_carve(pool, range, size);
    dp_block_begin(pool, block, asked);
    if (observed)
        dp_block_observe(pool, block, site, stream);
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

DP_INLINE devpool_status alloc_raw(devpool_pool *pool, size_t asked, devpool_stream stream,
                                   void **ptr, bool observed, const dp_site *site)
{
    size_t size = dp_round_up(asked, pool->alignment);
    dp_lane *lane = lock_unbound(pool, stream);
    if (dp_unlikely(!lane))
        return dp_alloc_slow(pool, asked, 1, stream, site, ptr);
    dp_range *range = lane->due ? NULL : dp_lane_find(pool, lane, size);
    if (dp_unlikely(!range)) {
        dp_latch_drop(&pool->lock);
        return dp_alloc_slow(pool, asked, 1, stream, site, ptr);
    }
    dp_lane_note_reuse(lane, range, size);
    return hand_out(pool, range, size, asked, stream, ptr, observed, site);
}

static DP_NOINLINE devpool_status alloc_unbound(devpool_pool *pool, size_t asked,
                                                devpool_stream stream, void **ptr)
{
    return alloc_raw(pool, asked, stream, ptr, false, NULL);
}

DP_INLINE devpool_status alloc_fast(devpool_pool *pool, size_t size, devpool_stream stream,
                                    void **ptr, bool observed, const dp_site *site)
{
    if (dp_bound_chain(pool, stream)) {
        size_t rounded = dp_round_up(size, pool->alignment);
        lock_noting_waits(pool);
        dp_lane *lane = dp_lane_if_bound(pool, stream);
        dp_range *range = dp_likely(lane) ? dp_lane_find(pool, lane, rounded) : NULL;
        if (dp_likely(range))
            return hand_out(pool, range, rounded, size, stream, ptr, observed, site);
        dp_latch_drop(&pool->lock);
        if (lane)
            return dp_alloc_slow(pool, size, 1, stream, site, ptr);
    }
    return observed ? alloc_raw(pool, size, stream, ptr, true, site)
                    : alloc_unbound(pool, size, stream, ptr);
}

DP_NOINLINE devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream,
                                           void **ptr)
{
    return alloc_fast(pool, size, stream, ptr, false, NULL);
}

DP_INLINE bool is_plain(const devpool_pool *pool, size_t size, void **ptr)
{
    return pool && ptr &&
           size - 1 < atomic_load_explicit(&pool->largest_fast, memory_order_relaxed);
}

static DP_NOINLINE devpool_status dp_alloc_detour(devpool_pool *pool, size_t size, size_t alignment,
                                                  devpool_stream stream, void **ptr)
{
    if (!pool || !(pool->detour & DP_DETOUR_OBSERVED))
        return dp_alloc_slow(pool, size, alignment, stream, NULL, ptr);
    const dp_site *site = dp_site_here(__builtin_return_address(0));
    devpool_status status = alignment == 1 && is_plain(pool, size, ptr) && !must_detour(pool, true)
                                ? alloc_fast(pool, size, stream, ptr, true, site)
                                : dp_alloc_slow(pool, size, alignment, stream, site, ptr);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    if (dp_likely(is_plain(pool, size, ptr))) {
        if (dp_likely(!must_detour(pool, false)))
            return dp_alloc_shared(pool, size, stream, ptr);
        if (goes_to_stashes(pool))
            return dp_stash_alloc(pool, size, stream, ptr);
    }
    return dp_alloc_detour(pool, size, 1, stream, ptr);
}

devpool_status devpool_pool_alloc_aligned(devpool_pool *pool, size_t size, size_t alignment,
                                          devpool_stream stream, void **ptr)
{
    if (!dp_is_power2(alignment) || alignment > DP_GIB)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the alignment %zu is not a power of two up to 1 GiB",
                       alignment);
    if (pool && alignment <= pool->alignment)
        return devpool_pool_alloc(pool, size, stream, ptr);
    return dp_alloc_detour(pool, size, alignment, stream, ptr);
}

DP_INLINE bool frees_plainly(const dp_range *block, bool observed)
{
    return block && !(block->flags & (observed ? ~DP_OBSERVED : ~0));
}

DP_INLINE dp_range *take_back(devpool_pool *pool, dp_range **link, devpool_stream stream,
                              bool observed)
{
    return observed ? dp_block_close(pool, link, stream) : dp_block_end(pool, link);
}

DP_INLINE devpool_status free_raw(devpool_pool *pool, void *ptr, devpool_stream stream,
                                  bool observed)
{
    if (stream == DEVPOOL_NO_STREAM && pool->has_streams)
        return dp_free_slow(pool, ptr, stream);
    dp_range **link;
    dp_lane *lane = lock_presumed(pool, stream, ptr, &link);
    bool presumed = lane != NULL;
    if (!presumed) {
        if (dp_unlikely(!(lane = lock_unbound(pool, stream))))
            return dp_free_slow(pool, ptr, stream);
        link = dp_index_find(pool, (uintptr_t)ptr);
    }
    if (dp_unlikely(!frees_plainly(*link, observed))) {
        dp_latch_drop(&pool->lock);
        return dp_free_slow(pool, ptr, stream);
    }
    dp_range *block = take_back(pool, link, stream, observed);
    size_t size = block->size;
    if (lane == &pool->idle) {
        dp_range_release(pool, lane, block, 0);
    } else {
        lane->unfenced += dp_range_free_on(pool, lane, block);
        /* If the fence fails, the block is still free; it only waits for a later one. */
        bool fence = !lane->binds && dp_lane_should_fence(pool, lane, size);
        if (fence && presumed)
            fence_if_same(pool, lane, stream);
        else if (fence)
            dp_lane_fence(pool, lane, stream);
    }
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status free_unbound(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    return free_raw(pool, ptr, stream, false);
}

DP_INLINE devpool_status free_fast(devpool_pool *pool, void *ptr, devpool_stream stream,
                                   bool observed)
{
    if (dp_bound_chain(pool, stream)) {
        dp_latch_take(&pool->lock);
        dp_lane *lane = dp_lane_if_bound(pool, stream);
        dp_range **link = dp_index_find(pool, (uintptr_t)ptr);
        if (dp_likely(lane && frees_plainly(*link, observed))) {
            dp_range_free_on(pool, lane, take_back(pool, link, stream, observed));
            dp_latch_drop(&pool->lock);
            return DEVPOOL_OK;
        }
        dp_latch_drop(&pool->lock);
        if (lane)
            return dp_free_slow(pool, ptr, stream);
    }
    return observed ? free_raw(pool, ptr, stream, true) : free_unbound(pool, ptr, stream);
}

DP_NOINLINE devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    return free_fast(pool, ptr, stream, false);
}

static DP_NOINLINE devpool_status free_detour(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (!pool || !ptr)
        return dp_free_slow(pool, ptr, stream);
    devpool_status status = must_detour(pool, true) ? dp_free_slow(pool, ptr, stream)
                                                    : free_fast(pool, ptr, stream, true);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (dp_likely(pool && ptr)) {
        if (dp_likely(!must_detour(pool, false)))
            return dp_free_shared(pool, ptr, stream);
        if (goes_to_stashes(pool))
            return dp_stash_free(pool, ptr, stream);
    }
    return free_detour(pool, ptr, stream);
}
