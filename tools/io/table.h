/* A CSV file with named columns, as programs, people and spreadsheets write it: any of four
 * separators, titles above the header, blank rows, '#' comments, the header repeated, and columns
 * in any order and letter case. */
#ifndef TOOLS_IO_TABLE_H
#define TOOLS_IO_TABLE_H

#include "core/error.h"
#include "io/lines.h"

#define TABLE_MAX_COLUMNS 16

typedef struct table_column {
    const char *name;
    bool optional;
} table_column;

typedef struct table_format {
    const char *kind; /* "an RMM log" */
    const table_column *columns;
    int column_count;
    /* Optional. Sees each line above the header, and says what the file is if that line shows it
     * to be something that people bring by mistake. */
    const char *(*mistaken_for)(slice line);
} table_format;

typedef struct table table;

/* Reads as far as the header. `path` and `format` must outlive the table. */
devpool_status table_open(const char *path, const table_format *format, table **opened);
void table_close(table *t);

/* Gives the next row's cells, in the format's order and without blanks around them, valid until
 * the next call; NULL at the end. An optional column that the file lacks has empty cells. */
devpool_status table_next(table *t, const slice **cells);

/* Sets the last error to the message, after the file's name and the row's line. */
void table_set_error(const table *t, const char *format, ...) DP_PRINTF(2);
#define table_fail(t, ...) (table_set_error(t, __VA_ARGS__), DEVPOOL_ERROR_INVALID)

/* Fails with "<column> '<cell>' <complaint>". */
devpool_status table_bad_cell(const table *t, int column, const char *complaint);

/* Whether a row that could not be used is what a crash leaves: the file ends inside it, with fields
 * missing or the last one unfinished. */
bool table_row_looks_cut(const table *t);

const lines *table_lines(const table *t);

/* Ignores letter case, and takes '_' and '-' for a space. `word` is letters and spaces. */
bool cell_is(slice cell, const char *word);

#endif
