#include "plan/problem.h"
#include "plan/sort.h"
#include <inttypes.h>
#include <stdlib.h>

/* Each level of splitting reads all its items, so nested lifetimes must not go on for ever. */
#define MAX_SPLIT_DEPTH 32

static devpool_status validate(const devpool_plan_buffer *buffers, size_t count)
{
    if (count > DEVPOOL_PLAN_MAX_BUFFERS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu buffers are more than the %zu of a plan", count,
                       DEVPOOL_PLAN_MAX_BUFFERS);
    size_t room = DEVPOOL_PLAN_MAX_BYTES;
    for (size_t i = 0; i < count; i++) {
        const devpool_plan_buffer *buffer = &buffers[i];
        if (buffer->upper < buffer->lower)
            return dp_fail(DEVPOOL_ERROR_INVALID,
                           "buffer %zu's lifetime is reversed: %" PRId64 " to %" PRId64, i,
                           buffer->lower, buffer->upper);
        if (buffer->size > room || buffer->alignment > room - buffer->size)
            return dp_fail(DEVPOOL_ERROR_INVALID,
                           "sizes overflow at buffer %zu: with their alignments they pass 2^62", i);
        room -= buffer->size + buffer->alignment;
    }
    return DEVPOOL_OK;
}

static size_t gcd(size_t a, size_t b)
{
    while (a) {
        size_t rest = b % a;
        b = a;
        a = rest;
    }
    return b;
}

/* No buffer can start in another's padding up to the alignments' common divisor. Once sizes include
 * it, alignments usually hold by themselves. */
static void pad_sizes(dp_part *all)
{
    size_t common = 0, unit = 0;
    for (size_t i = 0; i < all->count; i++)
        common = gcd(common, all->items[i].alignment);
    for (dp_item *item = all->items; item < all->items + all->count; item++) {
        item->padding = dp_align(item->size, common) - item->size;
        item->size += item->padding;
        unit = gcd(unit, item->size);
    }
    for (size_t i = 0; i < all->count; i++)
        all->aligned |= unit % all->items[i].alignment != 0;
    all->unit = all->aligned ? common : unit;
    for (size_t i = 0; i < all->count; i++)
        if (all->unit % all->items[i].alignment == 0)
            all->items[i].alignment = 1;
}

static devpool_status find_sections(dp_part *all, const devpool_plan_buffer *buffers)
{
    size_t count = all->count;
    dp_keyed *events = calloc(4 * count, sizeof *events);
    if (!events)
        return dp_fail_metadata();
    /* Ends come first, and stay before the starts of the same time. */
    for (uint32_t i = 0; i < count; i++) {
        const devpool_plan_buffer *buffer = &buffers[all->items[i].buffer];
        events[i] = (dp_keyed){(uint64_t)buffer->upper ^ (uint64_t)INT64_MIN, i};
        events[count + i] =
            (dp_keyed){(uint64_t)buffer->lower ^ (uint64_t)INT64_MIN, all->count + i};
    }
    dp_sort_keyed(events, 2 * count);
    bool growing = false;
    for (const dp_keyed *event = events; event < events + 2 * count; event++) {
        bool starts = event->index >= count;
        all->sections += growing && !starts;
        growing = starts;
        if (starts)
            all->items[event->index - count].first = all->sections;
        else
            all->items[event->index].end = all->sections;
    }
    free(events);
    return DEVPOOL_OK;
}

#define ORDER_BY(a, b)                                                                             \
    if ((a) != (b))                                                                                \
    return (a) < (b) ? -1 : 1

static int by_first_section(const void *left, const void *right)
{
    const dp_item *a = left, *b = right;
    ORDER_BY(a->first, b->first);
    ORDER_BY(b->end, a->end);
    ORDER_BY(b->size, a->size);
    ORDER_BY(a->padding, b->padding);
    ORDER_BY(b->alignment, a->alignment);
    ORDER_BY(b->duration, a->duration);
    ORDER_BY(a->buffer, b->buffer);
    return 0;
}

size_t *dp_part_paddings(const dp_part *part)
{
    /* A tree over the sections: an item marks the nodes that make up its lifetime. */
    size_t leaves = part->sections, *tree = calloc(2 * leaves + 1, sizeof *tree);
    if (!tree)
        return NULL;
    for (const dp_item *item = part->items; item < part->items + part->count; item++)
        for (size_t from = leaves + item->first, to = leaves + item->end;
             item->padding && from < to; from = (from + 1) / 2, to /= 2) {
            if (from & 1)
                tree[from] = dp_max(tree[from], item->padding);
            if (to & 1)
                tree[to - 1] = dp_max(tree[to - 1], item->padding);
        }
    for (size_t node = 2; node < 2 * leaves; node++)
        tree[node] = dp_max(tree[node], tree[node / 2]);
    for (size_t section = 0; section < leaves; section++)
        tree[section] = tree[leaves + section];
    return tree;
}

