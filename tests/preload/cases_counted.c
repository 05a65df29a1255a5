/* Stream-ordered, graph, virtual, managed and array allocations. */
#include "cases.h"
#include <devpool/limit.h>
#include <stdint.h>
#include <unistd.h>

static const CUmemLocation gpu0 = {.type = CU_MEM_LOCATION_TYPE_DEVICE};

static size_t free_now(void)
{
    size_t free_bytes = 0, total_bytes;
    OK(cuMemGetInfo(&free_bytes, &total_bytes));
    return free_bytes;
}

static void ordered(void)
{
    CUstream stream = new_stream(), other = new_stream();
    CUdeviceptr block, second;
    atomic_bool done;
    OK(cuMemFree(allocated(128 * MIB)));
    REFUSED(cuMemAllocAsync(&block, LIMIT + 1, stream));
    REFUSED(cuMemAllocAsync(&block, SIZE_MAX, stream));
    OK(cuMemAllocAsync(&block, 150 * MIB, stream));
    HELD(160 * MIB); /* the pool grows by 32 MiB */
    REFUSED(cuMemAllocAsync(&second, 128 * MIB, stream));
    REFUSED(cuMemAlloc(&second, 100 * MIB));

    /* What is freed, but not yet in the host's view, is not needed twice. */
    start_work(&done);
    OK(cuMemFreeAsync(block, stream));
    OK(cuMemAllocAsync(&block, 192 * MIB, other));
    HELD_WITHIN(192 * MIB, LIMIT);
    OK(cuMemFreeAsync(block, other));
    OK(cuMemFreeAsync(allocated(LIMIT), stream));
    OK(cuCtxSynchronize());
    EQUAL(free_now(), LIMIT);
    HELD(0);

    /* The block fits, but the chunk that the pool takes for it does not. */
    block = allocated(240 * MIB);
    REFUSED(cuMemAllocAsync(&second, MIB, stream));
    HELD(240 * MIB);
    OK(cuMemFree(block));
}

static void own_pools(void)
{
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu0};
    CUstream stream = new_stream();
    CUmemoryPool pool;
    CUdeviceptr block;
    OK(cuMemPoolCreate(&pool, &properties));
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){UINT64_MAX}));
    OK(cuMemAllocFromPoolAsync(&block, 192 * MIB, pool, stream));
    OK(cuMemFreeAsync(block, stream));
    OK(cuStreamSynchronize(stream));
    HELD(192 * MIB);
    EQUAL(free_now(), LIMIT);
    OK(cuMemFree(allocated(LIMIT)));

    OK(cuMemAllocFromPoolAsync(&block, 64 * MIB, pool, stream));
    OK(cuStreamSynchronize(stream));
    OK(cuMemPoolDestroy(pool));
    HELD(64 * MIB);
    OK(cuMemFree(block));
    OK(cuCtxSynchronize());
    HELD(0);
}

static void pools_elsewhere(void)
{
    CUresult (*host_pool)(CUmemoryPool *, CUmemLocation *, int) =
        symbol_of("libcuda.so.1", "cuMemGetDefaultMemPool", true);
    CUmemoryPool pool;
    CUdeviceptr block;
    CUcontext other = new_context(1);
    CUstream there = new_stream();
    OK(cuCtxPopCurrent(&other));
    OK(cuMemAllocAsync(&block, 32 * MIB, there));
    OK(cuDeviceGetDefaultMemPool(&pool, 1));
    OK(cuMemAllocFromPoolAsync(&block, 32 * MIB, pool, NULL));
    EQUAL(charged("gpu:1"), 64 * MIB);
    OK(host_pool(&pool, &(CUmemLocation){.type = 2}, CU_MEM_ALLOCATION_TYPE_PINNED));
    OK(cuMemAllocFromPoolAsync(&block, 32 * MIB, pool, NULL));
    EQUAL(charged("pinned"), 32 * MIB);
    HELD(0);
}

