/* A planning problem, and perhaps its plan, as MiniMalloc's CSV or a trace gives it. */
#ifndef TOOLS_PLAN_FILE_H
#define TOOLS_PLAN_FILE_H

#include "core/error.h"
#include <devpool/plan.h>
#include <stdbool.h>
#include <stdio.h>

#define PLAN_MAX_ID_BYTES 1024
/* What a pool gives every block of a card. */
#define PLAN_TRACE_ALIGNMENT 256

typedef struct plan_row {
    size_t id;     /* where it starts in `ids` */
    uint64_t line; /* 0 in a trace */
} plan_row;

typedef struct plan_file {
    devpool_plan_buffer *buffers;
    plan_row *rows;
    size_t *offsets;
    size_t count, capacity;
    char *ids;
    size_t id_bytes, id_capacity;
    size_t total_bytes; /* of the sizes and alignments */

    bool has_gaps;      /* in some lifetime; they are not used */
    size_t offset_rows; /* how many rows have an offset */
} plan_file;

typedef struct plan_reading {
    size_t alignment;   /* for buffers that have none; 0 for the format's own */
    bool needs_offsets; /* every row must have one */
} plan_reading;

/* Reads either format from a file, a pipe or "-". Destroy `file` after a failure too.
 * Errors: INVALID, with the file's name and line; OUT_OF_MEMORY; SYSTEM. */
devpool_status plan_file_read(const char *path, const plan_reading *how, plan_file *file);
void plan_file_destroy(plan_file *file);

/* Whether it is a regular file with the header of MiniMalloc's CSV. */
bool plan_file_is_likely(const char *path);

/* Prints a plan_file as MiniMalloc's CSV, with its offsets. */
devpool_status plan_file_print(FILE *to, const void *arg);

static inline const char *plan_id(const plan_file *file, size_t buffer)
{
    return file->ids + file->rows[buffer].id;
}

/* Says what a verdict found wrong, with ids and lines. */
typedef struct plan_fault_text {
    char text[DP_MESSAGE_MAX];
} plan_fault_text;
plan_fault_text plan_describe_fault(const plan_file *file, const devpool_plan_verdict *verdict);

/* For the readers, which add to the error where in the file it is. */
devpool_status plan_file_add(plan_file *file, const char *id, size_t id_length, uint64_t line,
                             devpool_plan_buffer buffer);

#endif
