/* Making and destroying pools, and carrying them over a fork. There is no teardown at exit, so a
 * free from any exit handler finds its pool whole. */
#include "limit/limit.h"
#include "pool/block.h"
#include <stdlib.h>

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static devpool_pool *pools;
static uint64_t pools_made;

static void before_fork(void)
{
    pthread_mutex_lock(&pools_lock);
    for (devpool_pool *pool = pools; pool; pool = pool->next) {
        pthread_mutex_lock(&pool->slow);
        dp_biased_take_plainly(&pool->lock);
        DP_EACH_STREAM_CACHE (cache, pool)
            dp_biased_take_plainly(&cache->lock);
    }
}

static void after_fork(void)
{
    for (devpool_pool *pool = pools; pool; pool = pool->next) {
        DP_EACH_STREAM_CACHE (cache, pool)
            dp_biased_drop(&cache->lock);
        dp_pool_leave(pool);
    }
    pthread_mutex_unlock(&pools_lock);
}

static void after_fork_in_child(void)
{
    for (devpool_pool *pool = pools; pool; pool = pool->next)
        if (dp_device_usable(pool->device) != DEVPOOL_OK)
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

dp_backing *dp_pool_backing(devpool_pool *pool)
{
    return &pool->backing;
}

dp_trimmable *dp_pool_trimmable(devpool_pool *pool)
{
    return &pool->trimmable;
}

dp_subject *dp_pool_subject(devpool_pool *pool)
{
    return &pool->subject;
}

devpool_pool *dp_pool_around(dp_span_map *map, const void *ptr, void **start)
{
    dp_backing *backing = dp_span_map_find(map, (uintptr_t)ptr, (uintptr_t *)start);
    return backing ? DP_POOL_OF(backing, backing) : NULL;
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
    dp_ranges_destroy(&pool->ranges);
    dp_stream_caches_destroy(pool);
    pthread_mutex_destroy(&pool->slow);
    free(pool->order.legacy);
    free(pool->index.chains);
    free(pool);
}

static devpool_status set_up(devpool_pool *pool, const devpool_pool_options *options)
{
    DP_TRY(dp_policy_configure(pool, options));
    pool->backing.alignment = pool->alignment;
    if (pool->role != DP_POOL_OF_SHIM)
        dp_debug_configure(pool);
    DP_TRY(dp_backing_init(&pool->backing, &pool->options));
    DP_TRY(dp_order_init(pool));
    TAILQ_INIT(&pool->wholes.by_age);
    if (!dp_index_reserve(&pool->index))
        return dp_fail_metadata();
    if (pool->role == DP_POOL_OF_SHIM)
        return dp_counter_start(pool->backing.counter);
    dp_pool_init_trimmable(pool);
    DP_TRY(dp_trimmable_add(&pool->trimmable));
    if (dp_region_state_of(pool->region) != DP_REGION_OFFLOADED ||
        pool->backing.kind != &dp_pages || !pool->device->extras.host_page_create)
        return DEVPOOL_OK;
    devpool_status status = dp_pool_open_host(pool);
    if (status == DEVPOOL_OK)
        pool->backing.home = DP_PLACE_OFFLOADED;
    else
        dp_trimmable_remove(&pool->trimmable);
    return status;
}

/* Frees the pool if it fails. */
static devpool_status start(devpool_pool *pool, const devpool_pool_options *options)
{
    pool->backing.device = pool->device;
    pool->backing.family = pool->parent ? &pool->parent->backing : &pool->backing;
    pthread_mutex_init(&pool->slow, NULL);
    devpool_status status = set_up(pool, options);
    if (status != DEVPOOL_OK) {
        dispose(pool);
        return status;
    }
    dp_pool_show(pool);
    DP_LOCK_UNTIL_END(&pools_lock);
    dp_regions_watch(pool);
    pool->serial = ++pools_made;
    pool->next = pools;
    pools = pool;
    return DEVPOOL_OK;
}

devpool_status dp_pool_create(dp_device *device, const devpool_pool_options *options,
                              dp_pool_role role, dp_span_map *map, devpool_pool **out)
{
    DP_TRY(dp_device_usable(device));
    dp_bias_allow();
    devpool_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return dp_fail_metadata();
    pool->device = device;
    pool->backing.map = map;
    pool->role = role;
    DP_TRY(start(pool, options));
    *out = pool;
    return DEVPOOL_OK;
}

devpool_status dp_pool_create_region(devpool_pool *parent, uint16_t region, devpool_pool **out)
{
    devpool_pool_options options = parent->options;
    options.struct_size = sizeof options;
    options.policy = DEVPOOL_POLICY_SPLIT;
    options.backing = DEVPOOL_BACKING_PAGES;
    devpool_pool *pool = calloc(1, sizeof *pool);
    if (!pool)
        return dp_fail_metadata();
    pool->device = parent->device;
    pool->backing.map = parent->backing.map;
    pool->role = DP_POOL_REGION;
    pool->parent = parent;
    pool->region = region;
    DP_TRY(start(pool, &options));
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
    return dp_pool_create(device, options, DP_POOL_OWNED, NULL, pool);
}

/* For a pool with no memory: gives back its addresses, events and lanes. */
static devpool_status give_back_the_rest(devpool_pool *pool)
{
    DP_TRY(DP_UNLOCKED(pool, dp_backing_drop_stream(&pool->backing)));
    while (pool->ranges.spans) {
        dp_range *whole = pool->ranges.spans->after;
        dp_range_claim(whole);
        devpool_status status = dp_pool_close_span(pool, whole);
        if (status != DEVPOOL_OK) {
            dp_range_restore(&pool->ranges, &pool->ranges.holes, whole);
            return status;
        }
    }
    pool->index.small_size = 0;
    DP_EACH_LANE (lane, pool) {
        while (lane->binds && lane != pool->order.legacy)
            dp_lane_unbind(pool, lane);
        if (lane->kind == DP_LANE_GRAPH)
            lane->done = UINT64_MAX;
    }
    dp_fences_destroy(pool);
    dp_lanes_prune(pool, SIZE_MAX, true);
    return DEVPOOL_OK;
}

static devpool_status empty(devpool_pool *pool)
{
    if (pool->index.count)
        return dp_fail(DEVPOOL_ERROR_BUSY, "the %s pool still has %zu live blocks, of %s",
                       pool->device->name, pool->index.count,
                       dp_size_format(pool->counts.live).text);
    DP_TRY(dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_ALL, false));
    DP_TRY(dp_away_trim(pool, true));
    size_t left = dp_backed(pool) + pool->backing.copy_bytes;
    if (left)
        DP_TRY(dp_pool_probe(pool));
    if (left)
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "%s of the %s pool belongs to a graph, or cannot be waited for now",
                       dp_size_format(left).text, pool->device->name);
    return give_back_the_rest(pool);
}

