/* What an importer has of other processes' memory. Imports share it, and it goes with the last.
 *
 * All blocks that lie within one page or segment share one view of it. A block on several pages has
 * a view of its own, since its addresses must be contiguous; so a page may be mapped in several
 * views, but is imported once. Every function is thread-safe. */
#ifndef DP_SHARE_MAPPED_H
#define DP_SHARE_MAPPED_H

#include "share/share.h"

typedef enum dp_mapped_kind {
    DP_MAPPED_PAGE,
    DP_MAPPED_PIECE_VIEW, /* named as its page or segment */
    DP_MAPPED_BLOCK_VIEW, /* named by the block's export id */
    DP_MAPPED_FREES       /* an exporter's dp_export_frees */
} dp_mapped_kind;

/* The start of each record below. */
typedef struct dp_mapped {
    uint64_t key[3]; /* exporter, kind, name */
    size_t holders;
    bool is_listed;
} dp_mapped;

typedef struct dp_mapped_page {
    dp_mapped mapped;
    uint64_t handle;
    size_t size;
    size_t users; /* views that have imports */
} dp_mapped_page;

typedef struct dp_mapped_frees {
    dp_mapped mapped;
    _Atomic uint32_t *counts;
} dp_mapped_frees;

typedef struct dp_reservation dp_reservation;

typedef struct dp_share_view {
    dp_mapped mapped;
    const dp_device *device;
    char *base;
    dp_reservation *reservation; /* that has its addresses; none for a segment */
    size_t size, mapped_bytes;
    uint64_t peers; /* a bit for each other card that may use it */
    _Atomic(dp_mapped_frees *) frees;
    dp_mapped_page **pages; /* none for a segment */
    size_t page_count;
    struct dp_share_view *next; /* among those that have no imports, and are yet to be unmapped */
} dp_share_view;

/* Finds a record of the ticket's exporter and holds it, or gives NULL. */
void *dp_mapped_hold(const dp_ticket *ticket, dp_mapped_kind kind, uint64_t name);
/* Lets go of a page, which may be NULL. Its card is current. */
void dp_mapped_page_drop(const dp_runtime *runtime, dp_mapped_page *page);

/* For these the view's card is current. */
/* Takes the page that a part describes, from `fd` if it is new here. */
devpool_status dp_view_add_page(dp_share_view *view, const dp_ticket *ticket,
                                const dp_share_part *part, int fd);
/* Maps the pages or, if there are none, opens the part's segment. The caller then holds the view.
 */
devpool_status dp_view_map(dp_share_view *view, const dp_ticket *ticket, const dp_share_part *last);
/* addresses.c: gives a view of pages its `base`, and takes that back. */
devpool_status dp_view_place(dp_share_view *view);
devpool_status dp_view_unplace(dp_share_view *view);
/* Frees a view that nobody holds or uses. After a failure it can be repeated. */
devpool_status dp_view_end(dp_share_view *view);

/* Lets go of a view. Waits for the card if `waits` says so, or if memory is to be released. After a
 * failure the caller still holds the view. */
devpool_status dp_view_leave(dp_share_view *view, bool waits);
/* Whether the ticket's block is live, as far as the exporter's counts tell. If they are not mapped
 * yet, `fd` is their file, or -1. */
bool dp_view_sees_live(dp_share_view *view, const dp_ticket *ticket, int fd);

#endif
