/* The gate, which every call passes that may touch GPU memory. One thread, its keeper, closes it so
 * that live pages can move behind the program's back. */
#ifndef DP_CTX_RUNTIME_GATE_H
#define DP_CTX_RUNTIME_GATE_H

#include "core/error.h"
#include "core/lock.h"
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Whether it has a keeper. */
extern atomic_bool dp_gate_is_kept;

/* A thread writes its own count and then reads the state; the keeper does the reverse, with a
 * barrier on all threads between. So a call needs no locked instruction, which after a launch would
 * wait for the writes to the card. Records pass from thread to thread, and are never freed. */
typedef struct dp_passer {
    _Alignas(64) _Atomic uint32_t crossings; /* odd while it is inside */
    atomic_bool is_taken;
    struct dp_passer *next;
} dp_passer;

typedef struct dp_gate_thread {
    dp_passer *own; /* or NULL */
    unsigned depth, bypasses;
} dp_gate_thread;

enum {
    DP_GATE_OPEN,
    DP_GATE_CLOSED,
    DP_GATE_BROKEN
};

extern __attribute__((visibility("hidden"))) _Atomic uint32_t dp_gate_state;
extern _Thread_local dp_gate_thread dp_gate_self;

static inline void dp_gate_cross(dp_passer *own)
{
    atomic_store_explicit(&own->crossings,
                          atomic_load_explicit(&own->crossings, memory_order_relaxed) + 1,
                          memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
}

/* For a thread that has no record yet, or has crossed and found the gate closed. */
bool dp_gate_enter_slowly(void);

/* Waits while the gate is closed, so no lock may be held that the keeper needs. Entries nest.
 * False, and not inside, if the pages are away for good or a thread's first entry has no memory.
 * `self` is the thread's dp_gate_self. */
static inline bool dp_gate_enter(dp_gate_thread *self)
{
    if (dp_unlikely(self->bypasses))
        return true;
    if (dp_likely(!self->depth)) {
        if (dp_unlikely(!self->own || (dp_gate_cross(self->own), dp_gate_state != DP_GATE_OPEN)))
            return dp_gate_enter_slowly();
    }
    self->depth++;
    return true;
}

static inline void dp_gate_leave(dp_gate_thread *self)
{
    if (dp_likely(!self->bypasses && !--self->depth))
        dp_gate_cross(self->own);
}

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
        dp_gate_leave(&dp_gate_self);
}

/* Stays inside until the end of the enclosing block, in a function that returns a status. */
#define DP_INSIDE_GATE() DP_INSIDE_GATE_IF(true)
#define DP_INSIDE_GATE_IF(condition)                                                               \
    bool kept_ = atomic_load_explicit(&dp_gate_is_kept, memory_order_relaxed) && (condition);      \
    bool inside_ __attribute__((cleanup(dp_gate_leave_if))) =                                      \
        kept_ && dp_gate_enter(&dp_gate_self);                                                     \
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
