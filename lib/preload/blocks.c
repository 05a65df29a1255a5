/* The records of blocks, and the figures that are kept of them. */
#include "core/error.h"
#include "observe/trace.h"
#include "preload/holdings.h"
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Blocks that have no address are shown from here up, where no real one lies. */
#define MADE_UP_ADDRESSES ((uintptr_t)1 << 60)

static void *by_address, *by_handle; /* search trees */

static void **tree_of(dp_block_kind kind)
{
    return kind == DP_BLOCK_ARRAY ? &by_handle : &by_address;
}

static uintptr_t last_of(const dp_held *block)
{
    return block->kind == DP_BLOCK_ARRAY ? block->key : block->key + (block->size - 1);
}

/* Blocks that overlap are equal. */
static int compare(const void *first, const void *second)
{
    const dp_held *a = first, *b = second;
    return (a->key > last_of(b)) - (last_of(a) < b->key);
}

dp_held *dp_held_find(dp_block_kind kind, uintptr_t key)
{
    dp_held wanted;
    wanted.kind = kind;
    wanted.key = key;
    wanted.size = 1;
    dp_held **found = tfind(&wanted, tree_of(kind), compare);
    return found ? *found : NULL;
}

/* If the driver gives out a place that has a record, that was freed in some way that no hook saw.
 * Without memory for the tree, a block stays charged until its context ends. */
static void add_to_index(dp_held *block)
{
    dp_held **found;
    while ((found = tsearch(block, tree_of(block->kind), compare)) && *found != block) {
        if ((*found)->is_live || (*found)->bin)
            dp_held_drop(*found);
        else
            dp_held_unindex(*found); /* some thread is freeing it */
    }
    block->is_indexed = found != NULL;
}

void dp_held_unindex(dp_held *block)
{
    if (block->is_indexed)
        tdelete(block, tree_of(block->kind), compare);
    block->is_indexed = block->reusable = false;
}

const dp_site *dp_account_site(dp_account *account, void *caller)
{
    if (dp_likely(!account->observed))
        return NULL;
    dp_trace_relieve(account->subject.trace);
    return dp_site_native(caller);
}

/* NULL if the block has no site, or there is no memory to count it. */
static dp_tag_usage *usage_of(const dp_held *block)
{
    dp_account *account = block->account;
    if (!block->site ||
        (!account->tags && !(account->tags = calloc(DP_MAX_TAGS, sizeof(dp_tag_usage)))))
        return NULL;
    account->tag_count = dp_max(account->tag_count, block->site->tag + 1u);
    return &account->tags[block->site->tag];
}

void dp_held_open(dp_held *block, CUstream stream)
{
    dp_account *account = block->account;
    devpool_pool_stats *stats = &account->stats;
    unsigned bucket = dp_log2(block->asked);
    block->is_live = true;
    TAILQ_INSERT_TAIL(&account->live, block, in_account);
    stats->live_bytes += block->asked;
    stats->peak_live_bytes = dp_max(stats->peak_live_bytes, stats->live_bytes);
    stats->live_blocks++;
    stats->allocations++;
    stats->bucket_allocations[bucket]++;
    stats->bucket_live_blocks[bucket]++;
    stats->bucket_live_bytes[bucket] += block->asked;

    dp_tag_usage *usage = usage_of(block);
    if (usage)
        dp_tag_usage_add(usage, block->asked);
    else
        block->site = NULL;
    if (account->subject.trace)
        dp_trace_add(account->subject.trace, DP_ACTION_ALLOCATE, block->shown_at, block->asked,
                     stream);
}

void dp_held_close(dp_held *block, CUstream stream)
{
    dp_account *account = block->account;
    devpool_pool_stats *stats = &account->stats;
    unsigned bucket = dp_log2(block->asked);
    block->is_live = false;
    TAILQ_REMOVE(&account->live, block, in_account);
    stats->live_bytes -= block->asked;
    stats->live_blocks--;
    stats->bucket_live_blocks[bucket]--;
    stats->bucket_live_bytes[bucket] -= block->asked;

    dp_tag_usage *usage = usage_of(block);
    if (usage)
        dp_tag_usage_remove(usage, block->asked);
    if (account->subject.trace)
        dp_trace_add(account->subject.trace, DP_ACTION_FREE, block->shown_at, block->asked, stream);
}

void dp_held_drop(dp_held *block)
{
    if (block->is_live)
        dp_held_close(block, NULL);
    if (block->bin)
        dp_cache_unlist(block);
    dp_held_unindex(block);
    if (block->reservoir)
        dp_reservoir_return(block->reservoir, block->size);
    else
        dp_account_release(block->account, block->charged);
    free(block);
}

