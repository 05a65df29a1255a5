#include "service/census.h"
#include "cli/message.h"
#include "core/lock.h"
#include "core/options.h"
#include "limit/ledger.h"
#include "observe/publish.h"
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE_US 500000

/* A live view would otherwise repeat it without end. */
static void warn_once(const char *name, const char *problem)
{
    static json_t *told;
    told = told ? told : json_object();
    if (!json_object_get(told, name))
        message("warning: %s is left out: %s", name, problem);
    json_object_set_new_nocheck(told, name, json_true());
}

/* Other users' private files, and files that have just gone, are left out in silence. */
static bool open_living(const char *name, dp_shared_file *file)
{
    if (dp_shared_file_open(name, file) != DEVPOOL_OK) {
        if (errno != ENOENT && errno != EACCES)
            warn_once(name, devpool_last_error());
        return false;
    }
    uint32_t version = dp_shared_file_version(file);
    if (!dp_shared_file_remove_if_unused(file, name)) {
        if (!version || version == DP_SHARED_FILE_VERSION)
            return true;
        warn_once(name, "it is from another version of devpool");
    }
    dp_shared_file_close(file);
    return false;
}

static json_t *text_up_to_dot(const char *text)
{
    char part[DP_SHARED_FILE_NAME_MAX];
    snprintf(part, sizeof part, "%.*s", (int)strcspn(text, "."), text);
    return json_text(part);
}

static json_t *owner_in(const char *name)
{
    return text_up_to_dot(name + strcspn(name, ".") + 1);
}

static void add_process(const char *name, void *processes)
{
    const char *id = dp_shared_file_rest(name, DP_PROCESS_KIND);
    dp_shared_file file;
    dp_found_lock lock;
    if (!id || !open_living(name, &file))
        return;
    if (dp_shared_file_find_lock(&file, 0, 1, &lock) && lock.length == 1) {
        const struct passwd *user = getpwuid(file.owner);
        json_t *process = json_object();
        json_put(process, "file", json_text(name));
        json_put(process, "id", json_text(id));
        json_put(process, "pid", json_count(lock.pid ? (uint64_t)lock.pid : strtoul(id, NULL, 10)));
        json_put(process, "other_pid_namespace", json_boolean(!lock.pid));
        json_put(process, "owner", owner_in(name));
        json_put(process, "uid", json_count(file.owner));
        json_put(process, "user", user ? json_text(user->pw_name) : json_sprintf("%u", file.owner));
        json_array_append_new(processes, process);
    }
    dp_shared_file_close(&file);
}

static int by_pid(const void *a, const void *b)
{
    uint64_t x = count_at(*(json_t *const *)a, "pid"), y = count_at(*(json_t *const *)b, "pid");
    return (x > y) - (x < y);
}

/* A pid means a process of another namespace only if none that can be seen from here has it. */
static json_t *pick(const json_t *all, const char *target)
{
    json_t *picked = json_array(), *process;
    for (int foreign = 0; foreign < 2 && !json_array_size(picked); foreign++) {
        size_t i;
        json_array_foreach (all, i, process) {
            char pid[24];
            snprintf(pid, sizeof pid, "%zu", (size_t)count_at(process, "pid"));
            if (json_is_true(json_object_get(process, "other_pid_namespace")) == foreign &&
                (strcmp(pid, target) == 0 || strcmp(text_at(process, "id"), target) == 0))
                json_array_append(picked, process);
        }
    }
    return picked;
}

static devpool_status list(void (*add)(const char *name, void *to), json_t **found)
{
    DP_TRY(dp_options_check());
    json_t *all = json_array();
    devpool_status status = dp_shared_files_list(add, all);
    if (status == DEVPOOL_OK)
        *found = all;
    else
        json_decref(all);
    return status == DEVPOOL_OK ? status : DEVPOOL_ERROR_CONFIG;
}

devpool_status census_processes(const char *target, json_t **processes)
{
    json_t *all;
    DP_TRY(list(add_process, &all));
    json_sort(all, by_pid);
    json_t *picked = target ? pick(all, target) : json_incref(all);
    json_decref(all);
    if (!target || json_array_size(picked)) {
        *processes = picked;
        return DEVPOOL_OK;
    }
    json_decref(picked);
    return dp_fail(DEVPOOL_ERROR_INVALID,
                   "no process '%.64s' publishes in %.300s: it may have ended, not have used "
                   "devpool yet, be another user's, or set DEVPOOL_PUBLISH or DEVPOOL_DIR",
                   target, dp_option_get(DP_OPTION_DIR)->word);
}

void census_measure_group(json_t *group, const dp_shared_file *file)
{
    dp_ruling ruling = {0};
    dp_holdings holdings = dp_ledger_holdings(file);
    dp_ledger_read_ruling(file, &ruling);
    json_put(group, "members", json_count(holdings.members));
    json_put(group, "held_bytes", json_count(holdings.firm_bytes));
    json_put(group, "limit_bytes",
             json_count(ruling.is_set ? ruling.limit : dp_ledger_lowest_limit(file)));
    json_put(group, "limit_was_set", json_boolean(ruling.is_set));
}

