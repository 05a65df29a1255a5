/* What a pool does while it is observed: for tags, call stacks, traces and snapshots. */
#include "observe/trace.h"
#include "pool/block.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const dp_site *dp_pool_site(devpool_pool *pool, void *caller, bool asks_script)
{
    if (!(pool->detour & DP_DETOUR_OBSERVED))
        return NULL;
    dp_trace_relieve(pool->subject.trace);
    return asks_script && pool->role != DP_POOL_OF_SHIM_PAGES ? dp_site_here(caller)
                                                              : dp_site_native(caller);
}

static bool make_room_for_tag(devpool_pool *pool, size_t tag)
{
    if (tag < pool->counts.tag_count)
        return true;
    size_t count = dp_min(2 * tag + 16, DP_MAX_TAGS);
    dp_tag_usage *tags = reallocarray(pool->counts.tags, count, sizeof *tags);
    if (!tags)
        return false;
    memset(tags + pool->counts.tag_count, 0, (count - pool->counts.tag_count) * sizeof *tags);
    pool->counts.tags = tags;
    pool->counts.tag_count = count;
    return true;
}

/* A region's blocks are counted by its parent, whose lock comes after the region's. */
static devpool_pool *enter_family(devpool_pool *pool)
{
    if (!pool->parent)
        return pool;
    dp_counts *counts = &pool->parent->counts;
    dp_pool_lock(pool->parent);
    counts->peak_with_regions =
        dp_max(counts->peak_with_regions, counts->peak_live + counts->live_in_regions);
    counts->earlier_peak_live = dp_max(counts->earlier_peak_live, counts->peak_live);
    counts->peak_live = counts->live;
    return pool->parent;
}

static void leave_family(devpool_pool *pool, size_t added, size_t removed)
{
    if (!pool->parent)
        return;
    pool->parent->counts.live_in_regions += added - removed;
    dp_pool_unlock(pool->parent);
}

static void drop_site(devpool_pool *pool, const dp_range *block)
{
    const dp_site *site = dp_block_site(block);
    devpool_pool *head = enter_family(pool);
    if (site)
        dp_tag_usage_remove(&head->counts.tags[site->tag], block->asked);
    leave_family(pool, 0, block->asked);
}

/* Without memory for the count, the block has no site. */
static void take_site(devpool_pool *pool, dp_range *block, const dp_site *site)
{
    devpool_pool *head = enter_family(pool);
    block->flags |= DP_OBSERVED;
    block->site = site && make_room_for_tag(head, site->tag) ? site : NULL;
    if (block->site)
        dp_tag_usage_add(&head->counts.tags[site->tag], block->asked);
    leave_family(pool, block->asked, 0);
}

void dp_block_observe(devpool_pool *pool, dp_range *block, const dp_site *site,
                      devpool_stream stream)
{
    DP_NEEDS_LOCK(pool);
    if (!(pool->detour & DP_DETOUR_OBSERVED))
        return;
    take_site(pool, block, site);
    if (pool->subject.trace)
        dp_trace_add(pool->subject.trace, DP_ACTION_ALLOCATE, block->start, block->asked, stream);
}

void dp_block_unobserve(devpool_pool *pool, dp_range *block, devpool_stream stream)
{
    DP_NEEDS_LOCK(pool);
    drop_site(pool, block);
    block->flags &= (uint16_t)~DP_OBSERVED;
    if (pool->subject.trace)
        dp_trace_add(pool->subject.trace, DP_ACTION_FREE, block->start, block->asked, stream);
}

static devpool_status retag(devpool_pool *pool, const void *ptr, uint16_t tag)
{
    dp_range *block = dp_block_around(pool, ptr);
    if (!block)
        return dp_fail_pointer(pool, ptr);
    const dp_site *site = dp_site_retag(dp_block_site(block), tag);
    bool has_room = make_room_for_tag(enter_family(pool), tag);
    leave_family(pool, 0, 0);
    if (!site || !has_room)
        return dp_fail_metadata();
    drop_site(pool, block);
    take_site(pool, block, site);
    pool->detour |= DP_DETOUR_OBSERVED;
    return DEVPOOL_OK;
}

devpool_status devpool_pool_tag(devpool_pool *pool, const void *ptr, const char *tag)
{
    uint16_t number = 0;
    DP_TRY(dp_pool_usable(pool));
    if (tag)
        DP_TRY(dp_tag_intern(tag, &number));
    if (!ptr)
        return DEVPOOL_OK;
    pool = dp_pool_holding(pool, ptr);
    dp_pool_lock(pool);
    devpool_status status = retag(pool, ptr, number);
    dp_pool_unlock(pool);
    return status;
}

