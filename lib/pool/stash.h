/* Stashes: a cache of blocks for each stream, under a lock of its own. A pool has them only while
 * threads contend for its lock.
 *
 * To the rest of the pool a stashed block is simply live, at its full size, and has DP_STASHED.
 * Only its stash knows whether the program has it or has freed it, which is called parked. Whoever
 * meets the flag recalls the block first. A parked block was freed on the stash's stream, and is
 * either reused there or freed on that stream's lane as if just now, which is never too early.
 *
 * A stash's lock comes after the pool's. Which blocks it has, and whose it is, change only under
 * both. Unless a comment says otherwise, a function here needs the pool's lock, and keeps it. */
#ifndef DP_POOL_STASH_H
#define DP_POOL_STASH_H

#include "pool/hot.h"

#define DP_STASH_ENTRIES 1024
#define DP_STASH_CHAIN_BITS 11
/* A stash has no block larger than this share of its budget. */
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

/* It lasts as long as the pool, so it can be locked first, and checked to be the right one then. */
struct dp_stash {
    char apart[DP_APART];
    dp_latch lock;
    dp_lane *lane; /* NULL while it is closed */
    uint64_t key;  /* a raw stream's id, or a bound one's handle */
    bool raw;
    size_t parked, budget;
    dp_stash *next;
    uint64_t reviewed; /* its allocations at the last review */
    size_t used;       /* the entries from here on are spare too */
    dp_entry *spare;
    dp_tally tallies[DEVPOOL_BUCKET_COUNT]; /* add to the pool's, and may wrap around */
    dp_entry *classes[DP_CLASSES];
    dp_entry *by_address[1 << DP_STASH_CHAIN_BITS];
    dp_entry entries[DP_STASH_ENTRIES];
};

DP_INLINE dp_entry **dp_stash_class(dp_stash *stash, size_t size)
{
    return &stash->classes[dp_bucket_of(size) >> DP_CLASS_SHIFT];
}

/* Where the entry for `address` is linked. That link is NULL if there is none. */
DP_INLINE dp_entry **dp_stash_find(dp_stash *stash, uintptr_t address)
{
    dp_entry **link = &stash->by_address[address * DP_GOLDEN_RATIO >> (64 - DP_STASH_CHAIN_BITS)];
    while (*link && dp_unlikely((*link)->start != address))
        link = &(*link)->next_by_address;
    return link;
}

DP_INLINE size_t dp_stash_slot_of(uint64_t key)
{
    return key * DP_GOLDEN_RATIO >> (64 - DP_STASH_SLOT_BITS);
}

static inline bool dp_stashes_are_on(const devpool_pool *pool)
{
    return pool->detour & DP_DETOUR_STASHES;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `stash` is being declared */
#define DP_EACH_STASH(stash, pool)                                                                 \
    for (dp_stash *stash = (pool)->stashes.first; stash; (stash) = stash->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* stash.c */
/* The fast path while stashes are on. No lock is held, and the arguments have been checked. */
devpool_status dp_stash_alloc(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr);
devpool_status dp_stash_free(devpool_pool *pool, void *ptr, devpool_stream stream);
/* Makes an ordinary block of one with DP_STASHED. False if it was parked, and so is now free. */
bool dp_stash_recall(devpool_pool *pool, dp_range *block);
/* Recalls every block. Needs the stash's lock too. */
void dp_stash_empty(devpool_pool *pool, dp_stash *stash);

/* stashes.c */
/* An allocation had to wait for the pool's lock. Enough of that turns stashes on. */
void dp_stashes_note_wait(devpool_pool *pool);
/* Gives the lane a stash, if it may have one. Closing does nothing if it has none. */
void dp_stash_open(devpool_pool *pool, dp_lane *lane);
void dp_stash_close(devpool_pool *pool, dp_lane *lane);
/* Now and then closes those that have fallen silent, and all if only one is left. */
void dp_stashes_review(devpool_pool *pool);
/* Closes all and turns them off. After suspending, they stay off until resumed. */
void dp_stashes_stop(devpool_pool *pool);
void dp_stashes_suspend(devpool_pool *pool);
void dp_stashes_resume(devpool_pool *pool);
/* The locks of all that are open. */
void dp_stashes_lock(const devpool_pool *pool);
void dp_stashes_unlock(const devpool_pool *pool);
void dp_stashes_destroy(devpool_pool *pool);

#endif
