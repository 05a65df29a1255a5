/* Workspaces. What is handed out is for work on the cycle's queue, so closing a scope only has to
 * order that queue after the other queues that used the scope's buffers. */
#include "buffer/storage.h"
#include <devpool/workspace.h>
#include <stdlib.h>

/* What ends with a scope: a buffer, or memory that did not fit in the block. */
typedef struct member {
    dp_storage *storage;
    dp_block *place; /* of the buffer; it keeps its touches even if the buffer moves out */
    dp_block *overflow;
} member;

/* The state to go back to. */
typedef struct scope {
    size_t offset, used, members;
} scope;

struct devpool_workspace {
    pthread_mutex_t lock;
    devpool_pool *pool;
    dp_device *device;
    devpool_side side;
    size_t least, wanted;
    dp_block *block;
    dp_queue_ref queue; /* of this cycle, or the last */
    scope now;
    size_t peak;
    scope *scopes;
    size_t depth, scope_capacity;
    member *members;
    size_t member_capacity;
    uint64_t cycles, overflows;
};

/* Until the end of the enclosing block. Returns from the caller after a failure. */
#define LOCK(workspace)                                                                            \
    DP_TRY((workspace) ? dp_lock(&(workspace)->lock)                                               \
                       : dp_fail(DEVPOOL_ERROR_INVALID, "the workspace is NULL"));                 \
    DP_UNLOCK_AT_END(&(workspace)->lock)

devpool_status devpool_workspace_create(devpool_pool *pool, size_t least_bytes,
                                        devpool_workspace **out)
{
    dp_device *gpu, *host;
    if (!out)
        return dp_fail_null("workspace");
    DP_TRY(dp_check_size(least_bytes, 1));
    if (!pool)
        DP_TRY(devpool_default_pool(NULL, &pool));
    DP_TRY(dp_buffer_gpu(dp_device_of_pool(pool)->name, &gpu, &host));
    DP_TRY(dp_spill_start());
    devpool_workspace *workspace = malloc(sizeof *workspace);
    if (!workspace)
        return dp_fail_metadata();
    *workspace = (devpool_workspace){.lock = PTHREAD_MUTEX_INITIALIZER,
                                     .pool = pool,
                                     .device = gpu ? gpu : host,
                                     .side = gpu ? DEVPOOL_DEVICE : DEVPOOL_HOST,
                                     .least = dp_round_up(least_bytes, DP_WORKSPACE_ALIGNMENT)};
    workspace->wanted = workspace->least;
    *out = workspace;
    return DEVPOOL_OK;
}

static devpool_status check_closed(const devpool_workspace *workspace)
{
    return workspace->depth
               ? dp_fail(DEVPOOL_ERROR_BUSY, "the workspace has %zu open scopes", workspace->depth)
               : DEVPOOL_OK;
}

devpool_status devpool_workspace_destroy(devpool_workspace *workspace)
{
    if (!workspace)
        return DEVPOOL_OK;
    DP_TRY(check_closed(workspace));
    dp_block_discard(workspace->block, NULL);
    pthread_mutex_destroy(&workspace->lock);
    free(workspace->scopes);
    free(workspace->members);
    free(workspace);
    dp_blocks_reap();
    return DEVPOOL_OK;
}

static devpool_status take_block(devpool_workspace *workspace, size_t size, devpool_queue *queue,
                                 dp_block **block)
{
    return dp_block_alloc(workspace->pool, size + dp_block_slack(workspace->device),
                          queue ? queue->device : NULL,
                          workspace->side == DEVPOOL_DEVICE ? queue : NULL, block);
}

static devpool_status begin_cycle(devpool_workspace *workspace, devpool_queue *queue)
{
    bool on_gpu = workspace->side == DEVPOOL_DEVICE;
    if (on_gpu || queue)
        DP_TRY(dp_queue_resolve(queue, on_gpu ? workspace->device : NULL, &queue));
    if (dp_block_lost(workspace->block) ||
        dp_block_capacity(workspace->block) != workspace->wanted) {
        dp_block_discard(workspace->block, NULL);
        workspace->block = NULL;
    }
    if (!workspace->block && workspace->wanted) {
        devpool_status status = take_block(workspace, workspace->wanted, queue, &workspace->block);
        /* What was learnt is only a guess, and this cycle may need less. */
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY || workspace->wanted == workspace->least)
            DP_TRY(status);
    }
    dp_block *block = workspace->block;
    if (on_gpu && block && dp_block_hazard(block, dp_block_whole(block), true, queue)) {
        uint64_t capture;
        DP_TRY(dp_queue_capture(queue, &capture));
        DP_TRY(capture ? dp_block_order_for_capture(block, dp_block_whole(block), true)
                       : dp_block_order(block, dp_block_whole(block), true, queue));
    }
    workspace->queue = dp_queue_refer(queue);
    workspace->peak = 0;
    return DEVPOOL_OK;
}

