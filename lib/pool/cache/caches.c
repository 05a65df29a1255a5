/* When a pool has caches, and which streams get one. */
#include "pool/block.h"
#include <stdlib.h>
#include <string.h>

/* Threads that only take turns, or meet now and then, do not wait this often. */
#define WAITS 32
#define WAIT_WINDOW_US 20000

#define REVIEW_US 200000

/* A cache parks up to this share of the limit, or of the device. */
#define BUDGET_SHARE 128
#define LARGEST_BUDGET DP_GIB
/* Only an event over the device can clear what a raw stream leaves parked, so it gets less. */
#define RAW_SHARE 4

void dp_stream_caches_note_wait(devpool_pool *pool)
{
    dp_stream_caches *all = &pool->caches;
    if (pool->detour & ~(unsigned)DP_DETOUR_REGIONS || all->suspended || !pool->order.has_streams ||
        pool->is_host)
        return;
    uint64_t now = dp_now_us();
    if (now - all->since > WAIT_WINDOW_US) {
        all->since = now;
        all->waits = 0;
    }
    if (++all->waits < WAITS)
        return;
    size_t limit = dp_counter_room(pool->backing.counter).limit;
    size_t bytes = limit ? dp_min(limit, pool->backing.device_bytes) : pool->backing.device_bytes;
    all->budget = dp_min(bytes / BUDGET_SHARE, LARGEST_BUDGET);
    all->waits = 0;
    pool->detour |= DP_DETOUR_STREAM_CACHES;
}

static void list(devpool_pool *pool, dp_stream_cache *cache)
{
    dp_stream_cache_slot *slots = pool->caches.slots[cache->raw];
    size_t i = dp_stream_cache_slot_of(cache->key);
    while (slots[i].cache)
        i = (i + 1) % DP_STREAM_CACHE_SLOTS;
    atomic_store_explicit(&slots[i].key, cache->key, memory_order_relaxed);
    atomic_store_explicit(&slots[i].cache, cache, memory_order_release);
}

static void list_afresh(devpool_pool *pool)
{
    for (int raw = 0; raw < 2; raw++)
        for (size_t i = 0; i < DP_STREAM_CACHE_SLOTS; i++)
            atomic_store_explicit(&pool->caches.slots[raw][i].cache, NULL, memory_order_relaxed);
    DP_EACH_STREAM_CACHE (cache, pool)
        if (cache->lane)
            list(pool, cache);
}

static dp_stream_cache *closed_or_new(devpool_pool *pool)
{
    DP_EACH_STREAM_CACHE (cache, pool)
        if (!cache->lane)
            return cache;
    dp_stream_cache *cache = calloc(1, sizeof *cache);
    if (cache) {
        cache->next = pool->caches.first;
        pool->caches.first = cache;
    }
    return cache;
}

void dp_stream_cache_open(devpool_pool *pool, dp_lane *lane)
{
    DP_NEEDS_LOCK(pool);
    dp_stream_caches *all = &pool->caches;
    bool raw = !lane->binds;
    if (raw && (lane->frees < DP_YOUNG_FREES || pool->order.fences_every_free))
        return;
    if (all->open == DP_MOST_STREAM_CACHES)
        dp_stream_caches_review(pool, 0);
    dp_stream_cache *cache = dp_stream_caches_are_on(pool) && all->open < DP_MOST_STREAM_CACHES
                                 ? closed_or_new(pool)
                                 : NULL;
    if (!cache)
        return;
    dp_biased_take(&cache->lock);
    cache->lane = lane;
    cache->raw = raw;
    cache->key = raw ? lane->id : (uintptr_t)lane->stream;
    cache->budget = raw ? dp_min(all->budget / RAW_SHARE, pool->order.most_unfenced) : all->budget;
    cache->reviewed = 0;
    dp_biased_drop(&cache->lock);
    lane->cache = cache;
    lane->holders++;
    all->open++;
    list(pool, cache);
}

static void shut(devpool_pool *pool, dp_stream_cache *cache)
{
    dp_biased_take(&cache->lock);
    dp_stream_cache_empty(pool, cache);
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        dp_tally_add(&pool->counts.tallies[i], &cache->tallies[i]);
    memset(cache->tallies, 0, sizeof cache->tallies);
    cache->lane->cache = NULL;
    cache->lane->holders--;
    cache->lane = NULL;
    dp_biased_drop(&cache->lock);
    pool->caches.open--;
}

void dp_stream_cache_close(devpool_pool *pool, dp_lane *lane)
{
    if (!lane->cache)
        return;
    shut(pool, lane->cache);
    list_afresh(pool);
}

void dp_stream_caches_stop(devpool_pool *pool)
{
    DP_NEEDS_LOCK(pool);
    if (!dp_stream_caches_are_on(pool))
        return;
    pool->detour &= ~(unsigned)DP_DETOUR_STREAM_CACHES;
    DP_EACH_STREAM_CACHE (cache, pool)
        if (cache->lane)
            shut(pool, cache);
    list_afresh(pool);
}

static bool has_been_used(dp_stream_cache *cache)
{
    uint64_t before = cache->reviewed;
    cache->reviewed = 0;
    dp_biased_take(&cache->lock);
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        cache->reviewed += cache->tallies[i].allocations;
    dp_biased_drop(&cache->lock);
    return cache->reviewed != before;
}

void dp_stream_caches_review(devpool_pool *pool, size_t size)
{
    dp_stream_caches *all = &pool->caches;
    size_t bytes = dp_round_up(size, pool->backing.granule);
    if (dp_stream_caches_are_on(pool) && (bytes > dp_counter_room(pool->backing.counter).room ||
                                          dp_reserved(pool) + bytes > pool->backing.device_bytes))
        dp_stream_caches_stop(pool);
    if (!dp_stream_caches_are_on(pool) || dp_now_us() - all->since < REVIEW_US)
        return;
    all->since = dp_now_us();
    DP_EACH_STREAM_CACHE (cache, pool)
        if (cache->lane && !has_been_used(cache))
            dp_stream_cache_close(pool, cache->lane);
    if (all->open < 2)
        dp_stream_caches_stop(pool);
}

void dp_stream_caches_suspend(devpool_pool *pool)
{
    pool->caches.suspended++;
    dp_stream_caches_stop(pool);
}

void dp_stream_caches_resume(devpool_pool *pool)
{
    pool->caches.suspended--;
}

void dp_stream_caches_lock(const devpool_pool *pool)
{
    DP_EACH_STREAM_CACHE (cache, pool)
        if (cache->lane)
            dp_biased_take(&cache->lock);
}

void dp_stream_caches_unlock(const devpool_pool *pool)
{
    DP_EACH_STREAM_CACHE (cache, pool)
        if (cache->lane)
            dp_biased_drop(&cache->lock);
}

void dp_stream_caches_destroy(devpool_pool *pool)
{
    for (dp_stream_cache *cache = pool->caches.first, *next; cache; cache = next) {
        next = cache->next;
        free(cache);
    }
}
