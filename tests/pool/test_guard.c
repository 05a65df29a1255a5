/* DEVPOOL_GUARD, on the card, in pinned memory and on the cpu. */
#include "pool/parts.h"
#include "support.h"
#include <devpool/debug.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *device; /* NULL for the card */
    devpool_pool_options options;
} setups[] = {{NULL, {0}},
              {NULL, {.backing = DEVPOOL_BACKING_SEGMENTS}},
              {NULL, {.policy = DEVPOOL_POLICY_POWER2}},
              {"pinned", {0}},
              {"cpu", {0}}};

static const char *device;
static devpool_pool *pool;
static devpool_stream stream;
static char logged[1024];
static int errors;

static void listen(void *arg, devpool_log_level level, const char *message)
{
    (void)arg;
    errors += level == DEVPOOL_LOG_ERROR;
    snprintf(logged, sizeof logged, "%s", message);
}

static void set_up(int i)
{
    setenv("DEVPOOL_GUARD", "on", 1);
    devpool_set_log_hook(listen, NULL);
    errors = 0;
    OK(work->select(0));
    device = setups[i].device ? setups[i].device : gpu;
    pool = new_pool(device, setups[i].options);
    stream = new_stream();
}

/* On a card the write is still queued when this returns. */
static void scribble(char *at, size_t size)
{
    if (pool->is_host) {
        dp_shadow_bytes(pool, (uintptr_t)at, size, true); /* or a sanitized build would end here */
        memset(at, 7, size);
    } else {
        OK(work->spin(stream, 2000000));
        OK(runtime->fill(at, 7, size, stream));
    }
}

static uint64_t found(void)
{
    uint64_t count = UINT64_MAX;
    OK(devpool_pool_check_guards(pool, &count));
    return count;
}

static void expect_report(int count, const void *block, size_t size, const char *rest)
{
    char wanted[512];
    snprintf(wanted, sizeof wanted, "the block of %zu bytes at %p on %s was %s", size, block,
             device, rest);
    ck_assert_int_eq(errors, count);
    ck_assert_str_eq(logged, wanted);
}

START_TEST(blocks_that_are_used_to_their_ends_raise_no_alarm)
{
    static const size_t sizes[] = {1, 255, 256, 1000, MIB - 256, MIB, 2 * MIB, 5 * MIB + 3};
    char *blocks[COUNT(sizes)];
    set_up(_i);
    for (size_t round = 0; round < 3; round++) {
        for (size_t b = 0; b < COUNT(sizes); b++) {
            size_t alignment = (size_t)1 << (round * 8 + b % 3), usable;
            void *start;
            OK(devpool_pool_alloc_aligned(pool, sizes[b], alignment, b % 2 ? stream : NO_STREAM,
                                          (void **)&blocks[b]));
            OK(devpool_pool_find(pool, blocks[b] + sizes[b] - 1, &start, &usable));
            EXPECT((uintptr_t)start % alignment == 0 && start == blocks[b] && usable == sizes[b]);
            scribble(blocks[b], usable);
        }
        check_pool(pool);
        EXPECT(found() == 0 && stats_of(pool).live_bytes == 9 * MIB + 1259);
        for (size_t b = 0; b < COUNT(sizes); b++)
            OK(devpool_pool_free(pool, blocks[b], b % 3 ? stream : NO_STREAM));
        check_pool(pool);
    }
    EXPECT(found() == 0 && !errors);
    expect_no_faults();
    finish(pool, device);
}

START_TEST(a_free_names_the_block_that_was_overrun)
{
    set_up(_i);
    OK(devpool_tag_push("weights"));
    char *before = alloc(pool, 1000, stream), *block = alloc(pool, 1001, stream);
    char *after = alloc(pool, 1000, stream);
    OK(devpool_tag_pop());
    scribble(block + 998, 4);
    OK(devpool_pool_free(pool, before, stream));
    OK(devpool_pool_free(pool, after, stream));
    ck_assert_int_eq(errors, 0);
    OK(devpool_pool_free(pool, block, stream));
    expect_report(1, block, 1001,
                  "overrun: offsets 1001 to 1001 have changed; its tag is \"weights\"");

    block = alloc(pool, 4 * MIB, stream);
    scribble(block - 256, 8);
    OK(devpool_pool_free(pool, block, NO_STREAM));
    expect_report(2, block, 4 * MIB, "underrun: offsets -256 to -249 have changed");
    EXPECT(found() == 2 && stats_of(pool).live_blocks == 0);
    expect_no_faults();
    finish(pool, device);
}

START_TEST(a_check_finds_damage_to_a_live_block_once)
{
    set_up(_i);
    char *block = alloc(pool, 2 * MIB, stream);
    scribble(block + 2 * MIB + 200, 56);
    EXPECT(found() == 1 && !strcmp(devpool_last_error(), logged));
    expect_report(1, block, 2 * MIB, "overrun: offsets 2097352 to 2097407 have changed");
    OK(devpool_pool_free(pool, block, stream));
    EXPECT(found() == 1 && errors == 1);
    finish(pool, device);
}

