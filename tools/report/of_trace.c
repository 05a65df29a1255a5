/* A trace's report. A trace holds only the calls, so it is replayed on a simulated card, through an
 * allocator that watches the pool. */
#include "cli/message.h"
#include "pool/pool.h"
#include "replay/search.h"
#include "replay/summary.h"
#include "report/model.h"
#include "run/environment.h"
#include "snapshot/owners.h"
#include "trace/index.h"
#include <inttypes.h>
#include <stdlib.h>

typedef struct slot {
    uintptr_t address; /* 0 unless it is live */
    uint64_t size;
    unsigned stream;
} slot;

/* The allocator's calls carry no state of the caller's. */
static struct {
    const trace *trace;
    json_t *section;
    slot *slots;
    size_t done, step, mark;
    bool mapped, refused;
    struct dp_sample points[MODEL_MAX_POINTS];
} watch;

/* A trace knows nothing more of an owner than the stream and the size. */
static json_t *owner_of(json_t *owners, const slot *block)
{
    char name[96], stream[24] = "the default stream";
    size_t from = (size_t)1 << dp_log2(block->size);
    if (block->stream != TRACE_LEGACY_STREAM)
        snprintf(stream, sizeof stream, "stream %u", block->stream);
    snprintf(name, sizeof name, "Blocks of %s up to %s, on %s", dp_size_format(from).text,
             dp_size_format(2 * from).text, stream);
    if (!json_object_get(owners, name))
        json_put(owners, name, json_pack("{ss}", "tag", name));
    json_t *owner = json_object_get(owners, name);
    json_put(owner, "live_bytes", json_count(count_at(owner, "live_bytes") + block->size));
    json_put(owner, "live_blocks", json_count(count_at(owner, "live_blocks") + 1));
    return owner;
}

static void draw_map(devpool_pool *pool, const char *title)
{
    dp_view view = {0};
    json_t *owners = json_object();
    size_t count = 0;
    dp_subject *subject = dp_pool_subject(pool);
    subject->measure(subject, DP_DETAIL_STRETCHES, &view);
    model_range *ranges = resize_or_exit(NULL, view.stretch_count, sizeof *ranges);
    key_index slot_at = {0};
    for (size_t i = 1; i < watch.trace->slot_count; i++)
        if (watch.slots[i].address)
            index_add(&slot_at, watch.slots[i].address, (uint32_t)i);
    for (; count < view.stretch_count; count++) {
        const dp_stretch *s = &view.stretches[count];
        uint32_t live = index_find(&slot_at, s->start);
        ranges[count] =
            (model_range){.address = s->start,
                          .size = s->size,
                          .owner = live ? owner_of(owners, &watch.slots[live]) : NULL,
                          .kind = s->kind == DP_STRETCH_FREE ? MODEL_FREE : MODEL_PENDING};
    }
    json_t *ranked = owners_rank(owners);
    model_map(watch.section, title, ranges, count, ranked);
    json_decref(ranked);
    json_decref(owners);
    index_destroy(&slot_at);
    free(ranges);
    free(view.stretches);
    watch.mapped = true;
    watch.mark = watch.done / watch.step;
}

static bool job_ran_out(void)
{
    return watch.trace->refusal.ended_job && watch.trace->refusal.at;
}

static void note_event(devpool_pool *pool, const void *block)
{
    const trace_event *event = &watch.trace->events[watch.done];
    struct dp_sample *point = &watch.points[watch.done / watch.step];
    watch.slots[event->slot] = (slot){(uintptr_t)block, event->size, event->stream};
    devpool_pool_stats now = {.struct_size = offsetof(devpool_pool_stats, free_bytes)};
    devpool_pool_get_stats(pool, &now);
    point->live_bytes = dp_max(point->live_bytes, now.live_bytes);
    point->reserved_bytes = dp_max(point->reserved_bytes, now.reserved_bytes);
    if (job_ran_out() && watch.done + 1 == watch.trace->refusal.at)
        draw_map(pool, "Addresses when the job ran out");
    else if (!job_ran_out() && !watch.mapped && now.live_bytes == watch.trace->peak_live_bytes)
        draw_map(pool, "Addresses at the peak");
    watch.done++;
}

static devpool_status watched_alloc(devpool_pool *pool, size_t size, devpool_stream stream,
                                    void **ptr)
{
    devpool_status status = devpool_pool_alloc(pool, size, stream, ptr);
    watch.refused = status != DEVPOOL_OK;
    if (watch.refused)
        draw_map(pool, "Addresses when memory ran out");
    else
        note_event(pool, *ptr);
    return status;
}

/* The replay goes on to free what the trace leaves live. */
static devpool_status watched_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    DP_TRY(devpool_pool_free(pool, ptr, stream));
    if (!watch.refused && watch.done < watch.trace->event_count)
        note_event(pool, NULL);
    return DEVPOOL_OK;
}

