/* Mapping and moving pages. */
#include "ctx/device/device.h"
#include "support.h"
#include <stdio.h>
#include <sys/resource.h>

START_TEST(a_move_does_not_wait_for_a_stalled_stream)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    devpool_stream first = new_stream(), second = _i ? new_stream() : first;
    void *blocks[8];
    for (int i = 0; i < 8; i++)
        blocks[i] = alloc(pool, 8 * MIB, first);
    stall(first);
    for (uint64_t i = 0; i < 8; i++)
        OK(work->fill(first, blocks[i], 8 * MIB, i));
    for (uint64_t i = 0; i < 8; i += 2) {
        OK(work->check(first, blocks[i], 8 * MIB, i));
        OK(devpool_pool_free(pool, blocks[i], first));
    }
    void *moved = alloc(pool, 32 * MIB, second);
    OK(work->fill(second, moved, 32 * MIB, 99));
    EXPECT(!is_idle(first));
    EXPECT(stats_of(pool).page_moves >= 12 && stats_of(pool).host_waits == 0);
    check_pool(pool);

    OK(work->check(second, moved, 32 * MIB, 99));
    OK(devpool_pool_free(pool, moved, second));
    for (uint64_t i = 1; i < 8; i += 2) {
        OK(work->check(first, blocks[i], 8 * MIB, i));
        OK(devpool_pool_free(pool, blocks[i], first));
    }
    expect_no_faults();
    finish(pool, gpu);
}

/* The limit comes first; or after the pool has grown; or while its large pages are in use; or there
 * is none, and the card is that small. */
START_TEST(medium_blocks_strand_nothing_near_the_limit)
{
    enum {
        PAIRS = 512
    };
    const size_t limit = PAIRS * (8 * MIB);
    static void *sixes[PAIRS];
    setenv("DEVPOOL_SIM_MEMORY", _i == 3 ? "4G" : "80G", 1);
    devpool_pool *pool = gpu_pool(_i == 0 ? limit : 0);
    void *large = _i == 3 ? NULL : alloc(pool, limit, NULL);
    if (_i == 2)
        OK(devpool_limit_set(gpu, limit));
    OK(devpool_pool_free(pool, large, NULL));
    if (_i == 1)
        OK(devpool_limit_set(gpu, limit));

    for (int i = 0; i < PAIRS; i++) {
        sixes[i] = alloc(pool, 6 * MIB, NULL);
        alloc(pool, 2 * MIB, NULL);
    }
    for (int i = 0; i < PAIRS; i++)
        OK(devpool_pool_free(pool, sixes[i], NULL));
    alloc(pool, PAIRS * (6 * MIB), NULL);
    check_pool(pool);
}

START_TEST(a_full_gpu_moves_pages_of_every_size)
{
    setenv("DEVPOOL_SIM_MEMORY", "32G", 1);
    devpool_pool *pool = gpu_pool(0);
    void *blocks[64], *ptr;
    for (int i = 0; i < 64; i++)
        blocks[i] = alloc(pool, i % 2 ? 30 * MIB : 994 * MIB, NULL);
    for (int i = 0; i < 64; i += 2)
        OK(devpool_pool_free(pool, blocks[i], NULL));
    FAILS(devpool_pool_alloc(pool, 32 * GIB, NULL, &ptr), OUT_OF_MEMORY, "not by a limit");
    OK(devpool_pool_free(pool, alloc(pool, 32 * (994 * MIB) - 2 * MIB, NULL), NULL));
    for (int i = 1; i < 64; i += 2)
        OK(devpool_pool_free(pool, blocks[i], NULL));
    finish(pool, gpu);
}

