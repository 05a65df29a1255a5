// cudaMalloc and cudaFree in a loop, in a program that knows nothing of devpool. For each line of
// input, "BYTES device" or "BYTES pinned", it prints the nanoseconds that a pair took.
#include <chrono>
#include <cstdio>
#include <cuda_runtime.h>

using steady = std::chrono::steady_clock;

static bool pair(size_t size, bool pinned)
{
    void *block;
    return pinned ? !cudaMallocHost(&block, size) && !cudaFreeHost(block)
                  : !cudaMalloc(&block, size) && !cudaFree(block);
}

int main()
{
    size_t size;
    for (char kind[8]; scanf("%zu %7s", &size, kind) == 2; fflush(stdout)) {
        bool pinned = *kind == 'p', good = pair(size, pinned);
        long pairs = 0;
        steady::time_point began = steady::now();
        std::chrono::duration<double, std::nano> spent{};
        for (; good && spent < std::chrono::milliseconds(40); spent = steady::now() - began)
            for (int i = 0; i < 10; i++, pairs++)
                good &= pair(size, pinned);
        if (!good) {
            fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError()));
            return 1;
        }
        printf("%.1f\n", spent.count() / pairs);
    }
}
