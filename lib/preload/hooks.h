/* The hooks, and the driver's functions behind them. A hook passes its call on untouched whenever
 * it cannot tell what the call is about, so errors stay the driver's own. */
#ifndef DP_PRELOAD_HOOKS_H
#define DP_PRELOAD_HOOKS_H

#include "ctx/runtime/cuda_driver.h"
#include "preload/names.h"

/* What the hooks call besides dp_cu: a symbol without "cu", and its parameters. */
#define DP_CUDA_HELPERS(X)                                                                         \
    X(CtxGetCurrent, (CUcontext *))                                                                \
    X(CtxGetId, (CUcontext, unsigned long long *))                                                 \
    X(MemGetAccess, (unsigned long long *, const CUmemLocation *, CUdeviceptr))                    \
    X(MemPoolGetAttribute, (CUmemoryPool, CUmemPool_attribute, void *))                            \
    X(MemPoolTrimTo, (CUmemoryPool, size_t))                                                       \
    X(DeviceGetGraphMemAttribute, (CUdevice, CUgraphMem_attribute, void *))                        \
    X(DeviceGraphMemTrim, (CUdevice))                                                              \
    X(MipmappedArrayGetMemoryRequirements,                                                         \
      (CUDA_ARRAY_MEMORY_REQUIREMENTS *, CUmipmappedArray, CUdevice))

/* NOLINTBEGIN(bugprone-macro-parentheses): these are declarations */
#define DP_HOOK_FUNCTION(symbol, name, since, flag, parameters)                                    \
    CUresult dp_hook_##symbol parameters;
#define DP_HOOK_MEMBER(symbol, name, since, flag, parameters) CUresult(*symbol) parameters;
#define DP_HELPER_MEMBER(symbol, parameters) CUresult(*symbol) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

DP_CUDA_HOOKS(DP_HOOK_FUNCTION)

typedef struct dp_next_driver {
    DP_CUDA_HOOKS(DP_HOOK_MEMBER)
    DP_CUDA_HELPERS(DP_HELPER_MEMBER)
} dp_next_driver;

/* Filled before any hook is given out. */
extern dp_next_driver dp_next;

/* Whether the program has started CUDA, in this very process. Only then may dp_cu be used. Never
 * starts it. */
bool dp_hooks_active(void);

/* How many cards there are, once that is true. */
int dp_hooks_gpus(void);

/* Whether the process has begun to exit. */
bool dp_hooks_exiting(void);

/* Whether the program's calls pass the gate: under --swap or --overflow. */
bool dp_hooks_use_gate(void);
/* Whether its allocations then come from pages, which an exempt program has no need of. */
bool dp_hooks_use_pages(void);

/* gating.c */
/* What to give the program in place of the driver's function or the hook of this name. */
void *dp_gated(const char *name, void *function);
/* The reverse. Anything but a stub is left as it is. */
void *dp_ungated(void *function);
/* NULL if the function has none. */
void *dp_stub_of(const void *function);
bool dp_stubs_suffice(void);
/* Whether the program has bound memory to something that other cards write through. */
bool dp_has_bound_memory(void);
/* dp_swap_make_way where there is a gate, on a card or with -1 on the current one. */
bool dp_make_way_on(int gpu);

/* exports.c. Can be repeated. False, with the last error set, if some functions stay ungated. */
bool dp_gate_exports(void *driver);

/* The library that the program has loaded under this name, kept from unloading; or NULL. */
void *dp_loaded_library(const char *name);

/* devpool_preload_hook, for NVML's symbols. */
void *dp_nvml_hook(const char *symbol, void **original);

/* The null stream of a per-thread form, in the words of the other. */
static inline CUstream dp_per_thread(CUstream stream)
{
    return stream ? stream : CU_STREAM_PER_THREAD;
}

/* Between these, the hooks' own calls ruin no capture. The second takes the first's result. */
static inline CUstreamCaptureMode dp_relax(void)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    dp_cu.ThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static inline void dp_unrelax(CUstreamCaptureMode mode)
{
    dp_cu.ThreadExchangeStreamCaptureMode(&mode);
}

#endif
