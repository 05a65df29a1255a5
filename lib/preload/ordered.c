/* Stream-ordered allocations, and those of graphs. The driver serves them, and they are counted;
 * or, where memory is to move, the ordinary ones come from pages. */
#include "limit/limit.h"
#include "preload/accounts.h"

typedef struct request {
    CUdeviceptr *address;
    size_t size;
    CUmemoryPool pool; /* NULL for the current one of the stream's card */
    CUstream stream;   /* in the words of the legacy form */
    void *caller;
} request;

/* Until a graph has memory of its own, launches are left alone. */
static atomic_bool graphs_allocate;

/* False if the driver will refuse the stream. A capturing one must not be asked for its context. */
static bool locate(CUstream stream, int *gpu, bool *capturing)
{
    CUstreamCaptureStatus state;
    if (dp_cu.StreamIsCapturing(stream, &state) != CUDA_SUCCESS)
        return false;
    *capturing = state != CU_STREAM_CAPTURE_STATUS_NONE;
    *gpu = 0;
    if (dp_hooks_gpus() == 1)
        return true;
    return (*capturing || dp_stream_is_default(stream)
                ? dp_cuda_table.gpu_current(gpu)
                : dp_cuda_table.stream_gpu(stream, gpu)) == DEVPOOL_OK;
}

static CUresult from_driver(const request *r)
{
    return r->pool ? dp_next.MemAllocFromPoolAsync(r->address, r->size, r->pool, r->stream)
                   : dp_next.MemAllocAsync(r->address, r->size, r->stream);
}

/* How far a pool grows is known only afterwards. If that is too far, the block goes back, and the
 * stream is waited for so that the pool can shrink. That may have freed enough for a second try. */
static CUresult within_limit(dp_allocation *a, dp_driver_pool *pool)
{
    const request *r = a->arg;
    for (int tries = 0; tries < 2; tries++) {
        CUresult result = from_driver(r);
        if (result != CUDA_SUCCESS || pool->of_graphs ||
            dp_driver_pool_cover(pool, false, &a->refuser)) {
            a->refuser = NULL;
            return result;
        }
        CUstreamCaptureMode mode = dp_relax();
        dp_next.MemFreeAsync(*r->address, r->stream);
        dp_cu.StreamSynchronize(r->stream);
        dp_next.MemPoolTrimTo(pool->handle, 0);
        dp_unrelax(mode);
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult call_driver(dp_allocation *a)
{
    dp_driver_pool *pool = (dp_driver_pool *)a->origin;
    if (!dp_driver_pool_promise(pool, a->size, &a->refuser))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = within_limit(a, pool);
    a->address = *((const request *)a->arg)->address;
    if (result != CUDA_SUCCESS) {
        dp_driver_pool_return(&a->origin->source, a->size);
        dp_driver_pools_settle(a->origin->account);
    }
    return result;
}

/* The primary context, if the request is an ordinary one of that, and memory is to move. */
static dp_cuda_context *context_for_pages(CUstream stream, const dp_driver_pool *pool)
{
    dp_cuda_context *context = dp_hooks_use_pages() ? dp_cuda_primary_of_stream(stream) : NULL;
    return context && context->gpu == pool->gpu ? context : NULL;
}

static CUresult allocate(request r)
{
    dp_allocation a = {.asked = r.size,
                       .size = r.size,
                       .stream = r.stream,
                       .caller = r.caller,
                       .call = call_driver,
                       .arg = &r};
    CUmemoryPool handle = r.pool;
    dp_account *account;
    bool capturing;
    int gpu;
    if (!r.address || !r.size || !dp_hooks_active() || !locate(r.stream, &gpu, &capturing) ||
        (!handle && !capturing && dp_next.DeviceGetMemPool(&handle, gpu) != CUDA_SUCCESS))
        return from_driver(&r);
    dp_driver_pool *pool = handle ? dp_driver_pool_of(handle, gpu) : NULL;
    dp_cuda_context *context =
        capturing || !pool || pool->is_special ? NULL : context_for_pages(r.stream, pool);
    if (context)
        return dp_paged_allocate(context, r.size, r.stream, r.address);
    if (capturing) {
        graphs_allocate = true;
        pool = dp_driver_pool_of(NULL, pool && pool->gpu != DP_ON_HOST ? pool->gpu : gpu);
    }
    CUresult result = pool ? dp_account_open(pool->gpu, &account) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS) {
        a.origin = &pool->origin;
        a.origin->account = account;
        result = dp_allocate(&a);
    }
    *r.address = a.address;
    return result;
}

CUresult dp_hook_MemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
    return allocate((request){address, size, NULL, stream, DP_CALLER});
}

CUresult dp_hook_MemAllocAsync_ptsz(CUdeviceptr *address, size_t size, CUstream stream)
{
    return allocate((request){address, size, NULL, dp_per_thread(stream), DP_CALLER});
}

