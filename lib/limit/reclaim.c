#include "limit/reclaim.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/limit.h"
#include "limit/member.h"
#include <stdlib.h>

#define MOST_ASKS 64
/* A pool may need this much more than it was asked for, to fill its pages. */
#define ROUNDING (4 * DP_MIB)
#define LONGEST_PAUSE_US 50000
#define EXIT_PATIENCE_US 2000000

/* A cache or a reclaimer. It stays linked while it is in use, so a walk can go on from it. */
typedef struct entry {
    struct entry *next;
    dp_cache *cache;
    devpool_reclaimer reclaimer;
    void *arg;
    unsigned users;
    bool leaving;
} entry;

DP_FORK_SAFE_MUTEX(entries_lock, DP_LAYER_LIMIT);
static entry *entries;
static _Thread_local bool reclaiming, in_background;
static atomic_int background_users;
static atomic_uint waiting;
static atomic_bool exiting;

/* The threads that were using entries did not come along. */
static void forget_users(void)
{
    background_users = 0;
    waiting = 0;
    for (entry *e = entries; e && !reclaiming; e = e->next)
        e->users = 0;
}

__attribute__((constructor(DP_LAYER_LIMIT))) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_users);
}

static devpool_status add(entry model)
{
    entry *added = calloc(1, sizeof *added);
    if (!added)
        return dp_fail_metadata();
    *added = model;
    pthread_mutex_lock(&entries_lock);
    entry **slot = &entries;
    while (*slot)
        slot = &(*slot)->next;
    *slot = added;
    pthread_mutex_unlock(&entries_lock);
    return DEVPOOL_OK;
}

static bool remove_like(entry model)
{
    pthread_mutex_lock(&entries_lock);
    entry *e = entries;
    while (e && (e->leaving || e->cache != model.cache || e->reclaimer != model.reclaimer ||
                 e->arg != model.arg))
        e = e->next;
    if (e) {
        e->leaving = true;
        while (e->users) {
            pthread_mutex_unlock(&entries_lock);
            dp_sleep_us(100);
            pthread_mutex_lock(&entries_lock);
        }
        entry **slot = &entries;
        while (*slot != e)
            slot = &(*slot)->next;
        *slot = e->next;
    }
    pthread_mutex_unlock(&entries_lock);
    bool found = e != NULL;
    free(e);
    return found;
}

/* Lets go of `e`, which is NULL at first, and with `more` takes the entry after it. */
static entry *step(entry *e, bool more)
{
    pthread_mutex_lock(&entries_lock);
    entry *next = !more ? NULL : e ? e->next : entries;
    while (next && next->leaving)
        next = next->next;
    if (next)
        next->users++;
    if (e)
        e->users--;
    pthread_mutex_unlock(&entries_lock);
    return next;
}

devpool_status dp_cache_add(dp_cache *cache)
{
    DP_TRY(dp_counter_start(cache->counter));
    return add((entry){.cache = cache});
}

void dp_cache_remove(dp_cache *cache)
{
    remove_like((entry){.cache = cache});
}

size_t dp_trim_caches(const dp_counter *scope, const dp_cache *except, size_t bytes,
                      dp_effort effort)
{
    size_t given = 0;
    for (entry *e = NULL; (e = step(e, given < bytes));)
        if (e->cache && e->cache != except && dp_counter_within(e->cache->counter, scope))
            given += e->cache->trim(e->cache, bytes - given, effort);
    return given;
}

void dp_notify_caches(const dp_counter *scope)
{
    for (entry *e = NULL; (e = step(e, true));)
        if (e->cache && dp_counter_within(e->cache->counter, scope))
            e->cache->limit_changed(e->cache);
}

bool dp_call_reclaimers(const dp_counter *scope, size_t bytes)
{
    if (reclaiming)
        return false;
    bool freed = false;
    reclaiming = true;
    for (entry *e = NULL; (e = step(e, !freed));)
        freed = e->reclaimer && e->reclaimer(e->arg, scope->name, bytes) > 0;
    reclaiming = false;
    return freed;
}

