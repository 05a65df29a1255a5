/* A runner, and one run of it. The lock of its workspace guards all of a runner. It comes before
 * every other lock of the library, and is held while callbacks run. */
#ifndef DP_PLAN_RUNNER_RUNNER_H
#define DP_PLAN_RUNNER_RUNNER_H

#include "buffer/block.h"
#include "plan/runner/setup.h"

/* The workspace from the pool, which runners may share. It only grows, until it is trimmed. */
typedef struct dp_arena {
    pthread_mutex_t lock;
    atomic_size_t runners;
    devpool_pool *pool;
    dp_block *block;
} dp_arena;

/* The pinned buffer, in equal slots that runs take in turn. */
typedef struct dp_ring {
    dp_block *block;
    size_t slot_bytes, slots, next;
    dp_mark *copies; /* the last from each slot */
} dp_ring;

/* Two events for each node, which measure one run at a time. */
typedef struct dp_timers {
    void **events;
    size_t count, capacity;
    unsigned resets;   /* dp_resets when they were made */
    dp_setup *pending; /* whose run they were recorded in, until they are read */
} dp_timers;

struct devpool_runner {
    dp_device *gpu; /* NULL on the host */
    devpool_graph *graph;
    devpool_runner_options options; /* its texts are those below, or NULL */
    char name[DEVPOOL_MAX_NAME + 1], dump_node[DEVPOOL_MAX_NAME + 1];
    char *dump_directory;
    dp_setup *newest;
    dp_arena *arena;
    dp_ring ring;
    dp_timers timers;
    uint64_t runs_begun;
    devpool_runner_stats stats;
};

/* One run, while it is being queued. */
typedef struct dp_pass {
    devpool_runner *runner;
    dp_setup *setup;
    devpool_run_args args; /* with the queue resolved */
    bool captured;
    char *workspace, *host_parameters;
    dp_block *shared;                         /* the arena's block, if the run uses it */
    dp_block *own_workspace, *own_parameters; /* what a capture gets */

    /* Only for debugging. */
    uint64_t number; /* from 1 */
    dp_block *staging;
    char *margins;
} dp_pass;

static inline bool dp_runner_debugs(const devpool_runner *runner)
{
    return runner->dump_directory ||
           runner->options.flags & (DEVPOOL_RUNNER_CHECK_BOUNDS | DEVPOOL_RUNNER_CHECK_FINITE);
}

/* runner.c */

devpool_status dp_runner_lock(devpool_runner *runner);

/* The same, until the end of the enclosing block. Returns from the caller after a failure. */
#define DP_LOCK_RUNNER(runner)                                                                     \
    DP_TRY(dp_runner_lock(runner));                                                                \
    DP_UNLOCK_AT_END(&(runner)->arena->lock)

/* Makes the set-up for these shapes the newest in the cache. */
devpool_status dp_runner_choose(devpool_runner *runner, const devpool_shape *input_shapes,
                                size_t input_count);

/* memory.c */

/* Gives the run its workspace and the place on the host for its parameters. */
devpool_status dp_pass_take_memory(dp_pass *run);
devpool_status dp_pass_send_parameters(dp_pass *run);
/* Follows dp_pass_take_memory, whatever has failed. Keeps the last error. */
void dp_pass_leave_memory(dp_pass *run);

/* Pinned memory for the host to use at once. */
devpool_status dp_pinned_block(dp_device *gpu, size_t size, dp_block **block);

size_t dp_arena_bytes(const dp_arena *arena);
void dp_arena_trim(dp_arena *arena);
void dp_ring_trim(dp_ring *ring);

/* timers.c */

/* Whether this run is to be measured: not while an earlier one still has the events. */
devpool_status dp_timers_begin(const dp_pass *run, bool *timed);
devpool_status dp_timers_record(const dp_pass *run, size_t position, bool after);
/* Adds the pending run's times to its steps, if it has completed or after waiting for it. */
devpool_status dp_timers_collect(devpool_runner *runner, bool wait);
void dp_timers_destroy(devpool_runner *runner);

/* debug.c */

#define DP_FETCH_BYTES DP_MIB

devpool_status dp_debug_before(dp_pass *run, size_t position);
devpool_status dp_debug_after(dp_pass *run, size_t position);
void dp_debug_end(dp_pass *run);

/* Waits for the queue, and gives up to DP_FETCH_BYTES of the device's bytes on the host. They last
 * until the next fetch. */
devpool_status dp_pass_fetch(dp_pass *run, const char *from, size_t size, const char **bytes);

/* dump.c */

/* Makes the directory and its parents, and gives its absolute path, which the caller frees. */
devpool_status dp_dump_prepare(const char *directory, char **out);
/* Writes a node's inputs and parameters, or after its launch its outputs. */
devpool_status dp_dump_node(dp_pass *run, size_t position, bool after);

#endif
