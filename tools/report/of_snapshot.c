/* A snapshot's report: one section for each pool. */
#include "cli/message.h"
#include "report/model.h"
#include "snapshot/owners.h"
#include "snapshot/symbols.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_POOLS 64
#define MAX_MEMBERS 8
#define MAX_REGIONS 64

static void add_history(json_t *section, const json_t *pool)
{
    json_t *points = json_array();
    EACH_AT (sample, pool, "history") {
        json_int_t live, reserved, limit;
        if (sample_at < MODEL_MAX_POINTS &&
            json_unpack(sample, "[III]", &live, &reserved, &limit) == 0)
            json_array_append_new(points, json_pack("[III]", live, reserved, limit));
    }
    model_chart(section, points, (double)count_at(pool, "history_period_ms") / 1000, "seconds",
                dp_excess(json_array_size(points), 1), "snapshot");
}

/* The group that refused the request, or else the innermost that limits the pool's memory. */
static const json_t *group_over(const json_t *root, const json_t *pool)
{
    const char *device = text_at(pool, "device");
    const json_t *found = NULL;
    EACH_AT (group, root, "groups") {
        const char *scope = text_at(group, "scope");
        bool covers =
            strcmp(scope, device) == 0 || (strcmp(scope, "host") == 0 && !*text_at(pool, "uuid"));
        if (covers && count_at(group, "limit_bytes") &&
            (!found || json_is_true(json_object_get(group, "refused"))))
            found = group;
    }
    return found;
}

static void add_part(json_t *parts, json_t *name, uint64_t bytes)
{
    json_array_append_new(parts, json_pack("{soso}", "name", name, "bytes", json_count(bytes)));
}

static void add_group(json_t *section, const json_t *group)
{
    uint64_t limit = count_at(group, "limit_bytes"), others = count_at(group, "others_bytes");
    uint64_t own = count_at(group, "own_bytes"), unnamed = others;
    json_t *parts = json_array();
    add_part(parts, json_string("This process"), own);
    EACH_AT (member, group, "members") {
        if (member_at >= MAX_MEMBERS)
            continue;
        const char *name = *text_at(member, "name") ? text_at(member, "name") : "A member";
        uint64_t pid = count_at(member, "pid");
        add_part(parts,
                 pid ? json_sprintf("%s, process %" PRIu64, name, pid)
                     : json_sprintf("%s in another container", name),
                 count_at(member, "held_bytes"));
        unnamed = dp_excess(unnamed, count_at(member, "held_bytes"));
    }
    if (unnamed)
        add_part(parts, json_string("Other members"), unnamed);
    add_part(parts, json_string("Left"), dp_excess(limit, own + others));
    json_t *title = json_sprintf(
        "Who held the %s of group \"%s\"%s", dp_size_format(limit).text, text_at(group, "name"),
        json_is_true(json_object_get(group, "refused")) ? ", which refused the request" : "");
    json_put(section, "holders", json_pack("{soso}", "title", title, "parts", parts));
    json_put(
        json_object_get(section, "chart"), "group",
        json_pack("{soso}", "limit_bytes", json_count(limit), "others_bytes", json_count(others)));
    model_size_fact(section, "Other members", others);
}

static void add_map(json_t *section, const snapshot *s, size_t pool)
{
    const struct stretch_list *list = &s->stretches.of_pool[pool];
    json_t *owners = json_object(), **of_site = owners_add(owners, s, pool, "");
    json_t *ranked = owners_rank(owners);
    model_range *ranges = resize_or_exit(NULL, list->count, sizeof *ranges);
    for (size_t i = 0; i < list->count; i++) {
        const stretch *item = &list->items[i];
        ranges[i] = (model_range){item->address,
                                  item->size,
                                  item->kind == STRETCH_LIVE ? of_site[item->site] : NULL,
                                  item->kind == STRETCH_FREE ? MODEL_FREE : MODEL_PENDING,
                                  item->place == STRETCH_ASLEEP,
                                  item->place == STRETCH_ON_HOST};
    }
    model_map(section, "Addresses at the snapshot", ranges, list->count, ranked);
    free(ranges);
    free(of_site);
    json_decref(ranked);
    json_decref(owners);
}

static void add_places(json_t *section, const json_t *pool)
{
    static const char *const facts[][2] = {{"Asleep", "asleep_bytes"},
                                           {"On the host", "host_bytes"},
                                           {"Overflow", "overflow_bytes"},
                                           {"Peak overflow", "peak_overflow_bytes"},
                                           {"Host copy", "host_copy_bytes"}};
    for (size_t i = 0; i < sizeof facts / sizeof *facts; i++)
        if (count_at(pool, facts[i][1]))
            model_size_fact(section, facts[i][0], count_at(pool, facts[i][1]));
}

static int most_live_first(const void *a, const void *b)
{
    uint64_t x = count_at(*(json_t *const *)a, "live_bytes");
    uint64_t y = count_at(*(json_t *const *)b, "live_bytes");
    return (x < y) - (x > y);
}

