/* Puts a CUDA source file on devpool with no other edit: compile it with
 * `-include devpool/cuda_redirect.h`, or include this header before the first allocation. Use it in
 * every file that allocates or frees. docs/porting.md is its manual. Unlike the other headers it
 * needs CUDA's, and <devpool/devpool.h> does not include it.
 *
 * The calls keep CUDA's rules, not devpool's: a failure sets cudaGetLastError and nulls the
 * pointer. Memory from calls that are not redirected, such as cudaMallocManaged, is still freed by
 * CUDA. */
#ifndef DEVPOOL_CUDA_REDIRECT_H
#define DEVPOOL_CUDA_REDIRECT_H

#include <cuda_runtime.h>
#include <devpool/malloc.h>
#include <devpool/redirect.h>

/* In C++ a function's address can be part of a type, so all files must see the same function. It is
 * hidden because each shared library may have a cudart of its own. */
#ifdef __cplusplus
#define DEVPOOL_CUDA_INLINE inline __attribute__((visibility("hidden")))
#else
#define DEVPOOL_CUDA_INLINE static inline
#endif

/* Kernels may call cudaMalloc and cudaFree too. They keep CUDA's own. */
#ifdef __CUDACC__
#define DEVPOOL_CUDA_ALSO_IN_KERNELS __host__ __device__
#else
#define DEVPOOL_CUDA_ALSO_IN_KERNELS
#endif

DEVPOOL_CUDA_INLINE cudaError_t devpool_cuda_error(devpool_status status)
{
    switch (status) {
    case DEVPOOL_OK:
        return cudaSuccess;
    case DEVPOOL_ERROR_OUT_OF_MEMORY:
        return cudaErrorMemoryAllocation;
    case DEVPOOL_ERROR_INVALID:
    case DEVPOOL_ERROR_BAD_POINTER:
        return cudaErrorInvalidValue;
    case DEVPOOL_ERROR_CONFIG:
    case DEVPOOL_ERROR_FORKED:
        return cudaErrorInitializationError;
    case DEVPOOL_ERROR_NO_DEVICE:
        return cudaErrorNoDevice;
    case DEVPOOL_ERROR_UNSUPPORTED:
        return cudaErrorNotSupported;
    case DEVPOOL_ERROR_CAPTURE:
        return cudaErrorStreamCaptureUnsupported;
    default:
        return cudaErrorUnknown;
    }
}

/* cudart has no call that sets its last error, so a failure is repeated to it as a request that it
 * must refuse. Code that was compiled without this header then sees the error too. */
DEVPOOL_CUDA_INLINE cudaError_t devpool_cuda_result(devpool_status status)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaError_t error = cudaSuccess;
    void *none;
    if (status == DEVPOOL_OK)
        return cudaSuccess;
    devpool_redirect_report(status);
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    /* CUDA has a better name for a kernel's fault, a missing driver or its own shutdown. */
    if (status == DEVPOOL_ERROR_DRIVER || status == DEVPOOL_ERROR_NO_DEVICE)
        error = cudaFree(NULL);
    if (error == cudaSuccess) {
        error = devpool_cuda_error(status);
        (void)cudaMalloc(error == cudaErrorMemoryAllocation ? &none : NULL, (size_t)1 << 60);
    }
    (void)cudaThreadExchangeStreamCaptureMode(&mode);
    return error;
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cuda_allocated(devpool_status status, void **ptr)
{
    if (status != DEVPOOL_OK && ptr)
        *ptr = NULL;
    return devpool_cuda_result(status);
}

/* CUDA's calls leave the thread with a current context, and programs go on to call the driver. This
 * query does the same, and is allowed during a capture. */
DEVPOOL_CUDA_INLINE void devpool_cuda_enter(void)
{
    int least, greatest;
    (void)cudaDeviceGetStreamPriorityRange(&least, &greatest);
}

DEVPOOL_CUDA_INLINE DEVPOOL_CUDA_ALSO_IN_KERNELS cudaError_t devpool_cudaMalloc(void **ptr,
                                                                                size_t size)
{
#ifdef __CUDA_ARCH__
    return cudaMalloc(ptr, size);
#else
    devpool_cuda_enter();
    return devpool_cuda_allocated(devpool_redirect_malloc(ptr, size, false), ptr);
#endif
}

