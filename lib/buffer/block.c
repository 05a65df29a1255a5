/* Getting blocks, and giving them back without waiting where a pool allows it. */
#include "buffer/storage.h"
#include "ctx/runtime/capture.h"
#include "pool/pool.h"
#include <stdlib.h>

_Thread_local unsigned dp_calling_out;

DP_FORK_SAFE_MUTEX(parked_lock, DP_LAYER_ABOVE_POOL);
static _Atomic(dp_block *) parked;

devpool_status dp_array_grow(void *items, size_t *capacity, size_t count, size_t item_size)
{
    size_t larger = count + count / 2;
    void *grown = reallocarray(*(void **)items, larger, item_size);
    if (!grown)
        return dp_fail_metadata();
    *(void **)items = grown;
    *capacity = larger;
    return DEVPOOL_OK;
}

devpool_status dp_lock_contended(pthread_mutex_t *lock)
{
    if (dp_calling_out)
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "the buffer or workspace is in use by another call, and waiting for it "
                       "inside a reclaimer or deleter could deadlock");
    pthread_mutex_lock(lock);
    return DEVPOOL_OK;
}

dp_device *dp_device_of_pool(devpool_pool *pool)
{
    return dp_pool_backing(pool)->device;
}

void dp_block_forget(dp_block *block)
{
    if (block)
        free(block->touches);
    free(block);
}

devpool_status dp_block_new(dp_block model, devpool_queue *queue, dp_block **out)
{
    dp_block *block = malloc(sizeof *block);
    if (!block)
        return dp_fail_metadata();
    *block = model;
    block->resets = dp_resets;
    if (dp_block_reserve(block, 1) != DEVPOOL_OK) {
        dp_block_forget(block);
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    }
    if (queue)
        dp_block_touch(block, dp_block_whole(block), true, dp_mark_now(queue));
    block->in_demand = true;
    *out = block;
    return DEVPOOL_OK;
}

devpool_status dp_block_alloc(devpool_pool *pool, size_t size, dp_device *gpu, devpool_queue *queue,
                              dp_block **out)
{
    dp_block *block;
    void *ptr;
    bool on_gpu = dp_device_of_pool(pool)->kind == DP_DEVICE_GPU;
    dp_block model = {.size = size,
                      .side = on_gpu ? DEVPOOL_DEVICE : DEVPOOL_HOST,
                      .origin = DP_FROM_POOL,
                      .device = dp_device_of_pool(pool),
                      .gpu = gpu,
                      .pool = pool};
    DP_TRY(dp_block_new(model, NULL, &block));
    dp_calling_out++;
    devpool_status status =
        on_gpu ? dp_spill_and_alloc(pool, size, queue, &ptr)
               : devpool_pool_alloc(pool, size, queue ? queue->stream : DEVPOOL_NO_STREAM, &ptr);
    dp_calling_out--;
    if (status != DEVPOOL_OK) {
        dp_block_forget(block);
        return status;
    }
    block->ptr = ptr;
    /* The memory's last owner may still be at work on this queue. */
    if (on_gpu)
        dp_block_touch(block, dp_block_whole(block), true, dp_mark_now(queue));
    *out = block;
    return DEVPOOL_OK;
}

/* The pinned pool takes a default stream to be the current card's. */
static bool pool_understands(const dp_block *block, const devpool_queue *queue)
{
    return block->side == DEVPOOL_DEVICE ? queue->device == block->device
                                         : queue->device->runtime == block->device->runtime &&
                                               !dp_stream_is_default(queue->stream);
}

/* Freeing on the queue that used the block last lets that queue have it again with no event. */
static bool free_on_last_user(dp_block *block)
{
    uint64_t capture;
    devpool_queue *queue = dp_block_last_user(block);
    if (!queue || !dp_queue_pin(queue))
        return false;
    bool freed = pool_understands(block, queue) &&
                 dp_queue_capture(queue, &capture) == DEVPOOL_OK && !capture &&
                 devpool_pool_free(block->pool, block->ptr, queue->stream) == DEVPOOL_OK;
    dp_queue_unpin(queue);
    return freed;
}

static devpool_status queue_for_free(const dp_block *block, devpool_queue **queue)
{
    const dp_runtime *runtime = block->device->runtime;
    dp_device *gpu = block->gpu;
    if (!gpu || gpu->runtime != runtime)
        DP_TRY(dp_gpu_get(NULL, &gpu));
    return dp_queue_of_job(gpu, DP_JOB_FREES, queue);
}

static devpool_status free_to_pool(dp_block *block, devpool_queue *queue)
{
    if (!block->device->runtime) {
        DP_TRY(dp_block_order(block, dp_block_whole(block), true, NULL));
        return devpool_pool_free(block->pool, block->ptr, DEVPOOL_NO_STREAM);
    }
    if (!queue && free_on_last_user(block))
        return DEVPOOL_OK;
    if (!queue)
        DP_TRY(queue_for_free(block, &queue));
    DP_TRY(dp_block_order(block, dp_block_whole(block), true, queue));
    /* Unbinding fences the free, so that others can take the block with no device-wide event. */
    DP_TRY(devpool_pool_bind_stream(block->pool, queue->stream));
    devpool_status status = devpool_pool_free(block->pool, block->ptr, queue->stream);
    devpool_pool_unbind_stream(block->pool, queue->stream);
    return status;
}

static devpool_status give_to_owner(dp_block *block)
{
    if (!dp_loans_prune(&block->graphs))
        return DEVPOOL_ERROR_BUSY;
    if (!dp_block_lost(block))
        DP_TRY(dp_block_order(block, dp_block_whole(block), true, NULL));
    dp_calling_out++;
    if (block->deleter)
        block->deleter(block->arg, block->ptr);
    dp_calling_out--;
    if (block->charged)
        devpool_limit_release(block->device->name, block->charged);
    return DEVPOOL_OK;
}

static devpool_status give_back(dp_block *block, devpool_queue *queue)
{
    if (block->awaits_gpu && !dp_block_lost(block))
        DP_TRY(dp_gpu_fence_all(block->device->runtime, block->device->gpu, NULL));
    if (block->origin == DP_OWNED || block->origin == DP_BORROWED)
        return give_to_owner(block);
    return dp_block_lost(block) ? DEVPOOL_OK : free_to_pool(block, queue);
}

/* False if the block had to be parked. */
static bool discard(dp_block *block, devpool_queue *queue)
{
    DP_KEEP_LAST_ERROR();
    if (give_back(block, queue) == DEVPOOL_OK) {
        dp_block_forget(block);
        return true;
    }
    DP_LOCK_UNTIL_END(&parked_lock);
    block->next = parked;
    parked = block;
    return false;
}

void dp_block_discard(dp_block *block, devpool_queue *queue)
{
    if (block && block->origin != DP_FROM_WORKSPACE)
        discard(block, queue);
}

size_t dp_blocks_reap(void)
{
    if (!parked)
        return 0;
    pthread_mutex_lock(&parked_lock);
    dp_block *block = atomic_exchange(&parked, NULL);
    pthread_mutex_unlock(&parked_lock);
    size_t freed = 0;
    for (dp_block *next; block; block = next) {
        size_t size = block->size;
        next = block->next;
        freed += discard(block, NULL) ? size : 0;
    }
    return freed;
}
