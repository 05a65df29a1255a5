#include "limit/pressure.h"

#include "core/lock.h"
#include "ctx/runtime/gate.h"
#include "limit/member.h"

#define MOST_ASKS 64
/* Members answer at different moments, so what each has live then need not be live together. */
#define BARREN_ASKS 4
/* A pool may need this much more than it was asked for, to fill its pages. */
#define ROUNDING (4 * DP_MIB)
/* Bounds the rounds, in case a reclaimer reports progress that never helps. */
#define MOST_RECLAIMS 4096
#define LONGEST_PAUSE_US 50000

static atomic_uint waiting;
static const dp_swapper *swapper;
_Thread_local char dp_swap_hindrance[DP_HINDRANCE_MAX];

DP_IN_FORKED_CHILD(forget_waiting, DP_LAYER_LIMIT)
{
    waiting = 0;
}

unsigned dp_requests_waiting(void)
{
    return waiting;
}

static const dp_counter *short_scope(const dp_shortage *s)
{
    return s->refuser ? s->refuser : s->counter;
}

static bool trim_idle(dp_shortage *s)
{
    return dp_trim_caches(short_scope(s), s->self, s->missing, DP_EFFORT_READY);
}

static bool trim_all(dp_shortage *s)
{
    return dp_trim_caches(short_scope(s), s->self, s->missing, DP_EFFORT_WAIT) ||
           dp_trim_caches(short_scope(s), s->self, s->missing, DP_EFFORT_ALL);
}

void dp_shortage_end(dp_shortage *s)
{
    if (s->turn)
        dp_member_end_turn(s->turn);
    s->turn = NULL;
}

/* The GPU is full, and whatever the others give back may help. */
static bool ask_for_any(dp_member *member, size_t bytes)
{
    dp_standing before = dp_member_look(member);
    if (before.others.bytes)
        dp_member_ask(member, bytes + dp_standing_excess(before), SIZE_MAX);
    return dp_member_recall(member).others.bytes < before.others.bytes;
}

/* The request keeps its turn through its tries, and gives up only when the others, who cannot grow
 * meanwhile, have nothing more to give. */
static bool ask_in_turn(dp_shortage *s, dp_member *member, size_t enough)
{
    if (s->turn != member) {
        dp_shortage_end(s);
        dp_member_take_turn(s->turn = member, enough);
        s->others_bytes = SIZE_MAX;
    }
    dp_standing now = dp_member_look(member);
    int most = s->deadline ? 1 : BARREN_ASKS; /* a request that waits comes back anyway */
    for (int asks = 0; asks < most && dp_standing_room(now) < enough && now.others.bytes; asks++) {
        dp_member_ask(member, enough - dp_standing_room(now) + dp_standing_excess(now), enough);
        now = dp_member_recall(member);
        if (now.others.bytes < s->others_bytes)
            break;
    }
    /* Others' claims, which they draw back at once, may have been in the way of the try. */
    bool helped = now.others.bytes < s->others_bytes || dp_standing_room(now) >= s->bytes;
    s->others_bytes = now.others.bytes;
    return helped;
}

static bool ask_group(dp_shortage *s)
{
    const dp_counter *shared = s->refuser ? s->refuser : dp_counter_of_group(s->counter);
    size_t enough = dp_min(s->bytes, DP_LEDGER_MOST - ROUNDING) + ROUNDING;
    bool helped =
        shared && shared->member && s->asks < MOST_ASKS &&
        (s->refuser ? ask_in_turn(s, shared->member, enough) : ask_for_any(shared->member, enough));
    s->asks += helped;
    if (!helped)
        dp_shortage_end(s);
    return helped;
}

void dp_ask_group(dp_counter *counter, dp_counter *refuser, size_t bytes)
{
    DP_SCOPED_SHORTAGE s = {.counter = counter, .bytes = bytes, .refuser = refuser, .deadline = 1};
    ask_group(&s);
}

void dp_swap_with(const dp_swapper *given)
{
    swapper = given;
}

void dp_swap_join(dp_counter *counter)
{
    if (swapper)
        swapper->join(counter);
}

size_t dp_counter_free(dp_counter *counter, size_t free_bytes)
{
    return swapper ? swapper->free_on(counter, free_bytes)
                   : dp_min(free_bytes, dp_counter_room(counter).room);
}

