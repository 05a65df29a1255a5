/* The context of a card, real or simulated. Each call makes the card current only while it runs. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/device/device.h"
#include "ctx/runtime/capture.h"

static devpool_status gpu_memory_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    return DP_CALL_RUNTIME((const dp_device *)state, memory_info, free_bytes, total_bytes);
}

static devpool_status gpu_allocate(void *state, size_t size, void **ptr)
{
    return DP_CALL_RUNTIME((const dp_device *)state, memory_alloc, size, ptr);
}

static devpool_status gpu_free(void *state, void *ptr, size_t size)
{
    (void)size;
    return DP_CALL_RUNTIME((const dp_device *)state, memory_free, ptr);
}

/* The driver hands out whole 2 MiB chunks, and packs smaller allocations into them. */
static size_t gpu_footprint(void *state, size_t size)
{
    const size_t chunk = 2 * DP_MIB;
    (void)state;
    if (size > chunk / 2)
        return dp_round_up(size, chunk);
    size_t per_chunk = chunk / dp_round_up(size, 512);
    return (chunk + per_chunk - 1) / per_chunk;
}

/* Apart, so that the usual case saves few registers. */
static DP_NOINLINE devpool_status identify_default(const dp_device *device, devpool_stream stream,
                                                   uint64_t *id, uint64_t *capture)
{
    return DP_CALL_RUNTIME(device, stream_identify, stream, id, capture);
}

static devpool_status gpu_identify(void *state, devpool_stream stream, uint64_t *id,
                                   uint64_t *capture)
{
    const dp_device *device = state;
    return dp_stream_is_default(stream) ? identify_default(device, stream, id, capture)
                                        : device->runtime->stream_identify(stream, id, capture);
}

static devpool_status gpu_capture(void *state, devpool_stream stream, uint64_t *capture)
{
    const dp_device *device = state;
    uint64_t id;
    return dp_stream_is_default(stream) ? gpu_identify(state, stream, &id, capture)
                                        : device->runtime->stream_capture(stream, capture);
}

static devpool_status gpu_stream_wait(void *state, devpool_stream stream, void *event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, stream_wait, stream, event);
}

static devpool_status gpu_event_create(void *state, void **event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_create, event);
}

static void gpu_event_destroy(void *state, void *event)
{
    (void)DP_CALL_RUNTIME((const dp_device *)state, event_destroy, event);
}

static devpool_status gpu_event_record(void *state, void *event, devpool_stream stream)
{
    const dp_device *device = state;
    if (stream == DEVPOOL_NO_STREAM)
        return dp_gpu_fence_all(device->runtime, device->gpu, event);
    return DP_CALL_RUNTIME(device, event_record, event, stream);
}

static devpool_status gpu_event_query(void *state, void *event, bool *done)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_query, event, done);
}

static devpool_status gpu_event_synchronize(void *state, void *event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_synchronize, event);
}

static devpool_status gpu_synchronize(void *state)
{
    const dp_device *device = state;
    return dp_gpu_fence_all(device->runtime, device->gpu, NULL);
}

static devpool_status gpu_graph_hold(void *state, devpool_stream stream, void **hold)
{
    const dp_device *device = state;
    return dp_graph_hold(device->runtime, device->gpu, stream, hold);
}

static devpool_status gpu_address_reserve(void *state, size_t size, void **address)
{
    return DP_CALL_RUNTIME((const dp_device *)state, address_reserve, size, address);
}

static devpool_status gpu_address_free(void *state, void *address, size_t size)
{
    return DP_CALL_RUNTIME((const dp_device *)state, address_free, address, size);
}

static devpool_status gpu_page_create(void *state, size_t size, uint64_t *page)
{
    const dp_device *device = state;
    return DP_CALL_RUNTIME(device, page_create, device->gpu, size, page);
}

static devpool_status gpu_page_release(void *state, uint64_t page)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_release, page);
}

static devpool_status gpu_page_map(void *state, void *address, size_t size, uint64_t page)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_map, address, size, page);
}

static devpool_status gpu_page_enable(void *state, void *address, size_t size)
{
    const dp_device *device = state;
    return DP_CALL_RUNTIME(device, page_access, address, size, device->gpu, true);
}

static devpool_status gpu_page_unmap(void *state, void *address, size_t size)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_unmap, address, size);
}

devpool_status dp_gpu_init(dp_device *device)
{
    DP_TRY(device->runtime->gpu_info(device->gpu, &device->info));
    device->state = device;
    device->context = (devpool_context){
        .struct_size = sizeof(devpool_context),
        .flags = DEVPOOL_CONTEXT_LEGACY_STREAM,
        .alignment = 256,
        .memory_info = gpu_memory_info,
        .allocate = gpu_allocate,
        .free = gpu_free,
        .footprint = gpu_footprint,
        .stream_identify = gpu_identify,
        .stream_wait = gpu_stream_wait,
        .event_create = gpu_event_create,
        .event_destroy = gpu_event_destroy,
        .event_record = gpu_event_record,
        .event_query = gpu_event_query,
        .event_synchronize = gpu_event_synchronize,
        .synchronize = gpu_synchronize,
        .graph_hold = gpu_graph_hold,
        .graph_done = dp_graph_done,
        .graph_release = dp_graph_release,
        .page_size = device->info.page_size,
        .address_reserve = gpu_address_reserve,
        .address_free = gpu_address_free,
        .page_create = gpu_page_create,
        .page_release = gpu_page_release,
        .page_map = gpu_page_map,
        .page_enable = gpu_page_enable,
        .page_unmap = gpu_page_unmap,
        .stream_capture = gpu_capture,
    };
    return DEVPOOL_OK;
}
