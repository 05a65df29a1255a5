/* Plain, pitched and pinned allocations. */
#include "cases.h"
#include <devpool/limit.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static void reuse(void)
{
    CUdeviceptr block = allocated(3 * MIB), other;
    unsigned long long first = identity(block);
    OK(cuMemFree(block));
    HELD(4 * MIB);
    EQUAL(identity(block = allocated(4 * MIB - 1)), first);
    EQUAL(identity(allocated(4 * MIB)) == first, false);

    EQUAL(cuMemFree(block + 512), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree(block));
    EQUAL(cuMemFree(block), CUDA_ERROR_INVALID_VALUE);
    EQUAL(cuMemFreeAsync(block, NULL), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemFree(0));
    EQUAL(cuMemAlloc(&other, 0), UNHOOKED(cuMemAlloc_v2)(&other, 0));
    REFUSED(cuMemAlloc(&other, SIZE_MAX));
    REFUSED(cuMemAlloc(&other, SIZE_MAX - 3));
    REFUSED(cuMemAlloc(&other, (size_t)1 << 63));
    HELD(8 * MIB);
}

static void expect_gpu(size_t free_wanted)
{
    int (*info)(void *, void *) = symbol_of("libnvidia-ml.so.1", "nvmlDeviceGetMemoryInfo", true);
    int (*info2)(void *, void *) =
        symbol_of("libnvidia-ml.so.1", "nvmlDeviceGetMemoryInfo_v2", true);
    unsigned long long v1[3] = {0}, v2[5] = {2 << 24 | sizeof v2};
    size_t free_bytes = 0, total_bytes = 0, size = 0;
    OK(cuDeviceTotalMem(&size, 0));
    OK(cuMemGetInfo(&free_bytes, &total_bytes));
    OK(info(nvml_gpu(), v1));
    OK(info2(nvml_gpu(), v2));
    EQUAL(size, LIMIT);
    EQUAL(total_bytes, LIMIT);
    EQUAL(free_bytes, free_wanted);
    EQUAL(v1[0] == LIMIT && v1[1] == free_wanted && v1[2] == LIMIT - free_wanted, true);
    EQUAL(v2[1] == LIMIT && !v2[2] && v2[3] == free_wanted && v2[4] == v1[2], true);
}

static void limit(void)
{
    CUdeviceptr block, other = 7;
    expect_gpu(LIMIT);
    block = allocated(100 * MIB);
    expect_gpu(LIMIT - 100 * MIB);
    OK(cuMemFree(block));
    expect_gpu(LIMIT);
    REFUSED(cuMemAlloc(&other, LIMIT + 1));
    HELD(100 * MIB);
    block = allocated(LIMIT);
    REFUSED(cuMemAlloc(&other, 1));
    EQUAL(other, 0);
    expect_gpu(0);
    HELD(LIMIT);
    OK(cuMemFree(block));

    int count = 0;
    while (count < 1000 && cuMemAlloc(&other, 700000) == CUDA_SUCCESS)
        count++;
    EQUAL(count, LIMIT / MIB);
    HELD_WITHIN(on_stand_in ? 0 : LIMIT, LIMIT);
}

static void lowered_limit(void)
{
    CUdeviceptr kept = allocated(64 * MIB), late = allocated(32 * MIB), other;
    OK(cuMemFree(allocated(16 * MIB)));
    OK(DEVPOOL(devpool_limit_set)("gpu:0", 80 * MIB));
    HELD(96 * MIB);
    REFUSED(cuMemAlloc(&other, 16 * MIB));
    OK(cuMemFree(late));
    HELD(64 * MIB);
    EQUAL(is_pooling(), true);
    OK(cuMemFree(kept));
}

static void *free_block(void *block)
{
    OK(cuMemFree(*(CUdeviceptr *)block));
    return NULL;
}

static void frees_wait(void)
{
    atomic_bool done;
    void *pinned;
    CUdeviceptr block = allocated(MIB);
    start_work(&done);
    OK(cuMemFree(block));
    EQUAL(done, true);

    block = allocated(MIB);
    start_work(&done);
    on_other_thread(free_block, &block); /* which has no context */
    EQUAL(done, true);

    OK(cuMemAllocHost(&pinned, MIB));
    CUcontext other = new_context(0);
    start_work(&done);
    OK(cuCtxPopCurrent(&other));
    OK(cuMemFreeHost(pinned));
    EQUAL(done, true);
}

