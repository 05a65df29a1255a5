/* The lines of a text file, whatever its line ends and byte-order mark. */
#ifndef TOOLS_IO_LINES_H
#define TOOLS_IO_LINES_H

#include "io/input.h"
#include <stdint.h>

#define MAX_LINE_BYTES ((size_t)1 << 20)

/* Not NUL-terminated. */
typedef struct slice {
    const char *text;
    size_t length;
} slice;

typedef struct lines {
    input *in;
    uint64_t number;   /* of the last line given, from 1 */
    bool unterminated; /* the file ended inside that line */

    char *buffer;
    size_t start; /* the unread part of the buffer */
    size_t end;
    bool ended;
    bool has_returns; /* the buffer holds a carriage return */
    int utf16_low;    /* where the low byte of a UTF-16 unit is, or -1 for 8-bit text */
} lines;

/* `path` must outlive the reader. Close it after a failure too. */
devpool_status lines_open(lines *reader, const char *path);
void lines_close(lines *reader);

/* Gives a line without its ending, valid until the next call; its text is NULL at the end. */
devpool_status lines_next(lines *reader, slice *line);

#endif
