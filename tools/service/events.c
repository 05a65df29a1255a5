#include "service/events.h"
#include "cli/message.h"
#include "core/text.h"
#include "observe/events.h"
#include <errno.h>
#include <pwd.h>
#include <string.h>

#define TEXT(field) text_of(field, sizeof(field))

typedef struct reader {
    json_t *events, *totals;
    json_t *users; /* names by uid, since each look-up may go to a directory server */
    json_t *owner;
    bool is_private;
    uid_t uid;
} reader;

/* Null if it is empty. A field may have been cut inside a character. */
static json_t *text_of(const char *field, size_t size)
{
    char text[sizeof(dp_event)];
    snprintf(text, sizeof text, "%.*s", (int)size, field);
    for (char *c = text; *c; c += dp_utf8_length(c))
        if (!dp_utf8_length(c))
            *c = '?';
    return json_text(*text ? text : NULL);
}

static json_t *user_of(reader *r, uid_t uid)
{
    char number[16];
    snprintf(number, sizeof number, "%u", uid);
    if (!json_object_get(r->users, number)) {
        const struct passwd *user = getpwuid(uid);
        json_put(r->users, number, json_text(user ? user->pw_name : number));
    }
    return json_incref(json_object_get(r->users, number));
}

static void add_refusal(json_t *to, const dp_event *e)
{
    json_t *limit = e->refusal.limit_bytes ? json_object() : json_null(), *others = json_array();
    json_put(to, "requested_bytes", json_count(e->refusal.requested_bytes));
    json_put(to, "held_bytes", json_count(e->refusal.held_bytes));
    json_put(to, "refusals", json_count(e->refusal.refusals));
    json_put(to, "limit", limit);
    json_put(to, "other_holders", others);
    json_put(to, "error", TEXT(e->refusal.error));
    if (e->refusal.limit_bytes) {
        json_put(limit, "limit_bytes", json_count(e->refusal.limit_bytes));
        json_put(limit, "held_bytes", json_count(e->refusal.limit_held_bytes));
        json_put(limit, "scope", TEXT(e->refusal.limit_scope));
        json_put(limit, "group", TEXT(e->refusal.limit_group));
        json_put(limit, "source", TEXT(e->refusal.limit_source));
    }
    for (size_t i = 0; i < DP_MOST_HOLDERS && e->refusal.others[i].bytes; i++) {
        json_t *holder = json_object();
        json_put(holder, "pid", json_count(e->refusal.others[i].pid));
        json_put(holder, "name", TEXT(e->refusal.others[i].name));
        json_put(holder, "held_bytes", json_count(e->refusal.others[i].bytes));
        json_array_append_new(others, holder);
    }
}

static void add_swap(json_t *to, const dp_event *e)
{
    json_put(to, "moved_bytes", json_count(e->swap.bytes));
    json_put(to, "swap_ms", json_count(e->swap.microseconds / 1000));
    json_put(to, "wait_ms", json_count(e->swap.waited_microseconds / 1000));
    json_put(to, "other_pid", json_count(e->swap.other_pid));
    json_put(to, "other_name", TEXT(e->swap.other_name));
}

static const char *name_of(dp_event_kind kind, const dp_event *e)
{
    if (kind == DP_EVENT_SWAP)
        return e->swap.is_in ? "swap_in" : "swap_out";
    return kind == DP_EVENT_EXIT ? "exit" : "out_of_memory";
}

static void add_event(dp_event_kind kind, const dp_event *e, void *arg)
{
    reader *r = arg;
    uid_t uid = r->is_private ? r->uid : e->process.uid; /* nobody can write in another's name */
    json_t *event = json_object();
    json_put(event, "kind", json_text(name_of(kind, e)));
    json_put(event, "time_ms", json_count(e->time_ms));
    json_put(event, "number", json_count(e->number));
    json_put(event, "pid", json_count(e->process.pid));
    json_put(event, "uid", json_count(uid));
    json_put(event, "user", user_of(r, uid));
    json_object_set(event, "owner", r->owner);
    json_put(event, "command", TEXT(e->process.command));
    json_put(event, "started_ms", json_count(e->process.started_ms));
    json_put(event, "hostname", TEXT(e->process.hostname));
    json_put(event, "slurm_job", TEXT(e->process.slurm_job));
    json_put(event, "group", TEXT(e->process.group));
    json_put(event, "device", TEXT(e->device));
    json_put(event, "uuid", TEXT(e->uuid));
    if (kind == DP_EVENT_EXIT) {
        json_put(event, "peak_reserved_bytes", json_count(e->exit.peak_reserved_bytes));
        json_put(event, "abrupt", json_boolean(e->exit.abrupt));
    } else if (kind == DP_EVENT_SWAP) {
        add_swap(event, e);
    } else {
        add_refusal(event, e);
    }
    json_array_append_new(r->events, event);
}

/* Other users' logs are left out in silence. */
static void read_log(const char *name, void *arg)
{
    reader *r = arg;
    dp_shared_file log;
    if (!dp_shared_file_is_log(name))
        return;
    if (dp_shared_file_open(name, &log) != DEVPOOL_OK) {
        if (errno != ENOENT && errno != EACCES)
            message("warning: %s is left out: %s", name, devpool_last_error());
        return;
    }
    const char *owner = strchr(name, '.') + 1;
    json_t *total = json_object();
    r->owner = text_of(owner, strcspn(owner, "."));
    r->is_private = *owner == 'u';
    r->uid = log.owner;
    json_put(total, "owner", r->owner);
    json_put(total, "user", r->is_private ? user_of(r, log.owner) : json_null());
    json_put(total, "refusals", json_count(dp_futex_read(&log)));
    json_array_append_new(r->totals, total);
    dp_events_visit(&log, add_event, r);
    dp_shared_file_close(&log);
}

static int compare(const json_t *x, const json_t *y, const char *key)
{
    return (count_at(x, key) > count_at(y, key)) - (count_at(x, key) < count_at(y, key));
}

/* Within a millisecond, swaps come first and exits last. Both ways of swapping share one ring. */
static int by_time(const void *a, const void *b)
{
    const json_t *x = *(json_t *const *)a, *y = *(json_t *const *)b;
    int order = compare(x, y, "time_ms");
    order = order ? order : strncmp(text_at(y, "kind"), text_at(x, "kind"), strlen("swap"));
    return order ? order : compare(x, y, "number");
}

devpool_status events_read(json_t *report)
{
    DP_TRY(dp_options_check());
    reader r = {.events = json_array(), .totals = json_array(), .users = json_object()};
    json_put(report, "events", r.events);
    json_put(report, "totals", r.totals);
    devpool_status status = dp_shared_files_list(read_log, &r);
    json_decref(r.users);
    json_sort(r.events, by_time);
    EACH_AT (event, report, "events")
        json_object_del(event, "number");
    return status == DEVPOOL_OK ? status : DEVPOOL_ERROR_CONFIG;
}
