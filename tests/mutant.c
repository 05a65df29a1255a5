#include "mutant.h"

#include "ctx/device/device.h"
#include "support.h"

static devpool_context real;
static fence_kind missing;

static struct mapping {
    void *address;
    size_t size;
    uint64_t page;
} mappings[4096];

static devpool_status stream_wait(void *state, devpool_stream stream, void *event)
{
    return missing == FENCE_STREAM_WAIT ? DEVPOOL_OK : real.stream_wait(state, stream, event);
}

static devpool_status event_record(void *state, void *event, devpool_stream stream)
{
    if (missing == (stream == NO_STREAM ? FENCE_DEVICE_EVENT : FENCE_RECORD))
        return DEVPOOL_OK;
    return real.event_record(state, event, stream);
}

static devpool_status event_query(void *state, void *event, bool *done)
{
    *done = true;
    return missing == FENCE_QUERY ? DEVPOOL_OK : real.event_query(state, event, done);
}

static devpool_status event_synchronize(void *state, void *event)
{
    return missing == FENCE_HOST_WAIT ? DEVPOOL_OK : real.event_synchronize(state, event);
}

static devpool_status synchronize(void *state)
{
    return missing == FENCE_DEVICE_WAIT ? DEVPOOL_OK : real.synchronize(state);
}

static devpool_status stream_identify(void *state, devpool_stream stream, uint64_t *id,
                                      uint64_t *capture)
{
    devpool_status status = real.stream_identify(state, stream, id, capture);
    if (missing == FENCE_STREAM_ID)
        *id = (uintptr_t)stream;
    return status;
}

static bool graph_done(void *state, void *hold)
{
    return missing == FENCE_GRAPH_HOLD || real.graph_done(state, hold);
}

/* Unmaps a page's old address as soon as it has a new one. */
static devpool_status move_at_once(void *state, void *address, size_t size, uint64_t page)
{
    struct mapping *slot = NULL;
    for (struct mapping *m = mappings; m < mappings + COUNT(mappings); m++) {
        if (m->address && m->page == page) {
            real.page_unmap(state, m->address, size);
            m->address = NULL;
        }
        slot = m->address ? slot : m;
    }
    EXPECT(slot);
    *slot = (struct mapping){address, size, page};
    return real.page_map(state, address, size, page);
}

static devpool_status unmap_if_mapped(void *state, void *address, size_t size)
{
    for (struct mapping *m = mappings; m < mappings + COUNT(mappings); m++) {
        if (m->address && (uintptr_t)m->address - (uintptr_t)address < size) {
            real.page_unmap(state, m->address, m->size);
            m->address = NULL;
        }
    }
    return DEVPOOL_OK;
}

const char *mutant_without(fence_kind fence)
{
    dp_device *device;
    OK(dp_device_get(gpu, &device));
    missing = fence;
    real = device->context;
    devpool_context context = real;
    context.stream_wait = stream_wait;
    context.event_record = event_record;
    context.event_query = event_query;
    context.event_synchronize = event_synchronize;
    context.synchronize = synchronize;
    context.stream_identify = stream_identify;
    context.graph_done = graph_done;
    if (fence == FENCE_VACATED) {
        context.page_map = move_at_once;
        context.page_unmap = unmap_if_mapped;
    }
    OK(devpool_context_register("mutant", &context, device->state));
    return "mutant";
}
