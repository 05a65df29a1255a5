/* The machine's GPUs and all that is on them, from NVML. That creates no CUDA context. */
#ifndef TOOLS_VIEW_GPUS_H
#define TOOLS_VIEW_GPUS_H

#include "cli/json.h"
#include <devpool/status.h>

/* Adds "gpus", "gpus_error" and "other_processes" to a census. Each process that NVML lists gets
 * what it has on each GPU, as its own "gpus". */
void gpus_add(json_t *report);

/* The UUID of the GPU that NVML gives this number. Errors: NO_DEVICE. */
devpool_status gpus_find(const char *number, char *uuid, size_t capacity);

#endif
