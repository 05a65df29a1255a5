/* Mixed calls over threads, streams, pools and changing limits, with every block's contents
 * checked. It must end with nothing held, and with no growth in metadata. The long form:
 *
 *   TEST_CALLS=100000000 CK_FORK=no build/tests/hardening/soak */
#include "pool/pool.h"
#include "support.h"
#include <inttypes.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define THREADS 4
#define EPOCHS 20 /* each has new threads; blocks and streams carry over */
#define SLOTS 64
#define LOWEST_LIMIT (96 * MIB)
#define HIGHEST_LIMIT (256 * MIB)
#define HOST_LIMIT (64 * MIB)
/* The simulated device remembers every stream that there ever was. */
#define SIM_BYTES_PER_STREAM 1024

enum {
    PAGES,
    SEGMENTS,
    PINNED,
    CPU,
    POOLS
};

enum {
    LEGACY,
    PER_THREAD,
    BOUND,
    RAW,
    STREAMS
};

typedef struct block {
    char *ptr;
    size_t size;
    uint64_t pattern;
    int pool, stream;
} block;

typedef struct worker {
    uint64_t seed, calls, goal, refused, streams_made;
    devpool_stream streams[STREAMS];
    block blocks[SLOTS];
} worker;

static devpool_pool *pools[POOLS];
static worker workers[THREADS];

#define COUNTED(w, call) ((w)->calls++, OK(call))

static uint64_t pick(worker *w, uint64_t bound)
{
    return random_below(&w->seed, bound);
}

static devpool_stream fresh_stream(worker *w)
{
    w->streams_made++;
    return new_stream();
}

/* The host sees each page of a block, and both its ends. */
static void touch_on_host(const block *b, bool writes)
{
    for (size_t step = 0; step < b->size + 4 * KIB; step += 4 * KIB) {
        size_t at = dp_min(step, b->size - sizeof b->pattern) & ~(size_t)7;
        if (writes)
            memcpy(b->ptr + at, &b->pattern, sizeof b->pattern);
        EXPECT(!memcmp(b->ptr + at, &b->pattern, sizeof b->pattern));
    }
}

static void check(const block *b, devpool_stream stream)
{
    if (b->pool >= PINNED)
        touch_on_host(b, false);
    if (b->pool != CPU) /* a pinned block is still being read when it is freed */
        OK(work->check(stream, b->ptr, b->pool == PINNED ? sizeof b->pattern : b->size,
                       b->pattern));
}

static void make(worker *w, block *b, int pool, devpool_stream stream, bool names_stream)
{
    size_t most = (size_t)64 << pick(w, pool >= PINNED ? 14 : 19);
    size_t alignment = pick(w, 64) ? 1 : (size_t)1 << pick(w, 21);
    *b = (block){.size = 8 + pick(w, most), .pattern = w->seed, .pool = pool};
    w->calls++;
    devpool_status status = devpool_pool_alloc_aligned(
        pools[pool], b->size, alignment, names_stream ? stream : NO_STREAM, (void **)&b->ptr);
    if (status != DEVPOOL_OK) {
        FAILS(status, OUT_OF_MEMORY, "limit");
        w->refused++;
    } else if (pool >= PINNED) {
        touch_on_host(b, true);
    } else {
        OK(work->fill(stream, b->ptr, b->size, b->pattern));
    }
    EXPECT((uintptr_t)b->ptr % alignment == 0);
}

static void drop(worker *w, block *b, devpool_stream stream, bool names_stream)
{
    if (!b->ptr)
        return;
    check(b, stream);
    COUNTED(w, devpool_pool_free(pools[b->pool], b->ptr, names_stream ? stream : NO_STREAM));
    b->ptr = NULL;
}

