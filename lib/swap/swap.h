/* Swapping: processes take turns on a card, and their memory leaves it behind their backs. */
#ifndef DP_SWAP_SWAP_H
#define DP_SWAP_SWAP_H

#include "pool/pool.h"

/* On a real card, memory may move only if something leads the program's calls through the gate. */
typedef struct dp_guard {
    /* Puts the gate in place, unless that is done. False if it is not there. */
    bool (*is_in_place)(void);
    /* Waits for the work of the contexts that the runtime does not know, as long as `goes_on` says
     * so. It is called between polls. */
    bool (*drain)(bool (*goes_on)(void *arg), void *arg);
    /* The name of something in use that can reach the memory past the gate, or NULL. */
    const char *(*find_bypass)(void);
    /* For memory that is in no pool of pages. The second goes on with a swap that the pools have
     * done their part of. */
    size_t (*movable)(int gpu);
    devpool_status (*move)(int gpu, dp_errand *errand);
} dp_guard;
void dp_swap_guard_with(const dp_guard *given);

/* For a call that the driver has refused for lack of memory, with no size to go by: has caches or
 * other members give some back. True if the call is worth another try. No lock may be held. */
bool dp_swap_make_way(const dp_device *device);

#endif
