#include "limit/groups.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

static const char *names[DP_MAX_OUTER_GROUPS + 3];
static char subgroup[DP_WHOLE_GROUP_NAME_MAX + 1];

static bool is_listed(const char *name, const char *const *list)
{
    while (*list && strcmp(*list, name) != 0)
        list++;
    return *list;
}

static void list_groups(void)
{
    const char *own[3] = {dp_option_get(DP_OPTION_GROUP)->word}, **next = names;
    const char *inner = dp_option_get(DP_OPTION_SUBGROUP)->word;
    const dp_outer_group *outer;
    if (own[0] && inner) {
        snprintf(subgroup, sizeof subgroup, "%s.%s", inner, own[0]);
        own[1] = subgroup;
    }
    for (size_t i = 0; (outer = dp_outer_group_at(i)); i++)
        if (!is_listed(outer->name, names) && !is_listed(outer->name, own))
            *next++ = outer->name;
    next[0] = own[0];
    next[1] = own[1];
}

const char *const *dp_groups(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, list_groups);
    return names;
}

bool dp_is_subgroup(const char *group)
{
    return group == subgroup;
}

const char *dp_main_group(void)
{
    const char *last = NULL;
    for (const char *const *group = dp_groups(); *group && !dp_is_subgroup(*group); group++)
        last = *group;
    return last;
}

static void lower(dp_named_limit *limit, size_t bytes, const char *origin)
{
    if (!limit->bytes || (bytes && bytes < limit->bytes))
        *limit = (dp_named_limit){bytes, origin};
}

static const dp_option *own_option(const char *group, int scope)
{
    if (dp_is_subgroup(group))
        return scope <= DP_EACH_GPU ? dp_option_get(DP_OPTION_SUBGROUP_GPU_LIMIT) : NULL;
    if (group != dp_option_get(DP_OPTION_GROUP)->word)
        return NULL;
    const dp_option *numbered = dp_option_numbered(DP_OPTION_GROUP_ONE_GPU_LIMIT, scope);
    return numbered
               ? numbered
               : dp_option_get(dp_shared_scope_option(scope < DP_EACH_GPU ? DP_EACH_GPU : scope));
}

dp_named_limit dp_group_limit(const char *group, int scope, size_t total)
{
    dp_named_limit limit = {0};
    const dp_option *option = own_option(group, scope);
    const dp_outer_group *outer;
    if (option)
        lower(&limit, dp_size_resolve(option->size, total), option->source);
    for (size_t i = 0; (outer = dp_outer_group_at(i)); i++) {
        int given = scope < DP_EACH_GPU && !outer->is_given[scope] ? DP_EACH_GPU : scope;
        if (outer->is_given[given] && !strcmp(outer->name, group))
            lower(&limit, dp_size_resolve(outer->limits[given], total),
                  dp_option_get(DP_OPTION_OUTER_GROUPS)->name);
    }
    return limit;
}
