/* What an exporter and an importer say to each other.
 *
 * Pages travel as file descriptors, which a handle of plain bytes cannot carry, and taking them out
 * of the exporter needs privileges. So the exporter listens on an abstract Unix socket. The
 * importer sends a request, and gets one part for each page, or one for the segment.
 *
 * The first release ends its tickets before `extent`, sends them as its requests, and names no
 * pieces. What it leaves out reads as 0 here, and it ignores what it does not know. */
#ifndef DP_SHARE_SHARE_H
#define DP_SHARE_SHARE_H

#include "pool/pool.h"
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
    dp_export_extent extent;
} dp_ticket;

_Static_assert(sizeof(dp_ticket) <= sizeof(devpool_share_handle), "a handle holds a ticket");

typedef struct dp_share_request {
    dp_ticket ticket;
    uint64_t known[2]; /* the names of pages that need no descriptor */
    /* The importer has all the memory. One part says whether the block is live, and comes with the
     * file behind dp_export_frees, where the importer can look that up from then on. */
    uint64_t only_checks;
} dp_share_request;

#define DP_FREES_BYTES (DP_FREE_COUNTS * sizeof *dp_export_frees)

typedef struct dp_share_part {
    uint64_t status;
    uint64_t start, size; /* in the exporter's addresses */
    uint64_t has_file;    /* a descriptor comes with it */
    dp_ipc_handle segment;
    union {
        char error[256];
        uint64_t name;
    };
} dp_share_part;

socklen_t dp_share_address(uint64_t server, struct sockaddr_un *address);
/* `option` is SO_RCVTIMEO or SO_SNDTIMEO. */
void dp_share_set_timeout(int socket, int option, int seconds);

/* One message, with a descriptor or -1. False if the other side has gone or is silent. */
bool dp_share_send(int socket, const void *message, size_t size, int fd);
bool dp_share_receive(int socket, void *message, size_t least, size_t size, int *fd);

#endif
