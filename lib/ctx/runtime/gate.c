#include "ctx/runtime/gate.h"

#include "core/lock.h"
#include "core/shared_file.h"
#include <stdlib.h>

atomic_bool dp_gate_is_kept;
_Atomic uint32_t dp_gate_state;
_Thread_local dp_gate_thread dp_gate_self;

static _Atomic(dp_passer *) passers;
static _Atomic uint32_t waiting;
static void (*_Atomic on_knock)(void);
static pthread_key_t thread_end;
static bool has_thread_end;

static void give_up(dp_passer *record)
{
    record->crossings += record->crossings % 2;
    record->is_taken = false;
}

static void end_thread(void *own)
{
    dp_gate_self.own = NULL;
    dp_gate_self.depth = 0;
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
    dp_gate_state = DP_GATE_OPEN;
    waiting = 0;
    for (dp_passer *p = passers; p; p = p->next)
        if (p != dp_gate_self.own)
            give_up(p);
}

static bool take_record(void)
{
    dp_passer *p = passers;
    while (p && (p->is_taken || atomic_exchange(&p->is_taken, true)))
        p = p->next;
    if (!p) {
        if (!(p = aligned_alloc(_Alignof(dp_passer), sizeof *p)))
            return false;
        *p = (dp_passer){.is_taken = true, .next = passers};
        while (!atomic_compare_exchange_weak(&passers, &p->next, p))
            continue;
    }
    if (has_thread_end)
        pthread_setspecific(thread_end, p);
    return (dp_gate_self.own = p);
}

static bool wait_outside(dp_passer *own)
{
    waiting++;
    do {
        dp_gate_cross(own);
        if (dp_gate_state == DP_GATE_BROKEN) {
            waiting--;
            return false;
        }
        on_knock();
        while (dp_gate_state == DP_GATE_CLOSED)
            dp_word_wait(&dp_gate_state, DP_GATE_CLOSED, 1000000);
        dp_gate_cross(own);
    } while (dp_gate_state != DP_GATE_OPEN);
    waiting--;
    return true;
}

bool dp_gate_enter_slowly(void)
{
    if (!dp_gate_self.own) {
        if (!take_record())
            return false;
        dp_gate_cross(dp_gate_self.own);
    }
    if (dp_gate_state != DP_GATE_OPEN && !wait_outside(dp_gate_self.own))
        return false;
    dp_gate_self.depth = 1;
    return true;
}

void dp_gate_bypass_begin(void)
{
    dp_gate_self.bypasses++;
}

void dp_gate_bypass_end(void)
{
    dp_gate_self.bypasses--;
}

unsigned dp_gate_step_out(void)
{
    unsigned depth = dp_gate_self.depth;
    if (depth)
        dp_gate_cross(dp_gate_self.own);
    dp_gate_self.depth = 0;
    return depth;
}

/* A broken gate has no keeper to hold up, so the call goes on, to fail by itself. */
void dp_gate_step_in(unsigned depth)
{
    if (depth && !dp_gate_enter(&dp_gate_self))
        dp_gate_cross(dp_gate_self.own);
    dp_gate_self.depth = depth;
}

void dp_gate_keep(void (*knock)(void))
{
    on_knock = knock;
    dp_gate_is_kept = true;
}

static void change(uint32_t from, uint32_t to)
{
    atomic_compare_exchange_strong(&dp_gate_state, &from, to);
    dp_word_wake(&dp_gate_state);
}

void dp_gate_close(void)
{
    change(DP_GATE_OPEN, DP_GATE_CLOSED);
    dp_barrier_on_all_threads();
}

void dp_gate_open(void)
{
    change(DP_GATE_CLOSED, DP_GATE_OPEN);
}

void dp_gate_break(void)
{
    change(dp_gate_state, DP_GATE_BROKEN);
}

dp_gate_traffic dp_gate_look(void)
{
    dp_gate_traffic traffic = {.waiting = waiting};
    for (const dp_passer *p = passers; p; p = p->next) {
        uint32_t crossings = p->crossings;
        traffic.calls += crossings;
        traffic.inside += crossings % 2;
    }
    return traffic;
}
