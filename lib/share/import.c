/* The importer's side of sharing: asking the exporter, and the imports that are open. */
#include "core/lock.h"
#include "share/mapped.h"
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct import {
    void *ptr;
    dp_share_view *view;
} import;

DP_FORK_SAFE_MUTEX(imports_lock, DP_LAYER_ABOVE_POOL);
static void *imports;

static devpool_status find_gpu(const dp_ticket *ticket, dp_device **device)
{
    const dp_runtime *runtime = ticket->simulated ? &dp_sim_runtime : &dp_gpu_runtime;
    int gpus;
    DP_TRY(dp_runtime_start(runtime, &gpus));
    for (int gpu = 0; gpu < gpus; gpu++) {
        DP_TRY(dp_device_of_gpu(runtime, gpu, device));
        if (!memcmp((*device)->info.uuid, ticket->uuid, sizeof ticket->uuid))
            return DEVPOOL_OK;
    }
    return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "this process does not see the block's card");
}

/* Gives the socket on which the answer comes. */
static devpool_status ask(const dp_share_request *request, int *channel)
{
    struct sockaddr_un address;
    socklen_t length = dp_share_address(request->ticket.server, &address);
    *channel = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (*channel < 0)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the exporter cannot be asked: %m");
    dp_share_set_timeout(*channel, SO_SNDTIMEO, 10);
    if (!connect(*channel, (struct sockaddr *)&address, length) &&
        dp_share_send(*channel, request, sizeof *request, -1)) {
        dp_share_set_timeout(*channel, SO_RCVTIMEO, 10);
        return DEVPOOL_OK;
    }
    dp_set_error("the exporter cannot be reached (%m): it has exited, or is in another network "
                 "namespace");
    close(*channel);
    return DEVPOOL_ERROR_SYSTEM;
}

static devpool_status next_part(int channel, dp_share_part *part, int *fd)
{
    if (!dp_share_receive(channel, part, sizeof *part, sizeof *part, fd))
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the exporter does not answer to this handle");
    if (part->status == DEVPOOL_OK && part->has_file == (*fd >= 0))
        return DEVPOOL_OK;
    if (*fd >= 0)
        close(*fd);
    if (part->status == DEVPOOL_OK)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "a page did not arrive: are too many files open?");
    return dp_fail(part->status == DEVPOOL_ERROR_BAD_POINTER ? DEVPOOL_ERROR_BAD_POINTER
                                                             : DEVPOOL_ERROR_DRIVER,
                   "the exporter says: %.255s", part->error);
}

static devpool_status check_live(dp_share_view *view, const dp_ticket *ticket)
{
    dp_share_part part;
    int channel, fd;
    if (dp_view_sees_live(view, ticket, -1))
        return DEVPOOL_OK;
    DP_TRY(ask(&(dp_share_request){*ticket, .only_checks = true}, &channel));
    devpool_status status = next_part(channel, &part, &fd);
    close(channel);
    DP_TRY(status);
    dp_view_sees_live(view, ticket, fd);
    close(fd);
    return DEVPOOL_OK;
}

static devpool_status receive_view(import *in, const dp_share_request *request, int channel)
{
    const dp_ticket *ticket = &request->ticket;
    dp_share_view *view = in->view;
    dp_share_part part;
    size_t offset = 0;
    do {
        int fd;
        DP_TRY(next_part(channel, &part, &fd));
        if (!view->size)
            offset = ticket->address - part.start;
        bool is_page =
            fd >= 0 ||
            (part.name && (part.name == request->known[0] || part.name == request->known[1]));
        devpool_status status = is_page ? dp_view_add_page(view, ticket, &part, fd) : DEVPOOL_OK;
        view->size += is_page ? 0 : part.size;
        if (fd >= 0)
            close(fd);
        DP_TRY(status);
    } while (view->size - offset < ticket->size);
    DP_TRY(dp_view_map(view, ticket, &part));
    in->ptr = view->base + offset;
    return DEVPOOL_OK;
}

