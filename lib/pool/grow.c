/* Making a free range out of holes: choosing where, and which idle memory moves there.
 *
 * A moved page comes from the requester's own lane, so its new owner is already ordered after all
 * that used it, and the host waits for nothing. Its old address stays mapped until that work has
 * finished. */
#include "pool/miss.h"
#include <stdlib.h>

/* How many free ranges are tried as the start of a window, and how far each is followed. */
#define CANDIDATES 32
#define MOST_PARTS 16
/* Further streams share these. */
#define ARENAS 32
/* Blocks look lasting, as while a model loads, until this share of the live bytes is freed. */
#define LASTING_SHARE 64

typedef struct growth {
    devpool_pool *pool;
    dp_request *request;
    dp_free_set *home, *holes;
    unsigned arena; /* 0 if any addresses will do */

    /* The window: neighbouring ranges, each a hole or free. All are claimed. */
    dp_range *parts[2 * MOST_PARTS + 1];
    dp_free_set *sets[2 * MOST_PARTS + 1]; /* that they came from */
    int part_count;
    size_t missing; /* the size of its holes */

    dp_fill fill;
    dp_range *donors; /* claimed ranges whose pages move */
    dp_use *uses;     /* one for each of them */
} growth;

typedef struct window {
    dp_range *first;
    uintptr_t start;
    size_t missing;
} window;

static bool can_join(const growth *g, const dp_range *range)
{
    return range->set == g->holes || (range->set == g->home && !g->request->wants_fresh) ||
           (range->set == &g->pool->away.displaced.free && g->request->need.may_overflow);
}

/* Keeps in `best` the window over `anchor` if that needs fewer new mappings. */
static void consider(const growth *g, dp_range *anchor, window *best)
{
    size_t span = g->request->need.size;
    dp_range *first = anchor, *last = anchor;
    for (int n = 0;
         dp_range_end(last) - anchor->start < span && can_join(g, last->after) && n < MOST_PARTS;
         n++)
        last = last->after;
    for (int n = 0;
         dp_range_end(last) - first->start < span && can_join(g, first->before) && n < MOST_PARTS;
         n++)
        first = first->before;
    if (dp_range_end(last) - first->start < span || (g->arena && anchor->span->arena != g->arena))
        return;

    window found = {first, dp_min(anchor->start, dp_range_end(last) - span), 0};
    for (const dp_range *r = first; r != last->after; r = r->after)
        if (r->set == g->holes)
            found.missing += dp_round_up(dp_min(dp_range_end(r), found.start + span) -
                                             dp_max(r->start, found.start),
                                         g->pool->backing.granule);
    if (!best->first || found.missing < best->missing)
        *best = found;
}

/* Each stream grows in addresses of its own. Among the blocks of others, what it frees would lie in
 * pieces that it cannot join while there is no reason to take theirs. */
static unsigned arena_of(devpool_pool *pool, const dp_request *request)
{
    dp_lane *lane = request->home;
    if (request->tier == DP_SMALL || lane->kind != DP_LANE_STREAM)
        return 1;
    if (!lane->arena)
        lane->arena = 1 + pool->growth.streams_grown++ % ARENAS;
    return lane->arena;
}

static bool hole_suits(const growth *g, const dp_range *hole)
{
    return hole->size >= g->request->need.size && (!g->arena || hole->span->arena == g->arena);
}

/* One that fits closely, or else one of the largest, among which are the spans' unused ends. */
static dp_range *find_hole(const growth *g)
{
    const dp_buckets *holes = &g->holes->buckets[g->request->tier];
    size_t size = g->request->need.size;
    dp_range *hole = dp_buckets_first(holes, size);
    for (int n = 0; hole && n < DP_RANGES_PER_MISS; n++, hole = dp_buckets_next(holes, hole))
        if (hole_suits(g, hole))
            return hole;
    for (int n = 0; n < DP_RANGES_PER_MISS; n++)
        if (!(hole = dp_buckets_descend(holes, n ? hole : NULL, size)) || hole_suits(g, hole))
            return hole;
    return NULL;
}

static window find_window(const growth *g)
{
    const dp_request *request = g->request;
    const dp_buckets *own = &g->home->buckets[request->tier];
    window best = {0};
    dp_range *hole = find_hole(g);
    if (hole)
        consider(g, can_join(g, hole->before) ? hole->before : hole, &best);
    if (request->wants_fresh)
        return best;
    for (dp_range *last = own->lists[DP_LAST_RESORT]; last; last = last->next)
        consider(g, last, &best);
    /* A much smaller range would save few pages. */
    dp_range *range = dp_buckets_first(own, request->need.size / 8);
    for (int n = 0; range && n < CANDIDATES; n++, range = dp_buckets_next(own, range))
        consider(g, range, &best);
    return best;
}

