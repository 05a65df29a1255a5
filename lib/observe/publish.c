#include "observe/publish.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/groups.h"
#include "limit/limit.h"
#include "observe/describe.h"
#include "observe/events.h"
#include "observe/orders.h"
#include "observe/peaks.h"
#include "observe/snapshot.h"
#include "observe/trace.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PERIOD_MS 1000
/* While the pools are idle, the thread looks at them less often, and publishes only if asked to or
 * to show that the process is still there. */
#define IDLE_PERIOD_MS 4000
#define SIGN_OF_LIFE_US 30000000
/* A young process is looked at sooner, in case it is soon stopped or killed. */
#define FIRST_PERIOD_MS 50
#define RECORDING_PERIOD_MS 100
/* However often it is read, the thread rests this many times as long as it worked, and a pool's
 * free ranges are left alone for this many times as long as their walk held it up. */
#define REST_FACTOR 50
#define WALK_FACTOR 500
#define LONGEST_REST_US 200000
#define PATIENCE_US 1000000

typedef struct answer {
    uint64_t id;
    devpool_status status;
    size_t released;
    char error[DP_MESSAGE_MAX];
} answer;

/* Guards the file's making and closing. It is never held while a pool is looked at. */
DP_FORK_SAFE_MUTEX(file_lock, DP_LAYER_OBSERVE + 1);
static dp_shared_file file;
static char name[DP_SHARED_FILE_NAME_MAX];
static bool exited;
static atomic_bool started, serving;
/* Count the calls of dp_publish_now, and those that the thread has served. */
static _Atomic uint32_t asked, served;

static devpool_status take_seat(const dp_shared_file *opened, void *arg)
{
    (void)arg;
    return dp_shared_file_lock(opened, 0, 1) ? DEVPOOL_OK : DEVPOOL_ERROR_BUSY;
}

/* Gives the file, made again if it has been removed or closed, and mended if it is damaged. */
static dp_shared_file keep_file(void)
{
    static bool complained;
    DP_LOCK_UNTIL_END(&file_lock);
    if (dp_shared_file_check(&file) != DP_SHARED_FILE_GOOD) {
        dp_shared_file_close(&file);
        if (!exited && dp_option_get(DP_OPTION_PUBLISH)->number &&
            dp_shared_file_join(name, take_seat, NULL, &file) != DEVPOOL_OK && !complained) {
            complained = true;
            dp_log(dp_option_get(DP_OPTION_DIR)->source ? DEVPOOL_LOG_WARNING : DEVPOOL_LOG_INFO,
                   "statistics are not published: %s", devpool_last_error());
        }
    } else if (take_seat(&file, NULL) == DEVPOOL_OK &&
               dp_shared_file_version(&file) != DP_SHARED_FILE_VERSION) {
        dp_shared_file_write_header(&file);
    }
    return file;
}

typedef struct page {
    dp_json json;
    dp_tag_usage *tags;
    char *text;
    size_t length;
} page;

static void take_free_ranges(devpool_pool_stats *stats, const devpool_pool_stats *walked)
{
    size_t most = dp_excess(stats->reserved_bytes + stats->asleep_bytes + stats->host_bytes,
                            stats->live_bytes);
    stats->free_bytes = dp_min(walked->free_bytes, most);
    stats->largest_free_bytes = dp_min(walked->largest_free_bytes, most);
    stats->stranded_bytes = dp_min(walked->stranded_bytes, most);
    memcpy(stats->bucket_free_ranges, walked->bucket_free_ranges, sizeof stats->bucket_free_ranges);
}

static void print_pool(dp_subject *subject, void *arg)
{
    page *p = arg;
    dp_view view = {.tags = p->tags};
    uint64_t began = dp_now_us();
    bool walks = began >= subject->next_walk_us;
    subject->measure(subject, walks ? DP_DETAIL_FREE_RANGES : DP_DETAIL_COUNTS, &view);
    if (walks) {
        subject->walked = view.stats;
        subject->next_walk_us = began + (dp_now_us() - began) * WALK_FACTOR;
    } else {
        take_free_ranges(&view.stats, &subject->walked);
    }
    dp_peaks_note(subject, view.stats.peak_reserved_bytes);
    dp_history_add(&subject->history, &view.stats);
    dp_json_open(&p->json, NULL, '{');
    dp_describe_pool(&p->json, subject, &view);
    dp_json_close(&p->json, '}');
}

