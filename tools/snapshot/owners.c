#include "snapshot/owners.h"
#include "cli/message.h"
#include <stdlib.h>
#include <string.h>

static json_t *find_owner(json_t *owners, const json_t *pool, const json_t *site)
{
    json_t *owner = json_object(), *stack = json_object_get(site, "stack");
    json_put(owner, "device", json_text(text_at(pool, "device")));
    json_put(owner, "tag", json_text(*text_at(site, "tag") ? text_at(site, "tag") : NULL));
    json_put(owner, "stack", stack ? json_incref(stack) : json_array());
    char *key = json_dumps(owner, JSON_COMPACT);
    if (!json_object_get(owners, key))
        json_object_set(owners, key, owner);
    json_decref(owner);
    owner = json_object_get(owners, key);
    free(key);
    return owner;
}

static void add_to(json_t *owner, const char *prefix, const char *name, uint64_t amount)
{
    char key[32];
    snprintf(key, sizeof key, "%s%s", prefix, name);
    json_add(owner, key, amount);
}

json_t **owners_add(json_t *owners, const snapshot *s, size_t pool, const char *prefix)
{
    const json_t *sites = json_object_get(s->root, "sites");
    const json_t *about = json_array_get(json_object_get(s->root, "pools"), pool);
    const struct stretch_list *list = &s->stretches.of_pool[pool];
    size_t count = json_array_size(sites) + 1;
    json_t **of_site =
        memset(resize_or_exit(NULL, count, sizeof *of_site), 0, count * sizeof *of_site);
    for (size_t i = 0; i < list->count; i++) {
        size_t site = list->items[i].site;
        if (list->items[i].kind != STRETCH_LIVE)
            continue;
        if (!of_site[site])
            of_site[site] =
                find_owner(owners, about, site ? json_array_get(sites, site - 1) : NULL);
        add_to(of_site[site], prefix, "live_bytes", list->items[i].requested);
        add_to(of_site[site], prefix, "live_blocks", 1);
        if (!*prefix && list->items[i].place != STRETCH_ON_DEVICE)
            json_add(of_site[site],
                     list->items[i].place == STRETCH_ASLEEP ? "asleep_bytes" : "host_bytes",
                     list->items[i].requested);
    }
    return of_site;
}

static json_int_t change_of(const void *item)
{
    return json_integer_value(json_object_get(*(json_t *const *)item, "change_bytes"));
}

static int by_change(const void *a, const void *b)
{
    return (change_of(a) < change_of(b)) - (change_of(a) > change_of(b));
}

static void note_change(json_t *owner, const char *now, const char *earlier, const char *change)
{
    json_put(owner, now, json_count(count_at(owner, now)));
    json_put(owner, change,
             json_integer((json_int_t)count_at(owner, now) - (json_int_t)count_at(owner, earlier)));
    json_object_del(owner, earlier);
}

json_t *owners_rank(json_t *owners)
{
    json_t *ranked = json_array(), *owner;
    const char *key;
    json_object_foreach (owners, key, owner) {
        note_change(owner, "live_bytes", "earlier_live_bytes", "change_bytes");
        note_change(owner, "live_blocks", "earlier_live_blocks", "change_blocks");
        json_add(owner, "asleep_bytes", 0);
        json_add(owner, "host_bytes", 0);
        json_array_append(ranked, owner);
    }
    json_sort(ranked, by_change);
    return ranked;
}
