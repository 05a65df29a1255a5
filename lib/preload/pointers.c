/* Questions about a pointer, and calls that leave a mark on its allocation. The driver knows a
 * block by its rounded size or by its pages, and a cached one as live; the program is told none of
 * that. */
#include "preload/physical.h"
#include <devpool/malloc.h>

static devpool_pool *pool_around(CUdeviceptr address, void **start)
{
    return dp_hooks_active() ? dp_pool_around(&dp_account_spans, (void *)address, start) : NULL;
}

/* Where the program's view of a block differs from the driver's. */
typedef struct view {
    bool is_freed;
    size_t asked;           /* or 0 */
    CUdeviceptr start;      /* of a block on pages, or 0 */
    dp_cuda_context *owner; /* likewise */
} view;

static view view_of(CUdeviceptr address)
{
    view v = {0};
    void *start;
    dp_whole_block block = {0};
    devpool_pool *pool = pool_around(address, &start);
    if (pool) {
        v.is_freed = !dp_whole_find(pool, start, &block);
        v.asked = block.size != block.asked ? block.asked : 0;
    } else if (dp_hooks_active() && (pool = dp_paged_pool_around(address, &v.owner))) {
        v.start = (CUdeviceptr)dp_pool_block_around(pool, (void *)address, &v.asked);
        v.is_freed = !v.start;
    }
    return v;
}

/* The driver says of this, too, that it belongs to no allocation. */
#define NOWHERE ((CUdeviceptr)4096)

CUresult dp_hook_MemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    view v = view_of(address);
    CUresult result = dp_next.MemGetAddressRange_v2(base, size, v.is_freed ? NOWHERE : address);
    if (result == CUDA_SUCCESS && size && v.asked)
        *size = v.asked;
    if (result == CUDA_SUCCESS && base && v.start)
        *base = v.start;
    return result;
}

/* A page that has overflowed is still device memory to the program. */
static void correct(const view *v, CUpointer_attribute attribute, void *value)
{
    if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE && v->asked && !v->is_freed)
        *(size_t *)value = v->asked;
    if (!v->start)
        return;
    if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
        *(CUdeviceptr *)value = v->start;
    else if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
        *(CUcontext *)value = v->owner->handle;
    else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = CU_MEMORYTYPE_DEVICE;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = v->owner->gpu;
    else if (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER)
        *(void **)value = NULL;
}

CUresult dp_hook_PointerGetAttribute(void *value, CUpointer_attribute attribute,
                                     CUdeviceptr address)
{
    view v = view_of(address);
    CUresult result = dp_next.PointerGetAttribute(value, attribute, v.is_freed ? NOWHERE : address);
    if (result == CUDA_SUCCESS)
        correct(&v, attribute, value);
    return result;
}

CUresult dp_hook_PointerGetAttributes(unsigned count, CUpointer_attribute *attributes,
                                      void **values, CUdeviceptr address)
{
    view v = view_of(address);
    CUresult result =
        dp_next.PointerGetAttributes(count, attributes, values, v.is_freed ? NOWHERE : address);
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++) {
        correct(&v, attributes[i], values[i]);
        if (attributes[i] == CU_POINTER_ATTRIBUTE_HOST_POINTER && v.is_freed &&
            *(void **)values[i] == (void *)NOWHERE)
            *(void **)values[i] = (void *)address;
    }
    return result;
}

static void explain_refusal(const char *call)
{
    static _Atomic(const char *) last;
    if (atomic_exchange(&last, call) != call)
        dp_log(DEVPOOL_LOG_ERROR,
               "%s does not work on this memory, which under --swap and --overflow is made of "
               "pages so that it can move. Run this program with --swap-exempt in place of "
               "--swap. PyTorch can also share its tensors under --torch",
               call);
}

CUresult dp_note_handle(CUresult result, CUdeviceptr address, const char *call)
{
    void *start;
    dp_cuda_context *owner;
    devpool_pool *pool = pool_around(address, &start);
    if (pool && result == CUDA_SUCCESS)
        dp_whole_forbid_reuse(pool, start);
    if (pool || !dp_hooks_active() || !dp_hooks_use_pages())
        return result;
    if (result == CUDA_SUCCESS)
        dp_keep_in_place((void *)address);
    else if (call && (dp_paged_pool_around(address, &owner) || devpool_owns((void *)address)))
        explain_refusal(call);
    return result;
}

CUresult dp_hook_PointerSetAttribute(const void *value, CUpointer_attribute attribute,
                                     CUdeviceptr address)
{
    dp_physical_keep(address, 1);
    return dp_note_handle(dp_next.PointerSetAttribute(value, attribute, address), address,
                          "cuPointerSetAttribute");
}

CUresult dp_hook_IpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    return dp_note_handle(dp_next.IpcGetMemHandle(handle, address), address, "cuIpcGetMemHandle");
}

CUresult dp_hook_MemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size,
                                             CUmemRangeHandleType type, unsigned long long flags)
{
    dp_physical_keep(address, size);
    return dp_note_handle(dp_next.MemGetHandleForAddressRange(handle, address, size, type, flags),
                          address, "cuMemGetHandleForAddressRange");
}
