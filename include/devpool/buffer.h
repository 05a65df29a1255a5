/* Dual buffers: an array with a host side and a device side, of which devpool knows which ranges
 * are current. Offsets and counts are in elements. docs/buffers.md is the guide.
 *
 * Every call is thread-safe, except that no call may be given a handle that is being destroyed. A
 * NULL queue is this thread's active queue on the buffer's device; any other must be on that
 * device. A call that fails leaves the contents as they were.
 *
 * Any call may fail with INVALID (also: out of bounds, or the buffer's workspace scope has closed),
 * DRIVER, FORKED or OUT_OF_MEMORY. One that touches contents may fail with BUSY, if the range is
 * acquired elsewhere and either of the two writes, and with CAPTURE.
 *
 * A call blocks when the host must read what queued work writes or write what it reads, and as an
 * allocation does when memory is short. */
#ifndef DEVPOOL_BUFFER_H
#define DEVPOOL_BUFFER_H

#include <devpool/pool.h>
#include <devpool/queue.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct devpool_buffer devpool_buffer;
typedef struct devpool_workspace devpool_workspace;

typedef enum devpool_type {
    DEVPOOL_UINT8 = 0,
    DEVPOOL_UINT16 = 1,
    DEVPOOL_UINT32 = 2,
    DEVPOOL_UINT64 = 3,
    DEVPOOL_INT8 = 4,
    DEVPOOL_INT16 = 5,
    DEVPOOL_INT32 = 6,
    DEVPOOL_INT64 = 7,
    DEVPOOL_FLOAT16 = 8,
    DEVPOOL_BFLOAT16 = 9,
    DEVPOOL_FLOAT32 = 10,
    DEVPOOL_FLOAT64 = 11,
    DEVPOOL_COMPLEX64 = 12,
    DEVPOOL_COMPLEX128 = 13,
    DEVPOOL_BOOL = 14
} devpool_type;

/* The bytes in one element, or 0 if there is no such type. */
DEVPOOL_API size_t devpool_type_size(devpool_type type);

typedef enum devpool_side {
    DEVPOOL_HOST = 0,
    DEVPOOL_DEVICE = 1
} devpool_side;

/* An access is a sum of these. WRITE alone promises that the whole range will be written. */
#define DEVPOOL_READ 0x1u
#define DEVPOOL_WRITE 0x2u
#define DEVPOOL_READ_WRITE 0x3u
/* Where the answer would be BUSY, blocks until the other holder releases. */
#define DEVPOOL_WAIT_IF_BUSY 0x4u

/* The host side is ordinary memory. Copies are slower, and the driver may block in them. */
#define DEVPOOL_BUFFER_PLAIN_HOST 0x1u
/* The buffer is never spilled. */
#define DEVPOOL_BUFFER_NO_SPILL 0x2u

typedef struct devpool_buffer_options {
    size_t struct_size; /* set by the caller */
    unsigned flags;
    /* Where each side comes from; NULL for the default pool. A pool must outlive the buffer. */
    devpool_pool *host_pool;
    devpool_pool *device_pool;
    /* The side that lies on this workspace's device is taken from its innermost open scope, at
     * once, and the buffer ends with that scope. */
    devpool_workspace *workspace;
} devpool_buffer_options;

/* Makes a buffer of zeros, which the caller owns. Each side is allocated on first use. `device` is
 * a card, NULL for the current GPU, or "cpu" or "pinned" for a buffer with a host side only.
 * `options` may be NULL. Errors: NO_DEVICE, UNSUPPORTED (a registered context). */
DEVPOOL_API devpool_status devpool_buffer_create(const char *device, devpool_type type,
                                                 size_t length,
                                                 const devpool_buffer_options *options,
                                                 devpool_buffer **buffer);

/* Makes a handle, which the caller owns, to a part of a buffer or of a view. It keeps the buffer
 * alive, and every call takes it but expand and adopt. */
DEVPOOL_API devpool_status devpool_buffer_view(devpool_buffer *buffer, size_t offset, size_t count,
                                               devpool_buffer **view);

/* Gives up a handle. The memory goes when the last view, export and graph has, after the work
 * queued on it; only for plain or adopted memory does the caller wait for that. NULL is allowed.
 * Errors: BUSY (acquired through this handle). */
DEVPOOL_API devpool_status devpool_buffer_destroy(devpool_buffer *buffer);

/* Gives the address of a range on one side, valid until it is released. For reading, the stale
 * parts are copied first, on `queue`. The device side may then be used by work on `queue`, and the
 * host side at once. An empty range gives NULL.
 *
 * On a capturing queue the side is brought up to date outside the graph, which blocks, and the
 * address is out until the graph is destroyed. */
DEVPOOL_API devpool_status devpool_buffer_acquire_range(devpool_buffer *buffer, devpool_side side,
                                                        unsigned access, size_t offset,
                                                        size_t count, devpool_queue *queue,
                                                        void **ptr);

/* The same, for the whole buffer or view. */
DEVPOOL_API devpool_status devpool_buffer_acquire(devpool_buffer *buffer, devpool_side side,
                                                  unsigned access, devpool_queue *queue,
                                                  void **ptr);

/* Ends an acquire, given its address and, for the device side, its queue. Call it once the work is
 * queued, from any thread. A NULL `ptr` is allowed. Errors: BAD_POINTER (no such acquire). */
DEVPOOL_API devpool_status devpool_buffer_release(devpool_buffer *buffer, const void *ptr,
                                                  devpool_queue *queue);

/* The explicit style: sync a side, use its pointer, then mark what was done. */

/* Syncs a side for reading and writing, and gives its address, which is then out until it has been
 * given back as many times as it was taken, or the buffer is gone. */
