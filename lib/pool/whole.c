/* Whole blocks. Each is one allocation of the driver's, so what CUDA promises of cudaMalloc's
 * memory holds for it. It is never split, and a freed one serves only a request of the very same
 * size. */
#include "pool/hot.h"

/* The cache holds at most this share of the device. */
#define CACHED_SHARE 8
/* With the cache, the pool holds up to a quarter more than it ever used at once, or this much. */
#define LEAST_SURPLUS (64 * DP_MIB)

static struct dp_whole_chain *chain_of(devpool_pool *pool, size_t size)
{
    return &pool->wholes.by_size[size * DP_GOLDEN_RATIO >> (64 - DP_WHOLE_CHAIN_BITS)];
}

void dp_whole_cache(devpool_pool *pool, dp_range *range)
{
    dp_region *region = range->region;
    range->state = DP_CACHED;
    LIST_INSERT_HEAD(chain_of(pool, region->whole_size), region, same_size);
    TAILQ_INSERT_TAIL(&pool->wholes.by_age, region, by_age);
    pool->wholes.bytes += region->charged;
}

static dp_range *uncache(devpool_pool *pool, dp_region *region)
{
    LIST_REMOVE(region, same_size);
    TAILQ_REMOVE(&pool->wholes.by_age, region, by_age);
    pool->wholes.bytes -= region->charged;
    region->first.after->state = DP_CLAIMED;
    return region->first.after;
}

dp_range *dp_whole_take(devpool_pool *pool, size_t size)
{
    dp_region *region;
    LIST_FOREACH(region, chain_of(pool, size), same_size)
    if (region->whole_size == size)
        return uncache(pool, region);
    return NULL;
}

devpool_status dp_wholes_release(devpool_pool *pool, size_t bytes)
{
    dp_region *oldest;
    while (bytes && (oldest = TAILQ_FIRST(&pool->wholes.by_age))) {
        bytes = dp_excess(bytes, oldest->charged);
        DP_TRY(dp_segment_release(pool, uncache(pool, oldest)));
    }
    return DEVPOOL_OK;
}

size_t dp_wholes_surplus(const devpool_pool *pool)
{
    const dp_wholes *wholes = &pool->wholes;
    size_t allowed = wholes->peak_in_use + dp_max(wholes->peak_in_use / 4, LEAST_SURPLUS);
    return dp_max(dp_excess(wholes->bytes, pool->device_bytes / CACHED_SHARE),
                  dp_excess(pool->reserved, allowed));
}
