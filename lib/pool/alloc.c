/* The fast path. Whatever it cannot do at once goes to dp_alloc_slow or dp_free_slow.
 *
 * Its time goes with its instructions. So the lock is taken before the function that does the work,
 * and that one leaves only by tail calls, which spares both the saving of registers. A function
 * with an `observed` parameter is compiled twice, so that a pool which nobody observes pays nothing
 * for tags, stacks and traces. */

/* GCC would update neighbouring fields as vectors, and a load that spans two recent stores stalls.
 */
#ifndef __clang__
#pragma GCC optimize("no-tree-slp-vectorize")
#endif

#include "ctx/capture.h"
#include "pool/observed.h"
#include "pool/stash.h"

/* Has the loader choose a copy with the shifts and bit counts of newer processors. It does so
 * before a sanitizer has started. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 &&                                 \
    !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU DP_NOINLINE
#endif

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

/* Whether the stream has to be asked what it is. */
DP_INLINE bool is_raw(const devpool_pool *pool, devpool_stream stream)
{
    return pool->has_streams && !dp_stream_is_none(stream) &&
           (stream != DEVPOOL_STREAM_LEGACY || !pool->legacy);
}

/* The lane of a stream that is not bound, with the pool locked; or NULL, with it unlocked. */
DP_INLINE dp_lane *lock_unbound(devpool_pool *pool, devpool_stream stream)
{
    const dp_device *device = pool->device;
    uint64_t id, capture;
    if (!is_raw(pool, stream)) {
        lock_noting_waits(pool);
        return stream == DEVPOOL_STREAM_LEGACY && pool->legacy ? pool->legacy : &pool->idle;
    }
    if (dp_unlikely(pool->is_host ||
                    device->context.stream_identify(device->state, stream, &id, &capture) !=
                        DEVPOOL_OK ||
                    capture))
        return NULL;
    lock_noting_waits(pool);
    dp_lane **presumed = &pool->by_handle[dp_lane_slot((uintptr_t)stream)], *lane = *presumed;
    if (dp_likely(lane && lane->id == id && lane->stream == stream))
        return lane;
    if (!(lane = dp_lane_by_id(pool, DP_LANE_STREAM, id))) {
        dp_latch_drop(&pool->lock);
    } else if (!dp_stream_is_default(stream)) {
        *presumed = lane;
    }
    return lane;
}

/* The same for any stream. */
DP_INLINE dp_lane *lock_lane(devpool_pool *pool, devpool_stream stream)
{
    if (dp_bound_chain(pool, stream)) {
        lock_noting_waits(pool);
        dp_lane *lane = dp_lane_if_bound(pool, stream);
        if (lane)
            return lane;
        dp_latch_drop(&pool->lock);
    }
    return lock_unbound(pool, stream);
}

/* Allocating. A function that is given a lane is called with the pool locked, and unlocks it. */

