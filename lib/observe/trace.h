/* DEVPOOL_TRACE: RMM's CSV log, one file for each device. */
#ifndef DP_OBSERVE_TRACE_H
#define DP_OBSERVE_TRACE_H

#include "ctx/device/device.h"

typedef struct dp_trace dp_trace;

typedef enum dp_action {
    DP_ACTION_ALLOCATE,
    DP_ACTION_FREE,
    DP_ACTION_FAILURE
} dp_action;

/* NULL if no trace is asked for. Traces are never destroyed. */
dp_trace *dp_trace_of(const dp_device *device);

/* Queues a row. It is called under the pool's lock, so the rows are in the pool's own order. */
void dp_trace_add(dp_trace *trace, dp_action action, uintptr_t address, size_t size,
                  devpool_stream stream);

/* Writes the rows out if many are waiting. No pool's lock may be held. */
void dp_trace_relieve(dp_trace *trace);

void dp_traces_flush(void);

/* Marks the files as whole. Later rows are written at once. */
void dp_traces_finish(void);

#endif