static void step_block(worker *w, block *b)
{
    static const int mix[] = {PAGES, PAGES, PAGES, PAGES, PAGES, SEGMENTS, PINNED, CPU};
    int other = (int)pick(w, STREAMS);
    uint64_t way = pick(w, 256);
    if (!b->ptr) {
        make(w, b, mix[pick(w, COUNT(mix))], w->streams[other], way >= 4);
        b->stream = other;
    } else if (way < 4) {
        wait_for(w->streams[other], w->streams[b->stream]);
        COUNTED(w, devpool_pool_use(pools[b->pool], b->ptr, w->streams[other]));
        check(b, w->streams[other]);
    } else if (way < 8) {
        wait_for(w->streams[other], w->streams[b->stream]);
        b->stream = other;
    } else if (way < 10) {
        void *start;
        COUNTED(w, devpool_pool_find(pools[b->pool], b->ptr + b->size / 2, &start, NULL));
        EXPECT(start == b->ptr);
    } else {
        drop(w, b, w->streams[b->stream], way != 10);
    }
}

static void drop_all_on(worker *w, int s)
{
    for (block *b = w->blocks; b < w->blocks + SLOTS; b++)
        if (b->stream == s)
            drop(w, b, w->streams[s], true);
}

static void open_stream(worker *w, int s)
{
    w->streams[s] = fresh_stream(w);
    if (s == BOUND)
        COUNTED(w, devpool_pool_bind_stream(pools[PAGES], w->streams[s]));
}

static void close_stream(worker *w, int s)
{
    drop_all_on(w, s);
    if (s == BOUND)
        COUNTED(w, devpool_pool_unbind_stream(pools[PAGES], w->streams[s]));
    OK(runtime->stream_destroy(w->streams[s]));
}

static void run_graph(worker *w)
{
    devpool_stream stream = fresh_stream(w);
    void *graph;
    block scratch;
    w->streams_made++; /* the library's own, which follows the capture */
    COUNTED(w, devpool_capture_begin());
    OK(work->capture_begin(stream, DP_CAPTURE_THREAD_LOCAL));
    for (int i = 0; i < 3; i++) {
        make(w, &scratch, PAGES, stream, true);
        drop(w, &scratch, stream, true);
    }
    OK(work->capture_end(stream, &graph));
    COUNTED(w, devpool_capture_end());
    OK(work->graph_launch(graph, stream));
    OK(work->graph_destroy(graph));
    OK(runtime->stream_destroy(stream));
}

static void disturb(worker *w)
{
    uint64_t way = pick(w, 16);
    int s = BOUND + (int)pick(w, 2);
    devpool_pool_stats stats = {.struct_size = sizeof stats};
    if (way < 3) {
        close_stream(w, s);
        open_stream(w, s);
    } else if (way < 5) {
        COUNTED(w, devpool_limit_set(gpu, LOWEST_LIMIT + pick(w, HIGHEST_LIMIT - LOWEST_LIMIT)));
    } else if (way < 7) {
        COUNTED(w, devpool_pool_trim(pools[pick(w, POOLS)], pick(w, HOST_LIMIT)));
    } else if (way < 8) {
        run_graph(w);
    } else if (way < 10) {
        COUNTED(w, devpool_pool_get_stats(pools[pick(w, POOLS)], &stats));
        EXPECT(stats.live_bytes <= stats.reserved_bytes);
    } else {
        OK(work->spin(w->streams[pick(w, STREAMS)], 1000000));
    }
}

static void *run(void *arg)
{
    worker *w = arg;
    OK(work->select(0));
    w->streams_made++;
    while (w->calls < w->goal) {
        if (pick(w, 512))
            step_block(w, &w->blocks[pick(w, SLOTS)]);
        else
            disturb(w);
    }
    drop_all_on(w, PER_THREAD);
    return NULL;
}

typedef struct figures {
    uint64_t calls, refused, streams_made;
    size_t metadata, heap;
} figures;

/* With no thread at work, the pools must agree with the workers on what is live. */
static figures take_stock(void)
{
    figures now = {0};
    size_t live[POOLS] = {0};
    expect_no_faults();
    for (const worker *w = workers; w < workers + THREADS; w++) {
        now.calls += w->calls;
        now.refused += w->refused;
        now.streams_made += w->streams_made;
        for (const block *b = w->blocks; b < w->blocks + SLOTS; b++)
            live[b->pool] += b->ptr ? b->size : 0;
    }
    for (int p = 0; p < POOLS; p++) {
        check_pool(pools[p]);
        ck_assert_uint_eq(stats_of(pools[p]).live_bytes, live[p]);
        now.metadata += dp_pool_metadata(pools[p]);
    }
    struct mallinfo2 heap = mallinfo2();
    now.heap = dp_excess(heap.uordblks + heap.hblkhd, stats_of(pools[CPU]).reserved_bytes);
    return now;
}

