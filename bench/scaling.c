/* Usage: scaling [--json] [DEVICE [ROUNDS]]
 *
 * Whether a call, and the metadata behind a block, cost the same when there is ten times as much:
 * live blocks, gaps between them, short-lived streams or threads. DEVICE is gpu:N or, by default,
 * sim:0. Each call is timed by itself, less the cost of reading the clock. The two sizes take
 * turns. Each row is printed once it is known; with --json, as an object on a line of its own. */
#include "cli/json.h"
#include "core/lock.h"
#include "pool/pool.h"
#include "replay/tail.h"
#include "workload/workload.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REPLACEMENTS 100000
#define BLOCKS_PER_TASK 16
#define ADDED_BLOCKS 4096
#define RUN 32
#define TASKS_PER_ROUND 1000

typedef struct samples {
    uint32_t *ns;
    size_t count, capacity;
    double metadata; /* bytes for each live block, at the most */
} samples;

static dp_device *device;
static const dp_workload *work;
static devpool_pool *pool;
static uint64_t random_state;
static bool as_json;

static void must(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "scaling: %s\n", devpool_last_error());
        exit(1);
    }
}

static void *must_have(void *memory)
{
    must(memory ? DEVPOOL_OK : dp_fail_metadata());
    return memory;
}

static size_t pick(size_t bound)
{
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 33) % bound;
}

static void note(samples *s, uint64_t began)
{
    uint64_t took = dp_now_ns() - began;
    if (s->count == s->capacity)
        s->ns = must_have(reallocarray(s->ns, s->capacity = 2 * s->count + 4096, sizeof *s->ns));
    s->ns[s->count++] = (uint32_t)dp_min(took, UINT32_MAX);
}

static void note_metadata(samples *s, size_t blocks)
{
    double each = (double)dp_pool_metadata(pool) / (double)blocks;
    s->metadata = each > s->metadata ? each : s->metadata;
}

static void *timed_alloc(samples *s, size_t most, devpool_stream stream)
{
    void *block;
    size_t size = 1 + pick(most);
    uint64_t began = dp_now_ns();
    must(devpool_pool_alloc(pool, size, stream, &block));
    note(s, began);
    return block;
}

static void timed_free(samples *s, void *block, devpool_stream stream)
{
    uint64_t began = dp_now_ns();
    must(devpool_pool_free(pool, block, stream));
    note(s, began);
}

/* Fills a pool, and replaces blocks among its newest thousand, then among all. */
static void with_live_blocks(size_t count, samples *filling, samples *recent, samples *any)
{
    void **blocks = must_have(calloc(count, sizeof *blocks));
    must(dp_pool_create(device, NULL, DP_POOL_OWNED, NULL, &pool));
    for (size_t i = 0; i < count; i++)
        blocks[i] = timed_alloc(filling, 2 * DP_KIB, NULL);
    note_metadata(filling, count);
    for (int pass = 0; pass < 2; pass++) {
        samples *s = pass ? any : recent;
        for (int i = 0; i < REPLACEMENTS; i++) {
            void **slot = &blocks[count - 1 - pick(pass ? count : 1000)];
            timed_free(s, *slot, NULL);
            *slot = timed_alloc(s, 2 * DP_KIB, NULL);
        }
        note_metadata(s, count);
    }
    must(dp_pool_reset(pool));
    must(devpool_pool_destroy(pool));
    free(blocks);
}

/* A pool in which every second block of `size` has been freed on `stream`. */
static void make_gaps(size_t count, size_t size, devpool_stream stream)
{
    void **blocks = must_have(calloc(2 * count, sizeof *blocks));
    must(dp_pool_create(device, NULL, DP_POOL_OWNED, NULL, &pool));
    for (size_t i = 0; i < 2 * count; i++)
        must(devpool_pool_alloc(pool, size, stream, &blocks[i]));
    for (size_t i = 0; i < 2 * count; i += 2)
        must(devpool_pool_free(pool, blocks[i], stream));
    free(blocks);
}

