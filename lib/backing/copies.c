/* The host's copies of granules that sleep. A copy outlasts the wake, since pinning memory takes
 * four times as long as filling it. They are pinned in chunks, which go back only whole. */
#include "backing/page.h"
#include <stdlib.h>
#include <sys/mman.h>

#define CHUNK_BYTES (128 * DP_MIB)
#define MOST_COPIES 64

typedef struct dp_chunk {
    struct dp_chunk *next;
    size_t count;
    uint64_t unused; /* a bit for each copy */
    dp_copy copies[];
} chunk;

size_t dp_copies_missing(const dp_backing *backing, size_t bytes)
{
    for (const chunk *c = backing->chunks; c; c = c->next)
        bytes = dp_excess(bytes, (size_t)__builtin_popcountll(c->unused) * backing->granule);
    return bytes;
}

static uint64_t all_of(const chunk *c)
{
    return UINT64_MAX >> (MOST_COPIES - c->count);
}

devpool_status dp_copy_pin(const dp_device *pinned, size_t size, void **bytes)
{
    DP_TRY(DP_CALL(pinned, allocate, size, bytes));
    if (pinned->runtime) /* or a forked child would keep it alive */
        madvise(*bytes, size, MADV_DONTFORK);
    return DEVPOOL_OK;
}

static devpool_status pin(dp_backing *backing, size_t *charged)
{
    const dp_device *pinned = backing->host_counter->device;
    size_t granule = backing->granule;
    size_t count = dp_max(1, dp_min(dp_min(*charged, CHUNK_BYTES) / granule, MOST_COPIES));
    void *bytes;
    chunk *c = malloc(sizeof *c + count * sizeof(dp_copy));
    devpool_status status = c ? dp_copy_pin(pinned, count * granule, &bytes) : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(c);
        return status;
    }
    c->next = backing->chunks;
    c->count = count;
    c->unused = all_of(c);
    for (size_t i = 0; i < count; i++)
        c->copies[i] = (dp_copy){c, (char *)bytes + i * granule, false};
    backing->chunks = c;
    backing->copy_bytes += count * granule;
    *charged -= count * granule;
    return DEVPOOL_OK;
}

devpool_status dp_copy_make(dp_span *span, uintptr_t address, size_t *charged)
{
    if (dp_copy_at(span, address))
        return DEVPOOL_OK;
    if (!span->copies && !(span->copies = calloc(span->size / span->granule, sizeof(dp_copy *))))
        return dp_fail_metadata();
    chunk *c = span->backing->chunks;
    while (c && !c->unused)
        c = c->next;
    if (!c) {
        DP_TRY(pin(span->backing, charged));
        c = span->backing->chunks;
    }
    dp_copy *copy = &c->copies[__builtin_ctzll(c->unused)];
    c->unused &= c->unused - 1;
    copy->is_filled = false;
    span->copies[(address - span->start) / span->granule] = copy;
    return DEVPOOL_OK;
}

void dp_copies_drop(const dp_span *span, uintptr_t start, size_t size)
{
    for (uintptr_t at = start; span->copies && at < start + size; at += span->granule) {
        dp_copy *copy = dp_copy_at(span, at);
        if (!copy)
            continue;
        copy->chunk->unused |= (uint64_t)1 << (copy - copy->chunk->copies);
        span->copies[(at - span->start) / span->granule] = NULL;
    }
}

/* What the driver refuses to take back stays for the next time. */
void dp_copies_tidy(dp_backing *backing)
{
    for (chunk **link = &backing->chunks, *c; (c = *link);) {
        size_t size = c->count * backing->granule;
        if (c->unused != all_of(c) ||
            DP_CALL(backing->host_counter->device, free, c->copies->bytes, size) != DEVPOOL_OK) {
            link = &c->next;
            continue;
        }
        *link = c->next;
        free(c);
        backing->copy_bytes -= size;
        dp_counter_release(backing->host_counter, size);
    }
}

void dp_copies_trim(dp_backing *backing)
{
    for (const dp_span *span = backing->paged_spans; span; span = span->next_paged)
        DP_EACH_PIECE (page, span, span->start, span->start + (span->copies ? span->size : 0))
            if (dp_place_is_mapped((*dp_page_slot(span, page.start))->place))
                dp_copies_drop(span, page.start, page.size);
    dp_copies_tidy(backing);
}
