/* DLPack export and import. */
#include "buffer/dlpack_abi.h"
#include "buffer/storage.h"
#include "buffer/type.h"
#include <devpool/dlpack.h>
#include <stdlib.h>

#define MOST_DIMENSIONS 64

/* Both forms are filled in; the caller gets one. */
typedef struct exported {
    dp_dl_versioned versioned;
    dp_dl_legacy legacy;
    dp_storage *storage;
    dp_loan *loan;
    int64_t sizes[]; /* the shape, then the strides */
} exported;

static void end_export(exported *export)
{
    dp_storage *storage = export->storage;
    dp_loan_end(export->loan);
    free(export);
    /* Settling now keeps later work on the consumer's queue from being waited for. */
    if (pthread_mutex_trylock(&storage->lock) == 0) {
        dp_loans_settle(storage);
        pthread_mutex_unlock(&storage->lock);
    }
    dp_storage_unref(storage);
}

static void delete_versioned(dp_dl_versioned *tensor)
{
    end_export(tensor->context);
}

static void delete_legacy(dp_dl_legacy *tensor)
{
    end_export(tensor->context);
}

static devpool_status count_elements(const int64_t *shape, size_t dimensions, size_t *length)
{
    bool empty = false, overflow = false;
    int64_t product = 1;
    if (dimensions > MOST_DIMENSIONS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a tensor has at most %d dimensions",
                       MOST_DIMENSIONS);
    if (dimensions && !shape)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the tensor has no shape");
    for (size_t i = 0; i < dimensions; i++) {
        if (shape[i] < 0)
            return dp_fail(DEVPOOL_ERROR_INVALID, "dimension %zu of the tensor is negative", i);
        empty |= !shape[i];
        overflow |= shape[i] && __builtin_mul_overflow(product, shape[i], &product);
    }
    if (overflow)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the tensor's shape overflows a size");
    *length = empty ? 0 : (size_t)product;
    return DEVPOOL_OK;
}

static devpool_status lend(const devpool_buffer *buffer, devpool_side side, unsigned access,
                           devpool_queue *queue, exported *export, void **ptr)
{
    dp_storage *storage = buffer->storage;
    if (!(access & DEVPOOL_READ))
        return dp_fail(DEVPOOL_ERROR_INVALID, "a tensor is lent for DEVPOOL_READ or _READ_WRITE");
    if (side == DEVPOOL_DEVICE)
        DP_TRY(dp_storage_queue(storage, queue, &queue));
    DP_TRY(dp_storage_lend(buffer, side, access & ~DEVPOOL_ANY_STREAM, queue, ptr));
    storage->pointers[side]--;
    dp_loan model = {.side = side,
                     .extent = dp_extent_of(buffer),
                     .writes = access & DEVPOOL_WRITE,
                     .any_stream = side == DEVPOOL_DEVICE && access & DEVPOOL_ANY_STREAM,
                     .queue = dp_queue_refer(side == DEVPOOL_DEVICE ? queue : NULL)};
    DP_TRY(dp_loan_begin(storage, &model, &export->loan));
    export->storage = storage;
    storage->references++;
    return DEVPOOL_OK;
}

static void describe(exported *export, devpool_side side, void *ptr, const int64_t *shape,
                     size_t dimensions)
{
    const dp_storage *storage = export->storage;
    int64_t *strides = export->sizes + dimensions, stride = 1;
    for (size_t i = dimensions; i--;) {
        export->sizes[i] = shape[i];
        strides[i] = stride;
        stride *= shape[i] ? shape[i] : 1;
    }
    dp_dl_tensor tensor = {.data = ptr,
                           .device_type = side == DEVPOOL_HOST ? DP_DL_CPU
                                                               : storage->gpu->runtime->dlpack_type,
                           .device_id = side == DEVPOOL_HOST ? 0 : storage->gpu->gpu,
                           .ndim = (int32_t)dimensions,
                           .code = (uint8_t)dp_types[storage->type].type_class,
                           .bits = (uint8_t)(storage->element * 8),
                           .lanes = 1,
                           .shape = export->sizes,
                           .strides = strides};
    export->legacy = (dp_dl_legacy){tensor, export, delete_legacy};
    export->versioned = (dp_dl_versioned){.major = DP_DL_MAJOR,
                                          .context = export,
                                          .deleter = delete_versioned,
                                          .flags = export->loan->writes ? 0 : DP_DL_READ_ONLY,
                                          .tensor = tensor};
}

static devpool_status export_side(const devpool_buffer *buffer, devpool_side side, unsigned access,
                                  const int64_t *shape, size_t dimensions, devpool_queue *queue,
                                  exported **out)
{
    DP_LOCK_BUFFER(buffer);
    int64_t flat = (int64_t)(dp_extent_size(dp_extent_of(buffer)) / buffer->storage->element);
    size_t length;
    void *ptr;
    if (!shape) {
        shape = &flat;
        dimensions = 1;
    }
    DP_TRY(count_elements(shape, dimensions, &length));
    if (length != (size_t)flat)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the shape has %zu elements, but the buffer %zu",
                       length, (size_t)flat);
    exported *export = malloc(sizeof *export + 2 * dimensions * sizeof *export->sizes);
    devpool_status status =
        export ? lend(buffer, side, access, queue, export, &ptr) : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(export);
        return status;
    }
    describe(export, side, ptr, shape, dimensions);
    *out = export;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_to_dlpack(devpool_buffer *buffer, devpool_side side, unsigned access,
                                        const int64_t *shape, size_t dimensions,
                                        devpool_queue *queue,
                                        struct DLManagedTensorVersioned **tensor)
{
    exported *export;
    if (!tensor)
        return dp_fail_null("tensor");
    DP_TRY(export_side(buffer, side, access, shape, dimensions, queue, &export));
    *tensor = (struct DLManagedTensorVersioned *)&export->versioned;
    return DEVPOOL_OK;
}

