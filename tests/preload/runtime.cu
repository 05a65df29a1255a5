// An ordinary cudart program. It reports what it sees, and stops for a line of input at "started"
// and at "full", so that its memory can be measured from outside.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <vector>

constexpr size_t MIB = 1 << 20, BLOCK = 64 * MIB, MOST_BLOCKS = 24;

#define TRY(call)                                                                                  \
    if (cudaError_t cause = (call)) {                                                              \
        printf("line %d: %s\n", __LINE__, cudaGetErrorName(cause));                                \
        exit(1);                                                                                   \
    }

__global__ void add(int *total, int n)
{
    atomicAdd(total, n);
}

static void stop_at(const char *stage, size_t value)
{
    printf("%s %zu\n", stage, value);
    fflush(stdout);
    getchar();
}

static int work()
{
    int *total, *pinned, *scratch;
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaIpcMemHandle_t handle;
    TRY(cudaMalloc(&total, sizeof *total));
    TRY(cudaMallocHost(&pinned, sizeof *pinned));
    TRY(cudaMemset(total, 0, sizeof *total));
    TRY(cudaIpcGetMemHandle(&handle, total));
    TRY(cudaStreamCreate(&stream));
    TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    TRY(cudaMalloc(&scratch, MIB));
    TRY(cudaFree(scratch));
    add<<<4, 32, 0, stream>>>(total, 3);
    TRY(cudaStreamEndCapture(stream, &graph));
    TRY(cudaGraphInstantiate(&executable, graph, 0));
    TRY(cudaGraphLaunch(executable, stream));
    TRY(cudaMemcpyAsync(pinned, total, sizeof *total, cudaMemcpyDeviceToHost, stream));
    TRY(cudaFree(total));
    int result = *pinned;
    TRY(cudaFreeHost(pinned));
    return result;
}

// Takes every kind of memory in turn, and never frees any.
static size_t fill()
{
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    for (size_t count = 0; count < MOST_BLOCKS; count++) {
        void *block;
        size_t pitch;
        cudaArray_t array;
        cudaError_t error = count % 4 == 0   ? cudaMalloc(&block, BLOCK)
                            : count % 4 == 1 ? cudaMallocPitch(&block, &pitch, 65536, BLOCK / 65536)
                            : count % 4 == 2 ? cudaMallocAsync(&block, BLOCK, 0)
                                             : cudaMallocArray(&array, &format, 4096, 4096);
        if (error == cudaErrorMemoryAllocation && cudaGetLastError() == error)
            return count * BLOCK;
        TRY(error);
    }
    return MOST_BLOCKS * BLOCK;
}

int main()
{
    cudaDeviceProp properties;
    size_t free_bytes, total_bytes;
    TRY(cudaGetDeviceProperties(&properties, 0));
    TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    printf("size %zu\ntotal %zu\nresult %d\n", properties.totalGlobalMem, total_bytes, work());

    void *lost;
    TRY(cudaMalloc(&lost, 8 * BLOCK));
    TRY(cudaDeviceReset());
    TRY(cudaMemGetInfo(&free_bytes, &total_bytes));
    printf("free_after_reset %zu\n", free_bytes);
    stop_at("started", work());
    stop_at("full", fill());
    TRY(cudaDeviceReset());
    printf("result_after %d\n", work());
}
