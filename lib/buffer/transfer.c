/* Every copy and fill, of plain pointers and of blocks, and their counts. */
#include "buffer/block.h"
#include <string.h>

/* For an upload or a download, both cards are the one that takes part. */
static devpool_status copy(dp_transfer_kind kind, void *to, const dp_device *to_gpu,
                           const void *from, const dp_device *from_gpu, size_t size,
                           devpool_queue *queue)
{
    if (!size)
        return DEVPOOL_OK;
    if (!to || !from)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the copy's %s is NULL", to ? "source" : "target");
    if (to_gpu != from_gpu)
        DP_TRY(DP_CALL_RUNTIME(queue->device, copy_peer, to, to_gpu->gpu, from, from_gpu->gpu, size,
                               queue->stream));
    else
        DP_TRY(DP_CALL_RUNTIME(queue->device, copy, to, from, size, queue->stream));
    dp_transfer_count(to_gpu, kind, size);
    return DEVPOOL_OK;
}

devpool_status dp_queue_fill(devpool_queue *queue, void *to, unsigned char byte, size_t size)
{
    return DP_CALL_RUNTIME(queue->device, fill, to, byte, size, queue->stream);
}

devpool_status devpool_copy(void *to, const void *from, size_t size, devpool_direction direction,
                            devpool_queue *queue)
{
    static const dp_transfer_kind kinds[] = {[DEVPOOL_HOST_TO_DEVICE] = DP_UPLOAD,
                                             [DEVPOOL_DEVICE_TO_HOST] = DP_DOWNLOAD,
                                             [DEVPOOL_DEVICE_TO_DEVICE] = DP_PEER_COPY};
    if (direction < DEVPOOL_HOST_TO_DEVICE || direction > DEVPOOL_DEVICE_TO_DEVICE)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not a direction", (int)direction);
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    return copy(kinds[direction], to, queue->device, from, queue->device, size, queue);
}

devpool_status devpool_copy_peer(void *to, const char *to_device, const void *from,
                                 const char *from_device, size_t size, devpool_queue *queue)
{
    dp_device *to_gpu, *from_gpu;
    DP_TRY(dp_gpu_get(to_device, &to_gpu));
    DP_TRY(dp_gpu_get(from_device, &from_gpu));
    if (to_gpu->runtime != from_gpu->runtime)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot reach the memory of %s", to_gpu->name,
                       from_gpu->name);
    DP_TRY(dp_queue_resolve(queue, queue && queue->device == from_gpu ? from_gpu : to_gpu, &queue));
    return copy(DP_PEER_COPY, to, to_gpu, from, from_gpu, size, queue);
}

devpool_status devpool_fill(void *to, unsigned char byte, size_t size, devpool_queue *queue)
{
    DP_TRY(dp_queue_resolve(queue, NULL, &queue));
    if (!size)
        return DEVPOOL_OK;
    return to ? dp_queue_fill(queue, to, byte, size) : dp_fail_null("to");
}

devpool_status devpool_copy_to_symbol(void *symbol_address, size_t symbol_size, size_t offset,
                                      const void *from, size_t size, devpool_queue *queue)
{
    if (!symbol_address)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the symbol has no address: is it a __constant__ or __device__ variable?");
    if (offset > symbol_size || size > symbol_size - offset)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu bytes at offset %zu do not fit a symbol of %zu",
                       size, offset, symbol_size);
    return devpool_copy((char *)symbol_address + offset, from, size, DEVPOOL_HOST_TO_DEVICE, queue);
}

devpool_status dp_block_copy(dp_block *to, size_t to_offset, const dp_block *from, dp_extent extent,
                             devpool_queue *queue)
{
    char *target = to->ptr + to_offset, *source = from->ptr + extent.start;
    size_t size = dp_extent_size(extent);
    if (!queue) {
        memmove(target, source, size);
        return DEVPOOL_OK;
    }
    if (to->side == DEVPOOL_HOST)
        return copy(DP_DOWNLOAD, target, from->device, source, from->device, size, queue);
    if (from->side == DEVPOOL_HOST)
        return copy(DP_UPLOAD, target, to->device, source, to->device, size, queue);
    return copy(DP_PEER_COPY, target, to->device, source, from->device, size, queue);
}

devpool_status dp_block_transfer(dp_block *to, size_t to_offset, dp_block *from, dp_extent extent,
                                 devpool_queue *queue)
{
    dp_extent target = {to_offset, to_offset + dp_extent_size(extent)};
    if (to->side == DEVPOOL_HOST && from->side == DEVPOOL_HOST)
        queue = NULL;
    DP_TRY(dp_block_order(from, extent, false, queue));
    DP_TRY(dp_block_order(to, target, true, queue));
    DP_TRY(dp_block_copy(to, to_offset, from, extent, queue));
    if (queue) {
        dp_mark mark = dp_mark_now(queue);
        dp_block_touch(from, extent, false, mark);
        dp_block_touch(to, target, true, mark);
        dp_mark_fence(mark); /* if this fails, whoever needs the fence tries again */
    }
    return DEVPOOL_OK;
}
