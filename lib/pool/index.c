/* Finding live blocks by address, off the fast path. */
#include "pool/guard.h"
#include "pool/stash.h"
#include <stdlib.h>

bool dp_index_reserve(devpool_pool *pool)
{
    if (pool->live_blocks < pool->index_capacity)
        return true;
    size_t capacity = dp_max(256, pool->index_capacity * 2);
    dp_range **old = pool->index;
    dp_range **index = calloc(capacity * DP_CHAINS_PER_BLOCK, sizeof(dp_range *));
    if (!index)
        return false;
    size_t old_chains = pool->index_capacity * DP_CHAINS_PER_BLOCK;
    pool->index = index;
    pool->index_capacity = capacity;
    pool->index_shift = 64 - dp_log2(capacity * DP_CHAINS_PER_BLOCK);
    /* Neighbouring addresses are 1.618 chains apart. So a large index is not all cache misses, and
     * yet blocks whose size is a power of two do not pile up in a few chains. */
    pool->index_factor =
        (1ull << pool->index_shift) + (DP_GOLDEN_RATIO >> (64 - pool->index_shift));
    for (size_t i = 0; i < old_chains; i++) {
        for (dp_range *block = old[i], *next; block; block = next) {
            next = block->next;
            dp_index_insert(pool, block);
        }
    }
    free(old);
    return true;
}

/* Tries each place where a block of the kind could start, back to `reach` below the address. */
static dp_range *step_back(devpool_pool *pool, uintptr_t address, bool large, size_t reach)
{
    size_t step = large ? DP_LARGE_SIZE : pool->alignment;
    for (size_t back = 0; back < reach + step && back <= address; back += step)
        for (dp_range *block = *dp_index_chain(pool, address - back, large); block;
             block = block->next)
            if (address - block->start < block->size)
                return block;
    return NULL;
}

static dp_range *find_around(devpool_pool *pool, uintptr_t address)
{
    dp_range *block = *dp_index_find(pool, address);
    if (block || !pool->live_blocks)
        return block;
    /* No block is larger than the pool, whatever its policy and alignment added to the request. */
    bool likely_small = !pool->paged || address - pool->small_start < pool->small_size;
    for (int round = 0; round < 2 && !block; round++) {
        bool large = round == likely_small;
        block = step_back(pool, address, large, large ? pool->reserved : DP_LARGE_SIZE);
    }
    return block;
}

dp_range *dp_index_find_inside(devpool_pool *pool, uintptr_t address)
{
    dp_range *block = find_around(pool, address);
    return block && block->flags & DP_STASHED && !dp_stash_recall(pool, block) ? NULL : block;
}

bool dp_pool_covers(const devpool_pool *pool, uintptr_t address)
{
    const dp_region *region = pool->regions;
    while (region && address - region->start >= region->size)
        region = region->next;
    return region != NULL;
}

void dp_explain_pointer(devpool_pool *pool, const void *ptr)
{
    uintptr_t address = (uintptr_t)ptr;
    const char *device = pool->device->name;
    const dp_range *block;
    if (!dp_pool_covers(pool, address))
        dp_set_error("%p is not from this %s pool, or was freed and given back", ptr, device);
    else if (!(block = dp_index_find_inside(pool, address)))
        dp_set_error("%p on %s is not live: was it freed twice?", ptr, device);
    else
        dp_set_error("%p on %s is an interior pointer, %zu bytes into the block at %p", ptr, device,
                     address - block->start, (void *)block->start);
}

devpool_status devpool_pool_find(devpool_pool *pool, const void *ptr, void **start,
                                 size_t *usable_size)
{
    DP_TRY(dp_pool_usable(pool));
    dp_latch_take(&pool->lock);
    const dp_range *block = dp_index_find_inside(pool, (uintptr_t)ptr);
    devpool_status status = block ? DEVPOOL_OK : dp_fail_pointer(pool, ptr);
    if (block && start)
        *start = (void *)block->start;
    if (block && usable_size)
        *usable_size = dp_block_usable(pool, block);
    dp_latch_drop(&pool->lock);
    return status;
}
