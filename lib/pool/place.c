/* Finding memory for a request that missed in its own buckets, without blocking. */
#include "pool/hot.h"
#include "pool/shadow.h"

/* Streams keep their own memory until the pool would pass its live peak by a fifth, or by this. */
#define FREE_GROWTH (16 * DP_MIB)
/* Past a third over the peak, or this, streams move idle pages rather than grow. */
#define MOVE_FLOOR (128 * DP_MIB)
/* A stream that has allocated nothing for this many ticks of the pool's clock is not at work. */
#define TURN 64
/* Memory that no fence covers is left alone until there is this much, and a quarter of the peak. */
#define UNFENCED_FLOOR (256 * DP_MIB)
/* An event on an idle stream completes within about this many queries; growing costs more. */
#define BRIEF_POLLS 64

void dp_place_in(devpool_pool *pool, dp_request *request, dp_range *range)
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
    dp_block_begin(pool, block, request->asked);
    block->flags |= request->pad ? DP_PADDED : 0;
    dp_shadow_allow(pool, start, request->asked);
    if (request->use) {
        dp_use_attach(block, request->use, request->lane->graph);
        block->flags |= DP_GRAPH_BORN;
        request->use = NULL;
    }
    request->lane->balance += (int64_t)block->size;
    request->result = (void *)start;
    pool->misses += request->grew;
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
    dp_place_in(pool, request, range);
    return true;
}

static bool fit(devpool_pool *pool, dp_request *request, int tier)
{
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

static bool may_wait(const devpool_pool *pool, const dp_request *request)
{
    return request->lane->kind == DP_LANE_STREAM &&
           pool->options.stream_waits == DEVPOOL_STREAM_WAITS_ON;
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

static bool at_work(const devpool_pool *pool, const dp_lane *lane, int tier)
{
    return lane->active[tier] + TURN > pool->clock;
}

static size_t free_bytes_in(const dp_lane *lane, int tier)
{
    size_t bytes = 0;
    DP_EACH_RANGE (range, lane, tier)
        bytes += range->size;
    return bytes;
}

/* Where streams take turns, the one whose turn begins takes all that the others have freed, and so
 * places its blocks as a single stream would. Otherwise a lasting block may land above another
 * stream's free range and split the pool for good. It does not wait for a small share. */
static void begin_turn(devpool_pool *pool, const dp_request *request)
{
    if (request->tier != DP_LARGE || !far_past_peak(pool, request) || !may_wait(pool, request) ||
        !pool->paged)
        return;
    size_t at_hand = free_bytes_in(&pool->idle, DP_LARGE);
    if (at_hand > 2 * live_peak(pool, request)) /* plenty, as after growing ahead of time */
        return;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if ((request->silence >= TURN || !at_work(pool, lane, DP_LARGE)) &&
            free_bytes_in(lane, DP_LARGE) > at_hand / 256)
            dp_take_all(pool, request, lane, DP_LARGE);
    dp_lane_transfer(pool, &pool->idle, request->lane, 0, DP_LARGE);
}

/* Among streams that work side by side, one block changes hands, so that each ends up with what it
 * needs. A stream that has freed nothing since the taker last came gives everything. */
static bool take(devpool_pool *pool, dp_request *request)
{
    dp_lane *best = NULL;
    size_t best_size = SIZE_MAX;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        const dp_range *range = lane->kind == DP_LANE_STREAM && lane != request->lane
                                    ? find_in(pool, request, lane, request->tier)
                                    : NULL;
        if (range && range->size < best_size) {
            best = lane;
            best_size = range->size;
        }
    }
    bool shares =
        best && at_work(pool, best, request->tier) && best->newest >= request->lane->took_at;
    if (shares && pool->options.policy == DEVPOOL_POLICY_SPLIT &&
        dp_take_piece(pool, request, best) && fit(pool, request, request->tier))
        return true;
    if (best && dp_take_all(pool, request, best, request->tier) &&
        fit(pool, request, request->tier))
        return true;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (dp_take_all(pool, request, lane, request->tier) && fit(pool, request, request->tier))
            return true;
    return false;
}

/* For a request that can take only completed memory: bound streams have no events until asked. */
static bool poll_briefly(devpool_pool *pool, dp_request *request)
{
    bool polled = false;
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        if (lane == request->lane || !find_in(pool, request, lane, request->tier))
            continue;
        dp_lane_fence_late(pool, lane);
        for (int i = 0; i < BRIEF_POLLS && lane->fence_count; i++, polled = true)
            dp_lane_poll(pool, lane);
    }
    if (polled)
        dp_pool_collect(pool, request->lane, request->tier);
    return polled && gather_and_fit(pool, request, request->tier);
}

