/* Statistics. The fast path keeps the few that it must; the rest are worked out when asked for. */
#include "pool/block.h"

static bool is_cached(const devpool_pool *pool, const dp_range *range)
{
    return range->set && range->set != &pool->ranges.holes &&
           dp_lane_of(range)->kind != DP_LANE_BRANCH && dp_lane_of(range)->kind != DP_LANE_AWAY;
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
    stats->pending_bytes += pool->order.pending;
    stats->shortages += pool->counts.shortages;
    stats->failures += pool->counts.failures;
    stats->driver_calls += pool->backing.driver_calls;
    stats->page_moves += pool->backing.page_moves;
    stats->events += pool->order.events;
    stats->device_events += pool->order.device_events;
    stats->stream_waits += pool->order.stream_waits;
    stats->host_waits += pool->order.host_waits;
    stats->host_copy_bytes += pool->backing.copy_bytes;
    stats->hits -= pool->counts.misses;
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++) {
        dp_tally tally = pool->counts.tallies[i];
        DP_EACH_STREAM_CACHE (cache, pool)
            if (cache->lane)
                dp_tally_add(&tally, &cache->tallies[i]);
        stats->live_bytes += tally.live_bytes;
        stats->live_blocks += tally.allocations - tally.frees;
        stats->allocations += tally.allocations;
        stats->hits += tally.allocations;
        stats->bucket_allocations[i] += tally.allocations;
        stats->bucket_live_blocks[i] += tally.allocations - tally.frees;
        stats->bucket_live_bytes[i] += tally.live_bytes;
    }
}

static void count_totals(const devpool_pool *pool, devpool_pool_stats *stats)
{
    const dp_counts *counts = &pool->counts;
    const _Atomic size_t *totals = pool->backing.totals, *peaks = pool->backing.peaks;
    stats->peak_live_bytes =
        dp_max(counts->peak_with_regions, counts->peak_live + counts->live_in_regions);
    stats->reserved_bytes = totals[DP_PLACE_DEVICE];
    stats->peak_reserved_bytes = peaks[DP_PLACE_DEVICE];
    stats->asleep_bytes = totals[DP_PLACE_ASLEEP] + totals[DP_PLACE_SWAPPED];
    stats->overflow_bytes = totals[DP_PLACE_OVERFLOWED];
    stats->peak_overflow_bytes = peaks[DP_PLACE_OVERFLOWED];
    stats->host_bytes = totals[DP_PLACE_OFFLOADED] + stats->overflow_bytes;
    stats->pageable = pool->device->extras.is_pageable;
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

devpool_pool *dp_family_lock(devpool_pool *pool)
{
    devpool_pool *regions = pool->regions;
    for (devpool_pool *region = regions; region; region = region->next_region)
        dp_pool_lock(region);
    dp_pool_lock(pool);
    return regions;
}

void dp_family_unlock(devpool_pool *pool, devpool_pool *regions)
{
    dp_pool_unlock(pool);
    for (; regions; regions = regions->next_region)
        dp_pool_unlock(regions);
}

static void count_member(const devpool_pool *pool, bool walks_free, devpool_pool_stats *stats)
{
    DP_NEEDS_LOCK(pool);
    dp_stream_caches_lock(pool);
    count(pool, stats);
    if (walks_free && pool->backing.home == DP_PLACE_DEVICE)
        walk_free(pool, stats);
    dp_stream_caches_unlock(pool);
}

void dp_family_count(const devpool_pool *pool, const devpool_pool *regions, bool walks_free,
                     devpool_pool_stats *stats)
{
    *stats = (devpool_pool_stats){0};
    count_totals(pool, stats);
    count_member(pool, walks_free, stats);
    for (; regions; regions = regions->next_region)
        count_member(regions, walks_free, stats);
    stats->hit_rate = stats->allocations ? (double)stats->hits / (double)stats->allocations : 0;
}

void dp_pool_count(devpool_pool *pool, bool walks_free, devpool_pool_stats *stats)
{
    devpool_pool *head = pool->parent ? pool->parent : pool, *regions = dp_family_lock(head);
    dp_family_count(head, regions, walks_free, stats);
    dp_family_unlock(head, regions);
    stats->limit_bytes = dp_counter_room(pool->backing.counter).limit;
}

void dp_region_count(const devpool_pool *pool, devpool_region_stats *stats)
{
    const _Atomic size_t *held = pool->backing.held;
    devpool_pool_stats own = {0};
    count_member(pool, false, &own);
    stats->live_bytes += own.live_bytes;
    stats->reserved_bytes += held[DP_PLACE_DEVICE];
    stats->asleep_bytes += held[DP_PLACE_ASLEEP] + held[DP_PLACE_SWAPPED];
    stats->host_bytes += held[DP_PLACE_OFFLOADED] + held[DP_PLACE_OVERFLOWED];
    stats->host_copy_bytes += own.host_copy_bytes;
    stats->copied_bytes += pool->away.copied;
}

devpool_status devpool_pool_get_stats(devpool_pool *pool, devpool_pool_stats *stats)
{
    if (!pool)
        return dp_fail_null("pool");
    devpool_pool_stats ours;
    bool walks_free = stats && stats->struct_size > offsetof(devpool_pool_stats, free_bytes);
    dp_pool_count(pool, walks_free, &ours);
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
    pool->counts.peak_with_regions = 0;
    for (dp_place place = 0; place < DP_PLACES; place++)
        pool->backing.peaks[place] = pool->backing.totals[place];
    for (size_t tag = 0; tag < pool->counts.tag_count; tag++)
        pool->counts.tags[tag].peak_live_bytes = pool->counts.tags[tag].live_bytes;
    dp_pool_unlock(pool);
    return DEVPOOL_OK;
}
