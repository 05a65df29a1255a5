/* The life of a runner, its cache of set-ups, and its statistics. */
#include "plan/runner/runner.h"

#include "buffer/storage.h"
#include <stdlib.h>
#include <string.h>

#define DEFAULT_CACHE_CAPACITY 16
#define MAX_CACHE_CAPACITY 4096
#define MAX_RUNS_IN_FLIGHT 65536
#define RUNNER_FLAGS                                                                               \
    (DEVPOOL_RUNNER_TIME_NODES | DEVPOOL_RUNNER_CHECK_BOUNDS | DEVPOOL_RUNNER_CHECK_FINITE)

devpool_status dp_runner_lock(devpool_runner *runner)
{
    if (!runner)
        return dp_refuse("the runner is NULL");
    /* A reclaimer runs under other locks, so it cannot wait for this one. */
    pthread_mutex_t *lock = &runner->arena->lock;
    if (dp_calling_out ? pthread_mutex_trylock(lock) : pthread_mutex_lock(lock))
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "runner '%s', or one that shares its workspace, is in use, and waiting for "
                       "it inside a callback could deadlock",
                       runner->name);
    return DEVPOOL_OK;
}

static devpool_status new_arena(devpool_pool *pool, dp_arena **out)
{
    dp_arena *arena = calloc(1, sizeof *arena);
    if (!arena)
        return dp_fail_metadata();
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&arena->lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
    arena->runners = 1;
    arena->pool = pool;
    *out = arena;
    return DEVPOOL_OK;
}

static devpool_status find_arena(devpool_runner *runner, const dp_device *device)
{
    const devpool_runner *other = runner->options.share_workspace_with;
    devpool_pool *pool = runner->options.pool;
    if (other && pool && pool != other->arena->pool)
        return dp_refuse("runners that share a workspace must have the same pool");
    if (other)
        pool = other->arena->pool;
    else if (!pool)
        DP_TRY(devpool_default_pool(device->name, &pool));
    if (dp_device_of_pool(pool) != device)
        return dp_refuse("the %s is on %s, not on %s", other ? "runner to share with" : "pool",
                         dp_device_of_pool(pool)->name, device->name);
    if (!other)
        return new_arena(pool, &runner->arena);
    runner->arena = other->arena;
    runner->arena->runners++;
    return DEVPOOL_OK;
}

static bool has_node_named(const devpool_graph *graph, const char *name)
{
    for (devpool_node n = 1; n < graph->node_end; n++)
        if (!graph->nodes[n].removed && !strcmp(dp_node_name(graph, n), name))
            return true;
    return false;
}

/* With a rewrite callback, the graph need only be whole once that has run. */
static devpool_status check_options(const devpool_runner_options *options,
                                    const devpool_graph *graph)
{
    size_t count;
    if (options->flags & ~RUNNER_FLAGS)
        return dp_refuse("%#x holds an unknown flag", options->flags);
    if (options->cache_capacity > MAX_CACHE_CAPACITY)
        return dp_refuse("cache_capacity is %zu, and can be at most %d", options->cache_capacity,
                         MAX_CACHE_CAPACITY);
    if (options->runs_in_flight > MAX_RUNS_IN_FLIGHT)
        return dp_refuse("runs_in_flight is %zu, and can be at most %d", options->runs_in_flight,
                         MAX_RUNS_IN_FLIGHT);
    if (options->name)
        DP_TRY(dp_check_name(options->name, "runner"));
    if (options->dump_node) {
        DP_TRY(dp_check_name(options->dump_node, "node to dump"));
        if (!options->dump_directory)
            return dp_refuse("dump_node is set, but dump_directory is not");
        if (!options->rewrite && !has_node_named(graph, options->dump_node))
            return dp_refuse("there is no node '%s' to dump", options->dump_node);
    }
    return options->rewrite ? DEVPOOL_OK : dp_order_nodes(graph, NULL, NULL, &count);
}

static devpool_status equip(devpool_runner *runner, const dp_device *device,
                            const devpool_graph *graph)
{
    devpool_runner_options *options = &runner->options;
    snprintf(runner->name, sizeof runner->name, "%s", options->name ? options->name : "graph");
    if (options->dump_node)
        snprintf(runner->dump_node, sizeof runner->dump_node, "%s", options->dump_node);
    if (!options->cache_capacity)
        options->cache_capacity = DEFAULT_CACHE_CAPACITY;
    DP_TRY(dp_spill_start()); /* its reclaimer also frees blocks that had to be parked */
    DP_TRY(dp_graph_copy(graph, &runner->graph));
    DP_TRY(find_arena(runner, device));
    if (options->dump_directory)
        DP_TRY(dp_dump_prepare(options->dump_directory, &runner->dump_directory));
    options->name = options->dump_node = options->dump_directory = NULL;
    options->share_workspace_with = NULL;
    return DEVPOOL_OK;
}

static void dispose(devpool_runner *runner)
{
    dp_timers_destroy(runner);
    dp_ring_trim(&runner->ring);
    if (runner->arena && --runner->arena->runners == 0) {
        dp_arena_trim(runner->arena);
        pthread_mutex_destroy(&runner->arena->lock);
        free(runner->arena);
    }
    for (dp_setup *setup = runner->newest, *older; setup; setup = older) {
        older = setup->older;
        dp_setup_free(setup);
    }
    dp_graph_free(runner->graph);
    free(runner->dump_directory);
    free(runner);
}

