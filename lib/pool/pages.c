/* Physical pages and the addresses they are mapped at. A page is released when its last mapping
 * goes, and is charged until then. */
#include "pool/hot.h"
#include <stdlib.h>

/* Moves leave holes and vacated addresses behind, so large blocks get room to spare. */
#define ADDRESSES_PER_BYTE 4
#define MOST_SLOTS ((size_t)1 << 20)

static dp_page **slot_at(const devpool_pool *pool, const dp_region *region, uintptr_t address)
{
    return &region->slots[(address - region->start) / pool->granule];
}

static void loosen(devpool_pool *pool, dp_page *page)
{
    page->next = pool->loose_pages;
    pool->loose_pages = page;
}

devpool_status dp_page_create(devpool_pool *pool, size_t size, dp_page **out)
{
    dp_page *page = calloc(1, sizeof *page);
    devpool_status status =
        page ? DP_MEMORY_CALL(pool, page_create, size, &page->handle) : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(page);
        return status;
    }
    page->size = size;
    pool->large_pages += size > pool->granule;
    dp_pool_add_reserved(pool, size);
    *out = page;
    return DEVPOOL_OK;
}

devpool_status dp_page_map(devpool_pool *pool, dp_region *region, uintptr_t address, dp_page *page)
{
    devpool_status status =
        DP_MEMORY_CALL(pool, page_map, (void *)address, page->size, page->handle);
    if (status == DEVPOOL_OK) {
        page->mappings++;
        *slot_at(pool, region, address) = page;
    } else if (!page->mappings) {
        loosen(pool, page);
    }
    return status;
}

static devpool_status set_peer_access(const dp_device *device, uintptr_t address, size_t size,
                                      int peer, bool allow)
{
    DP_RETURN_ON_CARD(device->runtime, device->card,
                      device->runtime->page_access((void *)address, size, peer, allow));
}

devpool_status dp_pages_enable(devpool_pool *pool, uintptr_t address, size_t size)
{
    DP_TRY(DP_MEMORY_CALL(pool, page_enable, (void *)address, size));
    for (uint64_t peers = pool->peers; peers; peers &= peers - 1)
        DP_TRY(DP_UNLOCKED(
            pool, set_peer_access(pool->device, address, size, __builtin_ctzll(peers), true)));
    return DEVPOOL_OK;
}

devpool_status dp_pages_reserve(devpool_pool *pool, int tier, unsigned arena, size_t size)
{
    size_t least = dp_round_up(size, pool->granule);
    size_t wanted = pool->device_bytes * (tier == DP_LARGE && arena == 1 ? ADDRESSES_PER_BYTE : 1);
    wanted = dp_min(wanted, MOST_SLOTS * pool->granule);
    void *address;
    for (;; wanted /= 4) {
        wanted = dp_max(least, dp_round_down(wanted, pool->granule));
        devpool_status status = DP_MEMORY_CALL(pool, address_reserve, wanted, &address);
        if (status == DEVPOOL_OK)
            break;
        if (wanted == least)
            return status;
    }
    dp_region *region = calloc(1, sizeof *region);
    dp_page **slots = calloc(wanted / pool->granule, sizeof(dp_page *));
    if (!region || !slots || !dp_ranges_reserve(pool, 1)) {
        free(region);
        free(slots);
        (void)DP_MEMORY_CALL(pool, address_free, address, wanted);
        return dp_fail_metadata();
    }
    *region =
        (dp_region){.start = (uintptr_t)address, .size = wanted, .arena = arena, .slots = slots};
    dp_range_release(pool, &pool->holes, dp_region_add(pool, region, tier), 0);
    if (tier == DP_SMALL && !pool->small_size) {
        pool->small_start = region->start;
        pool->small_size = region->size;
    }
    return DEVPOOL_OK;
}

dp_page *dp_page_within(const devpool_pool *pool, const dp_region *region, uintptr_t *address,
                        uintptr_t end)
{
    uintptr_t at = region->start + dp_round_up(*address - region->start, pool->granule);
    for (; region->slots && at + pool->granule <= end; at += pool->granule) {
        dp_page *page = *slot_at(pool, region, at);
        if (page) {
            *address = at;
            return at + page->size <= end ? page : NULL;
        }
    }
    return NULL;
}

