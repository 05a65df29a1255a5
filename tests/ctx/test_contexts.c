/* One suite over every context. */
#include "ctx/device/device.h"
#include "support.h"
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

static devpool_status plain_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    (void)state;
    *free_bytes = *total_bytes = GIB;
    return DEVPOOL_OK;
}

/* A backend that takes more than it is asked for, and keeps its own total in `state`. */
static size_t coarse_footprint(void *state, size_t size)
{
    (void)state;
    return dp_round_up(size, 64 * KIB);
}

static devpool_status plain_allocate(void *state, size_t size, void **ptr)
{
    *(_Atomic size_t *)state += coarse_footprint(state, size);
    *ptr = aligned_alloc(128, size);
    return *ptr ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY;
}

static devpool_status plain_free(void *state, void *ptr, size_t size)
{
    *(_Atomic size_t *)state -= coarse_footprint(state, size);
    free(ptr);
    return DEVPOOL_OK;
}

static _Atomic size_t backend_total;
static const devpool_context plain = {.struct_size = sizeof plain,
                                      .flags = DEVPOOL_CONTEXT_HOST,
                                      .alignment = 128,
                                      .memory_info = plain_info,
                                      .allocate = plain_allocate,
                                      .free = plain_free,
                                      .footprint = coarse_footprint};

static const struct {
    const char *device; /* NULL for the card */
    devpool_backing backing;
    size_t alignment;
} setups[] = {{NULL, DEVPOOL_BACKING_PAGES, 256},
              {NULL, DEVPOOL_BACKING_SEGMENTS, 256},
              {"pinned", 0, 256},
              {"cpu", 0, 64},
              {"mine", 0, 128}};
#define ON_GPUS 3 /* the setups that use the card come first */

static const char *device;

static devpool_pool *set_up(int i, devpool_policy policy)
{
    if (!device) {
        OK(work->select(0));
        OK(devpool_context_register("mine", &plain, (void *)&backend_total));
    }
    device = setups[i].device ? setups[i].device : gpu;
    return new_pool(device, (devpool_pool_options){.backing = setups[i].backing, .policy = policy});
}

static void blocks_keep_their_bytes(int i, devpool_policy policy)
{
    devpool_pool *pool = set_up(i, policy);
    devpool_stream stream = i < ON_GPUS ? new_stream() : NULL;
    char *blocks[24];
    uint64_t seed = 7;
    for (int round = 0; round < 3; round++) {
        size_t sizes[COUNT(blocks)];
        for (size_t b = 0; b < COUNT(blocks); b++) {
            size_t alignment = b % 3 ? 1 : (size_t)1 << random_below(&seed, 22);
            sizes[b] = 1 + random_below(&seed, 1u << random_below(&seed, 23));
            OK(devpool_pool_alloc_aligned(pool, sizes[b], alignment, stream, (void **)&blocks[b]));
            EXPECT((uintptr_t)blocks[b] % dp_max(alignment, setups[i].alignment) == 0);
            if (stream)
                OK(work->fill(stream, blocks[b], sizes[b], b * 0x0101010101010101u));
            else
                memset(blocks[b], (int)b, sizes[b]);
        }
        check_pool(pool);
        for (size_t b = 0; b < COUNT(blocks); b++) {
            void *start;
            size_t usable;
            OK(devpool_pool_find(pool, blocks[b] + sizes[b] - 1, &start, &usable));
            EXPECT(start == blocks[b] && usable >= sizes[b]);
            if (stream)
                OK(work->check(stream, blocks[b], sizes[b], b * 0x0101010101010101u));
            else
                EXPECT(blocks[b][0] == (char)b && !memcmp(blocks[b], blocks[b] + 1, sizes[b] - 1));
            OK(devpool_pool_free(pool, blocks[b], stream));
        }
    }
    expect_no_faults();
    finish(pool, device);
}

