/* A census as tables for people. */
#ifndef TOOLS_SERVICE_TABLES_H
#define TOOLS_SERVICE_TABLES_H

#include "cli/json.h"
#include <stdbool.h>

typedef struct table_style {
    bool buckets;
    size_t width; /* 0 for no bound */
    size_t shift; /* how many bytes of each command line have scrolled out to the left */
} table_style;

/* `report` comes from selection_apply. Gives the number of lines above the processes. */
size_t tables_print(const json_t *report, const table_style *style, FILE *to);

/* The largest `shift` that leaves some of the longest command line. */
size_t tables_most_shift(const json_t *report);

/* What `limit` and `trim` leave behind. */
void tables_print_outcome(const json_t *report);

/* What `sleep` or `wake` has moved. */
void tables_print_move(const json_t *report, bool is_wake);

#endif
