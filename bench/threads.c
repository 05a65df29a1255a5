#include "threads.h"
#include "core/lock.h"
#include "replay/pass.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define WARM_PASSES 2
#define WARM_NS 70000000u
#define TIMED_NS 60000000u
#define TAIL_NS 15000000u
#define TAIL_PASSES_KEPT 4

typedef struct team {
    const replay_options *options;
    const dp_workload *workload;
    devpool_pool *pool;
    pthread_mutex_t starting; /* held until it is known how many threads there are */
    pthread_barrier_t phase;
} team;

typedef struct member {
    team *team;
    pthread_t thread;
    devpool_stream stream;
    uint64_t began, ended, calls;
    uint32_t *call_ns; /* TAIL_PASSES_KEPT passes of them */
    devpool_status status;
    char error[DP_MESSAGE_MAX];
} member;

/* At least `least` passes. With `call_ns`, it holds the times of the last `least` of them. */
static devpool_status repeat(replayer *r, size_t least, uint64_t until, uint32_t *call_ns,
                             uint64_t *calls)
{
    size_t events = r->options->trace->event_count, passes = 0;
    for (; passes < least || dp_now_ns() < until; passes++)
        DP_TRY(call_ns ? replay_events_timed(r, call_ns + passes % least * events)
                       : replay_events(r, 0, events));
    *calls = passes * events;
    return DEVPOOL_OK;
}

/* A thread that has failed still meets the others between the phases. */
static void *run_member(void *arg)
{
    member *m = arg;
    team *t = m->team;
    devpool_stream streams[] = {m->stream, m->stream};
    replayer r = {.options = t->options, .pool = t->pool, .streams = streams};
    uint64_t untimed;
    pthread_mutex_lock(&t->starting);
    pthread_mutex_unlock(&t->starting);

    r.pointers = calloc(t->options->trace->slot_count, sizeof *r.pointers);
    devpool_status status =
        r.pointers ? t->workload->select(t->options->device->gpu) : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        status = replay_events(&r, 0, t->options->trace->event_count);

    /* A pool may grow again once the threads contend, so they also warm up together. */
    pthread_barrier_wait(&t->phase);
    if (status == DEVPOOL_OK)
        status = repeat(&r, WARM_PASSES, dp_now_ns() + WARM_NS, NULL, &untimed);

    pthread_barrier_wait(&t->phase);
    m->began = dp_now_ns();
    if (status == DEVPOOL_OK)
        status = repeat(&r, 1, m->began + TIMED_NS, NULL, &m->calls);
    m->ended = dp_now_ns();

    pthread_barrier_wait(&t->phase);
    if (status == DEVPOOL_OK)
        status = repeat(&r, TAIL_PASSES_KEPT, dp_now_ns() + TAIL_NS, m->call_ns, &untimed);

    m->status = status;
    snprintf(m->error, sizeof m->error, "%s", devpool_last_error());
    free(r.pointers);
    return NULL;
}

static devpool_status run_members(team *t, member *members, size_t count)
{
    size_t started = 0;
    pthread_mutex_lock(&t->starting);
    while (started < count &&
           pthread_create(&members[started].thread, NULL, run_member, &members[started]) == 0)
        started++;
    pthread_barrier_init(&t->phase, NULL, (unsigned)dp_max(started, 1));
    pthread_mutex_unlock(&t->starting);
    for (size_t i = 0; i < started; i++)
        pthread_join(members[i].thread, NULL);
    pthread_barrier_destroy(&t->phase);

    if (started < count)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "only %zu of %zu threads started", started, count);
    for (size_t i = 0; i < count; i++)
        if (members[i].status != DEVPOOL_OK)
            return dp_fail(members[i].status, "thread %zu, %s", i + 1, members[i].error);
    return DEVPOOL_OK;
}

static devpool_status run_team(team *t, member *members, size_t count)
{
    const replay_options *options = t->options;
    const allocator *calls = options->allocator;
    const dp_runtime *runtime = t->workload->runtime;
    bool binds = !options->raw_streams && calls->pool_bind_stream;

    DP_TRY(t->workload->select(options->device->gpu));
    DP_TRY(allocator_relay(calls, calls->limit_set(options->device->name, options->limit_bytes)));
    DP_TRY(allocator_relay(calls, calls->pool_create(options->device->name, NULL, &t->pool)));
    for (member *m = members; m < members + count; m++) {
        DP_TRY(runtime->stream_create(false, &m->stream));
        if (binds)
            DP_TRY(allocator_relay(calls, calls->pool_bind_stream(t->pool, m->stream)));
    }
    DP_TRY(run_members(t, members, count));
    DP_TRY(runtime->synchronize());
    for (size_t i = 0; binds && i < count; i++)
        DP_TRY(allocator_relay(calls, calls->pool_unbind_stream(t->pool, members[i].stream)));
    DP_TRY(allocator_relay(calls, calls->pool_destroy(t->pool)));
    for (size_t i = 0; i < count; i++)
        DP_TRY(runtime->stream_destroy(members[i].stream));
    return DEVPOOL_OK;
}

static json_t *describe(const team *t, const member *members, size_t count, call_tail tail)
{
    uint64_t began = UINT64_MAX, ended = 0, calls = 0;
    for (const member *m = members; m < members + count; m++) {
        began = dp_min(began, m->began);
        ended = dp_max(ended, m->ended);
        calls += m->calls;
    }
    json_t *report = json_report();
    json_put(report, "finished", json_true());
    json_put(report, "simulated", json_boolean(t->workload == &dp_sim_workload));
    json_put(report, "calls", json_count(calls));
    json_put(report, "ns_per_call", json_real((double)(ended - began) / (double)calls));
    replay_put_tail(report, tail);
    return report;
}

devpool_status replay_on_threads(const replay_options *options, size_t count, json_t **report)
{
    const trace *script = options->trace;
    if (options->device->kind != DP_DEVICE_GPU)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s is not a card", options->device->name);
    if (script->stream_count > 2 || script->uses_legacy_stream || script->leftover_count)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "a trace for threads has one created stream, and frees all its blocks");

    bool simulated = options->device->runtime == &dp_sim_runtime;
    team t = {.options = options,
              .workload = simulated ? &dp_sim_workload : &dp_cuda_workload,
              .starting = PTHREAD_MUTEX_INITIALIZER};
    size_t kept = TAIL_PASSES_KEPT * script->event_count;
    member *members = calloc(count, sizeof *members);
    uint32_t *call_ns = calloc(count * kept, sizeof *call_ns);
    for (size_t i = 0; members && call_ns && i < count; i++)
        members[i] = (member){.team = &t, .call_ns = call_ns + i * kept};

    devpool_status status = members && call_ns ? run_team(&t, members, count) : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        *report = describe(&t, members, count, call_tail_of(call_ns, count * kept));
    free(call_ns);
    free(members);
    return status;
}
