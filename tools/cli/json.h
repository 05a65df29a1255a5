/* What every --json output shares. */
#ifndef TOOLS_CLI_JSON_H
#define TOOLS_CLI_JSON_H

#include <jansson.h>
#include <stdint.h>

/* An object that holds format_version. */
json_t *json_report(void);

/* A string from text that may not be UTF-8, such as a file's name. NULL gives null. */
json_t *json_text(const char *text);

/* Saturates at the largest integer that jansson holds. */
json_t *json_count(uint64_t count);

/* Takes over `value`. */
void json_put(json_t *object, const char *key, json_t *value);

/* Adds to a count, which starts at 0. */
void json_add(json_t *object, const char *key, uint64_t amount);

/* A member of an object; 0 or "" if it is missing or of another type. */
uint64_t count_at(const json_t *object, const char *key);
const char *text_at(const json_t *object, const char *key);

/* `compare` gets pointers to the items' pointers, as from qsort. */
void json_sort(json_t *array, int (*compare)(const void *, const void *));

/* Loops over the array that is the member `key`. */
#define EACH_AT(item, object, key)                                                                 \
    for (json_t *item##_all = json_object_get(object, key), *(item) = NULL; item##_all;            \
         item##_all = NULL)                                                                        \
        for (size_t item##_at = 0; ((item) = json_array_get(item##_all, item##_at)); item##_at++)

void json_write(const json_t *report, int indent, FILE *to);

/* Writes the report to standard output, and frees it. `indent` 0 keeps it on one line. */
void json_print(json_t *report, int indent);

#endif
