/* cudaMalloc, its pitched, pinned and managed kin, and their frees. */
#include "preload/accounts.h"
#include <string.h>

/* In place of cuMemHostAlloc's flags. */
#define BY_ALLOC_HOST (1u << 31)

/* The driver gives larger allocations whole chunks, so rounding up to those costs nothing. Smaller
 * ones are rounded up by at most an eighth, so that similar sizes share cached blocks. */
static size_t rounded(size_t asked)
{
    const size_t chunk = 2 * DP_MIB;
    return dp_round_up(asked,
                       asked > chunk / 2 ? chunk : dp_max(((size_t)1 << dp_log2(asked)) / 8, 512));
}

static CUresult from_driver(dp_block_kind kind, unsigned flags, size_t size, void *out)
{
    if (kind == DP_BLOCK_DEVICE)
        return dp_next.MemAlloc_v2(out, size);
    if (kind == DP_BLOCK_MANAGED)
        return dp_next.MemAllocManaged(out, size, flags);
    return flags == BY_ALLOC_HOST ? dp_next.MemAllocHost_v2(out, size)
                                  : dp_next.MemHostAlloc(out, size, flags);
}

/* Addresses and pointers are both 64 bits wide wherever the shim runs. */
static CUresult call_driver(dp_allocation *a)
{
    return from_driver(a->origin->kind, a->origin->flags, a->size, &a->address);
}

/* `out` is a CUdeviceptr's place, or for pinned memory a pointer's. A refusal nulls it, as the
 * driver's does: programs test the one or the other. */
static CUresult allocate(dp_block_kind kind, unsigned flags, size_t asked, void *out, void *caller)
{
    dp_allocation a = {.asked = asked, .caller = caller, .call = call_driver};
    dp_cuda_context *context;
    int gpu;
    if (!asked || !out || !dp_hooks_active() ||
        !dp_cuda_context_current(&context, &gpu, &a.is_reusable))
        return from_driver(kind, flags, asked, out);
    if (kind == DP_BLOCK_DEVICE && context && dp_hooks_use_pages())
        return dp_paged_allocate(context, asked, DEVPOOL_NO_STREAM, out);
    CUresult result =
        dp_origin_of(kind == DP_BLOCK_PINNED ? DP_ON_HOST : gpu, context, kind, flags, &a.origin);
    if (result == CUDA_SUCCESS) {
        a.is_reusable &=
            kind != DP_BLOCK_MANAGED && a.origin->account->caches && asked <= DP_LARGEST_REQUEST;
        a.size = a.is_reusable ? rounded(asked) : asked;
        result = dp_allocate(&a);
    }
    memcpy(out, &a.address, sizeof a.address);
    return result;
}

CUresult dp_hook_MemAlloc_v2(CUdeviceptr *address, size_t size)
{
    return allocate(DP_BLOCK_DEVICE, 0, size, address, DP_CALLER);
}

/* The driver's rows start where a texture may. */
CUresult dp_hook_MemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                                  unsigned element)
{
    CUdevice gpu;
    int alignment = 0;
    size_t size;
    if (!address || !pitch || !width || !height ||
        (element != 4 && element != 8 && element != 16) || width > DP_LARGEST_REQUEST ||
        !dp_hooks_active() || dp_cu.CtxGetDevice(&gpu) ||
        dp_cu.DeviceGetAttribute(&alignment, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, gpu) ||
        __builtin_mul_overflow(dp_round_up(width, (size_t)alignment), height, &size))
        return dp_next.MemAllocPitch_v2(address, pitch, width, height, element);
    CUresult result = allocate(DP_BLOCK_DEVICE, 0, size, address, DP_CALLER);
    if (result == CUDA_SUCCESS)
        *pitch = size / height;
    return result;
}

CUresult dp_hook_MemAllocHost_v2(void **ptr, size_t size)
{
    return allocate(DP_BLOCK_PINNED, BY_ALLOC_HOST, size, ptr, DP_CALLER);
}

CUresult dp_hook_MemHostAlloc(void **ptr, size_t size, unsigned flags)
{
    return flags == BY_ALLOC_HOST ? dp_next.MemHostAlloc(ptr, size, flags)
                                  : allocate(DP_BLOCK_PINNED, flags, size, ptr, DP_CALLER);
}

CUresult dp_hook_MemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags)
{
    return allocate(DP_BLOCK_MANAGED, flags, size, address, DP_CALLER);
}

CUresult dp_hook_MemFree_v2(CUdeviceptr address)
{
    dp_cuda_context *owner;
    if (!address || !dp_hooks_active())
        return dp_next.MemFree_v2(address);
    devpool_pool *pages = dp_paged_pool_around(address, &owner);
    return pages ? dp_paged_free(pages, owner, address, DEVPOOL_NO_STREAM)
                 : dp_free(DP_BLOCK_DEVICE, address);
}

CUresult dp_hook_MemFreeHost(void *ptr)
{
    return ptr && dp_hooks_active() ? dp_free(DP_BLOCK_PINNED, (uintptr_t)ptr)
                                    : dp_next.MemFreeHost(ptr);
}
