#include "observe/events.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/holders.h"
#include "observe/peaks.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SLOT 2048
/* A process has this many refusals logged apart, and one more for each hour that it has run.
 * Further ones replace its latest, so a search for a batch size leaves the others' events in the
 * log. */
#define OWN_EVENTS 8
#define HOUR_MS 3600000

#define COPY(field, text) snprintf(field, sizeof(field), "%.*s", (int)sizeof(field) - 1, text)

_Static_assert(sizeof(dp_event) + DP_RECORD_OVERHEAD <= SLOT, "an event fits in its slot");

/* Record locks do not keep a process's own threads apart. */
DP_FORK_SAFE_MUTEX(log_lock, DP_LAYER_OBSERVE);
static struct {
    uint64_t events, number, time_ms;
} latest;

/* The number of a ring's newest event. It only saves a writer the walk there. */
static off_t place_of_hint(dp_event_kind kind)
{
    return 64 + 64 * (off_t)kind;
}

/* Refusals and exits take turns in the slots. The swaps lie after them, where versions that know no
 * swaps never look, so all versions share one log. */
static off_t place_of(dp_event_kind kind, uint64_t number)
{
    off_t in_ring = (off_t)(number % DP_EVENTS_OF_A_KIND);
    if (kind == DP_EVENT_SWAP)
        return (1 + 2 * DP_EVENTS_OF_A_KIND + in_ring) * SLOT;
    return (1 + 2 * in_ring + kind) * SLOT;
}

static bool read_event(const dp_shared_file *log, off_t at, dp_event *event)
{
    return dp_record_read_exactly(log, at, event, sizeof *event);
}

static devpool_status mend_header(const dp_shared_file *log, void *arg)
{
    (void)arg;
    if (dp_shared_file_version(log) != DP_SHARED_FILE_VERSION)
        dp_shared_file_write_header(log);
    return DEVPOOL_OK;
}

/* `owners_file` is any file of the log's owner, or NULL for this process's. Keeps the last error.
 */
static bool open_log(const char *owners_file, dp_shared_file *log)
{
    char name[DP_SHARED_FILE_NAME_MAX];
    DP_KEEP_LAST_ERROR();
    dp_shared_file_name_log(name, owners_file);
    return dp_shared_file_join(name, mend_header, NULL, log) == DEVPOOL_OK;
}

static void append(const dp_shared_file *log, dp_event_kind kind, dp_event *event)
{
    uint64_t number = 0;
    dp_event there;
    dp_record_read_exactly(log, place_of_hint(kind), &number, sizeof number);
    for (int tries = 0; tries <= 2 * DP_EVENTS_OF_A_KIND; tries++) {
        off_t at = place_of(kind, ++number);
        if (!dp_shared_file_lock(log, at, 1))
            continue;
        bool is_newer = read_event(log, at, &there) && there.number >= number;
        event->number = number = is_newer ? there.number : number;
        if (!is_newer && dp_record_write(log, at, event, sizeof *event))
            dp_record_write(log, place_of_hint(kind), &number, sizeof number);
        dp_shared_file_unlock_as(log, DP_LOCK_OF_PROCESS, at, 1);
        if (!is_newer)
            return;
    }
}

/* False if the process's latest refusal has left the log. */
static bool replace_latest(const dp_shared_file *log, dp_event *event)
{
    dp_event there;
    off_t at = place_of(DP_EVENT_OUT_OF_MEMORY, latest.number);
    if (!dp_shared_file_lock(log, at, 1) || !read_event(log, at, &there) ||
        there.number != latest.number || there.time_ms != latest.time_ms)
        return false;
    event->number = latest.number;
    event->refusal.refusals += there.refusal.refusals;
    return dp_record_write(log, at, event, sizeof *event);
}

static void describe_device(dp_event *event, const dp_counter *counter)
{
    COPY(event->device, counter->name);
    COPY(event->uuid, counter->device ? dp_uuid_of(counter->device).text : "");
}

static void describe_refusal(dp_event *event, const dp_counter *counter, const dp_counter *refuser)
{
    dp_holders others = dp_holders_beside(counter, refuser);
    describe_device(event, counter);
    COPY(event->refusal.error, devpool_last_error());
    event->refusal.held_bytes = dp_counter_read(counter).held;
    for (size_t i = 0; i < DP_MOST_HOLDERS && others.largest[i].bytes; i++) {
        struct dp_event_holder *holder = &event->refusal.others[i];
        holder->bytes = others.largest[i].bytes;
        holder->pid = (uint64_t)others.largest[i].pid;
        COPY(holder->name, dp_process_name(others.largest[i].pid).text);
    }
    if (!refuser)
        return;
    dp_counter limit = dp_counter_read(refuser);
    event->refusal.limit_bytes = limit.limit;
    event->refusal.limit_held_bytes = limit.held;
    COPY(event->refusal.limit_scope, limit.name);
    COPY(event->refusal.limit_source, limit.origin ? limit.origin : "");
    COPY(event->refusal.limit_group, limit.group ? limit.group : "");
}

