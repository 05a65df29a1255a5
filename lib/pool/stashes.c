/* When a pool has stashes, and which streams get one. */
#include "pool/stash.h"
#include <stdlib.h>
#include <string.h>

/* Threads that only take turns, or meet now and then, do not wait this often. */
#define WAITS 32
#define WAIT_WINDOW_US 20000

#define REVIEW_US 200000

/* A stash parks up to this share of the limit, or of the device. */
#define BUDGET_SHARE 128
#define LARGEST_BUDGET DP_GIB
/* Only an event over the device can clear what a raw stream leaves parked, so it gets less. */
#define RAW_SHARE 4

void dp_stashes_note_wait(devpool_pool *pool)
{
    dp_stashes *all = &pool->stashes;
    if (pool->detour || all->suspended || !pool->has_streams || pool->is_host)
        return;
    uint64_t now = dp_now_us();
    if (now - all->since > WAIT_WINDOW_US) {
        all->since = now;
        all->waits = 0;
    }
    if (++all->waits < WAITS)
        return;
    size_t limit = dp_counter_room(pool->cache.counter).limit;
    size_t bytes = limit ? dp_min(limit, pool->device_bytes) : pool->device_bytes;
    all->budget = dp_min(bytes / BUDGET_SHARE, LARGEST_BUDGET);
    all->waits = 0;
    pool->detour |= DP_DETOUR_STASHES;
}

static void list(devpool_pool *pool, dp_stash *stash)
{
    dp_stash_slot *slots = pool->stashes.slots[stash->raw];
    size_t i = dp_stash_slot_of(stash->key);
    while (slots[i].stash)
        i = (i + 1) % DP_STASH_SLOTS;
    atomic_store_explicit(&slots[i].key, stash->key, memory_order_relaxed);
    atomic_store_explicit(&slots[i].stash, stash, memory_order_release);
}

static void list_afresh(devpool_pool *pool)
{
    for (int raw = 0; raw < 2; raw++)
        for (size_t i = 0; i < DP_STASH_SLOTS; i++)
            atomic_store_explicit(&pool->stashes.slots[raw][i].stash, NULL, memory_order_relaxed);
    DP_EACH_STASH (stash, pool)
        if (stash->lane)
            list(pool, stash);
}

static dp_stash *closed_or_new(devpool_pool *pool)
{
    DP_EACH_STASH (stash, pool)
        if (!stash->lane)
            return stash;
    dp_stash *stash = calloc(1, sizeof *stash);
    if (stash) {
        stash->next = pool->stashes.first;
        pool->stashes.first = stash;
    }
    return stash;
}

void dp_stash_open(devpool_pool *pool, dp_lane *lane)
{
    dp_stashes *all = &pool->stashes;
    bool raw = !lane->binds;
    if (raw && (lane->frees < DP_YOUNG_FREES || pool->fences_every_free))
        return;
    if (all->open == DP_MOST_STASHES)
        dp_stashes_review(pool);
    dp_stash *stash =
        dp_stashes_are_on(pool) && all->open < DP_MOST_STASHES ? closed_or_new(pool) : NULL;
    if (!stash)
        return;
    dp_latch_take(&stash->lock);
    stash->lane = lane;
    stash->raw = raw;
    stash->key = raw ? lane->id : (uintptr_t)lane->stream;
    stash->budget = raw ? dp_min(all->budget / RAW_SHARE, pool->most_unfenced) : all->budget;
    stash->reviewed = 0;
    dp_latch_drop(&stash->lock);
    lane->stash = stash;
    lane->holders++;
    all->open++;
    list(pool, stash);
}

static void shut(devpool_pool *pool, dp_stash *stash)
{
    dp_latch_take(&stash->lock);
    dp_stash_empty(pool, stash);
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        dp_tally_add(&pool->tallies[i], &stash->tallies[i]);
    memset(stash->tallies, 0, sizeof stash->tallies);
    stash->lane->stash = NULL;
    stash->lane->holders--;
    stash->lane = NULL;
    dp_latch_drop(&stash->lock);
    pool->stashes.open--;
}

void dp_stash_close(devpool_pool *pool, dp_lane *lane)
{
    if (!lane->stash)
        return;
    shut(pool, lane->stash);
    list_afresh(pool);
}

void dp_stashes_stop(devpool_pool *pool)
{
    if (!dp_stashes_are_on(pool))
        return;
    pool->detour &= ~(unsigned)DP_DETOUR_STASHES;
    DP_EACH_STASH (stash, pool)
        if (stash->lane)
            shut(pool, stash);
    list_afresh(pool);
}

static bool has_been_used(dp_stash *stash)
{
    uint64_t before = stash->reviewed;
    stash->reviewed = 0;
    dp_latch_take(&stash->lock);
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        stash->reviewed += stash->tallies[i].allocations;
    dp_latch_drop(&stash->lock);
    return stash->reviewed != before;
}

void dp_stashes_review(devpool_pool *pool)
{
    dp_stashes *all = &pool->stashes;
    if (!dp_stashes_are_on(pool) || dp_now_us() - all->since < REVIEW_US)
        return;
    all->since = dp_now_us();
    DP_EACH_STASH (stash, pool)
        if (stash->lane && !has_been_used(stash))
            dp_stash_close(pool, stash->lane);
    if (all->open < 2)
        dp_stashes_stop(pool);
}

void dp_stashes_suspend(devpool_pool *pool)
{
    pool->stashes.suspended++;
    dp_stashes_stop(pool);
}

void dp_stashes_resume(devpool_pool *pool)
{
    pool->stashes.suspended--;
}

void dp_stashes_lock(const devpool_pool *pool)
{
    DP_EACH_STASH (stash, pool)
        if (stash->lane)
            dp_latch_take(&stash->lock);
}

void dp_stashes_unlock(const devpool_pool *pool)
{
    DP_EACH_STASH (stash, pool)
        if (stash->lane)
            dp_latch_drop(&stash->lock);
}

void dp_stashes_destroy(devpool_pool *pool)
{
    for (dp_stash *stash = pool->stashes.first, *next; stash; stash = next) {
        next = stash->next;
        free(stash);
    }
}
