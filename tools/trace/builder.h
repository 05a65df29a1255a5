/* Makes a trace from calls as a log records them. It knows no file format. A zeroed one is ready.
 */
#ifndef TOOLS_TRACE_BUILDER_H
#define TOOLS_TRACE_BUILDER_H

#include "trace/index.h"
#include "trace/trace.h"

typedef struct trace_builder {
    trace made;
    size_t event_capacity;
    uint64_t live_bytes;
    uint64_t bytes_since_refusal;

    struct trace_slot *slots;
    size_t slot_capacity;
    uint32_t highest_slot;
    uint32_t spare_slot; /* the head of a list; reuse keeps a replay's pointers in the cache */
    uint16_t highest_stream;

    key_index slot_of_pointer;
    key_index stream_of_handle;
    key_index stream_of_thread;
} trace_builder;

typedef struct trace_call {
    uint64_t pointer;
    uint64_t size;   /* ignored in a free */
    uint64_t stream; /* CUDA's handle */
    uint64_t thread; /* needed only with the per-thread stream */
} trace_call;

/* These fail with INVALID past the limits of a trace. */
devpool_status trace_add_allocation(trace_builder *builder, const trace_call *call);
devpool_status trace_add_refusal(trace_builder *builder, const trace_call *call);
devpool_status trace_add_free(trace_builder *builder, const trace_call *call);

/* Hands the trace over to the caller. */
devpool_status trace_finish(trace_builder *builder, trace *finished);

void trace_builder_destroy(trace_builder *builder);

#endif
