/* The steps that the fast path is made of. All need the pool's lock. */
#ifndef DP_POOL_HOT_H
#define DP_POOL_HOT_H

#include "pool/pool.h"

#define DP_GOLDEN_RATIO 0x9e3779b97f4a7c15u

DP_INLINE size_t dp_lane_slot(uint64_t key)
{
    return key * DP_GOLDEN_RATIO >> (64 - DP_LANE_TABLE_BITS);
}

/* Without the lock, NULL still means that the stream is not bound. */
DP_INLINE dp_lane *dp_bound_chain(devpool_pool *pool, devpool_stream stream)
{
    return atomic_load_explicit(&pool->bound[dp_lane_slot((uintptr_t)stream)],
                                memory_order_relaxed);
}

DP_INLINE dp_lane *dp_bound_in(dp_lane *chain, devpool_stream stream)
{
    while (chain && dp_unlikely(chain->stream != stream))
        chain = chain->next_bound;
    return chain;
}

DP_INLINE dp_lane *dp_lane_if_bound(devpool_pool *pool, devpool_stream stream)
{
    return dp_bound_in(dp_bound_chain(pool, stream), stream);
}

DP_INLINE dp_lane *dp_lane_by_id(devpool_pool *pool, dp_lane_kind kind, uint64_t id)
{
    dp_lane *lane = pool->by_id[dp_lane_slot(id)];
    while (lane && dp_unlikely(lane->id != id || lane->kind != kind))
        lane = lane->next_by_id;
    return lane;
}

/* Large blocks are indexed by the MiB that they start in, so that the block around a pointer can
 * be found by stepping back. */
DP_INLINE dp_range **dp_index_chain(devpool_pool *pool, uintptr_t address, bool large)
{
    uint64_t key = address >> (large ? DP_LARGE_SHIFT : pool->alignment_shift);
    return &pool->index[key * pool->index_factor >> pool->index_shift];
}

/* Where the live block that starts at `address` is linked. That link is NULL if there is none. */
DP_INLINE dp_range **dp_index_find(devpool_pool *pool, uintptr_t address)
{
    bool large = address - pool->small_start >= pool->small_size;
    dp_range **link = dp_index_chain(pool, address, large);
    while (*link && (*link)->start != address)
        link = &(*link)->next;
    if (dp_likely(*link))
        return link;
    link = dp_index_chain(pool, address, !large);
    while (*link && (*link)->start != address)
        link = &(*link)->next;
    return link;
}

DP_INLINE void dp_index_insert(devpool_pool *pool, dp_range *block)
{
    dp_range **chain = dp_index_chain(pool, block->start, block->size >= DP_LARGE_SIZE);
    block->next = *chain;
    *chain = block;
}

/* Makes a block live, but leaves it out of the tallies. */
DP_INLINE void dp_block_enter(devpool_pool *pool, dp_range *block, size_t asked, uint64_t owner)
{
    dp_index_insert(pool, block);
    block->lane = NULL;
    block->state = DP_LIVE;
    block->flags = 0;
    block->asked = asked;
    block->uses = NULL;
    block->owner = owner;
    pool->live_blocks++;
    pool->live += asked;
    pool->peak_live = dp_max(pool->peak_live, pool->live);
}

DP_INLINE void dp_block_begin(devpool_pool *pool, dp_range *block, size_t asked, uint64_t owner)
{
    dp_block_enter(pool, block, asked, owner);
    dp_tally *tally = &pool->tallies[dp_log2(asked)];
    tally->allocations++;
    tally->live_bytes += asked;
}

DP_INLINE dp_range *dp_block_end(devpool_pool *pool, dp_range **link)
{
    dp_range *block = *link;
    *link = block->next;

    dp_tally *tally = &pool->tallies[dp_log2(block->asked)];
    tally->frees++;
    tally->live_bytes -= block->asked;
    pool->live_blocks--;
    pool->live -= block->asked;
    return block;
}

/* The range before a region's unused addresses is the last resort, as if it had no end. A pass over
 * a warm pool then places every block where the cold pass did, and the pool stops growing. */
DP_INLINE size_t dp_range_bucket(const devpool_pool *pool, const dp_range *range)
{
    const dp_range *after = range->after;
    bool at_frontier = after->lane == &pool->holes && after->after->state == DP_EDGE;
    return at_frontier ? DP_LAST_RESORT : dp_bucket_of(range->size);
}

