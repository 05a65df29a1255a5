/* Arrays, which are counted. */
#include "preload/accounts.h"
#include <search.h>
#include <stdlib.h>

/* For when the driver does not say: the tiles that arrays are laid out in. */
#define TILE_ROW_BYTES 64
#define TILE_ROWS 8
#define WIDEST_ELEMENT 16

typedef struct shape {
    CUDA_ARRAY3D_DESCRIPTOR size;
    unsigned levels;
} shape;

static size_t element_bytes(const CUDA_ARRAY3D_DESCRIPTOR *d)
{
    switch (d->Format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
        return d->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
        return 2 * d->NumChannels;
    case CU_AD_FORMAT_UNSIGNED_INT32:
    case CU_AD_FORMAT_SIGNED_INT32:
    case CU_AD_FORMAT_FLOAT:
        return 4 * d->NumChannels;
    default:
        return WIDEST_ELEMENT;
    }
}

/* 0 for a shape that no driver takes. */
static size_t estimate(shape s)
{
    CUDA_ARRAY3D_DESCRIPTOR *d = &s.size;
    bool layered = d->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    double bytes = 0;
    if (d->Width > DP_GIB || d->Height > DP_GIB || d->Depth > DP_GIB || d->NumChannels > 4)
        return 0;
    for (unsigned level = 0; d->Width && level < dp_min(dp_max(s.levels, 1), 32); level++) {
        size_t row = dp_round_up(dp_max(d->Width >> level, 1) * element_bytes(d), TILE_ROW_BYTES);
        size_t rows = d->Height ? dp_round_up(dp_max(d->Height >> level, 1), TILE_ROWS) : 1;
        bytes += (double)row * (double)rows * (double)dp_max(d->Depth >> (layered ? 0 : level), 1);
    }
    return bytes < (double)DP_LARGEST_REQUEST ? (size_t)bytes : 0;
}

/* The driver tells the size only of an array whose memory is to be mapped later. That takes none.
 */
static size_t size_of(shape s, int gpu)
{
    CUDA_ARRAY_MEMORY_REQUIREMENTS needs = {0};
    CUmipmappedArray twin;
    s.size.Flags |= CUDA_ARRAY3D_DEFERRED_MAPPING;
    CUstreamCaptureMode mode = dp_relax();
    if (dp_next.MipmappedArrayCreate(&twin, &s.size, s.levels) == CUDA_SUCCESS) {
        dp_next.MipmappedArrayGetMemoryRequirements(&needs, twin, gpu);
        dp_next.MipmappedArrayDestroy(twin);
    }
    dp_unrelax(mode);
    return needs.size ? needs.size : estimate(s);
}

/* The made-up address of an array's block. */
typedef struct array {
    void *handle;
    uintptr_t block;
} array;

static pthread_mutex_t arrays_lock = PTHREAD_MUTEX_INITIALIZER;
static void *arrays; /* a search tree */

static int compare(const void *first, const void *second)
{
    uintptr_t a = (uintptr_t)((const array *)first)->handle,
              b = (uintptr_t)((const array *)second)->handle;
    return (a > b) - (a < b);
}

/* Gives a handle a block, or with 0 none, and returns the one that it had. Without host memory, a
 * block stays charged until its context ends. */
static uintptr_t exchange(void *handle, uintptr_t block)
{
    DP_LOCK_UNTIL_END(&arrays_lock);
    array **found = tfind(&(array){handle, 0}, &arrays, compare), *entry = found ? *found : NULL;
    uintptr_t earlier = entry ? entry->block : 0;
    if (entry)
        tdelete(entry, &arrays, compare);
    if (block && (entry || (entry = malloc(sizeof *entry))))
        *entry = (array){handle, block};
    if (!block || !entry || !tsearch(entry, &arrays, compare))
        free(entry);
    return earlier;
}

typedef struct creation {
    void *handle; /* its place */
    const CUDA_ARRAY_DESCRIPTOR *flat;
    const CUDA_ARRAY3D_DESCRIPTOR *deep;
    const unsigned *levels; /* of a mipmapped array */
} creation;

static CUresult call_driver(dp_allocation *a)
{
    const creation *c = a->arg;
    return c->levels ? dp_next.MipmappedArrayCreate(c->handle, c->deep, *c->levels)
           : c->deep ? dp_next.Array3DCreate_v2(c->handle, c->deep)
                     : dp_next.ArrayCreate_v2(c->handle, c->flat);
}

static CUresult create(creation c, void *caller)
{
    dp_allocation a = {.caller = caller, .call = call_driver, .arg = &c};
    shape s = {.levels = c.levels ? *c.levels : 1};
    dp_cuda_context *context;
    bool is_own;
    int gpu;
    if (c.deep)
        s.size = *c.deep;
    else if (c.flat)
        s.size = (CUDA_ARRAY3D_DESCRIPTOR){c.flat->Width,  c.flat->Height,      0,
                                           c.flat->Format, c.flat->NumChannels, 0};
    /* Such an array takes no memory, or the driver will refuse it. */
    if (!c.handle || !(c.deep || c.flat) ||
        s.size.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) ||
        !dp_hooks_active() || !dp_cuda_context_current(&context, &gpu, &is_own) ||
        !(a.asked = a.size = size_of(s, gpu)))
        return call_driver(&a);
    CUresult result = dp_origin_of(gpu, context, DP_BLOCK_ARRAY, 0, &a.origin);
    /* If the handle has a block already, that array went in some way that no hook saw. */
    if (result == CUDA_SUCCESS && (result = dp_allocate(&a)) == CUDA_SUCCESS)
        dp_free_through(exchange(*(void **)c.handle, a.address), NULL, NULL, NULL);
    return result;
}

CUresult dp_hook_ArrayCreate_v2(CUarray *handle, const CUDA_ARRAY_DESCRIPTOR *d)
{
    return create((creation){handle, d, NULL, NULL}, DP_CALLER);
}

CUresult dp_hook_Array3DCreate_v2(CUarray *handle, const CUDA_ARRAY3D_DESCRIPTOR *d)
{
    return create((creation){handle, NULL, d, NULL}, DP_CALLER);
}

CUresult dp_hook_MipmappedArrayCreate(CUmipmappedArray *handle, const CUDA_ARRAY3D_DESCRIPTOR *d,
                                      unsigned levels)
{
    return create((creation){handle, NULL, d, &levels}, DP_CALLER);
}

/* The handle is forgotten first, since a new array may have it at once. */
static CUresult destroy(CUresult (*call)(void *), void *handle)
{
    uintptr_t block = dp_hooks_active() ? exchange(handle, 0) : 0;
    CUresult result = block ? dp_free_through(block, NULL, call, handle) : call(handle);
    if (block && result != CUDA_SUCCESS)
        exchange(handle, block);
    return result;
}

CUresult dp_hook_ArrayDestroy(CUarray handle)
{
    return destroy((CUresult(*)(void *))dp_next.ArrayDestroy, handle);
}

CUresult dp_hook_MipmappedArrayDestroy(CUmipmappedArray handle)
{
    return destroy((CUresult(*)(void *))dp_next.MipmappedArrayDestroy, handle);
}
