/* Moving the live blocks of several pools, all or none. backing/move.h moves their pages. */
#include "pool/block.h"
#include <stdlib.h>

/* Only its holder takes the `slow` of several pools. It also keeps them from being destroyed. */
DP_FORK_SAFE_MUTEX(errands_lock, DP_LAYER_AROUND_POOL + 2);
pthread_mutex_t *const dp_errands_lock = &errands_lock;

#define EACH_CHOSEN(pool, first) /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                  \
    for (devpool_pool *pool = (first); pool; (pool) = (pool)->away.next_chosen)

bool dp_errand_concerns(const dp_errand *errand, const devpool_pool *pool)
{
    const devpool_pool *family = pool->parent ? pool->parent : pool;
    if (pool->device->kind != DP_DEVICE_GPU || pool->detour & DP_DETOUR_FORKED)
        return false;
    if (errand->pool || errand->device)
        return family == errand->pool || pool->device == errand->device;
    return family->role == DP_POOL_DEFAULT && (!errand->region || pool->region == errand->region);
}

typedef struct choice {
    const dp_errand *errand;
    devpool_pool *first;
} choice;

static void choose(devpool_pool *pool, void *arg)
{
    choice *c = arg;
    if (!dp_errand_concerns(c->errand, pool) || pool->backing.kind != &dp_pages)
        return;
    pool->away.next_chosen = c->first;
    c->first = pool;
}

static bool leaves_home(const devpool_pool *pool, const dp_route *route)
{
    return route->from >> pool->backing.home & 1;
}

static bool holds_bytes(const dp_range *range)
{
    return range->state == DP_LIVE || range->state == DP_HELD;
}

/* From now on, a block that is freed goes to no stream's lane. */
static void flag_all(devpool_pool *pool)
{
    DP_EACH_RANGE (range, &pool->ranges)
        if (holds_bytes(range) && range->span->kind == &dp_pages && !(range->flags & DP_ASLEEP))
            range->flags |= DP_DISPLACED;
}

/* Drops `slow` while it waits, since whoever is holding a stream up may need that first. */
static devpool_status wait_for_work(devpool_pool *pool, const dp_route *route)
{
    uint64_t tick;
    DP_TRY(dp_pool_flush(pool));
    if (route->from == 1u << DP_PLACE_SWAPPED) /* the gate has been closed since they left */
        return DEVPOOL_OK;
    if (leaves_home(pool, route))
        flag_all(pool);
    dp_pool_drop_slow(pool);
    devpool_status status = dp_wait_for_device(pool, &tick);
    dp_pool_unlock(pool);
    dp_pool_enter(pool);
    pool->away.tick = status == DEVPOOL_OK ? tick : pool->away.tick;
    return status;
}

/* A graph's scratch memory is free only inside that graph. */
static bool must_be_kept(const devpool_pool *pool, const dp_range *range)
{
    return holds_bytes(range) || range->state == DP_PAD ||
           (range->set && range->set != &pool->ranges.holes &&
            dp_lane_of(range)->kind == DP_LANE_BRANCH);
}

static size_t list_extents(const devpool_pool *pool, const dp_errand *errand,
                           dp_kept_bytes *extents)
{
    size_t count = 0;
    DP_EACH_RANGE (r, &pool->ranges) {
        if (r->span->kind != &dp_pages || !must_be_kept(pool, r))
            continue;
        unsigned flags = r->state == DP_LIVE ? r->flags : 0;
        if (extents)
            extents[count] = (dp_kept_bytes){r->span, r->start, dp_range_end(r),
                                             .stays = flags & (DP_EXPORTED | DP_STAYS),
                                             .is_saved = errand->is_unchanged && flags & DP_SAVED};
        count++;
    }
    return count;
}

/* Takes what is free on the pages that may move out of the fast path's reach. */
static void put_aside(devpool_pool *pool, const dp_route *route)
{
    bool all = leaves_home(pool, route);
    if (all)
        flag_all(pool);
    DP_EACH_RANGE (range, &pool->ranges) {
        if (all && range->state == DP_LIVE)
            range->flags &= (uint16_t)~DP_SAVED;
        if (range->state != DP_FREE || range->set == &pool->ranges.holes ||
            range->span->kind != &dp_pages || must_be_kept(pool, range) ||
            !(all || dp_flags_of_places(pool, dp_places_under(range))))
            continue;
        dp_range_claim(range);
        range = dp_lane_put(pool, &pool->away.unsorted, range, 0);
    }
}

