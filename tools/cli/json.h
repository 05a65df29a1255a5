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

/* Writes the report to standard output, and frees it. `indent` 0 keeps it on one line. */
void json_print(json_t *report, int indent);

#endif
