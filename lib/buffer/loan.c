/* Loans. Their borrowers report nothing, so each call assumes the most: that the loan has just been
 * used, on its queue. A graph's end is reported where CUDA may not be called, so ending a loan only
 * lowers a count, and the storage notices later. */
#include "buffer/storage.h"
#include "ctx/runtime/capture.h"
#include <stdlib.h>

static bool has_ended(const dp_loan *loan)
{
    return loan->owners == 1;
}

void dp_loan_end(void *arg)
{
    dp_loan *loan = arg;
    if (--loan->owners == 0)
        free(loan);
}

devpool_status dp_loan_begin(dp_storage *storage, const dp_loan *model, dp_loan **out)
{
    /* There would be no telling which side holds the later write. */
    for (const dp_loan *other = storage->loans; other && model->writes; other = other->next)
        if (other->writes && other->side != model->side && dp_overlap(other->extent, model->extent))
            return dp_fail(
                DEVPOOL_ERROR_BUSY,
                "the buffer is busy: its %s side is lent for writing, so the %s side can "
                "be lent only for reading",
                dp_side_name(other->side), dp_side_name(model->side));
    dp_loan *loan = malloc(sizeof *loan);
    if (!loan)
        return dp_fail_metadata();
    *loan = *model;
    loan->next = storage->loans;
    loan->owners = 2;
    *out = storage->loans = loan;
    return DEVPOOL_OK;
}

devpool_status dp_loan_to_graph(dp_storage *storage, dp_extent extent, bool writes,
                                devpool_queue *queue, uint64_t capture)
{
    dp_loan *loan;
    for (loan = storage->loans; loan; loan = loan->next)
        if (loan->capture == capture && (loan->writes || !writes) &&
            loan->extent.start <= extent.start && extent.end <= loan->extent.end)
            return DEVPOOL_OK;
    const dp_block *block = storage->blocks[DEVPOOL_DEVICE];
    if (block->origin == DP_FROM_POOL)
        DP_TRY(devpool_pool_use(block->pool, block->ptr, queue->stream));
    dp_loan model = {.side = DEVPOOL_DEVICE,
                     .extent = extent,
                     .writes = writes,
                     .queue = dp_queue_refer(queue),
                     .capture = capture};
    DP_TRY(dp_loan_begin(storage, &model, &loan));
    devpool_status status =
        DP_CALL_RUNTIME(queue->device, graph_retain, queue->stream, dp_loan_end, loan);
    if (status != DEVPOOL_OK) {
        storage->loans = loan->next;
        free(loan);
    }
    return status;
}

static bool is_held(const dp_storage *storage, devpool_side side, dp_extent extent)
{
    for (size_t i = 0; i < storage->hold_count; i++)
        if (storage->holds[i].user.side == side && dp_overlap(storage->holds[i].extent, extent))
            return true;
    return false;
}

/* Gives a queue that now comes after all of the card's work. */
static devpool_status queue_after_gpu(dp_device *gpu, devpool_queue **queue)
{
    DP_TRY(dp_queue_of_job(gpu, DP_JOB_FREES, queue));
    return DP_ON_GPU(gpu->runtime, gpu->gpu,
                     dp_stream_follow(gpu->runtime, gpu->gpu, (*queue)->stream, DEVPOOL_NO_STREAM));
}

static devpool_status assume_used(dp_storage *storage, const dp_loan *loan, bool ended)
{
    dp_block *block = storage->blocks[loan->side];
    if (block && loan->any_stream) {
        devpool_queue *queue;
        DP_TRY(queue_after_gpu(storage->gpu, &queue));
        dp_block_touch(block, loan->extent, loan->writes, dp_mark_now(queue));
    } else if (block && loan->queue.queue && !(ended && loan->capture)) {
        /* A graph is gone only after its launches are. */
        dp_block_touch(block, loan->extent, loan->writes, dp_mark_of_ref(loan->queue));
    }
    /* What was written on the other side since then stays newer, and a reader there is left in
     * peace for as long as possible. */
    if (loan->writes && (ended || !is_held(storage, dp_other(loan->side), loan->extent)))
        dp_states_change(&storage->states, loan->extent, (dp_filter){.with = dp_on(loan->side)}, 0,
                         dp_on(loan->side));
    return DEVPOOL_OK;
}

devpool_status dp_loans_settle(dp_storage *storage)
{
    for (dp_loan **link = &storage->loans; *link;) {
        dp_loan *loan = *link;
        bool ended = has_ended(loan);
        DP_TRY(dp_storage_reserve(storage));
        DP_TRY(assume_used(storage, loan, ended));
        if (ended) {
            *link = loan->next;
            free(loan);
        } else {
            link = &loan->next;
        }
    }
    return DEVPOOL_OK;
}

bool dp_loans_prune(dp_loan **loans)
{
    while (*loans && has_ended(*loans)) {
        dp_loan *loan = *loans;
        *loans = loan->next;
        free(loan);
    }
    return !*loans;
}
