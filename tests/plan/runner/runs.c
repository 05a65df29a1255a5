/* Runs: workspaces, parameters in flight, captures and times. Where a case has variants and says no
 * more, the second is on the cpu. */
#include "plan/runner/fixture.h"
#include <pthread.h>

#define NO_OPTIONS ((devpool_runner_options){0})

START_TEST(addresses_change_with_no_new_set_up)
{
    begin_on(_i);
    devpool_runner *runner = new_runner(new_chain(), NO_OPTIONS);
    size_t size = 5000, needed = set_up(runner, size).workspace_bytes;
    for (uintptr_t round = 1; round < 4; round++) {
        char *x = device_bytes(size, round), *y = device_bytes(size, 0);
        char *workspace = device_bytes(needed + 8, 0xee);
        OK(run_with(runner, size, x, y,
                    (devpool_run_args){
                        .workspace = workspace, .workspace_bytes = needed, .arg = (void *)round}));
        expect_chain(y, size, round, round);
        expect_bytes(workspace + needed, &(uint64_t){pattern_of(0xee)}, 8);
    }
    devpool_runner_stats stats = runner_stats(runner);
    EXPECT(stats.runs == 3 && stats.cache_hits == 3 && stats.cache_misses == 1);
    ck_assert_uint_eq(stats.workspace_bytes, 0);
    OK(devpool_runner_destroy(runner));
    end_all();
}

START_TEST(bad_runs_are_refused_before_any_launch)
{
    begin_on(_i);
    devpool_runner *runner = new_runner(new_chain(), NO_OPTIONS);
    devpool_shape shape = bytes_shape(KIB);
    char *x = device_bytes(KIB, 1), *y = device_bytes(8 * KIB, 0);
    devpool_queue *foreign = NULL;
    OK(devpool_queue_create("sim:1", DEVPOOL_PRIORITY_NORMAL, &foreign));
    FAILS(run(runner, KIB, NULL, y), INVALID, "input 'x' is NULL");
    FAILS(run(runner, KIB, x, NULL), INVALID, "output 'y' is NULL");
    FAILS(run_with(runner, KIB, x, y, (devpool_run_args){.workspace = y, .workspace_bytes = 3583}),
          INVALID, "has 3583 bytes, but these shapes need 3584");
    FAILS(
        run_with(runner, KIB, x, y, (devpool_run_args){.workspace = y + 8, .workspace_bytes = MIB}),
        INVALID, "not aligned");
    FAILS(run_with(runner, KIB, x, y, (devpool_run_args){.workspace_bytes = MIB}), INVALID, "NULL");
    FAILS(run_with(runner, KIB, x, y, (devpool_run_args){.queue = foreign}), INVALID, "queue");
    devpool_run_args args = {.struct_size = sizeof args, .input_shapes = &shape, .input_count = 1};
    FAILS(devpool_runner_run(runner, &args), INVALID, "1 outputs, but 0");
    args.output_count = 1;
    FAILS(devpool_runner_run(runner, &args), INVALID, "list of inputs is NULL");
    FAILS(devpool_runner_run(runner, NULL), INVALID, "NULL");
    EXPECT(node_stats(runner, 0).launches == 0 && runner_stats(runner).allocations == 0);
    OK(devpool_runner_destroy(runner));
    end_all();
}

START_TEST(the_workspace_grows_within_a_limit)
{
    begin_on(0);
    devpool_runner *runner = new_runner(new_chain(), NO_OPTIONS);
    char *x = device_bytes(16 * MIB, 1), *y = device_bytes(16 * MIB, 0);
    OK(devpool_limit_set(gpu, 70 * MIB));
    OK(run_chain(runner, 8 * MIB, x, y, 1));
    OK(run_chain(runner, 12 * MIB, x, y, 2));
    FAILS(run(runner, 16 * MIB, x, y), OUT_OF_MEMORY, "runner 'graph' has no workspace");
    expect_chain(y, 12 * MIB, 1, 2);
    OK(run_chain(runner, MIB, x, y, 3));
    OK(devpool_runner_trim(runner));
    EXPECT(runner_stats(runner).workspace_bytes == 0 && runner_stats(runner).pinned_bytes == 0);
    ck_assert_uint_eq(stats_of(pool_of(gpu)).live_bytes, 32 * MIB);
    expect_chain(y, MIB, 1, 3);
    OK(devpool_runner_destroy(runner));
    end_all();
}