/* A wait on another stream is a high price for a small block, so the pool first spends a little. */
static bool spends_on_small(devpool_pool *pool, const dp_request *request)
{
    size_t step = dp_max(pool->granule, 2 * DP_MIB);
    bool spends =
        request->tier == DP_SMALL && pool->spent_on_small + step <= live_peak(pool, request) / 128;
    pool->spent_on_small += spends ? step : 0;
    return spends;
}

static bool reuse_from_others(devpool_pool *pool, dp_request *request)
{
    if (may_wait(pool, request) ? take(pool, request) : poll_briefly(pool, request))
        return true;
    /* Streams that never came back would otherwise make the pool grow without end. */
    size_t stuck = 0;
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (lane->kind == DP_LANE_ORPHAN || (lane->kind == DP_LANE_STREAM && !lane->binds &&
                                             lane->newest + DP_LONG_SILENCE < pool->clock))
            stuck += lane->unfenced;
    return stuck > dp_max(UNFENCED_FLOOR, live_peak(pool, request) / 4) &&
           dp_pool_fence_all(pool) && may_wait(pool, request) && take(pool, request);
}

static devpool_status grow(devpool_pool *pool, dp_request *request, bool may_move)
{
    dp_range *range = NULL;
    devpool_status status = DEVPOOL_ERROR_OUT_OF_MEMORY;
    for (size_t room = 0; pool->paged && !request->out_of_addresses;) {
        room = request->card_room;
        status = dp_grow_pages(pool, request, may_move, &range);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY || !may_move || request->card_room >= room)
            break;
    }
    if (!pool->paged || request->out_of_addresses)
        status = dp_grow_segment(pool, request, &range);
    DP_TRY(status);
    request->grew = true;
    return place_if_ready(pool, request, range) ? DEVPOOL_OK : dp_fail_metadata();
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

/* Blocks of several streams interleave, and can leave much free memory in ranges that are too
 * small. So far past the peak, such a pool moves idle pages before it makes new ones. */
static devpool_status grow_sparingly(devpool_pool *pool, dp_request *request)
{
    size_t peak = live_peak(pool, request);
    request->card_room = SIZE_MAX;
    if (pool->has_many_streams)
        request->spare_room = dp_excess(peak + dp_max(peak / 3, MOVE_FLOOR), pool->reserved);
    devpool_status status = grow(pool, request, false);
    request->spare_room = SIZE_MAX;
    return status;
}

/* Other streams are waited for one at a time, and only while what is at hand is not enough. */
static devpool_status move_pages(devpool_pool *pool, dp_request *request)
{
    dp_pool_collect(pool, request->lane, DP_ALL_TIERS);
    if (gather_and_fit(pool, request, DP_ALL_TIERS))
        return DEVPOOL_OK;
    RETURN_UNLESS_SHORT(grow(pool, request, true));
    for (dp_lane *lane = pool->lanes; lane && may_wait(pool, request); lane = lane->next) {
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
    bool moves = pool->paged && !request->out_of_addresses;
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

static bool has_fitting_range(const devpool_pool *pool, const dp_request *request)
{
    for (const dp_lane *lane = pool->lanes; lane; lane = lane->next)
        if (lane != request->lane && find_in(pool, request, lane, request->tier))
            return true;
    return false;
}

devpool_status dp_place(devpool_pool *pool, dp_request *request)
{
    if (!dp_ranges_reserve(pool, 3) || !dp_index_reserve(pool))
        return dp_fail_metadata();
    /* A drained pool starts afresh, or each job's scattered ranges would scatter the next's more.
     */
    if (request->silence > DP_LONG_SILENCE && pool->live < pool->reserved / 32)
        begin_turn(pool, request);
    if (fit(pool, request, request->tier))
        return DEVPOOL_OK;
    dp_pool_collect(pool, request->lane, request->tier);
    begin_turn(pool, request);
    if (gather_and_fit(pool, request, request->tier))
        return DEVPOOL_OK;
    bool shared = far_past_peak(pool, request) && !spends_on_small(pool, request);
    if (shared && reuse_from_others(pool, request))
        return DEVPOOL_OK;

    if (would_break_reserve(pool, request))
        dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_WAIT, 0);
    request->out_of_addresses = false;
    RETURN_UNLESS_SHORT(grow_sparingly(pool, request));

    if (!shared && may_wait(pool, request) && (!pool->paged || has_fitting_range(pool, request)) &&
        take(pool, request))
        return DEVPOOL_OK;
    if (pool->paged && !request->out_of_addresses)
        RETURN_UNLESS_SHORT(move_pages(pool, request));
    RETURN_UNLESS_SHORT(release_and_grow(pool, request));
    return fit(pool, request, !request->tier) ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY;
}
