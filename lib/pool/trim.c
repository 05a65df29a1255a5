/* Giving memory back. */
#include "pool/stash.h"

/* Retires idle pages of at least `least_page` in a free range. Returns how many bytes they hold. */
static size_t retire_pages(devpool_pool *pool, dp_range *range, size_t bytes, size_t least_page)
{
    size_t taken = 0;
    uintptr_t at = range->start, end = dp_range_end(range);
    const dp_page *page;
    while (taken < bytes && (page = dp_page_within(pool, range->region, &at, end))) {
        at += page->size;
        if (page->size < least_page)
            continue;
        if (!dp_ranges_reserve(pool, 2))
            break;
        dp_range *part = dp_range_claim_part(pool, range, at - page->size, at);
        range = part->after;
        dp_range_retire(pool, part);
        taken += page->size;
        if (at == end)
            break;
    }
    return taken;
}

devpool_status dp_release_idle(devpool_pool *pool, size_t bytes, size_t least_page)
{
    size_t before = pool->reserved;
    dp_range *segments = NULL;
    DP_TRY(dp_wholes_release(pool, bytes));
    size_t taken = before - pool->reserved;
    for (int tier = DP_TIERS; tier--;) {
        const dp_buckets *buckets = &pool->idle.buckets[tier];
        for (dp_range *range = dp_buckets_first(buckets, 0), *next; range && taken < bytes;
             range = next) {
            next = dp_buckets_next(buckets, range);
            if (range->region->slots) {
                taken += retire_pages(pool, range, bytes - taken, least_page);
            } else if (range->size == range->region->size) {
                taken += range->region->charged;
                dp_range_claim(range);
                range->next = segments;
                segments = range;
            }
        }
    }
    devpool_status result = dp_pages_flush(pool);
    for (dp_range *next; segments; segments = next) {
        next = segments->next;
        devpool_status status = dp_segment_release(pool, segments);
        result = status == DEVPOOL_OK ? result : status;
    }
    return result;
}

static devpool_status release_down_to(devpool_pool *pool, size_t goal, size_t least_page)
{
    devpool_status status;
    size_t before;
    /* A page that has moved goes only with its last mapping, so one round may not be enough. */
    do {
        before = pool->reserved;
        dp_pool_collect(pool, NULL, DP_ALL_TIERS);
        status = dp_release_idle(pool, dp_excess(pool->reserved, goal), least_page);
    } while (status == DEVPOOL_OK && pool->reserved > goal && pool->reserved < before);
    return status;
}

static devpool_status trim(devpool_pool *pool, size_t bytes, dp_effort effort, size_t least_page)
{
    size_t goal = dp_excess(pool->reserved, bytes);
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        lane->found_busy = 0;
        dp_lane_fence_late(pool, lane);
    }
    DP_TRY(release_down_to(pool, goal, least_page));
    for (dp_effort step = DP_EFFORT_WAIT; step <= effort && pool->reserved > goal; step++) {
        if (step == DP_EFFORT_ALL || pool->confined)
            dp_pool_fence_all(pool);
        for (uint64_t horizon = pool->clock;
             pool->reserved > goal && dp_pool_wait_one(pool, horizon);)
            DP_TRY(release_down_to(pool, goal, least_page));
    }
    if (effort == DP_EFFORT_ALL && pool->reserved > goal) {
        dp_pool_await_graphs(pool);
        DP_TRY(release_down_to(pool, goal, least_page));
    }
    return DEVPOOL_OK;
}

devpool_status dp_pool_trim(devpool_pool *pool, size_t bytes, dp_effort effort, size_t least_page)
{
    dp_stashes_suspend(pool);
    devpool_status status = trim(pool, bytes, effort, least_page);
    dp_stashes_resume(pool);
    return status;
}

devpool_status devpool_pool_trim(devpool_pool *pool, size_t keep_bytes)
{
    DP_TRY(dp_pool_usable(pool));
    dp_pool_enter(pool);
    devpool_status status =
        dp_pool_trim(pool, dp_excess(pool->reserved, keep_bytes), DP_EFFORT_ALL, 0);
    if (status == DEVPOOL_OK && pool->reserved > keep_bytes)
        status = dp_pool_probe(pool);
    pool->fences_every_free = false;
    dp_pool_leave(pool);
    return status;
}

static size_t trim_for_others(dp_cache *cache, size_t bytes, dp_effort effort)
{
    devpool_pool *pool = (devpool_pool *)((char *)cache - offsetof(devpool_pool, cache));
    if (pool->detour & DP_DETOUR_FORKED)
        return 0;
    dp_pool_enter(pool);
    size_t before = pool->reserved;
    dp_pool_trim(pool, bytes, effort, 0);
    size_t given = dp_excess(before, pool->reserved);
    dp_pool_leave(pool);
    return given;
}

void dp_pool_follow_limit(devpool_pool *pool, dp_effort effort)
{
    if (effort > DP_EFFORT_READY && pool->detour & DP_DETOUR_LARGE_PAGES) {
        pool->detour &= ~(unsigned)DP_DETOUR_LARGE_PAGES;
        /* With room to grow, a confined pool does not make an allocation wait for the device. */
        bool waits = effort == DP_EFFORT_ALL || !pool->confined;
        dp_pool_trim(pool, SIZE_MAX, waits ? effort : DP_EFFORT_READY, pool->granule + 1);
    }
    size_t excess = dp_counter_room(pool->cache.counter).excess;
    if (excess)
        dp_pool_trim(pool, excess, effort, 0);
    if (dp_counter_room(pool->cache.counter).excess)
        pool->detour |= DP_DETOUR_OVER_LIMIT;
    else
        pool->detour &= ~(unsigned)DP_DETOUR_OVER_LIMIT;
}

/* Small blocks would strand most of a large page, so under a new limit those pages go: the idle
 * ones now, the others after their blocks are freed. */
static void limit_changed(dp_cache *cache)
{
    devpool_pool *pool = (devpool_pool *)((char *)cache - offsetof(devpool_pool, cache));
    if (pool->detour & DP_DETOUR_FORKED)
        return;
    dp_pool_enter(pool);
    dp_stashes_stop(pool);
    pool->fences_every_free = false;
    bool replace = pool->large_pages && dp_counter_room(cache->counter).limit;
    if (replace)
        pool->detour |= DP_DETOUR_LARGE_PAGES;
    for (dp_region *region = pool->regions; region && replace; region = region->next)
        for (dp_range *range = region->first.after; range != &region->last; range = range->after)
            if (range->state == DP_LIVE && range->tier == DP_LARGE && region->slots)
                range->flags |= DP_ON_LARGE_PAGES;
    dp_pool_follow_limit(pool, replace ? dp_most_effort() : DP_EFFORT_READY);
    dp_pool_leave(pool);
}

void dp_pool_init_cache(devpool_pool *pool)
{
    pool->cache.trim = trim_for_others;
    pool->cache.limit_changed = limit_changed;
}
