/* The heuristic: two greedy packers, each tried with several orders of the items. */
#ifndef DP_PLAN_HEURISTIC_H
#define DP_PLAN_HEURISTIC_H

#include "plan/problem.h"
#include "plan/sort.h"

/* Gives every part a plan. It stops improving a part whose top is at `goal` or below. */
devpool_status dp_plan_greedily(dp_problem *problem, size_t goal);

/* The packers take the items as `order` lists them, and offer their plan to the part. They take the
 * steps that they make from `*effort`, and give up when it is gone or they cannot win. */
typedef devpool_status dp_packer(dp_part *part, const dp_keyed *order, int64_t *effort);

/* Fills the lowest stretch of the skyline with the first item that fits inside it. */
dp_packer dp_pack_skyline;

/* Gives each item in turn the lowest offset that is free for all its life. */
dp_packer dp_pack_first_fit;

#endif
