/* Stream order. */
#include "pool/parts.h"
#include "support.h"

START_TEST(a_bound_stream_reuses_its_blocks_with_no_driver_call)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream streams[] = {stream_on(pool, true), NULL, DEVPOOL_STREAM_LEGACY};
    void *ptr = free_while_in_use(pool, 4 * MIB, streams[_i]);
    uint64_t calls = dp_sim_read(0).calls;
    for (int i = 0; i < 5000; i++) {
        EXPECT(alloc(pool, 4 * MIB, streams[_i]) == ptr);
        OK(devpool_pool_free(pool, ptr, streams[_i]));
    }
    ck_assert_uint_eq(dp_sim_read(0).calls, calls);
}

START_TEST(with_room_to_grow_no_stream_waits)
{
    devpool_pool *pool = gpu_pool(_i / 2 ? GIB : 0);
    devpool_stream first = stream_on(pool, _i % 2), second = stream_on(pool, _i % 2);
    void *ptr = free_while_in_use(pool, 256 * MIB, first);
    EXPECT(overwrite(pool, 256 * MIB, second, second) != ptr);
    OK(runtime->stream_synchronize(second));
    EXPECT(!is_idle(first));
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.stream_waits + s.host_waits + s.device_events + s.shortages == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(completed_memory_changes_streams)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream streams[] = {stream_on(pool, _i), stream_on(pool, _i)};
    for (int turn = 0; turn < 6; turn++) {
        overwrite(pool, 256 * MIB, streams[turn % 2], streams[turn % 2]);
        OK(runtime->stream_synchronize(streams[turn % 2]));
    }
    EXPECT(stats_of(pool).peak_reserved_bytes == 256 * MIB && stats_of(pool).stream_waits == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(another_stream_takes_a_block_behind_an_event_wait)
{
    devpool_pool *pool = gpu_pool(256 * MIB);
    devpool_stream first = stream_on(pool, _i), second = stream_on(pool, _i);
    void *ptr = free_while_in_use(pool, 256 * MIB, first);
    EXPECT(overwrite(pool, 256 * MIB, second, second) == ptr);
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.stream_waits == 1 && s.host_waits == 0 && s.reserved_bytes == 256 * MIB);
    ck_assert_uint_eq(s.shortages, 1);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(forbidden_waits_make_the_pool_grow_or_the_host_wait)
{
    setenv("DEVPOOL_STREAM_WAITS", "off", 1);
    devpool_pool *pool = gpu_pool(_i ? 256 * MIB : 0);
    devpool_stream first = stream_on(pool, true), second = new_stream();
    void *ptr = free_while_in_use(pool, 256 * MIB, first);
    EXPECT((overwrite(pool, 256 * MIB, second, second) == ptr) == _i);
    EXPECT(stats_of(pool).stream_waits == 0 && (stats_of(pool).host_waits > 0) == _i);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(memory_grown_ahead_is_shared_with_no_wait)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream first = stream_on(pool, _i), second = stream_on(pool, _i);
    OK(devpool_pool_grow(pool, 4 * GIB));
    free_while_in_use(pool, 4 * MIB, first);
    overwrite(pool, 64 * MIB, second, second);
    EXPECT(is_idle(second) && stats_of(pool).reserved_bytes == 4 * GIB);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_small_block_is_not_worth_a_wait)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream first = stream_on(pool, true), second = stream_on(pool, true);
    OK(devpool_pool_grow(pool, 2 * GIB));
    free_while_in_use(pool, 512 * MIB, first);
    void *small[4];
    for (int i = 0; i < 4; i++)
        small[i] = alloc(pool, 512 * KIB, first);
    for (int i = 0; i < 4; i++)
        OK(devpool_pool_free(pool, small[i], first));
    overwrite(pool, 1000, second, second);
    EXPECT(is_idle(second) && stats_of(pool).stream_waits == 0);
    finish(pool, gpu);
}

START_TEST(an_allocation_with_no_stream_takes_only_completed_memory)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    free_while_in_use(pool, 64 * MIB, stream_on(pool, _i));
    overwrite(pool, 64 * MIB, NO_STREAM, new_stream());
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(a_free_with_no_stream_waits_for_every_stream)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream user = new_stream();
    void *ptr = alloc(pool, MIB, NO_STREAM);
    OK(work->fill(user, ptr, MIB, 1));
    stall(user);
    OK(work->check(user, ptr, MIB, 1));
    OK(devpool_pool_free(pool, ptr, NO_STREAM));
    EXPECT(overwrite(pool, MIB, NULL, NULL) == ptr);
    expect_no_faults();
    finish(pool, gpu);
}

/* The mark comes before the work, on a stream that is raw, bound, or destroyed before the free.
 * cupy/cupy#8068 */