static void add_regions(json_t *model, json_t *section, const json_t *pool)
{
    static const char *const sizes[] = {"live_bytes", "reserved_bytes", "asleep_bytes",
                                        "host_bytes"};
    size_t count = json_array_size(json_object_get(pool, "regions"));
    if (!count)
        return;
    if (count > MAX_REGIONS)
        model_note(model, "A pool had %zu regions; the %d largest are shown.", count, MAX_REGIONS);
    json_t *listed = json_array();
    json_sort(json_object_get(pool, "regions"), most_live_first);
    EACH_AT (region, pool, "regions") {
        if (region_at >= MAX_REGIONS)
            continue;
        json_t *entry = json_pack("{soso}", "name", json_text(text_at(region, "name")), "state",
                                  json_text(text_at(region, "state")));
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
            json_add(entry, sizes[i], count_at(region, sizes[i]));
        json_array_append_new(listed, entry);
    }
    json_put(section, "regions", listed);
}

static void add_swap(json_t *model, const json_t *swap)
{
    json_t *section = model_section(model, "Swapping");
    const char *state = text_at(swap, "state"), *cause = text_at(swap, "waits_for");
    model_fact(section, "State", "%.32s%s", strcmp(state, "on_card") == 0 ? "on the card" : state,
               json_is_true(json_object_get(swap, "exempt")) ? ", exempt" : "");
    if (*cause && count_at(swap, "blocker_pid"))
        model_fact(section, "Waits for", "%.32s: process %" PRIu64, cause,
                   count_at(swap, "blocker_pid"));
    else if (*cause)
        model_fact(section, "Waits for", "%.32s", cause);
    model_size_fact(section, "Movable", count_at(swap, "movable_bytes"));
    model_size_fact(section, "Fixed", count_at(swap, "fixed_bytes"));
    model_size_fact(section, "Away", count_at(swap, "away_bytes"));
    model_fact(section, "Swaps out", "%" PRIu64, count_at(swap, "swaps_out"));
    model_fact(section, "Moving", "%.1f s", (double)count_at(swap, "swap_ms") / 1000);
    model_fact(section, "Waited", "%.1f s", (double)count_at(swap, "wait_ms") / 1000);
}

static void add_pool(json_t *model, const snapshot *s, const json_t *pool)
{
    char title[96];
    snprintf(title, sizeof title, "%.32s%s, pool %" PRIu64, text_at(pool, "device"),
             json_is_true(json_object_get(pool, "simulated")) ? " (simulated)" : "",
             count_at(pool, "pool"));
    json_t *section = model_section(model, title);
    uint64_t limit = count_at(pool, "limit_bytes");
    model_size_fact(section, "Live", count_at(pool, "live_bytes"));
    model_size_fact(section, "Peak live", count_at(pool, "peak_live_bytes"));
    model_size_fact(section, "Reserved", count_at(pool, "reserved_bytes"));
    model_size_fact(section, "Peak reserved", count_at(pool, "peak_reserved_bytes"));
    model_fact(section, "Limit", "%s", limit ? dp_size_format(limit).text : "none");
    model_fact(section, "Failures", "%" PRIu64, count_at(pool, "failures"));
    add_places(section, pool);
    add_regions(model, section, pool);
    add_history(section, pool);
    const json_t *group = group_over(s->root, pool);
    if (group)
        add_group(section, group);
    add_map(section, s, count_at(pool, "position"));
}

static uint64_t pages_of(const json_t *pool)
{
    return count_at(pool, "reserved_bytes") + count_at(pool, "asleep_bytes") +
           count_at(pool, "host_bytes");
}

static int largest_first(const void *a, const void *b)
{
    uint64_t x = pages_of(*(json_t *const *)a), y = pages_of(*(json_t *const *)b);
    return (x < y) - (x > y);
}

void model_of_snapshot(json_t *model, const snapshot *s)
{
    const json_t *root = s->root;
    json_t *pools = json_copy(json_object_get(root, "pools"));
    symbols_name_sites(s->root);
    model_note(model,
               "A snapshot of %.128s, process %" PRIu64
               " (reason: %.32s). Its history is sampled, so it may miss short peaks.",
               text_at(root, "name"), count_at(root, "pid"), text_at(root, "reason"));
    if (*text_at(root, "error"))
        model_note(model, "%s", text_at(root, "error"));
    if (!json_array_size(pools) || json_array_size(pools) > MAX_POOLS)
        model_note(model, "It had %zu pools; at most %d are shown.", json_array_size(pools),
                   MAX_POOLS);
    EACH_AT (pool, root, "pools")
        json_put(pool, "position", json_count(pool_at));
    json_sort(pools, largest_first);
    for (size_t i = 0; i < dp_min(json_array_size(pools), MAX_POOLS); i++)
        add_pool(model, s, json_array_get(pools, i));
    if (json_is_object(json_object_get(root, "swap")))
        add_swap(model, json_object_get(root, "swap"));
    json_decref(pools);
}
