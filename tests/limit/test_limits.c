/* Limits, the pressure steps, and the policies. */
#include "support.h"

START_TEST(variables_set_the_limits)
{
    setenv("DEVPOOL_SIM_MEMORY", "16G, 8G", 1);
    setenv("DEVPOOL_SIM_CARDS", "4", 1);
    setenv("DEVPOOL_GPU_LIMIT", "50%", 1);
    setenv("DEVPOOL_GPU2_LIMIT", "0.5g", 1);
    setenv("DEVPOOL_GPU3_LIMIT", "none", 1);
    setenv("DEVPOOL_GPU_TOTAL_LIMIT", "25%", 1);
    setenv("DEVPOOL_HOST_LIMIT", "8 MiB", 1);
    setenv("DEVPOOL_PINNED_LIMIT", "4194304", 1);
    EXPECT(limit_of("sim:0").limit_bytes == 8 * GIB && limit_of("sim:1").limit_bytes == 4 * GIB);
    EXPECT(limit_of("sim:2").limit_bytes == GIB / 2 && limit_of("sim:3").limit_bytes == 0);
    EXPECT(limit_of("sim:all").limit_bytes == 10 * GIB);

    devpool_pool *first, *last, *cpu;
    void *ptr;
    OK(devpool_default_pool("sim:0", &first));
    OK(devpool_default_pool("sim:3", &last));
    OK(devpool_default_pool("cpu", &cpu));
    alloc(first, 7 * GIB, NULL);
    FAILS(devpool_pool_alloc(first, 2 * GIB, NULL, &ptr), OUT_OF_MEMORY, "DEVPOOL_GPU_LIMIT");
    FAILS(devpool_pool_alloc(last, 4 * GIB, NULL, &ptr), OUT_OF_MEMORY, "DEVPOOL_GPU_TOTAL_LIMIT");
    alloc(last, 3 * GIB, NULL);
    FAILS(devpool_malloc_host(&ptr, 5 * MIB), OUT_OF_MEMORY, "DEVPOOL_PINNED_LIMIT");
    OK(devpool_malloc_host(&ptr, 4 * MIB));
    FAILS(devpool_pool_alloc(cpu, 5 * MIB, NULL, &ptr), OUT_OF_MEMORY, "DEVPOOL_HOST_LIMIT");
    alloc(cpu, 4 * MIB, NULL);
}

/* cupy/cupy#7678 */
START_TEST(a_cached_block_makes_way_for_a_larger_one)
{
    devpool_pool *pool = gpu_pool(GIB);
    void *ptr;
    OK(devpool_pool_free(pool, alloc(pool, 512 * MIB, NULL), NULL));
    OK(devpool_pool_free(pool, alloc(pool, 768 * MIB, NULL), NULL));
    FAILS(devpool_pool_alloc(pool, 2 * GIB, NULL, &ptr), OUT_OF_MEMORY, "768 MiB cached");
    OK(devpool_pool_reset_peaks(pool));
    OK(devpool_pool_free(pool, alloc(pool, 10 * MIB, NULL), NULL));
    EXPECT(stats_of(pool).peak_live_bytes == 10 * MIB && stats_of(pool).failures == 1);
    ck_assert_uint_le(limit_of(gpu).peak_held_bytes, GIB);
    finish(pool, gpu);
}

/* The other pool's memory is short under a limit, or on the card itself.
 * pytorch/pytorch#159674 */
START_TEST(another_pool_gives_up_its_cache)
{
    if (_i)
        setenv("DEVPOOL_SIM_MEMORY", "800M", 1);
    devpool_pool *other = gpu_pool(_i ? 0 : 800 * MIB), *pool = gpu_pool(_i ? 0 : 800 * MIB);
    devpool_stream stream = new_stream();
    void *ptr = alloc(other, 600 * MIB, stream);
    stall(stream);
    OK(work->fill(stream, ptr, 600 * MIB, 1));
    OK(devpool_pool_free(other, ptr, stream));
    OK(devpool_pool_free(pool, alloc(pool, 700 * MIB, NULL), NULL));
    expect_no_faults();
    OK(devpool_pool_destroy(other));
    finish(pool, gpu);
}

