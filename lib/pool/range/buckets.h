/* Free ranges by size: two levels of buckets with bitmaps, so every step takes constant time. This
 * knows sizes and nothing else. */
#ifndef DP_POOL_RANGE_BUCKETS_H
#define DP_POOL_RANGE_BUCKETS_H

#include "core/lock.h"
#include "core/size.h"
#include "pool/range/range.h"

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

DP_INLINE size_t dp_bucket_of(size_t size)
{
    size_t row = dp_log2(size) - DP_COLUMN_BITS;
    return (row << DP_COLUMN_BITS) + (size >> row) - DP_COLUMNS;
}

DP_INLINE void dp_buckets_insert(dp_buckets *buckets, dp_range *range, size_t bucket)
{
    dp_range *first = buckets->lists[bucket];
    range->bucket = (uint16_t)bucket;
    range->next = first;
    (first ? first : range)->link = &range->next;
    range->link = &buckets->lists[bucket];
    buckets->lists[bucket] = range;
    uint32_t columns = buckets->columns[bucket / DP_COLUMNS];
    uint64_t rows = buckets->rows;
    DP_IN_REGISTER(columns);
    DP_IN_REGISTER(rows);
    buckets->columns[bucket / DP_COLUMNS] = columns | 1u << bucket % DP_COLUMNS;
    buckets->rows = rows | 1ull << bucket / DP_COLUMNS;
}

DP_INLINE void dp_buckets_remove(dp_buckets *buckets, dp_range *range)
{
    size_t bucket = range->bucket, row = bucket / DP_COLUMNS;
    dp_range *next = range->next, **link = range->link;
    *link = next;
    (next ? next : range)->link = link;
    /* Whether a list empties is hard to predict, so there is no branch on it. */
    uint32_t columns = buckets->columns[row],
             fewer_columns = columns & ~(1u << bucket % DP_COLUMNS);
    uint64_t rows = buckets->rows, fewer_rows = rows & ~(1ull << row);
    DP_IN_REGISTER(fewer_columns);
    DP_IN_REGISTER(fewer_rows);
    columns = buckets->lists[bucket] ? columns : fewer_columns;
    buckets->columns[row] = columns;
    buckets->rows = columns ? rows : fewer_rows;
}

/* Puts a range that is filed already at the head of `bucket`. */
DP_INLINE void dp_buckets_move(dp_buckets *buckets, dp_range *range, size_t bucket)
{
    if (buckets->lists[bucket] == range)
        return;
    dp_buckets_remove(buckets, range);
    dp_buckets_insert(buckets, range, bucket);
}

/* The head of the first list after `bucket` that has one. The last resort comes last. */
DP_INLINE dp_range *dp_buckets_above(const dp_buckets *buckets, size_t bucket)
{
    size_t row = bucket / DP_COLUMNS;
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
    size_t bucket = dp_bucket_of(size);
    dp_range *range = dp_list_fit(buckets->lists[bucket], size, look);
    if (range)
        return range;
    range = dp_buckets_above(buckets, bucket);
    /* Only a last resort can be too small. */
    return dp_likely(range && range->size >= size) ? range : dp_list_fit(range, size, look);
}

static inline dp_range *dp_buckets_exact(const dp_buckets *buckets, size_t size, size_t look)
{
    for (dp_range *range = buckets->lists[dp_bucket_of(size)]; range && look--; range = range->next)
        if (range->size == size)
            return range;
    return NULL;
}

/* Walk the ranges of about `size` and more, smaller ones first. */
static inline dp_range *dp_buckets_first(const dp_buckets *buckets, size_t size)
{
    size_t bucket = dp_bucket_of(dp_max(size, DP_COLUMNS));
    return buckets->lists[bucket] ? buckets->lists[bucket] : dp_buckets_above(buckets, bucket);
}

static inline dp_range *dp_buckets_next(const dp_buckets *buckets, const dp_range *range)
{
    return range->next ? range->next : dp_buckets_above(buckets, range->bucket);
}

/* The head of the last list before `bucket` that has one. */
static inline dp_range *dp_buckets_below(const dp_buckets *buckets, size_t bucket)
{
    size_t row = bucket / DP_COLUMNS;
    uint32_t columns = buckets->columns[row] & ((1u << bucket % DP_COLUMNS) - 1);
    if (!columns) {
        uint64_t rows = buckets->rows & ((1ull << row) - 1);
        if (!rows)
            return NULL;
        row = dp_log2(rows);
        columns = buckets->columns[row];
    }
    return buckets->lists[row * DP_COLUMNS + dp_log2(columns)];
}

/* Walk the last resorts and then, larger ones first, the ranges of about `size` and more. `range`
 * is the one before, or NULL to begin. */
static inline dp_range *dp_buckets_descend(const dp_buckets *buckets, const dp_range *range,
                                           size_t size)
{
    if (range && range->next)
        return range->next;
    dp_range *head = dp_buckets_below(buckets, range ? range->bucket : DP_LAST_RESORT + 1);
    return head && head->bucket >= dp_bucket_of(dp_max(size, DP_COLUMNS)) ? head : NULL;
}

#endif
