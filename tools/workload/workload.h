/* Stream work that shows whether a block was handed out while still in use. The command, the tests
 * and the benchmarks link this; the library does not. */
#ifndef TOOLS_WORKLOAD_WORKLOAD_H
#define TOOLS_WORKLOAD_WORKLOAD_H

#include "ctx/runtime/runtime.h"

/* Every function acts on the current card of `runtime`, and sets the last error if it fails. */
typedef struct dp_workload {
    const dp_runtime *runtime;

    /* Makes a card current on this thread for good, as cudaSetDevice does, and loads the kernels.
     */
    devpool_status (*select)(int gpu);

    /* Queued on a stream; each can be captured. `ptr` is 8-byte aligned; `size` is anything. */
    devpool_status (*fill)(devpool_stream stream, void *ptr, size_t size, uint64_t pattern);
    devpool_status (*check)(devpool_stream stream, const void *ptr, size_t size, uint64_t pattern);
    devpool_status (*spin)(devpool_stream stream, uint64_t nanoseconds);

    /* Waits for the card, then gives and clears the number of faults: checks that found other
     * bytes and, on a simulated card, races and other misuse. The last error describes them. */
    devpool_status (*faults)(uint64_t *count);

    devpool_status (*capture_begin)(devpool_stream stream, dp_capture_mode mode);
    /* Gives an executable graph; the graph that it was made from is already destroyed. */
    devpool_status (*capture_end)(devpool_stream stream, void **graph);
    devpool_status (*graph_launch)(void *graph, devpool_stream stream);
    devpool_status (*graph_destroy)(void *graph);
} dp_workload;

extern const dp_workload dp_cuda_workload;
extern const dp_workload dp_sim_workload;

#endif
