/* Running a trace through an allocator. */
#ifndef TOOLS_REPLAY_REPLAY_H
#define TOOLS_REPLAY_REPLAY_H

#include "core/error.h"
#include "ctx/device/device.h"
#include "replay/allocator.h"
#include "replay/tail.h"
#include "trace/trace.h"

#define REPLAY_MAX_PASSES 1000000

typedef struct replay_options {
    const trace *trace;
    const allocator *allocator;
    dp_device *device;
    size_t passes;
    bool sets_limit;    /* otherwise the device keeps the one that it has */
    size_t limit_bytes; /* 0 for none */
    bool raw_streams;
    bool verify;
    bool tail; /* adds a last pass in which each call is timed by itself */
    uint64_t busy_ns;
    /* Optional; runs outside the timed work. */
    void (*on_progress)(const struct replay_options *options, size_t pass, size_t events_done);
} replay_options;

typedef struct pass_time {
    double calls_ns; /* on the host, until the last call returned */
    double total_ns; /* until the device had finished too */
} pass_time;

typedef struct replay_result {
    devpool_status status;
    char error[DP_MESSAGE_MAX];
    size_t passes; /* that finished */
    pass_time cold;
    pass_time warm; /* medians of the later passes, or the first if it is the only one */
    call_tail tail;
    uint64_t faults;
    devpool_pool_stats stats; /* over all passes */
} replay_result;

/* Replays on a new pool and new streams, and leaves neither behind. A failure is in the result,
 * beside the figures up to that point, and is also the last error. */
void replay_run(const replay_options *options, replay_result *result);

#endif
