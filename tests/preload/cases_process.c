/* Contexts, captures, fork, exit, and the library beside the shim. */
#include "cases.h"
#include <devpool/limit.h>
#include <devpool/malloc.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void hold_all_kinds(void)
{
    CUdeviceptr managed;
    CUarray array;
    void *pinned;
    allocated(32 * MIB);
    OK(cuMemFree(allocated(2 * MIB)));
    OK(cuMemAllocManaged(&managed, 4 * MIB, CU_MEM_ATTACH_GLOBAL));
    OK(cuArrayCreate(&array, &(CUDA_ARRAY_DESCRIPTOR){1024, 1024, CU_AD_FORMAT_FLOAT, 1}));
    OK(cuMemAllocHost(&pinned, MIB));
    OK(cuMemAllocHost(&pinned, MIB));
    OK(cuMemFreeHost(pinned));
}

static void start_again(void)
{
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    OK(cuCtxSetCurrent(primary));
}

static void reset(void)
{
    CUresult (*old_form)(CUdevice) = symbol_of("libcuda.so.1", "cuDevicePrimaryCtxReset", true);
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle survivor;
    OK(cuMemCreate(&survivor, 64 * MIB, &properties, 0));
    for (int round = 0; round < 2; round++) {
        hold_all_kinds();
        OK(round ? old_form(0) : cuDevicePrimaryCtxReset(0));
        EQUAL(charged("pinned"), 0);
        start_again();
        HELD(64 * MIB);
        EQUAL(is_pooling(), true);
    }
    OK(cuMemRelease(survivor));
    allocated(LIMIT);
}

static void unseen_reset(void)
{
    hold_all_kinds();
    OK(UNHOOKED(cuDevicePrimaryCtxReset_v2)(0));
    start_again();
    EQUAL(identity(allocated(2 * MIB)) > 0, true);
    HELD(2 * MIB);
}

static void release(void)
{
    unsigned flags;
    int active;
    start_again();
    hold_all_kinds();
    OK(cuDevicePrimaryCtxRelease(0));
    EQUAL(charged("gpu:0"), 42 * MIB);
    EQUAL(is_pooling(), true);
    OK(cuDevicePrimaryCtxRelease(0));
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    EQUAL(active, false);
    EQUAL(charged("gpu:0") + charged("pinned"), 0);
}

static void made_contexts(void)
{
    CUcontext owner;
    unsigned flags;
    int active;
    OK(cuDevicePrimaryCtxRelease(0));
    CUcontext first = new_context(0);
    hold_all_kinds();
    EQUAL(is_pooling(), true);

    CUcontext second = new_context(0);
    CUdeviceptr block = allocated(2 * MIB);
    OK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, block));
    EQUAL(owner == second, true);
    allocated(LIMIT - 42 * MIB); /* takes the other context's cached block away */
    OK(cuCtxDestroy(second));
    EQUAL(charged("gpu:0"), 40 * MIB);
    OK(cuCtxDestroy(first));
    EQUAL(charged("gpu:0") + charged("pinned"), 0);
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    EQUAL(active, false);
}

#if CUDA_VERSION >= 12040
static void green_context(void)
{
    CUdevResource resource = {0};
    CUdevResourceDesc description = NULL;
    CUgreenCtx green = NULL;
    CUcontext context = NULL;
    OK(cuDeviceGetDevResource(0, &resource, CU_DEV_RESOURCE_TYPE_SM));
    OK(cuDevResourceGenerateDesc(&description, &resource, 1));
    OK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    OK(cuCtxFromGreenCtx(&context, green));
    OK(cuCtxSetCurrent(context));
    CUdeviceptr block = allocated(64 * MIB);
    EQUAL(charged("gpu:0"), 64 * MIB);
    OK(cuCtxSetCurrent(primary));
    OK(cuGreenCtxDestroy(green));
    OK(cuMemFree(block));
    EQUAL(charged("gpu:0"), 0);
}
#endif

/* As PyTorch does during a capture. The second allocation needs the cache emptied. */
static void *allocate_relaxed(void *arg)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    size_t free_bytes, total_bytes;
    OK(cuCtxSetCurrent(primary));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    OK(cuMemFree(allocated(4 * MIB)));
    OK(cuMemFree(allocated(240 * MIB)));
    OK(cuMemGetInfo(&free_bytes, &total_bytes));
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    return arg;
}

