/* What a pool does while it is observed: for tags, call stacks and traces. */
#ifndef DP_POOL_OBSERVED_H
#define DP_POOL_OBSERVED_H

#include "observe/trace.h"
#include "pool/hot.h"

/* Registers the pool with the layer that observes it, and takes it off again. No lock is held. */
void dp_pool_show(devpool_pool *pool);
void dp_pool_hide(devpool_pool *pool);

/* Notes a block that has just become live, or is about to end. Both need `lock`, and keep it. */
void dp_block_observe(devpool_pool *pool, dp_range *block, const dp_site *site,
                      devpool_stream stream);
void dp_block_unobserve(devpool_pool *pool, dp_range *block, devpool_stream stream);

static inline const dp_site *dp_block_site(const dp_range *block)
{
    return block->flags & DP_OBSERVED ? block->site : NULL;
}

/* dp_block_end, for a block that may be observed, as every padded one is. */
DP_INLINE dp_range *dp_block_close(devpool_pool *pool, dp_range **link, devpool_stream stream)
{
    if ((*link)->flags & DP_OBSERVED)
        dp_block_unobserve(pool, *link, stream);
    return dp_block_end(pool, link);
}

#endif
