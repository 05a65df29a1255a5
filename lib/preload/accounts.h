/* What a program under the shim holds. It has an account on each device: a pool of whole blocks,
 * which keeps the statistics, tags, traces and cache, and takes the pressure steps.
 *
 * Locks, in order: dp_lifetimes; the list of contexts; those of the pools. Nothing that charges an
 * account may hold any of them, since making room comes back here to trim. */
#ifndef DP_PRELOAD_ACCOUNTS_H
#define DP_PRELOAD_ACCOUNTS_H

#include "core/lock.h"
#include "limit/reclaim.h"
#include "pool/pool.h"
#include "preload/hooks.h"

/* No device has this much. */
#define DP_LARGEST_REQUEST ((size_t)1 << 46)
/* In place of a card's number. */
#define DP_ON_HOST (-1)

#define DP_CALLER __builtin_return_address(0)

/* Read while a context or a driver's pool is used that the caller has not named; written while one
 * is destroyed. */
extern pthread_rwlock_t dp_lifetimes;
/* The blocks of all accounts. */
extern dp_span_map dp_account_spans;

/* A CUDA context that the hooks may make current. Records are reused on the same card, and never
 * freed. */
typedef struct dp_cuda_context {
    struct dp_cuda_context *next;
    _Atomic(CUcontext) handle; /* NULL once it is gone */
    _Atomic unsigned long long id;
    int gpu;
    atomic_bool reaches_peers, is_primary;

    /* paged.c */
    _Atomic(devpool_pool *) pages; /* or NULL */
    _Atomic uint64_t peers;        /* the cards that have been given access to its memory */
    _Atomic(struct dp_postponed *) postponed;
} dp_cuda_context;

typedef struct dp_account {
    dp_trimmable trimmable;
    devpool_pool *pool;
    int gpu;
    bool caches;
    atomic_bool crowded; /* the card has little free, so nothing is kept from it */
} dp_account;

/* accounts.c. No lock is held, unless noted. */
/* Opens the account of a card or of DP_ON_HOST, if need be. A failure is logged. */
CUresult dp_account_open(int gpu, dp_account **out);
/* NULL if it has not been opened. Any lock may be held. */
dp_account *dp_account_if_open(int gpu);
/* The card, or DP_ON_HOST, that a location names; the current card if it names neither. */
int dp_gpu_of_location(CUmemLocation location);
/* Charges memory that is no block, by the pressure steps if need be. Sets the last error if not. */
bool dp_account_charge(dp_account *account, size_t bytes, dp_counter **refuser);
/* Before `bytes` more are taken from the driver: empties the cache if the card gets crowded. */
void dp_account_make_way(dp_account *account, size_t bytes);

typedef enum dp_block_kind {
    DP_BLOCK_DEVICE,
    DP_BLOCK_PINNED,
    DP_BLOCK_MANAGED,
    DP_BLOCK_ORDERED,
    /* These have no address, and are given a made-up one. */
    DP_BLOCK_ARRAY,
    DP_BLOCK_PHYSICAL
} dp_block_kind;

/* Where blocks come from that can stand in for each other. Never freed. */
typedef struct dp_origin {
    dp_source source;
    struct dp_origin *next;
    _Atomic(dp_account *) account;
    dp_cuda_context *context; /* whose end frees its blocks, or NULL */
    dp_block_kind kind;
    unsigned flags; /* of pinned or managed memory */
} dp_origin;

/* One of the program's calls that takes memory. */
typedef struct dp_allocation {
    dp_origin *origin;
    size_t asked, size; /* by the program, and of the driver */
    bool is_reusable;
    CUstream stream;
    void *caller;
    /* Calls the driver, and sets `address` if the memory has one. */
    CUresult (*call)(struct dp_allocation *allocation);
    void *arg;

    uintptr_t address;
    CUresult result;
    bool is_made;
    dp_counter *refuser; /* set by `call` if it has taken the pressure steps itself, in vain */
} dp_allocation;

/* blocks.c. No lock is held, unless noted. */
/* Opens the account too. */
CUresult dp_origin_of(int gpu, dp_cuda_context *context, dp_block_kind kind, unsigned flags,
                      dp_origin **out);
/* Fills in a zeroed origin's source. */
void dp_origin_init(dp_origin *origin, dp_block_kind kind);
/* Serves the call from the cache or the driver. `address` is 0 after a failure. */
CUresult dp_allocate(dp_allocation *allocation);
/* Frees a plain or pinned block, or whatever else the driver's function for that kind takes. */
CUresult dp_free(dp_block_kind kind, uintptr_t address);
/* Frees any block through `call`, which may be NULL if the driver has freed it already. */
CUresult dp_free_through(uintptr_t address, CUstream stream, CUresult (*call)(void *arg),
                         void *arg);
