// An ordinary CUDA program. It is compiled with `-include devpool/cuda_redirect.h`, and shows what
// only cudart can: pending errors, the current context, and a device reset.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <devpool/limit.h>

#define EXPECT(condition)                                                                          \
    if (!(condition)) {                                                                            \
        std::printf("line %d: %s (%s)\n", __LINE__, #condition, devpool_last_error());             \
        std::exit(1);                                                                              \
    }
#define OK(call) EXPECT((call) == cudaSuccess)

__global__ void add(int *to, const int *from)
{
    to[threadIdx.x] += from[threadIdx.x];
}

static void compute()
{
    int *device, *host, *managed, *scratch;
    float *rows;
    size_t pitch;
    cudaStream_t stream;
    OK(cudaMalloc(&device, 32 * sizeof(int)));
    OK(cudaMallocHost(&host, 32 * sizeof(int)));
    OK(cudaMallocPitch(&rows, &pitch, 100, 7));
    OK(cudaMallocManaged(&managed, sizeof(int)));
    EXPECT(devpool_owns(device) && devpool_owns(host) && devpool_owns(rows));
    for (int i = 0; i < 32; i++)
        host[i] = i;
    OK(cudaMemset2D(rows, pitch, 0, 100, 7));
    OK(cudaMemcpy(device, host, 32 * sizeof(int), cudaMemcpyDefault));

    cudaGraph_t graph;
    cudaGraphExec_t first, second;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMallocAsync(&scratch, 32 * sizeof(int), stream));
    OK(cudaMemcpyAsync(scratch, host, 32 * sizeof(int), cudaMemcpyDefault, stream));
    add<<<1, 32, 0, stream>>>(device, scratch);
    OK(cudaFreeAsync(scratch, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    size_t nodes = 0;
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    EXPECT(nodes == 2);
    OK(cudaGraphInstantiate(&first, graph));
    OK(cudaGraphInstantiate(&second, graph));
    OK(cudaGraphDestroy(graph));
    OK(cudaGraphExecDestroy(first));
    OK(cudaGraphLaunch(second, stream));
    add<<<1, 32, 0, stream>>>(host, device); // kernels can use pinned memory directly
    OK(cudaFree(device));
    EXPECT(host[31] == 3 * 31);

    EXPECT(cudaFree(device) == cudaErrorInvalidValue);
    OK(cudaGraphExecDestroy(second));
    OK(cudaFree(managed));
    OK(cudaFree(rows));
    OK(cudaFreeHost(host));
    OK(cudaGetLastError());
}

static size_t free_the_block(void *block, const char *, size_t bytes)
{
    OK(cudaFree(*static_cast<void **>(block)));
    return bytes;
}

// rapidsai/rmm#316
static void run_out()
{
    void *all, *more;
    size_t free_bytes, total;
    OK(cudaMemGetInfo(&free_bytes, &total));
    EXPECT(total == 64 << 20);
    OK(cudaMalloc(&all, total));
    EXPECT(cudaMalloc(&more, 1) == cudaErrorMemoryAllocation);
    OK(cudaGetLastError());

    // The same request succeeds on the retry that follows a reclaimer.
    EXPECT(devpool_reclaimer_add(free_the_block, &all) == DEVPOOL_OK);
    OK(cudaMalloc(&more, 1));
    OK(cudaGetLastError());
    EXPECT(devpool_reclaimer_remove(free_the_block, &all) == DEVPOOL_OK);
    OK(cudaFree(more));
}

int main()
{
    int cards = 0;
    if (cudaGetDeviceCount(&cards) != cudaSuccess || cards == 0) {
        std::puts("skipped: there is no GPU");
        return 77;
    }
    setenv("DEVPOOL_GPU_LIMIT", "64M", 1);
    for (int round = 0; round < 2; round++) {
        compute();
        run_out();
        OK(cudaDeviceReset());
    }
    std::puts("passed");
}
