/* What a process's context takes from a card. */
#ifndef DP_LIMIT_CONTEXT_H
#define DP_LIMIT_CONTEXT_H

#include "ctx/device.h"

typedef struct dp_uuid_text {
    char text[48];
} dp_uuid_text;

/* "GPU-...", "SIM-...", or nothing for a device that is not a card. */
dp_uuid_text dp_uuid_of(const dp_device *device);

/* What DEVPOOL_CONTEXT_CHARGE comes to. Measuring creates the context if there is none. */
devpool_status dp_context_size(const dp_device *card, size_t *bytes);

#endif
