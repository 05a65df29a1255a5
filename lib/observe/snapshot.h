/* Snapshots of the live blocks. No pool's lock may be held in any of these. */
#ifndef DP_OBSERVE_SNAPSHOT_H
#define DP_OBSERVE_SNAPSHOT_H

#include "limit/counter.h"
#include <stdio.h>

#define DP_SNAPSHOT_FORMAT "devpool-snapshot"
/* Goes up only when a key is removed or changes its meaning. */
#define DP_SNAPSHOT_VERSION 1

/* One that was asked for. Errors: OUT_OF_MEMORY; those of writing are left for ferror. */
devpool_status dp_snapshot_print(FILE *out);

/* Each writes one if DEVPOOL_SNAPSHOT asks for it. The first keeps the last error. */
void dp_snapshot_out_of_memory(const dp_counter *refuser);
void dp_snapshot_at_exit(void);

#endif
