/* Segments: plain allocations from the context, or from a source. */
#include "backing/backing.h"

#define SEGMENT_UNIT (2 * DP_MIB)
#define LARGEST_SPARE (64 * DP_MIB)

devpool_status dp_backing_enable_peers(dp_backing *backing, uint64_t peers)
{
    for (peers &= ~backing->enabled_peers; peers; peers &= peers - 1) {
        DP_TRY(backing->device->extras.enable_peer(backing->device, __builtin_ctzll(peers)));
        backing->enabled_peers |= peers & -peers;
    }
    return DEVPOOL_OK;
}

static devpool_status take(dp_span *span, dp_need *need, void **ptr)
{
    dp_backing *backing = span->backing;
    backing->has_had_segments = true; /* first, so that this or a grant sees the other */
    DP_TRY(dp_backing_enable_peers(backing, backing->peers));
    if (span->source) {
        backing->driver_calls++;
        return span->source->take(span->source, need->source_arg, span->size, ptr);
    }
    DP_TRY(DP_MEMORY_CALL(backing, allocate, span->size, ptr));
    if (*ptr && (uintptr_t)*ptr % backing->alignment == 0)
        return DEVPOOL_OK;
    if (*ptr)
        (void)DP_MEMORY_CALL(backing, free, *ptr, span->size);
    return dp_fail(DEVPOOL_ERROR_DRIVER,
                   "%s: the context gave %p, which is not aligned to %zu bytes",
                   backing->device->name, *ptr, backing->alignment);
}

static devpool_status charge_and_take(dp_span *span, dp_need *need, size_t size)
{
    dp_backing *backing = span->backing;
    void *ptr = NULL;
    size_t charge = dp_footprint(backing, size);
    if (span->source && span->source->ended)
        charge = 0;
    else if (!dp_counter_charge(backing->counter, charge, charge, &need->refuser))
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    need->refuser = NULL;
    span->size = size;
    devpool_status status = take(span, need, &ptr);
    if (status != DEVPOOL_OK) {
        dp_counter_release(backing->counter, charge);
        return status;
    }
    span->start = (uintptr_t)ptr;
    span->backed = span->granule = size;
    dp_backing_add(backing, DP_PLACE_DEVICE, span->charged = charge);
    backing->segment_bytes += charge;
    return DEVPOOL_OK;
}

/* A pool that splits asks for more than it needs, the more the larger it is, but settles for less.
 * The rest has room for whole blocks like this one. A GPU's driver takes whole units anyway. */
static devpool_status open_segment(dp_span *span, dp_need *need)
{
    const dp_backing *backing = span->backing;
    size_t least = need->size, size = least;
    if (!need->is_exact) {
        bool roomy = !need->is_small && !dp_counter_room(backing->counter).limit;
        size_t spare = roomy ? dp_min(backing->held[DP_PLACE_DEVICE] / 8, LARGEST_SPARE) : 0;
        size = dp_round_up(dp_max(size, spare - spare % size),
                           dp_max(SEGMENT_UNIT, backing->alignment));
        if (backing->device->kind == DP_DEVICE_GPU)
            least = dp_round_up(least, SEGMENT_UNIT);
    }
    span->source = need->source;
    for (;; size = dp_max(least, dp_round_up(size / 2, backing->alignment))) {
        devpool_status status = charge_and_take(span, need, size);
        if (status != DEVPOOL_ERROR_OUT_OF_MEMORY || size == least)
            return status;
    }
}

static bool find_segment(const dp_span *span, uintptr_t from, uintptr_t end, dp_piece *piece)
{
    *piece = (dp_piece){span->start, span->size, false};
    return from <= span->start && span->start + span->size <= end;
}

/* The driver may give the addresses out again at once, so they leave the map first. */
static devpool_status free_segment(dp_span *span, uintptr_t start, size_t size)
{
    dp_backing *backing = span->backing, *overlapped;
    devpool_status status = DEVPOOL_OK;
    dp_span_map_remove(span);
    if (span->source) {
        backing->driver_calls++;
        if (span->source->give_back)
            span->source->give_back(span->source, (void *)start);
    } else if ((status = DP_MEMORY_CALL(backing, free, (void *)start, size)) != DEVPOOL_OK) {
        dp_span_map_add(span, &overlapped);
    }
    return status;
}

static devpool_status close_segment(dp_span *span)
{
    dp_backing_subtract(span->backing, DP_PLACE_DEVICE, span->charged);
    span->backing->segment_bytes -= span->charged;
    if (span->source && span->source->ended)
        span->source->ended(span->source, span->size);
    return DEVPOOL_OK;
}

static dp_exported_piece name_segment(dp_span *span, uintptr_t address)
{
    (void)address;
    return (dp_exported_piece){
        .start = span->start, .size = span->size, .name = dp_piece_name(&span->name), .fd = -1};
}

static devpool_status export_segment(const dp_span *span, dp_exported_piece *piece)
{
    const dp_device *device = span->backing->device;
    return device->extras.ipc_export(device, (void *)span->start, &piece->segment);
}

const dp_backing_kind dp_segments = {"segments",    open_segment, find_segment,  free_segment,
                                     close_segment, name_segment, export_segment};
