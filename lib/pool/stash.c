/* Allocating and freeing through a stash, and moving blocks between it and the pool. */
#include "pool/stash.h"
#include <string.h>

/* Needs no lock, and so may miss a stash, or give one that is another stream's by now. */
DP_INLINE dp_stash *look_up(devpool_pool *pool, bool raw, uint64_t key)
{
    for (size_t i = dp_stash_slot_of(key);; i = (i + 1) % DP_STASH_SLOTS) {
        const dp_stash_slot *slot = &pool->stashes.slots[raw][i];
        dp_stash *stash = atomic_load_explicit(&slot->stash, memory_order_acquire);
        if (dp_likely(atomic_load_explicit(&slot->key, memory_order_relaxed) == key) || !stash)
            return stash;
    }
}

DP_INLINE bool belongs_to(const dp_stash *stash, bool raw, uint64_t key)
{
    return stash->lane && stash->key == key && stash->raw == raw;
}

/* Takes an entry that is on no class's list out of the stash. True if the program has its block. */
static bool give_back(devpool_pool *pool, dp_stash *stash, dp_entry *entry)
{
    dp_range *block = entry->block;
    dp_lane *lane = stash->lane;
    *dp_stash_find(stash, entry->start) = entry->next_by_address;
    entry->block = NULL;
    entry->next = stash->spare;
    stash->spare = entry;
    block->flags = 0;
    pool->live -= entry->size - entry->asked;
    if (entry->asked) {
        block->asked = entry->asked;
        return true;
    }
    *dp_index_find(pool, block->start) = block->next;
    pool->live_blocks--;
    stash->parked -= entry->size;
    size_t unfenced = dp_range_free_on(pool, lane, block);
    if (stash->raw) {
        lane->unfenced += unfenced;
        lane->balance -= (int64_t)entry->size;
        lane->due |= lane->unfenced > stash->budget;
    }
    return false;
}

bool dp_stash_recall(devpool_pool *pool, dp_range *block)
{
    dp_stash *stash = block->stash;
    dp_latch_take(&stash->lock);
    dp_entry *entry = *dp_stash_find(stash, block->start);
    if (!entry->asked) {
        dp_entry **link = dp_stash_class(stash, entry->size);
        while (*link != entry)
            link = &(*link)->next;
        *link = entry->next;
    }
    bool live = give_back(pool, stash, entry);
    dp_latch_drop(&stash->lock);
    return live;
}

void dp_stash_empty(devpool_pool *pool, dp_stash *stash)
{
    for (dp_entry *entry = stash->entries; entry < stash->entries + stash->used; entry++)
        if (entry->block)
            give_back(pool, stash, entry);
    memset(stash->classes, 0, sizeof stash->classes);
    stash->used = 0;
    stash->spare = NULL;
    stash->lane->due |= stash->raw && stash->lane->newest > stash->lane->fenced;
}

DP_INLINE void hand_out(dp_stash *stash, dp_entry *entry, size_t asked, void **ptr)
{
    dp_tally *tally = &stash->tallies[dp_log2(asked)];
    tally->allocations++;
    tally->live_bytes += asked;
    entry->asked = asked;
    *ptr = (void *)entry->start;
}

/* A new block for the stash, from what its stream has at hand. Needs both locks. */
static dp_entry *adopt(devpool_pool *pool, dp_stash *stash, size_t size)
{
    dp_lane *lane = stash->lane;
    dp_entry **class = dp_stash_class(stash, size), *entry = *class;
    /* The new one replaces one that is too small, so a class soon suits all its requests. */
    if (entry) {
        *class = entry->next;
        give_back(pool, stash, entry);
    }
    if (!stash->spare && stash->used == DP_STASH_ENTRIES)
        dp_stash_empty(pool, stash);
    dp_range *range = stash->raw && lane->due ? NULL : dp_lane_find(pool, lane, size);
    if (!range)
        return NULL;
    if (stash->raw)
        dp_lane_note_reuse(lane, range, size);
    dp_range *block = dp_range_carve(pool, range, size);
    dp_block_enter(pool, block, size, lane->id);
    block->flags = DP_STASHED;
    block->stash = stash;

    entry = stash->spare ? stash->spare : &stash->entries[stash->used++];
    stash->spare = stash->spare ? entry->next : NULL;
    *entry = (dp_entry){.start = block->start, .size = size, .block = block};
    *dp_stash_find(stash, entry->start) = entry;
    return entry;
}

static DP_NOINLINE devpool_status alloc_anew(devpool_pool *pool, size_t asked,
                                             devpool_stream stream, void **ptr, bool raw,
                                             uint64_t key)
{
    dp_entry *entry = NULL;
    size_t size = dp_round_up(asked, pool->alignment);
    dp_latch_take(&pool->lock);
    dp_lane *lane = raw ? dp_lane_by_id(pool, DP_LANE_STREAM, key) : dp_lane_if_bound(pool, stream);
    if (lane && !lane->stash)
        dp_stash_open(pool, lane);
    dp_stash *stash = lane ? lane->stash : NULL;
    if (stash && size <= stash->budget / DP_LARGEST_SHARE) {
        dp_latch_take(&stash->lock);
        if ((entry = adopt(pool, stash, size)))
            hand_out(stash, entry, asked, ptr);
        dp_latch_drop(&stash->lock);
    }
    dp_latch_drop(&pool->lock);
    return entry ? DEVPOOL_OK : dp_alloc_shared(pool, asked, stream, ptr);
}

