/* What happens when a limit or a device refuses memory. Every request that is short takes the same
 * steps, whether it is a pool's or a charge from elsewhere. */
#ifndef DP_LIMIT_PRESSURE_H
#define DP_LIMIT_PRESSURE_H

#include "limit/reclaim.h"

/* The steps that a pool takes with its own memory. */
typedef enum dp_own_step {
    DP_TAKE_FITTING,
    DP_MOVE_PAGES,
    DP_TAKE_ANY,
    DP_RELEASE_UNMOVABLE,
    DP_WAIT_FOR_STREAMS,
    DP_FENCE_DEVICE,
    DP_WAIT_FOR_DEVICE,
    DP_LAST_OWN,
    DP_OVERFLOW,
    DP_OWN_STEPS
} dp_own_step;

typedef struct dp_shortage dp_shortage;

/* A step gives true if the request is now worth another try. */
typedef bool dp_step(dp_shortage *shortage);

typedef struct dp_own_steps {
    dp_step *steps[DP_OWN_STEPS];
    /* The pool's locks are dropped around all other steps. */
    void (*set_locked)(dp_shortage *shortage, bool locked);
} dp_own_steps;

/* One request's way through the steps. */
struct dp_shortage {
    dp_counter *counter;
    size_t bytes;             /* to be charged */
    size_t missing;           /* what caches and reclaimers are asked for */
    dp_counter *refuser;      /* of the latest try; NULL if it was the device */
    const dp_own_steps *own;  /* NULL for a request that every cache treats alike */
    const dp_trimmable *self; /* with `own`: the cache that is not trimmed */
    bool is_hasty;            /* others have waited in vain before it, and it too can overflow */

    /* These start at zero. */
    bool has_failed; /* set by an own step: nothing can help any more */
    unsigned reached, asks, reclaims, swaps;
    uint64_t began, deadline; /* of waiting */
    struct dp_member *turn;   /* of the group that is serving it */
    size_t others_bytes;      /* what that group's other members held before the latest try */
};

/* Takes steps until one may have helped. False if none is left. May block. */
bool dp_relieve(dp_shortage *shortage);

/* The same for a plain charge or allocation, which `refuser` has just refused. */
bool dp_relieve_refusal(dp_shortage *shortage, dp_counter *refuser);

/* Comes after the last try of a request that has taken steps, however that went. */
void dp_shortage_end(dp_shortage *shortage);
/* For a local variable: ends it with its scope. */
#define DP_SCOPED_SHORTAGE __attribute__((cleanup(dp_shortage_end))) dp_shortage

/* Only the step that asks the group, for a thread that must call no reclaimer. */
void dp_ask_group(dp_counter *counter, dp_counter *refuser, size_t bytes);

/* How the layer that swaps takes part. */
typedef struct dp_swapper {
    void (*join)(dp_counter *counter); /* at each dp_counter_start */
    dp_step *make_room;
    size_t (*free_on)(dp_counter *counter, size_t free_bytes);
} dp_swapper;
void dp_swap_with(const dp_swapper *given);
void dp_swap_join(dp_counter *counter);
/* What the process can count on having, on a card that says that it has `free_bytes`. */
size_t dp_counter_free(dp_counter *counter, size_t free_bytes);

/* Why that step last failed on this thread, for the refusal's message; or empty. */
#define DP_HINDRANCE_MAX 96
extern _Thread_local char dp_swap_hindrance[DP_HINDRANCE_MAX];

/* Whether a request is larger than a limit, which is then `*refuser`, or than its GPU. No step is
 * worth taking for it. */
bool dp_can_never_fit(dp_counter *counter, size_t bytes, dp_counter **refuser);

#endif
