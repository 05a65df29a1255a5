/* Getting room: for the pages that are away, and for an allocation. The member that gives and the
 * one that takes copy at the same time, and the limit passes between them piece by piece. */
#include "core/lock.h"
#include "ctx/runtime/gate.h"
#include "limit/holders.h"
#include "limit/pressure.h"
#include "swap/keeper.h"

/* Less than this is not worth a move of its own while more is on its way. */
#define PIECE (128 * DP_MIB)
/* An allocation may need less than its size in pages, as it can share the first and the last. */
#define SHARED_ENDS (4 * DP_MIB)
#define BLIND_BYTES DP_GIB
/* A turn is this many times as long as the swap before it. */
#define TURN_FACTOR 12
#define LEAST_TURN_US 500000
/* Notes are not all of one instant, so an obstacle counts only once it has lasted this long. */
#define DOUBT_US 30000
/* After this long, a member that cannot come back gives up what it still has. */
#define YIELD_US 1000000
#define REFUSAL_US 3000000

/* What the process is short of, on one card. */
typedef struct goal {
    dp_counter *gpu;
    dp_plea *plea; /* or NULL */
    size_t away, room, shortfall;
    dp_counter *tightest;
    bool is_blind;
} goal;

devpool_status dp_room_on(dp_counter *gpu, size_t *room, dp_counter **tightest)
{
    size_t total_bytes;
    dp_counter_refresh(gpu);
    *tightest = NULL;
    *room = 0;
    DP_TRY(DP_CALL(gpu->device, memory_info, room, &total_bytes));
    for (dp_counter *c = gpu; c; c = c->parent) {
        size_t own = dp_counter_room(c).room; /* with those around it, so the outermost is kept */
        if (own <= *room) {
            *room = own;
            *tightest = c;
        }
    }
    return DEVPOOL_OK;
}

/* A card that is too full for a context cannot even be asked how full it is. */
static devpool_status measure(dp_keeper *k, goal *g)
{
    g->away = dp_movable_on(g->gpu->device).swapped;
    g->is_blind = g->plea && g->plea->kind == DP_PLEA_BLIND && !g->away;
    devpool_status status = g->is_blind ? DEVPOOL_OK : dp_room_on(g->gpu, &g->room, &g->tightest);
    g->is_blind |= g->plea && status == DEVPOOL_ERROR_OUT_OF_MEMORY;
    size_t asked = g->plea && g->plea->kind == DP_PLEA_ROOM ? g->plea->bytes : 0;
    g->shortfall =
        g->is_blind
            ? dp_excess(dp_min(BLIND_BYTES, g->gpu->device->info.total_bytes / 8), k->entry.given)
            : dp_excess(g->away + asked, g->room);
    return g->is_blind ? DEVPOOL_OK : status;
}

static void post_want(dp_keeper *k, const goal *g, dp_swap_state state, dp_obstacle obstacle,
                      pid_t blocker)
{
    struct dp_want *want = &k->note.want;
    bool is_news = !want->since_us || want->is_blocked != (obstacle > DP_TURN);
    if (!want->since_us) {
        want->since_us = dp_now_us();
        want->rank = !k->is_closed && want->since_us < k->turn_end_us ? 0 : want->since_us;
        k->entry = (dp_entry_try){0};
    }
    want->gpu = dp_key_of_gpu(g->gpu);
    want->group = g->tightest ? dp_key_of_group(g->tightest) : 0;
    want->is_blocked = obstacle > DP_TURN;
    k->status.obstacle = obstacle;
    k->status.blocker = blocker;
    dp_keeper_post(k, state);
    if (is_news)
        dp_board_signal();
}

static void end_want(dp_keeper *k)
{
    if (!k->note.want.since_us)
        return;
    k->status.waiting_us += dp_now_us() - k->note.want.since_us;
    k->status.obstacle = DP_NO_OBSTACLE;
    k->status.blocker = 0;
    k->note.want = (struct dp_want){0};
    dp_keeper_post(k, k->is_held ? DP_HELD_AWAY : k->is_closed ? DP_AWAY_FROM_CARD : DP_ON_CARD);
    dp_board_signal();
}

/* Fails only if the pages can never come back. */
static devpool_status swap_in(dp_keeper *k, const goal *g)
{
    uint64_t began = dp_now_us();
    dp_errand errand = {.device = g->gpu->device,
                        .route = {1u << DP_PLACE_SWAPPED, DP_PLACE_DEVICE, .most = g->room}};
    devpool_status status = dp_keeper_move(k, &errand);
    k->entry.own_us += errand.moved ? dp_now_us() - began : 0;
    k->entry.returned += errand.moved;
    /* The room is kept for a member whose turn in the group it is, and which may have stopped. */
    if (errand.refuser && !errand.moved)
        dp_ask_group(g->gpu, errand.refuser, dp_min(g->away, g->room));
    return status == DEVPOOL_ERROR_OUT_OF_MEMORY ? DEVPOOL_OK : status;
}

