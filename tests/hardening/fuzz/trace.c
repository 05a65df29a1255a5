/* RMM's log, plain or packed. What is read is replayed on a simulated card, with its bytes checked.
 */
#include "fuzz.h"
#include "replay/replay.h"
#include <stdlib.h>

/* Every slot is allocated and freed in turn, and the peak is the one that the events give. */
static void check_events(const trace *t)
{
    uint64_t live = 0, peak = 0;
    trace_event *slots = calloc(t->slot_count, sizeof *slots);
    REQUIRE(slots);
    for (size_t i = 0; i < t->event_count + t->leftover_count; i++) {
        trace_event event = t->events[i];
        REQUIRE(event.slot < t->slot_count && event.stream < t->stream_count);
        trace_event *slot = &slots[event.slot];
        if (event.allocated_on == TRACE_ALLOCATION) {
            REQUIRE(!slot->size && !__builtin_add_overflow(live, event.size, &live));
            *slot = event;
        } else {
            REQUIRE(!event.slot || event.allocated_on == slot->stream);
            live -= slot->size;
            slot->size = 0;
        }
        peak = dp_max(peak, live);
    }
    REQUIRE(live == 0 && peak == t->peak_live_bytes);
    free(slots);
}

static void replay(const trace *t, bool raw_streams)
{
    replay_options options = {.trace = t,
                              .allocator = &linked_allocator,
                              .passes = 2,
                              .sets_limit = true,
                              .limit_bytes = 64 * DP_MIB,
                              .raw_streams = raw_streams,
                              .verify = true};
    replay_result result;
    REQUIRE(dp_device_get("sim:0", &options.device) == DEVPOOL_OK);
    replay_run(&options, &result);
    REQUIRE(result.status == DEVPOOL_OK || result.status == DEVPOOL_ERROR_OUT_OF_MEMORY);
    REQUIRE(!result.faults && result.stats.peak_reserved_bytes <= options.limit_bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    trace t;
    setenv("DEVPOOL_PUBLISH", "off", 0);
    if (trace_read_rmm(fuzz_file(data, size), NULL, &t) != DEVPOOL_OK) {
        fuzz_check_error();
        return 0;
    }
    check_events(&t);
    replay(&t, size % 2);
    trace_destroy(&t);
    return 0;
}
