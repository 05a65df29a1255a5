/* What `stats` and `top` share: their first flags, and their look at the whole machine. */
#ifndef TOOLS_VIEW_VIEW_H
#define TOOLS_VIEW_VIEW_H

#include "cli/command.h"
#include "view/selection.h"

/* The filters come first, by their own numbers. */
enum {
    VIEW_SORT = FILTER_COUNT,
    VIEW_REVERSE,
    VIEW_FLAG_COUNT
};

#define VIEW_FLAGS                                                                                 \
    [ONLY_USER] = {"user", "USER", "only this user's processes: a name or a uid", NULL},           \
    [ONLY_GROUP] = {"group", "NAME", "only the members of this devpool group", NULL},              \
    [ONLY_DEVICE] = {"device", "DEVICE", "only this one: a GPU's number or UUID, cpu, ...", NULL}, \
    [VIEW_SORT] = {"sort", "KEY", "by memory, user, group, device, age or pid", NULL},             \
    [VIEW_REVERSE] = {"reverse", NULL, "sort the other way round", NULL}

/* Changes what the flags name. Complains and returns false if one is bad. */
bool view_read_flags(const arguments *args, selection *s);

/* A census, with what NVML and /proc know. With a `target`, it has only that process. */
devpool_status view_take(const char *target, json_t **report);

#endif
