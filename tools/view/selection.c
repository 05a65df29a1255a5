#include "view/selection.h"
#include "service/census.h"
#include <inttypes.h>
#include <string.h>
#include <strings.h>

const char *const sort_key_names[] = {"memory", "user", "group", "device", "age", "pid"};

/* A process numbers only the GPUs that it sees, so rows go by NVML's number where there is one. */
static json_t *device_name(const json_t *report, const char *uuid, const char *own_name)
{
    EACH_AT (gpu, report, "gpus")
        if (*uuid && strcmp(text_at(gpu, "uuid"), uuid) == 0)
            return json_sprintf("%" PRIu64, count_at(gpu, "index"));
    return json_text(own_name);
}

static const char *without_gpu(const char *name)
{
    bool is_gpu = strncasecmp(name, "gpu:", 4) == 0 || strncasecmp(name, "cuda:", 5) == 0;
    return is_gpu ? strchr(name, ':') + 1 : name;
}

static bool is_selected_device(const selection *s, const json_t *report, const char *uuid,
                               const char *own_name)
{
    const char *wanted = s->only[ONLY_DEVICE];
    if (!*wanted || (strchr(wanted, '-') && strncasecmp(uuid, wanted, strlen(wanted)) == 0))
        return true;
    json_t *name = device_name(report, uuid, own_name);
    bool same = strcasecmp(without_gpu(json_string_value(name)), without_gpu(wanted)) == 0;
    json_decref(name);
    return same;
}

/* Keeps those of `owner`'s `list` that are on the selected device. */
static void keep_device(const selection *s, const json_t *report, json_t *owner, const char *list,
                        const char *name_key)
{
    json_t *items = json_object_get(owner, list);
    for (size_t i = json_array_size(items); i--;) {
        const json_t *item = json_array_get(items, i);
        const char *name = text_at(item, name_key);
        if (!is_selected_device(s, report, strchr(name, '-') ? name : text_at(item, "uuid"), name))
            json_array_remove(items, i);
    }
}

static bool is_selected_process(const selection *s, const json_t *process)
{
    const char *user = s->only[ONLY_USER], *group = s->only[ONLY_GROUP];
    char uid[24] = "";
    if (json_is_integer(json_object_get(process, "uid")))
        snprintf(uid, sizeof uid, "%" PRIu64, count_at(process, "uid"));
    return (!*user || strcmp(text_at(process, "user"), user) == 0 || strcmp(uid, user) == 0) &&
           (!*group || census_is_member(process, group));
}

/* `rows` has one process's, by the name of their device. */
static json_t *row_for(json_t *rows, json_t *process, json_t *device)
{
    const char *name = json_string_value(device);
    if (!json_object_get(rows, name))
        json_put(rows, name, json_pack("{sOsO}", "process", process, "device", device));
    json_t *row = json_object_get(rows, name);
    json_decref(device);
    return row;
}

static void add_pools(json_t *rows, const json_t *report, json_t *process, bool on_gpus)
{
    EACH_AT (pool, process, "pools") {
        const char *uuid = text_at(pool, "uuid");
        if ((*uuid != '\0') != on_gpus)
            continue;
        json_t *row = row_for(rows, process, device_name(report, uuid, text_at(pool, "device")));
        json_add(row, "held_bytes", count_at(pool, "reserved_bytes"));
        json_add(row, "live_bytes", count_at(pool, "live_bytes"));
        json_put(row, "limit_bytes", json_count(count_at(pool, "limit_bytes")));
    }
}

/* The driver's figure for a process is the best, since it has all that devpool does not count. */
static json_t *rows_of(const selection *s, const json_t *report, json_t *process)
{
    json_t *rows = json_object();
    add_pools(rows, report, process, true);
    EACH_AT (scope, process, "scopes") {
        const char *uuid = text_at(scope, "uuid");
        if (!*uuid || !count_at(scope, "held_bytes"))
            continue;
        json_t *row = row_for(rows, process, device_name(report, uuid, text_at(scope, "scope")));
        json_put(row, "held_bytes", json_count(count_at(scope, "held_bytes")));
        if (!json_object_get(row, "limit_bytes"))
            json_put(row, "limit_bytes", json_count(count_at(scope, "limit_bytes")));
    }
    EACH_AT (use, process, "gpus") {
        json_t *row = row_for(rows, process, json_sprintf("%" PRIu64, count_at(use, "index")));
        if (json_is_integer(json_object_get(use, "used_bytes")))
            json_object_set(row, "used_bytes", json_object_get(use, "used_bytes"));
    }
    if (!json_object_size(rows))
        add_pools(rows, report, process, false);
    if (!json_object_size(rows) && !*s->only[ONLY_DEVICE])
        row_for(rows, process, json_string(""));
    return rows;
}