/* The third variant has the second runner on a queue of its own, behind the stalled first. */
START_TEST(runners_share_one_workspace)
{
    begin_on(_i);
    devpool_pool *pool = new_pool(device, (devpool_pool_options){0});
    devpool_runner *large = new_runner(new_chain(), (devpool_runner_options){.pool = pool});
    devpool_runner *small =
        new_runner(new_chain(), (devpool_runner_options){.share_workspace_with = large});
    char *x = device_bytes(MIB, 1), *y = device_bytes(MIB, 0), *z = device_bytes(KIB, 0);
    devpool_run_args beside = {.queue = _i == 2 ? new_queue() : queue, .arg = (void *)7};
    if (queue)
        stall(stream_of(queue));
    for (uintptr_t round = 0; round < 3; round++) {
        OK(run_chain(large, MIB, x, y, round));
        OK(run_with(small, KIB, x, z, beside));
    }
    ck_assert_uint_eq(stats_of(pool).allocations, 1);
    ck_assert_uint_eq(runner_stats(small).workspace_bytes, set_up(large, MIB).workspace_bytes);
    OK(devpool_runner_destroy(large));
    OK(run_with(small, KIB, x, z, beside));
    OK(devpool_runner_destroy(small));
    expect_no_faults();
    expect_chain(y, MIB, 1, 2);
    expect_chain(z, KIB, 1, 7);
    OK(devpool_pool_destroy(pool));
    end_all();
}

/* Variants: every run has a slot; runs must wait for one; the runner is destroyed meanwhile. */
START_TEST(queued_runs_keep_their_parameters)
{
    enum {
        RUNS = 24
    };
    begin_on(0);
    devpool_runner *runner =
        new_runner(new_chain(), (devpool_runner_options){.runs_in_flight = _i == 1 ? 3 : 0});
    char *x = device_bytes(KIB, 1), *y = device_bytes(RUNS * KIB, 0);
    OK(run(runner, KIB, x, y));
    OK(devpool_queue_wait(queue));
    stall(stream_of(queue));
    for (size_t i = 0; i < RUNS; i++)
        OK(run_chain(runner, KIB - i % 2 * 8, x, y + i * KIB, 100 * i));
    devpool_runner_stats stats = runner_stats(runner);
    EXPECT(stats.allocations == 2 && (stats.parameter_waits > 0) == (_i == 1));
    if (_i == 2) {
        OK(devpool_runner_destroy(runner));
        runner = NULL;
    }
    EXPECT(on_gpu || _i == 1 || !is_idle(stream_of(queue)));
    OK(devpool_pool_trim(pool_of("pinned"), 0)); /* unmaps the buffer, once that is safe */
    for (size_t i = 0; i < RUNS; i++)
        expect_chain(y + i * KIB, KIB - i % 2 * 8, 1, 100 * i);
    OK(devpool_runner_destroy(runner));
    end_all();
}

/* A node whose output is its parameters, as many as its input has bytes. */
static int fills;

static devpool_status measure_table(const devpool_node_call *call, size_t *scratch,
                                    size_t *parameters)
{
    (void)scratch;
    *parameters = devpool_shape_bytes(call->input_shapes);
    return DEVPOOL_OK;
}

static devpool_status fill_table(const devpool_node_call *call, void *parameters)
{
    EXPECT(all_bytes(parameters, call->parameter_bytes, 0) && (uintptr_t)parameters % 64 == 0);
    EXPECT((call->outputs == NULL) == (call->arg != NULL));
    memset(parameters, ++fills, call->parameter_bytes);
    return DEVPOOL_OK;
}

static devpool_status launch_table(const devpool_node_call *call)
{
    EXPECT(all_bytes(call->host_parameters, call->parameter_bytes, fills));
    EXPECT((uintptr_t)call->parameters % 64 == 0 && !call->scratch);
    return copy_in(call, call->outputs[0], call->parameters, call->parameter_bytes);
}

static devpool_runner *new_table(bool once)
{
    devpool_graph *graph = new_graph();
    NODE(graph, "table", READS(INPUT(graph, "x")), WRITES(OUTPUT(graph, "y")),
         .measure = measure_table, .fill = fill_table, .launch = launch_table,
         .flags = once ? DEVPOOL_NODE_FILL_ONCE : 0, .arg = once ? &fills : NULL);
    return new_runner(graph, NO_OPTIONS);
}

