/* A seeded mix of stalled and destroyed streams, further uses, captures and replays under a tight
 * limit, with every block's contents checked; and the same with sleep, offload and overflow. It
 * must pass as it is, and fail without any one kind of fence. TEST_SEED gives other seeds. */
#include "mutant.h"
#include "support.h"
#include <devpool/debug.h>
#include <pthread.h>
#include <stdio.h>

#define LIMIT (96 * MIB)
#define STREAMS 5 /* the legacy one, the per-thread one, a bound one, and raw ones */
#define BOUND 2
#define BLOCKS 28
#define GRAPHS 2
#define STEPS 1500
#define STALL_NANOSECONDS 3000000

typedef struct block {
    void *ptr;
    size_t size;
    uint64_t pattern;
    int owner;
} block;

typedef struct graph {
    void *executable, *output;
    devpool_stream stream;
} graph;

static devpool_pool *pool;
static devpool_stream streams[STREAMS];
static block blocks[BLOCKS];
static graph graphs[GRAPHS];
static uint64_t seed, patterns, served, refused;
static bool marks_uses = true, moves;
static uint64_t sleeps;
static bool broken; /* a call failed, as all do once a kernel has touched unmapped memory */

static bool went(devpool_status status)
{
    if (status != DEVPOOL_OK && !broken)
        fprintf(stderr, "a call failed: %s\n", devpool_last_error());
    broken |= status != DEVPOOL_OK;
    return status == DEVPOOL_OK;
}

static uint64_t pick(uint64_t bound)
{
    return random_below(&seed, bound);
}

static void follow(devpool_stream follower, devpool_stream leader)
{
    void *event;
    if (went(runtime->event_create(&event))) {
        went(runtime->event_record(event, leader));
        went(runtime->stream_wait(follower, event));
        went(runtime->event_destroy(event));
    }
}

/* Allocates on `stream`, and fills on `writer`. The pointer is NULL if memory ran out. */
static block make(devpool_stream stream, devpool_stream writer, size_t most)
{
    block b = {.size = 1 + pick(pick(4) ? most : 64 * KIB), .pattern = ++patterns * 0x10001000193u};
    bool in_region = moves && pick(2) && went(devpool_region_push("stress"));
    devpool_status status = devpool_pool_alloc(pool, b.size, stream, &b.ptr);
    if (in_region)
        went(devpool_region_pop());
    refused += status == DEVPOOL_ERROR_OUT_OF_MEMORY;
    if (status != DEVPOOL_ERROR_OUT_OF_MEMORY && went(status)) {
        served++;
        went(work->fill(writer, b.ptr, b.size, b.pattern));
    }
    return b;
}

static void read_late(const block *b, devpool_stream stream, bool late)
{
    if (late)
        went(work->spin(stream, STALL_NANOSECONDS));
    if (b->ptr)
        went(work->check(stream, b->ptr, b->size, b->pattern));
}

static void drop(block *b, devpool_stream stream)
{
    read_late(b, stream, false);
    went(devpool_pool_free(pool, b->ptr, stream));
    b->ptr = NULL;
}

static void use_further(const block *b)
{
    bool passing = pick(2);
    devpool_stream reader = streams[pick(STREAMS)];
    if (passing && !went(runtime->stream_create(false, &reader)))
        return;
    follow(reader, streams[b->owner]);
    if (marks_uses)
        went(devpool_pool_use(pool, b->ptr, reader));
    read_late(b, reader, true);
    if (passing)
        went(runtime->stream_destroy(reader));
}

static void step_block(block *b)
{
    if (!b->ptr) {
        int owner = (int)pick(STREAMS);
        *b = make(pick(8) ? streams[owner] : NO_STREAM, streams[owner], 16 * MIB);
        b->owner = owner;
        return;
    }
    uint64_t way = pick(32);
    if (way < 4)
        use_further(b);
    if (way == 4) { /* handed to another stream */
        int next = (int)pick(STREAMS);
        follow(streams[next], streams[b->owner]);
        b->owner = next;
    }
    read_late(b, streams[b->owner], way >= 24 || way == 5);
    went(devpool_pool_free(pool, b->ptr, way == 5 ? NO_STREAM : streams[b->owner]));
    b->ptr = NULL;
}