CUresult dp_held_prepare(const dp_held *model, dp_held **block)
{
    CUresult result;
    if (!(*block = malloc(sizeof **block)))
        result = dp_fail(CUDA_ERROR_OUT_OF_MEMORY, "no host memory for metadata");
    else if (model->reservoir)
        result = dp_reservoir_promise(model->reservoir, model->size);
    else
        result = dp_account_charge(model->account, model->charged);
    if (result == CUDA_SUCCESS) {
        **block = *model;
        return result;
    }
    free(*block);
    dp_account_refuse(model->account, result, model->asked, NULL);
    return result;
}

CUresult dp_held_commit(dp_held *block, CUresult result, uintptr_t key, CUstream stream)
{
    static uintptr_t made_up = MADE_UP_ADDRESSES;
    dp_account *account = block->account;
    size_t asked = block->asked;
    pthread_mutex_lock(&dp_holdings_lock);
    account->stats.driver_calls++;
    if (result == CUDA_SUCCESS) {
        dp_account_add(account, block->charged);
        block->key = block->shown_at = key;
        if (block->kind >= DP_BLOCK_ARRAY) {
            block->shown_at = made_up;
            made_up += dp_round_up(block->size, 512);
        }
        if (block->kind != DP_BLOCK_PHYSICAL)
            add_to_index(block);
        dp_held_open(block, stream);
    } else {
        if (block->reservoir)
            dp_reservoir_return(block->reservoir, block->size);
        dp_counter_release(account->cache.counter, block->charged);
        free(block);
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    return dp_account_refuse(account, result, asked, stream);
}

dp_held *dp_held_withdraw(dp_block_kind kind, uintptr_t key, CUstream stream)
{
    pthread_mutex_lock(&dp_holdings_lock);
    dp_held *block = dp_held_find(kind, key);
    if (block && block->key == key && block->is_live) {
        dp_held_close(block, stream);
        dp_held_unindex(block);
    } else {
        block = NULL;
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    return block;
}

CUresult dp_held_finish(dp_held *block, CUresult result)
{
    if (!block)
        return result;
    pthread_mutex_lock(&dp_holdings_lock);
    block->account->stats.driver_calls++;
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED) {
        dp_held_drop(block);
    } else {
        add_to_index(block);
        dp_held_open(block, NULL);
    }
    pthread_mutex_unlock(&dp_holdings_lock);
    return result;
}

static int lowest_first(const void *first, const void *second)
{
    const dp_stretch *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

static bool list_stretches(const dp_account *account, size_t cached_blocks, dp_view *view)
{
    const dp_held *b;
    size_t count = account->stats.live_blocks + cached_blocks;
    if (!(view->stretches = malloc((count + 1) * sizeof *view->stretches)))
        return false;
    dp_stretch *next = view->stretches;
    TAILQ_FOREACH (b, &account->live, in_account)
        *next++ = (dp_stretch){b->shown_at, b->size, b->asked, b->site, DP_STRETCH_LIVE};
    TAILQ_FOREACH (b, &account->cached, in_account)
        *next++ = (dp_stretch){b->shown_at, b->size, 0, NULL, DP_STRETCH_FREE};
    view->stretch_count = count;
    return true;
}

bool dp_account_measure(dp_subject *subject, dp_detail detail, dp_view *view)
{
    const dp_account *account = (dp_account *)((char *)subject - offsetof(dp_account, subject));
    devpool_pool_stats *stats = &view->stats;
    size_t cached_blocks = 0;
    const dp_held *block;
    pthread_mutex_lock(&dp_holdings_lock);
    *stats = account->stats;
    stats->free_bytes = account->cached_bytes;
    if (detail >= DP_DETAIL_FREE_RANGES) {
        TAILQ_FOREACH (block, &account->cached, in_account) {
            stats->largest_free_bytes = dp_max(stats->largest_free_bytes, block->size);
            stats->bucket_free_ranges[dp_log2(block->size)]++;
            cached_blocks++;
        }
    }
    if (view->tags && (view->tag_count = account->tag_count))
        memcpy(view->tags, account->tags, account->tag_count * sizeof *view->tags);
    bool whole = detail != DP_DETAIL_STRETCHES || list_stretches(account, cached_blocks, view);
    pthread_mutex_unlock(&dp_holdings_lock);
    if (view->stretch_count)
        qsort(view->stretches, view->stretch_count, sizeof *view->stretches, lowest_first);
    stats->limit_bytes = dp_counter_room(subject->counter).limit;
    return whole;
}
