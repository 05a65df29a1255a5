#include "trace/index.h"
#include "core/error.h"
#include "core/size.h"
#include <stdlib.h>

typedef struct index_entry {
    uint64_t key;
    uint32_t value;
} index_entry;

static size_t home_of(const key_index *index, uint64_t key)
{
    /* Pointers share their low bits, so use the product's high ones. */
    return key * 0x9e3779b97f4a7c15u >> (64 - dp_log2(index->capacity));
}

/* Where the key is, or the gap where it would go. */
static size_t probe(const key_index *index, uint64_t key)
{
    size_t at = home_of(index, key);
    while (index->entries[at].key && index->entries[at].key != key)
        at = (at + 1) & (index->capacity - 1);
    return at;
}

uint32_t index_find(const key_index *index, uint64_t key)
{
    return index->count ? index->entries[probe(index, key)].value : 0;
}

uint32_t index_take(key_index *index, uint64_t key)
{
    if (!index->count)
        return 0;
    size_t gap = probe(index, key);
    uint32_t value = index->entries[gap].value;
    if (!value)
        return 0;

    /* Pull back the entries that the gap would cut off from their homes. */
    size_t mask = index->capacity - 1;
    for (size_t at = (gap + 1) & mask; index->entries[at].key; at = (at + 1) & mask) {
        if (((at - home_of(index, index->entries[at].key)) & mask) >= ((at - gap) & mask)) {
            index->entries[gap] = index->entries[at];
            gap = at;
        }
    }
    index->entries[gap] = (index_entry){0};
    index->count--;
    return value;
}

static devpool_status grow(key_index *index)
{
    key_index larger = {.capacity = dp_max(2 * index->capacity, 64), .count = index->count};
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (!larger.entries)
        return dp_fail_metadata();
    for (size_t i = 0; i < index->capacity; i++)
        if (index->entries[i].key)
            larger.entries[probe(&larger, index->entries[i].key)] = index->entries[i];
    free(index->entries);
    *index = larger;
    return DEVPOOL_OK;
}

devpool_status index_add(key_index *index, uint64_t key, uint32_t value)
{
    if (2 * index->count >= index->capacity)
        DP_TRY(grow(index));
    index->entries[probe(index, key)] = (index_entry){key, value};
    index->count++;
    return DEVPOOL_OK;
}

void index_destroy(key_index *index)
{
    free(index->entries);
}
