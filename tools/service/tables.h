/* A census as tables for people. */
#ifndef TOOLS_SERVICE_TABLES_H
#define TOOLS_SERVICE_TABLES_H

#include "cli/json.h"
#include <stdbool.h>

void tables_print(const json_t *report, bool with_buckets, FILE *to);

/* What `limit` and `trim` leave behind. */
void tables_print_outcome(const json_t *report);

#endif
