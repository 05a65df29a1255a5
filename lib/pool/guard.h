/* DEVPOOL_GUARD. A guarded block has a range of its own before it, its pad, and room after the
 * bytes that were asked for. So it still starts where its range does, and the index finds it.
 *
 * Only a holder of `slow` reads or writes guards, or takes DP_GUARDED off a block. */
#ifndef DP_POOL_GUARD_H
#define DP_POOL_GUARD_H

#include "pool/pool.h"

#define DP_GUARD_BYTES ((size_t)256)

/* These take their own locks. */
void dp_guard_configure(devpool_pool *pool);
/* Whether an allocation on `stream` is to have guards. */
bool dp_guard_wanted(devpool_pool *pool, devpool_stream stream);
/* Checks, poisons and frees a guarded block. False if it is left for an ordinary free. */
bool dp_guard_free(devpool_pool *pool, void *ptr, devpool_stream stream);

/* Writes the guards of the request's new block. */
void dp_guard_arm(devpool_pool *pool, const dp_request *request);
/* Checks the poison of the quarantined blocks, and makes them idle. */
void dp_guard_drain(devpool_pool *pool);
void dp_guard_destroy(devpool_pool *pool);

static inline size_t dp_guard_pad(const devpool_pool *pool)
{
    return dp_max(DP_GUARD_BYTES, pool->alignment);
}

/* What the owner of a live block may touch. */
static inline size_t dp_block_usable(const devpool_pool *pool, const dp_range *block)
{
    return pool->detour & (DP_DETOUR_GUARD | DP_DETOUR_SHADOWED) || block->flags & DP_WHOLE
               ? block->asked
               : block->size;
}

#endif