START_TEST(blocks_keep_their_bytes_under_every_policy)
{
    for (devpool_policy policy = DEVPOOL_POLICY_SPLIT; policy <= DEVPOOL_POLICY_UNPOOLED; policy++)
        blocks_keep_their_bytes(_i, policy);
}

/* rapidsai/rmm#1156 */
START_TEST(bad_use_is_an_error_and_changes_nothing)
{
    static const size_t huge[] = {SIZE_MAX, SIZE_MAX - 3, (size_t)1 << 63, SIZE_MAX - MIB};
    for (devpool_policy policy = DEVPOOL_POLICY_SPLIT; policy <= DEVPOOL_POLICY_UNPOOLED;
         policy++) {
        devpool_pool *pool = set_up(_i, policy);
        char *small = alloc(pool, 1000, NULL), *large = alloc(pool, 5 * MIB, NULL);
        char *gone = alloc(pool, 1000, NULL);
        void *ptr = &ptr;
        OK(devpool_pool_free(pool, gone, NULL));
        devpool_pool_stats before = stats_of(pool);

        FAILS(devpool_pool_free(pool, gone, NULL), BAD_POINTER, "freed");
        FAILS(devpool_pool_free(pool, gone, NO_STREAM), BAD_POINTER, "freed");
        FAILS(devpool_pool_free(pool, &ptr, NULL), BAD_POINTER, "not from this");
        FAILS(devpool_pool_free(pool, small + 512, NULL), BAD_POINTER, "interior");
        FAILS(devpool_pool_free(pool, large + 256, NULL), BAD_POINTER, "interior");
        FAILS(devpool_pool_use(pool, gone, NULL), BAD_POINTER, "freed");
        FAILS(devpool_pool_find(pool, gone, NULL, NULL), BAD_POINTER, "freed");
        FAILS(devpool_pool_alloc(pool, 1, NULL, NULL), INVALID, "NULL");
        FAILS(devpool_pool_alloc(NULL, 1, NULL, &ptr), INVALID, "NULL");
        FAILS(devpool_pool_alloc_aligned(pool, 1, 48, NULL, &ptr), INVALID, "power of two");
        FAILS(devpool_pool_destroy(pool), BUSY, "2 live blocks");
        for (size_t i = 0; i < COUNT(huge); i++) {
            FAILS(devpool_pool_alloc(pool, huge[i], NULL, &ptr), OUT_OF_MEMORY, "asked for");
            FAILS(devpool_pool_alloc_aligned(pool, huge[i], MIB, NULL, &ptr), OUT_OF_MEMORY, NULL);
        }
        EXPECT(ptr == &ptr);
        devpool_pool_stats after = stats_of(pool);
        EXPECT(after.live_bytes == before.live_bytes && after.allocations == before.allocations &&
               after.reserved_bytes == before.reserved_bytes);

        OK(devpool_pool_alloc(pool, 0, NULL, &ptr));
        EXPECT(ptr == NULL);
        OK(devpool_pool_free(pool, NULL, NULL));
        OK(devpool_pool_free(pool, small, NULL));
        OK(devpool_pool_free(pool, large, NO_STREAM));
        finish(pool, device);
    }
}

/* rapidsai/rmm#1957, rapidsai/rmm#1664 */
START_TEST(a_limit_can_be_met_exactly_and_cached_memory_makes_way)
{
    devpool_pool *pool = set_up(_i, DEVPOOL_POLICY_SPLIT);
    void *blocks[8], *ptr;
    OK(devpool_limit_set(device, 64 * MIB));
    OK(devpool_pool_grow(pool, 2 * MIB));
    for (int i = 0; i < 8; i++)
        blocks[i] = alloc(pool, 8 * MIB, NULL);
    FAILS(devpool_pool_alloc(pool, 8 * MIB, NULL, &ptr), OUT_OF_MEMORY, "limit of 64 MiB");
    FAILS(devpool_pool_alloc(pool, 1, NULL, &ptr), OUT_OF_MEMORY, "64 MiB live in 8 blocks");
    for (int i = 0; i < 8; i += 2)
        OK(devpool_pool_free(pool, blocks[i], NULL));
    OK(devpool_pool_free(pool, alloc(pool, 32 * MIB, NULL), NULL));
    OK(devpool_pool_free(pool, alloc(pool, 100, NO_STREAM), NULL));
    for (int i = 1; i < 8; i += 2)
        OK(devpool_pool_free(pool, blocks[i], NULL));
    OK(devpool_pool_free(pool, alloc(pool, 64 * MIB, NULL), NULL));
    ck_assert_uint_eq(limit_of(device).peak_held_bytes, 64 * MIB);
    finish(pool, device);
}