START_TEST(a_block_used_on_a_further_stream_keeps_its_bytes)
{
    devpool_pool *pool = gpu_pool(_i / 3 ? 8 * MIB : 0);
    devpool_stream owner = new_stream(), reader = stream_on(pool, _i % 3 == 1);
    char *ptr = alloc(pool, 8 * MIB, owner);
    OK(work->fill(owner, ptr, 8 * MIB, 1));
    wait_for(reader, owner);
    OK(devpool_pool_use(pool, ptr + 5 * MIB, reader));
    stall(reader);
    OK(work->check(reader, ptr, 8 * MIB, 1));
    if (_i % 3 == 2)
        OK(runtime->stream_destroy(reader));
    OK(devpool_pool_free(pool, ptr, owner));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 8 * MIB);
    overwrite(pool, 8 * MIB, owner, owner);
    EXPECT(stats_of(pool).host_waits == 0);
    expect_no_faults();
    finish(pool, gpu);
}

/* cupy/cupy#8068 */
START_TEST(a_pinned_block_is_not_reused_under_a_copy)
{
    devpool_pool *pool = gpu_pool(0), *pinned = new_pool("pinned", (devpool_pool_options){0});
    devpool_stream copier = new_stream();
    OK(devpool_limit_set("pinned", _i / 2 ? 2 * MIB : 0));
    void *source = alloc(pinned, 2 * MIB, copier), *target = alloc(pool, 2 * MIB, copier);
    memset(source, 1, 2 * MIB);
    stall(copier);
    OK(runtime->copy(target, source, 2 * MIB, copier));
    if (_i % 2)
        OK(devpool_pool_use(pinned, source, copier));
    OK(devpool_pool_free(pinned, source, _i % 2 ? new_stream() : copier));
    source = alloc(pinned, 2 * MIB, copier);
    memset(source, 2, 2 * MIB);
    OK(work->check(copier, target, 2 * MIB, 0x0101010101010101u));
    expect_no_faults();
    OK(devpool_pool_free(pinned, source, NO_STREAM));
    finish(pinned, "pinned");
}

/* rapidsai/rmm#2039 */
START_TEST(short_lived_streams_leave_nothing_behind)
{
    devpool_pool *pool = gpu_pool(_i ? 0 : 256 * MIB);
    for (uint64_t round = 0; round < (on_gpu ? 100 : 1000); round++) {
        devpool_stream stream = new_stream();
        void *ptr = alloc(pool, 200 * MIB, stream);
        OK(work->fill(stream, ptr, MIB, round));
        OK(work->spin(stream, 1000000));
        OK(work->check(stream, ptr, MIB, round));
        OK(devpool_pool_free(pool, ptr, stream));
        if (_i) /* with room to grow, only completed memory changes streams */
            OK(runtime->stream_synchronize(stream));
        OK(runtime->stream_destroy(stream));
    }
    EXPECT(stats_of(pool).peak_reserved_bytes == 200 * MIB && stats_of(pool).device_events == 0);
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(streams_that_never_come_back_cost_bounded_memory)
{
    devpool_pool *pool = gpu_pool(0);
    for (int round = 0; round < 1000; round++) {
        devpool_stream stream = new_stream();
        void *ptr = alloc(pool, 4 * MIB, NULL);
        OK(devpool_pool_use(pool, ptr, stream));
        OK(devpool_pool_free(pool, ptr, NULL));
        for (int i = 0; i < 100; i++)
            OK(devpool_pool_free(pool, alloc(pool, 1000, stream), stream));
        ptr = alloc(pool, 4 * MIB, NULL);
        OK(devpool_pool_use(pool, ptr, stream));
        OK(runtime->stream_destroy(stream));
        OK(devpool_pool_free(pool, ptr, NULL));
        EXPECT(pool->order.lane_count < 300);
    }
    ck_assert_uint_le(stats_of(pool).peak_reserved_bytes, 512 * MIB);
    expect_no_faults();
    finish(pool, gpu);
}

/* The old stream has made enough frees for its next ones to skip the query for its id. */
START_TEST(a_free_on_a_new_stream_under_an_old_handle_is_safe)
{
    devpool_pool *pool = gpu_pool(4 * MIB);
    devpool_stream old = new_stream();
    for (int i = 0; i < 200; i++)
        OK(devpool_pool_free(pool, alloc(pool, 1000, old), old));
    void *blocks[] = {alloc(pool, 2 * MIB, old), alloc(pool, 2 * MIB, old)};
    OK(runtime->stream_synchronize(old));
    OK(runtime->stream_destroy(old));
    for (uint64_t i = 0; i < 2; i++) {
        devpool_stream heir = new_stream();
        OK(work->fill(heir, blocks[i], 2 * MIB, i));
        stall(heir);
        OK(work->check(heir, blocks[i], 2 * MIB, i));
        OK(devpool_pool_free(pool, blocks[i], heir));
        OK(runtime->stream_destroy(heir));
    }
    devpool_stream last = new_stream();
    overwrite(pool, 4 * MIB, last, last);
    expect_no_faults();
    finish(pool, gpu);
}

static void *write_on_own_stream(void *pool)
{
    OK(work->select(0));
    overwrite(pool, 4 * MIB, DEVPOOL_STREAM_PER_THREAD, DEVPOOL_STREAM_PER_THREAD);
    return NULL;
}

/* cupy/cupy#5069 */
START_TEST(the_per_thread_stream_is_another_on_every_thread)
{
    devpool_pool *pool = gpu_pool(_i ? 4 * MIB : 0);
    pthread_t thread;
    free_while_in_use(pool, 4 * MIB, DEVPOOL_STREAM_PER_THREAD);
    EXPECT(!pthread_create(&thread, NULL, write_on_own_stream, pool) &&
           !pthread_join(thread, NULL));
    FAILS(devpool_pool_bind_stream(pool, DEVPOOL_STREAM_PER_THREAD), INVALID, "every thread");
    expect_no_faults();
    finish(pool, gpu);
}

START_TEST(unbinding_fences_the_stream)
{
    devpool_pool *pool = gpu_pool(64 * MIB);
    devpool_stream stream = stream_on(pool, true);
    OK(devpool_pool_bind_stream(pool, stream));
    free_while_in_use(pool, 64 * MIB, stream);
    OK(devpool_pool_unbind_stream(pool, stream));
    OK(devpool_pool_unbind_stream(pool, stream));
    FAILS(devpool_pool_unbind_stream(pool, stream), INVALID, "not bound");
    OK(runtime->stream_destroy(stream));
    stream = new_stream();
    overwrite(pool, 64 * MIB, stream, stream);
    EXPECT(stats_of(pool).stream_waits == 1 && stats_of(pool).device_events == 0);
    expect_no_faults();
    finish(pool, gpu);
}

/* Six busy streams take turns, or interleave, with blocks of varying sizes and one that lasts. With
 * `alone` from 0 to 5, only that one makes its calls. Gives the peak of reserved bytes. */
static size_t work_side_by_side(int variant, int alone)
{
    devpool_pool *pool = gpu_pool(0);
    devpool_stream streams[6];
    void *blocks[6][8] = {{0}};
    uint64_t seed = 3;
    for (int s = 0; s < 6; s++)
        streams[s] = stream_on(pool, variant % 2);
    for (int step = 0; step < 2400; step++) {
        int s = variant / 2 ? (int)random_below(&seed, 6) : step / 100 % 6;
        void **slot = &blocks[s][1 + random_below(&seed, 7)];
        size_t size = MIB + random_below(&seed, 200 * MIB);
        if (alone >= 0 && s != alone)
            continue;
        OK(devpool_pool_free(pool, *slot, streams[s]));
        *slot = alloc(pool, size, streams[s]);
        OK(work->fill(streams[s], *slot, size, 1));
        stall(streams[s]);
        if (!blocks[s][0])
            blocks[s][0] = alloc(pool, 32 * MIB, streams[s]);
        for (int b = 1; b < 8 && variant < 2 && step % 100 == 99; b++) {
            OK(devpool_pool_free(pool, blocks[s][b], streams[s]));
            blocks[s][b] = NULL;
        }
    }
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.stream_waits == 0 && s.host_waits == 0 && s.device_events == 0 && s.page_moves == 0);
    check_pool(pool);
    expect_no_faults();
    return s.peak_reserved_bytes;
}

