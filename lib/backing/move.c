/* A move's bookkeeping: which pages go, which come in their place, and the charge for them. */
#include "backing/move.h"

#include "backing/page.h"
#include <stdlib.h>

/* Every page costs the same to map, so those that come are as large as they safely can be. One that
 * a block covers strands nothing. One that blocks share strands more once some of them are freed,
 * which those of a region seldom are. */
#define COVERED_PAGE (256 * DP_MIB)
#define SHARED_PAGE (64 * DP_MIB)

typedef struct planner {
    dp_move *move;
    size_t largest_covered, largest_shared;
    uintptr_t seen, page_end; /* the ends of the last granule and page that were looked at */
    bool page_goes, is_full;
    size_t bytes_to_copy; /* in granules that have no copy yet */
} planner;

static void choose_page_sizes(planner *p)
{
    const dp_backing *backing = p->move->backing;
    size_t limit = dp_counter_room(backing->counter).limit;
    size_t capacity = backing->one_page_size ? 0 : limit ? limit : backing->device_bytes;
    p->largest_covered = dp_min(COVERED_PAGE, capacity / 128);
    p->largest_shared = dp_min(SHARED_PAGE, capacity / (backing->family == backing ? 2048 : 256));
}

static void mark_pages(const dp_kept_bytes *e, bool stays)
{
    for (uintptr_t at = dp_page_start(e->span, e->start); at < e->end;) {
        dp_page *page = *dp_page_slot(e->span, at);
        page->stays = stays && dp_place_is_mapped(page->place);
        at += page->size;
    }
}

static devpool_status append(dp_move_pages *list, dp_move_page added)
{
    if (!list->items || list->count == list->capacity) {
        size_t capacity = dp_max(64, 2 * list->count);
        dp_move_page *items = reallocarray(list->items, capacity, sizeof *items);
        if (!items)
            return dp_fail_metadata();
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = added;
    list->bytes += added.size;
    return DEVPOOL_OK;
}

static devpool_status meet_page(planner *p, const dp_kept_bytes *e, uintptr_t address)
{
    dp_move *move = p->move;
    uintptr_t start = dp_page_start(e->span, address);
    dp_page *page = *dp_page_slot(e->span, start);
    p->page_end = start + page->size;
    p->page_goes = move->route.from >> page->place & 1 && !page->stays && page->mappings <= 1;
    if (p->page_goes)
        p->is_full = dp_place_is_mapped(move->route.to)
                         ? move->coming.bytes + page->size > move->route.most
                         : move->going.bytes >= move->route.most;
    if (!p->page_goes || p->is_full || !dp_place_is_mapped(page->place))
        return DEVPOOL_OK;
    return append(&move->going, (dp_move_page){e->span, start, page->size, e, page, start, false});
}

static devpool_status add_granule(planner *p, const dp_kept_bytes *e, uintptr_t start)
{
    dp_move_pages *coming = &p->move->coming;
    dp_move_page *last = coming->count ? &coming->items[coming->count - 1] : NULL;
    size_t granule = e->span->granule;
    if (last && last->span == e->span && last->start + last->size == start) {
        bool is_covered = last->start >= e->start && start + granule <= e->end;
        if (last->size + granule <= (is_covered ? p->largest_covered : p->largest_shared)) {
            last->size += granule;
            coming->bytes += granule;
            return DEVPOOL_OK;
        }
    }
    return append(coming, (dp_move_page){e->span, start, granule, .extent = e});
}

static devpool_status plan_extent(planner *p, const dp_kept_bytes *e)
{
    const dp_route *route = &p->move->route;
    if (e > p->move->extents && e[-1].span != e->span)
        p->seen = p->page_end = 0;
    for (uintptr_t at = dp_max(p->seen, dp_granule_start(e->span, e->start)); at < e->end;
         at = p->seen) {
        p->seen = at + e->span->granule;
        if (at >= p->page_end)
            DP_TRY(meet_page(p, e, at));
        if (p->is_full)
            break;
        if (p->page_goes && dp_place_is_mapped(route->to))
            DP_TRY(add_granule(p, e, at));
        else if (p->page_goes && !route->discards && !dp_copy_at(e->span, at))
            p->bytes_to_copy += e->span->granule;
    }
    return DEVPOOL_OK;
}

devpool_status dp_move_plan(dp_move *move)
{
    planner p = {.move = move};
    devpool_status status = DEVPOOL_OK;
    choose_page_sizes(&p);
    for (size_t i = 0; i < move->extent_count; i++)
        if (move->extents[i].stays)
            mark_pages(&move->extents[i], true);
    for (size_t i = 0; i < move->extent_count && status == DEVPOOL_OK && !p.is_full; i++)
        status = plan_extent(&p, &move->extents[i]);
    for (size_t i = 0; i < move->extent_count; i++)
        if (move->extents[i].stays)
            mark_pages(&move->extents[i], false);
    move->needed = move->coming.bytes + dp_copies_missing(move->backing, p.bytes_to_copy);
    return status;
}

dp_counter *dp_move_counter(const dp_move *move)
{
    return dp_counter_of_place(move->backing, move->route.to);
}

devpool_status dp_move_charge(dp_move *move, dp_counter **refuser)
{
    const dp_device *device = move->backing->device;
    size_t free_bytes, total_bytes;
    char reason[DP_REASON_MAX];
    *refuser = NULL;
    if (!move->needed)
        return DEVPOOL_OK;
    move->charged = dp_counter_charge(dp_move_counter(move), move->needed, move->needed, refuser);
    if (!move->charged) {
        dp_counter_describe(*refuser, reason, sizeof reason);
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "refused by %s", reason);
    }
    if (move->route.to == DP_PLACE_OFFLOADED && device->runtime == &dp_sim_runtime)
        return DEVPOOL_OK;
    if (move->route.to != DP_PLACE_DEVICE)
        return dp_host_check_room(move->needed);
    DP_TRY(DP_CALL(device, memory_info, &free_bytes, &total_bytes));
    return move->needed <= free_bytes ? DEVPOOL_OK
                                      : dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%s has %s free",
                                                device->name, dp_size_format(free_bytes).text);
}

