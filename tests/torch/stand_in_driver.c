/* As much of CUDA's driver as devpool needs under PyTorch. The card's memory is the host's. */
#include "stand_in.h"
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_size_t used;

size_t gpu_free(void)
{
    return GPU_BYTES - used;
}

static int succeed(void)
{
    return 0;
}

static int unsupported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

static int give_one(int *value)
{
    *value = 1;
    return 0;
}

static int give_zero(int *value)
{
    *value = 0;
    return 0;
}

static int give_context(void **context)
{
    *context = &used;
    return 0;
}

static int give_uuid(gpu_uuid *uuid)
{
    memset(uuid, 7, sizeof *uuid);
    return 0;
}

static int give_total(size_t *bytes)
{
    *bytes = GPU_BYTES;
    return 0;
}

static int give_granularity(size_t *bytes)
{
    *bytes = 2 << 20;
    return 0;
}

static int context_state(int gpu, unsigned *flags, int *active)
{
    (void)gpu;
    *flags = 0;
    return give_one(active);
}

static int stream_context(void *stream, void **context)
{
    (void)stream;
    return give_context(context);
}

static int reserve(void **address, size_t size)
{
    size_t page = 2 << 20;
    char *start =
        mmap(NULL, size + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *address = start + (page - (uintptr_t)start % page) % page;
    return start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

/* Allocations that are not pages. */
static struct {
    _Atomic(char *) start;
    size_t size;
} wholes[1024];

static int whole_allocate(void **address, size_t size)
{
    if (size > gpu_free() || reserve(address, size) ||
        mprotect(*address, size, PROT_READ | PROT_WRITE))
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t i = 0; i < sizeof wholes / sizeof *wholes; i++) {
        if (atomic_compare_exchange_strong(&wholes[i].start, &(char *){NULL}, *address)) {
            used += wholes[i].size = size;
            return 0;
        }
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static int whole_at(const char *address)
{
    for (size_t i = 0; i < sizeof wholes / sizeof *wholes; i++)
        if (wholes[i].start && (uintptr_t)address - (uintptr_t)wholes[i].start < wholes[i].size)
            return (int)i;
    return -1;
}

static int whole_free(void *address)
{
    int i = whole_at(address);
    if (i < 0)
        return CUDA_ERROR_INVALID_VALUE;
    size_t size = wholes[i].size;
    used -= size;
    wholes[i].start = NULL;
    return munmap(address, size);
}

EXPORT int cudaIpcGetMemHandle(void *handle, void *address)
{
    (void)handle;
    return whole_at(address) < 0 ? CUDA_ERROR_INVALID_VALUE : 0;
}

static int copy(void *to, const void *from, size_t size)
{
    memmove(to, from, size);
    return 0;
}

/* The start of CUmemAllocationProp. */
typedef struct page_properties {
    int type, handle_types, location;
} page_properties;
#define ON_DEVICE 1

/* A handle is a descriptor, and the bytes that the page takes on the card. */
static int page_create(uint64_t *page, size_t size, const page_properties *properties)
{
    size_t on_gpu = properties->location == ON_DEVICE ? size : 0;
    int fd = on_gpu <= gpu_free() ? memfd_create("page", MFD_CLOEXEC) : -1;
    if (fd < 0 || ftruncate(fd, (off_t)size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    used += on_gpu;
    *page = (uint64_t)fd | on_gpu << 20;
    return 0;
}

static int fd_of(uint64_t page)
{
    return (int)(page & 0xfffff);
}

static int page_release(uint64_t page)
{
    used -= page >> 20;
    return close(fd_of(page));
}

static int page_map(void *address, size_t size, size_t offset, uint64_t page)
{
    return mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd_of(page),
                (off_t)offset) == MAP_FAILED;
}

static int page_unmap(void *address, size_t size)
{
    return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE,
                -1, 0) == MAP_FAILED;
}

static int page_export(int *fd, uint64_t page)
{
    return (*fd = dup(fd_of(page))) < 0;
}

static int page_import(uint64_t *page, void *fd)
{
    *page = (uint64_t)dup((int)(intptr_t)fd);
    return 0;
}

static int capture_info(stream *s, int *status, uint64_t *id, graph **into)
{
    graph *g = capture_of(s);
    *status = g != NULL;
    if (id)
        *id = g ? g->id : 0;
    if (into)
        *into = g;
    return 0;
}

static int stream_id(stream *s, uint64_t *id)
{
    *id = is_default(s) ? 1 : alive(s)->id;
    return 0;
}

static int object_create(user_object **object, void *arg, void (*destroy)(void *))
{
    *object = calloc(1, sizeof **object);
    **object = (user_object){.arg = arg, .destroy = destroy};
    return 0;
}

static int object_retain(graph *g, user_object *object)
{
    object->next = g->objects;
    g->objects = object;
    return 0;
}

#define ENTRY(name, function)                                                                      \
    {                                                                                              \
        "cu" #name, (void (*)(void))(function)                                                     \
    }

/* Each takes the leading arguments of the function that it stands in for. */
static const struct {
    const char *name;
    void (*function)(void);
} entries[] = {
    ENTRY(DeviceGetCount, give_one),
    ENTRY(DeviceGetAttribute, give_one),
    ENTRY(DeviceGetUuid, give_uuid),
    ENTRY(DeviceTotalMem, give_total),
    ENTRY(DevicePrimaryCtxRetain, give_context),
    ENTRY(DevicePrimaryCtxGetState, context_state),
    ENTRY(CtxGetCurrent, give_context),
    ENTRY(CtxGetDevice, give_zero),
    ENTRY(CtxSynchronize, cudaDeviceSynchronize),
    ENTRY(CtxRecordEvent, record_over_gpu),
    ENTRY(CtxGetStreamPriorityRange, cudaDeviceGetStreamPriorityRange),
    ENTRY(MemGetInfo, cudaMemGetInfo),
    ENTRY(MemAlloc, whole_allocate),
    ENTRY(MemFree, whole_free),
    ENTRY(MemHostAlloc, unsupported),
    ENTRY(MemGetAllocationGranularity, give_granularity),
    ENTRY(MemAddressReserve, reserve),
    ENTRY(MemCreate, page_create),
    ENTRY(MemRelease, page_release),
    ENTRY(MemMap, page_map),
    ENTRY(MemUnmap, page_unmap),
    ENTRY(MemExportToShareableHandle, page_export),
    ENTRY(MemImportFromShareableHandle, page_import),
    ENTRY(MemcpyAsync, copy),
    ENTRY(StreamCreateWithPriority, cudaStreamCreate),
    ENTRY(StreamDestroy, cudaStreamDestroy),
    ENTRY(StreamWaitEvent, cudaStreamWaitEvent),
    ENTRY(StreamIsCapturing, cudaStreamIsCapturing),
    ENTRY(StreamGetCaptureInfo, capture_info),
    ENTRY(StreamGetId, stream_id),
    ENTRY(StreamGetCtx, stream_context),
    ENTRY(EventCreate, cudaEventCreate),
    ENTRY(EventRecord, cudaEventRecord),
    ENTRY(EventQuery, cudaEventQuery),
    ENTRY(EventSynchronize, cudaEventSynchronize),
    ENTRY(StreamQuery, cudaStreamQuery),
    ENTRY(StreamSynchronize, cudaStreamSynchronize),
    ENTRY(UserObjectCreate, object_create),
    ENTRY(GraphRetainUserObject, object_retain),
};

int cuGetProcAddress_v2(const char *name, void (**function)(void), int version, uint64_t flags,
                        int *result)
{
    (void)version, (void)flags;
    *function = (void (*)(void))succeed;
    for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
        if (strcmp(name, entries[i].name) == 0)
            *function = entries[i].function;
    return result ? give_zero(result) : 0;
}

/* PyTorch links to this one. */
ALIAS(cuDevicePrimaryCtxGetState, context_state);

/* torch_memory_saver links to these, and its test asks what is mapped. */
ALIAS(cuCtxGetDevice, give_zero);
ALIAS(cuDeviceGetAttribute, give_one);
ALIAS(cuGetErrorString, unsupported);
ALIAS(cuMemGetAllocationGranularity, give_granularity);
ALIAS(cuMemAddressReserve, reserve);
ALIAS(cuMemAddressFree, succeed);
ALIAS(cuMemCreate, page_create);
ALIAS(cuMemRelease, page_release);
ALIAS(cuMemMap, page_map);
ALIAS(cuMemSetAccess, succeed);
ALIAS(cuMemUnmap, page_unmap);

EXPORT int cuMemRetainAllocationHandle(uint64_t *page, void *address)
{
    int fd = memfd_create("probe", MFD_CLOEXEC);
    *page = (uint64_t)fd;
    if (write(fd, address, 1) == 1)
        return 0;
    close(fd);
    return CUDA_ERROR_INVALID_VALUE;
}
