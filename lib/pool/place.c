/* Finding memory for a request that missed in its own buckets, without blocking. */
#include "pool/hot.h"
#include "pool/shadow.h"

/* Streams keep their own memory until the pool would pass its live peak by a fifth, or by this. */
#define FREE_GROWTH (16 * DP_MIB)
/* Memory that no fence covers is left alone until there is this much, and a quarter of the peak. */
#define UNFENCED_FLOOR (256 * DP_MIB)
/* An event on an idle stream completes within about this many queries; growing costs more. */
#define BRIEF_POLLS 64

static void begin_block(devpool_pool *pool, dp_request *request, dp_range *block)
{
    dp_block_begin(pool, block, request->asked,
                   request->caller ? request->caller->id : DP_NO_LANE_ID);
    block->flags |= (request->pad ? DP_PADDED : 0) | (request->is_whole ? DP_WHOLE : 0) |
                    (request->took_headroom ? DP_IN_HEADROOM : 0);
    dp_shadow_allow(pool, block->start, request->asked);
    if (request->use) {
        dp_use_attach(block, request->use, request->lane->graph, false);
        block->flags |= DP_GRAPH_BORN;
        request->use = NULL;
    }
    request->lane->balance += (int64_t)block->size;
    request->result = (void *)block->start;
    pool->misses += request->grew;
    pool->wholes.peak_in_use =
        dp_max(pool->wholes.peak_in_use, pool->reserved - pool->wholes.bytes);
}

/* The block that a free range gives the request. */
static dp_range *cut_out(devpool_pool *pool, const dp_request *request, dp_range *range)
{
    uintptr_t start =
        dp_round_up(dp_pack_start(pool, request, range) + request->pad, request->alignment);
    bool whole = pool->options.policy != DEVPOOL_POLICY_SPLIT;
    /* What a raw stream reuses of its latest frees needs no fence any more. */
    dp_span reused = dp_range_recent(range, range->lane);
    reused = (dp_span){dp_max(reused.start, start), dp_min(reused.end, start + request->size)};
    range->lane->unfenced = dp_excess(range->lane->unfenced, dp_span_size(reused));
    dp_range *block = dp_range_claim_part(pool, range, start - request->pad,
                                          whole ? dp_range_end(range) : start + request->size);
    if (request->pad) {
        block->state = DP_PAD;
        block = dp_range_cut(pool, block, start);
    }
    return block;
}

static dp_range *find_in(const devpool_pool *pool, const dp_request *request, const dp_lane *lane,
                         int tier)
{
    if (pool->options.policy == DEVPOOL_POLICY_SPLIT)
        return dp_pack_find(pool, request, &lane->buckets[tier]);
    return dp_buckets_exact(&lane->buckets[tier], request->span);
}

/* Other threads use up records and index room whenever the lock is dropped. */
static bool place_if_ready(devpool_pool *pool, dp_request *request, dp_range *range)
{
    if (!range || !dp_ranges_reserve(pool, 3) || !dp_index_reserve(pool))
        return false;
    begin_block(pool, request, cut_out(pool, request, range));
    return true;
}

static bool fit(devpool_pool *pool, dp_request *request, int tier)
{
    if (request->is_whole) {
        dp_range *whole = dp_index_reserve(pool) ? dp_whole_take(pool, request->asked) : NULL;
        if (whole)
            begin_block(pool, request, whole);
        return whole != NULL;
    }
    dp_range *range = find_in(pool, request, request->lane, tier);
    return place_if_ready(pool, request, range ? range : find_in(pool, request, &pool->idle, tier));
}

/* Idle ranges and the stream's own may be neighbours that only fit together. */
static bool gather_and_fit(devpool_pool *pool, dp_request *request, int tier)
{
    if (fit(pool, request, request->tier))
        return true;
    dp_lane_transfer(pool, &pool->idle, request->home, 0, tier);
    return fit(pool, request, request->tier);
}

static size_t live_peak(const devpool_pool *pool, const dp_request *request)
{
    return dp_max(dp_max(pool->peak_live, pool->earlier_peak_live), pool->live + request->size);
}

static bool far_past_peak(const devpool_pool *pool, const dp_request *request)
{
    size_t peak = live_peak(pool, request);
    return pool->reserved + request->span > peak + dp_max(peak / 5, FREE_GROWTH);
}

/* The lane whose range fits best goes first, so that one wait is usually enough. */
static bool take(devpool_pool *pool, dp_request *request)
{
    dp_lane *best = NULL;
    size_t best_size = SIZE_MAX;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        const dp_range *range =
            lane != request->lane ? find_in(pool, request, lane, request->tier) : NULL;
        if (range && range->size < best_size) {
            best = lane;
            best_size = range->size;
        }
    }
    if (best && dp_take_all(pool, request, best, request->tier) &&
        fit(pool, request, request->tier))
        return true;
    for (dp_lane *lane = pool->lanes; lane && (best || !pool->paged); lane = lane->next)
        if (dp_take_all(pool, request, lane, request->tier) && fit(pool, request, request->tier))
            return true;
    return false;
}

/* Bound streams have no events until their memory is wanted. */
static bool poll_briefly(devpool_pool *pool, dp_request *request)
{
    bool polled = false;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        if (lane == request->lane || !lane->buckets[request->tier].rows)
            continue;
        if (!lane->found_busy) {
            dp_lane_fence_late(pool, lane);
            for (int i = 0; i < BRIEF_POLLS && lane->fence_count; i++, polled = true)
                dp_lane_poll(pool, lane);
            lane->found_busy = lane->fence_count ? pool->clock : 0;
        }
        if (lane->found_busy && !request->lane->found_busy)
            request->lane->found_busy = pool->clock;
    }
    if (polled)
        dp_pool_collect(pool, request, request->tier);
    return polled && gather_and_fit(pool, request, request->tier);
}

