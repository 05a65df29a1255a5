/* Placing large blocks so that few pages are partly used, while memory is short.
 *
 * Each run of neighbouring live blocks strands part of a page at both its ends. Best fit puts a
 * lasting block in whichever gap has its size, and so makes many runs. Taking the lowest address
 * gathers such blocks, but needs a search, which the fast path leaves to this file for a while. */
#include "pool/miss.h"

/* For how many large blocks after pages were last mapped. A job that has settled is then back on
 * the fast path. */
#define PACKED_BLOCKS 16384
/* How many free ranges a search looks at. */
#define LOOK 32
/* Blocks over this share of the pool are few, and find room with fewer moves by best fit. */
#define BEST_FIT_SHARE 32
/* A block of fewer pages is not worth a gap before it. */
#define LEAST_ALIGNED_PAGES 4
/* What all such gaps may add up to. */
#define MOST_GAP_PAGES 2

static void set_packing(devpool_pool *pool, unsigned blocks)
{
    pool->growth.packed_blocks_left = blocks;
    atomic_store_explicit(&pool->largest_fast, blocks ? DP_LARGE_SIZE - 1 : DP_SIZE_LIMIT,
                          memory_order_relaxed);
}

void dp_pack_begin(devpool_pool *pool)
{
    set_packing(pool, PACKED_BLOCKS);
}

void dp_pack_end(devpool_pool *pool)
{
    set_packing(pool, 0);
}

static bool packs(const devpool_pool *pool, const dp_request *request)
{
    return pool->growth.packed_blocks_left && request->tier == DP_LARGE;
}

dp_range *dp_pack_find(const dp_request *request, const dp_lane *lane, int tier)
{
    const devpool_pool *pool = request->pool;
    const dp_buckets *buckets = &lane->free.buckets[tier];
    size_t size = request->need.size;
    if (request->need.is_exact)
        return dp_buckets_exact(buckets, size);
    dp_range *lowest = dp_buckets_fit(buckets, size, DP_QUICK_LOOK);
    if (!lowest)
        return dp_buckets_fit(buckets, size, SIZE_MAX);
    if (!packs(pool, request) || size >= dp_reserved(pool) / BEST_FIT_SHARE)
        return lowest;
    dp_range *range = lowest;
    for (int n = 0; n < LOOK && (range = dp_buckets_next(buckets, range)); n++)
        if (range->size >= size && range->start < lowest->start)
            lowest = range;
    return lowest;
}

/* How far it is from an address in `range` to the next start of a page. */
static size_t gap_to_page(const devpool_pool *pool, const dp_range *range, uintptr_t address)
{
    size_t offset = address - range->span->start;
    return dp_round_up(offset, pool->backing.granule) - offset;
}

/* The gaps that are left between two live blocks. Too many ranges to look at count as too much. */
static size_t gaps_in(const devpool_pool *pool, const dp_lane *lane)
{
    size_t bytes = 0, seen = 0;
    DP_EACH_FREE (range, &lane->free, DP_LARGE) {
        if (range->size >= pool->backing.granule)
            break;
        if (++seen > LOOK)
            return MOST_GAP_PAGES * pool->backing.granule;
        if (range->before->state == DP_LIVE && range->after->state == DP_LIVE &&
            !gap_to_page(pool, range, dp_range_end(range)))
            bytes += range->size;
    }
    return bytes;
}

/* A block that starts with a page may touch one page less, which counts if it outlives the block
 * before it. If not, the gap is lost, so the gaps have a budget. There are none at the end of the
 * pool: blocks that are only ever added must still fill a limit exactly. */
static size_t gap_before(const devpool_pool *pool, const dp_request *request, const dp_range *range)
{
    size_t size = request->size, gap = gap_to_page(pool, range, range->start);
    if (!gap || size < LEAST_ALIGNED_PAGES * range->span->granule ||
        gap + request->need.size > range->size || range->bucket == DP_LAST_RESORT)
        return 0;
    bool saves_page = gap + dp_round_up(size, pool->backing.granule) - size < pool->backing.granule;
    return saves_page && gap + gaps_in(pool, request->lane) + gaps_in(pool, &pool->order.idle) <=
                             MOST_GAP_PAGES * pool->backing.granule
               ? gap
               : 0;
}

uintptr_t dp_pack_start(const dp_request *request, const dp_range *range)
{
    devpool_pool *pool = request->pool;
    if (!packs(pool, request))
        return range->start;
    set_packing(pool, pool->growth.packed_blocks_left - 1);
    return range->start + gap_before(pool, request, range);
}
