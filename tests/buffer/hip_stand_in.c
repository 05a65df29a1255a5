/* Stands in for HIP's runtime, compiled against HIP's own headers: two cards of host memory whose
 * work runs at once. It shows that the table is wired up, and nothing about AMD's hardware. */
#define __HIP_PLATFORM_AMD__ 1

#include <hip/hip_runtime_api.h>
#include <malloc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GPU_BYTES ((size_t)9 << 20)

struct ihipStream_t {
    int gpu;
    bool capturing;
};

struct ihipEvent_t {
    int gpu;
};

static int current;
static size_t used[2];
static hipError_t last_error;

/* Functions that the tests do not reach, or that have nothing to do, differ only in their name. */
#define ALIAS(name, function) __asm__(".globl " #name "\n.set " #name ", " #function)

__attribute__((used)) static hipError_t succeed(void)
{
    return hipSuccess;
}

__attribute__((used)) static hipError_t refuse(void)
{
    return last_error = hipErrorNotSupported;
}

ALIAS(hipDeviceSynchronize, succeed);
ALIAS(hipThreadExchangeStreamCaptureMode, succeed);
ALIAS(hipStreamSynchronize, succeed);
ALIAS(hipStreamQuery, succeed);
ALIAS(hipStreamWaitEvent, succeed);
ALIAS(hipEventQuery, succeed);
ALIAS(hipEventSynchronize, succeed);
ALIAS(hipDeviceGetStreamPriorityRange, succeed);
ALIAS(hipUserObjectRelease, succeed);
ALIAS(hipGraphRetainUserObject, succeed);
ALIAS(hipDeviceCanAccessPeer, refuse);
ALIAS(hipDeviceEnablePeerAccess, refuse);
ALIAS(hipIpcGetMemHandle, refuse);
ALIAS(hipIpcOpenMemHandle, refuse);
ALIAS(hipIpcCloseMemHandle, refuse);

const char *hipGetErrorName(hipError_t hip_error)
{
    return hip_error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "another error";
}

hipError_t hipGetLastError(void)
{
    hipError_t error = last_error;
    last_error = hipSuccess;
    return error;
}

hipError_t hipRuntimeGetVersion(int *runtimeVersion)
{
    const char *version = getenv("TEST_HIP_VERSION");
    *runtimeVersion = version ? (int)strtol(version, NULL, 10) : 0;
    return hipSuccess;
}

hipError_t hipGetDeviceCount(int *count)
{
    *count = 2;
    return hipSuccess;
}

hipError_t hipGetDevice(int *deviceId)
{
    *deviceId = current;
    return hipSuccess;
}

hipError_t hipSetDevice(int deviceId)
{
    current = deviceId;
    return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device)
{
    snprintf(name, (size_t)len, "stand-in %d", device);
    return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device)
{
    memset(uuid, device + 1, sizeof *uuid);
    return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device)
{
    (void)device;
    *bytes = GPU_BYTES;
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free, size_t *total)
{
    *total = GPU_BYTES;
    *free = used[current] < GPU_BYTES ? GPU_BYTES - used[current] : 0;
    return hipSuccess;
}

hipError_t hipHostMalloc(void **ptr, size_t size, unsigned int flags)
{
    (void)flags;
    return posix_memalign(ptr, 4096, size) ? hipErrorOutOfMemory : hipSuccess;
}

hipError_t hipHostFree(void *ptr)
{
    free(ptr);
    return hipSuccess;
}

hipError_t hipMalloc(void **ptr, size_t size)
{
    if (used[current] + size > GPU_BYTES || hipHostMalloc(ptr, size, 0) != hipSuccess)
        return last_error = hipErrorOutOfMemory;
    used[current] += malloc_usable_size(*ptr);
    return hipSuccess;
}

hipError_t hipFree(void *ptr)
{
    used[current] -= malloc_usable_size(ptr);
    return hipHostFree(ptr);
}

hipError_t hipMemcpyAsync(void *dst, const void *src, size_t sizeBytes, hipMemcpyKind kind,
                          hipStream_t stream)
{
    memcpy(dst, src, sizeBytes);
    return kind == hipMemcpyDefault && stream->gpu == current ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMemcpyPeerAsync(void *dst, int dstDeviceId, const void *src, int srcDevice,
                              size_t sizeBytes, hipStream_t stream)
{
    memcpy(dst, src, sizeBytes);
    return dstDeviceId == stream->gpu && srcDevice != dstDeviceId ? hipSuccess
                                                                  : hipErrorInvalidValue;
}

hipError_t hipMemsetAsync(void *dst, int value, size_t sizeBytes, hipStream_t stream)
{
    memset(dst, value, sizeBytes);
    return stream->gpu == current ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned int flags, int priority)
{
    (void)priority;
    if (flags != hipStreamNonBlocking || !(*stream = malloc(sizeof **stream)))
        return hipErrorInvalidValue;
    **stream = (struct ihipStream_t){.gpu = current};
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream)
{
    return hipHostFree(stream);
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode)
{
    (void)mode;
    stream->capturing = true;
    return hipSuccess;
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *captureStatus_out,
                                      unsigned long long *id_out, hipGraph_t *graph_out,
                                      const hipGraphNode_t **dependencies_out,
                                      size_t *numDependencies_out)
{
    (void)graph_out, (void)dependencies_out, (void)numDependencies_out;
    *captureStatus_out =
        stream->capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    *id_out = 1;
    return hipSuccess;
}

/* Named apart, since only newer headers declare it. No graph is ever destroyed. */
__attribute__((used)) static hipError_t create_user_object(void **object, void *arg)
{
    static void *volatile kept;
    *object = kept = arg;
    return hipSuccess;
}

ALIAS(hipUserObjectCreate, create_user_object);

int hipGetStreamDeviceId(hipStream_t stream)
{
    return stream ? stream->gpu : current;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags)
{
    if (flags != hipEventDisableTiming || !(*event = malloc(sizeof **event)))
        return hipErrorInvalidValue;
    (*event)->gpu = current;
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event)
{
    return hipHostFree(event);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream)
{
    return event->gpu == hipGetStreamDeviceId(stream) ? hipSuccess : hipErrorInvalidHandle;
}
