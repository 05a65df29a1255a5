#include "limit/counter.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/text.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

DP_FORK_SAFE_MUTEX(counters_lock, DP_LAYER_LIMIT);
static dp_counter *counters;

/* Finds a counter, or makes it with the limit that `option` gives, as a share of `total`. */
static devpool_status intern(const char *name, dp_counter *parent, const dp_option *option,
                             size_t total, dp_counter **out)
{
    pthread_mutex_lock(&counters_lock);
    dp_counter *counter = counters;
    while (counter && strcmp(counter->name, name) != 0)
        counter = counter->next;
    if (!counter && (counter = calloc(1, sizeof *counter))) {
        snprintf(counter->name, sizeof counter->name, "%s", name);
        counter->parent = parent;
        counter->limit = option ? dp_size_resolve(option->size, total) : 0;
        counter->origin = option ? option->source : NULL;
        counter->next = counters;
        counters = counter;
    }
    pthread_mutex_unlock(&counters_lock);
    *out = counter;
    return counter ? DEVPOOL_OK : dp_fail_metadata();
}

static devpool_status intern_on_host(const char *name, dp_counter *parent, dp_option_id id,
                                     dp_counter **counter)
{
    const dp_option *option = dp_option_get(id);
    size_t free_bytes, total = 0;
    if (option->size.percent > 0)
        DP_TRY(dp_host_memory(&free_bytes, &total));
    return intern(name, parent, option, total, counter);
}

static devpool_status counter_of_host(dp_counter **counter)
{
    return intern_on_host("host", NULL, DP_OPTION_HOST_LIMIT, counter);
}

static devpool_status counter_of_cards(const dp_runtime *runtime, dp_counter **counter)
{
    const dp_option *option = dp_option_get(DP_OPTION_GPU_TOTAL_LIMIT);
    char name[32];
    size_t total = 0;
    int cards;
    DP_TRY(dp_runtime_start(runtime, &cards));
    for (int card = 0; card < cards && option->size.percent > 0; card++) {
        dp_device *device;
        DP_TRY(dp_device_of_card(runtime, card, &device));
        total += device->info.total_bytes;
    }
    snprintf(name, sizeof name, "%s:all", runtime->name);
    return intern(name, NULL, option, total, counter);
}

devpool_status dp_counter_of_device(const dp_device *device, dp_counter **counter)
{
    dp_counter *parent = NULL;
    if (device->kind == DP_DEVICE_CARD) {
        const dp_option *own = dp_option_of_card(device->card);
        DP_TRY(counter_of_cards(device->runtime, &parent));
        return intern(device->name, parent, own ? own : dp_option_get(DP_OPTION_GPU_LIMIT),
                      device->info.total_bytes, counter);
    }
    if (device->context.flags & DEVPOOL_CONTEXT_HOST)
        DP_TRY(counter_of_host(&parent));
    if (device->kind == DP_DEVICE_PINNED)
        return intern_on_host(device->name, parent, DP_OPTION_PINNED_LIMIT, counter);
    return intern(device->name, parent, NULL, 0, counter);
}

devpool_status dp_counter_of_scope(const char *scope, dp_counter **counter)
{
    char name[32] = "";
    dp_device *device;
    if (!scope)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the scope is NULL");
    DP_TRY(dp_options_check());
    dp_text_clean(scope, name, sizeof name);
    if (!strcmp(name, "host"))
        return counter_of_host(counter);
    if (!strcmp(name, "gpu:all") || !strcmp(name, "sim:all"))
        return counter_of_cards(*name == 'g' ? &dp_cuda_runtime : &dp_sim_runtime, counter);
    DP_TRY(dp_device_get(scope, &device));
    return dp_counter_of_device(device, counter);
}

bool dp_counter_within(const dp_counter *counter, const dp_counter *scope)
{
    while (counter && counter != scope)
        counter = counter->parent;
    return counter != NULL;
}

static size_t room_in(const dp_counter *counter)
{
    return dp_excess(counter->limit ? counter->limit : SIZE_MAX, counter->held);
}

size_t dp_counter_charge(dp_counter *counter, size_t most, size_t unit, dp_counter **refuser)
{
    size_t bytes = most;
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c; c = c->parent) {
        if (room_in(c) < bytes) {
            bytes = room_in(c) - room_in(c) % unit;
            *refuser = c;
        }
    }
    for (dp_counter *c = counter; c; c = c->parent) {
        c->held += bytes;
        c->peak = dp_max(c->peak, c->held);
    }
    pthread_mutex_unlock(&counters_lock);
    return bytes;
}

void dp_counter_release(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c; c = c->parent)
        c->held -= bytes;
    pthread_mutex_unlock(&counters_lock);
}

void dp_counter_note_outside(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    counter->charged += bytes;
    pthread_mutex_unlock(&counters_lock);
}

devpool_status dp_counter_release_outside(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    size_t charged = counter->charged;
    if (bytes <= charged)
        counter->charged -= bytes;
    pthread_mutex_unlock(&counters_lock);
    if (bytes > charged)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%zu bytes cannot be released: %s was charged %zu",
                       bytes, counter->name, charged);
    dp_counter_release(counter, bytes);
    return DEVPOOL_OK;
}

void dp_counter_set_limit(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    counter->limit = bytes;
    counter->origin = "devpool_limit_set";
    pthread_mutex_unlock(&counters_lock);
}

dp_counter dp_counter_read(const dp_counter *counter)
{
    pthread_mutex_lock(&counters_lock);
    dp_counter copy = *counter;
    pthread_mutex_unlock(&counters_lock);
    return copy;
}

dp_room dp_counter_room(dp_counter *counter)
{
    dp_room all = {.room = SIZE_MAX};
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c; c = c->parent) {
        if (!c->limit)
            continue;
        if (!all.tightest || c->limit < all.limit) {
            all.tightest = c;
            all.limit = c->limit;
        }
        all.room = dp_min(all.room, room_in(c));
        all.excess = dp_max(all.excess, dp_excess(c->held, c->limit));
    }
    pthread_mutex_unlock(&counters_lock);
    return all;
}

void dp_counter_describe(const dp_counter *counter, char *text, size_t capacity)
{
    dp_counter now = dp_counter_read(counter);
    snprintf(text, capacity, "the limit of %s on %s (%s), with %s held",
             dp_size_format(now.limit ? now.limit : SIZE_MAX).text, now.name,
             now.origin ? now.origin : "not set", dp_size_format(now.held).text);
}
