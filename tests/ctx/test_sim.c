/* The simulated device must catch what it is there to catch. */
#include "ctx/runtime/sim/sim.h"
#include "mutant.h"
#include "support.h"

static void expect_fault(const char *words)
{
    uint64_t faults = 0;
    OK(work->faults(&faults));
    ck_assert_msg(faults && strstr(devpool_last_error(), words), "%s", devpool_last_error());
}

static void *set_up(void)
{
    void *ptr = NULL;
    setenv("DEVPOOL_LOG", "off", 1);
    OK(work->select(0));
    OK(runtime->memory_alloc(4 * MIB, &ptr));
    return ptr;
}

START_TEST(it_catches_a_pool_with_no_event_wait)
{
    set_up();
    const char *device = _i ? mutant_without(FENCE_STREAM_WAIT) : gpu;
    devpool_pool *pool = new_pool(device, (devpool_pool_options){0});
    OK(devpool_limit_set(device, 256 * MIB));
    for (uint64_t round = 0; round < 2; round++) {
        devpool_stream stream = new_stream();
        void *ptr = alloc(pool, 256 * MIB, stream);
        stall(stream);
        OK(work->fill(stream, ptr, 256 * MIB, round));
        OK(devpool_pool_free(pool, ptr, stream));
    }
    if (_i)
        expect_fault("in no order");
    else
        expect_no_faults();
}

START_TEST(it_tells_races_from_ordered_uses)
{
    char *ptr = set_up();
    devpool_stream a = new_stream(), b = new_stream(), c = new_stream();
    OK(work->fill(a, ptr, KIB, 1));
    OK(work->fill(b, ptr + KIB, KIB, 2));
    wait_for(b, a);
    wait_for(c, b);
    OK(work->check(b, ptr, KIB, 1));
    OK(work->check(c, ptr, KIB, 1));
    expect_no_faults();

    OK(work->check(a, ptr, KIB, 1));
    OK(runtime->stream_destroy(a));
    EXPECT(new_stream() == a);
    OK(work->fill(a, ptr + 8, 8, 1));
    expect_fault("in no order");
    OK(work->check(a, ptr, KIB + 1, 1));
    expect_fault("does not hold");
    OK(work->fill(a, ptr + 4 * MIB - 8, 9, 1));
    expect_fault("not mapped");
}

START_TEST(it_follows_waits_through_thousands_of_streams)
{
    char *ptr = set_up();
    devpool_stream first = new_stream(), last = first;
    OK(work->fill(first, ptr, KIB, 1));
    for (int i = 0; i < 6000; i++) {
        devpool_stream next = new_stream();
        if (_i == 0 || i != 3000)
            wait_for(next, last);
        last = next;
    }
    OK(work->fill(last, ptr, KIB, 2));
    if (_i)
        expect_fault("in no order");
    else
        expect_no_faults();
}

START_TEST(a_wait_covers_only_what_came_before_its_event)
{
    char *ptr = set_up();
    devpool_stream a = new_stream(), b = new_stream(), c = new_stream();
    OK(work->fill(a, ptr, KIB, 1));
    OK(work->fill(b, ptr + KIB, KIB, 2));
    wait_for(c, b);
    wait_for(b, a);
    OK(work->fill(c, ptr, KIB, 3));
    expect_fault("in no order");

    OK(work->fill(a, ptr, KIB, 1));
    wait_for(b, a);
    OK(runtime->stream_synchronize(b));
    OK(work->fill(c, ptr, KIB, 3));
    expect_no_faults();
}

START_TEST(it_follows_a_page_through_all_its_addresses)
{
    char *base;
    uint64_t page;
    set_up();
    devpool_stream a = new_stream(), b = new_stream();
    OK(runtime->address_reserve(4 * MIB, (void **)&base));
    OK(runtime->page_create(0, 2 * MIB, &page));
    OK(runtime->page_map(base, 2 * MIB, page));
    OK(runtime->page_map(base + 2 * MIB, 2 * MIB, page));
    OK(work->fill(a, base, 8, 1));
    expect_fault("not mapped");
    OK(runtime->page_access(base, 4 * MIB, 0, true));
    OK(work->fill(a, base, 8, 1));
    OK(work->fill(b, base + 2 * MIB, 8, 2));
    expect_fault("in no order");
    OK(work->fill(a, base, 8, 1));
    OK(runtime->page_unmap(base, 2 * MIB));
    expect_fault("unmapped while");
}

START_TEST(it_defers_work_and_keeps_real_bytes)
{
    void *ptr = set_up();
    unsigned char in[16] = "sixteen bytes..", out[16] = {0};
    devpool_stream stream = new_stream();
    OK(work->fill(stream, ptr, 4 * MIB, 0x2a2a2a2a2a2a2a2au));
    OK(runtime->copy(ptr, in, 7, stream));
    OK(runtime->copy(out, ptr, 9, stream));
    EXPECT(out[0] == 0);
    OK(runtime->stream_synchronize(stream));
    ck_assert_str_eq((char *)out, "sixteen**");
}

START_TEST(it_keeps_to_the_rules_of_capture)
{
    void *event, *graph;
    uint64_t id;
    bool done;
    set_up();
    devpool_stream stream = new_stream();
    OK(runtime->event_create(&event));
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    FAILS(_i == 0   ? dp_sim_stream_id(stream, &id)
          : _i == 1 ? runtime->event_query(event, &done)
          : _i == 2 ? runtime->event_record_all(event)
                    : runtime->synchronize(),
          CAPTURE, "ruined");
    FAILS(work->capture_end(stream, &graph), CAPTURE, "invalidated");
    OK(runtime->event_destroy(event));
}

int main(void)
{
    const test_case cases[] = {
        {it_catches_a_pool_with_no_event_wait, SIM_ONLY, 2},
        {it_tells_races_from_ordered_uses, SIM_ONLY, 0},
        {it_follows_waits_through_thousands_of_streams, SIM_ONLY, 2},
        {a_wait_covers_only_what_came_before_its_event, SIM_ONLY, 0},
        {it_follows_a_page_through_all_its_addresses, SIM_ONLY, 0},
        {it_defers_work_and_keeps_real_bytes, SIM_ONLY, 0},
        {it_keeps_to_the_rules_of_capture, SIM_ONLY, 4},
    };
    return run_tests("sim", cases, COUNT(cases));
}
