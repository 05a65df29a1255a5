#include "cudart_stand_in.h"

#include "ctx/runtime/sim/sim.h"
#include <cuda_runtime_api.h>

#define GPUS 2

struct CUmemPoolHandle_st {
    enum cudaMemAccessFlags access[GPUS];
};

_Thread_local bool stand_in_has_context;
int stand_in_sticky_error;

static _Thread_local cudaError_t last_error;
static struct CUmemPoolHandle_st default_pools[GPUS], own_pool;
static cudaMemPool_t current_pools[GPUS] = {&default_pools[0], &default_pools[1]};

static cudaError_t result(cudaError_t error)
{
    return error ? last_error = error : cudaSuccess;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = GPUS;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = dp_sim_gpu;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = *greatestPriority = 0;
    stand_in_has_context = true;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode)
{
    bool was_relaxed = dp_sim_relaxed;
    dp_sim_relaxed = *mode == cudaStreamCaptureModeRelaxed;
    *mode = was_relaxed ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeGlobal;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    if (!devPtr)
        return result(cudaErrorInvalidValue);
    return result(dp_sim_memory_alloc(size, devPtr) ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFree(void *devPtr)
{
    return result(devPtr ? cudaErrorInvalidValue : (cudaError_t)stand_in_sticky_error);
}

cudaError_t cudaFreeHost(void *ptr)
{
    return cudaFree(ptr);
}

cudaError_t cudaFreeAsync(void *devPtr, cudaStream_t hStream)
{
    (void)hStream;
    return cudaFree(devPtr);
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags)
{
    if (peerDevice == dp_sim_gpu || peerDevice >= GPUS || flags)
        return result(cudaErrorInvalidDevice);
    if (dp_sim_gpus[peerDevice].peers >> dp_sim_gpu & 1)
        return result(cudaErrorPeerAccessAlreadyEnabled);
    return result(dp_sim_peer_enable(peerDevice) ? cudaErrorUnknown : cudaSuccess);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t *memPool, const struct cudaMemPoolProps *poolProps)
{
    (void)poolProps;
    *memPool = &own_pool;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t *memPool, int device)
{
    *memPool = current_pools[device];
    return cudaSuccess;
}

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t memPool)
{
    current_pools[device] = memPool;
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t memPool, const struct cudaMemAccessDesc *descList,
                                 size_t count)
{
    for (size_t i = 0; i < count; i++)
        memPool->access[descList[i].location.id] = descList[i].flags;
    return cudaSuccess;
}

cudaError_t cudaMemPoolGetAccess(enum cudaMemAccessFlags *flags, cudaMemPool_t memPool,
                                 struct cudaMemLocation *location)
{
    *flags = memPool->access[location->id];
    return cudaSuccess;
}
