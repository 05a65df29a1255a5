/* The cache of whole allocations. A block enters it only after the wait that the driver's free
 * would have made, so any stream may have it next. */
#include "ctx/capture.h"
#include "preload/holdings.h"
#include <search.h>
#include <stdlib.h>

/* The driver gives larger allocations whole chunks, so rounding up to those costs nothing. */
#define CHUNK (2 * DP_MIB)
#define SMALLEST 512
/* Smaller sizes are rounded up by at most 1/2^this. */
#define STEP_BITS 3
/* The account may pass the most that was ever in use by a quarter, or by this. */
#define FREE_GROWTH (64 * DP_MIB)
/* With less than this share of the card free, the driver needs it for code, stacks and graphs. */
#define CROWDED_SHARE 32

/* Blocks that can stand in for each other, newest first. There is no empty bin, except the latest
 * one: a loop that allocates and frees would make and destroy that in every round. */
typedef struct dp_bin {
    const dp_context *context;
    size_t size;
    uint64_t sort; /* the kind and the flags */
    LIST_HEAD(, dp_held) blocks;
} dp_bin;

static void *bins; /* a search tree */
static dp_bin *emptied;

size_t dp_cache_round(size_t asked)
{
    size_t step = asked > CHUNK / 2 ? CHUNK : ((size_t)1 << dp_log2(asked)) >> STEP_BITS;
    return dp_round_up(asked, dp_max(step, SMALLEST));
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare(const void *first, const void *second)
{
    const dp_bin *a = first, *b = second;
    if (a->size != b->size)
        return ORDER(a->size, b->size);
    return a->sort != b->sort ? ORDER(a->sort, b->sort)
                              : ORDER((uintptr_t)a->context, (uintptr_t)b->context);
}

static dp_bin *bin_of(const dp_held *block, bool make)
{
    dp_bin wanted = {block->context, block->size, (uint64_t)block->kind << 32 | block->flags, {0}};
    dp_bin **found = tfind(&wanted, &bins, compare), *made;
    if (found || !make || !(made = malloc(sizeof *made)))
        return found ? *found : NULL;
    *made = wanted;
    if (tsearch(made, &bins, compare))
        return made;
    free(made);
    return NULL;
}

void dp_cache_unlist(dp_held *block)
{
    dp_bin *bin = block->bin;
    LIST_REMOVE(block, in_bin);
    TAILQ_REMOVE(&block->account->cached, block, in_account);
    block->account->cached_bytes -= block->charged;
    block->bin = NULL;
    if (!LIST_EMPTY(&bin->blocks) || bin == emptied)
        return;
    if (emptied && LIST_EMPTY(&emptied->blocks)) {
        tdelete(emptied, &bins, compare);
        free(emptied);
    }
    emptied = bin;
}

uintptr_t dp_cache_take(const dp_held *model)
{
    uintptr_t address = 0;
    pthread_mutex_lock(&dp_holdings_lock);
    const dp_bin *bin = bin_of(model, false);
    dp_held *block = bin ? LIST_FIRST(&bin->blocks) : NULL;
    if (block) {
        dp_cache_unlist(block);
        dp_account_add(block->account, 0);
        block->asked = model->asked;
        block->site = model->site;
        block->account->stats.hits++;
        dp_held_open(block, NULL);
        address = block->key;
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    return address;
}

bool dp_cache_holds(uintptr_t address)
{
    pthread_mutex_lock(&dp_holdings_lock);
    const dp_held *block = dp_held_find(DP_BLOCK_DEVICE, address);
    bool holds = block && !block->is_live;
    pthread_mutex_unlock(&dp_holdings_lock);
    return holds;
}

static CUresult driver_free(dp_block_kind kind, uintptr_t address)
{
    return kind == DP_BLOCK_PINNED ? dp_next.MemFreeHost((void *)address)
                                   : dp_next.MemFree_v2(address);
}

/* Needs dp_lifetimes. */
static void release_oldest(dp_account *account, size_t bytes)
{
    CUstreamCaptureMode mode = dp_relax();
    for (size_t given = 0; given < bytes;) {
        pthread_mutex_lock(&dp_holdings_lock);
        dp_held *block = TAILQ_FIRST(&account->cached);
        if (block) {
            dp_cache_unlist(block);
            dp_held_unindex(block);
        }
        pthread_mutex_unlock(&dp_holdings_lock);
        if (!block)
            break;
        /* The driver refuses only in a context that has failed, whose memory nobody can use. */
        bool pushed;
        if (dp_context_enter(block->context, &pushed)) {
            driver_free(block->kind, block->key);
            dp_context_leave(pushed);
        }
        given += block->charged;
        dp_held_finish(block, CUDA_SUCCESS);
    }
    dp_unrelax(mode);
}

void dp_cache_trim(dp_account *account, size_t bytes)
{
    if (!bytes)
        return;
    pthread_rwlock_rdlock(&dp_lifetimes);
    release_oldest(account, bytes);
    pthread_rwlock_unlock(&dp_lifetimes);
}

/* Only the current card can be asked. */
static void look_at_card(dp_account *account, size_t about_to_take)
{
    CUdevice card;
    size_t free_bytes, total_bytes;
    if (account->card != DP_ON_HOST && dp_cu.CtxGetDevice(&card) == CUDA_SUCCESS &&
        card == account->card && dp_cu.MemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS)
        account->crowded = dp_excess(free_bytes, about_to_take) < total_bytes / CROWDED_SHARE;
}

void dp_cache_make_way(dp_account *account, size_t bytes)
{
    if (dp_captures_announced || !account->caches)
        return;
    CUstreamCaptureMode mode = dp_relax();
    look_at_card(account, bytes);
    dp_unrelax(mode);
    if (account->crowded)
        dp_cache_trim(account, SIZE_MAX);
}

/* The driver's free waits for running kernels, and its allocation does not. So unless memory is
 * short, the cache shrinks only when the program frees. Needs dp_holdings. */
static size_t surplus_of(const dp_account *account)
{
    size_t peak = account->peak_in_use;
    return dp_max(dp_excess(account->cached_bytes, account->most_cached),
                  dp_excess(account->stats.reserved_bytes, peak + dp_max(peak / 4, FREE_GROWTH)));
}

static bool is_worth_keeping(const dp_held *block)
{
    const dp_account *account = block->account;
    return block->reusable && block->charged <= account->most_cached && !account->over_limit &&
           !account->crowded;
}

/* For a block that is closed. False if the driver is to have it. Needs dp_lifetimes. */
static bool keep(dp_held *block)
{
    dp_account *account = block->account;
    bool idle = dp_contexts_wait(block->kind == DP_BLOCK_PINNED ? NULL : block->context);
    pthread_mutex_lock(&dp_holdings_lock);
    dp_bin *bin = block->bin = idle && is_worth_keeping(block) ? bin_of(block, true) : NULL;
    if (bin) {
        LIST_INSERT_HEAD(&bin->blocks, block, in_bin);
        TAILQ_INSERT_TAIL(&account->cached, block, in_account);
        account->cached_bytes += block->charged;
    } else {
        dp_held_unindex(block);
    }
    size_t surplus = idle ? surplus_of(account) : 0;
    pthread_mutex_unlock(&dp_holdings_lock);
    if (surplus)
        release_oldest(account, surplus);
    return bin != NULL;
}

CUresult dp_cache_free(dp_block_kind kind, uintptr_t address)
{
    CUresult result = CUDA_SUCCESS;
    pthread_rwlock_rdlock(&dp_lifetimes);
    pthread_mutex_lock(&dp_holdings_lock);
    dp_held *block = dp_held_find(kind, address);
    if (block && block->key != address)
        block = NULL;
    bool twice = block && !block->is_live;
    bool keeps = block && !twice && block->kind == kind && is_worth_keeping(block);
    if (block && !twice) {
        dp_held_close(block, NULL);
        if (!keeps)
            dp_held_unindex(block);
    }
    pthread_mutex_unlock(&dp_holdings_lock);

    if (twice) {
        result = CUDA_ERROR_INVALID_VALUE;
    } else if (!keeps || !keep(block)) {
        dp_account *account = block ? block->account : NULL;
        result = dp_held_finish(block, driver_free(kind, address));
        if (account && account->crowded && !dp_captures_announced)
            look_at_card(account, 0);
    }
    pthread_rwlock_unlock(&dp_lifetimes);
    return result;
}