devpool_status devpool_workspace_open(devpool_workspace *workspace, devpool_queue *queue)
{
    LOCK(workspace);
    DP_TRY(DP_ARRAY_RESERVE(workspace->scopes, workspace->scope_capacity, workspace->depth + 1));
    if (!workspace->depth)
        DP_TRY(begin_cycle(workspace, queue));
    else if (queue && queue != workspace->queue.queue)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a nested scope is on the outermost scope's queue");
    workspace->scopes[workspace->depth++] = workspace->now;
    return DEVPOOL_OK;
}

/* Gives the cycle's queue, if it has one, and leaves room for two more members. */
static devpool_status check_open(devpool_workspace *workspace, devpool_queue **queue)
{
    *queue = dp_queue_if_alive(workspace->queue);
    if (!workspace->depth)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the workspace has no open scope");
    if (dp_block_lost(workspace->block) || (workspace->queue.queue && !*queue))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the workspace's queue was destroyed, or its device reset, in this cycle");
    if (*queue)
        DP_TRY(dp_queue_resolve(*queue, NULL, queue));
    return DP_ARRAY_RESERVE(workspace->members, workspace->member_capacity,
                            workspace->now.members + 2);
}

static devpool_status prepare_part(devpool_workspace *workspace, dp_extent part,
                                   devpool_queue *queue)
{
    dp_block *block = workspace->block;
    uint64_t capture;
    if (workspace->side == DEVPOOL_HOST)
        return dp_block_order(block, part, true, NULL);
    /* A graph that has the address must keep the block from going back to the pool. */
    DP_TRY(dp_queue_capture(queue, &capture));
    return capture ? devpool_pool_use(block->pool, block->ptr, queue->stream) : DEVPOOL_OK;
}

static devpool_status bump(devpool_workspace *workspace, size_t size, devpool_queue *queue,
                           char **ptr)
{
    scope *now = &workspace->now;
    if (size > PTRDIFF_MAX)
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "no device has %zu bytes", size);
    size = dp_round_up(size, DP_WORKSPACE_ALIGNMENT);
    if (!size) {
        *ptr = NULL;
    } else if (size <= dp_block_capacity(workspace->block) - now->offset) {
        DP_TRY(prepare_part(workspace, (dp_extent){now->offset, now->offset + size}, queue));
        *ptr = dp_block_start(workspace->block) + now->offset;
        now->offset += size;
    } else {
        dp_block *overflow;
        DP_TRY(take_block(workspace, size, queue, &overflow));
        workspace->members[now->members++] = (member){.overflow = overflow};
        workspace->overflows++;
        *ptr = dp_block_start(overflow);
    }
    now->used += size;
    workspace->peak = dp_max(workspace->peak, now->used);
    return DEVPOOL_OK;
}

devpool_status devpool_workspace_alloc(devpool_workspace *workspace, size_t size, void **out)
{
    if (!out)
        return dp_fail_null("ptr");
    LOCK(workspace);
    devpool_queue *queue;
    char *ptr;
    DP_TRY(check_open(workspace, &queue));
    DP_TRY(bump(workspace, size, queue, &ptr));
    *out = ptr;
    return DEVPOOL_OK;
}

devpool_status dp_workspace_take_in(devpool_workspace *workspace, dp_storage *storage)
{
    LOCK(workspace);
    devpool_side side = workspace->side;
    devpool_queue *queue;
    DP_TRY(check_open(workspace, &queue));
    if (side == DEVPOOL_DEVICE && storage->gpu != workspace->device)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the workspace is on %s, and the buffer is not",
                       workspace->device->name);
    if (storage->size) {
        dp_block model = {.size = storage->size,
                          .side = side,
                          .origin = DP_FROM_WORKSPACE,
                          .device = workspace->device,
                          .gpu = storage->gpu};
        dp_block *place;
        DP_TRY(dp_block_new(model, NULL, &place));
        devpool_status status = bump(workspace, storage->size, queue, &place->ptr);
        if (status != DEVPOOL_OK) {
            dp_block_forget(place);
            return status;
        }
        storage->blocks[side] = place;
        if (side == DEVPOOL_DEVICE)
            dp_block_touch(place, dp_whole(storage), true, dp_mark_now(queue));
    }
    storage->scoped = true;
    storage->references++;
    workspace->members[workspace->now.members++] =
        (member){.storage = storage, .place = storage->blocks[side]};
    return DEVPOOL_OK;
}

