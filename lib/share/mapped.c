#include "share/mapped.h"

#include "core/lock.h"
#include "ctx/runtime/capture.h"
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* These cost only addresses. */
#define MOST_UNUSED_VIEWS 64

DP_FORK_SAFE_MUTEX(mapped_lock, DP_LAYER_ABOVE_POOL);
static void *listed;
/* For each simulated and each real card. */
static struct unused_views {
    dp_share_view *first;
    unsigned count;
} unused_views[2][DP_MAX_GPUS];

static int compare(const void *first, const void *second)
{
    const dp_mapped *a = first, *b = second;
    return memcmp(a->key, b->key, sizeof a->key);
}

static dp_mapped record_for(const dp_ticket *ticket, dp_mapped_kind kind, uint64_t name)
{
    return (dp_mapped){{ticket->server ^ ticket->secret[0] ^ ticket->secret[1], kind, name}, 1, 0};
}

void *dp_mapped_hold(const dp_ticket *ticket, dp_mapped_kind kind, uint64_t name)
{
    dp_mapped wanted = record_for(ticket, kind, name);
    pthread_mutex_lock(&mapped_lock);
    dp_mapped **found = tfind(&wanted, &listed, compare), *mapped = found ? *found : NULL;
    if (mapped)
        mapped->holders++;
    pthread_mutex_unlock(&mapped_lock);
    return mapped;
}

/* Lets others find a record, unless its exporter names nothing or another thread was first. */
static void list(dp_mapped *mapped, const dp_ticket *ticket, dp_mapped_kind kind, uint64_t name)
{
    *mapped = record_for(ticket, kind, name);
    pthread_mutex_lock(&mapped_lock);
    dp_mapped **found = ticket->extent.first ? tsearch(mapped, &listed, compare) : NULL;
    mapped->is_listed = found && *found == mapped;
    pthread_mutex_unlock(&mapped_lock);
}

/* True if the caller is the last holder. Then nobody else can find the record any more. If not, it
 * lets go unless it `stays`. */
static bool leave(dp_mapped *mapped, bool stays)
{
    pthread_mutex_lock(&mapped_lock);
    bool is_last = mapped->holders == 1;
    if (!is_last) {
        mapped->holders -= !stays;
    } else if (mapped->is_listed) {
        tdelete(mapped, &listed, compare);
        mapped->is_listed = false;
    }
    pthread_mutex_unlock(&mapped_lock);
    return is_last;
}

void dp_mapped_page_drop(const dp_runtime *runtime, dp_mapped_page *page)
{
    if (page && leave(&page->mapped, false)) {
        runtime->page_release(page->handle);
        free(page);
    }
}

static devpool_status import_page(const dp_runtime *runtime, int fd, dp_mapped_page **page)
{
    if (!(*page = calloc(1, sizeof **page)))
        return dp_fail_metadata();
    devpool_status status = runtime->page_import(fd, &(*page)->handle);
    if (status != DEVPOOL_OK)
        free(*page);
    return status;
}

devpool_status dp_view_add_page(dp_share_view *view, const dp_ticket *ticket,
                                const dp_share_part *part, int fd)
{
    dp_mapped_page **pages = reallocarray(view->pages, view->page_count + 1, sizeof(void *));
    if (!pages)
        return dp_fail_metadata();
    view->pages = pages;
    dp_mapped_page *page = dp_mapped_hold(ticket, DP_MAPPED_PAGE, part->name);
    if (!page) {
        DP_TRY(import_page(view->device->runtime, fd, &page));
        page->size = part->size;
        list(&page->mapped, ticket, DP_MAPPED_PAGE, part->name);
    }
    pages[view->page_count++] = page;
    view->size += page->size;
    return DEVPOOL_OK;
}

/* A segment obeys the peer access that the program enables, whenever it does. Pages do not, so they
 * are opened now to every card that could ask. That creates no context, and a card that refuses is
 * one more that cannot reach them. */
static void open_to_peers(dp_share_view *view, int gpus)
{
    const dp_runtime *runtime = view->device->runtime;
    for (int peer = 0; peer < gpus; peer++)
        if (peer != view->device->gpu && runtime->can_access_peer(peer, view->device->gpu) &&
            (!view->page_count ||
             runtime->page_access(view->base, view->size, peer, true) == DEVPOOL_OK))
            view->peers |= 1ull << peer;
}

static void use_pages(const dp_share_view *view)
{
    pthread_mutex_lock(&mapped_lock);
    for (size_t i = 0; i < view->page_count; i++)
        view->pages[i]->users++;
    pthread_mutex_unlock(&mapped_lock);
}

