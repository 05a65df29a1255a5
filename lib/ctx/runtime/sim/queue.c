/* Queued work and its order. Work runs only when something forces it, or by seeded chance when an
 * event is queried. */
#include "ctx/runtime/sim/sim.h"
#include <stdlib.h>

/* A real launch queue is about this deep; past it, the host waits. */
#define QUEUE_DEPTH 1024

static sim_stream *newest, *busy_streams;

static bool seen(sim_mark mark)
{
    return mark.position <= mark.stream->seen;
}

void dp_sim_clock_add(sim_clock *clock, sim_mark mark)
{
    for (size_t i = 0; i < clock->count;) {
        sim_mark *other = &clock->items[i];
        if (other->stream == mark.stream) {
            other->position = dp_max(other->position, mark.position);
            return;
        }
        if (seen(*other))
            *other = clock->items[--clock->count];
        else
            i++;
    }
    if (!seen(mark))
        SIM_PUSH(clock, mark);
}

static void clock_join(sim_clock *clock, const sim_clock *other)
{
    for (size_t i = 0; i < other->count; i++)
        dp_sim_clock_add(clock, other->items[i]);
}

void dp_sim_clock_take(sim_clock *clock, sim_stream *stream)
{
    clock_join(clock, &stream->clock);
    dp_sim_clock_add(clock, (sim_mark){stream, stream->queued});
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
            dp_sim_clock_take(clock, stream);
        slot = &stream->next_busy;
    }
}

bool dp_sim_clock_pending(const sim_clock *clock)
{
    for (size_t i = 0; i < clock->count; i++)
        if (!seen(clock->items[i]))
            return true;
    return false;
}

bool dp_sim_ordered_after(const sim_stream *stream, sim_mark mark)
{
    if (mark.stream == stream || seen(mark))
        return true;
    for (size_t i = 0; i < stream->clock.count; i++)
        if (stream->clock.items[i].stream == mark.stream)
            return stream->clock.items[i].position >= mark.position;
    return false;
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
        stream->run++;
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

static void observe(const sim_clock *clock)
{
    for (size_t i = 0; i < clock->count; i++) {
        sim_mark mark = clock->items[i];
        mark.stream->seen = dp_max(mark.stream->seen, mark.position);
    }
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
    stream->queued++;
    if (work.kind == SIM_SPIN || work.kind == SIM_STALL)
        stream->spun += work.pattern;
    if (!stream->busy) {
        stream->busy = true;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
    dp_sim_note_uses(stream, copy);
    if (stream->queued - stream->run > QUEUE_DEPTH)
        run_until((sim_mark){stream, stream->run + 1}, true);
    return DEVPOOL_OK;
}

devpool_status dp_sim_queue_wait(sim_stream *stream, const sim_clock *clock)
{
    sim_work work = {.kind = SIM_WAIT};
    clock_join(&work.after, clock);
    clock_join(&stream->clock, clock);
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
