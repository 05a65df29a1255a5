/* The most that the process's pools have held on each device, through resets of their peaks and
 * after they are destroyed. */
#ifndef DP_OBSERVE_PEAKS_H
#define DP_OBSERVE_PEAKS_H

#include "observe/subject.h"

/* Further devices get none. */
#define DP_MOST_PEAKS 80

/* Takes in a pool's figures. The list of subjects is locked. True if its device is a new one. */
bool dp_peaks_note(dp_subject *subject, size_t peak_reserved_bytes);

/* NULL past the last device. Takes no lock, so exit can call it. */
const dp_device *dp_peak_at(size_t index, size_t *bytes);

/* For a forked child. */
void dp_peaks_forget(void);

#endif
