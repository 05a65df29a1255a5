/* cudaMalloc, cudaHostAlloc and cudaMallocAsync. */
#include "peer.h"
#include <cuda_runtime_api.h>
#include <string.h>

#define GPU_PAGE ((size_t)2 << 20)

static int peer_gpu;
static size_t limit_bytes;
static _Thread_local const char *error_text = "";

static devpool_status check(cudaError_t error)
{
    if (error == cudaSuccess)
        return DEVPOOL_OK;
    error_text = cudaGetErrorString(error);
    cudaGetLastError();
    return error == cudaErrorMemoryAllocation ? DEVPOOL_ERROR_OUT_OF_MEMORY : DEVPOOL_ERROR_DRIVER;
}

static const char *last_error(void)
{
    return error_text;
}

static devpool_status refuse_limit(const char *device, size_t bytes)
{
    (void)device;
    error_text = "this allocator takes no limit";
    return bytes ? DEVPOOL_ERROR_UNSUPPORTED : DEVPOOL_OK;
}

static devpool_status plain_create(const char *device, const devpool_pool_options *options,
                                   devpool_pool **pool)
{
    (void)device;
    (void)options;
    *pool = (devpool_pool *)&peer_gpu;
    return DEVPOOL_OK;
}

static devpool_status plain_destroy(devpool_pool *pool)
{
    (void)pool;
    return check(cudaDeviceSynchronize());
}

static devpool_status plain_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    (void)pool;
    (void)stream;
    return check(cudaMalloc(ptr, size));
}

static devpool_status plain_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    (void)pool;
    (void)stream;
    return check(cudaFree(ptr));
}

static devpool_status host_alloc(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr)
{
    (void)pool;
    (void)stream;
    return check(cudaHostAlloc(ptr, size, cudaHostAllocDefault));
}

static devpool_status host_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    (void)pool;
    (void)stream;
    return check(cudaFreeHost(ptr));
}

/* The driver does not say what it holds for cudaMalloc. */
static devpool_status plain_stats(devpool_pool *pool, devpool_pool_stats *stats)
{
    (void)pool;
    stats->peak_reserved_bytes = 0;
    return DEVPOOL_OK;
}

static devpool_status async_limit(const char *device, size_t bytes)
{
    limit_bytes = bytes;
    /* A pool's maxSize came with CUDA 12.2. */
    return CUDART_VERSION >= 12020 ? DEVPOOL_OK : refuse_limit(device, bytes);
}

/* A new pool, made the card's current one, starts cold and can have a limit. */
static devpool_status async_create(const char *device, const devpool_pool_options *options,
                                   devpool_pool **pool)
{
    (void)device;
    (void)options;
    struct cudaMemPoolProps properties = {
        .allocType = cudaMemAllocationTypePinned,
        .location = {.type = cudaMemLocationTypeDevice, .id = peer_gpu},
    };
#if CUDART_VERSION >= 12020
    properties.maxSize = limit_bytes < GPU_PAGE ? limit_bytes : limit_bytes & ~(GPU_PAGE - 1);
#endif
    cudaMemPool_t made;
    cudaError_t error = cudaMemPoolCreate(&made, &properties);
    if (error != cudaSuccess)
        return check(error);

    uint64_t keep_everything = UINT64_MAX;
    error = cudaMemPoolSetAttribute(made, cudaMemPoolAttrReleaseThreshold, &keep_everything);
    if (error == cudaSuccess)
        error = cudaDeviceSetMemPool(peer_gpu, made);
    if (error == cudaSuccess)
        *pool = (devpool_pool *)made;
    else
        cudaMemPoolDestroy(made);
    return check(error);
}

/* Destroying the current pool makes the default one current again. */
static devpool_status async_destroy(devpool_pool *pool)
{
    cudaError_t error = cudaDeviceSynchronize();
    if (error == cudaSuccess)
        error = cudaMemPoolTrimTo((cudaMemPool_t)pool, 0);
    return check(error == cudaSuccess ? cudaMemPoolDestroy((cudaMemPool_t)pool) : error);
}

static devpool_status async_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                  void **ptr)
{
    (void)pool;
    return check(cudaMallocAsync(ptr, size, stream));
}

static devpool_status async_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    (void)pool;
    return check(cudaFreeAsync(ptr, stream));
}

static devpool_status async_stats(devpool_pool *pool, devpool_pool_stats *stats)
{
    uint64_t peak = 0;
    cudaError_t error =
        cudaMemPoolGetAttribute((cudaMemPool_t)pool, cudaMemPoolAttrReservedMemHigh, &peak);
    stats->peak_reserved_bytes = peak;
    stats->limit_bytes = limit_bytes;
    return check(error);
}

static const allocator plain = {
    .limit_set = refuse_limit,
    .pool_create = plain_create,
    .pool_destroy = plain_destroy,
    .pool_alloc = plain_alloc,
    .pool_free = plain_free,
    .pool_get_stats = plain_stats,
    .last_error = last_error,
};

static const allocator host = {
    .limit_set = refuse_limit,
    .pool_create = plain_create,
    .pool_destroy = plain_destroy,
    .pool_alloc = host_alloc,
    .pool_free = host_free,
    .pool_get_stats = plain_stats,
    .last_error = last_error,
};

static const allocator async = {
    .limit_set = async_limit,
    .pool_create = async_create,
    .pool_destroy = async_destroy,
    .pool_alloc = async_alloc,
    .pool_free = async_free,
    .pool_get_stats = async_stats,
    .last_error = last_error,
};

const char *peer_open(const char *name, int gpu, allocator *calls)
{
    if (strcmp(name, "cudaMalloc") == 0)
        *calls = plain;
    else if (strcmp(name, "cudaHostAlloc") == 0)
        *calls = host;
    else if (strcmp(name, "cudaMallocAsync") == 0)
        *calls = async;
    else
        return "the peers here are cudaMalloc, cudaHostAlloc and cudaMallocAsync";
    peer_gpu = gpu;
    return check(cudaSetDevice(gpu)) == DEVPOOL_OK ? NULL : error_text;
}