START_TEST(the_error_says_how_much_is_stranded)
{
    devpool_pool *pool = gpu_pool(16 * MIB);
    void *blocks[16], *ptr;
    for (int i = 0; i < 16; i++)
        blocks[i] = alloc(pool, MIB, NULL);
    for (int i = 0; i < 16; i += 2)
        OK(devpool_pool_free(pool, blocks[i], NULL));
    FAILS(devpool_pool_alloc(pool, 2 * MIB, NULL, &ptr), OUT_OF_MEMORY,
          "8 MiB cached (8 MiB of it stranded in partly used pages");
    ck_assert_ptr_null(strstr(devpool_last_error(), "waiting"));
    alloc(pool, 1000, NULL); /* a small block can still use it */
    check_pool(pool);
}

/* Without a limit, and once the job has settled, it is the best fit. */
START_TEST(under_a_limit_a_block_takes_the_lowest_gap)
{
    devpool_pool *pool = gpu_pool(_i ? GIB : 0);
    void *low = alloc(pool, 6 * MIB, NULL);
    alloc(pool, 2 * MIB, NULL);
    void *best = alloc(pool, 3 * MIB, NULL);
    alloc(pool, 512 * MIB, NULL);
    OK(devpool_pool_free(pool, low, NULL));
    OK(devpool_pool_free(pool, best, NULL));
    void *ptr = alloc(pool, 3 * MIB, NULL);
    ck_assert_ptr_eq(ptr, _i ? low : best);
    for (int round = 0; round < 20000; round++) {
        OK(devpool_pool_free(pool, ptr, NULL));
        ptr = alloc(pool, 3 * MIB, NULL);
    }
    ck_assert_ptr_eq(ptr, best);
    check_pool(pool);
}

/* A pool with `size` free below a live block, and room for nothing else. */
static devpool_pool *pool_with_gap(size_t size)
{
    devpool_pool *pool = gpu_pool(size + 2 * MIB);
    void *gap = alloc(pool, size, NULL);
    alloc(pool, 2 * MIB, NULL);
    OK(devpool_pool_free(pool, gap, NULL));
    return pool;
}

START_TEST(a_block_that_outlives_its_neighbour_strands_no_page)
{
    devpool_pool *pool = pool_with_gap(128 * MIB);
    void *brief = alloc(pool, 21 * MIB, NULL);
    alloc(pool, 32 * MIB, NULL);
    OK(devpool_pool_free(pool, brief, NULL));
    ck_assert_uint_eq(stats_of(pool).stranded_bytes, 0);
    alloc(pool, 96 * MIB, NULL);
    check_pool(pool);
}

START_TEST(gaps_before_lasting_blocks_stay_within_two_pages)
{
    devpool_pool *pool = pool_with_gap(100 * (11 * MIB) + 4 * MIB);
    for (int i = 0; i < 100; i++) {
        alloc(pool, 3 * MIB, NULL);
        alloc(pool, 8 * MIB, NULL);
    }
    ck_assert_uint_eq(stats_of(pool).page_moves, 0);
    check_pool(pool);
}

START_TEST(blocks_that_are_only_added_fill_a_limit_exactly)
{
    void *blocks[40];
    devpool_pool *pool = gpu_pool(COUNT(blocks) / 2 * (11 * MIB));
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < COUNT(blocks); i++)
            blocks[i] = alloc(pool, i % 2 ? 8 * MIB : 3 * MIB, NULL);
        for (size_t i = 0; i < COUNT(blocks); i++)
            OK(devpool_pool_free(pool, blocks[i], NULL));
    }
    finish(pool, gpu);
}

START_TEST(a_free_range_gives_its_last_pages)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    void *blocks[3];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        alloc(pool, 2 * MIB, NULL);
        blocks[i] = alloc(pool, i ? 16 * MIB : 20 * MIB, NULL);
    }
    alloc(pool, 6 * MIB, NULL);
    OK(devpool_pool_free(pool, blocks[0], NULL));
    OK(devpool_pool_free(pool, blocks[2], NULL));
    alloc(pool, 26 * MIB, NULL);
    ck_assert_ptr_eq(alloc(pool, 10 * MIB, NULL), blocks[2]);
    check_pool(pool);
}

