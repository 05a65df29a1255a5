/* Live memory that leaves the GPU and keeps its addresses. Every call is thread-safe.
 *
 * Sleep, offload and wake block, and wait for the GPUs concerned. While one runs, the caller must
 * see to it that no work is queued on the memory that it moves. Each is all or nothing.
 * Errors: OUT_OF_MEMORY (the host, the GPU or a limit lacks room), CAPTURE, DRIVER, FORKED, and
 * INVALID (no region has had that name). */
#ifndef DEVPOOL_SLEEP_H
#define DEVPOOL_SLEEP_H

#include <devpool/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Until the matching pop, what this thread allocates from the GPUs' default pools has this tag, and
 * lies on pages that only the region uses. The name is copied. Regions nest as tags do, and the
 * innermost wins. Errors: INVALID (a bad name, too many scopes, a pop with no push). */
DEVPOOL_API devpool_status devpool_region_push(const char *name);
DEVPOOL_API devpool_status devpool_region_pop(void);

/* A push of no region: for memory that is made on first use, and that all code then shares. */
DEVPOOL_API devpool_status devpool_region_push_none(void);

/* The name of this thread's region, or NULL. It lasts as long as the process, and one name is
 * always one pointer. */
DEVPOOL_API const char *devpool_region_current(void);

/* Keeps no copy: after the wake, the contents are undefined. */
#define DEVPOOL_SLEEP_DISCARD 0x1u
/* No block has been written since it woke, so those that still have their copy are not copied. */
#define DEVPOOL_SLEEP_UNCHANGED 0x2u

/* Copies a region's blocks to the host, and gives their pages back to the GPU and the limits. A
 * NULL name is all of the default pools. Work that touches a sleeping block ends the CUDA context.
 *
 * A sleeping block can be freed. An allocation in a sleeping region fails with BUSY. What sleeps
 * already stays as it is. Segments, whole blocks, exported blocks and those of dual buffers stay on
 * the GPU; a warning and `reserved_bytes` then say how much. */
DEVPOOL_API devpool_status devpool_sleep(const char *name, unsigned flags);

/* Moves the blocks to pages in host memory, where the GPU can still use them. Later blocks go there
 * too. Errors: also UNSUPPORTED (HIP, or a driver before CUDA 12.2). */
DEVPOOL_API devpool_status devpool_offload(const char *name);

/* Brings the blocks back to the GPU, whether they sleep, are offloaded or have overflowed. */
DEVPOOL_API devpool_status devpool_wake(const char *name);

/* The same for one pool of a GPU, with its regions if it is a default one.
 * Errors: also UNSUPPORTED (the device is no GPU). */
DEVPOOL_API devpool_status devpool_pool_sleep(devpool_pool *pool, unsigned flags);
DEVPOOL_API devpool_status devpool_pool_offload(devpool_pool *pool);
DEVPOOL_API devpool_status devpool_pool_wake(devpool_pool *pool);

typedef struct devpool_region_stats {
    size_t struct_size; /* set by the caller */
    size_t live_bytes;
    size_t reserved_bytes; /* on the GPUs; after a sleep, what could not leave */
    size_t asleep_bytes;   /* this and the next two are as in devpool_pool_stats */
    size_t host_bytes;
    size_t host_copy_bytes;
    size_t copied_bytes; /* by its latest sleep, offload or wake */
} devpool_region_stats;

/* Sums over all GPUs; with a NULL name, over all of their default pools. Does not block. */
DEVPOOL_API devpool_status devpool_region_get_stats(const char *name, devpool_region_stats *stats);

/* Sets how much host memory the process's GPU pools may use for blocks that would otherwise be
 * refused, in place of DEVPOOL_OVERFLOW; 0 turns that off. Blocks that are there stay. `previous`
 * may be NULL. Does not block. Errors: CONFIG. */
DEVPOOL_API devpool_status devpool_overflow_set(size_t bytes, size_t *previous);

/* While it is hidden, this thread's allocations fail rather than overflow. For code that tries
 * sizes until one fits. */
DEVPOOL_API void devpool_overflow_hide(bool hidden);

#ifdef __cplusplus
}
#endif
#endif
