/* Sizes as people write them. */
#ifndef DP_CORE_SIZE_H
#define DP_CORE_SIZE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DP_KIB ((size_t)1 << 10)
#define DP_MIB ((size_t)1 << 20)
#define DP_GIB ((size_t)1 << 30)

/* Bytes, or a share of some total. Both zero means "none". */
typedef struct dp_size {
    size_t bytes;
    double percent;
} dp_size;

/* Reads "8G", "8 GiB", "0.5g", "50%", "4096", "none" or "". Units are powers of 1024. Returns NULL,
 * or a static phrase that says what is wrong. Does not depend on the locale. */
const char *dp_size_parse(const char *text, dp_size *size);

size_t dp_size_resolve(dp_size size, size_t total);

/* For messages: printf("%s", dp_size_format(n).text). */
typedef struct dp_size_text {
    char text[24];
} dp_size_text;
dp_size_text dp_size_format(size_t bytes);

static inline bool dp_is_power2(size_t n)
{
    return n && !(n & (n - 1));
}

/* `n` is not 0. */
static inline unsigned dp_log2(size_t n)
{
    return 63u ^ (unsigned)__builtin_clzll(n);
}

/* `unit` is a power of two. */
static inline size_t dp_round_up(size_t n, size_t unit)
{
    return (n + unit - 1) & ~(unit - 1);
}

static inline size_t dp_round_down(size_t n, size_t unit)
{
    return n & ~(unit - 1);
}

static inline size_t dp_min(size_t a, size_t b)
{
    return a < b ? a : b;
}

static inline size_t dp_max(size_t a, size_t b)
{
    return a > b ? a : b;
}

/* a - b, or 0. */
static inline size_t dp_excess(size_t a, size_t b)
{
    return a > b ? a - b : 0;
}

#endif
