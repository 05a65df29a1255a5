/* Text as people type it. Nothing here depends on the locale. */
#ifndef DP_CORE_TEXT_H
#define DP_CORE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Copies `text` in lower case, without a BOM and the blanks and quotes around it that env files
 * leave behind. False if it does not fit. */
bool dp_text_clean(const char *text, char *clean, size_t capacity);

/* The same, keeping the letter case. */
bool dp_text_trim(const char *text, char *clean, size_t capacity);

/* The length of the UTF-8 character at `text`, or 0 if the bytes there are not one. */
size_t dp_utf8_length(const char *text);

/* Reads "30", "1.5 s", "250ms", "2m" or "1h", in lower case. Returns NULL, or what is wrong. */
const char *dp_duration_parse(const char *text, uint64_t *milliseconds);

/* The number of single-character edits between two names, ignoring letter case. */
unsigned dp_text_distance(const char *a, const char *b);

static inline bool dp_is_digit(char c)
{
    return c >= '0' && c <= '9';
}

#endif