START_TEST(busy_streams_reserve_no_more_than_each_would_alone)
{
    size_t sum = 0;
    for (int s = 0; s < 6; s++)
        sum += work_side_by_side(_i, s);
    ck_assert_uint_le(work_side_by_side(_i, -1), sum);
}

int main(void)
{
    const test_case cases[] = {
        {a_bound_stream_reuses_its_blocks_with_no_driver_call, SIM_ONLY, 3},
        {with_room_to_grow_no_stream_waits, ANYWHERE, 4},
        {completed_memory_changes_streams, ANYWHERE, 2},
        {another_stream_takes_a_block_behind_an_event_wait, ANYWHERE, 2},
        {forbidden_waits_make_the_pool_grow_or_the_host_wait, ANYWHERE, 2},
        {memory_grown_ahead_is_shared_with_no_wait, SIM_ONLY, 2},
        {an_allocation_with_no_stream_takes_only_completed_memory, ANYWHERE, 2},
        {a_free_with_no_stream_waits_for_every_stream, ANYWHERE, 0},
        {a_block_used_on_a_further_stream_keeps_its_bytes, ANYWHERE, 6},
        {a_pinned_block_is_not_reused_under_a_copy, ANYWHERE, 4},
        {short_lived_streams_leave_nothing_behind, ANYWHERE, 2},
        {streams_that_never_come_back_cost_bounded_memory, SIM_ONLY, 0},
        {the_per_thread_stream_is_another_on_every_thread, ANYWHERE, 2},
        {a_free_on_a_new_stream_under_an_old_handle_is_safe, ANYWHERE, 0},
        {a_small_block_is_not_worth_a_wait, SIM_ONLY, 0},
        {unbinding_fences_the_stream, ANYWHERE, 0},
        {busy_streams_reserve_no_more_than_each_would_alone, SIM_ONLY, 4},
    };
    return run_tests("streams", cases, COUNT(cases));
}
