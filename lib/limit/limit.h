/* Starting to use a counter. */
#ifndef DP_LIMIT_LIMIT_H
#define DP_LIMIT_LIMIT_H

#include "limit/counter.h"

/* Joins the group in every scope around the counter, and charges a card's context if that is asked
 * for. Comes before the first charge, with no lock held, and can be repeated.
 * Errors: SYSTEM, OUT_OF_MEMORY (the context does not fit). */
devpool_status dp_counter_start(dp_counter *counter);

/* Has `hook` called after each start. */
void dp_counter_on_start(void (*hook)(void));

#endif
