/* What both kinds of backing share: the choice between them, spans' records, and the charge. */
#include "backing/backing.h"
#include <stdlib.h>

/* No device has this much. */
#define LARGEST_DEVICE ((size_t)1 << 45)

devpool_status dp_backing_init(dp_backing *backing, const devpool_pool_options *options)
{
    size_t smallest_page = backing->device->context.page_size;
    DP_TRY(dp_device_total(backing->device, &backing->device_bytes));
    backing->device_bytes = dp_min(backing->device_bytes, LARGEST_DEVICE);
    backing->kind = &dp_segments;
    backing->smallest_piece = backing->device_bytes;
    backing->granule = backing->alignment;
    if (smallest_page && options->policy == DEVPOOL_POLICY_SPLIT &&
        options->backing == DEVPOOL_BACKING_PAGES) {
        /* Very small pages on a large device would need too many records. */
        size_t coarse =
            (size_t)1 << dp_log2(dp_max(1, dp_min(backing->device_bytes >> 16, 2 * DP_MIB)));
        backing->kind = &dp_pages;
        backing->granule = dp_max(smallest_page, options->page_size ? options->page_size : coarse);
        backing->one_page_size = options->page_size;
    }
    backing->absent[0] = (dp_page){.size = backing->granule, .place = DP_PLACE_ASLEEP};
    backing->absent[1] = (dp_page){.size = backing->granule, .place = DP_PLACE_SWAPPED};
    return dp_counter_of_device(backing->device, &backing->counter);
}

devpool_status dp_span_open(dp_backing *backing, dp_need *need, dp_span **out)
{
    dp_span *span = calloc(1, sizeof *span);
    if (!span)
        return dp_fail_metadata();
    span->backing = backing;
    span->kind = need->is_plain ? &dp_segments : backing->kind;
    devpool_status status = span->kind->open(span, need);
    if (status != DEVPOOL_OK && span->kind != &dp_segments)
        status = (span->kind = &dp_segments)->open(span, need);
    if (status != DEVPOOL_OK) {
        free(span);
        return status;
    }
    for (size_t least = backing->smallest_piece;
         span->granule < least &&
         !atomic_compare_exchange_weak(&backing->smallest_piece, &least, span->granule);)
        continue;
    *out = span;
    return dp_span_map_add(span, &need->overlapped) ? DEVPOOL_OK : dp_span_abandon(span);
}

devpool_status dp_span_close(dp_span *span)
{
    DP_TRY(span->kind->close(span));
    dp_span_map_remove(span);
    return DEVPOOL_OK;
}

devpool_status dp_span_abandon(dp_span *span)
{
    span->kind->vacate(span, span->start, span->backed);
    if (dp_span_close(span) == DEVPOOL_OK)
        free(span);
    return dp_fail_metadata();
}

uint64_t dp_piece_name(uint64_t *name)
{
    static _Atomic uint64_t names;
    return *name ? *name : (*name = ++names);
}

size_t dp_footprint(const dp_backing *backing, size_t size)
{
    const dp_device *device = backing->device;
    return device->context.footprint ? dp_max(size, device->context.footprint(device->state, size))
                                     : size;
}

void dp_backing_add(dp_backing *backing, dp_place place, size_t bytes)
{
    dp_backing *family = backing->family;
    backing->held[place] += bytes;
    size_t now = atomic_fetch_add(&family->totals[place], bytes) + bytes,
           peak = family->peaks[place];
    while (now > peak && !atomic_compare_exchange_weak(&family->peaks[place], &peak, now))
        continue;
}

void dp_backing_subtract(dp_backing *backing, dp_place place, size_t bytes)
{
    backing->held[place] -= bytes;
    backing->family->totals[place] -= bytes;
    if (place == DP_PLACE_OVERFLOWED)
        dp_overflow_release(backing, bytes);
    else if (dp_place_is_mapped(place))
        dp_counter_release(dp_counter_of_place(backing, place), bytes);
}
