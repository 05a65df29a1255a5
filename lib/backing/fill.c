/* Backing holes: with new pages as far as they can be charged, and else with idle pages that move.
 */
#include "backing/page.h"
#include <stdlib.h>

#define LARGE_PAGE (32 * DP_MIB)
#define HUGE_PAGE (128 * DP_MIB)
/* As in PyTorch, so that blocks that share one never strand more than they do there. */
#define SHARED_PAGE (20 * DP_MIB)

typedef struct dp_placement {
    uintptr_t address;
    size_t size;
    dp_page *page; /* NULL for a page that is yet to be made */
    dp_place place;
} placement;

static size_t capacity_of(const dp_backing *backing, dp_room room)
{
    return room.limit ? room.limit : backing->device_bytes;
}

/* Whether the pool is going back to about a size that it has had, well clear of its capacity. */
static bool regrows(const dp_backing *backing, const dp_need *need, dp_room room)
{
    return backing->held[DP_PLACE_DEVICE] < need->trimmed_from + need->trimmed_from / 4 &&
           need->trimmed_from <= capacity_of(backing, room) / 4 * 3;
}

/* Each page costs the same to map, but a large one strands more once other blocks lie on it. That
 * matters only near the limit, and the pool cannot know whether it will get there. So it goes by
 * what it has seen; docs/memory.md has this as a table. */
static size_t largest_page(const dp_backing *backing, const dp_need *need, dp_room room)
{
    size_t capacity = capacity_of(backing, room);
    size_t large = dp_min(LARGE_PAGE, backing->device_bytes / 1024);
    size_t huge = dp_min(dp_min(need->size, HUGE_PAGE), capacity / 256);
    if (backing->one_page_size || room.room < room.limit / 4)
        return 0;
    if (regrows(backing, need, room))
        return dp_max(huge, dp_min(large, capacity / 256));
    huge = dp_min(huge, capacity / 640);
    if (need->looks_lasting && huge >= 2 * LARGE_PAGE)
        return huge;
    if (need->looks_lasting || !room.limit)
        return dp_min(large, capacity / 1024);
    return room.room > room.limit / 4 * 3 ? dp_min(large, capacity / 2048) : 0;
}

/* The last of them is partly unused, so they go with what the pool holds. */
size_t dp_shared_page_size(const dp_backing *backing, const dp_need *need)
{
    dp_room room = dp_counter_room(backing->counter);
    if (need->is_small || !(need->looks_lasting || regrows(backing, need, room)))
        return 0;
    size_t size = dp_min(dp_min(SHARED_PAGE, backing->held[DP_PLACE_DEVICE] / 32),
                         largest_page(backing, need, room));
    if (room.limit && !regrows(backing, need, room))
        size = dp_min(size, room.limit / 2048);
    size = dp_round_down(size, backing->granule);
    return size > need->size && size >= 4 * backing->granule ? size : 0;
}

static void choose_page_sizes(dp_fill *fill, size_t missing, size_t gpu_free)
{
    const dp_backing *backing = fill->span->backing;
    const dp_need *need = fill->need;
    size_t granule = backing->granule, half_block = dp_round_up(need->size / 2, granule);
    dp_room room = dp_counter_room(backing->counter);
    bool is_full = dp_excess(gpu_free, missing) < backing->device_bytes / 8;
    size_t most = dp_max(is_full ? 0 : largest_page(backing, need, room), granule);
    if (need->shared_page && !is_full)
        fill->largest_new = need->shared_page;
    else if (need->looks_lasting || regrows(backing, need, room))
        fill->largest_new = dp_round_down(most, granule);
    else /* halves can move to where another block needs them */
        fill->largest_new = dp_min((size_t)1 << dp_log2(most), half_block);
    /* Under a limit, large pages are not passed on, but released and replaced. */
    fill->largest_moved = room.limit || need->is_small ? granule : half_block;
    fill->is_fine = room.limit ? most < 2 * granule : is_full && !backing->large_pages;
}

static devpool_status ask_free(const dp_fill *fill, size_t *free_bytes)
{
    size_t total_bytes;
    *free_bytes = SIZE_MAX; /* the host is asked page by page */
    return fill->home == DP_PLACE_DEVICE
               ? DP_CALL(fill->span->backing->device, memory_info, free_bytes, &total_bytes)
               : DEVPOOL_OK;
}

devpool_status dp_fill_begin(dp_fill *fill, dp_span *span, dp_need *need, size_t missing)
{
    dp_backing *backing = span->backing;
    size_t granule = backing->granule, free_bytes = 0;
    *fill = (dp_fill){.span = span, .need = need, .home = backing->home};
    dp_counter *counter = dp_counter_of_place(backing, fill->home);
    need->refuser = NULL;
    fill->charged =
        dp_counter_charge(counter, missing, need->may_move ? granule : missing, &need->refuser);
    if (fill->charged)
        DP_TRY(ask_free(fill, &free_bytes));
    size_t room = dp_round_down(dp_min(free_bytes, need->gpu_room), granule);
    if (room < fill->charged) {
        dp_counter_release(counter, fill->charged - room);
        fill->charged = room;
        need->refuser = NULL;
    }
    if (fill->charged < missing && !need->may_move)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    need->gpu_left = fill->charged ? free_bytes - fill->charged : SIZE_MAX;
    fill->unplanned = fill->charged;
    choose_page_sizes(fill, missing, free_bytes);
    /* NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): at least one page is missing */
    fill->placements = calloc(missing / granule, sizeof *fill->placements);
    return fill->placements ? DEVPOOL_OK : dp_fail_metadata();
}

