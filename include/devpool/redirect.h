/* What <devpool/cuda_redirect.h> and the Python adapters need to stand in for CUDA's calls.
 * Programs use those, not this header. Every call is thread-safe. Errors are those of the calls in
 * <devpool/pool.h>. */
#ifndef DEVPOOL_REDIRECT_H
#define DEVPOOL_REDIRECT_H

#include <devpool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A block of the current GPU's default pool, or of the pinned one, that is good for all that
 * cudaMalloc's or cudaMallocHost's is. */
DEVPOOL_API devpool_status devpool_redirect_malloc(void **ptr, size_t size, bool pinned);

/* devpool_free, which first waits for the cards that were granted access to the block's. */
DEVPOOL_API devpool_status devpool_redirect_free(void *ptr);

/* Lets card `peer` use the default pool of card `owner`, which may enable peer access in CUDA. Pass
 * `unasked` if the program has asked for that: it is then enabled, and `unasked` is set if only
 * grants came before. */
DEVPOOL_API devpool_status devpool_redirect_grant(int owner, int peer, bool *unasked);

/* Logs why this thread's last call failed, since the program will not ask. A cause that no CUDA
 * error stands for is an error, logged once; the others are information. */
DEVPOOL_API void devpool_redirect_report(devpool_status status);

#ifdef __cplusplus
}
#endif
#endif