static void frees_wait_for_peers(void)
{
    atomic_bool done;
    CUcontext peer;
    CUdeviceptr block = allocated(MIB), second = allocated(MIB);
    OK(cuDevicePrimaryCtxRetain(&peer, 1));
    OK(cuCtxSetCurrent(peer));
    start_work(&done);
    OK(cuMemFree(block));
    EQUAL(done, false);
    OK(cuCtxEnablePeerAccess(primary, 0));
    OK(cuMemFree(second));
    EQUAL(done, true);

    allocated(LIMIT);
    EQUAL(charged("gpu:1"), LIMIT);
    HELD(2 * MIB);
}

static void pitched(void)
{
    static const size_t widths[] = {1, 511, 512, 513, 4000, 100000};
    CUdeviceptr block, theirs;
    size_t pitch, their_pitch;
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        OK(UNHOOKED(cuMemAllocPitch_v2)(&theirs, &their_pitch, widths[i], 100, 4));
        OK(cuMemFree(theirs));
        OK(cuMemAllocPitch(&block, &pitch, widths[i], 100, 4));
        EQUAL(pitch, their_pitch);
        EQUAL(block % 512, 0);
        unsigned long long first = identity(block);
        OK(cuMemFree(block));
        OK(cuMemAllocPitch(&block, &pitch, widths[i], 100, 16));
        EQUAL(identity(block), first);
    }
    EQUAL(cuMemAllocPitch(&block, &pitch, 100, 100, 3), CUDA_ERROR_INVALID_VALUE);
    REFUSED(cuMemAllocPitch(&block, &pitch, MIB, LIMIT / MIB, 4));
}

static void pinned(void)
{
    void *block, *other;
    unsigned flags;
    OK(DEVPOOL(devpool_limit_set)("pinned", 16 * MIB));
    OK(cuMemHostAlloc(&block, 4 * MIB, CU_MEMHOSTALLOC_WRITECOMBINED));
    unsigned long long first = identity((uintptr_t)block);
    OK(cuMemFreeHost(block));
    EQUAL(cuMemFreeHost(block), CUDA_ERROR_INVALID_VALUE);
    OK(cuMemAllocHost(&other, 4 * MIB));
    OK(cuMemHostGetFlags(&flags, other));
    EQUAL(flags & CU_MEMHOSTALLOC_WRITECOMBINED, 0);
    OK(cuMemHostAlloc(&block, 3 * MIB, CU_MEMHOSTALLOC_WRITECOMBINED));
    EQUAL(identity((uintptr_t)block), first);
    EQUAL(charged("pinned"), 8 * MIB);
    OK(cuMemFreeHost(block));
    OK(cuMemAllocHost(&block, 12 * MIB));
    REFUSED(cuMemAllocHost(&block, 1));
    EQUAL(charged("gpu:0"), 0);
}

static void address_ranges(void)
{
    static const size_t sizes[] = {1, 1000, 70001, 3 * MIB, 3 * MIB + 1};
    CUpointer_attribute both[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                  CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    CUdeviceptr base, theirs;
    size_t size;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        OK(UNHOOKED(cuMemAlloc_v2)(&theirs, sizes[i]));
        OK(cuMemGetAddressRange(&base, &size, theirs));
        EQUAL(size, sizes[i]);
        OK(cuMemFree(theirs));
        CUresult when_freed = UNHOOKED(cuMemGetAddressRange_v2)(&base, &size, theirs);

        CUdeviceptr block = allocated(sizes[i]), last = block + sizes[i] - 1;
        OK(cuMemGetAddressRange(&base, &size, last));
        EQUAL(base == block && size == sizes[i], true);
        base = size = 0;
        OK(cuPointerGetAttributes(2, both, (void *[]){&base, &size}, last));
        EQUAL(base == block && size == sizes[i], true);
        size = 0;
        OK(cuPointerGetAttribute(&size, both[1], block));
        EQUAL(size, sizes[i]);
        OK(cuMemFree(block));
        EQUAL(cuMemGetAddressRange(&base, &size, block), when_freed);
        EQUAL(cuPointerGetAttribute(&size, both[1], block), CUDA_ERROR_INVALID_VALUE);
    }
}

static void read_in_child(const CUipcMemHandle *handle, CUdeviceptr block)
{
    CUresult (*fill)(CUdeviceptr, unsigned char, size_t) =
        symbol_of("libcuda.so.1", "cuMemsetD8_v2", true);
    char text[2 * sizeof *handle + 1] = "";
    pid_t child;
    int status = -1;
    for (size_t i = 0; i < 2 * sizeof *handle; i++)
        text[i] = (char)('a' + (handle->reserved[i / 2] >> (i % 2 ? 0 : 4) & 15));
    OK(fill(block, 0x5a, 3 * MIB));
    OK(cuCtxSynchronize());
    OK(posix_spawn(&child, "/proc/self/exe", NULL, NULL,
                   (char *[]){"cases", "read-ipc", text, NULL}, environ));
    waitpid(child, &status, 0);
    EQUAL(status, 0);
}

