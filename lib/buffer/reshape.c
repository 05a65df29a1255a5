/* The calls that move a buffer's memory: expand, drop, migrate and adopt. */
#include "buffer/storage.h"
#include "buffer/type.h"
#include <devpool/limit.h>
#include <devpool/malloc.h>

static devpool_status check_not_view(const devpool_buffer *buffer, const char *verb)
{
    return buffer->is_view ? dp_fail(DEVPOOL_ERROR_INVALID, "a view cannot %s", verb) : DEVPOOL_OK;
}

/* Copies to a new block the stretch of a side in which anything is current. */
static devpool_status carry_over(dp_storage *storage, devpool_side side, dp_block *to,
                                 devpool_queue *queue)
{
    dp_walk walk = dp_walk_start(&storage->states, dp_whole(storage), (dp_filter){dp_on(side), 0});
    if (!dp_walk_next(&walk))
        return DEVPOOL_OK;
    dp_extent stretch = walk.part;
    while (dp_walk_next(&walk))
        stretch.end = walk.part.end;
    return dp_block_transfer(to, stretch.start, storage->blocks[side], stretch, queue);
}

static devpool_status fill_larger(dp_storage *storage, size_t size, devpool_queue *queue,
                                  dp_block *larger[2])
{
    if (storage->blocks[DEVPOOL_DEVICE])
        DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    for (devpool_side side = DEVPOOL_HOST; side <= DEVPOOL_DEVICE; side++)
        if (storage->blocks[side])
            DP_TRY(dp_storage_alloc(storage, side, size, queue, &larger[side]));
    for (devpool_side side = DEVPOOL_HOST; side <= DEVPOOL_DEVICE; side++)
        if (larger[side])
            DP_TRY(carry_over(storage, side, larger[side], queue));
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_expand(devpool_buffer *buffer, size_t length, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_block *larger[2] = {NULL, NULL};
    DP_TRY(check_not_view(buffer, "expand"));
    DP_TRY(dp_check_size(length, storage->element));
    size_t size = length * storage->element;
    if (size <= storage->size)
        return DEVPOOL_OK;
    DP_TRY(dp_check_movable(storage));
    devpool_status status = fill_larger(storage, size, queue, larger);
    for (devpool_side side = DEVPOOL_HOST; side <= DEVPOOL_DEVICE; side++) {
        if (status == DEVPOOL_OK)
            dp_storage_replace(storage, side, larger[side], NULL);
        else
            dp_block_discard(larger[side], NULL);
    }
    DP_TRY(status);
    storage->size = size;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_drop(devpool_buffer *buffer, devpool_side side, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    DP_TRY(dp_check_side(storage, side));
    DP_TRY(dp_check_movable(storage));
    if (!storage->blocks[side])
        return DEVPOOL_OK;
    if (!storage->gpu)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the host side is the buffer's only one");
    DP_TRY(dp_storage_vacate(storage, side, queue, NULL));
    if (side == DEVPOOL_HOST && !storage->listed_on)
        dp_spill_note_use(storage);
    return DEVPOOL_OK;
}

/* Gives a copy of the device side on another card of the same runtime. */
static devpool_status copy_to_gpu(dp_storage *storage, devpool_pool *pool, dp_device *gpu,
                                  devpool_queue *queue, dp_block **out)
{
    dp_block *block;
    DP_TRY(dp_queue_resolve(queue, gpu, &queue));
    DP_TRY(dp_queue_not_capturing(queue));
    storage->occupied++;
    devpool_status status = dp_block_alloc(pool, storage->size, gpu, queue, &block);
    storage->occupied--;
    DP_TRY(status);
    status = carry_over(storage, DEVPOOL_DEVICE, block, queue);
    if (status == DEVPOOL_OK)
        *out = block;
    else
        dp_block_discard(block, NULL);
    return status;
}

devpool_status devpool_buffer_migrate(devpool_buffer *buffer, const char *device,
                                      devpool_queue *queue)
{
    dp_device *gpu, *host;
    DP_TRY(dp_buffer_gpu(device, &gpu, &host));
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    devpool_pool *pool = NULL;
    dp_block *moved = NULL;
    if (gpu == storage->gpu)
        return DEVPOOL_OK;
    DP_TRY(dp_check_movable(storage));
    if (queue && queue->device != storage->gpu)
        DP_TRY(dp_queue_resolve(queue, gpu ? gpu : storage->gpu, &queue));
    devpool_queue *there = queue && queue->device == gpu ? queue : NULL;
    if (gpu)
        DP_TRY(devpool_default_pool(gpu->name, &pool));
    if (storage->blocks[DEVPOOL_DEVICE] && gpu && gpu->runtime == storage->gpu->runtime)
        DP_TRY(copy_to_gpu(storage, pool, gpu, there, &moved));
    else if (storage->blocks[DEVPOOL_DEVICE])
        DP_TRY(dp_storage_vacate(storage, DEVPOOL_DEVICE, there ? NULL : queue, NULL));
    storage->gpu = gpu;
    storage->pools[DEVPOOL_DEVICE] = pool;
    dp_storage_replace(storage, DEVPOOL_DEVICE, moved, NULL);
    return DEVPOOL_OK;
}

static devpool_status check_adoptable(const dp_storage *storage, const dp_block *model)
{
    const dp_type *type = &dp_types[storage->type];
    size_t alignment = type->type_class == DP_COMPLEX ? type->size / 2 : type->size;
    if (model->size < storage->size)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu bytes are too few for a buffer of %zu",
                       model->size, storage->size);
    if ((uintptr_t)model->ptr % alignment)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%p is not aligned for %s", (void *)model->ptr,
                       type->name);
    dp_extent given = {(uintptr_t)model->ptr, (uintptr_t)model->ptr + model->size};
    for (int side = 0; side < 2; side++) {
        const dp_block *old = storage->blocks[side];
        if (old && (old->origin != DP_BORROWED || old->deleter || old->side != model->side) &&
            dp_overlap(given, (dp_extent){(uintptr_t)old->ptr, (uintptr_t)old->ptr + old->size}))
            return dp_fail(DEVPOOL_ERROR_INVALID, "%p is the buffer's own memory already",
                           (void *)model->ptr);
    }
    return dp_check_movable(storage);
}

