/* The stand-in's memory. */
#include "stand_in.h"
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define MOST 2048
#define FIRST 4096 /* clear of what sanitizers use */
#define HOST GPUS  /* in place of a card */
#define CHUNK (2 * MIB)
#define POOL_CHUNK (32 * MIB)

typedef enum kind {
    UNUSED,
    PLAIN,
    PINNED,
    ORDERED,
    ARRAY,
    PHYSICAL,
    MAPPING,
    REGISTRATION
} kind;

/* Its address follows from its place in the table, so addresses are reused as soon as can be. */
typedef struct allocation {
    size_t size, footprint;
    int gpu;
    kind kind;
    int references;
    unsigned flags;
    unsigned long long id;
    CUcontext context;
    CUmemoryPool pool;
    CUdeviceptr mapped_at;
    struct allocation *target;
    unsigned access; /* to a mapping: a bit for each card */
    char *bytes;     /* from the first touch on */
} allocation;

struct CUmemPoolHandle_st {
    int gpu;
    bool destroyed;
    size_t live, unseen, reserved, threshold; /* unseen: freed since the host last waited */
};

static allocation table[MOST];
static struct CUmemPoolHandle_st pools[64] = {{.gpu = 0}, {.gpu = 1}, {.gpu = HOST}};
static int pool_count = GPUS + 1;
static size_t used[GPUS + 1], of_graphs, left_by_graphs;
static unsigned long long ids;
static CUdeviceptr next_reserved = (CUdeviceptr)(FIRST + MOST) << 33;

EXPORTED size_t stand_in_used(int gpu)
{
    pthread_mutex_lock(&driver_lock);
    size_t bytes = used[gpu];
    pthread_mutex_unlock(&driver_lock);
    return bytes;
}

static size_t round_up(size_t n, size_t unit)
{
    return (n + unit - 1) / unit * unit;
}

static CUdeviceptr address_of(const allocation *a)
{
    return (CUdeviceptr)(a - table + FIRST) << 33;
}

static allocation *holder_of(CUdeviceptr address)
{
    size_t place = (address >> 33) - FIRST;
    return place < MOST && table[place].kind &&
                   address - address_of(&table[place]) < table[place].size
               ? &table[place]
               : NULL;
}

static allocation *at(CUdeviceptr address)
{
    allocation *a = holder_of(address);
    return a && address_of(a) == address ? a : NULL;
}

static allocation *mapping_of(CUdeviceptr address)
{
    for (allocation *a = table; a < table + MOST; a++)
        if (a->kind == MAPPING && address - a->mapped_at < a->size)
            return a;
    return NULL;
}

/* What the program's pointer points into. */
static allocation *around(CUdeviceptr address)
{
    return holder_of(address) ? holder_of(address) : mapping_of(address);
}

static CUdeviceptr start_of(const allocation *a)
{
    return a->target ? a->mapped_at : address_of(a);
}

