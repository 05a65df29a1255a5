/* The thread that publishes a process's statistics and carries out the command's orders, and the
 * layout of the file that they share. The process locks the file's first byte while it lives. */
#ifndef DP_OBSERVE_PUBLISH_H
#define DP_OBSERVE_PUBLISH_H

#include "core/shared_file.h"
#include "core/size.h"

#define DP_PROCESS_KIND "process" /* the rest of the name is PID.RANDOM */

/* Records. The process's peaks follow its statistics. The last is there only between an order for a
 * snapshot and its collection. */
#define DP_ORDER_AT 64
#define DP_STATS_AT 512
#define DP_SNAPSHOT_AT ((off_t)(64 * DP_MIB))
#define DP_STATS_MAX ((size_t)DP_SNAPSHOT_AT - 64 * DP_KIB)

/* A command locks this byte while its order is out. */
#define DP_ORDER_LOCK 2

typedef enum dp_order_kind {
    DP_ORDER_LIMIT = 1,
    DP_ORDER_TRIM,
    DP_ORDER_SNAPSHOT,
    DP_ORDER_SLEEP, /* until the next order to wake or, if `bytes` is 1, until its next call */
    DP_ORDER_WAKE
} dp_order_kind;

/* The statistics then hold an "answer" with this id. */
typedef struct dp_order {
    uint64_t id; /* above 0 and below 2^63 */
    uint64_t kind;
    uint64_t bytes;
    double percent;
    char scope[48]; /* empty for the usual ones */
} dp_order;

/* Starts the thread, unless it runs or has nothing to do. Cheap once it runs. No lock may be held.
 */
void dp_publish_start(void);

/* Has the thread publish, and waits for that, for at most a second. */
void dp_publish_now(void);

#endif
