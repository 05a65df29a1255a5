/* How this layer sees the pools above it: each registers a subject. */
#ifndef DP_OBSERVE_SUBJECT_H
#define DP_OBSERVE_SUBJECT_H

#include "limit/counter.h"
#include "observe/site.h"
#include <devpool/sleep.h>

typedef struct dp_tag_usage {
    size_t live_bytes, peak_live_bytes, live_blocks;
} dp_tag_usage;

static inline void dp_tag_usage_add(dp_tag_usage *usage, size_t bytes)
{
    usage->live_bytes += bytes;
    usage->live_blocks++;
    if (usage->live_bytes > usage->peak_live_bytes)
        usage->peak_live_bytes = usage->live_bytes;
}

static inline void dp_tag_usage_remove(dp_tag_usage *usage, size_t bytes)
{
    usage->live_bytes -= bytes;
    usage->live_blocks--;
}

typedef enum dp_stretch_kind {
    DP_STRETCH_LIVE,
    DP_STRETCH_FREE,
    DP_STRETCH_PENDING /* freed, but waiting for streams or kept for a graph */
} dp_stretch_kind;

/* Addresses that have memory behind them. */
typedef struct dp_stretch {
    uintptr_t start;
    size_t size, asked;
    const dp_site *site; /* or NULL */
    dp_stretch_kind kind;
    const char *place; /* of a live block: "asleep", "host", or NULL for the device */
} dp_stretch;

typedef enum dp_detail {
    DP_DETAIL_COUNTS,      /* constant time; leaves out what is known of the free ranges */
    DP_DETAIL_FREE_RANGES, /* walks them */
    DP_DETAIL_STRETCHES
} dp_detail;

/* A pool with its regions. The caller frees `stretches`. */
typedef struct dp_view {
    devpool_pool_stats stats;
    dp_tag_usage *tags; /* given by the caller, with room for all; may be NULL */
    size_t tag_count;
    dp_stretch *stretches;
    size_t stretch_count;
} dp_view;

#define DP_HISTORY 512

/* The most that was seen in each period. The periods double whenever the samples run out. */
typedef struct dp_history {
    uint64_t began_us, period_us;
    size_t count;
    struct dp_sample {
        size_t live_bytes, reserved_bytes, limit_bytes;
    } samples[DP_HISTORY];
} dp_history;

typedef enum dp_region_state {
    DP_REGION_UNKNOWN,
    DP_REGION_AWAKE,
    DP_REGION_ASLEEP,
    DP_REGION_OFFLOADED
} dp_region_state;

typedef void dp_region_visitor(const char *name, dp_region_state state,
                               const devpool_region_stats *stats, void *arg);

typedef struct dp_subject {
    struct dp_subject *next;
    uint64_t number; /* from 1, in the order of making */
    const dp_device *device;
    dp_counter *counter;
    /* False if there is no memory for the stretches. */
    bool (*measure)(struct dp_subject *subject, dp_detail detail, dp_view *view);
    void (*visit_regions)(const struct dp_subject *subject, dp_region_visitor *visit, void *arg);
    /* From now on, the pool notes each allocation's site. */
    void (*observe)(struct dp_subject *subject);

    struct dp_trace *trace; /* or NULL; set when the subject is added */

    /* These belong to whoever visits the subjects. */
    dp_history history;
    devpool_pool_stats walked; /* at the last walk of the free ranges */
    uint64_t next_walk_us;
    size_t noted_peak;
} dp_subject;

/* No pool's lock may be held in any of these. */
void dp_subject_add(dp_subject *subject);
void dp_subject_remove(dp_subject *subject);

/* A request of the pool has failed for lack of memory, and the last error says why. Adds the
 * largest owners to that, and logs it. `refuser` is NULL if the device refused. */
void dp_subject_refused(dp_subject *subject, size_t asked, const dp_counter *refuser);

/* Turns observing on in every pool, present and future. Cheap once it is on. */
void dp_subjects_observe(void);

/* Visits the pools that this process can use, oldest first, with the list locked. */
void dp_subjects_visit(void (*visit)(dp_subject *subject, void *arg), void *arg);

void dp_history_add(dp_history *history, const devpool_pool_stats *stats);

#endif