DP_INLINE dp_buckets *dp_lane_buckets(dp_lane *lane, size_t tier)
{
    dp_buckets *buckets = &lane->buckets[tier];
    DP_IN_REGISTER(buckets);
    return buckets;
}

DP_INLINE void dp_range_file(devpool_pool *pool, dp_lane *lane, dp_range *range)
{
    dp_buckets_insert(dp_lane_buckets(lane, range->tier), range, dp_range_bucket(pool, range));
    range->lane = lane;
    range->state = DP_FREE;
}

/* Whether a block can be made with no more ado. */
DP_INLINE bool dp_pool_is_ready(const devpool_pool *pool)
{
    return pool->spare_ranges && pool->live_blocks < pool->index_capacity;
}

/* A range that the lane can use at once, if the pool is ready. */
DP_INLINE dp_range *dp_lane_find(devpool_pool *pool, dp_lane *lane, size_t size)
{
    int tier = size >= DP_LARGE_SIZE;
    if (dp_unlikely(!dp_pool_is_ready(pool)))
        return NULL;
    dp_range *range = dp_buckets_fit(&lane->buckets[tier], size, DP_QUICK_LOOK);
    return range ? range : dp_buckets_fit(&pool->idle.buckets[tier], size, DP_QUICK_LOOK);
}

/* Takes `size` bytes off the front of a range that is filed in `buckets`. Uses a spare record
 * unless that is all. */
DP_INLINE dp_range *dp_buckets_carve(devpool_pool *pool, dp_buckets *buckets, dp_range *range,
                                     size_t size)
{
    if (range->size == size) {
        dp_buckets_remove(buckets, range);
        return range;
    }
    dp_range *block = pool->spare_ranges, *before = range->before;
    uintptr_t start = range->start;
    size_t rest = range->size - size;
    pool->spare_ranges = block->next;
    block->tier = range->tier;
    block->region = range->region;
    block->before = before;
    block->after = range;
    before->after = block;
    range->before = block;
    range->start = start + size;
    range->size = rest;
    if (range->bucket != DP_LAST_RESORT)
        dp_buckets_move(buckets, range, dp_bucket_of(rest));
    block->start = start;
    block->size = size;
    return block;
}

DP_INLINE dp_range *dp_range_carve(devpool_pool *pool, dp_range *range, size_t size)
{
    return dp_buckets_carve(pool, dp_lane_buckets(range->lane, range->tier), range, size);
}

/* What no fence covers of a free range. Empty if start >= end. */
typedef struct dp_span {
    uintptr_t start, end;
} dp_span;

DP_INLINE dp_span dp_range_recent(const dp_range *range, const dp_lane *lane)
{
    dp_span span = {dp_max(range->recent_start, range->start),
                    dp_min(range->recent_end, dp_range_end(range))};
    bool some = (range->stamp > lane->fenced) & (span.start < span.end);
    return (dp_span){some ? span.start : UINTPTR_MAX, some ? span.end : 0};
}

DP_INLINE size_t dp_span_size(dp_span span)
{
    return dp_excess(span.end, span.start);
}

DP_INLINE void dp_range_drop(devpool_pool *pool, dp_range *range)
{
    dp_range *before = range->before, *after = range->after;
    before->after = after;
    after->before = before;
    range->next = pool->spare_ranges;
    pool->spare_ranges = range;
}

/* Joins a free neighbour to `range`. Returns how much of the neighbour no fence covered. */
DP_INLINE size_t dp_range_join(devpool_pool *pool, dp_range *range, dp_range *other)
{
    dp_span recent = dp_range_recent(other, other->lane);
    dp_buckets_remove(&other->lane->buckets[other->tier], other);
    range->stamp = dp_max(range->stamp, other->stamp);
    range->recent_start = dp_min(range->recent_start, recent.start);
    range->recent_end = dp_max(range->recent_end, recent.end);
    range->start = dp_min(range->start, other->start);
    range->size += other->size;
    dp_range_drop(pool, other);
    return dp_span_size(recent);
}

/* Coalesces a range whose stamp and recent span are set, and files it. Returns by how much the
 * lane's unfenced bytes grow. */
