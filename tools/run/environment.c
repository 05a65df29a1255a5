#include "run/environment.h"
#include "cli/message.h"
#include "core/text.h"
#include "run/places.h"
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

devpool_status set_variable(const char *name, const char *value)
{
    return setenv(name, value, 1) ? dp_fail(DEVPOOL_ERROR_SYSTEM, "%s cannot be set: %m", name)
                                  : DEVPOOL_OK;
}

/* Adds to a list that colons separate. */
static devpool_status extend(const char *name, const char *item, bool first)
{
    const char *old = getenv(name);
    char *list;
    if (strchr(item, ':'))
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s cannot name %s, which has a colon in it", name,
                       item);
    if (!old || !*old)
        return set_variable(name, item);
    if (asprintf(&list, "%s:%s", first ? item : old, first ? old : item) < 0)
        return dp_fail_metadata();
    devpool_status status = set_variable(name, list);
    free(list);
    return status;
}

/* An earlier run's link leads to a neighbour whose name has a process id after the stem. */
static void free_name(const char *path, const char *name)
{
    char target[PATH_MAX] = "";
    struct stat about;
    const char *dot = strrchr(name, '.');
    size_t stem = dot && dot != name ? (size_t)(dot - name) : strlen(name);
    if (readlink(path, target, sizeof target - 1) > 0 && !strncmp(target, name, stem) &&
        target[stem] == '.' && dp_is_digit(target[stem + 1]) && !strchr(target, '/'))
        unlink(path);
    if (!lstat(path, &about))
        message("warning: %s exists and is left as it is; the traces go beside it", path);
}

static bool is_among(const char *word, const char *const *words)
{
    while (*words && strcasecmp(*words, word) != 0)
        words++;
    return *words;
}

/* As in DEVPOOL_TRACE, a switch names no file. The path is made absolute, since children may start
 * in other directories. */
devpool_status set_trace(const char *path)
{
    char copy[PATH_MAX], directory[PATH_MAX], whole[2 * PATH_MAX];
    struct stat about;
    if (is_among(path, (const char *const[]){"off", "0", "no", "false", "none", NULL}))
        return set_variable("DEVPOOL_TRACE", "off");
    if (is_among(path, (const char *const[]){"on", "1", "yes", "true", NULL}))
        path = "devpool.csv";
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    if (!*name || !strcmp(path, "-") || (!stat(path, &about) && S_ISDIR(about.st_mode)))
        return dp_fail(DEVPOOL_ERROR_INVALID, "--trace '%s': it takes the name of a file", path);
    snprintf(copy, sizeof copy, "%s", path);
    if (!realpath(dirname(copy), directory) || access(directory, W_OK | X_OK))
        return dp_fail(DEVPOOL_ERROR_INVALID, "--trace '%s': its directory cannot be written: %m",
                       path);
    snprintf(whole, sizeof whole, "%s/%s", directory, name);
    free_name(path, name);
    DP_TRY(set_variable("DEVPOOL_TRACE_LINK", "on"));
    return set_variable("DEVPOOL_TRACE", whole);
}

devpool_status set_torch(void)
{
    char boot[PATH_MAX];
    DP_TRY(find_python_boot(boot));
    const char *old = getenv("PYTHONPATH");
    if (!old || strcspn(old, ":") != strlen(boot) || strncmp(old, boot, strlen(boot)) != 0)
        DP_TRY(extend("PYTHONPATH", boot, true));
    return set_variable("DEVPOOL_TORCH", "on");
}

/* It goes last, since sanitizers and allocators need to come first. */
devpool_status set_preload(void)
{
#ifdef HAVE_SHIM
    char shim[PATH_MAX];
    const char *old = getenv("LD_PRELOAD");
    if (old && strstr(old, SHIM_NAME))
        return DEVPOOL_OK;
    DP_TRY(find_shim(shim));
    if (!strchr(shim, ' '))
        return extend("LD_PRELOAD", shim, false);
    /* A space separates the names in LD_PRELOAD, and cannot be escaped. */
    DP_TRY(extend("LD_LIBRARY_PATH", dirname(shim), true));
    return extend("LD_PRELOAD", SHIM_NAME, false);
#else
    message("warning: this devpool was built without its shim, which needs the CUDA toolkit and "
            "x86-64 or aarch64: only programs that use libdevpool are pooled and limited");
    return DEVPOOL_OK;
#endif
}

devpool_status set_swap(bool is_exempt)
{
#ifdef HAVE_SHIM
    return set_variable("DEVPOOL_SWAP", is_exempt ? "exempt" : "on");
#else
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                   "--swap%s needs the shim, which holds back a program's calls while its memory "
                   "is away. This devpool was built without it",
                   is_exempt ? "-exempt" : "");
#endif
}
