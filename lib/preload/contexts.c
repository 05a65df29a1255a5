/* CUDA contexts: which one owns a block, waiting for them, and what their end takes with it.
 *
 * Primary contexts and those from cuCtxCreate have records, since their ends are seen. */
#include "ctx/runtime/capture.h"
#include "preload/physical.h"
#include <stdlib.h>

/* What a context is likely to need, for making room when the driver refuses one. */
#define CONTEXT_BYTES DP_GIB

/* Guards the making of records, and the two arrays. Records are read without it. */
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(dp_cuda_context *) contexts;
static dp_cuda_context *primaries[DP_MAX_GPUS];
/* Only retaining tells a primary context's handle. The reference is given up as soon as the program
 * gives one up, so the context never outlasts the program's use of it. */
static bool retained[DP_MAX_GPUS];

static dp_cuda_context *find(CUcontext handle)
{
    dp_cuda_context *context = contexts;
    while (context && context->handle != handle)
        context = context->next;
    return context;
}

/* Needs contexts_lock. NULL without memory. */
static dp_cuda_context *add(CUcontext handle, int gpu, bool is_primary)
{
    dp_cuda_context *context = contexts;
    while (context && (context->handle || context->gpu != gpu))
        context = context->next;
    if (!context && (context = calloc(1, sizeof *context))) {
        context->gpu = gpu;
        context->next = contexts;
        contexts = context;
    }
    if (context) {
        context->is_primary = is_primary;
        context->id = 0;
        context->peers = 0;
        context->reaches_peers = false;
        context->handle = handle;
    }
    return context;
}

/* NULL if the card has no primary context now. */
static dp_cuda_context *primary_of(int gpu)
{
    CUcontext handle;
    DP_LOCK_UNTIL_END(&contexts_lock);
    if (!primaries[gpu] && dp_cuda_table.gpu_active(gpu) &&
        dp_cu.DevicePrimaryCtxRetain(&handle, gpu) == CUDA_SUCCESS) {
        if (retained[gpu])
            dp_next.DevicePrimaryCtxRelease_v2(gpu);
        retained[gpu] = true;
        primaries[gpu] = add(handle, gpu, true);
    }
    return primaries[gpu];
}

/* Needs dp_lifetimes, for writing. */
static void forget(dp_cuda_context *context)
{
    if (!context)
        return;
    dp_captures_forget(context->handle);
    dp_blocks_forget(context);
    dp_paged_forget(context);
    DP_LOCK_UNTIL_END(&contexts_lock);
    if (primaries[context->gpu] == context)
        primaries[context->gpu] = NULL;
    context->handle = NULL;
}

/* A context can be reset by a path that no hook sees. Its handle then stays, but its id changes. */
static bool is_stale(dp_cuda_context *context, CUcontext handle)
{
    unsigned long long id, known = 0;
    if (dp_captures_announced || dp_next.CtxGetId(handle, &id) != CUDA_SUCCESS)
        return false;
    if (dp_likely(context->id == id + 1) ||
        atomic_compare_exchange_strong(&context->id, &known, id + 1))
        return false;
    pthread_rwlock_wrlock(&dp_lifetimes);
    if (context->handle == handle && context->id && context->id != id + 1)
        forget(context);
    pthread_rwlock_unlock(&dp_lifetimes);
    return true;
}

bool dp_cuda_context_current(dp_cuda_context **context, int *gpu, bool *is_own)
{
    CUcontext handle;
    if (dp_cu.CtxGetCurrent(&handle) != CUDA_SUCCESS || !handle)
        return false;
    while ((*context = find(handle)) && is_stale(*context, handle))
        continue;
    if (dp_likely(*context)) {
        *gpu = (*context)->gpu;
        return *is_own = true;
    }
    if (dp_cu.CtxGetDevice(gpu) != CUDA_SUCCESS || *gpu >= dp_hooks_gpus())
        return false;
    *context = primary_of(*gpu);
    *is_own = *context && (*context)->handle == handle && !is_stale(*context, handle);
    return true;
}

/* A capturing stream must not be asked for its context. */
dp_cuda_context *dp_cuda_primary_of_stream(CUstream stream)
{
    CUstreamCaptureStatus capture;
    CUcontext handle;
    dp_cuda_context *context;
    bool is_own = false;
    int gpu;
    bool pushed = !dp_stream_is_default(stream) &&
                  dp_cu.StreamIsCapturing(stream, &capture) == CUDA_SUCCESS && !capture &&
                  dp_cu.StreamGetCtx(stream, &handle) == CUDA_SUCCESS &&
                  dp_cu.CtxPushCurrent(handle) == CUDA_SUCCESS;
    bool found = dp_cuda_context_current(&context, &gpu, &is_own);
    dp_cuda_context_leave(pushed);
    return found && is_own && context->is_primary ? context : NULL;
}

