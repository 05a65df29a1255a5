/* The stream rules of PyTorch and CuPy: devpool_pool_confine, and frees on a block's owner. */
#include "support.h"

static devpool_pool *confined_pool(size_t limit)
{
    devpool_pool *pool = gpu_pool(limit);
    OK(devpool_pool_confine(pool));
    return pool;
}

/* Frees a block of `owner` that a stalled stream, which the pool never hears of, still reads. */
static void *free_under_a_reader(devpool_pool *pool, size_t size, devpool_stream owner)
{
    devpool_stream reader = new_stream();
    void *ptr = alloc(pool, size, owner);
    OK(work->fill(owner, ptr, size, 1));
    wait_for(reader, owner);
    stall(reader);
    OK(work->check(reader, ptr, size, 1));
    OK(devpool_pool_free(pool, ptr, owner));
    OK(runtime->stream_synchronize(owner));
    return ptr;
}

START_TEST(a_block_leaves_its_stream_only_under_pressure_and_after_the_device)
{
    bool tight = _i / 2;
    setenv("DEVPOOL_GUARD", _i == 4 ? "on" : "off", 1);
    devpool_pool *pool = confined_pool(tight ? 258 * MIB : 0);
    devpool_stream owner = stream_on(pool, _i % 2), third = stream_on(pool, _i % 2);
    void *ptr = free_under_a_reader(pool, 256 * MIB, owner);
    EXPECT((overwrite(pool, 256 * MIB, third, third) == ptr) == tight);
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.stream_waits == 0 && (_i == 4 || s.device_events == tight));
    EXPECT(tight || s.host_waits == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_trim_waits_for_the_device)
{
    devpool_pool *pool = confined_pool(0);
    free_under_a_reader(pool, 64 * MIB, stream_on(pool, true));
    OK(_i ? devpool_limit_set(gpu, 2 * MIB) : devpool_pool_trim(pool, 0));
    ck_assert_uint_le(stats_of(pool).reserved_bytes, _i ? 2 * MIB : 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_moved_page_keeps_its_old_address_until_the_device_is_done)
{
    devpool_pool *pool = confined_pool(36 * MIB);
    devpool_stream owner = stream_on(pool, true), reader = new_stream();
    void *first = alloc(pool, 16 * MIB, owner), *between = alloc(pool, 4 * MIB, owner);
    OK(work->fill(owner, first, 16 * MIB, 1));
    wait_for(reader, owner);
    stall(reader);
    OK(work->check(reader, first, 16 * MIB, 1));
    OK(devpool_pool_free(pool, first, owner));
    void *moved = alloc(pool, 30 * MIB, owner);
    OK(runtime->stream_synchronize(owner));
    for (int i = 0; i < 20; i++) /* misses, at which the pool unmaps what it can */
        OK(devpool_pool_free(pool, alloc(pool, 512, owner), owner));
    EXPECT(!is_idle(reader) && stats_of(pool).page_moves && stats_of(pool).host_waits == 0);
    OK(devpool_pool_free(pool, moved, owner));
    OK(devpool_pool_free(pool, between, owner));
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_marked_block_is_not_handed_out_even_on_its_own_stream)
{
    devpool_pool *pool = confined_pool(_i ? 64 * MIB : 0);
    devpool_stream owner = stream_on(pool, true), user = stream_on(pool, true), late = new_stream();
    void *ptr = alloc(pool, 64 * MIB, owner);
    stall(user);
    OK(work->fill(user, ptr, 64 * MIB, 1));
    OK(devpool_pool_use(pool, ptr, user));
    OK(devpool_pool_free(pool, ptr, owner));
    wait_for(late, owner);
    EXPECT((overwrite(pool, 64 * MIB, owner, late) == ptr) == _i);
    EXPECT(stats_of(pool).stream_waits == 0 && stats_of(pool).device_events == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(work_queued_after_the_free_does_not_hold_a_marked_block)
{
    devpool_pool *pool = confined_pool(64 * MIB);
    devpool_stream user = stream_on(pool, true);
    void *ptr = alloc(pool, 64 * MIB, NULL);
    OK(devpool_pool_use(pool, ptr, user));
    OK(devpool_pool_free(pool, ptr, NULL));
    OK(runtime->synchronize());
    stall(user);
    EXPECT(overwrite(pool, 64 * MIB, NULL, NULL) == ptr && !is_idle(user));
    ck_assert_uint_eq(stats_of(pool).shortages, 0);
    finish(pool, gpu);
}

START_TEST(a_new_stream_inherits_what_was_left_under_its_handle)
{
    devpool_pool *pool = confined_pool(0);
    for (int round = 0; round < 100; round++) {
        devpool_stream stream = new_stream();
        free_while_in_use(pool, 64 * MIB, stream);
        if (round % 2)
            OK(runtime->synchronize());
        OK(runtime->stream_destroy(stream));
    }
    EXPECT(stats_of(pool).peak_reserved_bytes == 128 * MIB && stats_of(pool).device_events == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_free_on_the_owner_does_not_touch_its_handle)
{
    devpool_pool *pool = _i % 2 ? confined_pool(8 * MIB) : gpu_pool(8 * MIB);
    devpool_stream owner = _i / 2 ? NULL : new_stream();
    void *ptr = alloc(pool, 8 * MIB, owner);
    stall(owner);
    OK(work->fill(owner, ptr, 8 * MIB, 1));
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_OWNER));
    EXPECT(alloc(pool, 8 * MIB, owner) == ptr && !is_idle(owner));
    if (owner)
        OK(runtime->stream_destroy(owner));
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_OWNER));
    FAILS(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_OWNER), BAD_POINTER, "freed twice");
    devpool_stream next = new_stream();
    overwrite(pool, 8 * MIB, next, next);
    expect_no_faults();
    finish(pool, gpu);
}