DEVPOOL_CUDA_INLINE DEVPOOL_CUDA_ALSO_IN_KERNELS cudaError_t devpool_cudaFree(void *ptr)
{
#ifndef __CUDA_ARCH__
    if (devpool_owns(ptr))
        return devpool_cuda_result(devpool_redirect_free(ptr));
#endif
    return cudaFree(ptr);
}

/* Rows start where a texture may. A size that overflows becomes one that cannot be had. */
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocPitch(void **ptr, size_t *pitch, size_t width,
                                                        size_t height)
{
    size_t row = (width + 511) / 512 * 512, most = (size_t)-1;
    bool overflows = row < width || (height && row > most / height);
    cudaError_t error = devpool_cudaMalloc(pitch ? ptr : NULL, overflows ? most : row * height);
    if (error == cudaSuccess && pitch)
        *pitch = row;
    return error;
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocHost(void **ptr, size_t size)
{
    devpool_cuda_enter();
    return devpool_cuda_allocated(devpool_redirect_malloc(ptr, size, true), ptr);
}

/* Pooled memory is portable and mapped, but not write-combined. */
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaHostAlloc(void **ptr, size_t size, unsigned flags)
{
    return flags & ~(unsigned)(cudaHostAllocPortable | cudaHostAllocMapped)
               ? cudaHostAlloc(ptr, size, flags)
               : devpool_cudaMallocHost(ptr, size);
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaFreeHost(void *ptr)
{
    return devpool_owns(ptr) ? devpool_cuda_result(devpool_free_host(ptr)) : cudaFreeHost(ptr);
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    devpool_cuda_enter();
    return devpool_cuda_result(devpool_mem_get_info(free_bytes, total_bytes));
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaDeviceReset(void)
{
    devpool_status ours = devpool_device_reset();
    cudaError_t theirs = cudaDeviceReset();
    /* Not devpool_cuda_result, which would start a new context. */
    return theirs == cudaSuccess ? devpool_cuda_error(ours) : theirs;
}

/* A grant for stream-ordered blocks enables peer access too, which the program must not notice. */
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaDeviceEnablePeerAccess(int owner, unsigned flags)
{
    int peer = 0;
    bool unasked = false;
    cudaError_t error = cudaDeviceEnablePeerAccess(owner, flags);
    if (error != cudaSuccess && error != cudaErrorPeerAccessAlreadyEnabled)
        return error;
    (void)cudaGetDevice(&peer);
    devpool_status status = devpool_redirect_grant(owner, peer, &unasked);
    if (status != DEVPOOL_OK)
        return devpool_cuda_result(status);
    if (error == cudaSuccess || !unasked)
        return error;
    (void)cudaGetLastError();
    return cudaSuccess;
}

/* Whoever may reach the pool that cudaMallocAsync would have used may reach devpool's. */
DEVPOOL_CUDA_INLINE cudaError_t devpool_cuda_copy_pool_access(void)
{
    int count = 0, owner;
    cudaError_t error = cudaGetDeviceCount(&count);
    for (owner = 0; owner < count && error == cudaSuccess; owner++) {
        cudaMemPool_t pool;
        struct cudaMemLocation peer;
        peer.type = cudaMemLocationTypeDevice;
        error = cudaDeviceGetMemPool(&pool, owner);
        for (peer.id = 0; peer.id < count && error == cudaSuccess; peer.id++) {
            enum cudaMemAccessFlags access = cudaMemAccessFlagsProtNone;
            if (peer.id != owner)
                error = cudaMemPoolGetAccess(&access, pool, &peer);
            if (error == cudaSuccess && access != cudaMemAccessFlagsProtNone)
                error = devpool_cuda_result(devpool_redirect_grant(owner, peer.id, NULL));
        }
    }
    return error;
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMemPoolSetAccess(cudaMemPool_t pool,
                                                             const struct cudaMemAccessDesc *access,
                                                             size_t count)
{
    cudaError_t error = cudaMemPoolSetAccess(pool, access, count);
    return error == cudaSuccess ? devpool_cuda_copy_pool_access() : error;
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaDeviceSetMemPool(int device, cudaMemPool_t pool)
{
    cudaError_t error = cudaDeviceSetMemPool(device, pool);
    return error == cudaSuccess ? devpool_cuda_copy_pool_access() : error;
}

/* What a null stream means depends on how a file is compiled, so the calls that take a stream come
 * in two kinds. CUDA's header has renamed its own if they are of the per-thread kind. */
#ifdef cudaMallocAsync
#define DEVPOOL_CUDA_NULL_STREAM DEVPOOL_STREAM_PER_THREAD
#define DEVPOOL_CUDA_KIND devpool_per_thread
#else
#define DEVPOOL_CUDA_NULL_STREAM NULL
#define DEVPOOL_CUDA_KIND devpool_legacy
#endif

#ifdef __cplusplus
inline namespace DEVPOOL_CUDA_KIND
{
#endif

DEVPOOL_CUDA_INLINE devpool_stream devpool_cuda_stream(cudaStream_t stream)
{
    return stream ? (devpool_stream)stream : DEVPOOL_CUDA_NULL_STREAM;
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocAsync(void **ptr, size_t size,
                                                        cudaStream_t stream)
{
    static __thread bool entered; /* a call into cudart would cost more than the allocation */
    if (!entered) {
        devpool_cuda_enter();
        entered = true;
    }
    return devpool_cuda_allocated(devpool_malloc_async(ptr, size, devpool_cuda_stream(stream)),
                                  ptr);
}

DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaFreeAsync(void *ptr, cudaStream_t stream)
{
    if (!devpool_owns(ptr))
        return cudaFreeAsync(ptr, stream);
    return devpool_cuda_result(devpool_free_async(ptr, devpool_cuda_stream(stream)));
}

#ifdef __cplusplus
template <class T>
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocAsync(T **ptr, size_t size, cudaStream_t stream)
{
    return devpool_cudaMallocAsync((void **)ptr, size, stream);
}

template <class T>
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocAsync(T **ptr, size_t size, cudaMemPool_t pool,
                                                        cudaStream_t stream)
{
    return cudaMallocFromPoolAsync((void **)ptr, size, pool, stream);
}
} // namespace DEVPOOL_CUDA_KIND

template <class T>
DEVPOOL_CUDA_INLINE DEVPOOL_CUDA_ALSO_IN_KERNELS cudaError_t devpool_cudaMalloc(T **ptr,
                                                                                size_t size)
{
    return devpool_cudaMalloc((void **)ptr, size);
}

template <class T>
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocPitch(T **ptr, size_t *pitch, size_t width,
                                                        size_t height)
{
    return devpool_cudaMallocPitch((void **)ptr, pitch, width, height);
}

template <class T>
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaHostAlloc(T **ptr, size_t size, unsigned flags)
{
    return devpool_cudaHostAlloc((void **)ptr, size, flags);
}

template <class T>
DEVPOOL_CUDA_INLINE cudaError_t devpool_cudaMallocHost(T **ptr, size_t size, unsigned flags = 0)
{
    return devpool_cudaHostAlloc((void **)ptr, size, flags);
}
#endif

#include <devpool/cuda_redirect_checks.h>

#undef cudaMallocAsync
#undef cudaFreeAsync
#define cudaMalloc DEVPOOL_CHECKED devpool_cudaMalloc
#define cudaFree DEVPOOL_CHECKED devpool_cudaFree
#define cudaMallocAsync DEVPOOL_CHECKED devpool_cudaMallocAsync
#define cudaFreeAsync DEVPOOL_CHECKED devpool_cudaFreeAsync
#define cudaMallocPitch DEVPOOL_CHECKED devpool_cudaMallocPitch
#define cudaMallocHost DEVPOOL_CHECKED devpool_cudaMallocHost
#define cudaHostAlloc DEVPOOL_CHECKED devpool_cudaHostAlloc
#define cudaFreeHost DEVPOOL_CHECKED devpool_cudaFreeHost
#define cudaMemGetInfo DEVPOOL_CHECKED devpool_cudaMemGetInfo
#define cudaDeviceReset DEVPOOL_CHECKED devpool_cudaDeviceReset
#define cudaDeviceEnablePeerAccess DEVPOOL_CHECKED devpool_cudaDeviceEnablePeerAccess
#define cudaMemPoolSetAccess DEVPOOL_CHECKED devpool_cudaMemPoolSetAccess
#define cudaDeviceSetMemPool DEVPOOL_CHECKED devpool_cudaDeviceSetMemPool

#endif