void dp_range_retire(devpool_pool *pool, dp_range *range)
{
    range->state = DP_VACATED;
    range->uses = NULL;
    range->next = pool->retired;
    pool->retired = range;
}

/* A retired range is mapped from its start, and only partly if growing into it failed. */
static devpool_status unmap_range(devpool_pool *pool, const dp_range *range)
{
    const dp_region *region = range->region;
    uintptr_t end = range->start;
    while (end < dp_range_end(range) && *slot_at(pool, region, end))
        end += (*slot_at(pool, region, end))->size;
    if (end > range->start)
        DP_TRY(DP_MEMORY_CALL(pool, page_unmap, (void *)range->start, end - range->start));
    for (uintptr_t at = range->start; at < end;) {
        dp_page *page = *slot_at(pool, region, at);
        *slot_at(pool, region, at) = NULL;
        at += page->size;
        if (--page->mappings == 0)
            loosen(pool, page);
    }
    return DEVPOOL_OK;
}

static devpool_status release_loose(devpool_pool *pool)
{
    while (pool->loose_pages) {
        dp_page *page = pool->loose_pages;
        DP_TRY(DP_MEMORY_CALL(pool, page_release, page->handle));
        pool->loose_pages = page->next;
        pool->reserved -= page->size;
        pool->large_pages -= page->size > pool->granule;
        dp_counter_release(pool->cache.counter, page->size);
        free(page);
    }
    return DEVPOOL_OK;
}

/* Pages go as they are unmapped. Unmapping many takes seconds, and a process that has asked for the
 * memory waits only while it sees some arrive. */
devpool_status dp_pages_flush(devpool_pool *pool)
{
    while (pool->retired) {
        dp_range *range = pool->retired;
        DP_TRY(unmap_range(pool, range));
        pool->retired = range->next;
        dp_range *before = dp_range_release(pool, &pool->holes, range, 0)->before;
        dp_lane *lane = before->lane;
        if (lane) { /* it may be at the frontier now */
            dp_range_claim(before);
            dp_range_file(pool, lane, before);
        }
        DP_TRY(release_loose(pool));
    }
    return release_loose(pool);
}

/* Goes on after a failure, so that taking access away again reaches every page. */
static devpool_status set_access_everywhere(devpool_pool *pool, int peer, bool allow)
{
    devpool_status result = DEVPOOL_OK;
    for (const dp_region *region = pool->regions; region; region = region->next) {
        uintptr_t end = region->start + region->size;
        const dp_page *page;
        for (uintptr_t at = region->start; (page = dp_page_within(pool, region, &at, end));
             at += page->size) {
            devpool_status status =
                DP_UNLOCKED(pool, set_peer_access(pool->device, at, page->size, peer, allow));
            result = status == DEVPOOL_OK ? result : status;
        }
    }
    return result;
}

static devpool_status reach_segments(const dp_device *owner, int peer)
{
    DP_RETURN_ON_CARD(owner->runtime, peer, owner->runtime->peer_enable(owner->card));
}

devpool_status devpool_pool_grant_peer(devpool_pool *pool, const char *name)
{
    dp_device *peer;
    DP_TRY(dp_pool_usable(pool));
    DP_TRY(dp_device_get(name, &peer));
    const dp_device *device = pool->device;
    bool is_card = peer->kind == DP_DEVICE_CARD && peer->runtime == device->runtime;
    if (is_card && (peer == device || device->kind == DP_DEVICE_PINNED))
        return DEVPOOL_OK;
    if (!is_card || !device->runtime->can_access_peer(peer->card, device->card))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot reach the memory of %s", peer->name,
                       device->name);

    /* Even a paged pool may fall back on segments. */
    DP_TRY(reach_segments(device, peer->card));
    uint64_t bit = 1ull << peer->card;
    dp_pool_enter(pool);
    devpool_status status =
        pool->peers & bit ? DEVPOOL_OK : set_access_everywhere(pool, peer->card, true);
    if (status == DEVPOOL_OK)
        pool->peers |= bit;
    else
        set_access_everywhere(pool, peer->card, false);
    dp_pool_leave(pool);
    return status;
}
