/* Stands in for compute-sanitizer's library, and prints what it is told through NVTX. */
#include <nvtx3/nvToolsExtMem.h>
#include <stdio.h>

static nvtxMemHeapHandle_t add_heap(nvtxDomainHandle_t domain, const nvtxMemHeapDesc_t *heap)
{
    const nvtxMemVirtualRangeDesc_t *bytes = heap->typeSpecificDesc;
    (void)domain;
    fprintf(stderr, "+heap %p %zu\n", bytes->ptr, bytes->size);
    return (nvtxMemHeapHandle_t)bytes->ptr;
}

static void remove_heap(nvtxDomainHandle_t domain, nvtxMemHeapHandle_t heap)
{
    (void)domain;
    fprintf(stderr, "-heap %p\n", (void *)heap);
}

static void add_region(nvtxDomainHandle_t domain, const nvtxMemRegionsRegisterBatch_t *batch)
{
    const nvtxMemVirtualRangeDesc_t *bytes = batch->regionDescElements;
    (void)domain;
    fprintf(stderr, "+region %p %zu %p\n", bytes->ptr, bytes->size, (void *)batch->heap);
}

static void remove_region(nvtxDomainHandle_t domain, const nvtxMemRegionsUnregisterBatch_t *batch)
{
    (void)domain;
    fprintf(stderr, "-region %p\n", batch->refElements->pointer);
}

int InitializeInjectionNvtxExtension(nvtxExtModuleInfo_t *module)
{
    intptr_t *slots = module->segments->functionSlots;
    slots[NVTX3EXT_CBID_nvtxMemHeapRegister] = (intptr_t)add_heap;
    slots[NVTX3EXT_CBID_nvtxMemHeapUnregister] = (intptr_t)remove_heap;
    slots[NVTX3EXT_CBID_nvtxMemRegionsRegister] = (intptr_t)add_region;
    slots[NVTX3EXT_CBID_nvtxMemRegionsUnregister] = (intptr_t)remove_region;
    return 1;
}