static void claim_window(growth *g, window w)
{
    devpool_pool *pool = g->pool;
    uintptr_t base = w.first->span->start, end = w.start + g->request->need.size;
    for (dp_range *range = w.first; range->start < end; range = range->after) {
        bool is_hole = range->set == g->holes;
        size_t unit = is_hole ? pool->backing.granule : 1;
        uintptr_t from = dp_max(range->start, base + dp_round_down(w.start - base, unit));
        uintptr_t to = base + dp_round_up(end - base, unit);
        if (is_hole) /* the block is smaller than a page that it shares */
            to = dp_max(to, from + g->request->need.shared_page);
        g->sets[g->part_count] = range->set;
        range = dp_range_claim_part(&pool->ranges, range, from, to);
        g->parts[g->part_count++] = range;
        g->missing += is_hole ? range->size : 0;
    }
}

/* Claims a run of pages in `range` for the addresses from `*at` up to `end`. */
static bool claim_run(growth *g, dp_range *range, uintptr_t *at, uintptr_t end)
{
    uintptr_t run[2] = {range->start, dp_range_end(range)};
    if (!dp_fill_plan_move(&g->fill, at, end, range->span, run))
        return false;
    dp_range *donor = dp_range_claim_part(&g->pool->ranges, range, run[0], run[1]);
    donor->next = g->donors;
    g->donors = donor;
    return true;
}

/* Smaller ranges give first, since they are the least likely to be of use where they are. */
static void claim_donors(growth *g, int tier, uintptr_t *at, uintptr_t end)
{
    devpool_pool *pool = g->pool;
    const dp_buckets *buckets = &g->home->buckets[tier];
    dp_range *range = dp_buckets_first(buckets, pool->backing.granule);
    while (range && *at < end && dp_ranges_reserve(&pool->ranges, 2)) {
        dp_range *next = dp_buckets_next(buckets, range);
        /* With pages of several sizes, what is left of the range may have more to give. */
        if (claim_run(g, range, at, end) && pool->backing.large_pages)
            next = dp_buckets_first(buckets, pool->backing.granule);
        range = next;
    }
}

/* Among packed blocks, a hole that a donor leaves costs further moves once its neighbours are
 * freed, so larger ranges give first and leave few. Before all others come those that follow no
 * live block, since a block placed there would share its first page with none; and then those that
 * no live block follows, since their hole joins what lies there. */
static void claim_packed_donors(growth *g, uintptr_t *at, uintptr_t end)
{
    const dp_buckets *buckets = &g->home->buckets[DP_LARGE];
    size_t granule = g->pool->backing.granule;
    for (int rank = 0; rank < 4; rank++) {
        dp_range *range = dp_buckets_descend(buckets, NULL, granule);
        for (int n = 0;
             range && n < DP_RANGES_PER_MISS && *at < end && dp_ranges_reserve(&g->pool->ranges, 2);
             n++) {
            dp_range *next = dp_buckets_descend(buckets, range, granule);
            if (2 * (range->before->state == DP_LIVE) + (range->after->state == DP_LIVE) <= rank)
                claim_run(g, range, at, end);
            range = next;
        }
    }
}

static devpool_status plan(growth *g)
{
    for (int i = 0; i < g->part_count; i++) {
        if (g->sets[i] != g->holes)
            continue;
        uintptr_t at = g->parts[i]->start, end = dp_range_end(g->parts[i]);
        dp_fill_plan_new(&g->fill, &at, end);
        if (g->fill.is_fine)
            claim_packed_donors(g, &at, end);
        claim_donors(g, DP_LARGE, &at, end);
        claim_donors(g, DP_SMALL, &at, end);
        dp_fill_plan_overflow(&g->fill, &at, end);
        if (at < end)
            return DEVPOOL_ERROR_OUT_OF_MEMORY;
    }
    /* These are made before anything is mapped, so that nothing can fail afterwards. */
    for (const dp_range *donor = g->donors; donor; donor = donor->next) {
        dp_use *use = dp_use_new();
        if (!use)
            return dp_fail_metadata();
        use->next = g->uses;
        g->uses = use;
    }
    return DEVPOOL_OK;
}

