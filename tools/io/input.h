/* The bytes of a file or of standard input, unpacked if they start as gzip or xz does. */
#ifndef TOOLS_IO_INPUT_H
#define TOOLS_IO_INPUT_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct input input;

/* "-" is standard input. Errors, here and in reading, are INVALID or OUT_OF_MEMORY. */
devpool_status input_open(const char *path, input **in);
void input_close(input *in);

/* Fills the buffer; gives less only at the end. */
devpool_status input_read(input *in, void *buffer, size_t size, size_t *got);

/* For messages. */
const char *input_name(const input *in);

/* Whether the end came in the middle of a compressed stream. */
bool input_cut_short(const input *in);

#endif