static void note_refusal(dp_keeper *k, const dp_choice *choice, uint64_t id, dp_obstacle obstacle)
{
    dp_entry_try *entry = &k->entry;
    size_t i = 0;
    while (i < entry->refusal_count && entry->refusals[i].id != id &&
           entry->refusals[i].until_us > dp_now_us())
        i++;
    entry->refusal_count += i == entry->refusal_count && i < DP_SWAP_SEATS;
    bool deserves_patience = obstacle == DP_BUSY && !choice->with_patience;
    /* An allocation gives up once all have refused; a wake tries them again. */
    uint64_t until = deserves_patience || !k->status.away ? UINT64_MAX : dp_now_us() + REFUSAL_US;
    if (i < DP_SWAP_SEATS)
        entry->refusals[i] = (dp_refusal){id, until, obstacle, deserves_patience};
}

/* On a full card the driver could load no further kernel, so a little more is asked for. */
static size_t headroom_for(const goal *g)
{
    return g->tightest || g->is_blind ? 0 : g->gpu->device->info.total_bytes / 128;
}

static bool has_answered(const dp_keeper *k, const dp_neighbour *giver)
{
    return giver->note.answer.to == k->note.id &&
           giver->note.answer.serial == k->note.request.serial;
}

/* True if that has freed any host memory. */
static bool give_up_copies(const goal *g)
{
    dp_counter *host;
    return dp_counter_of_scope("host", &host) == DEVPOOL_OK &&
           dp_trim_caches(host, NULL, g->shortfall + PIECE, DP_EFFORT_READY);
}

/* One that has given something is asked again. So where the host has room for little more than one
 * of the two, they change places bit by bit. */
static devpool_status take_answer(dp_keeper *k, goal *g, const dp_choice *choice,
                                  const dp_neighbour *giver)
{
    static const dp_obstacle obstacles[] = {
        [DP_STAYED] = DP_BUSY, [DP_EXHAUSTED] = DP_FIXED, [DP_NO_HOST_ROOM] = DP_HOST_FULL};
    uint64_t outcome = giver->note.answer.outcome;
    bool has_helped = giver->note.answer.bytes && outcome != DP_STAYED;
    k->entry.given += giver->note.answer.bytes;
    k->entry.others_us += giver->note.answer.moving_us;
    if (outcome == DP_NO_HOST_ROOM) {
        DP_TRY(measure(k, g));
        if (g->away && has_helped)
            DP_TRY(swap_in(k, g));
        has_helped |= give_up_copies(g);
    }
    if (outcome <= DP_NO_HOST_ROOM && obstacles[outcome] && !has_helped)
        note_refusal(k, choice, giver->note.id, obstacles[outcome]);
    return DEVPOOL_OK;
}

static devpool_status ask(dp_keeper *k, goal *g, const dp_choice *choice)
{
    const dp_neighbour *giver = choice->giver;
    uint64_t id = giver->note.id;
    devpool_status status = DEVPOOL_OK;
    k->entry.others_pid = (uint64_t)giver->pid;
    k->note.request = (__typeof__(k->note.request)){
        id, k->note.request.serial + 1, g->shortfall + headroom_for(g),
        choice->with_patience ? DP_LAST_PATIENCE_US : DP_FIRST_PATIENCE_US, g->away > 0};
    post_want(k, g, DP_ENTERING, DP_NO_OBSTACLE, giver->pid);
    dp_board_signal();
    for (uint64_t began = dp_now_us(); status == DEVPOOL_OK;) {
        dp_keeper_look(k);
        giver = dp_keeper_find(k, id);
        if (!giver || has_answered(k, giver) || dp_is_silent(giver, dp_now_us()) ||
            giver->note.state == DP_ENTERING)
            break;
        dp_keeper_beat();
        size_t returned = k->entry.returned;
        if (g->away && (status = measure(k, g)) == DEVPOOL_OK && g->away && g->room >= PIECE)
            status = swap_in(k, g);
        if (k->entry.returned == returned)
            dp_sleep_us((long)dp_min(50 + (dp_now_us() - began) / 64, 500));
    }
    k->note.request.to = 0;
    if (giver && has_answered(k, giver) && status == DEVPOOL_OK)
        return take_answer(k, g, choice, giver);
    return status;
}

