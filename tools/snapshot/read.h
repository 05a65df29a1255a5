/* Reading a snapshot, and checking all that its users rely on. */
#ifndef TOOLS_SNAPSHOT_READ_H
#define TOOLS_SNAPSHOT_READ_H

#include "snapshot/stretches.h"
#include <devpool/status.h>
#include <stdbool.h>

typedef struct snapshot {
    json_t *root; /* without the pools' blocks and ranges */
    stretches stretches;
} snapshot;

/* Plain, gzip or xz; UTF-8, or UTF-16 with its mark. Afterwards every block has an address, sizes
 * whose sums do not overflow, and no site that is missing. Errors: INVALID, OUT_OF_MEMORY. */
devpool_status snapshot_read(const char *path, snapshot *read);

/* The same for a text in memory, which this frees. */
devpool_status snapshot_parse(const char *name, char *bytes, size_t size, snapshot *read);

void snapshot_destroy(snapshot *s);

/* Whether the file starts as JSON does. A pipe, which can be read only once, is taken not to. */
bool snapshot_is_likely(const char *path);

/* A member that is a hexadecimal string; 0 if it is not. */
uint64_t address_at(const json_t *object, const char *key);

#endif
