/* The variables that `devpool run` sets for its program. All of these must come before the library
 * first reads its options. Errors: INVALID, SYSTEM. */
#ifndef TOOLS_RUN_ENVIRONMENT_H
#define TOOLS_RUN_ENVIRONMENT_H

#include <devpool/status.h>
#include <stdbool.h>

devpool_status set_variable(const char *name, const char *value);

/* Each may be NULL, and has been checked. Every limit that the command inherited still holds. */
devpool_status set_group_and_limits(const char *group, const char *limit, const char *job_limit);
/* For the command's own work on a simulated card, which no cap on real cards concerns. */
void leave_groups(void);
devpool_status set_trace(const char *path);
devpool_status set_torch(void);
devpool_status set_preload(void);
/* Errors: also UNSUPPORTED (the build has no shim). */
devpool_status set_swap(bool is_exempt);

#endif