static void replace_stream(int s)
{
    went(work->spin(streams[s], STALL_NANOSECONDS));
    for (block *b = blocks; b < blocks + BLOCKS; b++)
        if (b->ptr && b->owner == s)
            drop(b, streams[s]);
    if (s == BOUND)
        went(devpool_pool_unbind_stream(pool, streams[s]));
    went(runtime->stream_destroy(streams[s]));
    went(runtime->stream_create(false, &streams[s]));
    if (s == BOUND)
        went(devpool_pool_bind_stream(pool, streams[s]));
}

static void *visit(void *arg)
{
    went(work->select(0));
    block b = make(DEVPOOL_STREAM_PER_THREAD, DEVPOOL_STREAM_PER_THREAD, 4 * MIB);
    drop(&b, DEVPOOL_STREAM_PER_THREAD);
    return arg;
}

/* Another thread comes with the handle that this one has just freed on. */
static void share_a_handle(void)
{
    pthread_t thread;
    block b = make(DEVPOOL_STREAM_PER_THREAD, DEVPOOL_STREAM_PER_THREAD, 8 * MIB);
    read_late(&b, DEVPOOL_STREAM_PER_THREAD, true);
    drop(&b, DEVPOOL_STREAM_PER_THREAD);
    EXPECT(!pthread_create(&thread, NULL, visit, NULL) && !pthread_join(thread, NULL));
}

static void capture(graph *g)
{
    devpool_stream side;
    block *input = &blocks[pick(BLOCKS)];
    bool announced = pick(2);
    if (!went(runtime->stream_create(false, &g->stream)) ||
        !went(runtime->stream_create(false, &side)))
        return;
    if (input->ptr)
        follow(g->stream, streams[input->owner]);
    if (announced)
        went(devpool_capture_begin());
    went(work->capture_begin(g->stream, (dp_capture_mode)pick(3)));
    follow(side, g->stream);
    for (int i = 0; i < 4; i++) {
        devpool_stream stream = i % 2 ? side : g->stream;
        block scratch = make(stream, stream, 3 * MIB);
        drop(&scratch, stream);
    }
    drop(input, g->stream);
    block bystander = make(streams[STREAMS - 1], streams[STREAMS - 1], 8 * MIB);
    drop(&bystander, streams[STREAMS - 1]);
    follow(g->stream, side);
    g->output = make(g->stream, g->stream, 2 * MIB).ptr;
    went(work->capture_end(g->stream, &g->executable));
    if (announced)
        went(devpool_capture_end());
    went(runtime->stream_destroy(side));
}

static void discard(graph *g)
{
    went(devpool_pool_free(pool, g->output, g->stream));
    went(work->graph_destroy(g->executable));
    went(runtime->stream_destroy(g->stream));
    *g = (graph){0};
}

static void step_graph(graph *g)
{
    if (!g->executable) {
        capture(g);
        return;
    }
    if (pick(2))
        went(work->spin(g->stream, STALL_NANOSECONDS));
    went(work->graph_launch(g->executable, g->stream));
    if (!pick(4))
        discard(g);
}

/* Blocks are freed while they sleep, and others come and go beside them. A wake that lacks room
 * gets it for a moment, which leaves the pool over its limit. */
static void move_away(void)
{
    const char *name = pick(2) ? "stress" : NULL;
    if (!pick(3)) {
        went(devpool_offload(name));
        return;
    }
    sleeps += went(devpool_sleep(name, pick(4) ? 0 : DEVPOOL_SLEEP_UNCHANGED));
    for (int i = 0; i < 4; i++) {
        block *b = &blocks[pick(BLOCKS)];
        went(devpool_pool_free(pool, b->ptr, streams[b->owner]));
        b->ptr = NULL;
        moves = false;
        block passing = make(streams[b->owner], streams[b->owner], 8 * MIB);
        moves = true;
        drop(&passing, streams[b->owner]);
        check_pool(pool);
    }
    if (devpool_wake(NULL) != DEVPOOL_OK) {
        check_pool(pool);
        went(devpool_limit_set(gpu, 0));
        went(devpool_wake(NULL));
        went(devpool_limit_set(gpu, LIMIT));
    }
}