static void *looked_up(const char *name, int version, cuuint64_t flags)
{
    void *function = NULL;
    OK(cuGetProcAddress(name, &function, version, flags, NULL));
    return function;
}
#define PER_THREAD(name, version)                                                                  \
    ((__typeof__(name) *)looked_up(#name, version, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))

static void graphs_with_memory(void)
{
    CUgraph graph;
    CUgraphExec executable;
    CUdeviceptr block, second;
    OK(PER_THREAD(cuStreamBeginCapture, 12000)(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(PER_THREAD(cuMemAllocAsync, 12000)(&block, 160 * MIB, NULL));
    REFUSED(PER_THREAD(cuMemAllocAsync, 12000)(&second, 160 * MIB, NULL));
    OK(PER_THREAD(cuMemFreeAsync, 12000)(block, NULL));
    OK(PER_THREAD(cuStreamEndCapture, 12000)(NULL, &graph));
    HELD(0);
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(PER_THREAD(cuGraphLaunch, 12000)(executable, NULL));
    OK(cuCtxSynchronize());
    HELD(160 * MIB);

    allocated(LIMIT);
    HELD(LIMIT);
}

static void graph_nodes(void)
{
    CUresult (*add_node)(CUgraphNode *, CUgraph, void *, void *, size_t, void *) =
        looked_up("cuGraphAddNode", 12030, 0);
    struct {
        int type, reserved[3];
        CUDA_MEM_ALLOC_NODE_PARAMS allocation;
        long long padding[32];
    } any = {
        .type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
        .allocation = {.poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu0},
                       .bytesize = LIMIT + 1}};
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec executable;
    OK(cuGraphCreate(&graph, 0));
    REFUSED(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &any.allocation));
    if (add_node)
        REFUSED(add_node(&node, graph, NULL, NULL, 0, &any));
    any.allocation.bytesize = 64 * MIB;
    OK(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &any.allocation));
    HELD(0);
    OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
    OK(cuGraphUpload(executable, NULL));
    OK(cuCtxSynchronize());
    HELD(64 * MIB);

    CUdeviceptr block = allocated(LIMIT);
    OK(cuGraphLaunch(executable, NULL));
    HELD(LIMIT + 64 * MIB);
    OK(cuMemFree(block));
    HELD(64 * MIB);
}

static void virtual_memory(void)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .requestedHandleTypes =
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                      .location = gpu0};
    CUmemGenericAllocationHandle first, second, third;
    CUdeviceptr range;
    const size_t half = LIMIT / 2;
    int fd;
    OK(cuMemFree(allocated(half)));
    OK(cuMemAddressReserve(&range, 3 * half, 0, 0, 0));
    OK(cuMemCreate(&first, half, &properties, 0));
    OK(cuMemCreate(&second, half, &properties, 0));
    REFUSED(cuMemCreate(&third, 2 * MIB, &properties, 0));
    OK(cuMemMap(range, half, 0, first, 0));
    OK(cuMemMap(range + half, half, 0, second, 0));
    OK(cuMemMap(range + 2 * half, half, 0, second, 0));
    OK(cuMemRelease(first));
    OK(cuMemRelease(second));
    HELD(LIMIT);
    OK(cuMemRetainAllocationHandle(&third, (void *)(range + 2 * half + 4096)));
    OK(cuMemUnmap(range, 2 * half));
    HELD(half);
    OK(cuMemUnmap(range + 2 * half, half));
    HELD(half);

    OK(cuMemExportToShareableHandle(&fd, third, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    OK(cuMemImportFromShareableHandle(&first, (void *)(intptr_t)fd,
                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    close(fd);
    OK(cuMemRelease(first));
    HELD(half);
    OK(cuMemRelease(third));
    HELD(0);
    EQUAL(cuMemCreate(&first, 1000, &properties, 0), CUDA_ERROR_INVALID_VALUE);
    HELD(0);
}

/* Managed memory reaches the card only when it is used, so the driver's figure says nothing. */
static void managed(void)
{
    CUdeviceptr block, other;
    allocated(LIMIT - 48 * MIB);
    OK(cuMemAllocManaged(&block, 32 * MIB, CU_MEM_ATTACH_GLOBAL));
    EQUAL(free_now(), 16 * MIB);
    REFUSED(cuMemAllocManaged(&other, 32 * MIB, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemFree(block));
    EQUAL(charged("gpu:0"), LIMIT - 48 * MIB);
}

static void arrays(void)
{
    CUDA_ARRAY_DESCRIPTOR flat = {4096, 4096, CU_AD_FORMAT_FLOAT, 1};
    CUDA_ARRAY3D_DESCRIPTOR cube = {256, 256, 256, CU_AD_FORMAT_FLOAT, 1, 0};
    CUDA_ARRAY3D_DESCRIPTOR image = {4096, 4096, 0, CU_AD_FORMAT_FLOAT, 1, 0};
    CUarray first, second, none;
    CUmipmappedArray levels;
    OK(cuArrayCreate(&first, &flat));
    HELD(64 * MIB);
    OK(cuArray3DCreate(&second, &cube));
    OK(cuMipmappedArrayCreate(&levels, &image, 2));
    HELD_WITHIN(208 * MIB, (on_stand_in ? 208 : 216) * MIB); /* a card pads its levels */
    REFUSED(cuArrayCreate(&none, &flat));
    cube.Flags = CUDA_ARRAY3D_DEFERRED_MAPPING;
    OK(cuArray3DCreate(&none, &cube));
    OK(cuArrayDestroy(none));
    flat.Width = 0;
    EQUAL(cuArrayCreate(&none, &flat), CUDA_ERROR_INVALID_VALUE);
    OK(cuArrayDestroy(first));
    OK(cuArrayDestroy(second));
    OK(cuMipmappedArrayDestroy(levels));
    HELD(0);
}

/* The stand-in's second card does not tell an array's size. */
static void estimated_arrays(void)
{
    CUmipmappedArray levels;
    new_context(1);
    OK(cuMipmappedArrayCreate(
        &levels, &(CUDA_ARRAY3D_DESCRIPTOR){2048, 2048, 0, CU_AD_FORMAT_FLOAT, 4, 0}, 2));
    EQUAL(charged("gpu:1"), 80 * MIB);
}

const test_case counted_cases[] = {
    {"ordered", ordered, false},
    {"own_pools", own_pools, false},
    {"pools_elsewhere", pools_elsewhere, true},
    {"graphs_with_memory", graphs_with_memory, false},
    {"graph_nodes", graph_nodes, false},
    {"virtual_memory", virtual_memory, false},
    {"managed", managed, false},
    {"arrays", arrays, false},
    {"estimated_arrays", estimated_arrays, true},
    {0},
};
