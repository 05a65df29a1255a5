/* Range records, and cutting and joining them off the fast path. */
#include "pool/hot.h"
#include "pool/shadow.h"
#include <stdlib.h>

static void recycle(devpool_pool *pool, dp_range *range)
{
    range->next = pool->spare_ranges;
    pool->spare_ranges = range;
}

static dp_range *take_spare(devpool_pool *pool)
{
    dp_range *range = pool->spare_ranges;
    pool->spare_ranges = range->next;
    return range;
}

bool dp_ranges_reserve(devpool_pool *pool, unsigned count)
{
    for (const dp_range *spare = pool->spare_ranges; spare && count; spare = spare->next)
        count--;
    if (!count)
        return true;
    dp_slab *slab = calloc(1, sizeof *slab);
    if (!slab)
        return false;
    slab->next = pool->slabs;
    pool->slabs = slab;
    for (size_t i = sizeof slab->ranges / sizeof *slab->ranges; i--;)
        recycle(pool, &slab->ranges[i]);
    return true;
}

void dp_ranges_destroy(devpool_pool *pool)
{
    for (dp_slab *slab = pool->slabs, *next; slab; slab = next) {
        next = slab->next;
        free(slab);
    }
}

void dp_range_claim(dp_range *range)
{
    dp_buckets_remove(&range->lane->buckets[range->tier], range);
    range->lane = NULL;
    range->state = DP_CLAIMED;
}

dp_range *dp_range_cut(devpool_pool *pool, dp_range *range, uintptr_t address)
{
    dp_range *upper = take_spare(pool);
    *upper = *range;
    upper->start = address;
    upper->size = dp_range_end(range) - address;
    upper->before = range;
    upper->after->before = upper;
    range->after = upper;
    range->size -= upper->size;
    return upper;
}

dp_range *dp_range_claim_part(devpool_pool *pool, dp_range *range, uintptr_t start, uintptr_t end)
{
    dp_lane *lane = range->lane;
    dp_range_claim(range);
    if (end < dp_range_end(range))
        dp_range_file(pool, lane, dp_range_cut(pool, range, end));
    if (start <= range->start)
        return range;
    dp_range *part = dp_range_cut(pool, range, start);
    dp_range_file(pool, lane, range);
    return part;
}

dp_range *dp_range_restore(devpool_pool *pool, dp_lane *lane, dp_range *range)
{
    dp_span recent = dp_range_recent(range, lane);
    range->recent_start = recent.start;
    range->recent_end = recent.end;
    dp_range_merge(pool, lane, range);
    return range;
}

dp_range *dp_range_release(devpool_pool *pool, dp_lane *lane, dp_range *range, uint64_t stamp)
{
    range->stamp = stamp;
    range->recent_start = range->start;
    range->recent_end = dp_range_end(range);
    lane->newest = dp_max(lane->newest, stamp);
    return dp_range_restore(pool, lane, range);
}

void dp_range_return(devpool_pool *pool, dp_lane *lane, dp_range *range, uint64_t stamp)
{
    if (range->region->whole_size)
        dp_whole_cache(pool, range);
    else
        dp_range_release(pool, lane, range, stamp);
}

void dp_range_unpad(devpool_pool *pool, dp_range *block)
{
    dp_range *pad = block->before;
    block->start = pad->start;
    block->size += pad->size;
    block->before = pad->before;
    block->before->after = block;
    recycle(pool, pad);
}

dp_range *dp_region_add(devpool_pool *pool, dp_region *region, int tier)
{
    dp_range *whole = take_spare(pool);
    *whole = (dp_range){.start = region->start,
                        .size = region->size,
                        .before = &region->first,
                        .after = &region->last,
                        .state = DP_CLAIMED,
                        .tier = (uint8_t)tier,
                        .region = region};
    region->first = (dp_range){.start = region->start, .after = whole, .state = DP_EDGE};
    region->last = (dp_range){.start = dp_range_end(whole), .before = whole, .state = DP_EDGE};
    region->next = pool->regions;
    region->link = &pool->regions;
    if (region->next)
        region->next->link = &region->next;
    pool->regions = region;
    dp_shadow_forbid(pool, region->start, region->size);
    return whole;
}

void dp_region_remove(devpool_pool *pool, dp_range *whole)
{
    dp_region *region = whole->region;
    *region->link = region->next;
    if (region->next)
        region->next->link = region->link;
    recycle(pool, whole);
    free(region->slots);
    free(region);
}
