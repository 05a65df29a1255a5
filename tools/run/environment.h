/* The variables that `devpool run` sets for its program. All of these must come before the library
 * first reads its options. Errors: INVALID, SYSTEM. */
#ifndef TOOLS_RUN_ENVIRONMENT_H
#define TOOLS_RUN_ENVIRONMENT_H

#include <devpool/status.h>

/* Either may be NULL. Both have been checked. */
devpool_status set_group_and_limit(const char *group, const char *limit);
devpool_status set_trace(const char *path);
devpool_status set_torch(void);
devpool_status set_preload(void);

#endif
