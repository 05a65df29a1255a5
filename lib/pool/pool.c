/* Making and destroying pools, and carrying them over a fork. There is no teardown at exit, so a
 * free from any exit handler finds its pool whole. */
#include "pool/guard.h"
#include "pool/observed.h"
#include "pool/stash.h"
#include <stdlib.h>

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static devpool_pool *pools;
static uint64_t pools_made;

static void before_fork(void)
{
    pthread_mutex_lock(&pools_lock);
    for (devpool_pool *pool = pools; pool; pool = pool->next) {
        pthread_mutex_lock(&pool->slow);
        dp_latch_take_plainly(&pool->lock);
        DP_EACH_STASH (stash, pool)
            dp_latch_take_plainly(&stash->lock);
    }
}

static void after_fork(void)
{
    for (devpool_pool *pool = pools; pool; pool = pool->next) {
        DP_EACH_STASH (stash, pool)
            dp_latch_drop(&stash->lock);
        dp_pool_leave(pool);
    }
    pthread_mutex_unlock(&pools_lock);
}

static void after_fork_in_child(void)
{
    for (devpool_pool *pool = pools; pool; pool = pool->next)
        if (pool->device->runtime)
            pool->detour |= DP_DETOUR_FORKED;
    after_fork();
}

__attribute__((constructor(DP_LAYER_POOL))) static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

devpool_status dp_pool_usable(const devpool_pool *pool)
{
    if (!pool)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the pool is NULL");
    return pool->detour & DP_DETOUR_FORKED ? dp_fail_forked() : DEVPOOL_OK;
}

void dp_pools_visit(void (*visit)(devpool_pool *pool, void *arg), void *arg)
{
    pthread_mutex_lock(&pools_lock);
    for (devpool_pool *pool = pools; pool; pool = pool->next)
        visit(pool, arg);
    pthread_mutex_unlock(&pools_lock);
}

static void dispose(devpool_pool *pool)
{
    dp_ranges_destroy(pool);
    dp_stashes_destroy(pool);
    pthread_mutex_destroy(&pool->slow);
    free(pool->legacy);
    free(pool->index);
    free(pool);
}

static devpool_status set_up(devpool_pool *pool, const devpool_pool_options *options)
{
    DP_TRY(dp_device_total(pool->device, &pool->device_bytes));
    pool->device_bytes = dp_min(pool->device_bytes, DP_SIZE_LIMIT / 2);
    DP_TRY(dp_policy_configure(pool, options));
    dp_guard_configure(pool);
    DP_TRY(dp_counter_of_device(pool->device, &pool->cache.counter));
    /* What no fence covers cannot be given back while the program makes no calls. */
    pool->most_unfenced = dp_counter_of_group(pool->cache.counter) ? DP_LARGE_SIZE - 1 : SIZE_MAX;
    pool->clock = 1;
    TAILQ_INIT(&pool->wholes.by_age);
    dp_lane_init(pool, &pool->idle, DP_LANE_IDLE);
    dp_lane_init(pool, &pool->holes, DP_LANE_HOLES);
    dp_lane_init(pool, &pool->orphans, DP_LANE_ORPHAN);
    if (pool->has_streams && !pool->is_host &&
        pool->device->context.flags & DEVPOOL_CONTEXT_LEGACY_STREAM) {
        if (!(pool->legacy = dp_lane_new(pool, DP_LANE_STREAM, DP_LEGACY_LANE_ID)))
            return dp_fail_metadata();
        dp_lane_bind(pool, pool->legacy, NULL);
    }
    if (!dp_index_reserve(pool))
        return dp_fail_metadata();
    dp_pool_init_cache(pool);
    return dp_cache_add(&pool->cache);
}

