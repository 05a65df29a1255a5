/* Workspaces: a bump allocator over one pool block, with nested scopes. A cycle runs from opening
 * the outermost scope to closing it, and each cycle sizes the block for the next.
 *
 * Every call is thread-safe, except that nothing may run beside devpool_workspace_destroy; threads
 * share one stack of scopes. Any call may fail with INVALID, DRIVER or FORKED. */
#ifndef DEVPOOL_WORKSPACE_H
#define DEVPOOL_WORKSPACE_H

#include <devpool/buffer.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a workspace, which the caller owns, over a pool of a card or of the host that must outlive
 * it. NULL is the current GPU's default pool. The block is taken when a cycle begins, and has at
 * least `least_bytes`. Errors: NO_DEVICE, UNSUPPORTED (a registered context), OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_workspace_create(devpool_pool *pool, size_t least_bytes,
                                                    devpool_workspace **workspace);

/* Frees the block after the work queued on it. NULL is allowed. Errors: BUSY (a scope is open). */
DEVPOOL_API devpool_status devpool_workspace_destroy(devpool_workspace *workspace);

/* Opens a scope whose memory is for work on `queue`, which must last until the cycle ends. Nested
 * scopes take NULL or the same queue. For the outermost, NULL is this thread's active queue on a
 * card, and no queue on the host. Blocks only as an allocation does. Errors: OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_workspace_open(devpool_workspace *workspace,
                                                  devpool_queue *queue);

/* Closes the innermost scope. Its memory is reused after the work queued on it, and its buffers
 * refuse every call but devpool_buffer_destroy. On the host it waits for their copies.
 * Errors: BUSY (one of its buffers is acquired, or has its address out), CAPTURE. */
DEVPOOL_API devpool_status devpool_workspace_close(devpool_workspace *workspace);

/* Gives `size` bytes, aligned to 256, until the innermost scope closes. What does not fit in the
 * block comes from the pool. Size 0 gives NULL. On the host it first waits for the queue's work
 * from before the last close. Errors: OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_workspace_alloc(devpool_workspace *workspace, size_t size,
                                                   void **ptr);

typedef struct devpool_workspace_info {
    size_t struct_size; /* set by the caller */
    size_t block_bytes;
    size_t used_bytes; /* by the open scopes, in the block or not */
    size_t peak_bytes; /* of this cycle, or between cycles of the last */
    size_t open_scopes;
    uint64_t cycles;
    uint64_t overflows; /* allocations that did not fit in the block */
} devpool_workspace_info;

DEVPOOL_API devpool_status devpool_workspace_get_info(devpool_workspace *workspace,
                                                      devpool_workspace_info *info);

#ifdef __cplusplus
}
#endif
#endif
