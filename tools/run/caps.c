/* The groups and limits of `devpool run`. A group or subgroup that the flags replace moves to
 * DEVPOOL_OUTER_GROUPS with its limits, so no flag lifts a cap that the command inherited.
 *
 * The library reads its options only once, after these changes. So this reads the variables. */
#include "core/error.h"
#include "core/foreign.h"
#include "core/outer.h"
#include "core/shared_file.h"
#include "core/text.h"
#include "run/environment.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OUTER "DEVPOOL_OUTER_GROUPS"

typedef struct value {
    char text[DP_OPTION_TEXT_MAX]; /* empty if it is not given */
    char source[48];
} value;

/* An option's value from its own variable, or else from another program's. */
static value inherited(const char *name, dp_option_id id, int gpu)
{
    value v = {"", ""};
    dp_setting given = {.text = getenv(name)};
    snprintf(given.source, sizeof given.source, "%s", name);
    if ((given.text && (*given.text || id != DP_OPTION_GROUP)) ||
        dp_foreign_setting(id, gpu, &given)) {
        snprintf(v.source, sizeof v.source, "%s", given.source);
        if (!dp_text_trim(given.text, v.text, sizeof v.text))
            memcpy(v.text, given.text, sizeof v.text - 1);
    }
    return v;
}

static value inherited_name(const char *name, dp_option_id id)
{
    value v = inherited(name, id, -1);
    return strcmp(v.text, "none") ? v : (value){"", ""};
}

static devpool_status append_outer(const char *before, const char *item)
{
    char list[2 * DP_OPTION_TEXT_MAX];
    value old = inherited_name(OUTER, DP_OPTION_OUTER_GROUPS);
    if (snprintf(list, sizeof list, "%s%s%s", old.text, *old.text ? before : "", item) >=
        DP_OPTION_TEXT_MAX)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the inherited groups do not fit in " OUTER);
    return set_variable(OUTER, list);
}

static devpool_status append_limit(value limit, int scope)
{
    char before[32];
    dp_size size;
    const char *problem = dp_size_parse(limit.text, &size);
    if (problem)
        return dp_fail(DEVPOOL_ERROR_CONFIG, "%s=\"%.64s\" cannot be read: %s", limit.source,
                       limit.text, problem);
    snprintf(before, sizeof before, "/%s=", dp_shared_scope_name(scope).text);
    return *limit.source ? append_outer(before, *limit.text ? limit.text : "none") : DEVPOOL_OK;
}

static dp_size_text variable_part(int scope)
{
    dp_size_text part = dp_shared_scope_name(scope);
    for (char *c = part.text; *c; c++)
        *c = (char)(*c >= 'a' ? *c - 'a' + 'A' : *c);
    return part;
}

static void unset_group_limits(int end)
{
    char name[64];
    for (int scope = 0; scope < end; scope++) {
        snprintf(name, sizeof name, "DEVPOOL_GROUP_%s_LIMIT", variable_part(scope).text);
        unsetenv(name);
    }
}

static devpool_status move_group_out(value group)
{
    char name[64];
    const char *problem = dp_group_name_problem(group.text);
    if (problem)
        return dp_fail(DEVPOOL_ERROR_CONFIG, "DEVPOOL_GROUP=\"%.64s\" cannot be read: %s",
                       group.text, problem);
    DP_TRY(append_outer(";", group.text));
    for (int scope = 0; scope < DP_SHARED_SCOPES; scope++) {
        snprintf(name, sizeof name, "DEVPOOL_GROUP_%s_LIMIT", variable_part(scope).text);
        int gpu = scope < DP_EACH_GPU ? scope : -1;
        DP_TRY(append_limit(inherited(name, dp_shared_scope_option(scope), gpu), scope));
    }
    /* HAMi's variables also ask for the context to be charged, until a limit of ours is set. */
    value charge = inherited("DEVPOOL_CONTEXT_CHARGE", DP_OPTION_CONTEXT_CHARGE, -1);
    if (*charge.text)
        DP_TRY(set_variable("DEVPOOL_CONTEXT_CHARGE", charge.text));
    unset_group_limits(DP_SHARED_SCOPES);
    return set_variable("DEVPOOL_GROUP_GPU_LIMIT", "none");
}

static devpool_status move_subgroup_out(value group)
{
    char name[2 * DP_OPTION_TEXT_MAX];
    value subgroup = inherited_name("DEVPOOL_SUBGROUP", DP_OPTION_SUBGROUP);
    if (!*subgroup.text)
        return DEVPOOL_OK;
    snprintf(name, sizeof name, "%s.%s", subgroup.text, group.text);
    DP_TRY(append_outer(";", name));
    DP_TRY(append_limit(inherited("DEVPOOL_SUBGROUP_GPU_LIMIT", DP_OPTION_SUBGROUP_GPU_LIMIT, -1),
                        DP_EACH_GPU));
    unsetenv("DEVPOOL_SUBGROUP");
    unsetenv("DEVPOOL_SUBGROUP_GPU_LIMIT");
    return DEVPOOL_OK;
}

/* `limit` may be NULL. */
static devpool_status enter_group(const char *name, const char *limit)
{
    value old = inherited_name("DEVPOOL_GROUP", DP_OPTION_GROUP);
    bool leaves = *old.text && strcmp(old.text, name) != 0;
    if (leaves || (*old.text && limit))
        DP_TRY(move_group_out(old));
    if (leaves)
        DP_TRY(move_subgroup_out(old));
    DP_TRY(set_variable("DEVPOOL_GROUP", name));
    if (!limit)
        return DEVPOOL_OK;
    unset_group_limits(DP_EACH_GPU);
    return set_variable("DEVPOOL_GROUP_GPU_LIMIT", limit);
}

/* A limit for the program and its children is a group's: a new one, or a new subgroup of the group
 * that they are in. */
static devpool_status cap_job(const char *limit)
{
    char own[DP_SUBGROUP_NAME_MAX + 1];
    value group = inherited_name("DEVPOOL_GROUP", DP_OPTION_GROUP);
    snprintf(own, sizeof own, "run-%d-%08" PRIx32, (int)getpid(), (uint32_t)dp_random());
    if (!*group.text)
        return enter_group(own, limit);
    DP_TRY(move_subgroup_out(group));
    DP_TRY(set_variable("DEVPOOL_SUBGROUP", own));
    return set_variable("DEVPOOL_SUBGROUP_GPU_LIMIT", limit);
}

void leave_groups(void)
{
    unset_group_limits(DP_SHARED_SCOPES);
    unsetenv(OUTER);
    unsetenv("DEVPOOL_GROUP");
    unsetenv("DEVPOOL_SUBGROUP");
    unsetenv("DEVPOOL_SUBGROUP_GPU_LIMIT");
    setenv("DEVPOOL_GROUP_GPU_LIMIT", "", 1); /* HAMi's variables count only while it is unset */
}

devpool_status set_group_and_limits(const char *group, const char *limit, const char *job_limit)
{
    if (group)
        DP_TRY(enter_group(group, limit));
    else if (limit)
        DP_TRY(cap_job(limit));
    return job_limit ? cap_job(job_limit) : DEVPOOL_OK;
}