static void add_rows(const selection *s, const json_t *report, json_t *process, json_t *all)
{
    const char *device;
    json_t *row;
    keep_device(s, report, process, "pools", "device");
    keep_device(s, report, process, "scopes", "scope");
    keep_device(s, report, process, "gpus", "uuid");
    json_t *rows = rows_of(s, report, process);
    json_object_foreach (rows, device, row) {
        if (!json_object_get(row, "used_bytes"))
            json_object_set(row, "used_bytes", json_object_get(row, "held_bytes"));
        json_array_append(all, row);
    }
    json_decref(rows);
}

static int rising(uint64_t x, uint64_t y)
{
    return (x > y) - (x < y);
}

/* Rows that have no such name come last. */
static int by_name(const json_t *x, const json_t *y, const char *key)
{
    const char *a = text_at(x, key), *b = text_at(y, key);
    return *a && *b ? strverscmp(a, b) : !*a - !*b;
}

static int compare_by(sort_key key, const json_t *x, const json_t *y)
{
    const json_t *p = json_object_get(x, "process"), *q = json_object_get(y, "process");
    switch (key) {
    case BY_MEMORY:
        return rising(count_at(y, "used_bytes"), count_at(x, "used_bytes"));
    case BY_USER:
        return by_name(p, q, "user");
    case BY_GROUP:
        return by_name(p, q, "group");
    case BY_DEVICE:
        return by_name(x, y, "device");
    case BY_AGE:
        return rising(count_at(q, "running_ms"), count_at(p, "running_ms"));
    default:
        return rising(count_at(p, "pid"), count_at(q, "pid"));
    }
}

/* json_sort passes no state to its comparison. */
static const selection *sorting;

static int compare_rows(const void *a, const void *b)
{
    const sort_key keys[] = {sorting->sort, BY_MEMORY, BY_PID, BY_DEVICE};
    int order = 0;
    for (size_t i = 0; !order && i < sizeof keys / sizeof *keys; i++)
        order = compare_by(keys[i], *(json_t *const *)a, *(json_t *const *)b);
    return sorting->reversed ? -order : order;
}

static bool holds(const json_t *object, const char *list, const json_t *wanted)
{
    EACH_AT (item, object, list)
        if (item == wanted)
            return true;
    return false;
}

/* Leaves the processes that have a row, in the order of their first. */
static void follow_rows(json_t *report, const char *list)
{
    json_t *kept = json_pack("{s[]}", list);
    EACH_AT (row, report, "rows") {
        json_t *process = json_object_get(row, "process");
        if (holds(report, list, process) && !holds(kept, list, process))
            json_array_append(json_object_get(kept, list), process);
    }
    json_object_update(report, kept);
    json_decref(kept);
}

static bool is_selected_group(const selection *s, const json_t *report, const json_t *group)
{
    const char *name = text_at(group, "name");
    bool has_member = false;
    EACH_AT (process, report, "processes")
        has_member |= census_is_member(process, name);
    return (has_member || !*s->only[ONLY_USER]) &&
           (!*s->only[ONLY_GROUP] || strcmp(name, s->only[ONLY_GROUP]) == 0);
}

json_t *selection_apply(const selection *s, const json_t *report)
{
    static const char *const lists[] = {"processes", "other_processes"};
    json_t *shown = json_deep_copy(report), *rows = json_array();
    json_put(shown, "rows", rows);
    if (*s->only[ONLY_USER] || *s->only[ONLY_GROUP] || *s->only[ONLY_DEVICE])
        json_put(shown, "filtered", json_true());
    for (size_t i = 0; i < 2; i++)
        EACH_AT (process, shown, lists[i])
            if (is_selected_process(s, process))
                add_rows(s, report, process, rows);
    sorting = s;
    json_sort(rows, compare_rows);
    sorting = NULL;
    for (size_t i = 0; i < 2; i++)
        follow_rows(shown, lists[i]);
    keep_device(s, report, shown, "gpus", "uuid");
    keep_device(s, report, shown, "groups", "scope");
    json_t *groups = json_object_get(shown, "groups");
    for (size_t i = json_array_size(groups); i--;)
        if (!is_selected_group(s, shown, json_array_get(groups, i)))
            json_array_remove(groups, i);
    return shown;
}

void selection_advance(selection *s, filter which, const json_t *report)
{
    selection others = *s;
    *others.only[which] = '\0';
    json_t *shown = selection_apply(&others, report);
    const char *next = NULL;
    EACH_AT (row, shown, "rows") {
        const json_t *process = json_object_get(row, "process");
        const char *value = which == ONLY_DEVICE
                                ? text_at(row, "device")
                                : text_at(process, which == ONLY_USER ? "user" : "group");
        if (strverscmp(value, s->only[which]) > 0 && (!next || strverscmp(value, next) < 0))
            next = value;
    }
    snprintf(s->only[which], sizeof s->only[which], "%s", next ? next : "");
    json_decref(shown);
}
