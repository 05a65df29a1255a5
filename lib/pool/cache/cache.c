/* Allocating and freeing through a cache, and moving blocks between it and the pool. */
#include "pool/block.h"
#include <string.h>

/* Needs no lock, and so may miss a cache, or give one that is another stream's by now. */
DP_INLINE dp_stream_cache *look_up(devpool_pool *pool, bool raw, uint64_t key)
{
    for (size_t i = dp_stream_cache_slot_of(key);; i = (i + 1) % DP_STREAM_CACHE_SLOTS) {
        const dp_stream_cache_slot *slot = &pool->caches.slots[raw][i];
        dp_stream_cache *cache = atomic_load_explicit(&slot->cache, memory_order_acquire);
        if (dp_likely(atomic_load_explicit(&slot->key, memory_order_relaxed) == key) || !cache)
            return cache;
    }
}

DP_INLINE bool belongs_to(const dp_stream_cache *cache, bool raw, uint64_t key)
{
    return cache->lane && cache->key == key && cache->raw == raw;
}

/* Takes an entry that is on no class's list out of the cache. True if the program has its block. */
static bool give_back(devpool_pool *pool, dp_stream_cache *cache, dp_entry *entry)
{
    dp_range *block = entry->block;
    dp_lane *lane = cache->lane;
    *dp_stream_cache_find(cache, entry->start) = entry->next_by_address;
    entry->block = NULL;
    entry->next = cache->spare;
    cache->spare = entry;
    block->flags = 0;
    pool->counts.live -= entry->size - entry->asked;
    if (entry->asked) {
        block->asked = entry->asked;
        return true;
    }
    dp_index_remove(&pool->index, dp_index_find(&pool->index, block->start));
    cache->parked -= entry->size;
    dp_block_free_on(pool, lane, block);
    if (cache->raw) {
        lane->balance -= (int64_t)entry->size;
        lane->due |= lane->unfenced > cache->budget;
    }
    return false;
}

bool dp_stream_cache_recall(devpool_pool *pool, dp_range *block)
{
    DP_NEEDS_LOCK(pool);
    dp_stream_cache *cache = block->cache;
    dp_biased_take(&cache->lock);
    dp_entry *entry = *dp_stream_cache_find(cache, block->start);
    if (!entry->asked) {
        dp_entry **link = dp_stream_cache_class(cache, entry->size);
        while (*link != entry)
            link = &(*link)->next;
        *link = entry->next;
    }
    bool live = give_back(pool, cache, entry);
    dp_biased_drop(&cache->lock);
    return live;
}

void dp_stream_cache_empty(devpool_pool *pool, dp_stream_cache *cache)
{
    for (dp_entry *entry = cache->entries; entry < cache->entries + cache->used; entry++)
        if (entry->block)
            give_back(pool, cache, entry);
    memset(cache->classes, 0, sizeof cache->classes);
    cache->used = 0;
    cache->spare = NULL;
    cache->lane->due |= cache->raw && cache->lane->free.newest > cache->lane->free.fenced;
}

DP_INLINE void hand_out(dp_stream_cache *cache, dp_entry *entry, size_t asked, void **ptr)
{
    dp_tally_allocation(cache->tallies, asked);
    entry->asked = asked;
    *ptr = (void *)entry->start;
}

/* A new block for the cache, from what its stream has at hand. Needs both locks. */
static dp_entry *adopt(devpool_pool *pool, dp_stream_cache *cache, size_t size)
{
    dp_lane *lane = cache->lane;
    dp_entry **class = dp_stream_cache_class(cache, size), *entry = *class;
    /* The new one replaces one that is too small, so a class soon suits all its requests. */
    if (entry) {
        *class = entry->next;
        give_back(pool, cache, entry);
    }
    if (!cache->spare && cache->used == DP_STREAM_CACHE_ENTRIES)
        dp_stream_cache_empty(pool, cache);
    dp_range *block = dp_block_carve(pool, lane, size, size);
    if (!block)
        return NULL;
    block->flags = DP_IN_STREAM_CACHE;
    block->cache = cache;

    entry = cache->spare ? cache->spare : &cache->entries[cache->used++];
    cache->spare = cache->spare ? entry->next : NULL;
    *entry = (dp_entry){.start = block->start, .size = size, .block = block};
    *dp_stream_cache_find(cache, entry->start) = entry;
    return entry;
}

static DP_NOINLINE devpool_status alloc_anew(devpool_pool *pool, size_t asked,
                                             devpool_stream stream, void **ptr, bool raw,
                                             uint64_t key)
{
    dp_entry *entry = NULL;
    size_t size = dp_round_up(asked, pool->alignment);
    dp_pool_lock(pool);
    dp_lane *lane = raw ? dp_lane_by_id(&pool->order, DP_LANE_STREAM, key)
                        : dp_lane_if_bound(&pool->order, stream);
    if (lane && !lane->cache)
        dp_stream_cache_open(pool, lane);
    dp_stream_cache *cache = lane ? lane->cache : NULL;
    if (cache && size <= cache->budget / DP_LARGEST_SHARE) {
        dp_biased_take(&cache->lock);
        if ((entry = adopt(pool, cache, size)))
            hand_out(cache, entry, asked, ptr);
        dp_biased_drop(&cache->lock);
    }
    dp_pool_unlock(pool);
    return entry ? DEVPOOL_OK : dp_alloc_shared(pool, asked, stream, ptr);
}

