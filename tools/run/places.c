#include "run/places.h"
#include "core/error.h"
#include "tools/run/directories.h"
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* `directory` is relative to the command's own, unless it is absolute. */
static bool look_in(const char *directory, const char *name, char path[PATH_MAX])
{
    char self[PATH_MAX] = "", wanted[3 * PATH_MAX];
    if (*directory != '/') {
        if (!realpath("/proc/self/exe", self))
            return false;
        strrchr(self, '/')[1] = '\0';
    }
    snprintf(wanted, sizeof wanted, "%s%s/%s", self, directory, name);
    return realpath(wanted, path) && access(path, R_OK) == 0;
}

static devpool_status find_installed(const char *name, char path[PATH_MAX])
{
    /* The configured libdir may be PREFIX/lib64, or PREFIX/lib/x86_64-linux-gnu. */
    char moved[PATH_MAX];
    const char *tail = NULL;
    for (const char *at = CONFIGURED_LIBDIR; (at = strstr(at, "/lib")); at++)
        tail = at;
    snprintf(moved, sizeof moved, "..%s", tail ? tail : "/lib");
    if (look_in(moved, name, path) || look_in("../lib", name, path) ||
        look_in(CONFIGURED_LIBDIR, name, path))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_SYSTEM, "%s is neither in ../lib from the command nor in %s", name,
                   CONFIGURED_LIBDIR);
}

devpool_status find_shim(char path[PATH_MAX])
{
    return look_in(LT_OBJDIR, SHIM_NAME, path) ? DEVPOOL_OK : find_installed(SHIM_NAME, path);
}

devpool_status find_python_boot(char path[PATH_MAX])
{
    bool in_build_tree = look_in(".", "libdevpool.la", path) && look_in(".", "config.status", path);
    if (!in_build_tree || !look_in(SOURCE_DIR, "python/boot/sitecustomize.py", path))
        DP_TRY(find_installed("devpool/boot/sitecustomize.py", path));
    *strrchr(path, '/') = '\0';
    return DEVPOOL_OK;
}
