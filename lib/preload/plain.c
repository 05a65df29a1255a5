/* cudaMalloc, its pitched, pinned and managed kin, and their frees. */
#include "preload/holdings.h"

/* In place of cuMemHostAlloc's flags. */
#define BY_ALLOC_HOST (1u << 31)

static CUresult from_driver(dp_block_kind kind, unsigned flags, size_t size, void *out)
{
    if (kind == DP_BLOCK_DEVICE)
        return dp_next.MemAlloc_v2(out, size);
    if (kind == DP_BLOCK_MANAGED)
        return dp_next.MemAllocManaged(out, size, flags);
    return flags == BY_ALLOC_HOST ? dp_next.MemAllocHost_v2(out, size)
                                  : dp_next.MemHostAlloc(out, size, flags);
}

static uintptr_t address_at(dp_block_kind kind, const void *out)
{
    return kind == DP_BLOCK_PINNED ? (uintptr_t)(*(void *const *)out) : *(const CUdeviceptr *)out;
}

static CUresult give(dp_block_kind kind, void *out, uintptr_t address, CUresult result)
{
    if (kind == DP_BLOCK_PINNED)
        *(void **)out = (void *)address;
    else
        *(CUdeviceptr *)out = address;
    return result;
}

/* A refusal nulls the pointer, as the driver's does: programs test the one or the other. */
static DP_NOINLINE CUresult grow(dp_held *model, void *out)
{
    const dp_device *device = model->account->subject.device;
    dp_shortage shortage = {0};
    dp_held *block;
    model->charged = model->size;
    if (device->context.footprint && model->size <= DP_LARGEST_REQUEST)
        model->charged = device->context.footprint(device->state, model->size);
    CUresult result = dp_held_prepare(model, &block);
    if (result != CUDA_SUCCESS)
        return give(model->kind, out, 0, result);
    do
        result = from_driver(model->kind, model->flags, model->size, out);
    while (dp_account_relieve(model->account, result, model->charged, &shortage));
    uintptr_t address = result ? 0 : address_at(model->kind, out);
    return give(model->kind, out, address, dp_held_commit(block, result, address, NULL));
}

/* `out` is a CUdeviceptr's place, or for pinned memory a pointer's. */
static CUresult allocate(dp_block_kind kind, unsigned flags, size_t asked, void *out, void *caller)
{
    dp_held model = {.kind = kind, .flags = flags, .asked = asked, .size = asked};
    int card;
    if (!asked || !out || !dp_hooks_active() ||
        !dp_context_current(&model.context, &card, &model.reusable))
        return from_driver(kind, flags, asked, out);
    CUresult result = dp_account_open(kind == DP_BLOCK_PINNED ? DP_ON_HOST : card, &model.account);
    if (result != CUDA_SUCCESS)
        return give(kind, out, 0, result);
    model.site = dp_account_site(model.account, caller);
    model.reusable &=
        kind != DP_BLOCK_MANAGED && model.account->caches && asked <= DP_LARGEST_REQUEST;
    if (!model.reusable)
        return grow(&model, out);

    model.size = dp_cache_round(asked);
    uintptr_t address = dp_cache_take(&model);
    return address ? give(kind, out, address, CUDA_SUCCESS) : grow(&model, out);
}

CUresult dp_hook_MemAlloc_v2(CUdeviceptr *address, size_t size)
{
    return allocate(DP_BLOCK_DEVICE, 0, size, address, DP_CALLER);
}

/* The driver's rows start where a texture may. */
CUresult dp_hook_MemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                                  unsigned element)
{
    CUdevice card;
    int alignment = 0;
    size_t size;
    if (!address || !pitch || !width || !height ||
        (element != 4 && element != 8 && element != 16) || width > DP_LARGEST_REQUEST ||
        !dp_hooks_active() || dp_cu.CtxGetDevice(&card) ||
        dp_cu.DeviceGetAttribute(&alignment, CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT, card) ||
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
    return address && dp_hooks_active() ? dp_cache_free(DP_BLOCK_DEVICE, address)
                                        : dp_next.MemFree_v2(address);
}

CUresult dp_hook_MemFreeHost(void *ptr)
{
    return ptr && dp_hooks_active() ? dp_cache_free(DP_BLOCK_PINNED, (uintptr_t)ptr)
                                    : dp_next.MemFreeHost(ptr);
}
