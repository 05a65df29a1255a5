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
typedef struct dp_cache {
    dp_counter *counter;
    /* Gives back about `bytes`; returns how much it gave. */
    size_t (*trim)(struct dp_cache *cache, size_t bytes, dp_effort effort);
    void (*limit_changed)(struct dp_cache *cache);
} dp_cache;

/* Also starts the cache's counter. */
devpool_status dp_cache_add(dp_cache *cache);
/* Waits for running callbacks. */
void dp_cache_remove(dp_cache *cache);

/* Trims the caches in `scope` other than `except` until `bytes` are back. Returns how many are. */
size_t dp_trim_caches(const dp_counter *scope, const dp_cache *except, size_t bytes,
                      dp_effort effort);

void dp_notify_caches(const dp_counter *scope);

/* Calls the reclaimers until one frees something. False if none did, or if called inside one. */
bool dp_call_reclaimers(const dp_counter *scope, size_t bytes);

/* How many of the process's requests are waiting for memory, as DEVPOOL_WAIT allows. */
unsigned dp_requests_waiting(void);

/* Bounds the rounds, in case a reclaimer reports progress that never helps. */
#define DP_RECLAIM_ROUNDS 4096

/* One request's way through the last steps. It starts zeroed. */
typedef struct dp_search {
    unsigned asks, reclaims;
    uint64_t began, deadline; /* of waiting */
} dp_search;

/* The steps after the process's own caches: asks the group to trim, calls the reclaimers, and waits
 * as long as DEVPOOL_WAIT allows. True as soon as a request for `bytes` is worth another try.
 * `refuser` is NULL if the device refused; reclaimers are asked for `missing`. */
bool dp_search_further(dp_search *search, const dp_counter *counter, const dp_counter *refuser,
                       size_t bytes, size_t missing);

/* For the library's own threads. They never wait for a whole device, and do nothing once the
 * process has begun to exit. */
size_t dp_trim_in_background(const dp_counter *scope, size_t bytes);
void dp_notify_in_background(const dp_counter *scope);

/* The most that a callback may do on this thread. */
dp_effort dp_most_effort(void);

/* Has exit stop that work before the driver, which is already started, shuts down. */
void dp_background_stop_at_exit(bool uses_card);

#endif
