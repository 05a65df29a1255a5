/* Who this process is, for its statistics and its events. */
#ifndef DP_OBSERVE_IDENTITY_H
#define DP_OBSERVE_IDENTITY_H

#include <stdint.h>

/* Part of the event log's format. A text that is not known is empty. */
typedef struct dp_identity {
    uint32_t pid, uid;
    uint64_t started_ms; /* when the library was loaded, or the process was forked */
    char slurm_job[32], hostname[64], group[144];
    char command[256]; /* the arguments, joined by blanks */
} dp_identity;

dp_identity dp_own_identity(void);

/* Since 1970. */
uint64_t dp_wall_clock_ms(void);

#endif
