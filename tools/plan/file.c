#include "plan/file.h"
#include "cli/message.h"
#include "plan/csv.h"
#include "replay/summary.h"
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_PIPED_BYTES (256 * DP_MIB)

devpool_status plan_file_add(plan_file *file, const char *id, size_t id_length, uint64_t line,
                             devpool_plan_buffer buffer)
{
    /* An alignment of 1 is written where none was read, and must not count for more. */
    buffer.alignment = buffer.alignment > 1 ? buffer.alignment : 0;
    size_t room = DEVPOOL_PLAN_MAX_BYTES - file->total_bytes;
    if (buffer.size > room || buffer.alignment > room - buffer.size)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "the sizes overflow: with their alignments they add up to more than 2^62");
    if (file->count == DEVPOOL_PLAN_MAX_BUFFERS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a plan has at most %zu buffers", file->count);
    if (file->count == file->capacity) {
        file->capacity = 2 * file->capacity + 256;
        file->buffers = resize_or_exit(file->buffers, file->capacity, sizeof *file->buffers);
        file->rows = resize_or_exit(file->rows, file->capacity, sizeof *file->rows);
        file->offsets = resize_or_exit(file->offsets, file->capacity, sizeof *file->offsets);
    }
    if (file->id_bytes + id_length >= file->id_capacity) {
        file->id_capacity = 2 * (file->id_bytes + id_length + 1);
        file->ids = resize_or_exit(file->ids, file->id_capacity, 1);
    }
    memcpy(file->ids + file->id_bytes, id, id_length);
    file->ids[file->id_bytes + id_length] = '\0';
    file->rows[file->count] = (plan_row){file->id_bytes, line};
    file->offsets[file->count] = 0;
    file->buffers[file->count++] = buffer;
    file->id_bytes += id_length + 1;
    file->total_bytes += buffer.size + buffer.alignment;
    return DEVPOOL_OK;
}

/* Time is the number of the event, and an id the number of the allocation. */
static devpool_status add_blocks(const trace *t, size_t alignment, plan_file *file)
{
    size_t *in_slot = resize_or_exit(NULL, t->slot_count, sizeof *in_slot);
    devpool_status status = DEVPOOL_OK;
    for (size_t i = 0; i < t->event_count && status == DEVPOOL_OK; i++) {
        const trace_event *event = &t->events[i];
        if (!event->slot)
            continue;
        if (event->allocated_on != TRACE_ALLOCATION) {
            file->buffers[in_slot[event->slot]].upper = (int64_t)i;
            continue;
        }
        char id[24];
        size_t length = (size_t)snprintf(id, sizeof id, "%zu", file->count);
        in_slot[event->slot] = file->count;
        status = plan_file_add(
            file, id, length, 0,
            (devpool_plan_buffer){(int64_t)i, (int64_t)t->event_count, event->size, alignment});
    }
    free(in_slot);
    return status;
}

static devpool_status read_trace(const char *path, const plan_reading *how, plan_file *file)
{
    if (how->needs_offsets)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a trace has no offsets to check");
    trace t;
    DP_TRY(replay_load(path, &t));
    if (t.stream_count - !t.uses_legacy_stream > 1)
        message("warning: the trace uses several streams; the plan holds only if their work runs "
                "in the order of the calls");
    devpool_status status =
        add_blocks(&t, how->alignment ? how->alignment : PLAN_TRACE_ALIGNMENT, file);
    trace_destroy(&t);
    return status;
}

static bool is_pipe(const char *path)
{
    struct stat about;
    return strcmp(path, "-") == 0 ||
           (stat(path, &about) == 0 && !S_ISREG(about.st_mode) && !S_ISDIR(about.st_mode));
}

static devpool_status copy_all(int from, int to)
{
    char chunk[64 * DP_KIB];
    for (size_t total = 0; total <= MAX_PIPED_BYTES;) {
        ssize_t got = read(from, chunk, sizeof chunk);
        if (got == 0)
            return DEVPOOL_OK;
        if (got < 0 || write(to, chunk, (size_t)got) != got)
            return dp_fail(DEVPOOL_ERROR_INVALID, "cannot read the input: %s", strerror(errno));
        total += (size_t)got;
    }
    return dp_fail(DEVPOOL_ERROR_INVALID,
                   "more than 256 MiB came from the pipe: compress it, or save it as a file");
}

/* The input is read twice, so a pipe's bytes are kept, as the new standard input. */
static devpool_status keep_pipe(const char *path)
{
    int from = strcmp(path, "-") == 0 ? dup(STDIN_FILENO) : open(path, O_RDONLY);
    if (from < 0)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s: %s", path, strerror(errno));
    int kept = memfd_create("devpool-plan", 0);
    devpool_status status =
        kept < 0 ? dp_fail(DEVPOOL_ERROR_SYSTEM, "cannot keep the input: %s", strerror(errno))
                 : copy_all(from, kept);
    close(from);
    if (status == DEVPOOL_OK)
        dup2(kept, STDIN_FILENO);
    if (kept > STDIN_FILENO)
        close(kept);
    return status;
}

devpool_status plan_file_read(const char *path, const plan_reading *how, plan_file *file)
{
    *file = (plan_file){0};
    bool piped = is_pipe(path);
    if (piped) {
        DP_TRY(keep_pipe(path));
        path = "-";
        rewind(stdin);
    }
    plan_header header = plan_find_header(path);
    if (piped)
        rewind(stdin);
    if (header.is_trace)
        return read_trace(path, how, file);
    DP_TRY(plan_read_csv(path, &header, how, file));
    if (header.hidden_row_at)
        message("warning: line %" PRIu64 " is taken as a comment; an id that starts with # needs "
                "quotes",
                header.hidden_row_at);
    if (file->count > 1 && strcasecmp(plan_id(file, file->count - 1), "total") == 0)
        message("warning: line %" PRIu64 " looks like a total, but is taken as a buffer",
                file->rows[file->count - 1].line);
    if (file->has_gaps)
        message(
            "warning: the gaps are not used: each buffer is taken to be whole for all its life");
    return DEVPOOL_OK;
}

void plan_file_destroy(plan_file *file)
{
    free(file->ids);
    free(file->offsets);
    free(file->rows);
    free(file->buffers);
}

bool plan_file_is_likely(const char *path)
{
    return !is_pipe(path) && plan_find_header(path).is_csv;
}

plan_fault_text plan_describe_fault(const plan_file *file, const devpool_plan_verdict *verdict)
{
    plan_fault_text made;
    size_t at = verdict->buffer, other = verdict->other;
    size_t used = (size_t)snprintf(made.text, sizeof made.text, "line %" PRIu64 ": '%.100s' ",
                                   file->rows[at].line, plan_id(file, at));
    char *rest = made.text + used;
    size_t room = sizeof made.text - used;
    if (verdict->fault == DEVPOOL_PLAN_OVERLAP)
        snprintf(rest, room, "overlaps '%.100s' of line %" PRIu64 " at time %" PRId64,
                 plan_id(file, other), file->rows[other].line, file->buffers[at].lower);
    else if (verdict->fault == DEVPOOL_PLAN_MISALIGNED)
        snprintf(rest, room, "is at %zu, which is not a multiple of %zu", file->offsets[at],
                 file->buffers[at].alignment);
    else
        snprintf(rest, room, "ends at %zu, past the capacity",
                 file->offsets[at] + file->buffers[at].size);
    return made;
}