devpool_status devpool_pool_destroy(devpool_pool *pool)
{
    if (!pool)
        return DEVPOOL_OK;
    DP_TRY(dp_pool_usable(pool));
    if (pool->role != DP_POOL_OWNED)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a default pool cannot be destroyed: trim it");
    dp_pool_enter(pool);
    dp_stream_caches_stop(pool);
    devpool_status status = empty(pool);
    dp_pool_leave(pool);
    DP_TRY(status);

    pthread_mutex_lock(dp_errands_lock);
    pthread_mutex_lock(&pools_lock);
    devpool_pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    pthread_mutex_unlock(&pools_lock);
    pthread_mutex_unlock(dp_errands_lock);
    dp_trimmable_remove(&pool->trimmable);
    dp_trimmable_remove(&pool->away.trimmable);
    dp_pool_hide(pool);
    dispose(pool);
    return DEVPOOL_OK;
}

static devpool_status reset(devpool_pool *pool)
{
    uint64_t tick;
    DP_TRY(dp_wait_for_device(pool, &tick));
    DP_EACH_LANE (lane, pool)
        if (lane->kind == DP_LANE_GRAPH)
            lane->done = UINT64_MAX;
    DP_EACH_RANGE (range, &pool->ranges) {
        if (range->state != DP_LIVE)
            continue;
        dp_uses_clear(dp_block_end(pool, dp_block_at(pool, (void *)range->start), NULL));
        dp_range_hold(pool, range, DP_HELD, 0);
    }
    return empty(pool);
}

devpool_status dp_pool_reset(devpool_pool *pool)
{
    DP_TRY(dp_pool_usable(pool));
    DP_EACH_OF_FAMILY (member, pool) {
        dp_pool_enter(member);
        dp_stream_caches_suspend(member);
        devpool_status status = reset(member);
        dp_stream_caches_resume(member);
        dp_pool_leave(member);
        DP_TRY(status);
    }
    return DEVPOOL_OK;
}
