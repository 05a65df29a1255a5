/* The first-fit packer. A tree over the sections keeps the bytes in use as merged runs, so an item
 * steps over a few runs and not over every item that it meets. */
#include "plan/heuristic.h"
#include <stdlib.h>
#include <string.h>

/* A lifetime touches at most four nodes on each level of the tree. */
#define MAX_TOUCHED 128
/* In steps of the heuristic's effort. */
#define STEPS_PER_ITEM 20
#define STEPS_PER_INSERT 6
#define RUNS_MOVED_PER_STEP 16

typedef struct run {
    size_t start, end;
} run;

/* In order, and none touches the next. */
typedef struct runs {
    run *at;
    uint32_t count, capacity;
} runs;

typedef struct node {
    runs whole; /* of the items for which this is a largest node inside their lifetime */
    runs below; /* `whole` of this node and all under it */
} node;

typedef struct packer {
    node *nodes;
    size_t leaves;
    int64_t steps;
    /* The nodes that make up the item's lifetime, and those above them, children first. */
    uint32_t inside[MAX_TOUCHED], above[MAX_TOUCHED];
    size_t inside_count, above_count;
} packer;

static void find_nodes(packer *p, const dp_item *item)
{
    size_t first = p->leaves + item->first, end = p->leaves + item->end;
    p->inside_count = p->above_count = 0;
    for (size_t from = first, to = end; from < to; from = (from + 1) / 2, to /= 2) {
        if (from & 1)
            p->inside[p->inside_count++] = (uint32_t)from;
        if (to & 1)
            p->inside[p->inside_count++] = (uint32_t)to - 1;
    }
    for (unsigned level = 1; first >> level; level++) {
        size_t left = first >> level, right = (end - 1) >> level;
        bool cut_left = left << level != first, cut_right = (right + 1) << level != end;
        if (cut_left)
            p->above[p->above_count++] = (uint32_t)left;
        if (cut_right && !(cut_left && left == right))
            p->above[p->above_count++] = (uint32_t)right;
    }
}

static size_t lowest_fit(packer *p, const dp_item *item)
{
    struct {
        const run *at, *end;
    } lists[MAX_TOUCHED];
    size_t count = 0, offset = 0;
    for (size_t i = p->above_count + p->inside_count; i--;) {
        const runs *used = i < p->inside_count ? &p->nodes[p->inside[i]].below
                                               : &p->nodes[p->above[i - p->inside_count]].whole;
        if (used->count) {
            lists[count].at = used->at;
            lists[count++].end = used->at + used->count;
        }
    }
    /* Round and round, until every list in a row has let the offset stand. */
    for (size_t i = 0, agreed = 0; agreed < count; agreed++, i = i + 1 < count ? i + 1 : 0) {
        const run *at = lists[i].at;
        for (; at < lists[i].end && at->start < offset + item->size; at++)
            if (at->end > offset) {
                offset = dp_align(at->end, item->alignment);
                agreed = 0;
            }
        p->steps += 1 + (at - lists[i].at) / 2;
        lists[i].at = at;
    }
    return offset;
}

static bool add_run(packer *p, runs *set, run added)
{
    size_t from = 0;
    for (size_t to = set->count; from < to;) {
        size_t middle = (from + to) / 2;
        if (set->at[middle].end < added.start)
            from = middle + 1;
        else
            to = middle;
    }
    size_t to = from;
    for (; to < set->count && set->at[to].start <= added.end; to++)
        added = (run){dp_min(added.start, set->at[to].start), dp_max(added.end, set->at[to].end)};
    if (to == from && set->count == set->capacity) {
        run *larger = reallocarray(set->at, 2 * (size_t)set->capacity + 1, sizeof *larger);
        if (!larger)
            return false;
        set->at = larger;
        set->capacity = 2 * set->capacity + 1;
        p->steps += STEPS_PER_INSERT;
    }
    p->steps += STEPS_PER_INSERT;
    if (to != from + 1) {
        memmove(set->at + from + 1, set->at + to, (set->count - to) * sizeof *set->at);
        p->steps += (int64_t)((set->count - to) / RUNS_MOVED_PER_STEP);
        set->count += (uint32_t)(from + 1 - to);
    }
    set->at[from] = added;
    return true;
}

static bool occupy(packer *p, run bytes)
{
    for (size_t i = 0; i < p->inside_count; i++) {
        node *n = &p->nodes[p->inside[i]];
        bool is_leaf = p->inside[i] >= p->leaves;
        if (!add_run(p, &n->below, bytes) || (!is_leaf && !add_run(p, &n->whole, bytes)))
            return false;
    }
    for (size_t i = 0; i < p->above_count; i++)
        if (!add_run(p, &p->nodes[p->above[i]].below, bytes))
            return false;
    return true;
}

static devpool_status pack(packer *p, dp_part *part, const dp_keyed *order, int64_t effort,
                           size_t *offsets)
{
    for (size_t i = 0; i < part->count; i++) {
        const dp_item *item = &part->items[order[i].index];
        find_nodes(p, item);
        size_t offset = offsets[order[i].index] = lowest_fit(p, item);
        if (offset + item->size - item->padding >= part->height || p->steps > effort)
            return DEVPOOL_OK;
        if (!occupy(p, (run){offset, offset + item->size}))
            return dp_fail_metadata();
    }
    dp_part_offer(part, offsets);
    return DEVPOOL_OK;
}

devpool_status dp_pack_first_fit(dp_part *part, const dp_keyed *order, int64_t *effort)
{
    packer p = {.leaves = 1, .steps = (int64_t)part->count * STEPS_PER_ITEM};
    while (p.leaves < part->sections)
        p.leaves *= 2;
    p.nodes = calloc(2 * p.leaves, sizeof *p.nodes);
    size_t *offsets = calloc(part->count, sizeof *offsets);
    devpool_status status =
        p.nodes && offsets ? pack(&p, part, order, *effort, offsets) : dp_fail_metadata();
    *effort -= p.steps;
    for (size_t i = 0; p.nodes && i < 2 * p.leaves; i++) {
        free(p.nodes[i].whole.at);
        free(p.nodes[i].below.at);
    }
    free(p.nodes);
    free(offsets);
    return status;
}
