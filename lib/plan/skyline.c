/* The skyline packer. The plan grows from the bottom: the lowest flat stretch of its top edge gets
 * the first item in the order that lies inside it, or else rises to its lower neighbour.
 *
 * An item is a point (first, end). The points are laid along a Z curve under a tree of bounding
 * boxes, which finds that item without looking at most of the others. */
#include "plan/heuristic.h"
#include <stdlib.h>

#define NONE UINT32_MAX
/* What placing an item costs beside the tree's nodes, in steps of the heuristic's effort. */
#define STEPS_PER_ITEM 60

/* Of the unplaced items under a node. */
typedef struct box {
    uint32_t best; /* the earliest place in the order, or NONE */
    uint32_t min_first, max_first, min_end, max_end;
} box;

/* A stretch is known by its first section. */
typedef struct stretch {
    size_t height;
    uint32_t previous, end;
} stretch;

typedef struct skyline {
    const dp_part *part;
    size_t leaves;
    box *boxes;
    uint32_t *leaf_of; /* by place in the order */
    stretch *stretches;
    dp_keyed *heap; /* of stretches by height; an entry that no longer matches is skipped */
    size_t heap_size;
    int64_t steps;
} skyline;

static const box empty = {NONE, NONE, 0, NONE, 0};

static uint64_t spread_bits(uint64_t x)
{
    x = (x | x << 16) & 0x0000ffff0000ffff;
    x = (x | x << 8) & 0x00ff00ff00ff00ff;
    x = (x | x << 4) & 0x0f0f0f0f0f0f0f0f;
    x = (x | x << 2) & 0x3333333333333333;
    return (x | x << 1) & 0x5555555555555555;
}

static void join_children(box *boxes, size_t node)
{
    const box *a = &boxes[2 * node], *b = a + 1;
    boxes[node] = (box){dp_min(a->best, b->best), dp_min(a->min_first, b->min_first),
                        dp_max(a->max_first, b->max_first), dp_min(a->min_end, b->min_end),
                        dp_max(a->max_end, b->max_end)};
}

/* The heap is still empty, and lends its room. */
static void build_tree(skyline *s, const dp_keyed *order)
{
    dp_keyed *curve = s->heap;
    for (uint32_t place = 0; place < s->part->count; place++) {
        const dp_item *item = &s->part->items[order[place].index];
        curve[place] = (dp_keyed){spread_bits(item->first) << 1 | spread_bits(item->end), place};
    }
    dp_sort_keyed(curve, s->part->count);
    for (uint32_t i = 0; i < s->part->count; i++) {
        uint32_t place = curve[i].index;
        const dp_item *item = &s->part->items[order[place].index];
        s->leaf_of[place] = i;
        s->boxes[s->leaves + i] = (box){place, item->first, item->first, item->end, item->end};
    }
    for (size_t i = s->part->count; i < s->leaves; i++)
        s->boxes[s->leaves + i] = empty;
    for (size_t node = s->leaves - 1; node; node--)
        join_children(s->boxes, node);
}

/* The earliest place of an item inside the sections, or NONE. */
static uint32_t find_inside(skyline *s, uint32_t first, uint32_t end)
{
    uint32_t best = NONE, pending[64] = {1};
    for (size_t depth = 1; depth; s->steps++) {
        uint32_t node = pending[--depth];
        const box *b = &s->boxes[node];
        if (b->best >= best || b->max_first < first || b->min_end > end)
            continue;
        if (b->min_first >= first && b->max_end <= end) {
            best = b->best;
            continue;
        }
        uint32_t better = 2 * node + (s->boxes[2 * node + 1].best == b->best);
        pending[depth++] = better ^ 1;
        pending[depth++] = better;
    }
    return best;
}

static void take_out(skyline *s, uint32_t place)
{
    size_t node = s->leaves + s->leaf_of[place];
    s->boxes[node] = empty;
    while (node /= 2)
        join_children(s->boxes, node);
}

static void push(skyline *s, uint32_t first)
{
    dp_keyed entry = {s->stretches[first].height, first};
    size_t at = s->heap_size++;
    for (; at && s->heap[(at - 1) / 2].key > entry.key; at = (at - 1) / 2)
        s->heap[at] = s->heap[(at - 1) / 2];
    s->heap[at] = entry;
}

