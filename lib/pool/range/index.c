#include "pool/range/index.h"

#include "core/size.h"
#include <stdlib.h>

bool dp_index_reserve(dp_index *index)
{
    if (index->count < index->capacity)
        return true;
    dp_index old = *index;
    size_t capacity = dp_max(256, old.capacity * 2);
    dp_range **chains = calloc(capacity * DP_CHAINS_PER_BLOCK, sizeof(dp_range *));
    if (!chains)
        return false;
    index->chains = chains;
    index->count = 0;
    index->capacity = capacity;
    index->shift = 64 - dp_log2(capacity * DP_CHAINS_PER_BLOCK);
    /* Neighbouring addresses are 1.618 chains apart. So a large index is not all cache misses, and
     * yet blocks whose size is a power of two do not pile up in a few chains. */
    index->factor = (1ull << index->shift) + (DP_GOLDEN_RATIO >> (64 - index->shift));
    for (size_t i = 0; i < old.capacity * DP_CHAINS_PER_BLOCK; i++) {
        for (dp_range *block = old.chains[i], *next; block; block = next) {
            next = block->next;
            dp_index_insert(index, block);
        }
    }
    free(old.chains);
    return true;
}

/* Tries each place where a block of the kind could start, back to `reach` below the address. */
static dp_range *step_back(dp_index *index, uintptr_t address, bool large, size_t reach)
{
    size_t step = (size_t)1 << (large ? DP_LARGE_SHIFT : index->alignment_shift);
    for (size_t back = 0; back < reach + step && back <= address; back += step)
        for (dp_range *block = *dp_index_chain(index, address - back, large); block;
             block = block->next)
            if (address - block->start < block->size)
                return block;
    return NULL;
}

dp_range *dp_index_find_around(dp_index *index, uintptr_t address, size_t largest)
{
    dp_range *block = *dp_index_find(index, address);
    bool likely_small = !index->small_size || address - index->small_start < index->small_size;
    for (int round = 0; round < 2 && !block && index->count; round++) {
        bool large = round == likely_small;
        block = step_back(index, address, large, large ? largest : DP_LARGE_SIZE);
    }
    return block;
}
