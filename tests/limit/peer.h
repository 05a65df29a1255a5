/* Other processes for a test to share a limit with. Start them before the case's first devpool
 * call. They end with the case. */
#ifndef TESTS_SERVICE_PEER_H
#define TESTS_SERVICE_PEER_H

#include "support.h"
#include <sys/types.h>

typedef struct peer {
    pid_t pid;
    int orders, answers;
} peer;

typedef enum verb {
    TAKE,     /* allocates a block of the card, and fills it */
    DROP,     /* frees all its blocks, which stay cached */
    DROP_RAW, /* the same on a raw stream that has been in use for a while */
    TRIM,
    TAKE_HOST,
    FORK /* leaves a child behind that does nothing */
} verb;

/* Sets DEVPOOL_DIR to a new directory, which goes at exit, and DEVPOOL_GROUP. */
const char *new_group(void);

/* fork, with a child that dies with the case. */
pid_t fork_helper(void);

/* `setting` is "NAME=value", "NAME" to unset it, or NULL. */
peer start_peer(const char *setting);
/* The peer is process 1 of a PID namespace of its own. Its pid is 0 if none can be made. */
peer start_peer_in_namespace(void);

void tell(const peer *p, verb what, size_t size);
devpool_status hear(const peer *p);
devpool_status ask(const peer *p, verb what, size_t size);
void kill_peer(const peer *p);

#endif
