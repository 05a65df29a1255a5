/* Sorting by a number, in linear time: qsort would take most of the heuristic's. */
#ifndef DP_PLAN_SORT_H
#define DP_PLAN_SORT_H

#include <stddef.h>
#include <stdint.h>

typedef struct dp_keyed {
    uint64_t key;
    uint32_t index;
} dp_keyed;

/* Smallest key first; equal keys keep their order. `pairs` has room for twice `count`. */
void dp_sort_keyed(dp_keyed *pairs, size_t count);

#endif
