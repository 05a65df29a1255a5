/* Finding stray writes: guard bytes (DEVPOOL_GUARD), and what sanitizers are told.
 *
 * A guarded block has a range of its own before it, its pad, and room after the bytes that were
 * asked for. So it still starts where its range does, and the index finds it. Only a holder of
 * `slow` reads or writes guards, or takes DP_GUARDED off a block. */
#ifndef DP_POOL_DEBUG_DEBUG_H
#define DP_POOL_DEBUG_DEBUG_H

#include "core/error.h"
#include "pool/range/range.h"
#include <devpool/pool.h>

#define DP_GUARD_BYTES ((size_t)256)

typedef struct dp_debug {
    dp_range *oldest, *newest; /* the quarantine */
    size_t bytes;
    uint64_t found;
    char latest[DP_MESSAGE_MAX];
} dp_debug;

/* shadow.c. No lock is needed. */
void dp_debug_configure(devpool_pool *pool);
/* How much is left unused after a block. */
size_t dp_room_after(const devpool_pool *pool, size_t size, bool guarded);
/* These tell the sanitizer, if there is one, which bytes the program may touch. */
void dp_shadow_span(const devpool_pool *pool, struct dp_span *span, bool is_pooled);
void dp_shadow_block(const devpool_pool *pool, const dp_range *block, bool is_live);
void dp_shadow_bytes(const devpool_pool *pool, uintptr_t address, size_t size, bool allowed);

/* nvtx.c */
bool dp_nvtx_is_wanted(void);
void dp_nvtx_heap(struct dp_span *span, bool exists);
void dp_nvtx_region(const dp_range *block, bool exists);

/* guard.c. For the first three, no lock is held. */
size_t dp_guard_pad(const devpool_pool *pool);
/* Whether an allocation on `stream` is to have guards. */
bool dp_guard_wanted(devpool_pool *pool, devpool_stream stream);
/* Checks, poisons and frees a guarded block. False if it is left for an ordinary free. */
bool dp_guard_free(devpool_pool *pool, void *ptr, devpool_stream stream);
/* Writes the guards of a new block. */
void dp_guard_arm(devpool_pool *pool, dp_range *block, devpool_stream stream);
/* Checks the poison of the quarantined blocks, and makes them idle. */
void dp_guard_drain(devpool_pool *pool);

#endif
