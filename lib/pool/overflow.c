/* Overflow: the last pressure step, and giving the host's pages back after the spike. */
#include "ctx/runtime/capture.h"
#include "ctx/runtime/gate.h"
#include "pool/miss.h"

#define TENDING_PERIOD_US 100000
/* For this long after a block has overflowed, the spike is taken to go on. */
#define SPIKE_US 500000
#define LASTING_US 5000000

static atomic_bool is_tending;

DP_IN_FORKED_CHILD(forget_thread, DP_LAYER_POOL)
{
    is_tending = false;
}

/* A graph would keep its host pages, and be slow at every replay. */
size_t dp_pool_overflow_most(const devpool_pool *pool)
{
    return dp_captures_announced ? 0 : dp_overflow_most(&pool->backing);
}

/* Other pools' spare pages, and copies kept for the next sleep, may be in the way. */
static void make_way(devpool_pool *pool, size_t bytes)
{
    const dp_backing *backing = &pool->backing;
    const dp_counter *host = backing->host_counter->parent;
    size_t room = dp_counter_room(backing->host_counter).room;
    size_t others = dp_excess(dp_overflow_held(), backing->held[DP_PLACE_OVERFLOWED]);
    if (dp_excess(bytes, room) > backing->spare_bytes)
        dp_trim_caches(host, NULL, bytes - room, DP_EFFORT_READY);
    else if (bytes > dp_overflow_room(backing))
        dp_trim_caches(host, &pool->away.trimmable, others, DP_EFFORT_READY);
}

bool dp_request_overflow(dp_request *r)
{
    devpool_pool *pool = r->pool;
    DP_NEEDS_BOTH(pool);
    if (r->need.may_overflow || r->lane->kind == DP_LANE_BRANCH || !dp_pool_overflow_most(pool))
        return false;
    dp_pool_leave(pool);
    bool is_open = dp_pool_open_host(pool) == DEVPOOL_OK;
    if (is_open)
        make_way(pool, r->need.size);
    dp_pool_enter(pool);
    r->need.is_plain = false;
    return r->need.may_overflow = is_open;
}

void dp_overflow_note(devpool_pool *pool, dp_range *range)
{
    DP_NEEDS_BOTH(pool);
    if (range->state == DP_LIVE) {
        dp_range_flag(range, dp_flags_of_places(pool, dp_places_under(range)));
        dp_away_take_from(pool, range->after);
        range = range->flags & DP_PADDED ? range->before->before : range->before;
    }
    dp_away_take_from(pool, range);
    dp_away_sort(pool);
    pool->away.overflowed_us = dp_now_us();
}

static void warn_of_lasting(const devpool_pool *pool, size_t bytes)
{
    static bool has_warned;
    if (!has_warned)
        dp_log(
            DEVPOOL_LOG_WARNING,
            "%s of %s's blocks have stayed in host memory since it overflowed, and slow all work "
            "that uses them. Once there is room, devpool_wake, or devpool.wake() in Python, "
            "brings them back",
            dp_size_format(bytes).text, pool->device->name);
    has_warned = true;
}

static void tend_pool(devpool_pool *pool, void *arg)
{
    const dp_backing *backing = &pool->backing;
    (void)arg;
    if (!backing->held[DP_PLACE_OVERFLOWED] || pool->detour & DP_DETOUR_FORKED ||
        !dp_pool_try_slow(pool))
        return;
    dp_pool_lock(pool);
    uint64_t quiet_us = dp_now_us() - pool->away.overflowed_us;
    if (pool->order.pending)
        dp_lanes_collect(pool, NULL, (dp_selection){.lanes = SIZE_MAX}, true);
    if (quiet_us > SPIKE_US)
        dp_away_trim(pool, false);
    size_t lasting = dp_excess(backing->held[DP_PLACE_OVERFLOWED], pool->order.pending);
    dp_pool_leave(pool);
    if (lasting && quiet_us > LASTING_US && !dp_gate_is_kept)
        warn_of_lasting(pool, lasting);
}

static void tend_pools(void *arg)
{
    dp_pools_visit(tend_pool, arg);
}

/* The job is back on the fast path by then, so none of its calls would do this. */
static void *tend(void *arg)
{
    do {
        while (dp_overflow_held()) {
            dp_sleep_us(TENDING_PERIOD_US);
            dp_in_background(tend_pools, NULL);
        }
        is_tending = false;
    } while (dp_overflow_held() && !atomic_exchange(&is_tending, true));
    return arg;
}

void dp_overflow_follow_up(const dp_request *request)
{
    static atomic_bool has_warned;
    const devpool_pool *pool = request->pool;
    if (!pool->backing.held[DP_PLACE_OVERFLOWED])
        return;
    if (!atomic_exchange(&is_tending, true) && !dp_thread_start("devpool-host", tend, NULL))
        is_tending = false;
    if (!atomic_exchange(&has_warned, true))
        dp_log(
            DEVPOOL_LOG_WARNING,
            "%s has no room for a block of %s, so blocks now overflow into host memory, up to %s. "
            "Work on them is many times slower",
            pool->device->name, dp_size_format(request->asked).text,
            dp_size_format(dp_overflow_limit()).text);
}
