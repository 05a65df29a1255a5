/* Workspaces, and the buffers in them. */
#include "buffer/fixture.h"

static devpool_workspace *new_workspace(const char *device, size_t least)
{
    devpool_workspace *workspace = NULL;
    OK(devpool_workspace_create(pool_of(device), least, &workspace));
    return workspace;
}

static devpool_workspace_info figures(devpool_workspace *workspace)
{
    devpool_workspace_info info = {.struct_size = sizeof info};
    OK(devpool_workspace_get_info(workspace, &info));
    return info;
}

static char *bump(devpool_workspace *workspace, size_t size)
{
    void *ptr = NULL;
    OK(devpool_workspace_alloc(workspace, size, &ptr));
    EXPECT((uintptr_t)ptr % 256 == 0);
    return ptr;
}

static devpool_buffer *buffer_in(devpool_workspace *workspace, size_t size)
{
    return new_buffer_with(size, (devpool_buffer_options){.workspace = workspace});
}

START_TEST(scopes_nest)
{
    begin(0);
    const char *devices[] = {gpu, "pinned", "cpu"};
    devpool_workspace *workspace = new_workspace(devices[_i], 4 * KIB);
    void *ptr = NULL;
    FAILS(devpool_workspace_alloc(workspace, 1, &ptr), INVALID, "no open scope");
    OK(devpool_workspace_open(workspace, NULL));
    char *outer = bump(workspace, 1);
    OK(devpool_workspace_open(workspace, NULL));
    EXPECT(bump(workspace, KIB) == outer + 256 && !bump(workspace, 0));
    FAILS(devpool_workspace_alloc(workspace, SIZE_MAX - 3, &ptr), OUT_OF_MEMORY, "bytes");
    FAILS(devpool_workspace_open(workspace, new_queue()), INVALID, "outermost");
    FAILS(devpool_workspace_destroy(workspace), BUSY, "2 open scopes");
    OK(devpool_workspace_close(workspace));
    EXPECT(bump(workspace, 4 * KIB - 256) == outer + 256);
    EXPECT(figures(workspace).used_bytes == 4 * KIB && figures(workspace).overflows == 0);
    OK(devpool_workspace_close(workspace));
    FAILS(devpool_workspace_close(workspace), INVALID, "no open scope");
    OK(devpool_workspace_destroy(workspace));
    end();
}
END_TEST

static void run_cycle(devpool_workspace *workspace, size_t piece, devpool_queue *queue)
{
    char *pieces[4];
    OK(devpool_workspace_open(workspace, queue));
    for (unsigned char i = 0; i < 4; i++)
        OK(work->fill(stream_of(queue), pieces[i] = bump(workspace, piece), piece, pattern_of(i)));
    for (unsigned char i = 0; i < 4; i++)
        OK(work->check(stream_of(queue), pieces[i], piece, pattern_of(i)));
    OK(devpool_workspace_close(workspace));
}

START_TEST(each_cycle_sizes_the_next)
{
    begin(0);
    devpool_workspace *workspace = new_workspace(gpu, 0);
    run_cycle(workspace, MIB, NULL);
    EXPECT(figures(workspace).overflows == 4 && figures(workspace).peak_bytes == 4 * MIB);
    run_cycle(workspace, MIB, NULL);
    uint64_t allocations = stats_of(pool_of(gpu)).allocations;
    for (int i = 0; i < 6; i++) {
        devpool_queue *queue = new_queue();
        OK(work->spin(stream_of(queue), 2000000));
        run_cycle(workspace, i % 2 ? MIB : MIB - KIB, queue);
        OK(devpool_queue_destroy(queue));
    }
    EXPECT(figures(workspace).overflows == 4 && figures(workspace).block_bytes == 4 * MIB);
    EXPECT(stats_of(pool_of(gpu)).allocations == allocations);
    run_cycle(workspace, KIB, NULL);
    run_cycle(workspace, KIB, NULL);
    EXPECT(figures(workspace).block_bytes == 4 * KIB && figures(workspace).cycles == 10);
    OK(devpool_workspace_destroy(workspace));
    end();
}
END_TEST

START_TEST(a_size_that_no_longer_fits_is_not_insisted_on)
{
    begin(0);
    devpool_workspace *workspace = new_workspace(gpu, 0);
    run_cycle(workspace, 2 * MIB, NULL);
    OK(devpool_limit_set(gpu, 4 * MIB));
    run_cycle(workspace, KIB, NULL);
    run_cycle(workspace, KIB, NULL);
    ck_assert_uint_eq(figures(workspace).block_bytes, 4 * KIB);
    OK(devpool_workspace_destroy(workspace));
    end();
}
END_TEST

START_TEST(a_buffer_ends_with_its_scope)
{
    begin(0);
    devpool_workspace *workspace = new_workspace(_i ? "pinned" : gpu, 2 * KIB);
    devpool_buffer *view = NULL;
    char byte;
    OK(devpool_workspace_open(workspace, NULL));
    devpool_buffer *outer = buffer_in(workspace, KIB);
    OK(devpool_workspace_open(workspace, NULL));
    devpool_buffer *first = buffer_in(workspace, KIB), *inner = buffer_in(workspace, KIB);
    OK(devpool_buffer_view(inner, 0, 1, &view));
    set_on(DEVICE, inner, 1, NULL);
    OK(devpool_buffer_copy(outer, 0, inner, 0, KIB, NULL));

    void *ptr = acquire(inner, HOST, READ, NULL);
    FAILS(devpool_workspace_close(workspace), BUSY, "acquired");
    check_on(DEVICE, first, 0, NULL);
    OK(devpool_buffer_release(inner, ptr, NULL));
    OK(devpool_buffer_destroy(first));
    OK(devpool_workspace_close(workspace));

    FAILS(devpool_buffer_acquire(inner, HOST, READ, NULL, &ptr), INVALID, "has closed");
    FAILS(devpool_buffer_read(view, 0, &byte, 1, NULL), INVALID, "has closed");
    FAILS(devpool_buffer_copy(outer, 0, inner, 0, 1, NULL), INVALID, "has closed");
    check_on(HOST, outer, 1, NULL);
    OK(devpool_workspace_close(workspace));
    OK(devpool_workspace_destroy(workspace));
    end();
    OK(devpool_buffer_destroy(inner));
    OK(devpool_buffer_destroy(view));
    OK(devpool_buffer_destroy(outer));
}
END_TEST

