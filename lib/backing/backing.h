/* Backing: a pool's addresses, the memory behind them, and the charge for that memory.
 *
 * Addresses come in spans. A segment is a span that the device gives backed, and takes back whole.
 * A span of pages starts empty; pages are mapped into it, and can move or go one by one.
 *
 * Most of these functions call the driver, and none knows of the pool's locks. Calls that concern
 * pages must come one at a time. Segments are independent, so calls on them need no lock. */
#ifndef DP_BACKING_BACKING_H
#define DP_BACKING_BACKING_H

#include "core/error.h"
#include "limit/counter.h"
#include <devpool/pool.h>
#include <stdatomic.h>

typedef struct dp_backing dp_backing;
typedef struct dp_backing_kind dp_backing_kind;

/* Where the bytes behind an address are. */
typedef enum dp_place {
    DP_PLACE_DEVICE,
    DP_PLACE_OFFLOADED,  /* on a page in host memory, as the program asked */
    DP_PLACE_OVERFLOWED, /* the same, for lack of room */
    DP_PLACE_ASLEEP,     /* nothing is mapped; there is a copy, unless they were discarded */
    DP_PLACE_SWAPPED,    /* the same, to make room for another process */
    DP_PLACES
} dp_place;

static inline bool dp_place_is_mapped(dp_place place)
{
    return place < DP_PLACE_ASLEEP;
}

/* Physical memory. It is released when its last mapping goes, and is charged until then. */
typedef struct dp_page {
    struct dp_page *next; /* among the loose or the spare ones */
    uint64_t handle, name;
    size_t size;
    unsigned mappings;
    dp_place place;
    bool stays; /* only while a move is planned */
} dp_page;

/* Gives segments in place of the device's context. */
typedef struct dp_source {
    devpool_status (*take)(struct dp_source *source, void *arg, size_t size, void **ptr);
    /* NULL if only the source's owner gives them back. */
    void (*give_back)(struct dp_source *source, void *ptr);
    /* If set, the owner has charged for the memory, and is told when a segment is gone. */
    void (*ended)(struct dp_source *source, size_t size);
} dp_source;

typedef struct dp_span {
    uintptr_t start;
    size_t size;
    size_t backed;  /* from the start: all of a segment, none of the others */
    size_t granule; /* the least that it can give back */
    dp_backing *backing;
    const dp_backing_kind *kind;
    atomic_bool in_map;

    bool exports;            /* the driver has exported a piece of it */
    uint64_t name;           /* of a segment: see dp_exported_piece */
    size_t charged;          /* of a segment */
    dp_source *source;       /* of a segment, or NULL */
    dp_page **slots;         /* for each granule, the page whose mapping starts there */
    struct dp_copy **copies; /* for each granule, or NULL: see copies.c */
    struct dp_span *next_paged;

    unsigned arena; /* the pool's: which streams grow here; 0 for a whole block */
    void *heap;     /* the pool's: what a sanitizer knows it by */
} dp_span;

/* Spans by address. Starts zeroed. */
typedef struct dp_span_map {
    void *tree;
} dp_span_map;

struct dp_backing {
    dp_device *device;
    dp_counter *counter;
    const dp_backing_kind *kind; /* the one that it prefers */
    dp_span_map *map;            /* or NULL */
    size_t alignment, granule, device_bytes;
    bool one_page_size;
    _Atomic size_t held[DP_PLACES];
    _Atomic size_t segment_bytes; /* of what the device holds */
    dp_backing *family; /* itself or, for a region, the backing that has its totals and peaks */
    _Atomic size_t totals[DP_PLACES], peaks[DP_PLACES];
    _Atomic size_t smallest_piece; /* that it has ever had */
    _Atomic uint64_t driver_calls, page_moves;

    dp_span *paged_spans;
    dp_page *loose_pages;                  /* mapped nowhere, and ready to be released */
    size_t large_pages;                    /* how many are larger than the granule */
    _Atomic uint64_t peers, enabled_peers; /* those that reach its pages, and its segments */
    atomic_bool has_had_segments;

