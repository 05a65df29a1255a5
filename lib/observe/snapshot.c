#include "observe/snapshot.h"

#include "core/error.h"
#include "observe/describe.h"
#include "observe/frames.h"
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    WHEN_BOTH,
    WHEN_EXIT,
    WHEN_OOM
};

typedef struct cause {
    const char *reason, *error;
    const dp_counter *refuser;
} cause;

static const cause request = {.reason = "request"};

typedef struct snapshot {
    dp_json json;
    dp_tag_usage *tags;
    bool incomplete;
    const dp_site **sites; /* those in use, in the order they were met */
    size_t *places;        /* by a site's number: its place there, plus 1 */
    size_t site_count, capacity;
} snapshot;

/* Other threads may have made sites since the last pool was looked at. */
static bool make_room_for_sites(snapshot *s)
{
    size_t capacity = dp_site_count() + 1;
    const dp_site **sites = reallocarray(s->sites, capacity, sizeof *sites);
    s->sites = sites ? sites : s->sites;
    size_t *places = sites ? reallocarray(s->places, capacity, sizeof *places) : NULL;
    if (!places)
        return false;
    memset(places + s->capacity, 0, (capacity - s->capacity) * sizeof *places);
    s->places = places;
    s->capacity = capacity;
    return true;
}

static void print_stretches(snapshot *s, const char *key, const dp_view *view, dp_stretch_kind kind)
{
    dp_json_open(&s->json, key, '[');
    for (const dp_stretch *e = view->stretches; e < view->stretches + view->stretch_count; e++) {
        if (e->kind != kind)
            continue;
        dp_json_open(&s->json, NULL, '{');
        dp_json_address(&s->json, "address", e->start);
        dp_json_number(&s->json, "size", e->size);
        if (kind == DP_STRETCH_LIVE)
            dp_json_number(&s->json, "requested", e->asked);
        if (e->place)
            dp_json_text(&s->json, "place", e->place);
        if (e->site && !s->places[e->site->number]) {
            s->sites[s->site_count++] = e->site;
            s->places[e->site->number] = s->site_count;
        }
        if (e->site)
            dp_json_number(&s->json, "site", s->places[e->site->number] - 1);
        dp_json_close(&s->json, '}');
    }
    dp_json_close(&s->json, ']');
}

static void print_history(dp_json *json, const dp_history *history)
{
    dp_json_number(json, "history_period_ms", history->period_us / 1000);
    dp_json_open(json, "history", '[');
    for (const struct dp_sample *s = history->samples; s < history->samples + history->count; s++) {
        dp_json_open(json, NULL, '[');
        dp_json_number(json, NULL, s->live_bytes);
        dp_json_number(json, NULL, s->reserved_bytes);
        dp_json_number(json, NULL, s->limit_bytes);
        dp_json_close(json, ']');
    }
    dp_json_close(json, ']');
}

static void print_pool(dp_subject *subject, void *arg)
{
    snapshot *s = arg;
    dp_view view = {.tags = s->tags};
    if (subject->measure(subject, DP_DETAIL_STRETCHES, &view) && make_room_for_sites(s)) {
        dp_history_add(&subject->history, &view.stats);
        dp_json_open(&s->json, NULL, '{');
        dp_describe_pool(&s->json, subject, &view);
        print_history(&s->json, &subject->history);
        print_stretches(s, "blocks", &view, DP_STRETCH_LIVE);
        print_stretches(s, "free", &view, DP_STRETCH_FREE);
        print_stretches(s, "pending", &view, DP_STRETCH_PENDING);
        dp_json_close(&s->json, '}');
    } else {
        s->incomplete = true;
    }
    free(view.stretches);
}

static devpool_status print(FILE *out, const void *arg)
{
    const cause *why = arg;
    snapshot s = {.json.out = out, .tags = malloc(DP_MAX_TAGS * sizeof *s.tags)};
    if (!s.tags)
        return dp_fail_metadata();
    fputc('{', out);
    dp_json_text(&s.json, "format", DP_SNAPSHOT_FORMAT);
    dp_json_number(&s.json, "format_version", DP_SNAPSHOT_VERSION);
    dp_json_text(&s.json, "reason", why->reason);
    dp_json_text(&s.json, "error", why->error);
    dp_describe_process(&s.json);
    dp_describe_limits(&s.json);
    if (why->error)
        dp_describe_groups(&s.json, why->refuser);
    dp_json_open(&s.json, "pools", '[');
    dp_subjects_visit(print_pool, &s);
    dp_json_close(&s.json, ']');
    bool whole = dp_describe_sites(&s.json, s.sites, s.site_count) && !s.incomplete;
    fputs("}\n", out);
    free(s.tags);
    free(s.sites);
    free(s.places);
    return whole ? DEVPOOL_OK : dp_fail_metadata();
}

devpool_status dp_snapshot_print(FILE *out)
{
    return print(out, &request);
}

devpool_status devpool_snapshot_write(const char *path)
{
    return path ? dp_output_write(path, print, &request) : dp_fail_null("path");
}

/* The first that this process writes takes a free name; later ones replace it. */
static void write_unasked(int when, cause why)
{
    static _Atomic uint64_t chosen[3]; /* the process id, and the attempt in the low half */
    const char *pattern = dp_option_get(DP_OPTION_SNAPSHOT)->word;
    uint64_t asked = dp_option_get(DP_OPTION_SNAPSHOT_WHEN)->number, pid = (uint64_t)getpid();
    if (!pattern || (asked != WHEN_BOTH && asked != (uint64_t)when))
        return;
    char name[PATH_MAX];
    struct stat about;
    bool again = chosen[when] >> 32 == pid;
    unsigned attempt = again ? (unsigned)chosen[when] - 1 : 0;
    do
        dp_output_name(name, sizeof name, pattern, why.reason, ++attempt);
    while (!again && !lstat(name, &about));
    chosen[when] = pid << 32 | attempt;
    if (dp_output_write(name, print, &why) != DEVPOOL_OK)
        dp_log(DEVPOOL_LOG_WARNING, "%s (DEVPOOL_SNAPSHOT)", devpool_last_error());
    else
        dp_log(DEVPOOL_LOG_INFO, "wrote the snapshot %s", name);
}

void dp_snapshot_out_of_memory(const dp_counter *refuser)
{
    char error[DP_MESSAGE_MAX];
    snprintf(error, sizeof error, "%s", devpool_last_error());
    write_unasked(WHEN_OOM, (cause){"oom", error, refuser});
    dp_set_error("%s", error);
}

void dp_snapshot_at_exit(void)
{
    write_unasked(WHEN_EXIT, (cause){.reason = "exit"});
}
