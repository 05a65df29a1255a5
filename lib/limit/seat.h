/* What member.c and requests.c share. One lock guards every member of the process. */
#ifndef DP_LIMIT_SEAT_H
#define DP_LIMIT_SEAT_H

#include "core/error.h"
#include "core/lock.h"
#include "limit/counter.h"
#include "limit/member.h"

/* With this many others, a member relies on the tally where it can. */
#define DP_LARGE_GROUP 8

struct dp_member {
    dp_member *next;
    dp_counter *counter;
    char name[DP_SHARED_FILE_NAME_MAX];
    const char *origin;
    size_t named;
    bool names_own; /* else `named` is the limit that it found when it joined */
    bool in_use, watched, complained;

    dp_shared_file file;
    unsigned seat;
    size_t claimed;
    uint64_t posted;  /* in the column of what is held */
    size_t inherited; /* what a forked child holds of its parent's memory is not charged again */
    size_t wanted;
    uint32_t answered;
    bool was_ignored;
    uint32_t ignored_ticket;
    unsigned turns;      /* of its threads, which share one */
    size_t spared;       /* for another member's turn, as last seen */
    size_t ignored_turn; /* another member's, which did not end */
    dp_ruling ruling;
    dp_standing seen;
    struct { /* as they were just before `seen` was read */
        uint64_t time_us;
        uint32_t futex;
        dp_tally tally; /* with this member's growth since then */
        bool is_kept;   /* by all members, and no other has the turn */
    } mark;
};

extern pthread_mutex_t *const dp_members_lock;

/* False if there is no seat, or the program has closed its descriptor. */
static inline bool dp_seat_is_open(const dp_member *m)
{
    return dp_shared_file_check(&m->file) != DP_SHARED_FILE_LOST;
}

static inline bool dp_seat_post(const dp_member *m, dp_column column, uint64_t value)
{
    return dp_seat_is_open(m) && dp_ledger_post(&m->file, column, m->seat, value);
}

/* Brings `seen` up to date, in a new seat if the old one is lost. */
void dp_seat_look(dp_member *m);

/* The thread that answers the others, and follows the limit, even while the program makes no calls.
 */
void *dp_seat_watch(void *arg);

#endif