/* Streams that never came back would otherwise make the pool grow without end. */
static void fence_silent_streams(devpool_pool *pool, const dp_request *request)
{
    size_t stuck = 0;
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (lane->kind == DP_LANE_ORPHAN || (lane->kind == DP_LANE_STREAM && !lane->binds &&
                                             lane->newest + DP_LONG_SILENCE < pool->clock))
            stuck += lane->unfenced;
    if (stuck > dp_max(UNFENCED_FLOOR, live_peak(pool, request) / 4))
        dp_pool_fence_all(pool);
}

/* PyTorch and CuPy know a stream by its handle, so a new one reuses what a destroyed one left under
 * it. Here that also waits until the old stream's work has completed. */
static bool inherit(devpool_pool *pool, dp_request *request)
{
    dp_lane *heir = request->lane;
    if (heir->kind != DP_LANE_STREAM || dp_stream_is_default(heir->stream))
        return false;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (lane->kind == DP_LANE_STREAM && lane->stream == heir->stream)
            dp_lane_transfer(pool, lane, heir, lane->done, DP_ALL_TIERS);
    return fit(pool, request, request->tier);
}

/* Takes only memory whose work has completed, and makes nothing wait. */
static bool reuse_from_others(devpool_pool *pool, dp_request *request)
{
    if (pool->confined)
        return inherit(pool, request);
    if (request->is_whole || !far_past_peak(pool, request))
        return false;
    if (poll_briefly(pool, request))
        return true;
    fence_silent_streams(pool, request);
    return false;
}

static devpool_status grow(devpool_pool *pool, dp_request *request, bool may_move)
{
    dp_range *range = NULL;
    devpool_status status = DEVPOOL_ERROR_OUT_OF_MEMORY;
    for (size_t room = 0; dp_request_maps(pool, request);) {
        room = request->card_room;
        status = dp_grow_pages(pool, request, may_move, &range);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY || !may_move || request->card_room >= room)
            break;
    }
    if (!dp_request_maps(pool, request))
        status = dp_grow_segment(pool, request, &range);
    DP_TRY(status);
    request->grew = true;
    if (request->is_whole)
        dp_whole_cache(pool, range);
    return (request->is_whole ? fit(pool, request, request->tier)
                              : place_if_ready(pool, request, range))
               ? DEVPOOL_OK
               : dp_fail_metadata();
}

static bool would_break_reserve(devpool_pool *pool, const dp_request *request)
{
    size_t free_bytes, total_bytes;
    return pool->options.reserve_percent &&
           DP_CONTEXT(pool, memory_info, &free_bytes, &total_bytes) == DEVPOOL_OK &&
           dp_excess(free_bytes, request->span) < total_bytes / 100 * pool->options.reserve_percent;
}

#define RETURN_UNLESS_SHORT(call)                                                                  \
    do {                                                                                           \
        devpool_status placed = (call);                                                            \
        if (placed != DEVPOOL_ERROR_OUT_OF_MEMORY)                                                 \
            return placed;                                                                         \
    } while (0)

/* Other streams are waited for one at a time, and only while what is at hand is not enough. */
static devpool_status move_pages(devpool_pool *pool, dp_request *request)
{
    dp_pool_collect(pool, request, DP_ALL_TIERS);
    if (gather_and_fit(pool, request, DP_ALL_TIERS))
        return DEVPOOL_OK;
    RETURN_UNLESS_SHORT(grow(pool, request, true));
    for (dp_lane *lane = pool->lanes; lane && dp_request_may_wait(pool, request);
         lane = lane->next) {
        if (!dp_take_all(pool, request, lane, DP_ALL_TIERS))
            continue;
        if (fit(pool, request, request->tier))
            return DEVPOOL_OK;
        RETURN_UNLESS_SHORT(grow(pool, request, true));
    }
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}

/* Gives back what cannot move, to make room for what is needed. */
static devpool_status release_and_grow(devpool_pool *pool, dp_request *request)
{
    bool moves = dp_request_maps(pool, request);
    for (;;) {
        size_t before = pool->reserved;
        dp_pool_collect(pool, NULL, DP_ALL_TIERS);
        DP_TRY(dp_release_idle(pool, request->span, moves ? pool->granule + 1 : 0));
        if (gather_and_fit(pool, request, DP_ALL_TIERS))
            return DEVPOOL_OK;
        if (pool->reserved >= before)
            return DEVPOOL_ERROR_OUT_OF_MEMORY;
        request->card_room = SIZE_MAX;
        RETURN_UNLESS_SHORT(grow(pool, request, true));
    }
}

devpool_status dp_place(devpool_pool *pool, dp_request *request)
{
    if (!dp_ranges_reserve(pool, 3) || !dp_index_reserve(pool))
        return dp_fail_metadata();
    if (fit(pool, request, request->tier))
        return DEVPOOL_OK;
    dp_pool_collect(pool, request, request->tier);
    if (gather_and_fit(pool, request, request->tier) || reuse_from_others(pool, request))
        return DEVPOOL_OK;

    if (would_break_reserve(pool, request))
        dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_WAIT, 0);
    request->out_of_addresses = false;
    request->card_room = SIZE_MAX;
    RETURN_UNLESS_SHORT(grow(pool, request, false));

    request->was_short = true;
    if (dp_request_may_wait(pool, request) && take(pool, request))
        return DEVPOOL_OK;
    if (dp_request_maps(pool, request))
        RETURN_UNLESS_SHORT(move_pages(pool, request));
    RETURN_UNLESS_SHORT(release_and_grow(pool, request));
    return fit(pool, request, !request->tier) ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY;
}
