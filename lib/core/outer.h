/* DEVPOOL_OUTER_GROUPS: the groups that a process stays in whatever DEVPOOL_GROUP says, written as
 * "alice/gpu=10G/gpu1=5G/host=64G;job-7/gpu=50%". */
#ifndef DP_CORE_OUTER_H
#define DP_CORE_OUTER_H

#include "core/options.h"

#define DP_MAX_OUTER_GROUPS 16

/* The scopes that a group can limit. A card's number stands for that card. */
enum {
    DP_EACH_GPU = DP_MAX_GPUS,
    DP_SHARED_HOST,
    DP_SHARED_PINNED,
    DP_SHARED_SCOPES
};

typedef struct dp_outer_group {
    char name[DP_WHOLE_GROUP_NAME_MAX + 1];
    bool is_given[DP_SHARED_SCOPES];
    dp_size limits[DP_SHARED_SCOPES];
} dp_outer_group;

/* Returns NULL, or what is wrong; there are then no outer groups. Only for the table of options. */
const char *dp_outer_groups_parse(const char *text);

/* Outermost first, and NULL past the last. A name may come twice. */
const dp_outer_group *dp_outer_group_at(size_t index);

/* "gpu", "gpu3", "host" or "pinned". */
dp_size_text dp_shared_scope_name(int scope);

/* The option that holds DEVPOOL_GROUP's limit on a scope. */
dp_option_id dp_shared_scope_option(int scope);

#endif
