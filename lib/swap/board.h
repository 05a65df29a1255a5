/* The board: one shared file in which every process under --swap has a seat, and posts a note.
 *
 * A member writes only its own note, and holds a record lock while it lives. Nobody waits for a
 * lock, so a member that is killed or stopped holds up no other. The notes decide only who moves
 * and when: the limits are kept by the counters, whatever the board says. */
#ifndef DP_SWAP_BOARD_H
#define DP_SWAP_BOARD_H

#include "core/shared_file.h"
#include "limit/counter.h"

#define DP_SWAP_SEATS 256
#define DP_SWAP_GPUS 16
#define DP_SWAP_GROUPS 16

typedef enum dp_swap_state {
    DP_ON_CARD,
    DP_LEAVING,
    DP_AWAY_FROM_CARD,
    DP_WAITING,
    DP_ENTERING,
    DP_HELD_AWAY /* by the command */
} dp_swap_state;

typedef enum dp_outcome {
    DP_GAVE,
    DP_DECLINED,  /* its turn has not ended after all */
    DP_STAYED,    /* a capture is open, or its work has not ended */
    DP_EXHAUSTED, /* it gave what it could */
    DP_NO_HOST_ROOM
} dp_outcome;

/* Cards and groups are known by a hash of their names. Times are of the monotonic clock. */
typedef struct dp_note {
    uint64_t id; /* not 0 */
    uint64_t posted_us, active_us;
    uint64_t turn_end_us; /* 0 while it is idle or away */
    uint64_t state;
    uint64_t groups[DP_SWAP_GROUPS];
    struct dp_holding {
        uint64_t gpu, movable, fixed;
    } holdings[DP_SWAP_GPUS];
    struct dp_want {
        uint64_t gpu, group; /* where it is short; the second is 0 for the card itself */
        uint64_t since_us;   /* 0 if it wants nothing */
        uint64_t rank;       /* the lowest is served first */
        uint64_t is_blocked; /* it cannot be served now, so others need not queue behind it */
    } want;
    struct {
        uint64_t to, serial, bytes, patience_us;
        uint64_t takes_part; /* what it brings back frees host memory for the rest */
    } request;
    struct {
        uint64_t to, serial, outcome, bytes, moving_us;
    } answer;
} dp_note;

typedef struct dp_neighbour {
    dp_note note;
    pid_t pid;    /* 0 in another PID namespace */
    bool is_dead; /* only lately, so the driver may not have its memory back yet */
} dp_neighbour;

/* How long a member may be silent, or dead, before the others stop counting on its memory. */
#define DP_SILENCE_US 5000000

uint64_t dp_key_of_gpu(const dp_counter *counter);
/* 0 for a counter that is no group's. */
uint64_t dp_key_of_group(const dp_counter *counter);

/* Takes a seat if need be. False, with one warning, if the board cannot be used. */
bool dp_board_post(const dp_note *note);
/* Fills room for DP_SWAP_SEATS with the others, and gives how many there are. */
size_t dp_board_read(dp_neighbour *others);

/* Wakes every member's keeper. */
void dp_board_signal(void);
uint32_t dp_board_signals(void);
/* Ends at the first signal after `heard`. */
void dp_board_wait(uint32_t heard, long milliseconds);

#endif
