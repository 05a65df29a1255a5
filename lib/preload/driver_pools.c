/* The driver's own pools. They grow by whole chunks and shrink when the program synchronises, so
 * their charge follows what they say they have reserved. It never falls below what is live. */
#include "preload/accounts.h"
#include <stdlib.h>

/* Guards their records, and is never held across a driver call. */
static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(dp_driver_pool *) driver_pools;

static bool is_match(const dp_driver_pool *r, CUmemoryPool handle, int gpu)
{
    return handle ? r->handle == handle : r->of_graphs && r->gpu == gpu;
}

dp_driver_pool *dp_driver_pool_of(CUmemoryPool handle, int gpu)
{
    dp_driver_pool *r, *spare = NULL;
    DP_LOCK_UNTIL_END(&pools_lock);
    for (r = driver_pools; r && !is_match(r, handle, gpu); r = r->next)
        if (!r->handle && !r->of_graphs && !r->live && !r->charged)
            spare = r;
    if (!r && !spare && (spare = calloc(1, sizeof *spare))) {
        dp_origin_init(&spare->origin, DP_BLOCK_ORDERED);
        spare->next = driver_pools;
        driver_pools = spare;
    }
    if (!r && (r = spare)) {
        r->handle = handle;
        r->of_graphs = !handle;
        r->is_special = false;
        r->gpu = gpu;
    }
    return r;
}

static dp_driver_pool copy_of(const dp_driver_pool *r)
{
    DP_LOCK_UNTIL_END(&pools_lock);
    return (dp_driver_pool){.handle = r->handle,
                            .of_graphs = r->of_graphs,
                            .gpu = r->gpu,
                            .live = r->live,
                            .charged = r->charged};
}

/* Needs pools_lock. */
static void lower(dp_driver_pool *r, size_t reserved)
{
    size_t surplus = dp_excess(r->charged, dp_max(reserved, r->live));
    r->charged -= surplus;
    if (surplus)
        dp_backing_subtract(dp_pool_backing(dp_account_if_open(r->gpu)->pool), DP_PLACE_DEVICE,
                            surplus);
}

static void raise_by(dp_driver_pool *r, size_t bytes)
{
    DP_LOCK_UNTIL_END(&pools_lock);
    r->charged += bytes;
}

/* Lowers the charge to what is reserved, or gives what is missing from it. The pool must be kept
 * from being destroyed. One that cannot tell is charged what is live. */
