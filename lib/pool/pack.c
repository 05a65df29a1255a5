/* Placing blocks with more care than the fast path takes, for a while, when memory is short.
 *
 * Large blocks: each run of neighbouring live blocks strands part of a page at both its ends. Best
 * fit puts a lasting block in whichever gap has its size, and so makes many runs. Taking the lowest
 * address gathers such blocks, but needs a search.
 *
 * Small blocks: a stream that picks only among its own gaps finds worse fits, and gaps of different
 * streams do not merge. So the streams pool their completed gaps on the idle lane. */
#include "pool/miss.h"

/* For how many blocks at a time. A job that has settled is then back on the fast path. */
#define PACKED_BLOCKS 16384
/* How many free ranges a search looks at. */
#define LOOK 32
/* Blocks over this share of the pool are few, and find room with fewer moves by best fit. */
#define BEST_FIT_SHARE 32
/* A block of fewer pages is not worth a gap before it. */
#define LEAST_ALIGNED_PAGES 4
/* What all such gaps may add up to. */
#define MOST_GAP_PAGES 2

/* While small blocks are packed, the streams pool their gaps after every so many. */
#define SMALL_BLOCKS_PER_SWEEP 64

static void set_packing(devpool_pool *pool, int tier, unsigned blocks)
{
    unsigned *left = pool->growth.packed_blocks_left;
    left[tier] = blocks;
    size_t largest = left[DP_LARGE] ? DP_LARGE_SIZE - 1 : DP_SIZE_LIMIT;
    atomic_store_explicit(&pool->largest_fast, left[DP_SMALL] ? 0 : largest, memory_order_relaxed);
}

void dp_pack_begin(devpool_pool *pool, int tier)
{
    set_packing(pool, tier, PACKED_BLOCKS);
}

void dp_pack_end(devpool_pool *pool)
{
    for (int tier = 0; tier < DP_TIERS; tier++)
        set_packing(pool, tier, 0);
}

static bool packs(const dp_request *request, int tier)
{
    return request->tier == tier && request->pool->growth.packed_blocks_left[tier];
}

/* Left alone, they take a third more than their size. */
static bool small_blocks_need_packing(const devpool_pool *pool)
{
    if (!pool->order.has_many_streams || pool->order.confined)
        return false;
    size_t small = 0, limit = dp_counter_room(pool->backing.counter).limit;
    for (int i = 0; i < DP_LARGE_SHIFT; i++)
        small += pool->counts.tallies[i].live_bytes;
    return limit && small > limit / 8 && pool->counts.live > limit / 3 * 2;
}

static void pool_gaps(devpool_pool *pool)
{
    DP_EACH_LANE (lane, pool) {
        dp_lane_fence_late(pool, lane);
        lane->due |= lane->kind == DP_LANE_STREAM && !lane->binds && lane->unfenced;
    }
    dp_lanes_collect(pool, NULL, (dp_selection){DP_SMALL, 0, DP_RANGES_PER_MISS, SIZE_MAX}, false);
}

void dp_pack_prepare(const dp_request *request)
{
    devpool_pool *pool = request->pool;
    unsigned left = pool->growth.packed_blocks_left[DP_SMALL];
    if (left > 1) /* large blocks count too, since they are kept off the fast path as well */
        set_packing(pool, DP_SMALL, left - 1);
    else if (left || request->tier == DP_SMALL)
        set_packing(pool, DP_SMALL, small_blocks_need_packing(pool) ? PACKED_BLOCKS : 0);
    if (left % SMALL_BLOCKS_PER_SWEEP == 1)
        pool_gaps(pool);
}

dp_range *dp_pack_find(const dp_request *request, const dp_lane *lane, int tier)
{
    const devpool_pool *pool = request->pool;
    const dp_buckets *buckets = &lane->free.buckets[tier];
    /* Ranges that nearly fit are all searched only when there is no other way. */
    size_t size = request->need.size,
           look = request->takes_any_tier ? SIZE_MAX : DP_RANGES_PER_MISS;
    if (request->need.is_exact)
        return dp_buckets_exact(buckets, size, look);
    dp_range *lowest = dp_buckets_fit(buckets, size, DP_QUICK_LOOK);
    if (!lowest)
        return dp_buckets_fit(buckets, size, look);
    if (!packs(request, DP_LARGE) || size >= dp_reserved(pool) / BEST_FIT_SHARE)
        return lowest;
    dp_range *range = lowest;
    for (int n = 0; n < LOOK && (range = dp_buckets_next(buckets, range)); n++)
        if (range->size >= size && range->start < lowest->start)
            lowest = range;
    return lowest;
}

dp_range *dp_pack_find_at_hand(const dp_request *request, int tier)
{
    dp_range *own = dp_pack_find(request, request->lane, tier);
    if (own && !packs(request, DP_SMALL))
        return own;
    dp_range *idle = dp_pack_find(request, &request->pool->order.idle, tier);
    return own && (!idle || own->size <= idle->size) ? own : idle;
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
    if (!packs(request, DP_LARGE))
        return range->start;
    set_packing(pool, DP_LARGE, pool->growth.packed_blocks_left[DP_LARGE] - 1);
    return range->start + gap_before(pool, request, range);
}
