/* Pools. Every call is thread-safe, except that nothing may run beside devpool_pool_destroy on the
 * same pool. Any call may also fail with INVALID, DRIVER or FORKED. */
#ifndef DEVPOOL_POOL_H
#define DEVPOOL_POOL_H

#include <devpool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct devpool_pool devpool_pool;

/* In every option, zero means "as the environment variables say". */
typedef enum devpool_policy {
    DEVPOOL_POLICY_DEFAULT = 0,
    DEVPOOL_POLICY_SPLIT = 1,   /* split and coalesce */
    DEVPOOL_POLICY_PAGE = 2,    /* cache whole allocations, rounded to pages */
    DEVPOOL_POLICY_POWER2 = 3,  /* the same, rounded to powers of two up to a cut-off */
    DEVPOOL_POLICY_UNPOOLED = 4 /* cache nothing */
} devpool_policy;

typedef enum devpool_backing {
    DEVPOOL_BACKING_DEFAULT = 0,
    DEVPOOL_BACKING_PAGES = 1,   /* map pages into a reserved range, where the device can */
    DEVPOOL_BACKING_SEGMENTS = 2 /* take plain allocations from the device */
} devpool_backing;

typedef enum devpool_stream_waits {
    DEVPOOL_STREAM_WAITS_DEFAULT = 0,
    DEVPOOL_STREAM_WAITS_ON = 1, /* when memory is short, a stream may wait for another */
    DEVPOOL_STREAM_WAITS_OFF = 2
} devpool_stream_waits;

typedef struct devpool_pool_options {
    size_t struct_size; /* set by the caller */
    devpool_policy policy;
    devpool_backing backing;
    devpool_stream_waits stream_waits;
    unsigned reserve_percent; /* drop the cache before less than this of the device is free */
    size_t page_size;         /* one size for all mapped pages: a power of two */
    size_t round_page;        /* PAGE, POWER2: the smallest unit */
    size_t round_large;       /* PAGE: larger requests are rounded to multiples of this */
    size_t round_cutoff;      /* POWER2: larger requests are rounded to multiples of this */
} devpool_pool_options;

/* Makes an empty pool, which the caller owns. `options` may be NULL. Errors: NO_DEVICE, CONFIG. */
DEVPOOL_API devpool_status devpool_pool_create(const char *device,
                                               const devpool_pool_options *options,
                                               devpool_pool **pool);

/* Waits for the work on the pool's free blocks, and gives everything back. NULL is allowed.
 * Errors: BUSY (blocks are live or belong to a graph), CAPTURE, INVALID (a default pool). */
DEVPOOL_API devpool_status devpool_pool_destroy(devpool_pool *pool);

/* The device's default pool, made on first use and owned by the library. NULL names the current
 * GPU. Errors: NO_DEVICE, CONFIG. */
DEVPOOL_API devpool_status devpool_default_pool(const char *device, devpool_pool **pool);

/* Allocates a block for work queued on `stream` from now on, or with DEVPOOL_NO_STREAM for any
 * use at once. Host blocks are always usable at once. Size 0 gives NULL. On a capturing stream the
 * memory belongs to the graph until that is destroyed. When memory is short it may make `stream`
 * wait for another stream, or block. Errors: OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_pool_alloc(devpool_pool *pool, size_t size,
                                              devpool_stream stream, void **ptr);

/* The same, with an alignment: a power of two up to 1 GiB. */
DEVPOOL_API devpool_status devpool_pool_alloc_aligned(devpool_pool *pool, size_t size,
                                                      size_t alignment, devpool_stream stream,
                                                      void **ptr);

/* Allocates a block that is one whole allocation of the driver's, for any use at once. Legacy IPC,
 * textures, address ranges and peer access then work as they do after cudaMalloc. It is counted and
 * freed like any block, but is reused only for the same size. Errors: OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_pool_alloc_whole(devpool_pool *pool, size_t size, void **ptr);

/* As the stream of a free: the one that the block was allocated on. Its handle is not touched, so
 * it may have been destroyed, or be another thread's per-thread stream. */
#define DEVPOOL_STREAM_OWNER ((devpool_stream)(UINTPTR_MAX - 1))

/* As the stream of a free: only those that devpool_pool_use named for the block, which must still
 * exist. A block with none is free at once. This suits pinned blocks, which belong to no stream. */
#define DEVPOOL_STREAM_USES ((devpool_stream)(UINTPTR_MAX - 2))

/* Frees a block after the work queued on `stream`. As with cudaFreeAsync, the allocation and all
 * other uses must be ordered before that work, unless devpool_pool_use named them. NULL is allowed.
 * It succeeds also when the host is out of memory.
 *
 * With DEVPOOL_NO_STREAM it waits for the whole device, as cudaFree does. Otherwise it blocks only
 * under the unpooled policy, with guards, to give memory back after a limit was lowered, or briefly
 * in a confined pool on a full card.
 * Errors: BAD_POINTER (a double free, a foreign or an interior pointer). */
DEVPOOL_API devpool_status devpool_pool_free(devpool_pool *pool, void *ptr, devpool_stream stream);

/* Marks the block that holds `ptr` as used on a further stream: it is not reused before the work
 * queued there up to its free has run. Does not block. Errors: BAD_POINTER. */
