#include "plan/sort.h"
#include <string.h>

#define FEW 48

static void insert_each(dp_keyed *pairs, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        dp_keyed pair = pairs[i];
        size_t at = i;
        for (; at && pairs[at - 1].key > pair.key; at--)
            pairs[at] = pairs[at - 1];
        pairs[at] = pair;
    }
}

void dp_sort_keyed(dp_keyed *pairs, size_t count)
{
    if (count <= FEW) {
        insert_each(pairs, count);
        return;
    }
    uint64_t differing = 0;
    for (size_t i = 0; i < count; i++)
        differing |= pairs[i].key ^ pairs[0].key;
    dp_keyed *from = pairs, *to = pairs + count;
    for (unsigned shift = 0; shift < 64; shift += 8) {
        if (!(uint8_t)(differing >> shift))
            continue;
        size_t starts[257] = {0};
        for (size_t i = 0; i < count; i++)
            starts[(uint8_t)(from[i].key >> shift) + 1]++;
        for (size_t digit = 1; digit < 256; digit++)
            starts[digit] += starts[digit - 1];
        for (size_t i = 0; i < count; i++)
            to[starts[(uint8_t)(from[i].key >> shift)]++] = from[i];
        dp_keyed *sorted = to;
        to = from;
        from = sorted;
    }
    if (from != pairs)
        memcpy(pairs, from, count * sizeof *pairs);
}
