/* A miss, from top to bottom: describe the request, look for memory that is at hand, then for
 * memory whose work has completed, then grow. If that is refused, take a pressure step and try
 * again. */
#include "pool/miss.h"

#include "ctx/runtime/gate.h"
#include "observe/publish.h"
#include <stdlib.h>

/* A pool may always pass its live peak by this, before streams give up their own memory. */
#define FREE_GROWTH (16 * DP_MIB)
/* Memory that no fence covers is left alone until there is this much, and a quarter of the peak. */
#define UNFENCED_FLOOR (256 * DP_MIB)
/* An event on an idle stream completes within about this many queries; growing costs more. */
#define BRIEF_POLLS 64

static dp_request describe(devpool_pool *pool, size_t size, size_t alignment, devpool_stream stream,
                           bool guarded);
static devpool_status choose_lanes(dp_request *request, dp_lane *lane);
static devpool_status serve(dp_request *request, void **ptr);
static devpool_status find_range(dp_request *request, dp_range **range);
static dp_range *at_hand(const dp_request *request);
static dp_range *completed(dp_request *request);
static dp_range *from_other_streams(dp_request *request);
static devpool_status grow(dp_request *request, dp_range **range);
static void *make_block(dp_request *request, dp_range *range);

devpool_status dp_alloc_slow(devpool_pool *pool, size_t size, size_t alignment,
                             devpool_stream stream, const dp_site *site, void **ptr)
{
    DP_TRY(dp_pool_usable(pool));
    if (!ptr)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the place for the result is NULL");
    if (!size) {
        *ptr = NULL;
        return DEVPOOL_OK;
    }
    dp_publish_start(); /* again, in a forked child */
    /* A process that has been swapped out must not take back the room that it gave. */
    DP_INSIDE_GATE_IF(pool->device->kind == DP_DEVICE_GPU);
    dp_request request = describe(pool, size, alignment, stream, dp_guard_wanted(pool, stream));
    request.site = site;
    if (size > DP_SIZE_LIMIT ||
        (request.size > dp_reserved(pool) &&
         dp_can_never_fit(dp_home_counter(pool),
                          dp_excess(request.size, dp_pool_overflow_most(pool)),
                          &request.need.refuser)))
        return dp_pool_refuse(pool, size, stream, request.need.refuser);

    dp_lane *lane;
    dp_pool_lock(pool);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    dp_pool_unlock(pool);
    DP_TRY(status);
    status = choose_lanes(&request, lane);
    dp_pool_enter(pool);
    if (status == DEVPOOL_OK)
        status = serve(&request, ptr);
    lane->holders--;
    dp_pool_leave(pool);
    free(request.use);
    if (request.need.may_overflow)
        dp_overflow_follow_up(&request);
    return status == DEVPOOL_ERROR_OUT_OF_MEMORY && request.is_short
               ? dp_pool_refuse(pool, size, stream, request.need.refuser)
               : status;
}

static dp_request describe(devpool_pool *pool, size_t size, size_t alignment, devpool_stream stream,
                           bool guarded)
{
    dp_request r = {.pool = pool,
                    .asked = size,
                    .alignment = dp_max(alignment, pool->alignment),
                    .pad = guarded ? dp_guard_pad(pool) : 0,
                    .stream = stream,
                    .lane = &pool->order.idle,
                    .home = &pool->order.idle};
    r.size = dp_round_up(dp_min(size, DP_SIZE_LIMIT) + dp_room_after(pool, size, guarded),
                         pool->alignment);
    r.need.size = dp_policy_round(pool, r.pad + r.size + r.alignment - pool->alignment);
    r.need.is_exact = pool->options.policy != DEVPOOL_POLICY_SPLIT;
    r.need.gpu_room = r.need.gpu_left = SIZE_MAX;
    r.tier = r.need.size >= DP_LARGE_SIZE;
    r.need.is_small = r.tier == DP_SMALL;
    return r;
}

static devpool_status choose_lanes(dp_request *request, dp_lane *lane)
{
    if (lane->kind == DP_LANE_BRANCH) {
        request->lane = lane;
        request->use = dp_use_new();
        return request->use ? DEVPOOL_OK : dp_fail_metadata();
    }
    if (lane->kind == DP_LANE_STREAM) {
        request->caller = lane;
        if (!request->pool->is_host)
            request->lane = request->home = lane;
    }
    return DEVPOOL_OK;
}

