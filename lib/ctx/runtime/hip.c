/* The runtime table, filled from HIP's runtime, which is found at run time. Pools on it take
 * segments: it maps no pages. */
#define __HIP_PLATFORM_AMD__ 1

#include "core/error.h"
#include "core/options.h"
#include "ctx/runtime/runtime.h"
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TEXT(word) #word
#define EXPANDED_TEXT(word) TEXT(word)

/* The ABI holds within a major version. */
#define LIBRARY "libamdhip64.so." EXPANDED_TEXT(HIP_VERSION_MAJOR)

#define FUNCTIONS(X)                                                                               \
    X(hipGetErrorName)                                                                             \
    X(hipRuntimeGetVersion)                                                                        \
    X(hipGetLastError)                                                                             \
    X(hipGetDeviceCount)                                                                           \
    X(hipGetDevice)                                                                                \
    X(hipSetDevice)                                                                                \
    X(hipDeviceGetName)                                                                            \
    X(hipDeviceGetUuid)                                                                            \
    X(hipDeviceTotalMem)                                                                           \
    X(hipDeviceCanAccessPeer)                                                                      \
    X(hipDeviceEnablePeerAccess)                                                                   \
    X(hipDeviceGetStreamPriorityRange)                                                             \
    X(hipDeviceSynchronize)                                                                        \
    X(hipThreadExchangeStreamCaptureMode)                                                          \
    X(hipMemGetInfo)                                                                               \
    X(hipMalloc)                                                                                   \
    X(hipFree)                                                                                     \
    X(hipHostMalloc)                                                                               \
    X(hipHostFree)                                                                                 \
    X(hipIpcGetMemHandle)                                                                          \
    X(hipIpcOpenMemHandle)                                                                         \
    X(hipIpcCloseMemHandle)                                                                        \
    X(hipMemcpyAsync)                                                                              \
    X(hipMemcpyPeerAsync)                                                                          \
    X(hipMemsetAsync)                                                                              \
    X(hipStreamCreateWithPriority)                                                                 \
    X(hipStreamDestroy)                                                                            \
    X(hipStreamSynchronize)                                                                        \
    X(hipStreamQuery)                                                                              \
    X(hipStreamWaitEvent)                                                                          \
    X(hipStreamGetCaptureInfo_v2)                                                                  \
    X(hipGetStreamDeviceId)                                                                        \
    X(hipEventCreateWithFlags)                                                                     \
    X(hipEventDestroy)                                                                             \
    X(hipEventRecord)                                                                              \
    X(hipEventQuery)                                                                               \
    X(hipEventSynchronize)

#define MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define LOAD(name) DP_TRY(find(library, EXPANDED_TEXT(name), &hip.name));

static struct {
    FUNCTIONS(MEMBER)
    MEMBER(hipEventElapsedTime) /* only timed events need it */

    /* HIP 5.2 has none of these, in its library or its headers. */
    hipError_t (*hipUserObjectCreate)(void **object, void *arg, void (*destroy)(void *),
                                      unsigned count, unsigned flags);
    hipError_t (*hipUserObjectRelease)(void *object, unsigned count);
    hipError_t (*hipGraphRetainUserObject)(hipGraph_t graph, void *object, unsigned count,
                                           unsigned flags);
} hip;

#define NO_DESTRUCTOR_SYNC 0x1u

/* Before 6.2 an executable does not keep its graph's user objects, so the graph's memory would be
 * reused while the executable can still be launched. */
#define FIRST_TO_KEEP_USER_OBJECTS 60200000

/* Unlike CUDA's driver, HIP keeps an error for the program's next hipGetLastError. */
static devpool_status check(hipError_t result, const char *name)
{
    if (result == hipSuccess)
        return DEVPOOL_OK;
    dp_set_error("%s failed: %s (%d)", name, hip.hipGetErrorName(result), (int)result);
    (void)hip.hipGetLastError();
    switch (result) {
    case hipErrorOutOfMemory:
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    case hipErrorDeinitialized:
        return DEVPOOL_ERROR_NO_DEVICE;
    case hipErrorNotSupported:
        return DEVPOOL_ERROR_UNSUPPORTED;
    case hipErrorStreamCaptureUnsupported:
    case hipErrorStreamCaptureInvalidated:
    case hipErrorStreamCaptureImplicit:
        return DEVPOOL_ERROR_CAPTURE;
    default:
        return DEVPOOL_ERROR_DRIVER;
    }
}

