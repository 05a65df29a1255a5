/* Tables for people, with columns as wide as their text. */
#ifndef TOOLS_CLI_GRID_H
#define TOOLS_CLI_GRID_H

#include "core/error.h"
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef enum tint {
    PLAIN,
    BOLD,
    YELLOW,
    RED
} tint;

/* Whether standard output is a terminal that wants colour. */
bool wants_colour(void);

/* Marks in front of a heading say more about its column:
 *   >  it is aligned right
 *   ?  it is left out if all its cells are "-"
 *   ~  its text may be cut, to fit the width
 *   *  it may be left out, to fit the width */
typedef struct grid {
    const char *const *headings; /* end with NULL */
    size_t width;                /* no line is wider, and sizes are brief; 0 for no bound */
    struct grid_cell *cells;
    size_t count, capacity;
} grid;

/* Each adds the next cell, row by row. The text is made safe for a terminal. */
void grid_add(grid *g, const char *format, ...) DP_PRINTF(2);
void grid_size(grid *g, uint64_t bytes);
void grid_limit(grid *g, uint64_t bytes); /* 0 is "none" */
void grid_share(grid *g, double share);

/* Colours the last cell. */
void grid_tint(grid *g, tint colour);

/* Prints a table that has rows, after a blank line if `spaced`, and empties it. Gives the number of
 * lines. */
size_t grid_print(grid *g, FILE *to, bool spaced);

/* Prints as much of the text as fits in `width`, which may be 0 for all, and a newline. */
void print_line(const char *text, size_t width, FILE *to);

#endif
