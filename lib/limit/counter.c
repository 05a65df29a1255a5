#include "limit/counter.h"

#include "core/error.h"
#include "core/lock.h"
#include "core/text.h"
#include "limit/context_charge.h"
#include "limit/groups.h"
#include "limit/member.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

DP_FORK_SAFE_MUTEX(counters_lock, DP_LAYER_LIMIT);
static dp_counter *counters;
static void (*refusal_hook)(const dp_counter *, size_t, const dp_counter *);

/* A counter to find or make. */
typedef struct blueprint {
    const char *name;
    dp_counter *parent;
    dp_named_limit limit;
    const char *ledger; /* for the group's counter: the scope, as all processes know it */
    const char *group;
    const dp_device *device;
} blueprint;

static dp_counter *make(const blueprint *b)
{
    dp_counter *counter = calloc(1, sizeof *counter);
    if (!counter)
        return NULL;
    snprintf(counter->name, sizeof counter->name, "%s", b->name);
    counter->parent = b->parent;
    counter->device = b->device;
    counter->group = b->group;
    counter->limit = b->limit.bytes;
    counter->origin = b->limit.origin;
    if (b->ledger &&
        !(counter->member = dp_member_new(counter, b->ledger, counter->limit, counter->origin))) {
        free(counter);
        return NULL;
    }
    counter->next = counters;
    return counters = counter;
}

static devpool_status intern(blueprint b, dp_counter **out)
{
    pthread_mutex_lock(&counters_lock);
    dp_counter *counter = counters;
    while (counter && (strcmp(counter->name, b.name) != 0 || counter->group != b.group))
        counter = counter->next;
    *out = counter ? counter : make(&b);
    pthread_mutex_unlock(&counters_lock);
    return *out ? DEVPOOL_OK : dp_fail_metadata();
}

/* Puts a counter for each of the process's groups between a counter and its parent. */
static devpool_status intern_in_groups(blueprint b, const char *ledger, int scope, size_t total,
                                       dp_counter **counter)
{
    for (const char *const *group = dp_groups(); *group; group++)
        if (scope <= DP_EACH_GPU || !dp_is_subgroup(*group))
            DP_TRY(intern((blueprint){b.name, b.parent, dp_group_limit(*group, scope, total),
                                      ledger, *group, NULL},
                          &b.parent));
    return intern(b, counter);
}

static dp_named_limit named_by(const dp_option *option, size_t total)
{
    return (dp_named_limit){dp_size_resolve(option->size, total), option->source};
}

static devpool_status intern_on_host(blueprint b, dp_option_id id, int scope, dp_counter **counter)
{
    const dp_option *option = dp_option_get(id);
    size_t free_bytes, total = 0;
    bool has_share = option->size.percent > 0;
    for (const char *const *group = dp_groups(); *group; group++) /* a share of nothing is 1 byte */
        has_share |= dp_group_limit(*group, scope, 0).bytes == 1;
    if (has_share)
        DP_TRY(dp_host_memory(&free_bytes, &total));
    b.limit = named_by(option, total);
    return intern_in_groups(b, b.name, scope, total, counter);
}

static devpool_status counter_of_host(dp_counter **counter)
{
    return intern_on_host((blueprint){.name = "host"}, DP_OPTION_HOST_LIMIT, DP_SHARED_HOST,
                          counter);
}

static devpool_status counter_of_gpus(const dp_runtime *runtime, dp_counter **counter)
{
    const dp_option *option = dp_option_get(DP_OPTION_GPU_TOTAL_LIMIT);
    char name[32];
    size_t total = 0;
    int gpus;
    DP_TRY(dp_runtime_start(runtime, &gpus));
    for (int gpu = 0; gpu < gpus && option->size.percent > 0; gpu++) {
        dp_device *device;
        DP_TRY(dp_device_of_gpu(runtime, gpu, &device));
        total += device->info.total_bytes;
    }
    snprintf(name, sizeof name, "%s:all", runtime->name);
    return intern((blueprint){.name = name, .limit = named_by(option, total)}, counter);
}

static dp_named_limit limit_of_gpu(int gpu, size_t total)
{
    const dp_option *own = dp_option_of_gpu(gpu);
    return named_by(own ? own : dp_option_get(DP_OPTION_GPU_LIMIT), total);
}

