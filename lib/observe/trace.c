#include "observe/trace.h"

#include "core/error.h"
#include "core/lock.h"
#include "observe/output.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define HEADER "Thread,Time,Action,Pointer,Size,Stream\n"
/* Until the process exits, the file ends in this start of a row. So readers know after a crash that
 * the last calls are missing. */
#define UNFINISHED "0,"
#define MANY_ROWS 8192
#define ROW_MAX 128
#define DAY_US (86400 * (int64_t)1000000)

typedef struct row {
    int64_t time_us;
    uintptr_t address, stream;
    size_t size;
    pid_t thread;
    dp_action action;
} row;

typedef struct rows {
    row *items;
    size_t count, capacity;
} rows;

struct dp_trace {
    dp_trace *next;
    const dp_device *device;
    dp_spin lock; /* guards `queued` and `lost` */
    rows queued;
    bool lost;
    atomic_bool due;

    rows spare;
    int fd; /* -1 before the first row */
    ino_t inode;
    off_t end;
    int64_t zone_us;
    bool broken;
    char name[PATH_MAX];
};

/* Guards the list and the files. No pool's lock is taken under it. */
DP_FORK_SAFE_MUTEX(traces_lock, DP_LAYER_OBSERVE);
static dp_trace *traces;
static atomic_bool finished;
static _Thread_local pid_t thread_id;

dp_trace *dp_trace_of(const dp_device *device)
{
    if (!dp_option_get(DP_OPTION_TRACE)->word)
        return NULL;
    DP_LOCK_UNTIL_END(&traces_lock);
    dp_trace *trace = traces;
    while (trace && trace->device != device)
        trace = trace->next;
    if (!trace && (trace = calloc(1, sizeof *trace))) {
        trace->device = device;
        trace->fd = -1;
        trace->next = traces;
        traces = trace;
    }
    return trace;
}

static bool make_room(rows *r)
{
    size_t capacity = dp_max(2 * r->capacity, 256);
    row *items = reallocarray(r->items, capacity, sizeof *items);
    if (items)
        *r = (rows){items, r->count, capacity};
    return items;
}

void dp_trace_add(dp_trace *trace, dp_action action, uintptr_t address, size_t size,
                  devpool_stream stream)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (!thread_id)
        thread_id = (pid_t)syscall(SYS_gettid);
    row added = {.time_us = now.tv_sec * (int64_t)1000000 + now.tv_nsec / 1000,
                 .address = address,
                 .stream = stream == DEVPOOL_NO_STREAM ? 0 : (uintptr_t)stream,
                 .size = size,
                 .thread = thread_id,
                 .action = action};
    dp_spin_lock(&trace->lock);
    if (trace->queued.count < trace->queued.capacity || make_room(&trace->queued))
        trace->queued.items[trace->queued.count++] = added;
    else
        trace->lost = true;
    if (trace->queued.count >= MANY_ROWS || action == DP_ACTION_FAILURE || finished)
        trace->due = true;
    dp_spin_unlock(&trace->lock);
}

/* printf would take most of a traced call's time. */
DP_INLINE char *put(char *to, uint64_t number, unsigned base, int width, char after)
{
    char digits[20];
    int count = 0;
    for (; number || count < width; number /= base)
        digits[count++] = "0123456789abcdef"[number % base];
    while (count)
        *to++ = digits[--count];
    *to++ = after;
    return to;
}

static char *put_row(char *to, const row *r, int64_t zone_us)
{
    static const char *const actions[] = {"allocate,0x", "free,0x", "allocate failure,0x"};
    uint64_t time = (uint64_t)(r->time_us + zone_us + DAY_US) % DAY_US, seconds = time / 1000000;
    to = put(to, (uint64_t)r->thread, 10, 1, ',');
    to = put(to, seconds / 3600, 10, 2, ':');
    to = put(to, seconds / 60 % 60, 10, 2, ':');
    to = put(to, seconds % 60, 10, 2, '.');
    to = put(to, time % 1000000, 10, 6, ',');
    to = put(stpcpy(to, actions[r->action]), r->address, 16, 1, ',');
    to = put(to, r->size, 10, 1, ',');
    return put(stpcpy(to, "0x"), r->stream, 16, 1, '\n');
}

