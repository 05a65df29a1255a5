/* Giving memory back. */
#include "pool/parts.h"

/* Neighbouring pages are unmapped in one call, but not so many that whoever waits for the memory
 * sees none arrive. */
#define MOST_PIECES_AT_ONCE 64
/* Empty segments stay while the pool is within twice its live peak, and this. */
#define SEGMENTS_ALLOWANCE (32 * DP_MIB)

size_t dp_retire_pieces(devpool_pool *pool, dp_range *range, size_t bytes, bool unmovable)
{
    const dp_span *span = range->span;
    uintptr_t end = dp_range_end(range);
    size_t taken = 0;
    for (dp_interval run = {.end = range->start}; taken < bytes && run.end < end;) {
        int count = 0;
        DP_EACH_PIECE (piece, span, run.end, end) {
            if (count && (piece.start != run.end || (unmovable && piece.suits_any)))
                break;
            if (unmovable && piece.suits_any)
                continue;
            run = (dp_interval){count ? run.start : piece.start, piece.start + piece.size};
            if (++count == MOST_PIECES_AT_ONCE || taken + dp_interval_size(run) >= bytes)
                break;
        }
        if (!count || !dp_ranges_reserve(&pool->ranges, 2))
            break;
        dp_range *part = dp_range_claim_part(&pool->ranges, range, run.start, run.end);
        range = part->after;
        dp_range_retire(pool, part);
        taken += dp_interval_size(run);
    }
    return taken;
}

devpool_status dp_release_idle(devpool_pool *pool, size_t bytes, bool unmovable)
{
    DP_NEEDS_BOTH(pool);
    size_t before = dp_reserved(pool);
    if (pool->wholes.bytes)
        DP_TRY(DP_UNLOCKED(pool, dp_wholes_release(pool, bytes)));
    size_t taken = dp_excess(before, dp_reserved(pool));
    for (int tier = DP_TIERS; tier--;) {
        const dp_buckets *buckets = &pool->order.idle.free.buckets[tier];
        for (dp_range *range = dp_buckets_first(buckets, pool->backing.smallest_piece), *next;
             range && taken < bytes; range = next) {
            next = dp_buckets_next(buckets, range);
            taken += dp_retire_pieces(pool, range, bytes - taken, unmovable);
        }
    }
    return dp_pool_flush(pool);
}

devpool_status dp_pool_probe(devpool_pool *pool)
{
    const dp_device *device = pool->device;
    bool failed = device->extras.probe &&
                  DP_UNLOCKED(pool, device->extras.probe(device)) == DEVPOOL_ERROR_DRIVER;
    return failed ? DEVPOOL_ERROR_DRIVER : DEVPOOL_OK;
}

static devpool_status release_down_to(devpool_pool *pool, size_t goal, bool unmovable)
{
    devpool_status status;
    size_t before;
    /* A page that has moved goes only with its last mapping, so one round may not be enough. */
    do {
        before = dp_reserved(pool);
        dp_lanes_collect(pool, NULL, DP_EVERY_RANGE, false);
        status = dp_release_idle(pool, dp_excess(dp_reserved(pool), goal), unmovable);
    } while (status == DEVPOOL_OK && dp_reserved(pool) > goal && dp_reserved(pool) < before);
    return status;
}

/* To give back everything includes the overflowed pages of blocks that have been freed. */
static bool wants_more(const devpool_pool *pool, size_t goal)
{
    return dp_reserved(pool) > goal ||
           (!goal && pool->order.pending && pool->backing.held[DP_PLACE_OVERFLOWED]);
}

static devpool_status trim(devpool_pool *pool, size_t bytes, dp_effort effort, bool unmovable)
{
    size_t goal = dp_excess(dp_reserved(pool), bytes);
    DP_EACH_LANE (lane, pool) {
        lane->found_busy = 0;
        dp_lane_fence_late(pool, lane);
    }
    DP_TRY(release_down_to(pool, goal, unmovable));
    for (dp_effort step = DP_EFFORT_WAIT; step <= effort && wants_more(pool, goal); step++) {
        if (step == DP_EFFORT_ALL || pool->order.confined)
            dp_fence_device(pool);
        for (uint64_t horizon = pool->order.clock;
             wants_more(pool, goal) && dp_wait_for_a_lane(pool, horizon);)
            DP_TRY(release_down_to(pool, goal, unmovable));
    }
    if (effort == DP_EFFORT_ALL && dp_reserved(pool) > goal) {
        dp_await_graphs(pool);
        DP_TRY(release_down_to(pool, goal, unmovable));
    }
    return DEVPOOL_OK;
}

devpool_status dp_pool_trim(devpool_pool *pool, size_t bytes, dp_effort effort, bool unmovable)
{
    dp_stream_caches_suspend(pool);
    devpool_status status = trim(pool, bytes, effort, unmovable);
    dp_stream_caches_resume(pool);
    return status;
}

static devpool_status trim_on_request(devpool_pool *pool, size_t bytes, bool copies_too)
{
    dp_pool_enter(pool);
    size_t goal = dp_excess(dp_reserved(pool), bytes);
    dp_growth_note_trim(pool);
    devpool_status status = dp_pool_trim(pool, bytes, DP_EFFORT_ALL, false);
    if (status == DEVPOOL_OK && dp_reserved(pool) > goal)
        status = dp_pool_probe(pool);
    if (status == DEVPOOL_OK && pool->backing.host_counter)
        status = dp_away_trim(pool, copies_too);
    pool->order.fences_every_free = false;
    dp_pool_leave(pool);
    return status;
}

