/* Making a free range out of holes: with new pages and, under pressure, with idle pages moved from
 * other free ranges.
 *
 * A moved page comes from the requester's own lane, so its new owner is already ordered after all
 * that used it, and the host waits for nothing. Its old address stays mapped until that work has
 * finished. */
#include "pool/hot.h"
#include <stdlib.h>

#define LARGEST_PAGE (32 * DP_MIB)
/* How many free ranges are tried as the start of a window, and how far each is followed. */
#define CANDIDATES 32
#define MOST_PARTS 16
/* Further streams share these. */
#define ARENAS 32

typedef struct placement {
    uintptr_t address;
    size_t size;
    dp_page *page; /* NULL for a page that is yet to be made */
} placement;

typedef struct growth {
    devpool_pool *pool;
    dp_request *request;
    bool is_short; /* under a limit, or on a full card */
    size_t largest_page;
    unsigned arena; /* 0 if any addresses will do */

    /* The window: neighbouring ranges, each a hole or free on the home lane. All are claimed. */
    dp_range *parts[2 * MOST_PARTS + 1];
    bool is_hole[2 * MOST_PARTS + 1];
    int part_count;
    size_t missing; /* the size of its holes */

    size_t charged; /* and not yet turned into pages */
    placement *placements;
    size_t placement_count;
    dp_range *donors; /* claimed ranges whose pages move */
} growth;

typedef struct window {
    dp_range *first;
    uintptr_t start;
    size_t missing;
} window;

static bool can_join(const growth *g, const dp_range *range)
{
    return range->lane == &g->pool->holes ||
           (range->lane == g->request->home && !g->request->wants_fresh);
}

/* Keeps in `best` the window over `anchor` if that needs fewer new mappings. */
static void consider(const growth *g, dp_range *anchor, window *best)
{
    size_t span = g->request->span;
    dp_range *first = anchor, *last = anchor;
    for (int n = 0;
         dp_range_end(last) - anchor->start < span && can_join(g, last->after) && n < MOST_PARTS;
         n++)
        last = last->after;
    for (int n = 0;
         dp_range_end(last) - first->start < span && can_join(g, first->before) && n < MOST_PARTS;
         n++)
        first = first->before;
    if (dp_range_end(last) - first->start < span || (g->arena && anchor->region->arena != g->arena))
        return;

    window found = {first, dp_min(anchor->start, dp_range_end(last) - span), 0};
    for (const dp_range *r = first; r != last->after; r = r->after)
        if (r->lane == &g->pool->holes)
            found.missing += dp_round_up(dp_min(dp_range_end(r), found.start + span) -
                                             dp_max(r->start, found.start),
                                         g->pool->granule);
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
        lane->arena = 1 + pool->streams_grown++ % ARENAS;
    return lane->arena;
}

static dp_range *find_hole(const growth *g)
{
    const dp_buckets *holes = &g->pool->holes.buckets[g->request->tier];
    dp_range *hole = dp_buckets_fit(holes, g->request->span, SIZE_MAX);
    while (hole && g->arena && (hole->region->arena != g->arena || hole->size < g->request->span))
        hole = dp_buckets_next(holes, hole);
    return hole;
}

static window find_window(const growth *g)
{
    const dp_request *request = g->request;
    const dp_buckets *own = &request->home->buckets[request->tier];
    window best = {0};
    dp_range *hole = find_hole(g);
    if (hole)
        consider(g, can_join(g, hole->before) ? hole->before : hole, &best);
    if (request->wants_fresh)
        return best;
    for (dp_range *last = own->lists[DP_LAST_RESORT]; last; last = last->next)
        consider(g, last, &best);
    /* A much smaller range would save few pages. */
    dp_range *range = dp_buckets_first(own, request->span / 8);
    for (int n = 0; range && n < CANDIDATES; n++, range = dp_buckets_next(own, range))
        consider(g, range, &best);
    return best;
}

