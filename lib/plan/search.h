/* The exact search: is there a plan of one part within one capacity?
 *
 * Every item has a low, under which its offset cannot be. A step places one of the lowest items at
 * its low, which raises the lows of the items that it meets.
 *
 * A dead end comes with a conflict: a few items, each with a bound that its low meets, that cannot
 * be planned even by themselves. Going back, the search passes over every step that has no part in
 * the conflict. At a placement that has, it keeps the conflict as a nogood, and gives the item a
 * nogood of its own: one of the conflict's items that this item raised must lie beneath it. So it
 * lifts the item's low, and goes on. No plan is lost that way. The search starts afresh now and
 * then, with the nogoods and another order of items. */
#ifndef DP_PLAN_SEARCH_H
#define DP_PLAN_SEARCH_H

#include "plan/nogoods.h"
#include "plan/problem.h"

typedef enum dp_answer {
    DP_FOUND, /* the part has the plan */
    DP_NO_PLAN,
    DP_OUT_OF_STEPS,
    DP_OUT_OF_TIME /* or of the memory that a search may take */
} dp_answer;

/* What all the searches of one call share. */
typedef struct dp_search_clock {
    uint64_t deadline_us;
    uint64_t steps;
    uint64_t restarts; /* seeds the next order of items */
} dp_search_clock;

/* `capacity` is from the part's base, and no less than its lower bound. The search gives up after
 * `runs` times the length of its shortest run. Errors: OUT_OF_MEMORY. */
devpool_status dp_search_part(dp_part *part, size_t capacity, uint64_t runs, dp_search_clock *clock,
                              dp_answer *answer);

/* The rest is shared by the search's own files. */

#define DP_NO_ITEM UINT32_MAX
#define DP_NO_BOUND SIZE_MAX

/* A growing array of bounds. */
typedef struct dp_bounds {
    dp_bound *at;
    size_t count, capacity;
} dp_bounds;

/* An item's own nogood, which justifies lifting it. If the item is at `least` or above and the
 * `given` bounds hold, one of the `unders` is beneath it. Both lists are in the search's
 * `own_bounds`, the unders first. */
typedef struct dp_own_nogood {
    size_t least;
    uint32_t start, unders, given;
} dp_own_nogood;

typedef struct dp_step {
    uint32_t item;
    bool places;         /* or else it lifts */
    uint32_t trail;      /* its length before the step */
    uint32_t own_bounds; /* the length of `own_bounds` before it */
    dp_own_nogood replaced;
} dp_step;

typedef struct dp_plan_search {
    const dp_item *items;
    uint32_t count, sections;
    bool aligned;
    size_t roof;   /* the lowest of the ceilings */
    uint64_t work; /* since the clock was last read */

    /* For each item. */
    size_t *lows; /* the offset, once it is placed */
    size_t *ceilings;
    bool *placed;
    bool *repeats; /* it equals the item before it, and must lie above that one */
    dp_own_nogood *own_nogoods;

    /* For each section. */
    size_t *roofs;    /* the highest ceiling of its items */
    size_t *loads;    /* scratch */
    uint64_t *orders; /* which order of items it goes by */
    double *blame, next_blame;
    uint32_t last_blamed;

    dp_step *path;
    size_t depth, path_capacity;
    dp_bounds trail; /* lows as they were */
    dp_bounds own_bounds;
    dp_nogoods nogoods;

    /* The conflict. */
    uint32_t *members, member_count;
    size_t *needs; /* for each item its bound, or DP_NO_BOUND */
    bool is_known; /* it is a stored nogood */

    /* Scratch, with room for every item. */
    struct dp_keyed *sorted;
    uint32_t *group;
    bool *seen;
} dp_plan_search;

/* Adds a bound to the conflict. */
static inline void dp_conflict_add(dp_plan_search *s, uint32_t item, size_t least)
{
    if (s->needs[item] == DP_NO_BOUND)
        s->members[s->member_count++] = item;
    else if (s->needs[item] >= least)
        return;
    s->needs[item] = least;
}

/* Looks for a dead end, now that the items on the trail from `mark` on have risen to `level` or, by
 * their alignment, past it. True if it has set the conflict. */
bool dp_find_conflict(dp_plan_search *s, size_t mark, size_t level);

/* The conflict followed from placing `item`, which has been undone. False if the conflict, perhaps
 * changed, still holds. True if the item has a new nogood of its own. `own_bounds` must have room
 * for two bounds for each member. */
bool dp_learn(dp_plan_search *s, uint32_t item);

/* Whether the item's own nogood still says that it cannot be placed at its low. */
bool dp_own_nogood_applies(const dp_plan_search *s, uint32_t item);

/* The low that the item's own nogood gives it. */
size_t dp_lifted_low(dp_plan_search *s, uint32_t item);

/* Lifting `item` has been undone. Puts its reasons in the place of its bound in the conflict. */
void dp_explain_lift(dp_plan_search *s, uint32_t item);

#endif
