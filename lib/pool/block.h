/* A live block's beginning and end. All of these need the pool's lock, and keep it. */
#ifndef DP_POOL_BLOCK_H
#define DP_POOL_BLOCK_H

#include "pool/parts.h"

/* block.c */
/* The live block around an address, or NULL. It is recalled if a stream's cache has it. */
dp_range *dp_block_around(devpool_pool *pool, const void *ptr);
/* Sets the last error to why `ptr` is not the start of a live block. */
void dp_explain_pointer(devpool_pool *pool, const void *ptr);
#define dp_fail_pointer(pool, ptr) (dp_explain_pointer(pool, ptr), DEVPOOL_ERROR_BAD_POINTER)

/* observed.c: notes a block that has just become live in an observed pool, or is about to end. */
void dp_block_observe(devpool_pool *pool, dp_range *block, const dp_site *site,
                      devpool_stream stream);
void dp_block_unobserve(devpool_pool *pool, dp_range *block, devpool_stream stream);

DP_INLINE dp_range **dp_block_at(devpool_pool *pool, const void *ptr)
{
    return dp_index_find(&pool->index, (uintptr_t)ptr);
}

static inline const dp_site *dp_block_site(const dp_range *block)
{
    return block->flags & DP_OBSERVED ? block->site : NULL;
}

/* Gives a live block a flag that keeps its pages from moving. */
static inline void dp_block_fix(devpool_pool *pool, dp_range *block, unsigned flag)
{
    if (!(block->flags & (DP_EXPORTED | DP_STAYS)) && !block->span->backed)
        pool->away.staying += block->size;
    block->flags |= (uint16_t)flag;
}

/* What the owner of a live block may touch. */
static inline size_t dp_block_usable(const devpool_pool *pool, const dp_range *block)
{
    return pool->detour & (DP_DETOUR_GUARD | DP_DETOUR_SHADOWED) ? block->asked : block->size;
}

/* Makes a block live, but leaves it out of the tallies. */
DP_INLINE void dp_block_enter(devpool_pool *pool, dp_range *block, size_t asked, uint64_t owner)
{
    dp_index_insert(&pool->index, block);
    block->set = NULL;
    block->state = DP_LIVE;
    block->flags = 0;
    block->asked = asked;
    block->uses = NULL;
    block->owner = owner;
    pool->counts.live += asked;
    pool->counts.peak_live = dp_max(pool->counts.peak_live, pool->counts.live);
}

/* Enters a block of `size` bytes, cut from what the lane can use at once. NULL if there is no such
 * range, if the pool has run out of records, or if the lane must be fenced first. */
DP_INLINE dp_range *dp_block_carve(devpool_pool *pool, dp_lane *lane, size_t size, size_t asked)
{
    /* A branch, so that the search need not wait for the size. */
    size_t tier = size >= DP_LARGE_SIZE;
    dp_buckets *buckets =
        tier ? dp_buckets_in(&lane->free, DP_LARGE) : dp_buckets_in(&lane->free, DP_SMALL);
    dp_range *range = dp_buckets_fit(buckets, size, DP_QUICK_LOOK);
    if (dp_unlikely(!range))
        range = dp_buckets_fit(buckets = &pool->order.idle.free.buckets[tier], size, DP_QUICK_LOOK);
    if (dp_unlikely(!range || !pool->ranges.spare || pool->index.count == pool->index.capacity))
        return NULL;
    if (!lane->binds) {
        if (dp_unlikely(lane->due))
            return NULL;
        dp_lane_note_reuse(lane, range, range->start, size);
    }
    if (range->size == size) {
        dp_buckets_remove(buckets, range);
        dp_block_enter(pool, range, asked, lane->id);
        return range;
    }
    dp_range *block = dp_range_carve(&pool->ranges, range, size);
    dp_block_enter(pool, block, asked, lane->id);
    /* Last, when few values are still in use, since it takes most of the registers. */
    if (range->bucket != DP_LAST_RESORT)
        dp_buckets_move(buckets, range, dp_bucket_of(range->size));
    return block;
}

static inline void dp_block_begin(devpool_pool *pool, dp_range *block, size_t asked, uint64_t owner,
                                  const dp_site *site, devpool_stream stream)
{
    dp_block_enter(pool, block, asked, owner);
    dp_tally_allocation(pool->counts.tallies, asked);
    dp_block_observe(pool, block, site, stream);
}

/* Both give the block's range, which the caller must put somewhere. The first is for a block that
 * is not observed. */
DP_INLINE dp_range *dp_block_remove(devpool_pool *pool, dp_range **link)
{
    dp_range *block = dp_index_remove(&pool->index, link);
    dp_tally_free(pool->counts.tallies, block->asked);
    pool->counts.live -= block->asked;
    return block;
}

static inline dp_range *dp_block_end(devpool_pool *pool, dp_range **link, devpool_stream stream)
{
    dp_range *block = dp_block_remove(pool, link);
    if (block->flags & DP_OBSERVED)
        dp_block_unobserve(pool, block, stream);
    if (block->flags & DP_EXPORTED)
        dp_export_frees[block->export_id % DP_FREE_COUNTS]++;
    if (block->flags & (DP_EXPORTED | DP_STAYS) && !block->span->backed)
        pool->away.staying -= block->size;
    if (block->flags & DP_PADDED)
        dp_range_unpad(&pool->ranges, block);
    return block;
}

/* Frees the range of a block that only the lane's stream has used. */
DP_INLINE void dp_block_free_on(devpool_pool *pool, dp_lane *lane, dp_range *block)
{
    lane->unfenced += dp_range_free(&pool->ranges, &lane->free, block, ++pool->order.clock);
}

#endif