static void claim_window(growth *g, window w)
{
    devpool_pool *pool = g->pool;
    uintptr_t base = w.first->region->start, end = w.start + g->request->span;
    for (dp_range *range = w.first; range->start < end; range = range->after) {
        bool is_hole = range->lane == &pool->holes;
        size_t unit = is_hole ? pool->granule : 1;
        range = dp_range_claim_part(pool, range, base + dp_round_down(w.start - base, unit),
                                    base + dp_round_up(end - base, unit));
        g->is_hole[g->part_count] = is_hole;
        g->parts[g->part_count++] = range;
        g->missing += is_hole ? range->size : 0;
    }
}

static devpool_status open_window(growth *g)
{
    window w = find_window(g);
    if (!w.first) {
        devpool_status status =
            dp_pages_reserve(g->pool, g->request->tier, dp_max(g->arena, 1), g->request->span);
        g->request->out_of_addresses = status != DEVPOOL_OK;
        DP_TRY(status == DEVPOOL_OK ? status : DEVPOOL_ERROR_OUT_OF_MEMORY);
        w = find_window(g);
    }
    if (!w.first || !dp_ranges_reserve(g->pool, 2))
        return dp_fail_metadata();
    claim_window(g, w);
    return DEVPOOL_OK;
}

/* Rounded up, so that two such pages cover the block. */
static size_t half_block(const growth *g)
{
    return dp_round_up(g->request->span / 2, g->pool->granule);
}

/* Each page costs the same to map, and small ones strand little around live blocks. */
static size_t choose_page_size(const growth *g)
{
    const devpool_pool *pool = g->pool;
    if (pool->options.page_size || g->is_short)
        return pool->granule;
    size_t most = dp_max(dp_min(LARGEST_PAGE, pool->device_bytes / 1024), pool->granule);
    return dp_min((size_t)1 << dp_log2(most), half_block(g));
}

/* Charges for as many of the missing bytes as the limits and the card have room for. */
static devpool_status charge(growth *g, bool may_move)
{
    devpool_pool *pool = g->pool;
    dp_request *request = g->request;
    size_t free_bytes = 0, total_bytes;
    dp_counter *refuser = NULL;
    g->charged = dp_counter_charge(pool->cache.counter, g->missing,
                                   may_move ? pool->granule : g->missing, &refuser);
    request->refuser = refuser;
    if (g->charged)
        DP_TRY(DP_CONTEXT(pool, memory_info, &free_bytes, &total_bytes));
    size_t room = dp_round_down(dp_min(free_bytes, request->card_room), pool->granule);
    if (room < g->charged) {
        dp_counter_release(pool->cache.counter, g->charged - room);
        g->charged = room;
        request->refuser = NULL;
    }
    g->is_short = dp_counter_room(pool->cache.counter).limit ||
                  dp_excess(free_bytes, g->missing) < pool->device_bytes / 8;
    request->took_headroom = g->charged && dp_headroom_taken(pool, free_bytes - g->charged);
    g->largest_page = choose_page_size(g);
    return g->charged == g->missing || may_move ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY;
}

/* Among larger pages, packing would put small blocks on them, and strand more. */
static bool packs(const growth *g)
{
    return g->is_short && !g->pool->large_pages;
}

/* Claims a run of pages in `range` for the addresses from `*at` up to `end`. */
static bool claim_run(growth *g, dp_range *range, size_t largest, uintptr_t *at, uintptr_t end)
{
    uintptr_t from = range->start, run_start = 0, run_end = 0;
    dp_page *page;
    /* The last pages go, so that the rest stays in one piece with the block before it. */
    if (!g->pool->large_pages) {
        uintptr_t base = range->region->start;
        size_t top = dp_round_down(dp_range_end(range) - base, g->pool->granule);
        from = dp_max(from, base + dp_excess(top, end - *at));
    }
    while (*at < end &&
           (page = dp_page_within(g->pool, range->region, &from, dp_range_end(range)))) {
        bool fits = page->size <= dp_min(largest, end - *at);
        if (!fits && run_end)
            break;
        if (fits) {
            g->placements[g->placement_count++] = (placement){*at, page->size, page};
            *at += page->size;
            run_start = run_end ? run_start : from;
            run_end = from + page->size;
        }
        from += page->size;
    }
    if (!run_end)
        return false;
    dp_range *donor = dp_range_claim_part(g->pool, range, run_start, run_end);
    donor->next = g->donors;
    g->donors = donor;
    return true;
}

