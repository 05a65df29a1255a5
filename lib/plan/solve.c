/* The planner's entry point, and the choice of the capacities to search within. */
#include "core/lock.h"
#include "plan/heuristic.h"
#include "plan/search.h"
#include <stdlib.h>
#include <string.h>

/* Searches in one round that may run out of steps, between the two at its ends. */
#define MISSES_PER_ROUND 3

typedef struct solver {
    dp_problem problem;
    dp_search_clock clock;
    bool stopped;
} solver;

static size_t top_of(const dp_part *part)
{
    return part->base + part->height;
}

static size_t height_of(const dp_problem *problem)
{
    /* The items in no part are all beneath the lower bound. */
    size_t height = problem->lower_bound;
    for (size_t i = 0; i < problem->part_count; i++)
        height = dp_max(height, top_of(&problem->parts[i]));
    return height;
}

/* The lowest height above `height` at which some item of the part can end. */
static size_t next_height(const dp_part *part, size_t height)
{
    size_t next = SIZE_MAX;
    for (const dp_item *item = part->items; item < part->items + part->count; item++)
        next = dp_min(next, dp_align(height + 1 + item->padding, part->unit) - item->padding);
    return next;
}

static devpool_status try_within(solver *s, dp_part *part, size_t capacity, uint64_t runs,
                                 dp_answer *answer)
{
    DP_TRY(dp_search_part(part, capacity - part->base, runs, &s->clock, answer));
    if (*answer == DP_NO_PLAN)
        s->problem.lower_bound = next_height(part, capacity);
    s->stopped = *answer == DP_OUT_OF_TIME;
    return DEVPOOL_OK;
}

static devpool_status fit_within(solver *s, size_t capacity)
{
    dp_problem *problem = &s->problem;
    dp_answer answer;
    for (size_t i = 0; i < problem->part_count && problem->lower_bound <= capacity && !s->stopped;
         i++)
        if (top_of(&problem->parts[i]) > capacity)
            DP_TRY(try_within(s, &problem->parts[i], capacity, UINT64_MAX, &answer));
    return DEVPOOL_OK;
}

/* One round on one part. It tries `goal`, which is often reached and is easy for being tight; then
 * halves the range; and ends just under the best plan, where a failure is the proof. */
static devpool_status lower_part(solver *s, dp_part *part, size_t goal, uint64_t runs)
{
    size_t from = goal, capacity = goal;
    for (unsigned misses = 0; !s->stopped && from < top_of(part);) {
        dp_answer answer;
        DP_TRY(try_within(s, part, capacity, runs, &answer));
        bool was_halving = capacity != goal;
        if (answer != DP_FOUND)
            from = next_height(part, capacity);
        misses += answer == DP_OUT_OF_STEPS && was_halving;
        bool prove = misses >= MISSES_PER_ROUND || (answer == DP_NO_PLAN && was_halving);
        capacity = prove ? top_of(part) - 1 : from + dp_excess(top_of(part) - 1, from) / 2;
    }
    return DEVPOOL_OK;
}

static int highest_first(const void *left, const void *right)
{
    const dp_part *a = left, *b = right;
    if (top_of(a) != top_of(b))
        return top_of(a) > top_of(b) ? -1 : 1;
    return a->items < b->items ? -1 : 1;
}

/* Each round may take twice as long as the last, so the plan improves whenever time is to end. */
static devpool_status minimise(solver *s)
{
    dp_problem *problem = &s->problem;
    for (uint64_t runs = 2; !s->stopped && height_of(problem) > problem->lower_bound; runs *= 2) {
        qsort(problem->parts, problem->part_count, sizeof *problem->parts, highest_first);
        size_t reached = 0;
        for (dp_part *part = problem->parts; part < problem->parts + problem->part_count; part++) {
            DP_TRY(lower_part(s, part, dp_max(reached, problem->lower_bound), runs));
            reached = dp_max(reached, top_of(part));
        }
    }
    return DEVPOOL_OK;
}

static devpool_plan_outcome outcome_of(const devpool_plan_result *result, size_t capacity)
{
    if (capacity && result->lower_bound > capacity)
        return DEVPOOL_PLAN_IMPOSSIBLE;
    if (result->height == result->lower_bound)
        return DEVPOOL_PLAN_OPTIMAL;
    return result->height <= capacity ? DEVPOOL_PLAN_FITS : DEVPOOL_PLAN_TIMED_OUT;
}

static devpool_status solve(solver *s, const devpool_plan_options *options,
                            devpool_plan_result *result)
{
    dp_problem *problem = &s->problem;
    DP_TRY(dp_plan_greedily(problem, dp_max(problem->lower_bound, options->capacity)));
    result->heuristic_height = height_of(problem);
    if (options->time_limit_ms) {
        uint64_t now = dp_now_us();
        s->clock.deadline_us = now + dp_min(options->time_limit_ms, ~now / 1000) * 1000;
        DP_TRY(options->capacity ? fit_within(s, options->capacity) : minimise(s));
    }
    result->height = height_of(problem);
    result->lower_bound = problem->lower_bound;
    result->search_steps = s->clock.steps;
    result->outcome = outcome_of(result, options->capacity);
    return DEVPOOL_OK;
}

static void write_offsets(dp_problem *problem, size_t count, size_t *offsets)
{
    for (const dp_part *part = problem->parts; part < problem->parts + problem->part_count; part++)
        for (size_t i = 0; i < part->count; i++)
            part->items[i].offset += part->base;
    for (size_t i = 0; i < count; i++)
        offsets[i] = 0;
    for (size_t i = 0; i < problem->count; i++)
        offsets[problem->items[i].buffer] = problem->items[i].offset;
}

devpool_status devpool_plan_solve(const devpool_plan_buffer *buffers, size_t count,
                                  const devpool_plan_options *options, size_t *offsets,
                                  devpool_plan_result *result)
{
    if (count && (!buffers || !offsets))
        return dp_fail_null(buffers ? "offsets" : "buffers");
    if (!result)
        return dp_fail_null("result");
    devpool_plan_options wanted = {0};
    if (options)
        DP_TRY(dp_struct_read(&wanted, sizeof wanted, options, "devpool_plan_options"));

    solver s = {0};
    devpool_plan_result found = {0};
    devpool_status status = dp_problem_create(buffers, count, &s.problem);
    if (status == DEVPOOL_OK)
        status = solve(&s, &wanted, &found);
    if (status == DEVPOOL_OK)
        status = dp_struct_write(result, &found, sizeof found, "devpool_plan_result");
    if (status == DEVPOOL_OK && count)
        write_offsets(&s.problem, count, offsets);
    dp_problem_destroy(&s.problem);
    return status;
}
