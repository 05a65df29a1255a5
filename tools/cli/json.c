#include "cli/json.h"
#include "cli/message.h"
#include <stdlib.h>
#include <string.h>

/* Goes up only when a key is removed or changes its meaning. */
#define FORMAT_VERSION 1

/* A report with keys silently missing would be worse than none, and jansson's parser would blame
 * its input. */
static void *allocate_or_exit(size_t size)
{
    return resize_or_exit(NULL, 1, size);
}

__attribute__((constructor)) static void choose_allocator(void)
{
    json_set_alloc_funcs(allocate_or_exit, free);
}

json_t *json_report(void)
{
    return json_pack("{si}", "format_version", FORMAT_VERSION);
}

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    json_t *string = json_string(text);
    if (string)
        return string;

    size_t size = strlen(text) + 1;
    char *mended = memcpy(allocate_or_exit(size), text, size);
    mend_utf8(mended);
    string = json_string(mended);
    free(mended);
    return string;
}

json_t *json_count(uint64_t count)
{
    return json_integer(count > INT64_MAX ? INT64_MAX : (json_int_t)count);
}

void json_put(json_t *object, const char *key, json_t *value)
{
    json_object_set_new(object, key, value);
}

void json_add(json_t *object, const char *key, uint64_t amount)
{
    json_put(object, key, json_count(count_at(object, key) + amount));
}

uint64_t count_at(const json_t *object, const char *key)
{
    json_int_t number = json_integer_value(json_object_get(object, key));
    return number > 0 ? (uint64_t)number : 0;
}

const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

void json_sort(json_t *array, int (*compare)(const void *, const void *))
{
    size_t count = json_array_size(array);
    json_t **items = resize_or_exit(NULL, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = json_incref(json_array_get(array, i));
    qsort(items, count, sizeof *items, compare);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(array, i, items[i]);
    free(items);
}

void json_write(const json_t *report, int indent, FILE *to)
{
    json_dumpf(report, to, JSON_INDENT(indent) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    fputc('\n', to);
}

void json_print(json_t *report, int indent)
{
    progress_clear();
    json_write(report, indent, stdout);
    json_decref(report);
}