static devpool_status serve(dp_request *request, void **ptr)
{
    devpool_pool *pool = request->pool;
    dp_range *range = NULL;
    devpool_status status;
    if (pool->detour & (DP_DETOUR_OVER_LIMIT | DP_DETOUR_LARGE_PAGES)) {
        dp_request_fence_streams(request);
        dp_pool_follow_limit(pool, DP_EFFORT_WAIT);
    }
    dp_stream_caches_review(pool, request->need.size);
    request->useful = (dp_selection){request->tier, 0, DP_RANGES_PER_MISS,
                                     dp_lanes_for_miss(pool, request->caller)};
    dp_pack_prepare(request);
    do
        status = find_range(request, &range);
    while (status == DEVPOOL_ERROR_OUT_OF_MEMORY && dp_request_relieve(request));

    if (status == DEVPOOL_OK)
        *ptr = make_block(request, range);
    else if (request->shortage.has_failed)
        status = DEVPOOL_ERROR_DRIVER;
    if (request->is_short) {
        dp_shortage_end(&request->shortage);
        dp_stream_caches_resume(pool);
        /* The old addresses of moved pages are unmapped once this has completed. */
        if (pool->order.confined && pool->order.device_wide.due)
            dp_fence_device(pool);
    }
    /* What it took or vacated waits for this stream, whose handle may not come again. */
    if (request->caller && request->caller->due)
        dp_lane_fence(pool, request->caller, request->stream);
    return status;
}

/* One try. */
static devpool_status find_range(dp_request *request, dp_range **range)
{
    devpool_pool *pool = request->pool;
    if (!(*range = at_hand(request)) && !(*range = completed(request)) &&
        !(*range = from_other_streams(request)))
        DP_TRY(grow(request, range));
    /* Not sooner: other threads use up records and index room whenever the lock is dropped. */
    if (dp_ranges_reserve(&pool->ranges, 3) && dp_index_reserve(&pool->index))
        return DEVPOOL_OK;
    if (request->need.may_overflow)
        dp_overflow_note(pool, *range);
    return dp_fail_metadata();
}

static dp_range *at_hand(const dp_request *request)
{
    dp_range *range = NULL;
    for (int other = 0; other <= request->takes_any_tier && !range; other++)
        range = dp_pack_find_at_hand(request, request->tier ^ other);
    if (!range && request->need.may_overflow)
        range = dp_pack_find(request, &request->pool->away.displaced, request->tier);
    return range;
}

/* Whether growing would take the pool past its live peak by more than one part in `parts`. */
static bool is_past_peak(const dp_request *request, size_t parts)
{
    size_t peak = dp_peak_with(request->pool, request->size);
    return dp_reserved(request->pool) + request->need.size >
           peak + dp_max(peak / parts, FREE_GROWTH);
}

static dp_range *completed(dp_request *request)
{
    devpool_pool *pool = request->pool;
    dp_selection which = request->useful;
    /* Streams keep their small gaps while they can, or their smallest blocks would split larger
     * ones. */
    if (request->need.is_small && !request->is_short && !is_past_peak(request, 2))
        which.least = pool->backing.granule;
    dp_lanes_collect(pool, request->lane, which, !request->is_short);
    /* Among many lanes nothing is left idle: the next stream must miss, to get among the first. */
    dp_range *range = which.lanes == SIZE_MAX ? at_hand(request) : NULL;
    if (range)
        return range;
    /* Idle ranges and the stream's own may be neighbours that only fit together. */
    dp_lane_transfer(pool, &pool->order.idle, request->home, 0, request->useful);
    return at_hand(request);
}

/* PyTorch and CuPy know a stream by its handle, so a new one reuses what a destroyed one left under
 * it. Here that also waits until the old stream's work has completed. */
static dp_range *inherit(const dp_request *request)
{
    dp_lane *heir = request->lane;
    if (heir->kind != DP_LANE_STREAM || dp_stream_is_default(heir->stream))
        return NULL;
    DP_FIRST_LANES (lane, request->pool, request->useful.lanes)
        if (lane->kind == DP_LANE_STREAM && lane->stream == heir->stream)
            dp_lane_transfer(request->pool, lane, heir, lane->done, DP_EVERY_RANGE);
    return at_hand(request);
}

/* Bound streams have no events until their memory is wanted. True if any had one to poll. */
static bool poll_briefly(const dp_request *request)
{
    devpool_pool *pool = request->pool;
    bool polled = false;
    DP_FIRST_LANES (lane, pool, request->useful.lanes) {
        if (lane == request->lane || !lane->free.buckets[request->tier].rows)
            continue;
        if (!lane->found_busy) {
            dp_lane_fence_late(pool, lane);
            for (int i = 0; i < BRIEF_POLLS && lane->fence_count; i++, polled = true)
                dp_lane_poll(pool, lane);
            lane->found_busy = lane->fence_count ? pool->order.clock : 0;
        }
        if (lane->found_busy && !request->lane->found_busy)
            request->lane->found_busy = pool->order.clock;
    }
    return polled;
}