DP_INLINE devpool_status alloc_in(devpool_pool *pool, dp_stash *stash, size_t asked,
                                  devpool_stream stream, void **ptr, bool raw, uint64_t key)
{
    size_t size = dp_round_up(asked, pool->alignment);
    dp_latch_take(&stash->lock);
    dp_entry **class = dp_stash_class(stash, size), *entry = *class;
    if (dp_likely(belongs_to(stash, raw, key) && entry && entry->size >= size)) {
        *class = entry->next;
        stash->parked -= entry->size;
        hand_out(stash, entry, asked, ptr);
        dp_latch_drop(&stash->lock);
        return DEVPOOL_OK;
    }
    bool too_large = size > stash->budget / DP_LARGEST_SHARE;
    dp_latch_drop(&stash->lock);
    return too_large ? dp_alloc_shared(pool, asked, stream, ptr)
                     : alloc_anew(pool, asked, stream, ptr, raw, key);
}

/* False for what has no raw stream's lane, and for a stream that is capturing. */
static bool identify(const devpool_pool *pool, devpool_stream stream, uint64_t *id)
{
    const dp_device *device = pool->device;
    uint64_t capture;
    return !dp_stream_is_none(stream) && !(stream == DEVPOOL_STREAM_LEGACY && pool->legacy) &&
           device->context.stream_identify(device->state, stream, id, &capture) == DEVPOOL_OK &&
           !capture;
}

static DP_NOINLINE devpool_status alloc_raw(devpool_pool *pool, size_t size, devpool_stream stream,
                                            void **ptr)
{
    uint64_t id;
    if (dp_bound_chain(pool, stream))
        return alloc_anew(pool, size, stream, ptr, false, 0);
    if (!identify(pool, stream, &id))
        return dp_alloc_shared(pool, size, stream, ptr);
    dp_stash *stash = look_up(pool, true, id);
    return stash ? alloc_in(pool, stash, size, stream, ptr, true, id)
                 : alloc_anew(pool, size, stream, ptr, true, id);
}

devpool_status dp_stash_alloc(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr)
{
    dp_stash *stash = look_up(pool, false, (uintptr_t)stream);
    return dp_likely(stash) ? alloc_in(pool, stash, size, stream, ptr, false, (uintptr_t)stream)
                            : alloc_raw(pool, size, stream, ptr);
}

/* Everything goes, so that sizes which the stream no longer asks for do not fill the budget. */
static DP_NOINLINE devpool_status free_past_budget(devpool_pool *pool, void *ptr,
                                                   devpool_stream stream, dp_stash *stash)
{
    dp_latch_take(&pool->lock);
    dp_latch_take(&stash->lock);
    if (stash->lane)
        dp_stash_empty(pool, stash);
    dp_latch_drop(&stash->lock);
    dp_latch_drop(&pool->lock);
    return dp_free_shared(pool, ptr, stream);
}

DP_INLINE devpool_status free_in(devpool_pool *pool, dp_stash *stash, void *ptr,
                                 devpool_stream stream, bool raw, uint64_t key)
{
    dp_latch_take(&stash->lock);
    dp_entry *entry = *dp_stash_find(stash, (uintptr_t)ptr);
    bool ours = belongs_to(stash, raw, key) && entry && entry->asked;
    if (dp_unlikely(!ours || stash->parked + entry->size > stash->budget)) {
        dp_latch_drop(&stash->lock);
        return ours ? free_past_budget(pool, ptr, stream, stash)
                    : dp_free_shared(pool, ptr, stream);
    }
    dp_tally *tally = &stash->tallies[dp_log2(entry->asked)];
    tally->frees++;
    tally->live_bytes -= entry->asked;
    entry->asked = 0;
    stash->parked += entry->size;
    dp_entry **class = dp_stash_class(stash, entry->size);
    entry->next = *class;
    *class = entry;
    dp_latch_drop(&stash->lock);
    return DEVPOOL_OK;
}

static DP_NOINLINE devpool_status free_raw(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    uint64_t id;
    dp_stash *stash = !dp_bound_chain(pool, stream) && identify(pool, stream, &id)
                          ? look_up(pool, true, id)
                          : NULL;
    return stash ? free_in(pool, stash, ptr, stream, true, id) : dp_free_shared(pool, ptr, stream);
}

devpool_status dp_stash_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_stash *stash = look_up(pool, false, (uintptr_t)stream);
    return dp_likely(stash) ? free_in(pool, stash, ptr, stream, false, (uintptr_t)stream)
                            : free_raw(pool, ptr, stream);
}