dp_cuda_context *dp_cuda_context_of(const devpool_pool *pages)
{
    dp_cuda_context *context = contexts;
    while (context && context->pages != pages)
        context = context->next;
    return context;
}

size_t dp_cuda_contexts_cached(int gpu)
{
    size_t bytes = 0;
    for (const dp_cuda_context *context = contexts; context; context = context->next) {
        devpool_pool_stats stats = {.struct_size = sizeof stats};
        if (context->gpu == gpu && context->pages)
            devpool_pool_get_stats(context->pages, &stats);
        bytes += stats.free_bytes - stats.stranded_bytes;
    }
    return bytes;
}

bool dp_cuda_context_enter(const dp_cuda_context *context, bool *pushed)
{
    CUcontext handle = context->handle, current;
    if (!handle || dp_cu.CtxGetCurrent(&current) != CUDA_SUCCESS)
        return false;
    *pushed = current != handle;
    return !*pushed || dp_cu.CtxPushCurrent(handle) == CUDA_SUCCESS;
}

void dp_cuda_context_leave(bool pushed)
{
    CUcontext popped;
    if (pushed)
        dp_cu.CtxPopCurrent(&popped);
}

static bool wait_for(const dp_cuda_context *context)
{
    bool pushed;
    if (!dp_cuda_context_enter(context, &pushed))
        return false;
    CUresult result = dp_cu.CtxSynchronize();
    dp_cuda_context_leave(pushed);
    return result == CUDA_SUCCESS;
}

bool dp_cuda_contexts_wait(const dp_cuda_context *owner)
{
    for (int gpu = 0; !owner && gpu < dp_hooks_gpus(); gpu++)
        primary_of(gpu);
    if (!dp_capture_suspend())
        return false;
    bool waited = true;
    for (const dp_cuda_context *context = contexts; context && waited; context = context->next)
        if (context == owner || (context->handle && (!owner || context->reaches_peers)))
            waited = wait_for(context);
    dp_capture_resume();
    return waited;
}

static bool drain(const dp_cuda_context *context, bool (*goes_on)(void *arg), void *arg)
{
    void *event;
    bool pushed, done = false;
    if (!dp_cuda_context_enter(context, &pushed))
        return !context->handle;
    if (dp_cuda_table.event_create(&event) == DEVPOOL_OK) {
        if (dp_cuda_table.event_record_all(event) == DEVPOOL_OK)
            while (dp_cuda_table.event_query(event, &done) == DEVPOOL_OK && !done && goes_on(arg))
                continue;
        dp_cuda_table.event_destroy(event);
    }
    dp_cuda_context_leave(pushed);
    return done;
}

/* The gate is closed, so no context can end meanwhile. */
bool dp_cuda_contexts_drain(bool (*goes_on)(void *arg), void *arg)
{
    const dp_cuda_context *context = contexts;
    while (context && (context->is_primary || drain(context, goes_on, arg)))
        context = context->next;
    return !context;
}

/* Pages do not obey CUDA's peer access, so they are given their own. */
static void admit(dp_cuda_context *owner, int peer)
{
    if (!owner || peer == owner->gpu || peer < 0 || peer >= dp_hooks_gpus())
        return;
    owner->peers |= (uint64_t)1 << peer;
    dp_paged_grant_peers(owner);
}

void dp_cuda_contexts_admit(int gpu, int peer)
{
    admit(primary_of(gpu), peer);
}

CUresult dp_hook_CtxEnablePeerAccess(CUcontext peer, unsigned flags)
{
    dp_cuda_context *context = NULL;
    int gpu;
    bool is_own;
    if (dp_hooks_active() && dp_cuda_context_current(&context, &gpu, &is_own) && context)
        context->reaches_peers = true;
    CUresult result = dp_next.CtxEnablePeerAccess(peer, flags);
    if (result == CUDA_SUCCESS && context && dp_hooks_use_pages()) {
        for (int other = 0; other < dp_hooks_gpus(); other++)
            primary_of(other);
        admit(find(peer), gpu);
    }
    return result;
}

/* Whether to try again. */
static bool note_creation(CUresult result, const CUcontext *handle, CUdevice gpu)
{
    if (!dp_hooks_active() || gpu < 0 || gpu >= dp_hooks_gpus())
        return false;
    if (result == CUDA_SUCCESS) {
        pthread_rwlock_wrlock(&dp_lifetimes);
        forget(find(*handle));
        pthread_mutex_lock(&contexts_lock);
        add(*handle, gpu, false);
        pthread_mutex_unlock(&contexts_lock);
        pthread_rwlock_unlock(&dp_lifetimes);
    }
    const dp_account *account = dp_account_if_open(gpu);
    return result == CUDA_ERROR_OUT_OF_MEMORY &&
           ((account &&
             dp_trim_caches(account->trimmable.counter, NULL, CONTEXT_BYTES, DP_EFFORT_WAIT)) ||
            dp_make_way_on(gpu));
}