START_TEST(a_lowered_limit_trims_and_live_blocks_stay)
{
    devpool_pool *pool = gpu_pool(0);
    void *a = alloc(pool, 100 * MIB, NULL), *b = alloc(pool, 100 * MIB, NULL), *ptr;
    OK(devpool_pool_free(pool, alloc(pool, 300 * MIB, NULL), NULL));
    OK(work->fill(NULL, b, 100 * MIB, 5));
    OK(devpool_limit_set(gpu, 150 * MIB));
    ck_assert_uint_eq(limit_of(gpu).held_bytes, 200 * MIB);
    FAILS(devpool_pool_alloc(pool, MIB, NULL, &ptr), OUT_OF_MEMORY, "devpool_limit_set");
    OK(devpool_pool_free(pool, a, NULL));
    FAILS(devpool_pool_alloc(pool, 100 * MIB, NULL, &ptr), OUT_OF_MEMORY, NULL);
    OK(devpool_pool_free(pool, alloc(pool, 50 * MIB, NULL), NULL));
    ck_assert_uint_le(limit_of(gpu).held_bytes, 150 * MIB);
    OK(work->check(NULL, b, 100 * MIB, 5));
    OK(devpool_pool_free(pool, b, NULL));
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(memory_from_elsewhere_is_charged)
{
    devpool_pool *pool = gpu_pool(100 * MIB);
    void *ptr;
    OK(devpool_pool_free(pool, alloc(pool, 80 * MIB, NULL), NULL));
    FAILS(devpool_limit_charge(gpu, 101 * MIB), OUT_OF_MEMORY, "limit of 100 MiB");
    ck_assert_uint_eq(limit_of(gpu).held_bytes, 80 * MIB);
    OK(devpool_limit_charge(gpu, 60 * MIB));
    EXPECT(limit_of(gpu).charged_bytes == 60 * MIB && limit_of("sim:all").held_bytes >= 60 * MIB);
    FAILS(devpool_pool_alloc(pool, 42 * MIB, NULL, &ptr), OUT_OF_MEMORY, NULL);
    FAILS(devpool_limit_release(gpu, 61 * MIB), INVALID, "was charged");
    OK(devpool_limit_release(gpu, 60 * MIB));
    OK(devpool_pool_free(pool, alloc(pool, 100 * MIB, NULL), NULL));
    finish(pool, gpu);
}

typedef struct hoard {
    devpool_pool *pool;
    void *blocks[4];
    int count, calls;
} hoard;

static size_t give_one(void *arg, const char *scope, size_t bytes)
{
    hoard *h = arg;
    void *ptr;
    h->calls++;
    EXPECT(!strcmp(scope, gpu) && bytes > 0);
    FAILS(devpool_pool_alloc(h->pool, 64 * MIB, NULL, &ptr), OUT_OF_MEMORY, NULL);
    FAILS(devpool_reclaimer_remove(give_one, h), BUSY, NULL);
    if (h->count == 1)
        return 0;
    OK(devpool_pool_free(h->pool, h->blocks[--h->count], NULL));
    return 16 * MIB;
}

START_TEST(reclaimers_are_called_last_and_do_not_recurse)
{
    hoard h = {.pool = gpu_pool(64 * MIB)};
    void *ptr;
    OK(devpool_reclaimer_add(give_one, &h));
    for (; h.count < 4; h.count++)
        h.blocks[h.count] = alloc(h.pool, 16 * MIB, NULL);
    EXPECT(h.calls == 0);
    OK(devpool_pool_free(h.pool, alloc(h.pool, 32 * MIB, NULL), NULL));
    EXPECT(h.calls == 2 && h.count == 2);
    FAILS(devpool_pool_alloc(h.pool, 50 * MIB, NULL, &ptr), OUT_OF_MEMORY, "asked for 50 MiB");
    EXPECT(h.calls == 4);
    OK(devpool_reclaimer_remove(give_one, &h));
    FAILS(devpool_reclaimer_remove(give_one, &h), INVALID, NULL);
}

static const struct {
    const char *policy;
    size_t asked, usable;
} roundings[] = {{"page", 1, 4 * KIB},          {"page", 4097, 8 * KIB},
                 {"page", 5 * MIB, 6 * MIB},    {"Power2", 4097, 8 * KIB},
                 {"power2", 9 * MIB, 16 * MIB}, {"power2", 33 * MIB, 48 * MIB}};

START_TEST(whole_allocations_are_rounded_and_reused_only_whole)
{
    setenv("DEVPOOL_GPU_POLICY", roundings[_i].policy, 1);
    devpool_pool *pool = gpu_pool(0);
    size_t usable;
    void *ptr = alloc(pool, roundings[_i].asked, NULL);
    OK(devpool_pool_find(pool, ptr, NULL, &usable));
    ck_assert_uint_eq(usable, roundings[_i].usable);
    OK(devpool_pool_free(pool, ptr, NULL));
    if (usable > 4 * KIB)
        EXPECT(alloc(pool, usable / 2, NULL) != ptr);
    EXPECT(alloc(pool, usable, NULL) == ptr);
}

START_TEST(an_unpooled_pool_caches_nothing)
{
    devpool_pool *pool = new_pool(gpu, (devpool_pool_options){.policy = DEVPOOL_POLICY_UNPOOLED});
    devpool_stream streams[] = {NULL, NO_STREAM, new_stream()};
    for (int i = 0; i < 600; i++) {
        OK(devpool_pool_free(pool, alloc(pool, 1000, streams[i % 3]), streams[i % 3]));
        EXPECT(stats_of(pool).reserved_bytes == 0);
    }
    finish(pool, gpu);
}

START_TEST(the_cache_is_dropped_before_the_reserve_is_touched)
{
    setenv("DEVPOOL_SIM_MEMORY", "1000M", 1);
    setenv("DEVPOOL_GPU_POLICY", "page", 1);
    setenv("DEVPOOL_GPU_RESERVE", "20%", 1);
    devpool_pool *pool = gpu_pool(0);
    OK(devpool_pool_free(pool, alloc(pool, 400 * MIB, NULL), NULL));
    OK(devpool_pool_free(pool, alloc(pool, 300 * MIB, NULL), NULL));
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 700 * MIB);
    OK(devpool_pool_free(pool, alloc(pool, 200 * MIB, NULL), NULL));
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 200 * MIB);
    OK(devpool_pool_free(pool, alloc(pool, 900 * MIB, NULL), NULL)); /* it is no cap */
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {variables_set_the_limits, SIM_ONLY, 0},
        {a_cached_block_makes_way_for_a_larger_one, ANYWHERE, 0},
        {another_pool_gives_up_its_cache, ANYWHERE, 2},
        {a_lowered_limit_trims_and_live_blocks_stay, ANYWHERE, 0},
        {memory_from_elsewhere_is_charged, SIM_ONLY, 0},
        {reclaimers_are_called_last_and_do_not_recurse, SIM_ONLY, 0},
        {whole_allocations_are_rounded_and_reused_only_whole, SIM_ONLY, COUNT(roundings)},
        {an_unpooled_pool_caches_nothing, SIM_ONLY, 0},
        {the_cache_is_dropped_before_the_reserve_is_touched, SIM_ONLY, 0},
    };
    return run_tests("limits", cases, COUNT(cases));
}
