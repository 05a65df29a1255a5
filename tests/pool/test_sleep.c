/* Regions, and sleep, offload and wake. */
#include "support.h"
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct block {
    char *ptr;
    size_t size;
} block;

static devpool_pool *pool;
static char warning[1024];

static void keep_warning(void *arg, devpool_log_level level, const char *message)
{
    (void)arg, (void)level;
    snprintf(warning, sizeof warning, "%s", message);
}

static void start(size_t limit)
{
    OK(work->select(0));
    OK(devpool_limit_set(gpu, limit));
    OK(devpool_default_pool(gpu, &pool));
    devpool_set_log_hook(keep_warning, NULL);
}

static block make(const char *region, size_t size)
{
    OK(region ? devpool_region_push(region) : devpool_region_push_none());
    block b = {alloc(pool, size, NULL), size};
    OK(devpool_region_pop());
    OK(work->fill(NULL, b.ptr, size, (uintptr_t)b.ptr));
    return b;
}

static void verify(block b)
{
    OK(work->check(NULL, b.ptr, b.size, (uintptr_t)b.ptr));
    expect_no_faults();
    check_pool(pool);
}

static devpool_region_stats region_of(const char *name)
{
    devpool_region_stats stats = {.struct_size = sizeof stats};
    OK(devpool_region_get_stats(name, &stats));
    return stats;
}

static size_t free_on_gpu(void)
{
    size_t free_bytes, total_bytes;
    OK(runtime->memory_info(&free_bytes, &total_bytes));
    return free_bytes;
}

START_TEST(a_region_leaves_and_comes_back_and_the_rest_works_on)
{
    start(_i ? 1 * GIB : 0);
    block a[8], b[8], outside[8];
    for (size_t i = 0; i < COUNT(a); i++) {
        size_t size = i % 2 ? 3000 + 8 * i : 21 * MIB + 4096 * i;
        a[i] = make("a", size), b[i] = make("b", size), outside[i] = make(NULL, size);
    }
    stall(NULL);
    size_t before = free_on_gpu(), held = limit_of(gpu).held_bytes;
    devpool_region_stats awake = region_of("a");
    OK(devpool_sleep("a", 0));
    devpool_region_stats asleep = region_of("a");
    EXPECT(!asleep.reserved_bytes && asleep.live_bytes == awake.live_bytes && !*warning);
    EXPECT(free_on_gpu() + 2 * MIB >= before + awake.reserved_bytes);
    EXPECT(limit_of(gpu).held_bytes == held - awake.reserved_bytes);
    EXPECT(asleep.copied_bytes >= awake.live_bytes &&
           asleep.copied_bytes < awake.live_bytes + 8 * KIB);
    EXPECT(limit_of("pinned").held_bytes == asleep.host_copy_bytes);
    EXPECT(stats_of(pool).asleep_bytes == asleep.asleep_bytes &&
           asleep.asleep_bytes >= awake.live_bytes);
    for (size_t i = 0; i < COUNT(a); i++)
        verify(b[i]), verify(outside[i]), verify(make(NULL, 5 * MIB));
    OK(devpool_wake("a"));
    for (size_t i = 0; i < COUNT(a); i++)
        verify(a[i]);
    EXPECT(!region_of("a").asleep_bytes && region_of("a").reserved_bytes <= awake.reserved_bytes);
}

START_TEST(the_simulated_card_reports_a_touch_of_a_sleeping_block)
{
    uint64_t faults;
    start(0);
    block b = make("a", MIB);
    OK(devpool_sleep("a", 0));
    OK(work->check(NULL, b.ptr, b.size, (uintptr_t)b.ptr));
    OK(work->faults(&faults));
    EXPECT(faults && strstr(devpool_last_error(), "sleeps"));
}

START_TEST(with_no_name_everything_sleeps_and_new_blocks_work)
{
    start(64 * MIB);
    block in = make("a", 20 * MIB), out = make(NULL, 30 * MIB + 512), small = make(NULL, 512);
    OK(devpool_sleep(NULL, 0));
    EXPECT(!limit_of(gpu).held_bytes);
    block later = make(NULL, 40 * MIB), tiny = make(NULL, 512);
    verify(later), verify(tiny);
    FAILS(devpool_wake(NULL), OUT_OF_MEMORY, "for lack of 54 MiB");
    EXPECT(strstr(devpool_last_error(), "limit of 64 MiB") && !region_of("a").reserved_bytes);
    OK(devpool_pool_free(pool, later.ptr, NULL));
    OK(devpool_wake(NULL));
    verify(in), verify(out), verify(small), verify(tiny);
}

