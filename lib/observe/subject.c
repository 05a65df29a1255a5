#include "observe/subject.h"

#include "core/error.h"
#include "core/lock.h"
#include "observe/events.h"
#include "observe/owners.h"
#include "observe/peaks.h"
#include "observe/publish.h"
#include "observe/snapshot.h"
#include "observe/trace.h"

#define FIRST_PERIOD_US 100000
#define REFUSALS_PERIOD_US 250000

DP_FORK_SAFE_MUTEX(subjects_lock, DP_LAYER_AROUND_POOL);
static dp_subject *subjects;
static uint64_t subjects_made, inherited;
static atomic_bool observing;

void dp_subject_add(dp_subject *subject)
{
    subject->trace = dp_trace_of(subject->device);
    pthread_mutex_lock(&subjects_lock);
    if (observing || subject->trace || dp_option_get(DP_OPTION_STACKS)->number)
        subject->observe(subject);
    subject->number = ++subjects_made;
    dp_subject **link = &subjects;
    while (*link)
        link = &(*link)->next;
    *link = subject;
    bool is_new_device = dp_peaks_note(subject, 0);
    pthread_mutex_unlock(&subjects_lock);
    if (is_new_device) /* the process is listed even if it is stopped the next moment */
        dp_publish_now();
}

void dp_subject_remove(dp_subject *subject)
{
    dp_view view = {0};
    subject->measure(subject, DP_DETAIL_COUNTS, &view);
    DP_LOCK_UNTIL_END(&subjects_lock);
    dp_peaks_note(subject, view.stats.peak_reserved_bytes);
    dp_subject **link = &subjects;
    while (*link != subject)
        link = &(*link)->next;
    *link = subject->next;
}

void dp_subjects_observe(void)
{
    if (observing)
        return;
    DP_LOCK_UNTIL_END(&subjects_lock);
    for (dp_subject *subject = subjects; subject; subject = subject->next)
        subject->observe(subject);
    observing = true;
}

void dp_subjects_visit(void (*visit)(dp_subject *subject, void *arg), void *arg)
{
    DP_LOCK_UNTIL_END(&subjects_lock);
    for (dp_subject *subject = subjects; subject; subject = subject->next)
        if (subject->number > inherited || !subject->device->runtime)
            visit(subject, arg);
}

DP_IN_FORKED_CHILD(note_fork, DP_LAYER_AROUND_POOL)
{
    inherited = subjects_made;
    dp_peaks_forget();
    for (dp_subject *subject = subjects; subject; subject = subject->next)
        subject->noted_peak = 0;
}

static struct dp_sample higher(struct dp_sample earlier, struct dp_sample later)
{
    return (struct dp_sample){dp_max(earlier.live_bytes, later.live_bytes),
                              dp_max(earlier.reserved_bytes, later.reserved_bytes),
                              later.limit_bytes};
}

void dp_history_add(dp_history *h, const devpool_pool_stats *stats)
{
    uint64_t now = dp_now_us();
    struct dp_sample sample = {stats->live_bytes, stats->reserved_bytes, stats->limit_bytes};
    if (!h->count) {
        h->began_us = now;
        h->period_us = FIRST_PERIOD_US;
    }
    for (; (now - h->began_us) / h->period_us >= DP_HISTORY; h->period_us *= 2) {
        for (size_t i = 0; i < h->count; i++)
            h->samples[i / 2] = i % 2 ? higher(h->samples[i / 2], h->samples[i]) : h->samples[i];
        h->count = (h->count + 1) / 2;
    }
    size_t slot = (now - h->began_us) / h->period_us;
    if (slot < h->count)
        sample = higher(h->samples[slot], sample);
    for (; h->count < slot; h->count++)
        h->samples[h->count] = h->samples[h->count - 1];
    h->samples[slot] = sample;
    h->count = slot + 1;
}

void dp_subject_refused(dp_subject *subject, size_t asked, const dp_counter *refuser)
{
    dp_owners_append_to_error(refuser ? refuser : subject->counter);
    dp_events_log_refusal(subject->counter, asked, refuser);
    dp_log(DEVPOOL_LOG_INFO, "%s", devpool_last_error());
    dp_snapshot_out_of_memory(refuser);

    /* Many programs now abort, which would leave their peaks unpublished. */
    static _Atomic uint64_t published_us;
    if (dp_now_us() - published_us > REFUSALS_PERIOD_US) {
        published_us = dp_now_us();
        dp_publish_now();
    }
}
