/* The slow path of an allocation: the steps that block or reach outside the pool, in order, and the
 * report when all have failed. */
#include "observe/publish.h"
#include "pool/guard.h"
#include "pool/observed.h"
#include "pool/stash.h"
#include <stdio.h>
#include <stdlib.h>

/* While other threads free and allocate, memory can slip away between two steps. */
#define CONTENDED_ROUNDS 16

static const dp_counter *short_scope(const devpool_pool *pool, const dp_request *request)
{
    return request->refuser ? request->refuser : pool->cache.counter;
}

static bool ask_other_pools(devpool_pool *pool, const dp_request *request, dp_effort effort)
{
    size_t wanted = dp_round_up(request->span, pool->granule);
    dp_pool_leave(pool);
    size_t given = dp_trim_caches(short_scope(pool, request), &pool->cache, wanted, effort);
    dp_pool_enter(pool);
    return given > 0;
}

static void fence_what_can_be(devpool_pool *pool, const dp_request *request)
{
    for (dp_lane *lane = pool->lanes; lane; lane = lane->next) {
        if (lane == request->caller && !lane->binds && lane->newest > lane->fenced)
            dp_lane_fence(pool, lane, request->stream);
        dp_lane_fence_late(pool, lane);
    }
}

#define PLACE_OR_GO_ON(pool, request)                                                              \
    do {                                                                                           \
        devpool_status placed = dp_place(pool, request);                                           \
        if (placed != DEVPOOL_ERROR_OUT_OF_MEMORY)                                                 \
            return placed;                                                                         \
    } while (0)

static devpool_status wait_and_place(devpool_pool *pool, dp_request *request)
{
    fence_what_can_be(pool, request);
    for (uint64_t horizon = pool->clock; dp_pool_wait_one(pool, horizon);)
        PLACE_OR_GO_ON(pool, request);
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}

/* Whether the stream has already taken all that waiting for its fences could bring. */
static bool waiting_is_useless(const devpool_pool *pool, const dp_request *request)
{
    return dp_request_maps(pool, request) && !pool->large_pages &&
           dp_request_may_wait(pool, request);
}

/* A card may hand out memory that it does not report as free, as boards that share the host's do.
 */
static devpool_status try_segment(devpool_pool *pool, dp_request *request)
{
    dp_range *range;
    if (!pool->paged || request->is_whole || request->refuser)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    devpool_status status = dp_grow_segment(pool, request, &range);
    request->refuser = NULL;
    DP_TRY(status);
    request->grew = true;
    return dp_place(pool, request);
}

static devpool_status take_steps(devpool_pool *pool, dp_request *request)
{
    PLACE_OR_GO_ON(pool, request);
    while (ask_other_pools(pool, request, DP_EFFORT_READY))
        PLACE_OR_GO_ON(pool, request);

    devpool_status status = DEVPOOL_ERROR_OUT_OF_MEMORY;
    if (!waiting_is_useless(pool, request))
        status = wait_and_place(pool, request);
    if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
        return status;

    /* This ruins a capture that the pool has not seen, so from now on it avoids the need. */
    fence_what_can_be(pool, request);
    if (dp_pool_fence_all(pool)) {
        pool->fences_every_free = !pool->confined;
        PLACE_OR_GO_ON(pool, request);
    }
    status = wait_and_place(pool, request);
    if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
        return status;
    while (ask_other_pools(pool, request, DP_EFFORT_ALL))
        PLACE_OR_GO_ON(pool, request);

    dp_pool_await_graphs(pool);
    PLACE_OR_GO_ON(pool, request);
    return try_segment(pool, request);
}

static uint64_t count_frees(const devpool_pool *pool)
{
    uint64_t frees = 0;
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        frees += pool->tallies[i].frees;
    return frees;
}

static bool search_further(devpool_pool *pool, const dp_request *request, dp_search *search)
{
    dp_pool_leave(pool);
    bool found = dp_search_further(search, pool->cache.counter, request->refuser, request->span,
                                   request->span);
    dp_pool_enter(pool);
    return found;
}

static devpool_status place_under_pressure(devpool_pool *pool, dp_request *request)
{
    dp_search search = {0};
    devpool_status status = DEVPOOL_ERROR_OUT_OF_MEMORY;
    for (unsigned contended = 0; status == DEVPOOL_ERROR_OUT_OF_MEMORY;) {
        uint64_t frees = count_frees(pool);
        status = take_steps(pool, request);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
            break;
        DP_TRY(dp_pool_probe(pool));
        bool slipped = count_frees(pool) != frees && pool->reserved - pool->live >= request->span;
        if (!(slipped && contended++ < CONTENDED_ROUNDS) && !search_further(pool, request, &search))
            break;
    }
    return status;
}

