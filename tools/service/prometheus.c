#include "service/prometheus.h"
#include "core/error.h"
#include "observe/identity.h"
#include "service/events.h"
#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

typedef enum level {
    PROCESS,
    SWAP,
    SWAP_STATE,
    SWAP_WAIT,
    POOL,
    BUCKET,
    TAG,
    REGION,
    SCOPE,
    GROUP,
    LOG,
    REFUSAL
} level;

/* A name that ends in "_total" is a counter's, and "_seconds_total" counts a key's milliseconds. */
typedef struct metric {
    level of;
    const char *name, *key, *help;
} metric;

static const metric metrics[] = {
    {PROCESS, "responsive", "responsive", "1 if the process answered; else its figures are old."},
    {PROCESS, "waiting", "waiting", "1 while a request waits for memory, under DEVPOOL_WAIT."},
    {SWAP_STATE, "swap_state", "state", "1 for the state that a process under --swap is in."},
    {SWAP_WAIT, "swap_waiting", "waits_for", "1 while it waits for the card, by cause."},
    {SWAP, "swap_exempt", "exempt", "1 if it never leaves the card for others."},
    {SWAP, "swap_movable_bytes", "movable_bytes", "On the card, and able to leave."},
    {SWAP, "swap_fixed_bytes", "fixed_bytes", "On the card, and unable to leave."},
    {SWAP, "swap_away_bytes", "away_bytes", "Swapped out to the host."},
    {SWAP, "swaps_out_total", "swaps_out", "Times that memory left the card."},
    {SWAP, "swaps_in_total", "swaps_in", "Times that it came back."},
    {SWAP, "swapped_out_bytes_total", "swapped_out_bytes", "The memory that left the card."},
    {SWAP, "swapped_in_bytes_total", "swapped_in_bytes", "The memory that came back."},
    {SWAP, "swap_seconds_total", "swap_ms", "Time spent moving memory."},
    {SWAP, "swap_wait_seconds_total", "wait_ms", "Time that its calls waited for the card."},
    {POOL, "live_bytes", "live_bytes", "The requested sizes of the live blocks, anywhere."},
    {POOL, "peak_live_bytes", "peak_live_bytes", "The most that was live."},
    {POOL, "reserved_bytes", "reserved_bytes", "Physical memory that the pool holds."},
    {POOL, "peak_reserved_bytes", "peak_reserved_bytes", "The most that the pool has held."},
    {POOL, "limit_bytes", "limit_bytes", "The tightest limit over the pool; 0 for none."},
    {POOL, "free_bytes", "free_bytes", "Cached in free ranges."},
    {POOL, "pending_bytes", "pending_bytes", "Freed, but waiting for streams or kept for graphs."},
    {POOL, "asleep_bytes", "asleep_bytes", "Pages of live blocks that sleep or are swapped out."},
    {POOL, "host_bytes", "host_bytes", "A card's pages in host memory: offloaded or overflowed."},
    {POOL, "host_copy_bytes", "host_copy_bytes", "Pinned for what sleeps, or for the next time."},
    {POOL, "overflow_bytes", "overflow_bytes", "Pages in host memory because the card was full."},
    {POOL, "peak_overflow_bytes", "peak_overflow_bytes", "The most that had overflowed."},
    {POOL, "live_blocks", "live_blocks", "Live blocks."},
    {POOL, "hit_ratio", "hit_rate", "The share of allocations that were hits."},
    {POOL, "fragmentation_ratio", "fragmentation",
     "The share of the reserved memory that is free but cannot be given back."},
    {POOL, "allocations_total", "allocations", "Allocations."},
    {POOL, "hits_total", "hits", "Allocations that neither grew the pool nor moved a page."},
    {POOL, "failures_total", "failures", "Allocations that were refused."},
    {POOL, "page_moves_total", "page_moves", "Pages mapped at a new address."},
    {POOL, "driver_calls_total", "driver_calls", "Calls that took, mapped or returned memory."},
    {BUCKET, "bucket_live_bytes", "live_bytes", "Live in blocks from this size up to twice that."},
    {BUCKET, "bucket_live_blocks", "live_blocks", "Live blocks from this size up to twice that."},
    {BUCKET, "bucket_allocations_total", "allocations",
     "Allocations from this size to twice that."},
    {TAG, "tag_live_bytes", "live_bytes", "Live under the tag."},
    {TAG, "tag_peak_live_bytes", "peak_live_bytes", "The most that was live under the tag."},
    {REGION, "region_live_bytes", "live_bytes", "Live in the region."},
    {REGION, "region_reserved_bytes", "reserved_bytes", "What the region holds on the card."},
    {REGION, "region_asleep_bytes", "asleep_bytes", "The region's pages that sleep."},
    {REGION, "region_host_bytes", "host_bytes", "The region's pages in host memory."},
    {SCOPE, "scope_held_bytes", "held_bytes", "All that counts against the scope's limit."},
    {SCOPE, "scope_limit_bytes", "limit_bytes", "The process's own limit; 0 for none."},
    {SCOPE, "context_bytes", "context_bytes", "Charged for the process's context on the card."},
    {SCOPE, "charged_bytes", "charged_bytes", "Charged for memory from outside the pools."},
    {SCOPE, "uploads_total", "uploads", "Buffers' copies from the host."},
    {SCOPE, "uploaded_bytes_total", "uploaded_bytes", "The size of those copies."},
    {SCOPE, "downloads_total", "downloads", "Buffers' copies to the host."},
    {SCOPE, "downloaded_bytes_total", "downloaded_bytes", "The size of those copies."},
    {SCOPE, "peer_copies_total", "peer_copies", "Buffers' copies from a device."},
    {SCOPE, "peer_bytes_total", "peer_bytes", "The size of those copies."},
    {SCOPE, "spills_total", "spills", "Buffers that gave up their device memory."},
    {SCOPE, "spilled_bytes_total", "spilled_bytes", "The memory that they gave up."},
    {GROUP, "group_held_bytes", "held_bytes", "What the group's members hold together."},
    {GROUP, "group_limit_bytes", "limit_bytes", "The group's limit; 0 for none."},
    {GROUP, "group_members", "members", "The group's members."},
    {LOG, "out_of_memory_total", "refusals", "Refusals for lack of memory, ended processes' too."},
    {REFUSAL, "last_out_of_memory_timestamp_seconds", "time_ms", "When the latest of those was."},
};

