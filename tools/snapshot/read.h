/* Reading a snapshot, and checking all that its users rely on. */
#ifndef TOOLS_SNAPSHOT_READ_H
#define TOOLS_SNAPSHOT_READ_H

#include "cli/json.h"
#include <devpool/status.h>
#include <stdbool.h>

/* Plain, gzip or xz; UTF-8, or UTF-16 with its mark. Afterwards every block has an address, sizes
 * whose sums do not overflow, and no site that is missing. Errors: INVALID, OUT_OF_MEMORY. */
devpool_status snapshot_read(const char *path, json_t **snapshot);

/* Whether the file starts as JSON does. A pipe, which can be read only once, is taken not to. */
bool snapshot_is_likely(const char *path);

/* A member that is a hexadecimal string; 0 if it is not. */
uint64_t address_at(const json_t *object, const char *key);

#endif
