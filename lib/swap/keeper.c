/* The keeper's loop, and what it tells the others. */
#include "swap/keeper.h"

#include "core/lock.h"
#include "ctx/runtime/gate.h"
#include "limit/reclaim.h"
#include "observe/events.h"

#define PERIOD_MS 200
/* While it is in its turn and another waits, so that its going idle is seen at once. */
#define WATCHFUL_PERIOD_MS 4
#define BEAT_US 100000

DP_FORK_SAFE_MUTEX(keeper_lock, DP_LAYER_GROUP + 1);
pthread_mutex_t *const dp_keeper_lock = &keeper_lock;
static dp_keeper *keeper;

/* A call that is inside, as one that waits for a stream is, counts as activity. */
static void watch_gate(dp_keeper *k)
{
    dp_gate_traffic traffic = dp_gate_look();
    uint64_t now = dp_now_us();
    bool runs = !k->status.away && !k->is_held;
    if (runs && (traffic.calls != k->calls || traffic.inside || traffic.waiting))
        k->note.active_us = now;
    if (runs && traffic.waiting) /* however short a turn is, those calls get through */
        k->turn_end_us = dp_max(k->turn_end_us, now + 1000);
    k->calls = traffic.calls;
    bool is_busy = runs && now < k->note.active_us + k->grace_us;
    k->note.turn_end_us = is_busy ? k->turn_end_us : 0;
}

bool dp_keeper_is_in_turn(const dp_keeper *k)
{
    return k->note.turn_end_us > dp_now_us();
}

static void count_holdings(dp_keeper *k)
{
    dp_swap_status *status = &k->status;
    status->movable = status->fixed = status->away = 0;
    for (size_t i = 0; i < DP_SWAP_GPUS && k->gpus[i]; i++) {
        const dp_counter *gpu = k->gpus[i];
        k->movable[i] = dp_movable_on(gpu->device);
        size_t unpooled = k->guard ? k->guard->movable(gpu->device->gpu) : 0;
        size_t movable = k->can_move ? k->movable[i].on_device + unpooled : 0;
        size_t fixed = dp_excess(dp_counter_read(gpu).held, movable);
        k->note.holdings[i] = (struct dp_holding){dp_key_of_gpu(gpu), movable, fixed};
        status->movable += movable;
        status->fixed += fixed;
        status->away += k->movable[i].swapped;
    }
}

static void send_note(dp_keeper *k)
{
    k->note.posted_us = dp_now_us();
    if (k->has_board)
        dp_board_post(&k->note);
}

void dp_keeper_post(dp_keeper *k, dp_swap_state state)
{
    count_holdings(k);
    watch_gate(k);
    k->note.state = k->status.state = state;
    k->status.waits_since_us = k->note.want.since_us;
    send_note(k);
    DP_LOCK_UNTIL_END(dp_keeper_lock);
    k->shown = k->status;
}

void dp_keeper_beat(void)
{
    if (dp_now_us() > keeper->note.posted_us + BEAT_US)
        send_note(keeper);
}

void dp_keeper_look(dp_keeper *k)
{
    k->other_count = k->has_board ? dp_board_read(k->others) : 0;
}

const dp_neighbour *dp_keeper_find(const dp_keeper *k, uint64_t id)
{
    for (size_t i = 0; i < k->other_count; i++)
        if (k->others[i].note.id == id && !k->others[i].is_dead)
            return &k->others[i];
    return NULL;
}

void dp_keeper_give_up(dp_keeper *k)
{
    dp_log(DEVPOOL_LOG_ERROR, "memory that has left the card cannot come back: %s",
           devpool_last_error());
    k->is_lost = k->is_held = true;
    dp_gate_break();
}

/* No call may reach a page that the driver has refused to put back. */
devpool_status dp_keeper_move(dp_keeper *k, dp_errand *errand)
{
    errand->route.on_progress = dp_keeper_beat;
    devpool_status status = dp_errand_try(errand);
    dp_errand mending = {.device = errand->device,
                         .route = {1u << DP_PLACE_SWAPPED, DP_PLACE_DEVICE, .most = 0}};
    if (errand->is_stuck && dp_errand_try(&mending) != DEVPOOL_OK && mending.is_stuck)
        dp_keeper_give_up(k);
    if (status != DEVPOOL_OK || !k->guard || errand->route.from == 1u << DP_PLACE_OVERFLOWED)
        return status;
    return k->guard->move(errand->device->gpu, errand);
}

void dp_keeper_reopen(dp_keeper *k)
{
    count_holdings(k);
    if (!k->is_closed || k->status.away || k->is_held || k->is_lost)
        return;
    k->is_closed = false;
    dp_gate_open();
}

