/* What a program under the shim holds. It has an account on each device, which the limits trim and
 * the observing layer shows as they do a pool. Every block is a whole allocation of the driver's.
 *
 * Locks, in order: dp_lifetimes; the list of contexts; dp_holdings; limits. dp_holdings guards
 * accounts, blocks and reservoirs, and is never held across a driver call. Nothing that charges an
 * account may hold any of them, since making room comes back here to trim. */
#ifndef DP_PRELOAD_HOLDINGS_H
#define DP_PRELOAD_HOLDINGS_H

#include "core/lock.h"
#include "limit/pressure.h"
#include "observe/subject.h"
#include "preload/hooks.h"
#include <sys/queue.h>

/* No device has this much. */
#define DP_LARGEST_REQUEST ((size_t)1 << 46)
/* In place of a card's number. */
#define DP_ON_HOST (-1)

#define DP_CALLER __builtin_return_address(0)

extern pthread_mutex_t dp_holdings_lock;
/* Read while a context or a driver's pool is used that the caller has not named; written while one
 * is destroyed. */
extern pthread_rwlock_t dp_lifetimes;

/* A CUDA context that the hooks may make current. Records are reused, but never freed. */
typedef struct dp_context {
    struct dp_context *next;
    _Atomic(CUcontext) handle; /* NULL once it is gone */
    _Atomic unsigned long long id;
    int card;
    atomic_bool reaches_peers;
} dp_context;

typedef enum dp_block_kind {
    DP_BLOCK_DEVICE,
    DP_BLOCK_PINNED,
    DP_BLOCK_MANAGED,
    DP_BLOCK_ORDERED,
    /* These have no address. */
    DP_BLOCK_ARRAY,
    DP_BLOCK_PHYSICAL
} dp_block_kind;

typedef struct dp_held {
    uintptr_t key; /* its address, or its handle */
    size_t size;   /* what the driver was asked for */
    size_t asked, charged;
    dp_block_kind kind;
    unsigned flags; /* of pinned memory */
    bool is_live, is_indexed, reusable;
    uintptr_t shown_at; /* in traces and snapshots */
    const dp_site *site;
    struct dp_account *account;
    dp_context *context;            /* whose end frees it, or NULL */
    struct dp_reservoir *reservoir; /* that it is part of, and that is charged in its place */
    struct dp_bin *bin;             /* while it is cached */
    TAILQ_ENTRY(dp_held) in_account;
    LIST_ENTRY(dp_held) in_bin;
} dp_held;

TAILQ_HEAD(dp_held_list, dp_held);

typedef struct dp_account {
    dp_trimmable cache;
    dp_subject subject;
    int card;
    bool caches;
    size_t most_cached;
    atomic_bool observed, over_limit;
    atomic_bool crowded; /* the card has little free, so nothing is kept from it */

    struct dp_held_list live, cached; /* the latter oldest first */
    size_t cached_bytes, peak_in_use;
    devpool_pool_stats stats;
    dp_tag_usage *tags; /* by number */
    size_t tag_count;
} dp_account;

/* accounts.c. No lock is held, unless noted. */
/* Opens the account of a card or of DP_ON_HOST, if need be. A failure is logged. */
CUresult dp_account_open(int card, dp_account **out);
/* NULL if it has not been opened. Any lock may be held. */
dp_account *dp_account_if_open(int card);
/* The card, or DP_ON_HOST, that a location names; the current card if it names neither. */
int dp_card_of_location(CUmemLocation location);
/* Charges, by the pressure steps if need be. Errors: OUT_OF_MEMORY, with the last error set. */
CUresult dp_account_charge(dp_account *account, size_t bytes);
/* Both need dp_holdings. The first notes what has been charged to the counter. */
void dp_account_add(dp_account *account, size_t bytes);
void dp_account_release(dp_account *account, size_t bytes);

/* Whether a call that gave `result` is worth another try. */
bool dp_account_relieve(dp_account *account, CUresult result, size_t bytes, dp_shortage *shortage);
/* Records a request that failed with `result`, and gives that back. */
CUresult dp_account_refuse(dp_account *account, CUresult result, size_t asked, CUstream stream);

