/* The invariant checker. Tests call it after every step. */
#include "pool/block.h"

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return #condition;                                                                     \
    } while (0)

#define CHECK(call)                                                                                \
    do {                                                                                           \
        const char *broken = (call);                                                               \
        if (broken)                                                                                \
            return broken;                                                                         \
    } while (0)

typedef struct totals {
    size_t free_ranges, waiting_ranges, live_blocks, live, pending, cached;
    size_t usable; /* bytes that are neither holes nor vacated */
} totals;

/* Holes have no memory, and every other range is covered by pieces. `*backed_to` carries over. */
static const char *check_backing(const devpool_pool *pool, const dp_range *range,
                                 uintptr_t *backed_to)
{
    const dp_span *span = range->span;
    uintptr_t at = range->start, end = dp_range_end(range);
    dp_piece piece;
    if (range->set == &pool->ranges.holes || range->state == DP_VACATED) {
        REQUIRE(*backed_to == at && range->size % span->granule == 0);
        REQUIRE(range->state == DP_VACATED ||
                !span->kind->find_piece(span, at, dp_min(end, at + 16 * span->granule), &piece));
        *backed_to = end;
    }
    for (; *backed_to < end; *backed_to += piece.size)
        REQUIRE(span->kind->find_piece(span, *backed_to, span->start + span->size, &piece) &&
                piece.start == *backed_to);
    return NULL;
}

static const char *check_range(devpool_pool *pool, const dp_range *range, totals *sum)
{
    REQUIRE(range->size > 0 && (range->size % pool->alignment == 0 || !range->span->arena));
    REQUIRE(range->start == dp_range_end(range->before) && range->before->after == range);
    REQUIRE((range->state == DP_FREE) == (range->set != NULL));
    REQUIRE(range->state != DP_CLAIMED && range->state != DP_EDGE);
    sum->usable +=
        range->set == &pool->ranges.holes || range->state == DP_VACATED ? 0 : range->size;
    if (range->state == DP_FREE) {
        REQUIRE(range->before->set != range->set);
        REQUIRE(range->stamp <= range->set->newest);
        REQUIRE(range->set != &pool->order.idle.free || range->stamp == 0);
        sum->free_ranges++;
    } else if (range->state == DP_LIVE) {
        REQUIRE(*dp_index_find(&pool->index, range->start) == range);
        REQUIRE(range->asked > 0 && range->asked <= range->size);
        REQUIRE(!range->uses || range->flags & DP_HAS_USES);
        REQUIRE((range->before->state == DP_PAD) == !!(range->flags & DP_PADDED));
        if (range->flags & DP_IN_STREAM_CACHE) {
            REQUIRE(range->flags == DP_IN_STREAM_CACHE && range->asked == range->size);
            REQUIRE(range->cache->lane && *dp_stream_cache_find(range->cache, range->start));
            sum->cached++;
        }
        sum->live_blocks++;
        sum->live += range->asked;
    } else if (range->state == DP_PAD) {
        REQUIRE(range->after->state == DP_LIVE);
    } else {
        sum->waiting_ranges++;
        sum->pending += range->state == DP_HELD ? range->size : 0;
    }
    return NULL;
}

/* Nothing that is away can be handed out, or be freed on the fast path. */
static const char *check_places(const devpool_pool *pool, const dp_range *range)
{
    if (range->set == &pool->ranges.holes || range->state == DP_VACATED || range->state == DP_PAD)
        return NULL;
    unsigned away = dp_flags_of_places(pool, dp_places_under(range));
    dp_lane_kind kind = range->set ? dp_lane_of(range)->kind : DP_LANE_IDLE;
    REQUIRE(!away || kind == DP_LANE_AWAY || kind == DP_LANE_BRANCH ||
            (!range->set && range->flags & away));
    REQUIRE(range->set != &pool->away.displaced.free || away == DP_DISPLACED);
    return NULL;
}

static const char *check_span(devpool_pool *pool, const dp_range *edge, totals *sum)
{
    const dp_span *span = edge->span;
    const dp_range *range = edge->after;
    uintptr_t backed_to = span->start;
    for (; range->state != DP_EDGE; range = range->after) {
        REQUIRE(range->span == span && range->tier == edge->after->tier);
        CHECK(check_range(pool, range, sum));
        CHECK(check_backing(pool, range, &backed_to));
        CHECK(check_places(pool, range));
    }
    REQUIRE(dp_range_end(range->before) == span->start + span->size);
    sum->usable += dp_excess(span->charged, span->size);
    return NULL;
}

/* These take what is listed off `sum`. */
static const char *check_set(const dp_free_set *set, totals *sum)
{
    for (int tier = 0; tier < DP_TIERS; tier++) {
        DP_EACH_FREE (range, set, tier) {
            REQUIRE(range->set == set && range->tier == tier);
            REQUIRE(range->bucket == DP_LAST_RESORT || range->bucket == dp_bucket_of(range->size));
            REQUIRE(*range->link == range && (!range->next || range->next->link == &range->next));
            sum->free_ranges--;
        }
    }
    return NULL;
}

static const char *check_lane(const dp_lane *lane, totals *sum)
{
    CHECK(check_set(&lane->free, sum));
    for (const dp_range *range = lane->held; range; range = range->next) {
        REQUIRE(range->state == DP_HELD || range->state == DP_VACATED);
        REQUIRE(range->uses || range->flags & DP_AWAITS_DEVICE);
        sum->waiting_ranges--;
    }
    REQUIRE(!lane->cache || lane->cache->lane == lane);
    REQUIRE(lane->kind == DP_LANE_GRAPH || lane->done <= lane->free.fenced);
    REQUIRE(lane->fence_count || lane->kind == DP_LANE_GRAPH || lane->done == lane->free.fenced);
    for (unsigned i = 0; i < lane->fence_count; i++)
        REQUIRE(lane->fences[i]->tick > (i ? lane->fences[i - 1]->tick : lane->done));
    return NULL;
}