typedef struct writer {
    FILE *to;       /* for one sample's labels */
    json_t *series; /* the metric's values, by their labels */
    const metric *metric;
    const json_t *process, *pool;
    char separator;
} writer;

static void label(writer *w, const char *name, const json_t *object, const char *key)
{
    fprintf(w->to, "%c%s=\"", w->separator, name);
    w->separator = ',';
    if (json_is_integer(json_object_get(object, key)))
        fprintf(w->to, "%" PRIu64, count_at(object, key));
    for (const unsigned char *c = (const unsigned char *)text_at(object, key); *c; c++) {
        bool is_c1 = c[0] == 0xc2 && c[1] < 0xa0;
        c += is_c1;
        /* The format has no escape for control characters. */
        if (*c == '\\' || *c == '"' || *c == '\n')
            fprintf(w->to, "\\%c", *c == '\n' ? 'n' : *c);
        else if (*c < 0x20 || *c == 0x7f || is_c1)
            fprintf(w->to, "\\\\x%02x", *c);
        else
            fputc(*c, w->to);
    }
    fputc('"', w->to);
}

static void print_labels(writer *w, const json_t *item)
{
    level of = w->metric->of;
    w->separator = '{';
    if (of == LOG || of == REFUSAL) {
        label(w, "owner", item, "owner");
        label(w, "user", item, "user");
        if (of == REFUSAL)
            label(w, "device", item, "device");
        return;
    }
    if (of == GROUP) {
        label(w, "group", item, "name");
        label(w, "owner", item, "owner");
        label(w, "scope", item, "scope");
        label(w, "uuid", strchr(text_at(item, "scope"), '-') ? item : NULL, "scope");
        return;
    }
    static const char *const of_process[] = {"pid", "id", "name", "user", "group", "slurm_job"};
    for (size_t i = 0; i < sizeof of_process / sizeof *of_process; i++)
        label(w, of_process[i], w->process, of_process[i]);
    if (of == SCOPE) {
        label(w, "scope", item, "scope");
        label(w, "uuid", item, "uuid");
    } else if (of == SWAP_STATE) {
        label(w, "state", item, "state");
    } else if (of == SWAP_WAIT) {
        label(w, "cause", item, "waits_for");
    } else if (of != PROCESS && of != SWAP) {
        label(w, "pool", w->pool, "pool");
        label(w, "device", w->pool, "device");
        label(w, "uuid", w->pool, "uuid");
    }
    if (of == BUCKET)
        label(w, "from_bytes", item, "from_bytes");
    if (of == TAG)
        label(w, "tag", item, "tag");
    if (of == REGION)
        label(w, "region", item, "name");
}

