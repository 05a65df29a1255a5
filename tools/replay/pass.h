/* One pass over a trace: the timed loop. */
#ifndef TOOLS_REPLAY_PASS_H
#define TOOLS_REPLAY_PASS_H

#include "replay/replay.h"
#include "workload/workload.h"

typedef struct replayer {
    const replay_options *options;
    const dp_workload *workload; /* NULL on a device without streams */
    const dp_workload *gpu;      /* the same, but NULL if the blocks are host memory */
    devpool_pool *pool;
    devpool_stream *streams; /* by the trace's numbers */
    void *handover;          /* the event that orders a free on another stream */

    /* By slot. */
    void **pointers;
    uint64_t *patterns;

    uint64_t blocks_filled;
    uint64_t faults;
} replayer;

/* Ends with the device idle and no block live, after a failure too. */
devpool_status replay_pass(replayer *r, size_t pass, pass_time *time);

/* The same, with each call timed by itself. */
devpool_status replay_tail_pass(replayer *r, size_t pass, call_tail *tail);

/* Only makes the calls. The frees of the blocks that the trace leaves live follow its events. */
devpool_status replay_events(replayer *r, size_t first, size_t count);

/* Makes the call of each event, and puts its time in `ns`. */
devpool_status replay_events_timed(replayer *r, uint32_t *ns);

#endif
