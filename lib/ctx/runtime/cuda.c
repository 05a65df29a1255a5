/* The runtime table, filled from CUDA's driver. A card's context is its primary one, which is the
 * one that cudart uses. */
#include "core/error.h"
#include "core/lock.h"
#include "core/options.h"
#include "ctx/runtime/cuda_driver.h"
#include "ctx/runtime/gate.h"
#include <stdlib.h>
#include <string.h>

DP_FORK_SAFE_MUTEX(primary_lock, DP_LAYER_CTX_LEAF);
static _Atomic(CUcontext) primary[DP_MAX_GPUS];

/* Set by gpu_info, which runs before any page is made. Some systems report a property and then
 * refuse it; page_create finds that out. */
static struct {
    atomic_bool rdma, exportable;
} page_traits[DP_MAX_GPUS];

static CUdeviceptr on_device(const void *ptr)
{
    return (CUdeviceptr)(uintptr_t)ptr;
}

static devpool_status give_pointer(devpool_status status, const CUdeviceptr *address, void **ptr)
{
    if (status == DEVPOOL_OK)
        *ptr = (void *)(uintptr_t)*address;
    return status;
}

static bool has(int gpu, CUdevice_attribute attribute)
{
    int value = 0;
    return dp_cu.DeviceGetAttribute(&value, attribute, gpu) == CUDA_SUCCESS && value;
}

static CUmemAllocationProp page_properties(int gpu, bool with_traits)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu}};
    if (with_traits && page_traits[gpu].exportable)
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.allocFlags.gpuDirectRDMACapable = with_traits && page_traits[gpu].rdma;
    return properties;
}

