/* MiniMalloc's CSV. */
#ifndef TOOLS_PLAN_CSV_H
#define TOOLS_PLAN_CSV_H

#include "plan/file.h"

/* What a first look at a file shows. It is opened again to be read. */
typedef struct plan_header {
    bool is_trace, is_csv;
    const char *id, *lower, *upper; /* which of their names these columns have */
    uint64_t hidden_row_at;         /* the first comment that could be a buffer's row, or 0 */
} plan_header;

/* Leaves any error to the reader. */
plan_header plan_find_header(const char *path);

devpool_status plan_read_csv(const char *path, const plan_header *header, const plan_reading *how,
                             plan_file *file);

#endif
