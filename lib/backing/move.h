/* Moving live bytes from some places to another, at the same addresses.
 *
 * Plan a move, charge for it and run it; then commit it, or undo it. Nothing may touch the bytes
 * meanwhile. Until the commit, the old pages are kept and the spans' slots are as they were. */
#ifndef DP_BACKING_MOVE_H
#define DP_BACKING_MOVE_H

#include "backing/backing.h"

/* Bytes that must be kept. */
typedef struct dp_kept_bytes {
    dp_span *span;
    uintptr_t start, end;
    bool stays;    /* and so do the pages under it */
    bool is_saved; /* it has not changed since its copies were filled */
} dp_kept_bytes;

/* A page that goes, or one that comes. */
typedef struct dp_move_page {
    dp_span *span;
    uintptr_t start;
    size_t size;
    const dp_kept_bytes *extent; /* the first on it */
    dp_page *page;
    uintptr_t mapped_at; /* 0 while it is mapped nowhere */
    bool is_disabled;
} dp_move_page;

typedef struct dp_move_pages {
    dp_move_page *items;
    size_t count, capacity, bytes;
} dp_move_pages;

/* How many batches of copies a move queues before it waits for the first. */
#define DP_BATCHES_AHEAD 4

typedef struct dp_route {
    unsigned from; /* a bit for each place */
    dp_place to;
    size_t most;   /* stop once that much has left, or before more would come */
    bool discards; /* instead of copying to sleep */
    /* If set, it is called after each batch. Pages then go as soon as they are copied, so that
     * another process can have them, and an undo leaves those asleep. */
    void (*on_progress)(void);
} dp_route;

typedef struct dp_move {
    dp_backing *backing;
    dp_route route;
    dp_kept_bytes *extents; /* by span and address; the move frees them */
    size_t extent_count;

    /* The rest start at zero. */
    dp_move_pages going, coming;
    size_t gone; /* of the former, how many have been committed */
    size_t needed, charged, copied;
    void *events[DP_BATCHES_AHEAD];
    bool has_work; /* on the backing's stream */
    bool has_run;
    uintptr_t staging; /* where new pages are filled while the old ones have the addresses */
    struct {
        char *to;
        const char *from;
        size_t size;
        const struct dp_chunk *chunk;
    } pending; /* a copy that the next may lengthen */
} dp_move;

/* move.c. The first calls no driver. */
devpool_status dp_move_plan(dp_move *move);
/* What is charged `needed`. */
dp_counter *dp_move_counter(const dp_move *move);
/* Errors: OUT_OF_MEMORY; `*refuser` is then NULL unless it was a limit. */
devpool_status dp_move_charge(dp_move *move, dp_counter **refuser);
/* Both end the move and zero it. An undo that fails must be repeated before any page is unmapped.
 */
void dp_move_commit(dp_move *move);
devpool_status dp_move_undo(dp_move *move);
/* Commits the first `count` of the pages that go. */
void dp_move_let_go(dp_move *move, size_t count);

/* carry.c: the driver's part. */
devpool_status dp_move_run(dp_move *move);
/* Puts the mappings back as they were. Can be repeated. */
devpool_status dp_move_reverse(dp_move *move);
devpool_status dp_backing_drop_stream(dp_backing *backing);

/* NOLINTBEGIN(bugprone-macro-parentheses): the first parameter is being declared */
#define DP_EACH_MOVE_PAGE(page, list)                                                              \
    for (dp_move_page *page = (list).items; (page) && (page) < (list).items + (list).count;        \
         (page)++)
#define DP_EACH_EXTENT_ON(e, move, page)                                                           \
    for (const dp_kept_bytes *e = (page)->extent;                                                  \
         (e) < (move)->extents + (move)->extent_count && (e)->span == (page)->span &&              \
         (e)->start < (page)->start + (page)->size;                                                \
         (e)++)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
