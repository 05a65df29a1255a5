/* What the rest of the process asks of the keeper: room, a sleep or a wake, and its figures. */
#include "core/lock.h"
#include "ctx/runtime/gate.h"
#include "limit/limit.h"
#include "limit/pressure.h"
#include "observe/describe.h"
#include "observe/orders.h"
#include "swap/keeper.h"
#include <stdio.h>
#include <stdlib.h>

#define FIRST_GRACE_US 30000
#define FIRST_TURN_US 500000
#define PAGE (2 * DP_MIB)
/* Bounds the rounds of a request whose room keeps being taken. */
#define MOST_SWAPS 64

static const dp_guard *guard;
static _Atomic(dp_keeper *) keeper;

static const char *const obstacles[][2] = {
    [DP_TURN] = {"turn", "is in its turn"},
    [DP_STOPPED] = {"stopped", "does not answer, and may have been stopped"},
    [DP_BUSY] = {"busy", "has an open capture, or work that does not end"},
    [DP_FIXED] = {"fixed", "is exempt, or holds memory that cannot move"},
    [DP_OUTSIDER] = {"outsider", "holds the rest outside --swap"},
    [DP_HOST_FULL] = {"host", "finds no room on the host for its memory"},
};

DP_IN_FORKED_CHILD(forget_keeper, DP_LAYER_ABOVE_POOL)
{
    keeper = NULL;
}

void dp_swap_guard_with(const dp_guard *given)
{
    guard = given;
}

static dp_swap_mode mode(void)
{
    return (dp_swap_mode)dp_option_get(DP_OPTION_SWAP)->number;
}

/* Needs the lock. */
static void start_keeper(dp_counter *gpu, bool is_guarded)
{
    bool is_simulated = gpu->device->runtime == &dp_sim_runtime;
    dp_keeper *k = calloc(1, sizeof *k);
    if (k) {
        k->gpus[0] = gpu;
        k->guard = is_guarded ? guard : NULL;
        k->has_board = mode() != DP_SWAP_OFF;
        k->can_move = mode() == DP_SWAP_ON && (is_guarded || is_simulated);
        k->note.id = dp_random() | 1;
        k->note.active_us = dp_now_us();
        k->grace_us = FIRST_GRACE_US;
        k->turn_end_us =
            dp_now_us() + (dp_option_get(DP_OPTION_SWAP_TURN)->number ? 0 : FIRST_TURN_US);
        dp_gate_keep(dp_board_signal);
    }
    if (k && dp_thread_start("devpool-swap", dp_keeper_run, k)) {
        keeper = k;
        if (mode() == DP_SWAP_ON && !k->can_move)
            dp_log(DEVPOOL_LOG_WARNING, "this process will not leave the card for others: "
                                        "DEVPOOL_SWAP needs `devpool run --swap`, and CUDA");
    } else {
        dp_log(DEVPOOL_LOG_WARNING, "this process will not swap, since a thread cannot be started");
        free(k);
    }
}

static void join(dp_counter *gpu)
{
    bool may_return = dp_option_get(DP_OPTION_OVERFLOW)->source && dp_overflow_limit();
    if (!dp_counter_is_gpu(gpu) || (!mode() && !may_return))
        return;
    bool is_guarded = gpu->device->runtime == &dp_gpu_runtime && guard && guard->is_in_place();
    DP_LOCK_UNTIL_END(dp_keeper_lock);
    dp_keeper *k = keeper;
    if (!k && (mode() || is_guarded))
        start_keeper(gpu, is_guarded);
    size_t i = 0;
    while (k && i < DP_SWAP_GPUS && k->gpus[i] && k->gpus[i] != gpu)
        i++;
    if (k && i < DP_SWAP_GPUS && gpu->device->runtime == k->gpus[0]->device->runtime)
        k->gpus[i] = gpu;
}

static bool is_kept(const dp_keeper *k, const dp_counter *gpu)
{
    for (size_t i = 0; k && k->has_board && i < DP_SWAP_GPUS; i++)
        if (k->gpus[i] == gpu)
            return true;
    return false;
}

/* The thread waits outside the gate, so its own process can make way for another meanwhile. */
static void plead(dp_keeper *k, dp_plea *plea)
{
    unsigned depth = dp_gate_step_out();
    pthread_mutex_lock(dp_keeper_lock);
    dp_plea **link = &k->pleas;
    while (*link)
        link = &(*link)->next;
    *link = plea;
    pthread_mutex_unlock(dp_keeper_lock);
    dp_board_signal();
    while (!plea->is_answered)
        dp_word_wait(&plea->is_answered, 0, 1000000);
    pthread_mutex_lock(dp_keeper_lock);
    pthread_mutex_unlock(dp_keeper_lock);
    dp_gate_step_in(depth);
}

static void explain(const dp_plea *plea, char *text, size_t capacity)
{
    char who[48] = "another process";
    if (plea->blocker)
        snprintf(who, sizeof who, "process %d", (int)plea->blocker);
    snprintf(text, capacity, "%s %s", who, obstacles[plea->obstacle][1]);
}

