#include "core/text.h"

#include "core/size.h"
#include <string.h>

static char lower(char c)
{
    return (char)(c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c);
}

static void trim(const char **start, const char **end)
{
    while (*start < *end && strchr(" \t\r\n", **start))
        ++*start;
    while (*start < *end && strchr(" \t\r\n", (*end)[-1]))
        --*end;
}

bool dp_text_clean(const char *text, char *clean, size_t capacity)
{
    if (!strncmp(text, "\xef\xbb\xbf", 3))
        text += 3;
    const char *end = text + strlen(text);
    trim(&text, &end);
    if (end - text >= 2 && (*text == '"' || *text == '\'') && end[-1] == *text) {
        text++;
        end--;
        trim(&text, &end);
    }
    if ((size_t)(end - text) >= capacity)
        return false;
    while (text < end)
        *clean++ = lower(*text++);
    *clean = '\0';
    return true;
}

unsigned dp_text_distance(const char *a, const char *b)
{
    enum {
        LONGEST = 64
    };
    size_t row[LONGEST + 1];
    size_t length = strnlen(b, LONGEST);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (size_t i = 0; a[i] && i < LONGEST; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t replace = diagonal + (lower(a[i]) != lower(b[j - 1]));
            diagonal = row[j];
            row[j] = dp_min(replace, dp_min(row[j], row[j - 1]) + 1);
        }
    }
    return (unsigned)row[length];
}
