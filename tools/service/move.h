/* Ordering processes under --swap off the card, and back. */
#ifndef TOOLS_SERVICE_MOVE_H
#define TOOLS_SERVICE_MOVE_H

#include "cli/command.h"
#include "observe/publish.h"

/* The flags that `sleep` and `wake` share. */
enum {
    MOVE_GROUP,
    MOVE_OWNER,
    MOVE_TIMEOUT,
    MOVE_JSON,
    MOVE_FLAG_COUNT
};

#define MOVE_FLAGS                                                                                 \
    [MOVE_GROUP] = {"group", "NAME", "act on this group's members, in place of a process", NULL},  \
    [MOVE_OWNER] = {"owner", "OWNER", "whose group, if several have the name: u1000 or g100",      \
                    NULL},                                                                         \
    [MOVE_TIMEOUT] = {"timeout", "TIME", "how long to wait (default: until it has moved)", NULL},  \
    [MOVE_JSON] = {"json", NULL, "print one JSON object", NULL}

/* Gives the order to the operand and its descendants, or to the members of the group that the flags
 * name, and prints the outcome. Gives the exit status. */
int move(const arguments *args, dp_order order);

#endif
