/* A group's account of one scope: a file in which each member has a seat.
 *
 * A member's figures are the lengths of record locks that it holds in the file. The kernel changes
 * and reads each in one step, and drops them all when the member dies. Nobody ever waits for a
 * lock, so a stopped member holds nobody up, and damage to the file's bytes cannot change a sum.
 * The bytes hold only the futex, a limit that was set while the group ran, and the tally. */
#ifndef DP_LIMIT_LEDGER_H
#define DP_LIMIT_LEDGER_H

#include "core/shared_file.h"

#define DP_LEDGER_KIND "group" /* the rest of the name is SCOPE.GROUP */
#define DP_SEATS 4096
#define DP_MEMBER_SEATS 4000 /* the others are for the command */
#define DP_LEDGER_MOST (((uint64_t)1 << 47) - 2)

typedef enum dp_column {
    DP_COLUMN_HELD,    /* twice the bytes, plus 1 while they are only claimed */
    DP_COLUMN_NAMED,   /* the limit that the member names, or 0 */
    DP_COLUMN_WANTED,  /* what it asks the others to give back; no lock if that is nothing */
    DP_COLUMN_ANSWERED /* the futex's count when it last looked for such requests; has its pid */
} dp_column;

/* False if another process has the seat. */
bool dp_ledger_post(const dp_shared_file *file, dp_column column, unsigned seat, uint64_t value);
/* The same in one system call, for a figure that is posted as `from`. */
bool dp_ledger_change(const dp_shared_file *file, dp_column column, unsigned seat, uint64_t from,
                      uint64_t to);

/* One member at a time has the turn to be served, and the others leave it that many bytes. */
bool dp_ledger_take_turn(const dp_shared_file *file, size_t bytes);
void dp_ledger_end_turn(const dp_shared_file *file);
/* The bytes of another member's turn, or 0. Their lowest bits tell one turn from the next. */
size_t dp_ledger_turn(const dp_shared_file *file);

/* Adding up the locks takes time by the square of the members. The tally tells a member whether its
 * last sum still bounds what the others hold. Damage to it only makes everyone add up again. */
typedef struct dp_tally {
    uint32_t growth; /* at least all that members have ever added, in MiB; it wraps */
    uint32_t epoch;  /* changes when all must add up again */
} dp_tally;
bool dp_ledger_read_tally(const dp_shared_file *file, dp_tally *tally);
/* Comes after the post. Gives what it added. */
uint32_t dp_ledger_tally_growth(const dp_shared_file *file, size_t bytes);
void dp_ledger_new_epoch(const dp_shared_file *file);

/* All that follows leaves the calling process out. */
typedef struct dp_holdings {
    unsigned members;
    size_t bytes;
    size_t firm_bytes; /* without the members that are in the middle of a claim */
} dp_holdings;
dp_holdings dp_ledger_holdings(const dp_shared_file *file);

/* The lowest limit that is named, or 0. */
size_t dp_ledger_lowest_limit(const dp_shared_file *file);

typedef struct dp_wants {
    size_t bytes;
    bool has_untallied; /* a member of an earlier release, which posts a want of 0 and keeps no
                           tally */
} dp_wants;
dp_wants dp_ledger_wants(const dp_shared_file *file);

typedef struct dp_holder {
    size_t bytes; /* 0 if there is no such holder */
    pid_t pid;    /* 0 in another PID namespace */
} dp_holder;
/* The largest holder. With `ticket`, only of those that have not answered the signal that gave it;
 * with `excuse`, only of those that did answer that earlier signal. */
dp_holder dp_ledger_largest(const dp_shared_file *file, const uint32_t *ticket,
                            const uint32_t *excuse);

#define DP_MOST_HOLDERS 8
/* The largest first. It starts zeroed. */
typedef struct dp_holders {
    dp_holder largest[DP_MOST_HOLDERS];
} dp_holders;
void dp_holders_add(dp_holders *holders, dp_holder holder);
dp_holders dp_ledger_holders(const dp_shared_file *file);

/* A limit that replaces the named ones, for as long as the group has members. */
typedef struct dp_ruling {
    uint64_t is_set, limit;
} dp_ruling;
bool dp_ledger_read_ruling(const dp_shared_file *file, dp_ruling *ruling);
/* Also mends the header. Errors: SYSTEM. */
devpool_status dp_ledger_write_ruling(const dp_shared_file *file, dp_ruling ruling);

#endif