static void show_progress(const replay_options *options, size_t pass, size_t events_done)
{
    (void)pass;
    progress("replaying: %zu%%", 100 * events_done / options->trace->event_count);
}

/* This replay is nobody's job: no group limits it, and it leaves no files. Its card is large
 * enough. */
static void choose_options(const trace *t, const dp_size *limit)
{
    static const char *const unwanted[] = {"DEVPOOL_TRACE", "DEVPOOL_SNAPSHOT",
                                           "DEVPOOL_CONTEXT_CHARGE", "DEVPOOL_OVERFLOW",
                                           "DEVPOOL_SWAP"};
    leave_groups();
    for (size_t i = 0; i < sizeof unwanted / sizeof *unwanted; i++)
        setenv(unwanted[i], "", 1);
    setenv("DEVPOOL_PUBLISH", "off", 1);
    setenv("DEVPOOL_WAIT", "0", 1);
    replay_size_simulated_gpus(
        t, limit && (limit->bytes || limit->percent > 0) ? limit : &(dp_size){.bytes = SIZE_MAX});
}

static void describe_refusal(json_t *model, const trace *t)
{
    const trace_refusal *r = &t->refusal;
    if (!r->size)
        return;
    model_note(model, "%s %s after event %zu, with %s live.",
               r->ended_job ? "The recorded job ran out of memory: it was refused"
                            : "The recorded job went on after it was last refused:",
               dp_size_format(r->size).text, r->at, dp_size_format(r->live_bytes).text);
    if (r->at <= watch.done)
        json_put(json_object_get(watch.section, "chart"), "refusal",
                 json_pack("{sososo}", "point", json_count(dp_excess(r->at, 1) / watch.step),
                           "live_bytes", json_count(r->live_bytes), "requested_bytes",
                           json_count(r->size)));
}

static void describe(json_t *model, const trace *t, const replay_result *result)
{
    const devpool_pool_stats *stats = &result->stats;
    json_t *section = watch.section, *points = json_array();
    for (size_t i = 0; i * watch.step < watch.done; i++)
        json_array_append_new(points, json_pack("[ooo]", json_count(watch.points[i].live_bytes),
                                                json_count(watch.points[i].reserved_bytes),
                                                json_count(stats->limit_bytes)));
    model_chart(section, points, (double)watch.step, "events", watch.mark,
                watch.refused || job_ran_out() ? "out of memory" : "peak");
    describe_refusal(model, t);
    model_size_fact(section, "Peak live", t->peak_live_bytes);
    model_size_fact(section, "Peak reserved", stats->peak_reserved_bytes);
    model_fact(section, "Limit", "%s",
               stats->limit_bytes ? dp_size_format(stats->limit_bytes).text : "none");
    model_fact(section, "Events", "%zu", t->event_count);
    model_fact(section, "Hit rate", "%.1f%%", 100 * stats->hit_rate);
    model_fact(section, "Page moves", "%" PRIu64, stats->page_moves);
    model_note(model,
               "Live bytes are the trace's. Reserved bytes and addresses are simulated: they "
               "come from replaying it through devpool.");
    if (t->truncated_at)
        model_note(model, "The trace is cut short at line %" PRIu64 ".", t->truncated_at);
    if (t->failed_allocations)
        model_note(model, "Allocations that failed in the recorded run: %zu.",
                   t->failed_allocations);
    if (watch.refused) {
        model_note(model, "The replay did not finish: %s", result->error);
        message("warning: the trace does not fit; the page shows it up to there");
    }
}

static devpool_status replay(json_t *model, const trace *t, const dp_size *limit)
{
    allocator watched = linked_allocator;
    watched.pool_alloc = watched_alloc;
    watched.pool_free = watched_free;
    replay_options options = {.trace = t,
                              .allocator = &watched,
                              .passes = 1,
                              .sets_limit = limit,
                              .on_progress = show_progress};
    replay_result result;
    choose_options(t, limit);
    DP_TRY(dp_device_get("sim:0", &options.device));
    options.limit_bytes = limit ? dp_size_resolve(*limit, options.device->info.total_bytes) : 0;

    watch.trace = t;
    watch.section = model_section(model, "Replay on a simulated card");
    watch.step = (t->event_count + MODEL_MAX_POINTS - 1) / MODEL_MAX_POINTS;
    if (!(watch.slots = calloc(t->slot_count, sizeof *watch.slots)))
        return dp_fail_metadata();
    replay_run(&options, &result);
    free(watch.slots);
    if (result.status != DEVPOOL_OK &&
        !(watch.refused && result.status == DEVPOOL_ERROR_OUT_OF_MEMORY))
        return result.status;
    describe(model, t, &result);
    return DEVPOOL_OK;
}

devpool_status model_of_trace(json_t *model, const char *path, const dp_size *limit)
{
    trace loaded;
    DP_TRY(replay_load(path, &loaded));
    devpool_status status = replay(model, &loaded, limit);
    trace_destroy(&loaded);
    return status;
}
