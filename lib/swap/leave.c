/* Closing the gate, waiting until nothing can touch the memory, and moving it. */
#include "core/lock.h"
#include "ctx/runtime/capture.h"
#include "ctx/runtime/gate.h"
#include "limit/pressure.h"
#include "swap/keeper.h"

#define LEAST_GRACE_US 30000
#define MOST_GRACE_US 8000000
/* Overflowed blocks come back after this long without a new one. If that keeps happening, the job
 * does not fit, and the pauses grow. */
#define FIRST_RETURN_PAUSE_US 1000000
#define LONGEST_RETURN_PAUSE_US 64000000

typedef struct vigil {
    uint64_t began_us, patience_us;
} vigil;

static bool goes_on(void *arg)
{
    const vigil *v = arg;
    uint64_t waited = dp_now_us() - v->began_us;
    dp_keeper_beat();
    dp_sleep_us((long)dp_min(20 + waited / 16, 2000));
    return waited < v->patience_us;
}

static bool poll_gpu(const dp_runtime *runtime, int gpu, vigil *v)
{
    void *event;
    bool done = false;
    if (runtime->event_create(&event) != DEVPOOL_OK)
        return false;
    if (dp_gpu_fence_all(runtime, gpu, event) == DEVPOOL_OK)
        while (runtime->event_query(event, &done) == DEVPOOL_OK && !done && goes_on(v))
            continue;
    runtime->event_destroy(event);
    return done;
}

/* A card's work may reach its peers' memory, so all are waited for. */
static bool drain(const dp_keeper *k, vigil *v)
{
    const dp_runtime *runtime = k->gpus[0]->device->runtime;
    int gpus = 0;
    dp_runtime_start(runtime, &gpus);
    for (int gpu = 0; gpu < gpus; gpu++)
        if (runtime->gpu_active(gpu) &&
            DP_ON_GPU(runtime, gpu, poll_gpu(runtime, gpu, v) ? DEVPOOL_OK : DEVPOOL_ERROR_BUSY))
            return false;
    return !k->guard || k->guard->drain(goes_on, v);
}

/* A capture can end only through an open gate. */
static bool shut(dp_keeper *k, uint64_t patience_us)
{
    vigil v = {dp_now_us(), patience_us};
    if (k->is_closed)
        return true;
    do {
        if (dp_captures_announced)
            continue;
        dp_gate_close();
        while (dp_gate_look().inside && !dp_captures_announced && goes_on(&v))
            continue;
        if (!dp_gate_look().inside && !dp_captures_announced && drain(k, &v))
            return k->is_closed = true;
        dp_gate_open();
    } while (goes_on(&v));
    return false;
}

static devpool_status swap_out(dp_keeper *k, const dp_counter *gpu, size_t bytes,
                               bool may_give_part)
{
    dp_errand errand = {.device = gpu->device,
                        .route = {1u << DP_PLACE_DEVICE, DP_PLACE_SWAPPED, .most = bytes}};
    devpool_status status = dp_keeper_move(k, &errand);
    if (!errand.short_of)
        return status;
    errand.route.most = dp_excess(bytes, errand.moved);
    dp_trim_caches(errand.short_of->parent, NULL, errand.needed, DP_EFFORT_READY);
    dp_ask_group(errand.short_of, errand.refuser, errand.needed);
    status = dp_keeper_move(k, &errand);
    while (may_give_part && errand.short_of &&
           (errand.route.most = dp_min(errand.route.most, errand.needed) / 2) >= DP_MIB)
        dp_keeper_move(k, &errand);
    return status;
}

static dp_outcome give(dp_keeper *k, const dp_counter *gpu, dp_departure *d)
{
    uint64_t began = dp_now_us();
    size_t held = dp_counter_read(gpu).held;
    dp_movable before = dp_movable_on(gpu->device);
    size_t missing = dp_excess(d->bytes, dp_trim_caches(gpu, NULL, d->bytes, DP_EFFORT_ALL));
    devpool_status status = missing ? swap_out(k, gpu, missing, d->may_give_part) : DEVPOOL_OK;
    size_t given = dp_excess(held, dp_counter_read(gpu).held);
    size_t moved = dp_excess(dp_movable_on(gpu->device).swapped, before.swapped);
    d->given += given;
    /* Pinning takes most of a first swap's time, and must not lengthen the turn after it. */
    bool has_pinned = dp_movable_on(gpu->device).copies > before.copies + moved / 2;
    d->moving_us += (dp_now_us() - began) / (has_pinned ? 3 : 1);
    if (moved)
        dp_keeper_count_swap(k, gpu, false, moved, dp_now_us() - began,
                             d->asker ? d->asker->pid : 0);
    if (status != DEVPOOL_OK)
        dp_log(DEVPOOL_LOG_INFO, "memory cannot be swapped out: %s", devpool_last_error());
    return status == DEVPOOL_ERROR_OUT_OF_MEMORY ? DP_NO_HOST_ROOM
           : status != DEVPOOL_OK                ? DP_STAYED
           : given < d->bytes                    ? DP_EXHAUSTED
                                                 : DP_GAVE;
}