static void captures(void)
{
    CUstream stream = new_stream();
    CUgraph graph;
    for (int round = 0; round < 2; round++) {
        CUdeviceptr large = allocated(100 * MIB);
        OK(cuMemFree(allocated(4 * MIB)));
        OK(cuMemFree(large));
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        if (round)
            on_other_thread(allocate_relaxed, NULL);
        else
            allocate_relaxed(NULL);
        OK(cuStreamEndCapture(stream, &graph));
        EQUAL(is_pooling(), true);
    }
}

/* Blocks are cached again however the capture ends. */
static void broken_captures(void)
{
    CUstream stream = new_stream();
    CUgraph graph;
    CUdeviceptr block = allocated(MIB);
    EQUAL(cuStreamBeginCapture(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL),
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EQUAL(is_pooling(), true);

    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EQUAL(cuMemFree(block), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    EQUAL(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    OK(cuMemFree(block));
    EQUAL(is_pooling(), true);

    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuStreamDestroy(stream));
    EQUAL(is_pooling(), true);
}

static void reset_in_capture(void)
{
    allocated(MIB);
    OK(cuStreamBeginCapture(new_stream(), CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuDevicePrimaryCtxReset(0));
    start_again();
    EQUAL(is_pooling(), true);
}

static void forking(void)
{
    CUdeviceptr block = allocated(2 * MIB), other;
    int status = -1;
    OK(cuMemFree(allocated(2 * MIB)));
    pid_t child = fork();
    if (!child)
        _exit(cuMemAlloc(&other, 2 * MIB) != CUDA_ERROR_NOT_INITIALIZED ||
              cuMemFree(block) != CUDA_ERROR_NOT_INITIALIZED);
    waitpid(child, &status, 0);
    EQUAL(status, 0);
    EQUAL(is_pooling(), true);
    EQUAL(charged("group/gpu:0"), 4 * MIB);
}

static CUdeviceptr kept_to_the_end;

static void free_at_exit(void)
{
    CUresult result = cuMemFree(kept_to_the_end);
    cuDevicePrimaryCtxRelease(0);
    if (result != CUDA_SUCCESS && result != CUDA_ERROR_DEINITIALIZED)
        _exit(1);
}

static void exiting(void)
{
    OK(atexit(free_at_exit));
    hold_all_kinds();
    kept_to_the_end = allocated(MIB);
}

static void library_is_charged_once(void)
{
    size_t free_bytes, total_bytes, told_free, told_total;
    void *block, *pinned;
    CUdeviceptr plain = allocated(64 * MIB);
    OK(DEVPOOL(devpool_malloc)(&block, 128 * MIB));
    OK(DEVPOOL(devpool_malloc_host)(&pinned, 8 * MIB));
    HELD(192 * MIB);
    EQUAL(charged("pinned"), 8 * MIB);
    OK(DEVPOOL(devpool_mem_get_info)(&free_bytes, &total_bytes));
    OK(cuMemGetInfo(&told_free, &told_total));
    EQUAL(free_bytes == 64 * MIB && total_bytes == LIMIT, true);
    EQUAL(told_free == free_bytes && told_total == total_bytes, true);

    /* Each gives the other what it has cached. */
    OK(DEVPOOL(devpool_free)(block));
    OK(cuMemFree(plain));
    OK(cuMemFree(allocated(LIMIT)));
    OK(DEVPOOL(devpool_malloc)(&block, LIMIT));
    HELD(LIMIT);
}

const test_case process_cases[] = {
    {"reset", reset, false},
    {"unseen_reset", unseen_reset, false},
    {"release", release, false},
    {"made_contexts", made_contexts, false},
#if CUDA_VERSION >= 12040
    {"green_context", green_context, false},
#endif
    {"captures", captures, false},
    {"broken_captures", broken_captures, false},
    {"reset_in_capture", reset_in_capture, true},
    {"forking", forking, false},
    {"exiting", exiting, false},
    {"library_is_charged_once", library_is_charged_once, false},
    {0},
};