static void begin_turn(dp_keeper *k, const goal *g)
{
    const dp_entry_try *entry = &k->entry;
    uint64_t now = dp_now_us(), set = dp_option_get(DP_OPTION_SWAP_TURN)->number * 1000;
    uint64_t earned = TURN_FACTOR * dp_max(entry->own_us, entry->others_us);
    if (k->note.want.rank)
        k->turn_end_us = now + (set ? set : dp_max(earned, LEAST_TURN_US));
    else /* it is growing in its turn, and the wait for that does not count */
        k->turn_end_us += (set ? 0 : earned) + (now - k->note.want.since_us);
    k->note.active_us = now;
    if (entry->returned)
        dp_keeper_count_swap(k, g->gpu, true, entry->returned, entry->own_us,
                             (pid_t)entry->others_pid);
}

/* The state is posted first, since the command reads that with the answer. */
static void answer_wake(dp_keeper *k, dp_obstacle obstacle, pid_t blocker, size_t moved)
{
    for (dp_plea *plea; (plea = dp_keeper_plea(k, DP_PLEA_WAKE, DP_PLEA_WAKE));) {
        dp_keeper_post(k, k->is_closed ? k->status.state : DP_ON_CARD);
        plea->moved = moved;
        dp_keeper_answer(k, plea, obstacle, blocker);
    }
}

static void arrive(dp_keeper *k, const goal *g)
{
    begin_turn(k, g);
    dp_keeper_post(k, k->status.state);
    dp_keeper_reopen(k);
    if (k->is_closed) { /* another card's pages are next */
        k->entry.returned = k->entry.own_us = 0;
        return;
    }
    k->wants_back = false;
    end_want(k);
    answer_wake(k, DP_NO_OBSTACLE, 0, k->entry.returned);
    if (g->plea)
        dp_keeper_answer(k, g->plea, DP_NO_OBSTACLE, 0);
}

/* The command finds those of a whole card. That takes the loader, whose lock may be held by a
 * thread that waits at the gate. */
static pid_t outsider_in(const dp_keeper *k, const goal *g)
{
    dp_holders holders = g->tightest ? dp_holders_beside(g->gpu, g->tightest) : (dp_holders){0};
    for (const dp_holder *h = holders.largest; h < holders.largest + DP_MOST_HOLDERS; h++) {
        size_t i = 0;
        while (i < k->other_count && k->others[i].pid != h->pid)
            i++;
        if (h->bytes && i == k->other_count)
            return h->pid;
    }
    return 0;
}

static void give_up_rest(void *k)
{
    dp_keeper_leave(k, &(dp_departure){.bytes = SIZE_MAX});
}

static long meet_obstacle(dp_keeper *k, const goal *g, const dp_choice *choice)
{
    uint64_t now = dp_now_us();
    pid_t blocker = choice->blocker ? choice->blocker->pid : k->status.blocker;
    if (choice->obstacle == DP_TURN) {
        uint64_t end = choice->blocker ? choice->blocker->note.turn_end_us : 0;
        k->entry.blocked_us = 0;
        post_want(k, g, DP_WAITING, DP_TURN, blocker);
        return end > now ? (long)((end - now) / 1000 + 1)
                         : (long)dp_min(1 + (now - k->note.want.since_us) / 4000, 20);
    }
    if (!k->entry.blocked_us)
        k->entry.blocked_us = now;
    if (k->other_count && now < k->entry.blocked_us + DOUBT_US) {
        dp_keeper_post(k, DP_WAITING);
        return DOUBT_US / 1000 / 3;
    }
    if (choice->obstacle == DP_OUTSIDER && k->status.obstacle != DP_OUTSIDER)
        blocker = outsider_in(k, g);
    post_want(k, g, DP_WAITING, choice->obstacle, blocker);
    answer_wake(k, choice->obstacle, blocker, 0);
    if (g->plea) {
        dp_keeper_answer(
            k, g->plea, g->is_blind && k->entry.given ? DP_NO_OBSTACLE : choice->obstacle, blocker);
        k->entry.blocked_us = k->entry.refusal_count = 0;
        return 0;
    }
    if (now > k->entry.blocked_us + YIELD_US && k->status.movable &&
        choice->obstacle != DP_HOST_FULL && !k->entry.has_yielded) {
        k->entry.has_yielded = true;
        dp_in_background(give_up_rest, k);
    }
    return 100;
}