/* Closes the page, and writes it as a record if `status` allows. */
static devpool_status post(page *p, devpool_status status, const dp_shared_file *to, off_t at,
                           size_t most)
{
    bool whole = !ferror(p->json.out);
    if ((fclose(p->json.out) || !whole) && status == DEVPOOL_OK)
        status = dp_fail_metadata();
    if (status == DEVPOOL_OK &&
        (p->length > most || dp_shared_file_check(to) == DP_SHARED_FILE_LOST ||
         !dp_record_write(to, at, p->text, p->length)))
        status = dp_fail(DEVPOOL_ERROR_SYSTEM, "%s of data do not fit in DEVPOOL_DIR",
                         dp_size_format(p->length).text);
    free(p->text);
    return status;
}

static off_t place_of_peaks(size_t stats_size)
{
    return DP_STATS_AT + DP_RECORD_OVERHEAD + (off_t)stats_size;
}

static void log_if_killed(const dp_shared_file *litter, const char *its_name)
{
    size_t size;
    char *stats = dp_shared_file_rest(its_name, DP_PROCESS_KIND)
                      ? dp_record_read(litter, DP_STATS_AT, DP_STATS_MAX, &size)
                      : NULL;
    if (stats)
        dp_events_log_peaks_of_dead(litter, its_name, place_of_peaks(size));
    free(stats);
}

static void publish(const dp_shared_file *to, uint32_t heard, const answer *last)
{
    static dp_tag_usage tags[DP_MAX_TAGS];
    page p = {.tags = tags};
    if (!(p.json.out = open_memstream(&p.text, &p.length)))
        return;
    dp_json_open(&p.json, NULL, '{');
    dp_json_number(&p.json, "heard", heard);
    dp_json_open(&p.json, "answer", '{');
    dp_json_number(&p.json, "id", last->id);
    dp_json_number(&p.json, "status", last->status);
    dp_json_number(&p.json, "released_bytes", last->released);
    dp_json_text(&p.json, "error", last->error);
    dp_json_close(&p.json, '}');
    dp_describe_process(&p.json);
    dp_identity self = dp_own_identity(); /* snapshots, which people pass on, leave these out */
    dp_json_text(&p.json, "command", self.command);
    dp_json_text(&p.json, "hostname", self.hostname);
    dp_json_open(&p.json, "pools", '[');
    dp_subjects_visit(print_pool, &p);
    dp_json_close(&p.json, ']');
    dp_describe_limits(&p.json);
    dp_json_close(&p.json, '}');
    if (post(&p, DEVPOOL_OK, to, DP_STATS_AT, DP_STATS_MAX) == DEVPOOL_OK)
        dp_events_keep_peaks(to, place_of_peaks(p.length));
}

/* The snapshot goes into the shared file, so the process writes nowhere on another's behalf. */
static devpool_status hand_over_snapshot(const dp_shared_file *to)
{
    page p = {0};
    if (!(p.json.out = open_memstream(&p.text, &p.length)))
        return dp_fail_metadata();
    return post(&p, dp_snapshot_print(p.json.out), to, DP_SNAPSHOT_AT, INT32_MAX);
}

static void obey(const dp_shared_file *from, answer *last)
{
    dp_order order;
    if (!dp_record_read_exactly(from, DP_ORDER_AT, &order, sizeof order) || order.id == last->id)
        return;
    *last = (answer){.id = order.id};
    last->status = order.kind == DP_ORDER_SNAPSHOT ? hand_over_snapshot(from)
                                                   : dp_order_obey(&order, &last->released);
    if (last->status != DEVPOOL_OK)
        snprintf(last->error, sizeof last->error, "%s", devpool_last_error());
}

static bool is_recording(void)
{
    return dp_option_get(DP_OPTION_TRACE)->word || dp_option_get(DP_OPTION_SNAPSHOT)->word;
}

static void add_activity(dp_subject *subject, void *arg)
{
    dp_view view = {0};
    uint64_t *sign = arg;
    subject->measure(subject, DP_DETAIL_COUNTS, &view);
    const devpool_pool_stats *s = &view.stats;
    *sign = (*sign + s->allocations + s->failures) * 31 + s->live_bytes;
    *sign = (*sign * 31 + s->reserved_bytes) * 31 + s->limit_bytes + 1;
    *sign = (*sign * 31 + s->host_bytes) * 31 + s->host_copy_bytes;
}

