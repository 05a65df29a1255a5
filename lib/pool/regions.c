/* Regions. On each GPU, a region is a pool of its own behind the default one, which passes calls on
 * to it and counts it among its own figures. */
#include "ctx/runtime/capture.h"
#include "pool/block.h"
#include <devpool/sleep.h>

static _Atomic(dp_region_state) states[DP_MAX_TAGS]; /* by tag */
static atomic_bool has_regions;

static void watch_for_regions(devpool_pool *pool, void *arg)
{
    (void)arg;
    if (has_regions && pool->role == DP_POOL_DEFAULT && pool->device->kind == DP_DEVICE_GPU)
        pool->detour |= DP_DETOUR_REGIONS;
}

void dp_regions_watch(devpool_pool *pool)
{
    watch_for_regions(pool, NULL);
}

devpool_status devpool_region_push(const char *name)
{
    static atomic_bool all_watch;
    uint16_t region;
    DP_TRY(dp_tag_intern(name, &region));
    DP_TRY(dp_scope_push_region(region));
    atomic_compare_exchange_strong(&states[region], &(dp_region_state){0}, DP_REGION_AWAKE);
    if (!all_watch) {
        has_regions = true;
        dp_pools_visit(watch_for_regions, NULL);
        all_watch = true;
    }
    return DEVPOOL_OK;
}

devpool_status devpool_region_push_none(void)
{
    return dp_scope_push_region(0);
}

devpool_status devpool_region_pop(void)
{
    return dp_scope_pop_region();
}

const char *devpool_region_current(void)
{
    return dp_tag_name(dp_scope_region());
}

devpool_status dp_region_find(const char *name, uint16_t *region)
{
    *region = name ? dp_tag_find(name) : 0;
    if (name && !states[*region])
        return dp_fail(
            DEVPOOL_ERROR_INVALID, "there is no region \"%.*s\"%s", DEVPOOL_TAG_MAX, name,
            *region ? ": that is a plain tag, whose blocks share pages with others" : "");
    return DEVPOOL_OK;
}

dp_region_state dp_region_state_of(uint16_t region)
{
    return states[region];
}

void dp_regions_set_state(uint16_t region, dp_region_state state)
{
    for (size_t i = region; i < (region ? region + 1u : DP_MAX_TAGS); i++)
        if (states[i])
            states[i] = state;
}

static devpool_pool *find(const devpool_pool *parent, uint16_t region)
{
    devpool_pool *pool = parent->regions;
    while (pool && pool->region != region)
        pool = pool->next_region;
    return pool;
}

static devpool_status add(devpool_pool *parent, uint16_t region, devpool_pool **out)
{
    DP_LOCK_UNTIL_END(dp_errands_lock);
    devpool_pool *pool = find(parent, region);
    if (!pool) {
        DP_TRY(dp_pool_create_region(parent, region, &pool));
        dp_pool_enter(parent); /* so that a change to these comes before, or sees the region */
        pool->order.confined = parent->order.confined;
        pool->backing.peers = parent->backing.peers;
        pool->next_region = parent->regions;
        parent->regions = pool;
        dp_pool_leave(parent);
    }
    *out = pool;
    return DEVPOOL_OK;
}

static bool is_bound(devpool_pool *pool, devpool_stream stream)
{
    dp_pool_lock(pool);
    bool found = dp_lane_if_bound(&pool->order, stream);
    dp_pool_unlock(pool);
    return found;
}

void dp_region_follow_binding(devpool_pool *pool, devpool_stream stream)
{
    devpool_pool *parent = pool->parent;
    if (parent && !dp_bound_chain(&pool->order, stream) && !dp_captures_announced &&
        dp_bound_chain(&parent->order, stream) && is_bound(parent, stream) &&
        devpool_pool_bind_stream(pool, stream) == DEVPOOL_OK && !is_bound(parent, stream))
        devpool_pool_unbind_stream(pool, stream);
}

void dp_regions_unbind(devpool_pool *parent, devpool_stream stream)
{
    DP_EACH_REGION (pool, parent)
        while (is_bound(pool, stream) && !is_bound(parent, stream) &&
               devpool_pool_unbind_stream(pool, stream) == DEVPOOL_OK)
            continue;
}

devpool_status dp_pool_of_thread(devpool_pool **pool, devpool_stream stream)
{
    devpool_pool *parent = *pool;
    uint16_t region = parent->detour & DP_DETOUR_REGIONS ? dp_scope_region() : 0;
    if (!region)
        return DEVPOOL_OK;
    if (states[region] == DP_REGION_ASLEEP)
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "region \"%s\" is asleep: wake it before allocating in it",
                       dp_tag_name(region));
    if (!(*pool = find(parent, region)))
        DP_TRY(add(parent, region, pool));
    dp_region_follow_binding(*pool, stream);
    return DEVPOOL_OK;
}

devpool_pool *dp_pool_holding(devpool_pool *pool, const void *ptr)
{
    devpool_pool *found = pool->regions ? dp_pool_around(pool->backing.map, ptr, NULL) : NULL;
    return found && found->parent == pool ? found : pool;
}