/* Only the pages at a block's ends can have come with other blocks. */
static devpool_status fetch_view(import *in, const dp_ticket *ticket, const dp_device *device)
{
    if (!(in->view = calloc(1, sizeof *in->view)))
        return dp_fail_metadata();
    in->view->device = device;
    dp_mapped_page *first = dp_mapped_hold(ticket, DP_MAPPED_PAGE, ticket->extent.first);
    dp_mapped_page *last = dp_mapped_hold(ticket, DP_MAPPED_PAGE, ticket->extent.last);
    dp_share_request request = {
        *ticket, .known = {first ? ticket->extent.first : 0, last ? ticket->extent.last : 0}};
    int channel;
    devpool_status status = ask(&request, &channel);
    if (status == DEVPOOL_OK) {
        status = receive_view(in, &request, channel);
        close(channel);
    }
    dp_mapped_page_drop(device->runtime, first);
    dp_mapped_page_drop(device->runtime, last);
    if (status != DEVPOOL_OK)
        dp_view_end(in->view);
    return status;
}

static devpool_status open_import(import *in, const dp_ticket *ticket, const dp_device *device)
{
    const dp_export_extent *extent = &ticket->extent;
    dp_share_view *view = extent->first == extent->last
                              ? dp_mapped_hold(ticket, DP_MAPPED_PIECE_VIEW, extent->first)
                              : dp_mapped_hold(ticket, DP_MAPPED_BLOCK_VIEW, ticket->export_id);
    /* A block's view may begin further on than this handle does. */
    if (view && ticket->size <= dp_excess(view->size, extent->tail)) {
        *in = (import){view->base + view->size - extent->tail - ticket->size, view};
        devpool_status status = check_live(view, ticket);
        if (status != DEVPOOL_OK)
            dp_view_leave(view, false);
        return status;
    }
    if (view)
        dp_view_leave(view, false);
    DP_RETURN_ON_GPU(device->runtime, device->gpu, fetch_view(in, ticket, device));
}

/* Several imports may have one pointer. A key without a view is equal to any of them. */
static int compare(const void *first, const void *second)
{
    const import *a = first, *b = second;
    if (a->ptr != b->ptr)
        return (uintptr_t)a->ptr < (uintptr_t)b->ptr ? -1 : 1;
    return a == b || !a->view || !b->view ? 0 : (uintptr_t)a < (uintptr_t)b ? -1 : 1;
}

static bool remember(import *in)
{
    pthread_mutex_lock(&imports_lock);
    bool is_kept = tsearch(in, &imports, compare);
    pthread_mutex_unlock(&imports_lock);
    return is_kept;
}

devpool_status devpool_share_import(const devpool_share_handle *handle, void **ptr, size_t *size)
{
    dp_ticket ticket;
    dp_device *device;
    if (!handle || !ptr)
        return dp_fail_null(handle ? "ptr" : "handle");
    memcpy(&ticket, handle, sizeof ticket);
    if (ticket.magic != DP_TICKET_MAGIC || !ticket.size)
        return dp_fail(DEVPOOL_ERROR_INVALID, "this is not a handle from devpool_share_export");
    DP_TRY(find_gpu(&ticket, &device));
    import *in = calloc(1, sizeof *in);
    devpool_status status = in ? open_import(in, &ticket, device) : dp_fail_metadata();
    void *opened = in ? in->ptr : NULL;
    if (status == DEVPOOL_OK && !remember(in)) {
        dp_view_leave(in->view, false);
        status = dp_fail_metadata();
    }
    if (status != DEVPOOL_OK) {
        free(in);
        return status;
    }
    *ptr = opened;
    if (size)
        *size = ticket.size;
    return DEVPOOL_OK;
}

static devpool_status end_import(void *ptr, bool waits)
{
    pthread_mutex_lock(&imports_lock);
    import **found = tfind(&(import){ptr, NULL}, &imports, compare), *in = found ? *found : NULL;
    if (in)
        tdelete(in, &imports, compare);
    pthread_mutex_unlock(&imports_lock);
    if (!in)
        return dp_fail(DEVPOOL_ERROR_BAD_POINTER, "%p is not an imported block", ptr);

    devpool_status status = dp_device_usable(in->view->device);
    if (status == DEVPOOL_OK)
        status = dp_view_leave(in->view, waits);
    if (status == DEVPOOL_OK || !remember(in))
        free(in);
    return status;
}

devpool_status devpool_share_close(void *ptr)
{
    return end_import(ptr, true);
}

devpool_status devpool_share_drop(void *ptr)
{
    return end_import(ptr, false);
}
