/* Memory from cuMemCreate, which JAX and PyTorch's expandable segments map for themselves. */
#ifndef DP_PRELOAD_PHYSICAL_H
#define DP_PRELOAD_PHYSICAL_H

#include "preload/accounts.h"
#include <sys/queue.h>

typedef struct dp_physical {
    uintptr_t block; /* its made-up address */
    size_t references;

    /* Memory that can be swapped has a new handle each time that it comes back. So the program gets
     * an alias, and the shim holds the driver's only handle. The rest is used only then. */
    CUmemGenericAllocationHandle alias, handle;
    TAILQ_ENTRY(dp_physical) link;
    dp_account *account;
    CUmemAllocationProp properties;
    size_t size, mappings;
    CUdeviceptr address; /* of its mapping, or 0 */
    bool has_contents;
    bool stays; /* it has been lent, or mapped in part or twice */

    /* physical_swap.c */
    bool is_away, is_moving;
    uint64_t readers, writers; /* a bit for each card */
    void **copies;
} dp_physical;

/* Those with an alias, the oldest first. The lock is also held across the driver's calls that end a
 * reference, since it may reuse the handle or the address at once. It comes before the pools'. */
extern TAILQ_HEAD(dp_physical_list, dp_physical) dp_physicals;
extern pthread_mutex_t dp_physical_lock;

/* physical.c. No lock is held. */
/* The driver's handle for an alias, whose memory then stays. Other values are left as they are. */
CUmemGenericAllocationHandle dp_physical_lend(CUmemGenericAllocationHandle handle);
/* What is mapped in this range stays. */
void dp_physical_keep(CUdeviceptr address, size_t size);

/* physical_swap.c. Only the first needs the lock. */
void dp_physical_drop_copies(dp_physical *memory);
/* Before a primary context ends, and the copies' registration with it. */
void dp_physical_outlast_reset(void);
/* The guard's. */
size_t dp_physical_movable(int gpu);
devpool_status dp_physical_move(int gpu, dp_errand *errand);

#endif
