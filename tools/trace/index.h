/* A hash table from nonzero 64-bit keys to nonzero numbers. A zeroed one is empty. */
#ifndef TOOLS_TRACE_INDEX_H
#define TOOLS_TRACE_INDEX_H

#include <devpool/status.h>
#include <stddef.h>
#include <stdint.h>

typedef struct key_index {
    struct index_entry *entries;
    size_t capacity;
    size_t count;
} key_index;

/* Both give 0 for a key that is not there. */
uint32_t index_find(const key_index *index, uint64_t key);
uint32_t index_take(key_index *index, uint64_t key);

/* The key must be new. */
devpool_status index_add(key_index *index, uint64_t key, uint32_t value);

void index_destroy(key_index *index);

#endif
