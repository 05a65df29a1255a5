// RMM's pool_memory_resource over cudaMalloc, called directly. Like the others it starts empty.
#include "peer.h"

#include <optional>
#include <rmm/aligned.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <string>

namespace
{

using resource = rmm::mr::pool_memory_resource;

constexpr size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

std::optional<size_t> limit_bytes;
thread_local std::string error_text;

template <typename Call> devpool_status guarded(Call call)
{
    try {
        call();
        return DEVPOOL_OK;
    } catch (const rmm::out_of_memory &error) {
        error_text = error.what();
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    } catch (const std::exception &error) {
        error_text = error.what();
        return DEVPOOL_ERROR_DRIVER;
    }
}

resource *resource_of(devpool_pool *pool)
{
    return reinterpret_cast<resource *>(pool);
}

cuda::stream_ref stream_of(devpool_stream stream)
{
    return cuda::stream_ref{static_cast<cudaStream_t>(stream)};
}

} // namespace

const char *peer_open(const char *, int gpu, allocator *calls)
{
    *calls = allocator{};
    calls->limit_set = [](const char *, size_t bytes) {
        limit_bytes = bytes ? std::optional(rmm::align_down(bytes, alignment)) : std::nullopt;
        return DEVPOOL_OK;
    };
    calls->pool_create = [](const char *, const devpool_pool_options *, devpool_pool **pool) {
        return guarded([&] {
            *pool = reinterpret_cast<devpool_pool *>(
                new resource(rmm::mr::cuda_memory_resource{}, 0, limit_bytes));
        });
    };
    calls->pool_destroy = [](devpool_pool *pool) {
        delete resource_of(pool);
        return DEVPOOL_OK;
    };
    calls->pool_alloc = [](devpool_pool *pool, size_t size, devpool_stream stream, void **ptr) {
        return guarded(
            [&] { *ptr = resource_of(pool)->allocate(stream_of(stream), size, alignment); });
    };
    calls->pool_free_sized = [](devpool_pool *pool, void *ptr, size_t size, devpool_stream stream) {
        resource_of(pool)->deallocate(stream_of(stream), ptr, size, alignment);
        return DEVPOOL_OK;
    };
    // Only a pass that has failed frees without a size, and its blocks go with the pool.
    calls->pool_free = [](devpool_pool *, void *, devpool_stream) { return DEVPOOL_OK; };
    // This is the peak unless memory has run short: nothing else shrinks the pool.
    calls->pool_get_stats = [](devpool_pool *pool, devpool_pool_stats *stats) {
        stats->peak_reserved_bytes = resource_of(pool)->pool_size();
        stats->limit_bytes = limit_bytes.value_or(0);
        return DEVPOOL_OK;
    };
    calls->last_error = [] { return error_text.c_str(); };

    cudaError_t error = cudaSetDevice(gpu);
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