/* Adds blocks that no gap fits, on the streams in turn, and ends the pool. */
static void add_blocks(samples *s, size_t size, const devpool_stream streams[2])
{
    for (int i = 0; i < ADDED_BLOCKS; i++) {
        void *block;
        uint64_t began = dp_now_ns();
        must(devpool_pool_alloc(pool, size, streams[i % 2], &block));
        note(s, began);
    }
    must(dp_pool_reset(pool));
    must(devpool_pool_destroy(pool));
}

static void with_near_fits(size_t count, samples *s)
{
    make_gaps(count, 16 * DP_KIB, NULL);
    note_metadata(s, count);
    add_blocks(s, 16 * DP_KIB + 256, (devpool_stream[2]){NULL, NULL});
}

static void with_two_streams(size_t count, samples *s)
{
    devpool_stream streams[2];
    for (int i = 0; i < 2; i++)
        must(work->runtime->stream_create(false, &streams[i]));
    make_gaps(count, 4 * DP_KIB, streams[0]);
    note_metadata(s, count);
    add_blocks(s, 512 * DP_KIB, streams);
    for (int i = 0; i < 2; i++)
        must(work->runtime->stream_destroy(streams[i]));
}

static void with_lowered_limit(size_t count, samples *s)
{
    void **blocks = must_have(calloc(count, sizeof *blocks));
    must(dp_pool_create(device, NULL, DP_POOL_OWNED, NULL, &pool));
    for (size_t i = 0; i < count; i++)
        must(devpool_pool_alloc(pool, 64 * DP_KIB, NULL, &blocks[i]));
    note_metadata(s, count);
    must(devpool_limit_set(device->name, count * 32 * DP_KIB));
    for (size_t left = count; left; left--) {
        void **slot = &blocks[pick(left)];
        timed_free(s, *slot, NULL);
        *slot = blocks[left - 1];
    }
    must(devpool_limit_set(device->name, 0));
    must(devpool_pool_destroy(pool));
    free(blocks);
}

static void run_task(samples *s, devpool_stream stream)
{
    void *blocks[BLOCKS_PER_TASK];
    for (int i = 0; i < BLOCKS_PER_TASK; i++)
        blocks[i] = timed_alloc(s, i % 4 ? 64 * DP_KIB : 8 * DP_MIB, stream);
    for (int i = 0; i < BLOCKS_PER_TASK; i++)
        timed_free(s, blocks[i], stream);
}

static void *run_thread(void *s)
{
    must(work->select(device->gpu));
    run_task(s, DEVPOOL_STREAM_PER_THREAD);
    return NULL;
}

/* Each task has a new stream, or a new thread with its per-thread stream. */
static void with_tasks(size_t count, bool on_threads, samples *s)
{
    must(dp_pool_create(device, NULL, DP_POOL_OWNED, NULL, &pool));
    for (size_t task = 1; task <= count; task++) {
        devpool_stream stream;
        pthread_t thread;
        if (!on_threads) {
            must(work->runtime->stream_create(false, &stream));
            run_task(s, stream);
            must(work->runtime->stream_destroy(stream));
        } else if (pthread_create(&thread, NULL, run_thread, s) || pthread_join(thread, NULL)) {
            must(dp_fail(DEVPOOL_ERROR_SYSTEM, "no thread can be started"));
        }
        if (task % 10 == 0)
            note_metadata(s, BLOCKS_PER_TASK);
    }
    must(devpool_pool_destroy(pool));
}

/* Of runs of calls, since a warm call may be shorter than one step of the clock. */
static double median(const samples *s)
{
    size_t runs = s->count / RUN;
    uint32_t *sums = must_have(calloc(runs + 1, sizeof *sums));
    for (size_t i = 0; i < runs * RUN; i++)
        sums[i / RUN] += s->ns[i];
    double ns = call_quantile(sums, runs, 0.5) / RUN;
    free(sums);
    return ns;
}

