/* A planning problem in the form that the heuristic and the search work on.
 *
 * Time is cut into sections, one for each largest set of buffers that are alive together, so two
 * buffers meet exactly if they share a section. The problem is then cut into parts that can be
 * planned apart. */
#ifndef DP_PLAN_PROBLEM_H
#define DP_PLAN_PROBLEM_H

#include "core/error.h"
#include "core/size.h"
#include <devpool/plan.h>

/* A buffer that takes room. */
typedef struct dp_item {
    uint32_t first, end; /* its sections, without `end` */
    size_t size;         /* rounded up to the divisor that all alignments share */
    size_t padding;      /* what that added: it may stick out of the plan's top */
    size_t alignment;    /* 1 if any sum of sizes meets it */
    size_t offset;       /* in the best plan so far, from its part's base */
    float duration;
    uint32_t buffer; /* the caller's index */
} dp_item;

/* Items in order of their first section, which counts from 0. Equal items are neighbours. */
typedef struct dp_part {
    dp_item *items;
    uint32_t count, sections;
    size_t base;   /* all below belongs to buffers that outlast the whole part */
    size_t height; /* of the best plan so far, from the base */
    size_t unit;   /* divides every size, and every offset worth trying */
    bool aligned;  /* some alignment matters */
} dp_part;

typedef struct dp_problem {
    dp_item *items; /* those in no part have their final offsets */
    size_t count;
    dp_part *parts;
    size_t part_count;
    size_t lower_bound;
} dp_problem;

/* Destroy it after a failure too. Errors: INVALID, OUT_OF_MEMORY. */
devpool_status dp_problem_create(const devpool_plan_buffer *buffers, size_t count,
                                 dp_problem *problem);
void dp_problem_destroy(dp_problem *problem);

/* For each section, the most padding of any item in it. The caller frees it. NULL if no memory. */
size_t *dp_part_paddings(const dp_part *part);

/* Keeps `offsets` as the part's plan if it is the lowest so far. */
void dp_part_offer(dp_part *part, const size_t *offsets);

static inline size_t dp_align(size_t offset, size_t alignment)
{
    return alignment == 1 ? offset : (offset + alignment - 1) / alignment * alignment;
}

static inline bool dp_items_meet(const dp_item *a, const dp_item *b)
{
    return a->first < b->end && b->first < a->end;
}

/* Whether either could take the other's place in any plan. */
static inline bool dp_items_equal(const dp_item *a, const dp_item *b)
{
    return a->first == b->first && a->end == b->end && a->size == b->size &&
           a->padding == b->padding && a->alignment == b->alignment;
}

#endif