devpool_status devpool_pool_get_tag_stats(devpool_pool *pool, size_t index,
                                          devpool_tag_stats *stats)
{
    const char *tag = dp_tag_name(index + 1);
    if (!pool)
        return dp_fail_null("pool");
    if (!tag)
        return dp_fail(DEVPOOL_ERROR_INVALID, "there is no tag %zu", index);
    dp_pool_lock(pool);
    dp_tag_usage usage =
        index + 1 < pool->counts.tag_count ? pool->counts.tags[index + 1] : (dp_tag_usage){0};
    dp_pool_unlock(pool);
    devpool_tag_stats ours = {.live_bytes = usage.live_bytes,
                              .peak_live_bytes = usage.peak_live_bytes,
                              .live_blocks = usage.live_blocks};
    snprintf(ours.tag, sizeof ours.tag, "%s", tag);
    return dp_struct_write(stats, &ours, sizeof ours, "devpool_tag_stats");
}

static const char *place_of(const devpool_pool *pool, const dp_range *block)
{
    bool is_on_host = !(block->flags & DP_DISPLACED) == (pool->backing.home != DP_PLACE_DEVICE);
    return block->flags & DP_ASLEEP ? "asleep" : is_on_host && !block->span->backed ? "host" : NULL;
}

/* Counts the stretches, and lists them if there is somewhere to. */
static size_t list_stretches(const devpool_pool *pool, dp_stretch *stretches)
{
    size_t count = 0;
    DP_EACH_RANGE (r, &pool->ranges) {
        dp_stretch e = {.start = r->start, .size = r->size, .kind = DP_STRETCH_PENDING};
        bool is_free = r->state == DP_FREE && r->set != &pool->ranges.holes;
        if (is_free &&
            (dp_lane_of(r)->kind == DP_LANE_AWAY || pool->backing.home != DP_PLACE_DEVICE))
            continue;
        if (r->state == DP_LIVE)
            e = (dp_stretch){r->start,         r->size,         r->asked,
                             dp_block_site(r), DP_STRETCH_LIVE, place_of(pool, r)};
        else if (r->state == DP_CACHED || (is_free && dp_lane_of(r)->kind != DP_LANE_BRANCH))
            e.kind = DP_STRETCH_FREE;
        else if (!is_free && r->state != DP_HELD)
            continue;
        if (stretches)
            stretches[count] = e;
        count++;
    }
    return count;
}

static int lowest_first(const void *first, const void *second)
{
    const dp_stretch *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

static bool add_stretches(devpool_pool *pool, dp_view *view)
{
    dp_stream_caches_stop(pool);
    size_t count = view->stretch_count + list_stretches(pool, NULL);
    dp_stretch *stretches = reallocarray(view->stretches, count + 1, sizeof *stretches);
    if (stretches) {
        list_stretches(pool, stretches + view->stretch_count);
        view->stretches = stretches;
        view->stretch_count = count;
    }
    return stretches;
}

static bool measure(dp_subject *subject, dp_detail detail, dp_view *view)
{
    size_t limit = dp_counter_room(subject->counter).limit;
    devpool_pool *pool = DP_POOL_OF(subject, subject), *regions = dp_family_lock(pool);
    bool is_whole = detail != DP_DETAIL_STRETCHES || add_stretches(pool, view);
    for (devpool_pool *r = regions; r && detail == DP_DETAIL_STRETCHES; r = r->next_region)
        is_whole &= add_stretches(r, view);
    dp_family_count(pool, regions, detail >= DP_DETAIL_FREE_RANGES, &view->stats);
    if (view->tags && (view->tag_count = pool->counts.tag_count))
        memcpy(view->tags, pool->counts.tags, pool->counts.tag_count * sizeof *pool->counts.tags);
    dp_family_unlock(pool, regions);
    if (view->stretches)
        qsort(view->stretches, view->stretch_count, sizeof *view->stretches, lowest_first);
    view->stats.limit_bytes = limit;
    return is_whole;
}

static void visit_regions(const dp_subject *subject, dp_region_visitor *visit, void *arg)
{
    DP_EACH_REGION (pool, DP_POOL_OF(subject, subject)) {
        devpool_region_stats stats = {0};
        dp_pool_lock(pool);
        dp_region_count(pool, &stats);
        dp_pool_unlock(pool);
        visit(dp_tag_name(pool->region), dp_region_state_of(pool->region), &stats, arg);
    }
}

static void observe(dp_subject *subject)
{
    DP_POOL_OF(subject, subject)->detour |= DP_DETOUR_OBSERVED;
}

void dp_pool_show(devpool_pool *pool)
{
    pool->subject.device = pool->device;
    pool->subject.counter = pool->backing.counter;
    if (pool->parent) { /* which shows it */
        pool->subject.trace = pool->parent->subject.trace;
        observe(&pool->subject);
        return;
    }
    pool->subject.measure = measure;
    pool->subject.visit_regions = visit_regions;
    pool->subject.observe = observe;
    dp_subject_add(&pool->subject);
}

void dp_pool_hide(devpool_pool *pool)
{
    dp_subject_remove(&pool->subject);
    free(pool->counts.tags);
}