START_TEST(larger_ranges_give_first_and_leave_few_holes)
{
    devpool_pool *pool = gpu_pool(66 * MIB);
    void *brief[7], *between[7];
    for (size_t i = 0; i < COUNT(brief); i++) {
        brief[i] = alloc(pool, i < 2 ? 16 * MIB : 4 * MIB, NULL);
        between[i] = alloc(pool, 2 * MIB, NULL);
    }
    for (size_t i = 0; i < COUNT(brief); i++)
        OK(devpool_pool_free(pool, brief[i], NULL));
    alloc(pool, 32 * MIB, NULL);
    ck_assert_uint_eq(stats_of(pool).page_moves, 16);
    for (size_t i = 2; i < 6; i++)
        OK(devpool_pool_free(pool, between[i], NULL));
    ck_assert_ptr_eq(alloc(pool, 28 * MIB, NULL), brief[2]);
    ck_assert_uint_eq(stats_of(pool).page_moves, 16);
    check_pool(pool);
}

START_TEST(packing_costs_a_raw_stream_no_events)
{
    devpool_pool *pool = gpu_pool(GIB);
    devpool_stream stream = new_stream();
    uint64_t events = 0;
    for (int round = 0; round < 1000; round++) {
        OK(devpool_pool_free(pool, alloc(pool, 4 * MIB, stream), stream));
        events = round <= 100 ? stats_of(pool).events : events;
    }
    ck_assert_uint_eq(stats_of(pool).events, events);
    finish(pool, gpu);
}

/* Two pages to make and to map, and one call to open them. */
START_TEST(a_medium_block_grows_the_pool_by_two_pages)
{
    devpool_pool *pool = gpu_pool(0);
    for (int i = 0; i < 100; i++) /* or the blocks would look lasting */
        OK(devpool_pool_free(pool, alloc(pool, 2 * MIB, NULL), NULL));
    alloc(pool, 2 * MIB, NULL);
    for (size_t size = 4 * MIB; size <= 64 * MIB; size += 2 * MIB) {
        devpool_pool_stats before = stats_of(pool);
        alloc(pool, size, NULL);
        ck_assert_uint_eq(stats_of(pool).driver_calls - before.driver_calls, 5);
        ck_assert_uint_eq(stats_of(pool).reserved_bytes - before.reserved_bytes, size);
    }
    check_pool(pool);
}

START_TEST(a_range_between_two_bucket_sizes_fits_exactly)
{
    devpool_pool *pool = gpu_pool(0);
    void *exact = alloc(pool, 64 * MIB + 512, NULL), *smaller[20];
    for (size_t i = 0; i <= COUNT(smaller); i++) {
        alloc(pool, MIB, NULL);
        if (i < COUNT(smaller))
            smaller[i] = alloc(pool, 64 * MIB + 256, NULL);
    }
    OK(devpool_pool_trim(pool, 0));
    OK(devpool_pool_free(pool, exact, NULL));
    for (size_t i = 0; i < COUNT(smaller); i++)
        OK(devpool_pool_free(pool, smaller[i], NULL));
    ck_assert_ptr_eq(alloc(pool, 64 * MIB + 512, NULL), exact);
}

/* With few addresses, or none, the pool asks for less and in the end takes segments. */
START_TEST(refused_addresses_are_no_failure)
{
    dp_sim_limit_addresses(_i ? 100 * MIB : 0);
    devpool_pool *pool = gpu_pool(256 * MIB);
    for (size_t size = 8 * MIB; size <= 256 * MIB; size *= 2) {
        void *ptr = alloc(pool, size, NULL);
        OK(work->fill(NULL, ptr, size, size));
        OK(devpool_pool_free(pool, ptr, NULL));
        check_pool(pool);
    }
    expect_no_faults();
    finish(pool, gpu);
    ck_assert_int_eq(dp_sim_read(0).objects, 0);
}

