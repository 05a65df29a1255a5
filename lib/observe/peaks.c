#include "observe/peaks.h"

static struct peak {
    const dp_device *device;
    size_t sum; /* of the pools' peaks */
    atomic_size_t bytes;
} peaks[DP_MOST_PEAKS];
static atomic_size_t count;

/* Both figures err upwards: pools need not peak together, and a counter's peak includes charges for
 * requests that then failed. */
bool dp_peaks_note(dp_subject *subject, size_t peak_reserved_bytes)
{
    struct peak *peak = peaks;
    while (peak < peaks + count && peak->device != subject->device)
        peak++;
    if (peak == peaks + DP_MOST_PEAKS)
        return false;
    bool is_new = peak == peaks + count;
    if (is_new) {
        *peak = (struct peak){.device = subject->device};
        count++;
    }
    if (peak_reserved_bytes > subject->noted_peak) {
        dp_counter counter = dp_counter_read(subject->counter);
        peak->sum += peak_reserved_bytes - subject->noted_peak;
        subject->noted_peak = peak_reserved_bytes;
        peak->bytes = dp_min(peak->sum, dp_excess(counter.peak, counter.context));
    }
    return is_new;
}

const dp_device *dp_peak_at(size_t index, size_t *bytes)
{
    if (index >= count)
        return NULL;
    *bytes = peaks[index].bytes;
    return peaks[index].device;
}

void dp_peaks_forget(void)
{
    count = 0;
}