static void put_pair(json_t *row, const char *key, const double pair[2])
{
    if (as_json)
        json_put(row, key, json_pack("[ff]", pair[0], pair[1]));
    else
        printf("  %8.0f %8.0f %5.2f", pair[0], pair[1], pair[1] / pair[0]);
}

static void print_row(const char *name, samples pair[2])
{
    double medians[2], tails[2], metadata[2], clock_cost = 0;
    for (int i = 0; i < 2; i++) {
        double with_clock = median(&pair[i]); /* before the samples are sorted */
        call_tail tail = call_tail_of(pair[i].ns, pair[i].count);
        clock_cost = tail.clock_ns;
        medians[i] = with_clock - clock_cost;
        tails[i] = tail.p999_ns;
        metadata[i] = pair[i].metadata;
        free(pair[i].ns);
    }
    json_t *row = as_json ? json_report() : NULL;
    if (!as_json)
        printf("%-48s", name);
    put_pair(row, "median_ns", medians);
    put_pair(row, "p999_ns", tails);
    put_pair(row, "metadata_bytes", metadata);
    if (as_json) {
        json_put(row, "case", json_text(name));
        json_put(row, "clock_ns", json_real(clock_cost));
        json_print(row, 0);
    } else {
        putchar('\n');
    }
    fflush(stdout);
}

static void compare_blocks(long rounds)
{
    samples filling[2] = {0}, recent[2] = {0}, any[2] = {0};
    for (int round = 0; round < 2 * rounds; round++) {
        int many = round % 2;
        with_live_blocks(many ? 1000000 : 100000, &filling[many], &recent[many], &any[many]);
    }
    print_row("100,000 and 1,000,000 blocks: filling", filling);
    print_row("100,000 and 1,000,000 blocks: replacing recent", recent);
    print_row("100,000 and 1,000,000 blocks: replacing any", any);
}

static void compare(const char *name, void (*with)(size_t, samples *), size_t few, long rounds)
{
    samples pair[2] = {0};
    for (int round = 0; round < 2 * rounds; round++)
        with(round % 2 ? 10 * few : few, &pair[round % 2]);
    print_row(name, pair);
}

static void compare_tasks(const char *name, bool on_threads, long rounds)
{
    samples pair[2] = {0};
    for (int round = 0; round < 2 * rounds; round++) {
        size_t tasks = round % 2 ? 1000 : 100;
        for (size_t done = 0; done < TASKS_PER_ROUND; done += tasks)
            with_tasks(tasks, on_threads, &pair[round % 2]);
    }
    print_row(name, pair);
}

int main(int argc, char **argv)
{
    as_json = argc > 1 && strcmp(argv[1], "--json") == 0;
    argc -= as_json;
    argv += as_json;
    must(dp_device_get(argc > 1 ? argv[1] : "sim:0", &device));
    if (device->kind != DP_DEVICE_GPU)
        must(dp_fail(DEVPOOL_ERROR_INVALID, "%s is not a card", device->name));
    bool simulated = device->runtime == &dp_sim_runtime;
    work = simulated ? &dp_sim_workload : &dp_cuda_workload;
    must(work->select(device->gpu));

    long rounds = argc > 2 ? strtol(argv[2], NULL, 10) : 3;
    if (rounds < 1 || rounds > 100)
        must(dp_fail(DEVPOOL_ERROR_INVALID, "ROUNDS is a number from 1 to 100"));
    if (!as_json)
        printf("%s: %s\n%-48s  %23s  %23s  %23s\n", device->name, device->info.description,
               "Each has: few, many, their ratio", "median ns", "99.9th percentile ns",
               "metadata bytes a block");
    compare_blocks(rounds);
    compare("6,500 and 65,000 gaps that nearly fit", with_near_fits, 6500, rounds);
    compare("10,000 and 100,000 gaps, and two streams", with_two_streams, 10000, rounds);
    compare("5,000 and 50,000 frees under a lowered limit", with_lowered_limit, 5000, rounds);
    compare_tasks("100 and 1,000 short-lived streams", false, rounds);
    compare_tasks("100 and 1,000 short-lived threads", true, rounds);
    return 0;
}
