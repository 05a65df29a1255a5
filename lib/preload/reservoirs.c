/* The driver's own pools. They grow by whole chunks and shrink when the program synchronises, so
 * their charge follows what they say they have reserved. It never falls below what is live. */
#include "core/error.h"
#include "preload/holdings.h"
#include <stdlib.h>

static _Atomic(dp_reservoir *) reservoirs;

static bool is_match(const dp_reservoir *r, CUmemoryPool handle, int card)
{
    return handle ? r->handle == handle : r->of_graphs && r->card == card;
}

dp_reservoir *dp_reservoir_of(CUmemoryPool handle, int card)
{
    dp_reservoir *r, *spare = NULL;
    pthread_mutex_lock(&dp_holdings_lock);
    for (r = reservoirs; r && !is_match(r, handle, card); r = r->next)
        if (!r->handle && !r->of_graphs && !r->live && !r->charged)
            spare = r;
    if (!r && !spare && (spare = calloc(1, sizeof *spare))) {
        spare->next = reservoirs;
        reservoirs = spare;
    }
    if (!r && (r = spare)) {
        r->handle = handle;
        r->of_graphs = !handle;
        r->card = card;
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    return r;
}

static dp_reservoir copy_of(const dp_reservoir *r)
{
    pthread_mutex_lock(&dp_holdings_lock);
    dp_reservoir copy = *r;
    pthread_mutex_unlock(&dp_holdings_lock);
    return copy;
}

/* Needs dp_holdings. */
static void lower(dp_reservoir *r, size_t reserved)
{
    size_t surplus = dp_excess(r->charged, dp_max(reserved, r->live));
    r->charged -= surplus;
    if (surplus)
        dp_account_release(dp_account_if_open(r->card), surplus);
}

static void raise_by(dp_reservoir *r, size_t bytes)
{
    pthread_mutex_lock(&dp_holdings_lock);
    r->charged += bytes;
    dp_account_add(dp_account_if_open(r->card), bytes);
    pthread_mutex_unlock(&dp_holdings_lock);
}

/* Lowers the charge to what is reserved, or gives what is missing from it. The pool must be kept
 * from being destroyed. One that cannot tell is charged what is live. */
static size_t settle(dp_reservoir *r)
{
    cuuint64_t reserved = 0;
    dp_reservoir before = copy_of(r);
    CUstreamCaptureMode mode = dp_relax();
    if (before.of_graphs)
        dp_next.DeviceGetGraphMemAttribute(before.card, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                           &reserved);
    else if (before.handle)
        dp_next.MemPoolGetAttribute(before.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    dp_unrelax(mode);
    pthread_mutex_lock(&dp_holdings_lock);
    if (r->charged <= before.charged) /* else another thread has seen it grow since */
        lower(r, reserved);
    size_t missing = dp_excess(reserved, r->charged);
    pthread_mutex_unlock(&dp_holdings_lock);
    return missing;
}

static void shrink(dp_reservoir *r)
{
    dp_reservoir now = copy_of(r);
    CUstreamCaptureMode mode = dp_relax();
    if (now.of_graphs)
        dp_next.DeviceGraphMemTrim(now.card);
    else if (now.handle)
        dp_next.MemPoolTrimTo(now.handle, 0);
    dp_unrelax(mode);
}

void dp_reservoir_return(dp_reservoir *r, size_t bytes)
{
    r->live -= bytes;
    if (!r->handle && !r->of_graphs)
        lower(r, 0);
}

CUresult dp_reservoir_promise(dp_reservoir *r, size_t bytes)
{
    dp_account *account = dp_account_if_open(r->card);
    if (bytes > DP_LARGEST_REQUEST)
        return dp_account_charge(account, bytes);
    pthread_mutex_lock(&dp_holdings_lock);
    r->live += bytes;
    size_t missing = dp_min(bytes, dp_excess(r->live, r->charged));
    pthread_mutex_unlock(&dp_holdings_lock);
    CUresult result = missing ? dp_account_charge(account, missing) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS) {
        pthread_mutex_lock(&dp_holdings_lock);
        r->live -= bytes;
        pthread_mutex_unlock(&dp_holdings_lock);
    } else if (missing) {
        raise_by(r, missing);
    }
    return result;
}

bool dp_reservoir_cover(dp_reservoir *r, bool force)
{
    dp_account *account = dp_account_if_open(r->card);
    dp_counter *counter = account->cache.counter, *refuser;
    size_t missing = settle(r);
    if (!missing)
        return true;
    bool fits = dp_counter_charge(counter, missing, missing, &refuser) == missing;
    if (!fits) {
        shrink(r);
        missing = settle(r);
        fits = !missing || dp_account_charge(account, missing) == CUDA_SUCCESS;
    }
    if (!fits && force) {
        dp_counter_force(counter, missing);
        account->over_limit = true;
    }
    if (fits || force)
        raise_by(r, missing);
    return fits;
}

size_t dp_reservoirs_settle(const dp_account *account)
{
    size_t idle = 0;
    pthread_rwlock_rdlock(&dp_lifetimes);
    for (dp_reservoir *r = reservoirs; r; r = r->next) {
        dp_reservoir now = copy_of(r);
        if (now.card != account->card || now.charged <= now.live)
            continue;
        settle(r);
        now = copy_of(r);
        idle += now.of_graphs ? 0 : dp_excess(now.charged, now.live);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
    return idle;
}

/* A pool gives back only what the host has seen freed, hence the wait. */
void dp_reservoirs_trim(const dp_account *account, dp_effort effort)
{
    bool waits = effort == DP_EFFORT_ALL;
    pthread_rwlock_rdlock(&dp_lifetimes);
    for (dp_reservoir *r = reservoirs; r; r = r->next) {
        dp_reservoir now = copy_of(r);
        if (now.card != account->card || now.charged <= now.live)
            continue;
        if (waits)
            dp_contexts_wait(NULL);
        waits = false;
        shrink(r);
        settle(r);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
}

void dp_reservoirs_end_captures(void)
{
    for (dp_reservoir *r = reservoirs; r; r = r->next) {
        pthread_mutex_lock(&dp_holdings_lock);
        dp_account *account = r->of_graphs && r->charged ? dp_account_if_open(r->card) : NULL;
        for (dp_held *block = account ? TAILQ_FIRST(&account->live) : NULL, *next; block;
             block = next) {
            next = TAILQ_NEXT(block, in_account);
            if (block->reservoir == r)
                dp_held_drop(block);
        }
        pthread_mutex_unlock(&dp_holdings_lock);
        if (account)
            settle(r);
    }
}

/* An allocation names only its pool, so a pool's place is noted when its handle is given out. */
static CUresult note(CUresult result, const CUmemoryPool *handle, const CUmemLocation *location)
{
    if (result == CUDA_SUCCESS && *handle && dp_hooks_active())
        dp_reservoir_of(*handle, dp_card_of_location(*location));
    return result;
}

CUresult dp_hook_MemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties)
{
    CUresult result = dp_next.MemPoolCreate(handle, properties);
    return result ? result : note(result, handle, &properties->location);
}

CUresult dp_hook_DeviceGetMemPool(CUmemoryPool *handle, CUdevice card)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = card};
    return note(dp_next.DeviceGetMemPool(handle, card), handle, &location);
}

