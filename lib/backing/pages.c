/* Spans of reserved addresses, and the pages that are mapped in them. */
#include "backing/page.h"
#include "core/lock.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

/* Moves leave holes and vacated addresses behind, so large blocks get room to spare. */
#define DEVICES_PER_SPAN 4
#define MOST_SLOTS ((size_t)1 << 20)
/* An eighth of what a process has. */
#define PLENTY_OF_ADDRESSES ((size_t)1 << 44)
#define LEAST_GRANULES 16

static _Atomic size_t addresses_held; /* by all pools */

/* Free ranges cannot merge across spans, so a job that is split over several needs more memory. A
 * span therefore covers the whole device, unless addresses are scarce. */
static size_t addresses_wanted(const dp_backing *backing, const dp_need *need)
{
    struct rlimit limit;
    size_t most = backing->device_bytes * (need->is_first ? DEVICES_PER_SPAN : 1);
    if (addresses_held < PLENTY_OF_ADDRESSES &&
        (getrlimit(RLIMIT_AS, &limit) || limit.rlim_cur == RLIM_INFINITY))
        return most;
    return dp_min(most, dp_max(2 * (backing->held[DP_PLACE_DEVICE] + need->size),
                               LEAST_GRANULES * backing->granule));
}

static devpool_status reserve_addresses(dp_span *span, dp_need *need)
{
    dp_backing *backing = span->backing;
    size_t granule = backing->granule, least = dp_round_up(need->size, granule);
    size_t size = addresses_wanted(backing, need);
    void *address;
    for (size = dp_min(size, MOST_SLOTS * granule);; size /= 4) {
        size = dp_max(least, dp_round_down(size, granule));
        devpool_status status = DP_MEMORY_CALL(backing, address_reserve, size, &address);
        if (status == DEVPOOL_OK)
            break;
        if (size == least)
            return status;
    }
    if (!(span->slots = calloc(size / granule, sizeof(dp_page *)))) {
        (void)DP_MEMORY_CALL(backing, address_free, address, size);
        return dp_fail_metadata();
    }
    span->start = (uintptr_t)address;
    span->size = size;
    addresses_held += size;
    span->granule = granule;
    span->next_paged = backing->paged_spans;
    backing->paged_spans = span;
    return DEVPOOL_OK;
}

static devpool_status free_addresses(dp_span *span)
{
    DP_TRY(DP_MEMORY_CALL(span->backing, address_free, (void *)span->start, span->size));
    addresses_held -= span->size;
    dp_span **link = &span->backing->paged_spans;
    while (*link != span)
        link = &(*link)->next_paged;
    *link = span->next_paged;
    free(span->slots);
    free(span->copies);
    return DEVPOOL_OK;
}

static bool find_page(const dp_span *span, uintptr_t from, uintptr_t end, dp_piece *piece)
{
    uintptr_t at = span->start + dp_round_up(from - span->start, span->granule);
    for (; at + span->granule <= end; at += span->granule) {
        const dp_page *page = *dp_page_slot(span, at);
        if (page) {
            *piece = (dp_piece){at, page->size, page->size == span->granule};
            return at + page->size <= end;
        }
    }
    return false;
}

dp_place dp_place_of_run(const dp_span *span, uintptr_t from, uintptr_t *end)
{
    uintptr_t at = dp_page_start(span, from);
    dp_place place = (*dp_page_slot(span, at))->place;
    for (const dp_page *page;
         at < *end && (page = *dp_page_slot(span, at)) && page->place == place;)
        at += page->size;
    *end = dp_min(*end, at);
    return place;
}

static devpool_status unmap_run(dp_span *span, uintptr_t start, uintptr_t end, dp_place place)
{
    dp_copies_drop(span, start, end - start);
    if (dp_place_is_mapped(place))
        DP_TRY(DP_MEMORY_CALL(span->backing, page_unmap, (void *)start, end - start));
    else
        dp_backing_subtract(span->backing, place, end - start);
    for (uintptr_t at = start; at < end;) {
        dp_page *page = *dp_page_slot(span, at);
        *dp_page_slot(span, at) = NULL;
        at += page->size;
        if (dp_place_is_mapped(place) && --page->mappings == 0)
            dp_page_loosen(span->backing, page);
    }
    return DEVPOOL_OK;
}

/* Some of the addresses have no page if filling them failed, or an earlier call did. */
static devpool_status unmap(dp_span *span, uintptr_t start, size_t size)
{
    for (uintptr_t at = start, end; at < start + size; at = end) {
        end = at + span->granule;
        if (!*dp_page_slot(span, at))
            continue;
        end = start + size;
        dp_place place = dp_place_of_run(span, at, &end);
        DP_TRY(unmap_run(span, at, end, place));
    }
    return DEVPOOL_OK;
}

static dp_exported_piece name_page(dp_span *span, uintptr_t address)
{
    uintptr_t start = dp_page_start(span, address);
    dp_page *page = *dp_page_slot(span, start);
    return (dp_exported_piece){
        .start = start, .size = page->size, .name = dp_piece_name(&page->name), .fd = -1};
}

/* NVIDIA's driver takes half a millisecond to open its only export, and as long to close it. So one
 * export stays open. It holds its page's memory, and is closed before that page is released. */
DP_FORK_SAFE_MUTEX(kept_lock, DP_LAYER_BACKING);
static const dp_page *kept_page;
static int kept_export;

DP_IN_FORKED_CHILD(close_kept_export, DP_LAYER_BACKING)
{
    if (kept_page)
        close(kept_export);
    kept_page = NULL;
}

