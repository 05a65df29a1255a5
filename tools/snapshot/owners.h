/* Adding up a snapshot's blocks by owner: the device, tag and named stack that they share. */
#ifndef TOOLS_SNAPSHOT_OWNERS_H
#define TOOLS_SNAPSHOT_OWNERS_H

#include "snapshot/read.h"

/* Adds a pool's blocks to `owners`, an object in which an owner has the same key in every run. Each
 * owner has "device", "tag", "stack", and "live_bytes" and "live_blocks" with `prefix` before them.
 * Without a prefix, "asleep_bytes" and "host_bytes" are the part that is off the card. The
 * snapshot's sites have been named. Gives the owners by a stretch's site; the caller frees it.
 */
json_t **owners_add(json_t *owners, const snapshot *s, size_t pool, const char *prefix);

/* The owners as an array, each with its "change_bytes" and "change_blocks" from the figures with
 * the prefix "earlier_", largest change first. */
json_t *owners_rank(json_t *owners);

#endif
