/* The gate, which every call passes that may touch GPU memory. One thread, its keeper, closes it so
 * that live pages can move behind the program's back. */
#ifndef DP_CTX_RUNTIME_GATE_H
#define DP_CTX_RUNTIME_GATE_H

#include "core/error.h"
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether it has a keeper. */
extern atomic_bool dp_gate_is_kept;

/* Waits while the gate is closed, so no lock may be held that the keeper needs. Entries nest.
 * False, and not inside, if the pages are away for good or a thread's first entry has no memory. */
bool dp_gate_enter(void);
void dp_gate_leave(void);

/* Between these, the thread passes whether the gate is open or not, and is not seen. */
void dp_gate_bypass_begin(void);
void dp_gate_bypass_end(void);

/* For a thread that may be inside and is about to wait for memory. The second takes the first's
 * result. */
unsigned dp_gate_step_out(void);
void dp_gate_step_in(unsigned depth);

static inline void dp_gate_leave_if(const bool *is_inside)
{
    if (*is_inside)
        dp_gate_leave();
}

/* Stays inside until the end of the enclosing block, in a function that returns a status. */
#define DP_INSIDE_GATE() DP_INSIDE_GATE_IF(true)
#define DP_INSIDE_GATE_IF(condition)                                                               \
    bool kept_ = atomic_load_explicit(&dp_gate_is_kept, memory_order_relaxed) && (condition);      \
    bool inside_ __attribute__((cleanup(dp_gate_leave_if))) = kept_ && dp_gate_enter();            \
    if (kept_ && !inside_)                                                                         \
    return dp_fail(DEVPOOL_ERROR_DRIVER, "memory that was swapped out cannot come back")

/* The rest is the keeper's. `knock` is called by a thread that finds the gate closed. */
void dp_gate_keep(void (*knock)(void));
/* Calls that are inside go on. */
void dp_gate_close(void);
void dp_gate_open(void);
/* Turns every call away from now on. */
void dp_gate_break(void);

typedef struct dp_gate_traffic {
    uint32_t calls; /* changes with each */
    unsigned inside, waiting;
} dp_gate_traffic;
dp_gate_traffic dp_gate_look(void);

#endif