/* The context is gone, and its blocks with it. Needs dp_lifetimes, for writing. */
void dp_blocks_forget(const dp_cuda_context *context);

/* contexts.c */
/* The context that owns what this thread allocates, and its card. False if none is current. One
 * that the hooks must not make current, such as a green context, gives `is_own` false and the
 * card's primary context or NULL. No lock is held. */
bool dp_cuda_context_current(dp_cuda_context **context, int *gpu, bool *is_own);
/* NULL unless the stream is a primary context's. A thread may use one with no context current. */
dp_cuda_context *dp_cuda_primary_of_stream(CUstream stream);
dp_cuda_context *dp_cuda_context_of(const devpool_pool *pages);
/* What the pools of pages on a card have cached. */
size_t dp_cuda_contexts_cached(int gpu);
/* The guard's `drain`, for all but the primary contexts. */
bool dp_cuda_contexts_drain(bool (*goes_on)(void *arg), void *arg);
/* Gives `peer` access to the pages of the card's primary context. */
void dp_cuda_contexts_admit(int gpu, int peer);
/* The rest need dp_lifetimes. */
/* Waits for all the work that can reach `owner`'s device memory, or with NULL for all work. False
 * if that fails, or would ruin a capture. */
bool dp_cuda_contexts_wait(const dp_cuda_context *owner);
/* Makes a context current; false if it is gone. dp_cuda_context_leave takes `pushed`. */
bool dp_cuda_context_enter(const dp_cuda_context *context, bool *pushed);
void dp_cuda_context_leave(bool pushed);

/* pointers.c. The program has a handle of the block around an address, or has changed a setting of
 * it. So no later allocation may have the block, and its pages stay. If that failed on pages, and
 * `call` is given, says why. Gives `result`. */
CUresult dp_note_handle(CUresult result, CUdeviceptr address, const char *call);

/* paged.c. No lock is held, unless noted. */
/* `stream` is DEVPOOL_NO_STREAM, or one of a primary context. `address` is 0 after a failure. */
CUresult dp_paged_allocate(dp_cuda_context *context, size_t size, devpool_stream stream,
                           CUdeviceptr *address);
/* NULL unless the address lies in such a pool. */
devpool_pool *dp_paged_pool_around(CUdeviceptr address, dp_cuda_context **owner);
CUresult dp_paged_free(devpool_pool *pool, dp_cuda_context *owner, CUdeviceptr address,
                       devpool_stream stream);
void dp_paged_grant_peers(dp_cuda_context *context);
/* Drops all of a context's blocks. Needs dp_lifetimes, for writing, and the primary context. */
void dp_paged_forget(dp_cuda_context *context);
/* Before a primary context is reset: gives up what the pool keeps there for its next move. The
 * thread is inside the gate. */
void dp_paged_outlast_reset(dp_cuda_context *context);

/* captures.c: the context is gone, and its captures with it. */
void dp_captures_forget(CUcontext context);

/* One of the driver's own pools, which serve stream-ordered allocations and graphs. What it has
 * reserved is charged, in place of its blocks. Records are reused, but never freed. */
typedef struct dp_driver_pool {
    dp_origin origin;
    struct dp_driver_pool *next;
    CUmemoryPool handle; /* NULL for a card's graphs, and once it is destroyed */
    bool of_graphs;
    atomic_bool is_special; /* it can be exported, or is not plain device memory */
    int gpu;
    size_t live; /* with the requests that are under way */
    size_t charged;
} dp_driver_pool;

/* driver_pools.c. No lock is held. */
/* With a NULL handle, that of the card's graphs. `gpu` counts only if the pool is new. NULL
 * without memory. */
dp_driver_pool *dp_driver_pool_of(CUmemoryPool handle, int gpu);
/* Before a request: charges what the pool will need at least. */
bool dp_driver_pool_promise(dp_driver_pool *pool, size_t bytes, dp_counter **refuser);
/* Takes a promise back. The end of a block does that too. */
void dp_driver_pool_return(dp_source *source, size_t bytes);
/* After the request: charges what the driver really reserved, by force if `force`. False if that is
 * refused. */
bool dp_driver_pool_cover(dp_driver_pool *pool, bool force, dp_counter **refuser);
/* Lowers the charges to what is reserved now, and gives how much of that is idle. */
size_t dp_driver_pools_settle(const dp_account *account);
void dp_driver_pools_trim(const dp_account *account, dp_effort effort);
/* The last capture has ended: what it allocated is counted from now on when its graph runs. */
void dp_driver_pools_end_captures(void);

#endif