/* The fullest section, less the padding of the item that could be on top there. */
static devpool_status find_lower_bound(const dp_part *all, size_t *bound)
{
    size_t *paddings = dp_part_paddings(all);
    size_t *changes = paddings ? calloc(all->sections + 1, sizeof *changes) : NULL;
    if (!changes) {
        free(paddings);
        return dp_fail_metadata();
    }
    for (const dp_item *item = all->items; item < all->items + all->count; item++) {
        changes[item->first] += item->size;
        changes[item->end] -= item->size;
    }
    for (size_t section = 0, load = 0; section < all->sections; section++) {
        load += changes[section];
        *bound = dp_max(*bound, load - paddings[section]);
    }
    free(changes);
    free(paddings);
    return DEVPOOL_OK;
}

/* An item that meets all the others can be moved to the bottom of any plan, if what it lifts stays
 * aligned and the top loses no padding. Such items come first. Places them and takes them out. */
static bool peel(dp_part *part, uint32_t first, uint32_t end)
{
    uint32_t placed = 0;
    for (uint32_t i = 0; i < part->count && !part->aligned; i++) {
        dp_item item = part->items[i];
        if (item.first != first || item.end != end)
            break;
        if (item.padding)
            continue;
        item.offset = part->base;
        part->base += item.size;
        part->items[i] = part->items[placed];
        part->items[placed++] = item;
    }
    part->items += placed;
    part->count -= placed;
    uint32_t shuffled = 0;
    while (shuffled < part->count && part->items[shuffled].first == first &&
           part->items[shuffled].end == end)
        shuffled++;
    if (placed)
        qsort(part->items, shuffled, sizeof *part->items, by_first_section);
    return placed;
}

/* Cuts wherever no item crosses from one section to the next. */
static void split(dp_problem *problem, dp_part rest, unsigned depth)
{
    while (rest.count) {
        dp_part part = rest;
        uint32_t first = rest.items[0].first, end = first + 1;
        for (part.count = 0; part.count < rest.count && rest.items[part.count].first < end;
             part.count++)
            end = (uint32_t)dp_max(end, rest.items[part.count].end);
        rest.items += part.count;
        rest.count -= part.count;
        if (depth < MAX_SPLIT_DEPTH && peel(&part, first, end)) {
            split(problem, part, depth + 1);
            continue;
        }
        for (dp_item *item = part.items; item < part.items + part.count; item++) {
            item->first -= first;
            item->end -= first;
        }
        part.sections = end - first;
        part.height = SIZE_MAX;
        problem->parts[problem->part_count++] = part;
    }
}

devpool_status dp_problem_create(const devpool_plan_buffer *buffers, size_t count,
                                 dp_problem *problem)
{
    *problem = (dp_problem){0};
    DP_TRY(validate(buffers, count));
    problem->items = calloc(count + 1, sizeof *problem->items);
    problem->parts = calloc(count + 1, sizeof *problem->parts);
    if (!problem->items || !problem->parts)
        return dp_fail_metadata();
    dp_part all = {.items = problem->items};
    for (uint32_t i = 0; i < count; i++)
        if (buffers[i].size && buffers[i].lower < buffers[i].upper)
            all.items[all.count++] = (dp_item){
                .size = buffers[i].size,
                .alignment = dp_max(buffers[i].alignment, 1),
                .duration = (float)((uint64_t)buffers[i].upper - (uint64_t)buffers[i].lower),
                .buffer = i};
    problem->count = all.count;
    if (!all.count)
        return DEVPOOL_OK;
    pad_sizes(&all);
    DP_TRY(find_sections(&all, buffers));
    DP_TRY(find_lower_bound(&all, &problem->lower_bound));
    qsort(all.items, all.count, sizeof *all.items, by_first_section);
    split(problem, all, 0);
    return DEVPOOL_OK;
}

void dp_problem_destroy(dp_problem *problem)
{
    free(problem->parts);
    free(problem->items);
}

void dp_part_offer(dp_part *part, const size_t *offsets)
{
    size_t height = 0;
    for (size_t i = 0; i < part->count; i++)
        height = dp_max(height, offsets[i] + part->items[i].size - part->items[i].padding);
    if (height >= part->height)
        return;
    part->height = height;
    for (size_t i = 0; i < part->count; i++)
        part->items[i].offset = offsets[i];
}