/* Smaller ranges give first, since they are the least likely to be of use where they are. */
static void claim_donors(growth *g, int tier, size_t largest, uintptr_t *at, uintptr_t end)
{
    devpool_pool *pool = g->pool;
    const dp_buckets *buckets = &g->request->home->buckets[tier];
    dp_range *range = dp_buckets_first(buckets, pool->granule);
    while (range && *at < end && dp_ranges_reserve(pool, 2)) {
        dp_range *next = dp_buckets_next(buckets, range);
        /* With pages of several sizes, what is left of the range may have more to give. */
        if (claim_run(g, range, largest, at, end) && pool->large_pages)
            next = dp_buckets_first(buckets, pool->granule);
        range = next;
    }
}

/* Among packed blocks, a hole that a donor leaves costs further moves once its neighbours are
 * freed, so larger ranges give first and leave few. Before all others come those that follow no
 * live block, since a block placed there would share its first page with none; and then those that
 * no live block follows, since their hole joins what lies there. */
static void claim_packed_donors(growth *g, uintptr_t *at, uintptr_t end)
{
    devpool_pool *pool = g->pool;
    const dp_buckets *buckets = &g->request->home->buckets[DP_LARGE];
    for (int rank = 0; rank < 4; rank++) {
        dp_range *range = dp_buckets_descend(buckets, NULL, pool->granule);
        while (range && *at < end && dp_ranges_reserve(pool, 2)) {
            dp_range *next = dp_buckets_descend(buckets, range, pool->granule);
            if (2 * (range->before->state == DP_LIVE) + (range->after->state == DP_LIVE) <= rank)
                claim_run(g, range, pool->granule, at, end);
            range = next;
        }
    }
}

/* Under a limit, large pages from before it are not passed on, but released and replaced. */
static void plan_moves(growth *g, uintptr_t *at, uintptr_t end)
{
    devpool_pool *pool = g->pool;
    size_t largest = g->charged == g->missing ? LARGEST_PAGE : half_block(g);
    if (dp_counter_room(pool->cache.counter).limit || g->request->tier == DP_SMALL)
        largest = 0;
    largest = dp_max(largest, pool->granule);
    if (packs(g))
        claim_packed_donors(g, at, end);
    else
        claim_donors(g, DP_LARGE, largest, at, end);
    claim_donors(g, DP_SMALL, largest, at, end);
}

/* Plans new pages from `*at` towards `end`, out of `*budget`. */
static void plan_new(growth *g, uintptr_t *at, uintptr_t end, size_t *budget)
{
    while (*at < end && *budget) {
        size_t size = dp_min(g->largest_page, dp_min(end - *at, *budget));
        g->placements[g->placement_count++] = (placement){*at, size, NULL};
        *at += size;
        *budget -= size;
    }
}

static devpool_status plan(growth *g)
{
    size_t budget = g->charged;
    g->placements = calloc(g->missing / g->pool->granule, sizeof *g->placements);
    if (!g->placements)
        return dp_fail_metadata();
    for (int i = 0; i < g->part_count; i++) {
        if (!g->is_hole[i])
            continue;
        uintptr_t at = g->parts[i]->start, end = dp_range_end(g->parts[i]);
        plan_new(g, &at, end, &budget);
        plan_moves(g, &at, end);
        if (at < end)
            return DEVPOOL_ERROR_OUT_OF_MEMORY;
    }
    return DEVPOOL_OK;
}