static devpool_status gpu_info(int gpu, dp_gpu_info *info)
{
    CUuuid uuid;
    DP_TRY(DP_CU(DeviceGetName, info->description, sizeof info->description, gpu));
    DP_TRY(DP_CU(DeviceGetUuid, &uuid, gpu));
    DP_TRY(DP_CU(DeviceTotalMem, &info->total_bytes, gpu));
    memcpy(info->uuid, uuid.bytes, sizeof info->uuid);

    CUmemAllocationProp properties = page_properties(gpu, false);
    if (!has(gpu, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) ||
        dp_cu.MemGetAllocationGranularity(&info->page_size, &properties,
                                          CU_MEM_ALLOC_GRANULARITY_MINIMUM))
        info->page_size = 0;
    info->exports_pages = has(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
    page_traits[gpu].exportable = info->exports_pages;
    page_traits[gpu].rdma = has(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
    return DEVPOOL_OK;
}

/* A thread with no context is on card 0, as in cudart. */
static devpool_status gpu_current(int *gpu)
{
    CUcontext context;
    DP_TRY(DP_CU(CtxGetCurrent, &context));
    *gpu = 0;
    return context ? DP_CU(CtxGetDevice, gpu) : DEVPOOL_OK;
}

static bool gpu_active(int gpu)
{
    unsigned flags;
    int active = 0;
    return dp_cu.DevicePrimaryCtxGetState(gpu, &flags, &active) == CUDA_SUCCESS && active;
}

static bool can_access_peer(int gpu, int peer)
{
    int can = 0;
    return dp_cu.DeviceCanAccessPeer(&can, gpu, peer) == CUDA_SUCCESS && can;
}

static devpool_status primary_context(int gpu, CUcontext *context)
{
    if ((*context = primary[gpu]))
        return DEVPOOL_OK;
    DP_LOCK_UNTIL_END(&primary_lock);
    if (!(*context = primary[gpu]))
        DP_TRY(DP_CU(DevicePrimaryCtxRetain, context, gpu));
    primary[gpu] = *context;
    return DEVPOOL_OK;
}

static void gpu_forget(int gpu)
{
    primary[gpu] = NULL;
}

static devpool_status enter(int gpu, dp_scope *scope)
{
    CUcontext wanted, current;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    DP_TRY(primary_context(gpu, &wanted));
    DP_TRY(DP_CU(CtxGetCurrent, &current));
    scope->switched = current != wanted;
    if (scope->switched)
        DP_TRY(DP_CU(CtxPushCurrent, wanted));
    dp_cu.ThreadExchangeStreamCaptureMode(&mode);
    scope->capture_mode = mode;
    return DEVPOOL_OK;
}

static void leave(const dp_scope *scope)
{
    CUcontext popped;
    CUstreamCaptureMode mode = scope->capture_mode;
    dp_cu.ThreadExchangeStreamCaptureMode(&mode);
    if (scope->switched)
        dp_cu.CtxPopCurrent(&popped);
}

static DP_NOINLINE devpool_status capture_id(devpool_stream stream, uint64_t *capture)
{
    CUstreamCaptureStatus state;
    cuuint64_t id = 0;
    DP_TRY(DP_CU(StreamGetCaptureInfo, stream, &state, &id, NULL, NULL, NULL));
    if (state == CU_STREAM_CAPTURE_STATUS_NONE)
        *capture = 0;
    else /* a capture that has been ruined has no id */
        *capture = state == CU_STREAM_CAPTURE_STATUS_ACTIVE ? id + 1 : UINT64_MAX;
    return DEVPOOL_OK;
}

static inline devpool_status stream_capture(devpool_stream stream, uint64_t *capture)
{
    CUstreamCaptureStatus state;
    DP_TRY(DP_CU(StreamIsCapturing, stream, &state));
    *capture = 0;
    return state == CU_STREAM_CAPTURE_STATUS_NONE ? DEVPOOL_OK : capture_id(stream, capture);
}

static devpool_status stream_id(devpool_stream stream, uint64_t *id)
{
    unsigned long long value;
    DP_TRY(DP_CU(StreamGetId, stream, &value));
    *id = value;
    return DEVPOOL_OK;
}

DP_DEFINE_STREAM_IDENTIFY(stream_capture, stream_id)

static devpool_status stream_gpu(devpool_stream stream, int *gpu)
{
    CUcontext context;
    DP_TRY(DP_CU(StreamGetCtx, stream, &context));
    DP_TRY(DP_CU(CtxPushCurrent, context));
    devpool_status status = DP_CU(CtxGetDevice, gpu);
    dp_cu.CtxPopCurrent(&context);
    return status;
}

static devpool_status memory_info(size_t *free_bytes, size_t *total_bytes)
{
    return DP_CU(MemGetInfo, free_bytes, total_bytes);
}

static devpool_status memory_alloc(size_t size, void **ptr)
{
    CUdeviceptr address;
    return give_pointer(DP_CU(MemAlloc, &address, size), &address, ptr);
}

static devpool_status memory_free(void *ptr)
{
    return DP_CU(MemFree, on_device(ptr));
}

static devpool_status peer_enable(int owner)
{
    CUcontext context;
    DP_TRY(primary_context(owner, &context));
    CUresult result = dp_cu.CtxEnablePeerAccess(context, 0);
    return result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
               ? DEVPOOL_OK
               : dp_cuda_check(result, "cuCtxEnablePeerAccess");
}

static devpool_status host_alloc(size_t size, void **ptr)
{
    return DP_CU(MemHostAlloc, ptr, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
}

static devpool_status host_free(void *ptr)
{
    return DP_CU(MemFreeHost, ptr);
}

static devpool_status host_register(void *ptr, size_t size)
{
    /* Kernels can use cudaMallocHost memory by its host address; this must be as good. */
    CUdevice gpu;
    DP_TRY(DP_CU(CtxGetDevice, &gpu));
    if (!has(gpu, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "registered memory has another address here");
    return DP_CU(MemHostRegister, ptr, size,
                 CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
}

static devpool_status host_unregister(void *ptr)
{
    return DP_CU(MemHostUnregister, ptr);
}

static devpool_status address_reserve(size_t size, void **ptr)
{
    CUdeviceptr address;
    return give_pointer(DP_CU(MemAddressReserve, &address, size, 0, 0, 0), &address, ptr);
}

static devpool_status address_free(void *address, size_t size)
{
    return DP_CU(MemAddressFree, on_device(address), size);
}

static devpool_status page_create(int gpu, size_t size, uint64_t *page)
{
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = page_properties(gpu, true);
    CUresult result = dp_cu.MemCreate(&handle, size, &properties, 0);
    if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_NOT_PERMITTED ||
        result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_DEVICE) {
        properties = page_properties(gpu, false);
        result = dp_cu.MemCreate(&handle, size, &properties, 0);
        if (result == CUDA_SUCCESS) {
            page_traits[gpu].rdma = page_traits[gpu].exportable = false;
            dp_log(DEVPOOL_LOG_INFO, "gpu:%d refuses pages for export or RDMA", gpu);
        }
    }
    DP_TRY(dp_cuda_check(result, "cuMemCreate"));
    *page = handle;
    return DEVPOOL_OK;
}

/* CUDA 12.0's header lacks both. */
#define HOST_NUMA_LOCATION ((CUmemLocationType)3)
#define HOST_NUMA_ID_ATTRIBUTE ((CUdevice_attribute)134)

static devpool_status host_page_create(int gpu, size_t size, uint64_t *page)
{
    CUmemGenericAllocationHandle handle;
    int node;
    if (dp_cu.DeviceGetAttribute(&node, HOST_NUMA_ID_ATTRIBUTE, gpu) != CUDA_SUCCESS)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "pages in host memory need CUDA 12.2's driver");
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = HOST_NUMA_LOCATION, .id = node < 0 ? 0 : node}};
    DP_TRY(DP_CU(MemCreate, &handle, size, &properties, 0));
    *page = handle;
    return DEVPOOL_OK;
}

static devpool_status page_release(uint64_t page)
{
    return DP_CU(MemRelease, page);
}

static devpool_status page_map(void *address, size_t size, uint64_t page)
{
    return DP_CU(MemMap, on_device(address), size, 0, page, 0);
}

static devpool_status page_access(void *address, size_t size, int gpu, bool allow)
{
    CUmemAccessDesc access = {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu},
                              .flags = allow ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                             : CU_MEM_ACCESS_FLAGS_PROT_NONE};
    return DP_CU(MemSetAccess, on_device(address), size, &access, 1);
}

