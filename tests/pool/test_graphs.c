/* Graph capture. Cases with three variants run in each capture mode. */
#include "support.h"
#include <pthread.h>
#include <stdatomic.h>

static void *scratch(devpool_pool *pool, size_t size, devpool_stream stream, uint64_t pattern)
{
    void *ptr = alloc(pool, size, stream);
    OK(work->fill(stream, ptr, size, pattern));
    OK(work->check(stream, ptr, size, pattern));
    OK(devpool_pool_free(pool, ptr, stream));
    return ptr;
}

static void *end_capture(devpool_stream stream)
{
    void *graph = NULL;
    OK(work->capture_end(stream, &graph));
    return graph;
}

/* Replays the graph while a block, as large as there is room for, holds other bytes. */
static void replay_beside(devpool_pool *pool, void *graph, devpool_stream stream, size_t size)
{
    void *other = alloc(pool, size, stream);
    OK(work->fill(stream, other, size, 77));
    OK(work->graph_launch(graph, stream));
    OK(work->graph_launch(graph, stream));
    OK(work->check(stream, other, size, 77));
    OK(devpool_pool_free(pool, other, stream));
}

START_TEST(a_graph_owns_its_memory_until_it_is_gone)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    devpool_stream stream = new_stream();
    void *ptr;
    OK(work->capture_begin(stream, (dp_capture_mode)_i));
    EXPECT(scratch(pool, 16 * MIB, stream, 1) == scratch(pool, 16 * MIB, stream, 2));
    void *output = alloc(pool, 24 * MIB, stream);
    OK(work->fill(stream, output, 24 * MIB, 3));
    void *graph = end_capture(stream);

    OK(work->graph_launch(graph, stream));
    OK(work->check(stream, output, 24 * MIB, 3));
    OK(devpool_pool_free(pool, output, stream));
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 40 * MIB);
    FAILS(devpool_pool_alloc(pool, 26 * MIB, stream, &ptr), OUT_OF_MEMORY, "kept for graphs");
    FAILS(devpool_pool_destroy(pool), BUSY, "graph");
    replay_beside(pool, graph, stream, 24 * MIB);

    stall(stream);
    OK(work->graph_launch(graph, stream));
    OK(work->graph_destroy(graph));
    scratch(pool, 64 * MIB, new_stream(), 4);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(streams_that_join_a_capture_keep_apart)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream origin = new_stream(), joiner = new_stream();
    if (_i % 2) {
        OK(devpool_pool_bind_stream(pool, origin));
        OK(devpool_pool_bind_stream(pool, joiner));
        scratch(pool, 4 * MIB, joiner, 9);
        OK(devpool_capture_begin());
    }
    OK(work->capture_begin(origin, (dp_capture_mode)_i));
    wait_for(joiner, origin);
    EXPECT(scratch(pool, 4 * MIB, origin, 1) != scratch(pool, 4 * MIB, joiner, 2));
    wait_for(origin, joiner);
    void *graph = end_capture(origin);
    if (_i % 2)
        OK(devpool_capture_end());
    FAILS(devpool_capture_end(), INVALID, "announced");

    replay_beside(pool, graph, joiner, 4 * MIB);
    OK(work->graph_destroy(graph));
    expect_no_faults();
    finish(pool, gpu);
}

/* A block from before the capture is freed in it, or marked for it and freed outside.
 * pytorch/pytorch#193982 */
START_TEST(a_block_that_a_graph_reads_is_not_reused)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream stream = new_stream(), other = new_stream();
    void *input = alloc(pool, 4 * MIB, other);
    OK(work->fill(other, input, 4 * MIB, 1));
    wait_for(stream, other);
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    OK(work->check(stream, input, 4 * MIB, 1));
    if (_i)
        OK(devpool_pool_use(pool, input, stream));
    OK(devpool_pool_free(pool, input, _i == 0 ? stream : _i == 1 ? other : NO_STREAM));
    EXPECT(scratch(pool, 4 * MIB, stream, 2) != input && scratch(pool, 4 * MIB, other, 3) != input);
    void *graph = end_capture(stream);

    replay_beside(pool, graph, stream, 4 * MIB);
    OK(work->graph_destroy(graph));
    expect_no_faults();
    finish(pool, gpu);
}

/* pytorch/pytorch#159594 */
START_TEST(a_capture_gets_cached_memory_under_a_limit)
{
    devpool_pool *pool = gpu_pool(256 * MIB);
    devpool_stream stream = new_stream();
    void *cached = alloc(pool, 200 * MIB, stream), *ptr;
    stall(stream);
    OK(work->fill(stream, cached, 200 * MIB, 1));
    OK(devpool_pool_free(pool, cached, stream));
    OK(work->capture_begin(stream, (dp_capture_mode)_i));
    scratch(pool, 240 * MIB, stream, 2);
    FAILS(devpool_pool_alloc(pool, 250 * MIB, stream, &ptr), OUT_OF_MEMORY, NULL);
    void *graph = end_capture(stream);
    replay_beside(pool, graph, stream, 16 * MIB);
    OK(work->graph_destroy(graph));
    expect_no_faults();
    finish(pool, gpu);
}

