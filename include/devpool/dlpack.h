/* Dual buffers as DLPack tensors, without a copy. Include DLPack's own header to look inside one.
 * Threads, blocking and errors are as in <devpool/buffer.h>.
 *
 * The host side is kDLCPU. The device side is kDLCUDA or kDLROCM, or kDLExtDev if simulated. */
#ifndef DEVPOOL_DLPACK_H
#define DEVPOOL_DLPACK_H

#include <devpool/buffer.h>

#ifdef __cplusplus
extern "C" {
#endif

struct DLManagedTensorVersioned;
struct DLManagedTensor;

/* Add to the access of a device tensor whose consumer's streams are unknown, or may be destroyed
 * first. What must come after the consumer then waits for the whole card, by an event that ruins an
 * open graph capture. While devpool knows of one, calls on the buffer fail with CAPTURE instead. */
#define DEVPOOL_ANY_STREAM 0x8u

/* Syncs a side and lends it as a tensor, which the caller owns. `access` is DEVPOOL_READ or
 * DEVPOOL_READ_WRITE, and `queue` the consumer's. `shape` has `dimensions` sizes, at most 64, whose
 * product is the length; NULL gives one dimension.
 *
 * Until its deleter is called, on any thread, the tensor keeps the buffer alive and its address is
 * out. While it may write, every sync of the other side copies its range again. */
DEVPOOL_API devpool_status devpool_buffer_to_dlpack(devpool_buffer *buffer, devpool_side side,
                                                    unsigned access, const int64_t *shape,
                                                    size_t dimensions, devpool_queue *queue,
                                                    struct DLManagedTensorVersioned **tensor);

/* Makes a flat buffer, which the caller owns, with a contiguous tensor as one side, ready after the
 * work queued so far on `queue`. On success the buffer calls the tensor's deleter when it is done;
 * the memory counts as borrowed. If the tensor is read-only, so is the buffer.
 *
 * For a host tensor `device` is the buffer's, with NULL for "cpu". For any other it is NULL or the
 * tensor's. Errors: NO_DEVICE, UNSUPPORTED (its version, device, type or strides). */
DEVPOOL_API devpool_status devpool_buffer_from_dlpack(struct DLManagedTensorVersioned *tensor,
                                                      const char *device, devpool_queue *queue,
                                                      devpool_buffer **buffer);

/* The same for DLPack before 1.0, whose tensors cannot say that they are read-only. */
DEVPOOL_API devpool_status devpool_buffer_to_legacy_dlpack(devpool_buffer *buffer,
                                                           devpool_side side, unsigned access,
                                                           const int64_t *shape, size_t dimensions,
                                                           devpool_queue *queue,
                                                           struct DLManagedTensor **tensor);
DEVPOOL_API devpool_status devpool_buffer_from_legacy_dlpack(struct DLManagedTensor *tensor,
                                                             const char *device,
                                                             devpool_queue *queue,
                                                             devpool_buffer **buffer);

#ifdef __cplusplus
}
#endif
#endif