START_TEST(statistics_growth_and_trim)
{
    devpool_pool *pool = set_up(_i, DEVPOOL_POLICY_SPLIT);
    OK(devpool_pool_grow(pool, 32 * MIB));
    devpool_pool_stats grown = stats_of(pool);
    EXPECT(grown.reserved_bytes == 32 * MIB && grown.largest_free_bytes == 32 * MIB);
    EXPECT(grown.bucket_free_ranges[25] == 1 && grown.driver_calls > 0 && !grown.pageable);

    void *a = alloc(pool, 10 * MIB, NULL), *b = alloc(pool, 12 * MIB + 1, NULL);
    EXPECT(stats_of(pool).driver_calls == grown.driver_calls);
    void *c = alloc(pool, 100, NULL);
    OK(devpool_pool_free(pool, b, NULL));
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.live_bytes == 10 * MIB + 100 && s.peak_live_bytes == 22 * MIB + 101);
    EXPECT(s.allocations == 3 && s.hits == 2 && s.hit_rate > 0.66 && s.hit_rate < 0.67);
    EXPECT(s.bucket_allocations[23] == 2 && s.bucket_live_blocks[23] == 1 &&
           s.bucket_live_bytes[6] == 100 && s.live_blocks == 2);
    devpool_pool_stats few = {.struct_size = offsetof(devpool_pool_stats, free_bytes)};
    OK(devpool_pool_get_stats(pool, &few));
    EXPECT(few.live_bytes == s.live_bytes && few.reserved_bytes == 34 * MIB && !few.free_bytes);
    few.struct_size += sizeof few.free_bytes;
    OK(devpool_pool_get_stats(pool, &few));
    EXPECT(few.free_bytes && few.free_bytes == s.free_bytes);
    OK(devpool_pool_reset_peaks(pool));
    EXPECT(stats_of(pool).peak_live_bytes == s.live_bytes);

    OK(devpool_pool_free(pool, a, NULL));
    OK(devpool_pool_trim(pool, GIB));
    EXPECT(stats_of(pool).reserved_bytes == 34 * MIB);
    OK(devpool_pool_trim(pool, 0));
    EXPECT(stats_of(pool).reserved_bytes == 2 * MIB);
    OK(devpool_pool_free(pool, c, NULL));
    finish(pool, device);
}

typedef struct racer {
    devpool_pool *pool;
    uint64_t seed;
    bool has_streams;
    int served;
} racer;

static void *race(void *arg)
{
    racer *r = arg;
    void *held[4] = {0};
    OK(work->select(0));
    devpool_stream stream = r->has_streams ? new_stream() : NULL;
    for (int step = 0; step < 300; step++) {
        void **slot = &held[random_below(&r->seed, COUNT(held))];
        size_t size = 8 + random_below(&r->seed, step % 2 ? 4 * MIB : 4 * KIB);
        uint64_t mark = (uintptr_t)slot;
        if (*slot && stream)
            OK(work->check(stream, *slot, 8, mark));
        else if (*slot)
            EXPECT(*(uint64_t *)*slot == mark);
        OK(devpool_pool_free(r->pool, *slot, stream));
        *slot = NULL;
        devpool_status status = devpool_pool_alloc(r->pool, size, stream, slot);
        EXPECT(status == DEVPOOL_OK || status == DEVPOOL_ERROR_OUT_OF_MEMORY);
        r->served += status == DEVPOOL_OK;
        if (*slot && stream)
            OK(work->fill(stream, *slot, 8, mark));
        else if (*slot)
            *(uint64_t *)*slot = mark;
    }
    for (size_t i = 0; i < COUNT(held); i++)
        OK(devpool_pool_free(r->pool, held[i], stream));
    return NULL;
}