static dp_keyed pop(skyline *s)
{
    dp_keyed lowest = s->heap[0], last = s->heap[--s->heap_size];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < s->heap_size; at = child) {
        child += child + 1 < s->heap_size && s->heap[child + 1].key < s->heap[child].key;
        if (s->heap[child].key >= last.key)
            break;
        s->heap[at] = s->heap[child];
    }
    s->heap[at] = last;
    return lowest;
}

/* Gives the stretch at `first` a new end. One past the last section stands a wall. */
static void end_at(skyline *s, uint32_t first, uint32_t end)
{
    s->stretches[first].end = end;
    s->stretches[end].previous = first;
}

static void cut(skyline *s, uint32_t first, uint32_t at)
{
    s->stretches[at].height = s->stretches[first].height;
    end_at(s, at, s->stretches[first].end);
    end_at(s, first, at);
}

static void absorb_next(skyline *s, uint32_t first)
{
    stretch *next = &s->stretches[s->stretches[first].end];
    end_at(s, first, next->end);
    next->height = SIZE_MAX;
}

static size_t height_before(const skyline *s, uint32_t first)
{
    return first ? s->stretches[s->stretches[first].previous].height : SIZE_MAX;
}

static void raise_to(skyline *s, uint32_t first, size_t height)
{
    stretch *raised = &s->stretches[first];
    raised->height = height;
    if (s->stretches[raised->end].height == height)
        absorb_next(s, first);
    if (height_before(s, first) == height)
        absorb_next(s, raised->previous);
    else
        push(s, first);
}

/* Covers the item's sections, which lie in the stretch at `first`. */
static void cover(skyline *s, uint32_t first, const dp_item *item, size_t top)
{
    if (item->end < s->stretches[first].end) {
        cut(s, first, item->end);
        push(s, item->end);
    }
    if (item->first > first) {
        cut(s, first, item->first);
        push(s, first);
    }
    raise_to(s, item->first, top);
}

static bool pack(skyline *s, const dp_keyed *order, int64_t effort, size_t *offsets)
{
    const dp_part *part = s->part;
    build_tree(s, order);
    s->stretches[part->sections].height = SIZE_MAX;
    end_at(s, 0, part->sections);
    push(s, 0);
    while (s->boxes[1].best != NONE) {
        dp_keyed lowest = pop(s);
        stretch flat = s->stretches[lowest.index];
        if (flat.height != lowest.key)
            continue;
        uint32_t place = find_inside(s, lowest.index, flat.end);
        if (place == NONE) {
            raise_to(s, lowest.index,
                     dp_min(height_before(s, lowest.index), s->stretches[flat.end].height));
            continue;
        }
        const dp_item *item = &part->items[order[place].index];
        size_t offset = offsets[order[place].index] = dp_align(flat.height, item->alignment);
        if (offset + item->size - item->padding >= part->height || s->steps > effort)
            return false;
        take_out(s, place);
        cover(s, lowest.index, item, offset + item->size);
    }
    return true;
}

devpool_status dp_pack_skyline(dp_part *part, const dp_keyed *order, int64_t *effort)
{
    skyline s = {.part = part, .leaves = 1, .steps = (int64_t)part->count * STEPS_PER_ITEM};
    while (s.leaves < part->count)
        s.leaves *= 2;
    s.boxes = calloc(2 * s.leaves, sizeof *s.boxes);
    s.leaf_of = calloc(part->count, sizeof *s.leaf_of);
    s.stretches = calloc(part->sections + 1, sizeof *s.stretches);
    /* Only placing an item adds entries: three, for the one that it took. */
    s.heap = calloc(2 * (size_t)part->count + 1, sizeof *s.heap);
    size_t *offsets = calloc(part->count, sizeof *offsets);
    bool allocated = s.boxes && s.leaf_of && s.stretches && s.heap && offsets;
    if (allocated && pack(&s, order, *effort, offsets))
        dp_part_offer(part, offsets);
    *effort -= s.steps;
    free(offsets);
    free(s.heap);
    free(s.stretches);
    free(s.leaf_of);
    free(s.boxes);
    return allocated ? DEVPOOL_OK : dp_fail_metadata();
}