static int scope_of_gpu(int gpu)
{
    return gpu >= 0 && gpu < DP_MAX_GPUS ? gpu : DP_EACH_GPU;
}

devpool_status dp_counter_of_device(const dp_device *device, dp_counter **counter)
{
    blueprint b = {.name = device->name, .device = device};
    if (device->kind == DP_DEVICE_GPU) {
        DP_TRY(counter_of_gpus(device->runtime, &b.parent));
        b.limit = limit_of_gpu(device->gpu, device->info.total_bytes);
        return intern_in_groups(b, dp_uuid_of(device).text, scope_of_gpu(device->gpu),
                                device->info.total_bytes, counter);
    }
    if (device->context.flags & DEVPOOL_CONTEXT_HOST)
        DP_TRY(counter_of_host(&b.parent));
    if (device->kind == DP_DEVICE_PINNED)
        return intern_on_host(b, DP_OPTION_PINNED_LIMIT, DP_SHARED_PINNED, counter);
    return intern(b, counter);
}

static devpool_status counter_of_own_scope(const char *scope, dp_counter **counter)
{
    char name[32] = "";
    dp_device *device;
    dp_text_clean(scope, name, sizeof name);
    if (!strcmp(name, "host"))
        return counter_of_host(counter);
    if (!strcmp(name, "gpu:all") || !strcmp(name, "sim:all"))
        return counter_of_gpus(*name == 'g' ? &dp_gpu_runtime : &dp_sim_runtime, counter);
    DP_TRY(dp_device_get(scope, &device));
    return dp_counter_of_device(device, counter);
}

devpool_status dp_counter_of_scope(const char *scope, dp_counter **counter)
{
    static const char prefix[] = "group/";
    char name[64] = "";
    if (!scope)
        return dp_fail(DEVPOOL_ERROR_INVALID, "the scope is NULL");
    DP_TRY(dp_options_check());
    dp_text_clean(scope, name, sizeof name);
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return counter_of_own_scope(scope, counter);
    DP_TRY(counter_of_own_scope(name + strlen(prefix), counter));
    do
        *counter = (*counter)->parent;
    while (*counter && (*counter)->member &&
           (*counter)->group != dp_option_get(DP_OPTION_GROUP)->word);
    if (*counter && (*counter)->member)
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID, "there is no scope \"%s\": %s", name,
                   dp_option_get(DP_OPTION_GROUP)->word ? "a group shares cards, host and pinned"
                                                        : "DEVPOOL_GROUP is not set");
}

dp_counter *dp_counters(void)
{
    pthread_mutex_lock(&counters_lock);
    dp_counter *first = counters;
    pthread_mutex_unlock(&counters_lock);
    return first;
}

const dp_counter *dp_counter_of_group(const dp_counter *counter)
{
    while (counter && (!counter->member || dp_is_subgroup(counter->group)))
        counter = counter->parent;
    return counter;
}

void dp_counter_refresh(const dp_counter *counter)
{
    for (const dp_counter *c = counter; c; c = c->parent)
        if (c->member)
            dp_member_look(c->member);
}

bool dp_counter_within(const dp_counter *counter, const dp_counter *scope)
{
    while (counter && counter != scope)
        counter = counter->parent;
    return counter != NULL;
}

static dp_standing standing_of(const dp_counter *c)
{
    return c->member ? dp_member_recall(c->member)
                     : (dp_standing){.limit = c->limit, .origin = c->origin, .held = c->held};
}

static void set_held(dp_counter *c, size_t held)
{
    c->held = held;
    if (c->member)
        dp_member_settle(c->member, held);
    dp_standing now = standing_of(c);
    c->peak = dp_max(c->peak, now.held + now.others.firm_bytes);
}

size_t dp_counter_charge(dp_counter *counter, size_t most, size_t unit, dp_counter **refuser)
{
    size_t bytes = most;
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c; c = c->parent) {
        if (c->member)
            dp_member_look_for_room(c->member, most);
        size_t room = dp_standing_room(standing_of(c));
        if (room < bytes) {
            bytes = room - room % unit;
            *refuser = c;
        }
    }
    bool claims = bytes > 0;
    for (dp_counter *c = counter; c && bytes; c = c->parent) {
        if (c->member && !dp_member_claim(c->member, bytes)) {
            bytes = 0;
            *refuser = c;
        }
    }
    for (dp_counter *c = counter; c && claims; c = c->parent)
        set_held(c, c->held + bytes);
    pthread_mutex_unlock(&counters_lock);
    return bytes;
}

