/* What a member that is short does next. This reads only the notes, and has no state of its own. */
#ifndef DP_SWAP_CHOICE_H
#define DP_SWAP_CHOICE_H

#include "swap/board.h"

typedef enum dp_obstacle {
    DP_NO_OBSTACLE,
    DP_TURN, /* another's turn, or its place in the queue: this ends by itself */
    DP_STOPPED,
    DP_BUSY,
    DP_FIXED,
    DP_OUTSIDER,
    DP_HOST_FULL
} dp_obstacle;

/* A member that has been asked in vain. */
typedef struct dp_refusal {
    uint64_t id, until_us;
    dp_obstacle obstacle;
    bool deserves_patience; /* it may be asked again, for longer, if no other will do */
} dp_refusal;

typedef struct dp_situation {
    const dp_note *own;
    const dp_neighbour *others;
    size_t other_count;
    const dp_refusal *refusals;
    size_t refusal_count;
    size_t shortfall;
    size_t slack; /* with this much less, the request is still worth a try */
    uint64_t now_us;
} dp_situation;

typedef struct dp_choice {
    const dp_neighbour *giver; /* to be asked now, or NULL */
    bool with_patience;
    dp_obstacle obstacle;        /* if there is no giver */
    const dp_neighbour *blocker; /* or NULL */
} dp_choice;

/* The member that is to be served before this one, or NULL. */
const dp_neighbour *dp_member_ahead(const dp_situation *situation);
dp_choice dp_choose(const dp_situation *situation);

/* What a member holds where a want is. */
struct dp_holding dp_holding_at(const dp_note *note, uint64_t gpu, uint64_t group);

/* A member that has not posted for a second may have been stopped. */
static inline bool dp_is_silent(const dp_neighbour *other, uint64_t now_us)
{
    return other->is_dead || now_us > other->note.posted_us + 1000000;
}

#endif
