/* Ranges on pages that are not where the pool grows: asleep, overflowed, or left behind.
 *
 * No stream's lane has such a range, nor has the idle one, so the fast path never meets one. A
 * block on such a page has a flag, and is held when it is freed. Once no work uses it, it is sorted
 * by its pages. Whole ones are then given back, and the rest waits on a lane of its own. */
#include "pool/block.h"

static bool is_paged(const dp_range *range)
{
    return range->span->kind == &dp_pages;
}

unsigned dp_places_under(const dp_range *range)
{
    unsigned places = 0;
    uintptr_t at = range->before->state == DP_PAD ? range->before->start : range->start;
    for (uintptr_t stop; is_paged(range) && at < dp_range_end(range); at = stop) {
        stop = dp_range_end(range);
        places |= 1u << dp_place_of_run(range->span, at, &stop);
    }
    return places;
}

void dp_range_flag(dp_range *range, unsigned flags)
{
    range->flags = (uint16_t)((range->flags & ~DP_AWAY) | flags);
    if (flags) /* guards are read and written where the block is freed */
        range->flags &= (uint16_t)~DP_GUARDED;
}

unsigned dp_flags_of_places(const devpool_pool *pool, unsigned places)
{
    return places >> DP_PLACE_ASLEEP              ? DP_ASLEEP
           : places & ~(1u << pool->backing.home) ? DP_DISPLACED
                                                  : 0;
}

/* Without records the range stays where it is, until the next move finds it. */
void dp_away_take_from(devpool_pool *pool, dp_range *range)
{
    DP_NEEDS_BOTH(pool);
    if (!range->set || range->set == &pool->ranges.holes || !is_paged(range))
        return;
    for (uintptr_t at = range->start, end = dp_range_end(range), stop; at < end; at = stop) {
        stop = end;
        if (dp_place_of_run(range->span, at, &stop) == pool->backing.home ||
            !dp_ranges_reserve(&pool->ranges, 2))
            continue;
        dp_range *part = dp_range_claim_part(&pool->ranges, range, at, stop);
        range = part->after;
        dp_lane_put(pool, &pool->away.unsorted, part, 0);
    }
}

static void sort_first_run(devpool_pool *pool, dp_range *range)
{
    uintptr_t end = dp_range_end(range);
    dp_place place =
        is_paged(range) ? dp_place_of_run(range->span, range->start, &end) : pool->backing.home;
    dp_lane *lane = place == pool->backing.home ? &pool->order.idle
                    : dp_place_is_mapped(place) ? &pool->away.displaced
                                                : &pool->away.asleep;
    range =
        dp_lane_put(pool, lane, dp_range_claim_part(&pool->ranges, range, range->start, end), 0);
    if (lane != &pool->order.idle)
        dp_retire_pieces(pool, range, SIZE_MAX, false);
}

void dp_away_sort(devpool_pool *pool)
{
    DP_NEEDS_BOTH(pool);
    dp_range *range;
    for (int tier = 0; tier < DP_TIERS && !pool->away.move.backing; tier++)
        while ((range = dp_buckets_first(&pool->away.unsorted.free.buckets[tier], 0)) &&
               dp_ranges_reserve(&pool->ranges, 2))
            sort_first_run(pool, range);
}

devpool_status dp_away_trim(devpool_pool *pool, bool copies_too)
{
    DP_NEEDS_BOTH(pool);
    DP_TRY(dp_pool_flush(pool));
    (void)DP_UNLOCKED(pool,
                      ((copies_too ? dp_copies_trim : dp_copies_tidy)(&pool->backing), DEVPOOL_OK));
    return DP_UNLOCKED(pool, dp_pages_release_spare(&pool->backing));
}

static size_t held_on_host(const dp_backing *backing)
{
    return backing->held[DP_PLACE_OFFLOADED] + backing->held[DP_PLACE_OVERFLOWED] +
           backing->copy_bytes;
}

static size_t trim_host(dp_trimmable *trimmable, size_t bytes, dp_effort effort)
{
    devpool_pool *pool = DP_POOL_OF(trimmable, away.trimmable);
    if (pool->detour & DP_DETOUR_FORKED)
        return 0;
    dp_pool_enter(pool);
    size_t before = held_on_host(&pool->backing);
    dp_pool_trim(pool, pool->backing.home == DP_PLACE_OFFLOADED ? bytes : 0, effort, false);
    dp_away_trim(pool, dp_excess(before, held_on_host(&pool->backing)) < bytes);
    size_t given = dp_excess(before, held_on_host(&pool->backing));
    dp_pool_leave(pool);
    return given;
}

static void host_limit_changed(dp_trimmable *trimmable)
{
    size_t excess = dp_counter_room(trimmable->counter).excess;
    if (excess)
        trim_host(trimmable, excess, DP_EFFORT_READY);
}

DP_FORK_SAFE_MUTEX(opening_lock, DP_LAYER_AROUND_POOL + 1);

devpool_status dp_pool_open_host(devpool_pool *pool)
{
    dp_device *pinned;
    dp_counter *counter;
    DP_LOCK_UNTIL_END(&opening_lock);
    if (pool->backing.host_counter)
        return DEVPOOL_OK;
    DP_TRY(dp_device_get("pinned", &pinned));
    DP_TRY(dp_counter_of_device(pinned, &counter));
    pool->away.trimmable = (dp_trimmable){counter, trim_host, host_limit_changed};
    DP_TRY(dp_trimmable_add(&pool->away.trimmable));
    pool->backing.host_counter = counter;
    return DEVPOOL_OK;
}
