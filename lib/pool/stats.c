/* Statistics. The fast path keeps the few that it must; the rest are worked out when asked for. */
#include "pool/stash.h"

/* What could be given back of a free range, once its work has completed. */
static size_t releasable(const devpool_pool *pool, const dp_range *range)
{
    size_t bytes = !range->region->slots && range->size == range->region->size ? range->size : 0;
    const dp_page *page;
    for (uintptr_t at = range->start;
         (page = dp_page_within(pool, range->region, &at, dp_range_end(range))); at += page->size)
        bytes += page->size;
    return bytes;
}

static void measure_free(const devpool_pool *pool, const dp_range *range, devpool_pool_stats *stats)
{
    stats->free_bytes += range->size;
    stats->stranded_bytes += range->size - releasable(pool, range);
    stats->largest_free_bytes = dp_max(stats->largest_free_bytes, range->size);
    stats->bucket_free_ranges[dp_log2(range->size)]++;
}

static void measure_lane(const devpool_pool *pool, const dp_lane *lane, devpool_pool_stats *stats)
{
    for (int tier = 0; tier < DP_TIERS; tier++) {
        DP_EACH_RANGE (range, lane, tier) {
            if (lane->kind == DP_LANE_BRANCH) {
                stats->pending_bytes += range->size;
                continue;
            }
            measure_free(pool, range, stats);
        }
    }
}

static void count(const devpool_pool *pool, devpool_pool_stats *stats)
{
    *stats = (devpool_pool_stats){
        .peak_live_bytes = pool->peak_live,
        .reserved_bytes = pool->reserved,
        .peak_reserved_bytes = pool->peak_reserved,
        .pending_bytes = pool->pending,
        .shortages = pool->shortages,
        .failures = pool->failures,
        .driver_calls = pool->driver_calls,
        .page_moves = pool->page_moves,
        .events = pool->events,
        .device_events = pool->device_events,
        .stream_waits = pool->stream_waits,
        .host_waits = pool->host_waits,
        .pageable = pool->device->kind == DP_DEVICE_PINNED && !pool->device->runtime,
    };
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++) {
        dp_tally tally = pool->tallies[i];
        DP_EACH_STASH (stash, pool)
            if (stash->lane)
                dp_tally_add(&tally, &stash->tallies[i]);
        stats->live_bytes += tally.live_bytes;
        stats->live_blocks += tally.allocations - tally.frees;
        stats->allocations += tally.allocations;
        stats->bucket_allocations[i] = tally.allocations;
        stats->bucket_live_blocks[i] = tally.allocations - tally.frees;
        stats->bucket_live_bytes[i] = tally.live_bytes;
    }
    stats->hits = stats->allocations - pool->misses;
    stats->hit_rate = stats->allocations ? (double)stats->hits / (double)stats->allocations : 0;
}

static void walk_free(const devpool_pool *pool, devpool_pool_stats *stats)
{
    measure_lane(pool, &pool->idle, stats);
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        measure_lane(pool, lane, stats);
    const dp_region *cached;
    TAILQ_FOREACH (cached, &pool->wholes.by_age, by_age)
        measure_free(pool, cached->first.after, stats);
    DP_EACH_STASH (stash, pool)
        for (const dp_entry *entry = stash->entries; entry < stash->entries + stash->used; entry++)
            if (entry->block && !entry->asked)
                measure_free(pool, entry->block, stats);
}

void dp_pool_count(const devpool_pool *pool, bool walks_free, devpool_pool_stats *stats)
{
    dp_stashes_lock(pool);
    count(pool, stats);
    if (walks_free)
        walk_free(pool, stats);
    dp_stashes_unlock(pool);
}

devpool_status devpool_pool_get_stats(devpool_pool *pool, devpool_pool_stats *stats)
{
    if (!pool)
        return dp_fail_null("pool");
    devpool_pool_stats ours;
    bool walks_free = stats && stats->struct_size > offsetof(devpool_pool_stats, free_bytes);
    dp_latch_take(&pool->lock);
    dp_pool_count(pool, walks_free, &ours);
    ours.limit_bytes = dp_counter_room(pool->cache.counter).limit;
    dp_latch_drop(&pool->lock);
    return dp_struct_write(stats, &ours, sizeof ours, "devpool_pool_stats");
}

devpool_status devpool_pool_reset_peaks(devpool_pool *pool)
{
    if (!pool)
        return dp_fail_null("pool");
    dp_latch_take(&pool->lock);
    dp_stashes_stop(pool);
    pool->earlier_peak_live = dp_max(pool->earlier_peak_live, pool->peak_live);
    pool->peak_live = pool->live;
    pool->peak_reserved = pool->reserved;
    for (size_t tag = 0; tag < pool->tag_count; tag++)
        pool->tags[tag].peak_live_bytes = pool->tags[tag].live_bytes;
    dp_latch_drop(&pool->lock);
    return DEVPOOL_OK;
}
