/* Counts and fails the library's allocations on the heap, and its calls to the simulated card. */
#include "buffer/block.h"
#include "plan/runner/fixture.h"

static _Thread_local struct {
    bool armed, of_heap, persist;
    uint64_t skip, failed, heap_calls;
} sabotage;

static bool heap_fails(void)
{
    sabotage.heap_calls++;
    if (!sabotage.armed || !sabotage.of_heap || (sabotage.failed && !sabotage.persist))
        return false;
    if (sabotage.skip) {
        sabotage.skip--;
        return false;
    }
    sabotage.failed++;
    return true;
}

/* Linked with --wrap. NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses) */
#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters                                                                 \
    {                                                                                              \
        return heap_fails() ? NULL : __real_##name arguments;                                      \
    }
WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(reallocarray, (void *items, size_t count, size_t size), (items, count, size))
/* NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses) */

static uint64_t calls_when_armed;

static void arm(void)
{
    sabotage.armed = true;
    calls_when_armed = dp_sim_read(0).calls;
    if (!sabotage.of_heap && (sabotage.persist || !sabotage.failed))
        dp_sim_fail_calls(DEVPOOL_ERROR_DRIVER, sabotage.skip, sabotage.persist);
}

static bool disarm(devpool_status status)
{
    sabotage.armed = false;
    if (!sabotage.of_heap) {
        sabotage.failed += dp_sim_failed_calls();
        sabotage.skip = dp_excess(sabotage.skip, dp_sim_read(0).calls - calls_when_armed);
        dp_sim_fail_calls(DEVPOOL_OK, 0, false);
    }
    EXPECT(status == DEVPOOL_OK || (sabotage.failed && *devpool_last_error()));
    return status == DEVPOOL_OK;
}

#define SURVIVES(call) (arm(), disarm(call))
/* What has failed must work when it is tried again in peace. */
#define TWICE(call) (SURVIVES(call) ? (void)0 : OK(call))

static devpool_status add_spare(void *arg, const devpool_shape *shapes, size_t count,
                                devpool_graph *graph)
{
    devpool_tensor spare;
    devpool_tensor_desc tensor = {.struct_size = sizeof tensor, .name = "spare"};
    devpool_node_desc node = {.struct_size = sizeof node,
                              .name = "spare",
                              READS(2),
                              .outputs = &spare,
                              .output_count = 1,
                              .launch = launch_copy};
    (void)arg, (void)shapes, (void)count;
    DP_TRY(devpool_graph_add_tensor(graph, &tensor, &spare));
    return devpool_graph_add_node(graph, &node, NULL);
}

static void capture_and_replay(devpool_runner *runner, const char *x, char *y)
{
    void *graph;
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    TWICE(run_chain(runner, KIB, x, y, 50));
    OK(work->capture_end(stream_of(queue), &graph));
    EXPECT(SURVIVES(devpool_runner_trim(runner)));
    OK(work->graph_launch(graph, stream_of(queue)));
    OK(work->graph_destroy(graph));
    expect_chain(y, KIB, 1, 50);
}

/* Growth and eviction under a stall, a wait for a slot, a second queue, times, and a capture. */
static void scenario(const devpool_graph *graph, devpool_queue *other, unsigned flags)
{
    devpool_runner *runner = NULL;
    devpool_node_stats stats = {.struct_size = sizeof stats};
    devpool_runner_options options = {.struct_size = sizeof options,
                                      .flags = flags,
                                      .cache_capacity = 1,
                                      .runs_in_flight = 2,
                                      .rewrite = add_spare};
    char *x = device_bytes(2 * KIB, 1), *y = device_bytes(8 * KIB, 0);
    TWICE(devpool_runner_create(device, graph, &options, &runner));
    if (queue) {
        OK(devpool_queue_wait(queue));
        stall(stream_of(queue));
    }
    TWICE(run_chain(runner, KIB, x, y, 10));
    if (flags == DEVPOOL_RUNNER_TIME_NODES) {
        TWICE(run_chain(runner, 2 * KIB, x, y + KIB, 20));
        TWICE(run_with(runner, 2 * KIB, x, y + 3 * KIB, (devpool_run_args){.queue = other}));
        TWICE(devpool_runner_get_node_stats(runner, 0, &stats));
        if (queue)
            capture_and_replay(runner, x, y + 5 * KIB);
        expect_no_faults();
        expect_chain(y + KIB, 2 * KIB, 1, 20);
        expect_chain(y + 3 * KIB, 2 * KIB, 1, 0);
    }
    EXPECT(SURVIVES(devpool_runner_destroy(runner)));
    expect_chain(y, KIB, 1, 10);
}

/* Variants: of the card's calls, of the heap, and of the heap on the cpu; each once and for good;
 * and all that again with the checks. */
START_TEST(no_failure_leaks_or_breaks_the_runner)
{
    unsigned flags = _i < 6 ? DEVPOOL_RUNNER_TIME_NODES
                            : DEVPOOL_RUNNER_CHECK_BOUNDS | DEVPOOL_RUNNER_CHECK_FINITE;
    uint64_t skip = 0;
    begin_on(_i % 3 == 2);
    devpool_graph *graph = new_chain();
    devpool_queue *other = queue ? new_queue() : NULL;
    sabotage.of_heap = _i % 3 != 0;
    sabotage.persist = _i / 3 % 2;
    do {
        sabotage.skip = skip++;
        sabotage.failed = 0;
        scenario(graph, other, flags);
        dp_blocks_reap();
        end_all();
    } while (sabotage.failed);
    ck_assert_uint_gt(skip, 20);
    OK(devpool_graph_destroy(graph));
    OK(devpool_pool_trim(pool_of(device), 0));
    OK(devpool_pool_trim(pool_of("pinned"), 0));
    EXPECT(limit_of(device).held_bytes == 0 && limit_of("pinned").held_bytes == 0);
}

static uint64_t pool_allocations(void)
{
    return stats_of(pool_of(device)).allocations + stats_of(pool_of("pinned")).allocations;
}

START_TEST(a_repeated_run_makes_one_copy_and_no_allocation)
{
    begin_on(_i);
    devpool_runner *runner =
        new_runner(new_chain(), (devpool_runner_options){.flags = DEVPOOL_RUNNER_TIME_NODES});
    char *x = device_bytes(2 * KIB, 1), *y = device_bytes(2 * KIB, 0);
    OK(run(runner, 2 * KIB, x, y));
    OK(run(runner, KIB, x, y));
    uint64_t from_pools = pool_allocations(), from_heap = sabotage.heap_calls;
    uint64_t uploads = dp_device_of_pool(pool_of(device))->transfers[DP_UPLOAD];
    for (uintptr_t i = 0; i <= 300; i++)
        OK(run_chain(runner, (1 + i % 2) * KIB, x, y, i));
    ck_assert_uint_eq(sabotage.heap_calls, from_heap);
    ck_assert_uint_eq(pool_allocations(), from_pools);
    uploads = dp_device_of_pool(pool_of(device))->transfers[DP_UPLOAD] - uploads;
    ck_assert_uint_eq(uploads, queue ? 301 : 0);
    expect_chain(y, KIB, 1, 300);
    OK(devpool_runner_destroy(runner));
    end_all();
}

int main(void)
{
    const test_case cases[] = {{no_failure_leaks_or_breaks_the_runner, SIM_ONLY, 12},
                               {a_repeated_run_makes_one_copy_and_no_allocation, SIM_ONLY, 2}};
    return run_tests("runner faults", cases, COUNT(cases));
}
