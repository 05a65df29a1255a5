/* What an exporter and an importer say to each other.
 *
 * Pages travel as file descriptors, which a handle of plain bytes cannot carry, and taking them out
 * of the exporter needs privileges. So the exporter listens on an abstract Unix socket. The
 * importer sends the ticket, and gets one part for each page, or one for the segment. */
#ifndef DP_POOL_SHARE_H
#define DP_POOL_SHARE_H

#include "ctx/runtime/runtime.h"
#include <devpool/share.h>
#include <sys/socket.h>
#include <sys/un.h>

#define DP_TICKET_MAGIC 0x31726168737064u /* "dpshar1" */

typedef struct dp_ticket {
    uint64_t magic;
    uint64_t server;    /* names the socket, which anyone can list */
    uint64_t secret[2]; /* so this is what admits an importer */
    uint64_t pool, block, export_id;
    uint64_t address, size;
    unsigned char uuid[16];
    uint64_t simulated;
} dp_ticket;

_Static_assert(sizeof(dp_ticket) <= sizeof(devpool_share_handle), "a handle holds a ticket");

typedef struct dp_share_part {
    uint64_t status;
    uint64_t start, size; /* in the exporter's addresses */
    uint64_t is_page;     /* then a descriptor comes with it */
    dp_ipc_handle segment;
    char error[256];
} dp_share_part;

socklen_t dp_share_address(uint64_t server, struct sockaddr_un *address);
void dp_share_set_timeout(int socket, int seconds);

/* One message, with a descriptor or -1. False if the other side has gone or is silent. */
bool dp_share_send(int socket, const void *message, size_t size, int fd);
bool dp_share_receive(int socket, void *message, size_t size, int *fd);

#endif
