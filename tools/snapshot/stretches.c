#include "snapshot/stretches.h"
#include "cli/message.h"
#include "core/size.h"
#include "io/number.h"
#include <stdlib.h>
#include <string.h>

#define MOST_HELD ((uint64_t)1 << 60)
#define BAD_SITE "its site is not among the sites"

static const char *const list_names[STRETCH_KIND_COUNT] = {"blocks", "free", "pending"};

static bool is_below(const json_t *object, const char *key, uint64_t bound)
{
    const json_t *value = json_object_get(object, key);
    return json_is_integer(value) && (uint64_t)json_integer_value(value) < bound;
}

static const char *read_stretch(const json_t *item, uint64_t held, stretch *out)
{
    const char *digits = text_at(item, "address");
    const char *place = text_at(item, "place");
    const json_t *site = json_object_get(item, "site");
    out->place = strcmp(place, "asleep") == 0 ? STRETCH_ASLEEP
                 : strcmp(place, "host") == 0 ? STRETCH_ON_HOST
                                              : STRETCH_ON_DEVICE;
    out->size = count_at(item, "size");
    out->requested = count_at(item, "requested");
    out->site = json_is_integer(site) ? (uint32_t)count_at(item, "site") + 1 : 0;
    if (!parse_hex(digits, strlen(digits), &out->address))
        return "its address is not a hexadecimal string";
    if (!is_below(item, "size", MOST_HELD - held))
        return "its size is missing, too large or not a whole number";
    if (out->kind == STRETCH_LIVE && !is_below(item, "requested", out->size + 1))
        return "its requested size is missing, above its size or not a whole number";
    return site && !json_is_null(site) && !is_below(item, "site", UINT32_MAX) ? BAD_SITE : NULL;
}

static void add_lists(stretches *s, size_t count)
{
    if (count <= s->pool_count)
        return;
    count = dp_max(count, 2 * s->pool_count);
    s->of_pool = resize_or_exit(s->of_pool, count, sizeof *s->of_pool);
    memset(s->of_pool + s->pool_count, 0, (count - s->pool_count) * sizeof *s->of_pool);
    s->pool_count = count;
}

/* Names the stretch that would come after the pool's first `count`. */
static void complain(stretches *s, size_t pool, size_t count, stretch_kind kind,
                     const char *problem)
{
    size_t index = 0;
    if (*s->problem)
        return;
    for (size_t i = 0; i < count; i++)
        index += s->of_pool[pool].items[i].kind == kind;
    snprintf(s->problem, sizeof s->problem, "pools[%zu].%s[%zu]: %s", pool, list_names[kind], index,
             problem);
}

static void add(stretches *s, size_t pool, stretch_kind kind, const json_t *item)
{
    stretch read = {.kind = kind};
    const char *problem = read_stretch(item, s->held, &read);
    add_lists(s, pool + 1);
    struct stretch_list *list = &s->of_pool[pool];
    if (problem) {
        complain(s, pool, list->count, kind, problem);
        return;
    }
    if (list->count == list->capacity) {
        list->capacity += list->capacity / 2 + 4;
        list->items = resize_or_exit(list->items, list->capacity, sizeof *list->items);
    }
    list->items[list->count++] = read;
    s->held += read.size;
}

/* The text is moved down over what is taken out. */
typedef struct scanner {
    char *to;
    const char *from, *end;
} scanner;

static const char *past_blanks(const char *at, const char *end)
{
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}

/* Stops at the end of the list, or before what is not as expected. The parser then reports that. */
static void take_list(stretches *s, scanner *text, size_t pool, stretch_kind kind)
{
    for (const char *at; (at = past_blanks(text->from, text->end)) < text->end && *at == '{';) {
        json_error_t error;
        json_t *item = json_loadb(at, (size_t)(text->end - at),
                                  JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES, &error);
        if (!item)
            return;
        at = past_blanks(at + error.position, text->end);
        bool has_comma = at < text->end && *at == ',';
        at = past_blanks(at + has_comma, text->end);
        bool is_sound = at < text->end && *at == (has_comma ? '{' : ']');
        if (is_sound)
            add(s, pool, kind, item);
        json_decref(item);
        if (!is_sound)
            return;
        for (; text->from < at; text->from++)
            if (*text->from == '\n')
                *text->to++ = '\n';
    }
}

/* Copies a string whose opening quote has been copied, and gives its text's length. */
static size_t copy_string(scanner *text)
{
    const char *start = text->from;
    while (text->from < text->end) {
        char c = *text->to++ = *text->from++;
        if (c == '"')
            break;
        if (c == '\\' && text->from < text->end)
            *text->to++ = *text->from++;
    }
    return dp_excess((size_t)(text->from - start), 1);
}

static bool is_word(const char *text, size_t length, const char *word)
{
    return length == strlen(word) && memcmp(text, word, length) == 0;
}

/* The lists are at depth 4: {"pools": [{"blocks": [ */
size_t stretches_take_text(stretches *s, char *bytes, size_t size)
{
    scanner text = {bytes, bytes, bytes + size};
    const char *key = "";
    size_t key_length = 0, pool = 0;
    bool in_pools = false;
    for (long depth = 0; text.from < text.end;) {
        char c = *text.to++ = *text.from++;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (c == '"') {
            key = text.to;
            key_length = copy_string(&text);
        } else if (depth == 2 && (c == '[' || c == '{')) {
            in_pools = c == '[' && is_word(key, key_length, "pools");
        } else if (in_pools && depth == 2 && c == ',') {
            pool++;
        } else if (in_pools && depth == 4 && c == '[') {
            for (stretch_kind kind = 0; kind < STRETCH_KIND_COUNT; kind++)
                if (is_word(key, key_length, list_names[kind]))
                    take_list(s, &text, pool, kind);
        }
    }
    return (size_t)(text.to - bytes);
}

void stretches_finish(stretches *s, const json_t *root)
{
    size_t sites = json_array_size(json_object_get(root, "sites"));
    add_lists(s, json_array_size(json_object_get(root, "pools")));
    EACH_AT (pool, root, "pools") {
        for (stretch_kind kind = 0; kind < STRETCH_KIND_COUNT; kind++)
            EACH_AT (item, pool, list_names[kind])
                add(s, pool_at, kind, item);
        const struct stretch_list *list = &s->of_pool[pool_at];
        for (size_t i = 0; i < list->count; i++)
            if (list->items[i].site > sites)
                complain(s, pool_at, i, list->items[i].kind, BAD_SITE);
    }
}

void stretches_destroy(stretches *s)
{
    for (size_t i = 0; i < s->pool_count; i++)
        free(s->of_pool[i].items);
    free(s->of_pool);
}