void dp_fill_plan_new(dp_fill *fill, uintptr_t *at, uintptr_t end)
{
    while (*at < end && fill->unplanned) {
        size_t size = dp_min(fill->largest_new, dp_min(end - *at, fill->unplanned));
        fill->placements[fill->placement_count++] = (placement){*at, size, NULL, fill->home};
        *at += size;
        fill->unplanned -= size;
    }
}

/* There are only a few sizes, so that a spare page usually fits. */
void dp_fill_plan_overflow(dp_fill *fill, uintptr_t *at, uintptr_t end)
{
    const dp_backing *backing = fill->span->backing;
    if (!fill->need->may_overflow || fill->overflowing + (end - *at) > dp_overflow_room(backing))
        return;
    fill->overflowing += end - *at;
    for (size_t size = backing->one_page_size ? 0 : LARGE_PAGE; *at < end; size /= 4)
        for (size = dp_max(size, backing->granule); end - *at >= size; *at += size)
            fill->placements[fill->placement_count++] =
                (placement){*at, size, NULL, DP_PLACE_OVERFLOWED};
}

static bool plan_run(dp_fill *fill, uintptr_t *at, uintptr_t end, const dp_span *from,
                     uintptr_t first, uintptr_t last, uintptr_t run[2])
{
    run[1] = 0;
    DP_EACH_PIECE (page, from, first, last) {
        bool fits = page.size <= dp_min(fill->largest_moved, end - *at);
        if (!fits && (run[1] || *at == end))
            break;
        if (!fits)
            continue;
        fill->placements[fill->placement_count++] =
            (placement){*at, page.size, *dp_page_slot(from, page.start), fill->home};
        *at += page.size;
        run[0] = run[1] ? run[0] : page.start;
        run[1] = page.start + page.size;
    }
    return run[1] != 0;
}

bool dp_fill_plan_move(dp_fill *fill, uintptr_t *at, uintptr_t end, const dp_span *from,
                       uintptr_t run[2])
{
    uintptr_t first = run[0], last = run[1];
    if (from->kind != &dp_pages)
        return false;
    /* The last pages go if they can, so that the rest stays in one piece with the block before. */
    size_t top = dp_round_down(last - from->start, from->granule);
    uintptr_t tail = dp_max(first, from->start + dp_excess(top, end - *at));
    return ((fill->is_fine || !from->backing->large_pages) &&
            plan_run(fill, at, end, from, tail, last, run)) ||
           plan_run(fill, at, end, from, first, last, run);
}

static devpool_status make_page(dp_fill *fill, size_t size, size_t made, dp_page **out)
{
    devpool_status status = dp_page_make(fill->span->backing, fill->home, size, out);
    if (status == DEVPOOL_OK)
        fill->charged -= size;
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY) { /* the GPU had less than it said */
        fill->need->gpu_room = made;
        fill->need->refuser = NULL;
    }
    return status;
}

static devpool_status overflow(dp_backing *backing, size_t size, dp_page **out)
{
    if ((*out = dp_page_take_spare(backing, size)))
        return DEVPOOL_OK;
    if (dp_overflow_charge(backing, size) != DEVPOOL_OK) {
        DP_TRY(dp_pages_release_spare(backing));
        DP_TRY(dp_overflow_charge(backing, size));
    }
    devpool_status status = dp_page_make(backing, DP_PLACE_OVERFLOWED, size, out);
    if (status != DEVPOOL_OK)
        dp_overflow_release(backing, size);
    return status;
}

static devpool_status map_page(const dp_span *span, uintptr_t address, dp_page *page)
{
    devpool_status status =
        DP_MEMORY_CALL(span->backing, page_map, (void *)address, page->size, page->handle);
    if (status == DEVPOOL_OK) {
        page->mappings++;
        *dp_page_slot(span, address) = page;
    } else if (!page->mappings) {
        dp_page_loosen(span->backing, page);
    }
    return status;
}

devpool_status dp_fill_map(dp_fill *fill)
{
    dp_backing *backing = fill->span->backing;
    const placement *first = fill->placements, *end = first + fill->placement_count;
    size_t made = 0, moves = 0;
    for (const placement *p = first; p < end; p++) {
        dp_page *page = p->page;
        if (p->place == DP_PLACE_OVERFLOWED) {
            DP_TRY(overflow(backing, p->size, &page));
        } else if (!page) {
            DP_TRY(make_page(fill, p->size, made, &page));
            made += p->size;
        }
        DP_TRY(map_page(fill->span, p->address, page));
        moves += p->page != NULL;
    }
    for (const placement *p = first; p < end; p++) {
        if (p + 1 < end && p[1].address == p->address + p->size && p[1].place == p->place)
            continue;
        DP_TRY(dp_pages_enable(backing, first->address, p->address + p->size - first->address));
        first = p + 1;
    }
    backing->page_moves += moves;
    return DEVPOOL_OK;
}

void dp_fill_end(dp_fill *fill)
{
    dp_counter_release(dp_counter_of_place(fill->span->backing, fill->home), fill->charged);
    free(fill->placements);
}
