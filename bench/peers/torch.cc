// PyTorch's caching allocator, driven from C++ so that Python's cost is not counted against it.
// It frees a block on the stream that allocated it, whatever stream the trace names.
#include "peer.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <string>

namespace
{

namespace caching = c10::cuda::CUDACachingAllocator;

c10::DeviceIndex peer_gpu;
size_t gpu_bytes;
size_t limit_bytes;
thread_local std::string error_text;

template <typename Call> devpool_status guarded(Call call)
{
    try {
        call();
        return DEVPOOL_OK;
    } catch (const c10::OutOfMemoryError &error) {
        error_text = error.what_without_backtrace();
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    } catch (const c10::Error &error) {
        error_text = error.what_without_backtrace();
    } catch (const std::exception &error) {
        error_text = error.what();
    }
    return DEVPOOL_ERROR_DRIVER;
}

const char *last_error()
{
    return error_text.c_str();
}

devpool_status limit_set(const char *, size_t bytes)
{
    limit_bytes = bytes;
    double fraction = bytes && bytes < gpu_bytes ? double(bytes) / double(gpu_bytes) : 1.0;
    return guarded([&] { caching::setMemoryFraction(fraction, peer_gpu); });
}

// There is one allocator for the process, so a new pool is that one with an empty cache.
devpool_status pool_create(const char *, const devpool_pool_options *, devpool_pool **pool)
{
    return guarded([&] {
        auto stats = caching::getDeviceStats(peer_gpu);
        TORCH_CHECK(stats.reserved_bytes[0].current == 0, "PyTorch's cache did not empty");
        caching::resetPeakStats(peer_gpu);
        *pool = reinterpret_cast<devpool_pool *>(caching::get());
    });
}

devpool_status pool_destroy(devpool_pool *)
{
    return guarded([] { caching::emptyCache(); });
}

devpool_status pool_alloc(devpool_pool *, size_t size, devpool_stream stream, void **ptr)
{
    return guarded(
        [&] { *ptr = caching::raw_alloc_with_stream(size, static_cast<cudaStream_t>(stream)); });
}

devpool_status pool_free(devpool_pool *, void *ptr, devpool_stream)
{
    return guarded([&] { caching::raw_delete(ptr); });
}

devpool_status pool_get_stats(devpool_pool *, devpool_pool_stats *stats)
{
    return guarded([&] {
        stats->peak_reserved_bytes = caching::getDeviceStats(peer_gpu).reserved_bytes[0].peak;
        stats->limit_bytes = limit_bytes;
    });
}

// The mode comes from the environment, and PyTorch falls back with no more than a warning.
void require_mode(bool expandable)
{
    void *probe = caching::raw_alloc_with_stream(1, nullptr);
    bool in_force = caching::snapshot().segments.at(0).is_expandable;
    caching::raw_delete(probe);
    caching::emptyCache();
    TORCH_CHECK(in_force == expandable, "expandable segments are ", in_force ? "on" : "off",
                "; see PYTORCH_CUDA_ALLOC_CONF");
}

} // namespace

const char *peer_open(const char *name, int gpu, allocator *calls)
{
    std::string wanted = name;
    if (wanted != "pytorch" && wanted != "pytorch-expandable")
        return "the peers here are pytorch and pytorch-expandable";

    *calls = allocator{};
    calls->limit_set = limit_set;
    calls->pool_create = pool_create;
    calls->pool_destroy = pool_destroy;
    calls->pool_alloc = pool_alloc;
    calls->pool_free = pool_free;
    calls->pool_get_stats = pool_get_stats;
    calls->last_error = last_error;

    peer_gpu = static_cast<c10::DeviceIndex>(gpu);
    devpool_status status = guarded([&] {
        size_t free_bytes;
        c10::cuda::set_device(peer_gpu);
        C10_CUDA_CHECK(cudaMemGetInfo(&free_bytes, &gpu_bytes));
        caching::init(c10::cuda::device_count());
        require_mode(wanted == "pytorch-expandable");
    });
    return status == DEVPOOL_OK ? nullptr : last_error();
}