void dp_events_log_refusal(const dp_counter *counter, size_t asked, const dp_counter *refuser)
{
    dp_shared_file log;
    if (!dp_option_get(DP_OPTION_PUBLISH)->number)
        return;
    dp_event event = {.time_ms = dp_wall_clock_ms(),
                      .process = dp_own_identity(),
                      .refusal = {.requested_bytes = asked, .refusals = 1}};
    describe_refusal(&event, counter, refuser);
    uint64_t hours = dp_excess(event.time_ms, event.process.started_ms) / HOUR_MS;
    DP_LOCK_UNTIL_END(&log_lock);
    if (open_log(NULL, &log)) {
        dp_futex_signal(&log);
        if (latest.events < OWN_EVENTS + hours || !replace_latest(&log, &event)) {
            append(&log, DP_EVENT_OUT_OF_MEMORY, &event);
            latest.events = dp_min(latest.events + 1, OWN_EVENTS + hours);
        }
        latest.number = event.number;
        latest.time_ms = event.time_ms;
        dp_shared_file_close(&log);
    }
}

void dp_events_log_swap(const dp_counter *counter, bool is_in, size_t bytes, uint64_t microseconds,
                        uint64_t waited_microseconds, pid_t other)
{
    dp_shared_file log;
    if (!dp_option_get(DP_OPTION_PUBLISH)->number)
        return;
    dp_event event = {.time_ms = dp_wall_clock_ms(), .process = dp_own_identity()};
    describe_device(&event, counter);
    event.swap.is_in = is_in;
    event.swap.bytes = bytes;
    event.swap.microseconds = microseconds;
    event.swap.waited_microseconds = waited_microseconds;
    event.swap.other_pid = (uint64_t)other;
    COPY(event.swap.other_name, other ? dp_process_name(other).text : "");
    DP_LOCK_UNTIL_END(&log_lock);
    if (open_log(NULL, &log)) {
        append(&log, DP_EVENT_SWAP, &event);
        dp_shared_file_close(&log);
    }
}

/* What a process's exit events are made from. Only the devices that it used are written. */
typedef struct peaks {
    uint64_t time_ms;
    dp_identity process;
    struct peak {
        char device[32], uuid[48];
        uint64_t bytes;
    } devices[DP_MOST_PEAKS];
} peaks;

/* Gives the size of the part that is filled. */
static size_t gather_peaks(peaks *all)
{
    struct peak *next = all->devices;
    const dp_device *device;
    all->time_ms = dp_wall_clock_ms();
    all->process = dp_own_identity();
    for (size_t i = 0, bytes; (device = dp_peak_at(i, &bytes)); i++) {
        *next = (struct peak){.bytes = bytes};
        COPY(next->device, device->name);
        COPY(next->uuid, dp_uuid_of(device).text);
        next += bytes > 0;
    }
    return (size_t)((char *)next - (char *)all);
}

static void log_peaks(const char *dead_file, const peaks *all, size_t size)
{
    dp_shared_file log;
    size_t count = dp_excess(size, offsetof(peaks, devices)) / sizeof *all->devices;
    DP_LOCK_UNTIL_END(&log_lock);
    if (count && open_log(dead_file, &log)) {
        for (const struct peak *peak = all->devices; peak < all->devices + count; peak++) {
            dp_event event = {.time_ms = all->time_ms, .process = all->process};
            event.exit.peak_reserved_bytes = peak->bytes;
            event.exit.abrupt = dead_file != NULL;
            COPY(event.device, peak->device);
            COPY(event.uuid, peak->uuid);
            append(&log, DP_EVENT_EXIT, &event);
        }
        dp_shared_file_close(&log);
    }
}

void dp_events_keep_peaks(const dp_shared_file *file, off_t at)
{
    static peaks all;
    dp_record_write(file, at, &all, gather_peaks(&all));
}

void dp_events_log_peaks_of_dead(const dp_shared_file *file, const char *name, off_t at)
{
    size_t size;
    peaks *all = dp_record_read(file, at, sizeof *all, &size);
    if (all)
        log_peaks(name, all, size);
    free(all);
}

void dp_events_log_peaks(void)
{
    static peaks all;
    if (dp_option_get(DP_OPTION_PUBLISH)->number)
        log_peaks(NULL, &all, gather_peaks(&all));
}

void dp_events_visit(const dp_shared_file *log,
                     void (*visit)(dp_event_kind kind, const dp_event *event, void *arg), void *arg)
{
    dp_event event;
    for (dp_event_kind kind = 0; kind < DP_EVENT_KINDS; kind++)
        for (uint64_t number = 0; number < DP_EVENTS_OF_A_KIND; number++)
            if (read_event(log, place_of(kind, number), &event))
                visit(kind, &event, arg);
}

static void forget_parents_events(void)
{
    latest.events = 0;
}

__attribute__((constructor(DP_LAYER_OBSERVE))) static void hook_in(void)
{
    pthread_atfork(NULL, NULL, forget_parents_events);
    dp_counter_on_refusal(dp_events_log_refusal);
}
