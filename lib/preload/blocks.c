/* The program's allocations and frees, as whole blocks of its accounts. */
#include "ctx/runtime/capture.h"
#include "preload/accounts.h"
#include <stdlib.h>

/* Blocks that have no address are shown from here up, where no real one lies. */
static _Atomic uintptr_t made_up = (uintptr_t)1 << 60;

static _Atomic(dp_origin *) origins;

static devpool_status take(dp_source *source, void *arg, size_t size, void **ptr)
{
    dp_allocation *a = arg;
    if (!source->ended)
        dp_account_make_way(a->origin->account, size);
    if (a->origin->kind >= DP_BLOCK_ARRAY)
        a->address = atomic_fetch_add(&made_up, dp_round_up(size, 512));
    /* If the pool had no host memory to note it, what cannot be given back stays for the next try.
     */
    if (!a->is_made && (a->result = a->call(a)) != CUDA_SUCCESS)
        return a->result == CUDA_ERROR_OUT_OF_MEMORY && !a->refuser ? DEVPOOL_ERROR_OUT_OF_MEMORY
                                                                    : DEVPOOL_ERROR_DRIVER;
    a->is_made = !source->give_back;
    *ptr = (void *)a->address;
    return DEVPOOL_OK;
}

typedef struct plain_free {
    dp_block_kind kind;
    uintptr_t address;
} plain_free;

static CUresult driver_free(void *arg)
{
    const plain_free *f = arg;
    return f->kind == DP_BLOCK_PINNED ? dp_next.MemFreeHost((void *)f->address)
                                      : dp_next.MemFree_v2(f->address);
}

/* The driver refuses only in a context that has failed, whose memory nobody can use. */
static void give_back(dp_source *source, void *ptr)
{
    const dp_origin *origin = (dp_origin *)source;
    CUstreamCaptureMode mode = dp_relax();
    bool pushed = false;
    if (!origin->context || dp_cuda_context_enter(origin->context, &pushed))
        driver_free(&(plain_free){origin->kind, (uintptr_t)ptr});
    dp_cuda_context_leave(pushed);
    dp_unrelax(mode);
}

void dp_origin_init(dp_origin *origin, dp_block_kind kind)
{
    origin->kind = kind;
    origin->source = (dp_source){take, kind < DP_BLOCK_ARRAY ? give_back : NULL,
                                 kind == DP_BLOCK_ORDERED ? dp_driver_pool_return : NULL};
}

/* Two threads may each add the same one, which only keeps their blocks apart. */
CUresult dp_origin_of(int gpu, dp_cuda_context *context, dp_block_kind kind, unsigned flags,
                      dp_origin **out)
{
    dp_account *account;
    CUresult result = dp_account_open(gpu, &account);
    if (result != CUDA_SUCCESS)
        return result;
    dp_origin *o = origins;
    while (o &&
           (o->account != account || o->context != context || o->kind != kind || o->flags != flags))
        o = o->next;
    if (!o && (o = calloc(1, sizeof *o))) {
        *o = (dp_origin){.next = origins, .account = account, .context = context, .flags = flags};
        dp_origin_init(o, kind);
        while (!atomic_compare_exchange_weak(&origins, &o->next, o))
            continue;
    }
    return (*out = o) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult dp_allocate(dp_allocation *a)
{
    devpool_pool *pool = a->origin->account->pool;
    dp_whole_block block = {a->asked,
                            a->size,
                            &a->origin->source,
                            a,
                            a->stream,
                            dp_pool_site(pool, a->caller, false),
                            .is_reusable = a->is_reusable};
    void *ptr = NULL;
    devpool_status status = dp_whole_alloc(pool, &block, &ptr);
    if (a->refuser)
        dp_pool_refuse(pool, a->asked, a->stream, a->refuser);
    a->address = (uintptr_t)ptr;
    return status == DEVPOOL_OK || a->is_made ? CUDA_SUCCESS
           : a->result                        ? a->result
                                              : CUDA_ERROR_OUT_OF_MEMORY;
}

typedef struct ending {
    CUresult (*call)(void *arg);
    void *arg;
    CUresult result;
} ending;

static bool end(void *arg)
{
    ending *e = arg;
    e->result = e->call ? e->call(e->arg) : CUDA_SUCCESS;
    return e->result == CUDA_SUCCESS || e->result == CUDA_ERROR_DEINITIALIZED;
}

static bool is_worth_keeping(const dp_whole_block *block, dp_block_kind kind)
{
    const dp_origin *origin = (dp_origin *)block->source;
    return block->is_reusable && origin->kind == kind && !origin->account->crowded &&
           !dp_hooks_exiting() && !dp_counter_room(origin->account->trimmable.counter).excess;
}

/* A block enters the cache only after the wait that the driver's free would have made, so any
 * stream may have it next. `kind` is of the blocks that this free may cache. */
static CUresult free_block(uintptr_t address, dp_block_kind kind, CUstream stream, ending e)
{
    void *start;
    dp_whole_block block;
    devpool_pool *pool = dp_pool_around(&dp_account_spans, (void *)address, &start);
    if (!pool || (uintptr_t)start != address)
        return end(&e), e.result;
    if (!dp_whole_withdraw(pool, start, stream, &block)) /* it was freed before */
        return CUDA_ERROR_INVALID_VALUE;
    const dp_origin *origin = (dp_origin *)block.source;
    dp_account *account = origin->account;
    if (is_worth_keeping(&block, kind) &&
        dp_cuda_contexts_wait(kind == DP_BLOCK_PINNED ? NULL : origin->context)) {
        dp_whole_keep(pool, &block);
        return CUDA_SUCCESS;
    }
    dp_whole_end(pool, &block, end, &e);
    if (account->crowded && kind != DP_BLOCK_ORDERED)
        dp_account_make_way(account, 0);
    return e.result;
}

CUresult dp_free(dp_block_kind kind, uintptr_t address)
{
    pthread_rwlock_rdlock(&dp_lifetimes);
    CUresult result =
        free_block(address, kind, NULL, (ending){driver_free, &(plain_free){kind, address}, 0});
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}

CUresult dp_free_through(uintptr_t address, CUstream stream, CUresult (*call)(void *arg), void *arg)
{
    return free_block(address, DP_BLOCK_ORDERED, stream, (ending){call, arg, 0});
}

/* cudart ends its context at exit. Blocks that are live then stay, to be shown as leaks. */
void dp_blocks_forget(const dp_cuda_context *context)
{
    for (const dp_origin *o = origins; o; o = o->next)
        if (o->context == context)
            dp_wholes_forget(o->account->pool, &o->source, !dp_hooks_exiting());
}