static bool make_room(dp_shortage *s)
{
    dp_keeper *k = keeper;
    *dp_swap_hindrance = '\0';
    if (!is_kept(k, s->counter) || (s->refuser && !s->refuser->member) || s->swaps == MOST_SWAPS)
        return false;
    /* A driver may refuse what it has reported as free. */
    size_t extra = s->swaps && !s->refuser ? PAGE << dp_min(s->swaps, 8) : 0;
    dp_plea plea = {.kind = DP_PLEA_ROOM,
                    .counter = s->counter,
                    .bytes = dp_round_up(dp_min(s->bytes, SIZE_MAX / 2), PAGE) + extra};
    dp_trim_caches(s->counter, NULL, SIZE_MAX, DP_EFFORT_READY);
    plead(k, &plea);
    s->swaps++;
    if (plea.obstacle && (plea.blocker || plea.obstacle != DP_OUTSIDER))
        explain(&plea, dp_swap_hindrance, sizeof dp_swap_hindrance);
    return !plea.obstacle;
}

bool dp_swap_make_way(const dp_device *device)
{
    dp_plea plea = {.kind = DP_PLEA_BLIND};
    if (dp_counter_of_device(device, &plea.counter) != DEVPOOL_OK)
        return false;
    if (dp_trim_caches(plea.counter, NULL, DP_GIB, DP_EFFORT_WAIT))
        return true;
    dp_counter_join(plea.counter);
    join(plea.counter);
    if (!is_kept(keeper, plea.counter))
        return false;
    plead(keeper, &plea);
    return !plea.obstacle;
}

/* What the others can move is as good as free. */
static size_t free_with_others(dp_counter *gpu, size_t free_bytes)
{
    dp_neighbour *others = is_kept(keeper, gpu) ? malloc(DP_SWAP_SEATS * sizeof *others) : NULL;
    if (!others)
        return dp_min(free_bytes, dp_counter_room(gpu).room);
    size_t count = dp_board_read(others), least = SIZE_MAX;
    const dp_device *device = gpu->device;
    for (const dp_counter *c = gpu;; c = c->parent) {
        dp_counter now = c ? dp_counter_read(c) : (dp_counter){0};
        size_t room = !c ? free_bytes : now.limit ? dp_excess(now.limit, now.held) : SIZE_MAX / 2;
        size_t held = c ? now.held : dp_excess(device->info.total_bytes, free_bytes), movable = 0;
        for (size_t i = 0; i < count && (!c || c->member); i++)
            if (!others[i].is_dead)
                movable +=
                    dp_holding_at(&others[i].note, dp_key_of_gpu(gpu), c ? dp_key_of_group(c) : 0)
                        .movable;
        least = dp_min(least, room + dp_min(movable, held));
        if (!c)
            break;
    }
    free(others);
    return dp_excess(least, dp_movable_on(device).swapped);
}

static void describe(dp_json *json)
{
    static const char *const states[] = {"on_card", "leaving",  "away",
                                         "waiting", "entering", "held"};
    dp_keeper *k = keeper;
    if (!k || !k->has_board) {
        dp_json_text(json, "swap", NULL);
        return;
    }
    pthread_mutex_lock(dp_keeper_lock);
    dp_swap_status s = k->shown;
    pthread_mutex_unlock(dp_keeper_lock);
    dp_json_open(json, "swap", '{');
    dp_json_text(json, "state", states[s.state]);
    dp_json_flag(json, "exempt", !k->can_move);
    dp_json_number(json, "movable_bytes", s.movable);
    dp_json_number(json, "fixed_bytes", s.fixed);
    dp_json_number(json, "away_bytes", s.away);
    dp_json_text(json, "waits_for", obstacles[s.obstacle][0]);
    dp_json_number(json, "blocker_pid", (uint64_t)s.blocker);
    dp_json_number(json, "swaps_out", s.swaps[0]);
    dp_json_number(json, "swaps_in", s.swaps[1]);
    dp_json_number(json, "swapped_out_bytes", s.swapped[0]);
    dp_json_number(json, "swapped_in_bytes", s.swapped[1]);
    dp_json_number(json, "swap_ms", s.moving_us / 1000);
    dp_json_number(json, "wait_ms",
                   (s.waiting_us + (s.waits_since_us ? dp_now_us() - s.waits_since_us : 0)) / 1000);
    dp_json_close(json, '}');
}

static devpool_status obey(const dp_order *order, size_t *moved)
{
    dp_keeper *k = keeper;
    char why[DP_HINDRANCE_MAX];
    bool wakes = order->kind == DP_ORDER_WAKE;
    if (mode() && !k) /* it has used no card yet */
        return DEVPOOL_OK;
    if (!k || !k->can_move)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s",
                       mode() == DP_SWAP_EXEMPT
                           ? "it is exempt from --swap, so its memory cannot move"
                       : k && mode() && k->guard
                           ? "other devices can reach its memory, so that cannot move"
                           : "its memory can be moved from outside only if it was started with "
                             "`devpool run --swap`");
    dp_plea plea = {.kind = wakes ? DP_PLEA_WAKE : order->bytes ? DP_PLEA_SLEEP : DP_PLEA_HOLD};
    plead(k, &plea);
    *moved = plea.moved;
    if (!plea.obstacle)
        return DEVPOOL_OK;
    if (!wakes)
        return dp_fail(plea.obstacle == DP_BUSY ? DEVPOOL_ERROR_BUSY : DEVPOOL_ERROR_OUT_OF_MEMORY,
                       "it %s", obstacles[plea.obstacle][1]);
    explain(&plea, why, sizeof why);
    return dp_fail(DEVPOOL_ERROR_BUSY, "%s", why);
}

__attribute__((constructor(DP_LAYER_ABOVE_POOL))) static void hook_in(void)
{
    static const dp_swapper swapper = {join, make_room, free_with_others};
    dp_swap_with(&swapper);
    dp_describe_process_with(describe);
    dp_orders_to_move_go_to(obey);
}