#define CREATE(call)                                                                               \
    CUresult result;                                                                               \
    do                                                                                             \
        result = (call);                                                                           \
    while (note_creation(result, handle, gpu));                                                    \
    return result

CUresult dp_hook_CtxCreate_v2(CUcontext *handle, unsigned flags, CUdevice gpu)
{
    CREATE(dp_next.CtxCreate_v2(handle, flags, gpu));
}

CUresult dp_hook_CtxCreate_v3(CUcontext *handle, void *affinities, int count, unsigned flags,
                              CUdevice gpu)
{
    CREATE(dp_next.CtxCreate_v3(handle, affinities, count, flags, gpu));
}

CUresult dp_hook_CtxCreate_v4(CUcontext *handle, void *parameters, unsigned flags, CUdevice gpu)
{
    CREATE(dp_next.CtxCreate_v4(handle, parameters, flags, gpu));
}

/* Detaching ends a context only with its last user, and leaves the thread without it if so. */
static CUresult destroy(CUresult (*call)(CUcontext), CUcontext handle, bool may_survive)
{
    CUcontext current = NULL;
    if (!handle || !dp_hooks_active())
        return call(handle);
    pthread_rwlock_wrlock(&dp_lifetimes);
    CUresult result = call(handle);
    if (may_survive)
        dp_cu.CtxGetCurrent(&current);
    if (result == CUDA_SUCCESS && current != handle)
        forget(find(handle));
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}

CUresult dp_hook_CtxDestroy(CUcontext handle)
{
    return destroy(dp_next.CtxDestroy, handle, false);
}

CUresult dp_hook_CtxDestroy_v2(CUcontext handle)
{
    return destroy(dp_next.CtxDestroy_v2, handle, false);
}

CUresult dp_hook_CtxDetach(CUcontext handle)
{
    return destroy(dp_next.CtxDetach, handle, true);
}

static void let_go(int gpu)
{
    DP_LOCK_UNTIL_END(&contexts_lock);
    if (retained[gpu])
        dp_next.DevicePrimaryCtxRelease_v2(gpu);
    retained[gpu] = false;
}

/* Pages would outlast the reset, but the events of their pool would not. Nor would the streams and
 * host copies of the other contexts' pools, which are made in primary ones. */
static void end_pages(int gpu)
{
    pthread_mutex_lock(&contexts_lock);
    dp_cuda_context *context = primaries[gpu];
    pthread_mutex_unlock(&contexts_lock);
    if (!dp_hooks_use_gate())
        return;
    if (context)
        dp_paged_forget(context);
    for (context = contexts; context; context = context->next)
        dp_paged_outlast_reset(context);
    dp_cuda_table.gpu_forget(gpu);
}

static CUresult end_primary(CUresult (*call)(CUdevice), CUdevice gpu, bool resets)
{
    if (!dp_hooks_active() || gpu < 0 || gpu >= dp_hooks_gpus())
        return call(gpu);
    if (resets && !dp_hooks_exiting())
        dp_physical_outlast_reset();
    /* Exit does not wait for a free that is under way; a signal may have come in the middle of it.
     */
    if (dp_hooks_exiting() ? pthread_rwlock_trywrlock(&dp_lifetimes)
                           : pthread_rwlock_wrlock(&dp_lifetimes))
        return call(gpu);
    if (resets) {
        end_pages(gpu);
        let_go(gpu);
    }
    CUresult result = call(gpu);
    if (!resets && result == CUDA_SUCCESS)
        let_go(gpu);
    pthread_mutex_lock(&contexts_lock);
    dp_cuda_context *context = primaries[gpu];
    pthread_mutex_unlock(&contexts_lock);
    if (context && ((resets && result == CUDA_SUCCESS) || !dp_cuda_table.gpu_active(gpu)))
        forget(context);
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}

CUresult dp_hook_DevicePrimaryCtxRelease(CUdevice gpu)
{
    return end_primary(dp_next.DevicePrimaryCtxRelease, gpu, false);
}

CUresult dp_hook_DevicePrimaryCtxRelease_v2(CUdevice gpu)
{
    return end_primary(dp_next.DevicePrimaryCtxRelease_v2, gpu, false);
}

CUresult dp_hook_DevicePrimaryCtxReset(CUdevice gpu)
{
    return end_primary(dp_next.DevicePrimaryCtxReset, gpu, true);
}

CUresult dp_hook_DevicePrimaryCtxReset_v2(CUdevice gpu)
{
    return end_primary(dp_next.DevicePrimaryCtxReset_v2, gpu, true);
}
