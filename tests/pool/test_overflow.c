/* Blocks that get pages in host memory because the GPU has no room. */
#include "core/lock.h"
#include "support.h"
#include <string.h>

static devpool_pool *pool;
static _Atomic int warnings, lasting_warnings;

static void count_warning(void *arg, devpool_log_level level, const char *message)
{
    (void)arg, (void)level;
    warnings += strstr(message, "overflow into host memory") != NULL;
    lasting_warnings += strstr(message, "devpool_wake") != NULL;
}

static void start(size_t limit, const char *overflow)
{
    setenv("DEVPOOL_OVERFLOW", overflow, 1);
    OK(work->select(0));
    OK(devpool_limit_set(gpu, limit));
    OK(devpool_default_pool(gpu, &pool));
    devpool_set_log_hook(count_warning, NULL);
}

static char *filled(size_t size)
{
    char *ptr = alloc(pool, size, NULL);
    OK(work->fill(NULL, ptr, size, (uintptr_t)ptr));
    return ptr;
}

static void drop(char *ptr, size_t size)
{
    OK(work->check(NULL, ptr, size, (uintptr_t)ptr));
    OK(devpool_pool_free(pool, ptr, NULL));
    check_pool(pool);
}

static void refused(size_t size, devpool_stream stream, const char *words)
{
    void *ptr;
    FAILS(devpool_pool_alloc(pool, size, stream, &ptr), OUT_OF_MEMORY, words);
    check_pool(pool);
}

START_TEST(only_what_does_not_fit_goes_to_the_host_and_soon_comes_off_it)
{
    start(64 * MIB, "48 MiB");
    if (_i)
        OK(devpool_pool_confine(pool));
    drop(filled(64 * MIB), 64 * MIB);
    EXPECT(!warnings && !limit_of("host").peak_held_bytes);
    char *lasting = filled(10 * MIB);
    for (int round = 0; round < 3; round++) {
        char *large = filled(90 * MIB), *small = filled(100), *next = filled(100);
        EXPECT(stats_of(pool).overflow_bytes == 38 * MIB &&
               stats_of(pool).reserved_bytes == 64 * MIB);
        refused(12 * MIB, NULL, "Overflow, with 38 MiB of 48 MiB used, has too little left");
        drop(large, 90 * MIB), drop(small, 100), drop(next, 100);
    }
    EXPECT(warnings == 1 && limit_of("pinned").peak_held_bytes == 38 * MIB);
    char *after = filled(50 * MIB);
    EXPECT(on_gpu || (!dp_sim_is_on_host(after) && !dp_sim_is_on_host(after + 50 * MIB - 1)));
    for (int tries = 0; tries < 600 && limit_of("host").held_bytes; tries++)
        dp_sleep_us(50000);
    EXPECT(!limit_of("host").held_bytes && stats_of(pool).peak_overflow_bytes == 38 * MIB);
    drop(after, 50 * MIB), drop(lasting, 10 * MIB);
    expect_no_faults();
}

START_TEST(it_is_off_by_default_and_a_call_sets_it)
{
    size_t previous;
    start(16 * MIB, "");
    refused(18 * MIB, NULL, "limit of 16 MiB");
    OK(devpool_overflow_set(8 * MIB, &previous));
    EXPECT(!previous);
    drop(filled(18 * MIB), 18 * MIB);
    devpool_overflow_hide(true);
    refused(18 * MIB, NULL, "limit of 16 MiB");
    devpool_overflow_hide(false);
    OK(devpool_overflow_set(0, &previous));
    EXPECT(previous == 8 * MIB);
    refused(18 * MIB, NULL, "limit of 16 MiB");
    OK(devpool_pool_trim(pool, 0));
    EXPECT(!limit_of("host").held_bytes);
}

START_TEST(a_full_card_overflows_as_a_limit_does)
{
    void *whole;
    setenv("DEVPOOL_SIM_MEMORY", "32M", 1);
    start(0, "1G");
    char *ptr = filled(100 * MIB);
    OK(devpool_pool_alloc_whole(pool, 8 * MIB, &whole));
    EXPECT(dp_sim_read(0).used_bytes == 32 * MIB && dp_sim_read(0).host_page_bytes == 76 * MIB);
    drop(ptr, 100 * MIB);
    expect_no_faults();
}

