// Tiny kernels in a loop, in a program that knows nothing of devpool. For each line of input, it
// prints the microseconds that a launch took.
#include <chrono>
#include <cstdio>
#include <cuda_runtime.h>

using steady = std::chrono::steady_clock;

constexpr int LEAD_IN = 200, LAUNCHES = 10000;

__global__ void count(unsigned *counter)
{
    ++*counter;
}

static bool launch(unsigned *counter, int times)
{
    for (int i = 0; i < times; i++)
        count<<<1, 1>>>(counter);
    return !cudaDeviceSynchronize() && !cudaPeekAtLastError();
}

int main()
{
    unsigned *counter;
    bool good = !cudaMalloc(&counter, sizeof *counter);
    for (char line[256]; good && fgets(line, sizeof line, stdin); fflush(stdout)) {
        good = launch(counter, LEAD_IN);
        steady::time_point began = steady::now();
        good &= launch(counter, LAUNCHES);
        std::chrono::duration<double, std::micro> spent = steady::now() - began;
        if (good)
            printf("%.5f\n", spent.count() / LAUNCHES);
    }
    if (!good)
        fprintf(stderr, "%s\n", cudaGetErrorString(cudaGetLastError()));
    return !good;
}