/* `text` has room for the mark after it. */
static bool append(dp_trace *trace, char *text, size_t length)
{
    size_t marked = (size_t)(stpcpy(text + length, UNFINISHED) - text);
    for (size_t done = 0; done < marked;) {
        ssize_t wrote = pwrite(trace->fd, text + done, marked - done, trace->end + (off_t)done);
        if (wrote <= 0 && errno != EINTR)
            return false;
        done += wrote > 0 ? (size_t)wrote : 0;
    }
    trace->end += (off_t)length;
    return true;
}

/* The program may have closed the descriptor, and opened a file of its own under that number. */
static bool is_still_open(const dp_trace *trace)
{
    struct stat about;
    errno = EBADF;
    return !fstat(trace->fd, &about) && about.st_ino == trace->inode;
}

static bool create(dp_trace *trace)
{
    char part[sizeof trace->device->name] = "", header[sizeof HEADER UNFINISHED] = HEADER;
    for (size_t from = 0, to = 0; trace->device->name[from]; from++)
        if (trace->device->name[from] != ':')
            part[to++] = trace->device->name[from];
    for (unsigned attempt = 1; trace->fd < 0; attempt++) {
        dp_output_name(trace->name, sizeof trace->name, dp_option_get(DP_OPTION_TRACE)->word, part,
                       attempt);
        trace->fd = open(trace->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (trace->fd < 0 && errno != EEXIST)
            return false;
    }
    if (dp_option_get(DP_OPTION_TRACE_LINK)->number && trace->device->kind == DP_DEVICE_GPU &&
        symlink(basename(trace->name), dp_option_get(DP_OPTION_TRACE)->word) && errno != EEXIST)
        dp_log(DEVPOOL_LOG_WARNING, "no link to %s can be made: %m", trace->name);
    struct stat about;
    struct tm local;
    trace->inode = fstat(trace->fd, &about) ? 0 : about.st_ino;
    trace->zone_us = localtime_r(&(time_t){time(NULL)}, &local) ? local.tm_gmtoff * 1000000 : 0;
    trace->end = 0;
    return append(trace, header, strlen(HEADER));
}

static bool write_rows(dp_trace *trace, const rows *r)
{
    static char text[512 * ROW_MAX];
    if (!(trace->fd < 0 ? create(trace) : is_still_open(trace)))
        return false;
    for (size_t i = 0; i < r->count;) {
        char *end = text;
        while (i < r->count && end < text + sizeof text - 2 * ROW_MAX)
            end = put_row(end, &r->items[i++], trace->zone_us);
        if (!append(trace, text, (size_t)(end - text)))
            return false;
    }
    return !finished || !ftruncate(trace->fd, trace->end);
}

static void flush(dp_trace *trace)
{
    dp_spin_lock(&trace->lock);
    rows taken = trace->queued;
    bool lost = trace->lost;
    trace->queued = trace->spare;
    trace->due = false;
    dp_spin_unlock(&trace->lock);

    bool has_work = taken.count || (finished && trace->fd >= 0);
    errno = ENOMEM;
    if (!trace->broken && (lost || (has_work && !write_rows(trace, &taken)))) {
        dp_log(DEVPOOL_LOG_WARNING, "recording to the trace %.400s (DEVPOOL_TRACE) has stopped: %m",
               trace->name);
        trace->broken = true;
    }
    trace->spare = (rows){taken.items, 0, taken.capacity};
}

void dp_trace_relieve(dp_trace *trace)
{
    if (!trace || !atomic_load_explicit(&trace->due, memory_order_relaxed))
        return;
    DP_LOCK_UNTIL_END(&traces_lock);
    flush(trace);
}

void dp_traces_flush(void)
{
    DP_LOCK_UNTIL_END(&traces_lock);
    for (dp_trace *trace = traces; trace; trace = trace->next)
        flush(trace);
}

void dp_traces_finish(void)
{
    finished = true;
    dp_traces_flush();
}

/* A child writes files of its own. At a fork, no trace's lock is held: its takers hold a pool's
 * lock or the list's. */
DP_IN_FORKED_CHILD(start_afresh, DP_LAYER_OBSERVE)
{
    thread_id = 0;
    for (dp_trace *trace = traces; trace; trace = trace->next) {
        if (trace->fd >= 0 && is_still_open(trace))
            close(trace->fd);
        trace->fd = -1;
        trace->queued.count = 0;
    }
}
