/* A replay's verification is worth something only if it catches an allocator that is wrong. */
#include "replay/replay.h"
#include "trace/builder.h"
#include <check.h>
#include <stdlib.h>
#include <string.h>

static const char *const devices[] = {"cpu", "pinned", "sim:0"};

static void *only_block;

static devpool_status alloc_one_block(devpool_pool *pool, size_t size, devpool_stream stream,
                                      void **ptr)
{
    if (!only_block)
        DP_TRY(devpool_pool_alloc(pool, size, stream, &only_block));
    *ptr = only_block;
    return DEVPOOL_OK;
}

static devpool_status free_nothing(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    (void)pool;
    (void)ptr;
    (void)stream;
    return DEVPOOL_OK;
}

static devpool_status destroy_with_block(devpool_pool *pool)
{
    DP_TRY(devpool_pool_free(pool, only_block, DEVPOOL_NO_STREAM));
    only_block = NULL;
    return devpool_pool_destroy(pool);
}

/* Two blocks, on the given streams. The first is freed before or after the second is allocated. */
static trace two_blocks(uint64_t size, uint64_t second_stream, bool overlap)
{
    trace_builder builder = {0};
    trace_call first = {.pointer = 0x1000, .size = size, .stream = 0x10};
    trace_call second = {.pointer = 0x2000, .size = size, .stream = second_stream};
    trace made;
    ck_assert_int_eq(trace_add_allocation(&builder, &first), DEVPOOL_OK);
    if (!overlap)
        ck_assert_int_eq(trace_add_free(&builder, &first), DEVPOOL_OK);
    ck_assert_int_eq(trace_add_allocation(&builder, &second), DEVPOOL_OK);
    ck_assert_int_eq(trace_finish(&builder, &made), DEVPOOL_OK);
    trace_builder_destroy(&builder);
    return made;
}

static replay_result replay_on_one_block(const char *device, trace t)
{
    allocator careless = linked_allocator;
    careless.pool_alloc = alloc_one_block;
    careless.pool_free = free_nothing;
    careless.pool_destroy = destroy_with_block;
    replay_options options = {.trace = &t, .allocator = &careless, .passes = 1, .verify = true};
    ck_assert_int_eq(dp_device_get(device, &options.device), DEVPOOL_OK);
    replay_result result;
    replay_run(&options, &result);
    trace_destroy(&t);
    return result;
}

START_TEST(a_block_handed_out_twice_is_caught)
{
    static const uint64_t sizes[] = {1, 8, 13, 4096};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        replay_result result = replay_on_one_block(devices[_i], two_blocks(sizes[i], 0x10, true));
        ck_assert_int_eq(result.status, DEVPOOL_ERROR_DRIVER);
        ck_assert_uint_gt(result.faults, 0);
        ck_assert_ptr_nonnull(strstr(result.error, "verification failed"));
    }
}
END_TEST

START_TEST(reuse_on_the_same_stream_passes)
{
    replay_result result = replay_on_one_block(devices[_i], two_blocks(4099, 0x10, false));
    ck_assert_msg(result.status == DEVPOOL_OK, "%s", result.error);
}
END_TEST

START_TEST(reuse_on_another_stream_without_a_fence_is_caught)
{
    replay_result result = replay_on_one_block("sim:0", two_blocks(4096, 0x20, false));
    ck_assert_uint_gt(result.faults, 0);
}
END_TEST

int main(void)
{
    int device_count = sizeof devices / sizeof *devices;
    TCase *cases = tcase_create("verify");
    tcase_set_timeout(cases, 120);
    tcase_add_loop_test(cases, a_block_handed_out_twice_is_caught, 0, device_count);
    tcase_add_loop_test(cases, reuse_on_the_same_stream_passes, 0, device_count);
    tcase_add_test(cases, reuse_on_another_stream_without_a_fence_is_caught);
    Suite *suite = suite_create("replay");
    suite_add_tcase(suite, cases);

    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
