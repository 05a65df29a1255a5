/* Whole blocks. Each is one allocation of the driver's, so what CUDA promises of cudaMalloc's
 * memory holds for it. It is never split, and a freed one serves only a request of the very same
 * size.
 *
 * The driver's free waits for running kernels, so nothing here holds `slow` across a driver call.
 */
#include "observe/publish.h"
#include "pool/block.h"

/* The cache holds at most this share of the device. */
#define CACHED_SHARE 8
/* With the cache, the pool holds up to a quarter more than it ever used at once, or this much. */
#define LEAST_SURPLUS (64 * DP_MIB)

static struct dp_whole_chain *chain_of(devpool_pool *pool, size_t size)
{
    return &pool->wholes.by_size[size * DP_GOLDEN_RATIO >> (64 - DP_WHOLE_CHAIN_BITS)];
}

void dp_whole_cache(devpool_pool *pool, dp_range *range)
{
    dp_wholes *wholes = &pool->wholes;
    DP_NEEDS_LOCK(pool);
    range->state = DP_CACHED;
    LIST_INSERT_HEAD(chain_of(pool, range->size), range, same_size);
    if (range->size > pool->backing.device_bytes / CACHED_SHARE)
        TAILQ_INSERT_HEAD(&wholes->by_age, range, by_age);
    else
        TAILQ_INSERT_TAIL(&wholes->by_age, range, by_age);
    wholes->peak_in_use = dp_max(wholes->peak_in_use, dp_reserved(pool) - wholes->bytes);
    wholes->bytes += range->span->charged;
}

static dp_range *uncache(devpool_pool *pool, dp_range *range)
{
    LIST_REMOVE(range, same_size);
    TAILQ_REMOVE(&pool->wholes.by_age, range, by_age);
    pool->wholes.bytes -= range->span->charged;
    range->state = DP_CLAIMED;
    return range;
}

static dp_range *take_cached(devpool_pool *pool, const dp_whole_block *block)
{
    dp_range *range;
    LIST_FOREACH (range, chain_of(pool, block->size), same_size)
        if (range->size == block->size && range->span->source == block->source)
            return uncache(pool, range);
    return NULL;
}

/* Closes the spans of a source, or with NULL those that have been pushed out of their map. */
static void forget(devpool_pool *pool, const dp_source *source, bool live_too)
{
    dp_range *gone = NULL;
    dp_pool_lock(pool);
    DP_EACH_RANGE (range, &pool->ranges) {
        bool goes = range->state == DP_CACHED || (range->state == DP_LIVE && live_too);
        if (!goes || (source ? range->span->source != source : range->span->in_map))
            continue;
        if (range->state == DP_CACHED)
            uncache(pool, range);
        else
            dp_block_end(pool, dp_block_at(pool, (void *)range->start), NULL)->state = DP_CLAIMED;
        range->next = gone;
        gone = range;
    }
    for (dp_range *next; gone; gone = next) {
        next = gone->next;
        dp_pool_close_span(pool, gone);
    }
    dp_pool_unlock(pool);
}

void dp_wholes_forget(devpool_pool *pool, const dp_source *source, bool live_too)
{
    forget(pool, source, live_too);
}

/* Gives a claimed range, from the cache or else from the driver. Needs the lock. */
static devpool_status obtain(devpool_pool *pool, const dp_whole_block *block, dp_need *need,
                             dp_range **range)
{
    if ((*range = take_cached(pool, block)))
        return DEVPOOL_OK;
    if (pool->order.pending) { /* blocks that were freed on streams may be idle by now */
        dp_pool_unlock(pool);
        dp_pool_enter(pool);
        dp_lanes_collect(pool, NULL, (dp_selection){.lanes = dp_lanes_for_miss(pool, NULL)}, true);
        dp_pool_leave(pool);
        dp_pool_lock(pool);
        if ((*range = take_cached(pool, block)))
            return DEVPOOL_OK;
    }
    DP_TRY(dp_pool_open_span(pool, need, 0, range));
    pool->counts.misses++;
    return DEVPOOL_OK;
}

/* Needs the lock, and a claimed range. */
static devpool_status begin(devpool_pool *pool, dp_range *range, const dp_whole_block *block)
{
    if (!dp_index_reserve(&pool->index))
        return dp_fail_metadata();
    dp_block_begin(pool, range, block->asked, DP_NO_LANE_ID, block->site, block->stream);
    range->flags |= DP_WHOLE | (block->is_reusable ? 0 : DP_NOT_REUSABLE);
    dp_shadow_block(pool, range, true);
    return DEVPOOL_OK;
}

static devpool_status try_once(devpool_pool *pool, const dp_whole_block *block, dp_need *need,
                               void **ptr)
{
    dp_range *range = NULL;
    dp_pool_lock(pool);
    devpool_status status = obtain(pool, block, need, &range);
    if (status == DEVPOOL_OK && (status = begin(pool, range, block)) == DEVPOOL_OK)
        *ptr = (void *)range->start;
    else if (range && dp_range_vacate(pool, range) == DEVPOOL_OK)
        dp_pool_close_span(pool, range);
    else if (range)
        dp_whole_cache(pool, range);
    dp_pool_unlock(pool);
    if (need->overlapped && block->source)
        forget(DP_POOL_OF(need->overlapped, backing), NULL, true);
    return status;
}

static devpool_status refuse(devpool_pool *pool, const dp_whole_block *block,
                             const dp_counter *refuser, void **ptr)
{
    return dp_pool_overflow_most(pool)
               ? dp_alloc_slow(pool, block->asked, 1, DEVPOOL_NO_STREAM, block->site, ptr)
               : dp_pool_refuse(pool, block->asked, block->stream, refuser);
}

