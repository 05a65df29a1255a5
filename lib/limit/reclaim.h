/* How this layer reaches up when a scope is short: pools and reclaimers register here. Callbacks
 * run with no lock of this layer held, and their callers must hold no pool's lock. */
#ifndef DP_LIMIT_RECLAIM_H
#define DP_LIMIT_RECLAIM_H

#include "limit/counter.h"

/* How far a pool goes to give memory back. */
typedef enum dp_effort {
    DP_EFFORT_READY, /* only what is known to be idle; waits for nothing */
    DP_EFFORT_WAIT,  /* waits for the events of single streams too */
    DP_EFFORT_ALL    /* also for the whole device, which ruins a capture that devpool never saw */
} dp_effort;

/* Something that caches memory under a counter. */
typedef struct dp_trimmable {
    dp_counter *counter;
    /* Gives back about `bytes`; returns how much it gave. */
    size_t (*trim)(struct dp_trimmable *cache, size_t bytes, dp_effort effort);
    void (*limit_changed)(struct dp_trimmable *cache);
} dp_trimmable;

/* Also starts the cache's counter. */
devpool_status dp_trimmable_add(dp_trimmable *cache);
/* Waits for running callbacks. */
void dp_trimmable_remove(dp_trimmable *cache);

/* Trims the caches in `scope` other than `except` until `bytes` are back. Returns how many are. */
size_t dp_trim_caches(const dp_counter *scope, const dp_trimmable *except, size_t bytes,
                      dp_effort effort);

void dp_notify_caches(const dp_counter *scope);

/* Calls the reclaimers until one frees something. False if none did, or if called inside one. */
bool dp_call_reclaimers(const dp_counter *scope, size_t bytes);
bool dp_is_reclaiming(void);

/* In pressure.c: how many of the process's requests are waiting for memory, as DEVPOOL_WAIT allows.
 */
unsigned dp_requests_waiting(void);

/* For the library's own threads. They never wait for a whole device, and do nothing once the
 * process has begun to exit. */
size_t dp_trim_in_background(const dp_counter *scope, size_t bytes);
void dp_notify_in_background(const dp_counter *scope);
void dp_in_background(void (*work)(void *arg), void *arg);

/* The most that a callback may do on this thread. */
dp_effort dp_most_effort(void);

/* Has exit stop that work before the driver, which is already started, shuts down. */
void dp_background_stop_at_exit(bool uses_gpu);

#endif