enum {
    STAYS,
    MOVES_OUT,
    ON_HOST
};

START_TEST(memory_is_reused_after_other_queues_are_done_with_it)
{
    begin(0);
    devpool_workspace *workspace = new_workspace(_i == ON_HOST ? "pinned" : gpu, KIB);
    devpool_side side = _i == ON_HOST ? HOST : DEVICE;
    for (unsigned char cycle = 1; cycle < 4; cycle++) {
        devpool_queue *other = new_queue();
        OK(devpool_workspace_open(workspace, NULL));
        devpool_buffer *buffer = buffer_in(workspace, KIB);
        check_on(side, buffer, 0, NULL);
        set_on(side, buffer, cycle, NULL);
        OK(work->spin(stream_of(other), 20000000));
        if (_i == MOVES_OUT)
            OK(devpool_buffer_expand(buffer, 2 * KIB, other));
        check_part(DEVICE, buffer, 0, KIB, cycle, other);
        OK(devpool_buffer_destroy(buffer));
        OK(devpool_workspace_close(workspace));
    }
    ck_assert_uint_eq(figures(workspace).overflows, 0);
    OK(devpool_workspace_destroy(workspace));
    end();
}
END_TEST

START_TEST(host_memory_is_reused_after_its_queues_copies)
{
    begin(0);
    devpool_workspace *workspace = new_workspace("pinned", KIB);
    devpool_queue *queue = new_queue();
    void *device = alloc(pool_of(gpu), KIB, NO_STREAM);
    for (unsigned char cycle = 1; cycle < 4; cycle++) {
        OK(devpool_workspace_open(workspace, queue));
        char *host = memset(bump(workspace, KIB), cycle, KIB);
        OK(work->spin(stream_of(queue), 20000000));
        OK(devpool_copy(device, host, KIB, DEVPOOL_HOST_TO_DEVICE, queue));
        OK(work->check(stream_of(queue), device, KIB, pattern_of(cycle)));
        OK(devpool_workspace_close(workspace));
    }
    OK(devpool_workspace_destroy(workspace));
    expect_no_faults();
}
END_TEST

START_TEST(a_workspace_makes_others_spill_and_is_never_spilled)
{
    begin(2 * MIB);
    devpool_workspace *workspace = new_workspace(gpu, 2 * MIB);
    devpool_buffer *other = new_buffer(2 * MIB);
    set_on(DEVICE, other, 1, NULL);
    OK(devpool_workspace_open(workspace, NULL));
    devpool_buffer *buffer = buffer_in(workspace, 2 * MIB), *refused = NULL;
    devpool_buffer_options options = {sizeof options, .workspace = workspace};
    set_on(DEVICE, buffer, 2, NULL);
    FAILS(devpool_buffer_prefetch(other, NULL), OUT_OF_MEMORY, "limit");
    FAILS(devpool_buffer_create(gpu, DEVPOOL_UINT8, 1, &options, &refused), OUT_OF_MEMORY, "limit");
    FAILS(devpool_buffer_create("cpu", DEVPOOL_UINT8, 1, &options, &refused), INVALID,
          "the workspace is on");
    OK(devpool_workspace_close(workspace));
    OK(devpool_workspace_destroy(workspace));
    check_on(DEVICE, other, 1, NULL);
    OK(devpool_buffer_destroy(other));
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(a_cycle_can_be_captured)
{
    begin(0);
    devpool_workspace *workspace = new_workspace(gpu, _i ? 4 * KIB : 0);
    devpool_queue *queue = new_queue();
    void *graph = NULL;
    if (_i == 2)
        run_cycle(workspace, KIB, NULL);
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    run_cycle(workspace, KIB, queue);
    OK(work->capture_end(stream_of(queue), &graph));
    OK(devpool_workspace_destroy(workspace));
    OK(devpool_pool_trim(pool_of(gpu), 0));
    OK(work->graph_launch(graph, stream_of(queue)));
    OK(work->graph_destroy(graph));
    end();
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {scopes_nest, SIM_ONLY, 3},
        {each_cycle_sizes_the_next, ANYWHERE, 0},
        {a_size_that_no_longer_fits_is_not_insisted_on, SIM_ONLY, 0},
        {a_buffer_ends_with_its_scope, ANYWHERE, 2},
        {memory_is_reused_after_other_queues_are_done_with_it, ANYWHERE, 3},
        {host_memory_is_reused_after_its_queues_copies, ANYWHERE, 0},
        {a_workspace_makes_others_spill_and_is_never_spilled, ANYWHERE, 0},
        {a_cycle_can_be_captured, ANYWHERE, 3},
    };
    return run_tests("workspaces", cases, COUNT(cases));
}