/* Takes its blocks off `sum`, and what the program does not have of them off `live`. */
static const char *check_cache(dp_stream_cache *cache, totals *sum, dp_tally *live)
{
    const dp_lane *lane = cache->lane;
    size_t parked = 0, listed = 0;
    REQUIRE(lane->cache == cache && lane->holders && lane->kind == DP_LANE_STREAM);
    REQUIRE(cache->raw == !lane->binds);
    REQUIRE(cache->key == (cache->raw ? lane->id : (uintptr_t)lane->stream));
    for (const dp_entry *entry = cache->entries; entry < cache->entries + cache->used; entry++) {
        const dp_range *block = entry->block;
        if (!block)
            continue;
        REQUIRE(block->state == DP_LIVE && block->flags & DP_IN_STREAM_CACHE &&
                block->cache == cache);
        REQUIRE(block->start == entry->start && block->size == entry->size);
        REQUIRE(*dp_stream_cache_find(cache, entry->start) == entry && entry->asked <= entry->size);
        sum->cached--;
        live->live_bytes -= entry->size - entry->asked;
        live->frees += !entry->asked;
        parked += entry->asked ? 0 : entry->size;
    }
    for (dp_entry **class = cache->classes; class < cache->classes + DP_CLASSES; class ++) {
        for (const dp_entry *entry = *class; entry; entry = entry->next) {
            REQUIRE(entry->block && !entry->asked &&
                    dp_stream_cache_class(cache, entry->size) == class);
            listed += entry->size;
        }
    }
    REQUIRE(parked == cache->parked && listed == parked && parked <= cache->budget);
    return NULL;
}

static const char *check_caches(const devpool_pool *pool, totals *sum)
{
    dp_tally live = {.allocations = pool->index.count, .live_bytes = pool->counts.live},
             tallied = {0};
    unsigned open = 0;
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
        dp_tally_add(&tallied, &pool->counts.tallies[i]);
    DP_EACH_STREAM_CACHE (cache, pool) {
        REQUIRE(cache->lane || (!cache->used && !cache->parked));
        if (!cache->lane)
            continue;
        CHECK(check_cache(cache, sum, &live));
        for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++)
            dp_tally_add(&tallied, &cache->tallies[i]);
        open++;
    }
    REQUIRE(sum->cached == 0 && open == pool->caches.open);
    REQUIRE(dp_stream_caches_are_on(pool) ? !pool->caches.suspended : !open);
    REQUIRE(tallied.live_bytes == live.live_bytes);
    REQUIRE(tallied.allocations - tallied.frees == live.allocations - live.frees);
    return NULL;
}

static const char *check_pool(devpool_pool *pool)
{
    totals sum = {0};
    for (const dp_range *edge = pool->ranges.spans; edge; edge = edge->next)
        CHECK(check_span(pool, edge, &sum));
    CHECK(check_lane(&pool->order.idle, &sum));
    CHECK(check_set(&pool->ranges.holes, &sum));
    CHECK(check_set(&pool->away.unsorted.free, &sum));
    CHECK(check_set(&pool->away.displaced.free, &sum));
    CHECK(check_set(&pool->away.asleep.free, &sum));
    DP_EACH_LANE (lane, pool)
        CHECK(check_lane(lane, &sum));
    for (const dp_range *range = pool->growth.retired; range; range = range->next)
        sum.waiting_ranges--;
    for (const dp_range *range = pool->debug.oldest; range; range = range->next)
        sum.waiting_ranges--;
    const dp_range *cached;
    TAILQ_FOREACH (cached, &pool->wholes.by_age, by_age)
        sum.waiting_ranges -= cached->state == DP_CACHED;
    CHECK(check_caches(pool, &sum));
    REQUIRE(sum.free_ranges == 0 && sum.waiting_ranges == 0);
    REQUIRE(sum.live == pool->counts.live && sum.live_blocks == pool->index.count);
    REQUIRE(sum.pending == pool->order.pending);
    REQUIRE(sum.usable <= dp_backed(pool));
    REQUIRE(pool->backing.held[DP_PLACE_DEVICE] <= dp_counter_read(pool->backing.counter).held);
    return NULL;
}

const char *dp_pool_check(devpool_pool *pool)
{
    DP_EACH_OF_FAMILY (member, pool) {
        dp_pool_enter(member);
        dp_stream_caches_lock(member);
        const char *found = check_pool(member);
        dp_stream_caches_unlock(member);
        dp_pool_leave(member);
        CHECK(found);
    }
    return NULL;
}

size_t dp_pool_metadata(devpool_pool *pool)
{
    dp_pool_enter(pool);
    size_t bytes = sizeof *pool + dp_ranges_metadata(&pool->ranges) +
                   pool->index.capacity * DP_CHAINS_PER_BLOCK * sizeof(dp_range *);
    DP_EACH_RANGE (range, &pool->ranges) {
        bytes += range->before->state == DP_EDGE ? dp_span_metadata(range->span) : 0;
        if (range->state == DP_LIVE || range->state == DP_HELD || range->state == DP_VACATED)
            for (const dp_use *use = range->uses; use; use = use->next)
                bytes += sizeof *use;
    }
    DP_EACH_LANE (lane, pool)
        bytes += sizeof *lane + lane->fence_count * sizeof(dp_fence);
    for (const dp_fence *fence = pool->order.spare_fences; fence; fence = fence->next)
        bytes += sizeof *fence;
    DP_EACH_STREAM_CACHE (cache, pool)
        bytes += sizeof *cache;
    dp_pool_leave(pool);
    return bytes;
}
