/* Which bytes of a buffer are current where: runs that cover it, in a list and a search tree. */
#ifndef DP_BUFFER_STATE_H
#define DP_BUFFER_STATE_H

#include "core/size.h"
#include <devpool/buffer.h>

typedef struct dp_extent {
    size_t start, end;
} dp_extent;

static inline size_t dp_extent_size(dp_extent extent)
{
    return extent.end - extent.start;
}

static inline bool dp_overlap(dp_extent a, dp_extent b)
{
    return a.start < b.end && b.start < a.end;
}

static inline dp_extent dp_hull(dp_extent a, dp_extent b)
{
    return (dp_extent){dp_min(a.start, b.start), dp_max(a.end, b.end)};
}

/* A state is a sum of these, and never 0. Bytes known to be zero are filled, not copied, and need
 * no side at all. */
enum {
    DP_ON_HOST = 1 << DEVPOOL_HOST,
    DP_ON_DEVICE = 1 << DEVPOOL_DEVICE,
    DP_ZERO = 4,
    DP_ANY_STATE = 7
};

static inline unsigned dp_on(devpool_side side)
{
    return side == DEVPOOL_HOST ? DP_ON_HOST : DP_ON_DEVICE;
}

static inline devpool_side dp_other(devpool_side side)
{
    return side == DEVPOOL_HOST ? DEVPOOL_DEVICE : DEVPOOL_HOST;
}

/* The states that have all of `with` and none of `without`. */
typedef struct dp_filter {
    unsigned with, without;
} dp_filter;

static inline bool dp_filter_passes(dp_filter filter, unsigned state)
{
    return (state & (filter.with | filter.without)) == filter.with;
}

/* Ends where the next one starts. Neighbours differ in state. The last has no end: what lies past
 * the buffer is zero, ready for it to expand. */
typedef struct dp_run {
    size_t start;
    unsigned state;
    struct dp_run *next;
    struct dp_run *children[2];
} dp_run;

/* A change takes at most this many spare runs. */
#define DP_SPARE_RUNS 2

typedef struct dp_states {
    dp_run *root;
    dp_run *spares[DP_SPARE_RUNS];
    size_t spare_count;
} dp_states;

/* Makes sure of the spare runs, and of a first one that is all zeros. Errors: OUT_OF_MEMORY. */
devpool_status dp_states_reserve(dp_states *states);
void dp_states_free(dp_states *states);

/* Gives the bytes of `extent` that pass the filter the state (state & keep) | add. */
void dp_states_change(dp_states *states, dp_extent extent, dp_filter filter, unsigned keep,
                      unsigned add);

static inline void dp_states_set(dp_states *states, dp_extent extent, unsigned state)
{
    dp_states_change(states, extent, (dp_filter){0}, 0, state);
}

/* Walks the parts of an extent that pass a filter, run by run:
 *     for (dp_walk walk = dp_walk_start(states, extent, filter); dp_walk_next(&walk);) */
typedef struct dp_walk {
    dp_extent part;
    unsigned state;

    const dp_run *run;
    size_t end;
    dp_filter filter;
} dp_walk;

dp_walk dp_walk_start(const dp_states *states, dp_extent extent, dp_filter filter);

static inline bool dp_walk_next(dp_walk *walk)
{
    while (walk->part.end < walk->end) {
        const dp_run *next = walk->run->next;
        walk->part = (dp_extent){walk->part.end, next ? dp_min(next->start, walk->end) : walk->end};
        walk->state = walk->run->state;
        walk->run = next ? next : walk->run;
        if (dp_filter_passes(walk->filter, walk->state))
            return true;
    }
    return false;
}

/* How many bytes of an extent pass a filter. */
size_t dp_states_count(const dp_states *states, dp_extent extent, dp_filter filter);

#endif