static void give_up_copies(devpool_pool *pool, void *arg)
{
    (void)arg;
    if (pool->backing.host_counter)
        pool->away.trimmable.trim(&pool->away.trimmable, SIZE_MAX, DP_EFFORT_READY);
}

devpool_status devpool_pool_trim(devpool_pool *pool, size_t keep_bytes)
{
    DP_TRY(dp_pool_usable(pool));
    DP_EACH_OF_FAMILY (member, pool) {
        const _Atomic size_t *totals = pool->backing.totals;
        size_t excess = dp_excess(totals[DP_PLACE_DEVICE] + totals[DP_PLACE_OFFLOADED], keep_bytes);
        DP_TRY(trim_on_request(member, excess, !keep_bytes));
    }
    if (!keep_bytes && pool->role == DP_POOL_DEFAULT && pool->device->kind == DP_DEVICE_PINNED)
        dp_pools_visit(give_up_copies, NULL);
    return DEVPOOL_OK;
}

static size_t trim_for_others(dp_trimmable *trimmable, size_t bytes, dp_effort effort)
{
    devpool_pool *pool = DP_POOL_OF(trimmable, trimmable);
    const _Atomic size_t *held = &pool->backing.held[DP_PLACE_DEVICE];
    if (pool->detour & DP_DETOUR_FORKED || (!*held && pool->backing.home != DP_PLACE_DEVICE))
        return 0;
    dp_pool_enter(pool);
    size_t before = *held;
    dp_pool_trim(pool, bytes, effort, false);
    size_t given = dp_excess(before, *held);
    dp_pool_leave(pool);
    return given;
}

static size_t empty_segments(const devpool_pool *pool, const dp_lane *lane)
{
    const dp_buckets *buckets = &lane->free.buckets[DP_LARGE];
    size_t bytes = 0;
    for (const dp_range *range = dp_buckets_first(buckets, pool->backing.smallest_piece); range;
         range = dp_buckets_next(buckets, range))
        bytes += range->size == range->span->size ? range->size : 0;
    return bytes;
}

/* A buffer that keeps growing fits none of the segments that it leaves behind. */
void dp_shed_segments(devpool_pool *pool, const dp_lane *lane, size_t size)
{
    dp_stream_order *order = &pool->order;
    size_t peak = dp_peak_with(pool, size);
    if (pool->backing.kind != &dp_segments || pool->options.policy != DEVPOOL_POLICY_SPLIT ||
        order->confined || dp_reserved(pool) + size <= 2 * peak + SEGMENTS_ALLOWANCE)
        return;
    size_t empty = empty_segments(pool, &order->idle) +
                   (lane == &order->idle ? 0 : empty_segments(pool, lane));
    /* The driver's free waits for the whole device, which may be waiting for the caller. */
    uint64_t patience_us = order->device_wide.fence_count ? 0 : DP_PATIENCE_US;
    if (empty > peak / 2 && (!order->has_streams || dp_await_device(pool, &patience_us)))
        dp_pool_trim(pool, empty, DP_EFFORT_READY, false);
}

void dp_pool_follow_limit(devpool_pool *pool, dp_effort effort)
{
    if (effort > DP_EFFORT_READY && pool->detour & DP_DETOUR_LARGE_PAGES) {
        pool->detour &= ~(unsigned)DP_DETOUR_LARGE_PAGES;
        /* With room to grow, a confined pool does not make an allocation wait for the device. */
        bool waits = effort == DP_EFFORT_ALL || !pool->order.confined;
        dp_pool_trim(pool, SIZE_MAX, waits ? effort : DP_EFFORT_READY, true);
    }
    size_t excess = dp_counter_room(pool->backing.counter).excess;
    if (excess)
        dp_pool_trim(pool, excess, effort, false);
    if (dp_counter_room(pool->backing.counter).excess)
        pool->detour |= DP_DETOUR_OVER_LIMIT;
    else
        pool->detour &= ~(unsigned)DP_DETOUR_OVER_LIMIT;
}

/* Small blocks would strand most of a large page, so under a new limit those pages go: the idle
 * ones now, the others after their blocks are freed. */
static void limit_changed(dp_trimmable *trimmable)
{
    devpool_pool *pool = DP_POOL_OF(trimmable, trimmable);
    if (pool->detour & DP_DETOUR_FORKED)
        return;
    dp_pool_enter(pool);
    dp_stream_caches_stop(pool);
    pool->order.fences_every_free = false;
    bool replace = pool->backing.large_pages && dp_counter_room(trimmable->counter).limit;
    if (replace)
        pool->detour |= DP_DETOUR_LARGE_PAGES;
    DP_EACH_RANGE (range, &pool->ranges)
        if (replace && range->state == DP_LIVE && range->tier == DP_LARGE && !range->span->backed)
            range->flags |= DP_ON_LARGE_PAGES;
    dp_pool_follow_limit(pool, replace ? dp_most_effort() : DP_EFFORT_READY);
    dp_pool_leave(pool);
}

void dp_pool_init_trimmable(devpool_pool *pool)
{
    pool->trimmable = (dp_trimmable){pool->backing.counter, trim_for_others, limit_changed};
}
