/* Counterparts of CUDA's memory calls, over the default pools. They need no set-up and are
 * thread-safe. Ownership, blocking and errors are those of the calls in <devpool/pool.h>.
 * Blocks are aligned as the runtime's own are: to 512 bytes with CUDA, and 256 with HIP. */
#ifndef DEVPOOL_MALLOC_H
#define DEVPOOL_MALLOC_H

#include <devpool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/* cudaMalloc: a block on the current GPU, usable on any stream. */
DEVPOOL_API devpool_status devpool_malloc(void **ptr, size_t size);

/* cudaFree: waits for the block's GPU, whichever is current. */
DEVPOOL_API devpool_status devpool_free(void *ptr);

/* cudaMallocAsync: a block on the stream's GPU. */
DEVPOOL_API devpool_status devpool_malloc_async(void **ptr, size_t size, devpool_stream stream);

/* cudaFreeAsync. Also takes a pinned block, which is reused once the stream's work has run. */
DEVPOOL_API devpool_status devpool_free_async(void *ptr, devpool_stream stream);

/* cudaMallocPitch: `height` rows of `width` bytes, each starting on a multiple of 512. */
DEVPOOL_API devpool_status devpool_malloc_pitch(void **ptr, size_t *pitch, size_t width,
                                                size_t height);

/* cudaMallocHost: portable page-locked memory. */
DEVPOOL_API devpool_status devpool_malloc_host(void **ptr, size_t size);

/* cudaFreeHost: waits for the GPUs that the process uses. */
DEVPOOL_API devpool_status devpool_free_host(void *ptr);

/* cudaMemGetInfo, against the limit: the total is the limit if there is one, and what the default
 * pool has cached counts as free. Either output may be NULL. */
DEVPOOL_API devpool_status devpool_mem_get_info(size_t *free_bytes, size_t *total_bytes);

/* devpool_pool_use and devpool_pool_find, for a block of any default pool. */
DEVPOOL_API devpool_status devpool_use(const void *ptr, devpool_stream stream);
DEVPOOL_API devpool_status devpool_find(const void *ptr, void **start, size_t *usable_size);

/* Whether `ptr` lies in the addresses of a default pool, live or not. */
DEVPOOL_API bool devpool_owns(const void *ptr);

/* Call before cudaDeviceReset, with no other thread in devpool: waits for the current GPU, then
 * drops every block of its default pool and of the pinned one, live blocks too.
 * Errors: CAPTURE. */
DEVPOOL_API devpool_status devpool_device_reset(void);

#ifdef __cplusplus
}
#endif
#endif
