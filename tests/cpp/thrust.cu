// Thrust's containers and temporaries on a real card.
#include "expect.hpp"
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/host_vector.h>
#include <thrust/reduce.h>

int main()
{
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || !gpus) {
        std::puts("there is no GPU");
        return SKIPPED;
    }
    using vector = thrust::device_vector<int, devpool::device_allocator<int>>;
    constexpr int count = 1 << 20;
    devpool_pool *pool = devpool::device_resource().pool();
    cudaStream_t stream;
    EXPECT(cudaStreamCreate(&stream) == cudaSuccess);
    {
        thrust::host_vector<int, devpool::pinned_allocator<int>> host(count, 3);
        vector device = host;
        EXPECT(devpool_owns(host.data()) && stats_of(pool).live_bytes == count * sizeof(int));
        device.resize(2 * count, 1);

        devpool::device_allocator<char> scratch(stream);
        auto before = stats_of(pool).allocations;
        auto policy = thrust::cuda::par(scratch).on(stream);
        EXPECT(thrust::reduce(policy, device.begin(), device.end()) == 4 * count);
        EXPECT(stats_of(pool).allocations > before);

        devpool::check(devpool_limit_set("gpu:0", 64 * MIB));
        EXPECT(throws<std::bad_alloc>("64 MiB", [] { return vector(64 * MIB).size(); }));
        host = device;
        EXPECT(host.front() == 3 && host.back() == 1);
    }
    EXPECT(stats_of(pool).live_blocks == 0 && cudaGetLastError() == cudaSuccess);
    std::puts("passed");
}