    _Atomic(dp_place) home;             /* where it grows: the device, or OFFLOADED */
    _Atomic(dp_counter *) host_counter; /* pinned memory's; NULL until the host is first needed */
    dp_page absent[2];                  /* fill the slots of granules that sleep or are swapped */
    dp_page *spare_pages;               /* overflowed ones that are mapped nowhere */
    _Atomic size_t spare_bytes, copy_bytes;
    struct dp_chunk *chunks;
    devpool_stream stream; /* of its moves' copies, or NULL */
};

/* What a block needs of the backing, and what came of asking. */
typedef struct dp_need {
    size_t size;
    bool is_small;
    bool is_exact;       /* nothing beyond `size` would be used */
    bool is_plain;       /* it must be a segment */
    bool is_first;       /* its addresses are those where most of the pool will grow */
    bool may_move;       /* idle pages may make up for what cannot be charged */
    bool may_overflow;   /* and pages in host memory for the rest */
    bool looks_lasting;  /* the pool has freed little since it was made or trimmed */
    size_t trimmed_from; /* the most that the pool held when the program trimmed it */
    size_t shared_page;  /* if not 0, the size of the pages that it shares with later blocks */
    dp_source *source;
    void *source_arg;

    dp_counter *refuser;    /* NULL if it was the device */
    dp_backing *overlapped; /* had a span where the new one lies: see dp_span_map_add */
    size_t gpu_room;        /* what the GPU really gave when it last refused */
    size_t gpu_left;        /* free on the GPU after the last growth; SIZE_MAX if unknown */
} dp_need;

/* The least that can be given back or moved: a page, or a whole segment. */
typedef struct dp_piece {
    uintptr_t start;
    size_t size;
    bool suits_any; /* it can be mapped wherever memory is missing */
} dp_piece;

/* A piece as another process can open it. */
typedef struct dp_exported_piece {
    uintptr_t start;
    size_t size;
    uint64_t name; /* not 0, and no other memory of this process ever has it */
    int fd;        /* of a page; -1 for a segment */
    dp_ipc_handle segment;
} dp_exported_piece;

struct dp_backing_kind {
    const char *name;
    /* Fills in a span that has at least the need's size. */
    devpool_status (*open)(dp_span *span, dp_need *need);
    /* The first piece that lies whole between two addresses. Calls no driver. */
    bool (*find_piece)(const dp_span *span, uintptr_t from, uintptr_t end, dp_piece *piece);
    /* Takes the memory away from some pieces, which no work may use any more. */
    devpool_status (*vacate)(dp_span *span, uintptr_t start, size_t size);
    /* Gives back the addresses of a span that has no memory. */
    devpool_status (*close)(dp_span *span);
    /* The piece around an address, which has memory. Calls no driver; the next function does. */
    dp_exported_piece (*name_piece)(dp_span *span, uintptr_t address);
    devpool_status (*export_piece)(const dp_span *span, dp_exported_piece *piece);
};

extern const dp_backing_kind dp_pages, dp_segments;

/* backing.c */
/* `device` and `alignment` are set. Starts no driver. */
devpool_status dp_backing_init(dp_backing *backing, const devpool_pool_options *options);
/* A span of the preferred kind, or a segment if the device has no addresses to give. */
devpool_status dp_span_open(dp_backing *backing, dp_need *need, dp_span **out);
/* The caller frees the record. A segment that is still backed is taken to be gone by other means.
 */
devpool_status dp_span_close(dp_span *span);
/* Undoes the opening of a span that there is no host memory to keep, and fails with that. */
devpool_status dp_span_abandon(dp_span *span);
/* Gives a piece's name, after making one if it is still 0. */
uint64_t dp_piece_name(uint64_t *name);
/* What a segment of this size is charged. */
size_t dp_footprint(const dp_backing *backing, size_t size);
/* The first counts bytes that the counter has been charged; the second releases that charge too. */
void dp_backing_add(dp_backing *backing, dp_place place, size_t bytes);
void dp_backing_subtract(dp_backing *backing, dp_place place, size_t bytes);

/* What is charged for a page in a place that is mapped. */
static inline dp_counter *dp_counter_of_place(const dp_backing *backing, dp_place place)
{
    return place == DP_PLACE_DEVICE ? backing->counter : backing->host_counter;
}

