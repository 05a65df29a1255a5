#include "core/size.h"

#include "core/text.h"
#include <stdio.h>
#include <string.h>

typedef struct number {
    uint64_t whole;
    long double fraction;
} number;

static const char *const too_large = "it is too large";

static const char *parse_number(const char **cursor, number *out)
{
    const char *c = *cursor;
    number n = {0, 0};
    int digits = 0;
    if (*c == '-')
        return "it is negative";
    if (*c == '+')
        c++;
    for (; dp_is_digit(*c); c++, digits++)
        if (__builtin_mul_overflow(n.whole, 10, &n.whole) ||
            __builtin_add_overflow(n.whole, *c - '0', &n.whole))
            return too_large;
    if (*c == '.') {
        long double scale = 1;
        for (c++; dp_is_digit(*c); c++, digits++) {
            n.fraction = n.fraction * 10 + (*c - '0');
            scale *= 10;
        }
        n.fraction /= scale;
    }
    if (!digits)
        return "it does not start with a number";
    if (*c == ',')
        return "a comma is ambiguous: write 1.5G or 1500M";
    *cursor = c;
    *out = n;
    return NULL;
}

/* The unit's power of two, or -1. */
static int parse_unit(const char *unit)
{
    static const char prefixes[] = "kmgtp";
    if (!*unit || !strcmp(unit, "b") || !strcmp(unit, "byte") || !strcmp(unit, "bytes"))
        return 0;
    const char *prefix = strchr(prefixes, *unit++);
    if (!prefix ||
        (*unit && strcmp(unit, "b") != 0 && strcmp(unit, "i") != 0 && strcmp(unit, "ib") != 0))
        return -1;
    return 10 * (int)(prefix - prefixes + 1);
}

const char *dp_size_parse(const char *text, dp_size *size)
{
    char clean[64];
    if (!dp_text_clean(text, clean, sizeof clean))
        return "it is longer than 63 characters";
    if (!*clean || !strcmp(clean, "none") || !strcmp(clean, "unlimited")) {
        *size = (dp_size){0, 0};
        return NULL;
    }

    const char *c = clean;
    number n;
    const char *problem = parse_number(&c, &n);
    if (problem)
        return problem;
    while (*c == ' ' || *c == '\t' || !strncmp(c, "\xc2\xa0", 2))
        c += *c == '\xc2' ? 2 : 1;

    if (!strcmp(c, "%")) {
        if (n.whole + n.fraction > 100)
            return "it is more than 100%";
        *size = (dp_size){0, (double)(n.whole + n.fraction)};
        return NULL;
    }
    int shift = parse_unit(c);
    if (shift < 0)
        return "its unit is not one of K, M, G, T, P or %";
    if (shift == 0 && n.fraction > 0)
        return "a fraction needs a unit, as in 0.5G or 50%";
    if (n.whole >= (UINT64_MAX >> 1 >> shift))
        return too_large;
    size_t bytes = (n.whole << shift) + (size_t)(n.fraction * (long double)(1ull << shift));
    if (!bytes && n.fraction > 0)
        return "it is less than one byte";
    *size = (dp_size){bytes, 0};
    return NULL;
}

size_t dp_size_resolve(dp_size size, size_t total)
{
    /* A tiny share must not round to 0, which means no limit. */
    if (size.percent > 0)
        return dp_max(1, (size_t)((long double)total * size.percent / 100));
    return size.bytes;
}

dp_size_text dp_size_format(size_t bytes)
{
    dp_size_text out;
    if (bytes < DP_KIB) {
        snprintf(out.text, sizeof out.text, "%u B", (unsigned)bytes);
        return out;
    }
    unsigned step = dp_log2(bytes) / 10;
    unsigned hundredths = (unsigned)((double)bytes / (double)(1ull << 10 * step) * 100 + 0.5);
    char prefix = " KMGTPE"[step];
    if (bytes & ((1ull << 10 * step) - 1))
        snprintf(out.text, sizeof out.text, "%u.%02u %ciB", hundredths / 100, hundredths % 100,
                 prefix);
    else
        snprintf(out.text, sizeof out.text, "%u %ciB", hundredths / 100, prefix);
    return out;
}