static bool find_goal(dp_keeper *k, goal *g)
{
    if (dp_keeper_plea(k, DP_PLEA_WAKE, DP_PLEA_WAKE)) {
        k->is_held = false;
        k->wants_back = true;
        dp_keeper_reopen(k);
    }
    dp_plea *plea = dp_keeper_plea(k, DP_PLEA_ROOM, DP_PLEA_BLIND);
    if (k->is_held || (!plea && !(k->is_closed && (k->wants_back || dp_gate_look().waiting))))
        return false;
    *g = (goal){.gpu = plea ? plea->counter : NULL, .plea = plea};
    for (size_t i = 0; i < DP_SWAP_GPUS && k->gpus[i]; i++)
        if (k->movable[i].swapped && (!plea || plea->counter != k->gpus[i]))
            *g = (goal){.gpu = k->gpus[i]};
    return g->gpu != NULL;
}

static devpool_status pursue(dp_keeper *k, goal *g, long *pause)
{
    DP_TRY(measure(k, g));
    if (!k->note.want.since_us)
        post_want(k, g, DP_WAITING, DP_TURN, 0);
    k->note.want.gpu = dp_key_of_gpu(g->gpu);
    k->note.want.group = g->tightest ? dp_key_of_group(g->tightest) : 0;
    dp_keeper_look(k);
    dp_situation s = {&k->note,
                      k->others,
                      k->other_count,
                      k->entry.refusals,
                      k->entry.refusal_count,
                      g->shortfall,
                      .slack = g->is_blind ? SIZE_MAX
                               : g->plea   ? SHARED_ENDS
                                           : 0,
                      dp_now_us()};
    const dp_neighbour *ahead = dp_member_ahead(&s);
    bool is_hopeless = g->tightest && !g->tightest->member; /* the process's own limit */
    dp_choice choice = is_hopeless ? (dp_choice){.obstacle = DP_OUTSIDER} : dp_choose(&s);
    bool is_close = g->plea && g->shortfall <= SHARED_ENDS && k->entry.given && !choice.giver &&
                    g->away <= g->room;
    /* Room that is there is taken at once, unless the member that is entering has made it. */
    if (ahead &&
        (ahead->note.state == DP_ENTERING || (g->shortfall && choice.obstacle <= DP_TURN))) {
        *pause = meet_obstacle(k, g, &(dp_choice){.obstacle = DP_TURN, .blocker = ahead});
    } else if (!g->shortfall || is_close) {
        if (!g->away) {
            arrive(k, g);
            return DEVPOOL_OK;
        }
        post_want(k, g, DP_ENTERING, DP_NO_OBSTACLE, 0);
        size_t before = k->entry.returned;
        DP_TRY(swap_in(k, g));
        if (k->entry.returned == before) /* the card had less than it said */
            *pause = 20;
    } else if (choice.giver) {
        k->entry.blocked_us = 0;
        DP_TRY(ask(k, g, &choice));
    } else if (!g->plea && dp_now_us() > k->entry.next_trim_us) {
        k->entry.next_trim_us = dp_now_us() + (choice.obstacle == DP_TURN ? 10 : 1) * REFUSAL_US;
        dp_trim_caches(g->gpu, NULL, g->shortfall, DP_EFFORT_ALL);
        dp_ask_group(g->gpu, g->tightest, g->away);
    } else {
        *pause = meet_obstacle(k, g, &choice);
    }
    if (!g->plea && !dp_movable_on(g->gpu->device).swapped)
        arrive(k, g);
    return DEVPOOL_OK;
}

/* The context is dead or the driver gone, so the calls that wait would fail anyway. */
static void fail_for_good(dp_keeper *k, const goal *g)
{
    if (g->away)
        dp_keeper_give_up(k);
    else if (g->plea)
        dp_keeper_answer(k, g->plea, DP_OUTSIDER, 0);
}

long dp_keeper_enter(dp_keeper *k)
{
    goal g;
    long pause = 0;
    for (dp_plea *plea; k->is_lost && (plea = dp_keeper_plea(k, DP_PLEA_ROOM, DP_PLEA_WAKE));)
        dp_keeper_answer(k, plea, DP_FIXED, 0);
    if (!find_goal(k, &g)) {
        if (k->is_closed) /* its last block may have been freed while it was away */
            dp_keeper_reopen(k);
        k->wants_back &= k->is_closed;
        end_want(k);
        if (!k->is_closed) /* or the plea has only just come */
            answer_wake(k, DP_NO_OBSTACLE, 0, 0);
        return -1;
    }
    k->failures = pursue(k, &g, &pause) == DEVPOOL_OK ? 0 : k->failures + 1;
    if (k->failures > 2)
        fail_for_good(k, &g);
    return k->failures ? 20 : pause;
}