/* A granule with no live byte gets no new page, so it is left asleep, for the pool to give back. */
void dp_move_let_go(dp_move *move, size_t count)
{
    dp_backing *backing = move->backing;
    dp_page *absent = &backing->absent[move->route.to == DP_PLACE_SWAPPED];
    for (; move->gone < count; move->gone++) {
        const dp_move_page *old = &move->going.items[move->gone];
        for (size_t offset = 0; offset < old->size; offset += backing->granule)
            *dp_page_slot(old->span, old->start + offset) = absent;
        if (move->route.discards || dp_place_is_mapped(move->route.to))
            dp_copies_drop(old->span, old->start, old->size);
        dp_backing_add(backing, absent->place, old->size);
        old->page->mappings = 0;
        dp_page_loosen(backing, old->page);
    }
}

static void end(dp_move *move)
{
    const dp_device *device = move->backing->device;
    for (int i = 0; i < DP_BATCHES_AHEAD; i++)
        if (move->events[i])
            device->context.event_destroy(device->state, move->events[i]);
    dp_counter_release(dp_move_counter(move), move->charged);
    dp_copies_tidy(move->backing);
    free(move->going.items);
    free(move->coming.items);
    free(move->extents);
    *move = (dp_move){0};
}

void dp_move_commit(dp_move *move)
{
    dp_backing *backing = move->backing;
    dp_move_let_go(move, move->going.count);
    DP_EACH_MOVE_PAGE (new, move->coming) {
        for (size_t offset = 0; offset < new->size; offset += backing->granule) {
            dp_page **slot = dp_page_slot(new->span, new->start + offset);
            dp_backing_subtract(backing, (*slot)->place, backing->granule);
            *slot = offset ? NULL : new->page;
        }
        new->page->mappings = 1;
        if (move->route.to != DP_PLACE_DEVICE)
            dp_copies_drop(new->span, new->start, new->size);
    }
    end(move);
}

devpool_status dp_move_undo(dp_move *move)
{
    DP_TRY(dp_move_reverse(move));
    DP_EACH_MOVE_PAGE (new, move->coming)
        if (new->page)
            dp_page_loosen(move->backing, new->page);
    for (size_t i = move->gone; move->has_run && i < move->going.count; i++)
        dp_copies_drop(move->going.items[i].span, move->going.items[i].start,
                       move->going.items[i].size);
    end(move);
    return DEVPOOL_OK;
}
