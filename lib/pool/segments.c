/* Segments: plain allocations from the context. */
#include "pool/shadow.h"
#include <stdlib.h>

#define SEGMENT_UNIT (2 * DP_MIB)
#define LARGEST_SPARE (64 * DP_MIB)

static devpool_status allocate(devpool_pool *pool, dp_request *request, dp_region *region)
{
    const dp_device *device = pool->device;
    void *ptr;
    size_t size = region->whole_size ? region->whole_size : region->size;
    region->charged = region->size;
    if (device->context.footprint)
        (void)DP_UNLOCKED(
            pool, (region->charged =
                       dp_max(region->size, device->context.footprint(device->state, region->size)),
                   DEVPOOL_OK));
    if (!dp_counter_charge(pool->cache.counter, region->charged, region->charged,
                           &request->refuser))
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    request->refuser = NULL;
    devpool_status status = DP_MEMORY_CALL(pool, allocate, size, &ptr);
    if (status == DEVPOOL_OK) {
        region->start = (uintptr_t)ptr;
        if (!ptr || region->start % pool->alignment)
            status = dp_fail(DEVPOOL_ERROR_DRIVER,
                             "%s: the context gave %p, which is not aligned "
                             "to %zu bytes",
                             device->name, ptr, pool->alignment);
        else if (!dp_ranges_reserve(pool, 1))
            status = dp_fail_metadata();
        if (status != DEVPOOL_OK && ptr)
            (void)DP_MEMORY_CALL(pool, free, ptr, size);
    }
    if (status != DEVPOOL_OK)
        dp_counter_release(pool->cache.counter, region->charged);
    return status;
}

devpool_status dp_grow_segment(devpool_pool *pool, dp_request *request, dp_range **range)
{
    /* A pool that splits asks for more than it needs, the more the larger it is, but settles for
     * less. The rest has room for whole blocks like this one. A card's driver takes whole units
     * anyway. */
    size_t least = request->span, size = least;
    if (pool->options.policy == DEVPOOL_POLICY_SPLIT && !request->is_whole) {
        bool roomy = request->tier == DP_LARGE && !dp_counter_room(pool->cache.counter).limit;
        size_t spare = roomy ? dp_min(pool->reserved / 8, LARGEST_SPARE) : 0;
        size =
            dp_round_up(dp_max(size, spare - spare % size), dp_max(SEGMENT_UNIT, pool->alignment));
        if (pool->device->kind == DP_DEVICE_CARD)
            least = dp_round_up(least, SEGMENT_UNIT);
    }
    dp_region *region = calloc(1, sizeof *region);
    if (!region)
        return dp_fail_metadata();
    region->whole_size = request->is_whole ? request->asked : 0;
    devpool_status status;
    for (region->size = size;;
         region->size = dp_max(least, dp_round_up(region->size / 2, pool->alignment))) {
        status = allocate(pool, request, region);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY || region->size == least)
            break;
    }
    if (status != DEVPOOL_OK) {
        free(region);
        return status;
    }
    dp_pool_add_reserved(pool, region->charged);
    *range = dp_region_add(pool, region, request->tier);
    if (!request->is_whole)
        dp_range_release(pool, request->home, *range, 0);
    return DEVPOOL_OK;
}

devpool_status dp_segment_release(devpool_pool *pool, dp_range *whole)
{
    const dp_region *region = whole->region;
    dp_shadow_allow(pool, whole->start, whole->size);
    devpool_status status = DP_MEMORY_CALL(pool, free, (void *)region->start,
                                           region->whole_size ? region->whole_size : region->size);
    if (status != DEVPOOL_OK) {
        dp_shadow_forbid(pool, whole->start, whole->size);
        dp_range_return(pool, &pool->idle, whole, 0);
        return status;
    }
    pool->reserved -= region->charged;
    dp_counter_release(pool->cache.counter, region->charged);
    dp_region_remove(pool, whole);
    return DEVPOOL_OK;
}
