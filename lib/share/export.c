/* The exporter's side of sharing. The listener starts with the first export. */
#include "core/lock.h"
#include "share/share.h"
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

DP_FORK_SAFE_MUTEX(server_lock, DP_LAYER_ABOVE_POOL);
static int listener = -1, frees_file = -1;
static struct {
    uint64_t name, secret[2];
} identity;

DP_IN_FORKED_CHILD(forget_listener, DP_LAYER_ABOVE_POOL)
{
    if (listener >= 0)
        close(listener);
    if (frees_file >= 0)
        close(frees_file);
    listener = frees_file = -1;
}

static void answer(int client)
{
    dp_share_request request = {0};
    const dp_ticket *ticket = &request.ticket;
    dp_share_set_timeout(client, SO_RCVTIMEO, 1);
    if (!dp_share_receive(client, &request, offsetof(dp_ticket, extent), sizeof request, NULL) ||
        ((ticket->secret[0] ^ identity.secret[0]) | (ticket->secret[1] ^ identity.secret[1])))
        return;
    dp_share_set_timeout(client, SO_SNDTIMEO, 10);
    for (uintptr_t address = ticket->address; address - ticket->address < ticket->size;) {
        dp_exported_piece piece = {.fd = -1};
        devpool_status status =
            dp_export_piece(&(dp_export){ticket->pool, ticket->block, ticket->export_id}, address,
                            request.only_checks ? NULL : request.known, &piece);
        int fd = request.only_checks ? frees_file : piece.fd;
        dp_share_part part = {status, piece.start, piece.size, fd >= 0, piece.segment, {""}};
        part.name = piece.name;
        if (status != DEVPOOL_OK)
            snprintf(part.error, sizeof part.error, "%s", devpool_last_error());
        bool sent = dp_share_send(client, &part, sizeof part, fd);
        if (piece.fd >= 0)
            close(piece.fd);
        if (!sent || status != DEVPOOL_OK || request.only_checks)
            return;
        address = piece.start + piece.size;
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

/* Its size is sealed, so that no importer can make a count fault. */
static devpool_status share_frees(void)
{
    void *counts = MAP_FAILED;
    int fd = memfd_create("devpool-share", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && !ftruncate(fd, DP_FREES_BYTES) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK))
        counts = mmap(NULL, DP_FREES_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (counts != MAP_FAILED) {
        dp_export_frees = counts;
        frees_file = fd;
        return DEVPOOL_OK;
    }
    dp_set_error("no memory can be shared with importers: %m");
    if (fd >= 0)
        close(fd);
    return DEVPOOL_ERROR_SYSTEM;
}

static devpool_status start_listening(void)
{
    struct sockaddr_un address;
    if (frees_file < 0)
        DP_TRY(share_frees());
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

devpool_status devpool_share_export(devpool_pool *pool, const void *ptr,
                                    devpool_share_handle *handle)
{
    DP_TRY(dp_pool_usable(pool));
    const dp_device *device = dp_pool_backing(pool)->device;
    if (!handle)
        return dp_fail_null("handle");
    if (device->kind != DP_DEVICE_GPU)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "only a card's memory can be exported, not %s's",
                       device->name);
    dp_ticket ticket = {.magic = DP_TICKET_MAGIC,
                        .address = (uintptr_t)ptr,
                        .simulated = device->runtime == &dp_sim_runtime};
    memcpy(ticket.uuid, device->info.uuid, sizeof ticket.uuid);
    dp_export named;
    DP_TRY(draw(&named.id, sizeof named.id));

    pthread_mutex_lock(&server_lock);
    devpool_status status = listener < 0 ? start_listening() : DEVPOOL_OK;
    pthread_mutex_unlock(&server_lock);
    DP_TRY(status);
    ticket.server = identity.name;
    memcpy(ticket.secret, identity.secret, sizeof ticket.secret);

    DP_TRY(dp_pool_export(pool, ptr, &named, &ticket.size, &ticket.extent));
    ticket.pool = named.pool;
    ticket.block = named.block;
    ticket.export_id = named.id;
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &ticket, sizeof ticket);
    return DEVPOOL_OK;
}