DEVPOOL_API devpool_status devpool_pool_use(devpool_pool *pool, const void *ptr,
                                            devpool_stream stream);

/* The start and usable size of the live block that holds `ptr`. Either output may be NULL.
 * Errors: BAD_POINTER. */
DEVPOOL_API devpool_status devpool_pool_find(devpool_pool *pool, const void *ptr, void **start,
                                             size_t *usable_size);

/* Grows ahead of time, until the pool holds at least `bytes`. Errors: OUT_OF_MEMORY, UNSUPPORTED
 * (a policy that does not split). */
DEVPOOL_API devpool_status devpool_pool_grow(devpool_pool *pool, size_t bytes);

/* Gives idle memory back until the pool holds at most `keep_bytes`, or only what is in use. Waits
 * for the work on free blocks. With 0 it also gives up the host copies kept for the next sleep. */
DEVPOOL_API devpool_status devpool_pool_trim(devpool_pool *pool, size_t keep_bytes);

/* Lets the card `peer` read and write the pool's memory, present and future. Peer access is
 * enabled in CUDA only once the pool has a segment or a whole block, since pages do not need it.
 * Errors: NO_DEVICE, UNSUPPORTED. */
DEVPOOL_API devpool_status devpool_pool_grant_peer(devpool_pool *pool, const char *peer);

/* Promises that `stream` stays alive until it is unbound, and that every capture that it could be
 * part of is announced. Calls on it then need no driver call. Binds nest.
 * Errors: CAPTURE (it is capturing now), INVALID (the per-thread stream). */
DEVPOOL_API devpool_status devpool_pool_bind_stream(devpool_pool *pool, devpool_stream stream);
DEVPOOL_API devpool_status devpool_pool_unbind_stream(devpool_pool *pool, devpool_stream stream);

/* Puts the pool, for good, under the rules that programs for PyTorch and CuPy rely on. No stream is
 * ever made to wait. A freed block stays with the stream that it was freed on until the pool knows
 * that all work that the device had at the free has completed. The pool finds that out when memory
 * is short, at a trim, and at a free with DEVPOOL_NO_STREAM. */
DEVPOOL_API devpool_status devpool_pool_confine(devpool_pool *pool);

/* Announce a graph capture to all pools: call the first before it begins and the second after it
 * has ended. Announcements nest, and may come from any thread. */
DEVPOOL_API devpool_status devpool_capture_begin(void);
DEVPOOL_API devpool_status devpool_capture_end(void);

/* Bucket i counts sizes from 2^i up to, but not including, 2^(i+1). */
#define DEVPOOL_BUCKET_COUNT 48

typedef struct devpool_pool_stats {
    size_t struct_size; /* set by the caller */
    size_t live_bytes;  /* the sizes that were asked for */
    size_t peak_live_bytes;
    size_t reserved_bytes; /* physical memory held */
    size_t peak_reserved_bytes;
    size_t limit_bytes;        /* the tightest limit over the pool; 0 for none */
    size_t free_bytes;         /* in free ranges */
    size_t largest_free_bytes; /* the largest of them */
    size_t stranded_bytes;     /* the part of them in partly used pages or segments */
    size_t pending_bytes;      /* freed, but waiting for streams or kept for graphs */
    uint64_t live_blocks;
    uint64_t allocations;
    uint64_t hits; /* allocations that neither grew the pool nor moved a page */
    uint64_t failures;
    uint64_t driver_calls; /* calls that took, mapped or returned memory */
    uint64_t page_moves;
    uint64_t events;        /* recorded on one stream */
    uint64_t device_events; /* recorded over the whole device */
    uint64_t stream_waits;  /* a stream was made to wait for another */
    uint64_t host_waits;    /* the host waited for an event */
    uint64_t pageable;      /* 1 if this is a pinned pool of ordinary memory, for lack of a GPU */
    double hit_rate;
    uint64_t bucket_allocations[DEVPOOL_BUCKET_COUNT];
    uint64_t bucket_live_blocks[DEVPOOL_BUCKET_COUNT];
    uint64_t bucket_live_bytes[DEVPOOL_BUCKET_COUNT];
    uint64_t bucket_free_ranges[DEVPOOL_BUCKET_COUNT];
    uint64_t shortages; /* allocations that needed the pressure steps, whether or not they failed */

    /* See <devpool/sleep.h>. None of this is in `reserved_bytes`. */
    size_t asleep_bytes;    /* pages of live blocks that sleep, or are swapped out */
    size_t host_bytes;      /* pages in host memory, offloaded or overflowed */
    size_t host_copy_bytes; /* pinned for what sleeps, or kept for the next time */
    size_t overflow_bytes;  /* the part of `host_bytes` that has overflowed */
    size_t peak_overflow_bytes;
} devpool_pool_stats;

/* Takes time in proportion to the number of free ranges, unless `struct_size` is only
 * offsetof(devpool_pool_stats, free_bytes), for the fields before that one. */
DEVPOOL_API devpool_status devpool_pool_get_stats(devpool_pool *pool, devpool_pool_stats *stats);

/* Sets both peaks to the present values. */
DEVPOOL_API devpool_status devpool_pool_reset_peaks(devpool_pool *pool);

#ifdef __cplusplus
}
#endif
#endif
