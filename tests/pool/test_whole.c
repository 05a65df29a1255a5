/* Whole blocks. */
#include "support.h"

static void *whole(devpool_pool *pool, size_t size)
{
    void *ptr;
    OK(devpool_pool_alloc_whole(pool, size, &ptr));
    return ptr;
}

START_TEST(a_whole_block_is_one_allocation_of_the_drivers)
{
    devpool_pool *pool = gpu_pool(0);
    size_t sizes[] = {1, 100, 4096, MIB + 1, 100 * MIB}, usable;
    for (size_t i = 0; i < COUNT(sizes); i++) {
        dp_ipc_handle handle;
        void *ptr = whole(pool, sizes[i]), *start;
        OK(runtime->ipc_export(ptr, &handle));
        OK(devpool_pool_find(pool, (char *)ptr + sizes[i] - 1, &start, &usable));
        EXPECT(start == ptr && usable == sizes[i] && (uintptr_t)ptr % 512 == 0);
        ck_assert_uint_eq(stats_of(pool).live_bytes, sizes[i]);
        check_pool(pool);
        OK(devpool_pool_free(pool, ptr, NO_STREAM));
        FAILS(devpool_pool_free(pool, ptr, NO_STREAM), BAD_POINTER, "freed");
    }
    finish(pool, gpu);
}

START_TEST(only_the_same_size_reuses_it)
{
    devpool_pool *pool = gpu_pool(0);
    void *ptr = whole(pool, 4 * MIB);
    OK(devpool_pool_free(pool, ptr, NO_STREAM));
    ck_assert_uint_eq(stats_of(pool).free_bytes, 4 * MIB);
    EXPECT(whole(pool, 4 * MIB - 1) != ptr && alloc(pool, 4 * MIB, NULL) != ptr);
    uint64_t calls = stats_of(pool).driver_calls;
    EXPECT(whole(pool, 4 * MIB) == ptr && stats_of(pool).driver_calls == calls);
    check_pool(pool);
}

START_TEST(freed_on_a_stream_it_waits_for_that_stream)
{
    devpool_pool *pool = gpu_pool(_i % 2 ? 8 * MIB : 0);
    devpool_stream user = stream_on(pool, _i / 2), next = new_stream();
    void *ptr = whole(pool, 8 * MIB);
    stall(user);
    OK(work->fill(user, ptr, 8 * MIB, 1));
    OK(devpool_pool_free(pool, ptr, user));
    ptr = whole(pool, 8 * MIB);
    OK(work->fill(next, ptr, 8 * MIB, 2));
    OK(work->check(next, ptr, 8 * MIB, 2));
    OK(devpool_pool_free(pool, ptr, next));
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(pages_and_whole_blocks_give_way_to_each_other)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    void *ptr;
    if (_i)
        OK(devpool_pool_confine(pool));
    for (int round = 0; round < 3; round++) {
        free_while_in_use(pool, 64 * MIB, NULL);
        ptr = whole(pool, 48 * MIB);
        FAILS(devpool_pool_alloc_whole(pool, 32 * MIB, &ptr), OUT_OF_MEMORY, "limit of 64 MiB");
        OK(devpool_pool_free(pool, ptr, NO_STREAM));
    }
    ck_assert_uint_eq(stats_of(pool).peak_reserved_bytes, 64 * MIB);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(sizes_that_never_come_again_do_not_pile_up)
{
    devpool_pool *pool = gpu_pool(0);
    for (size_t size = 2 * MIB; size <= 200 * MIB; size += 2 * MIB)
        OK(devpool_pool_free(pool, whole(pool, size), NO_STREAM));
    ck_assert_uint_le(stats_of(pool).reserved_bytes, 264 * MIB);
    finish(pool, gpu);
}

START_TEST(a_reset_drops_them)
{
    devpool_pool *pool;
    void *small;
    OK(work->select(0));
    OK(devpool_default_pool(NULL, &pool));
    whole(pool, MIB);
    OK(devpool_malloc(&small, 1));
    OK(devpool_malloc(&small, 1));
    ck_assert_uint_eq((uintptr_t)small % 512, 0);
    OK(devpool_device_reset());
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 0);
}

int main(void)
{
    const test_case cases[] = {
        {a_whole_block_is_one_allocation_of_the_drivers, ANYWHERE, 0},
        {only_the_same_size_reuses_it, ANYWHERE, 0},
        {freed_on_a_stream_it_waits_for_that_stream, ANYWHERE, 4},
        {pages_and_whole_blocks_give_way_to_each_other, ANYWHERE, 2},
        {sizes_that_never_come_again_do_not_pile_up, ANYWHERE, 0},
        {a_reset_drops_them, SIM_ONLY, 0},
    };
    return run_tests("whole", cases, COUNT(cases));
}
