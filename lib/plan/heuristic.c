#include "plan/heuristic.h"
#include <stdlib.h>
#include <string.h>

/* After a part's first plan, further tries share a fixed number of steps, or in a huge problem so
 * many for each item. Counting steps and not time keeps the result the same on every run. */
#define EFFORT_PER_ITEM 200
#define EFFORT_PER_PROBLEM 20000000
/* With less left, a try would be given up before its end. */
#define LEAST_EFFORT_PER_ITEM 120

typedef enum measure {
    SIZE,
    SECTIONS,
    DURATION,
    AREA,
    ALIGNMENT,
    EARLINESS,
    LATENESS
} measure;

/* Items go largest first by one measure, and then by the other. */
static const struct {
    dp_packer *pack;
    measure major, minor;
} tries[] = {
    {dp_pack_skyline, SECTIONS, SIZE},     {dp_pack_skyline, AREA, SIZE},
    {dp_pack_first_fit, SIZE, SECTIONS},   {dp_pack_skyline, EARLINESS, SECTIONS},
    {dp_pack_skyline, LATENESS, SECTIONS}, {dp_pack_first_fit, AREA, SIZE},
    {dp_pack_skyline, DURATION, SIZE},     {dp_pack_first_fit, ALIGNMENT, SIZE},
};

static uint64_t measure_of(const dp_item *item, measure what)
{
    double real = item->duration;
    uint64_t bits;
    switch (what) {
    case SIZE:
        return item->size;
    case SECTIONS:
        return item->end - item->first;
    case ALIGNMENT:
        return item->alignment;
    case EARLINESS:
        return UINT32_MAX - item->first;
    case LATENESS:
        return item->end;
    case AREA:
        real = (double)item->size * (item->end - item->first);
        break;
    case DURATION:
        break;
    }
    /* Positive numbers sort as their bits do. */
    memcpy(&bits, &real, sizeof bits);
    return bits >> 24;
}

static void sort_by(const dp_part *part, measure what, dp_keyed *order)
{
    for (size_t i = 0; i < part->count; i++)
        order[i].key = ~measure_of(&part->items[order[i].index], what);
    dp_sort_keyed(order, part->count);
}

static devpool_status plan_part(dp_part *part, size_t goal, dp_keyed *order, int64_t effort)
{
    for (size_t t = 0; t < sizeof tries / sizeof *tries; t++) {
        if (t && (part->base + part->height <= goal ||
                  effort < (int64_t)part->count * LEAST_EFFORT_PER_ITEM))
            break;
        if (tries[t].major == ALIGNMENT && !part->aligned)
            continue;
        for (uint32_t i = 0; i < part->count; i++)
            order[i].index = i;
        sort_by(part, tries[t].minor, order);
        sort_by(part, tries[t].major, order);
        int64_t unlimited = INT64_MAX;
        DP_TRY(tries[t].pack(part, order, t ? &effort : &unlimited));
    }
    return DEVPOOL_OK;
}

devpool_status dp_plan_greedily(dp_problem *problem, size_t goal)
{
    dp_keyed *order = calloc(2 * problem->count + 1, sizeof *order);
    devpool_status status = order ? DEVPOOL_OK : dp_fail_metadata();
    for (size_t i = 0; i < problem->part_count && status == DEVPOOL_OK; i++) {
        dp_part *part = &problem->parts[i];
        size_t effort = part->count * dp_max(EFFORT_PER_ITEM, EFFORT_PER_PROBLEM / problem->count);
        status = plan_part(part, goal, order, (int64_t)effort);
    }
    free(order);
    return status;
}
