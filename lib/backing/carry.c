/* Carrying out a move. The copies run on a stream of their own, while the host makes, maps and
 * unmaps the pages before and after them. */
#include "backing/move.h"
#include "backing/page.h"

/* Enough that the link is never idle while the host deals with one. */
#define BATCH_BYTES (128 * DP_MIB)

static const dp_device *device_of(const dp_move *move)
{
    return move->backing->device;
}

static devpool_status send_pending(dp_move *move)
{
    const dp_device *device = device_of(move);
    size_t size = move->pending.size;
    if (!size)
        return DEVPOOL_OK;
    move->pending.size = 0;
    move->has_work = true;
    move->copied += size;
    return device->extras.copy(device, move->pending.to, move->pending.from, size,
                               move->backing->stream);
}

/* One copy must not reach from one pinned chunk into the next. */
static devpool_status queue_copy(dp_move *move, char *to, const char *from, size_t size,
                                 const struct dp_chunk *chunk)
{
    size_t queued = move->pending.size;
    if (!queued || chunk != move->pending.chunk || to != move->pending.to + queued ||
        from != move->pending.from + queued) {
        DP_TRY(send_pending(move));
        move->pending.to = to;
        move->pending.from = from;
        move->pending.chunk = chunk;
    }
    move->pending.size += size;
    return DEVPOOL_OK;
}

static devpool_status mark(dp_move *move, size_t batch)
{
    void **event = &move->events[batch % DP_BATCHES_AHEAD];
    DP_TRY(send_pending(move));
    if (!*event)
        DP_TRY(DP_CALL(device_of(move), event_create, event));
    return DP_CALL(device_of(move), event_record, *event, move->backing->stream);
}

static devpool_status await(const dp_move *move, size_t batch)
{
    return DP_CALL(device_of(move), event_synchronize, move->events[batch % DP_BATCHES_AHEAD]);
}

static devpool_status finish_copies(dp_move *move)
{
    DP_TRY(send_pending(move));
    if (move->has_work) {
        DP_TRY(mark(move, 0));
        DP_TRY(await(move, 0));
    }
    move->has_work = false;
    return DEVPOOL_OK;
}

/* Queues the copy of some live bytes in one granule of a page. */
typedef devpool_status copier(dp_move *move, const dp_move_page *page, const dp_kept_bytes *extent,
                              uintptr_t start, size_t size);

static devpool_status copy_live_bytes(dp_move *move, const dp_move_page *page, copier *copy)
{
    DP_EACH_EXTENT_ON (e, move, page) {
        uintptr_t end = dp_min(e->end, page->start + page->size);
        for (uintptr_t at = dp_max(e->start, page->start), next; at < end; at = next) {
            next = dp_min(end, dp_granule_start(e->span, at) + e->span->granule);
            DP_TRY(copy(move, page, e, at, next - at));
        }
    }
    return DEVPOOL_OK;
}

static char *bytes_in(const dp_copy *copy, const dp_span *span, uintptr_t address)
{
    return copy->bytes + (address - dp_granule_start(span, address));
}

static devpool_status save(dp_move *move, const dp_move_page *old, const dp_kept_bytes *extent,
                           uintptr_t start, size_t size)
{
    DP_TRY(dp_copy_make(old->span, start, &move->charged));
    const dp_copy *copy = dp_copy_at(old->span, start);
    if (extent->is_saved && copy->is_filled)
        return DEVPOOL_OK;
    return queue_copy(move, bytes_in(copy, old->span, start), (char *)start, size, copy->chunk);
}

static devpool_status load(dp_move *move, const dp_move_page *new, const dp_kept_bytes *extent,
                           uintptr_t start, size_t size)
{
    const dp_page *old = *dp_page_slot(extent->span, start);
    const dp_copy *copy = dp_copy_at(extent->span, start);
    char *to = (char *)(new->mapped_at + (start - new->start));
    if (!old || dp_place_is_mapped(old->place))
        return queue_copy(move, to, (char *)start, size, NULL);
    return copy ? queue_copy(move, to, bytes_in(copy, extent->span, start), size, copy->chunk)
                : DEVPOOL_OK;
}

static devpool_status map(const dp_move *move, dp_move_page *p, uintptr_t address)
{
    DP_TRY(DP_MEMORY_CALL(move->backing, page_map, (void *)address, p->size, p->page->handle));
    p->mapped_at = address;
    p->is_disabled = true;
    return DEVPOOL_OK;
}

/* The end of the pages from `first` on that one call can cover. */
static size_t end_of_run(const dp_move_page *p, size_t first, size_t end)
{
    size_t i = first + 1;
    while (i < end && p[i].mapped_at == p[i - 1].mapped_at + p[i - 1].size &&
           p[i].span == p[first].span && p[i].page->place == p[first].page->place &&
           p[i].is_disabled == p[first].is_disabled)
        i++;
    return i;
}

static size_t size_of_run(const dp_move_page *p, size_t first, size_t end)
{
    return p[end - 1].mapped_at + p[end - 1].size - p[first].mapped_at;
}

static devpool_status enable(const dp_move *move, const dp_move_pages *list, size_t from, size_t to)
{
    for (dp_move_page *p = list->items; from < to;) {
        size_t end = end_of_run(p, from, to);
        if (p[from].is_disabled)
            DP_TRY(dp_pages_enable(move->backing, p[from].mapped_at, size_of_run(p, from, end)));
        while (from < end)
            p[from++].is_disabled = false;
    }
    return DEVPOOL_OK;
}