/* The memory has no fence but one over the whole device, which must wait for the capture's end. */
START_TEST(the_last_resort_spares_an_open_capture)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    devpool_stream stream = new_stream(), other = new_stream();
    void *large = alloc(pool, 60 * MIB, NO_STREAM), *ptr;
    if (_i)
        OK(devpool_capture_begin());
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    if (!_i)
        scratch(pool, MIB, stream, 1);
    OK(devpool_pool_free(pool, large, NO_STREAM));
    FAILS(devpool_pool_alloc(pool, 60 * MIB, other, &ptr), OUT_OF_MEMORY, NULL);
    OK(devpool_pool_trim(pool, 0));
    scratch(pool, MIB, stream, 1);
    void *graph = end_capture(stream);
    if (_i)
        OK(devpool_capture_end());

    replay_beside(pool, graph, other, 60 * MIB);
    OK(work->graph_destroy(graph));
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_graph_keeps_its_pinned_blocks)
{
    devpool_pool *pool = gpu_pool(0), *pinned = new_pool("pinned", (devpool_pool_options){0});
    devpool_stream stream = new_stream();
    void *target = alloc(pool, KIB, stream);
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    void *source = memset(alloc(pinned, KIB, stream), 1, KIB);
    OK(runtime->copy(target, source, KIB, stream));
    OK(work->check(stream, target, KIB, 0x0101010101010101u));
    OK(devpool_pool_free(pinned, source, stream));
    OK(devpool_pool_free(pinned, memset(alloc(pinned, KIB, stream), 2, KIB), stream));
    void *graph = end_capture(stream);
    OK(devpool_pool_free(pinned, memset(alloc(pinned, KIB, NO_STREAM), 3, KIB), NO_STREAM));
    OK(work->graph_launch(graph, stream));
    OK(work->graph_destroy(graph));
    expect_no_faults();
    finish(pinned, "pinned");
}

START_TEST(blocks_can_be_freed_in_a_ruined_capture)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream stream = new_stream();
    uint64_t faults;
    void *ptr, *graph;
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    void *block = alloc(pool, MIB, stream);
    FAILS(runtime->stream_synchronize(stream), CAPTURE, NULL);
    FAILS(devpool_pool_alloc(pool, MIB, stream, &ptr), CAPTURE, "invalidated");
    OK(devpool_pool_free(pool, block, stream));
    FAILS(work->capture_end(stream, &graph), CAPTURE, NULL);
    OK(work->faults(&faults));
    finish(pool, gpu);
}

typedef struct bystander {
    devpool_pool *pool;
    devpool_stream stream;
    atomic_bool stop;
    atomic_int rounds;
} bystander;

static void *churn(void *arg)
{
    bystander *b = arg;
    uint64_t seed = (uintptr_t)b->stream;
    OK(work->select(0));
    for (; !b->stop; b->rounds++)
        scratch(b->pool, 8 + random_below(&seed, 16 * MIB), b->stream, seed);
    return NULL;
}

START_TEST(other_threads_use_the_pool_during_captures)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream stream = new_stream();
    bystander others[3] = {{.pool = pool, .stream = new_stream()},
                           {.pool = pool, .stream = new_stream()},
                           {.pool = pool, .stream = new_stream()}};
    pthread_t threads[3];
    OK(devpool_pool_bind_stream(pool, others[0].stream));
    for (int t = 0; t < 3; t++)
        EXPECT(!pthread_create(&threads[t], NULL, churn, &others[t]));
    for (uint64_t round = 0; round < 20; round++) {
        OK(work->capture_begin(stream, (dp_capture_mode)_i));
        scratch(pool, (round + 1) * MIB, stream, round);
        for (int seen = others[round % 3].rounds; others[round % 3].rounds < seen + 3;)
            sched_yield();
        scratch(pool, 1000, stream, round);
        void *graph = end_capture(stream);
        replay_beside(pool, graph, stream, 8 * MIB);
        OK(work->graph_destroy(graph));
    }
    for (int t = 0; t < 3; t++) {
        others[t].stop = true;
        EXPECT(!pthread_join(threads[t], NULL));
    }
    expect_no_faults();
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {a_graph_owns_its_memory_until_it_is_gone, ANYWHERE, 3},
        {streams_that_join_a_capture_keep_apart, ANYWHERE, 3},
        {a_block_that_a_graph_reads_is_not_reused, ANYWHERE, 3},
        {a_capture_gets_cached_memory_under_a_limit, ANYWHERE, 3},
        {the_last_resort_spares_an_open_capture, ANYWHERE, 2},
        {a_graph_keeps_its_pinned_blocks, ANYWHERE, 0},
        {blocks_can_be_freed_in_a_ruined_capture, ANYWHERE, 0},
        {other_threads_use_the_pool_during_captures, ANYWHERE, 3},
    };
    return run_tests("graphs", cases, COUNT(cases));
}
