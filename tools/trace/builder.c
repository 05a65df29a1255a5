#include "trace/builder.h"
#include "core/error.h"
#include "core/size.h"
#include <devpool/context.h>
#include <stdlib.h>
#include <string.h>

/* Where `devpool convert` puts a refused request that it asks for again. */
#define RETRIED_POINTER 0xfffffffffffffe00u

typedef struct trace_slot {
    uint64_t size;
    uint32_t next_spare;
    uint16_t stream;
    bool live;
} trace_slot;

/* Gives the array with room for one more item, or NULL and leaves it as it was. */
static void *with_room(void *items, size_t count, size_t *capacity, size_t item_size)
{
    if (count < *capacity)
        return items;
    size_t larger = dp_max(count + count / 2, 1024);
    items = reallocarray(items, larger, item_size);
    if (items)
        *capacity = larger;
    return items;
}

static devpool_status append(trace_builder *builder, trace_event event)
{
    trace *t = &builder->made;
    trace_event *events =
        with_room(t->events, t->event_count, &builder->event_capacity, sizeof event);
    if (!events)
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "no host memory for more than %zu events",
                       t->event_count);
    t->events = events;
    events[t->event_count++] = event;
    t->uses_legacy_stream |= event.stream == TRACE_LEGACY_STREAM;
    return DEVPOOL_OK;
}

static devpool_status number_stream(trace_builder *builder, const trace_call *call,
                                    uint16_t *stream)
{
    *stream = TRACE_LEGACY_STREAM;
    if (call->stream <= (uintptr_t)DEVPOOL_STREAM_LEGACY)
        return DEVPOOL_OK;

    /* The per-thread handle names another stream in each thread. */
    bool per_thread = call->stream == (uintptr_t)DEVPOOL_STREAM_PER_THREAD;
    key_index *index = per_thread ? &builder->stream_of_thread : &builder->stream_of_handle;
    uint64_t key = !per_thread ? call->stream : call->thread ? call->thread : UINT64_MAX;
    *stream = (uint16_t)index_find(index, key);
    if (*stream)
        return DEVPOOL_OK;
    if (builder->highest_stream + 1 == TRACE_MAX_STREAMS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a trace can have at most %d streams",
                       TRACE_MAX_STREAMS);
    *stream = ++builder->highest_stream;
    return index_add(index, key, *stream);
}

static devpool_status take_slot(trace_builder *builder, uint32_t *slot)
{
    if (builder->spare_slot) {
        *slot = builder->spare_slot;
        builder->spare_slot = builder->slots[*slot].next_spare;
        return DEVPOOL_OK;
    }
    if (builder->highest_slot == UINT32_MAX)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a trace must have fewer than 2^32 live blocks");
    trace_slot *slots = with_room(builder->slots, (size_t)builder->highest_slot + 1,
                                  &builder->slot_capacity, sizeof *slots);
    if (!slots)
        return dp_fail_metadata();
    builder->slots = slots;
    *slot = ++builder->highest_slot;
    return DEVPOOL_OK;
}

static devpool_status free_slot(trace_builder *builder, uint32_t slot, uint16_t stream)
{
    trace_slot block = builder->slots[slot];
    builder->slots[slot] = (trace_slot){.next_spare = builder->spare_slot};
    builder->spare_slot = slot;
    builder->live_bytes -= block.size;
    return append(builder, (trace_event){block.size, slot, stream, block.stream});
}

static devpool_status add_block(trace_builder *builder, const trace_call *call, trace_event *event)
{
    uint32_t stale = index_take(&builder->slot_of_pointer, call->pointer);
    if (stale) {
        builder->made.missing_frees++;
        DP_TRY(free_slot(builder, stale, builder->slots[stale].stream));
    }
    if (call->size > INT64_MAX - builder->live_bytes)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the live blocks add up to 2^63 bytes or more");
    builder->live_bytes += call->size;
    builder->made.peak_live_bytes = dp_max(builder->made.peak_live_bytes, builder->live_bytes);

    DP_TRY(take_slot(builder, &event->slot));
    builder->slots[event->slot] =
        (trace_slot){.size = call->size, .stream = event->stream, .live = true};
    return index_add(&builder->slot_of_pointer, call->pointer, event->slot);
}