static void set_closing(dp_storage *storage, bool closing)
{
    DP_LOCK_UNTIL_END(&storage->lock);
    storage->closing = closing;
}

/* Orders the queue after the buffer's work. From then on no call can add any. */
static devpool_status begin_closing(const devpool_workspace *workspace, const member *ending)
{
    dp_storage *storage = ending->storage;
    dp_block *block = ending->place;
    devpool_queue *queue =
        workspace->side == DEVPOOL_DEVICE ? dp_queue_if_alive(workspace->queue) : NULL;
    DP_TRY(dp_lock(&storage->lock));
    DP_UNLOCK_AT_END(&storage->lock);
    if (!dp_block_lost(block)) {
        DP_TRY(dp_loans_settle(storage));
        DP_TRY(dp_check_movable(storage));
        if (queue && dp_block_hazard(block, dp_whole(storage), true, queue))
            DP_TRY(dp_queue_not_capturing(queue));
        DP_TRY(dp_block_order(block, dp_whole(storage), true, queue));
    }
    storage->closing = true;
    return DEVPOOL_OK;
}

static devpool_status begin_closing_all(devpool_workspace *workspace, size_t first)
{
    for (size_t i = first; i < workspace->now.members; i++) {
        const member *ending = &workspace->members[i];
        devpool_status status = ending->storage ? begin_closing(workspace, ending) : DEVPOOL_OK;
        if (status == DEVPOOL_OK)
            continue;
        while (i-- > first)
            if (workspace->members[i].storage)
                set_closing(workspace->members[i].storage, false);
        return status;
    }
    return DEVPOOL_OK;
}

/* On the cycle's own queue a card's block can be freed even during a capture. */
static void free_overflow(const devpool_workspace *workspace, dp_block *block)
{
    const devpool_queue *queue = dp_queue_if_alive(workspace->queue);
    if (queue && block->side == DEVPOOL_DEVICE &&
        devpool_pool_free(block->pool, block->ptr, queue->stream) == DEVPOOL_OK) {
        dp_block_forget(block);
        return;
    }
    dp_block_touch(block, dp_block_whole(block), true, dp_mark_of_ref(workspace->queue));
    dp_block_discard(block, NULL);
}

static void end_member(const devpool_workspace *workspace, member ending)
{
    if (ending.overflow) {
        free_overflow(workspace, ending.overflow);
        return;
    }
    pthread_mutex_lock(&ending.storage->lock);
    ending.storage->ended = "the workspace scope that it was made in has closed";
    dp_storage_clear(ending.storage);
    pthread_mutex_unlock(&ending.storage->lock);
    dp_storage_unref(ending.storage);
    dp_block_forget(ending.place);
}

/* The block shrinks only when more than half of it went unused, so similar cycles keep it. */
static void learn(devpool_workspace *workspace)
{
    size_t capacity = dp_block_capacity(workspace->block), peak = workspace->peak;
    workspace->cycles++;
    if (peak > capacity || (peak && peak < capacity / 2))
        workspace->wanted = dp_max(peak, workspace->least);
}

devpool_status devpool_workspace_close(devpool_workspace *workspace)
{
    LOCK(workspace);
    dp_block *block = workspace->block;
    if (!workspace->depth)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the workspace has no open scope");
    scope outer = workspace->scopes[workspace->depth - 1];
    if (block)
        DP_TRY(dp_block_reserve(block, 0));
    DP_TRY(begin_closing_all(workspace, outer.members));

    while (workspace->now.members > outer.members)
        end_member(workspace, workspace->members[--workspace->now.members]);
    if (block && workspace->now.offset > outer.offset)
        dp_block_touch(block, (dp_extent){outer.offset, workspace->now.offset}, true,
                       dp_mark_of_ref(workspace->queue));
    workspace->now = outer;
    if (--workspace->depth == 0)
        learn(workspace);
    return DEVPOOL_OK;
}

devpool_status devpool_workspace_get_info(devpool_workspace *workspace, devpool_workspace_info *out)
{
    LOCK(workspace);
    devpool_workspace_info info = {.block_bytes = dp_block_capacity(workspace->block),
                                   .used_bytes = workspace->now.used,
                                   .peak_bytes = workspace->peak,
                                   .open_scopes = workspace->depth,
                                   .cycles = workspace->cycles,
                                   .overflows = workspace->overflows};
    return dp_struct_write(out, &info, sizeof info, "devpool_workspace_info");
}