static dp_range *commit(growth *g)
{
    devpool_pool *pool = g->pool;
    dp_lane *last_user = pool->order.confined ? &pool->order.device_wide : g->request->home;
    uint64_t stamp = 0;
    for (dp_range *donor = g->donors, *next; donor; donor = next) {
        dp_use *use = g->uses;
        next = donor->next;
        g->uses = use->next;
        uint64_t last_use = donor->stamp;
        stamp = dp_max(stamp, last_use);
        donor->uses = NULL;
        dp_use_attach(donor, use, last_user, false);
        dp_range_hold(pool, donor, DP_VACATED, last_use);
    }
    /* Among larger pages, packing would put small blocks on them, and strand more. */
    if (g->fill.is_fine)
        dp_pack_begin(pool, DP_LARGE);

    dp_range *merged = NULL;
    for (int i = 0; i < g->part_count; i++)
        merged = g->sets[i] == g->holes
                     ? dp_range_release(&pool->ranges, g->home, g->parts[i], stamp)
                     : dp_range_restore(&pool->ranges, g->home, g->parts[i]);
    return merged;
}

static void roll_back(growth *g)
{
    devpool_pool *pool = g->pool;
    for (dp_range *donor = g->donors, *next; donor; donor = next) {
        next = donor->next;
        dp_range_restore(&pool->ranges, g->home, donor);
    }
    for (dp_use *use = g->uses, *next; use; use = next) {
        next = use->next;
        free(use);
    }
    for (int i = 0; i < g->part_count; i++) {
        if (g->sets[i] == g->holes)
            dp_range_retire(pool, g->parts[i]);
        else
            dp_range_restore(&pool->ranges, g->sets[i], g->parts[i]);
    }
    dp_pool_flush(pool);
}

static devpool_status fill_window(growth *g, window w, dp_range **range)
{
    devpool_pool *pool = g->pool;
    dp_span *span = w.first->span;
    if (!dp_ranges_reserve(&pool->ranges, 2))
        return dp_fail_metadata();
    claim_window(g, w);
    devpool_status status = DEVPOOL_OK;
    if (g->missing &&
        (status = DP_UNLOCKED(
             pool, dp_fill_begin(&g->fill, span, &g->request->need, g->missing))) == DEVPOOL_OK &&
        (status = plan(g)) == DEVPOOL_OK)
        status = DP_UNLOCKED(pool, dp_fill_map(&g->fill));
    if (g->missing)
        (void)DP_UNLOCKED(pool, (dp_fill_end(&g->fill), DEVPOOL_OK));
    if (status == DEVPOOL_OK)
        *range = commit(g);
    else
        roll_back(g);
    return status;
}

/* The tallies give this to within a half. */
static double large_bytes_freed(const devpool_pool *pool)
{
    double freed = 0;
    for (int i = DP_LARGE_SHIFT; i < DEVPOOL_BUCKET_COUNT; i++)
        freed += (double)pool->counts.tallies[i].frees * (double)((size_t)1 << i);
    return freed;
}

void dp_growth_note_trim(devpool_pool *pool)
{
    pool->growth.trimmed_from = dp_max(pool->growth.trimmed_from, dp_reserved(pool));
    pool->growth.freed_before_trim = large_bytes_freed(pool);
}

/* Tells the backing what the job has been like, for its choice of pages. */
static void add_history(devpool_pool *pool, dp_request *request)
{
    dp_need *need = &request->need;
    double freed = large_bytes_freed(pool) - pool->growth.freed_before_trim;
    need->looks_lasting = freed * LASTING_SHARE <= (double)pool->counts.live;
    need->trimmed_from = pool->growth.trimmed_from;
    bool is_exact = request->is_short || request->wants_fresh;
    need->shared_page = is_exact ? 0 : dp_shared_page_size(&pool->backing, need);
}

devpool_status dp_grow(dp_request *request, dp_range **range)
{
    devpool_pool *pool = request->pool;
    dp_need *need = &request->need;
    DP_NEEDS_BOTH(pool);
    growth g = {pool, request, &request->home->free, &pool->ranges.holes,
                .arena = need->may_move ? 0 : arena_of(pool, request)};
    add_history(pool, request);
    window w = need->is_exact || need->is_plain ? (window){0} : find_window(&g);
    if (!w.first) {
        dp_range *added;
        request->has_window &= need->is_plain;
        DP_TRY(dp_pool_open_span(pool, need, dp_max(g.arena, 1), &added));
        bool is_backed = added->span->backed;
        *range = dp_range_release(&pool->ranges, is_backed ? g.home : g.holes, added, 0);
        if (is_backed)
            return DEVPOOL_OK;
        w = (window){added, added->start, 0};
    }
    request->has_window = true;
    return fill_window(&g, w, range);
}