static devpool_status map_pages(growth *g)
{
    devpool_pool *pool = g->pool;
    size_t made = 0;
    for (size_t i = 0; i < g->placement_count; i++) {
        placement p = g->placements[i];
        if (!p.page) {
            devpool_status status = dp_page_create(pool, p.size, &p.page);
            if (status == DEVPOOL_ERROR_OUT_OF_MEMORY) { /* the card had less than it said */
                g->request->card_room = made;
                g->request->refuser = NULL;
            }
            DP_TRY(status);
            made += p.size;
            g->charged -= p.size;
        }
        DP_TRY(dp_page_map(pool, g->parts[0]->region, p.address, p.page));
    }
    for (int i = 0; i < g->part_count; i++)
        if (g->is_hole[i])
            DP_TRY(dp_pages_enable(pool, g->parts[i]->start, g->parts[i]->size));
    return DEVPOOL_OK;
}

/* Each donor may have to wait for the home lane. Their records are made before anything is mapped,
 * so that nothing can fail afterwards. */
static devpool_status make_uses(const growth *g, dp_use **uses)
{
    for (const dp_range *donor = g->donors; donor; donor = donor->next) {
        dp_use *use = dp_use_new();
        if (!use)
            return dp_fail_metadata();
        use->next = *uses;
        *uses = use;
    }
    return DEVPOOL_OK;
}

static dp_range *commit(growth *g, dp_use **uses)
{
    devpool_pool *pool = g->pool;
    dp_lane *home = g->request->home;
    uint64_t stamp = 0;
    for (dp_range *donor = g->donors, *next; donor; donor = next) {
        dp_use *use = *uses;
        next = donor->next;
        *uses = use->next;
        uint64_t last_use = donor->stamp;
        stamp = dp_max(stamp, last_use);
        donor->uses = NULL;
        dp_use_attach(donor, use, pool->confined ? &pool->orphans : home, false);
        dp_range_hold(pool, donor, DP_VACATED, last_use);
    }
    for (size_t i = 0; i < g->placement_count; i++)
        pool->page_moves += g->placements[i].page != NULL;
    if (packs(g))
        dp_pack_begin(pool);

    dp_range *merged = NULL;
    for (int i = 0; i < g->part_count; i++)
        merged = g->is_hole[i] ? dp_range_release(pool, home, g->parts[i], stamp)
                               : dp_range_restore(pool, home, g->parts[i]);
    return merged;
}

static void roll_back(growth *g)
{
    devpool_pool *pool = g->pool;
    for (dp_range *donor = g->donors, *next; donor; donor = next) {
        next = donor->next;
        dp_range_restore(pool, g->request->home, donor);
    }
    for (int i = 0; i < g->part_count; i++) {
        if (g->is_hole[i])
            dp_range_retire(pool, g->parts[i]);
        else
            dp_range_restore(pool, g->request->home, g->parts[i]);
    }
    dp_pages_flush(pool);
}

devpool_status dp_grow_pages(devpool_pool *pool, dp_request *request, bool may_move,
                             dp_range **range)
{
    growth g = {.pool = pool, .request = request, .arena = may_move ? 0 : arena_of(pool, request)};
    dp_use *uses = NULL;
    DP_TRY(open_window(&g));
    devpool_status status = DEVPOOL_OK;
    if (g.missing && (status = charge(&g, may_move)) == DEVPOOL_OK &&
        (status = plan(&g)) == DEVPOOL_OK && (status = make_uses(&g, &uses)) == DEVPOOL_OK)
        status = map_pages(&g);
    if (status == DEVPOOL_OK)
        *range = commit(&g, &uses);
    else
        roll_back(&g);
    for (dp_use *next; uses; uses = next) {
        next = uses->next;
        free(uses);
    }
    dp_counter_release(pool->cache.counter, g.charged);
    free(g.placements);
    return status;
}
