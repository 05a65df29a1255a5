/* Finding live blocks by any address in them. */
#include "pool/block.h"

dp_range *dp_block_around(devpool_pool *pool, const void *ptr)
{
    DP_NEEDS_LOCK(pool);
    /* No block is larger than the pool, whatever its policy and alignment added to the request. */
    dp_range *block = dp_index_find_around(&pool->index, (uintptr_t)ptr, dp_backed(pool));
    bool cached = block && block->flags & DP_IN_STREAM_CACHE;
    return cached && !dp_stream_cache_recall(pool, block) ? NULL : block;
}

void dp_explain_pointer(devpool_pool *pool, const void *ptr)
{
    uintptr_t address = (uintptr_t)ptr;
    const char *device = pool->device->name;
    const dp_range *edge = pool->ranges.spans, *block;
    while (edge && address - edge->span->start >= edge->span->size)
        edge = edge->next;
    if (!edge)
        dp_set_error("%p is not from this %s pool, or was freed and given back", ptr, device);
    else if (!(block = dp_block_around(pool, ptr)))
        dp_set_error("%p on %s is not live: was it freed twice?", ptr, device);
    else
        dp_set_error("%p on %s is an interior pointer, %zu bytes into the block at %p", ptr, device,
                     address - block->start, (void *)block->start);
}

devpool_status devpool_pool_find(devpool_pool *pool, const void *ptr, void **start,
                                 size_t *usable_size)
{
    DP_TRY(dp_pool_usable(pool));
    pool = dp_pool_holding(pool, ptr);
    dp_pool_lock(pool);
    const dp_range *block = dp_block_around(pool, ptr);
    devpool_status status = block ? DEVPOOL_OK : dp_fail_pointer(pool, ptr);
    if (block && start)
        *start = (void *)block->start;
    if (block && usable_size)
        *usable_size = dp_block_usable(pool, block);
    dp_pool_unlock(pool);
    return status;
}

void *dp_pool_block_around(devpool_pool *pool, const void *ptr, size_t *asked)
{
    dp_pool_lock(pool);
    const dp_range *block = dp_block_around(pool, ptr);
    void *start = block ? (void *)block->start : NULL;
    *asked = block ? block->asked : 0;
    dp_pool_unlock(pool);
    return start;
}