dp_plea *dp_keeper_plea(dp_keeper *k, dp_plea_kind first, dp_plea_kind last)
{
    DP_LOCK_UNTIL_END(dp_keeper_lock);
    dp_plea *plea = k->pleas;
    while (plea && (plea->kind < first || plea->kind > last))
        plea = plea->next;
    return plea;
}

/* Under the lock, which the pleader takes before its plea goes out of scope. */
void dp_keeper_answer(dp_keeper *k, dp_plea *plea, dp_obstacle obstacle, pid_t blocker)
{
    DP_LOCK_UNTIL_END(dp_keeper_lock);
    dp_plea **link = &k->pleas;
    while (*link != plea)
        link = &(*link)->next;
    *link = plea->next;
    plea->obstacle = obstacle;
    plea->blocker = blocker;
    plea->is_answered = 1;
    dp_word_wake(&plea->is_answered);
}

void dp_keeper_count_swap(dp_keeper *k, const dp_counter *gpu, bool is_in, size_t bytes,
                          uint64_t moving_us, pid_t other)
{
    k->status.swaps[is_in]++;
    k->status.swapped[is_in] += bytes;
    k->status.moving_us += moving_us;
    dp_events_log_swap(gpu, is_in, bytes, moving_us,
                       is_in ? dp_now_us() - k->note.want.since_us : 0, other);
}

static dp_swap_state resting_state(const dp_keeper *k)
{
    return k->is_held              ? DP_HELD_AWAY
           : k->note.want.since_us ? (k->note.state == DP_ENTERING ? DP_ENTERING : DP_WAITING)
           : k->status.away        ? DP_AWAY_FROM_CARD
                                   : DP_ON_CARD;
}

static void obey_sleep(dp_keeper *k, dp_plea *plea)
{
    dp_departure departure = {.bytes = SIZE_MAX, .patience_us = DP_LAST_PATIENCE_US};
    dp_outcome outcome = dp_keeper_leave(k, &departure);
    bool has_left = outcome != DP_STAYED && outcome != DP_NO_HOST_ROOM;
    k->is_held = has_left ? plea->kind == DP_PLEA_HOLD : k->is_held;
    k->wants_back = false;
    plea->moved = departure.given;
    dp_keeper_reopen(k);
    dp_keeper_post(k, resting_state(k));
    dp_keeper_answer(k, plea,
                     has_left               ? DP_NO_OBSTACLE
                     : outcome == DP_STAYED ? DP_BUSY
                                            : DP_HOST_FULL,
                     0);
}

/* Once the process has begun to exit it falls silent, so the others wait for its memory. */
static void give_way(void *arg)
{
    dp_keeper *k = arg;
    dp_plea *plea = dp_keeper_plea(k, DP_PLEA_SLEEP, DP_PLEA_HOLD);
    if (plea)
        obey_sleep(k, plea);
    dp_keeper_answer_requests(k);
    dp_keeper_return_overflow(k);
    dp_keeper_post(k, resting_state(k));
}

static bool is_awaited(const dp_keeper *k)
{
    for (size_t i = 0; i < k->other_count; i++)
        if (k->others[i].note.want.since_us && !k->others[i].is_dead)
            return true;
    return false;
}

/* Meanwhile it looks only at the gate, which costs the program nothing. */
static void rest(dp_keeper *k, uint32_t heard, long milliseconds)
{
    if (!dp_keeper_is_in_turn(k) || !is_awaited(k)) {
        dp_board_wait(heard, milliseconds);
        return;
    }
    for (uint64_t end = dp_now_us() + (uint64_t)milliseconds * 1000;
         dp_board_signals() == heard && dp_now_us() < end;) {
        dp_board_wait(heard, milliseconds < WATCHFUL_PERIOD_MS ? milliseconds : WATCHFUL_PERIOD_MS);
        watch_gate(k);
        if (!k->note.turn_end_us) {
            send_note(k);
            dp_board_signal();
        }
    }
}

void *dp_keeper_run(void *arg)
{
    dp_keeper *k = keeper = arg;
    dp_gate_bypass_begin();
    size_t count = 0;
    for (const dp_counter *c = k->gpus[0]; c && count < DP_SWAP_GROUPS; c = c->parent)
        if (c->member)
            k->note.groups[count++] = dp_key_of_group(c);
    for (dp_keeper_post(k, DP_ON_CARD);;) {
        uint32_t heard = dp_board_signals();
        dp_keeper_look(k);
        dp_in_background(give_way, k);
        long pause = dp_keeper_enter(k);
        if (pause)
            rest(k, heard, pause > 0 && pause < PERIOD_MS ? pause : PERIOD_MS);
    }
    return NULL;
}
