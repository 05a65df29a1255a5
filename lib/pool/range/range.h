/* The record of one stretch of addresses. All metadata lives on the host, apart from the memory. */
#ifndef DP_POOL_RANGE_RANGE_H
#define DP_POOL_RANGE_RANGE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

/* Small blocks have spans of their own, so that they do not pin pages among the large ones. */
enum {
    DP_SMALL,
    DP_LARGE,
    DP_TIERS
};
#define DP_LARGE_SHIFT 20
#define DP_LARGE_SIZE ((size_t)1 << DP_LARGE_SHIFT)

#define DP_GOLDEN_RATIO 0x9e3779b97f4a7c15u

/* docs/architecture.md has a diagram. */
typedef enum dp_state {
    DP_FREE,    /* in a free set */
    DP_LIVE,    /* in the index */
    DP_HELD,    /* freed, and waiting for its uses */
    DP_CACHED,  /* a whole block, freed and idle */
    DP_VACATED, /* its memory has moved or is to go; unmapped once its uses are over */
    DP_CLAIMED, /* taken by a call that is working on it */
    DP_PAD,     /* guard bytes, which belong to the live block after them */
    DP_EDGE     /* marks an end of a span */
} dp_state;

/* A live block with any of these leaves the fast path when it is freed. */
enum {
    DP_HAS_USES = 1,
    DP_GRAPH_BORN = 2, /* allocated in a capture, and not marked as used on a stream since */
    DP_EXPORTED = 4,
    DP_ON_LARGE_PAGES = 8,    /* was live when a limit was set */
    DP_OBSERVED = 16,         /* `site` is set, and the free is to be noted */
    DP_PADDED = 32,           /* the range before it is its pad */
    DP_GUARDED = 64,          /* and its guards have been written */
    DP_IN_STREAM_CACHE = 128, /* `cache` is set, and knows whether the block has been freed */
    DP_WHOLE = 256,
    DP_NOT_REUSABLE = 512,   /* of a whole block */
    DP_IN_HEADROOM = 1024,   /* the pool took the GPU's last memory for it */
    DP_AWAITS_DEVICE = 2048, /* held, also until the device is past `device_stamp` */
    DP_DISPLACED = 4096,     /* some of it is mapped, but not where the pool grows */
    DP_ASLEEP = 8192,        /* some of it is not mapped, so no work uses it */
    DP_AWAY = DP_DISPLACED | DP_ASLEEP,
    DP_STAYS = 16384, /* its pages never move */
    DP_SAVED = 32768  /* its copies hold what it did when it woke */
};

/* This folder follows none of the pointers to other parts' structs. */
typedef struct dp_range {
    uintptr_t start;
    size_t size;
    struct dp_range *before, *after; /* in address order */
    struct dp_range *next;           /* in whichever list its state puts it */
    struct dp_free_set *set;         /* NULL unless it is free */
    uint16_t bucket;
    uint8_t state;
    uint8_t tier;
    uint16_t flags;
    struct dp_span *span;
    union {
        struct {                    /* free, or a span's first edge */
            struct dp_range **link; /* what points to it in its list */
            uint64_t stamp;         /* of the latest free in it */
            /* While the stamp is past the set's `fenced`: what lies outside these is not. So a
             * small free does not tie up the large range that it joins. */
            uintptr_t recent_start, recent_end;
        };
        struct { /* live, held or vacated */
            size_t asked;
            struct dp_use *uses;
            union {
                uint64_t owner; /* the id of the lane that it was allocated on */
                uint64_t device_stamp;
            };
            uint64_t export_id;
            union {
                const struct dp_site *site;
                struct dp_stream_cache *cache;
            };
        };
        struct { /* cached */
            LIST_ENTRY(dp_range) same_size;
            TAILQ_ENTRY(dp_range) by_age;
        };
    };
} dp_range;

static inline uintptr_t dp_range_end(const dp_range *range)
{
    return range->start + range->size;
}

#endif