START_TEST(the_pinned_buffer_grows_under_queued_runs)
{
    static const size_t sizes[] = {100, 0, 5000, 100, 9 * MIB, 5000};
    char *y[COUNT(sizes)];
    begin_on(0);
    devpool_runner *runner = new_table(false);
    for (size_t i = 0; i < COUNT(sizes); i++)
        y[i] = device_bytes(sizes[i], 0);
    stall(stream_of(queue));
    for (size_t i = 0; i < COUNT(sizes); i++)
        OK(run(runner, sizes[i], y[i], y[i]));
    ck_assert_uint_eq(runner_stats(runner).pinned_bytes, 18 * MIB);
    for (size_t i = 0, number = 0; i < COUNT(sizes); i++) {
        char *bytes = fetch(y[i], sizes[i]);
        number += sizes[i] != 0;
        EXPECT(all_bytes(bytes, sizes[i], number));
        free(bytes);
    }
    OK(devpool_runner_destroy(runner));
    end_all();
}

START_TEST(parameters_can_be_filled_once_for_a_shape)
{
    begin_on(_i);
    devpool_runner *runner = new_table(true);
    char *y = device_bytes(8, 0);
    for (int i = 0; i < 3; i++)
        OK(run(runner, 8, y, y));
    ck_assert_int_eq(fills, 1);
    expect_bytes(y, &(uint64_t){pattern_of(1)}, 8);
    OK(devpool_runner_destroy(runner));
    end_all();
}

static void *capture_chain(devpool_runner *runner, size_t size, const char *x, char *y,
                           uintptr_t stamp, dp_capture_mode mode)
{
    void *graph = NULL;
    OK(work->capture_begin(stream_of(queue), mode));
    OK(run_chain(runner, size, x, y, 1));
    OK(run_chain(runner, size, y, y, stamp));
    OK(work->capture_end(stream_of(queue), &graph));
    return graph;
}

/* Takes all the free memory of both pools, and writes to it while the graph runs elsewhere. */
static void replay_among_scribbles(void *graph, devpool_stream stream)
{
    devpool_pool *pinned = pool_of("pinned");
    void *on_host[64];
    for (size_t i = 0; i < COUNT(on_host); i++)
        on_host[i] = memset(alloc(pinned, 256, NO_STREAM), 0xff, 256);
    OK(devpool_queue_wait(queue));
    OK(work->graph_launch(graph, stream));
    for (int i = 0; i < 8; i++)
        device_bytes(3 * MIB, 0xff);
    expect_no_faults();
    for (size_t i = 0; i < COUNT(on_host); i++)
        OK(devpool_pool_free(pinned, on_host[i], stream));
}

/* Variants: each capture mode, after a run and with none before. */
START_TEST(a_cuda_graph_outlives_its_set_up_and_its_runner)
{
    begin_on(0);
    devpool_runner *runner =
        new_runner(new_chain(), (devpool_runner_options){.cache_capacity = 1,
                                                         .runs_in_flight = 2,
                                                         .flags = DEVPOOL_RUNNER_TIME_NODES});
    devpool_stream elsewhere = new_stream();
    char *x = device_bytes(2 * MIB, 1), *y = device_bytes(MIB, 0), *z = device_bytes(2 * MIB, 0);
    if (_i < 3)
        OK(run_chain(runner, MIB, x, z, 5));
    void *graph = capture_chain(runner, MIB, x, y, 1000, (dp_capture_mode)(_i % 3));
    ck_assert_uint_eq(runner_stats(runner).captured_runs, 2);

    OK(devpool_queue_wait(queue));
    OK(work->graph_launch(graph, elsewhere));
    for (uintptr_t i = 0; i < 4; i++)
        OK(run_chain(runner, (1 + i % 2) * MIB, x, z, i));
    ck_assert_uint_eq(runner_stats(runner).cache_evictions, 3);
    expect_no_faults();
    expect_chain(y, MIB, 1, 1000);
    expect_chain(z, 2 * MIB, 1, 3);

    OK(devpool_runner_destroy(runner));
    OK(devpool_pool_trim(pool_of(gpu), 0));
    OK(devpool_pool_trim(pool_of("pinned"), 0));
    OK(devpool_fill(x, 2, MIB, queue));
    OK(devpool_fill(y, 0, MIB, queue));
    replay_among_scribbles(graph, elsewhere);
    expect_chain(y, MIB, 2, 1000);

    /* The two runs took turns in one workspace. */
    EXPECT(stats_of(pool_of(gpu)).pending_bytes / MIB == 3);
    OK(work->graph_destroy(graph));
    end_all();
    OK(devpool_pool_trim(pool_of(gpu), 0));
    OK(devpool_pool_trim(pool_of("pinned"), 0));
    EXPECT(on_gpu || limit_of(gpu).held_bytes + limit_of("pinned").held_bytes == 0);
}

