/* What pages.c and fill.c share. */
#ifndef DP_BACKING_PAGE_H
#define DP_BACKING_PAGE_H

#include "backing/backing.h"

/* Physical memory. It is released when its last mapping goes, and is charged until then. */
struct dp_page {
    dp_page *next; /* among the loose ones */
    uint64_t handle, name;
    size_t size;
    unsigned mappings;
};

static inline dp_page **dp_page_slot(const dp_span *span, uintptr_t address)
{
    return &span->slots[(address - span->start) / span->granule];
}

static inline void dp_page_loosen(dp_backing *backing, dp_page *page)
{
    page->next = backing->loose_pages;
    backing->loose_pages = page;
}

#endif
