/* Splitting and merging ranges. This folder knows offsets and stamps, and nothing of what they
 * stand for. It has no lock of its own. What the fast path needs is inline. */
#ifndef DP_POOL_RANGE_RANGES_H
#define DP_POOL_RANGE_RANGES_H

#include "pool/range/buckets.h"

/* Free ranges that may merge with each other. */
typedef struct dp_free_set {
    uint64_t newest; /* the latest stamp that it has had */
    uint64_t fenced; /* stamps up to here no longer count as recent */
    uint64_t swept;  /* it has nothing left with a stamp below this; 0 if that is not known */
    dp_buckets buckets[DP_TIERS];
} dp_free_set;

typedef struct dp_ranges {
    dp_range *spare; /* records */
    struct dp_slab *slabs;
    dp_range *spans;   /* their first edges */
    dp_free_set holes; /* addresses with no memory */
} dp_ranges;

/* Empty if start >= end. */
typedef struct dp_interval {
    uintptr_t start, end;
} dp_interval;

DP_INLINE size_t dp_interval_size(dp_interval interval)
{
    return dp_excess(interval.end, interval.start);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `range` is being declared */
#define DP_EACH_FREE(range, set, tier)                                                             \
    for (dp_range *range = dp_buckets_first(&(set)->buckets[tier], 0); range;                      \
         (range) = dp_buckets_next(&(set)->buckets[tier], range))
#define DP_EACH_RANGE(range, ranges)                                                               \
    for (dp_range *edge_ = (ranges)->spans; edge_; edge_ = edge_->next)                            \
        for (dp_range *range = edge_->after; (range)->state != DP_EDGE; (range) = (range)->after)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Makes sure of `count` spare records, which the calls below use up. */
bool dp_ranges_reserve(dp_ranges *ranges, unsigned count);
void dp_ranges_destroy(dp_ranges *ranges);
size_t dp_ranges_metadata(const dp_ranges *ranges);

/* Adds a span as one claimed range, using three records; and removes one that is that again. */
dp_range *dp_ranges_add_span(dp_ranges *ranges, struct dp_span *span, uintptr_t start, size_t size,
                             int tier);
void dp_ranges_remove_span(dp_ranges *ranges, dp_range *whole);

void dp_range_claim(dp_range *range);
/* Cuts a claimed range at `address`, using a record; returns the upper part. */
dp_range *dp_range_cut(dp_ranges *ranges, dp_range *range, uintptr_t address);
/* Claims part of a free range and leaves the rest free, using up to two records. */
dp_range *dp_range_claim_part(dp_ranges *ranges, dp_range *range, uintptr_t start, uintptr_t end);
/* Both free a claimed range, and return it merged. Restoring keeps the stamp that it had. */
dp_range *dp_range_release(dp_ranges *ranges, dp_free_set *set, dp_range *range, uint64_t stamp);
dp_range *dp_range_restore(dp_ranges *ranges, dp_free_set *set, dp_range *range);
/* Makes a block that is ending one range with its pad. */
void dp_range_unpad(dp_ranges *ranges, dp_range *block);

DP_INLINE dp_buckets *dp_buckets_in(dp_free_set *set, size_t tier)
{
    dp_buckets *buckets = &set->buckets[tier];
    DP_IN_REGISTER(buckets);
    return buckets;
}

/* The range before a span's unused addresses is the last resort, as if it had no end. A pass over a
 * warm pool then places every block where the cold pass did, and the pool stops growing. */
DP_INLINE size_t dp_range_bucket(const dp_ranges *ranges, const dp_range *range)
{
    const dp_range *after = range->after;
    bool at_frontier = after->set == &ranges->holes && after->after->state == DP_EDGE;
    return at_frontier ? DP_LAST_RESORT : dp_bucket_of(range->size);
}

DP_INLINE void dp_range_file(dp_ranges *ranges, dp_free_set *set, dp_range *range)
{
    dp_buckets_insert(dp_buckets_in(set, range->tier), range, dp_range_bucket(ranges, range));
    range->set = set;
    range->state = DP_FREE;
}

/* Takes `size` bytes off the front of a larger free range, using a record. The caller must file the
 * rest by its new size. */
DP_INLINE dp_range *dp_range_carve(dp_ranges *ranges, dp_range *range, size_t size)
{
    dp_range *block = ranges->spare, *before = range->before;
    uintptr_t start = range->start;
    size_t rest = range->size - size;
    ranges->spare = block->next;
    block->tier = range->tier;
    block->span = range->span;
    block->before = before;
    block->after = range;
    before->after = block;
    range->before = block;
    range->start = start + size;
    range->size = rest;
    block->start = start;
    block->size = size;
    return block;
}

/* The part of a range in `set` that has been freed since the set was last fenced. */
DP_INLINE dp_interval dp_range_recent(const dp_range *range, const dp_free_set *set)
{
    dp_interval part = {dp_max(range->recent_start, range->start),
                        dp_min(range->recent_end, dp_range_end(range))};
    bool some = (range->stamp > set->fenced) & (part.start < part.end);
    return (dp_interval){some ? part.start : UINTPTR_MAX, some ? part.end : 0};
}

/* Unlinks a range whose addresses a neighbour has taken over. */
DP_INLINE void dp_range_drop(dp_ranges *ranges, dp_range *range)
{
    dp_range *before = range->before, *after = range->after;
    before->after = after;
    after->before = before;
    range->next = ranges->spare;
    ranges->spare = range;
}

/* Frees a block with a stamp newer than all others, and returns by how much the set's recent bytes
 * grow. A free neighbour takes the block in, and so can often stay where it is filed. */
DP_INLINE size_t dp_range_free(dp_ranges *ranges, dp_free_set *set, dp_range *block, uint64_t stamp)
{
    dp_range *before = block->before, *after = block->after, *range = block;
    dp_buckets *buckets = dp_buckets_in(set, block->tier);
    dp_interval recent = {block->start, dp_range_end(block)};
    size_t counted = 0;
    if (after->set == set) {
        dp_interval above = dp_range_recent(after, set);
        counted = dp_interval_size(above);
        recent.end = dp_max(recent.end, above.end);
        after->start = block->start;
        after->size += block->size;
        dp_range_drop(ranges, block);
        range = after;
    }
    if (before->set == set) {
        dp_interval below = dp_range_recent(before, set);
        counted += dp_interval_size(below);
        recent.start = dp_min(recent.start, below.start);
        before->size += range->size;
        if (range != block)
            dp_buckets_remove(buckets, range);
        dp_range_drop(ranges, range);
        range = before;
    }
    range->stamp = set->newest = stamp;
    range->recent_start = recent.start;
    range->recent_end = recent.end;
    if (range == block)
        dp_range_file(ranges, set, range);
    else
        dp_buckets_move(buckets, range, dp_range_bucket(ranges, range));
    return recent.end - recent.start - counted;
}

#endif