char *bytes_at(CUdeviceptr address, int gpu, size_t *size)
{
    if (address < address_of(table) || address >= next_reserved)
        return (char *)address;
    allocation *a = around(address);
    require(a, "an address was touched where nothing is mapped");
    require(!a->target || a->access >> gpu & 1, "a page was touched by a card without access");
    size_t offset = address - start_of(a);
    *size = *size < a->size - offset ? *size : a->size - offset;
    a = a->target ? a->target : a;
    if (!a->bytes)
        a->bytes = mmap(NULL, a->size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(a->bytes != MAP_FAILED, "the host has no room for a card's data");
    return a->bytes + offset;
}

static CUresult make(allocation model, void *address)
{
    allocation *a = table;
    while (a < table + MOST && a->kind)
        a++;
    if (!model.size)
        return CUDA_ERROR_INVALID_VALUE;
    if (a == table + MOST || model.size > GPU_BYTES ||
        used[model.gpu] + model.footprint > GPU_BYTES)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *a = model;
    a->id = ++ids;
    used[a->gpu] += a->footprint;
    memcpy(address, &(CUdeviceptr){address_of(a)}, sizeof(CUdeviceptr));
    return CUDA_SUCCESS;
}

static CUresult make_plain(kind what, size_t size, unsigned flags, void *address)
{
    ENTER_CONTEXT;
    size_t footprint = round_up(size, size > MIB ? CHUNK : 512);
    return forbidden() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                       : make((allocation){size, footprint, what == PINNED ? HOST : current()->gpu,
                                           what, .flags = flags, .context = current()->owner},
                              address);
}

static void shrink(CUmemoryPool pool, size_t keep)
{
    size_t needed = round_up(pool->live + pool->unseen, POOL_CHUNK);
    size_t left = needed > keep ? needed : keep < pool->reserved ? keep : pool->reserved;
    used[pool->gpu] -= pool->reserved - left;
    pool->reserved = left;
}

static CUresult destroy(allocation *a)
{
    if (a->pool) {
        a->pool->live -= a->size;
        if (a->pool->destroyed)
            shrink(a->pool, 0);
    }
    used[a->gpu] -= a->footprint;
    a->kind = UNUSED;
    if (a->bytes)
        munmap(a->bytes, a->size);
    return CUDA_SUCCESS;
}

void free_context_memory(CUcontext context)
{
    for (allocation *a = table; a < table + MOST; a++)
        if (a->kind && a->context == context)
            destroy(a);
}

void note_synchronised(void)
{
    for (CUmemoryPool pool = pools; pool < pools + pool_count; pool++) {
        pool->unseen = 0;
        shrink(pool, pool->threshold);
    }
}

static CUresult free_plain(kind what, CUdeviceptr address)
{
    ENTER;
    allocation *a = at(address);
    if (!address)
        return CUDA_SUCCESS;
    if (forbidden())
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (!a || (a->kind != what && (what != PLAIN || a->kind != ORDERED)))
        return CUDA_ERROR_INVALID_VALUE;
    if (a->kind != ORDERED)
        run_work(what == PINNED ? NULL : a->context, true);
    return destroy(a);
}

API(MemGetInfo_v2, size_t *free_bytes, size_t *total_bytes)
{
    ENTER_CONTEXT;
    *free_bytes = GPU_BYTES - used[current()->gpu];
    *total_bytes = GPU_BYTES;
    return CUDA_SUCCESS;
}

API(MemAlloc_v2, CUdeviceptr *address, size_t size)
{
    return make_plain(PLAIN, size, 0, address);
}

API(MemAllocManaged, CUdeviceptr *address, size_t size, unsigned flags)
{
    return make_plain(PLAIN, size, flags, address);
}

API(MemAllocPitch_v2, CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
    unsigned element)
{
    *pitch = round_up(width, 512);
    return element % 4 ? CUDA_ERROR_INVALID_VALUE : make_plain(PLAIN, *pitch * height, 0, address);
}

API(MemHostAlloc, void **ptr, size_t size, unsigned flags)
{
    return make_plain(PINNED, size, flags, ptr);
}

API(MemAllocHost_v2, void **ptr, size_t size)
{
    return make_plain(PINNED, size, 0, ptr);
}

API(MemFree_v2, CUdeviceptr address)
{
    return free_plain(PLAIN, address);
}

API(MemFreeHost, void *ptr)
{
    return free_plain(PINNED, (uintptr_t)ptr);
}

API(MemHostRegister, void *ptr, size_t size)
{
    ENTER_CONTEXT;
    allocation model = {size, .kind = REGISTRATION, .context = current()->owner,
                        .mapped_at = (uintptr_t)ptr};
    return make(model, &ptr);
}

API(MemHostUnregister, void *ptr)
{
    ENTER;
    allocation *a = table;
    while (a->kind != REGISTRATION || a->mapped_at != (uintptr_t)ptr)
        require(++a < table + MOST, "registered memory has outlived its context");
    return destroy(a);
}

/* An image is the number of bytes that its code takes on the card. */
API(ModuleLoadData, CUmodule *module, const size_t *image)
{
    return make_plain(PLAIN, *image, 0, module);
}

API(MemHostGetFlags, unsigned *flags, void *ptr)
{
    ENTER;
    *flags = at((uintptr_t)ptr)->flags;
    return CUDA_SUCCESS;
}

API(MemGetAddressRange_v2, CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    ENTER;
    const allocation *a = around(address);
    if (!a)
        return CUDA_ERROR_NOT_FOUND;
    *base = start_of(a);
    *size = a->size;
    return CUDA_SUCCESS;
}

API(PointerGetAttribute, void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER;
    const allocation *a = around(address);
    if (!a)
        return CUDA_ERROR_INVALID_VALUE;
    int gpu = (a->target ? a->target : a)->gpu;
    if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
        *(unsigned *)value = gpu == HOST ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        *(int *)value = gpu;
    else
        *(unsigned long long *)value = attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID    ? a->id
                                       : attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE ? a->size
                                       : attribute == CU_POINTER_ATTRIBUTE_CONTEXT
                                           ? (uintptr_t)a->context
                                           : start_of(a);
    return CUDA_SUCCESS;
}

API(PointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **values,
    CUdeviceptr address)
{
    for (unsigned i = 0; i < count; i++)
        if (api_PointerGetAttribute(values[i], attributes[i], address))
            *(unsigned long long *)values[i] = 0;
    return CUDA_SUCCESS;
}

API(MemGetHandleForAddressRange, void *handle, CUdeviceptr address)
{
    return api_PointerGetAttribute(handle, CU_POINTER_ATTRIBUTE_BUFFER_ID, address);
}

/* Pages have no such handle. */
API(IpcGetMemHandle, void *handle, CUdeviceptr address)
{
    ENTER;
    return handle && holder_of(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(PointerSetAttribute, const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER;
    return value && attribute && holder_of(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static int gpu_at(CUmemLocation location)
{
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : HOST;
}

API(MemPoolCreate, CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    ENTER;
    for (*pool = pools; *pool < pools + pool_count; ++*pool)
        if ((*pool)->destroyed && !(*pool)->reserved)
            break;
    pool_count += *pool == pools + pool_count;
    **pool = (struct CUmemPoolHandle_st){.gpu = gpu_at(properties->location)};
    return CUDA_SUCCESS;
}

API(MemPoolDestroy, CUmemoryPool pool)
{
    ENTER;
    pool->destroyed = true;
    shrink(pool, pool->threshold = pool->unseen = 0);
    return CUDA_SUCCESS;
}

#define POOL_OF(symbol, parameter, gpu)                                                            \
    API(symbol, CUmemoryPool *pool, parameter)                                                     \
    {                                                                                              \
        *pool = &pools[gpu];                                                                       \
        return CUDA_SUCCESS;                                                                       \
    }
POOL_OF(DeviceGetMemPool, CUdevice gpu, gpu)
POOL_OF(DeviceGetDefaultMemPool, CUdevice gpu, gpu)
POOL_OF(MemGetMemPool, CUmemLocation *location, gpu_at(*location))
POOL_OF(MemGetDefaultMemPool, CUmemLocation *location, gpu_at(*location))

API(MemPoolSetAttribute, CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    ENTER;
    pool->threshold = *(cuuint64_t *)value;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(MemPoolSetAccess, void)
{
    return CUDA_SUCCESS;
}

API(MemPoolGetAttribute, CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    ENTER;
    *(cuuint64_t *)value = pool->reserved;
    return attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? CUDA_SUCCESS
                                                             : CUDA_ERROR_INVALID_VALUE;
}

API(MemPoolTrimTo, CUmemoryPool pool, size_t keep)
{
    ENTER;
    shrink(pool, keep);
    return CUDA_SUCCESS;
}

/* The worst that a pool may do: it reuses nothing that the host has not seen freed. */
API(MemAllocFromPoolAsync, CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle)
{
    ENTER_CONTEXT;
    CUstream stream = stream_of(handle);
    if (stream->capture) {
        CUgraph graph = stream->graph;
        graph->live += size;
        graph->peak = graph->live > graph->peak ? graph->live : graph->peak;
        return make((allocation){.kind = ORDERED, .size = size}, address);
    }
    pool = pool ? pool : &pools[stream->context->gpu];
    size_t needed = round_up(pool->live + pool->unseen + size, POOL_CHUNK);
    size_t growth = needed > pool->reserved ? needed - pool->reserved : 0;
    CUresult result =
        used[pool->gpu] + growth > GPU_BYTES
            ? CUDA_ERROR_OUT_OF_MEMORY
            : make((allocation){.kind = ORDERED, .size = size, .pool = pool}, address);
    if (result == CUDA_SUCCESS) {
        pool->live += size;
        pool->reserved += growth;
        used[pool->gpu] += growth;
    }
    return result;
}

API(MemAllocAsync, CUdeviceptr *address, size_t size, CUstream stream)
{
    return api_MemAllocFromPoolAsync(address, size, NULL, stream);
}

API(MemFreeAsync, CUdeviceptr address, CUstream handle)
{
    ENTER_CONTEXT;
    allocation *a = at(address);
    CUstream stream = stream_of(handle);
    if (!a || (stream->capture && (a->kind != ORDERED || a->pool)))
        return CUDA_ERROR_INVALID_VALUE;
    if (stream->capture)
        stream->graph->live -= a->size;
    if (a->pool && !a->pool->destroyed)
        a->pool->unseen += a->size;
    return destroy(a);
}

API(MemAllocAsync_ptsz, CUdeviceptr *address, size_t size, CUstream stream)
{
    return api_MemAllocAsync(address, size, stream ? stream : CU_STREAM_PER_THREAD);
}

API(MemAllocFromPoolAsync_ptsz, CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream s)
{
    return api_MemAllocFromPoolAsync(address, size, pool, s ? s : CU_STREAM_PER_THREAD);
}

API(MemFreeAsync_ptsz, CUdeviceptr address, CUstream stream)
{
    return api_MemFreeAsync(address, stream ? stream : CU_STREAM_PER_THREAD);
}

API(GraphAddMemAllocNode, CUgraphNode *node, CUgraph graph, void *after, size_t count,
    CUDA_MEM_ALLOC_NODE_PARAMS *parameters)
{
    (void)node, (void)after, (void)count;
    graph->live += parameters->bytesize;
    graph->peak += parameters->bytesize;
    return CUDA_SUCCESS;
}

API(GraphAddNode, CUgraphNode *node, CUgraph graph, void *after, size_t count, char *parameters)
{
    return api_GraphAddMemAllocNode(node, graph, after, count, (void *)(parameters + 16));
}

API(GraphAddNode_v2, CUgraphNode *node, CUgraph graph, void *after, void *edges, size_t count,
    char *parameters)
{
    (void)edges;
    return api_GraphAddNode(node, graph, after, count, parameters);
}

API(GraphInstantiateWithFlags, CUgraph *executable, CUgraph graph)
{
    *executable = graph;
    return CUDA_SUCCESS;
}

static CUresult resize_graphs(size_t bytes)
{
    ENTER;
    used[0] += bytes - of_graphs;
    of_graphs = bytes;
    return CUDA_SUCCESS;
}

#define LAUNCH(symbol, runs)                                                                       \
    API(symbol, CUgraph graph)                                                                     \
    {                                                                                              \
        left_by_graphs += (runs)*graph->live;                                                      \
        return resize_graphs(                                                                      \
            round_up(graph->peak > of_graphs ? graph->peak : of_graphs, POOL_CHUNK));              \
    }
LAUNCH(GraphLaunch, 1)
LAUNCH(GraphLaunch_ptsz, 1)
LAUNCH(GraphUpload, 0)
LAUNCH(GraphUpload_ptsz, 0)

API(DeviceGraphMemTrim, CUdevice gpu)
{
    return gpu ? CUDA_SUCCESS : resize_graphs(left_by_graphs);
}

API(DeviceGetGraphMemAttribute, CUdevice gpu, CUgraphMem_attribute attribute, void *value)
{
    ENTER;
    *(cuuint64_t *)value =
        !gpu && attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT ? of_graphs : 0;
    return CUDA_SUCCESS;
}

API(MemGetAllocationGranularity, size_t *bytes)
{
    *bytes = CHUNK;
    return CUDA_SUCCESS;
}

API(MemAddressReserve, CUdeviceptr *address, size_t size)
{
    ENTER;
    *address = next_reserved;
    next_reserved += round_up(size, CHUNK);
    return CUDA_SUCCESS;
}

API(MemAddressFree, void)
{
    return CUDA_SUCCESS;
}

API(MemSetAccess, CUdeviceptr address, size_t size, const CUmemAccessDesc *access)
{
    ENTER;
    unsigned bit = 1u << access->location.id;
    for (allocation *a = table; a < table + MOST; a++)
        if (a->kind == MAPPING && a->mapped_at - address < size)
            a->access = access->flags ? a->access | bit : a->access & ~bit;
    return CUDA_SUCCESS;
}

API(MemGetAccess, unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address)
{
    ENTER;
    const allocation *a = mapping_of(address);
    *flags = a && a->access >> location->id & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : 0;
    return a ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(MemGetAllocationPropertiesFromHandle, CUmemAllocationProp *properties, CUdeviceptr handle)
{
    ENTER;
    if (!at(handle))
        return CUDA_ERROR_INVALID_VALUE;
    properties->location.id = at(handle)->gpu;
    return CUDA_SUCCESS;
}

API(MulticastBindMem, CUdeviceptr group, size_t offset, CUdeviceptr handle)
{
    ENTER;
    return !group && !offset && at(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(MemCreate, CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *p)
{
    ENTER;
    return size % CHUNK
               ? CUDA_ERROR_INVALID_VALUE
               : make((allocation){size, size, gpu_at(p->location), PHYSICAL, .references = 1},
                      handle);
}

static CUresult unreference(allocation *a)
{
    return !a ? CUDA_ERROR_INVALID_VALUE : --a->references ? CUDA_SUCCESS : destroy(a);
}

API(MemRelease, CUmemGenericAllocationHandle handle)
{
    ENTER;
    return unreference(at(handle));
}

API(MemMap, CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle)
{
    ENTER;
    allocation mapping = {
        .kind = MAPPING, .size = size, .mapped_at = address, .target = at(handle)};
    if (!mapping.target || offset || mapping_of(address))
        return CUDA_ERROR_INVALID_VALUE;
    mapping.target->references++;
    return make(mapping, &address);
}

API(MemUnmap, CUdeviceptr address, size_t size)
{
    ENTER;
    for (allocation *a = table; a < table + MOST; a++)
        if (a->kind == MAPPING && a->mapped_at - address < size && !unreference(a->target))
            destroy(a);
    return CUDA_SUCCESS;
}

API(MemRetainAllocationHandle, CUmemGenericAllocationHandle *handle, void *address)
{
    ENTER;
    const allocation *a = mapping_of((uintptr_t)address);
    if (!a)
        return CUDA_ERROR_INVALID_VALUE;
    a->target->references++;
    *handle = address_of(a->target);
    return CUDA_SUCCESS;
}

API(MemExportToShareableHandle, int *fd, CUmemGenericAllocationHandle handle)
{
    ENTER;
    *fd = (int)(handle >> 33) + MOST;
    return at(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(MemImportFromShareableHandle, CUmemGenericAllocationHandle *handle, void *fd)
{
    ENTER;
    *handle = ((uintptr_t)fd - MOST) << 33;
    at(*handle)->references++;
    return CUDA_SUCCESS;
}

/* Elements are floats. Only card 0 can map arrays later, and so tell their size. */
API(MipmappedArrayCreate, CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *d,
    unsigned levels)
{
    ENTER_CONTEXT;
    bool deferred = d->Flags & CUDA_ARRAY3D_DEFERRED_MAPPING;
    size_t size =
        d->Width * (d->Height ? d->Height : 1) * (d->Depth ? d->Depth : 1) * 4 * d->NumChannels;
    size += levels > 1 ? size / 4 : 0;
    if (deferred && current()->gpu)
        return CUDA_ERROR_NOT_SUPPORTED;
    return make(
        (allocation){size, deferred ? 0 : size, current()->gpu, ARRAY, .context = current()->owner},
        array);
}

API(Array3DCreate_v2, CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *d)
{
    return api_MipmappedArrayCreate((CUmipmappedArray *)array, d, 1);
}

API(ArrayCreate_v2, CUarray *array, const CUDA_ARRAY_DESCRIPTOR *d)
{
    return api_Array3DCreate_v2(
        array, &(CUDA_ARRAY3D_DESCRIPTOR){d->Width, d->Height, 0, d->Format, d->NumChannels, 0});
}

API(MipmappedArrayGetMemoryRequirements, CUDA_ARRAY_MEMORY_REQUIREMENTS *needs, CUdeviceptr array)
{
    ENTER;
    needs->size = at(array)->size;
    return CUDA_SUCCESS;
}

API(ArrayDestroy, CUdeviceptr array)
{
    ENTER;
    return at(array) ? destroy(at(array)) : CUDA_ERROR_INVALID_HANDLE;
}

API(MipmappedArrayDestroy, CUdeviceptr array)
{
    return api_ArrayDestroy(array);
}
