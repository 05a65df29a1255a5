/* Stream caches: blocks that a stream has freed, under a lock of its own. A pool has them only
 * while threads contend for its lock.
 *
 * To the rest of the pool a block in a cache is simply live, at its full size, with the flag
 * DP_IN_STREAM_CACHE. Only the cache knows whether the program has the block or has freed it, which
 * is called parked. Whoever meets the flag recalls the block first. A parked block is either reused
 * on its stream, or freed on that stream's lane as if just now, which is never too early.
 *
 * A cache's lock comes after the pool's. Which blocks it has, and whose it is, change only under
 * both. Unless a comment says otherwise, a function here needs the pool's lock, and keeps it. */
#ifndef DP_POOL_CACHE_CACHE_H
#define DP_POOL_CACHE_CACHE_H

#include "pool/order/order.h"

/* Fields with this many bytes between them share no cache line, nor a pair that is fetched as one.
 */
#define DP_APART 128

/* The blocks of one power of two. */
typedef struct dp_tally {
    uint64_t allocations, frees, live_bytes;
} dp_tally;

DP_INLINE void dp_tally_allocation(dp_tally *tallies, size_t asked)
{
    tallies[dp_log2(asked)].allocations++;
    tallies[dp_log2(asked)].live_bytes += asked;
}

DP_INLINE void dp_tally_free(dp_tally *tallies, size_t asked)
{
    tallies[dp_log2(asked)].frees++;
    tallies[dp_log2(asked)].live_bytes -= asked;
}

static inline void dp_tally_add(dp_tally *sum, const dp_tally *more)
{
    sum->allocations += more->allocations;
    sum->frees += more->frees;
    sum->live_bytes += more->live_bytes;
}

#define DP_STREAM_CACHE_SLOT_BITS 7
#define DP_STREAM_CACHE_SLOTS (1u << DP_STREAM_CACHE_SLOT_BITS)
#define DP_MOST_STREAM_CACHES (DP_STREAM_CACHE_SLOTS / 2)
#define DP_STREAM_CACHE_ENTRIES 1024
#define DP_STREAM_CACHE_CHAIN_BITS 11
/* A cache has no block larger than this share of its budget. */
#define DP_LARGEST_SHARE 4

/* Four to each power of two, so a block is less than a quarter larger than the request. */
#define DP_CLASS_SHIFT (DP_COLUMN_BITS - 2)
#define DP_CLASSES (DP_LAST_RESORT >> DP_CLASS_SHIFT)

/* A copy of what the fast path needs: range records of several threads share cache lines. */
typedef struct dp_entry {
    uintptr_t start;
    size_t size;
    size_t asked;          /* 0 while it is parked */
    struct dp_entry *next; /* among the parked of its class, or the spare */
    struct dp_entry *next_by_address;
    dp_range *block; /* NULL if the entry is spare */
} dp_entry;

typedef struct dp_stream_cache dp_stream_cache;

/* It lasts as long as the pool, so it can be locked first, and checked to be the right one then. */
struct dp_stream_cache {
    char apart[DP_APART];
    dp_biased_lock lock;
    dp_lane *lane; /* NULL while it is closed */
    uint64_t key;  /* a raw stream's id, or a bound one's handle */
    bool raw;
    size_t parked, budget;
    dp_stream_cache *next;
    uint64_t reviewed; /* its allocations at the last review */
    size_t used;       /* the entries from here on are spare too */
    dp_entry *spare;
    dp_tally tallies[DEVPOOL_BUCKET_COUNT]; /* add to the pool's, and may wrap around */
    dp_entry *classes[DP_CLASSES];
    dp_entry *by_address[1 << DP_STREAM_CACHE_CHAIN_BITS];
    dp_entry entries[DP_STREAM_CACHE_ENTRIES];
};

typedef struct dp_stream_cache_slot {
    _Atomic uint64_t key;
    _Atomic(dp_stream_cache *) cache;
} dp_stream_cache_slot;

typedef struct dp_stream_caches {
    dp_stream_cache_slot
        slots[2][DP_STREAM_CACHE_SLOTS]; /* of bound and of raw streams; read without a lock */
    dp_stream_cache *first;              /* open or closed */
    size_t budget;
    unsigned open, suspended;
    unsigned waits; /* for the pool's lock */
    uint64_t since; /* the time when they began to be counted, or of the last review */
} dp_stream_caches;

DP_INLINE dp_entry **dp_stream_cache_class(dp_stream_cache *cache, size_t size)
{
    return &cache->classes[dp_bucket_of(size) >> DP_CLASS_SHIFT];
}

/* Where the entry for `address` is linked. That link is NULL if there is none. */
DP_INLINE dp_entry **dp_stream_cache_find(dp_stream_cache *cache, uintptr_t address)
{
    dp_entry **link =
        &cache->by_address[address * DP_GOLDEN_RATIO >> (64 - DP_STREAM_CACHE_CHAIN_BITS)];
    while (*link && dp_unlikely((*link)->start != address))
        link = &(*link)->next_by_address;
    return link;
}

DP_INLINE size_t dp_stream_cache_slot_of(uint64_t key)
{
    return key * DP_GOLDEN_RATIO >> (64 - DP_STREAM_CACHE_SLOT_BITS);
}

#define dp_stream_caches_are_on(pool) (((pool)->detour & DP_DETOUR_STREAM_CACHES) != 0)

/* NOLINTBEGIN(bugprone-macro-parentheses): `cache` is being declared */
#define DP_EACH_STREAM_CACHE(cache, pool)                                                          \
    for (dp_stream_cache *cache = (pool)->caches.first; cache; (cache) = cache->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* cache.c */
/* The fast path while caches are on. No lock is held, and the arguments have been checked. */
devpool_status dp_stream_cache_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                     void **ptr);
devpool_status dp_stream_cache_free(devpool_pool *pool, void *ptr, devpool_stream stream);
/* Makes an ordinary block of one with DP_IN_STREAM_CACHE. False if it was parked, and so is now
 * free. */
bool dp_stream_cache_recall(devpool_pool *pool, dp_range *block);
/* Recalls every block. Needs the cache's lock too. */
void dp_stream_cache_empty(devpool_pool *pool, dp_stream_cache *cache);

/* caches.c */
/* An allocation had to wait for the pool's lock. Enough of that turns caches on. */
void dp_stream_caches_note_wait(devpool_pool *pool);
/* Gives the lane a cache, if it may have one. Closing does nothing if it has none. */
void dp_stream_cache_open(devpool_pool *pool, dp_lane *lane);
void dp_stream_cache_close(devpool_pool *pool, dp_lane *lane);
/* Closes all if the pool cannot grow by `size`. Now and then also closes those that have fallen
 * silent, and all if only one is left. */
void dp_stream_caches_review(devpool_pool *pool, size_t size);
/* Closes all and turns them off. After suspending, they stay off until resumed. */
void dp_stream_caches_stop(devpool_pool *pool);
void dp_stream_caches_suspend(devpool_pool *pool);
void dp_stream_caches_resume(devpool_pool *pool);
/* The locks of all that are open. */
void dp_stream_caches_lock(const devpool_pool *pool);
void dp_stream_caches_unlock(const devpool_pool *pool);
void dp_stream_caches_destroy(devpool_pool *pool);

#endif
