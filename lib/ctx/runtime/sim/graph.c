/* Simulated capture and replay. Each stream of a capture is a branch, and replays on a stream of
 * its own, so races inside a graph show too. */
#include "ctx/runtime/gate.h"
#include "ctx/runtime/sim/sim.h"
#include <stdlib.h>

typedef struct step {
    enum {
        WORK,
        RECORD,
        WAIT
    } kind;
    size_t branch;
    size_t awaited; /* WAIT: the RECORD step */
    sim_work work;  /* RECORD keeps its clock here during a launch */
} step;

typedef struct branch {
    sim_stream *captured, *replaying;
} branch;

struct sim_graph {
    sim_graph *next; /* among the open or the destroyed ones */
    uint64_t id;
    int gpu;
    dp_capture_mode mode;
    pthread_t thread;
    bool ruined;
    SIM_ARRAY(step) steps;
    SIM_ARRAY(branch) branches;
    SIM_ARRAY(dp_destructor) watchers;
    sim_clock launches;
};

static sim_graph *open_graphs, *destroyed_graphs;
static uint64_t last_id;

uint64_t dp_sim_capture_id(const sim_graph *graph)
{
    return !graph ? 0 : graph->ruined ? UINT64_MAX : graph->id;
}

devpool_status dp_sim_ruin(sim_graph *graph, const char *call)
{
    graph->ruined = true;
    (void)dp_sim_fault("%s ruined an open capture", call);
    return DEVPOOL_ERROR_CAPTURE;
}

static devpool_status check_whole(const sim_graph *graph)
{
    return graph->ruined ? dp_fail(DEVPOOL_ERROR_CAPTURE, "the capture has been invalidated")
                         : DEVPOOL_OK;
}

devpool_status dp_sim_needs_relaxed(const char *call)
{
    for (sim_graph *graph = open_graphs; graph && !dp_sim_relaxed; graph = graph->next)
        if (graph->mode == DP_CAPTURE_GLOBAL || (graph->mode == DP_CAPTURE_THREAD_LOCAL &&
                                                 pthread_equal(graph->thread, pthread_self())))
            return dp_sim_ruin(graph, call);
    return DEVPOOL_OK;
}

devpool_status dp_sim_needs_no_capture(const char *call)
{
    devpool_status status = DEVPOOL_OK;
    for (sim_graph *graph = open_graphs; graph; graph = graph->next)
        if (graph->gpu == dp_sim_gpu)
            status = dp_sim_ruin(graph, call);
    return status;
}

static void join(sim_graph *graph, sim_stream *stream)
{
    stream->capture = graph;
    stream->branch = graph->branches.count;
    SIM_PUSH(&graph->branches, (branch){stream, NULL});
}

devpool_status dp_sim_capture_begin(devpool_stream handle, dp_capture_mode mode)
{
    SIM_CALL_ON(stream, handle);
    if (stream->capture || stream == dp_sim_gpus[stream->gpu].legacy)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream cannot begin a capture");
    sim_graph *graph = dp_sim_new(sizeof *graph);
    if (!graph)
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    *graph = (sim_graph){.next = open_graphs,
                         .id = ++last_id,
                         .gpu = stream->gpu,
                         .mode = mode,
                         .thread = pthread_self()};
    open_graphs = graph;
    join(graph, stream);
    return DEVPOOL_OK;
}

static devpool_status add_step(sim_stream *stream, step added)
{
    DP_TRY(check_whole(stream->capture));
    added.branch = stream->branch;
    SIM_PUSH(&stream->capture->steps, added);
    return DEVPOOL_OK;
}

devpool_status dp_sim_capture_work(sim_stream *stream, sim_work work)
{
    return add_step(stream, (step){.kind = WORK, .work = work});
}

devpool_status dp_sim_capture_record(sim_stream *stream, sim_event *event)
{
    event->capture = stream->capture->id;
    event->step = stream->capture->steps.count;
    return add_step(stream, (step){.kind = RECORD});
}

