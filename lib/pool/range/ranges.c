/* Range records, and cutting and joining them off the fast path. */
#include "pool/range/ranges.h"
#include <stdlib.h>

typedef struct dp_slab {
    struct dp_slab *next;
    dp_range records[255];
} dp_slab;

static void recycle(dp_ranges *ranges, dp_range *range)
{
    range->next = ranges->spare;
    ranges->spare = range;
}

static dp_range *take_spare(dp_ranges *ranges)
{
    dp_range *range = ranges->spare;
    ranges->spare = range->next;
    return range;
}

bool dp_ranges_reserve(dp_ranges *ranges, unsigned count)
{
    for (const dp_range *spare = ranges->spare; spare && count; spare = spare->next)
        count--;
    if (!count)
        return true;
    dp_slab *slab = calloc(1, sizeof *slab);
    if (!slab)
        return false;
    slab->next = ranges->slabs;
    ranges->slabs = slab;
    for (size_t i = sizeof slab->records / sizeof *slab->records; i--;)
        recycle(ranges, &slab->records[i]);
    return true;
}

void dp_ranges_destroy(dp_ranges *ranges)
{
    for (dp_slab *slab = ranges->slabs, *next; slab; slab = next) {
        next = slab->next;
        free(slab);
    }
}

size_t dp_ranges_metadata(const dp_ranges *ranges)
{
    size_t bytes = 0;
    for (const dp_slab *slab = ranges->slabs; slab; slab = slab->next)
        bytes += sizeof *slab;
    return bytes;
}

dp_range *dp_ranges_add_span(dp_ranges *ranges, struct dp_span *span, uintptr_t start, size_t size,
                             int tier)
{
    dp_range *first = take_spare(ranges), *whole = take_spare(ranges), *last = take_spare(ranges);
    *first = (dp_range){.start = start,
                        .after = whole,
                        .next = ranges->spans,
                        .state = DP_EDGE,
                        .span = span,
                        .link = &ranges->spans};
    *whole = (dp_range){.start = start,
                        .size = size,
                        .before = first,
                        .after = last,
                        .state = DP_CLAIMED,
                        .tier = (uint8_t)tier,
                        .span = span};
    *last = (dp_range){.start = start + size, .before = whole, .state = DP_EDGE};
    if (first->next)
        first->next->link = &first->next;
    ranges->spans = first;
    return whole;
}

void dp_ranges_remove_span(dp_ranges *ranges, dp_range *whole)
{
    dp_range *first = whole->before;
    *first->link = first->next;
    if (first->next)
        first->next->link = first->link;
    recycle(ranges, first);
    recycle(ranges, whole->after);
    recycle(ranges, whole);
}

void dp_range_claim(dp_range *range)
{
    dp_buckets_remove(&range->set->buckets[range->tier], range);
    range->set = NULL;
    range->state = DP_CLAIMED;
}

dp_range *dp_range_cut(dp_ranges *ranges, dp_range *range, uintptr_t address)
{
    dp_range *upper = take_spare(ranges);
    *upper = *range;
    upper->start = address;
    upper->size = dp_range_end(range) - address;
    upper->before = range;
    upper->after->before = upper;
    range->after = upper;
    range->size -= upper->size;
    return upper;
}

dp_range *dp_range_claim_part(dp_ranges *ranges, dp_range *range, uintptr_t start, uintptr_t end)
{
    dp_free_set *set = range->set;
    dp_range_claim(range);
    if (end < dp_range_end(range))
        dp_range_file(ranges, set, dp_range_cut(ranges, range, end));
    if (start <= range->start)
        return range;
    dp_range *part = dp_range_cut(ranges, range, start);
    dp_range_file(ranges, set, range);
    return part;
}

static void join(dp_ranges *ranges, dp_range *range, dp_range *other)
{
    dp_interval recent = dp_range_recent(other, other->set);
    dp_range_claim(other);
    range->stamp = dp_max(range->stamp, other->stamp);
    range->recent_start = dp_min(range->recent_start, recent.start);
    range->recent_end = dp_max(range->recent_end, recent.end);
    range->start = dp_min(range->start, other->start);
    range->size += other->size;
    dp_range_drop(ranges, other);
}

dp_range *dp_range_restore(dp_ranges *ranges, dp_free_set *set, dp_range *range)
{
    dp_interval recent = dp_range_recent(range, set);
    range->recent_start = recent.start;
    range->recent_end = recent.end;
    set->swept = dp_min(set->swept, range->stamp);
    if (range->before->set == set)
        join(ranges, range, range->before);
    if (range->after->set == set)
        join(ranges, range, range->after);
    dp_range_file(ranges, set, range);
    return range;
}

dp_range *dp_range_release(dp_ranges *ranges, dp_free_set *set, dp_range *range, uint64_t stamp)
{
    range->stamp = stamp;
    range->recent_start = range->start;
    range->recent_end = dp_range_end(range);
    set->newest = dp_max(set->newest, stamp);
    return dp_range_restore(ranges, set, range);
}

void dp_range_unpad(dp_ranges *ranges, dp_range *block)
{
    block->start = block->before->start;
    block->size += block->before->size;
    dp_range_drop(ranges, block->before);
}