START_TEST(only_live_bytes_are_copied_and_only_their_pages_come_back)
{
    block blocks[64];
    start(0);
    OK(devpool_region_push("a"));
    OK(devpool_pool_grow(pool, 256 * MIB));
    OK(devpool_region_pop());
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = make("a", 4 * MIB);
    for (size_t i = 0; i < COUNT(blocks); i++)
        if (i % 8)
            OK(devpool_pool_free(pool, blocks[i].ptr, NULL));
    OK(devpool_sleep("a", 0));
    EXPECT(region_of("a").copied_bytes == 32 * MIB && region_of("a").host_copy_bytes == 32 * MIB);
    OK(devpool_wake("a"));
    EXPECT(region_of("a").reserved_bytes == 32 * MIB);
    for (size_t i = 0; i < COUNT(blocks); i += 8)
        verify(blocks[i]);
}

START_TEST(a_discarded_region_takes_no_host_memory)
{
    start(0);
    block b = make("cache", 40 * MIB);
    OK(devpool_sleep("cache", 0));
    OK(devpool_wake("cache"));
    OK(devpool_sleep("cache", DEVPOOL_SLEEP_DISCARD));
    EXPECT(!limit_of("pinned").held_bytes && !limit_of(gpu).held_bytes);
    OK(devpool_wake("cache"));
    EXPECT(!region_of("cache").copied_bytes);
    OK(work->fill(NULL, b.ptr, b.size, (uintptr_t)b.ptr));
    verify(b);
}

START_TEST(unchanged_copies_only_what_has_no_copy)
{
    start(0);
    block old = make("a", 9 * MIB), freed = make("a", 4096), small = make("a", 4096);
    OK(devpool_sleep("a", DEVPOOL_SLEEP_UNCHANGED));
    EXPECT(region_of("a").copied_bytes == 9 * MIB + 8192);
    OK(devpool_wake("a"));
    OK(devpool_pool_free(pool, freed.ptr, NULL));
    block added = make("a", 4096);
    OK(work->fill(NULL, added.ptr, added.size, 77));
    OK(devpool_pool_trim(pool, 1));
    OK(devpool_sleep("a", DEVPOOL_SLEEP_UNCHANGED));
    EXPECT(region_of("a").copied_bytes == 4096);
    OK(devpool_wake("a"));
    OK(work->check(NULL, added.ptr, added.size, 77));
    verify(old), verify(small);

    devpool_pool *pinned;
    OK(devpool_default_pool("pinned", &pinned));
    OK(devpool_pool_trim(_i ? pinned : pool, 0));
    EXPECT(!limit_of("host").held_bytes);
    OK(devpool_sleep("a", DEVPOOL_SLEEP_UNCHANGED));
    OK(devpool_pool_trim(_i ? pinned : pool, 0));
    EXPECT(region_of("a").copied_bytes == 9 * MIB + 8192);
    OK(devpool_wake("a"));
    verify(old), verify(small);
}

START_TEST(a_write_while_offloaded_outdates_the_copies)
{
    start(0);
    block b = make("a", 6 * MIB);
    OK(devpool_sleep("a", 0));
    OK(devpool_offload("a"));
    verify(b);
    OK(work->fill(NULL, b.ptr, b.size, 5));
    OK(devpool_wake("a"));
    OK(devpool_sleep("a", DEVPOOL_SLEEP_UNCHANGED));
    OK(devpool_wake("a"));
    OK(work->check(NULL, b.ptr, b.size, 5));
    expect_no_faults();
}

START_TEST(the_host_limits_hold_and_kept_copies_make_way)
{
    start(0);
    OK(devpool_limit_set(_i ? "host" : "pinned", 48 * MIB));
    block a = make("a", 32 * MIB), b = make("b", 32 * MIB);
    OK(devpool_sleep("a", 0));
    FAILS(devpool_sleep("b", 0), OUT_OF_MEMORY, "for lack of 32 MiB on the host");
    FAILS(devpool_offload("b"), OUT_OF_MEMORY, "Nothing has moved");
    verify(b), verify(make("b", KIB));
    OK(devpool_wake("a"));
    FAILS(devpool_sleep(NULL, 0), OUT_OF_MEMORY, "limit of 48 MiB");
    verify(a), verify(b);
    OK(devpool_sleep("b", 0));
    EXPECT(limit_of("host").peak_held_bytes <= 48 * MIB);
    OK(devpool_wake("b"));
    verify(b);
}

