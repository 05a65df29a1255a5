/* A command's operand that is a snapshot's file, or a running process to take one of. */
#ifndef TOOLS_SNAPSHOT_SOURCE_H
#define TOOLS_SNAPSHOT_SOURCE_H

#include "snapshot/read.h"

/* Whether it looks like a pid or a process's id, and no file has that name. */
bool snapshot_source_is_process(const char *operand);

devpool_status snapshot_source_read(const char *operand, snapshot *read);

#endif
