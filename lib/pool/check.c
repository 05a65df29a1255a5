/* The invariant checker. Tests call it after every step. */
#include "pool/stash.h"

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return #condition;                                                                     \
    } while (0)

#define CHECK(call)                                                                                \
    do {                                                                                           \
        const char *broken = (call);                                                               \
        if (broken)                                                                                \
            return broken;                                                                         \
    } while (0)

typedef struct totals {
    size_t free_ranges, waiting_ranges, live_blocks, live, pending, stashed;
    size_t usable;  /* bytes that are neither holes nor vacated */
    size_t padding; /* charged for segments beyond their size */
} totals;

/* Holes have no pages, and every other range is covered by them. `*mapped_to` carries over. */
static const char *check_pages(const devpool_pool *pool, const dp_range *range,
                               uintptr_t *mapped_to)
{
    const dp_region *region = range->region;
    uintptr_t at = range->start, end = dp_range_end(range);
    if (range->lane == &pool->holes || range->state == DP_VACATED) {
        REQUIRE(*mapped_to == at && range->size % pool->granule == 0);
        REQUIRE(range->state == DP_VACATED ||
                !dp_page_within(pool, region, &at, dp_min(end, at + 16 * pool->granule)));
        *mapped_to = end;
    }
    while (*mapped_to < end) {
        const dp_page *page = region->slots[(*mapped_to - region->start) / pool->granule];
        REQUIRE(page && page->mappings > 0);
        *mapped_to += page->size;
    }
    return NULL;
}

static const char *check_range(devpool_pool *pool, const dp_range *range, totals *sum)
{
    REQUIRE(range->size > 0 && range->size % pool->alignment == 0);
    REQUIRE(range->start == dp_range_end(range->before) && range->before->after == range);
    REQUIRE((range->state == DP_FREE) == (range->lane != NULL));
    REQUIRE(range->state != DP_CLAIMED && range->state != DP_EDGE);
    sum->usable += range->lane == &pool->holes || range->state == DP_VACATED ? 0 : range->size;
    if (range->state == DP_FREE) {
        REQUIRE(range->before->lane != range->lane);
        REQUIRE(range->stamp <= range->lane->newest);
        REQUIRE(range->lane != &pool->idle || range->stamp == 0);
        sum->free_ranges++;
    } else if (range->state == DP_LIVE) {
        REQUIRE(*dp_index_find(pool, range->start) == range);
        REQUIRE(range->asked > 0 && range->asked <= range->size);
        REQUIRE(!range->uses || range->flags & DP_HAS_USES);
        REQUIRE((range->before->state == DP_PAD) == !!(range->flags & DP_PADDED));
        if (range->flags & DP_STASHED) {
            REQUIRE(range->flags == DP_STASHED && range->asked == range->size);
            REQUIRE(range->stash->lane && *dp_stash_find(range->stash, range->start));
            sum->stashed++;
        }
        sum->live_blocks++;
        sum->live += range->asked;
    } else if (range->state == DP_PAD) {
        REQUIRE(range->after->state == DP_LIVE && range->after->flags & DP_OBSERVED);
    } else {
        sum->waiting_ranges++;
        sum->pending += range->state == DP_HELD ? range->size : 0;
    }
    return NULL;
}

static const char *check_region(devpool_pool *pool, const dp_region *region, totals *sum)
{
    uintptr_t mapped_to = region->start;
    for (const dp_range *range = region->first.after; range != &region->last;
         range = range->after) {
        REQUIRE(range->region == region && range->tier == region->first.after->tier);
        CHECK(check_range(pool, range, sum));
        if (region->slots)
            CHECK(check_pages(pool, range, &mapped_to));
    }
    REQUIRE(dp_range_end(region->last.before) == region->start + region->size);
    sum->padding += region->slots ? 0 : region->charged - region->size;
    return NULL;
}

/* Takes what the lane lists off `sum`. */
static const char *check_lane(const dp_lane *lane, totals *sum)
{
    for (int tier = 0; tier < DP_TIERS; tier++) {
        DP_EACH_RANGE (range, lane, tier) {
            REQUIRE(range->lane == lane && range->tier == tier);
            REQUIRE(range->bucket == DP_LAST_RESORT || range->bucket == dp_bucket_of(range->size));
            REQUIRE(*range->link == range && (!range->next || range->next->link == &range->next));
            sum->free_ranges--;
        }
    }
    for (const dp_range *range = lane->held; range; range = range->next) {
        REQUIRE((range->state == DP_HELD || range->state == DP_VACATED) && range->uses);
        sum->waiting_ranges--;
    }
    REQUIRE(!lane->stash || lane->stash->lane == lane);
    REQUIRE(lane->kind == DP_LANE_GRAPH || lane->done <= lane->fenced);
    REQUIRE(lane->fence_count || lane->kind == DP_LANE_GRAPH || lane->done == lane->fenced);
    for (unsigned i = 0; i < lane->fence_count; i++)
        REQUIRE(lane->fences[i]->tick > (i ? lane->fences[i - 1]->tick : lane->done));
    return NULL;
}

