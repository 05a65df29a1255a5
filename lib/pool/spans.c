/* The pool's side of spans: adding them to its ranges, and having the backing take memory away. */
#include "pool/parts.h"
#include <stdlib.h>

devpool_status dp_pool_open_span(devpool_pool *pool, dp_need *need, unsigned arena,
                                 dp_range **whole)
{
    dp_span *span;
    DP_NEEDS_LOCK(pool);
    need->is_first = arena == 1 && !need->is_small;
    DP_TRY(DP_UNLOCKED(pool, dp_span_open(&pool->backing, need, &span)));
    if (!dp_ranges_reserve(&pool->ranges, 3))
        return DP_UNLOCKED(pool, dp_span_abandon(span));
    span->arena = arena;
    *whole = dp_ranges_add_span(&pool->ranges, span, span->start, span->size, !need->is_small);
    dp_shadow_span(pool, span, true);
    if (need->is_small && !span->backed && span->size > pool->index.small_size) {
        pool->index.small_start = span->start;
        pool->index.small_size = span->size;
    }
    return DEVPOOL_OK;
}

devpool_status dp_pool_close_span(devpool_pool *pool, dp_range *whole)
{
    dp_span *span = whole->span;
    DP_NEEDS_LOCK(pool);
    DP_TRY(DP_UNLOCKED(pool, dp_span_close(span)));
    dp_ranges_remove_span(&pool->ranges, whole);
    free(span);
    return DEVPOOL_OK;
}

devpool_status dp_range_vacate(devpool_pool *pool, const dp_range *range)
{
    dp_span *span = range->span;
    dp_shadow_span(pool, span, false);
    devpool_status status = DP_UNLOCKED(pool, span->kind->vacate(span, range->start, range->size));
    if (status != DEVPOOL_OK)
        dp_shadow_span(pool, span, true);
    return status;
}

void dp_range_retire(devpool_pool *pool, dp_range *range)
{
    DP_NEEDS_BOTH(pool);
    range->state = DP_VACATED;
    range->uses = NULL;
    range->next = pool->growth.retired;
    pool->growth.retired = range;
}

/* Memory goes as it is unmapped. Unmapping much takes seconds, and a process that has asked for it
 * waits only while it sees some arrive. */
devpool_status dp_pool_flush(devpool_pool *pool)
{
    DP_NEEDS_BOTH(pool);
    if (pool->away.move.backing)
        DP_TRY(dp_errand_finish_undo(pool));
    for (dp_range *range;;) {
        if (pool->backing.loose_pages)
            DP_TRY(DP_UNLOCKED(pool, dp_pages_release_loose(&pool->backing)));
        if (!(range = pool->growth.retired))
            return DEVPOOL_OK;
        DP_TRY(dp_range_vacate(pool, range));
        pool->growth.retired = range->next;
        if (range->span->backed) { /* its addresses went with its memory */
            dp_pool_close_span(pool, range);
            continue;
        }
        dp_range *before = dp_range_release(&pool->ranges, &pool->ranges.holes, range, 0)->before;
        dp_free_set *set = before->set;
        if (set) { /* it may be at the frontier now */
            dp_range_claim(before);
            dp_range_file(&pool->ranges, set, before);
        }
    }
}

devpool_status devpool_pool_grant_peer(devpool_pool *pool, const char *name)
{
    dp_device *peer;
    DP_TRY(dp_pool_usable(pool));
    DP_TRY(dp_device_get(name, &peer));
    DP_EACH_OF_FAMILY (member, pool) {
        dp_pool_enter(member);
        devpool_status status = DP_UNLOCKED(member, dp_backing_grant_peer(&member->backing, peer));
        dp_pool_leave(member);
        DP_TRY(status);
    }
    return DEVPOOL_OK;
}
