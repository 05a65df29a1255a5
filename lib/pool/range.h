/* The record of one stretch of addresses. All metadata lives on the host, apart from the memory. */
#ifndef DP_POOL_RANGE_H
#define DP_POOL_RANGE_H

#include <stddef.h>
#include <stdint.h>

typedef struct dp_lane dp_lane;
typedef struct dp_region dp_region;
typedef struct dp_stash dp_stash;
typedef struct dp_use dp_use;

typedef enum dp_state {
    DP_FREE,    /* in its lane's buckets */
    DP_LIVE,    /* in the index */
    DP_HELD,    /* freed, and waiting for its uses */
    DP_CACHED,  /* a whole block, freed and idle */
    DP_VACATED, /* its pages have moved; unmapped once its uses are over */
    DP_CLAIMED, /* taken by the slow path while it calls the driver */
    DP_PAD,     /* guard bytes, which belong to the live block after them */
    DP_EDGE     /* marks an end of a region */
} dp_state;

/* A live block with any of these leaves the fast path when it is freed. */
enum {
    DP_HAS_USES = 1,
    DP_GRAPH_BORN = 2, /* allocated in a capture, and not marked as used on a stream since */
    DP_EXPORTED = 4,
    DP_ON_LARGE_PAGES = 8, /* was live when a limit was set */
    DP_OBSERVED = 16,      /* `site` is set, and the free is to be noted */
    DP_PADDED = 32,        /* the range before it is its pad */
    DP_GUARDED = 64,       /* and its guards have been written */
    DP_STASHED = 128,      /* `stash` is set, and knows whether the block has been freed */
    DP_WHOLE = 256,
    DP_IN_HEADROOM = 512 /* the pool took the card's last memory for it */
};

typedef struct dp_range {
    uintptr_t start;
    size_t size;
    struct dp_range *before, *after; /* in address order */
    struct dp_range *next;           /* in whichever list its state puts it */
    dp_lane *lane;                   /* NULL unless it is free */
    uint16_t bucket;
    uint8_t state;
    uint8_t tier;
    uint16_t flags;
    union {
        struct {                    /* free */
            struct dp_range **link; /* what points to it in its bucket */
            /* The pool's clock at the latest free in it. */
            uint64_t stamp;
            /* While no fence covers the stamp: what lies outside these is covered by the lane's
             * latest fence. So a small free does not tie up the large range that it joins. */
            uintptr_t recent_start, recent_end;
        };
        struct { /* live, held or vacated */
            size_t asked;
            dp_use *uses;
            uint64_t export_id;
            uint64_t owner; /* the id of the lane that it was allocated on */
            union {
                const struct dp_site *site;
                dp_stash *stash;
            };
        };
    };
    dp_region *region;
} dp_range;

static inline uintptr_t dp_range_end(const dp_range *range)
{
    return range->start + range->size;
}

#endif
