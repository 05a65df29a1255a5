/* A run's workspace, and the way of its parameters to the card.
 *
 * On the card the parameters are part of the workspace, where stream order keeps runs apart. On the
 * host each run has a slot of the pinned buffer until its copy has completed. A CUDA graph copies
 * at every launch, and at any time, so a capture shares neither: it allocates and frees both on the
 * capturing stream, and the pools keep them for as long as the graph lives. */
#include "plan/runner/runner.h"
#include <stdlib.h>

#define DEFAULT_SLOTS 128
#define DEFAULT_RING_BYTES (16 * DP_MIB)

_Static_assert(DEVPOOL_RUNNER_ALIGNMENT == DP_WORKSPACE_ALIGNMENT, "blocks have slack for it");

size_t dp_arena_bytes(const dp_arena *arena)
{
    return dp_block_lost(arena->block) ? 0 : dp_block_capacity(arena->block);
}

void dp_arena_trim(dp_arena *arena)
{
    dp_block_discard(arena->block, NULL);
    arena->block = NULL;
}

void dp_ring_trim(dp_ring *ring)
{
    dp_block_discard(ring->block, NULL);
    free(ring->copies);
    *ring = (dp_ring){0};
}

static devpool_status allocate_workspace(dp_pass *run, dp_block **block)
{
    devpool_runner *runner = run->runner;
    size_t size =
        run->setup->info.workspace_bytes + dp_block_slack(dp_device_of_pool(runner->arena->pool));
    devpool_status status =
        dp_block_alloc(runner->arena->pool, size, runner->gpu, run->args.queue, block);
    if (status != DEVPOOL_OK)
        return dp_fail(status, "runner '%s' has no workspace: %s", runner->name,
                       devpool_last_error());
    runner->stats.allocations++;
    return DEVPOOL_OK;
}

static devpool_status take_workspace(dp_pass *run)
{
    dp_arena *arena = run->runner->arena;
    size_t size = run->setup->info.workspace_bytes;
    run->workspace = run->args.workspace;
    if (run->workspace || !size)
        return DEVPOOL_OK;
    if (run->captured) {
        DP_TRY(allocate_workspace(run, &run->own_workspace));
        run->workspace = run->own_workspace->ptr;
        return DEVPOOL_OK;
    }
    /* The old block goes first, so that a limit need not have room for both. */
    if (dp_arena_bytes(arena) < size) {
        dp_arena_trim(arena);
        DP_TRY(allocate_workspace(run, &arena->block));
    }
    DP_TRY(dp_block_reserve(arena->block, 0));
    DP_TRY(dp_block_order(arena->block, dp_block_whole(arena->block), true, run->args.queue));
    run->shared = arena->block;
    run->workspace = dp_block_start(arena->block);
    return DEVPOOL_OK;
}

devpool_status dp_pinned_block(dp_device *gpu, size_t size, dp_block **block)
{
    devpool_pool *pool;
    DP_TRY(devpool_default_pool("pinned", &pool));
    return dp_block_alloc(pool, size, gpu, NULL, block);
}

static devpool_status widen_ring(devpool_runner *runner, size_t slot_bytes)
{
    dp_ring ring = {.slot_bytes = slot_bytes, .slots = runner->options.runs_in_flight};
    if (!ring.slots)
        ring.slots = dp_max(2, dp_min(DEFAULT_SLOTS, DEFAULT_RING_BYTES / slot_bytes));
    dp_ring_trim(&runner->ring);
    if (!(ring.copies = calloc(ring.slots, sizeof *ring.copies)))
        return dp_fail_metadata();
    devpool_status status = dp_pinned_block(runner->gpu, ring.slots * slot_bytes, &ring.block);
    if (status != DEVPOOL_OK) {
        free(ring.copies);
        return dp_fail(status, "runner '%s' has no buffer for parameters: %s", runner->name,
                       devpool_last_error());
    }
    runner->ring = ring;
    runner->stats.allocations++;
    return DEVPOOL_OK;
}

