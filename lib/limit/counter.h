/* Counters of the physical memory that a process holds, and their limits. */
#ifndef DP_LIMIT_COUNTER_H
#define DP_LIMIT_COUNTER_H

#include "ctx/device/device.h"
#include <devpool/limit.h>

/* One scope. Counters are never destroyed; their figures are read through dp_counter_read. In a
 * group, the counter just around a card, pinned or host has the same name, and is the group's.
 * A subgroup's lies between a card's and the group's, and the outer groups' lie around that. */
typedef struct dp_counter {
    struct dp_counter *next;
    struct dp_counter *parent; /* the scope around this one */
    char name[32];
    const char *origin; /* the variable or call that set the limit */
    size_t limit;       /* 0 for none */
    size_t held, peak, charged;
    struct dp_member *member; /* of the group's counter */
    const char *group;        /* its name */
    const dp_device *device;  /* of a device's own counter */
    size_t context;           /* the part of `held` that is a card's context */
    bool has_context;
} dp_counter;

devpool_status dp_counter_of_device(const dp_device *device, dp_counter **counter);
devpool_status dp_counter_of_scope(const char *scope, dp_counter **counter);

/* Whether `counter` is `scope` or lies inside it. */
bool dp_counter_within(const dp_counter *counter, const dp_counter *scope);

/* Checks and charges a counter and those around it in one step: all of `most` if that fits, else as
 * many multiples of `unit` as do. Returns what it charged; if that is less, sets `refuser`. */
size_t dp_counter_charge(dp_counter *counter, size_t most, size_t unit, dp_counter **refuser);
void dp_counter_release(dp_counter *counter, size_t bytes);

/* Charges memory that is already held, even past a limit. */
void dp_counter_force(dp_counter *counter, size_t bytes);

/* Notes that `bytes` already charged came from elsewhere, and gives such bytes back. */
void dp_counter_note_outside(dp_counter *counter, size_t bytes);
devpool_status dp_counter_release_outside(dp_counter *counter, size_t bytes);

/* True if the caller is to charge the card's context, and then to say how that went. */
bool dp_counter_begin_context(dp_counter *counter);
void dp_counter_end_context(dp_counter *counter, bool charged, size_t bytes);

/* `origin` is static. Not for a group's counter. */
void dp_counter_set_limit(dp_counter *counter, size_t bytes, const char *origin);

/* The calls below take the group's figures as they were last seen. This looks again. */
void dp_counter_refresh(const dp_counter *counter);

/* The nearest counter of the group, at or around this one, or NULL. */
const dp_counter *dp_counter_of_group(const dp_counter *counter);

static inline bool dp_counter_is_gpu(const dp_counter *counter)
{
    return counter->device && counter->device->kind == DP_DEVICE_GPU;
}

/* The counters made so far, through `next`. */
dp_counter *dp_counters(void);

/* A consistent copy. A group's has what all its members hold. */
dp_counter dp_counter_read(const dp_counter *counter);

/* A counter and those around it, taken together. */
typedef struct dp_room {
    dp_counter *tightest; /* has the lowest limit, or NULL if none has one */
    size_t limit;         /* that limit, or 0 */
    size_t room;          /* what can still be charged */
    size_t excess;        /* by how much a lowered limit is passed */
} dp_room;
dp_room dp_counter_room(dp_counter *counter);

/* The same for a card that the process has not used, from the variables and the groups' files. It
 * starts no driver and joins nothing. `card` is -1 if the process has no number for it. */
dp_room dp_gpu_room_unused(const char *uuid, int gpu, size_t total_bytes);

/* Has a charge that failed outside any pool logged, with the last error. No lock may be held. */
void dp_counter_refused(const dp_counter *counter, size_t bytes, const dp_counter *refuser);
void dp_counter_on_refusal(void (*hook)(const dp_counter *, size_t, const dp_counter *));

/* "the limit of 8 GiB on gpu:0 (DEVPOOL_GPU_LIMIT), with 7.5 GiB held" */
#define DP_REASON_MAX 392
void dp_counter_describe(const dp_counter *counter, char *text, size_t capacity);

#endif
