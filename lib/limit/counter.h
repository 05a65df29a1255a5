/* Counters of the physical memory that a process holds, and their limits. */
#ifndef DP_LIMIT_COUNTER_H
#define DP_LIMIT_COUNTER_H

#include "ctx/device.h"
#include <devpool/limit.h>

/* One scope. Counters are never destroyed; their figures are read through dp_counter_read. */
typedef struct dp_counter {
    struct dp_counter *next;
    struct dp_counter *parent; /* the scope around this one */
    char name[32];
    const char *origin; /* the variable or call that set the limit */
    size_t limit;       /* 0 for none */
    size_t held, peak, charged;
} dp_counter;

devpool_status dp_counter_of_device(const dp_device *device, dp_counter **counter);
devpool_status dp_counter_of_scope(const char *scope, dp_counter **counter);

/* Whether `counter` is `scope` or lies inside it. */
bool dp_counter_within(const dp_counter *counter, const dp_counter *scope);

/* Checks and charges a counter and those around it in one step: all of `most` if that fits, else as
 * many multiples of `unit` as do. Returns what it charged; if that is less, sets `refuser`. */
size_t dp_counter_charge(dp_counter *counter, size_t most, size_t unit, dp_counter **refuser);
void dp_counter_release(dp_counter *counter, size_t bytes);

/* Notes that `bytes` already charged came from elsewhere, and gives such bytes back. */
void dp_counter_note_outside(dp_counter *counter, size_t bytes);
devpool_status dp_counter_release_outside(dp_counter *counter, size_t bytes);

void dp_counter_set_limit(dp_counter *counter, size_t bytes);

/* A consistent copy. */
dp_counter dp_counter_read(const dp_counter *counter);

/* A counter and those around it, taken together. */
typedef struct dp_room {
    dp_counter *tightest; /* has the lowest limit, or NULL if none has one */
    size_t limit;         /* that limit, or 0 */
    size_t room;          /* what can still be charged */
    size_t excess;        /* by how much a lowered limit is passed */
} dp_room;
dp_room dp_counter_room(dp_counter *counter);

/* "the limit of 8 GiB on gpu:0 (DEVPOOL_GPU_LIMIT), with 7.5 GiB held" */
void dp_counter_describe(const dp_counter *counter, char *text, size_t capacity);

#endif
