/* Finding the driver, and giving hooks in place of its functions. */
#include "core/error.h"
#include "core/lock.h"
#include "preload/hooks.h"
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef struct form {
    const char *symbol, *name; /* no name: it is not hooked */
    int since;
    bool per_thread;
    void *hook;
    size_t slot; /* in dp_next */
} form;

#define HOOKED(symbol, name, since, flag, parameters)                                              \
    {"cu" #symbol,                                                                                 \
     "cu" #name,                                                                                   \
     since,                                                                                        \
     flag,                                                                                         \
     (void *)dp_hook_##symbol,                                                                     \
     offsetof(dp_next_driver, symbol)},
#define HELPER(symbol, parameters)                                                                 \
    {"cu" #symbol, NULL, 0, false, NULL, offsetof(dp_next_driver, symbol)},
static const form forms[] = {DP_CUDA_HOOKS(HOOKED) DP_CUDA_HELPERS(HELPER){0}};

dp_next_driver dp_next;

DP_FORK_SAFE_MUTEX(loading_lock, DP_LAYER_ABOVE_POOL);
static atomic_bool loaded, active, given_up, exiting;
static atomic_int gpus;

static void **slot_of(dp_next_driver *table, const form *f)
{
    return (void **)((char *)table + f->slot);
}

void *dp_loaded_library(const char *name)
{
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

/* No lock is held around the loader's calls: a constructor that holds the loader's may come here.
 */
static bool load(void)
{
    dp_next_driver table;
    if (loaded)
        return true;
    void *driver = dp_loaded_library("libcuda.so.1");
    if (!driver)
        return false;
    for (const form *f = forms; f->symbol; f++)
        *slot_of(&table, f) = dp_driver_symbol(driver, f->symbol);
    DP_LOCK_UNTIL_END(&loading_lock);
    if (!loaded)
        dp_next = table;
    loaded = true;
    return true;
}

void *devpool_preload_hook(const char *symbol, void **original)
{
    if (*symbol == 'n')
        return dp_nvml_hook(symbol, original);
    for (const form *f = forms; f->name; f++)
        if (!strcmp(f->symbol, symbol) && load() && (*original = *slot_of(&dp_next, f)))
            return f->hook;
    return NULL;
}

static CUresult replace(CUresult result, const char *name, void **function, int version,
                        cuuint64_t flags)
{
    bool per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    const form *chosen = NULL;
    if (result != CUDA_SUCCESS || !name || !function || !*function)
        return result;
    for (const form *f = forms; f->name; f++)
        if (!strcmp(f->name, name) && f->since <= version && f->per_thread <= per_thread)
            chosen = f;
    void *original = chosen ? *slot_of(&dp_next, chosen) : NULL;
    if (original && (version <= DP_KNOWN_DRIVER || *function == original))
        *function = chosen->hook;
    else if (original)
        dp_log(DEVPOOL_LOG_WARNING,
               "%s has a new form in CUDA %d.%d that devpool %s does not know: calls to it are not "
               "pooled, counted or limited",
               name, version / 1000, version % 1000 / 10, devpool_version());
    return result;
}

CUresult dp_hook_GetProcAddress(const char *name, void **function, int version, cuuint64_t flags)
{
    CUresult result = dp_next.GetProcAddress(name, function, version, flags);
    return replace(result, name, function, version, flags);
}

CUresult dp_hook_GetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                                   CUdriverProcAddressQueryResult *found)
{
    CUresult result = dp_next.GetProcAddress_v2(name, function, version, flags, found);
    return replace(result, name, function, version, flags);
}

static void note_exit(void)
{
    exiting = true;
}

static DP_NOINLINE bool activate(void)
{
    CUcontext current;
    int count = 0;
    if (given_up || !load() || !dp_next.CtxGetCurrent ||
        dp_next.CtxGetCurrent(&current) != CUDA_SUCCESS)
        return false;
    if (dp_cuda_start(&count) != DEVPOOL_OK) {
        if (!atomic_exchange(&given_up, true))
            dp_log(DEVPOOL_LOG_ERROR, "the shim is off, so nothing is pooled or limited: %s",
                   devpool_last_error());
        return false;
    }
    gpus = count;
    /* cudart has registered its own clean-up by now, so this runs before that. */
    if (!atomic_exchange(&active, true))
        atexit(note_exit);
    return true;
}

bool dp_hooks_active(void)
{
    return dp_likely(active) || activate();
}

int dp_hooks_gpus(void)
{
    return gpus;
}

bool dp_hooks_exiting(void)
{
    return exiting;
}

/* CUDA does not survive a fork. The child's calls go straight to the driver, and it touches none of
 * the hooks' locks, which is why they need no fork handlers. */
DP_IN_FORKED_CHILD(stand_aside, DP_LAYER_ABOVE_POOL)
{
    if (active)
        given_up = true;
    active = false;
}