/* Prometheus refuses a file that has a series twice, and tags or regions that differ only in bytes
 * that are not UTF-8 have one label. So they are added up. Of other values, the last is kept. */
static void add_sample(writer *w, level of, const json_t *item)
{
    const metric *m = w->metric;
    json_t *value = json_object_get(item, m->key);
    char *labels;
    size_t length;
    if (m->of != of || !value || !(w->to = open_memstream(&labels, &length)))
        return;
    print_labels(w, item);
    if (fclose(w->to) != 0)
        return;
    if (of == TAG || of == REGION)
        value = json_count(count_at(w->series, labels) + count_at(item, m->key));
    else if (of == REFUSAL)
        value = json_count(count_at(item, m->key) / 1000);
    else if (of == SWAP_STATE || of == SWAP_WAIT)
        value = json_true();
    else
        json_incref(value);
    json_put(w->series, labels, value);
    free(labels);
}

static void print_series(const metric *m, json_t *series, FILE *to)
{
    const char *labels;
    json_t *value;
    if (json_object_size(series))
        fprintf(to, "# HELP devpool_%s %s\n# TYPE devpool_%s %s\n", m->name, m->help, m->name,
                strstr(m->name, "_total") ? "counter" : "gauge");
    json_object_foreach (series, labels, value) {
        fprintf(to, "devpool_%s%s", m->name, labels);
        if (strstr(m->name, "_seconds_total"))
            fprintf(to, "} %.3f\n", (double)count_at(series, labels) / 1000);
        else if (json_is_real(value))
            fprintf(to, "} %.6g\n", json_real_value(value));
        else
            fprintf(to, "} %" PRIu64 "\n", json_is_true(value) ? 1 : count_at(series, labels));
    }
}

static void add_process(writer *w, const json_t *process)
{
    w->process = process;
    add_sample(w, PROCESS, process);
    const json_t *swap = json_object_get(process, "swap");
    add_sample(w, SWAP, swap);
    add_sample(w, SWAP_STATE, swap);
    if (*text_at(swap, "waits_for"))
        add_sample(w, SWAP_WAIT, swap);
    EACH_AT (scope, process, "scopes")
        add_sample(w, SCOPE, scope);
    EACH_AT (pool, process, "pools") {
        w->pool = pool;
        add_sample(w, POOL, pool);
        EACH_AT (bucket, pool, "buckets")
            add_sample(w, BUCKET, bucket);
        EACH_AT (tag, pool, "tags")
            add_sample(w, TAG, tag);
        EACH_AT (region, pool, "regions")
            add_sample(w, REGION, region);
    }
}

static void print_gauge(const char *name, uint64_t value, const char *help, FILE *to)
{
    fprintf(to, "# HELP devpool_%s %s\n# TYPE devpool_%s gauge\ndevpool_%s %" PRIu64 "\n", name,
            help, name, name, value);
}

void prometheus_print(const json_t *report, FILE *to)
{
    json_t *logs = json_object();
    events_read(logs); /* the census has reported what could fail */
    print_gauge("processes", json_array_size(json_object_get(report, "processes")),
                "Processes that publish statistics.", to);
    print_gauge("export_timestamp_seconds", dp_wall_clock_ms() / 1000,
                "When these metrics were written.", to);
    for (size_t i = 0; i < sizeof metrics / sizeof *metrics; i++) {
        writer w = {.series = json_object(), .metric = &metrics[i]};
        EACH_AT (process, report, "processes")
            add_process(&w, process);
        EACH_AT (group, report, "groups")
            add_sample(&w, GROUP, group);
        EACH_AT (total, logs, "totals")
            add_sample(&w, LOG, total);
        EACH_AT (event, logs, "events")
            if (w.metric->of == REFUSAL && json_object_get(event, "refusals"))
                add_sample(&w, REFUSAL, event);
        print_series(w.metric, w.series, to);
        json_decref(w.series);
    }
    json_decref(logs);
}