devpool_status devpool_buffer_to_legacy_dlpack(devpool_buffer *buffer, devpool_side side,
                                               unsigned access, const int64_t *shape,
                                               size_t dimensions, devpool_queue *queue,
                                               struct DLManagedTensor **tensor)
{
    exported *export;
    if (!tensor)
        return dp_fail_null("tensor");
    DP_TRY(export_side(buffer, side, access, shape, dimensions, queue, &export));
    *tensor = (struct DLManagedTensor *)&export->legacy;
    return DEVPOOL_OK;
}

static devpool_status find_type(const dp_dl_tensor *tensor, devpool_type *found)
{
    for (*found = 0; *found < DP_TYPES && tensor->lanes == 1; ++*found)
        if (dp_types[*found].type_class == tensor->code &&
            dp_types[*found].size * 8 == tensor->bits)
            return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                   "no element type matches the tensor's: code %u, %u bits, %u lanes", tensor->code,
                   tensor->bits, tensor->lanes);
}

/* The stride of a dimension of one element means nothing. */
static devpool_status check_contiguous(const dp_dl_tensor *tensor)
{
    int64_t stride = 1;
    for (int32_t i = tensor->ndim; tensor->strides && i--; stride *= tensor->shape[i])
        if (tensor->shape[i] > 1 && tensor->strides[i] != stride)
            return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                           "the tensor is not contiguous in row-major order");
    return DEVPOOL_OK;
}

/* Gives the tensor's side, and makes `name` that of the buffer's device. */
static devpool_status find_place(const dp_dl_tensor *tensor, const char **name, devpool_side *side)
{
    int32_t kind = tensor->device_type;
    dp_device *gpu, *named;
    if (kind == DP_DL_CPU || kind == DP_DL_CUDA_HOST || kind == DP_DL_ROCM_HOST) {
        *side = DEVPOOL_HOST;
        *name = *name ? *name : "cpu";
        return DEVPOOL_OK;
    }
    const dp_runtime *runtime = kind == DP_DL_EXTENSION ? &dp_sim_runtime : &dp_gpu_runtime;
    bool known = kind == DP_DL_CUDA || kind == DP_DL_ROCM || kind == DP_DL_EXTENSION;
    if (known)
        DP_TRY(dp_device_of_gpu(runtime, tensor->device_id, &gpu));
    if (!known || runtime->dlpack_type != kind)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "the tensor is on a device of DLPack's type %d, which devpool is not using",
                       kind);
    DP_TRY(dp_device_get(*name ? *name : gpu->name, &named));
    if (named != gpu)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the tensor is on %s, not on %s", gpu->name,
                       named->name);
    *side = DEVPOOL_DEVICE;
    *name = gpu->name;
    return DEVPOOL_OK;
}

static devpool_status import(const dp_dl_tensor *tensor, bool read_only, dp_block model,
                             const char *device, devpool_queue *queue, devpool_buffer **out)
{
    devpool_buffer *buffer;
    devpool_type type;
    size_t length;
    DP_TRY(count_elements(tensor->shape, (size_t)tensor->ndim, &length));
    DP_TRY(find_type(tensor, &type));
    if (length && !tensor->data)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the tensor has elements, but no memory");
    if (length)
        DP_TRY(check_contiguous(tensor));
    DP_TRY(find_place(tensor, &device, &model.side));
    DP_TRY(devpool_buffer_create(device, type, length, NULL, &buffer));

    model.origin = DP_BORROWED;
    model.ptr = length ? (char *)tensor->data + tensor->byte_offset : NULL;
    model.size = buffer->storage->size;
    devpool_status status = dp_buffer_adopt(buffer, model, queue);
    if (status != DEVPOOL_OK) {
        devpool_buffer_destroy(buffer);
        return status;
    }
    buffer->storage->read_only = read_only;
    *out = buffer;
    return DEVPOOL_OK;
}

static void return_versioned(void *arg, void *ptr)
{
    dp_dl_versioned *tensor = arg;
    (void)ptr;
    if (tensor->deleter)
        tensor->deleter(tensor);
}

static void return_legacy(void *arg, void *ptr)
{
    dp_dl_legacy *tensor = arg;
    (void)ptr;
    if (tensor->deleter)
        tensor->deleter(tensor);
}

devpool_status devpool_buffer_from_dlpack(struct DLManagedTensorVersioned *tensor,
                                          const char *device, devpool_queue *queue,
                                          devpool_buffer **buffer)
{
    dp_dl_versioned *given = (dp_dl_versioned *)tensor;
    if (!given || !buffer)
        return dp_fail_null(given ? "buffer" : "tensor");
    if (given->major != DP_DL_MAJOR)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "the tensor is of DLPack %u.%u, not of 1.x",
                       given->major, given->minor);
    return import(&given->tensor, given->flags & DP_DL_READ_ONLY,
                  (dp_block){.deleter = return_versioned, .arg = given}, device, queue, buffer);
}

devpool_status devpool_buffer_from_legacy_dlpack(struct DLManagedTensor *tensor, const char *device,
                                                 devpool_queue *queue, devpool_buffer **buffer)
{
    dp_dl_legacy *given = (dp_dl_legacy *)tensor;
    if (!given || !buffer)
        return dp_fail_null(given ? "buffer" : "tensor");
    return import(&given->tensor, false, (dp_block){.deleter = return_legacy, .arg = given}, device,
                  queue, buffer);
}
