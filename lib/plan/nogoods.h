/* What the search has learnt. A bound says "this item's offset is at least this". A nogood is a set
 * of bounds that no plan within the capacity meets all at once. */
#ifndef DP_PLAN_NOGOODS_H
#define DP_PLAN_NOGOODS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct dp_bound {
    size_t least;
    uint32_t item;
} dp_bound;

/* Each nogood watches one bound that does not hold, and is looked at only once that one does. So
 * going back in the search costs nothing here. */
typedef struct dp_nogoods {
    struct dp_nogood *all;
    dp_bound *bounds;
    uint32_t *watchers; /* for each item, a list through `all`, whose entry 0 is the end */
    uint32_t count, bound_count, item_count;
    uint32_t capacity, bound_capacity;
} dp_nogoods;

/* False if there is no memory. Destroy it then too. */
bool dp_nogoods_create(dp_nogoods *store, uint32_t item_count);
void dp_nogoods_destroy(dp_nogoods *store);

/* The first bound must not hold. When the store is full, its older half is forgotten. */
void dp_nogoods_add(dp_nogoods *store, const dp_bound *bounds, size_t count);

/* Call it when `lows[item]` has risen. Gives a nogood whose bounds now all hold, or NULL. */
const dp_bound *dp_nogoods_check(dp_nogoods *store, const size_t *lows, uint32_t item,
                                 size_t *count);

#endif
