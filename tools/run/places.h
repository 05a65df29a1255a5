/* Where the files are that `devpool run` gives its program. An installed prefix may have been
 * moved, so they are looked for beside the command first, and only then where it was configured to
 * be. */
#ifndef TOOLS_RUN_PLACES_H
#define TOOLS_RUN_PLACES_H

#include <devpool/status.h>
#include <limits.h>

#define SHIM_NAME "libdevpool-preload.so"

/* Both give an absolute path. Errors: SYSTEM. */
devpool_status find_shim(char path[PATH_MAX]);
/* The folder of the sitecustomize.py that starts the PyTorch adapter. */
devpool_status find_python_boot(char path[PATH_MAX]);

#endif