static devpool_status page_unmap(void *address, size_t size)
{
    return DP_CU(MemUnmap, on_device(address), size);
}

static devpool_status page_export(uint64_t page, int *fd)
{
    return DP_CU(MemExportToShareableHandle, fd, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static devpool_status page_import(int fd, uint64_t *page)
{
    CUmemGenericAllocationHandle handle;
    DP_TRY(DP_CU(MemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    *page = handle;
    return DEVPOOL_OK;
}

_Static_assert(sizeof(dp_ipc_handle) == sizeof(CUipcMemHandle), "IPC handles are copied whole");

static devpool_status ipc_export(void *ptr, dp_ipc_handle *handle)
{
    return DP_CU(IpcGetMemHandle, (CUipcMemHandle *)handle, on_device(ptr));
}

static devpool_status ipc_open(const dp_ipc_handle *handle, void **ptr)
{
    CUdeviceptr address;
    CUipcMemHandle copy;
    memcpy(&copy, handle, sizeof copy);
    return give_pointer(DP_CU(IpcOpenMemHandle, &address, copy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
                        &address, ptr);
}

static devpool_status ipc_close(void *ptr)
{
    return DP_CU(IpcCloseMemHandle, on_device(ptr));
}

static devpool_status stream_create(bool high_priority, devpool_stream *out)
{
    CUstream stream;
    int least = 0, greatest = 0;
    if (high_priority)
        DP_TRY(DP_CU(CtxGetStreamPriorityRange, &least, &greatest));
    DP_TRY(DP_CU(StreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, greatest));
    *out = stream;
    return DEVPOOL_OK;
}

static devpool_status stream_destroy(devpool_stream stream)
{
    return DP_CU(StreamDestroy, stream);
}

static devpool_status stream_synchronize(devpool_stream stream)
{
    return DP_CU(StreamSynchronize, stream);
}

static devpool_status give_readiness(CUresult result, const char *name, bool *done)
{
    *done = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? DEVPOOL_OK : dp_cuda_check(result, name);
}

static devpool_status stream_query(devpool_stream stream, bool *done)
{
    return give_readiness(dp_cu.StreamQuery(stream), "cuStreamQuery", done);
}

static devpool_status stream_wait(devpool_stream stream, void *event)
{
    return DP_CU(StreamWaitEvent, stream, event, 0);
}

static devpool_status copy(void *to, const void *from, size_t size, devpool_stream stream)
{
    DP_INSIDE_GATE();
    return DP_CU(MemcpyAsync, on_device(to), on_device(from), size, stream);
}

/* Unlike a plain copy, this reaches mapped pages that the other card has no access to. */
static devpool_status copy_peer(void *to, int to_gpu, const void *from, int from_gpu, size_t size,
                                devpool_stream stream)
{
    CUcontext to_context, from_context;
    DP_INSIDE_GATE();
    DP_TRY(primary_context(to_gpu, &to_context));
    DP_TRY(primary_context(from_gpu, &from_context));
    return DP_CU(MemcpyPeerAsync, on_device(to), to_context, on_device(from), from_context, size,
                 stream);
}

static devpool_status fill(void *to, unsigned char byte, size_t size, devpool_stream stream)
{
    DP_INSIDE_GATE();
    return DP_CU(MemsetD8Async, on_device(to), byte, size, stream);
}

static devpool_status event_create(void **event)
{
    return DP_CU(EventCreate, (CUevent *)event, CU_EVENT_DISABLE_TIMING);
}

static devpool_status event_destroy(void *event)
{
    return DP_CU(EventDestroy, event);
}

static devpool_status event_record(void *event, devpool_stream stream)
{
    return DP_CU(EventRecord, event, stream);
}

static devpool_status event_query(void *event, bool *done)
{
    return give_readiness(dp_cu.EventQuery(event), "cuEventQuery", done);
}

static devpool_status event_synchronize(void *event)
{
    return DP_CU(EventSynchronize, event);
}

static devpool_status event_create_timed(void **event)
{
    return DP_CU(EventCreate, (CUevent *)event, CU_EVENT_DEFAULT);
}

static devpool_status event_elapsed(void *start, void *end, uint64_t *nanoseconds)
{
    static _Atomic(PFN_cuEventElapsedTime_v2000) found;
    PFN_cuEventElapsedTime_v2000 elapsed = found;
    float milliseconds;
    if (!elapsed) {
        DP_TRY(dp_cuda_find("cuEventElapsedTime", 2000, &elapsed));
        found = elapsed;
    }
    DP_TRY(dp_cuda_check(elapsed(&milliseconds, start, end), "cuEventElapsedTime"));
    *nanoseconds = dp_nanoseconds_of(milliseconds);
    return DEVPOOL_OK;
}

static devpool_status synchronize(void)
{
    return dp_cuda_check(dp_cu.CtxSynchronize(), "cuCtxSynchronize");
}

static devpool_status event_record_all(void *event)
{
    CUcontext context;
    if (!dp_cu.CtxRecordEvent) /* waiting leaves the event complete, whatever it last recorded */
        return synchronize();
    DP_TRY(DP_CU(CtxGetCurrent, &context));
    return DP_CU(CtxRecordEvent, context, event);
}

static devpool_status graph_retain(devpool_stream stream, void (*gone)(void *), void *arg)
{
    CUstreamCaptureStatus state;
    CUgraph graph = NULL;
    CUuserObject object;
    DP_TRY(DP_CU(StreamGetCaptureInfo, stream, &state, NULL, &graph, NULL, NULL));
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream's capture has been invalidated");
    dp_destructor *d = calloc(1, sizeof *d);
    if (!d)
        return dp_fail_metadata();
    devpool_status status = DP_CU(UserObjectCreate, &object, d, dp_destructor_run, 1,
                                  CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    if (status != DEVPOOL_OK) {
        free(d);
        return status;
    }
    status = DP_CU(GraphRetainUserObject, graph, object, 1, 0);
    if (status == DEVPOOL_OK)
        *d = (dp_destructor){gone, arg};
    dp_cu.UserObjectRelease(object, 1);
    return status;
}

const dp_runtime dp_cuda_table = {.dlpack_type = 2, /* kDLCUDA */
                                  .alignment = 512,
                                  .start = dp_cuda_start,
                                  .gpu_info = gpu_info,
                                  .gpu_current = gpu_current,
                                  .gpu_active = gpu_active,
                                  .gpu_forget = gpu_forget,
                                  .can_access_peer = can_access_peer,
                                  .enter = enter,
                                  .leave = leave,
                                  .stream_identify = stream_identify,
                                  .host_unregister = host_unregister,
                                  .address_free = address_free,
                                  .page_create = page_create,
                                  .host_page_create = host_page_create,
                                  .page_release = page_release,
                                  .page_map = page_map,
                                  .page_access = page_access,
                                  .page_unmap = page_unmap,
                                  .page_export = page_export,
                                  .ipc_close = ipc_close,
                                  .event_create_timed = event_create_timed,
                                  DP_RUNTIME_CALLS(DP_OWN_CALL)};
