/* The functions that the shim hooks, and what joins its two halves.
 *
 * libdevpool-preload.so only catches symbols. The hooks themselves are in libdevpool.so, beside the
 * limits that they charge. */
#ifndef DP_PRELOAD_NAMES_H
#define DP_PRELOAD_NAMES_H

#include <devpool/status.h>

/* X(symbol, name, since, per_thread, parameters): an exported symbol without "cu", the name that
 * cuGetProcAddress knows it by, and the version and flag from which that gives it. The forms of a
 * name go from oldest to newest. None may take more than six parameters, or any that is wider than
 * a pointer. Types that CUDA 12.0 lacks are written as void. */
/* clang-format off */
#define DP_BOTH_FORMS(X, symbol, name, since, parameters) \
    X(symbol, name, since, 0, parameters) X(symbol##_ptsz, name, since, 1, parameters)
#define DP_ONE_FORM(X, name, since, parameters) X(name, name, since, 0, parameters)

#define DP_CUDA_HOOKS(X) \
    X(GetProcAddress, GetProcAddress, 11030, 0, (const char *, void **, int, cuuint64_t)) \
    X(GetProcAddress_v2, GetProcAddress, 12000, 0, \
      (const char *, void **, int, cuuint64_t, CUdriverProcAddressQueryResult *)) \
    /* plain.c */ \
    X(MemAlloc_v2, MemAlloc, 3020, 0, (CUdeviceptr *, size_t)) \
    X(MemAllocPitch_v2, MemAllocPitch, 3020, 0, \
      (CUdeviceptr *, size_t *, size_t, size_t, unsigned)) \
    X(MemAllocHost_v2, MemAllocHost, 3020, 0, (void **, size_t)) \
    DP_ONE_FORM(X, MemHostAlloc, 2020, (void **, size_t, unsigned)) \
    DP_ONE_FORM(X, MemAllocManaged, 6000, (CUdeviceptr *, size_t, unsigned)) \
    X(MemFree_v2, MemFree, 3020, 0, (CUdeviceptr)) \
    DP_ONE_FORM(X, MemFreeHost, 2000, (void *)) \
    /* pointers.c */ \
    X(MemGetAddressRange_v2, MemGetAddressRange, 3020, 0, (CUdeviceptr *, size_t *, CUdeviceptr)) \
    DP_ONE_FORM(X, PointerGetAttribute, 4000, (void *, CUpointer_attribute, CUdeviceptr)) \
    DP_ONE_FORM(X, PointerGetAttributes, 7000, \
                (unsigned, CUpointer_attribute *, void **, CUdeviceptr)) \
    DP_ONE_FORM(X, PointerSetAttribute, 6000, (const void *, CUpointer_attribute, CUdeviceptr)) \
    DP_ONE_FORM(X, IpcGetMemHandle, 4010, (CUipcMemHandle *, CUdeviceptr)) \
    DP_ONE_FORM(X, MemGetHandleForAddressRange, 11070, \
                (void *, CUdeviceptr, size_t, CUmemRangeHandleType, unsigned long long)) \
    /* info.c */ \
    X(MemGetInfo_v2, MemGetInfo, 3020, 0, (size_t *, size_t *)) \
    X(DeviceTotalMem_v2, DeviceTotalMem, 3020, 0, (size_t *, CUdevice)) \
    /* contexts.c */ \
    X(CtxCreate_v2, CtxCreate, 3020, 0, (CUcontext *, unsigned, CUdevice)) \
    X(CtxCreate_v3, CtxCreate, 11040, 0, (CUcontext *, void *, int, unsigned, CUdevice)) \
    X(CtxCreate_v4, CtxCreate, 12050, 0, (CUcontext *, void *, unsigned, CUdevice)) \
    DP_ONE_FORM(X, CtxDestroy, 2000, (CUcontext)) \
    X(CtxDestroy_v2, CtxDestroy, 4000, 0, (CUcontext)) \
    DP_ONE_FORM(X, CtxDetach, 2000, (CUcontext)) \
    DP_ONE_FORM(X, CtxEnablePeerAccess, 4000, (CUcontext, unsigned)) \
    DP_ONE_FORM(X, DevicePrimaryCtxRelease, 7000, (CUdevice)) \
    X(DevicePrimaryCtxRelease_v2, DevicePrimaryCtxRelease, 11000, 0, (CUdevice)) \
    DP_ONE_FORM(X, DevicePrimaryCtxReset, 7000, (CUdevice)) \
    X(DevicePrimaryCtxReset_v2, DevicePrimaryCtxReset, 11000, 0, (CUdevice)) \
    /* captures.c */ \
    DP_BOTH_FORMS(X, StreamBeginCapture, StreamBeginCapture, 10000, (CUstream)) \
    DP_BOTH_FORMS(X, StreamBeginCapture_v2, StreamBeginCapture, 10010, \
                  (CUstream, CUstreamCaptureMode)) \
    DP_BOTH_FORMS(X, StreamBeginCaptureToGraph, StreamBeginCaptureToGraph, 12030, \
                  (CUstream, CUgraph, const CUgraphNode *, const void *, size_t, \
                   CUstreamCaptureMode)) \
    DP_BOTH_FORMS(X, StreamEndCapture, StreamEndCapture, 10000, (CUstream, CUgraph *)) \
    DP_ONE_FORM(X, StreamDestroy, 2000, (CUstream)) \
    X(StreamDestroy_v2, StreamDestroy, 4000, 0, (CUstream)) \
    /* ordered.c */ \
    DP_BOTH_FORMS(X, MemAllocAsync, MemAllocAsync, 11020, (CUdeviceptr *, size_t, CUstream)) \
    DP_BOTH_FORMS(X, MemAllocFromPoolAsync, MemAllocFromPoolAsync, 11020, \
                  (CUdeviceptr *, size_t, CUmemoryPool, CUstream)) \
    DP_BOTH_FORMS(X, MemFreeAsync, MemFreeAsync, 11020, (CUdeviceptr, CUstream)) \
    DP_ONE_FORM(X, GraphAddMemAllocNode, 11040, \
                (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, \
                 CUDA_MEM_ALLOC_NODE_PARAMS *)) \
    DP_ONE_FORM(X, GraphAddNode, 12020, \
                (CUgraphNode *, CUgraph, const CUgraphNode *, size_t, void *)) \
    X(GraphAddNode_v2, GraphAddNode, 12030, 0, \
      (CUgraphNode *, CUgraph, const CUgraphNode *, const void *, size_t, void *)) \
    DP_BOTH_FORMS(X, GraphLaunch, GraphLaunch, 10000, (CUgraphExec, CUstream)) \
    DP_BOTH_FORMS(X, GraphUpload, GraphUpload, 11010, (CUgraphExec, CUstream)) \
    /* driver_pools.c */ \
    DP_ONE_FORM(X, MemPoolCreate, 11020, (CUmemoryPool *, const CUmemPoolProps *)) \
    DP_ONE_FORM(X, MemPoolSetAccess, 11020, (CUmemoryPool, const CUmemAccessDesc *, size_t)) \
    DP_ONE_FORM(X, MemPoolDestroy, 11020, (CUmemoryPool)) \
    DP_ONE_FORM(X, DeviceGetMemPool, 11020, (CUmemoryPool *, CUdevice)) \
    DP_ONE_FORM(X, DeviceGetDefaultMemPool, 11020, (CUmemoryPool *, CUdevice)) \
    DP_ONE_FORM(X, MemGetMemPool, 13000, (CUmemoryPool *, CUmemLocation *, CUmemAllocationType)) \
    DP_ONE_FORM(X, MemGetDefaultMemPool, 13000, \
                (CUmemoryPool *, CUmemLocation *, CUmemAllocationType)) \
    /* physical.c */ \
    DP_ONE_FORM(X, MemCreate, 10020, \
                (CUmemGenericAllocationHandle *, size_t, const CUmemAllocationProp *, \
                 unsigned long long)) \
    DP_ONE_FORM(X, MemRelease, 10020, (CUmemGenericAllocationHandle)) \
    DP_ONE_FORM(X, MemMap, 10020, \
                (CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)) \
    DP_ONE_FORM(X, MemUnmap, 10020, (CUdeviceptr, size_t)) \
    DP_ONE_FORM(X, MemRetainAllocationHandle, 11000, (CUmemGenericAllocationHandle *, void *)) \
    DP_ONE_FORM(X, MemGetAllocationPropertiesFromHandle, 10020, \
                (CUmemAllocationProp *, CUmemGenericAllocationHandle)) \
    DP_ONE_FORM(X, MemExportToShareableHandle, 10020, \
                (void *, CUmemGenericAllocationHandle, CUmemAllocationHandleType, \
                 unsigned long long)) \
    DP_ONE_FORM(X, MemImportFromShareableHandle, 10020, \
                (CUmemGenericAllocationHandle *, void *, CUmemAllocationHandleType)) \
    /* arrays.c */ \
    X(ArrayCreate_v2, ArrayCreate, 3020, 0, (CUarray *, const CUDA_ARRAY_DESCRIPTOR *)) \
    X(Array3DCreate_v2, Array3DCreate, 3020, 0, (CUarray *, const CUDA_ARRAY3D_DESCRIPTOR *)) \
    DP_ONE_FORM(X, ArrayDestroy, 2000, (CUarray)) \
    DP_ONE_FORM(X, MipmappedArrayCreate, 5000, \
                (CUmipmappedArray *, const CUDA_ARRAY3D_DESCRIPTOR *, unsigned)) \
    DP_ONE_FORM(X, MipmappedArrayDestroy, 5000, (CUmipmappedArray))
/* clang-format on */

/* The newest driver that is known to have no further form of these. */
#define DP_KNOWN_DRIVER 13020

#define DP_NVML_HOOKS(X) X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)

static inline __attribute__((always_inline)) int dp_is_driver_name(const char *symbol)
{
    return symbol[0] == 'c' && symbol[1] == 'u' && symbol[2] >= 'A' && symbol[2] <= 'Z';
}

/* As a symbol, this has no hook, but has the gate put in place if the driver is loaded. */
#define DP_ONLY_GATE "cu"

/* In libdevpool.so. The hook for a symbol, and in `original` the driver's function that it stands
 * for. NULL while the driver is not loaded, or if it lacks the symbol. */
DEVPOOL_API void *devpool_preload_hook(const char *symbol, void **original);

/* In the shim: dlsym without the hooks. */
DEVPOOL_API void *devpool_preload_dlsym(void *handle, const char *symbol);

#endif
