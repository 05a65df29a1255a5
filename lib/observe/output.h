/* Naming and writing the files that tell about a process, and writing JSON. */
#ifndef DP_OBSERVE_OUTPUT_H
#define DP_OBSERVE_OUTPUT_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* "job.csv" and "gpu0" give "job.PID.gpu0.csv". `attempt` is 1, or tells it from a file that
 * exists, as when each run in a container has the same PID. */
void dp_output_name(char *name, size_t capacity, const char *pattern, const char *part,
                    unsigned attempt);

/* Has `print` write a file, which is replaced in one step and only once it is whole. A pipe, a
 * device or a link is written through. Errors: SYSTEM, and those of `print`. */
typedef devpool_status dp_printer(FILE *out, const void *arg);
devpool_status dp_output_write(const char *path, dp_printer *print, const void *arg);

/* Errors are left for ferror. Nothing depends on the locale. A key is NULL inside an array. */
typedef struct dp_json {
    FILE *out;
    bool needs_comma;
} dp_json;

void dp_json_open(dp_json *json, const char *key, char bracket);
void dp_json_close(dp_json *json, char bracket);
void dp_json_number(dp_json *json, const char *key, uint64_t number);
void dp_json_flag(dp_json *json, const char *key, bool flag);
/* A string, since many readers of JSON keep only 53 bits of a number. */
void dp_json_address(dp_json *json, const char *key, uintptr_t address);
/* NULL gives null. A byte that is not UTF-8 becomes '?'. */
void dp_json_text(dp_json *json, const char *key, const char *text);

#endif