devpool_status devpool_runner_create(const char *device, const devpool_graph *graph,
                                     const devpool_runner_options *given, devpool_runner **out)
{
    devpool_runner_options options = {0};
    dp_device *gpu, *host;
    if (!graph || !out)
        return dp_fail_null(graph ? "runner" : "graph");
    if (given)
        DP_TRY(dp_struct_read(&options, sizeof options, given, "devpool_runner_options"));
    DP_TRY(check_options(&options, graph));
    DP_TRY(dp_buffer_gpu(device, &gpu, &host));
    devpool_runner *runner = calloc(1, sizeof *runner);
    if (!runner)
        return dp_fail_metadata();
    runner->gpu = gpu;
    runner->options = options;
    devpool_status status = equip(runner, gpu ? gpu : host, graph);
    if (status == DEVPOOL_OK)
        *out = runner;
    else
        dispose(runner);
    return status;
}

devpool_status devpool_runner_destroy(devpool_runner *runner)
{
    if (!runner)
        return DEVPOOL_OK;
    DP_TRY(dp_runner_lock(runner));
    pthread_mutex_unlock(&runner->arena->lock);
    dispose(runner);
    dp_blocks_reap();
    return DEVPOOL_OK;
}

devpool_status devpool_runner_trim(devpool_runner *runner)
{
    DP_TRY(dp_runner_lock(runner));
    dp_arena_trim(runner->arena);
    dp_ring_trim(&runner->ring);
    pthread_mutex_unlock(&runner->arena->lock);
    dp_blocks_reap();
    return DEVPOOL_OK;
}

/* Neither queued runs nor CUDA graphs point into a set-up, so it can go at once. */
static void evict_oldest(devpool_runner *runner)
{
    dp_setup **link = &runner->newest->older;
    while ((*link)->older)
        link = &(*link)->older;
    if (runner->timers.pending == *link)
        runner->timers.pending = NULL;
    dp_setup_free(*link);
    *link = NULL;
    runner->stats.cached_setups--;
    runner->stats.cache_evictions++;
}

devpool_status dp_runner_choose(devpool_runner *runner, const devpool_shape *input_shapes,
                                size_t input_count)
{
    if (input_count != runner->graph->input_count)
        return dp_refuse("the graph has %zu inputs, but %zu were given", runner->graph->input_count,
                         input_count);
    if (input_count && !input_shapes)
        return dp_refuse("the list of input shapes is NULL");
    dp_setup **link = &runner->newest;
    while (*link && !dp_setup_matches(*link, input_shapes))
        link = &(*link)->older;
    dp_setup *setup = *link;
    if (setup) {
        *link = setup->older;
        runner->stats.cache_hits++;
    } else {
        DP_TRY(dp_setup_make(runner->graph, &runner->options, input_shapes, &setup));
        runner->stats.cache_misses++;
        runner->stats.cached_setups++;
        runner->stats.setup_ns += setup->info.setup_ns;
    }
    setup->older = runner->newest;
    runner->newest = setup;
    if (setup->older && runner->stats.cached_setups > runner->options.cache_capacity)
        evict_oldest(runner);
    return DEVPOOL_OK;
}

devpool_status devpool_runner_setup(devpool_runner *runner, const devpool_shape *input_shapes,
                                    size_t input_count, devpool_shape *output_shapes,
                                    devpool_setup_info *info)
{
    DP_LOCK_RUNNER(runner);
    DP_TRY(dp_runner_choose(runner, input_shapes, input_count));
    const dp_setup *setup = runner->newest;
    if (info)
        DP_TRY(dp_struct_write(info, &setup->info, sizeof setup->info, "devpool_setup_info"));
    for (size_t i = 0; output_shapes && i < setup->graph->output_count; i++)
        output_shapes[i] = setup->values[setup->outputs[i]].shape;
    return DEVPOOL_OK;
}

devpool_status devpool_runner_get_stats(devpool_runner *runner, devpool_runner_stats *out)
{
    DP_LOCK_RUNNER(runner);
    devpool_runner_stats stats = runner->stats;
    stats.workspace_bytes = dp_arena_bytes(runner->arena);
    stats.pinned_bytes = runner->ring.slots * runner->ring.slot_bytes;
    return dp_struct_write(out, &stats, sizeof stats, "devpool_runner_stats");
}

devpool_status devpool_runner_get_node_stats(devpool_runner *runner, size_t position,
                                             devpool_node_stats *out)
{
    DP_LOCK_RUNNER(runner);
    const dp_setup *setup = runner->newest;
    if (!setup)
        return dp_refuse("the runner has made no set-up yet");
    if (position >= setup->info.node_count)
        return dp_refuse("there is no node at position %zu: the set-up has %zu", position,
                         setup->info.node_count);
    DP_TRY(dp_timers_collect(runner, true));
    const dp_step *step = &setup->steps[setup->order[position]];
    devpool_node_stats stats = {.scratch_bytes = step->call.scratch_bytes,
                                .parameter_bytes = step->call.parameter_bytes,
                                .launches = step->launches,
                                .host_ns = step->host_ns,
                                .timed_launches =
                                    runner->gpu ? step->timed_launches : step->launches,
                                .device_ns = runner->gpu ? step->device_ns : step->host_ns};
    snprintf(stats.name, sizeof stats.name, "%s", step->call.name);
    return dp_struct_write(out, &stats, sizeof stats, "devpool_node_stats");
}