START_TEST(the_host_limit_holds)
{
    start(16 * MIB, "1G");
    OK(devpool_limit_set("host", 8 * MIB));
    refused(26 * MIB, NULL, "refused by the host");
    drop(filled(24 * MIB), 24 * MIB);
    EXPECT(limit_of("host").peak_held_bytes == 8 * MIB);
    expect_no_faults();
}

START_TEST(captures_and_the_free_memory_do_not_see_it)
{
    size_t free_bytes, total_bytes;
    void *graph;
    start(16 * MIB, "1G");
    devpool_stream stream = new_stream();
    OK(devpool_mem_get_info(&free_bytes, &total_bytes));
    EXPECT(free_bytes == 16 * MIB && total_bytes == 16 * MIB);
    char *ptr = filled(17 * MIB);
    OK(devpool_mem_get_info(&free_bytes, &total_bytes));
    EXPECT(!free_bytes);
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    refused(MIB, stream, "limit of 16 MiB");
    OK(work->capture_end(stream, &graph));
    OK(work->graph_destroy(graph));
    drop(ptr, 17 * MIB);
    expect_no_faults();
}

static size_t give_block(void *arg, const char *scope, size_t bytes)
{
    (void)scope, (void)bytes;
    void *ptr = *(void **)arg;
    *(void **)arg = NULL;
    OK(devpool_pool_free(pool, ptr, NULL));
    return ptr != NULL;
}

START_TEST(it_comes_after_the_reclaimers)
{
    start(16 * MIB, "1G");
    void *cached = filled(16 * MIB);
    OK(devpool_reclaimer_add(give_block, &cached));
    filled(16 * MIB);
    EXPECT(!cached && !stats_of(pool).peak_overflow_bytes);
}

START_TEST(lasting_blocks_stay_with_a_warning_until_a_wake)
{
    start(16 * MIB, "1G");
    char *spike = filled(14 * MIB), *caught = filled(8 * MIB), *small = filled(64);
    FAILS(devpool_wake(NULL), OUT_OF_MEMORY, "for lack of 8 MiB");
    drop(spike, 14 * MIB);
    for (int tries = 0; tries < 600 && !lasting_warnings; tries++)
        dp_sleep_us(50000);
    EXPECT(lasting_warnings == 1 && stats_of(pool).overflow_bytes == 8 * MIB);
    OK(devpool_wake(NULL));
    EXPECT(!limit_of("host").held_bytes && stats_of(pool).reserved_bytes <= 16 * MIB);
    drop(caught, 8 * MIB), drop(small, 64);
    expect_no_faults();
}

static void *use_scratch(void *stream)
{
    OK(work->select(0));
    for (int round = 0; round < 40; round++) {
        char *ptr = alloc(pool, 4 * MIB, stream);
        OK(work->fill(stream, ptr, 4 * MIB, (uintptr_t)stream));
        OK(work->check(stream, ptr, 4 * MIB, (uintptr_t)stream));
        OK(devpool_pool_free(pool, ptr, stream));
        dp_sleep_us(round % 4 * 500);
    }
    return NULL;
}

START_TEST(threads_overflow_together)
{
    pthread_t threads[4];
    start(72 * MIB, "1G");
    char *small = filled(8), *large = filled(96 * MIB);
    for (size_t i = 0; i < COUNT(threads); i++)
        EXPECT(!pthread_create(&threads[i], NULL, use_scratch, new_stream()));
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    drop(small, 8), drop(large, 96 * MIB);
    expect_no_faults();
}

int main(void)
{
    const test_case cases[] = {
        {only_what_does_not_fit_goes_to_the_host_and_soon_comes_off_it, ANYWHERE, 2},
        {it_is_off_by_default_and_a_call_sets_it, ANYWHERE, 0},
        {a_full_card_overflows_as_a_limit_does, SIM_ONLY, 0},
        {the_host_limit_holds, ANYWHERE, 0},
        {captures_and_the_free_memory_do_not_see_it, ANYWHERE, 0},
        {threads_overflow_together, ANYWHERE, 0},
        {it_comes_after_the_reclaimers, SIM_ONLY, 0},
        {lasting_blocks_stay_with_a_warning_until_a_wake, SIM_ONLY, 0},
    };
    return run_tests("overflow", cases, COUNT(cases));
}
