/* Each node's time on the card. A run never waits for the events: while an earlier run still has
 * them it goes unmeasured, so a deep queue is sampled. */
#include "plan/runner/runner.h"
#include <stdlib.h>

/* A reset of the card has destroyed the events. */
static void notice_reset(devpool_runner *runner)
{
    dp_timers *timers = &runner->timers;
    if (timers->count && dp_reset_since(runner->gpu, timers->resets)) {
        timers->count = 0;
        timers->pending = NULL;
    }
    timers->resets = dp_resets;
}

static devpool_status read_events(const dp_runtime *runtime, dp_timers *timers, bool wait)
{
    dp_setup *setup = timers->pending;
    void *last = timers->events[2 * setup->info.node_count - 1];
    bool done = true;
    DP_TRY(wait ? runtime->event_synchronize(last) : runtime->event_query(last, &done));
    if (!done)
        return DEVPOOL_OK;
    timers->pending = NULL;
    for (size_t i = 0; i < setup->info.node_count; i++) {
        dp_step *step = &setup->steps[setup->order[i]];
        uint64_t elapsed;
        DP_TRY(runtime->event_elapsed(timers->events[2 * i], timers->events[2 * i + 1], &elapsed));
        step->device_ns += elapsed;
        step->timed_launches++;
    }
    return DEVPOOL_OK;
}

devpool_status dp_timers_collect(devpool_runner *runner, bool wait)
{
    notice_reset(runner);
    if (!runner->timers.pending)
        return DEVPOOL_OK;
    const dp_device *gpu = runner->gpu;
    DP_TRY(dp_device_usable(gpu)); /* not in a forked child */
    return DP_ON_GPU(gpu->runtime, gpu->gpu, read_events(gpu->runtime, &runner->timers, wait));
}

devpool_status dp_timers_begin(const dp_pass *run, bool *timed)
{
    devpool_runner *runner = run->runner;
    dp_timers *timers = &runner->timers;
    size_t needed = 2 * run->setup->info.node_count;
    *timed = false;
    if (!(runner->options.flags & DEVPOOL_RUNNER_TIME_NODES) || !runner->gpu || run->captured)
        return DEVPOOL_OK;
    DP_TRY(dp_timers_collect(runner, false));
    DP_TRY(DP_ARRAY_RESERVE(timers->events, timers->capacity, needed));
    for (; timers->count < needed; timers->count++)
        DP_TRY(DP_CALL_RUNTIME(runner->gpu, event_create_timed, &timers->events[timers->count]));
    *timed = !timers->pending;
    return DEVPOOL_OK;
}

devpool_status dp_timers_record(const dp_pass *run, size_t position, bool after)
{
    dp_timers *timers = &run->runner->timers;
    DP_TRY(DP_CALL_RUNTIME(run->runner->gpu, event_record, timers->events[2 * position + after],
                           run->args.queue->stream));
    if (after && position + 1 == run->setup->info.node_count)
        timers->pending = run->setup;
    return DEVPOOL_OK;
}

void dp_timers_destroy(devpool_runner *runner)
{
    notice_reset(runner);
    for (size_t i = 0; i < runner->timers.count && dp_device_usable(runner->gpu) == DEVPOOL_OK; i++)
        (void)DP_CALL_RUNTIME(runner->gpu, event_destroy, runner->timers.events[i]);
    free(runner->timers.events);
}