START_TEST(sixteen_threads_never_pass_the_limit)
{
    devpool_pool *pools[] = {set_up(_i, DEVPOOL_POLICY_SPLIT), set_up(_i, DEVPOOL_POLICY_SPLIT)};
    pthread_t threads[16];
    racer racers[16];
    OK(devpool_limit_set(device, 48 * MIB));
    for (int t = 0; t < 16; t++) {
        racers[t] = (racer){pools[t % 4 == 0], (uint64_t)t, _i < ON_GPUS, 0};
        EXPECT(!pthread_create(&threads[t], NULL, race, &racers[t]));
    }
    for (int t = 0; t < 16; t++)
        EXPECT(!pthread_join(threads[t], NULL) && racers[t].served > 0);
    expect_no_faults();
    ck_assert_uint_le(limit_of(device).peak_held_bytes, 48 * MIB);
    if (!on_gpu)
        ck_assert_uint_le(dp_sim_read(0).peak_used_bytes, 48 * MIB);
    OK(devpool_pool_destroy(pools[1]));
    finish(pools[0], device);
}

/* NVIDIA/cudf#10395 */
START_TEST(a_backend_that_rounds_up_stays_within_the_limit)
{
    devpool_pool *pool = set_up(COUNT(setups) - 1, DEVPOOL_POLICY_SPLIT + _i);
    void *ptr;
    int count = 0;
    OK(devpool_limit_set("host", 1000 * KIB));
    while (devpool_pool_alloc(pool, 1000, NULL, &ptr) == DEVPOOL_OK)
        count++;
    ck_assert_int_ge(count, 15);
    ck_assert_uint_le(backend_total, 1000 * KIB);
    ck_assert_uint_eq(backend_total, limit_of("host").held_bytes);
}

START_TEST(contexts_are_checked_and_listed)
{
    devpool_context context = plain;
    devpool_device_info info = {.struct_size = sizeof info};
    devpool_pool *pool;
    FAILS(devpool_context_register("gpu:7", &context, NULL), INVALID, "built in");
    FAILS(devpool_context_register("My Card", &context, NULL), INVALID, "lower-case");
    context.alignment = 48;
    FAILS(devpool_context_register("mine", &context, NULL), INVALID, "alignment");
    context = plain;
    context.page_size = MIB;
    FAILS(devpool_context_register("mine", &context, NULL), INVALID, "members for pages");
    FAILS(devpool_pool_create("mine", NULL, &pool), NO_DEVICE, "mine");
    OK(devpool_context_register("mine", &plain, NULL));
    FAILS(devpool_context_register("mine", &plain, NULL), INVALID, "exists");

    size_t count = 0;
    while (devpool_device_at(count, &info) == DEVPOOL_OK)
        count++;
    EXPECT(count >= 4 && !strcmp(info.name, "mine") && info.total_bytes == GIB);
    FAILS(devpool_pool_create("sim:1", NULL, &pool), NO_DEVICE, "DEVPOOL_SIM_CARDS");
    FAILS(devpool_pool_create("sim:x", NULL, &pool), NO_DEVICE, "gpu:N");
    finish(new_pool(" SIM:0 ", (devpool_pool_options){0}), "sim");
}