/* Returns the number of faults. */
static uint64_t run(void)
{
    uint64_t faults = 0;
    for (int step = 0; step < STEPS && !broken; step++) {
        uint64_t way = pick(200);
        if (way < 12)
            step_graph(&graphs[pick(GRAPHS)]);
        else if (way < 16)
            replace_stream(BOUND + (int)pick(STREAMS - BOUND));
        else if (way < 19)
            share_a_handle();
        else if (way < 20)
            went(devpool_pool_trim(pool, pick(LIMIT)));
        else if (way < 26 && moves)
            move_away();
        else
            step_block(&blocks[pick(BLOCKS)]);
        if (!broken)
            check_pool(pool);
    }
    return went(work->faults(&faults)) && !broken ? faults : 1;
}

static void start(const char *device, int variant)
{
    const char *asked = getenv("TEST_SEED");
    seed = (uint64_t)variant + (asked ? 1000 * strtoull(asked, NULL, 10) : 0);
    OK(devpool_limit_set(device, LIMIT));
    if (moves)
        OK(devpool_default_pool(device, &pool));
    else
        pool = new_pool(device, (devpool_pool_options){0});
    streams[1] = DEVPOOL_STREAM_PER_THREAD;
    for (int s = BOUND; s < STREAMS; s++)
        streams[s] = new_stream();
    OK(devpool_pool_bind_stream(pool, streams[BOUND]));
}

static void run_and_empty(void)
{
    ck_assert_msg(run() == 0, "%s", devpool_last_error());
    for (block *b = blocks; b < blocks + BLOCKS; b++)
        drop(b, streams[b->owner]);
    for (graph *g = graphs; g < graphs + GRAPHS; g++)
        if (g->executable)
            discard(g);
    expect_no_faults();
}

START_TEST(every_block_keeps_its_bytes)
{
    setenv("DEVPOOL_GPU_BACKING", _i == 3 ? "segments" : "pages", 1);
    setenv("DEVPOOL_STREAM_WAITS", _i == 2 ? "off" : "on", 1);
    setenv("DEVPOOL_GUARD", _i == 4 ? "on" : "off", 1);
    OK(work->select(0));
    served = refused = 0;
    start(gpu, _i);
    if (_i == 5)
        OK(devpool_pool_confine(pool));
    run_and_empty();
    devpool_pool_stats s = stats_of(pool);
    EXPECT(!broken && served > 2 * refused && s.peak_reserved_bytes == LIMIT);
    EXPECT(s.events && (s.page_moves || _i == 3));
    uint64_t stray_writes = 0;
    if (_i == 4)
        OK(devpool_pool_check_guards(pool, &stray_writes));
    ck_assert_uint_eq(stray_writes, 0);
    finish(pool, gpu);
}

START_TEST(every_block_keeps_its_bytes_off_the_card_too)
{
    setenv("DEVPOOL_LOG", "error", 1);
    setenv("DEVPOOL_OVERFLOW", "24M", 1);
    setenv("DEVPOOL_GUARD", _i == 2 ? "on" : "off", 1);
    OK(work->select(0));
    moves = true;
    start(gpu, _i);
    OK(devpool_region_push("stress"));
    OK(devpool_region_pop());
    if (_i == 1)
        OK(devpool_pool_confine(pool));
    run_and_empty();
    EXPECT(!broken && sleeps > 10 && stats_of(pool).peak_overflow_bytes);
    EXPECT(stats_of(pool).peak_overflow_bytes <= 24 * MIB);
    uint64_t stray_writes = 0;
    if (_i == 2)
        OK(devpool_pool_check_guards(pool, &stray_writes));
    OK(devpool_pool_trim(pool, 0));
    EXPECT(!stray_writes && !limit_of(gpu).held_bytes && !limit_of("host").held_bytes);
}

START_TEST(it_fails_without_any_one_kind_of_fence)
{
    setenv("DEVPOOL_LOG", "off", 1);
    OK(work->select(0));
    marks_uses = _i != FENCE_FURTHER_USE;
    start(mutant_without((fence_kind)_i), 0);
    /* A real card shows a missing fence only if the race is lost, so it gets more tries. */
    bool caught = false;
    for (int tries = on_gpu ? 12 : 1; tries && !caught; tries--)
        caught = run() > 0;
    ck_assert_msg(caught, "the stress passed without fence %d", _i);
}

int main(void)
{
    const test_case cases[] = {
        {every_block_keeps_its_bytes, ANYWHERE, 6},
        {every_block_keeps_its_bytes_off_the_card_too, ANYWHERE, 3},
        {it_fails_without_any_one_kind_of_fence, ANYWHERE, FENCE_KINDS},
    };
    return run_tests("stress", cases, COUNT(cases));
}
