/* Adding up a snapshot's blocks by owner: the device, tag and named stack that they share. */
#ifndef TOOLS_SNAPSHOT_OWNERS_H
#define TOOLS_SNAPSHOT_OWNERS_H

#include "cli/json.h"

/* Adds a pool's blocks to `owners`, an object in which an owner has the same key in every run. Each
 * owner has "device", "tag", "stack", and "live_bytes" and "live_blocks" with `prefix` before them.
 * The snapshot's sites have been named. Gives the owners by owners_site_of; the caller frees it. */
json_t **owners_add(json_t *owners, const json_t *snapshot, const json_t *pool, const char *prefix);

/* The block's site counting from 1, or 0 if it has none. */
size_t owners_site_of(const json_t *block);

/* The owners as an array, each with its "change_bytes" and "change_blocks" from the figures with
 * the prefix "earlier_", largest change first. */
json_t *owners_rank(json_t *owners);

#endif
