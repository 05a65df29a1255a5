/* The life of a buffer and its views, and the checks that its calls share. */
#include "buffer/storage.h"
#include <stdlib.h>
#include <string.h>

#define KNOWN_FLAGS (DEVPOOL_BUFFER_PLAIN_HOST | DEVPOOL_BUFFER_NO_SPILL)

devpool_status dp_storage_reserve(dp_storage *storage)
{
    if (dp_unlikely(storage->states.spare_count < DP_SPARE_RUNS))
        DP_TRY(dp_states_reserve(&storage->states));
    for (int side = 0; side < 2; side++)
        if (storage->blocks[side])
            DP_TRY(dp_block_reserve(storage->blocks[side], storage->hold_count));
    return DEVPOOL_OK;
}

devpool_status dp_storage_refresh(dp_storage *storage)
{
    if (dp_unlikely(dp_block_lost(storage->blocks[0]) || dp_block_lost(storage->blocks[1])))
        storage->ended = "its memory went with a reset of the device";
    if (dp_unlikely(storage->ended))
        return dp_fail(DEVPOOL_ERROR_INVALID, "the buffer cannot be used: %s", storage->ended);
    if (dp_unlikely(storage->closing))
        return dp_fail(DEVPOOL_ERROR_BUSY, "another thread is closing the buffer's scope");
    if (dp_unlikely(storage->loans))
        DP_TRY(dp_loans_settle(storage));
    return dp_storage_reserve(storage);
}

devpool_status dp_buffer_enter(const devpool_buffer *buffer)
{
    if (dp_unlikely(!buffer))
        return dp_fail(DEVPOOL_ERROR_INVALID, "the buffer is NULL");
    DP_TRY(dp_lock(&buffer->storage->lock));
    devpool_status status = dp_storage_refresh(buffer->storage);
    if (status != DEVPOOL_OK)
        pthread_mutex_unlock(&buffer->storage->lock);
    return status;
}

devpool_status dp_buffer_bounds(const devpool_buffer *buffer, size_t offset, size_t count,
                                dp_extent *extent)
{
    dp_extent whole = dp_extent_of(buffer);
    size_t element = buffer->storage->element;
    size_t length = dp_extent_size(whole) >> dp_log2(element);
    if (offset > length || count > length - offset)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "%zu elements at offset %zu are out of bounds: the %s has %zu", count,
                       offset, buffer->is_view ? "view" : "buffer", length);
    extent->start = whole.start + offset * element;
    extent->end = extent->start + count * element;
    return DEVPOOL_OK;
}

devpool_status dp_check_size(size_t length, size_t element)
{
    if (length > PTRDIFF_MAX / element)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu elements of %zu bytes overflow a size", length,
                       element);
    return DEVPOOL_OK;
}

devpool_status dp_check_side(const dp_storage *storage, devpool_side side)
{
    if (side != DEVPOOL_HOST && side != DEVPOOL_DEVICE)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not a side", (int)side);
    if (side == DEVPOOL_DEVICE && !storage->gpu)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the buffer has a host side only: migrate it to a card first");
    return DEVPOOL_OK;
}

devpool_status dp_check_writable(const dp_storage *storage)
{
    return storage->read_only ? dp_fail(DEVPOOL_ERROR_INVALID,
                                        "the buffer came from a read-only DLPack tensor: clone it")
                              : DEVPOOL_OK;
}

bool dp_address_is_out(const dp_storage *storage)
{
    return storage->pointers[DEVPOOL_HOST] || storage->pointers[DEVPOOL_DEVICE] || storage->loans;
}

devpool_status dp_check_movable(const dp_storage *storage)
{
    if (storage->hold_count)
        return dp_fail(DEVPOOL_ERROR_BUSY, "the buffer is busy: its %s side is acquired",
                       dp_side_name(storage->holds[0].user.side));
    if (dp_address_is_out(storage))
        return dp_fail(DEVPOOL_ERROR_BUSY, "the buffer is busy: its address is out, %s",
                       !storage->loans           ? "as a raw pointer"
                       : storage->loans->capture ? "in a captured graph"
                                                 : "in a DLPack tensor");
    return DEVPOOL_OK;
}