START_TEST(a_wake_takes_the_room_that_other_pools_cache)
{
    start(64 * MIB);
    block a = make("a", 48 * MIB);
    OK(devpool_sleep("a", 0));
    free_while_in_use(pool, 60 * MIB, new_stream());
    OK(devpool_wake("a"));
    verify(a);
    EXPECT(limit_of(gpu).peak_held_bytes <= 64 * MIB);
}

START_TEST(a_sleeping_block_can_be_freed)
{
    start(0);
    block a = make("a", 300 * MIB), b = make("a", 3 * MIB), c = make("a", KIB), d = make("a", KIB);
    devpool_stream streams[] = {NULL, NO_STREAM, new_stream(), DEVPOOL_STREAM_OWNER};
    OK(devpool_sleep("a", 0));
    size_t copies = region_of("a").host_copy_bytes;
    OK(devpool_pool_free(pool, a.ptr, streams[_i]));
    OK(devpool_free_async(c.ptr, streams[_i]));
    FAILS(devpool_pool_free(pool, c.ptr, NULL), BAD_POINTER, "twice");
    check_pool(pool);
    EXPECT(region_of("a").asleep_bytes == 6 * MIB && region_of("a").host_copy_bytes < copies);
    OK(devpool_wake("a"));
    EXPECT(region_of("a").reserved_bytes == 6 * MIB);
    verify(b), verify(d), verify(make("a", 200 * MIB));
}

START_TEST(misuse_has_a_defined_outcome)
{
    void *ptr = NULL, *graph;
    start(0);
    block b = make("a", 4 * MIB);
    FAILS(devpool_sleep("b", 0), INVALID, "no region \"b\"");
    OK(devpool_tag_push("plain"));
    FAILS(devpool_wake("plain"), INVALID, "plain tag");
    FAILS(devpool_region_pop(), INVALID, "is a tag");
    OK(devpool_tag_pop());
    FAILS(devpool_region_pop(), INVALID, "no region");
    FAILS(devpool_region_push(NULL), INVALID, "1 to 127");
    FAILS(devpool_sleep("a", 4), INVALID, "flags");
    FAILS(devpool_sleep("a", DEVPOOL_SLEEP_DISCARD | DEVPOOL_SLEEP_UNCHANGED), INVALID, "both");
    FAILS(devpool_pool_sleep(new_pool("cpu", (devpool_pool_options){0}), 0), UNSUPPORTED, "cpu");

    devpool_stream stream = new_stream();
    if (_i)
        OK(devpool_capture_begin());
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    OK(devpool_pool_free(pool, alloc(pool, KIB, stream), stream));
    FAILS(devpool_sleep("a", 0), CAPTURE, "capture");
    OK(work->capture_end(stream, &graph));
    OK(work->graph_destroy(graph));
    if (_i)
        OK(devpool_capture_end());
    verify(b), verify(make("a", KIB));

    OK(devpool_wake("a"));
    OK(devpool_sleep("a", 0));
    OK(devpool_sleep("a", DEVPOOL_SLEEP_DISCARD));
    OK(devpool_region_push("a"));
    FAILS(devpool_pool_alloc(pool, KIB, NULL, &ptr), BUSY, "\"a\" is asleep");
    OK(devpool_region_pop());
    FAILS(devpool_share_export(pool, b.ptr, &(devpool_share_handle){0}), UNSUPPORTED, "asleep");
    OK(devpool_wake("a"));
    OK(devpool_wake("a"));
    verify(b);
}

START_TEST(exported_blocks_buffers_and_whole_blocks_stay_and_are_reported)
{
    devpool_buffer *buffer;
    void *whole, *side;
    start(0);
    OK(devpool_pool_alloc_whole(pool, 4 * MIB, &whole));
    block exported = make("a", 8 * MIB), plain = make("a", 100 * MIB);
    OK(devpool_share_export(pool, exported.ptr, &(devpool_share_handle){0}));
    OK(devpool_region_push("a"));
    OK(devpool_buffer_create(gpu, DEVPOOL_UINT8, 4 * KIB, NULL, &buffer));
    OK(devpool_buffer_acquire(buffer, DEVPOOL_DEVICE, DEVPOOL_WRITE, NULL, &side));
    OK(devpool_region_pop());
    OK(devpool_sleep(NULL, 0));
    EXPECT(region_of("a").reserved_bytes == 10 * MIB && stats_of(pool).reserved_bytes == 14 * MIB);
    EXPECT(strstr(warning, "14 MiB of the default pools could not leave"));
    OK(work->fill(NULL, side, 4 * KIB, 1));
    OK(work->fill(NULL, whole, 4 * MIB, 1));
    verify(exported);
    OK(devpool_wake(NULL));
    verify(plain);
}