#define HIP(name, ...) check(hip.name(__VA_ARGS__), #name)

bool dp_hip_is_present(void)
{
    void *loaded = dlopen(LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    if (loaded)
        dlclose(loaded);
    return loaded || access("/dev/kfd", F_OK) == 0;
}

static devpool_status find(void *library, const char *name, void *slot)
{
    void *address = dlsym(library, name);
    memcpy(slot, &address, sizeof address);
    return address
               ? DEVPOOL_OK
               : dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: %s lacks %s", LIBRARY, name);
}

static devpool_status start(int *gpus)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: HIP cannot be loaded (%s)",
                       dlerror());
    FUNCTIONS(LOAD)
    *(void **)&hip.hipEventElapsedTime = dlsym(library, "hipEventElapsedTime");
    *(void **)&hip.hipUserObjectCreate = dlsym(library, "hipUserObjectCreate");
    *(void **)&hip.hipUserObjectRelease = dlsym(library, "hipUserObjectRelease");
    *(void **)&hip.hipGraphRetainUserObject = dlsym(library, "hipGraphRetainUserObject");
    if (HIP(hipGetDeviceCount, gpus) != DEVPOOL_OK)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: %s", devpool_last_error());
    if (*gpus > DP_MAX_GPUS)
        *gpus = DP_MAX_GPUS;
    return *gpus ? DEVPOOL_OK
                 : dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: HIP sees no card");
}

/* Older releases know the legacy stream only as NULL. */
static hipStream_t on_hip(devpool_stream stream)
{
    return stream == DEVPOOL_STREAM_LEGACY ? NULL : stream;
}

static devpool_status gpu_info(int gpu, dp_gpu_info *info)
{
    hipUUID uuid;
    DP_TRY(HIP(hipDeviceGetName, info->description, sizeof info->description, gpu));
    DP_TRY(HIP(hipDeviceGetUuid, &uuid, gpu));
    memcpy(info->uuid, uuid.bytes, sizeof info->uuid);
    info->page_size = 0;
    info->exports_pages = false;
    return HIP(hipDeviceTotalMem, &info->total_bytes, gpu);
}

static devpool_status gpu_current(int *gpu)
{
    return HIP(hipGetDevice, gpu);
}

/* HIP does not tell which cards a process uses. */
static bool gpu_active(int gpu)
{
    (void)gpu;
    return true;
}

static bool can_access_peer(int gpu, int peer)
{
    int can = 0;
    return HIP(hipDeviceCanAccessPeer, &can, gpu, peer) == DEVPOOL_OK && can;
}

static devpool_status enter(int gpu, dp_scope *scope)
{
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    DP_TRY(gpu_current(&scope->gpu));
    scope->switched = scope->gpu != gpu;
    if (scope->switched)
        DP_TRY(HIP(hipSetDevice, gpu));
    (void)hip.hipThreadExchangeStreamCaptureMode(&mode);
    scope->capture_mode = (int)mode;
    return DEVPOOL_OK;
}

static void leave(const dp_scope *scope)
{
    hipStreamCaptureMode mode = (hipStreamCaptureMode)scope->capture_mode;
    (void)hip.hipThreadExchangeStreamCaptureMode(&mode);
    if (scope->switched)
        (void)hip.hipSetDevice(scope->gpu);
}

static devpool_status capture_info(devpool_stream stream, uint64_t *capture, hipGraph_t *graph)
{
    hipStreamCaptureStatus state = hipStreamCaptureStatusNone;
    unsigned long long id = 0;
    if (on_hip(stream))
        DP_TRY(HIP(hipStreamGetCaptureInfo_v2, on_hip(stream), &state, &id, graph, NULL, NULL));
    if (state == hipStreamCaptureStatusNone)
        *capture = 0;
    else
        *capture = state == hipStreamCaptureStatusActive ? id + 1 : UINT64_MAX;
    return DEVPOOL_OK;
}

static devpool_status stream_capture(devpool_stream stream, uint64_t *capture)
{
    hipGraph_t graph;
    return capture_info(stream, capture, &graph);
}

/* Destroying a HIP stream waits for its work, so a handle that comes again is as good as a new one.
 * Default streams get numbers that no address has. */