devpool_status dp_storage_queue(const dp_storage *storage, devpool_queue *given,
                                devpool_queue **queue)
{
    *queue = NULL;
    return storage->gpu ? dp_queue_resolve(given, storage->gpu, queue) : DEVPOOL_OK;
}

devpool_status dp_storage_copy_queue(const dp_storage *storage, devpool_queue *given,
                                     devpool_queue **queue)
{
    DP_TRY(dp_storage_queue(storage, given, queue));
    return *queue ? dp_queue_not_capturing(*queue) : DEVPOOL_OK;
}

devpool_status dp_buffer_gpu(const char *name, dp_device **gpu, dp_device **host)
{
    dp_device *device;
    DP_TRY(name ? dp_device_get(name, &device) : dp_gpu_get(NULL, &device));
    if (device->kind == DP_DEVICE_CUSTOM)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "%s is a registered context, which has no way to copy", device->name);
    *gpu = device->kind == DP_DEVICE_GPU ? device : NULL;
    *host = *gpu ? NULL : device;
    return DEVPOOL_OK;
}

static devpool_status choose_pools(dp_storage *storage, const dp_device *host,
                                   const devpool_buffer_options *options)
{
    devpool_pool **pools = storage->pools;
    pools[DEVPOOL_HOST] = options->host_pool;
    pools[DEVPOOL_DEVICE] = options->device_pool;
    if (!options->host_pool) {
        bool plain = options->flags & DEVPOOL_BUFFER_PLAIN_HOST;
        DP_TRY(devpool_default_pool(plain ? "cpu" : host ? host->name : "pinned", pools));
    }
    const dp_device *device = dp_device_of_pool(pools[DEVPOOL_HOST]);
    if (!(device->context.flags & DEVPOOL_CONTEXT_HOST))
        return dp_fail(DEVPOOL_ERROR_INVALID, "host_pool is a pool of %s, not of the host",
                       device->name);
    if (!options->device_pool)
        return storage->gpu ? devpool_default_pool(storage->gpu->name, &pools[DEVPOOL_DEVICE])
                            : DEVPOOL_OK;
    device = dp_device_of_pool(options->device_pool);
    if (device != storage->gpu)
        return dp_fail(DEVPOOL_ERROR_INVALID, "device_pool is a pool of %s, not of %s",
                       device->name, storage->gpu ? storage->gpu->name : "a card of the buffer's");
    return DEVPOOL_OK;
}

static devpool_status set_up(dp_storage *storage, const char *name,
                             const devpool_buffer_options *options)
{
    dp_device *host;
    DP_TRY(dp_buffer_gpu(name, &storage->gpu, &host));
    DP_TRY(choose_pools(storage, host, options));
    DP_TRY(dp_spill_start());
    DP_TRY(dp_storage_reserve(storage));
    return options->workspace ? dp_workspace_take_in(options->workspace, storage) : DEVPOOL_OK;
}

devpool_status devpool_buffer_create(const char *device, devpool_type type, size_t length,
                                     const devpool_buffer_options *given, devpool_buffer **out)
{
    devpool_buffer_options options = {0};
    size_t element = devpool_type_size(type);
    if (!out)
        return dp_fail_null("buffer");
    if (!element)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not an element type", (int)type);
    DP_TRY(dp_check_size(length, element));
    if (given)
        DP_TRY(dp_struct_read(&options, sizeof options, given, "devpool_buffer_options"));
    if (options.flags & ~KNOWN_FLAGS)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "unknown buffer flags: %#x", options.flags);
    dp_blocks_reap();

    devpool_buffer *buffer = calloc(1, sizeof *buffer);
    dp_storage *storage = buffer ? malloc(sizeof *storage) : NULL;
    if (!storage) {
        free(buffer);
        return dp_fail_metadata();
    }
    *storage = (dp_storage){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .released = PTHREAD_COND_INITIALIZER,
                            .references = 1,
                            .type = type,
                            .element = element,
                            .size = length * element,
                            .flags = options.flags};
    buffer->storage = storage;
    devpool_status status = set_up(storage, device, &options);
    if (status == DEVPOOL_OK) {
        *out = buffer;
    } else {
        dp_storage_unref(storage);
        free(buffer);
    }
    return status;
}

