/* Questions about a pointer, and calls that leave a mark on its allocation. The driver knows a
 * block by its rounded size, and a cached one as live; the program is told neither. */
#include "preload/accounts.h"

static devpool_pool *pool_around(CUdeviceptr address, void **start)
{
    return dp_hooks_active() ? dp_pool_around(&dp_account_spans, (void *)address, start) : NULL;
}

/* What the program asked for, or 0 if the block is not one that the cache rounds or keeps. */
static size_t asked_at(CUdeviceptr address, bool *is_freed)
{
    void *start;
    dp_whole_block block = {0};
    devpool_pool *pool = pool_around(address, &start);
    *is_freed = pool && !dp_whole_find(pool, start, &block);
    return block.size != block.asked ? block.asked : 0;
}

/* The driver says of this, too, that it belongs to no allocation. */
#define NOWHERE ((CUdeviceptr)4096)

CUresult dp_hook_MemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    bool is_freed;
    size_t asked = asked_at(address, &is_freed);
    CUresult result = dp_next.MemGetAddressRange_v2(base, size, is_freed ? NOWHERE : address);
    if (result == CUDA_SUCCESS && size && asked)
        *size = asked;
    return result;
}

CUresult dp_hook_PointerGetAttribute(void *value, CUpointer_attribute attribute,
                                     CUdeviceptr address)
{
    bool is_freed;
    size_t asked = asked_at(address, &is_freed);
    CUresult result = dp_next.PointerGetAttribute(value, attribute, is_freed ? NOWHERE : address);
    if (result == CUDA_SUCCESS && attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE && asked)
        *(size_t *)value = asked;
    return result;
}

CUresult dp_hook_PointerGetAttributes(unsigned count, CUpointer_attribute *attributes,
                                      void **values, CUdeviceptr address)
{
    bool is_freed;
    size_t asked = asked_at(address, &is_freed);
    CUresult result =
        dp_next.PointerGetAttributes(count, attributes, values, is_freed ? NOWHERE : address);
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE && asked && !is_freed)
            *(size_t *)values[i] = asked;
        if (attributes[i] == CU_POINTER_ATTRIBUTE_HOST_POINTER && is_freed &&
            *(void **)values[i] == (void *)NOWHERE)
            *(void **)values[i] = (void *)address;
    }
    return result;
}

/* A later allocation must have neither this one's handles nor its settings, so it is not cached. */
static CUresult mark(CUresult result, CUdeviceptr address)
{
    void *start;
    devpool_pool *pool = result == CUDA_SUCCESS ? pool_around(address, &start) : NULL;
    if (pool)
        dp_whole_forbid_reuse(pool, start);
    return result;
}

CUresult dp_hook_PointerSetAttribute(const void *value, CUpointer_attribute attribute,
                                     CUdeviceptr address)
{
    return mark(dp_next.PointerSetAttribute(value, attribute, address), address);
}

CUresult dp_hook_IpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    return mark(dp_next.IpcGetMemHandle(handle, address), address);
}

CUresult dp_hook_MemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size,
                                             CUmemRangeHandleType type, unsigned long long flags)
{
    return mark(dp_next.MemGetHandleForAddressRange(handle, address, size, type, flags), address);
}
