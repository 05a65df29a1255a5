/* Usage: on_sim MISSING_RULE|none <PROGRAM
 *
 * Runs a program of generator.py on the simulated card, through the calls that the PyTorch adapter
 * makes, and prints how it ended. */
#include "ctx/runtime/sim/sim.h"
#include "pool/pool.h"
#include "rules.h"
#include "support.h"
#include <stdio.h>
#include <string.h>

#define STREAMS 5 /* the last is external, and so not bound */
#define NAMES 1024
#define STALL_NANOSECONDS 3000000

typedef struct named {
    void *ptr; /* a tensor's memory, or a graph */
    size_t size;
    devpool_stream stream;
    struct named *graph; /* whose private pool the tensor is in */
    bool refused;
} named;

typedef struct step {
    named *it;
    devpool_stream stream;
    size_t number;
} step;

static const char *device;
static devpool_pool *pool;
static devpool_stream streams[STREAMS];
static named names[NAMES], *open_graph;
static sim_mark blocked;

static _Noreturn void end_with(const char *outcome, const char *why)
{
    printf("%s%s%s\n", outcome, *why ? ": " : "", why);
    fflush(stdout);
    _Exit(0); /* a program that went wrong leaves nothing fit to clean up */
}

static void must(devpool_status status)
{
    if (status != DEVPOOL_OK)
        end_with(status == DEVPOOL_ERROR_OUT_OF_MEMORY ? "ran out" : "failed",
                 devpool_last_error());
}

/* Also the adapter's reclaimer. A graph's memory goes only here, since it may still be running. */
static size_t release_graph_memory(void *arg, const char *scope, size_t wanted)
{
    (void)arg, (void)scope, (void)wanted;
    size_t bytes = 0;
    for (named *t = names; t < names + NAMES && !open_graph; t++) {
        if (t->ptr && t->graph && !t->graph->ptr) {
            must(devpool_pool_free(pool, t->ptr, NO_STREAM));
            bytes += t->size;
            t->ptr = NULL;
        }
    }
    return bytes;
}

static devpool_status allocate(step s)
{
    uint64_t capture = 0;
    must(runtime->stream_capture(s.stream, &capture));
    *s.it = (named){.size = 8 * s.number, .stream = s.stream, .graph = capture ? open_graph : NULL};
    if (capture)
        return devpool_pool_alloc_whole(pool, s.it->size, &s.it->ptr);
    rules_note_allocation(s.stream);
    devpool_status status = devpool_pool_alloc(pool, s.it->size, s.stream, &s.it->ptr);
    rules_note_allocation(NO_STREAM);
    return status;
}

static void do_limit(step s)
{
    must(devpool_limit_set(device, s.number));
}

static void do_new(step s)
{
    must(allocate(s));
}

static void do_try(step s)
{
    devpool_status status = allocate(s);
    s.it->refused = status == DEVPOOL_ERROR_OUT_OF_MEMORY;
    must(s.it->refused ? DEVPOOL_OK : status);
}

static void do_fill(step s)
{
    must(work->fill(s.stream, s.it->ptr, s.it->size, s.number));
}

static void do_check(step s)
{
    must(work->check(s.stream, s.it->ptr, s.it->size, s.number));
}

static void do_record(step s)
{
    if (!s.it->graph && rule_holds("record-stream"))
        must(devpool_pool_use(pool, s.it->ptr, s.stream));
}

static void do_drop(step s)
{
    if (s.it->graph && rule_holds("graph-memory"))
        return;
    rules_note_free(s.it->stream);
    bool external = s.it->stream == streams[STREAMS - 1];
    must(devpool_pool_free(pool, s.it->ptr, external ? DEVPOOL_STREAM_OWNER : s.it->stream));
    s.it->ptr = NULL;
}

static void do_wait(step s)
{
    void *event = NULL;
    must(runtime->event_create(&event));
    must(runtime->event_record(event, streams[s.number % STREAMS]));
    must(runtime->stream_wait(s.stream, event));
    must(runtime->event_destroy(event));
}

