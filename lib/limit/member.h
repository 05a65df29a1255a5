/* This process's seat in its group's ledger for one scope. Every call is thread-safe, may be made
 * with the counters locked, and waits for no other process unless it says so. */
#ifndef DP_LIMIT_MEMBER_H
#define DP_LIMIT_MEMBER_H

#include "core/options.h"
#include "limit/ledger.h"

typedef struct dp_member dp_member;
struct dp_counter;

/* `scope` is "host", "pinned" or a card's UUID. The group is the counter's. The member has no seat
 * yet. NULL without memory. */
dp_member *dp_member_new(struct dp_counter *counter, const char *scope, size_t named_limit,
                         const char *origin);

/* Takes a seat unless it has one. A member that names no limit goes on without. Errors: SYSTEM. */
devpool_status dp_member_join(dp_member *member);

typedef struct dp_standing {
    size_t limit; /* 0 for none */
    const char *origin;
    size_t held; /* by this member */
    dp_holdings others;
} dp_standing;

/* As last seen, which takes no system call; and as it is now. */
dp_standing dp_member_recall(dp_member *member);
dp_standing dp_member_look(dp_member *member);
/* Looks again, unless `bytes` more are sure to fit. */
void dp_member_look_for_room(dp_member *member, size_t bytes);

/* How a process that names `named_limit` would stand in a group, without joining it. */
dp_standing dp_member_peek(const char *group, const char *scope, size_t named_limit);

static inline size_t dp_standing_room(dp_standing s)
{
    return dp_excess(s.limit ? s.limit : SIZE_MAX, s.held + s.others.bytes);
}

/* By how much a lowered limit is passed. */
static inline size_t dp_standing_excess(dp_standing s)
{
    return s.limit ? dp_excess(s.held + s.others.firm_bytes, s.limit) : 0;
}

/* Claims `bytes` more, and tells whether they fit beside all that the others hold and claim. Of two
 * members that claim at once, at least one sees the other. dp_member_settle must follow. */
bool dp_member_claim(dp_member *member, size_t bytes);
/* Posts what the process holds in the scope. */
void dp_member_settle(dp_member *member, size_t held);

/* Replaces the group's limit. Errors: SYSTEM. */
devpool_status dp_member_rule(dp_member *member, size_t limit);

/* Waits until no other member is being served. The others then grow only where that leaves room for
 * `bytes`, so none takes what another gives back. A turn that lasts over a second is ignored. Each
 * call needs its dp_member_end_turn. */
void dp_member_take_turn(dp_member *member, size_t bytes);
void dp_member_end_turn(dp_member *member);

/* Asks the others to give back `bytes`, and waits until they have answered, there is room for
 * `enough`, or they have been silent for a second. */
void dp_member_ask(dp_member *member, size_t bytes, size_t enough);

dp_holders dp_member_holders(dp_member *member);

/* ", 600 MiB of it by process 12, which did not answer", or nothing. */
void dp_member_name_holder(dp_member *member, char *text, size_t capacity);

#endif
