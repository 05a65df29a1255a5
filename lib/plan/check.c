/* The checker. It shares no code with the planner, so that one mistake cannot hide in both.
 *
 * It walks through time and keeps the live buffers in order of offset. They are disjoint so far,
 * so a newcomer can only collide with its two neighbours. */
#include "core/error.h"
#include <devpool/plan.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>

typedef struct moment {
    int64_t time;
    uint32_t rank; /* of the buffer, by offset */
    bool starts;
} moment;

typedef struct extent {
    size_t start, end, buffer;
} extent;

static int by_time(const void *left, const void *right)
{
    const moment *a = left, *b = right;
    if (a->time != b->time)
        return a->time < b->time ? -1 : 1;
    if (a->starts != b->starts)
        return a->starts ? 1 : -1;
    return (a->rank > b->rank) - (a->rank < b->rank);
}

static int by_start(const void *left, const void *right)
{
    const extent *a = left, *b = right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

/* The live ranks are the marked leaves of a binary tree whose nodes say "some leaf below is". */
static void mark(bool *tree, size_t leaf, bool live)
{
    tree[leaf] = live;
    for (size_t node = leaf / 2; node; node /= 2)
        tree[node] = tree[2 * node] || tree[2 * node + 1];
}

/* The nearest marked leaf below (side 0) or above (side 1), or 0. */
static size_t neighbour(const bool *tree, size_t leaves, size_t node, size_t side)
{
    while (node > 1 && ((node & 1) == side || !tree[node ^ 1]))
        node /= 2;
    if (node == 1)
        return 0;
    for (node ^= 1; node < leaves;)
        node = 2 * node + (tree[2 * node + !side] ? !side : side);
    return node;
}

static void sweep(const extent *extents, const moment *moments, size_t count, bool *tree,
                  size_t leaves, devpool_plan_verdict *verdict)
{
    for (const moment *m = moments; m < moments + 2 * count; m++) {
        mark(tree, leaves + m->rank, m->starts);
        for (size_t side = 0; m->starts && side < 2; side++) {
            size_t leaf = neighbour(tree, leaves, leaves + m->rank, side);
            if (!leaf)
                continue;
            const extent *a = &extents[m->rank], *b = &extents[leaf - leaves];
            if (a->start < b->end && b->start < a->end) {
                *verdict = (devpool_plan_verdict){
                    .fault = DEVPOOL_PLAN_OVERLAP, .buffer = a->buffer, .other = b->buffer};
                return;
            }
        }
    }
}

static bool takes_room(const devpool_plan_buffer *buffer)
{
    return buffer->size && buffer->lower < buffer->upper;
}

static devpool_status find_overlap(const devpool_plan_buffer *buffers, size_t count,
                                   const size_t *offsets, devpool_plan_verdict *verdict)
{
    size_t leaves = 1, solid = 0;
    while (leaves < count)
        leaves *= 2;
    extent *extents = calloc(leaves, sizeof *extents);
    moment *moments = calloc(2 * leaves, sizeof *moments);
    bool *tree = calloc(2 * leaves, sizeof *tree);
    bool allocated = extents && moments && tree;
    if (allocated) {
        for (size_t i = 0; i < count; i++)
            if (takes_room(&buffers[i]))
                extents[solid++] = (extent){offsets[i], offsets[i] + buffers[i].size, i};
        qsort(extents, solid, sizeof *extents, by_start);
        for (size_t rank = 0; rank < solid; rank++) {
            const devpool_plan_buffer *buffer = &buffers[extents[rank].buffer];
            moments[2 * rank] = (moment){buffer->lower, (uint32_t)rank, true};
            moments[2 * rank + 1] = (moment){buffer->upper, (uint32_t)rank, false};
        }
        qsort(moments, 2 * solid, sizeof *moments, by_time);
        sweep(extents, moments, solid, tree, leaves, verdict);
    }
    free(tree);
    free(moments);
    free(extents);
    return allocated ? DEVPOOL_OK : dp_fail_metadata();
}

/* The faults that a buffer can have by itself. */
static devpool_plan_verdict judge_each(const devpool_plan_buffer *buffers, size_t count,
                                       const size_t *offsets, size_t capacity)
{
    size_t height = 0;
    for (size_t i = 0; i < count; i++) {
        size_t end;
        if (buffers[i].alignment && offsets[i] % buffers[i].alignment)
            return (devpool_plan_verdict){.fault = DEVPOOL_PLAN_MISALIGNED, .buffer = i};
        if (!takes_room(&buffers[i]))
            continue;
        if (__builtin_add_overflow(offsets[i], buffers[i].size, &end) ||
            (capacity && end > capacity))
            return (devpool_plan_verdict){.fault = DEVPOOL_PLAN_TOO_HIGH, .buffer = i};
        height = end > height ? end : height;
    }
    return (devpool_plan_verdict){.height = height};
}

static devpool_status fail_with(const devpool_plan_verdict *verdict)
{
    switch (verdict->fault) {
    case DEVPOOL_PLAN_OVERLAP:
        return dp_fail(DEVPOOL_ERROR_INVALID, "buffers %zu and %zu are alive together and overlap",
                       verdict->other, verdict->buffer);
    case DEVPOOL_PLAN_MISALIGNED:
        return dp_fail(DEVPOOL_ERROR_INVALID, "buffer %zu is misaligned", verdict->buffer);
    case DEVPOOL_PLAN_TOO_HIGH:
        return dp_fail(DEVPOOL_ERROR_INVALID, "buffer %zu ends past the capacity", verdict->buffer);
    default:
        return DEVPOOL_OK;
    }
}

devpool_status devpool_plan_check(const devpool_plan_buffer *buffers, size_t count,
                                  const size_t *offsets, size_t capacity,
                                  devpool_plan_verdict *verdict)
{
    if (count && (!buffers || !offsets))
        return dp_fail_null(buffers ? "offsets" : "buffers");
    if (count > DEVPOOL_PLAN_MAX_BUFFERS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu buffers are more than the %zu of a plan", count,
                       DEVPOOL_PLAN_MAX_BUFFERS);
    for (size_t i = 0; i < count; i++)
        if (buffers[i].upper < buffers[i].lower)
            return dp_fail(DEVPOOL_ERROR_INVALID,
                           "buffer %zu's lifetime is reversed: %" PRId64 " to %" PRId64, i,
                           buffers[i].lower, buffers[i].upper);
    devpool_plan_verdict found = judge_each(buffers, count, offsets, capacity);
    if (found.fault == DEVPOOL_PLAN_VALID)
        DP_TRY(find_overlap(buffers, count, offsets, &found));
    return verdict ? dp_struct_write(verdict, &found, sizeof found, "devpool_plan_verdict")
                   : fail_with(&found);
}
