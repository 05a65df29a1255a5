/* Frees after a block's marked uses alone, and frees while the host has no memory. */
#include "support.h"

static _Thread_local bool starved;

/* Linked with --wrap. NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,bugprone-macro-*) */
#define WRAP(name, parameters, arguments)                                                          \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters;                                                                \
    void *__wrap_##name parameters                                                                 \
    {                                                                                              \
        return starved ? NULL : __real_##name arguments;                                           \
    }
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(malloc, (size_t size), (size))
WRAP(realloc, (void *ptr, size_t size), (ptr, size))
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,bugprone-macro-*) */

static void free_starved(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    starved = true;
    devpool_status status = devpool_pool_free(pool, ptr, stream);
    starved = false;
    OK(status);
}

static devpool_pool *pool_on(const char *device)
{
    OK(work->select(0));
    return new_pool(device, (devpool_pool_options){0});
}

/* A block that `reader` has yet to check, behind a stall. */
static void *being_read(devpool_pool *pool, size_t size, devpool_stream reader)
{
    void *ptr = alloc(pool, size, NO_STREAM);
    OK(work->fill(reader, ptr, size, 1));
    stall(reader);
    OK(work->check(reader, ptr, size, 1));
    return ptr;
}

START_TEST(a_block_without_uses_is_free_at_once)
{
    devpool_pool *pool = pool_on("pinned");
    devpool_stream other = new_stream();
    void *ptr = alloc(pool, 8 * MIB, NO_STREAM);
    stall(other);
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES));
    FAILS(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES), BAD_POINTER, "freed twice");
    EXPECT(alloc(pool, 8 * MIB, NO_STREAM) == ptr && !is_idle(other));
    FAILS(devpool_pool_use(pool, ptr, DEVPOOL_STREAM_USES), INVALID, "DEVPOOL_STREAM_USES");
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES));
    EXPECT(stats_of(pool).events == 0 && stats_of(pool).device_events == 0);
    finish(pool, "pinned");
}

START_TEST(a_block_waits_for_its_uses_up_to_the_free_and_for_nothing_else)
{
    const char *device = _i / 2 ? gpu : "pinned";
    devpool_pool *pool = pool_on(device);
    devpool_stream quick = new_stream(), slow = _i % 2 ? NULL : new_stream(), other = new_stream();
    void *spare = alloc(pool, 8 * MIB, NO_STREAM), *ptr = alloc(pool, 8 * MIB, NO_STREAM);
    OK(devpool_pool_use(pool, ptr, quick));
    OK(devpool_pool_use(pool, ptr, slow));
    stall(slow);
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES));
    OK(runtime->stream_synchronize(quick));
    void *next = alloc(pool, 8 * MIB, NO_STREAM);
    EXPECT(next != ptr && !is_idle(slow));

    OK(runtime->stream_synchronize(slow));
    stall(other);
    stall(slow);
    EXPECT(alloc(pool, 8 * MIB, NO_STREAM) == ptr && !is_idle(other) && !is_idle(slow));
    devpool_pool_stats stats = stats_of(pool);
    EXPECT(stats.events == 2 && stats.device_events == 0 && stats.host_waits == 0);
    for (void **each = (void *[]){ptr, next, spare, NULL}; *each; each++)
        OK(devpool_pool_free(pool, *each, DEVPOOL_STREAM_USES));
    finish(pool, device);
}

START_TEST(a_use_is_not_fenced_while_its_stream_captures)
{
    devpool_pool *pool = pool_on("pinned");
    devpool_stream stream = new_stream();
    void *ptr = being_read(pool, 8 * MIB, stream), *graph;
    OK(devpool_pool_use(pool, ptr, stream));
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    OK(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES));
    OK(work->capture_end(stream, &graph));
    OK(work->graph_destroy(graph));
    ck_assert_uint_eq(stats_of(pool).events, 0);
    devpool_stream writer = new_stream();
    overwrite(pool, 8 * MIB, writer, writer);
    expect_no_faults();
    finish(pool, "pinned");
}

START_TEST(many_blocks_are_freed_without_host_memory)
{
    static void *blocks[200000];
    const char *device = (const char *[]){"pinned", gpu, "cpu"}[_i];
    devpool_pool *pool = pool_on(device);
    devpool_stream known = new_stream();
    devpool_stream streams[] = {known,     new_stream(),         NULL,
                                NO_STREAM, DEVPOOL_STREAM_OWNER, DEVPOOL_STREAM_USES};
    size_t count = _i ? COUNT(blocks) / 100 : COUNT(blocks);
    for (size_t i = 0; i < count; i++) {
        blocks[i] = alloc(pool, 512, known);
        if (i % 7 == 0)
            OK(devpool_pool_use(pool, blocks[i], known));
    }
    for (size_t i = 0; i < count; i++)
        free_starved(pool, blocks[i], streams[i % COUNT(streams)]);
    ck_assert_uint_eq(stats_of(pool).live_blocks, 0);
    check_pool(pool);
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).reserved_bytes, 0);
    finish(pool, device);
}

START_TEST(a_free_without_host_memory_keeps_stream_order)
{
    const char *device = _i / 2 ? gpu : "pinned";
    devpool_pool *pool = pool_on(device);
    OK(devpool_limit_set(device, 8 * MIB));
    devpool_stream reader = new_stream(), writer = new_stream();
    void *ptr = being_read(pool, 8 * MIB, reader);
    if (_i % 2)
        OK(devpool_pool_use(pool, ptr, reader));
    free_starved(pool, ptr, reader);
    EXPECT(!is_idle(reader));
    overwrite(pool, 8 * MIB, writer, writer);
    expect_no_faults();
    finish(pool, device);
}

/* The pool cannot learn when a graph that it has no record of is gone. */
START_TEST(a_graph_keeps_what_is_freed_in_its_capture_without_host_memory)
{
    devpool_pool *pool = pool_on("pinned");
    devpool_stream stream = new_stream();
    void *ptr = alloc(pool, 8 * MIB, stream), *graph;
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    if (_i)
        OK(devpool_pool_use(pool, ptr, stream));
    free_starved(pool, ptr, stream);
    OK(work->capture_end(stream, &graph));
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, 8 * MIB);
    OK(work->graph_destroy(graph));
    OK(runtime->synchronize());
    OK(devpool_pool_trim(pool, 0));
    ck_assert_uint_eq(stats_of(pool).pending_bytes, _i ? 0 : 8 * MIB);
    check_pool(pool);
}

int main(void)
{
    const test_case cases[] = {
        {a_block_without_uses_is_free_at_once, ANYWHERE, 0},
        {a_block_waits_for_its_uses_up_to_the_free_and_for_nothing_else, ANYWHERE, 4},
        {a_use_is_not_fenced_while_its_stream_captures, ANYWHERE, 0},
        {many_blocks_are_freed_without_host_memory, ANYWHERE, 3},
        {a_free_without_host_memory_keeps_stream_order, ANYWHERE, 4},
        {a_graph_keeps_what_is_freed_in_its_capture_without_host_memory, ANYWHERE, 2},
    };
    return run_tests("frees", cases, COUNT(cases));
}