START_TEST(a_runner_can_be_destroyed_in_a_capture)
{
    void *graph;
    begin_on(0);
    devpool_runner *runner = new_runner(new_chain(), NO_OPTIONS);
    char *x = device_bytes(KIB, 1), *y = device_bytes(KIB, 0), *z = device_bytes(KIB, 0);
    stall(stream_of(queue));
    OK(run_chain(runner, KIB, x, z, 5));
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    OK(run_chain(runner, KIB, x, y, 6));
    OK(devpool_runner_destroy(runner));
    OK(work->capture_end(stream_of(queue), &graph));
    OK(work->graph_launch(graph, stream_of(queue)));
    OK(work->graph_destroy(graph));
    expect_chain(z, KIB, 1, 5);
    expect_chain(y, KIB, 1, 6);
    end_all();
}

START_TEST(a_simulated_gpu_works_beside_another_runtime)
{
    setenv("DEVPOOL_RUNTIME", "gpu", 1);
    begin_on(0);
    devpool_runner *runner = new_runner(new_chain(), NO_OPTIONS);
    char *x = device_bytes(KIB, 1), *y = device_bytes(KIB, 0), *z = device_bytes(KIB, 0);
    void *graph = capture_chain(runner, KIB, x, y, 1000, DP_CAPTURE_GLOBAL);
    stall(stream_of(queue));
    OK(run_chain(runner, KIB, x, z, 5));
    OK(devpool_runner_destroy(runner));
    OK(work->graph_launch(graph, stream_of(queue)));
    OK(work->graph_destroy(graph));
    expect_chain(y, KIB, 1, 1000);
    expect_chain(z, KIB, 1, 5);
    end_all();
}

START_TEST(a_runner_outlives_a_reset_of_its_gpu)
{
    devpool_runner_options options = {0};
#ifndef __SANITIZE_ADDRESS__ /* unlike a real card, the simulated one keeps events over a reset */
    options.flags = DEVPOOL_RUNNER_TIME_NODES;
#endif
    begin_on(0);
    devpool_runner *runner = new_runner(new_chain(), options);
    for (uintptr_t life = 0; life < 2; life++) {
        char *x = device_bytes(KIB, 1), *y = device_bytes(KIB, 0);
        OK(run_chain(runner, KIB, x, y, life));
        expect_chain(y, KIB, 1, life);
        free_device_bytes();
        OK(devpool_device_reset());
        ck_assert_uint_eq(runner_stats(runner).workspace_bytes, 0);
        queue = new_queue();
    }
    ck_assert_uint_eq(node_stats(runner, 0).timed_launches, 0);
    OK(devpool_runner_destroy(runner));
    end_all();
}

static devpool_status launch_spin(const devpool_node_call *call)
{
    return call->queue ? work->spin(call->stream, (uintptr_t)call->arg) : DEVPOOL_OK;
}

START_TEST(each_node_is_timed)
{
    begin_on(_i);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x");
    NODE(graph, "quick", READS(x), .launch = launch_spin, .arg = (void *)2000000);
    NODE(graph, "slow", READS(x), WRITES(OUTPUT(graph, "y")), .launch = launch_spin,
         .arg = (void *)30000000);
    devpool_runner *runner =
        new_runner(graph, (devpool_runner_options){.flags = DEVPOOL_RUNNER_TIME_NODES});
    for (int i = 0; i < 3; i++) {
        OK(run(runner, 0, NULL, NULL));
        if (queue && i == 0)
            OK(devpool_queue_wait(queue));
    }
    devpool_node_stats quick = node_stats(runner, 0), slow = node_stats(runner, 1);
    EXPECT(quick.launches == 3 && slow.launches == 3 && slow.timed_launches >= 2);
    if (!queue)
        EXPECT(slow.timed_launches == 3 && slow.device_ns == slow.host_ns);
    else if (on_gpu)
        EXPECT(slow.device_ns >= 29000000 * slow.timed_launches && quick.device_ns >= 3800000);
    else /* the third run found the second still queued */
        EXPECT(slow.device_ns == 60000000 && quick.device_ns == 4000000 && slow.host_ns > 0);
    OK(devpool_runner_destroy(runner));
    end_all();
}