devpool_status dp_sim_capture_wait(sim_stream *stream, const sim_event *event)
{
    sim_graph *graph = open_graphs;
    while (graph && graph->id != event->capture)
        graph = graph->next;
    if (stream->capture && stream->capture != graph)
        return dp_sim_ruin(stream->capture, "a wait for an event from outside");
    if (!graph)
        return dp_sim_fault("a stream waits for an event of a capture that has ended");
    if (!stream->capture)
        join(graph, stream);
    return add_step(stream, (step){.kind = WAIT, .awaited = event->step});
}

static void destroy(sim_graph *graph)
{
    graph->next = destroyed_graphs;
    destroyed_graphs = graph;
}

devpool_status dp_sim_capture_end(devpool_stream handle, void **out)
{
    SIM_CALL_ON(stream, handle);
    sim_graph *graph = stream->capture;
    if (!graph || stream->branch != 0)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream began no capture");
    sim_graph **slot = &open_graphs;
    while (*slot != graph)
        slot = &(*slot)->next;
    *slot = graph->next;
    for (size_t i = 0; i < graph->branches.count; i++)
        graph->branches.items[i].captured->capture = NULL;
    if (graph->ruined)
        destroy(graph);
    else
        *out = graph;
    return check_whole(graph);
}

static devpool_status replay_step(sim_graph *graph, step *s)
{
    sim_stream *stream = graph->branches.items[s->branch].replaying;
    if (s->kind == WORK)
        return dp_sim_queue(stream, s->work);
    if (s->kind == WAIT)
        return dp_sim_queue_wait(stream, &graph->steps.items[s->awaited].work.after);
    dp_sim_clock_take(&s->work.after, stream);
    return DEVPOOL_OK;
}

/* A launch follows the stream's work and the graph's earlier launches. */
devpool_status dp_sim_graph_launch(void *executable, devpool_stream handle)
{
    sim_graph *graph = executable;
    DP_INSIDE_GATE();
    SIM_CALL_ON(stream, handle);
    if (stream->capture)
        return dp_sim_ruin(stream->capture, "a graph launch");
    dp_sim_clock_take(&graph->launches, stream);
    for (size_t i = 0; i < graph->branches.count; i++) {
        branch *b = &graph->branches.items[i];
        if (!b->replaying && !(b->replaying = dp_sim_stream_new(graph->gpu)))
            return DEVPOOL_ERROR_OUT_OF_MEMORY;
        DP_TRY(dp_sim_queue_wait(b->replaying, &graph->launches));
    }
    for (size_t i = 0; i < graph->steps.count; i++)
        DP_TRY(replay_step(graph, &graph->steps.items[i]));
    for (size_t i = 0; i < graph->branches.count; i++)
        dp_sim_clock_take(&graph->launches, graph->branches.items[i].replaying);
    return dp_sim_queue_wait(stream, &graph->launches);
}

devpool_status dp_sim_graph_destroy(void *graph)
{
    SIM_CALL();
    destroy(graph);
    return DEVPOOL_OK;
}

devpool_status dp_sim_graph_retain(devpool_stream handle, void (*gone)(void *), void *arg)
{
    SIM_CALL_ON(stream, handle);
    if (!stream->capture)
        return dp_fail(DEVPOOL_ERROR_CAPTURE, "the stream is not capturing");
    DP_TRY(check_whole(stream->capture));
    SIM_PUSH(&stream->capture->watchers, (dp_destructor){gone, arg});
    return DEVPOOL_OK;
}

void dp_sim_reap_graphs(void)
{
    for (sim_graph **slot = &destroyed_graphs; *slot;) {
        sim_graph *graph = *slot;
        if (!dp_sim_poll(&graph->launches, false)) {
            slot = &graph->next;
            continue;
        }
        *slot = graph->next;
        for (size_t i = 0; i < graph->watchers.count; i++)
            graph->watchers.items[i].gone(graph->watchers.items[i].arg);
        for (size_t i = 0; i < graph->steps.count; i++)
            free(graph->steps.items[i].work.after.items);
        free(graph->steps.items);
        free(graph->branches.items);
        free(graph->watchers.items);
        free(graph->launches.items);
        free(graph);
    }
}
