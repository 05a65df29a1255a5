/* Uses in which a pool must not hold much more than is live. */
#include "support.h"

static const char *device_with_segments(int variant)
{
    setenv("DEVPOOL_GPU_BACKING", "segments", 1);
    OK(work->select(0));
    return (const char *[]){"cpu", "pinned", gpu}[variant % 3];
}

/* rapidsai/rmm#35. Alone, or beside a lasting block that is larger than it ever gets. */
START_TEST(a_growing_buffer_leaves_no_trail_of_segments)
{
    devpool_pool *pool = new_pool(device_with_segments(_i), (devpool_pool_options){0});
    devpool_stream stream = new_stream();
    size_t lasting = _i / 3 ? 256 * MIB : 0;
    alloc(pool, lasting, stream);
    for (size_t size = MIB; size <= 200 * MIB; size += 3 * MIB) {
        OK(devpool_pool_free(pool, alloc(pool, size, stream), stream));
        ck_assert_uint_le(stats_of(pool).peak_reserved_bytes, 2 * (lasting + size) + 64 * MIB);
    }
    check_pool(pool);
}

/* The driver's free would wait for that stream. */
START_TEST(segments_stay_while_a_stream_is_held_up)
{
    devpool_pool *pool = new_pool(device_with_segments(2), (devpool_pool_options){0});
    devpool_stream stream = new_stream(), other = new_stream();
    size_t sum = 0;
    stall(other);
    for (size_t size = 32 * MIB; size <= 64 * MIB; sum += size, size += 2 * MIB)
        OK(devpool_pool_free(pool, alloc(pool, size, stream), stream));
    EXPECT(!is_idle(other) && stats_of(pool).reserved_bytes >= sum);
    OK(runtime->stream_synchronize(other));
    alloc(pool, 128 * MIB, stream);
    ck_assert_uint_le(stats_of(pool).reserved_bytes, 256 * MIB);
}

/* Sizes are spread evenly by logarithm. The limit is 1.2 times what may be live. */
START_TEST(small_blocks_on_four_streams_fit_a_tight_limit)
{
    static struct {
        void *ptr;
        size_t size;
        devpool_stream stream;
    } blocks[2500];
    const size_t most_live = 300 * MIB;
    devpool_pool *pool = gpu_pool(most_live / 5 * 6);
    devpool_stream streams[4];
    for (size_t i = 0; i < COUNT(streams); i++)
        streams[i] = stream_on(pool, _i);
    uint64_t seed = 1;
    size_t live = 0;
    for (int round = 0; round < 40000; round++) {
        __auto_type block = &blocks[random_below(&seed, COUNT(blocks))];
        OK(devpool_pool_free(pool, block->ptr, block->stream));
        live -= block->size;
        size_t power = (size_t)256 << random_below(&seed, 12);
        block->size = dp_min(power + random_below(&seed, power), most_live - live);
        block->stream = streams[random_below(&seed, COUNT(streams))];
        block->ptr = alloc(pool, block->size, block->stream);
        live += block->size;
    }
    ck_assert_uint_eq(stats_of(pool).peak_live_bytes, most_live);
    check_pool(pool);
}

START_TEST(frees_under_a_lowered_limit_strand_nothing)
{
    static void *blocks[5000];
    devpool_pool *pool = gpu_pool(0);
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = alloc(pool, 64 * KIB, NULL);
    OK(devpool_limit_set(gpu, COUNT(blocks) * 32 * KIB));
    uint64_t seed = 1;
    for (size_t left = COUNT(blocks); left; left--) {
        void **slot = &blocks[random_below(&seed, left)];
        OK(devpool_pool_free(pool, *slot, NULL));
        *slot = blocks[left - 1];
    }
    ck_assert_uint_le(stats_of(pool).reserved_bytes, COUNT(blocks) * 32 * KIB);
    ck_assert_uint_eq(stats_of(pool).stranded_bytes, 0);
    finish(pool, gpu);
}

/* A miss looks at only so many streams: those that missed last. */
START_TEST(thousands_of_streams_in_turn_share_their_memory)
{
    static devpool_stream streams[3000];
    devpool_pool *pool = gpu_pool(0);
    for (size_t i = 0; i < COUNT(streams); i++)
        streams[i] = stream_on(pool, _i);
    for (size_t i = 0; i < COUNT(streams); i++) {
        OK(devpool_pool_free(pool, alloc(pool, 512 * KIB, streams[i]), streams[i]));
        OK(runtime->stream_synchronize(streams[i]));
    }
    ck_assert_uint_le(stats_of(pool).reserved_bytes, 20 * MIB);
    finish(pool, gpu);
}

/* A miss looks at only so many of them, but one that would fail looks at all. */
START_TEST(the_one_gap_that_fits_is_found_among_many)
{
    static void *gaps[1000];
    devpool_pool *pool = gpu_pool(32 * MIB);
    void *fitting = alloc(pool, 16 * KIB + 256, NULL), *ptr;
    for (size_t i = 0; i < COUNT(gaps); i++) {
        alloc(pool, 256, NULL);
        gaps[i] = alloc(pool, 16 * KIB, NULL);
    }
    while (devpool_pool_alloc(pool, 4 * KIB, NULL, &ptr) == DEVPOOL_OK)
        continue;
    OK(devpool_pool_free(pool, fitting, NULL));
    for (size_t i = 0; i < COUNT(gaps); i++)
        OK(devpool_pool_free(pool, gaps[i], NULL));
    ck_assert_ptr_eq(alloc(pool, 16 * KIB + 256, NULL), fitting);
}

int main(void)
{
    const test_case cases[] = {
        {a_growing_buffer_leaves_no_trail_of_segments, ANYWHERE, 6},
        {segments_stay_while_a_stream_is_held_up, SIM_ONLY, 0},
        {small_blocks_on_four_streams_fit_a_tight_limit, ANYWHERE, 2},
        {frees_under_a_lowered_limit_strand_nothing, SIM_ONLY, 0},
        {thousands_of_streams_in_turn_share_their_memory, SIM_ONLY, 2},
        {the_one_gap_that_fits_is_found_among_many, SIM_ONLY, 0},
    };
    return run_tests("growth", cases, COUNT(cases));
}
