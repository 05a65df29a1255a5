#include "observe/owners.h"

#include "core/error.h"
#include "observe/frames.h"
#include "observe/subject.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_NAMED 4

/* A tag; or for blocks that have none, a line of a script or a native stack. */
typedef struct owner {
    size_t bytes;
    const char *text; /* the tag or the line, or NULL */
    size_t length;
    const dp_site *site; /* NULL for a tag */
} owner;

typedef struct tally {
    const dp_counter *scope;
    dp_tag_usage *tags;
    owner *owners; /* one for each tag, and then one for each site */
    size_t count;
} tally;

/* The innermost line that is the user's own, and not a library's. */
static const char *telling_line(const char *script, size_t *length)
{
    for (const char *line = script; *line; line += *length + (line[*length] != '\0')) {
        *length = strcspn(line, "\n");
        if (!memmem(line, *length, "-packages/", 10) && !memmem(line, *length, "/lib/python", 11))
            return line;
    }
    *length = strcspn(script, "\n");
    return script;
}

static void count_pool(dp_subject *subject, void *arg)
{
    tally *t = arg;
    dp_view view = {.tags = t->tags};
    if (!dp_counter_within(subject->counter, t->scope))
        return;
    subject->measure(subject, t->count > DP_MAX_TAGS ? DP_DETAIL_STRETCHES : DP_DETAIL_COUNTS,
                     &view);
    for (size_t tag = 1; tag < view.tag_count; tag++)
        t->owners[tag].bytes += view.tags[tag].live_bytes;
    for (size_t i = 0; i < view.stretch_count; i++) {
        const dp_site *site = view.stretches[i].site;
        if (site && !site->tag && DP_MAX_TAGS + site->number < t->count) {
            t->owners[DP_MAX_TAGS + site->number].bytes += view.stretches[i].asked;
            t->owners[DP_MAX_TAGS + site->number].site = site;
        }
    }
    free(view.stretches);
}

static int by_line(const void *a, const void *b)
{
    const owner *x = a, *y = b;
    if (x->length != y->length)
        return x->length < y->length ? -1 : 1;
    return x->length ? memcmp(x->text, y->text, x->length) : 0;
}

static int by_bytes(const void *a, const void *b)
{
    const owner *x = a, *y = b;
    return (x->bytes < y->bytes) - (x->bytes > y->bytes);
}

/* Leaves those that hold something, the largest first. Stacks that share a line are one owner. */
static void rank(tally *t)
{
    size_t kept = 0, tags = 0;
    for (size_t i = 0; i < t->count; i++) {
        owner o = t->owners[i];
        if (o.bytes && !o.site)
            o.text = dp_tag_name(i);
        else if (o.bytes && o.site->script)
            o.text = telling_line(o.site->script, &o.length);
        if (o.bytes)
            t->owners[kept++] = o;
        tags += o.bytes && !o.site;
    }
    qsort(t->owners + tags, kept - tags, sizeof *t->owners, by_line);
    for (owner *o = t->owners + tags; o + 1 < t->owners + kept; o++) {
        if (o->length && !by_line(o, o + 1)) {
            o[1].bytes += o->bytes;
            o->bytes = 0;
        }
    }
    qsort(t->owners, t->count = kept, sizeof *t->owners, by_bytes);
}

static void describe(const owner *o, char *text, size_t capacity)
{
    char place[160] = "";
    const char *link = o->site ? "at" : "tagged";
    if (!o->site) {
        snprintf(place, sizeof place, "\"%s\"", o->text);
    } else if (o->text) { /* "forward (/a/b/model.py:12)" loses its directories */
        const char *open = memchr(o->text, '(', o->length);
        const char *slash = open ? memrchr(open, '/', o->length - (size_t)(open - o->text)) : NULL;
        const char *rest = slash ? slash + 1 : o->text;
        snprintf(place, sizeof place, "%.*s%.*s", slash ? (int)(open + 1 - o->text) : 0, o->text,
                 (int)(o->text + o->length - rest), rest);
    } else {
        dp_site_name_callers(o->site, place, sizeof place);
    }
    snprintf(text, capacity, "%s %s %s", dp_size_format(o->bytes).text, link, place);
}

void dp_owners_append_to_error(const dp_counter *scope)
{
    bool has_stacks = dp_option_get(DP_OPTION_STACKS)->number;
    if (!has_stacks && !dp_tag_name(1))
        return;
    tally t = {.scope = scope, .count = DP_MAX_TAGS + (has_stacks ? dp_site_count() : 0)};
    t.tags = malloc(DP_MAX_TAGS * sizeof *t.tags);
    t.owners = calloc(t.count, sizeof *t.owners);
    if (t.tags && t.owners) {
        dp_subjects_visit(count_pool, &t);
        rank(&t);
        const char *before = ". The largest owners: ";
        for (size_t i = 0; i < dp_min(t.count, MOST_NAMED) && t.owners[i].bytes; i++) {
            char text[200];
            describe(&t.owners[i], text, sizeof text);
            if (strlen(devpool_last_error()) + strlen(before) + strlen(text) >= DP_MESSAGE_MAX)
                break;
            dp_set_error("%s%s%s", devpool_last_error(), before, text);
            before = ", ";
        }
    }
    free(t.tags);
    free(t.owners);
}