/* With no refuser the card is full, and whatever the others give back may help. */
static bool ask_group(dp_search *search, const dp_counter *shared, bool refused, size_t bytes)
{
    if (!shared || !shared->member || search->asks >= MOST_ASKS)
        return false;
    size_t enough = refused ? bytes + ROUNDING : SIZE_MAX;
    dp_standing before = dp_member_look(shared->member);
    size_t room = refused ? dp_standing_room(before) : 0;
    if (room < enough && before.others.bytes)
        dp_member_ask(shared->member, bytes + ROUNDING - room + dp_standing_excess(before), enough);
    else if (refused) /* two members claimed at once and both drew back: let one go first */
        dp_sleep_us((long)(dp_random() % 200));
    dp_standing after = dp_member_recall(shared->member);
    bool helped = after.others.bytes < before.others.bytes ||
                  (refused && (!search->asks || dp_standing_room(after) >= bytes));
    search->asks += helped;
    return helped;
}

unsigned dp_requests_waiting(void)
{
    return waiting;
}

static bool wait_a_little(dp_search *search)
{
    uint64_t now = dp_now_us();
    if (!search->deadline) {
        search->began = now;
        search->deadline = now + dp_option_get(DP_OPTION_WAIT)->number * 1000;
    }
    if (reclaiming || now >= search->deadline)
        return false;
    size_t pause = dp_min((now - search->began) / 4 + 500, LONGEST_PAUSE_US);
    waiting++;
    dp_sleep_us((long)dp_min(pause, search->deadline - now));
    waiting--;
    search->asks = dp_min(search->asks, 1);
    return true;
}

bool dp_search_further(dp_search *search, const dp_counter *counter, const dp_counter *refuser,
                       size_t bytes, size_t missing)
{
    if (ask_group(search, refuser ? refuser : dp_counter_of_group(counter), refuser,
                  dp_min(bytes, DP_LEDGER_MOST)))
        return true;
    if (search->reclaims < DP_RECLAIM_ROUNDS &&
        dp_call_reclaimers(refuser ? refuser : counter, missing)) {
        search->reclaims++;
        return true;
    }
    return wait_a_little(search);
}

static bool enter_background(void)
{
    in_background = true;
    background_users++;
    return !exiting;
}

size_t dp_trim_in_background(const dp_counter *scope, size_t bytes)
{
    size_t given = 0;
    if (enter_background())
        for (dp_effort effort = DP_EFFORT_READY; effort <= DP_EFFORT_WAIT; effort++)
            given += dp_trim_caches(scope, NULL, dp_excess(bytes, given), effort);
    background_users--;
    return given;
}

void dp_notify_in_background(const dp_counter *scope)
{
    if (enter_background())
        dp_notify_caches(scope);
    background_users--;
}

dp_effort dp_most_effort(void)
{
    return in_background ? DP_EFFORT_WAIT : DP_EFFORT_ALL;
}

static void stop_background(void)
{
    exiting = true;
    for (uint64_t deadline = dp_now_us() + EXIT_PATIENCE_US;
         background_users && dp_now_us() < deadline;)
        dp_sleep_us(200);
}

void dp_background_stop_at_exit(bool uses_card)
{
    static atomic_bool registered[2];
    if (!atomic_exchange(&registered[uses_card], true) && atexit(stop_background))
        registered[uses_card] = false;
}

devpool_status devpool_reclaimer_add(devpool_reclaimer reclaimer, void *arg)
{
    return reclaimer ? add((entry){.reclaimer = reclaimer, .arg = arg}) : dp_fail_null("reclaimer");
}

devpool_status devpool_reclaimer_remove(devpool_reclaimer reclaimer, void *arg)
{
    if (reclaiming)
        return dp_fail(DEVPOOL_ERROR_BUSY, "a reclaimer cannot be removed from inside one");
    if (!remove_like((entry){.reclaimer = reclaimer, .arg = arg}))
        return dp_fail(DEVPOOL_ERROR_INVALID, "no such reclaimer was added");
    return DEVPOOL_OK;
}