devpool_status dp_whole_alloc(devpool_pool *pool, const dp_whole_block *block, void **ptr)
{
    dp_need need = {.size = block->size,
                    .is_small = block->size < DP_LARGE_SIZE,
                    .is_exact = true,
                    .is_plain = true,
                    .source = block->source,
                    .source_arg = block->source_arg};
    DP_SCOPED_SHORTAGE shortage = {.counter = pool->backing.counter};
    for (bool tries = block->size <= DP_SIZE_LIMIT; tries;
         tries = dp_relieve_refusal(&shortage, need.refuser)) {
        devpool_status status = try_once(pool, block, &need, ptr);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
            return status;
        dp_counter *too_tight;
        if (dp_can_never_fit(shortage.counter, block->size, &too_tight))
            return refuse(pool, block, too_tight, ptr);
        pool->counts.shortages += !shortage.bytes;
        shortage.bytes = dp_footprint(&pool->backing, block->size);
    }
    dp_shortage_end(&shortage);
    return refuse(pool, block, need.refuser, ptr);
}

devpool_status devpool_pool_alloc_whole(devpool_pool *pool, size_t size, void **ptr)
{
    if (dp_pool_usable(pool) != DEVPOOL_OK || !ptr || !size) /* which are dealt with alike */
        return dp_alloc_slow(pool, size, 1, DEVPOOL_NO_STREAM, NULL, ptr);
    DP_TRY(dp_pool_of_thread(&pool, DEVPOOL_NO_STREAM));
    /* Only pages can move. */
    if (pool->backing.kind == &dp_pages && (pool->region || pool->backing.home != DP_PLACE_DEVICE ||
                                            dp_option_get(DP_OPTION_SWAP)->number == DP_SWAP_ON))
        return devpool_pool_alloc(pool, size, DEVPOOL_NO_STREAM, ptr);
    dp_publish_start(); /* again, in a forked child */
    dp_whole_block block = {size, size,
                            .site = dp_pool_site(pool, __builtin_return_address(0), true),
                            .is_reusable = true};
    return dp_whole_alloc(pool, &block, ptr);
}

static dp_whole_block describe(dp_range *range)
{
    return (dp_whole_block){range->asked,        range->size,
                            range->span->source, .site = dp_block_site(range),
                            .withdrawn = range,  .is_reusable = !(range->flags & DP_NOT_REUSABLE)};
}

bool dp_whole_find(devpool_pool *pool, const void *ptr, dp_whole_block *block)
{
    dp_pool_lock(pool);
    dp_range *range = *dp_block_at(pool, ptr);
    if (range)
        *block = describe(range);
    dp_pool_unlock(pool);
    return range != NULL;
}

void dp_whole_forbid_reuse(devpool_pool *pool, const void *ptr)
{
    dp_pool_lock(pool);
    dp_range *range = *dp_block_at(pool, ptr);
    if (range)
        range->flags |= DP_NOT_REUSABLE;
    dp_pool_unlock(pool);
}

bool dp_whole_withdraw(devpool_pool *pool, const void *ptr, devpool_stream stream,
                       dp_whole_block *block)
{
    dp_pool_lock(pool);
    dp_range **link = dp_block_at(pool, ptr);
    bool found = *link != NULL;
    if (found) {
        *block = describe(*link);
        dp_block_end(pool, link, stream)->state = DP_CLAIMED;
    }
    dp_pool_unlock(pool);
    return found;
}

void dp_whole_keep(devpool_pool *pool, const dp_whole_block *block)
{
    dp_pool_lock(pool);
    dp_whole_cache(pool, block->withdrawn);
    dp_wholes_shed(pool);
    dp_pool_unlock(pool);
}

/* The driver may give the addresses out again at once, so they leave the map first. */
void dp_whole_end(devpool_pool *pool, const dp_whole_block *block, bool (*call)(void *arg),
                  void *arg)
{
    dp_range *range = block->withdrawn;
    dp_backing *overlapped;
    dp_span_map_remove(range->span);
    pool->backing.driver_calls++;
    bool is_gone = call(arg);
    if (!is_gone)
        dp_span_map_add(range->span, &overlapped);
    dp_pool_lock(pool);
    if (is_gone || begin(pool, range, block) != DEVPOOL_OK)
        dp_pool_close_span(pool, range);
    dp_pool_unlock(pool);
}

/* Needs the lock. */
static devpool_status release(devpool_pool *pool, size_t bytes)
{
    for (dp_range *range; bytes && (range = TAILQ_FIRST(&pool->wholes.by_age));) {
        bytes = dp_excess(bytes, range->span->charged);
        devpool_status status = dp_range_vacate(pool, uncache(pool, range));
        if (status != DEVPOOL_OK) {
            dp_whole_cache(pool, range);
            return status;
        }
        dp_pool_close_span(pool, range);
    }
    return DEVPOOL_OK;
}

void dp_wholes_shed(devpool_pool *pool)
{
    const dp_wholes *wholes = &pool->wholes;
    size_t allowed = wholes->peak_in_use + dp_max(wholes->peak_in_use / 4, LEAST_SURPLUS);
    release(pool, dp_max(dp_excess(wholes->bytes, pool->backing.device_bytes / CACHED_SHARE),
                         dp_excess(dp_reserved(pool), allowed)));
}

devpool_status dp_wholes_release(devpool_pool *pool, size_t bytes)
{
    dp_pool_lock(pool);
    devpool_status status = release(pool, bytes);
    dp_pool_unlock(pool);
    return status;
}

size_t dp_wholes_cached(devpool_pool *pool)
{
    dp_pool_lock(pool);
    size_t bytes = pool->wholes.bytes;
    dp_pool_unlock(pool);
    return bytes;
}
