/* Memory from cuMemCreate. It lives until every handle to it is released and every mapping of it is
 * gone, and belongs to no context. */
#include "preload/accounts.h"
#include <search.h>
#include <stdlib.h>

typedef struct memory {
    uintptr_t block; /* its made-up address */
    size_t references;
} memory;

/* A handle, whose `last` is its `first`, or a mapping. */
typedef struct reference {
    uintptr_t first, last;
    size_t count; /* retaining gives the same handle again */
    memory *memory;
} reference;

/* Held across the driver's calls that end a reference, since it may reuse the handle or the address
 * at once. Comes before the pools' locks. */
static pthread_mutex_t references_lock = PTHREAD_MUTEX_INITIALIZER;
static void *handles, *mappings; /* search trees */

static int compare(const void *first, const void *second)
{
    const reference *a = first, *b = second;
    return (a->first > b->last) - (a->last < b->first);
}

static reference *find(void **tree, uintptr_t first, uintptr_t last)
{
    reference **found = tfind(&(reference){.first = first, .last = last}, tree, compare);
    return found ? *found : NULL;
}

/* Without host memory the reference is never taken back, so the memory stays charged. */
static void add(void **tree, uintptr_t first, uintptr_t last, memory *target)
{
    reference *r = find(tree, first, last);
    target->references++;
    if (r) {
        r->count++;
    } else if ((r = malloc(sizeof *r))) {
        *r = (reference){first, last, 1, target};
        if (!tsearch(r, tree, compare))
            free(r);
    }
}

static void drop(void **tree, reference *r)
{
    memory *target = r->memory;
    if (!--r->count) {
        tdelete(r, tree, compare);
        free(r);
    }
    if (!--target->references) {
        dp_free_through(target->block, NULL, NULL, NULL);
        free(target);
    }
}

typedef struct creation {
    CUmemGenericAllocationHandle *handle;
    const CUmemAllocationProp *properties;
    unsigned long long flags;
} creation;

static CUresult create(dp_allocation *a)
{
    const creation *c = a->arg;
    return dp_next.MemCreate(c->handle, a->size, c->properties, c->flags);
}

CUresult dp_hook_MemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                           const CUmemAllocationProp *properties, unsigned long long flags)
{
    dp_allocation a = {.asked = size,
                       .size = size,
                       .caller = DP_CALLER,
                       .call = create,
                       .arg = &(creation){handle, properties, flags}};
    if (!handle || !size || !properties || !dp_hooks_active())
        return create(&a);
    memory *made = malloc(sizeof *made);
    CUresult result = made ? dp_origin_of(dp_gpu_of_location(properties->location), NULL,
                                          DP_BLOCK_PHYSICAL, 0, &a.origin)
                           : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS || (result = dp_allocate(&a)) != CUDA_SUCCESS) {
        free(made);
        return result;
    }
    *made = (memory){a.address, 0};
    pthread_mutex_lock(&references_lock);
    add(&handles, *handle, *handle, made);
    pthread_mutex_unlock(&references_lock); /* NOLINT(clang-analyzer-unix.Malloc): see add */
    return result;
}

CUresult dp_hook_MemRelease(CUmemGenericAllocationHandle handle)
{
    if (!dp_hooks_active())
        return dp_next.MemRelease(handle);
    DP_LOCK_UNTIL_END(&references_lock);
    CUresult result = dp_next.MemRelease(handle);
    reference *r = result == CUDA_SUCCESS ? find(&handles, handle, handle) : NULL;
    if (r)
        drop(&handles, r);
    return result;
}

CUresult dp_hook_MemUnmap(CUdeviceptr address, size_t size)
{
    if (!size || !dp_hooks_active())
        return dp_next.MemUnmap(address, size);
    DP_LOCK_UNTIL_END(&references_lock);
    CUresult result = dp_next.MemUnmap(address, size);
    for (reference *r; !result && (r = find(&mappings, address, address + (size - 1)));)
        drop(&mappings, r);
    return result;
}

/* If `key` is a reference in `known`, its memory now has one more. */
static void follow(void **known, uintptr_t key, void **tree, uintptr_t first, uintptr_t last)
{
    if (!dp_hooks_active())
        return;
    DP_LOCK_UNTIL_END(&references_lock);
    const reference *r = find(known, key, key);
    if (r)
        add(tree, first, last, r->memory);
}

CUresult dp_hook_MemMap(CUdeviceptr address, size_t size, size_t offset,
                        CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    CUresult result = dp_next.MemMap(address, size, offset, handle, flags);
    if (result == CUDA_SUCCESS)
        follow(&handles, handle, &mappings, address, address + (size - 1));
    return result;
}

CUresult dp_hook_MemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = dp_next.MemRetainAllocationHandle(handle, address);
    if (result == CUDA_SUCCESS)
        follow(&mappings, (uintptr_t)address, &handles, *handle, *handle);
    return dp_note_handle(result, (CUdeviceptr)address, NULL);
}

/* Its exporter pays for imported memory. That may be this process, under the same handle. */
CUresult dp_hook_MemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                              CUmemAllocationHandleType type)
{
    CUresult result = dp_next.MemImportFromShareableHandle(handle, shared, type);
    if (result == CUDA_SUCCESS)
        follow(&handles, *handle, &handles, *handle, *handle);
    return result;
}
