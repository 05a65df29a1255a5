/* Finding stray writes. With DEVPOOL_GUARD=on, a block's guard bytes are checked when it is freed,
 * and its poison before its memory is used again. What is found goes to the log as an error. */
#ifndef DEVPOOL_DEBUG_H
#define DEVPOOL_DEBUG_H

#include <devpool/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Waits for the device, and checks the pool's live and recently freed blocks now. Gives the number
 * of stray writes that the pool has found since it was made, here or elsewhere; if there is one,
 * the last error describes the latest. Thread-safe.
 * Errors: UNSUPPORTED (the pool has no guards), CAPTURE. */
DEVPOOL_API devpool_status devpool_pool_check_guards(devpool_pool *pool, uint64_t *found);

#ifdef __cplusplus
}
#endif
#endif