static devpool_status plan(devpool_pool *pool, const dp_errand *errand, size_t *budget)
{
    dp_move *move = &pool->away.move;
    size_t idle = leaves_home(pool, &errand->route) ? SIZE_MAX : 0;
    DP_TRY(dp_pool_trim(pool, idle, DP_EFFORT_READY, false));
    dp_kept_bytes *extents = calloc(list_extents(pool, errand, NULL) + 1, sizeof *extents);
    if (!extents)
        return dp_fail_metadata();
    *move = (dp_move){&pool->backing, errand->route, extents,
                      .extent_count = list_extents(pool, errand, extents)};
    move->route.most = *budget;
    put_aside(pool, &errand->route);
    DP_TRY(DP_UNLOCKED(pool, dp_move_plan(move)));
    *budget = dp_excess(*budget, dp_place_is_mapped(move->route.to) ? move->coming.bytes
                                                                    : move->going.bytes);
    return DEVPOOL_OK;
}

/* Gives every block the flags of where it is now. `done` is the route, if that was committed. */
static void settle(devpool_pool *pool, const dp_route *done)
{
    bool has_saved = done && done->to == DP_PLACE_ASLEEP && !done->discards;
    bool has_large_pages = done && done->to == DP_PLACE_DEVICE && pool->backing.large_pages &&
                           dp_counter_room(pool->backing.counter).limit;
    DP_EACH_RANGE (range, &pool->ranges) {
        if (!holds_bytes(range))
            continue;
        unsigned places = dp_places_under(range), flags = dp_flags_of_places(pool, places);
        bool has_come = range->flags & DP_AWAY && !flags;
        dp_range_flag(range, flags);
        if (has_saved && flags == DP_ASLEEP && !(places & 1u << DP_PLACE_DEVICE))
            range->flags |= DP_SAVED;
        if (has_large_pages && has_come && range->tier == DP_LARGE)
            range->flags |= DP_ON_LARGE_PAGES;
    }
    dp_away_sort(pool);
}

devpool_status dp_errand_finish_undo(devpool_pool *pool)
{
    DP_NEEDS_BOTH(pool);
    DP_TRY(DP_UNLOCKED(pool, dp_move_undo(&pool->away.move)));
    settle(pool, NULL);
    return DEVPOOL_OK;
}

static void commit(devpool_pool *pool, dp_errand *errand)
{
    const dp_route *route = &errand->route;
    dp_move *move = &pool->away.move;
    errand->moved += dp_place_is_mapped(route->to) ? move->coming.bytes : move->going.bytes;
    pool->away.copied = move->copied;
    (void)DP_UNLOCKED(pool, (dp_move_commit(move), DEVPOOL_OK));
    if (leaves_home(pool, route) && dp_place_is_mapped(route->to))
        pool->backing.home = route->to;
    settle(pool, route);
}

/* A page that the driver will not take back is tried once more, and then left to a later trim. */
static void end(devpool_pool *pool, dp_errand *errand, bool commits)
{
    DP_KEEP_LAST_ERROR();
    dp_pool_lock(pool);
    if (commits)
        commit(pool, errand);
    else if (pool->away.move.backing)
        dp_errand_finish_undo(pool);
    else
        settle(pool, NULL);
    if (dp_away_trim(pool, false) != DEVPOOL_OK)
        dp_away_trim(pool, false);
    errand->is_stuck |= pool->away.move.backing != NULL;
    dp_stream_caches_resume(pool);
    dp_pool_leave(pool);
}

/* What was charged for the other pools is given back, so the next try needs that too. */
static void note_shortage(dp_errand *errand, devpool_pool *first, const dp_move *refused)
{
    errand->short_of = dp_move_counter(refused);
    EACH_CHOSEN (pool, first)
        if (dp_move_counter(&pool->away.move) == errand->short_of)
            errand->needed += pool->away.move.needed;
}

