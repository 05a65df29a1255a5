#include "core/outer.h"

#include "core/text.h"
#include <stdio.h>
#include <string.h>

static dp_outer_group groups[DP_MAX_OUTER_GROUPS];
static size_t group_count;

dp_size_text dp_shared_scope_name(int scope)
{
    static const char *const names[] = {"gpu", "host", "pinned"};
    dp_size_text name;
    if (scope < DP_EACH_GPU)
        snprintf(name.text, sizeof name.text, "gpu%d", scope);
    else
        snprintf(name.text, sizeof name.text, "%s", names[scope - DP_EACH_GPU]);
    return name;
}

dp_option_id dp_shared_scope_option(int scope)
{
    static const dp_option_id ids[] = {DP_OPTION_GROUP_GPU_LIMIT, DP_OPTION_GROUP_HOST_LIMIT,
                                       DP_OPTION_GROUP_PINNED_LIMIT};
    return scope < DP_EACH_GPU ? DP_OPTION_GROUP_ONE_GPU_LIMIT : ids[scope - DP_EACH_GPU];
}

static const char *parse_limit(char *text, dp_outer_group *group)
{
    char name[16] = "";
    dp_text_clean(strsep(&text, "="), name, sizeof name);
    for (int scope = 0; text && scope < DP_SHARED_SCOPES; scope++) {
        if (!strcmp(name, dp_shared_scope_name(scope).text)) {
            group->is_given[scope] = true;
            return dp_size_parse(text, &group->limits[scope]);
        }
    }
    return "a limit is written gpu=SIZE, gpu<N>=SIZE, host=SIZE or pinned=SIZE";
}

static const char *parse_group(char *text, dp_outer_group *group)
{
    const char *problem = NULL;
    if (!dp_text_trim(strsep(&text, "/"), group->name, sizeof group->name) ||
        !dp_is_group_name(group->name, DP_WHOLE_GROUP_NAME_MAX))
        return "each group starts with a name of letters, digits and _-.:@+";
    while (text && !problem)
        problem = parse_limit(strsep(&text, "/"), group);
    return problem;
}

const char *dp_outer_groups_parse(const char *text)
{
    char copy[DP_OPTION_TEXT_MAX], *rest = copy;
    size_t count = 0;
    snprintf(copy, sizeof copy, "%s", text);
    while (rest) {
        char *one = strsep(&rest, ";");
        if (!one[strspn(one, " \t")])
            continue;
        if (count == DP_MAX_OUTER_GROUPS)
            return "it names more than 16 groups";
        const char *problem = parse_group(one, &groups[count++]);
        if (problem)
            return problem;
    }
    group_count = count;
    return NULL;
}

const dp_outer_group *dp_outer_group_at(size_t index)
{
    return dp_option_get(DP_OPTION_OUTER_GROUPS)->word && index < group_count ? &groups[index]
                                                                              : NULL;
}
