/* The context of a card, real or simulated. Each call makes the card current only while it runs. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/device/device.h"
#include "ctx/runtime/capture.h"

static devpool_status card_memory_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    return DP_CALL_RUNTIME((const dp_device *)state, memory_info, free_bytes, total_bytes);
}

static devpool_status card_allocate(void *state, size_t size, void **ptr)
{
    return DP_CALL_RUNTIME((const dp_device *)state, memory_alloc, size, ptr);
}

static devpool_status card_free(void *state, void *ptr, size_t size)
{
    (void)size;
    return DP_CALL_RUNTIME((const dp_device *)state, memory_free, ptr);
}

/* The driver hands out whole 2 MiB chunks, and packs smaller allocations into them. */
static size_t card_footprint(void *state, size_t size)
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

static devpool_status card_identify(void *state, devpool_stream stream, uint64_t *id,
                                    uint64_t *capture)
{
    const dp_device *device = state;
    return dp_stream_is_default(stream) ? identify_default(device, stream, id, capture)
                                        : device->runtime->stream_identify(stream, id, capture);
}

static devpool_status card_capture(void *state, devpool_stream stream, uint64_t *capture)
{
    const dp_device *device = state;
    uint64_t id;
    return dp_stream_is_default(stream) ? card_identify(state, stream, &id, capture)
                                        : device->runtime->stream_capture(stream, capture);
}

static devpool_status card_stream_wait(void *state, devpool_stream stream, void *event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, stream_wait, stream, event);
}

static devpool_status card_event_create(void *state, void **event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_create, event);
}

static void card_event_destroy(void *state, void *event)
{
    (void)DP_CALL_RUNTIME((const dp_device *)state, event_destroy, event);
}

static devpool_status card_event_record(void *state, void *event, devpool_stream stream)
{
    const dp_device *device = state;
    if (stream == DEVPOOL_NO_STREAM)
        return dp_card_fence_all(device->runtime, device->card, event);
    return DP_CALL_RUNTIME(device, event_record, event, stream);
}

static devpool_status card_event_query(void *state, void *event, bool *done)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_query, event, done);
}

static devpool_status card_event_synchronize(void *state, void *event)
{
    return DP_CALL_RUNTIME((const dp_device *)state, event_synchronize, event);
}

static devpool_status card_synchronize(void *state)
{
    const dp_device *device = state;
    return dp_card_fence_all(device->runtime, device->card, NULL);
}

static devpool_status card_graph_hold(void *state, devpool_stream stream, void **hold)
{
    const dp_device *device = state;
    return dp_graph_hold(device->runtime, device->card, stream, hold);
}

static devpool_status card_address_reserve(void *state, size_t size, void **address)
{
    return DP_CALL_RUNTIME((const dp_device *)state, address_reserve, size, address);
}

static devpool_status card_address_free(void *state, void *address, size_t size)
{
    return DP_CALL_RUNTIME((const dp_device *)state, address_free, address, size);
}

static devpool_status card_page_create(void *state, size_t size, uint64_t *page)
{
    const dp_device *device = state;
    return DP_CALL_RUNTIME(device, page_create, device->card, size, page);
}

static devpool_status card_page_release(void *state, uint64_t page)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_release, page);
}

static devpool_status card_page_map(void *state, void *address, size_t size, uint64_t page)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_map, address, size, page);
}

static devpool_status card_page_enable(void *state, void *address, size_t size)
{
    const dp_device *device = state;
    return DP_CALL_RUNTIME(device, page_access, address, size, device->card, true);
}

static devpool_status card_page_unmap(void *state, void *address, size_t size)
{
    return DP_CALL_RUNTIME((const dp_device *)state, page_unmap, address, size);
}

devpool_status dp_card_init(dp_device *device)
{
    DP_TRY(device->runtime->card_info(device->card, &device->info));
    device->state = device;
    device->context = (devpool_context){
        .struct_size = sizeof(devpool_context),
        .flags = DEVPOOL_CONTEXT_LEGACY_STREAM,
        .alignment = 256,
        .memory_info = card_memory_info,
        .allocate = card_allocate,
        .free = card_free,
        .footprint = card_footprint,
        .stream_identify = card_identify,
        .stream_wait = card_stream_wait,
        .event_create = card_event_create,
        .event_destroy = card_event_destroy,
        .event_record = card_event_record,
        .event_query = card_event_query,
        .event_synchronize = card_event_synchronize,
        .synchronize = card_synchronize,
        .graph_hold = card_graph_hold,
        .graph_done = dp_graph_done,
        .graph_release = dp_graph_release,
        .page_size = device->info.page_size,
        .address_reserve = card_address_reserve,
        .address_free = card_address_free,
        .page_create = card_page_create,
        .page_release = card_page_release,
        .page_map = card_page_map,
        .page_enable = card_page_enable,
        .page_unmap = card_page_unmap,
        .stream_capture = card_capture,
    };
    return DEVPOOL_OK;
}