static devpool_status charge(dp_storage *storage, const dp_block *model)
{
    storage->occupied++;
    dp_calling_out++;
    devpool_status status = devpool_limit_charge(model->device->name, model->charged);
    dp_calling_out--;
    storage->occupied--;
    return status;
}

devpool_status dp_buffer_adopt(const devpool_buffer *buffer, dp_block model, devpool_queue *queue)
{
    DP_LOCK_BUFFER(buffer);
    dp_storage *storage = buffer->storage;
    dp_device *device = storage->gpu;
    dp_block *block;
    DP_TRY(dp_check_side(storage, model.side));
    DP_TRY(dp_check_writable(storage));
    DP_TRY(check_adoptable(storage, &model));
    if (model.side == DEVPOOL_HOST) {
        queue = NULL;
        DP_TRY(dp_device_get("cpu", &device));
    } else {
        DP_TRY(dp_storage_copy_queue(storage, queue, &queue));
    }
    model.device = device;
    model.gpu = storage->gpu;
    if (model.origin == DP_OWNED && !devpool_owns(model.ptr)) {
        model.charged = model.size;
        DP_TRY(charge(storage, &model));
    }
    devpool_status status = dp_block_new(model, queue, &block);
    if (status != DEVPOOL_OK) {
        if (model.charged)
            devpool_limit_release(device->name, model.charged);
        return status;
    }
    dp_states_set(&storage->states, dp_whole(storage), dp_on(model.side));
    dp_storage_replace(storage, model.side, block, NULL);
    dp_spill_note_use(storage);
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_adopt(devpool_buffer *buffer, devpool_side side, void *ptr,
                                    size_t size, devpool_deleter deleter, void *arg,
                                    devpool_queue *queue)
{
    if (!buffer || !ptr)
        return dp_fail_null(buffer ? "ptr" : "buffer");
    DP_TRY(check_not_view(buffer, "adopt memory"));
    dp_block model = {.ptr = ptr,
                      .size = size,
                      .side = side,
                      .origin = deleter ? DP_OWNED : DP_BORROWED,
                      .deleter = deleter,
                      .arg = arg};
    return dp_buffer_adopt(buffer, model, queue);
}
