/* An allocation trace in memory, with pointers and streams already turned into small numbers. */
#ifndef TOOLS_TRACE_TRACE_H
#define TOOLS_TRACE_TRACE_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TRACE_LEGACY_STREAM 0
#define TRACE_MAX_STREAMS UINT16_MAX
#define TRACE_ALLOCATION UINT16_MAX

typedef struct trace_event {
    uint64_t size;
    uint32_t slot; /* no two live blocks share one; slot 0 is the null pointer */
    uint16_t stream;
    uint16_t allocated_on; /* for a free, the block's stream; else TRACE_ALLOCATION */
} trace_event;

/* The last request that the recorded job was refused. */
typedef struct trace_refusal {
    uint64_t size;       /* 0 if there was none */
    uint64_t live_bytes; /* at that time */
    size_t at;           /* how many events came before it */
    uint16_t stream;
    bool ended_job;   /* it got no such block later, and did not go on to do as much again */
    bool is_replayed; /* the events ask for it again, and free it at once */
} trace_refusal;

typedef struct trace {
    /* The trace's own events, then a free for each block that it leaves live. */
    trace_event *events;
    size_t event_count;
    size_t leftover_count;

    size_t slot_count;
    size_t stream_count; /* with the legacy stream, used or not */
    bool uses_legacy_stream;
    size_t allocations;
    uint64_t peak_live_bytes;

    /* Rows that are not replayed as they stand. */
    trace_refusal refusal;
    size_t failed_allocations;
    size_t unknown_frees;
    size_t missing_frees;  /* a live pointer was allocated again, so a free was put in */
    uint64_t truncated_at; /* the line at which the file was cut short, or 0 */
} trace;

/* Reads RMM's CSV log from a file, or from standard input if `path` is "-". `on_progress` may be
 * NULL. Errors: INVALID, with the file's name and line; OUT_OF_MEMORY. */
devpool_status trace_read_rmm(const char *path, void (*on_progress)(uint64_t line), trace *loaded);

/* Makes the refusal that ended the job, if one did, part of the events and the peak. */
devpool_status trace_replay_refusal(trace *t);

void trace_destroy(trace *t);

#endif