static size_t gpu_free(void)
{
    size_t free_bytes, total_bytes;
    OK(runtime->memory_info(&free_bytes, &total_bytes));
    return free_bytes;
}

/* pytorch/pytorch#128601 */
START_TEST(a_gpu_that_was_filled_and_freed_has_room_for_the_driver)
{
    setenv("DEVPOOL_SIM_MEMORY", "16G", 1);
    devpool_pool *pool = confined_pool(0);
    void *blocks[64];
    int roomy = 0;
    for (int round = 0; round < 20; round++) {
        for (size_t i = 0; i < COUNT(blocks); i++)
            blocks[i] = alloc(pool, 256 * MIB, NULL);
        ck_assert_uint_eq(gpu_free(), 0);
        for (size_t i = 0; i < COUNT(blocks); i++)
            OK(devpool_pool_free(pool, blocks[_i ? i : COUNT(blocks) - 1 - i], NULL));
        EXPECT(gpu_free() >= GIB || round > 2);
        roomy += gpu_free() > 0;
    }
    ck_assert_int_lt(roomy, 10); /* a job that does it at every step does not pay at every step */
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {a_block_leaves_its_stream_only_under_pressure_and_after_the_device, ANYWHERE, 5},
        {a_trim_waits_for_the_device, ANYWHERE, 2},
        {a_moved_page_keeps_its_old_address_until_the_device_is_done, ANYWHERE, 0},
        {a_marked_block_is_not_handed_out_even_on_its_own_stream, ANYWHERE, 2},
        {work_queued_after_the_free_does_not_hold_a_marked_block, ANYWHERE, 0},
        {a_new_stream_inherits_what_was_left_under_its_handle, SIM_ONLY, 0},
        {a_free_on_the_owner_does_not_touch_its_handle, ANYWHERE, 4},
        {a_gpu_that_was_filled_and_freed_has_room_for_the_driver, SIM_ONLY, 2},
    };
    return run_tests("confined", cases, COUNT(cases));
}