CUresult dp_hook_DeviceGetDefaultMemPool(CUmemoryPool *handle, CUdevice card)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = card};
    return note(dp_next.DeviceGetDefaultMemPool(handle, card), handle, &location);
}

CUresult dp_hook_MemGetMemPool(CUmemoryPool *handle, CUmemLocation *location,
                               CUmemAllocationType type)
{
    return note(dp_next.MemGetMemPool(handle, location, type), handle, location);
}

CUresult dp_hook_MemGetDefaultMemPool(CUmemoryPool *handle, CUmemLocation *location,
                                      CUmemAllocationType type)
{
    return note(dp_next.MemGetDefaultMemPool(handle, location, type), handle, location);
}

/* Its blocks stay valid until they are freed. */
CUresult dp_hook_MemPoolDestroy(CUmemoryPool handle)
{
    if (!handle || !dp_hooks_active())
        return dp_next.MemPoolDestroy(handle);
    pthread_rwlock_wrlock(&dp_lifetimes);
    /* The handle is forgotten first, since a new pool may have it at once. */
    pthread_mutex_lock(&dp_holdings_lock);
    dp_reservoir *r = reservoirs;
    while (r && r->handle != handle)
        r = r->next;
    if (r) {
        r->handle = NULL;
        r->live++; /* keeps the record from being reused meanwhile */
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    CUresult result = dp_next.MemPoolDestroy(handle);
    pthread_mutex_lock(&dp_holdings_lock);
    if (r) {
        r->handle = result == CUDA_SUCCESS ? NULL : handle;
        dp_reservoir_return(r, 1);
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}