/* blocks.c. No lock is held for the first five. */
const dp_site *dp_account_site(dp_account *account, void *caller);
/* Makes a copy of `model` and charges it. dp_held_commit must follow, with what the driver said. */
CUresult dp_held_prepare(const dp_held *model, dp_held **block);
CUresult dp_held_commit(dp_held *block, CUresult result, uintptr_t key, CUstream stream);
/* Before the driver frees a block: takes it out of sight, so that its address can be used again at
 * once. NULL if there is none, or it is not live. dp_held_finish must follow; it takes NULL too. */
dp_held *dp_held_withdraw(dp_block_kind kind, uintptr_t key, CUstream stream);
CUresult dp_held_finish(dp_held *block, CUresult result);
/* The rest need dp_holdings. */
/* The block, live or not, that holds an address; or the array that has a handle. */
dp_held *dp_held_find(dp_block_kind kind, uintptr_t key);
void dp_held_open(dp_held *block, CUstream stream);
void dp_held_close(dp_held *block, CUstream stream);
void dp_held_unindex(dp_held *block);
/* Forgets a block, in any state, whose memory is gone. */
void dp_held_drop(dp_held *block);
bool dp_account_measure(dp_subject *subject, dp_detail detail, dp_view *view);

/* cache.c. No lock is held, unless noted. */
/* The size of the allocations that serve a request. */
size_t dp_cache_round(size_t asked);
/* Makes a cached block like `model` live. 0 if there is none. */
uintptr_t dp_cache_take(const dp_held *model);
/* Frees a plain or pinned block, or whatever else the driver's function for that kind takes. */
CUresult dp_cache_free(dp_block_kind kind, uintptr_t address);
/* Whether `address` lies in a block that the program has freed, and the driver has not. */
bool dp_cache_holds(uintptr_t address);
/* Before `bytes` more are taken from the driver: empties the cache if the card gets crowded. */
void dp_cache_make_way(dp_account *account, size_t bytes);
void dp_cache_trim(dp_account *account, size_t bytes);
/* Needs dp_holdings. */
void dp_cache_unlist(dp_held *block);

/* contexts.c */
/* The context that owns what this thread allocates, and its card. False if none is current. One
 * that the hooks must not make current, such as a green context, gives `is_own` false and the
 * card's primary context or NULL. No lock is held. */
bool dp_context_current(dp_context **context, int *card, bool *is_own);
/* The rest need dp_lifetimes. */
/* Waits for all the work that can reach `owner`'s device memory, or with NULL for all work. False
 * if that fails, or would ruin a capture. */
bool dp_contexts_wait(const dp_context *owner);
/* Makes a context current; false if it is gone. dp_context_leave takes `pushed`. */
bool dp_context_enter(const dp_context *context, bool *pushed);
void dp_context_leave(bool pushed);

/* captures.c: the context is gone, and its captures with it. */
void dp_captures_forget(CUcontext context);

/* One of the driver's own pools, which serve stream-ordered allocations and graphs. What it has
 * reserved is charged. Records are reused, but never freed. */
typedef struct dp_reservoir {
    struct dp_reservoir *next;
    CUmemoryPool handle; /* NULL for a card's graphs, and once it is destroyed */
    bool of_graphs;
    int card;
    size_t live; /* with the requests that are under way */
    size_t charged;
} dp_reservoir;

/* reservoirs.c. No lock is held, unless noted. */
/* With a NULL handle, that of the card's graphs. `card` counts only if the pool is new. NULL
 * without memory. */
dp_reservoir *dp_reservoir_of(CUmemoryPool handle, int card);
/* Before a request: charges what the reservoir will need at least. */
CUresult dp_reservoir_promise(dp_reservoir *reservoir, size_t bytes);
/* Takes a promise back. Needs dp_holdings. */
void dp_reservoir_return(dp_reservoir *reservoir, size_t bytes);
/* After it: charges what the driver really reserved, by force if `force`. False if that is
 * refused. */
bool dp_reservoir_cover(dp_reservoir *reservoir, bool force);
/* Lowers the charges to what is reserved now, and gives how much of that is idle. */
size_t dp_reservoirs_settle(const dp_account *account);
void dp_reservoirs_trim(const dp_account *account, dp_effort effort);
/* The last capture has ended: what it allocated is counted from now on when its graph runs. */
void dp_reservoirs_end_captures(void);

#endif
