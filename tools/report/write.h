/* Writing a report. */
#ifndef TOOLS_REPORT_WRITE_H
#define TOOLS_REPORT_WRITE_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stdio.h>

/* Prints the page for a model. */
devpool_status report_print_page(FILE *to, const void *model);

/* Whether both name one regular file, so that writing one would replace the other. */
bool is_same_file(const char *a, const char *b);

#endif
