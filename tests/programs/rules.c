#include "rules.h"

#include "ctx/device/device.h"
#include "mutant.h"
#include "support.h"
#include <string.h>

static const char *missing = "";
static devpool_context real;
static devpool_stream allocating = NO_STREAM;
static devpool_stream after_frees; /* follows the owners' work up to each free, and no other */

bool rule_holds(const char *rule)
{
    return strcmp(missing, rule) != 0;
}

void rules_note_allocation(devpool_stream stream)
{
    allocating = stream;
}

void rules_note_free(devpool_stream owner)
{
    uint64_t capture = 0;
    OK(runtime->stream_capture(owner, &capture));
    if (after_frees && !capture)
        wait_for(after_frees, owner);
}

static devpool_status record_owners_only(void *state, void *event, devpool_stream stream)
{
    /* The real event first, since it is refused during a capture. */
    devpool_status status = real.event_record(state, event, stream);
    return status == DEVPOOL_OK && stream == NO_STREAM
               ? real.event_record(state, event, after_frees)
               : status;
}

static devpool_status let_the_stream_wait(void *state, void *event)
{
    return allocating == NO_STREAM ? real.event_synchronize(state, event)
                                   : real.stream_wait(state, allocating, event);
}

static devpool_status wait_and_grow(void *state, size_t size, uint64_t *page)
{
    (void)real.synchronize(state); /* refused during a capture */
    return real.page_create(state, size, page);
}

static const char *wrapped(void)
{
    dp_device *device;
    OK(dp_device_get(gpu, &device));
    real = device->context;
    devpool_context context = real;
    if (!rule_holds("whole-device-event")) {
        after_frees = new_stream();
        context.event_record = record_owners_only;
    } else if (!rule_holds("no-stream-waits")) {
        context.event_synchronize = let_the_stream_wait;
    } else if (!rule_holds("no-host-wait-with-room")) {
        context.page_create = wait_and_grow;
    } else {
        return NULL;
    }
    OK(devpool_context_register("lawless", &context, device->state));
    return "lawless";
}

const char *rules_without(const char *rule)
{
    static const char *const adapters[] = {"none", "confine", "record-stream", "graph-memory",
                                           "announce-captures"};
    static const struct {
        const char *rule;
        fence_kind fence;
    } fences[] = {
        {"device-event", FENCE_DEVICE_EVENT}, {"recorded-event", FENCE_RECORD},
        {"poll-events", FENCE_QUERY},         {"host-wait", FENCE_HOST_WAIT},
        {"old-address", FENCE_VACATED},
    };
    missing = rule;
    for (size_t i = 0; i < COUNT(adapters); i++)
        if (!rule_holds(adapters[i]))
            return gpu;
    for (size_t i = 0; i < COUNT(fences); i++)
        if (!rule_holds(fences[i].rule))
            return mutant_without(fences[i].fence);
    return wrapped();
}
