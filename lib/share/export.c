/* The exporter's side of sharing. The listener starts with the first export. */
#include "pool/guard.h"
#include "pool/hot.h"
#include "share/share.h"
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

DP_FORK_SAFE_MUTEX(server_lock, DP_LAYER_ABOVE_POOL);
static int listener = -1;
static struct {
    uint64_t name, secret[2];
} identity;

static void forget_listener(void)
{
    if (listener >= 0)
        close(listener);
    listener = -1;
}

__attribute__((constructor(DP_LAYER_ABOVE_POOL))) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_listener);
}

/* Finding the part that holds one address of an exported block. */
typedef struct lookup {
    const dp_ticket *ticket;
    uintptr_t address;
    dp_share_part part;
    int fd;
} lookup;

static devpool_status export_part(const dp_device *device, const dp_page *page, lookup *l)
{
    const dp_runtime *runtime = device->runtime;
    DP_RETURN_ON_CARD(runtime, device->card,
                      page ? runtime->page_export(page->handle, &l->fd)
                           : runtime->ipc_export((void *)l->part.start, &l->part.segment));
}

static devpool_status describe_part(devpool_pool *pool, const dp_range *block, lookup *l)
{
    const dp_region *region = block->region;
    const dp_page *page = NULL;
    l->part.start = region->start;
    l->part.size = region->size;
    if (region->slots) {
        size_t slot = (l->address - region->start) / pool->granule;
        while (!(page = region->slots[slot]))
            slot--;
        l->part.start += slot * pool->granule;
        l->part.size = page->size;
    }
    l->part.is_page = page != NULL;
    return DP_UNLOCKED(pool, export_part(pool->device, page, l));
}

static void look_in(devpool_pool *pool, void *arg)
{
    lookup *l = arg;
    if (pool->serial != l->ticket->pool)
        return;
    dp_pool_enter(pool);
    const dp_range *block = *dp_index_find(pool, l->ticket->block);
    if (block && block->flags & DP_EXPORTED && block->export_id == l->ticket->export_id &&
        l->address - block->start < block->size)
        l->part.status = describe_part(pool, block, l);
    dp_pool_leave(pool);
}

static void answer(int client)
{
    dp_ticket ticket;
    dp_share_set_timeout(client, 1);
    if (!dp_share_receive(client, &ticket, sizeof ticket, NULL) ||
        ((ticket.secret[0] ^ identity.secret[0]) | (ticket.secret[1] ^ identity.secret[1])))
        return;
    dp_share_set_timeout(client, 10);
    for (uintptr_t address = ticket.address; address - ticket.address < ticket.size;) {
        lookup l = {.ticket = &ticket, .address = address, .fd = -1};
        l.part.status = dp_fail(DEVPOOL_ERROR_BAD_POINTER, "the block has been freed");
        dp_pools_visit(look_in, &l);
        if (l.part.status != DEVPOOL_OK)
            snprintf(l.part.error, sizeof l.part.error, "%s", devpool_last_error());
        bool sent = dp_share_send(client, &l.part, sizeof l.part, l.fd);
        if (l.fd >= 0)
            close(l.fd);
        if (!sent || l.part.status != DEVPOOL_OK)
            return;
        address = l.part.start + l.part.size;
    }
}

static void *serve(void *socket)
{
    for (;;) {
        int client = accept4((int)(intptr_t)socket, NULL, NULL, SOCK_CLOEXEC);
        if (client < 0) { /* out of descriptors, most likely */
            dp_sleep_us(100000);
            continue;
        }
        answer(client);
        close(client);
    }
    return NULL;
}

static devpool_status draw(void *bytes, size_t size)
{
    if (getrandom(bytes, size, 0) != (ssize_t)size)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "no random bytes for an export: %m");
    return DEVPOOL_OK;
}

static devpool_status start_listening(void)
{
    struct sockaddr_un address;
    DP_TRY(draw(&identity, sizeof identity));
    socklen_t length = dp_share_address(identity.name, &address);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd >= 0 && !bind(fd, (struct sockaddr *)&address, length) && !listen(fd, SOMAXCONN) &&
        dp_thread_start("devpool-share", serve, (void *)(intptr_t)fd)) {
        listener = fd;
        return DEVPOOL_OK;
    }
    dp_set_error("importers cannot be listened for: %m");
    if (fd >= 0)
        close(fd);
    return DEVPOOL_ERROR_SYSTEM;
}

/* Exports the first part once, so that a card that cannot export says so now. */
static devpool_status fill_ticket(devpool_pool *pool, const void *ptr, dp_ticket *ticket)
{
    lookup l = {.address = (uintptr_t)ptr, .fd = -1};
    dp_range *block = dp_index_find_inside(pool, l.address);
    if (!block)
        return dp_fail_pointer(pool, ptr);
    if (describe_part(pool, block, &l) != DEVPOOL_OK)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot export this memory (%s)%s",
                       pool->device->name, devpool_last_error(),
                       l.part.is_page ? ": try DEVPOOL_GPU_BACKING=segments" : "");
    if (l.fd >= 0)
        close(l.fd);
    if (!(block = dp_index_find_inside(pool, l.address)) ||
        l.address - block->start >= dp_block_usable(pool, block))
        return dp_fail_pointer(pool, ptr);
    if (!(block->flags & DP_EXPORTED))
        block->export_id = ticket->export_id;
    block->flags |= DP_EXPORTED;
    ticket->export_id = block->export_id;
    ticket->block = block->start;
    ticket->address = l.address;
    ticket->size = block->start + dp_block_usable(pool, block) - l.address;
    return DEVPOOL_OK;
}

devpool_status devpool_share_export(devpool_pool *pool, const void *ptr,
                                    devpool_share_handle *handle)
{
    DP_TRY(dp_pool_usable(pool));
    const dp_device *device = pool->device;
    if (!handle)
        return dp_fail_null("handle");
    if (device->kind != DP_DEVICE_CARD)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "only a card's memory can be exported, not %s's",
                       device->name);
    dp_ticket ticket = {.magic = DP_TICKET_MAGIC,
                        .pool = pool->serial,
                        .simulated = device->runtime == &dp_sim_runtime};
    memcpy(ticket.uuid, device->info.uuid, sizeof ticket.uuid);
    DP_TRY(draw(&ticket.export_id, sizeof ticket.export_id));

    pthread_mutex_lock(&server_lock);
    devpool_status status = listener < 0 ? start_listening() : DEVPOOL_OK;
    pthread_mutex_unlock(&server_lock);
    DP_TRY(status);
    ticket.server = identity.name;
    memcpy(ticket.secret, identity.secret, sizeof ticket.secret);

    dp_pool_enter(pool);
    status = fill_ticket(pool, ptr, &ticket);
    dp_pool_leave(pool);
    DP_TRY(status);
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &ticket, sizeof ticket);
    return DEVPOOL_OK;
}