START_TEST(a_graph_runs_again_after_its_memory_has_slept)
{
    void *graph;
    start(0);
    devpool_stream stream = new_stream();
    block input = make("a", 3 * MIB);
    expect_no_faults();
    OK(devpool_region_push("a"));
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    overwrite(pool, 30 * MIB, stream, stream);
    OK(work->check(stream, input.ptr, input.size, (uintptr_t)input.ptr));
    OK(devpool_pool_free(pool, input.ptr, stream));
    OK(work->capture_end(stream, &graph));
    OK(devpool_region_pop());
    for (int round = 0; round < 2; round++) {
        OK(work->graph_launch(graph, stream));
        OK(devpool_sleep("a", 0));
        EXPECT(!limit_of(gpu).held_bytes);
        OK(devpool_wake("a"));
    }
    OK(work->graph_launch(graph, stream));
    OK(devpool_sleep("a", 0));
    OK(work->graph_destroy(graph));
    OK(devpool_pool_trim(pool, 0));
    expect_no_faults();
    check_pool(pool);
    EXPECT(on_gpu || !(region_of("a").asleep_bytes + limit_of("host").held_bytes));
}

START_TEST(offloaded_blocks_stay_usable_and_later_ones_join_them)
{
    start(64 * MIB);
    block a = make("state", 40 * MIB), small = make("state", 300);
    OK(devpool_offload("state"));
    EXPECT(!limit_of(gpu).held_bytes && limit_of("host").peak_held_bytes == 42 * MIB);
    block later = make("state", 100 * MIB), beside = make(NULL, 64 * MIB);
    verify(a), verify(small), verify(later), verify(beside);
    EXPECT(on_gpu || (dp_sim_is_on_host(later.ptr) && !dp_sim_is_on_host(beside.ptr)));
    EXPECT(region_of("state").host_bytes >= 142 * MIB && !stats_of(pool).overflow_bytes);
    FAILS(devpool_wake("state"), OUT_OF_MEMORY, "limit of 64 MiB");
    verify(a), verify(later);
    OK(devpool_pool_free(pool, later.ptr, NULL));
    OK(devpool_pool_free(pool, beside.ptr, NULL));
    OK(devpool_wake("state"));
    EXPECT(!limit_of("host").held_bytes);
    verify(a), verify(small), verify(make("state", 8 * MIB));
    EXPECT(!stats_of(pool).host_bytes);
}

START_TEST(a_region_can_be_offloaded_before_it_has_blocks)
{
    start(16 * MIB);
    OK(devpool_region_push("state"));
    OK(devpool_region_pop());
    OK(devpool_offload("state"));
    verify(make("state", 64 * MIB));
    EXPECT(!limit_of(gpu).peak_held_bytes);
}

START_TEST(any_pool_of_pages_can_sleep)
{
    OK(work->select(0));
    pool = new_pool(gpu, (devpool_pool_options){.page_size = _i ? 8 * MIB : 0});
    block b = {alloc(pool, 21 * MIB, NULL), 21 * MIB};
    OK(work->fill(NULL, b.ptr, b.size, (uintptr_t)b.ptr));
    OK(devpool_sleep(NULL, 0));
    verify(b);
    OK(devpool_pool_offload(pool));
    verify(b);
    OK(devpool_pool_wake(pool));
    OK(devpool_pool_sleep(pool, 0));
    EXPECT(!stats_of(pool).reserved_bytes);
    OK(devpool_pool_wake(pool));
    verify(b);
    OK(devpool_pool_sleep(pool, 0));
    OK(devpool_pool_free(pool, b.ptr, NULL));
    finish(pool, gpu);
    EXPECT(!limit_of("host").held_bytes);
}

static void *allocate_elsewhere(void *arg)
{
    EXPECT(!devpool_region_current());
    OK(work->select(0));
    *(void **)arg = alloc(pool, 2 * MIB, NULL);
    return NULL;
}