dp_outcome dp_keeper_leave(dp_keeper *k, dp_departure *d)
{
    dp_outcome outcome = DP_EXHAUSTED;
    if (!k->can_move)
        return outcome;
    dp_keeper_post(k, DP_LEAVING);
    if (!shut(k, d->patience_us))
        return DP_STAYED;
    const char *bypass = k->guard ? k->guard->find_bypass() : NULL;
    if (bypass) {
        dp_log(DEVPOOL_LOG_WARNING,
               "this process will not leave the card under --swap, since it uses %s", bypass);
        k->can_move = false;
        return DP_STAYED;
    }
    for (size_t i = 0; i < DP_SWAP_GPUS && k->gpus[i] && outcome == DP_EXHAUSTED; i++)
        if (!d->gpu || d->gpu == k->gpus[i])
            outcome = give(k, k->gpus[i], d);
    return outcome;
}

/* A member that calls again before it has even left was not idle, so it gets longer next time. */
static void learn_grace(dp_keeper *k)
{
    size_t grace = dp_gate_look().waiting ? k->grace_us * 4 : k->grace_us / 2;
    k->grace_us = dp_min(dp_max(grace, LEAST_GRACE_US), MOST_GRACE_US);
}

static void answer(dp_keeper *k, const dp_neighbour *asker)
{
    const dp_note *theirs = &asker->note;
    dp_departure d = {.bytes = theirs->request.bytes,
                      .patience_us = dp_min(theirs->request.patience_us, DP_LAST_PATIENCE_US),
                      .may_give_part = theirs->request.takes_part,
                      .asker = asker};
    dp_outcome outcome = DP_DECLINED;
    for (size_t i = 0; i < DP_SWAP_GPUS && k->gpus[i]; i++)
        d.gpu = dp_key_of_gpu(k->gpus[i]) == theirs->want.gpu ? k->gpus[i] : d.gpu;
    dp_keeper_post(k, k->status.state);
    bool seems_idle = !k->is_closed && dp_now_us() < k->turn_end_us;
    if (d.gpu && !dp_keeper_is_in_turn(k))
        outcome = dp_keeper_leave(k, &d);
    dp_keeper_reopen(k);
    if (seems_idle && k->is_closed)
        learn_grace(k);
    k->note.answer = (__typeof__(k->note.answer)){theirs->id, theirs->request.serial, outcome,
                                                  d.given, d.moving_us};
    dp_keeper_post(k, k->is_closed ? DP_AWAY_FROM_CARD : DP_ON_CARD);
    dp_board_signal();
}

void dp_keeper_answer_requests(dp_keeper *k)
{
    for (const dp_neighbour *other = k->others; other < k->others + k->other_count; other++) {
        const dp_note *theirs = &other->note;
        if (theirs->request.to == k->note.id && !dp_is_silent(other, dp_now_us()) &&
            (k->note.answer.to != theirs->id || k->note.answer.serial != theirs->request.serial)) {
            answer(k, other);
            return;
        }
    }
}

static void return_overflow(dp_keeper *k, dp_counter *gpu, dp_movable now)
{
    dp_counter *tightest;
    size_t room;
    if (dp_room_on(gpu, &room, &tightest) != DEVPOOL_OK ||
        room + now.idle < dp_min(now.overflowed, 64 * DP_MIB))
        return;
    if (shut(k, DP_FIRST_PATIENCE_US)) {
        dp_trim_caches(gpu, NULL, dp_excess(now.overflowed, room), DP_EFFORT_ALL);
        dp_errand errand = {.device = gpu->device,
                            .route = {1u << DP_PLACE_OVERFLOWED, .to = DP_PLACE_DEVICE}};
        if (dp_room_on(gpu, &errand.route.most, &tightest) == DEVPOOL_OK)
            dp_keeper_move(k, &errand);
        dp_keeper_reopen(k);
    }
    k->next_return_us = dp_now_us() + k->return_pause_us;
    k->return_pause_us = dp_min(k->return_pause_us * 2, LONGEST_RETURN_PAUSE_US);
}

void dp_keeper_return_overflow(dp_keeper *k)
{
    uint64_t now = dp_now_us();
    if (!k->return_pause_us || now > k->next_return_us + LONGEST_RETURN_PAUSE_US)
        k->return_pause_us = FIRST_RETURN_PAUSE_US;
    if (k->is_closed || k->note.want.since_us || now < k->next_return_us)
        return;
    for (size_t i = 0; i < DP_SWAP_GPUS && k->gpus[i]; i++)
        if (k->movable[i].overflowed && now > k->movable[i].overflowed_us + FIRST_RETURN_PAUSE_US)
            return_overflow(k, k->gpus[i], k->movable[i]);
}