static size_t settle(dp_driver_pool *r)
{
    cuuint64_t reserved = 0;
    dp_driver_pool before = copy_of(r);
    CUstreamCaptureMode mode = dp_relax();
    if (before.of_graphs)
        dp_next.DeviceGetGraphMemAttribute(before.gpu, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                           &reserved);
    else if (before.handle)
        dp_next.MemPoolGetAttribute(before.handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    dp_unrelax(mode);
    DP_LOCK_UNTIL_END(&pools_lock);
    if (r->charged <= before.charged) /* else another thread has seen it grow since */
        lower(r, reserved);
    return dp_excess(reserved, r->charged);
}

static void shrink(dp_driver_pool *r)
{
    dp_driver_pool now = copy_of(r);
    CUstreamCaptureMode mode = dp_relax();
    if (now.of_graphs)
        dp_next.DeviceGraphMemTrim(now.gpu);
    else if (now.handle)
        dp_next.MemPoolTrimTo(now.handle, 0);
    dp_unrelax(mode);
}

void dp_driver_pool_return(dp_source *source, size_t bytes)
{
    dp_driver_pool *r = (dp_driver_pool *)source;
    DP_LOCK_UNTIL_END(&pools_lock);
    r->live -= bytes;
    if (!r->handle && !r->of_graphs)
        lower(r, 0);
}

bool dp_driver_pool_promise(dp_driver_pool *r, size_t bytes, dp_counter **refuser)
{
    pthread_mutex_lock(&pools_lock);
    r->live += bytes;
    size_t missing = dp_min(bytes, dp_excess(r->live, r->charged));
    pthread_mutex_unlock(&pools_lock);
    bool fits = !missing || dp_account_charge(dp_account_if_open(r->gpu), missing, refuser);
    if (!fits)
        dp_driver_pool_return(&r->origin.source, bytes);
    else if (missing)
        raise_by(r, missing);
    return fits;
}

bool dp_driver_pool_cover(dp_driver_pool *r, bool force, dp_counter **refuser)
{
    dp_account *account = dp_account_if_open(r->gpu);
    dp_counter *counter = account->trimmable.counter;
    size_t missing = settle(r);
    if (missing && missing > dp_counter_room(counter).room) {
        shrink(r);
        missing = settle(r);
    }
    bool fits = !missing || dp_account_charge(account, missing, refuser);
    if (!fits && force) {
        dp_counter_force(counter, missing);
        dp_backing_add(dp_pool_backing(account->pool), DP_PLACE_DEVICE, missing);
    }
    if (missing && (fits || force))
        raise_by(r, missing);
    return fits;
}

size_t dp_driver_pools_settle(const dp_account *account)
{
    size_t idle = 0;
    pthread_rwlock_rdlock(&dp_lifetimes);
    for (dp_driver_pool *r = driver_pools; r; r = r->next) {
        dp_driver_pool now = copy_of(r);
        if (now.gpu != account->gpu || now.charged <= now.live)
            continue;
        settle(r);
        now = copy_of(r);
        idle += now.of_graphs ? 0 : dp_excess(now.charged, now.live);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
    return idle;
}

/* A pool gives back only what the host has seen freed, hence the wait. */
void dp_driver_pools_trim(const dp_account *account, dp_effort effort)
{
    bool waits = effort == DP_EFFORT_ALL;
    pthread_rwlock_rdlock(&dp_lifetimes);
    for (dp_driver_pool *r = driver_pools; r; r = r->next) {
        dp_driver_pool now = copy_of(r);
        if (now.gpu != account->gpu || now.charged <= now.live)
            continue;
        if (waits)
            dp_cuda_contexts_wait(NULL);
        waits = false;
        shrink(r);
        settle(r);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
}

void dp_driver_pools_end_captures(void)
{
    for (dp_driver_pool *r = driver_pools; r; r = r->next) {
        dp_driver_pool now = copy_of(r);
        if (!now.of_graphs || !now.charged)
            continue;
        dp_wholes_forget(dp_account_if_open(now.gpu)->pool, &r->origin.source, true);
        settle(r);
    }
}

/* An allocation names only its pool, so a pool's place is noted when its handle is given out. */
static CUresult note(CUresult result, const CUmemoryPool *handle, const CUmemLocation *location,
                     bool is_special)
{
    dp_driver_pool *r = result == CUDA_SUCCESS && *handle && dp_hooks_active()
                            ? dp_driver_pool_of(*handle, dp_gpu_of_location(*location))
                            : NULL;
    if (r && is_special)
        r->is_special = true;
    return result;
}

CUresult dp_hook_MemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties)
{
    CUresult result = dp_next.MemPoolCreate(handle, properties);
    return result ? result
                  : note(result, handle, &properties->location,
                         properties->handleTypes ||
                             properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED);
}

CUresult dp_hook_MemPoolSetAccess(CUmemoryPool handle, const CUmemAccessDesc *access, size_t count)
{
    CUresult result = dp_next.MemPoolSetAccess(handle, access, count);
    const dp_driver_pool *r =
        result == CUDA_SUCCESS && dp_hooks_active() && dp_hooks_use_pages()
            ? dp_driver_pool_of(handle, dp_gpu_of_location((CUmemLocation){0}))
            : NULL;
    for (size_t i = 0; r && r->gpu != DP_ON_HOST && i < count; i++)
        if (access[i].flags != CU_MEM_ACCESS_FLAGS_PROT_NONE)
            dp_cuda_contexts_admit(r->gpu, dp_gpu_of_location(access[i].location));
    return result;
}

CUresult dp_hook_DeviceGetMemPool(CUmemoryPool *handle, CUdevice gpu)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu};
    return note(dp_next.DeviceGetMemPool(handle, gpu), handle, &location, false);
}

CUresult dp_hook_DeviceGetDefaultMemPool(CUmemoryPool *handle, CUdevice gpu)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu};
    return note(dp_next.DeviceGetDefaultMemPool(handle, gpu), handle, &location, false);
}

CUresult dp_hook_MemGetMemPool(CUmemoryPool *handle, CUmemLocation *location,
                               CUmemAllocationType type)
{
    return note(dp_next.MemGetMemPool(handle, location, type), handle, location,
                type != CU_MEM_ALLOCATION_TYPE_PINNED);
}

CUresult dp_hook_MemGetDefaultMemPool(CUmemoryPool *handle, CUmemLocation *location,
                                      CUmemAllocationType type)
{
    return note(dp_next.MemGetDefaultMemPool(handle, location, type), handle, location,
                type != CU_MEM_ALLOCATION_TYPE_PINNED);
}

/* Its blocks stay valid until they are freed. */
CUresult dp_hook_MemPoolDestroy(CUmemoryPool handle)
{
    if (!handle || !dp_hooks_active())
        return dp_next.MemPoolDestroy(handle);
    pthread_rwlock_wrlock(&dp_lifetimes);
    /* The handle is forgotten first, since a new pool may have it at once. */
    pthread_mutex_lock(&pools_lock);
    dp_driver_pool *r = driver_pools;
    while (r && r->handle != handle)
        r = r->next;
    if (r) {
        r->handle = NULL;
        r->live++; /* keeps the record from being reused meanwhile */
    }
    pthread_mutex_unlock(&pools_lock);
    CUresult result = dp_next.MemPoolDestroy(handle);
    if (r) {
        pthread_mutex_lock(&pools_lock);
        r->handle = result == CUDA_SUCCESS ? NULL : handle;
        pthread_mutex_unlock(&pools_lock);
        dp_driver_pool_return(&r->origin.source, 1);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}
