/* Queues, events, and asynchronous copies. A queue is a stream of a card, together with what
 * devpool needs to order other work after it.
 *
 * Every call is thread-safe, except that no call may be given an object that is being destroyed.
 * None blocks unless it says so. Any may fail with INVALID, DRIVER, FORKED or OUT_OF_MEMORY. Where
 * a call takes a device's name, NULL is the current GPU. */
#ifndef DEVPOOL_QUEUE_H
#define DEVPOOL_QUEUE_H

#include <devpool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct devpool_queue devpool_queue;
typedef struct devpool_event devpool_event;

typedef enum devpool_priority {
    DEVPOOL_PRIORITY_NORMAL = 0,
    DEVPOOL_PRIORITY_HIGH = 1
} devpool_priority;

/* Makes a queue, which the caller owns, with a new stream that does not synchronise with the
 * default stream. Errors: NO_DEVICE, UNSUPPORTED (not a card). */
DEVPOOL_API devpool_status devpool_queue_create(const char *device, devpool_priority priority,
                                                devpool_queue **queue);

/* Makes a queue, which the caller owns, around a stream of `device` that must outlive it. NULL is
 * the legacy default stream. The per-thread stream cannot be wrapped.
 * Errors: NO_DEVICE, UNSUPPORTED (not a card). */
DEVPOOL_API devpool_status devpool_queue_wrap(const char *device, devpool_stream stream,
                                              devpool_queue **queue);

/* Waits for the queue's callbacks, but not for other work, which still runs. Threads on which it
 * was active go back to their own queue. NULL is allowed.
 * Errors: CAPTURE, BUSY (called from one of its callbacks), INVALID (a thread's own queue). */
DEVPOOL_API devpool_status devpool_queue_destroy(devpool_queue *queue);

/* The cudaStream_t or hipStream_t to launch kernels on. `queue` must not be NULL. */
DEVPOOL_API devpool_stream devpool_queue_stream(const devpool_queue *queue);

/* The name of the queue's device. The string is static. `queue` must not be NULL. */
DEVPOOL_API const char *devpool_queue_device(const devpool_queue *queue);

/* This thread's active queue on a device: the one that calls use when given NULL for a queue.
 * Until another is activated it is the thread's own, which the library makes and owns.
 * Errors: NO_DEVICE, UNSUPPORTED (not a card). */
DEVPOOL_API devpool_status devpool_queue_active(const char *device, devpool_queue **queue);

/* Makes `queue` this thread's active queue on its device. `previous`, unless it is NULL, receives
 * the one that was. */
DEVPOOL_API devpool_status devpool_queue_activate(devpool_queue *queue, devpool_queue **previous);

/* In the calls below, a NULL queue is the active queue of the current GPU. */

/* Whether all work queued so far has completed. Errors: CAPTURE. */
DEVPOOL_API devpool_status devpool_queue_query(devpool_queue *queue, bool *done);

/* Blocks until all work queued so far has completed. Errors: CAPTURE. */
DEVPOOL_API devpool_status devpool_queue_wait(devpool_queue *queue);

/* `status` is OK, or tells why the work before the callback could not be waited for. */
typedef void (*devpool_callback)(void *arg, devpool_status status);

/* Calls `callback` on a worker thread once the work queued so far has completed. A queue's
 * callbacks run one at a time, in order, and may call devpool and CUDA. Later work on the stream
 * does not wait for them. Errors: CAPTURE, SYSTEM (no thread could be started). */
DEVPOOL_API devpool_status devpool_queue_add_callback(devpool_queue *queue,
                                                      devpool_callback callback, void *arg);

/* Blocks until the callbacks added so far have returned. Errors: BUSY (called from one of them). */
DEVPOOL_API devpool_status devpool_queue_wait_callbacks(devpool_queue *queue);

/* Makes an event, which the caller owns. It counts as complete until it is recorded.
 * Errors: NO_DEVICE, UNSUPPORTED (not a card). */
DEVPOOL_API devpool_status devpool_event_create(const char *device, devpool_event **event);

/* What already waits for the event goes on waiting. NULL is allowed. */
DEVPOOL_API devpool_status devpool_event_destroy(devpool_event *event);

/* Makes the event stand for the work queued so far on `queue`, which is on the event's device.
 * NULL is the active queue there. */
DEVPOOL_API devpool_status devpool_event_record(devpool_event *event, devpool_queue *queue);

/* Makes the queue's later work wait for the event, which may be of another card. */
DEVPOOL_API devpool_status devpool_queue_wait_event(devpool_queue *queue, devpool_event *event);

/* Makes the later work of a stream on the queue's card wait for the work queued so far on `queue`.
 * The handle is not kept. Errors: CAPTURE (either is capturing). */
DEVPOOL_API devpool_status devpool_stream_wait_queue(devpool_stream stream, devpool_queue *queue);

/* Ask whether the event has completed, and block until it has.
 * Errors: CAPTURE (it was last recorded in a graph capture). */
DEVPOOL_API devpool_status devpool_event_query(devpool_event *event, bool *done);
DEVPOOL_API devpool_status devpool_event_wait(devpool_event *event);

typedef enum devpool_direction {
    DEVPOOL_HOST_TO_DEVICE = 1,
    DEVPOOL_DEVICE_TO_HOST = 2,
    DEVPOOL_DEVICE_TO_DEVICE = 3
} devpool_direction;

/* Queues a copy between plain pointers, whose device memory is on the queue's card. The memory must
 * last, and the source stay unchanged, until the copy has run. With host memory that is not pinned
 * the driver may block. */
DEVPOOL_API devpool_status devpool_copy(void *to, const void *from, size_t size,
                                        devpool_direction direction, devpool_queue *queue);

/* Queues a copy from one card to another. Neither needs access to the other's memory. A NULL queue
 * is the active one of `to_device`. Errors: NO_DEVICE, UNSUPPORTED (a real and a simulated card).
 */
DEVPOOL_API devpool_status devpool_copy_peer(void *to, const char *to_device, const void *from,
                                             const char *from_device, size_t size,
                                             devpool_queue *queue);

/* Queues setting `size` bytes of the queue's card to `byte`. */
DEVPOOL_API devpool_status devpool_fill(void *to, unsigned char byte, size_t size,
                                        devpool_queue *queue);

/* Queues a copy from the host into a __constant__ or __device__ variable, given by its address and
 * size on the queue's card, as cudaGetSymbolAddress and cudaGetSymbolSize or cuModuleGetGlobal
 * tell them. */
DEVPOOL_API devpool_status devpool_copy_to_symbol(void *symbol_address, size_t symbol_size,
                                                  size_t offset, const void *from, size_t size,
                                                  devpool_queue *queue);

#ifdef __cplusplus
}

#ifdef __CUDACC__
/* The same, given the variable itself. Only the program's own copy of CUDA's runtime knows its
 * variables, so the look-up is made here, on the current GPU, which must be the queue's. */
template <typename T>
devpool_status devpool_copy_to_symbol(const T &symbol, size_t offset, const void *from, size_t size,
                                      devpool_queue *queue)
{
    void *address = nullptr;
    if (cudaGetSymbolAddress(&address, symbol) != cudaSuccess)
        address = nullptr;
    return devpool_copy_to_symbol(address, sizeof symbol, offset, from, size, queue);
}
#endif
#endif
#endif
