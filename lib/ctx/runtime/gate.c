#include "ctx/runtime/gate.h"

#include "core/lock.h"
#include "core/shared_file.h"

/* One word, so that a call costs one addition on its way in, and one on its way out. */
#define INSIDE ((uint64_t)1)
#define BROKEN ((uint64_t)1 << 30)
#define CLOSED ((uint64_t)1 << 31)
#define CALL ((uint64_t)1 << 32)

atomic_bool dp_gate_is_kept;

static _Atomic uint64_t word;
static _Atomic uint32_t openings, waiting;
static void (*_Atomic on_knock)(void);
static _Thread_local struct {
    unsigned depth, bypasses;
} thread;

/* A forked child cannot use its parent's GPUs, and its calls must reach the driver to be told so.
 */
DP_IN_FORKED_CHILD(forget_keeper, DP_LAYER_CTX)
{
    dp_gate_is_kept = false;
    word = thread.depth ? INSIDE : 0;
    waiting = 0;
}

static DP_NOINLINE bool wait_outside(void)
{
    uint64_t seen;
    waiting++;
    do {
        uint32_t opening = openings;
        if ((word -= INSIDE) & BROKEN) {
            waiting--;
            return false;
        }
        on_knock();
        while (opening == openings && word & CLOSED)
            dp_word_wait(&openings, opening, 1000000);
        seen = word += INSIDE;
    } while (seen & CLOSED);
    waiting--;
    return true;
}

bool dp_gate_enter(void)
{
    if (!thread.depth && !thread.bypasses &&
        dp_unlikely(atomic_fetch_add(&word, CALL + INSIDE) & CLOSED) && !wait_outside())
        return false;
    thread.depth += !thread.bypasses;
    return true;
}

void dp_gate_leave(void)
{
    if (!thread.bypasses && !--thread.depth)
        atomic_fetch_add_explicit(&word, CALL - INSIDE, memory_order_release);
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
    word -= depth ? INSIDE : 0;
    thread.depth = 0;
    return depth;
}

/* A broken gate has no keeper to hold up, so the call goes on, to fail by itself. */
void dp_gate_step_in(unsigned depth)
{
    if (depth && !dp_gate_enter())
        word += INSIDE;
    thread.depth = depth;
}

void dp_gate_keep(void (*knock)(void))
{
    on_knock = knock;
    dp_gate_is_kept = true;
}

void dp_gate_close(void)
{
    word |= CLOSED;
}

static void wake_all(void)
{
    openings++;
    dp_word_wake(&openings);
}

void dp_gate_open(void)
{
    word &= ~CLOSED;
    wake_all();
}

void dp_gate_break(void)
{
    word |= BROKEN | CLOSED;
    wake_all();
}

dp_gate_traffic dp_gate_look(void)
{
    uint64_t now = word;
    return (dp_gate_traffic){(uint32_t)(now / CALL), (unsigned)(now % BROKEN), waiting};
}