/* Takes its blocks off `sum`, and what the program does not have of them off `live`. */
static const char *check_stash(dp_stash *stash, totals *sum, dp_tally *live)
{
    const dp_lane *lane = stash->lane;
    size_t parked = 0, listed = 0;
    REQUIRE(lane->stash == stash && lane->holders && lane->kind == DP_LANE_STREAM);
    REQUIRE(stash->raw == !lane->binds);
    REQUIRE(stash->key == (stash->raw ? lane->id : (uintptr_t)lane->stream));
    for (const dp_entry *entry = stash->entries; entry < stash->entries + stash->used; entry++) {
        const dp_range *block = entry->block;
        if (!block)
            continue;
        REQUIRE(block->state == DP_LIVE && block->flags & DP_STASHED && block->stash == stash);
        REQUIRE(block->start == entry->start && block->size == entry->size);
        REQUIRE(*dp_stash_find(stash, entry->start) == entry && entry->asked <= entry->size);
        sum->stashed--;
        live->live_bytes -= entry->size - entry->asked;
        live->frees += !entry->asked;
        parked += entry->asked ? 0 : entry->size;
    }
    for (dp_entry **class = stash->classes; class < stash->classes + DP_CLASSES; class ++) {
        for (const dp_entry *entry = *class; entry; entry = entry->next) {
            REQUIRE(entry->block && !entry->asked && dp_stash_class(stash, entry->size) == class);
            listed += entry->size;
        }
    }
    REQUIRE(parked == stash->parked && listed == parked && parked <= stash->budget);
    return NULL;
}

static const char *check_stashes(const devpool_pool *pool, totals *sum)
{
    dp_tally live = {.allocations = pool->live_blocks, .live_bytes = pool->live}, tallied = {0};
    unsigned open = 0;
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        dp_tally_add(&tallied, &pool->tallies[i]);
    DP_EACH_STASH (stash, pool) {
        REQUIRE(stash->lane || (!stash->used && !stash->parked));
        if (!stash->lane)
            continue;
        CHECK(check_stash(stash, sum, &live));
        for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
            dp_tally_add(&tallied, &stash->tallies[i]);
        open++;
    }
    REQUIRE(sum->stashed == 0 && open == pool->stashes.open);
    REQUIRE(dp_stashes_are_on(pool) ? !pool->stashes.suspended : !open);
    REQUIRE(tallied.live_bytes == live.live_bytes);
    REQUIRE(tallied.allocations - tallied.frees == live.allocations - live.frees);
    return NULL;
}

static const char *check_pool(devpool_pool *pool)
{
    totals sum = {0};
    for (const dp_region *region = pool->regions; region; region = region->next)
        CHECK(check_region(pool, region, &sum));
    CHECK(check_lane(&pool->idle, &sum));
    CHECK(check_lane(&pool->holes, &sum));
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        CHECK(check_lane(lane, &sum));
    for (const dp_range *range = pool->retired; range; range = range->next)
        sum.waiting_ranges--;
    for (const dp_range *range = pool->guard.oldest; range; range = range->next)
        sum.waiting_ranges--;
    const dp_region *cached;
    TAILQ_FOREACH (cached, &pool->wholes.by_age, by_age)
        sum.waiting_ranges -= cached->first.after->state == DP_CACHED;
    CHECK(check_stashes(pool, &sum));
    REQUIRE(sum.free_ranges == 0 && sum.waiting_ranges == 0);
    REQUIRE(sum.live == pool->live && sum.live_blocks == pool->live_blocks);
    REQUIRE(sum.pending == pool->pending);
    REQUIRE(sum.usable + sum.padding <= pool->reserved);
    REQUIRE(pool->reserved <= dp_counter_read(pool->cache.counter).held);
    return NULL;
}

const char *dp_pool_check(devpool_pool *pool)
{
    dp_pool_enter(pool);
    dp_stashes_lock(pool);
    const char *broken = check_pool(pool);
    dp_stashes_unlock(pool);
    dp_pool_leave(pool);
    return broken;
}

static size_t region_metadata(const devpool_pool *pool, const dp_region *region)
{
    size_t bytes = sizeof *region, slots = region->slots ? region->size / pool->granule : 0;
    for (size_t i = 0; i < slots; i++)
        bytes += sizeof(dp_page *) + (region->slots[i] ? sizeof(dp_page) : 0);
    for (const dp_range *range = region->first.after; range != &region->last; range = range->after)
        if (range->state != DP_FREE && range->state != DP_PAD)
            for (const dp_use *use = range->uses; use; use = use->next)
                bytes += sizeof *use;
    return bytes;
}

size_t dp_pool_metadata(devpool_pool *pool)
{
    dp_pool_enter(pool);
    size_t bytes = sizeof *pool + pool->index_capacity * DP_CHAINS_PER_BLOCK * sizeof(dp_range *);
    for (const dp_slab *slab = pool->slabs; slab; slab = slab->next)
        bytes += sizeof *slab;
    for (const dp_region *region = pool->regions; region; region = region->next)
        bytes += region_metadata(pool, region);
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        bytes += sizeof *lane + lane->fence_count * sizeof(dp_fence);
    for (const dp_fence *fence = pool->spare_fences; fence; fence = fence->next)
        bytes += sizeof *fence;
    DP_EACH_STASH (stash, pool)
        bytes += sizeof *stash;
    dp_pool_leave(pool);
    return bytes;
}