static devpool_status take_slot(dp_pass *run)
{
    devpool_runner *runner = run->runner;
    dp_ring *ring = &runner->ring;
    size_t size = run->setup->info.parameter_bytes;
    if (ring->slot_bytes < size || dp_block_lost(ring->block))
        DP_TRY(widen_ring(runner, size));
    DP_TRY(dp_block_reserve(ring->block, 0));
    if (!dp_mark_poll(ring->copies[ring->next])) {
        runner->stats.parameter_waits++;
        DP_TRY(dp_mark_wait(ring->copies[ring->next]));
    }
    run->host_parameters = ring->block->ptr + ring->next * ring->slot_bytes;
    return DEVPOOL_OK;
}

/* The pinned pool follows the graphs of one runtime. A simulated card beside it needs no pinning.
 */
static devpool_status take_plain_for_graph(dp_pass *run)
{
    const devpool_queue *queue = run->args.queue;
    char *ptr = aligned_alloc(DP_PARAMETER_ALIGNMENT, run->setup->info.parameter_bytes);
    devpool_status status =
        ptr ? DP_CALL_RUNTIME(queue->device, graph_retain, queue->stream, free, ptr)
            : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        run->host_parameters = ptr;
    else
        free(ptr);
    return status;
}

static devpool_status take_for_graph(dp_pass *run)
{
    devpool_pool *pool;
    dp_device *gpu = run->runner->gpu;
    DP_TRY(devpool_default_pool("pinned", &pool));
    if (dp_device_of_pool(pool)->runtime != gpu->runtime)
        return take_plain_for_graph(run);
    DP_TRY(dp_block_alloc(pool, run->setup->info.parameter_bytes, gpu, run->args.queue,
                          &run->own_parameters));
    run->host_parameters = run->own_parameters->ptr;
    run->runner->stats.allocations++;
    return DEVPOOL_OK;
}

devpool_status dp_pass_take_memory(dp_pass *run)
{
    DP_TRY(take_workspace(run));
    if (!run->setup->info.parameter_bytes)
        return DEVPOOL_OK;
    if (run->runner->gpu)
        return run->captured ? take_for_graph(run) : take_slot(run);
    run->host_parameters = run->workspace + run->setup->parameter_offset;
    return DEVPOOL_OK;
}

devpool_status dp_pass_send_parameters(dp_pass *run)
{
    const dp_setup *setup = run->setup;
    devpool_queue *queue = run->args.queue;
    dp_ring *ring = &run->runner->ring;
    if (!queue || !setup->info.parameter_bytes)
        return DEVPOOL_OK;
    DP_TRY(devpool_copy(run->workspace + setup->parameter_offset, run->host_parameters,
                        setup->info.parameter_bytes, DEVPOOL_HOST_TO_DEVICE, queue));
    if (!run->captured) {
        ring->copies[ring->next] = dp_mark_now(queue);
        ring->next = (ring->next + 1) % ring->slots;
        dp_block_touch(ring->block, dp_block_whole(ring->block), false, dp_mark_now(queue));
    }
    return DEVPOOL_OK;
}

/* If the free fails now it is made later, and the pool still knows that the graph has the block. */
static void leave_to_graph(dp_block *block, const devpool_queue *queue)
{
    if (block && devpool_pool_free(block->pool, block->ptr, queue->stream) == DEVPOOL_OK)
        dp_block_forget(block);
    else
        dp_block_discard(block, NULL);
}

void dp_pass_leave_memory(dp_pass *run)
{
    devpool_queue *queue = run->args.queue;
    if (!queue)
        return;
    DP_KEEP_LAST_ERROR();
    leave_to_graph(run->own_workspace, queue);
    leave_to_graph(run->own_parameters, queue);
    if (run->shared)
        dp_block_touch(run->shared, dp_block_whole(run->shared), true, dp_mark_now(queue));
    /* A fence that is recorded late, as after a failure here, is right too, but whoever needs this
     * slot would then wait for all the later runs. */
    if (run->host_parameters && !run->captured)
        dp_mark_fence(dp_mark_now(queue));
}
