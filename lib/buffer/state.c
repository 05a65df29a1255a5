/* The tree is a treap whose priorities are hashes of the runs' starts. */
#include "buffer/state.h"

#include "core/error.h"
#include <stdlib.h>

devpool_status dp_states_reserve(dp_states *states)
{
    if (!states->root) {
        if (!(states->root = malloc(sizeof(dp_run))))
            return dp_fail_metadata();
        *states->root = (dp_run){.state = DP_ZERO};
    }
    for (; states->spare_count < DP_SPARE_RUNS; states->spare_count++)
        if (!(states->spares[states->spare_count] = malloc(sizeof(dp_run))))
            return dp_fail_metadata();
    return DEVPOOL_OK;
}

/* The run that holds the byte at `offset`. */
static dp_run *find(const dp_states *states, size_t offset)
{
    dp_run *found = states->root, *run = found;
    do {
        if (run->start <= offset)
            found = run;
        run = run->children[run->start <= offset];
    } while (run);
    return found;
}

void dp_states_free(dp_states *states)
{
    for (dp_run *run = states->root ? find(states, 0) : NULL, *next; run; run = next) {
        next = run->next;
        free(run);
    }
    while (states->spare_count)
        free(states->spares[--states->spare_count]);
}

static uint64_t priority(const dp_run *run)
{
    uint64_t mixed = run->start * 0x9e3779b97f4a7c15u;
    return (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93u;
}

static void plant(dp_states *states, dp_run *added)
{
    dp_run **link = &states->root;
    while (*link && priority(*link) > priority(added))
        link = &(*link)->children[(*link)->start < added->start];
    /* What was here is parted into the new run's two subtrees. */
    dp_run **ends[] = {&added->children[0], &added->children[1]};
    for (dp_run *run = *link; run;) {
        bool after = run->start > added->start;
        *ends[after] = run;
        ends[after] = &run->children[!after];
        run = run->children[!after];
    }
    *ends[0] = *ends[1] = NULL;
    *link = added;
}

static void uproot(dp_states *states, const dp_run *gone)
{
    dp_run **link = &states->root, *sides[] = {gone->children[0], gone->children[1]};
    while (*link != gone)
        link = &(*link)->children[(*link)->start < gone->start];
    while (sides[0] && sides[1]) {
        bool after = priority(sides[1]) > priority(sides[0]);
        *link = sides[after];
        link = &sides[after]->children[!after];
        sides[after] = *link;
    }
    *link = sides[0] ? sides[0] : sides[1];
}

/* Gives the run that starts at `offset`, after making one start there. */
static dp_run *cut(dp_states *states, size_t offset)
{
    dp_run *run = find(states, offset);
    if (run->start == offset)
        return run;
    dp_run *added = states->spares[--states->spare_count];
    *added = (dp_run){.start = offset, .state = run->state, .next = run->next};
    plant(states, added);
    return run->next = added;
}

/* Joins each run that starts from `start` to `end`, inclusive, to an equal one before it. */
static void join(dp_states *states, size_t start, size_t end)
{
    for (dp_run *run = find(states, dp_excess(start, 1)); run->next && run->next->start <= end;) {
        dp_run *next = run->next;
        if (next->state != run->state) {
            run = next;
            continue;
        }
        uproot(states, next);
        run->next = next->next;
        if (states->spare_count < DP_SPARE_RUNS)
            states->spares[states->spare_count++] = next;
        else
            free(next);
    }
}

static unsigned changed(unsigned state, dp_filter filter, unsigned keep, unsigned add)
{
    return dp_filter_passes(filter, state) ? (state & keep) | add : state;
}

void dp_states_change(dp_states *states, dp_extent extent, dp_filter filter, unsigned keep,
                      unsigned add)
{
    dp_run *run = find(states, extent.start);
    bool within = !run->next || run->next->start >= extent.end;
    if (extent.start == extent.end ||
        (within && changed(run->state, filter, keep, add) == run->state))
        return;
    const dp_run *after = cut(states, extent.end);
    for (run = cut(states, extent.start); run != after; run = run->next)
        run->state = changed(run->state, filter, keep, add);
    join(states, extent.start, extent.end);
}

dp_walk dp_walk_start(const dp_states *states, dp_extent extent, dp_filter filter)
{
    return (dp_walk){.part = {extent.start, extent.start},
                     .run = find(states, extent.start),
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
