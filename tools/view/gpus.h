/* The machine's GPUs and all that is on them, from NVML. That creates no CUDA context. */
#ifndef TOOLS_VIEW_GPUS_H
#define TOOLS_VIEW_GPUS_H

#include "cli/json.h"

/* Adds "gpus", "gpus_error" and "other_processes" to a census. Each process that NVML lists gets
 * what it has on each GPU, as its own "gpus". */
void gpus_add(json_t *report);

#endif