static devpool_status stream_id(devpool_stream stream, uint64_t *id)
{
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t thread;
    int gpu;
    if (!dp_stream_is_default(stream)) {
        *id = (uintptr_t)stream;
        return DEVPOOL_OK;
    }
    DP_TRY(gpu_current(&gpu));
    if (!thread)
        thread = ++threads;
    *id = 1ull << 63 | ((on_hip(stream) ? thread : 0) * DP_MAX_GPUS + (uint64_t)gpu);
    return DEVPOOL_OK;
}

DP_DEFINE_STREAM_IDENTIFY(stream_capture, stream_id)

static devpool_status stream_gpu(devpool_stream stream, int *gpu)
{
    *gpu = hip.hipGetStreamDeviceId(on_hip(stream));
    return *gpu < 0 ? dp_fail(DEVPOOL_ERROR_INVALID, "%p is not a HIP stream", stream) : DEVPOOL_OK;
}

static devpool_status memory_info(size_t *free_bytes, size_t *total_bytes)
{
    return HIP(hipMemGetInfo, free_bytes, total_bytes);
}

static devpool_status memory_alloc(size_t size, void **ptr)
{
    return HIP(hipMalloc, ptr, size);
}

static devpool_status memory_free(void *ptr)
{
    return HIP(hipFree, ptr);
}

static devpool_status peer_enable(int owner)
{
    hipError_t result = hip.hipDeviceEnablePeerAccess(owner, 0);
    devpool_status status = check(result, "hipDeviceEnablePeerAccess");
    return result == hipErrorPeerAccessAlreadyEnabled ? DEVPOOL_OK : status;
}

static devpool_status host_alloc(size_t size, void **ptr)
{
    return HIP(hipHostMalloc, ptr, size, hipHostMallocPortable | hipHostMallocMapped);
}

static devpool_status host_free(void *ptr)
{
    return HIP(hipHostFree, ptr);
}

/* Kernels may see registered memory at another address, so pinned memory comes from host_alloc. */
static devpool_status host_register(void *ptr, size_t size)
{
    (void)ptr;
    (void)size;
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "host memory is not registered with HIP");
}

static devpool_status page_import(int fd, uint64_t *page)
{
    (void)fd;
    *page = 0;
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "pages are not mapped with HIP");
}

static devpool_status address_reserve(size_t size, void **address)
{
    uint64_t page;
    (void)size;
    *address = NULL;
    return page_import(-1, &page);
}

_Static_assert(sizeof(dp_ipc_handle) == sizeof(hipIpcMemHandle_t), "IPC handles are copied whole");

static devpool_status ipc_export(void *ptr, dp_ipc_handle *handle)
{
    return HIP(hipIpcGetMemHandle, (hipIpcMemHandle_t *)handle, ptr);
}

static devpool_status ipc_open(const dp_ipc_handle *handle, void **ptr)
{
    hipIpcMemHandle_t copy;
    memcpy(&copy, handle, sizeof copy);
    return HIP(hipIpcOpenMemHandle, ptr, copy, hipIpcMemLazyEnablePeerAccess);
}

static devpool_status ipc_close(void *ptr)
{
    return HIP(hipIpcCloseMemHandle, ptr);
}

static devpool_status stream_create(bool high_priority, devpool_stream *stream)
{
    int least = 0, greatest = 0;
    if (high_priority)
        DP_TRY(HIP(hipDeviceGetStreamPriorityRange, &least, &greatest));
    return HIP(hipStreamCreateWithPriority, (hipStream_t *)stream, hipStreamNonBlocking, greatest);
}

static devpool_status stream_destroy(devpool_stream stream)
{
    return HIP(hipStreamDestroy, stream);
}

static devpool_status stream_synchronize(devpool_stream stream)
{
    return HIP(hipStreamSynchronize, on_hip(stream));
}

static devpool_status give_readiness(hipError_t result, const char *name, bool *done)
{
    *done = result == hipSuccess;
    if (result != hipErrorNotReady)
        return check(result, name);
    (void)hip.hipGetLastError();
    return DEVPOOL_OK;
}

static devpool_status stream_query(devpool_stream stream, bool *done)
{
    return give_readiness(hip.hipStreamQuery(on_hip(stream)), "hipStreamQuery", done);
}