/* Makes no stream wait. */
static dp_range *from_other_streams(dp_request *request)
{
    devpool_pool *pool = request->pool;
    if (pool->order.confined)
        return inherit(request);
    if (!is_past_peak(request, 5))
        return NULL;
    dp_range *range = poll_briefly(request) ? completed(request) : NULL;
    if (range)
        return range;
    /* Streams that never came back would otherwise make the pool grow without end. */
    size_t stuck = 0;
    DP_FIRST_LANES (lane, pool, request->useful.lanes)
        if (lane->kind == DP_LANE_DEVICE_WIDE ||
            (lane->kind == DP_LANE_STREAM && !lane->binds &&
             lane->free.newest + DP_LONG_SILENCE < pool->order.clock))
            stuck += lane->unfenced;
    if (stuck > dp_max(UNFENCED_FLOOR, dp_peak_with(pool, request->size) / 4))
        dp_fence_device(pool);
    return NULL;
}

static devpool_status grow(dp_request *request, dp_range **range)
{
    devpool_pool *pool = request->pool;
    dp_need *need = &request->need;
    size_t free_bytes, total_bytes, room = SIZE_MAX;
    if (pool->options.reserve_percent && !request->is_short &&
        DP_CONTEXT(pool, memory_info, &free_bytes, &total_bytes) == DEVPOOL_OK &&
        dp_excess(free_bytes, need->size) < total_bytes / 100 * pool->options.reserve_percent)
        dp_pool_trim(pool, SIZE_MAX, DP_EFFORT_WAIT, false);
    if (!request->is_short)
        dp_shed_segments(pool, request->home, request->size);
    /* A GPU may give less than it said it had. Moved pages then make up for more. */
    devpool_status status;
    for (need->gpu_room = room; (status = dp_grow(request, range)) == DEVPOOL_ERROR_OUT_OF_MEMORY &&
                                need->may_move && need->gpu_room < room;)
        room = need->gpu_room;
    request->grew = status == DEVPOOL_OK;
    return status;
}

static void *make_block(dp_request *request, dp_range *range)
{
    devpool_pool *pool = request->pool;
    uintptr_t start = dp_round_up(dp_pack_start(request, range) + request->pad, request->alignment);
    uintptr_t end = request->need.is_exact ? dp_range_end(range) : start + request->size;
    dp_lane_note_reuse(request->lane, range, start, end - start);
    dp_range *block = dp_range_claim_part(&pool->ranges, range, start - request->pad, end);
    if (request->pad) {
        block->state = DP_PAD;
        block = dp_range_cut(&pool->ranges, block, start);
    }
    dp_block_begin(pool, block, request->asked,
                   request->caller ? request->caller->id : DP_NO_LANE_ID, request->site,
                   request->stream);
    block->flags |= request->pad ? DP_PADDED : 0;
    dp_shadow_block(pool, block, true);
    pool->counts.misses += request->grew;
    if (request->grew && dp_headroom_taken(pool, request->need.gpu_left))
        block->flags |= DP_IN_HEADROOM;
    if (request->use) {
        dp_use_attach(block, request->use, request->lane->graph, false);
        block->flags |= DP_GRAPH_BORN;
        request->use = NULL;
    }
    if (request->need.may_overflow)
        dp_overflow_note(pool, block);
    if (request->pad && !(block->flags & DP_AWAY))
        dp_guard_arm(pool, block, request->stream);
    return (void *)start;
}

/* Grows by one free range of just the missing size, with whatever room other pools can give. */
devpool_status devpool_pool_grow(devpool_pool *pool, size_t bytes)
{
    DP_TRY(dp_pool_usable(pool));
    DP_TRY(dp_pool_of_thread(&pool, DEVPOOL_NO_STREAM));
    DP_INSIDE_GATE_IF(pool->device->kind == DP_DEVICE_GPU);
    if (pool->options.policy != DEVPOOL_POLICY_SPLIT)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "only a pool that splits can grow ahead of time");
    dp_request request = {
        .pool = pool, .tier = DP_LARGE, .home = &pool->order.idle, .wants_fresh = true};
    DP_SCOPED_SHORTAGE shortage = {.counter = dp_home_counter(pool), .self = &pool->trimmable};
    dp_need *need = &request.need;
    if (bytes > DP_SIZE_LIMIT ||
        (bytes > dp_reserved(pool) && dp_can_never_fit(shortage.counter, bytes, &need->refuser)))
        return dp_pool_refuse(pool, bytes, NULL, need->refuser);
    for (size_t missing; (missing = dp_excess(bytes, dp_reserved(pool)));) {
        dp_range *range;
        need->size = shortage.bytes = dp_round_up(missing, pool->backing.granule);
        need->gpu_room = SIZE_MAX;
        dp_pool_enter(pool);
        devpool_status status = dp_grow(&request, &range);
        dp_pool_leave(pool);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
            DP_TRY(status);
        else if (!dp_relieve_refusal(&shortage, need->refuser))
            return dp_pool_refuse(pool, bytes, NULL, need->refuser);
    }
    return DEVPOOL_OK;
}