devpool_status devpool_buffer_view(devpool_buffer *buffer, size_t offset, size_t count,
                                   devpool_buffer **out)
{
    if (!out)
        return dp_fail_null("view");
    DP_LOCK_BUFFER(buffer);
    dp_extent extent;
    DP_TRY(dp_buffer_bounds(buffer, offset, count, &extent));
    devpool_buffer *view = malloc(sizeof *view);
    if (!view)
        return dp_fail_metadata();
    *view = (devpool_buffer){.storage = buffer->storage, .is_view = true, .extent = extent};
    buffer->storage->references++;
    *out = view;
    return DEVPOOL_OK;
}

void dp_storage_clear(dp_storage *storage)
{
    dp_spill_unlist(storage);
    /* With no room to note what an export's queue did, the only safe way is to wait for it. */
    dp_block *device = storage->blocks[DEVPOOL_DEVICE];
    if (storage->loans && dp_loans_settle(storage) != DEVPOOL_OK) {
        for (const dp_loan *loan = storage->loans; loan; loan = loan->next) {
            if (!loan->any_stream)
                dp_mark_wait(dp_mark_of_ref(loan->queue));
            else if (device)
                device->awaits_gpu = true;
        }
    }

    /* Only graphs can be left. A pool knows of them itself, but an owner's memory waits here. */
    if (device && (device->origin == DP_OWNED || device->origin == DP_BORROWED)) {
        device->graphs = storage->loans;
        storage->loans = NULL;
    }
    while (storage->loans) {
        dp_loan *loan = storage->loans;
        storage->loans = loan->next;
        dp_loan_end(loan);
    }
    for (int side = 0; side < 2; side++) {
        dp_block_discard(storage->blocks[side], NULL);
        storage->blocks[side] = NULL;
    }
}

void dp_storage_unref(dp_storage *storage)
{
    if (--storage->references)
        return;
    dp_storage_clear(storage);
    pthread_mutex_destroy(&storage->lock);
    pthread_cond_destroy(&storage->released);
    dp_states_free(&storage->states);
    free(storage->holds);
    free(storage);
}

static devpool_status check_released(const devpool_buffer *buffer)
{
    dp_storage *storage = buffer->storage;
    DP_TRY(dp_lock(&storage->lock));
    DP_UNLOCK_AT_END(&storage->lock);
    for (size_t i = 0; i < storage->hold_count; i++)
        if (storage->holds[i].handle == buffer)
            return dp_fail(DEVPOOL_ERROR_BUSY, "the buffer is busy: release its %s side first",
                           dp_side_name(storage->holds[i].user.side));
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_destroy(devpool_buffer *buffer)
{
    if (!buffer)
        return DEVPOOL_OK;
    DP_TRY(check_released(buffer));
    dp_storage_unref(buffer->storage);
    free(buffer);
    dp_blocks_reap();
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_get_info(devpool_buffer *buffer, devpool_buffer_info *out)
{
    DP_LOCK_BUFFER(buffer);
    const dp_storage *storage = buffer->storage;
    const dp_device *device =
        storage->gpu ? storage->gpu : dp_device_of_pool(storage->pools[DEVPOOL_HOST]);
    devpool_buffer_info info = {.type = storage->type,
                                .length = dp_extent_size(dp_extent_of(buffer)) / storage->element,
                                .address_out = dp_address_is_out(storage),
                                .spillable = dp_spill_allowed(storage) && !storage->hold_count &&
                                             !dp_address_is_out(storage),
                                .uploads = storage->copies[DEVPOOL_DEVICE],
                                .uploaded_bytes = storage->copied_bytes[DEVPOOL_DEVICE],
                                .downloads = storage->copies[DEVPOOL_HOST],
                                .downloaded_bytes = storage->copied_bytes[DEVPOOL_HOST],
                                .spills = storage->spills};
    memcpy(info.device, device->name, sizeof info.device);
    for (devpool_side side = DEVPOOL_HOST; side <= DEVPOOL_DEVICE; side++) {
        info.allocated[side] = storage->blocks[side] != NULL;
        info.stale_bytes[side] = dp_states_count(&storage->states, dp_extent_of(buffer),
                                                 (dp_filter){.without = dp_on(side)});
    }
    for (size_t i = 0; i < storage->hold_count; i++)
        info.acquires += storage->holds[i].count;
    return dp_struct_write(out, &info, sizeof info, "devpool_buffer_info");
}