/* Whether the file, its readers or the pools have done anything since this last said so.
 */
static bool has_news(const dp_shared_file *to, uint32_t heard, uint32_t ticket)
{
    static uint64_t last_sign, last_us;
    uint64_t sign = ((uint64_t)heard << 32 | ticket) * 31 + to->inode, now = dp_now_us();
    dp_subjects_visit(add_activity, &sign);
    if (sign == last_sign && now - last_us < SIGN_OF_LIFE_US)
        return false;
    last_sign = sign;
    last_us = now;
    return true;
}

static void *serve(void *arg)
{
    uint64_t born_us = dp_now_us();
    for (answer last = {0};;) {
        dp_shared_file now = keep_file();
        uint32_t heard = dp_futex_read(&now), ticket = asked;
        obey(&now, &last);
        uint64_t began = dp_now_us();
        bool publishes = is_recording() || has_news(&now, heard, ticket);
        if (publishes)
            publish(&now, heard, &last);
        uint64_t worked = dp_now_us() - began;
        if (atomic_exchange(&served, ticket) != ticket)
            dp_word_wake(&served);
        dp_traces_flush();
        if (publishes)
            dp_word_wait(&asked, ticket, dp_min(worked * REST_FACTOR, LONGEST_REST_US));
        long period = is_recording() ? RECORDING_PERIOD_MS : publishes ? PERIOD_MS : IDLE_PERIOD_MS;
        period = (long)dp_min((size_t)period, FIRST_PERIOD_MS + (began - born_us) / 1000);
        if (now.is_open && asked == ticket)
            dp_futex_wait(&now, heard, period);
        else
            dp_word_wait(&asked, ticket, (uint64_t)period * 1000);
    }
    return arg;
}

void dp_publish_start(void)
{
    char rest[48];
    if (atomic_load_explicit(&started, memory_order_relaxed) || atomic_exchange(&started, true))
        return;
    bool publishes = dp_option_get(DP_OPTION_PUBLISH)->number;
    DP_KEEP_LAST_ERROR();
    if (publishes || *dp_groups())
        dp_shared_files_sweep(dp_groups());
    snprintf(rest, sizeof rest, "%d.%08" PRIx32, (int)getpid(), (uint32_t)dp_random());
    dp_shared_file_name(name, DP_PROCESS_KIND, rest);
    keep_file();
    bool has_work = publishes || is_recording();
    serving = has_work && dp_thread_start("devpool-stats", serve, NULL);
    if (has_work && !serving)
        dp_log(DEVPOOL_LOG_INFO,
               "statistics are not published, since a thread cannot be started: %m");
}

/* The thread does the work, since the caller may be a signal handler that has interrupted a pool.
 */
void dp_publish_now(void)
{
    if (!serving || !dp_option_get(DP_OPTION_PUBLISH)->number)
        return;
    uint32_t ticket = ++asked;
    dp_word_wake(&asked);
    pthread_mutex_lock(&file_lock);
    if (dp_shared_file_check(&file) != DP_SHARED_FILE_LOST)
        dp_futex_signal(&file);
    pthread_mutex_unlock(&file_lock);
    uint64_t deadline = dp_now_us() + PATIENCE_US;
    for (uint32_t seen; (int32_t)((seen = served) - ticket) < 0 && dp_now_us() < deadline;)
        dp_word_wait(&served, seen, dp_excess(deadline, dp_now_us()));
}

/* A child that goes on to use the library publishes under a name of its own. */
static void leave_file_to_parent(void)
{
    dp_shared_file_close(&file);
    started = serving = false;
}

__attribute__((constructor(DP_LAYER_OBSERVE))) static void hook_in(void)
{
    file.fd = -1;
    pthread_atfork(NULL, NULL, leave_file_to_parent);
    dp_shared_file_on_removal(log_if_killed);
    dp_counter_on_start(dp_publish_start);
}

/* This runs after the program's exit handlers and destructors, so what they free is not a leak. */
__attribute__((destructor(DP_LAYER_OBSERVE))) static void finish(void)
{
    if (started) {
        dp_snapshot_at_exit();
        dp_publish_now();
        dp_events_log_peaks();
    }
    dp_traces_finish();
    DP_LOCK_UNTIL_END(&file_lock);
    exited = true;
    if (dp_shared_file_check(&file) == DP_SHARED_FILE_GOOD)
        dp_shared_file_remove(&file, name);
}