static devpool_status stream_wait(devpool_stream stream, void *event)
{
    return HIP(hipStreamWaitEvent, on_hip(stream), event, 0);
}

static devpool_status copy(void *to, const void *from, size_t size, devpool_stream stream)
{
    return HIP(hipMemcpyAsync, to, from, size, hipMemcpyDefault, on_hip(stream));
}

static devpool_status copy_peer(void *to, int to_gpu, const void *from, int from_gpu, size_t size,
                                devpool_stream stream)
{
    return HIP(hipMemcpyPeerAsync, to, to_gpu, from, from_gpu, size, on_hip(stream));
}

static devpool_status fill(void *to, unsigned char byte, size_t size, devpool_stream stream)
{
    return HIP(hipMemsetAsync, to, byte, size, on_hip(stream));
}

static devpool_status event_create(void **event)
{
    return HIP(hipEventCreateWithFlags, (hipEvent_t *)event, hipEventDisableTiming);
}

static devpool_status event_destroy(void *event)
{
    return HIP(hipEventDestroy, event);
}

static devpool_status event_record(void *event, devpool_stream stream)
{
    return HIP(hipEventRecord, event, on_hip(stream));
}

static devpool_status event_query(void *event, bool *done)
{
    return give_readiness(hip.hipEventQuery(event), "hipEventQuery", done);
}

static devpool_status event_synchronize(void *event)
{
    return HIP(hipEventSynchronize, event);
}

static devpool_status event_create_timed(void **event)
{
    if (!hip.hipEventElapsedTime)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot time events", LIBRARY);
    return HIP(hipEventCreateWithFlags, (hipEvent_t *)event, hipEventDefault);
}

static devpool_status event_elapsed(void *start, void *end, uint64_t *nanoseconds)
{
    float milliseconds;
    DP_TRY(HIP(hipEventElapsedTime, &milliseconds, start, end));
    *nanoseconds = dp_nanoseconds_of(milliseconds);
    return DEVPOOL_OK;
}

static devpool_status synchronize(void)
{
    return check(hip.hipDeviceSynchronize(), "hipDeviceSynchronize");
}

/* HIP has no event over a whole card. Waiting leaves this one complete, whatever it recorded. */
static devpool_status event_record_all(void *event)
{
    (void)event;
    return synchronize();
}

static devpool_status graph_retain(devpool_stream stream, void (*gone)(void *), void *arg)
{
    uint64_t capture;
    hipGraph_t graph = NULL;
    void *object;
    int version;
    DP_TRY(HIP(hipRuntimeGetVersion, &version));
    if (version < FIRST_TO_KEEP_USER_OBJECTS || !hip.hipUserObjectCreate ||
        !hip.hipUserObjectRelease || !hip.hipGraphRetainUserObject)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "HIP %d.%d cannot tell when a graph's last executable is destroyed: "
                       "allocate and free outside the capture, or use HIP 6.2 or newer",
                       version / 10000000, version / 100000 % 100);
    DP_TRY(capture_info(stream, &capture, &graph));
    if (!capture || capture == UINT64_MAX)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream's capture has been invalidated");
    dp_destructor *destructor = calloc(1, sizeof *destructor);
    devpool_status status = destructor ? HIP(hipUserObjectCreate, &object, destructor,
                                             dp_destructor_run, 1, NO_DESTRUCTOR_SYNC)
                                       : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(destructor);
        return status;
    }
    status = HIP(hipGraphRetainUserObject, graph, object, 1, 0);
    if (status == DEVPOOL_OK)
        *destructor = (dp_destructor){gone, arg};
    (void)hip.hipUserObjectRelease(object, 1);
    return status;
}

/* What is left out follows only a call that fails here. */
const dp_runtime dp_hip_table = {.start = start,
                                 .dlpack_type = 10, /* kDLROCM */
                                 .gpu_info = gpu_info,
                                 .gpu_current = gpu_current,
                                 .gpu_active = gpu_active,
                                 .can_access_peer = can_access_peer,
                                 .enter = enter,
                                 .leave = leave,
                                 .stream_identify = stream_identify,
                                 .ipc_close = ipc_close,
                                 .event_create_timed = event_create_timed,
                                 DP_RUNTIME_CALLS(DP_OWN_CALL)};
