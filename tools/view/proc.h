/* What /proc says of a process. */
#ifndef TOOLS_VIEW_PROC_H
#define TOOLS_VIEW_PROC_H

#include "cli/json.h"
#include <stdbool.h>

/* Gives a process that has a "pid" its "command", "running_ms", "stopped" and "container", and the
 * "uid", "user", "name" and "slurm_job" that it lacks. What cannot be learnt is null. `proc` is
 * where /proc is mounted. */
void proc_describe(const char *proc, json_t *process);

/* Whether `ancestor` is the process's parent, or its parent's, and so on. */
bool proc_descends_from(const char *proc, const json_t *process, uint64_t ancestor);

#endif
