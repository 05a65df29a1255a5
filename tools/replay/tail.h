/* The slow end of calls that were each timed between two readings of the clock. */
#ifndef TOOLS_REPLAY_TAIL_H
#define TOOLS_REPLAY_TAIL_H

#include <stddef.h>
#include <stdint.h>

typedef struct call_tail {
    double p999_ns;  /* the 99.9th percentile, less clock_ns */
    double clock_ns; /* what timing a call adds to it */
} call_tail;

/* Both sort the times, of which there must be at least one. `share` is below 1. */
double call_quantile(uint32_t *ns, size_t count, double share);
call_tail call_tail_of(uint32_t *ns, size_t count);

#endif