static void do_stall(step s)
{
    must(work->spin(s.stream, STALL_NANOSECONDS));
}

static sim_stream *simulated(devpool_stream handle)
{
    sim_stream *stream = NULL;
    SIM_LOCK();
    must(dp_sim_find_stream(handle, &stream));
    return stream;
}

static void do_block(step s)
{
    do_stall(s);
    sim_stream *stream = simulated(s.stream);
    blocked = (sim_mark){stream, stream->queued};
}

/* On a real card, the program hangs if the host or this stream has waited for the block. */
static void do_unblock(step s)
{
    if (dp_sim_ordered_after(simulated(s.stream), blocked))
        end_with("hung", "");
}

static void do_sync(step s)
{
    must(runtime->stream_synchronize(s.stream));
}

static void do_trim(step s)
{
    (void)s;
    release_graph_memory(NULL, device, 0);
    must(devpool_pool_trim(pool, 0));
}

static void do_capture(step s)
{
    if (rule_holds("announce-captures"))
        must(devpool_capture_begin());
    must(work->capture_begin(s.stream, DP_CAPTURE_GLOBAL));
    open_graph = s.it;
}

static void do_end(step s)
{
    open_graph = NULL;
    must(work->capture_end(s.stream, &s.it->ptr));
    if (rule_holds("announce-captures"))
        must(devpool_capture_end());
}

static void do_replay(step s)
{
    must(work->graph_launch(s.it->ptr, s.stream));
}

static void do_discard(step s)
{
    must(work->graph_destroy(s.it->ptr));
    s.it->ptr = NULL;
}

static const struct action {
    const char *word;
    void (*run)(step);
} actions[] = {
    {"limit", do_limit},   {"new", do_new},       {"try", do_try},         {"fill", do_fill},
    {"check", do_check},   {"record", do_record}, {"drop", do_drop},       {"wait", do_wait},
    {"stall", do_stall},   {"block", do_block},   {"sync", do_sync},       {"unblock", do_unblock},
    {"trim", do_trim},     {"end", do_end},       {"capture", do_capture}, {"discard", do_discard},
    {"replay", do_replay},
};

static void run_line(char *line)
{
    char *rest = line + strcspn(line, " ");
    size_t length = (size_t)(rest - line), name = strtoul(rest, &rest, 10);
    size_t stream = strtoul(rest, &rest, 10), number = strtoul(rest, &rest, 10);
    for (const struct action *a = actions; a < actions + COUNT(actions); a++) {
        if (strncmp(a->word, line, length) != 0 || a->word[length] || name >= NAMES ||
            stream >= STREAMS)
            continue;
        if (!names[name].refused)
            a->run((step){&names[name], streams[stream], number});
        return;
    }
    end_with("not a step", line);
}

int main(int argc, char **argv)
{
    setenv("DEVPOOL_RUNTIME", "sim", 1);
    must(work->select(0));
    device = argc == 2 ? rules_without(argv[1]) : NULL;
    if (!device)
        end_with("usage", "on_sim MISSING_RULE|none <PROGRAM");
    must(devpool_default_pool(device, &pool));
    if (rule_holds("confine"))
        must(devpool_pool_confine(pool));
    must(devpool_reclaimer_add(release_graph_memory, NULL));
    for (int s = 1; s < STREAMS; s++)
        streams[s] = new_stream();
    for (int s = 0; s < STREAMS - 1; s++)
        must(devpool_pool_bind_stream(pool, streams[s]));

    for (char line[128]; fgets(line, sizeof line, stdin);) {
        run_line(line);
        const char *broken = dp_pool_check(pool);
        if (broken)
            end_with("broke the pool", broken);
    }
    uint64_t faults = 0;
    must(work->faults(&faults));
    if (faults)
        end_with("wrong bytes", devpool_last_error());
    do_trim((step){0});
    devpool_pool_stats stats = stats_of(pool);
    if (stats.reserved_bytes)
        end_with("kept memory", "");
    puts(stats.stream_waits ? "made a stream wait" : "right");
    return 0;
}
