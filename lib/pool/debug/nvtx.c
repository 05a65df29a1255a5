/* NVTX's memory interface, through which compute-sanitizer learns of segments and their blocks. It
 * is only headers, and its first call loads the tool's library. */
#include "pool/parts.h"
#include <stdlib.h>

#if defined(HAVE_CUDA) && __has_include(<nvtx3/nvToolsExtMem.h>)
#include <nvtx3/nvToolsExtMem.h>

/* Profilers attach through NVTX too, and must see the pool as it normally is. */
bool dp_nvtx_is_wanted(void)
{
    return getenv("NV_SANITIZER_INJECTION_PORT_BASE") != NULL;
}

static nvtxDomainHandle_t domain;

static void make_domain(void)
{
    domain = nvtxDomainCreateA("devpool");
}

void dp_nvtx_heap(dp_span *span, bool exists)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    nvtxMemVirtualRangeDesc_t bytes = {span->size, (const void *)span->start};
    nvtxMemHeapDesc_t heap = {.extCompatID = NVTX_EXT_COMPATID_MEM,
                              .structSize = sizeof heap,
                              .usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR,
                              .type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS,
                              .typeSpecificDescSize = sizeof bytes,
                              .typeSpecificDesc = &bytes};
    pthread_once(&once, make_domain);
    if (exists)
        span->heap = nvtxMemHeapRegister(domain, &heap);
    else
        nvtxMemHeapUnregister(domain, span->heap);
}

void dp_nvtx_region(const dp_range *block, bool exists)
{
    nvtxMemVirtualRangeDesc_t bytes = {block->asked, (const void *)block->start};
    nvtxMemRegionRef_t start = {.pointer = bytes.ptr};
    nvtxMemRegionsRegisterBatch_t added = {.extCompatID = NVTX_EXT_COMPATID_MEM,
                                           .structSize = sizeof added,
                                           .regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS,
                                           .heap = block->span->heap,
                                           .regionCount = 1,
                                           .regionDescElementSize = sizeof bytes,
                                           .regionDescElements = &bytes};
    nvtxMemRegionsUnregisterBatch_t removed = {.extCompatID = NVTX_EXT_COMPATID_MEM,
                                               .structSize = sizeof removed,
                                               .refType = NVTX_MEM_REGION_REF_TYPE_POINTER,
                                               .refCount = 1,
                                               .refElementSize = sizeof start,
                                               .refElements = &start};
    if (exists)
        nvtxMemRegionsRegister(domain, &added);
    else
        nvtxMemRegionsUnregister(domain, &removed);
}
#else
bool dp_nvtx_is_wanted(void)
{
    return false;
}

void dp_nvtx_heap(dp_span *span, bool exists)
{
    (void)span, (void)exists;
}

void dp_nvtx_region(const dp_range *block, bool exists)
{
    (void)block, (void)exists;
}
#endif