DP_INLINE size_t dp_range_merge(devpool_pool *pool, dp_lane *lane, dp_range *range)
{
    size_t counted = 0;
    dp_range *before = range->before, *after = range->after;
    if (before->lane == lane)
        counted += dp_range_join(pool, range, before);
    if (after->lane == lane)
        counted += dp_range_join(pool, range, after);
    dp_range_file(pool, lane, range);
    return dp_excess(range->recent_end, range->recent_start) - counted;
}

/* Frees a block that only the lane's stream has used. This is dp_range_merge, but a free neighbour
 * takes the block in, and so can often stay where it is filed. */
DP_INLINE size_t dp_range_free_on(devpool_pool *pool, dp_lane *lane, dp_range *block)
{
    dp_range *before = block->before, *after = block->after, *range = block;
    dp_buckets *buckets = dp_lane_buckets(lane, block->tier);
    dp_span recent = {block->start, dp_range_end(block)};
    size_t counted = 0;
    if (after->lane == lane) {
        dp_span above = dp_range_recent(after, lane);
        counted = dp_span_size(above);
        recent.end = dp_max(recent.end, above.end);
        after->start = block->start;
        after->size += block->size;
        dp_range_drop(pool, block);
        range = after;
    }
    if (before->lane == lane) {
        dp_span below = dp_range_recent(before, lane);
        counted += dp_span_size(below);
        recent.start = dp_min(recent.start, below.start);
        before->size += range->size;
        if (range != block)
            dp_buckets_remove(buckets, range);
        dp_range_drop(pool, range);
        range = before;
    }
    range->stamp = lane->newest = ++pool->clock;
    range->recent_start = recent.start;
    range->recent_end = recent.end;
    if (range == block)
        dp_range_file(pool, lane, range);
    else
        dp_buckets_move(buckets, range, dp_range_bucket(pool, range));
    return recent.end - recent.start - counted;
}

/* Notes that a raw stream is about to take the front of a free range. */
DP_INLINE void dp_lane_note_reuse(dp_lane *lane, const dp_range *range, size_t size)
{
    dp_span reused = dp_range_recent(range, range->lane);
    reused.end = dp_min(reused.end, range->start + size);
    lane->unfenced = dp_excess(lane->unfenced, dp_span_size(reused));
    lane->balance += (int64_t)size;
}

/* A stream's first frees are all fenced, so a short-lived stream leaves nothing behind. */
#define DP_YOUNG_FREES 64
/* A raw stream's lowest balance is kept for one to two windows of this many frees. */
#define DP_LOW_WINDOW 256

/* The only stream of a small pool still gets batches of this size. */
#define DP_LEAST_BATCH (16 * DP_MIB)

/* How much a raw stream may leave unfenced once it has freed `size` more.
 *
 * An event costs as much as several calls, so frees are fenced in batches. But what is unfenced
 * when the stream goes quiet is lost to the others. A stream that holds far more than its recent
 * low will be back to free it; as it nears that low, its work is ending, and the batches shrink. */
DP_INLINE size_t dp_lane_batch(const devpool_pool *pool, const dp_lane *lane, size_t size)
{
    if (dp_unlikely(lane->due || lane->frees < DP_YOUNG_FREES || pool->fences_every_free))
        return 0;
    size_t batch = dp_max(pool->reserved / 8, DP_LEAST_BATCH);
    if (pool->has_many_streams) {
        int64_t low = lane->low < lane->earlier_low ? lane->low : lane->earlier_low;
        size_t above = lane->balance > low ? dp_excess((size_t)(lane->balance - low), size) : 0;
        batch = dp_min(pool->reserved / 2, above + DP_LARGE_SIZE / 4);
    }
    return dp_min(batch, pool->most_unfenced);
}

/* Notes a free on a raw stream, and tells whether to fence while its handle is in hand. `batch` is
 * from before the free. */
DP_INLINE bool dp_lane_should_fence(dp_lane *lane, size_t size, size_t batch)
{
    lane->balance -= (int64_t)size;
    if (dp_unlikely(++lane->frees % DP_LOW_WINDOW == 0)) {
        lane->earlier_low = lane->low;
        lane->low = lane->balance;
    }
    lane->low = lane->balance < lane->low ? lane->balance : lane->low;
    return lane->unfenced > batch || !batch;
}

#endif
