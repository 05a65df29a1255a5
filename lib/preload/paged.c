/* Serving cudaMalloc and cudaMallocAsync from pages, so that the program's memory can move. Each
 * context has a pool, which ends with it. */
#include "backing/move.h"
#include "preload/accounts.h"
#include <stdlib.h>

/* Like the cache of whole blocks, a pool keeps at most this share of the card idle. */
#define CACHED_SHARE 8

/* A block of a context that could not be waited for when it was freed. */
typedef struct dp_postponed {
    struct dp_postponed *next;
    void *ptr;
} postponed;

static dp_span_map spans;
static pthread_mutex_t paged_lock = PTHREAD_MUTEX_INITIALIZER;

static devpool_status open_pool(dp_cuda_context *context)
{
    dp_device *device;
    devpool_pool *pool;
    devpool_pool_options options = {.struct_size = sizeof options,
                                    .policy = DEVPOOL_POLICY_SPLIT,
                                    .backing = DEVPOOL_BACKING_PAGES};
    DP_LOCK_UNTIL_END(&paged_lock);
    if (context->pages)
        return DEVPOOL_OK;
    DP_TRY(dp_device_of_gpu(&dp_gpu_runtime, context->gpu, &device));
    DP_TRY(dp_pool_create(device, &options, DP_POOL_OF_SHIM_PAGES, &spans, &pool));
    context->pages = pool;
    return DEVPOOL_OK;
}

static CUresult result_of(devpool_status status)
{
    if (status == DEVPOOL_OK)
        return CUDA_SUCCESS;
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (status == DEVPOOL_ERROR_NO_DEVICE)
        return CUDA_ERROR_DEINITIALIZED;
    /* A context that has failed says why at every call. */
    CUresult lasting = status == DEVPOOL_ERROR_DRIVER
                           ? dp_next.MemGetInfo_v2(&(size_t){0}, &(size_t){0})
                           : CUDA_SUCCESS;
    return lasting ? lasting : CUDA_ERROR_INVALID_VALUE;
}

CUresult dp_paged_allocate(dp_cuda_context *context, size_t size, devpool_stream stream,
                           CUdeviceptr *address)
{
    dp_account *account;
    void *ptr = NULL;
    CUresult result = dp_account_open(context->gpu, &account);
    if (result == CUDA_SUCCESS && !context->pages)
        result = result_of(open_pool(context));
    if (result == CUDA_SUCCESS) {
        dp_paged_grant_peers(context);
        result = result_of(devpool_pool_alloc(context->pages, size, stream, &ptr));
    }
    *address = (CUdeviceptr)ptr;
    return result;
}

void dp_paged_grant_peers(dp_cuda_context *context)
{
    devpool_pool *pool = context->pages;
    dp_device *peer;
    for (uint64_t missing = pool ? context->peers & ~dp_pool_backing(pool)->peers : 0; missing;
         missing &= missing - 1)
        if (dp_device_of_gpu(&dp_gpu_runtime, __builtin_ctzll(missing), &peer) != DEVPOOL_OK ||
            devpool_pool_grant_peer(pool, peer->name) != DEVPOOL_OK) {
            dp_log(DEVPOOL_LOG_ERROR, "peer access fails under --swap and --overflow: %s",
                   devpool_last_error());
            context->peers &= ~(missing & -missing);
        }
}

devpool_pool *dp_paged_pool_around(CUdeviceptr address, dp_cuda_context **owner)
{
    devpool_pool *pool = dp_hooks_use_gate() ? dp_pool_around(&spans, (void *)address, NULL) : NULL;
    *owner = pool ? dp_cuda_context_of(pool) : NULL;
    return *owner ? pool : NULL;
}

static void shed(devpool_pool *pool)
{
    devpool_pool_stats stats = {.struct_size = offsetof(devpool_pool_stats, free_bytes)};
    devpool_pool_get_stats(pool, &stats);
    size_t excess =
        dp_excess(stats.reserved_bytes,
                  stats.live_bytes + dp_pool_backing(pool)->device_bytes / CACHED_SHARE);
    if (excess)
        dp_pool_trimmable(pool)->trim(dp_pool_trimmable(pool), excess, DP_EFFORT_READY);
}

static void free_postponed(dp_cuda_context *owner, postponed *list)
{
    for (postponed *next; list; list = next) {
        next = list->next;
        devpool_pool_free(owner->pages, list->ptr, DEVPOOL_NO_STREAM);
        free(list);
    }
}

static void postpone(dp_cuda_context *owner, postponed *list)
{
    for (postponed *next; list; list = next) {
        next = list->next;
        list->next = owner->postponed;
        while (!atomic_compare_exchange_weak(&owner->postponed, &list->next, list))
            continue;
    }
}

/* The pool itself can wait only for the card's primary context. Needs dp_lifetimes. */
static devpool_status free_after_all_work(devpool_pool *pool, dp_cuda_context *owner, void *ptr)
{
    void *start;
    if (owner->is_primary && !owner->peers)
        return devpool_pool_free(pool, ptr, DEVPOOL_NO_STREAM);
    DP_TRY(devpool_pool_find(pool, ptr, &start, NULL));
    postponed *freed = start == ptr ? malloc(sizeof *freed) : NULL;
    if (!freed)
        return DEVPOOL_ERROR_BAD_POINTER;
    *freed = (postponed){atomic_exchange(&owner->postponed, NULL), ptr};
    (dp_cuda_contexts_wait(owner) ? free_postponed : postpone)(owner, freed);
    return DEVPOOL_OK;
}

CUresult dp_paged_free(devpool_pool *pool, dp_cuda_context *owner, CUdeviceptr address,
                       devpool_stream stream)
{
    /* The pool's events can be recorded only on its own context's streams. */
    if (stream != DEVPOOL_NO_STREAM && dp_cuda_primary_of_stream(stream) == owner)
        return result_of(devpool_pool_free(pool, (void *)address, stream));
    if (stream != DEVPOOL_NO_STREAM && dp_cu.StreamSynchronize(stream) != CUDA_SUCCESS)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_rwlock_rdlock(&dp_lifetimes);
    devpool_status status = free_after_all_work(pool, owner, (void *)address);
    pthread_rwlock_unlock(&dp_lifetimes);
    if (status == DEVPOOL_OK && !dp_hooks_exiting())
        shed(pool);
    return result_of(status);
}

void dp_paged_forget(dp_cuda_context *context)
{
    devpool_pool *pool = context->pages;
    free_postponed(context, atomic_exchange(&context->postponed, NULL));
    if (pool && dp_pool_backing(pool)->paged_spans && !dp_hooks_exiting() &&
        dp_pool_reset(pool) != DEVPOOL_OK)
        dp_log(DEVPOOL_LOG_WARNING, "a context's memory outlasts it: %s", devpool_last_error());
}

void dp_paged_outlast_reset(dp_cuda_context *context)
{
    devpool_pool *pool = context->pages;
    dp_backing *backing = pool && !dp_hooks_exiting() ? dp_pool_backing(pool) : NULL;
    if (backing && (dp_backing_drop_stream(backing) != DEVPOOL_OK ||
                    (backing->copy_bytes && devpool_pool_trim(pool, 0) != DEVPOOL_OK)))
        dp_log(DEVPOOL_LOG_WARNING, "memory may not move after this reset: %s",
               devpool_last_error());
}
