/* Whole numbers in text that need not end in a NUL. Unlike strtoull, these refuse signs, blanks and
 * overflow, and they are several times as fast. */
#ifndef TOOLS_IO_NUMBER_H
#define TOOLS_IO_NUMBER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline bool parse_decimal(const char *text, size_t length, uint64_t *value)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < length; i++) {
        unsigned digit = (unsigned char)text[i] - (unsigned)'0';
        if (digit > 9 || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, digit, &sum))
            return false;
    }
    *value = sum;
    return length > 0;
}

/* With or without "0x". */
static inline bool parse_hex(const char *text, size_t length, uint64_t *value)
{
    size_t start = length > 2 && text[0] == '0' && (text[1] | 0x20) == 'x' ? 2 : 0;
    uint64_t sum = 0;
    bool bad = length == 0;
    /* Digits and letters come in no order that a branch could predict. */
    for (size_t i = start; i < length; i++) {
        unsigned c = (unsigned char)text[i];
        bad |= (c - '0' > 9) & ((c | 0x20) - 'a' > 5);
        bad |= sum >> 60 != 0;
        sum = sum << 4 | ((c & 0xf) + 9 * (c >> 6));
    }
    if (!bad)
        *value = sum;
    return !bad;
}

#endif