/* overflow.c: how much the process may overflow, and has. No lock is needed. */
size_t dp_overflow_limit(void);
size_t dp_overflow_held(void);
/* That limit, or 0 if this thread's blocks cannot overflow in this backing. */
size_t dp_overflow_most(const dp_backing *backing);
/* What is left of it, spare pages included. */
size_t dp_overflow_room(const dp_backing *backing);
/* Charges that limit and the host's. */
devpool_status dp_overflow_charge(dp_backing *backing, size_t bytes);
void dp_overflow_release(dp_backing *backing, size_t bytes);

/* copies.c. Gives up the copies of all that is mapped, and the host memory that no copy uses. */
void dp_copies_trim(dp_backing *backing);
/* Only the latter. */
void dp_copies_tidy(dp_backing *backing);
/* Host memory for a copy. The caller has charged for it. */
devpool_status dp_copy_pin(const dp_device *pinned, size_t size, void **bytes);

/* Calls a function of the context that takes, maps or returns memory. */
#define DP_MEMORY_CALL(backing, ...)                                                               \
    ((void)(backing)->driver_calls++, DP_CALL((backing)->device, __VA_ARGS__))

/* NOLINTBEGIN(bugprone-macro-parentheses): `piece` is being declared */
#define DP_EACH_PIECE(piece, span, from, end)                                                      \
    for (dp_piece piece = {.start = (from)};                                                       \
         (span)->kind->find_piece(span, piece.start + piece.size, end, &piece);)
/* NOLINTEND(bugprone-macro-parentheses) */

/* map.c. These take a lock of their own, which comes after all others. */
/* Spans that overlap the new one leave the map: their memory went in some way that was not seen. */
bool dp_span_map_add(dp_span *span, dp_backing **overlapped);
void dp_span_map_remove(dp_span *span);
/* The backing of the span around an address, or NULL; and, if asked for, where that span starts. */
dp_backing *dp_span_map_find(dp_span_map *map, uintptr_t address, uintptr_t *start);

/* segments.c. Enables peer access in the driver, once for each of these GPUs. The program can tell,
 * so it is put off while a pool has only pages. */
devpool_status dp_backing_enable_peers(dp_backing *backing, uint64_t peers);

/* pages.c */
/* Releases the pages that are mapped nowhere. What fails stays for the next time. */
devpool_status dp_pages_release_loose(dp_backing *backing);
/* The same for the spare ones. */
devpool_status dp_pages_release_spare(dp_backing *backing);
/* The place of the memory at `from`. Lowers `*end` to where that changes. */
dp_place dp_place_of_run(const dp_span *span, uintptr_t from, uintptr_t *end);
devpool_status dp_backing_grant_peer(dp_backing *backing, const dp_device *peer);
/* The host memory that a span's records take. */
size_t dp_span_metadata(const dp_span *span);

/* Backing the holes of a span: begin, plan each hole from its start to its end, map, and end. */
typedef struct dp_fill {
    dp_span *span;
    dp_need *need;
    dp_place home;
    bool is_fine;   /* memory is short, and all pages have the smallest size */
    size_t charged; /* and not yet turned into pages */
    size_t unplanned, largest_new, largest_moved, overflowing;
    struct dp_placement *placements;
    size_t placement_count;
} dp_fill;

/* The size of the pages that this block is to share with later ones, or 0 if it gets its own. */
size_t dp_shared_page_size(const dp_backing *backing, const dp_need *need);
/* Charges for as many of the missing bytes as the limits and the GPU have room for. */
devpool_status dp_fill_begin(dp_fill *fill, dp_span *span, dp_need *need, size_t missing);
/* Both plan pages from `*at` towards `end`, and advance `*at`; they call no driver. The second
 * takes a run of idle pages in `from`, between the two addresses in `run`, and narrows those to it.
 */
void dp_fill_plan_new(dp_fill *fill, uintptr_t *at, uintptr_t end);
bool dp_fill_plan_move(dp_fill *fill, uintptr_t *at, uintptr_t end, const dp_span *from,
                       uintptr_t run[2]);
/* Plans pages in host memory up to `end`, if the need and the room for overflow allow. */
void dp_fill_plan_overflow(dp_fill *fill, uintptr_t *at, uintptr_t end);
/* A moved page is then mapped at both its addresses. After a failure, vacate the holes. */
devpool_status dp_fill_map(dp_fill *fill);
void dp_fill_end(dp_fill *fill);

#endif