static void add_group(const char *name, void *groups)
{
    const char *rest = dp_shared_file_rest(name, DP_LEDGER_KIND);
    const char *dot = rest ? strchr(rest, '.') : NULL;
    dp_shared_file file;
    if (!dot || !open_living(name, &file))
        return;
    json_t *group = json_object();
    json_put(group, "file", json_text(name));
    json_put(group, "name", json_text(dot + 1));
    json_put(group, "owner", owner_in(name));
    json_put(group, "scope", text_up_to_dot(rest));
    census_measure_group(group, &file);
    json_array_append_new(groups, group);
    dp_shared_file_close(&file);
}

static int by_name(const void *a, const void *b)
{
    const json_t *x = *(json_t *const *)a, *y = *(json_t *const *)b;
    int order = strcmp(text_at(x, "name"), text_at(y, "name"));
    return order ? order : strcmp(text_at(x, "file"), text_at(y, "file"));
}

devpool_status census_groups(json_t **groups)
{
    DP_TRY(list(add_group, groups));
    json_sort(*groups, by_name);
    return DEVPOOL_OK;
}

json_t *census_read(const dp_shared_file *file)
{
    size_t size;
    char *text = dp_record_read(file, DP_STATS_AT, DP_STATS_MAX, &size);
    json_t *record = text ? json_loadb(text, size, 0, NULL) : NULL;
    free(text);
    if (json_is_array(json_object_get(record, "pools")))
        return record;
    json_decref(record);
    return NULL;
}

static void ring(json_t *process)
{
    dp_shared_file file;
    if (dp_shared_file_open(text_at(process, "file"), &file) != DEVPOOL_OK)
        return;
    json_put(process, "ticket", json_count(dp_futex_signal(&file)));
    dp_shared_file_close(&file);
}

static json_t *share(uint64_t part, uint64_t whole)
{
    return json_real(whole ? (double)dp_min(part, whole) / (double)whole : 0);
}

static void take_in(json_t *process, json_t *record, bool fresh)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t now_ms = (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
    json_put(process, "responsive", json_boolean(fresh));
    json_put(process, "age_ms", json_count(dp_excess(now_ms, count_at(record, "time_ms"))));
    json_object_update_missing(process, record);
    if (!json_is_object(json_object_get(process, "swap")))
        json_put(process, "swap", json_null());
    for (const char *const *key = (const char *const[]){"ticket", "heard", "answer", NULL}; *key;
         key++)
        json_object_del(process, *key);
    EACH_AT (pool, process, "pools") {
        json_put(pool, "hit_rate", share(count_at(pool, "hits"), count_at(pool, "allocations")));
        json_put(pool, "fragmentation",
                 share(count_at(pool, "stranded_bytes"), count_at(pool, "reserved_bytes")));
    }
}

/* A process that does not answer in time is shown as it last was. */
static bool collect(json_t *process, uint64_t deadline)
{
    dp_shared_file file;
    if (dp_shared_file_open(text_at(process, "file"), &file) != DEVPOOL_OK)
        return false;
    json_t *record = NULL;
    bool fresh = false;
    for (bool late = false; !fresh && !late; dp_sleep_us(fresh ? 0 : 2000)) {
        late = dp_now_us() > deadline;
        json_t *newer = census_read(&file);
        if (!newer)
            continue;
        json_decref(record);
        record = newer;
        fresh = (int32_t)(count_at(record, "heard") - count_at(process, "ticket")) >= 0;
    }
    bool alive = dp_shared_file_find_lock(&file, 0, 1, &(dp_found_lock){0}),
         found = alive && record;
    dp_shared_file_close(&file);
    if (found)
        take_in(process, record, fresh);
    else if (alive)
        warn_once(text_at(process, "file"), "it is damaged, or its directory is full");
    json_decref(record);
    return found;
}

bool census_is_member(const json_t *process, const char *group)
{
    EACH_AT (outer, process, "outer_groups")
        if (json_is_string(outer) && strcmp(json_string_value(outer), group) == 0)
            return true;
    return strcmp(text_at(process, "group"), group) == 0 ||
           strcmp(text_at(process, "subgroup"), group) == 0;
}

static bool has_member(const json_t *group, const json_t *report)
{
    EACH_AT (process, report, "processes")
        if (census_is_member(process, text_at(group, "name")))
            return true;
    return false;
}

static devpool_status take_processes(const char *target, json_t **report)
{
    json_t *found, *item;
    size_t i;
    DP_TRY(census_processes(target, &found));
    json_t *processes = json_array();
    *report = json_report();
    json_put(*report, "processes", processes);
    json_array_foreach (found, i, item)
        ring(item);
    uint64_t deadline = dp_now_us() + PATIENCE_US;
    json_array_foreach (found, i, item)
        if (collect(item, deadline))
            json_array_append(processes, item);
    json_decref(found);
    return DEVPOOL_OK;
}

devpool_status census_take_with_files(json_t **report)
{
    return take_processes(NULL, report);
}

devpool_status census_take(const char *target, json_t **report)
{
    json_t *groups, *item;
    size_t i;
    DP_TRY(take_processes(target, report));
    EACH_AT (process, *report, "processes")
        json_object_del(process, "file");
    json_t *shown = json_array();
    json_put(*report, "groups", shown);
    if (census_groups(&groups) != DEVPOOL_OK)
        return DEVPOOL_OK;
    json_array_foreach (groups, i, item) {
        json_object_del(item, "file");
        if (!target || has_member(item, *report))
            json_array_append(shown, item);
    }
    json_decref(groups);
    return DEVPOOL_OK;
}
