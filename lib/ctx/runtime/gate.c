#include "ctx/runtime/gate.h"

#include "core/lock.h"
#include "core/shared_file.h"
#include <stdlib.h>

/* A thread writes its own count and then reads `state`; the keeper does the reverse, with a barrier
 * on all threads between. So a call needs no locked instruction, which after a launch would wait
 * for the writes to the card. Records pass from thread to thread, and are never freed. */
typedef struct passer {
    _Alignas(64) _Atomic uint32_t crossings; /* odd while it is inside */
    atomic_bool is_taken;
    struct passer *next;
} passer;

enum {
    OPEN,
    CLOSED,
    BROKEN
};

atomic_bool dp_gate_is_kept;

static _Atomic(passer *) passers;
static _Atomic uint32_t state, waiting;
static void (*_Atomic on_knock)(void);
static pthread_key_t thread_end;
static bool has_thread_end;
static _Thread_local struct {
    passer *own;
    unsigned depth, bypasses;
} thread;

static void cross(passer *own)
{
    atomic_store_explicit(&own->crossings,
                          atomic_load_explicit(&own->crossings, memory_order_relaxed) + 1,
                          memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
}

static void give_up(passer *record)
{
    record->crossings += record->crossings % 2;
    record->is_taken = false;
}

static void end_thread(void *own)
{
    thread.own = NULL;
    thread.depth = 0;
    give_up(own);
}

__attribute__((constructor(DP_LAYER_CTX))) static void watch_threads(void)
{
    has_thread_end = pthread_key_create(&thread_end, end_thread) == 0;
}

/* A forked child cannot use its parent's GPUs, and its calls must reach the driver to be told so.
 */
DP_IN_FORKED_CHILD(forget_keeper, DP_LAYER_CTX)
{
    dp_gate_is_kept = false;
    state = OPEN;
    waiting = 0;
    for (passer *p = passers; p; p = p->next)
        if (p != thread.own)
            give_up(p);
}

static DP_NOINLINE bool take_record(void)
{
    passer *p = passers;
    while (p && (p->is_taken || atomic_exchange(&p->is_taken, true)))
        p = p->next;
    if (!p) {
        if (!(p = aligned_alloc(_Alignof(passer), sizeof *p)))
            return false;
        *p = (passer){.is_taken = true, .next = passers};
        while (!atomic_compare_exchange_weak(&passers, &p->next, p))
            continue;
    }
    if (has_thread_end)
        pthread_setspecific(thread_end, p);
    return (thread.own = p);
}

static DP_NOINLINE bool wait_outside(passer *own)
{
    waiting++;
    do {
        cross(own);
        if (state == BROKEN) {
            waiting--;
            return false;
        }
        on_knock();
        while (state == CLOSED)
            dp_word_wait(&state, CLOSED, 1000000);
        cross(own);
    } while (state != OPEN);
    waiting--;
    return true;
}

bool dp_gate_enter(void)
{
    __auto_type self = &thread;
    if (dp_unlikely(self->bypasses))
        return true;
    if (!self->depth) {
        if (dp_unlikely(!self->own) && !take_record())
            return false;
        cross(self->own);
        if (dp_unlikely(state != OPEN) && !wait_outside(self->own))
            return false;
    }
    self->depth++;
    return true;
}

void dp_gate_leave(void)
{
    __auto_type self = &thread;
    if (!self->bypasses && !--self->depth)
        cross(self->own);
}

void dp_gate_bypass_begin(void)
{
    thread.bypasses++;
}

void dp_gate_bypass_end(void)
{
    thread.bypasses--;
}

unsigned dp_gate_step_out(void)
{
    unsigned depth = thread.depth;
    if (depth)
        cross(thread.own);
    thread.depth = 0;
    return depth;
}

/* A broken gate has no keeper to hold up, so the call goes on, to fail by itself. */
void dp_gate_step_in(unsigned depth)
{
    if (depth && !dp_gate_enter())
        cross(thread.own);
    thread.depth = depth;
}

void dp_gate_keep(void (*knock)(void))
{
    on_knock = knock;
    dp_gate_is_kept = true;
}

static void change(uint32_t from, uint32_t to)
{
    atomic_compare_exchange_strong(&state, &from, to);
    dp_word_wake(&state);
}

void dp_gate_close(void)
{
    change(OPEN, CLOSED);
    dp_barrier_on_all_threads();
}

void dp_gate_open(void)
{
    change(CLOSED, OPEN);
}

void dp_gate_break(void)
{
    change(state, BROKEN);
}

dp_gate_traffic dp_gate_look(void)
{
    dp_gate_traffic traffic = {.waiting = waiting};
    for (const passer *p = passers; p; p = p->next) {
        uint32_t crossings = p->crossings;
        traffic.calls += crossings;
        traffic.inside += crossings % 2;
    }
    return traffic;
}
