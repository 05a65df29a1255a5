/* Naming the largest owners of a scope's memory in an error. */
#ifndef DP_OBSERVE_OWNERS_H
#define DP_OBSERVE_OWNERS_H

#include "limit/counter.h"

/* Adds to the last error the tags and call sites that hold the most in the pools within `scope`, as
 * many as fit. Without tags and stacks it adds nothing. No pool's lock may be held. */
void dp_owners_append_to_error(const dp_counter *scope);

#endif
