/* Fails every driver call and every metadata allocation in turn: once, and from then on. */
#include "ctx/runtime/capture.h"
#include "support.h"
#include <string.h>

/* Linked with --wrap=calloc. NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*) */
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);

static struct {
    bool armed, of_metadata, persist;
    devpool_status status;
    uint64_t skip, failed;
} sabotage;

void *__wrap_calloc(size_t count, size_t size)
{
    if (!sabotage.armed || !sabotage.of_metadata || (sabotage.failed && !sabotage.persist))
        return __real_calloc(count, size);
    if (sabotage.skip) {
        sabotage.skip--;
        return __real_calloc(count, size);
    }
    sabotage.failed++;
    return NULL;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

static uint64_t all_calls(void)
{
    return dp_sim_read(0).calls;
}

/* Only the library's own calls are failed, not the test's work between them. */
static uint64_t calls_when_armed;

static void arm(void)
{
    sabotage.armed = true;
    calls_when_armed = all_calls();
    if (!sabotage.of_metadata && (sabotage.persist || !sabotage.failed))
        dp_sim_fail_calls(sabotage.status, sabotage.skip, sabotage.persist);
}

static devpool_status disarm(devpool_status status)
{
    sabotage.armed = false;
    if (!sabotage.of_metadata) {
        sabotage.failed += dp_sim_failed_calls();
        sabotage.skip = dp_excess(sabotage.skip, all_calls() - calls_when_armed);
        dp_sim_fail_calls(DEVPOOL_OK, 0, false);
    }
    EXPECT(status == DEVPOOL_OK || (sabotage.failed && *devpool_last_error()));
    return status;
}

#define SABOTAGED(call) (arm(), disarm(call))

typedef struct block {
    void *ptr;
    size_t size;
} block;

static devpool_pool *pool;
static void *unfreed[32];
static size_t unfreed_count;

static block take(size_t size, devpool_stream stream, devpool_stream writer)
{
    block b = {NULL, size};
    size_t live = stats_of(pool).live_bytes;
    bool served = SABOTAGED(devpool_pool_alloc(pool, size, stream, &b.ptr)) == DEVPOOL_OK;
    EXPECT(served == (b.ptr != NULL) && stats_of(pool).live_bytes == live + (served ? size : 0));
    check_pool(pool);
    if (served)
        OK(work->fill(writer, b.ptr, KIB, (uintptr_t)b.ptr));
    return b;
}

static void give(block b, devpool_stream stream, devpool_stream reader)
{
    if (!b.ptr)
        return;
    OK(work->check(reader, b.ptr, KIB, (uintptr_t)b.ptr));
    if (SABOTAGED(devpool_pool_free(pool, b.ptr, stream)) != DEVPOOL_OK)
        unfreed[unfreed_count++] = b.ptr;
    check_pool(pool);
}

/* Growth, a take, a further use, moves, a host wait, a capture and a trim, under 16 MiB. */
static void scenario(devpool_stream raw, devpool_stream bound)
{
    bool is_bound = SABOTAGED(devpool_pool_bind_stream(pool, bound)) == DEVPOOL_OK;
    SABOTAGED(devpool_pool_grow(pool, 4 * MIB));
    block small = take(KIB, raw, raw), a = take(4 * MIB, raw, raw), b = take(2 * MIB, raw, raw);
    block c = take(4 * MIB, bound, bound), d = take(2 * MIB, bound, bound);
    stall(raw);
    stall(bound);
    if (c.ptr && SABOTAGED(devpool_pool_use(pool, c.ptr, raw)) == DEVPOOL_OK) {
        wait_for(raw, bound);
        OK(work->check(raw, c.ptr, KIB, (uintptr_t)c.ptr));
    }
    give(a, raw, raw);
    give(c, bound, bound);
    give(take(10 * MIB, bound, bound), bound, bound);
    give(take(8 * MIB, NO_STREAM, raw), NO_STREAM, raw);
    give(d, bound, bound);

    void *graph;
    OK(work->capture_begin(raw, DP_CAPTURE_GLOBAL));
    give(take(2 * MIB, raw, raw), raw, raw);
    OK(work->capture_end(raw, &graph));
    OK(work->graph_launch(graph, raw));
    OK(work->graph_destroy(graph));
    give(small, raw, raw);
    give(b, raw, raw);
    if (is_bound)
        SABOTAGED(devpool_pool_unbind_stream(pool, bound));
    SABOTAGED(devpool_pool_trim(pool, 0));
    check_pool(pool);
}

START_TEST(no_failure_leaks_or_breaks_the_pool)
{
    const char *device = _i % 3 == 2 ? "pinned" : gpu;
    devpool_pool_options options = {.struct_size = sizeof options,
                                    .backing = DEVPOOL_BACKING_PAGES + _i % 3 % 2};
    int kind = _i / 6;
    uint64_t skip = 0;
    devpool_stream raw = new_stream(), bound = new_stream();
    OK(devpool_limit_set(device, 16 * MIB));
    do {
        sabotage.of_metadata = kind == 2;
        sabotage.status = kind ? DEVPOOL_ERROR_OUT_OF_MEMORY : DEVPOOL_ERROR_DRIVER;
        sabotage.persist = _i / 3 % 2;
        sabotage.skip = skip++;
        sabotage.failed = 0;
        if (SABOTAGED(devpool_pool_create(device, &options, &pool)) != DEVPOOL_OK)
            continue;
        scenario(raw, bound);
        expect_no_faults();
        while (unfreed_count)
            OK(devpool_pool_free(pool, unfreed[--unfreed_count], NO_STREAM));
        OK(devpool_pool_free(pool, alloc(pool, 16 * MIB, raw), raw));
        if (SABOTAGED(devpool_pool_destroy(pool)) != DEVPOOL_OK)
            finish(pool, device);
        OK(dp_gpu_fence_all(runtime, 0, NULL)); /* retries the clean-up after captures */
        expect_no_faults();
        ck_assert_uint_eq(limit_of(device).held_bytes, 0);
        ck_assert_msg(dp_sim_read(0).used_bytes == 0 && dp_sim_read(0).objects == 2,
                      "%ld objects are left after failing call %llu", dp_sim_read(0).objects,
                      (unsigned long long)skip);
    } while (sabotage.failed);
    ck_assert_uint_gt(skip, 15);
}

static void expect_contents(const block *blocks, size_t count)
{
    for (const block *b = blocks; b < blocks + count; b++)
        if (b->ptr)
            OK(work->check(NULL, b->ptr, b->size, (uintptr_t)b->ptr));
    expect_no_faults();
}

/* A failed move leaves everything where it was, unless the driver also refuses to undo it. */
static bool moved(devpool_status status, devpool_pool_stats before, const block *blocks,
                  size_t count)
{
    check_pool(pool);
    if (status == DEVPOOL_OK)
        return true;
    if (strstr(devpool_last_error(), "Nothing has moved"))
        EXPECT(stats_of(pool).asleep_bytes == before.asleep_bytes);
    else
        EXPECT(sabotage.persist && strstr(devpool_last_error(), "No byte is lost"));
    if (sabotage.persist || before.asleep_bytes) {
        OK(devpool_limit_set(gpu, 0));
        OK(devpool_pool_wake(pool));
    }
    expect_contents(blocks, count);
    return false;
}

static void move_about(block *blocks, size_t count)
{
#define MOVED(call) (before = stats_of(pool), moved(SABOTAGED(call), before, blocks, count))
    devpool_pool_stats before;
    for (size_t i = 0; i < count; i++) {
        blocks[i] = take(i % 2 ? 7 * MIB : 64 * KIB, NULL, NULL);
        if (blocks[i].ptr)
            OK(work->fill(NULL, blocks[i].ptr, blocks[i].size, (uintptr_t)blocks[i].ptr));
    }
    OK(devpool_limit_set(gpu, 0));
    if (MOVED(devpool_pool_sleep(pool, 0)))
        MOVED(devpool_pool_wake(pool));
    if (MOVED(devpool_pool_offload(pool)))
        MOVED(devpool_pool_wake(pool));
    expect_contents(blocks, count);
    OK(devpool_pool_wake(pool));
    MOVED(devpool_pool_sleep(pool, DEVPOOL_SLEEP_DISCARD));
}

START_TEST(no_failure_of_a_move_loses_a_byte)
{
    uint64_t skip = 0;
    block blocks[6];
    setenv("DEVPOOL_LOG", "error", 1);
    OK(devpool_overflow_set(16 * MIB, NULL));
    do {
        sabotage.of_metadata = _i / 2 == 2;
        sabotage.status = _i / 2 ? DEVPOOL_ERROR_OUT_OF_MEMORY : DEVPOOL_ERROR_DRIVER;
        sabotage.persist = _i % 2;
        sabotage.skip = skip++;
        sabotage.failed = 0;
        pool = gpu_pool(16 * MIB);
        move_about(blocks, COUNT(blocks));
        for (size_t i = 0; i < COUNT(blocks); i++)
            OK(devpool_pool_free(pool, blocks[i].ptr, NO_STREAM));
        finish(pool, gpu);
        expect_no_faults();
        EXPECT(!limit_of("host").held_bytes && !dp_sim_read(0).used_bytes);
        ck_assert_msg(!dp_sim_read(0).objects, "%ld objects are left after failing call %llu",
                      dp_sim_read(0).objects, (unsigned long long)skip);
    } while (sabotage.failed);
    ck_assert_uint_gt(skip, 15);
}

int main(void)
{
    const test_case cases[] = {{no_failure_leaks_or_breaks_the_pool, SIM_ONLY, 18},
                               {no_failure_of_a_move_loses_a_byte, SIM_ONLY, 6}};
    return run_tests("faults", cases, COUNT(cases));
}
