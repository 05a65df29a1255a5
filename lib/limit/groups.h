/* The groups that this process belongs to, and the limits that it names for them. */
#ifndef DP_LIMIT_GROUPS_H
#define DP_LIMIT_GROUPS_H

#include "core/outer.h"

/* Outermost first, and then NULL: the outer groups, DEVPOOL_GROUP, and its subgroup, which is
 * called SUBGROUP.GROUP. Each name comes once, so the pointers can be compared. */
const char *const *dp_groups(void);

bool dp_is_subgroup(const char *group);

/* DEVPOOL_GROUP, or else the innermost outer group, or NULL. */
const char *dp_main_group(void);

typedef struct dp_named_limit {
    size_t bytes;       /* 0 for none */
    const char *origin; /* the variable, or NULL */
} dp_named_limit;

/* The lowest limit that the process names for one of its groups on a scope of core/outer.h. A
 * percentage is of `total`. */
dp_named_limit dp_group_limit(const char *group, int scope, size_t total);

#endif
