// The resources against CCCL's own concepts and references, on a simulated card.
#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include "expect.hpp"

#ifdef DEVPOOL_HAS_CCCL_PROPERTIES
using cuda::mr::device_accessible;
using cuda::mr::host_accessible;

static_assert(cuda::has_property<devpool::device_resource, device_accessible>);
static_assert(!cuda::has_property<devpool::device_resource, host_accessible>);
static_assert(!cuda::has_property<devpool::host_resource, device_accessible>);

int main()
{
    setenv("DEVPOOL_RUNTIME", "sim", 1);
    devpool::device_resource gpu;
    devpool::pinned_resource pinned;
    cuda::stream_ref stream{cudaStream_t{}};
#if CCCL_VERSION >= 3001000
    cuda::mr::resource_ref<device_accessible> on_gpu{gpu};
    cuda::mr::resource_ref<device_accessible, host_accessible> on_both{pinned};
    void *block = on_gpu.allocate(stream, MIB, 512), *page = on_both.allocate_sync(100, 64);
#else
    cuda::mr::async_resource_ref<device_accessible> on_gpu{gpu};
    cuda::mr::async_resource_ref<device_accessible, host_accessible> on_both{pinned};
    void *block = on_gpu.allocate_async(MIB, 512, stream), *page = on_both.allocate(100, 64);
#endif
    EXPECT(stats_of(gpu.pool()).live_bytes == MIB && stats_of(pinned.pool()).live_bytes == 100);
#if CCCL_VERSION >= 3001000
    on_gpu.deallocate(stream, block, MIB, 512);
    on_both.deallocate_sync(page, 100, 64);
#else
    on_gpu.deallocate_async(block, MIB, 512, stream);
    on_both.deallocate(page, 100, 64);
#endif
    EXPECT(stats_of(gpu.pool()).live_blocks + stats_of(pinned.pool()).live_blocks == 0);
}
#else
int main()
{
    std::puts("the CUDA toolkit has no <cuda/memory_resource>");
    return SKIPPED;
}
#endif
