/* What the files that handle pages share. */
#ifndef DP_BACKING_PAGE_H
#define DP_BACKING_PAGE_H

#include "backing/backing.h"

static inline dp_page **dp_page_slot(const dp_span *span, uintptr_t address)
{
    return &span->slots[(address - span->start) / span->granule];
}

static inline uintptr_t dp_granule_start(const dp_span *span, uintptr_t address)
{
    return span->start + dp_round_down(address - span->start, span->granule);
}

/* Where the page around an address begins. There must be one. */
static inline uintptr_t dp_page_start(const dp_span *span, uintptr_t address)
{
    uintptr_t start = dp_granule_start(span, address);
    while (!*dp_page_slot(span, start))
        start -= span->granule;
    return start;
}

/* pages.c */
/* Makes a page that has been charged for. */
devpool_status dp_page_make(dp_backing *backing, dp_place place, size_t size, dp_page **out);
/* Makes newly mapped pages, all in one place, usable by the device and its peers. */
devpool_status dp_pages_enable(dp_backing *backing, uintptr_t start, size_t size);
/* Puts aside a page that is mapped nowhere, to be released or used again. */
void dp_page_loosen(dp_backing *backing, dp_page *page);
/* Takes a spare page of this size, or gives NULL. */
dp_page *dp_page_take_spare(dp_backing *backing, size_t size);

/* copies.c: the pinned host memory that holds one granule's live bytes, at the same offsets. */
typedef struct dp_copy {
    struct dp_chunk *chunk;
    char *bytes;
    bool is_filled;
} dp_copy;

static inline dp_copy *dp_copy_at(const dp_span *span, uintptr_t address)
{
    return span->copies ? span->copies[(address - span->start) / span->granule] : NULL;
}

/* How much must be pinned for copies of `bytes` more. */
size_t dp_copies_missing(const dp_backing *backing, size_t bytes);
/* Gives the granule a copy unless it has one. What that pins is taken off `*charged`. */
devpool_status dp_copy_make(dp_span *span, uintptr_t address, size_t *charged);
void dp_copies_drop(const dp_span *span, uintptr_t start, size_t size);

#endif