void dp_counter_release(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c && bytes; c = c->parent)
        set_held(c, c->held - bytes);
    pthread_mutex_unlock(&counters_lock);
}

void dp_counter_force(dp_counter *counter, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c && bytes; c = c->parent)
        set_held(c, c->held + bytes);
    pthread_mutex_unlock(&counters_lock);
}

bool dp_counter_begin_context(dp_counter *counter)
{
    pthread_mutex_lock(&counters_lock);
    bool first = !counter->has_context;
    counter->has_context = true;
    pthread_mutex_unlock(&counters_lock);
    return first;
}

void dp_counter_end_context(dp_counter *counter, bool charged, size_t bytes)
{
    pthread_mutex_lock(&counters_lock);
    counter->has_context = charged;
    counter->context = charged ? bytes : 0;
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

void dp_counter_set_limit(dp_counter *counter, size_t bytes, const char *origin)
{
    pthread_mutex_lock(&counters_lock);
    counter->limit = bytes;
    counter->origin = origin;
    pthread_mutex_unlock(&counters_lock);
}

dp_counter dp_counter_read(const dp_counter *counter)
{
    pthread_mutex_lock(&counters_lock);
    dp_counter copy = *counter;
    dp_standing now = standing_of(counter);
    pthread_mutex_unlock(&counters_lock);
    copy.limit = now.limit;
    copy.origin = now.origin;
    copy.held = now.held + now.others.firm_bytes;
    copy.peak = dp_max(copy.peak, copy.held);
    return copy;
}

static void narrow(dp_room *all, dp_counter *counter, dp_standing now)
{
    if (!now.limit)
        return;
    if (!all->limit || now.limit < all->limit) {
        all->tightest = counter;
        all->limit = now.limit;
    }
    all->room = dp_min(all->room, dp_standing_room(now));
    all->excess = dp_max(all->excess, dp_standing_excess(now));
}

dp_room dp_counter_room(dp_counter *counter)
{
    dp_room all = {.room = SIZE_MAX};
    pthread_mutex_lock(&counters_lock);
    for (dp_counter *c = counter; c; c = c->parent)
        narrow(&all, c, standing_of(c));
    pthread_mutex_unlock(&counters_lock);
    return all;
}

dp_room dp_gpu_room_unused(const char *uuid, int gpu, size_t total_bytes)
{
    dp_room all = {.room = SIZE_MAX};
    narrow(&all, NULL, (dp_standing){.limit = limit_of_gpu(gpu, total_bytes).bytes});
    narrow(&all, NULL,
           (dp_standing){.limit = dp_option_get(DP_OPTION_GPU_TOTAL_LIMIT)->size.bytes});
    for (const char *const *group = dp_groups(); *group; group++) {
        size_t named = dp_group_limit(*group, scope_of_gpu(gpu), total_bytes).bytes;
        narrow(&all, NULL, dp_member_peek(*group, uuid, named));
    }
    return all;
}

void dp_counter_refused(const dp_counter *counter, size_t bytes, const dp_counter *refuser)
{
    if (refusal_hook)
        refusal_hook(counter, bytes, refuser);
}

void dp_counter_on_refusal(void (*hook)(const dp_counter *, size_t, const dp_counter *))
{
    refusal_hook = hook;
}

void dp_counter_describe(const dp_counter *counter, char *text, size_t capacity)
{
    char group[DP_WHOLE_GROUP_NAME_MAX + 32] = "", holder[128] = "";
    dp_counter now = dp_counter_read(counter);
    if (now.member) {
        snprintf(group, sizeof group, " that group \"%s\" shares", now.group);
        dp_member_name_holder(now.member, holder, sizeof holder);
    } else if (now.context) {
        snprintf(holder, sizeof holder, ", %s of it by the context",
                 dp_size_format(now.context).text);
    }
    snprintf(text, capacity, "the limit of %s%s on %s (%s), with %s held%s",
             dp_size_format(now.limit ? now.limit : SIZE_MAX).text, group, now.name,
             now.origin ? now.origin : "not set", dp_size_format(now.held).text, holder);
}
