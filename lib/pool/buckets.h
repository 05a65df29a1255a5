/* Free ranges by size: two levels of buckets with bitmaps, so every step takes constant time. This
 * knows sizes and nothing else. */
#ifndef DP_POOL_BUCKETS_H
#define DP_POOL_BUCKETS_H

#include "core/lock.h"
#include "core/size.h"
#include "pool/range.h"

#define DP_COLUMN_BITS 5
#define DP_COLUMNS (1u << DP_COLUMN_BITS)
#define DP_ROWS 43

/* Ranges are at least DP_COLUMNS bytes, and smaller than this. */
#define DP_RANGE_LIMIT ((size_t)1 << (DP_ROWS + DP_COLUMN_BITS))

/* One more list, for ranges that are to be used only when nothing else fits. */
#define DP_LAST_RESORT (DP_ROWS * DP_COLUMNS)

/* How far the fast path looks in a bucket whose ranges may be too small. */
#define DP_QUICK_LOOK 8

typedef struct dp_buckets {
    uint64_t rows;
    uint32_t columns[DP_ROWS + 1];
    dp_range *lists[DP_LAST_RESORT + 1];
} dp_buckets;

DP_INLINE unsigned dp_bucket_of(size_t size)
{
    unsigned row = dp_log2(size) - DP_COLUMN_BITS;
    return (row << DP_COLUMN_BITS) + (unsigned)(size >> row) - DP_COLUMNS;
}

DP_INLINE void dp_buckets_insert(dp_buckets *buckets, dp_range *range, unsigned bucket)
{
    dp_range *first = buckets->lists[bucket];
    range->bucket = (uint16_t)bucket;
    range->previous = NULL;
    range->next = first;
    (first ? first : range)->previous = first ? range : NULL;
    buckets->lists[bucket] = range;
    buckets->columns[bucket / DP_COLUMNS] |= 1u << bucket % DP_COLUMNS;
    buckets->rows |= 1ull << bucket / DP_COLUMNS;
}

DP_INLINE void dp_buckets_remove(dp_buckets *buckets, dp_range *range)
{
    unsigned bucket = range->bucket, row = bucket / DP_COLUMNS;
    dp_range *next = range->next, *previous = range->previous;
    *(previous ? &previous->next : &buckets->lists[bucket]) = next;
    (next ? next : range)->previous = previous;
    /* Whether a list empties is hard to predict, so there is no branch on it. */
    buckets->columns[row] &= ~((uint32_t)(!next & !previous) << bucket % DP_COLUMNS);
    buckets->rows &= ~((uint64_t)!buckets->columns[row] << row);
}

/* Puts a range that is filed already at the head of `bucket`. */
DP_INLINE void dp_buckets_move(dp_buckets *buckets, dp_range *range, unsigned bucket)
{
    if (buckets->lists[bucket] == range)
        return;
    dp_buckets_remove(buckets, range);
    dp_buckets_insert(buckets, range, bucket);
}

/* The head of the first list after `bucket` that has one. The last resort comes last. */
DP_INLINE dp_range *dp_buckets_above(const dp_buckets *buckets, unsigned bucket)
{
    unsigned row = bucket / DP_COLUMNS;
    uint32_t columns = buckets->columns[row] & ~1u << bucket % DP_COLUMNS;
    if (!columns) {
        uint64_t rows = buckets->rows & ~1ull << row;
        if (!rows)
            return NULL;
        row = (unsigned)__builtin_ctzll(rows);
        columns = buckets->columns[row];
    }
    return buckets->lists[row * DP_COLUMNS + (unsigned)__builtin_ctz(columns)];
}

DP_INLINE dp_range *dp_list_fit(dp_range *range, size_t size, size_t look)
{
    for (; range && look; range = range->next, look--)
        if (range->size >= size)
            return range;
    return NULL;
}

/* A range of at least `size` from the lowest bucket that has one among its first `look`. */
DP_INLINE dp_range *dp_buckets_fit(const dp_buckets *buckets, size_t size, size_t look)
{
    unsigned bucket = dp_bucket_of(size);
    dp_range *range = dp_list_fit(buckets->lists[bucket], size, look);
    return range ? range : dp_list_fit(dp_buckets_above(buckets, bucket), size, look);
}

static inline dp_range *dp_buckets_exact(const dp_buckets *buckets, size_t size)
{
    dp_range *range = buckets->lists[dp_bucket_of(size)];
    while (range && range->size != size)
        range = range->next;
    return range;
}

/* Walk the ranges of about `size` and more, smaller ones first. */
static inline dp_range *dp_buckets_first(const dp_buckets *buckets, size_t size)
{
    unsigned bucket = dp_bucket_of(dp_max(size, DP_COLUMNS));
    return buckets->lists[bucket] ? buckets->lists[bucket] : dp_buckets_above(buckets, bucket);
}

static inline dp_range *dp_buckets_next(const dp_buckets *buckets, const dp_range *range)
{
    return range->next ? range->next : dp_buckets_above(buckets, range->bucket);
}

#endif
