/* Starting to use a counter. */
#ifndef DP_LIMIT_LIMIT_H
#define DP_LIMIT_LIMIT_H

#include "limit/counter.h"

/* Joins the group in every scope around the counter, and charges a card's context if that is asked
 * for. Comes before the first charge, with no lock held, and can be repeated.
 * Errors: SYSTEM, OUT_OF_MEMORY (the context does not fit). */
devpool_status dp_counter_start(dp_counter *counter);

/* The first of those steps alone, which is enough to see the group's limit. */
devpool_status dp_counter_join(const dp_counter *counter);

/* Charges a started counter, making room by the pressure steps, with no lock held. `what` follows
 * the size in the message. Errors: OUT_OF_MEMORY, with `refused_by` set. */
devpool_status dp_counter_take(dp_counter *counter, size_t bytes, const char *what,
                               dp_counter **refused_by);

/* Has `hook` called after each start. */
void dp_counter_on_start(void (*hook)(void));

#endif
