#include "buffer/state.h"

#include <string.h>

/* The run that holds the byte at `offset`. */
static size_t find(const dp_states *states, size_t offset)
{
    size_t low = 0, high = dp_excess(states->count, 1);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (states->runs[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* Makes a run end at `offset`, and gives the number of runs up to there. */
static size_t cut(dp_states *states, size_t offset)
{
    if (!offset)
        return 0;
    size_t index = find(states, offset - 1);
    dp_run *run = &states->runs[index];
    if (run->end != offset) {
        memmove(run + 1, run, (states->count++ - index) * sizeof *run);
        run->end = offset;
    }
    return index + 1;
}

/* Joins equal neighbours among the runs from `first` up to, but not including, `limit`. */
static void join(dp_states *states, size_t first, size_t limit)
{
    dp_run *runs = states->runs;
    size_t last = first;
    for (size_t i = first + 1; i < limit; i++) {
        last += runs[i].state != runs[last].state;
        runs[last] = runs[i];
    }
    if (last + 1 == limit)
        return;
    memmove(runs + last + 1, runs + limit, (states->count - limit) * sizeof *runs);
    states->count -= limit - last - 1;
}

void dp_states_extend(dp_states *states, size_t size)
{
    if (!size)
        return;
    states->runs[states->count++] = (dp_run){size, DP_ZERO};
    join(states, dp_excess(states->count, 2), states->count);
}

static unsigned changed(unsigned state, dp_filter filter, unsigned keep, unsigned add)
{
    return dp_filter_passes(filter, state) ? (state & keep) | add : state;
}

void dp_states_change(dp_states *states, dp_extent extent, dp_filter filter, unsigned keep,
                      unsigned add)
{
    if (extent.start == extent.end)
        return;
    const dp_run *run = &states->runs[find(states, extent.start)];
    if (run->end >= extent.end && changed(run->state, filter, keep, add) == run->state)
        return;
    size_t first = cut(states, extent.start), limit = cut(states, extent.end);
    for (size_t i = first; i < limit; i++)
        states->runs[i].state = changed(states->runs[i].state, filter, keep, add);
    join(states, dp_excess(first, 1), dp_min(limit + 1, states->count));
}

dp_walk dp_walk_start(const dp_states *states, dp_extent extent, dp_filter filter)
{
    return (dp_walk){.part = {extent.start, extent.start},
                     .run = &states->runs[find(states, extent.start)],
                     .end = extent.end,
                     .filter = filter};
}

size_t dp_states_count(const dp_states *states, dp_extent extent, dp_filter filter)
{
    size_t bytes = 0;
    for (dp_walk walk = dp_walk_start(states, extent, filter); dp_walk_next(&walk);)
        bytes += dp_extent_size(walk.part);
    return bytes;
}