START_TEST(pinned_memory_without_a_gpu_says_that_it_is_pageable)
{
    setenv("DEVPOOL_RUNTIME", "gpu", 1);
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    devpool_pool *pool = new_pool("pinned", (devpool_pool_options){0});
    char *ptr = alloc(pool, 100, NULL);
    memset(ptr, 1, 100);
    EXPECT(stats_of(pool).pageable == 1 && limit_of("host").held_bytes == 2 * MIB);
    OK(devpool_pool_free(pool, ptr, NULL));
    finish(pool, "pinned");
    FAILS(devpool_malloc((void **)&ptr, 1), NO_DEVICE, "there is no GPU");
}

/* pytorch/pytorch#95823 */
START_TEST(a_large_pinned_block_is_held_tightly)
{
    devpool_pool *pool = set_up(2, DEVPOOL_POLICY_SPLIT);
    void *ptr = alloc(pool, GIB + 1, NO_STREAM);
    ck_assert_uint_le(limit_of("pinned").held_bytes, GIB + GIB / 100);
    OK(devpool_pool_free(pool, ptr, NO_STREAM));
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(limit_of("host").held_bytes, 0);
    finish(pool, "pinned");
}

START_TEST(segments_for_equal_blocks_have_no_useless_rest)
{
    void *blocks[40];
    devpool_pool *pool = new_pool("cpu", (devpool_pool_options){0});
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = alloc(pool, 16 * MIB, NO_STREAM);
    devpool_pool_stats stats = stats_of(pool);
    ck_assert_uint_eq(stats.free_bytes % (16 * MIB), 0);
    ck_assert_uint_lt(stats.free_bytes, 64 * MIB);
    for (size_t i = 0; i < COUNT(blocks); i++)
        OK(devpool_pool_free(pool, blocks[i], NO_STREAM));
    finish(pool, "cpu");
}

START_TEST(prefaulting_brings_in_the_whole_area_and_no_more)
{
    enum {
        MARGIN = 2 * DP_HUGE_PAGE,
        SIZE = 9 * DP_HUGE_PAGE
    };
    static unsigned char resident[(SIZE + MARGIN) / 4096];
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    cpu_set_t cores;
    EXPECT(!sched_getaffinity(0, sizeof cores, &cores));
    for (int round = 0; round < 8; round++) {
        char *area =
            mmap(NULL, SIZE + MARGIN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        EXPECT(area != MAP_FAILED);
        madvise(area, SIZE + MARGIN, MADV_NOHUGEPAGE);
        area[0] = 7;
        bool possible = CPU_COUNT(&cores) > 1 && !madvise(area, page, DP_POPULATE_WRITE);
        dp_prefault(area, SIZE);
        EXPECT(!mincore(area, SIZE + MARGIN, resident) && area[0] == 7);
        for (size_t i = 1; i < (SIZE + MARGIN) / page; i++)
            EXPECT(!possible || (resident[i] & 1) == (i < SIZE / page));
        munmap(area, SIZE + MARGIN);
    }
}

int main(void)
{
    const test_case cases[] = {
        {blocks_keep_their_bytes_under_every_policy, ANYWHERE, COUNT(setups)},
        {bad_use_is_an_error_and_changes_nothing, ANYWHERE, COUNT(setups)},
        {a_limit_can_be_met_exactly_and_cached_memory_makes_way, ANYWHERE, COUNT(setups)},
        {statistics_growth_and_trim, ANYWHERE, COUNT(setups)},
        {sixteen_threads_never_pass_the_limit, ANYWHERE, COUNT(setups)},
        {a_backend_that_rounds_up_stays_within_the_limit, SIM_ONLY, 4},
        {contexts_are_checked_and_listed, SIM_ONLY, 0},
        {pinned_memory_without_a_gpu_says_that_it_is_pageable, SIM_ONLY, 0},
        {a_large_pinned_block_is_held_tightly, ANYWHERE, 0},
        {segments_for_equal_blocks_have_no_useless_rest, SIM_ONLY, 0},
        {prefaulting_brings_in_the_whole_area_and_no_more, SIM_ONLY, 0},
    };
    return run_tests("contexts", cases, COUNT(cases));
}
