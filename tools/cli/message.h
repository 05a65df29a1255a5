/* Text for people: messages and progress on standard error, and users' text made safe to print. */
#ifndef TOOLS_CLI_MESSAGE_H
#define TOOLS_CLI_MESSAGE_H

#include "core/error.h"
#include <stdarg.h>
#include <stdbool.h>

/* One line, with the command's name before it and no control characters in it. */
void message(const char *format, ...) DP_PRINTF(1);
void vmessage(const char *format, va_list values) __attribute__((format(printf, 1, 0)));

/* Shows the library's log as messages, which keeps it out of a progress line, or drops it. */
void message_show_log(bool is_shown);

/* Says what a long run is doing. Call it often: it is silent for the first second, then rewrites
 * one line on a terminal, or adds a line every few seconds elsewhere. */
void progress(const char *format, ...) DP_PRINTF(1);
void progress_clear(void);

/* reallocarray, for output that would be wrong with a part missing. */
void *resize_or_exit(void *items, size_t count, size_t size);

/* Replaces each byte that is no part of a UTF-8 character with '?'. */
void mend_utf8(char *text);

/* For printf("%s", printable(name).text). */
typedef struct printable_text {
    char text[1024];
} printable_text;
printable_text printable(const char *text);

#endif