static bool can_grow_by(devpool_pool *pool, size_t span)
{
    size_t bytes = dp_round_up(span, pool->granule);
    return bytes <= dp_counter_room(pool->cache.counter).room &&
           pool->reserved + bytes <= pool->device_bytes;
}

/* Stashes go first when memory is short, and stay away so that nothing freed is parked again. */
static devpool_status place(devpool_pool *pool, dp_request *request)
{
    dp_stashes_review(pool);
    if (dp_stashes_are_on(pool) && !can_grow_by(pool, request->span))
        dp_stashes_stop(pool);
    devpool_status status = dp_place(pool, request);
    if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
        return status;
    dp_stashes_suspend(pool);
    status = place_under_pressure(pool, request);
    dp_stashes_resume(pool);
    return status;
}

static void blame_device(devpool_pool *pool, char *reason, size_t capacity)
{
    size_t free_bytes, total_bytes, others = 0;
    char share[96] = "";
    if (pool->device->kind == DP_DEVICE_CARD &&
        DP_CONTEXT(pool, memory_info, &free_bytes, &total_bytes) == DEVPOOL_OK)
        others = dp_excess(total_bytes, free_bytes + dp_counter_read(pool->cache.counter).held);
    if (others)
        snprintf(share, sizeof share, ", %s of it held by other processes or outside devpool",
                 dp_size_format(others).text);
    snprintf(reason, capacity, "the device (%s in all%s), not by a limit",
             dp_size_format(pool->device_bytes).text, share);
}

static devpool_status report(devpool_pool *pool, const dp_request *request, bool too_large)
{
    char reason[DP_REASON_MAX];
    if (request->refuser)
        dp_counter_describe(request->refuser, reason, sizeof reason);
    else if (too_large)
        snprintf(reason, sizeof reason, "the device, which has %s in all",
                 dp_size_format(pool->device_bytes).text);
    else
        blame_device(pool, reason, sizeof reason);

    devpool_pool_stats s;
    dp_pool_count(pool, true, &s);
    pool->failures++;
    if (pool->subject.trace)
        dp_trace_add(pool->subject.trace, DP_ACTION_FAILURE, 0, request->asked, request->stream);
    dp_set_error("%s is out of memory: asked for %s (%zu bytes), refused by %s. The pool holds %s: "
                 "%s live in %zu block%s, %s cached (%s of it stranded in partly used %s, the "
                 "largest range %s), %s waiting for streams or kept for graphs",
                 pool->device->name, dp_size_format(request->asked).text, request->asked, reason,
                 dp_size_format(s.reserved_bytes).text, dp_size_format(s.live_bytes).text,
                 (size_t)s.live_blocks, s.live_blocks == 1 ? "" : "s",
                 dp_size_format(s.free_bytes).text, dp_size_format(s.stranded_bytes).text,
                 pool->paged ? "pages" : "segments", dp_size_format(s.largest_free_bytes).text,
                 dp_size_format(s.pending_bytes).text);
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}

/* A request that could not fit in an empty pool is refused with the cache left as it is. */
static bool can_never_fit(devpool_pool *pool, dp_request *request)
{
    if (request->asked > DP_SIZE_LIMIT)
        return true;
    if (request->size <= pool->reserved)
        return false;
    dp_room room = dp_counter_room(pool->cache.counter);
    if (room.limit && request->size > room.limit) { /* a group's may have been raised */
        dp_counter_refresh(pool->cache.counter);
        room = dp_counter_room(pool->cache.counter);
    }
    request->refuser = room.limit && request->size > room.limit ? room.tightest : NULL;
    return request->refuser ||
           (pool->device->kind == DP_DEVICE_CARD && request->size > pool->device_bytes);
}

static devpool_status serve(devpool_pool *pool, dp_request *request)
{
    if (can_never_fit(pool, request))
        return report(pool, request, true);
    if (pool->detour & (DP_DETOUR_OVER_LIMIT | DP_DETOUR_LARGE_PAGES)) {
        fence_what_can_be(pool, request);
        dp_pool_follow_limit(pool, DP_EFFORT_WAIT);
    }
    devpool_status status = place(pool, request);
    pool->shortages += request->was_short;
    /* The old addresses of moved pages are unmapped once this has completed. */
    if (request->was_short && pool->confined && pool->orphans.due)
        dp_pool_fence_all(pool);
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
        report(pool, request, false);
    else if (status == DEVPOOL_OK && pool->detour & DP_DETOUR_OBSERVED)
        dp_block_observe(pool, *dp_index_find(pool, (uintptr_t)request->result), request->site,
                         request->stream);
    if (status == DEVPOOL_OK && request->pad)
        dp_guard_arm(pool, request);
    /* What it took or vacated waits for this stream, whose handle may not come again. */
    if (request->caller && request->caller->due)
        dp_lane_fence(pool, request->caller, request->stream);
    return status;
}

