/* Puts a CUDA source file on devpool with no other edit: include this first, or compile with
 * `nvcc -include devpool/cuda_redirect.h`. Use it in every file that allocates or frees. Unlike the
 * other headers it needs CUDA's, and <devpool/devpool.h> does not include it.
 *
 * Memory from calls that are not redirected, such as cudaMallocManaged, is still freed by CUDA. A
 * failed call returns CUDA's own error code, but does not set cudaGetLastError. */
#ifndef DEVPOOL_CUDA_REDIRECT_H
#define DEVPOOL_CUDA_REDIRECT_H

#include <cuda_runtime.h>
#include <devpool/malloc.h>

static inline cudaError_t devpool_cuda_error(devpool_status status)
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

/* What a null stream means depends on how this file is compiled. */
static inline devpool_stream devpool_cuda_stream(cudaStream_t stream)
{
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    return stream ? stream : DEVPOOL_STREAM_PER_THREAD;
#else
    return stream;
#endif
}

static inline cudaError_t devpool_cudaMalloc(void **ptr, size_t size)
{
    return devpool_cuda_error(devpool_malloc(ptr, size));
}

static inline cudaError_t devpool_cudaFree(void *ptr)
{
    return devpool_owns(ptr) ? devpool_cuda_error(devpool_free(ptr)) : cudaFree(ptr);
}

static inline cudaError_t devpool_cudaMallocAsync(void **ptr, size_t size, cudaStream_t stream)
{
    return devpool_cuda_error(devpool_malloc_async(ptr, size, devpool_cuda_stream(stream)));
}

static inline cudaError_t devpool_cudaFreeAsync(void *ptr, cudaStream_t stream)
{
    if (!devpool_owns(ptr))
        return cudaFreeAsync(ptr, stream);
    return devpool_cuda_error(devpool_free_async(ptr, devpool_cuda_stream(stream)));
}

static inline cudaError_t devpool_cudaMallocPitch(void **ptr, size_t *pitch, size_t width,
                                                  size_t height)
{
    return devpool_cuda_error(devpool_malloc_pitch(ptr, pitch, width, height));
}

static inline cudaError_t devpool_cudaMallocHost(void **ptr, size_t size)
{
    return devpool_cuda_error(devpool_malloc_host(ptr, size));
}

/* Pooled memory is portable and mapped, but not write-combined. */
static inline cudaError_t devpool_cudaHostAlloc(void **ptr, size_t size, unsigned flags)
{
    return flags & ~(unsigned)(cudaHostAllocPortable | cudaHostAllocMapped)
               ? cudaHostAlloc(ptr, size, flags)
               : devpool_cudaMallocHost(ptr, size);
}

static inline cudaError_t devpool_cudaFreeHost(void *ptr)
{
    return devpool_owns(ptr) ? devpool_cuda_error(devpool_free_host(ptr)) : cudaFreeHost(ptr);
}

static inline cudaError_t devpool_cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    return devpool_cuda_error(devpool_mem_get_info(free_bytes, total_bytes));
}

static inline cudaError_t devpool_cudaDeviceReset(void)
{
    cudaError_t ours = devpool_cuda_error(devpool_device_reset()), theirs = cudaDeviceReset();
    return theirs == cudaSuccess ? ours : theirs;
}

#ifdef __cplusplus
template <class T> static inline cudaError_t devpool_cudaMalloc(T **ptr, size_t size)
{
    return devpool_cudaMalloc((void **)ptr, size);
}

template <class T>
static inline cudaError_t devpool_cudaMallocAsync(T **ptr, size_t size, cudaStream_t stream)
{
    return devpool_cudaMallocAsync((void **)ptr, size, stream);
}

template <class T>
static inline cudaError_t devpool_cudaMallocAsync(T **ptr, size_t size, cudaMemPool_t pool,
                                                  cudaStream_t stream)
{
    return cudaMallocFromPoolAsync((void **)ptr, size, pool, stream);
}

template <class T>
static inline cudaError_t devpool_cudaMallocPitch(T **ptr, size_t *pitch, size_t width,
                                                  size_t height)
{
    return devpool_cudaMallocPitch((void **)ptr, pitch, width, height);
}

template <class T>
static inline cudaError_t devpool_cudaHostAlloc(T **ptr, size_t size, unsigned flags)
{
    return devpool_cudaHostAlloc((void **)ptr, size, flags);
}

template <class T>
static inline cudaError_t devpool_cudaMallocHost(T **ptr, size_t size, unsigned flags = 0)
{
    return devpool_cudaHostAlloc((void **)ptr, size, flags);
}
#endif

/* Kernels that allocate keep CUDA's own calls. */
#ifndef __CUDA_ARCH__
#undef cudaMallocAsync
#undef cudaFreeAsync
#define cudaMalloc devpool_cudaMalloc
#define cudaFree devpool_cudaFree
#define cudaMallocAsync devpool_cudaMallocAsync
#define cudaFreeAsync devpool_cudaFreeAsync
#define cudaMallocPitch devpool_cudaMallocPitch
#define cudaMallocHost devpool_cudaMallocHost
#define cudaHostAlloc devpool_cudaHostAlloc
#define cudaFreeHost devpool_cudaFreeHost
#define cudaMemGetInfo devpool_cudaMemGetInfo
#define cudaDeviceReset devpool_cudaDeviceReset
#endif

#endif
