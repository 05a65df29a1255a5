// CUB's CachingDeviceAllocator. Its default bins cache 6 MiB in all, which would only measure
// cudaMalloc, so it gets a bin for each power of two from 512 bytes and may keep everything.
// It frees a block on the stream that allocated it, whatever stream the trace names.
#include "peer.h"

#include <cub/util_allocator.cuh>

namespace
{

using cache = cub::CachingDeviceAllocator;

constexpr unsigned bin_growth = 2;
constexpr unsigned smallest_bin = 9;

int peer_gpu;
thread_local const char *error_text = "";

devpool_status check(cudaError_t error)
{
    if (error == cudaSuccess)
        return DEVPOOL_OK;
    error_text = cudaGetErrorString(error);
    cudaGetLastError();
    return error == cudaErrorMemoryAllocation ? DEVPOOL_ERROR_OUT_OF_MEMORY : DEVPOOL_ERROR_DRIVER;
}

cache *cache_of(devpool_pool *pool)
{
    return reinterpret_cast<cache *>(pool);
}

} // namespace

const char *peer_open(const char *, int gpu, allocator *calls)
{
    *calls = allocator{};
    calls->limit_set = [](const char *, size_t bytes) {
        error_text = "this allocator takes no limit";
        return bytes ? DEVPOOL_ERROR_UNSUPPORTED : DEVPOOL_OK;
    };
    calls->pool_create = [](const char *, const devpool_pool_options *, devpool_pool **pool) {
        *pool = reinterpret_cast<devpool_pool *>(new cache(bin_growth, smallest_bin));
        return DEVPOOL_OK;
    };
    calls->pool_destroy = [](devpool_pool *pool) {
        cudaError_t error = cache_of(pool)->FreeAllCached();
        delete cache_of(pool);
        return check(error);
    };
    calls->pool_alloc = [](devpool_pool *pool, size_t size, devpool_stream stream, void **ptr) {
        return check(cache_of(pool)->DeviceAllocate(ptr, size, static_cast<cudaStream_t>(stream)));
    };
    calls->pool_free = [](devpool_pool *pool, void *ptr, devpool_stream) {
        return check(cache_of(pool)->DeviceFree(ptr));
    };
    // This is the peak unless the card has filled up: nothing else shrinks the cache.
    calls->pool_get_stats = [](devpool_pool *pool, devpool_pool_stats *stats) {
        const auto &held = cache_of(pool)->cached_bytes[peer_gpu];
        stats->peak_reserved_bytes = held.free + held.live;
        return DEVPOOL_OK;
    };
    calls->last_error = [] { return error_text; };

    peer_gpu = gpu;
    return check(cudaSetDevice(gpu)) == DEVPOOL_OK ? nullptr : error_text;
}