static figures run_epoch(uint64_t goal)
{
    pthread_t threads[THREADS];
    for (int t = 0; t < THREADS; t++) {
        workers[t].goal = goal / THREADS;
        EXPECT(!pthread_create(&threads[t], NULL, run, &workers[t]));
    }
    for (int t = 0; t < THREADS; t++)
        EXPECT(!pthread_join(threads[t], NULL));
    return take_stock();
}

static uint64_t number_from(const char *variable, uint64_t otherwise)
{
    const char *given = getenv(variable);
    return given ? strtoull(given, NULL, 10) : otherwise;
}

static void start(void)
{
    pools[PAGES] = gpu_pool(HIGHEST_LIMIT);
    pools[SEGMENTS] = new_pool(gpu, (devpool_pool_options){.backing = DEVPOOL_BACKING_SEGMENTS});
    pools[PINNED] = new_pool("pinned", (devpool_pool_options){0});
    pools[CPU] = new_pool("cpu", (devpool_pool_options){0});
    OK(devpool_limit_set("host", HOST_LIMIT));
    for (int t = 0; t < THREADS; t++) {
        workers[t] = (worker){.seed = number_from("TEST_SEED", 0) * THREADS + (uint64_t)t,
                              .streams[PER_THREAD] = DEVPOOL_STREAM_PER_THREAD};
        open_stream(&workers[t], BOUND);
        open_stream(&workers[t], RAW);
    }
}

static void end(void)
{
    for (worker *w = workers; w < workers + THREADS; w++) {
        drop_all_on(w, LEGACY);
        close_stream(w, BOUND);
        close_stream(w, RAW);
    }
    expect_no_faults();
    for (int p = 0; p < POOLS; p++)
        OK(devpool_pool_destroy(pools[p]));
    EXPECT(limit_of(gpu).held_bytes == 0 && limit_of(gpu).peak_held_bytes <= HIGHEST_LIMIT);
    EXPECT(limit_of("host").held_bytes == 0 && limit_of("host").peak_held_bytes <= HOST_LIMIT);
    EXPECT(dp_sim_read(0).used_bytes == 0 && dp_sim_read(0).objects == 0);
}

/* A leak would double the most that was seen from the first half of the run to the second. */
START_TEST(a_long_run_leaks_nothing)
{
    uint64_t calls = number_from("TEST_CALLS", 300000);
    size_t metadata[2] = {0}, heap[2] = {0};
    figures now = {0};
    start();
    for (uint64_t epoch = 0; epoch < EPOCHS; epoch++) {
        int half = epoch >= EPOCHS / 2;
        now = run_epoch(calls * (epoch + 1) / EPOCHS);
        metadata[half] = dp_max(metadata[half], now.metadata);
        heap[half] = dp_max(heap[half], now.heap);
        printf("%" PRIu64 " calls, %" PRIu64 " refused, %" PRIu64
               " streams: metadata %s, heap %s\n",
               now.calls, now.refused, now.streams_made, dp_size_format(now.metadata).text,
               dp_size_format(now.heap).text);
        fflush(stdout);
    }
    end();
    EXPECT(now.calls >= calls && now.refused < now.calls / 10);
    ck_assert_uint_le(metadata[1], metadata[0] + metadata[0] / 2);
    if (!on_gpu)
        ck_assert_uint_le(heap[1], heap[0] * 3 / 2 + now.streams_made / 2 * SIM_BYTES_PER_STREAM);
}

int main(void)
{
    const test_case cases[] = {{a_long_run_leaks_nothing, ANYWHERE, 0}};
    return run_tests("soak", cases, COUNT(cases));
}
