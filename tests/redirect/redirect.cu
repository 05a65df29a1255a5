// An ordinary CUDA program. It is compiled with `-include devpool/cuda_redirect.h`, and shows what
// only cudart can: last errors, the current context, textures, legacy IPC and a device reset.
#include <cstdio>
#include <cstdlib>
#include <cuda.h>
#include <cuda_runtime.h>
#include <devpool/limit.h>
#include <dlfcn.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

#define EXPECT(condition)                                                                          \
    if (!(condition)) {                                                                            \
        std::printf("line %d: %s (%s)\n", __LINE__, #condition, devpool_last_error());             \
        std::exit(1);                                                                              \
    }
#define OK(call) EXPECT((call) == cudaSuccess)
#define REFUSED(call, error) EXPECT((call) == (error) && cudaGetLastError() == (error))
// Looked up, so that the program starts on a machine with no driver.
#define DRIVER(name, ...)                                                                          \
    EXPECT(reinterpret_cast<decltype(&name)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))(      \
               __VA_ARGS__) == CUDA_SUCCESS)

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

    REFUSED(cudaFree(device), cudaErrorInvalidValue);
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
    void *all, *more = &more;
    size_t free_bytes, total;
    OK(cudaMemGetInfo(&free_bytes, &total));
    EXPECT(total == 64 << 20);
    OK(cudaMalloc(&all, total));
    EXPECT(devpool_malloc(&more, 1) == DEVPOOL_ERROR_OUT_OF_MEMORY && more == &more);
    OK(cudaGetLastError());
    REFUSED(cudaMalloc(&more, 1), cudaErrorMemoryAllocation);
    EXPECT(!more);

    cudaStream_t stream;
    cudaGraph_t graph;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    std::thread([&] {
        REFUSED(cudaMallocAsync(&more, 1, stream), cudaErrorMemoryAllocation);
    }).join();
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphDestroy(graph));

    // The same request succeeds on the retry that follows a reclaimer.
    EXPECT(devpool_reclaimer_add(free_the_block, &all) == DEVPOOL_OK);
    OK(cudaMalloc(&more, 1));
    OK(cudaGetLastError());
    EXPECT(devpool_reclaimer_remove(free_the_block, &all) == DEVPOOL_OK);
    OK(cudaFree(more));
}

// Each runs as the first CUDA call of a thread.
static void first_calls_give_a_context()
{
    for (int call = 0; call < 3; call++)
        std::thread([call] {
            CUcontext context = nullptr;
            void *block;
            OK(call == 0   ? cudaMalloc(&block, 1)
               : call == 1 ? cudaMallocAsync(&block, 1, nullptr)
                           : cudaMallocHost(&block, 1));
            DRIVER(cuCtxGetCurrent, &context);
            EXPECT(context);
            OK(call == 2 ? cudaFreeHost(block) : cudaFree(block));
        }).join();
}

template <cudaError_t (*)(void *)> __global__ void named_after_cudaFree(char *block)
{
    *block = 7;
}

static void blocks_are_the_drivers()
{
    for (size_t size : {100, 4096, 5 << 20, 40 << 20}) {
        char *before, *block, seen = 0;
        OK(cudaMalloc(&before, 100));
        OK(cudaMalloc(&block, size));
        CUdeviceptr address = reinterpret_cast<CUdeviceptr>(block), base = 0;
        size_t range = 0;
        unsigned on = 1;
        DRIVER(cuMemGetAddressRange_v2, &base, &range, address + size - 1);
        EXPECT(base == address && range == size);
        DRIVER(cuPointerSetAttribute, &on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address);

        cudaResourceDesc resource = {};
        cudaTextureDesc reading = {};
        cudaTextureObject_t texture;
        resource.resType = cudaResourceTypeLinear;
        resource.res.linear = {block, cudaCreateChannelDesc<float>(), size};
        OK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));
        OK(cudaDestroyTextureObject(texture));

        named_after_cudaFree<&cudaFree><<<1, 1>>>(block);
        OK(cudaGetLastError());
        OK(cudaMemcpy(&seen, block, 1, cudaMemcpyDefault));
        EXPECT(seen == 7);
        OK(cudaFree(block));
        OK(cudaFree(before));
    }
}

static int import_and_read(int channel)
{
    cudaIpcMemHandle_t handle;
    void *block;
    char seen = 0;
    if (read(channel, &handle, sizeof handle) != sizeof handle)
        return 1;
    OK(cudaIpcOpenMemHandle(&block, handle, cudaIpcMemLazyEnablePeerAccess));
    OK(cudaMemcpy(&seen, block, 1, cudaMemcpyDefault));
    OK(cudaIpcCloseMemHandle(block));
    return seen != 2;
}

// The second of two blocks that would both fit in what was just freed.
static void export_a_block(int channel)
{
    cudaIpcMemHandle_t handle;
    void *blocks[2];
    int status = -1;
    OK(cudaMalloc(&blocks[0], 32 << 20));
    OK(cudaFree(blocks[0]));
    for (int i = 0; i < 2; i++) {
        OK(cudaMalloc(&blocks[i], 4 << 20));
        OK(cudaMemset(blocks[i], i + 1, 4 << 20));
    }
    OK(cudaDeviceSynchronize());
    OK(cudaIpcGetMemHandle(&handle, blocks[1]));
    EXPECT(write(channel, &handle, sizeof handle) == sizeof handle);
    EXPECT(wait(&status) > 0 && status == 0);
    for (void *block : blocks)
        OK(cudaFree(block));
}

static void a_kernels_fault_keeps_its_name()
{
    int *block;
    OK(cudaMalloc(&block, sizeof(int)));
    add<<<1, 1>>>(block, nullptr);
    REFUSED(cudaFree(block), cudaErrorIllegalAddress);
}

int main()
{
    int gpus = 0, channel[2];
    EXPECT(pipe(channel) == 0);
    if (fork() == 0) {
        close(channel[1]);
        return import_and_read(channel[0]);
    }
    if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
        std::puts("skipped: there is no GPU");
        return 77;
    }
    setenv("DEVPOOL_GPU_LIMIT", "64M", 1);
    export_a_block(channel[1]);
    for (int round = 0; round < 2; round++) {
        first_calls_give_a_context();
        blocks_are_the_drivers();
        compute();
        run_out();
        OK(cudaDeviceReset());
    }
    a_kernels_fault_keeps_its_name();
    std::puts("passed");
}
