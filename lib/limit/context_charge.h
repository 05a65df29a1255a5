/* What a process's context takes from a card. */
#ifndef DP_LIMIT_CONTEXT_CHARGE_H
#define DP_LIMIT_CONTEXT_CHARGE_H

#include "ctx/device/device.h"
#include "limit/ledger.h"

/* What DEVPOOL_CONTEXT_CHARGE comes to. Measuring creates the context if there is none. */
devpool_status dp_context_size(const dp_device *gpu, size_t *bytes);

/* Adds the card's other processes as the driver lists them. False if it does not. */
bool dp_gpu_holders(const dp_device *gpu, dp_holders *others);

#endif
