#include "limit/reclaim.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/limit.h"
#include <stdlib.h>

#define EXIT_PATIENCE_US 2000000

/* A cache or a reclaimer. It stays linked while it is in use, so a walk can go on from it. */
typedef struct entry {
    struct entry *next;
    dp_trimmable *cache;
    devpool_reclaimer reclaimer;
    void *arg;
    unsigned users;
    bool leaving;
} entry;

DP_FORK_SAFE_MUTEX(entries_lock, DP_LAYER_LIMIT);
static entry *entries;
static _Thread_local bool reclaiming, in_background;
static atomic_int background_users;
static atomic_bool exiting;

/* The threads that were using entries did not come along. */
DP_IN_FORKED_CHILD(forget_users, DP_LAYER_LIMIT)
{
    background_users = 0;
    for (entry *e = entries; e && !reclaiming; e = e->next)
        e->users = 0;
}

static devpool_status add(entry model)
{
    entry *added = calloc(1, sizeof *added);
    if (!added)
        return dp_fail_metadata();
    *added = model;
    DP_LOCK_UNTIL_END(&entries_lock);
    entry **slot = &entries;
    while (*slot)
        slot = &(*slot)->next;
    *slot = added;
    return DEVPOOL_OK;
}

static bool remove_like(entry model)
{
    DP_LOCK_UNTIL_END(&entries_lock);
    entry *e = entries;
    while (e && (e->leaving || e->cache != model.cache || e->reclaimer != model.reclaimer ||
                 e->arg != model.arg))
        e = e->next;
    if (!e)
        return false;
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
    free(e);
    return true;
}

/* Lets go of `e`, which is NULL at first, and with `more` takes the entry after it. */
static entry *step(entry *e, bool more)
{
    DP_LOCK_UNTIL_END(&entries_lock);
    entry *next = !more ? NULL : e ? e->next : entries;
    while (next && next->leaving)
        next = next->next;
    if (next)
        next->users++;
    if (e)
        e->users--;
    return next;
}

devpool_status dp_trimmable_add(dp_trimmable *cache)
{
    DP_TRY(dp_counter_start(cache->counter));
    return add((entry){.cache = cache});
}

void dp_trimmable_remove(dp_trimmable *cache)
{
    remove_like((entry){.cache = cache});
}

size_t dp_trim_caches(const dp_counter *scope, const dp_trimmable *except, size_t bytes,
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

bool dp_is_reclaiming(void)
{
    return reclaiming;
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

void dp_in_background(void (*work)(void *arg), void *arg)
{
    if (enter_background())
        work(arg);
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

void dp_background_stop_at_exit(bool uses_gpu)
{
    static atomic_bool registered[2];
    if (!atomic_exchange(&registered[uses_gpu], true) && atexit(stop_background))
        registered[uses_gpu] = false;
}

devpool_status devpool_reclaimer_add(devpool_reclaimer reclaimer, void *arg)
{
    return reclaimer ? add((entry){.reclaimer = reclaimer, .arg = arg}) : dp_fail_null("reclaimer");
}

devpool_status devpool_reclaimer_remove(devpool_reclaimer reclaimer, void *arg)
{
    if (reclaiming)
        return dp_fail(DEVPOOL_ERROR_BUSY,
                       "devpool_reclaimer_remove cannot be called from inside a reclaimer");
    if (!remove_like((entry){.reclaimer = reclaimer, .arg = arg}))
        return dp_fail(DEVPOOL_ERROR_INVALID, "no such reclaimer was added");
    return DEVPOOL_OK;
}
