/* CUDA's driver, found at run time. Going past cudart lets one build load without a GPU, work
 * beside any version of cudart, and never leave an error for cudaGetLastError. */
#ifndef DP_CTX_RUNTIME_CUDA_DRIVER_H
#define DP_CTX_RUNTIME_CUDA_DRIVER_H

#include "ctx/runtime/runtime.h"
#include <cuda.h>
#include <cudaTypedefs.h>

/* A function's name without "cu", which cuda.h's macros would rename, and its ABI's version. */
#define DP_CUDA_FUNCTIONS(X)                                                                       \
    X(Init, 2000)                                                                                  \
    X(GetErrorName, 6000)                                                                          \
    X(DeviceGetCount, 2000)                                                                        \
    X(DeviceGetName, 2000)                                                                         \
    X(DeviceGetUuid, 11040)                                                                        \
    X(DeviceTotalMem, 3020)                                                                        \
    X(DeviceGetAttribute, 2000)                                                                    \
    X(DeviceCanAccessPeer, 4000)                                                                   \
    X(DevicePrimaryCtxRetain, 7000)                                                                \
    X(DevicePrimaryCtxGetState, 7000)                                                              \
    X(CtxGetCurrent, 4000)                                                                         \
    X(CtxSetCurrent, 4000)                                                                         \
    X(CtxPushCurrent, 4000)                                                                        \
    X(CtxPopCurrent, 4000)                                                                         \
    X(CtxGetDevice, 2000)                                                                          \
    X(CtxSynchronize, 2000)                                                                        \
    X(CtxEnablePeerAccess, 4000)                                                                   \
    X(ThreadExchangeStreamCaptureMode, 10010)                                                      \
    X(MemGetInfo, 3020)                                                                            \
    X(MemAlloc, 3020)                                                                              \
    X(MemFree, 3020)                                                                               \
    X(MemHostAlloc, 2020)                                                                          \
    X(MemFreeHost, 2000)                                                                           \
    X(MemHostRegister, 6050)                                                                       \
    X(MemHostUnregister, 4000)                                                                     \
    X(MemGetAllocationGranularity, 10020)                                                          \
    X(MemAddressReserve, 10020)                                                                    \
    X(MemAddressFree, 10020)                                                                       \
    X(MemCreate, 10020)                                                                            \
    X(MemRelease, 10020)                                                                           \
    X(MemMap, 10020)                                                                               \
    X(MemSetAccess, 10020)                                                                         \
    X(MemUnmap, 10020)                                                                             \
    X(MemExportToShareableHandle, 10020)                                                           \
    X(MemImportFromShareableHandle, 10020)                                                         \
    X(IpcGetMemHandle, 4010)                                                                       \
    X(IpcOpenMemHandle, 11000)                                                                     \
    X(IpcCloseMemHandle, 4010)                                                                     \
    X(MemcpyAsync, 4000)                                                                           \
    X(MemcpyPeerAsync, 4000)                                                                       \
    X(MemsetD8Async, 3020)                                                                         \
    X(CtxGetStreamPriorityRange, 5050)                                                             \
    X(StreamCreateWithPriority, 5050)                                                              \
    X(StreamDestroy, 4000)                                                                         \
    X(StreamSynchronize, 2000)                                                                     \
    X(StreamQuery, 2000)                                                                           \
    X(StreamWaitEvent, 3020)                                                                       \
    X(StreamIsCapturing, 10000)                                                                    \
    X(StreamGetCaptureInfo, 11030)                                                                 \
    X(StreamGetId, 12000)                                                                          \
    X(StreamGetCtx, 9020)                                                                          \
    X(EventCreate, 2000)                                                                           \
    X(EventDestroy, 4000)                                                                          \
    X(EventRecord, 2000)                                                                           \
    X(EventQuery, 2000)                                                                            \
    X(EventSynchronize, 2000)                                                                      \
    X(UserObjectCreate, 11030)                                                                     \
    X(UserObjectRelease, 11030)                                                                    \
    X(GraphRetainUserObject, 11030)

#define DP_CUDA_MEMBER(name, version) PFN_cu##name##_v##version name;
#define DP_CUDA_LOAD(name, version) DP_TRY(dp_cuda_find("cu" #name, version, &table->name));

typedef struct dp_cuda_driver {
    DP_CUDA_FUNCTIONS(DP_CUDA_MEMBER)
    CUresult (*CtxRecordEvent)(CUcontext, CUevent); /* NULL before driver 12.5 */
} dp_cuda_driver;

/* Filled once dp_cuda_start has succeeded. */
extern dp_cuda_driver dp_cu;

devpool_status dp_cuda_start(int *gpus);

/* dlsym, past the shim's hooks: what the library takes from the driver it has charged already. */
void *dp_driver_symbol(void *library, const char *name);

/* Has every function that is found pass through `unwrap`, which takes the shim's gate off it. */
void dp_driver_unwrap_with(void *(*unwrap)(void *function));

/* Stores the address of a driver function in the function pointer at `slot`. */
devpool_status dp_cuda_find(const char *name, int version, void *slot);

devpool_status dp_cuda_fail(CUresult result, const char *name);

static inline devpool_status dp_cuda_check(CUresult result, const char *name)
{
    if (result == CUDA_SUCCESS)
        return DEVPOOL_OK;
    devpool_status status = dp_cuda_fail(result, name);
    if (status == DEVPOOL_OK)
        __builtin_unreachable();
    return status;
}

#define DP_CU_IN(table, name, ...) dp_cuda_check((table).name(__VA_ARGS__), "cu" #name)
#define DP_CU(name, ...) DP_CU_IN(dp_cu, name, __VA_ARGS__)

#endif
