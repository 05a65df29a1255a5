/* Limits on the physical memory that a process holds. Every call is thread-safe.
 *
 * A scope is a device's name, "host" (cpu, pinned and registered host devices together), "gpu:all"
 * or "sim:all". With "group/" before a card, "host" or "pinned", it is what the members of
 * DEVPOOL_GROUP hold there together. Any call may fail with INVALID, NO_DEVICE or CONFIG, or with
 * SYSTEM if a group that has a limit cannot be joined. */
#ifndef DEVPOOL_LIMIT_H
#define DEVPOOL_LIMIT_H

#include <devpool/status.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct devpool_limit_info {
    size_t struct_size; /* set by the caller */
    size_t limit_bytes; /* 0 for none */
    size_t held_bytes;  /* by pools, and charged from elsewhere */
    size_t peak_held_bytes;
    size_t charged_bytes; /* the part that devpool_limit_charge put on this very scope */
    size_t context_bytes; /* of a card: the part that is the process's context */
} devpool_limit_info;

DEVPOOL_API devpool_status devpool_limit_get(const char *scope, devpool_limit_info *info);

/* Sets a limit; 0 removes it. Pools that hold more are trimmed, which may wait for the work on
 * their free blocks, and then refuse to grow. Live blocks stay. A group's limit is set for all
 * its members, and lasts while it has any. */
DEVPOOL_API devpool_status devpool_limit_set(const char *scope, size_t bytes);

/* Counts memory that came from elsewhere against a scope and those around it. Makes room by the
 * pressure steps, so it may block. Errors: OUT_OF_MEMORY, INVALID (a "group/" scope). */
DEVPOOL_API devpool_status devpool_limit_charge(const char *scope, size_t bytes);

/* Takes a charge back. Errors: INVALID (more than was charged). */
DEVPOOL_API devpool_status devpool_limit_release(const char *scope, size_t bytes);

/* Asked to free about `bytes` in `scope` before an allocation fails; returns how much it freed, and
 * is asked again while that is above 0. It runs on the thread that is short, with no devpool lock
 * held. It may call devpool, but allocations made inside it call no reclaimer. */
typedef size_t (*devpool_reclaimer)(void *arg, const char *scope, size_t bytes);

DEVPOOL_API devpool_status devpool_reclaimer_add(devpool_reclaimer reclaimer, void *arg);

/* Waits for running calls of the reclaimer. Errors: BUSY (called from inside a reclaimer). */
DEVPOOL_API devpool_status devpool_reclaimer_remove(devpool_reclaimer reclaimer, void *arg);

#ifdef __cplusplus
}
#endif
#endif