static devpool_status carry_out(dp_errand *errand, devpool_pool *first)
{
    devpool_status status = DEVPOOL_OK;
    for (int runs = 0; runs < 2; runs++) {
        EACH_CHOSEN (pool, first) {
            dp_move *move = &pool->away.move;
            status = runs ? dp_move_run(move) : dp_move_charge(move, &errand->refuser);
            if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
                note_shortage(errand, first, move);
            DP_TRY(status);
        }
    }
    return status;
}

static devpool_status check(devpool_pool *pool, const dp_route *route)
{
    if (route->to == DP_PLACE_OFFLOADED && !pool->device->extras.host_page_create)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot use pages in host memory",
                       pool->device->name);
    return dp_pool_open_host(pool);
}

devpool_status dp_errand_try(dp_errand *errand)
{
    choice chosen = {errand, NULL};
    devpool_status status = DEVPOOL_OK;
    size_t budget = errand->route.most;
    errand->short_of = errand->refuser = NULL;
    errand->moved = errand->needed = 0;
    DP_LOCK_UNTIL_END(dp_errands_lock);
    dp_pools_visit(choose, &chosen);
    EACH_CHOSEN (pool, chosen.first)
        DP_TRY(check(pool, &errand->route));
    EACH_CHOSEN (pool, chosen.first) {
        dp_pool_enter(pool);
        dp_stream_caches_suspend(pool);
        if (status == DEVPOOL_OK)
            status = wait_for_work(pool, &errand->route);
        dp_pool_leave(pool);
    }
    EACH_CHOSEN (pool, chosen.first) {
        dp_pool_enter(pool);
        if (status == DEVPOOL_OK)
            status = plan(pool, errand, &budget);
        dp_pool_unlock(pool);
    }
    if (status == DEVPOOL_OK)
        status = carry_out(errand, chosen.first);
    EACH_CHOSEN (pool, chosen.first)
        end(pool, errand, status == DEVPOOL_OK);
    if (status == DEVPOOL_OK && errand->on_success)
        errand->on_success(errand);
    return status;
}

typedef struct census {
    const dp_device *device;
    dp_movable sum;
} census;

/* It reads no page, so it need not wait for a pool that is growing. */
static void count_movable(devpool_pool *pool, void *arg)
{
    census *c = arg;
    if (pool->device != c->device || pool->detour & DP_DETOUR_FORKED)
        return;
    const dp_backing *backing = &pool->backing;
    dp_pool_lock(pool);
    if (backing->kind == &dp_pages)
        c->sum.on_device +=
            dp_excess(backing->held[DP_PLACE_DEVICE],
                      backing->segment_bytes + dp_round_up(pool->away.staying, backing->granule));
    c->sum.idle += dp_excess(dp_backed(pool) - backing->spare_bytes, pool->counts.live);
    c->sum.swapped += backing->held[DP_PLACE_SWAPPED];
    c->sum.copies += backing->copy_bytes;
    c->sum.overflowed += backing->held[DP_PLACE_OVERFLOWED] - backing->spare_bytes;
    c->sum.overflowed_us = dp_max(c->sum.overflowed_us, pool->away.overflowed_us);
    dp_pool_unlock(pool);
}

dp_movable dp_movable_on(const dp_device *device)
{
    census c = {.device = device};
    dp_pools_visit(count_movable, &c);
    return c.sum;
}

void dp_pool_keep_in_place(devpool_pool *pool, const void *ptr)
{
    pool = dp_pool_holding(pool, ptr);
    dp_pool_lock(pool);
    dp_range *block = dp_block_around(pool, ptr);
    if (block)
        dp_block_fix(pool, block, DP_STAYS);
    dp_pool_unlock(pool);
}

static void keep_if_held(devpool_pool *pool, void *ptr)
{
    if (pool->device->kind == DP_DEVICE_GPU && pool->backing.kind == &dp_pages)
        dp_pool_keep_in_place(pool, ptr);
}

void dp_keep_in_place(const void *ptr)
{
    dp_pools_visit(keep_if_held, (void *)ptr);
}
