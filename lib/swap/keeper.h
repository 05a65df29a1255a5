/* The keeper: the thread that closes and opens the gate, moves the process's memory, and deals with
 * the other members. Unless noted, all of this is for that thread alone. */
#ifndef DP_SWAP_KEEPER_H
#define DP_SWAP_KEEPER_H

#include "pool/pool.h"
#include "swap/choice.h"
#include "swap/swap.h"
#include <pthread.h>

/* How long a member waits for its calls and its work to end: at first, and if no other will do. */
#define DP_FIRST_PATIENCE_US 1000000
#define DP_LAST_PATIENCE_US 10000000

typedef enum dp_plea_kind {
    DP_PLEA_ROOM,  /* for `bytes` on a card */
    DP_PLEA_BLIND, /* for others to give that much, whatever room there seems to be */
    DP_PLEA_SLEEP,
    DP_PLEA_HOLD, /* the same, until the next: */
    DP_PLEA_WAKE
} dp_plea_kind;

/* What another thread asks of the keeper, and waits for. */
typedef struct dp_plea {
    struct dp_plea *next;
    dp_plea_kind kind;
    dp_counter *counter;
    size_t bytes;

    size_t moved;
    dp_obstacle obstacle;
    pid_t blocker;
    _Atomic uint32_t is_answered;
} dp_plea;

/* What the process publishes. */
typedef struct dp_swap_status {
    dp_swap_state state;
    dp_obstacle obstacle;
    pid_t blocker;
    size_t movable, fixed, away;
    uint64_t swaps[2], swapped[2]; /* out, and in */
    uint64_t moving_us, waiting_us, waits_since_us;
} dp_swap_status;

/* One attempt to get room, from when the member is short until it runs again. */
typedef struct dp_entry_try {
    uint64_t blocked_us; /* since when, or 0 */
    uint64_t own_us, others_us, others_pid;
    size_t returned, given;
    uint64_t next_trim_us; /* of its own caches, and those of its group */
    bool has_yielded;
    dp_refusal refusals[DP_SWAP_SEATS];
    size_t refusal_count;
} dp_entry_try;

typedef struct dp_keeper {
    /* Other threads use these, under `dp_keeper_lock`. Cards are only added. */
    _Atomic(dp_counter *) gpus[DP_SWAP_GPUS];
    dp_plea *pleas; /* the oldest first */
    dp_swap_status shown;

    const dp_guard *guard;
    bool has_board, can_move;
    dp_note note;
    dp_swap_status status;
    dp_movable movable[DP_SWAP_GPUS];
    dp_neighbour others[DP_SWAP_SEATS];
    size_t other_count;

    bool is_closed, is_held, wants_back, is_lost;
    uint32_t calls;       /* at the gate, when it last looked */
    uint64_t turn_end_us; /* even while it is idle */
    uint64_t grace_us;    /* it is idle after this long without a call */
    dp_entry_try entry;
    unsigned failures;                        /* of the driver, in a row */
    uint64_t next_return_us, return_pause_us; /* of overflowed blocks */
} dp_keeper;

extern pthread_mutex_t *const dp_keeper_lock;

/* keeper.c */
/* `arg` is the dp_keeper. */
void *dp_keeper_run(void *arg);
/* Brings `movable`, the note and the status up to date, and posts them. */
void dp_keeper_post(dp_keeper *k, dp_swap_state state);
/* Posts the note again if that is due. It takes no pool's lock, so a move may call it. */
void dp_keeper_beat(void);
/* Reads the board. */
void dp_keeper_look(dp_keeper *k);
const dp_neighbour *dp_keeper_find(const dp_keeper *k, uint64_t id);
bool dp_keeper_is_in_turn(const dp_keeper *k);
/* Runs an errand behind the closed gate. */
devpool_status dp_keeper_move(dp_keeper *k, dp_errand *errand);
/* The pages cannot come back, so every call fails from now on. */
void dp_keeper_give_up(dp_keeper *k);
/* Opens the gate unless something is away, or the process is held. */
void dp_keeper_reopen(dp_keeper *k);
/* The oldest of the kinds from `first` to `last`, or NULL. */
dp_plea *dp_keeper_plea(dp_keeper *k, dp_plea_kind first, dp_plea_kind last);
void dp_keeper_answer(dp_keeper *k, dp_plea *plea, dp_obstacle obstacle, pid_t blocker);
void dp_keeper_count_swap(dp_keeper *k, const dp_counter *gpu, bool is_in, size_t bytes,
                          uint64_t moving_us, pid_t other);

/* leave.c */
typedef struct dp_departure {
    const dp_counter *gpu; /* NULL for all */
    size_t bytes;
    uint64_t patience_us;
    bool may_give_part;        /* if the host has no room for all */
    const dp_neighbour *asker; /* or NULL */

    size_t given;
    uint64_t moving_us;
} dp_departure;
/* The caller reopens the gate. */
dp_outcome dp_keeper_leave(dp_keeper *k, dp_departure *departure);
void dp_keeper_answer_requests(dp_keeper *k);
/* Brings overflowed blocks back if there is room, and the spike is over. */
void dp_keeper_return_overflow(dp_keeper *k);

/* enter.c. Goes on getting the room that the process wants. Gives the milliseconds until that is
 * worth another call, or -1 if it wants none. */
long dp_keeper_enter(dp_keeper *k);
/* What can be had on a card now. `*tightest` is the counter that sets that, or NULL for the card.
 */
devpool_status dp_room_on(dp_counter *gpu, size_t *room, dp_counter **tightest);

#endif