static bool swap(dp_shortage *s)
{
    return swapper && swapper->make_room(s);
}

static bool call_reclaimers(dp_shortage *s)
{
    bool freed = s->reclaims < MOST_RECLAIMS && dp_call_reclaimers(short_scope(s), s->missing);
    s->reclaims += freed;
    return freed;
}

static bool wait_for_memory(dp_shortage *s)
{
    uint64_t now = dp_now_us();
    if (!s->deadline) {
        s->began = now;
        s->deadline = now + dp_option_get(DP_OPTION_WAIT)->number * 1000;
    }
    if (dp_is_reclaiming() || s->is_hasty || now >= s->deadline)
        return false;
    size_t pause = dp_min((now - s->began) / 4 + 500, LONGEST_PAUSE_US);
    waiting++;
    unsigned depth = dp_gate_step_out();
    dp_sleep_us((long)dp_min(pause, s->deadline - now));
    dp_gate_step_in(depth);
    waiting--;
    s->asks = 0;
    return true;
}

/* docs/memory.md has the same table, under "When memory runs out". */
static const struct {
    dp_step *run; /* NULL for one of the pool's own */
    dp_own_step own;
    bool always;      /* it waits for no event, and comes again after each later one */
    bool starts_over; /* after it, every step may help again */
} steps[] = {
    /* 1 */ {.own = DP_TAKE_FITTING, .always = true},
    /* 2 */ {.own = DP_MOVE_PAGES, .always = true},
    /* 3 */ {.own = DP_TAKE_ANY, .always = true},
    /* 4 */ {.own = DP_RELEASE_UNMOVABLE, .always = true},
    /* 5 */ {.run = trim_idle},
    /* 6 */ {.own = DP_WAIT_FOR_STREAMS},
    /* 7 */ {.own = DP_FENCE_DEVICE},
    /* 8 */ {.own = DP_WAIT_FOR_DEVICE},
    /* 9 */ {.run = trim_all},
    /* 10 */ {.own = DP_LAST_OWN},
    /* 11 */ {.run = ask_group, .starts_over = true},
    /* 12 */ {.run = call_reclaimers, .starts_over = true},
    /* 13 */ {.run = swap, .starts_over = true},
    /* 14 */ {.run = wait_for_memory, .starts_over = true},
    /* 15 */ {.own = DP_OVERFLOW},
};

static bool take_step(dp_shortage *s, unsigned i)
{
    if (!s->own)
        return steps[i].run && steps[i].run(s);
    if (!steps[i].run)
        return s->own->steps[steps[i].own](s);
    s->own->set_locked(s, false);
    bool helped = steps[i].run(s);
    s->own->set_locked(s, true);
    return helped;
}

bool dp_relieve(dp_shortage *s)
{
    for (unsigned i = 0; i < sizeof steps / sizeof *steps && !s->has_failed; i++) {
        if (i < s->reached && !steps[i].always)
            continue;
        s->reached = dp_max(s->reached, i);
        if (take_step(s, i)) {
            s->reached = steps[i].starts_over ? 0 : s->reached;
            return true;
        }
    }
    return false;
}

/* Another thread may give memory back at any time. For a group, asking it finds that out. */
static bool has_room_by_now(const dp_shortage *s)
{
    return s->refuser && !s->refuser->member && dp_counter_room(s->refuser).room >= s->bytes;
}

bool dp_relieve_refusal(dp_shortage *s, dp_counter *refuser)
{
    dp_room room = refuser ? dp_counter_room(refuser) : (dp_room){0};
    s->refuser = refuser;
    s->missing = dp_excess(s->bytes, room.room) + room.excess;
    return has_room_by_now(s) || dp_relieve(s) || has_room_by_now(s);
}

bool dp_can_never_fit(dp_counter *counter, size_t bytes, dp_counter **refuser)
{
    dp_room room = dp_counter_room(counter);
    if (room.limit && bytes > room.limit) { /* a group's may have been raised */
        dp_counter_refresh(counter);
        room = dp_counter_room(counter);
    }
    *refuser = room.limit && bytes > room.limit ? room.tightest : NULL;
    return *refuser || (dp_counter_is_gpu(counter) && bytes > counter->device->info.total_bytes);
}
