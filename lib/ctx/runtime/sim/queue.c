/* Queued work and its order. Work runs only when something forces it, or by seeded chance when an
 * event is queried. */
#include "ctx/runtime/sim/sim.h"
#include <stdlib.h>
#include <string.h>

/* A real launch queue is about this deep; past it, the host waits. */
#define QUEUE_DEPTH 1024

static sim_stream *newest, *busy_streams;
static uint64_t last_position, last_search;

bool dp_sim_seen(sim_mark mark)
{
    return mark.position <= mark.stream->seen;
}

void dp_sim_clock_take(sim_clock *clock, sim_stream *stream)
{
    size_t kept = 0;
    for (size_t i = 0; i < clock->count; i++)
        if (clock->items[i].stream != stream && !dp_sim_seen(clock->items[i]))
            clock->items[kept++] = clock->items[i];
    clock->count = kept;
    if (stream->seen < stream->queued)
        SIM_PUSH(clock, (sim_mark){stream, stream->queued});
}

void dp_sim_clock_take_gpu(sim_clock *clock, int gpu)
{
    for (sim_stream **slot = &busy_streams; *slot;) {
        sim_stream *stream = *slot;
        if (stream->seen == stream->queued) {
            stream->busy = false;
            *slot = stream->next_busy;
            continue;
        }
        if (stream->gpu == gpu)
            SIM_PUSH(clock, (sim_mark){stream, stream->queued});
        slot = &stream->next_busy;
    }
}

/* Follows waits back from `from`. One that was queued before the work at `mark` cannot cover it.
 * Recurses once for each stream at most. NOLINTNEXTLINE(misc-no-recursion) */
static bool reaches(sim_mark from, sim_mark mark)
{
    sim_stream *stream = from.stream;
    if (stream == mark.stream)
        return from.position >= mark.position;
    uint64_t searched = stream->search == last_search ? stream->searched : mark.position;
    if (from.position <= searched)
        return false;
    stream->search = last_search;
    stream->searched = from.position;
    for (size_t i = stream->waits.count; i-- && stream->waits.items[i].position > searched;) {
        sim_wait wait = stream->waits.items[i];
        if (wait.position <= from.position && reaches(wait.awaited, mark))
            return true;
    }
    return false;
}

bool dp_sim_ordered_after(sim_stream *stream, sim_mark mark)
{
    last_search++;
    return dp_sim_seen(mark) || reaches((sim_mark){stream, stream->queued}, mark);
}

sim_stream *dp_sim_stream_new(int gpu)
{
    sim_stream *stream = dp_sim_new(sizeof *stream);
    if (stream) {
        *stream = (sim_stream){.older = newest, .id = newest ? newest->id + 1 : 1, .gpu = gpu};
        newest = stream;
    }
    return stream;
}

static bool run_clock(const sim_clock *clock, bool force);

/* False if a stall is in the way. Recurses through the waits among streams, of which there are at
 * most QUEUE_DEPTH on each. NOLINTNEXTLINE(misc-no-recursion) */
static bool run_until(sim_mark mark, bool force)
{
    sim_stream *stream = mark.stream;
    while (stream->run < mark.position) {
        sim_work *work = stream->first;
        if ((work->kind == SIM_STALL && !force) || !run_clock(&work->after, force))
            return false;
        dp_sim_run(work);
        stream->first = work->next;
        stream->run = work->position;
        stream->depth--;
        free(work->after.items);
        free(work);
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static bool run_clock(const sim_clock *clock, bool force)
{
    size_t first = clock->count > 1 ? dp_sim_random() % clock->count : 0;
    for (size_t i = 0; i < clock->count; i++)
        if (!run_until(clock->items[(first + i) % clock->count], force))
            return false;
    return true;
}

/* Having seen work complete, the host has also seen what it waited for. Recurses once for each
 * stream at most, since the oldest waits go first. NOLINTNEXTLINE(misc-no-recursion) */
static void see(sim_mark mark)
{
    sim_stream *stream = mark.stream;
    if (dp_sim_seen(mark))
        return;
    stream->seen = mark.position;
    while (stream->waits_seen < stream->waits.count &&
           stream->waits.items[stream->waits_seen].position <= mark.position)
        see(stream->waits.items[stream->waits_seen++].awaited);
    if (stream->waits_seen > stream->waits.count / 2) {
        stream->waits.count -= stream->waits_seen;
        memmove(stream->waits.items, stream->waits.items + stream->waits_seen,
                stream->waits.count * sizeof(sim_wait));
        stream->waits_seen = 0;
    }
}

static void observe(const sim_clock *clock)
{
    for (size_t i = 0; i < clock->count; i++)
        see(clock->items[i]);
}

devpool_status dp_sim_queue(sim_stream *stream, sim_work work)
{
    sim_work *copy = dp_sim_new(sizeof *copy);
    if (!copy) {
        free(work.after.items);
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    }
    *copy = work;
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued = copy->position = ++last_position;
    stream->depth++;
    if (work.kind == SIM_SPIN || work.kind == SIM_STALL)
        stream->spun += work.pattern;
    if (!stream->busy) {
        stream->busy = true;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
    for (size_t i = 0; i < work.after.count; i++)
        SIM_PUSH(&stream->waits, (sim_wait){stream->queued, work.after.items[i]});
    dp_sim_note_uses(stream, copy);
    if (stream->depth > QUEUE_DEPTH)
        run_until((sim_mark){stream, stream->first->position}, true);
    return DEVPOOL_OK;
}

devpool_status dp_sim_queue_wait(sim_stream *stream, const sim_clock *clock)
{
    sim_work work = {.kind = SIM_WAIT};
    for (size_t i = 0; i < clock->count; i++)
        if (!dp_sim_seen(clock->items[i]))
            SIM_PUSH(&work.after, clock->items[i]);
    return dp_sim_queue(stream, work);
}

bool dp_sim_poll(const sim_clock *clock, bool may_run)
{
    if (may_run && dp_sim_random() % 4 == 0)
        run_clock(clock, false);
    for (size_t i = 0; i < clock->count; i++)
        if (clock->items[i].stream->run < clock->items[i].position)
            return false;
    observe(clock);
    return true;
}

void dp_sim_finish(const sim_clock *clock)
{
    if (!dp_sim_poll(clock, false))
        dp_sim_gpus[dp_sim_gpu].gauges.host_waits++;
    run_clock(clock, true);
    observe(clock);
}
