/* Live blocks by address. */
#ifndef DP_POOL_RANGE_INDEX_H
#define DP_POOL_RANGE_INDEX_H

#include "core/lock.h"
#include "pool/range/range.h"

/* With this many chains for each block, few are longer than one. */
#define DP_CHAINS_PER_BLOCK 4

typedef struct dp_index {
    dp_range **chains;
    size_t count, capacity;
    uint64_t factor;
    unsigned shift;
    unsigned alignment_shift;          /* set by the owner */
    uintptr_t small_start, small_size; /* where small blocks are likely to be; may be unset */
} dp_index;

/* Makes room for one more block. */
bool dp_index_reserve(dp_index *index);
/* The block around an address, or NULL. No block is larger than `largest`. */
dp_range *dp_index_find_around(dp_index *index, uintptr_t address, size_t largest);

/* Large blocks are indexed by the MiB that they start in, so that the block around a pointer can
 * be found by stepping back. */
DP_INLINE dp_range **dp_index_chain(dp_index *index, uintptr_t address, bool large)
{
    uint64_t key = address >> (large ? DP_LARGE_SHIFT : index->alignment_shift);
    return &index->chains[key * index->factor >> index->shift];
}

/* Where the block that starts at `address` is linked. That link is NULL if there is none. */
DP_INLINE dp_range **dp_index_find(dp_index *index, uintptr_t address)
{
    bool large = address - index->small_start >= index->small_size;
    dp_range **link = dp_index_chain(index, address, large);
    while (*link && (*link)->start != address)
        link = &(*link)->next;
    if (dp_likely(*link))
        return link;
    link = dp_index_chain(index, address, !large);
    while (*link && (*link)->start != address)
        link = &(*link)->next;
    return link;
}

DP_INLINE void dp_index_insert(dp_index *index, dp_range *block)
{
    dp_range **chain = dp_index_chain(index, block->start, block->size >= DP_LARGE_SIZE);
    block->next = *chain;
    *chain = block;
    index->count++;
}

DP_INLINE dp_range *dp_index_remove(dp_index *index, dp_range **link)
{
    dp_range *block = *link;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a live block is always found */
    *link = block->next;
    index->count--;
    return block;
}

#endif