devpool_status dp_view_map(dp_share_view *view, const dp_ticket *ticket, const dp_share_part *last)
{
    const dp_runtime *runtime = view->device->runtime;
    void *base = NULL;
    int gpus;
    DP_TRY(dp_runtime_start(runtime, &gpus));
    DP_TRY(view->page_count ? dp_view_place(view) : runtime->ipc_open(&last->segment, &base));
    if (!view->page_count)
        view->base = base;
    for (size_t i = 0; i < view->page_count; i++) {
        const dp_mapped_page *page = view->pages[i];
        DP_TRY(runtime->page_map(view->base + view->mapped_bytes, page->size, page->handle));
        view->mapped_bytes += page->size;
    }
    if (view->page_count)
        DP_TRY(runtime->page_access(view->base, view->size, view->device->gpu, true));
    open_to_peers(view, gpus);
    use_pages(view);
    if (view->page_count > 1)
        list(&view->mapped, ticket, DP_MAPPED_BLOCK_VIEW, ticket->export_id);
    else
        list(&view->mapped, ticket, DP_MAPPED_PIECE_VIEW, last->name);
    return DEVPOOL_OK;
}

static void drop_frees(dp_mapped_frees *frees)
{
    if (frees && leave(&frees->mapped, false)) {
        munmap((void *)frees->counts, DP_FREES_BYTES);
        free(frees);
    }
}

devpool_status dp_view_end(dp_share_view *view)
{
    const dp_runtime *runtime = view->device->runtime;
    if (view->mapped_bytes)
        DP_TRY(runtime->page_unmap(view->base, view->mapped_bytes));
    view->mapped_bytes = 0;
    if (view->base)
        DP_TRY(view->page_count ? dp_view_unplace(view) : runtime->ipc_close(view->base));
    for (size_t i = 0; i < view->page_count; i++)
        dp_mapped_page_drop(runtime, view->pages[i]);
    drop_frees(view->frees);
    free((void *)view->pages);
    free(view);
    return DEVPOOL_OK;
}

static devpool_status wait_for_gpus(const dp_share_view *view)
{
    const dp_runtime *runtime = view->device->runtime;
    DP_TRY(dp_gpu_fence_all(runtime, view->device->gpu, NULL));
    for (uint64_t peers = view->peers; peers; peers &= peers - 1)
        if (runtime->gpu_active(__builtin_ctzll(peers)))
            DP_TRY(dp_gpu_fence_all(runtime, __builtin_ctzll(peers), NULL));
    return DEVPOOL_OK;
}

/* Ends a view and those that follow it, the view itself last. */
static devpool_status end_views(dp_share_view *view)
{
    while (view->next) {
        dp_share_view *rest = view->next->next;
        DP_TRY(dp_view_end(view->next));
        view->next = rest;
    }
    return dp_view_end(view);
}

/* Unmapping does not wait for kernels, and those of any import that a view had may be running. */
static devpool_status wait_and_end(dp_share_view *view)
{
    const dp_device *device = view->device;
    DP_TRY(wait_for_gpus(view));
    DP_RETURN_ON_GPU(device->runtime, device->gpu, end_views(view));
}

static void put_off(struct unused_views *unused, dp_share_view *views)
{
    for (dp_share_view *view; (view = views); unused->count++) {
        views = view->next;
        view->next = unused->first;
        unused->first = view;
    }
}

devpool_status dp_view_leave(dp_share_view *view, bool waits)
{
    if (waits && !leave(&view->mapped, true))
        DP_TRY(wait_for_gpus(view));
    if (!leave(&view->mapped, false))
        return DEVPOOL_OK;

    /* A view whose pages all stay is not worth a wait. It goes with the next one that is. */
    struct unused_views *unused =
        &unused_views[view->device->runtime == &dp_gpu_runtime][view->device->gpu];
    pthread_mutex_lock(&mapped_lock);
    waits |= !view->page_count || unused->count >= MOST_UNUSED_VIEWS;
    for (size_t i = 0; i < view->page_count; i++)
        waits |= !--view->pages[i]->users;
    view->next = waits ? unused->first : NULL;
    if (waits)
        *unused = (struct unused_views){0};
    else
        put_off(unused, view);
    pthread_mutex_unlock(&mapped_lock);

    devpool_status status = waits ? wait_and_end(view) : DEVPOOL_OK;
    if (status != DEVPOOL_OK) {
        use_pages(view);
        pthread_mutex_lock(&mapped_lock);
        put_off(unused, view->next);
        pthread_mutex_unlock(&mapped_lock);
    }
    return status;
}

/* NULL is no error: the exporter can still be asked. */
static dp_mapped_frees *hold_frees(const dp_ticket *ticket, int fd)
{
    dp_mapped_frees *frees = dp_mapped_hold(ticket, DP_MAPPED_FREES, 0);
    if (frees || fd < 0 || !(frees = malloc(sizeof *frees)))
        return frees;
    frees->counts = mmap(NULL, DP_FREES_BYTES, PROT_READ, MAP_SHARED, fd, 0);
    if (frees->counts == MAP_FAILED) {
        free(frees);
        return NULL;
    }
    list(&frees->mapped, ticket, DP_MAPPED_FREES, 0);
    return frees;
}

bool dp_view_sees_live(dp_share_view *view, const dp_ticket *ticket, int fd)
{
    dp_mapped_frees *none = NULL, *frees = view->frees ? NULL : hold_frees(ticket, fd);
    if (frees && !atomic_compare_exchange_strong(&view->frees, &none, frees))
        drop_frees(frees);
    frees = view->frees;
    return frees && frees->counts[ticket->export_id % DP_FREE_COUNTS] == ticket->extent.frees;
}
