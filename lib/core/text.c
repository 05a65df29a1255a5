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

bool dp_text_trim(const char *text, char *clean, size_t capacity)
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
    memcpy(clean, text, (size_t)(end - text));
    clean[end - text] = '\0';
    return true;
}

bool dp_text_clean(const char *text, char *clean, size_t capacity)
{
    if (!dp_text_trim(text, clean, capacity))
        return false;
    for (; *clean; clean++)
        *clean = lower(*clean);
    return true;
}

size_t dp_utf8_length(const char *text)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *c = (const unsigned char *)text;
    if (*c < 0xc0 || *c >= 0xf8)
        return *c < 0x80;
    size_t length = *c < 0xe0 ? 2 : *c < 0xf0 ? 3 : 4;
    uint32_t code = *c & 0x7fu >> length;
    for (size_t i = 1; i < length; i++) {
        if ((c[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (c[i] & 0x3f);
    }
    bool is_surrogate = code >= 0xd800 && code < 0xe000;
    return code < least[length] || code > 0x10ffff || is_surrogate ? 0 : length;
}

const char *dp_duration_parse(const char *text, uint64_t *milliseconds)
{
    static const struct {
        const char *name;
        double milliseconds;
    } units[] = {{"", 1e3},  {"ms", 1},    {"s", 1e3}, {"sec", 1e3},
                 {"m", 6e4}, {"min", 6e4}, {"h", 36e5}};
    double number = 0, scale = 1;
    int digits = 0;
    for (; dp_is_digit(*text); text++, digits++)
        number = number * 10 + (*text - '0');
    if (*text == '.') {
        for (text++; dp_is_digit(*text); text++, digits++) {
            scale /= 10;
            number += scale * (*text - '0');
        }
    }
    text += strspn(text, " ");
    for (size_t i = 0; digits && i < sizeof units / sizeof *units; i++) {
        if (strcmp(text, units[i].name) != 0)
            continue;
        if (number * units[i].milliseconds > 24 * 36e5)
            return "it is more than 24 hours";
        *milliseconds = (uint64_t)(number * units[i].milliseconds + 0.999);
        return NULL;
    }
    return "it is not a time such as 500ms, 30s or 2m";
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