DP_INLINE devpool_status alloc_anywhere(devpool_pool *pool, size_t asked, devpool_stream stream,
                                        void **ptr, dp_lane *lane, bool observed,
                                        const dp_site *site)
{
    size_t size = dp_round_up(asked, pool->alignment);
    dp_range *range = !lane->binds && lane->due ? NULL : dp_lane_find(pool, lane, size);
    if (!range) {
        dp_latch_drop(&pool->lock);
        return dp_alloc_slow(pool, asked, 1, stream, site, ptr);
    }
    if (!lane->binds)
        dp_lane_note_reuse(lane, range, size);
    *ptr = (void *)range->start;
    dp_range *block = dp_range_carve(pool, range, size);
    dp_block_begin(pool, block, asked, lane->id);
    if (observed)
        dp_block_observe(pool, block, site, stream);
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status alloc_elsewhere(devpool_pool *pool, size_t asked,
                                                  devpool_stream stream, void **ptr, dp_lane *lane)
{
    return alloc_anywhere(pool, asked, stream, ptr, lane, false, NULL);
}

/* The usual case of alloc_anywhere: the lane has a range of its own. */
DP_INLINE devpool_status alloc_in_tier(devpool_pool *pool, size_t asked, devpool_stream stream,
                                       void **ptr, dp_lane *lane, bool raw, size_t size, int tier)
{
    dp_buckets *buckets = dp_lane_buckets(lane, tier);
    dp_range *range = dp_buckets_fit(buckets, size, DP_QUICK_LOOK);
    if (dp_unlikely(!range || !dp_pool_is_ready(pool) || (raw && lane->due)))
        return alloc_elsewhere(pool, asked, stream, ptr, lane);
    if (raw)
        dp_lane_note_reuse(lane, range, size);
    *ptr = (void *)range->start;
    dp_block_begin(pool, dp_buckets_carve(pool, buckets, range, size), asked, lane->id);
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

DP_INLINE devpool_status alloc_on(devpool_pool *pool, size_t asked, devpool_stream stream,
                                  void **ptr, dp_lane *lane, bool raw)
{
    size_t size = dp_round_up(asked, pool->alignment);
    return size >= DP_LARGE_SIZE
               ? alloc_in_tier(pool, asked, stream, ptr, lane, raw, size, DP_LARGE)
               : alloc_in_tier(pool, asked, stream, ptr, lane, raw, size, DP_SMALL);
}

static FOR_EACH_CPU devpool_status alloc_unbound(devpool_pool *pool, size_t size,
                                                 devpool_stream stream, void **ptr)
{
    dp_lane *lane = lock_unbound(pool, stream);
    return dp_likely(lane) ? alloc_on(pool, size, stream, ptr, lane, true)
                           : dp_alloc_slow(pool, size, 1, stream, NULL, ptr);
}

/* The pool is locked, and the stream is probably bound. */
static FOR_EACH_CPU devpool_status alloc_locked(devpool_pool *pool, size_t size,
                                                devpool_stream stream, void **ptr, dp_lane *chain)
{
    dp_lane *lane = dp_bound_in(chain, stream);
    if (dp_likely(lane))
        return alloc_on(pool, size, stream, ptr, lane, false);
    dp_latch_drop(&pool->lock);
    return alloc_unbound(pool, size, stream, ptr);
}

static DP_NOINLINE devpool_status alloc_unfavoured(devpool_pool *pool, size_t size,
                                                   devpool_stream stream, void **ptr)
{
    if (dp_latch_take_plainly(&pool->lock))
        dp_stashes_note_wait(pool);
    return alloc_locked(pool, size, stream, ptr, dp_bound_chain(pool, stream));
}

DP_INLINE devpool_status alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream,
                                      void **ptr)
{
    if (!dp_bound_chain(pool, stream))
        return alloc_unbound(pool, size, stream, ptr);
    return dp_latch_take_favoured(&pool->lock)
               ? alloc_locked(pool, size, stream, ptr, dp_bound_chain(pool, stream))
               : alloc_unfavoured(pool, size, stream, ptr);
}

devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr)
{
    return alloc_shared(pool, size, stream, ptr);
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
    dp_lane *lane = alignment == 1 && is_plain(pool, size, ptr) && !must_detour(pool, true)
                        ? lock_lane(pool, stream)
                        : NULL;
    devpool_status status = lane ? alloc_anywhere(pool, size, stream, ptr, lane, true, site)
                                 : dp_alloc_slow(pool, size, alignment, stream, site, ptr);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    if (dp_likely(is_plain(pool, size, ptr))) {
        if (dp_likely(!must_detour(pool, false)))
            return alloc_shared(pool, size, stream, ptr);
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

devpool_status devpool_pool_alloc_whole(devpool_pool *pool, size_t size, void **ptr)
{
    return dp_alloc_detour(pool, size, DP_WHOLE_BLOCK, DEVPOOL_NO_STREAM, ptr);
}

/* Freeing. */

DP_INLINE bool frees_plainly(const dp_range *block, bool observed)
{
    return block && !(block->flags & (observed ? ~DP_OBSERVED : ~0));
}

/* Frees on the lane that locking gave, if it gave one, and unlocks the pool. */
DP_INLINE devpool_status free_on(devpool_pool *pool, void *ptr, devpool_stream stream,
                                 dp_lane *lane, bool observed)
{
    if (!lane)
        return dp_free_slow(pool, ptr, stream);
    dp_range **link = dp_index_find(pool, (uintptr_t)ptr);
    if (!frees_plainly(*link, observed) || (lane == &pool->idle && pool->has_streams)) {
        dp_latch_drop(&pool->lock);
        return dp_free_slow(pool, ptr, stream);
    }
    dp_range *block = observed ? dp_block_close(pool, link, stream) : dp_block_end(pool, link);
    size_t size = block->size;
    if (lane == &pool->idle) {
        dp_range_release(pool, lane, block, 0);
    } else {
        lane->unfenced += dp_range_free_on(pool, lane, block);
        /* If the fence fails, the block is still free; it only waits for a later one. */
        if (!lane->binds && dp_lane_should_fence(lane, size, dp_lane_batch(pool, lane, size)))
            dp_lane_fence(pool, lane, stream);
    }
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status free_identified(devpool_pool *pool, void *ptr,
                                                  devpool_stream stream)
{
    return free_on(pool, ptr, stream, lock_unbound(pool, stream), false);
}

/* Unlocks the pool. */
static DP_NOINLINE devpool_status fence_if_same(devpool_pool *pool, dp_lane *lane,
                                                devpool_stream stream)
{
    uint64_t id = 0, capture = 0;
    lane->holders++;
    if (DP_CONTEXT(pool, stream_identify, stream, &id, &capture) == DEVPOOL_OK && !capture &&
        id == lane->id)
        dp_lane_fence(pool, lane, stream);
    else
        lane->due = true; /* so that it is presumed no more */
    lane->holders--;
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

/* A free that needs no fence does not ask the stream for its id, but presumes the lane of the
 * stream that last had this handle.
 *
 * If a new stream has the handle by now, the block lands on the lane of a destroyed one, which is
 * safe. A lane's ranges are reused in order, and fenced, only after its id has been seen again, and
 * then its stream had the handle all along. Otherwise they wait for an event over the device. */
static FOR_EACH_CPU devpool_status free_unbound(devpool_pool *pool, void *ptr,
                                                devpool_stream stream)
{
    const dp_device *device = pool->device;
    uint64_t capture;
    if (dp_unlikely(!pool->presumes || dp_stream_is_default(stream) || dp_stream_is_none(stream) ||
                    device->context.stream_capture(device->state, stream, &capture) != DEVPOOL_OK ||
                    capture))
        return free_identified(pool, ptr, stream);
    dp_latch_take(&pool->lock);
    dp_lane *lane = pool->by_handle[dp_lane_slot((uintptr_t)stream)];
    dp_range **link = dp_index_find(pool, (uintptr_t)ptr);
    if (dp_likely(lane && lane->stream == stream && frees_plainly(*link, false))) {
        size_t size = (*link)->size, batch = dp_lane_batch(pool, lane, size);
        if (dp_likely(lane->unfenced + size <= batch)) {
            lane->unfenced += dp_range_free_on(pool, lane, dp_block_end(pool, link));
            if (dp_unlikely(dp_lane_should_fence(lane, size, batch)))
                return fence_if_same(pool, lane, stream);
            dp_latch_drop(&pool->lock);
            return DEVPOOL_OK;
        }
    }
    dp_latch_drop(&pool->lock);
    return free_identified(pool, ptr, stream);
}

/* The pool is locked, and the stream is probably bound. */
static FOR_EACH_CPU devpool_status free_locked(devpool_pool *pool, void *ptr, devpool_stream stream,
                                               dp_lane *chain)
{
    dp_lane *lane = dp_bound_in(chain, stream);
    dp_range **link = dp_index_find(pool, (uintptr_t)ptr);
    if (dp_unlikely(!lane || !frees_plainly(*link, false))) {
        dp_latch_drop(&pool->lock);
        return lane ? dp_free_slow(pool, ptr, stream) : free_unbound(pool, ptr, stream);
    }
    dp_range_free_on(pool, lane, dp_block_end(pool, link));
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status free_unfavoured(devpool_pool *pool, void *ptr,
                                                  devpool_stream stream)
{
    dp_latch_take_plainly(&pool->lock);
    return free_locked(pool, ptr, stream, dp_bound_chain(pool, stream));
}

DP_INLINE devpool_status free_shared(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (!dp_bound_chain(pool, stream))
        return free_unbound(pool, ptr, stream);
    return dp_latch_take_favoured(&pool->lock)
               ? free_locked(pool, ptr, stream, dp_bound_chain(pool, stream))
               : free_unfavoured(pool, ptr, stream);
}

devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    return free_shared(pool, ptr, stream);
}

static DP_NOINLINE devpool_status free_detour(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (!pool || !ptr)
        return dp_free_slow(pool, ptr, stream);
    dp_lane *lane = must_detour(pool, true) ? NULL : lock_lane(pool, stream);
    devpool_status status = free_on(pool, ptr, stream, lane, true);
    dp_trace_relieve(pool->subject.trace);
    return status;
}

devpool_status devpool_pool_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    if (dp_likely(pool && ptr)) {
        if (dp_likely(!must_detour(pool, false)))
            return free_shared(pool, ptr, stream);
        if (goes_to_stashes(pool))
            return dp_stash_free(pool, ptr, stream);
    }
    return free_detour(pool, ptr, stream);
}
