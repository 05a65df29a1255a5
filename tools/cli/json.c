#include "cli/json.h"
#include "cli/command.h"
#include "cli/message.h"
#include <stdlib.h>
#include <string.h>

/* Goes up only when a key is removed or changes its meaning. */
#define FORMAT_VERSION 1

/* A report with keys silently missing would be worse than none. */
static void *allocate_or_exit(size_t size)
{
    void *memory = malloc(size);
    if (!memory) {
        message("no host memory for the JSON output");
        exit(EXIT_NO_MEMORY);
    }
    return memory;
}

json_t *json_report(void)
{
    json_set_alloc_funcs(allocate_or_exit, free);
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
    char *ascii = memcpy(allocate_or_exit(size), text, size);
    for (char *c = ascii; *c; c++)
        if ((unsigned char)*c >= 0x80)
            *c = '?';
    string = json_string(ascii);
    free(ascii);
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

void json_print(json_t *report, int indent)
{
    progress_clear();
    json_dumpf(report, stdout, JSON_INDENT(indent) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(report);
}