static devpool_status export_page(const dp_span *span, dp_exported_piece *piece)
{
    const dp_device *device = span->backing->device;
    const dp_page *page = *dp_page_slot(span, piece->start);
    devpool_status status = device->extras.page_export(device, page->handle, &piece->fd);
    if (status != DEVPOOL_OK)
        return dp_fail(status, "%s; try DEVPOOL_GPU_BACKING=segments", devpool_last_error());
    pthread_mutex_lock(&kept_lock);
    if (!kept_page && (kept_export = fcntl(piece->fd, F_DUPFD_CLOEXEC, 0)) >= 0)
        kept_page = page;
    pthread_mutex_unlock(&kept_lock);
    return DEVPOOL_OK;
}

const dp_backing_kind dp_pages = {"pages",        reserve_addresses, find_page,  unmap,
                                  free_addresses, name_page,         export_page};

devpool_status dp_page_make(dp_backing *backing, dp_place place, size_t size, dp_page **out)
{
    const dp_device *device = backing->device;
    dp_page *page = calloc(1, sizeof *page);
    if (!page)
        return dp_fail_metadata();
    backing->driver_calls++;
    devpool_status status = place == DP_PLACE_DEVICE
                                ? DP_CALL(device, page_create, size, &page->handle)
                                : device->extras.host_page_create(device, size, &page->handle);
    if (status != DEVPOOL_OK) {
        free(page);
        return status;
    }
    page->size = size;
    page->place = place;
    backing->large_pages += size > backing->granule && place != DP_PLACE_OVERFLOWED;
    dp_backing_add(backing, place, size);
    *out = page;
    return DEVPOOL_OK;
}

devpool_status dp_pages_enable(dp_backing *backing, uintptr_t start, size_t size)
{
    const dp_device *device = backing->device;
    DP_TRY(DP_MEMORY_CALL(backing, page_enable, (void *)start, size));
    for (uint64_t peers = backing->peers; peers; peers &= peers - 1)
        DP_TRY(
            device->extras.page_access(device, (void *)start, size, __builtin_ctzll(peers), true));
    return DEVPOOL_OK;
}

/* Host memory takes ten times as long to get as to map, so a spike uses the same pages again. */
void dp_page_loosen(dp_backing *backing, dp_page *page)
{
    bool is_spare = page->place == DP_PLACE_OVERFLOWED;
    dp_page **list = is_spare ? &backing->spare_pages : &backing->loose_pages;
    backing->spare_bytes += is_spare ? page->size : 0;
    page->next = *list;
    *list = page;
}

dp_page *dp_page_take_spare(dp_backing *backing, size_t size)
{
    dp_page **link = &backing->spare_pages, *page;
    while ((page = *link) && page->size != size)
        link = &page->next;
    if (page) {
        *link = page->next;
        backing->spare_bytes -= size;
    }
    return page;
}

devpool_status dp_pages_release_spare(dp_backing *backing)
{
    while (backing->spare_pages) {
        dp_page *page = dp_page_take_spare(backing, backing->spare_pages->size);
        page->next = backing->loose_pages;
        backing->loose_pages = page;
    }
    return dp_pages_release_loose(backing);
}

devpool_status dp_pages_release_loose(dp_backing *backing)
{
    while (backing->loose_pages) {
        dp_page *page = backing->loose_pages;
        pthread_mutex_lock(&kept_lock);
        if (page == kept_page)
            close_kept_export();
        pthread_mutex_unlock(&kept_lock);
        DP_TRY(DP_MEMORY_CALL(backing, page_release, page->handle));
        backing->loose_pages = page->next;
        backing->large_pages -= page->size > backing->granule && page->place != DP_PLACE_OVERFLOWED;
        dp_backing_subtract(backing, page->place, page->size);
        free(page);
    }
    return DEVPOOL_OK;
}

/* Goes on after a failure, so that taking access away again reaches every page. */
static devpool_status set_access_everywhere(const dp_backing *backing, int peer, bool allow)
{
    const dp_device *device = backing->device;
    devpool_status result = DEVPOOL_OK;
    for (const dp_span *span = backing->paged_spans; span; span = span->next_paged) {
        DP_EACH_PIECE (page, span, span->start, span->start + span->size) {
            if (!dp_place_is_mapped((*dp_page_slot(span, page.start))->place))
                continue;
            devpool_status status =
                device->extras.page_access(device, (void *)page.start, page.size, peer, allow);
            result = status == DEVPOOL_OK ? result : status;
        }
    }
    return result;
}

devpool_status dp_backing_grant_peer(dp_backing *backing, const dp_device *peer)
{
    const dp_device *device = backing->device;
    if (!device->extras.admit_peer)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot reach the memory of %s", peer->name,
                       device->name);
    DP_TRY(device->extras.admit_peer(device, peer));
    uint64_t bit = 1ull << peer->gpu;
    if (peer == device || !device->extras.enable_peer)
        return DEVPOOL_OK;
    bool is_new = !(atomic_fetch_or(&backing->peers, bit) & bit);
    devpool_status status = is_new ? set_access_everywhere(backing, peer->gpu, true) : DEVPOOL_OK;
    backing->enabled_peers &= ~bit; /* the peer may have been reset since */
    if (status == DEVPOOL_OK && (backing->kind == &dp_segments || backing->has_had_segments))
        status = dp_backing_enable_peers(backing, bit);
    if (status != DEVPOOL_OK && is_new) {
        backing->peers &= ~bit;
        set_access_everywhere(backing, peer->gpu, false);
    }
    return status;
}

size_t dp_span_metadata(const dp_span *span)
{
    size_t bytes = sizeof *span, slots = span->slots ? span->size / span->granule : 0;
    for (size_t i = 0; i < slots; i++)
        bytes += sizeof(dp_page *) + (span->slots[i] ? sizeof(dp_page) : 0);
    return bytes;
}