static size_t addresses_in_use(void)
{
    size_t pages = 0;
    char line[128];
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fgets(line, sizeof line, file) && (pages = strtoul(line, NULL, 10)));
    fclose(file);
    return pages * 4 * KIB;
}

/* ggml-org/llama.cpp#29142 */
START_TEST(under_ulimit_addresses_go_with_the_bytes)
{
    devpool_pool *pool = gpu_pool(0);
    new_stream();
    size_t before = addresses_in_use();
    struct rlimit limit = {before + 104 * GIB, before + 104 * GIB};
    EXPECT(!setrlimit(RLIMIT_AS, &limit));
    for (size_t live = 0; live < 4 * GIB; live += 64 * MIB) {
        alloc(pool, KIB, NULL);
        alloc(pool, 64 * MIB, NULL);
        ck_assert_uint_le(addresses_in_use(), before + 4 * live + 512 * MIB);
    }
    check_pool(pool);
}

START_TEST(a_thousand_pools_all_have_pages)
{
    for (int i = 0; i < 1000; i++) {
        devpool_pool *pool = new_pool(gpu, (devpool_pool_options){0});
        alloc(pool, KIB, NULL);
        OK(devpool_pool_free(pool, alloc(pool, 6 * MIB, NULL), NULL));
        alloc(pool, 8 * MIB, NULL);
        ck_assert_uint_eq(stats_of(pool).reserved_bytes, 10 * MIB);
    }
}

/* Blocks as a model's are. Each takes three pages at most, and so seven calls. */
START_TEST(lasting_blocks_get_huge_pages)
{
    devpool_pool *pool = gpu_pool(_i ? 60 * GIB : 0);
    for (int i = 0; i < 160; i++)
        alloc(pool, 256 * MIB, NULL);
    ck_assert_uint_le(stats_of(pool).driver_calls, 160 * 7 + 1);
    check_pool(pool);
}

START_TEST(many_lasting_blocks_share_large_pages)
{
    devpool_pool *pool = gpu_pool(_i ? 60 * GIB : 0);
    for (size_t live = 3 * MIB; live < 40 * GIB; live += 3 * MIB) {
        alloc(pool, 3 * MIB, NULL);
        EXPECT(limit_of(gpu).held_bytes <= live + dp_min(live / 32 + 2 * MIB, 20 * MIB));
    }
    ck_assert_uint_le(stats_of(pool).driver_calls, 7000);
    check_pool(pool);
}

/* The first step cannot know how far it will go. */
START_TEST(a_job_that_trims_at_every_step_regrows_in_large_pages)
{
    devpool_pool *pool = gpu_pool(60 * GIB);
    uint64_t calls = 0;
    for (int step = 0; step < 2; step++) {
        void *blocks[480];
        calls = stats_of(pool).driver_calls;
        for (size_t i = 0; i < COUNT(blocks); i++) {
            OK(devpool_pool_free(pool, alloc(pool, 64 * MIB, NULL), NULL));
            blocks[i] = alloc(pool, 64 * MIB, NULL);
        }
        for (size_t i = 0; i < COUNT(blocks); i++)
            OK(devpool_pool_free(pool, blocks[i], NULL));
        OK(devpool_pool_trim(pool, 0));
        ck_assert_uint_eq(limit_of(gpu).held_bytes, 0);
    }
    ck_assert_uint_le(stats_of(pool).driver_calls - calls, 480 * 8);
    finish(pool, gpu);
}

/* NVIDIA/cuda-python#771 */
START_TEST(a_repeated_round_grows_the_pool_once)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream stream = new_stream();
    uint64_t calls = 0;
    for (int round = 0; round < 1000; round++) {
        OK(devpool_pool_free(pool, alloc(pool, 64 * MIB, stream), stream));
        OK(runtime->stream_synchronize(stream));
        calls = round ? calls : stats_of(pool).driver_calls;
    }
    EXPECT(stats_of(pool).driver_calls == calls && stats_of(pool).reserved_bytes == 64 * MIB);
    finish(pool, gpu);
}