static devpool_status note_refusal(trace_builder *builder, const trace_call *call, bool is_replayed)
{
    trace_refusal *refusal = &builder->made.refusal;
    *refusal = (trace_refusal){.size = dp_min(call->size, INT64_MAX - builder->live_bytes),
                               .live_bytes = builder->live_bytes,
                               .at = builder->made.event_count,
                               .ended_job = call->size,
                               .is_replayed = is_replayed};
    builder->bytes_since_refusal = 0;
    return number_stream(builder, call, &refusal->stream);
}

devpool_status trace_add_refusal(trace_builder *builder, const trace_call *call)
{
    builder->made.failed_allocations++;
    return note_refusal(builder, call, false);
}

/* A dying job may still allocate a little. One that probed for its batch size does far more. */
static void note_survival(trace_builder *builder, uint64_t size)
{
    trace_refusal *refusal = &builder->made.refusal;
    builder->bytes_since_refusal += size;
    if (size >= refusal->size ||
        builder->bytes_since_refusal >= refusal->live_bytes + refusal->size)
        refusal->ended_job = false;
}

devpool_status trace_add_allocation(trace_builder *builder, const trace_call *call)
{
    if (!call->pointer && call->size)
        return trace_add_refusal(builder, call);
    if (call->pointer == RETRIED_POINTER)
        DP_TRY(note_refusal(builder, call, true));
    else
        note_survival(builder, call->size);
    trace_event event = {.size = call->size, .allocated_on = TRACE_ALLOCATION};
    DP_TRY(number_stream(builder, call, &event.stream));
    if (call->pointer)
        DP_TRY(add_block(builder, call, &event));
    builder->made.allocations++;
    return append(builder, event);
}

devpool_status trace_add_free(trace_builder *builder, const trace_call *call)
{
    uint32_t slot = call->pointer ? index_take(&builder->slot_of_pointer, call->pointer) : 0;
    if (call->pointer && !slot) {
        builder->made.unknown_frees++;
        return DEVPOOL_OK;
    }
    uint16_t stream;
    DP_TRY(number_stream(builder, call, &stream));
    if (!slot)
        return append(builder, (trace_event){.stream = stream, .allocated_on = stream});
    return free_slot(builder, slot, stream);
}

devpool_status trace_finish(trace_builder *builder, trace *finished)
{
    trace *t = &builder->made;
    size_t own_events = t->event_count;
    t->slot_count = (size_t)builder->highest_slot + 1;
    t->stream_count = (size_t)builder->highest_stream + 1;
    for (size_t slot = 1; slot < t->slot_count; slot++)
        if (builder->slots[slot].live)
            DP_TRY(free_slot(builder, (uint32_t)slot, builder->slots[slot].stream));
    t->leftover_count = t->event_count - own_events;
    t->event_count = own_events;
    *finished = *t;
    t->events = NULL;
    return DEVPOOL_OK;
}

devpool_status trace_replay_refusal(trace *t)
{
    trace_refusal *r = &t->refusal;
    size_t count = t->event_count + t->leftover_count;
    if (!r->ended_job || r->is_replayed)
        return DEVPOOL_OK;
    trace_event *events = reallocarray(t->events, count + 2, sizeof *events);
    if (!events)
        return dp_fail_metadata();
    uint32_t slot = (uint32_t)t->slot_count++;
    memmove(events + r->at + 2, events + r->at, (count - r->at) * sizeof *events);
    events[r->at] = (trace_event){r->size, slot, r->stream, TRACE_ALLOCATION};
    events[r->at + 1] = (trace_event){r->size, slot, r->stream, r->stream};
    t->events = events;
    t->event_count += 2;
    t->allocations++;
    t->uses_legacy_stream |= r->stream == TRACE_LEGACY_STREAM;
    t->peak_live_bytes = dp_max(t->peak_live_bytes, r->live_bytes + r->size);
    r->is_replayed = true;
    return DEVPOOL_OK;
}

void trace_builder_destroy(trace_builder *builder)
{
    trace_destroy(&builder->made);
    free(builder->slots);
    index_destroy(&builder->slot_of_pointer);
    index_destroy(&builder->stream_of_handle);
    index_destroy(&builder->stream_of_thread);
}

void trace_destroy(trace *t)
{
    free(t->events);
}
