/* Finding the span around an address, among those of several pools. */
#include "backing/backing.h"
#include "core/lock.h"
#include <search.h>

#define REMEMBERED 4

DP_FORK_SAFE_MUTEX(maps_lock, DP_LAYER_BACKING);
static _Atomic uint64_t removals;

/* A thread's latest finds, which hold until any span leaves a map. */
static _Thread_local struct {
    uint64_t removals;
    unsigned next;
    struct find {
        uintptr_t start;
        size_t size;
        dp_backing *backing;
        const dp_span_map *map;
    } finds[REMEMBERED];
} latest;

/* Spans that overlap are equal. */
static int compare(const void *first, const void *second)
{
    const dp_span *a = first, *b = second;
    return (a->start >= b->start + b->size) - (a->start + a->size <= b->start);
}

static void take_out(dp_span *span)
{
    tdelete(span, &span->backing->map->tree, compare);
    span->in_map = false;
    removals++;
}

bool dp_span_map_add(dp_span *span, dp_backing **overlapped)
{
    dp_span_map *map = span->backing->map;
    dp_span **found;
    if (!map)
        return true;
    pthread_mutex_lock(&maps_lock);
    while ((found = tsearch(span, &map->tree, compare)) && *found != span) {
        *overlapped = (*found)->backing;
        take_out(*found);
    }
    span->in_map = found != NULL;
    pthread_mutex_unlock(&maps_lock);
    return found != NULL;
}

void dp_span_map_remove(dp_span *span)
{
    pthread_mutex_lock(&maps_lock);
    if (span->in_map)
        take_out(span);
    pthread_mutex_unlock(&maps_lock);
}

static const struct find *look_up(dp_span_map *map, uintptr_t address)
{
    struct find *find = NULL;
    pthread_mutex_lock(&maps_lock);
    if (latest.removals != removals)
        latest = (__typeof__(latest)){.removals = removals};
    dp_span **found = tfind(&(dp_span){.start = address, .size = 1}, &map->tree, compare);
    if (found)
        *(find = &latest.finds[latest.next++ % REMEMBERED]) =
            (struct find){(*found)->start, (*found)->size, (*found)->backing, map};
    pthread_mutex_unlock(&maps_lock);
    return find;
}

dp_backing *dp_span_map_find(dp_span_map *map, uintptr_t address, uintptr_t *start)
{
    const struct find *find = latest.finds, *end = find + REMEMBERED;
    while (find < end && (find->map != map || address - find->start >= find->size))
        find++;
    if ((find == end || latest.removals != removals) && !(find = look_up(map, address)))
        return NULL;
    if (start)
        *start = find->start;
    return find->backing;
}
