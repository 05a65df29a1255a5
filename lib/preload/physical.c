/* Memory from cuMemCreate. It lives until every handle to it is released and every mapping of it is
 * gone, and belongs to no context. */
#include "preload/physical.h"

#include <search.h>
#include <stdlib.h>

/* No address has these bits, so a function that has not been led past an alias refuses it. */
#define ALIAS_BITS ((CUmemGenericAllocationHandle)0xa11a5 << 44)

/* A handle, whose `last` is its `first`, or a mapping. */
typedef struct reference {
    uintptr_t first, last;
    size_t count; /* retaining gives the same handle again */
    dp_physical *memory;
} reference;

struct dp_physical_list dp_physicals = TAILQ_HEAD_INITIALIZER(dp_physicals);
pthread_mutex_t dp_physical_lock = PTHREAD_MUTEX_INITIALIZER;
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
static void add(void **tree, uintptr_t first, uintptr_t last, dp_physical *target)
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
    dp_physical *target = r->memory;
    if (!--r->count) {
        tdelete(r, tree, compare);
        free(r);
    }
    if (--target->references)
        return;
    if (target->alias) {
        TAILQ_REMOVE(&dp_physicals, target, link);
        dp_physical_drop_copies(target);
        dp_next.MemRelease(target->handle);
    }
    dp_free_through(target->block, NULL, NULL, NULL);
    free(target);
}

/* NULL unless the handle is an alias that the program holds. */
static dp_physical *behind(CUmemGenericAllocationHandle handle)
{
    const reference *r = find(&handles, handle, handle);
    return r && r->memory->alias ? r->memory : NULL;
}

static CUmemGenericAllocationHandle resolve(CUmemGenericAllocationHandle handle, bool lends)
{
    if (!dp_hooks_active())
        return handle;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    dp_physical *m = behind(handle);
    if (m && lends)
        m->stays = true;
    return m ? m->handle : handle;
}

CUmemGenericAllocationHandle dp_physical_lend(CUmemGenericAllocationHandle handle)
{
    return resolve(handle, true);
}

void dp_physical_keep(CUdeviceptr address, size_t size)
{
    dp_physical *m;
    if (!dp_hooks_active())
        return;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    TAILQ_FOREACH (m, &dp_physicals, link)
        m->stays |= m->address < address + size && address < m->address + m->size;
}

/* Tiles for arrays, and the like, have a usage. */
static bool can_swap(const CUmemAllocationProp *properties)
{
    return dp_hooks_use_pages() && dp_option_get(DP_OPTION_SWAP)->number == DP_SWAP_ON &&
           dp_next.MemGetAccess && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           !properties->allocFlags.usage;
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
    dp_physical *made = malloc(sizeof *made);
    CUresult result = made ? dp_origin_of(dp_gpu_of_location(properties->location), NULL,
                                          DP_BLOCK_PHYSICAL, 0, &a.origin)
                           : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS || (result = dp_allocate(&a)) != CUDA_SUCCESS) {
        free(made);
        return result;
    }
    *made = (dp_physical){a.address, .handle = *handle, .account = a.origin->account,
                          .properties = *properties, .size = size};
    pthread_mutex_lock(&dp_physical_lock);
    if (!flags && can_swap(properties)) {
        static CUmemGenericAllocationHandle aliases;
        *handle = made->alias = ALIAS_BITS | ++aliases;
        TAILQ_INSERT_TAIL(&dp_physicals, made, link);
    }
    add(&handles, *handle, *handle, made);
    pthread_mutex_unlock(&dp_physical_lock); /* NOLINT(clang-analyzer-unix.Malloc): see add */
    return result;
}

CUresult dp_hook_MemRelease(CUmemGenericAllocationHandle handle)
{
    if (!dp_hooks_active())
        return dp_next.MemRelease(handle);
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    CUresult result = behind(handle) ? CUDA_SUCCESS : dp_next.MemRelease(handle);
    reference *r = result == CUDA_SUCCESS ? find(&handles, handle, handle) : NULL;
    if (r)
        drop(&handles, r);
    return result;
}

CUresult dp_hook_MemUnmap(CUdeviceptr address, size_t size)
{
    if (!size || !dp_hooks_active())
        return dp_next.MemUnmap(address, size);
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    CUresult result = dp_next.MemUnmap(address, size);
    for (reference *r; !result && (r = find(&mappings, address, address + (size - 1)));) {
        r->memory->mappings--;
        r->memory->address = 0;
        drop(&mappings, r);
    }
    return result;
}

CUresult dp_hook_MemMap(CUdeviceptr address, size_t size, size_t offset,
                        CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    CUresult result = dp_next.MemMap(address, size, offset, resolve(handle, false), flags);
    if (result != CUDA_SUCCESS || !dp_hooks_active())
        return result;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    const reference *r = find(&handles, handle, handle);
    if (r) {
        dp_physical *m = r->memory;
        m->stays |= m->mappings++ || size != m->size || flags;
        m->address = address;
        m->has_contents = true;
        add(&mappings, address, address + (size - 1), m);
    }
    return result;
}

static void note_retained(CUmemGenericAllocationHandle *handle, uintptr_t address)
{
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    const reference *r = find(&mappings, address, address);
    if (r && r->memory->alias) {
        dp_next.MemRelease(*handle);
        *handle = r->memory->alias;
    }
    if (r)
        add(&handles, *handle, *handle, r->memory);
}

CUresult dp_hook_MemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = dp_next.MemRetainAllocationHandle(handle, address);
    if (result == CUDA_SUCCESS && dp_hooks_active())
        note_retained(handle, (uintptr_t)address);
    return dp_note_handle(result, (CUdeviceptr)address, NULL);
}

CUresult dp_hook_MemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                      CUmemGenericAllocationHandle handle)
{
    return dp_next.MemGetAllocationPropertiesFromHandle(properties, resolve(handle, false));
}

CUresult dp_hook_MemExportToShareableHandle(void *shared, CUmemGenericAllocationHandle handle,
                                            CUmemAllocationHandleType type,
                                            unsigned long long flags)
{
    return dp_next.MemExportToShareableHandle(shared, dp_physical_lend(handle), type, flags);
}

/* Its exporter pays for imported memory. That may be this process, under the same handle. */
CUresult dp_hook_MemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                              CUmemAllocationHandleType type)
{
    CUresult result = dp_next.MemImportFromShareableHandle(handle, shared, type);
    if (result != CUDA_SUCCESS || !dp_hooks_active())
        return result;
    DP_LOCK_UNTIL_END(&dp_physical_lock);
    const reference *r = find(&handles, *handle, *handle);
    if (r)
        add(&handles, *handle, *handle, r->memory);
    return result;
}
