/* The event log: a file in DEVPOOL_DIR for each user or Unix group, which outlives their processes.
 *
 * It holds a ring of checksummed records for each kind, so that no kind pushes out another. A
 * writer locks only the slot that it fills and passes over one that is taken, so a killed or
 * stopped writer costs one record at most. The file's futex counts the refusals. */
#ifndef DP_OBSERVE_EVENTS_H
#define DP_OBSERVE_EVENTS_H

#include "core/shared_file.h"
#include "limit/counter.h"
#include "limit/ledger.h"
#include "observe/identity.h"

#define DP_EVENTS_OF_A_KIND 512

typedef enum dp_event_kind {
    DP_EVENT_OUT_OF_MEMORY,
    DP_EVENT_EXIT,
    DP_EVENT_SWAP,
    DP_EVENT_KINDS
} dp_event_kind;

/* A reader must not assume that the texts end in a NUL. */
typedef struct dp_event {
    uint64_t number; /* in its ring, from 1 */
    uint64_t time_ms;
    dp_identity process;
    char device[32], uuid[48];
    union {
        struct {
            uint64_t requested_bytes, held_bytes;
            uint64_t refusals; /* that the event stands for; it describes the last */
            uint64_t limit_bytes, limit_held_bytes; /* 0 if the device refused */
            char limit_scope[32], limit_source[48], limit_group[144];
            struct dp_event_holder {
                uint64_t bytes, pid;
                char name[16];
            } others[DP_MOST_HOLDERS];
            char error[768];
        } refusal;
        struct {
            uint64_t peak_reserved_bytes;
            uint64_t abrupt; /* it ran no destructors, so the figures are the last it published */
        } exit;
        struct {
            uint64_t is_in, bytes, microseconds, waited_microseconds;
            uint64_t other_pid; /* 0 if there is none */
            char other_name[16];
        } swap;
    };
} dp_event;

/* Logs the last error, and keeps it. `refuser` is NULL if the device refused. */
void dp_events_log_refusal(const dp_counter *counter, size_t asked, const dp_counter *refuser);

/* Logs that memory left the counter's device, or came back. `other` is the member that it left for
 * or waited for, or 0. Keeps the last error. */
void dp_events_log_swap(const dp_counter *counter, bool is_in, size_t bytes, uint64_t microseconds,
                        uint64_t waited_microseconds, pid_t other);

/* A process keeps its peaks in its own file, at `at`. If it is killed, whoever removes that file
 * logs them. */
void dp_events_keep_peaks(const dp_shared_file *file, off_t at);
void dp_events_log_peaks_of_dead(const dp_shared_file *file, const char *name, off_t at);
void dp_events_log_peaks(void);

/* Visits the undamaged events of a log, in no order. */
void dp_events_visit(const dp_shared_file *log,
                     void (*visit)(dp_event_kind kind, const dp_event *event, void *arg),
                     void *arg);

#endif
