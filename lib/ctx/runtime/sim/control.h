/* Knobs and gauges of the simulated device, for tests. */
#ifndef DP_CTX_RUNTIME_SIM_CONTROL_H
#define DP_CTX_RUNTIME_SIM_CONTROL_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct dp_sim_gauges {
    size_t used_bytes, peak_used_bytes;
    size_t host_page_bytes;
    uint64_t calls;      /* made with this card current */
    uint64_t host_waits; /* calls that blocked on queued work */
    long objects;        /* allocations, pages, mappings, reservations, events and streams */
} dp_sim_gauges;

dp_sim_gauges dp_sim_read(int gpu);

/* Has `watcher` told of a card's used bytes whenever they change, with the simulation locked. */
void dp_sim_watch_usage(void (*watcher)(size_t used_bytes));

/* Starts the random choices again from DEVPOOL_SIM_SEED, so that a run goes as a first one would.
 */
void dp_sim_reseed(void);

/* After `skip` more calls, fails one call or, with `persist`, every call. DEVPOOL_OK stops it. */
void dp_sim_fail_calls(devpool_status status, uint64_t skip, bool persist);

/* How many calls have been failed since dp_sim_fail_calls. */
uint64_t dp_sim_failed_calls(void);

/* Refuses address ranges past this many bytes in all. */
void dp_sim_limit_addresses(size_t bytes);

/* Whether `ptr` lies on a page in host memory. */
bool dp_sim_is_on_host(const void *ptr);

/* Whether `peer` can reach the card memory at `ptr`. */
bool dp_sim_peer_can_reach(const void *ptr, int peer);

#endif
