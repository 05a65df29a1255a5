/* One pass over a trace: the timed loop. */
#ifndef TOOLS_REPLAY_PASS_H
#define TOOLS_REPLAY_PASS_H

#include "ctx/workload.h"
#include "replay/replay.h"

typedef struct replayer {
    const replay_options *options;
    const dp_workload *workload; /* NULL on a device without streams */
    const dp_workload *card;     /* the same, but NULL if the blocks are host memory */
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

#endif
