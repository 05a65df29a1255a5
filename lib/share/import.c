/* The importer's side of sharing. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/device/device.h"
#include "ctx/runtime/capture.h"
#include "share/share.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Pages are at most this large, and the last may reach that far past the block. */
#define LARGEST_PAGE DP_GIB

typedef struct import {
    struct import *next;
    const dp_device *device;
    void *ptr;
    char *base;
    size_t reserved; /* 0 for a segment */
    size_t mapped;
    uint64_t peers; /* a bit for each other card that may use it */
} import;

DP_FORK_SAFE_MUTEX(imports_lock, DP_LAYER_ABOVE_POOL);
static import *imports;

static devpool_status find_card(const dp_ticket *ticket, dp_device **device)
{
    const dp_runtime *runtime = ticket->simulated ? &dp_sim_runtime : &dp_gpu_runtime;
    int cards;
    DP_TRY(dp_runtime_start(runtime, &cards));
    for (int card = 0; card < cards; card++) {
        DP_TRY(dp_device_of_card(runtime, card, device));
        if (!memcmp((*device)->info.uuid, ticket->uuid, sizeof ticket->uuid))
            return DEVPOOL_OK;
    }
    return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "this process does not see the block's card");
}

static devpool_status next_part(int socket, dp_share_part *part, int *fd)
{
    if (!dp_share_receive(socket, part, sizeof *part, fd))
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the exporter does not answer to this handle");
    if (part->status == DEVPOOL_OK && part->is_page == (*fd >= 0))
        return DEVPOOL_OK;
    if (*fd >= 0)
        close(*fd);
    if (part->status == DEVPOOL_OK)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "a page did not arrive: are too many files open?");
    return dp_fail(part->status == DEVPOOL_ERROR_BAD_POINTER ? DEVPOOL_ERROR_BAD_POINTER
                                                             : DEVPOOL_ERROR_DRIVER,
                   "the exporter says: %.255s", part->error);
}

/* Closes `fd`. The mapping keeps the page alive. */
static devpool_status map_page(import *in, const dp_share_part *part, int fd)
{
    const dp_runtime *runtime = in->device->runtime;
    uint64_t page;
    devpool_status status = runtime->page_import(fd, &page);
    close(fd);
    DP_TRY(status);
    status = part->size <= in->reserved - in->mapped
                 ? runtime->page_map(in->base + in->mapped, part->size, page)
                 : dp_fail(DEVPOOL_ERROR_INVALID, "the exporter sent too large a page");
    runtime->page_release(page);
    in->mapped += status == DEVPOOL_OK ? part->size : 0;
    return status;
}

static devpool_status map_block(import *in, const dp_ticket *ticket, int socket)
{
    const dp_runtime *runtime = in->device->runtime;
    dp_share_part part;
    void *base = NULL;
    int fd;
    DP_TRY(next_part(socket, &part, &fd));
    size_t offset = ticket->address - part.start, end = offset + ticket->size;
    size_t span = part.is_page ? dp_round_up(end + LARGEST_PAGE, LARGEST_PAGE) : 0;
    devpool_status status =
        span ? runtime->address_reserve(span, &base) : runtime->ipc_open(&part.segment, &base);
    if (status != DEVPOOL_OK && fd >= 0)
        close(fd);
    DP_TRY(status);
    in->base = base;
    in->ptr = in->base + offset;
    in->reserved = span;
    if (!span)
        return DEVPOOL_OK;

    DP_TRY(map_page(in, &part, fd));
    while (in->mapped < end) {
        DP_TRY(next_part(socket, &part, &fd));
        DP_TRY(map_page(in, &part, fd));
    }
    return runtime->page_access(in->base, in->mapped, in->device->card, true);
}

static devpool_status unmap_block(import *in)
{
    const dp_runtime *runtime = in->device->runtime;
    if (!in->reserved)
        return in->base ? runtime->ipc_close(in->base) : DEVPOOL_OK;
    if (in->mapped)
        DP_TRY(runtime->page_unmap(in->base, in->mapped));
    in->mapped = 0;
    return runtime->address_free(in->base, in->reserved);
}

/* A segment obeys the peer access that the program enables, whenever it does. Pages do not, so they
 * are opened now to every card that could ask. That creates no context, and a card that refuses is
 * one more that cannot reach them. */
static void open_to_peers(import *in, int cards)
{
    const dp_runtime *runtime = in->device->runtime;
    for (int peer = 0; peer < cards; peer++)
        if (peer != in->device->card && runtime->can_access_peer(peer, in->device->card) &&
            (!in->mapped || runtime->page_access(in->base, in->mapped, peer, true) == DEVPOOL_OK))
            in->peers |= 1ull << peer;
}

static devpool_status map_or_undo(import *in, const dp_ticket *ticket, int socket)
{
    int cards;
    DP_TRY(dp_runtime_start(in->device->runtime, &cards));
    devpool_status status = map_block(in, ticket, socket);
    if (status == DEVPOOL_OK)
        open_to_peers(in, cards);
    else
        unmap_block(in);
    return status;
}

static devpool_status fetch(import *in, const dp_ticket *ticket, int socket)
{
    struct sockaddr_un address;
    socklen_t length = dp_share_address(ticket->server, &address);
    dp_share_set_timeout(socket, 10);
    if (socket < 0 || connect(socket, (struct sockaddr *)&address, length) ||
        !dp_share_send(socket, ticket, sizeof *ticket, -1))
        return dp_fail(DEVPOOL_ERROR_SYSTEM,
                       "the exporter cannot be reached (%m): it has exited, or is in another "
                       "network namespace");
    DP_RETURN_ON_CARD(in->device->runtime, in->device->card, map_or_undo(in, ticket, socket));
}

static void remember(import *in)
{
    pthread_mutex_lock(&imports_lock);
    in->next = imports;
    imports = in;
    pthread_mutex_unlock(&imports_lock);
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
    DP_TRY(find_card(&ticket, &device));
    import *in = calloc(1, sizeof *in);
    if (!in)
        return dp_fail_metadata();
    in->device = device;

    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    devpool_status status = fetch(in, &ticket, fd);
    if (fd >= 0)
        close(fd);
    if (status != DEVPOOL_OK) {
        free(in);
        return status;
    }
    *ptr = in->ptr;
    if (size)
        *size = ticket.size;
    remember(in);
    return DEVPOOL_OK;
}

static devpool_status wait_and_unmap(import *in)
{
    int cards;
    DP_TRY(dp_runtime_start(in->device->runtime, &cards));
    for (int card = 0; card < cards; card++)
        if (card == in->device->card ||
            (in->peers >> card & 1 && in->device->runtime->card_active(card)))
            DP_TRY(dp_card_fence_all(in->device->runtime, card, NULL));
    DP_RETURN_ON_CARD(in->device->runtime, in->device->card, unmap_block(in));
}

devpool_status devpool_share_close(void *ptr)
{
    pthread_mutex_lock(&imports_lock);
    import **link = &imports;
    while (*link && (*link)->ptr != ptr)
        link = &(*link)->next;
    import *in = *link;
    if (in)
        *link = in->next;
    pthread_mutex_unlock(&imports_lock);
    if (!in)
        return dp_fail(DEVPOOL_ERROR_BAD_POINTER, "%p is not an imported block", ptr);

    devpool_status status = wait_and_unmap(in);
    if (status == DEVPOOL_OK)
        free(in);
    else
        remember(in);
    return status;
}