/* Maps pages at their own addresses, unless they are there. */
static devpool_status attach(const dp_move *move, const dp_move_pages *list, size_t from)
{
    for (size_t i = from; i < list->count; i++)
        if (!list->items[i].mapped_at)
            DP_TRY(map(move, &list->items[i], list->items[i].start));
    return enable(move, list, from, list->count);
}

static devpool_status detach(const dp_move *move, const dp_move_pages *list, size_t from, size_t to)
{
    for (dp_move_page *p = list->items; from < to;) {
        size_t end = p[from].mapped_at ? end_of_run(p, from, to) : from + 1;
        if (p[from].mapped_at)
            DP_TRY(DP_MEMORY_CALL(move->backing, page_unmap, (void *)p[from].mapped_at,
                                  size_of_run(p, from, end)));
        while (from < end)
            p[from++].mapped_at = 0;
    }
    return DEVPOOL_OK;
}

/* Queues the copies of the next batch of pages that go, and advances `*next` past it. */
static devpool_status save_batch(dp_move *move, size_t *next)
{
    for (size_t bytes = 0; bytes < BATCH_BYTES && *next < move->going.count; ++*next) {
        const dp_move_page *old = &move->going.items[*next];
        DP_TRY(copy_live_bytes(move, old, save));
        for (size_t offset = 0; offset < old->size; offset += old->span->granule)
            if (dp_copy_at(old->span, old->start + offset))
                dp_copy_at(old->span, old->start + offset)->is_filled = true;
        bytes += old->size;
    }
    return DEVPOOL_OK;
}

static devpool_status put_to_sleep(dp_move *move)
{
    size_t ends[DP_BATCHES_AHEAD], saved = 0, queued = 0;
    for (size_t batch = 0, detached = 0; detached < move->going.count; batch++) {
        for (; queued < batch + DP_BATCHES_AHEAD && saved < move->going.count; queued++) {
            DP_TRY(save_batch(move, &saved));
            DP_TRY(mark(move, queued));
            ends[queued % DP_BATCHES_AHEAD] = saved;
        }
        DP_TRY(await(move, batch));
        DP_TRY(detach(move, &move->going, detached, ends[batch % DP_BATCHES_AHEAD]));
        detached = ends[batch % DP_BATCHES_AHEAD];
        if (move->route.on_progress) {
            dp_move_let_go(move, detached);
            DP_TRY(dp_pages_release_loose(move->backing));
            move->route.on_progress();
        }
    }
    return DEVPOOL_OK;
}

/* Makes and maps the pages that come, from `*next` on, until they hold `bytes`. */
static devpool_status map_batch(dp_move *move, size_t *next, size_t *offset, size_t bytes)
{
    dp_move_page *pages = move->coming.items;
    size_t first = *next;
    for (size_t end = *offset + bytes; *offset < end && *next < move->coming.count; ++*next) {
        dp_move_page *new = &pages[*next];
        DP_TRY(dp_page_make(move->backing, move->route.to, new->size, &new->page));
        move->charged -= new->size;
        DP_TRY(map(move, new, move->staging ? move->staging + *offset : new->start));
        *offset += new->size;
        if (move->route.on_progress)
            move->route.on_progress();
    }
    return enable(move, &move->coming, first, *next);
}

/* A small batch gets the copies started, and each later one is mapped while they run. */
static devpool_status fill_new_pages(dp_move *move)
{
    for (size_t mapped = 0, loaded = 0, offset = 0; loaded < move->coming.count;) {
        DP_TRY(map_batch(move, &mapped, &offset, BATCH_BYTES + 8 * offset));
        for (; loaded < mapped; loaded++)
            DP_TRY(copy_live_bytes(move, &move->coming.items[loaded], load));
        DP_TRY(send_pending(move));
    }
    return finish_copies(move);
}

static devpool_status take_down_new_pages(dp_move *move)
{
    DP_TRY(detach(move, &move->coming, 0, move->coming.count));
    if (move->staging)
        DP_TRY(
            DP_MEMORY_CALL(move->backing, address_free, (void *)move->staging, move->coming.bytes));
    move->staging = 0;
    return DEVPOOL_OK;
}

static devpool_status replace_pages(dp_move *move)
{
    void *staging;
    DP_TRY(DP_MEMORY_CALL(move->backing, address_reserve, move->coming.bytes, &staging));
    move->staging = (uintptr_t)staging;
    DP_TRY(fill_new_pages(move));
    DP_TRY(take_down_new_pages(move));
    DP_TRY(detach(move, &move->going, 0, move->going.count));
    return attach(move, &move->coming, 0);
}

devpool_status dp_move_run(dp_move *move)
{
    const dp_device *device = device_of(move);
    if (move->route.discards || (!move->going.count && !move->coming.count))
        return detach(move, &move->going, 0, move->going.count);
    move->has_run = true;
    if (!move->backing->stream)
        DP_TRY(device->extras.stream_create(device, &move->backing->stream));
    if (!move->coming.count)
        return put_to_sleep(move);
    return move->going.count ? replace_pages(move) : fill_new_pages(move);
}

devpool_status dp_move_reverse(dp_move *move)
{
    move->pending.size = 0;
    DP_TRY(finish_copies(move));
    DP_TRY(take_down_new_pages(move));
    return attach(move, &move->going, move->gone);
}

devpool_status dp_backing_drop_stream(dp_backing *backing)
{
    if (backing->stream)
        DP_TRY(backing->device->extras.stream_destroy(backing->device, backing->stream));
    backing->stream = NULL;
    return DEVPOOL_OK;
}
