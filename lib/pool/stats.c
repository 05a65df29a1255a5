/* Statistics. The fast path keeps the few that it must; the rest are worked out when asked for. */
#include "pool/block.h"

static bool is_cached(const devpool_pool *pool, const dp_range *range)
{
    return range->set && range->set != &pool->ranges.holes &&
           dp_lane_of(range)->kind != DP_LANE_BRANCH;
}

/* Neighbours on different lanes strand nothing between them, so the first counts their pieces. */
static void measure_free(const devpool_pool *pool, const dp_range *range, devpool_pool_stats *stats)
{
    stats->free_bytes += range->size;
    stats->stranded_bytes += range->size;
    if (!range->set || !is_cached(pool, range->before)) {
        const dp_range *last = range;
        while (range->set && is_cached(pool, last->after))
            last = last->after;
        DP_EACH_PIECE (piece, range->span, range->start, dp_range_end(last))
            stats->stranded_bytes -= piece.size;
    }
    stats->largest_free_bytes = dp_max(stats->largest_free_bytes, range->size);
    stats->bucket_free_ranges[dp_log2(range->size)]++;
}

static void measure_lane(const devpool_pool *pool, const dp_lane *lane, devpool_pool_stats *stats)
{
    for (int tier = 0; tier < DP_TIERS; tier++) {
        DP_EACH_FREE (range, &lane->free, tier) {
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
        .peak_live_bytes = pool->counts.peak_live,
        .reserved_bytes = dp_reserved(pool),
        .peak_reserved_bytes = pool->backing.peak_reserved,
        .pending_bytes = pool->order.pending,
        .shortages = pool->counts.shortages,
        .failures = pool->counts.failures,
        .driver_calls = pool->backing.driver_calls,
        .page_moves = pool->backing.page_moves,
        .events = pool->order.events,
        .device_events = pool->order.device_events,
        .stream_waits = pool->order.stream_waits,
        .host_waits = pool->order.host_waits,
        .pageable = pool->device->extras.is_pageable,
    };
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++) {
        dp_tally tally = pool->counts.tallies[i];
        DP_EACH_STREAM_CACHE (cache, pool)
            if (cache->lane)
                dp_tally_add(&tally, &cache->tallies[i]);
        stats->live_bytes += tally.live_bytes;
        stats->live_blocks += tally.allocations - tally.frees;
        stats->allocations += tally.allocations;
        stats->bucket_allocations[i] = tally.allocations;
        stats->bucket_live_blocks[i] = tally.allocations - tally.frees;
        stats->bucket_live_bytes[i] = tally.live_bytes;
    }
    stats->hits = stats->allocations - pool->counts.misses;
    stats->hit_rate = stats->allocations ? (double)stats->hits / (double)stats->allocations : 0;
}

static void walk_free(const devpool_pool *pool, devpool_pool_stats *stats)
{
    measure_lane(pool, &pool->order.idle, stats);
    DP_EACH_LANE (lane, pool)
        measure_lane(pool, lane, stats);
    const dp_range *cached;
    TAILQ_FOREACH (cached, &pool->wholes.by_age, by_age)
        measure_free(pool, cached, stats);
    DP_EACH_STREAM_CACHE (cache, pool)
        for (const dp_entry *entry = cache->entries; entry < cache->entries + cache->used; entry++)
            if (entry->block && !entry->asked)
                measure_free(pool, entry->block, stats);
}

void dp_pool_count(const devpool_pool *pool, bool walks_free, devpool_pool_stats *stats)
{
    DP_NEEDS_LOCK(pool);
    dp_stream_caches_lock(pool);
    count(pool, stats);
    if (walks_free)
        walk_free(pool, stats);
    dp_stream_caches_unlock(pool);
}

devpool_status devpool_pool_get_stats(devpool_pool *pool, devpool_pool_stats *stats)
{
    if (!pool)
        return dp_fail_null("pool");
    devpool_pool_stats ours;
    bool walks_free = stats && stats->struct_size > offsetof(devpool_pool_stats, free_bytes);
    dp_pool_lock(pool);
    dp_pool_count(pool, walks_free, &ours);
    ours.limit_bytes = dp_counter_room(pool->backing.counter).limit;
    dp_pool_unlock(pool);
    return dp_struct_write(stats, &ours, sizeof ours, "devpool_pool_stats");
}

devpool_status devpool_pool_reset_peaks(devpool_pool *pool)
{
    if (!pool)
        return dp_fail_null("pool");
    dp_pool_lock(pool);
    dp_stream_caches_stop(pool);
    pool->counts.earlier_peak_live = dp_max(pool->counts.earlier_peak_live, pool->counts.peak_live);
    pool->counts.peak_live = pool->counts.live;
    pool->backing.peak_reserved = dp_reserved(pool);
    for (size_t tag = 0; tag < pool->counts.tag_count; tag++)
        pool->counts.tags[tag].peak_live_bytes = pool->counts.tags[tag].live_bytes;
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}