DEVPOOL_API devpool_status devpool_buffer_get_pointer(devpool_buffer *buffer, devpool_side side,
                                                      devpool_queue *queue, void **ptr);
DEVPOOL_API devpool_status devpool_buffer_put_pointer(devpool_buffer *buffer, devpool_side side);

/* Makes a side ready for an access, as an acquire does, but holds and marks nothing. */
DEVPOOL_API devpool_status devpool_buffer_sync(devpool_buffer *buffer, devpool_side side,
                                               unsigned access, devpool_queue *queue);

/* Copies the other side over `side`, whatever the marks say, and syncs it for reading. */
DEVPOOL_API devpool_status devpool_buffer_force_sync(devpool_buffer *buffer, devpool_side side,
                                                     devpool_queue *queue);

/* Says that a range was read or written: by the host, or by the work queued so far on `queue`. */
DEVPOOL_API devpool_status devpool_buffer_mark(devpool_buffer *buffer, devpool_side side,
                                               unsigned access, size_t offset, size_t count,
                                               devpool_queue *queue);

/* Whether the side could be read with no further copy. A queued copy counts as made. */
DEVPOOL_API devpool_status devpool_buffer_is_current(devpool_buffer *buffer, devpool_side side,
                                                     bool *current);

/* Starts bringing the device side up to date. Here a NULL queue is one that the library keeps for
 * uploads, so that the copy overlaps the work of all others. */
DEVPOOL_API devpool_status devpool_buffer_prefetch(devpool_buffer *buffer, devpool_queue *queue);

/* Lets the whole buffer be spilled, or not. */
DEVPOOL_API devpool_status devpool_buffer_set_spillable(devpool_buffer *buffer, bool spillable);

/* Copies between buffers of one type, on any devices, from whichever side is current. The ranges
 * must not overlap. `queue` may be on the device of either. */
DEVPOOL_API devpool_status devpool_buffer_copy(devpool_buffer *to, size_t to_offset,
                                               devpool_buffer *from, size_t from_offset,
                                               size_t count, devpool_queue *queue);

/* Copy from and to any host memory, which is the caller's again on return. */
DEVPOOL_API devpool_status devpool_buffer_write(devpool_buffer *buffer, size_t offset,
                                                const void *from, size_t count,
                                                devpool_queue *queue);
DEVPOOL_API devpool_status devpool_buffer_read(devpool_buffer *buffer, size_t offset, void *to,
                                               size_t count, devpool_queue *queue);

/* Makes a deep copy, which the caller owns, with the same device, flags and pools, and in no
 * workspace. */
DEVPOOL_API devpool_status devpool_buffer_clone(devpool_buffer *buffer, devpool_queue *queue,
                                                devpool_buffer **clone);

/* Sets every element to zero. Allocates nothing. */
DEVPOOL_API devpool_status devpool_buffer_zero(devpool_buffer *buffer, devpool_queue *queue);

/* The calls below move memory. They act on the whole buffer, and fail with BUSY while any of it is
 * acquired or its address is out. */

/* Makes the buffer at least `length` long, keeping its contents; new elements are zero. Each side
 * that exists moves to a new block, so the limits must have room for both for a moment. */
DEVPOOL_API devpool_status devpool_buffer_expand(devpool_buffer *buffer, size_t length,
                                                 devpool_queue *queue);

/* Frees one side, after copying what the other lacks. */
DEVPOOL_API devpool_status devpool_buffer_drop(devpool_buffer *buffer, devpool_side side,
                                               devpool_queue *queue);

/* Moves the buffer to another device, named as for devpool_buffer_create, whose default pool then
 * serves its device side. `queue` may be on either. Errors: NO_DEVICE, UNSUPPORTED. */
DEVPOOL_API devpool_status devpool_buffer_migrate(devpool_buffer *buffer, const char *device,
                                                  devpool_queue *queue);

/* Frees adopted memory, once no work uses it. It runs on any thread, and must not use the buffer.
 */
typedef void (*devpool_deleter)(void *arg, void *ptr);

/* Makes `size` bytes of outside memory, enough for the whole buffer, one of its sides. What they
 * hold becomes the contents; on the device, after the work queued so far on `queue`.
 *
 * With a deleter the buffer owns the memory, and charges it to the limits unless it is a default
 * pool's. Without one it is borrowed: never freed, charged or spilled, and it must last until the
 * buffer lets go of it. After a failure it is still the caller's. */
DEVPOOL_API devpool_status devpool_buffer_adopt(devpool_buffer *buffer, devpool_side side,
                                                void *ptr, size_t size, devpool_deleter deleter,
                                                void *arg, devpool_queue *queue);

/* The arrays are indexed by devpool_side. From `acquires` on, figures are the whole buffer's. */
typedef struct devpool_buffer_info {
    size_t struct_size; /* set by the caller */
    char device[32];
    devpool_type type;
    bool allocated[2];
    bool spillable; /* now */
    bool address_out;
    size_t length;
    size_t stale_bytes[2];
    size_t acquires; /* not yet released */
    uint64_t uploads, uploaded_bytes;
    uint64_t downloads, downloaded_bytes;
    uint64_t spills;
} devpool_buffer_info;

DEVPOOL_API devpool_status devpool_buffer_get_info(devpool_buffer *buffer,
                                                   devpool_buffer_info *info);

/* Writes the state of both sides and up to `count` elements of each, with "_" for a stale one.
 * Syncs nothing. Errors: SYSTEM (the file cannot be written). */
DEVPOOL_API devpool_status devpool_buffer_print(devpool_buffer *buffer, size_t count, FILE *file);

#ifdef __cplusplus
}
#endif
#endif
