/* Finding the driver, and giving hooks in place of its functions. */
#include "core/error.h"
#include "core/lock.h"
#include "preload/physical.h"
#include "swap/swap.h"
#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
static atomic_bool uses_gate, is_gated;
static atomic_int gpus;

static void **slot_of(dp_next_driver *table, const form *f)
{
    return (void **)((char *)table + f->slot);
}

void *dp_loaded_library(const char *name)
{
    return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

bool dp_hooks_use_gate(void)
{
    return uses_gate;
}

bool dp_hooks_use_pages(void)
{
    return uses_gate && is_gated &&
           (dp_option_get(DP_OPTION_SWAP)->number == DP_SWAP_ON ||
            dp_option_get(DP_OPTION_OVERFLOW)->size.bytes ||
            dp_option_get(DP_OPTION_OVERFLOW)->size.percent > 0);
}

/* Options are read only once, so that is put off in a program that has neither variable. */
static bool may_use_gate(void)
{
    return getenv("DEVPOOL_SWAP") || getenv("DEVPOOL_OVERFLOW");
}

static void put_gate_in_place(void *driver)
{
    if (!may_use_gate() || !dp_driver_symbol(RTLD_DEFAULT, "devpool_preload_dlsym") ||
        !(dp_option_get(DP_OPTION_SWAP)->number || dp_overflow_limit()))
        return;
    uses_gate = true;
    is_gated = dp_gate_exports(driver);
    if (!is_gated)
        dp_log(DEVPOOL_LOG_ERROR, "no memory will move under --swap or --overflow: %s",
               devpool_last_error());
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
    put_gate_in_place(driver);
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
    if (!strcmp(symbol, DP_ONLY_GATE) && may_use_gate())
        load();
    for (const form *f = forms; f->name; f++)
        if (!strcmp(f->symbol, symbol) && load() &&
            (*original = dp_gated(symbol, *slot_of(&dp_next, f))))
            return dp_gated(symbol, f->hook);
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
    if (original && (version <= DP_KNOWN_DRIVER || dp_ungated(*function) == original))
        *function = chosen->hook;
    else if (original)
        dp_log(DEVPOOL_LOG_WARNING,
               "%s has a new form in CUDA %d.%d that devpool %s does not know: calls to it are not "
               "pooled, counted or limited",
               name, version / 1000, version % 1000 / 10, devpool_version());
    *function = dp_gated(name, *function);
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

static bool gate_is_in_place(void)
{
    return may_use_gate() && load() && is_gated && dp_stubs_suffice() && dp_hooks_active();
}

/* These drivers reach a card's memory with no call of CUDA's. */
static const char *find_bypass(void)
{
    static const char *const devices[][2] = {
        {"/uverbs", "InfiniBand"}, {"/gdrdrv", "GDRCopy"}, {"/nvidia-fs", "GPUDirect Storage"}};
    const char *found = dp_has_bound_memory() ? "multicast between cards" : NULL;
    glob_t files = {0};
    glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc && !found; i++) {
        char path[256] = "";
        if (readlink(files.gl_pathv[i], path, sizeof path - 1) > 0 && !strncmp(path, "/dev/", 5))
            for (size_t d = 0; d < sizeof devices / sizeof *devices; d++)
                found = strstr(path, devices[d][0]) ? devices[d][1] : found;
    }
    globfree(&files);
    return found;
}

__attribute__((constructor(DP_LAYER_ABOVE_POOL))) static void hook_in(void)
{
    static const dp_guard guard = {gate_is_in_place, dp_cuda_contexts_drain, find_bypass,
                                   dp_physical_movable, dp_physical_move};
    dp_swap_guard_with(&guard);
    dp_driver_unwrap_with(dp_ungated);
}

/* CUDA does not survive a fork. The child's calls go straight to the driver, and it touches none of
 * the hooks' locks, which is why they need no fork handlers. */
DP_IN_FORKED_CHILD(stand_aside, DP_LAYER_ABOVE_POOL)
{
    if (active)
        given_up = true;
    active = false;
}
