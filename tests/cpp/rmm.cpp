// The resource under RMM's references and adaptors; with a GPU, under its containers too.
#include "expect.hpp"
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/error.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <rmm/resource_ref.hpp>

using resource = devpool::resource<devpool::memory::device, rmm::out_of_memory>;

static void buffers_come_from_the_pool(resource gpu)
{
    rmm::mr::set_current_device_resource(gpu);
    rmm::cuda_stream stream;
    const char text[] = "there and back";
    char back[sizeof text] = "";
    rmm::device_buffer buffer(text, sizeof text, stream);
    buffer.resize(MIB, stream);
    EXPECT(devpool_owns(buffer.data()) && stats_of(gpu.pool()).live_bytes == MIB);
    stream.synchronize();
    EXPECT(cudaMemcpy(back, buffer.data(), sizeof text, cudaMemcpyDefault) == cudaSuccess);
    EXPECT(std::strcmp(back, text) == 0);
}

int main()
{
    int gpus = 0;
    bool on_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus;
    setenv("DEVPOOL_RUNTIME", on_gpu ? "gpu" : "sim", 1);
    setenv("DEVPOOL_GPU_LIMIT", "64M", 1);
    resource gpu;
    cuda::stream_ref stream{cudaStream_t{}};
    rmm::mr::statistics_resource_adaptor counted{rmm::device_async_resource_ref{gpu}};
    void *block = counted.allocate(stream, MIB, 256);
    EXPECT(counted.get_bytes_counter().value == MIB && stats_of(gpu.pool()).live_bytes == MIB);
    EXPECT(throws<rmm::out_of_memory>("64 MiB",
                                      [&] { return counted.allocate(stream, 64 * MIB, 256); }));
    counted.deallocate(stream, block, MIB, 256);
    gpu.deallocate(rmm::cuda_stream_view(), gpu.allocate(rmm::cuda_stream_view(), 1), 1);
    if (on_gpu)
        buffers_come_from_the_pool(gpu);
    EXPECT(stats_of(gpu.pool()).live_blocks == 0);
    std::puts(on_gpu ? "passed on a GPU" : "passed on a simulated card, without RMM's containers");
}