static void ipc(void)
{
    CUipcMemHandle handle;
    OK(cuMemFree(allocated(4 * MIB)));
    CUdeviceptr block = allocated(3 * MIB);
    OK(cuIpcGetMemHandle(&handle, block));
    if (!on_stand_in)
        read_in_child(&handle, block);
    OK(cuMemFree(block));
    HELD(0);

    OK(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                             block = allocated(MIB)));
    OK(cuMemFree(block));
    HELD(0);
    if (on_stand_in) {
        OK(cuMemGetHandleForAddressRange(&handle, block = allocated(MIB), MIB,
                                         CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
        OK(cuMemFree(block));
        HELD(0);
    }
}

static void cache_is_bounded(void)
{
    for (size_t size = 2 * MIB; size <= 40 * MIB; size += 2 * MIB)
        OK(cuMemFree(allocated(size)));
    HELD_WITHIN(40 * MIB, 104 * MIB);

    atomic_bool done;
    if (on_stand_in) { /* where work never ends by itself */
        start_work(&done);
        allocated(100 * MIB);
        EQUAL(done, false);
        OK(cuCtxSynchronize());
    }
}

/* The stand-in's card has 4 GiB. */
static void full_gpu(void)
{
    CUdeviceptr blocks[4], outside;
    OK(DEVPOOL(devpool_limit_set)("group/gpu:0", 0));
    for (int i = 0; i < 4; i++)
        blocks[i] = allocated(200 * MIB);
    for (int i = 0; i < 4; i++)
        OK(cuMemFree(blocks[i]));
    HELD(400 * MIB); /* an eighth of the card, at most */

    OK(UNHOOKED(cuMemAlloc_v2)(&outside, 3600 * MIB));
    CUdeviceptr block = allocated(450 * MIB);
    REFUSED(cuMemAlloc(blocks, 100 * MIB));
    EQUAL(is_pooling(), false);
    OK(cuMemFree(block));
    EQUAL(charged("gpu:0"), 0);
    EQUAL(is_pooling(), true);
}

static void *churn(void *seed)
{
    CUdeviceptr blocks[8] = {0};
    CUstream stream;
    OK(cuCtxSetCurrent(primary));
    stream = new_stream();
    for (int i = 0; i < 1500; i++) {
        CUdeviceptr *slot = &blocks[rand_r(seed) % 8], base;
        size_t size = (size_t)1 << (8 + rand_r(seed) % 18), told;
        OK(!*slot || rand_r(seed) % 8 ? cuMemFree(*slot) : cuMemFreeAsync(*slot, stream));
        *slot = 0;
        CUresult result = i % 16 ? cuMemAlloc(slot, size - 1) : cuMemAllocAsync(slot, size, stream);
        EQUAL(result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY, true);
        if (i % 16 == 0)
            OK(cuStreamSynchronize(stream));
        else if (*slot && !cuMemGetAddressRange(&base, &told, *slot))
            EQUAL(told, size - 1); /* not so if another thread had the block too */
        WITHIN(charged("gpu:0"), 0, LIMIT);
    }
    for (int i = 0; i < 8; i++)
        OK(cuMemFree(blocks[i]));
    return NULL;
}

static void threads(void)
{
    pthread_t four[4];
    unsigned seeds[4] = {1, 2, 3, 4};
    for (int i = 0; i < 4; i++)
        OK(pthread_create(&four[i], NULL, churn, &seeds[i]));
    for (int i = 0; i < 4; i++)
        OK(pthread_join(four[i], NULL));
    allocated(LIMIT);
    HELD(LIMIT);
}

const test_case pooled_cases[] = {
    {"reuse", reuse, false},
    {"limit", limit, false},
    {"lowered_limit", lowered_limit, false},
    {"frees_wait", frees_wait, false},
    {"frees_wait_for_peers", frees_wait_for_peers, true},
    {"pitched", pitched, false},
    {"pinned", pinned, false},
    {"address_ranges", address_ranges, false},
    {"ipc", ipc, false},
    {"cache_is_bounded", cache_is_bounded, false},
    {"full_card", full_gpu, true},
    {"threads", threads, false},
    {0},
};