START_TEST(a_freed_block_is_poisoned_and_a_write_to_it_is_named)
{
    unsigned char bytes[3000], poison[sizeof bytes];
    set_up(_i);
    char *block = alloc(pool, sizeof bytes, stream);
    scribble(block, sizeof bytes);
    OK(devpool_pool_free(pool, block, stream));
    FAILS(devpool_pool_free(pool, block, stream), BAD_POINTER, "twice");
    dp_shadow_bytes(pool, (uintptr_t)block, sizeof bytes, true);
    OK(runtime->copy(bytes, block, sizeof bytes, stream));
    OK(runtime->stream_synchronize(stream));
    EXPECT(!memcmp(bytes, memset(poison, 0xff, sizeof poison), sizeof bytes));

    scribble(block + 16, 4);
    OK(runtime->stream_synchronize(stream));
    OK(devpool_pool_trim(pool, 0));
    expect_report(1, block, sizeof bytes,
                  "written after it was freed: offsets 16 to 19 have changed");
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 0);
    finish(pool, device);
}

static void give_script(char *text, size_t capacity)
{
    snprintf(text, capacity, "model.py:12 in forward\ntrain.py:40 in step\n");
}

START_TEST(the_report_says_where_the_block_was_allocated)
{
    setenv("DEVPOOL_STACKS", "4", 1);
    set_up(0);
    devpool_set_stack_hook(_i ? give_script : NULL);
    char *block = alloc(pool, 10, stream);
    scribble(block, 11);
    OK(devpool_pool_free(pool, block, stream));
    ck_assert_msg(strstr(logged, _i ? "allocated at model.py:12 in forward < train.py:40 in step"
                                    : " < test_guard+0x"),
                  "%s", logged);
}

/* The further stream both reads the block late, which poison would spoil, and overruns it. */
START_TEST(a_further_use_is_waited_for)
{
    set_up(0);
    devpool_stream owner = new_stream();
    char *block = alloc(pool, MIB, owner);
    OK(work->fill(owner, block, MIB, 1));
    wait_for(stream, owner);
    OK(devpool_pool_use(pool, block, stream));
    scribble(block + MIB, 1);
    OK(work->check(stream, block, MIB, 1));
    OK(devpool_pool_free(pool, block, owner));
    ck_assert_int_eq(errors, 1);
    expect_no_faults();
    finish(pool, device);
}

START_TEST(a_graph_keeps_its_bytes_and_its_capture)
{
    void *graph;
    set_up(0);
    char *inside = alloc(pool, MIB, stream), *after = alloc(pool, MIB, stream);
    OK(work->fill(stream, inside, MIB, 1));
    OK(work->fill(stream, after, MIB, 2));
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    char *scratch = alloc(pool, MIB, stream);
    OK(work->fill(stream, scratch, MIB, 3));
    OK(work->check(stream, inside, MIB, 1));
    OK(work->check(stream, after, MIB, 2));
    OK(devpool_pool_use(pool, after, stream));
    OK(devpool_pool_free(pool, scratch, stream));
    OK(devpool_pool_free(pool, inside, stream));
    devpool_stream bystander = new_stream();
    OK(devpool_pool_free(pool, alloc(pool, 100, bystander), bystander));
    FAILS(devpool_pool_check_guards(pool, &(uint64_t){0}), CAPTURE, NULL);
    OK(work->capture_end(stream, &graph));
    OK(devpool_pool_free(pool, after, stream));
    OK(work->graph_launch(graph, stream));
    OK(work->graph_destroy(graph));
    expect_no_faults();
    EXPECT(found() == 0);
    finish(pool, device);
}

START_TEST(the_quarantine_makes_way_under_a_limit)
{
    set_up(_i);
    OK(devpool_limit_set(device, 16 * MIB));
    for (int round = 0; round < 6; round++)
        OK(devpool_pool_free(pool, alloc(pool, round % 2 ? 15 * MIB : 7 * MIB, stream), stream));
    finish(pool, device);
}

START_TEST(without_the_option_there_is_nothing_to_check)
{
    FAILS(devpool_pool_check_guards(gpu_pool(0), &(uint64_t){0}), UNSUPPORTED, "DEVPOOL_GUARD=on");
    FAILS(devpool_pool_check_guards(gpu_pool(0), NULL), INVALID, "NULL");
}

int main(void)
{
    const test_case cases[] = {
        {blocks_that_are_used_to_their_ends_raise_no_alarm, ANYWHERE, COUNT(setups)},
        {a_free_names_the_block_that_was_overrun, ANYWHERE, COUNT(setups)},
        {a_check_finds_damage_to_a_live_block_once, ANYWHERE, COUNT(setups)},
        {a_freed_block_is_poisoned_and_a_write_to_it_is_named, ANYWHERE, COUNT(setups)},
        {the_report_says_where_the_block_was_allocated, SIM_ONLY, 2},
        {a_further_use_is_waited_for, ANYWHERE, 0},
        {a_graph_keeps_its_bytes_and_its_capture, ANYWHERE, 0},
        {the_quarantine_makes_way_under_a_limit, SIM_ONLY, COUNT(setups)},
        {without_the_option_there_is_nothing_to_check, SIM_ONLY, 0},
    };
    return run_tests("guard", cases, COUNT(cases));
}
