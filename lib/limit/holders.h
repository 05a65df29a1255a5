/* The other processes that hold the memory which this one is short of. */
#ifndef DP_LIMIT_HOLDERS_H
#define DP_LIMIT_HOLDERS_H

#include "limit/counter.h"
#include "limit/ledger.h"

/* Those who count against `refuser`. If that is NULL the device refused: they are then the card's
 * processes if the driver lists them, or else the members of the counter's group. */
dp_holders dp_holders_beside(const dp_counter *counter, const dp_counter *refuser);

/* Empty if the process cannot be seen. */
dp_size_text dp_process_name(pid_t pid);

#endif