/* AddressSanitizer sees an overrun only if the next block does not start at once. A large block
 * goes without that gap, which could cost it a whole page under a limit. */
static size_t room_after(const devpool_pool *pool, size_t size, bool guarded)
{
    bool gap = pool->detour & DP_DETOUR_SHADOWED && pool->options.policy == DEVPOOL_POLICY_SPLIT &&
               size < DP_LARGE_SIZE / 2;
    return guarded ? DP_GUARD_BYTES : gap ? 16 : 0;
}

static dp_request describe(devpool_pool *pool, size_t size, size_t alignment, devpool_stream stream,
                           bool guarded)
{
    dp_request request = {.asked = size,
                          .alignment = dp_max(alignment, pool->alignment),
                          .pad = guarded ? dp_guard_pad(pool) : 0,
                          .stream = stream,
                          .lane = &pool->idle,
                          .home = &pool->idle,
                          .card_room = SIZE_MAX,
                          .is_whole = alignment == DP_WHOLE_BLOCK};
    size_t after = request.is_whole ? 0 : room_after(pool, size, guarded);
    request.size = dp_round_up(dp_min(size, DP_SIZE_LIMIT) + after, pool->alignment);
    request.span = request.is_whole
                       ? request.size
                       : dp_policy_round(pool, request.pad + request.size + request.alignment -
                                                   pool->alignment);
    request.tier = request.span >= DP_LARGE_SIZE;
    return request;
}

static devpool_status choose_lanes(devpool_pool *pool, dp_request *request, dp_lane *lane)
{
    if (lane->kind == DP_LANE_BRANCH) {
        request->lane = lane;
        request->use = dp_use_new();
        return request->use ? DEVPOOL_OK : dp_fail_metadata();
    }
    if (lane->kind == DP_LANE_STREAM) {
        request->caller = lane;
        if (!pool->is_host)
            request->lane = request->home = lane;
    }
    return DEVPOOL_OK;
}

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
    dp_request request = describe(pool, size, alignment, stream,
                                  alignment != DP_WHOLE_BLOCK && dp_guard_wanted(pool, stream));
    request.site = site;
    dp_lane *lane;
    dp_latch_take(&pool->lock);
    devpool_status status = dp_lane_of_stream(pool, stream, &lane);
    dp_latch_drop(&pool->lock);
    DP_TRY(status);

    status = choose_lanes(pool, &request, lane);
    dp_pool_enter(pool);
    if (status == DEVPOOL_OK)
        status = serve(pool, &request);
    lane->holders--;
    dp_pool_leave(pool);
    free(request.use);
    if (status == DEVPOOL_OK)
        *ptr = request.result;
    else if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
        dp_subject_refused(&pool->subject, size, request.refuser);
    return status;
}

/* Grows by one free range of just the missing size, with whatever room other pools can give. */
static devpool_status grow_ahead(devpool_pool *pool, size_t bytes)
{
    dp_request request = describe(pool, bytes, 1, DEVPOOL_NO_STREAM, false);
    if (can_never_fit(pool, &request))
        return report(pool, &request, true);
    dp_search search = {0};
    for (dp_effort effort = DP_EFFORT_READY; pool->reserved < bytes;) {
        dp_range *range;
        request.span = dp_round_up(bytes - pool->reserved, pool->granule);
        request.tier = DP_LARGE;
        request.wants_fresh = true;
        devpool_status status = pool->paged && !request.out_of_addresses
                                    ? dp_grow_pages(pool, &request, false, &range)
                                    : dp_grow_segment(pool, &request, &range);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY)
            DP_TRY(status);
        else if (effort <= DP_EFFORT_ALL)
            ask_other_pools(pool, &request, effort++);
        else if (search_further(pool, &request, &search))
            effort = DP_EFFORT_READY;
        else
            return report(pool, &request, false);
    }
    return DEVPOOL_OK;
}

devpool_status devpool_pool_grow(devpool_pool *pool, size_t bytes)
{
    DP_TRY(dp_pool_usable(pool));
    if (pool->options.policy != DEVPOOL_POLICY_SPLIT)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "only a pool that splits can grow ahead of time");
    dp_pool_enter(pool);
    devpool_status status = bytes ? grow_ahead(pool, bytes) : DEVPOOL_OK;
    dp_pool_leave(pool);
    return status;
}
