/* Leaving the driver some memory. A library's first call loads kernels and allocates past the pool,
 * and fails on a card that the pool's cache fills. So a confined pool marks the blocks for which it
 * took the card's last memory, and gives that back when they are freed. */
#include "pool/parts.h"

/* A job that fills the card at every step would pay for this at every step, so after the first few
 * times the pool rests for ever longer. */
#define TIMES_WITHOUT_REST 3

static size_t headroom_of(const devpool_pool *pool)
{
    return dp_min(pool->backing.device_bytes / 16, DP_GIB);
}

bool dp_headroom_taken(devpool_pool *pool, size_t gpu_free)
{
    dp_growth *growth = &pool->growth;
    if (!pool->order.confined || gpu_free >= headroom_of(pool))
        return false;
    if (growth->headroom_given_at) {
        unsigned extra =
            (unsigned)dp_min(dp_excess(growth->headroom_times, TIMES_WITHOUT_REST), 32);
        if (extra && dp_now_us() - growth->headroom_given_at < (uint64_t)1000000 << extra)
            return false;
        growth->headroom_times++;
        growth->headroom_given_at = 0;
    }
    return true;
}

void dp_headroom_restore(devpool_pool *pool)
{
    dp_growth *growth = &pool->growth;
    size_t free_bytes, total_bytes;
    if (DP_CONTEXT(pool, memory_info, &free_bytes, &total_bytes) != DEVPOOL_OK ||
        free_bytes >= headroom_of(pool))
        return;
    if (!growth->headroom_given_at) /* all the frees of one such time share it */
        growth->headroom_patience_us = DP_PATIENCE_US;
    growth->headroom_given_at = dp_now_us();
    dp_await_device(pool, &growth->headroom_patience_us);
    dp_pool_trim(pool, headroom_of(pool) - free_bytes, DP_EFFORT_READY, false);
}