devpool_status dp_pool_create(dp_device *device, const devpool_pool_options *options,
                              bool is_default, devpool_pool **out)
{
    int cards;
    if (device->runtime)
        DP_TRY(dp_runtime_start(device->runtime, &cards));
    dp_latch_allow_favours();
    devpool_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return dp_fail_metadata();
    pool->device = device;
    pool->is_default = is_default;
    pthread_mutex_init(&pool->slow, NULL);
    devpool_status status = set_up(pool, options);
    if (status != DEVPOOL_OK) {
        dispose(pool);
        return status;
    }
    dp_pool_show(pool);
    pthread_mutex_lock(&pools_lock);
    pool->serial = ++pools_made;
    pool->next = pools;
    pools = pool;
    pthread_mutex_unlock(&pools_lock);
    *out = pool;
    return DEVPOOL_OK;
}

devpool_status devpool_pool_create(const char *name, const devpool_pool_options *options,
                                   devpool_pool **pool)
{
    dp_device *device;
    if (!pool)
        return dp_fail_null("pool");
    DP_TRY(dp_device_get(name, &device));
    return dp_pool_create(device, options, false, pool);
}

/* For a pool with no memory: gives back its addresses, events and lanes. */
static devpool_status give_back_the_rest(devpool_pool *pool)
{
    while (pool->regions) {
        const dp_region *region = pool->regions;
        DP_TRY(DP_MEMORY_CALL(pool, address_free, (void *)region->start, region->size));
        dp_range *whole = region->first.after;
        dp_range_claim(whole);
        dp_region_remove(pool, whole);
    }
    pool->small_size = 0;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        while (lane->binds && lane != pool->legacy)
            dp_lane_unbind(pool, lane);
        if (lane->kind == DP_LANE_GRAPH)
            lane->done = UINT64_MAX;
    }
    dp_guard_destroy(pool);
    dp_fences_destroy(pool);
    dp_lanes_prune(pool, true);
    return DEVPOOL_OK;
}

static devpool_status empty(devpool_pool *pool)
{
    if (pool->live_blocks)
        return dp_fail(DEVPOOL_ERROR_BUSY, "the %s pool still has %zu live blocks, of %s",
                       pool->device->name, pool->live_blocks, dp_size_format(pool->live).text);
    DP_TRY(dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_ALL, 0));
    if (pool->reserved)
        DP_TRY(dp_pool_probe(pool));
    if (pool->reserved)
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "%s of the %s pool belongs to a graph, or cannot be waited for now",
                       dp_size_format(pool->reserved).text, pool->device->name);
    return give_back_the_rest(pool);
}

devpool_status devpool_pool_destroy(devpool_pool *pool)
{
    if (!pool)
        return DEVPOOL_OK;
    DP_TRY(dp_pool_usable(pool));
    if (pool->is_default)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a default pool cannot be destroyed: trim it");
    dp_pool_enter(pool);
    dp_stashes_stop(pool);
    devpool_status status = empty(pool);
    dp_pool_leave(pool);
    DP_TRY(status);

    dp_cache_remove(&pool->cache);
    dp_pool_hide(pool);
    pthread_mutex_lock(&pools_lock);
    devpool_pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    pthread_mutex_unlock(&pools_lock);
    dispose(pool);
    return DEVPOOL_OK;
}

static devpool_status reset(devpool_pool *pool)
{
    uint64_t tick;
    DP_TRY(dp_pool_synchronize(pool, &tick));
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (lane->kind == DP_LANE_GRAPH)
            lane->done = UINT64_MAX;
    for (dp_region *region = pool->regions; region; region = region->next) {
        for (dp_range *range = region->first.after; range != &region->last; range = range->after) {
            dp_range **link = dp_index_find(pool, range->start);
            if (!*link)
                continue;
            dp_uses_clear(dp_block_close(pool, link, NULL));
            dp_range_hold(pool, range, DP_HELD, 0);
        }
    }
    return empty(pool);
}

devpool_status dp_pool_reset(devpool_pool *pool)
{
    DP_TRY(dp_pool_usable(pool));
    dp_pool_enter(pool);
    dp_stashes_suspend(pool);
    devpool_status status = reset(pool);
    dp_stashes_resume(pool);
    dp_pool_leave(pool);
    return status;
}