START_TEST(a_peer_reaches_present_and_future_memory)
{
    setenv("DEVPOOL_SIM_CARDS", "3", 1);
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    devpool_pool *pool = gpu_pool(0);
    char *before = alloc(pool, 8 * MIB, NULL);
    EXPECT(!dp_sim_peer_can_reach(before, 1));
    OK(devpool_pool_grant_peer(pool, "sim:1"));
    char *after = alloc(pool, 64 * MIB, NULL);
    EXPECT(dp_sim_peer_can_reach(before + 8 * MIB - 1, 1) && dp_sim_peer_can_reach(after, 1));
    EXPECT(!dp_sim_peer_can_reach(after, 2));
    FAILS(devpool_pool_grant_peer(pool, "cpu"), UNSUPPORTED, "cannot reach");
}

static devpool_status (*real_unmap)(void *state, void *address, size_t size);
static size_t unmapped_bytes;

static devpool_status unmap_after_release(void *state, void *address, size_t size)
{
    EXPECT(limit_of(gpu).held_bytes == 512 * MIB - unmapped_bytes && size <= 128 * MIB);
    unmapped_bytes += size;
    return real_unmap(state, address, size);
}

/* A group's member that shows no progress for a second is taken to be silent. */
START_TEST(a_trim_gives_pages_back_before_it_unmaps_the_next_ones)
{
    dp_device *device;
    devpool_pool *pool = gpu_pool(512 * MIB);
    OK(devpool_pool_free(pool, alloc(pool, 512 * MIB, NULL), NULL));
    OK(dp_device_get(gpu, &device));
    real_unmap = device->context.page_unmap;
    device->context.page_unmap = unmap_after_release;
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(unmapped_bytes, 512 * MIB);
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {a_trim_gives_pages_back_before_it_unmaps_the_next_ones, ANYWHERE, 0},
        {a_move_does_not_wait_for_a_stalled_stream, ANYWHERE, 2},
        {medium_blocks_strand_nothing_near_the_limit, ANYWHERE, 4},
        {a_full_gpu_moves_pages_of_every_size, SIM_ONLY, 0},
        {the_error_says_how_much_is_stranded, SIM_ONLY, 0},
        {under_a_limit_a_block_takes_the_lowest_gap, SIM_ONLY, 2},
        {a_block_that_outlives_its_neighbour_strands_no_page, ANYWHERE, 0},
        {gaps_before_lasting_blocks_stay_within_two_pages, SIM_ONLY, 0},
        {blocks_that_are_only_added_fill_a_limit_exactly, ANYWHERE, 0},
        {a_free_range_gives_its_last_pages, SIM_ONLY, 0},
        {larger_ranges_give_first_and_leave_few_holes, SIM_ONLY, 0},
        {packing_costs_a_raw_stream_no_events, SIM_ONLY, 0},
        {a_medium_block_grows_the_pool_by_two_pages, SIM_ONLY, 0},
        {a_range_between_two_bucket_sizes_fits_exactly, SIM_ONLY, 0},
        {refused_addresses_are_no_failure, SIM_ONLY, 2},
        {under_ulimit_addresses_go_with_the_bytes, SIM_ONLY, 0},
        {a_thousand_pools_all_have_pages, SIM_ONLY, 0},
        {lasting_blocks_get_huge_pages, SIM_ONLY, 2},
        {many_lasting_blocks_share_large_pages, SIM_ONLY, 2},
        {a_job_that_trims_at_every_step_regrows_in_large_pages, SIM_ONLY, 0},
        {a_repeated_round_grows_the_pool_once, ANYWHERE, 0},
        {a_peer_reaches_present_and_future_memory, SIM_ONLY, 2},
    };
    return run_tests("pages", cases, COUNT(cases));
}