START_TEST(the_default_pool_answers_for_its_regions)
{
    void *other, *start_of;
    pthread_t thread;
    devpool_tag_stats tag = {.struct_size = sizeof tag};
    start(0);
    devpool_stream stream = stream_on(pool, true);
    OK(devpool_pool_free(pool, alloc(pool, 10 * MIB, NULL), NULL));
    OK(devpool_region_push("a"));
    OK(devpool_tag_push("inner"));
    EXPECT(!strcmp(devpool_region_current(), "a"));
    char *inner = alloc(pool, 4 * MIB, stream);
    OK(devpool_tag_pop());
    char *own = alloc(pool, 8 * MIB, stream);
    EXPECT(!pthread_create(&thread, NULL, allocate_elsewhere, &other) &&
           !pthread_join(thread, NULL));
    OK(devpool_region_pop());
    EXPECT(region_of("a").live_bytes == 12 * MIB && stats_of(pool).live_bytes == 14 * MIB);
    OK(devpool_pool_get_tag_stats(pool, 0, &tag));
    EXPECT(!strcmp(tag.tag, "a") && tag.live_bytes == 8 * MIB);
    OK(devpool_pool_find(pool, own + MIB, &start_of, NULL));
    EXPECT(start_of == own && devpool_owns(own));
    OK(devpool_pool_use(pool, own, new_stream()));
    OK(devpool_pool_free(pool, own, stream));
    OK(devpool_pool_free(pool, inner, stream));
    OK(devpool_pool_free(pool, other, NULL));
    OK(devpool_pool_unbind_stream(pool, stream));
    OK(runtime->stream_destroy(stream));
    devpool_pool_stats s = stats_of(pool);
    EXPECT(s.peak_live_bytes == 14 * MIB && s.allocations == 4 &&
           s.reserved_bytes == limit_of(gpu).held_bytes);
    OK(devpool_pool_trim(pool, 0));
    EXPECT(!limit_of(gpu).held_bytes);
    expect_no_faults();
}

START_TEST(two_cards_sleep_together_or_not_at_all)
{
    devpool_pool *second;
    setenv("DEVPOOL_SIM_CARDS", "2", 1);
    start(0);
    OK(devpool_default_pool("sim:1", &second));
    OK(devpool_pool_grant_peer(pool, "sim:1"));
    block b = make("a", 8 * MIB);
    OK(devpool_region_push("a"));
    alloc(second, 8 * MIB, NO_STREAM);
    OK(devpool_region_pop());
    OK(devpool_sleep("a", 0));
    OK(devpool_limit_set(_i ? "sim:0" : "sim:1", 4 * MIB));
    FAILS(devpool_wake("a"), OUT_OF_MEMORY, "limit of 4 MiB");
    EXPECT(!limit_of("sim:all").held_bytes);
    OK(devpool_limit_set(_i ? "sim:0" : "sim:1", 0));
    OK(devpool_wake("a"));
    EXPECT(dp_sim_peer_can_reach(b.ptr, 1));
    verify(b);
}

START_TEST(a_forked_child_moves_nothing)
{
    int status;
    start(0);
    block b = make("a", 4 * MIB);
    OK(devpool_sleep("a", 0));
    pid_t child = fork();
    if (!child)
        _exit(devpool_wake("a") != DEVPOOL_ERROR_FORKED);
    EXPECT(waitpid(child, &status, 0) == child && !status);
    OK(devpool_wake("a"));
    verify(b);
}

int main(void)
{
    const test_case cases[] = {
        {a_region_leaves_and_comes_back_and_the_rest_works_on, ANYWHERE, 2},
        {the_simulated_card_reports_a_touch_of_a_sleeping_block, SIM_ONLY, 0},
        {with_no_name_everything_sleeps_and_new_blocks_work, ANYWHERE, 0},
        {only_live_bytes_are_copied_and_only_their_pages_come_back, ANYWHERE, 0},
        {a_discarded_region_takes_no_host_memory, ANYWHERE, 0},
        {unchanged_copies_only_what_has_no_copy, ANYWHERE, 2},
        {a_write_while_offloaded_outdates_the_copies, ANYWHERE, 0},
        {the_host_limits_hold_and_kept_copies_make_way, SIM_ONLY, 2},
        {a_wake_takes_the_room_that_other_pools_cache, ANYWHERE, 0},
        {a_sleeping_block_can_be_freed, SIM_ONLY, 4},
        {misuse_has_a_defined_outcome, ANYWHERE, 2},
        {exported_blocks_buffers_and_whole_blocks_stay_and_are_reported, ANYWHERE, 0},
        {a_graph_runs_again_after_its_memory_has_slept, ANYWHERE, 0},
        {offloaded_blocks_stay_usable_and_later_ones_join_them, ANYWHERE, 0},
        {a_region_can_be_offloaded_before_it_has_blocks, ANYWHERE, 0},
        {any_pool_of_pages_can_sleep, ANYWHERE, 2},
        {the_default_pool_answers_for_its_regions, ANYWHERE, 0},
        {two_cards_sleep_together_or_not_at_all, SIM_ONLY, 2},
        {a_forked_child_moves_nothing, SIM_ONLY, 0},
    };
    return run_tests("sleep", cases, COUNT(cases));
}