CUresult dp_hook_MemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                       CUstream stream)
{
    return pool ? allocate((request){address, size, pool, stream, DP_CALLER})
                : dp_next.MemAllocFromPoolAsync(address, size, pool, stream);
}

CUresult dp_hook_MemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                            CUstream stream)
{
    return pool ? allocate((request){address, size, pool, dp_per_thread(stream), DP_CALLER})
                : dp_next.MemAllocFromPoolAsync_ptsz(address, size, pool, stream);
}

static CUresult free_in_order(void *arg)
{
    const request *r = arg;
    return dp_next.MemFreeAsync(*r->address, r->stream);
}

/* It also takes a block from cudaMalloc, which then does not come back to the cache. */
CUresult dp_hook_MemFreeAsync(CUdeviceptr address, CUstream stream)
{
    request r = {.address = &address, .stream = stream};
    dp_cuda_context *owner;
    if (!address || !dp_hooks_active())
        return free_in_order(&r);
    devpool_pool *pages = dp_paged_pool_around(address, &owner);
    return pages ? dp_paged_free(pages, owner, address, stream)
                 : dp_free_through(address, stream, free_in_order, &r);
}

CUresult dp_hook_MemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
    return dp_hook_MemFreeAsync(address, dp_per_thread(stream));
}

/* A node takes no memory until its graph runs, but one that could not fit now is refused now. */
static CUresult admit(const CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    dp_account *account;
    if (!node || !node->bytesize || !dp_hooks_active())
        return CUDA_SUCCESS;
    graphs_allocate = true;
    int gpu = dp_gpu_of_location(node->poolProps.location);
    CUresult result = dp_account_open(gpu, &account);
    if (result != CUDA_SUCCESS)
        return result;
    dp_counter *refuser = NULL;
    if (node->bytesize > DP_LARGEST_REQUEST ||
        dp_counter_take(account->trimmable.counter, node->bytesize, "", &refuser) != DEVPOOL_OK) {
        dp_pool_refuse(account->pool, node->bytesize, NULL, refuser);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    dp_counter_release(account->trimmable.counter, node->bytesize);
    return CUDA_SUCCESS;
}

/* CUgraphNodeParams, which CUDA 12.0 lacks, as far as an allocation's node goes. */
typedef struct any_node {
    CUgraphNodeType type;
    int reserved[3];
    CUDA_MEM_ALLOC_NODE_PARAMS allocation;
} any_node;

static CUresult admit_any(const any_node *node)
{
    return node && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC ? admit(&node->allocation)
                                                              : CUDA_SUCCESS;
}

CUresult dp_hook_GraphAddMemAllocNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                      size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *parameters)
{
    CUresult result = admit(parameters);
    return result ? result : dp_next.GraphAddMemAllocNode(node, graph, after, count, parameters);
}

CUresult dp_hook_GraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                              size_t count, void *parameters)
{
    CUresult result = admit_any(parameters);
    return result ? result : dp_next.GraphAddNode(node, graph, after, count, parameters);
}

CUresult dp_hook_GraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                 const void *edges, size_t count, void *parameters)
{
    CUresult result = admit_any(parameters);
    return result ? result : dp_next.GraphAddNode_v2(node, graph, after, edges, count, parameters);
}

/* A launch cannot be taken back, so its memory is counted even past the limit. */
static CUresult count_graphs(CUresult result, CUstream stream)
{
    dp_account *account;
    dp_driver_pool *graphs;
    dp_counter *refuser;
    bool capturing;
    int gpu;
    if (result == CUDA_SUCCESS && graphs_allocate && dp_hooks_active() &&
        locate(stream, &gpu, &capturing) && dp_account_open(gpu, &account) == CUDA_SUCCESS &&
        (graphs = dp_driver_pool_of(NULL, gpu)) && !dp_driver_pool_cover(graphs, true, &refuser))
        dp_log(DEVPOOL_LOG_WARNING, "a graph's own allocations have passed the limit: %s",
               devpool_last_error());
    return result;
}

CUresult dp_hook_GraphLaunch(CUgraphExec graph, CUstream stream)
{
    return count_graphs(dp_next.GraphLaunch(graph, stream), stream);
}

CUresult dp_hook_GraphLaunch_ptsz(CUgraphExec graph, CUstream stream)
{
    return count_graphs(dp_next.GraphLaunch_ptsz(graph, stream), dp_per_thread(stream));
}

CUresult dp_hook_GraphUpload(CUgraphExec graph, CUstream stream)
{
    return count_graphs(dp_next.GraphUpload(graph, stream), stream);
}

CUresult dp_hook_GraphUpload_ptsz(CUgraphExec graph, CUstream stream)
{
    return count_graphs(dp_next.GraphUpload_ptsz(graph, stream), dp_per_thread(stream));
}
