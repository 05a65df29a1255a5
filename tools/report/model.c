#include "report/model.h"
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define MAX_OWNERS 40
#define MAX_FRAMES 16
/* Ranges smaller than this share of the map are drawn together. */
#define MAP_PARTS 3000

json_t *model_new(const char *path)
{
    const char *slash = strrchr(path, '/');
    json_t *model = json_report();
    json_put(model, "title", json_text(slash ? slash + 1 : path));
    json_put(model, "notes", json_array());
    json_put(model, "sections", json_array());
    return model;
}

__attribute__((format(printf, 1, 0))) static json_t *formatted(const char *format, va_list values)
{
    char text[2 * DP_MESSAGE_MAX];
    vsnprintf(text, sizeof text, format, values);
    return json_text(text);
}

void model_note(json_t *model, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    json_array_append_new(json_object_get(model, "notes"), formatted(format, values));
    va_end(values);
}

json_t *model_section(json_t *model, const char *title)
{
    json_t *section = json_pack("{sos[]}", "title", json_text(title), "facts");
    json_array_append_new(json_object_get(model, "sections"), section);
    return section;
}

void model_fact(json_t *section, const char *label, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    json_array_append_new(json_object_get(section, "facts"),
                          json_pack("[so]", label, formatted(format, values)));
    va_end(values);
}

void model_size_fact(json_t *section, const char *label, uint64_t bytes)
{
    model_fact(section, label, "%s", dp_size_format(bytes).text);
}

void model_chart(json_t *section, json_t *points, double step, const char *unit, size_t mark,
                 const char *mark_label)
{
    json_put(section, "chart",
             json_pack("{sosfsssoss}", "points", points, "step", step, "unit", unit, "mark",
                       json_count(mark), "mark_label", mark_label));
}

static void add_amounts(json_t *entry, const json_t *owner)
{
    static const char *const keys[] = {"live_bytes", "live_blocks", "asleep_bytes", "host_bytes"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        json_add(entry, keys[i], count_at(owner, keys[i]));
}

static json_t *entry_for(const json_t *owner)
{
    json_t *stack = json_array();
    EACH_AT (frame, owner, "stack")
        if (frame_at < MAX_FRAMES)
            json_array_append(stack, frame);
    const char *tag = text_at(owner, "tag"), *top = json_string_value(json_array_get(stack, 0));
    json_t *name = *tag && top ? json_sprintf("%s: %s", tag, top)
                               : json_text(*tag  ? tag
                                           : top ? top
                                                 : "no tag or stack");
    return json_pack("{soso}", "name", name, "stack", stack);
}

/* The first few are listed, and one more entry stands for the rest. */
static json_t *list_owners(json_t *ranked)
{
    json_t *listed = json_array(), *owner;
    size_t rank, rest = dp_excess(json_array_size(ranked), MAX_OWNERS);
    json_array_foreach (ranked, rank, owner) {
        if (rank < MAX_OWNERS)
            json_array_append_new(listed, entry_for(owner));
        else if (rank == MAX_OWNERS)
            json_array_append_new(
                listed, json_pack("{sos[]}", "name", json_sprintf("%zu more", rest), "stack"));
        json_put(owner, "rank", json_count(dp_min(rank, MAX_OWNERS)));
        add_amounts(json_array_get(listed, dp_min(rank, MAX_OWNERS)), owner);
    }
    return listed;
}

static int by_address(const void *a, const void *b)
{
    uint64_t x = ((const model_range *)a)->address, y = ((const model_range *)b)->address;
    return (x > y) - (x < y);
}

/* One range, or a run of small ones in the colour of the owner that has most of it. */
static size_t add_piece(json_t *pieces, const model_range *first, size_t count, uint64_t least,
                        uint64_t gap)
{
    uint64_t bytes_of[MAX_OWNERS + 1] = {0}, size = 0, live = 0, asleep = 0, on_host = 0;
    json_int_t owner = first->kind;
    size_t taken = 0;
    do {
        const model_range *range = &first[taken++];
        size += range->size;
        if (!range->owner)
            continue;
        json_int_t rank = (json_int_t)count_at(range->owner, "rank");
        bytes_of[rank] += range->size;
        owner = !live || bytes_of[rank] > bytes_of[owner] ? rank : owner;
        live += range->size;
        asleep += range->is_asleep ? range->size : 0;
        on_host += range->is_on_host ? range->size : 0;
    } while (taken < count && size < least && first[taken].size < least);
    json_array_append_new(pieces,
                          json_pack("[ooIooooo]", json_sprintf("0x%" PRIx64, first->address),
                                    json_count(size), owner, json_count(taken), json_count(live),
                                    json_count(gap), json_count(asleep), json_count(on_host)));
    return taken;
}

void model_map(json_t *section, const char *title, model_range *ranges, size_t count,
               json_t *ranked)
{
    json_t *pieces = json_array();
    uint64_t total = 0;
    json_put(section, "owners", list_owners(ranked));
    qsort(ranges, count, sizeof *ranges, by_address);
    for (size_t i = 0; i < count; i++)
        total += ranges[i].size;
    for (size_t i = 0; i < count;) {
        uint64_t gap =
            i ? dp_excess(ranges[i].address, ranges[i - 1].address + ranges[i - 1].size) : 0;
        i += add_piece(pieces, ranges + i, count - i, total / MAP_PARTS + 1, gap);
    }
    json_put(section, "map", json_pack("{ssso}", "title", title, "pieces", pieces));
}
