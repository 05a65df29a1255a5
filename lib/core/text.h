/* Text as people type it. Nothing here depends on the locale. */
#ifndef DP_CORE_TEXT_H
#define DP_CORE_TEXT_H

#include <stdbool.h>
#include <stddef.h>

/* Copies `text` in lower case, without a BOM and the blanks and quotes around it that env files
 * leave behind. False if it does not fit. */
bool dp_text_clean(const char *text, char *clean, size_t capacity);

/* The number of single-character edits between two names, ignoring letter case. */
unsigned dp_text_distance(const char *a, const char *b);

static inline bool dp_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

#endif
