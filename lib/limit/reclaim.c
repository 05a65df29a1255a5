#include "limit/reclaim.h"

#include "core/error.h"
#include "core/lock.h"
#include <stdlib.h>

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
static _Thread_local bool reclaiming;

/* The threads that were using entries did not come along. */
static void forget_users(void)
{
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
