#include "plan/nogoods.h"
#include "core/size.h"
#include <stdlib.h>
#include <string.h>

/* More would slow each step by more than they save. */
#define MAX_NOGOODS 16384
#define NOGOODS_PER_ITEM 128
#define BOUNDS_PER_NOGOOD 64

typedef struct dp_nogood {
    dp_bound watched;
    uint32_t next;
    uint32_t start, count; /* of its bounds */
} dp_nogood;

bool dp_nogoods_create(dp_nogoods *store, uint32_t item_count)
{
    size_t capacity = dp_min(MAX_NOGOODS, (size_t)item_count * NOGOODS_PER_ITEM);
    *store = (dp_nogoods){.count = 1,
                          .item_count = item_count,
                          .capacity = (uint32_t)capacity,
                          .bound_capacity =
                              (uint32_t)(capacity * dp_min(item_count, BOUNDS_PER_NOGOOD))};
    store->all = reallocarray(NULL, capacity, sizeof *store->all);
    store->bounds = reallocarray(NULL, store->bound_capacity, sizeof *store->bounds);
    store->watchers = calloc(item_count, sizeof *store->watchers);
    return store->all && store->bounds && store->watchers;
}

void dp_nogoods_destroy(dp_nogoods *store)
{
    free(store->watchers);
    free(store->bounds);
    free(store->all);
}

static void watch(dp_nogoods *store, uint32_t index, dp_bound bound)
{
    store->all[index].watched = bound;
    store->all[index].next = store->watchers[bound.item];
    store->watchers[bound.item] = index;
}

static void keep(dp_nogoods *store, const dp_bound *bounds, uint32_t count, dp_bound watched)
{
    store->all[store->count] = (dp_nogood){.start = store->bound_count, .count = count};
    memmove(store->bounds + store->bound_count, bounds, count * sizeof *bounds);
    store->bound_count += count;
    watch(store, store->count++, watched);
}

static void forget_older_half(dp_nogoods *store)
{
    uint32_t count = store->count;
    store->count = 1;
    store->bound_count = 0;
    memset(store->watchers, 0, store->item_count * sizeof *store->watchers);
    for (uint32_t i = count / 2 + 1; i < count; i++) {
        dp_nogood old = store->all[i];
        keep(store, store->bounds + old.start, old.count, old.watched);
    }
}

void dp_nogoods_add(dp_nogoods *store, const dp_bound *bounds, size_t count)
{
    if (count > store->bound_capacity)
        return;
    while (store->count == store->capacity || count > store->bound_capacity - store->bound_count)
        forget_older_half(store);
    keep(store, bounds, (uint32_t)count, bounds[0]);
}

const dp_bound *dp_nogoods_check(dp_nogoods *store, const size_t *lows, uint32_t item,
                                 size_t *count)
{
    for (uint32_t *link = &store->watchers[item]; *link;) {
        uint32_t index = *link;
        dp_nogood *nogood = &store->all[index];
        if (lows[item] < nogood->watched.least) {
            link = &nogood->next;
            continue;
        }
        const dp_bound *bounds = store->bounds + nogood->start, *open = bounds;
        while (open < bounds + nogood->count && lows[open->item] >= open->least)
            open++;
        if (open == bounds + nogood->count) {
            *count = nogood->count;
            return bounds;
        }
        *link = nogood->next;
        watch(store, index, *open);
    }
    return NULL;
}