static devpool_status launch_wayward(const devpool_node_call *call)
{
    return call->run_arg ? devpool_runner_destroy(call->run_arg) : (devpool_status)700;
}

START_TEST(a_launch_that_fails_names_its_node)
{
    begin_on(_i);
    devpool_graph *graph = new_chain();
    NODE(graph, "wayward", READS(1), .launch = launch_wayward);
    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    char *x = device_bytes(KIB, 1), *y = device_bytes(KIB, 0);
    FAILS(run_chain(runner, KIB, x, y, (uintptr_t)runner), BUSY, "inside a callback");
    FAILS(run(runner, KIB, x, y), DRIVER, "'wayward' could not be launched: the callback gave 700");
    ck_assert_uint_eq(runner_stats(runner).runs, 0);
    OK(devpool_runner_destroy(runner));
    expect_chain(y, KIB, 1, 0);
    end_all();
}

typedef struct worker {
    pthread_t thread;
    devpool_runner *runner;
    char *x, *y;
    size_t size;
} worker;

static void *run_many(void *arg)
{
    const worker *w = arg;
    devpool_run_args args = {0};
    OK(devpool_queue_active(gpu, &args.queue));
    for (uintptr_t i = 0; i <= 40; i++) {
        args.arg = (void *)(w->size + i);
        OK(run_with(w->runner, w->size, w->x, w->y, args));
    }
    return NULL;
}

START_TEST(threads_take_turns_on_one_runner)
{
    worker workers[3];
    begin_on(0);
    devpool_runner *runner =
        new_runner(new_chain(), (devpool_runner_options){.cache_capacity = 2, .runs_in_flight = 4});
    for (size_t i = 0; i < COUNT(workers); i++)
        workers[i] =
            (worker){0, runner, device_bytes(KIB << i, i), device_bytes(KIB << i, 9), KIB << i};
    OK(devpool_queue_wait(queue));
    for (size_t i = 0; i < COUNT(workers); i++)
        EXPECT(!pthread_create(&workers[i].thread, NULL, run_many, &workers[i]));
    for (size_t i = 0; i < COUNT(workers); i++)
        pthread_join(workers[i].thread, NULL);
    expect_no_faults();
    for (size_t i = 0; i < COUNT(workers); i++)
        expect_chain(workers[i].y, workers[i].size, i, workers[i].size + 40);
    OK(devpool_runner_destroy(runner));
    end_all();
}

int main(void)
{
    const test_case cases[] = {
        {addresses_change_with_no_new_set_up, ANYWHERE, 2},
        {bad_runs_are_refused_before_any_launch, SIM_ONLY, 2},
        {the_workspace_grows_within_a_limit, SIM_ONLY, 0},
        {runners_share_one_workspace, ANYWHERE, 3},
        {queued_runs_keep_their_parameters, ANYWHERE, 3},
        {the_pinned_buffer_grows_under_queued_runs, ANYWHERE, 0},
        {parameters_can_be_filled_once_for_a_shape, SIM_ONLY, 2},
        {a_cuda_graph_outlives_its_set_up_and_its_runner, ANYWHERE, 6},
        {a_runner_can_be_destroyed_in_a_capture, ANYWHERE, 0},
        {a_simulated_gpu_works_beside_another_runtime, SIM_ONLY, 0},
        {a_runner_outlives_a_reset_of_its_gpu, SIM_ONLY, 0},
        {each_node_is_timed, ANYWHERE, 2},
        {a_launch_that_fails_names_its_node, SIM_ONLY, 2},
        {threads_take_turns_on_one_runner, ANYWHERE, 0},
    };
    return run_tests("runner runs", cases, COUNT(cases));
}
