/* The card's context with one kind of fence taken out, to prove that the tests would notice. */
#ifndef TESTS_MUTANT_H
#define TESTS_MUTANT_H

typedef enum fence_kind {
    FENCE_STREAM_WAIT,  /* a stream's wait for another's event */
    FENCE_RECORD,       /* the event on the stream that freed */
    FENCE_QUERY,        /* asking whether an event has completed */
    FENCE_HOST_WAIT,    /* the host's wait for an event */
    FENCE_DEVICE_EVENT, /* the event over the whole device */
    FENCE_DEVICE_WAIT,  /* the wait in a free that names no stream */
    FENCE_STREAM_ID,    /* telling apart streams that have the same handle */
    FENCE_GRAPH_HOLD,   /* keeping a graph's memory */
    FENCE_VACATED,      /* keeping a moved page's old address mapped */
    FENCE_FURTHER_USE,  /* devpool_pool_use; the caller leaves it out */
    FENCE_KINDS
} fence_kind;

/* Registers the device, and returns its name. */
const char *mutant_without(fence_kind fence);

#endif
