/* Giving orders to a running process or group. */
#ifndef TOOLS_SERVICE_STEER_H
#define TOOLS_SERVICE_STEER_H

#include "cli/command.h"
#include "cli/json.h"
#include "observe/publish.h"

/* The flags that `limit` and `trim` share. */
enum {
    STEER_GROUP,
    STEER_OWNER,
    STEER_DEVICE,
    STEER_TIMEOUT,
    STEER_JSON,
    STEER_FLAG_COUNT
};
extern const flag steer_flags[STEER_FLAG_COUNT];

/* Carries out the order for `pid`, or for the group that the flags name, and prints the outcome.
 * Gives the exit status. */
int steer(const arguments *args, const char *pid, dp_order order);

/* Has a process take a snapshot. The caller frees the text. */
devpool_status steer_snapshot(const char *pid, uint64_t patience_ms, char **text);

#endif