DP_INLINE devpool_status alloc_in(devpool_pool *pool, dp_stream_cache *cache, size_t asked,
                                  devpool_stream stream, void **ptr, bool raw, uint64_t key)
{
    size_t size = dp_round_up(asked, pool->alignment);
    dp_biased_take(&cache->lock);
    dp_entry **class = dp_stream_cache_class(cache, size), *entry = *class;
    if (dp_likely(belongs_to(cache, raw, key) && entry && entry->size >= size)) {
        *class = entry->next;
        cache->parked -= entry->size;
        hand_out(cache, entry, asked, ptr);
        dp_biased_drop(&cache->lock);
        return DEVPOOL_OK;
    }
    bool too_large = size > cache->budget / DP_LARGEST_SHARE;
    dp_biased_drop(&cache->lock);
    return too_large ? dp_alloc_shared(pool, asked, stream, ptr)
                     : alloc_anew(pool, asked, stream, ptr, raw, key);
}

/* False for what has no raw stream's lane, and for a stream that is capturing. */
static bool identify(const devpool_pool *pool, devpool_stream stream, uint64_t *id)
{
    const dp_device *device = pool->device;
    uint64_t capture;
    return !dp_stream_is_none(stream) && !(stream == DEVPOOL_STREAM_LEGACY && pool->order.legacy) &&
           device->context.stream_identify(device->state, stream, id, &capture) == DEVPOOL_OK &&
           !capture;
}

static DP_NOINLINE devpool_status alloc_raw(devpool_pool *pool, size_t size, devpool_stream stream,
                                            void **ptr)
{
    uint64_t id;
    if (dp_bound_chain(&pool->order, stream))
        return alloc_anew(pool, size, stream, ptr, false, 0);
    if (!identify(pool, stream, &id))
        return dp_alloc_shared(pool, size, stream, ptr);
    dp_stream_cache *cache = look_up(pool, true, id);
    return cache ? alloc_in(pool, cache, size, stream, ptr, true, id)
                 : alloc_anew(pool, size, stream, ptr, true, id);
}

devpool_status dp_stream_cache_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                     void **ptr)
{
    dp_stream_cache *cache = look_up(pool, false, (uintptr_t)stream);
    return dp_likely(cache) ? alloc_in(pool, cache, size, stream, ptr, false, (uintptr_t)stream)
                            : alloc_raw(pool, size, stream, ptr);
}

/* Everything goes, so that sizes which the stream no longer asks for do not fill the budget. */
static DP_NOINLINE devpool_status free_past_budget(devpool_pool *pool, void *ptr,
                                                   devpool_stream stream, dp_stream_cache *cache)
{
    dp_pool_lock(pool);
    dp_biased_take(&cache->lock);
    if (cache->lane)
        dp_stream_cache_empty(pool, cache);
    dp_biased_drop(&cache->lock);
    dp_pool_unlock(pool);
    return dp_free_shared(pool, ptr, stream);
}

DP_INLINE devpool_status free_in(devpool_pool *pool, dp_stream_cache *cache, void *ptr,
                                 devpool_stream stream, bool raw, uint64_t key)
{
    dp_biased_take(&cache->lock);
    dp_entry *entry = *dp_stream_cache_find(cache, (uintptr_t)ptr);
    bool ours = belongs_to(cache, raw, key) && entry && entry->asked;
    if (dp_unlikely(!ours || cache->parked + entry->size > cache->budget)) {
        dp_biased_drop(&cache->lock);
        return ours ? free_past_budget(pool, ptr, stream, cache)
                    : dp_free_shared(pool, ptr, stream);
    }
    dp_tally_free(cache->tallies, entry->asked);
    entry->asked = 0;
    cache->parked += entry->size;
    dp_entry **class = dp_stream_cache_class(cache, entry->size);
    entry->next = *class;
    *class = entry;
    dp_biased_drop(&cache->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status free_raw(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    uint64_t id;
    dp_stream_cache *cache = !dp_bound_chain(&pool->order, stream) && identify(pool, stream, &id)
                                 ? look_up(pool, true, id)
                                 : NULL;
    return cache ? free_in(pool, cache, ptr, stream, true, id) : dp_free_shared(pool, ptr, stream);
}

devpool_status dp_stream_cache_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_stream_cache *cache = look_up(pool, false, (uintptr_t)stream);
    return dp_likely(cache) ? free_in(pool, cache, ptr, stream, false, (uintptr_t)stream)
                            : free_raw(pool, ptr, stream);
}
