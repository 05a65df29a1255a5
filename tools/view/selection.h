/* Which part of the machine `stats` and `top` show, and in what order. */
#ifndef TOOLS_VIEW_SELECTION_H
#define TOOLS_VIEW_SELECTION_H

#include "cli/json.h"
#include <stdbool.h>

typedef enum sort_key {
    BY_MEMORY,
    BY_USER,
    BY_GROUP,
    BY_DEVICE,
    BY_AGE,
    BY_PID,
    SORT_KEY_COUNT
} sort_key;
extern const char *const sort_key_names[SORT_KEY_COUNT];

typedef enum filter {
    ONLY_USER,  /* a name or a uid */
    ONLY_GROUP, /* devpool's, not a Unix group */
    ONLY_DEVICE,
    FILTER_COUNT
} filter;

typedef struct selection {
    char only[FILTER_COUNT][256]; /* "" for all */
    sort_key sort;
    bool reversed;
} selection;

/* A copy of the report with only the selected, in order. It may have "filtered", and has "rows":
 * one for each GPU of each process, or for a process with none, each host device. A row has
 * "process" and "device", and where they are known "used_bytes", and devpool's "held_bytes",
 * "live_bytes" and "limit_bytes". */
json_t *selection_apply(const selection *s, const json_t *report);

/* Moves a filter on to the next value that the report has, and after the last to none. */
void selection_advance(selection *s, filter which, const json_t *report);

#endif
