/* Leading the driver's functions through the gate. Each gets a stub, which passes any arguments on,
 * so a function that a later CUDA adds is gated without being known here. */
#include "core/lock.h"
#include "ctx/runtime/gate.h"
#include "preload/physical.h"
#include "swap/swap.h"
#include <string.h>

#define STUBS 4096
#define STUB_BYTES 32
#define MOST_RETRIES 3

/* These read or change nothing that can move, and begin no work that could. Frees are among them,
 * so that a program need not come back only to exit. */
static const char *const harmless[] = {"cuInit",
                                       "cuGetErrorName",
                                       "cuGetErrorString",
                                       "cuGetProcAddress",
                                       "cuGetExportTable",
                                       "cuDriverGetVersion",
                                       "cuDeviceGet",
                                       "cuDeviceGetCount",
                                       "cuDeviceGetName",
                                       "cuDeviceGetUuid",
                                       "cuDeviceGetAttribute",
                                       "cuDeviceGetPCIBusId",
                                       "cuDeviceTotalMem",
                                       "cuDeviceCanAccessPeer",
                                       "cuDevicePrimaryCtxGetState",
                                       "cuDevicePrimaryCtxRelease",
                                       "cuCtxGetCurrent",
                                       "cuCtxGetDevice",
                                       "cuCtxGetId",
                                       "cuCtxGetFlags",
                                       "cuCtxGetApiVersion",
                                       "cuCtxSetCurrent",
                                       "cuCtxPushCurrent",
                                       "cuCtxPopCurrent",
                                       "cuThreadExchangeStreamCaptureMode",
                                       "cuStreamGetCaptureInfo",
                                       "cuStreamGetCtx",
                                       "cuStreamGetDevice",
                                       "cuStreamGetFlags",
                                       "cuStreamGetId",
                                       "cuStreamGetPriority",
                                       "cuStreamIsCapturing",
                                       "cuStreamQuery",
                                       "cuStreamDestroy",
                                       "cuEventQuery",
                                       "cuEventElapsedTime",
                                       "cuEventDestroy",
                                       "cuMemGetInfo",
                                       "cuMemFree",
                                       "cuMemFreeAsync",
                                       "cuMemFreeHost",
                                       "cuModuleUnload",
                                       "cuLibraryUnload",
                                       "cuGraphDestroy",
                                       "cuGraphExecDestroy",
                                       NULL};

/* The driver takes memory of its own in functions whose names start so, and they do nothing if it
 * cannot. */
static const char *const repeatable[] = {"cuDevicePrimaryCtxRetain",
                                         "cuCtxSetLimit",
                                         "cuModule",
                                         "cuLibrary",
                                         "cuKernel",
                                         "cuFunc",
                                         "cuLaunch",
                                         "cuGraphInstantiate",
                                         "cuStreamCreate",
                                         "cuEventCreate",
                                         NULL};

typedef struct gated {
    void *function;
    bool is_repeatable;
    bool names_gpu; /* in its second argument */
    bool binds;     /* memory, named in its third or fourth, as cuMulticastBindMem does */
} gated;

DP_FORK_SAFE_MUTEX(stubs_lock, DP_LAYER_CTX_LEAF);
static gated table[STUBS];
static atomic_size_t stub_count;
static atomic_bool has_run_out, has_bound;

/* A stub puts its number where an eighth floating-point argument would be. */
#if defined(__x86_64__)
#define STUB_BODY                                                                                  \
    "endbr64\n"                                                                                    \
    "mov $dp_stub_number, %r11d\n"                                                                 \
    "movq %r11, %xmm7\n"                                                                           \
    "jmp dp_pass_gate\n"
#else
#define STUB_BODY                                                                                  \
    "hint #34\n" /* bti c */                                                                       \
    "mov x16, #dp_stub_number\n"                                                                   \
    "fmov d7, x16\n"                                                                               \
    "b dp_pass_gate\n"
#endif
#define TEXT_OF(number) #number
#define TEXT(number) TEXT_OF(number)

/* clang-format off */
__asm__(".pushsection .text\n"
        ".globl dp_stubs\n"
        ".hidden dp_stubs\n"
        ".set dp_stub_number, 0\n"
        ".balign " TEXT(STUB_BYTES) "\n"
        "dp_stubs:\n"
        ".rept " TEXT(STUBS) "\n"
        STUB_BODY
        ".balign " TEXT(STUB_BYTES) "\n"
        ".set dp_stub_number, dp_stub_number + 1\n"
        ".endr\n"
        ".popsection\n");
/* clang-format on */
extern __attribute__((visibility("hidden"))) char dp_stubs[STUBS][STUB_BYTES];

/* More than any function takes: CUDA 13's longest has 15 arguments. What lies past the real ones is
 * the caller's frame, which is only read. Floats keep their bits, as they are never converted. */
#define EIGHT(X, p) X(p##0), X(p##1), X(p##2), X(p##3), X(p##4), X(p##5), X(p##6), X(p##7)
#define WORD(name) uintptr_t name
#define REAL(name) double name
#define NAME(name) name
#define PARAMETERS EIGHT(WORD, a), EIGHT(WORD, b), EIGHT(WORD, c), EIGHT(REAL, x)
#define ARGUMENTS EIGHT(NAME, a), EIGHT(NAME, b), EIGHT(NAME, c), EIGHT(NAME, x)
typedef CUresult any_function(PARAMETERS);

bool dp_make_way_on(int gpu)
{
    dp_device *device;
    return dp_hooks_use_gate() && dp_hooks_active() &&
           (gpu >= 0 || dp_cuda_table.gpu_current(&gpu) == DEVPOOL_OK) &&
           dp_device_of_gpu(&dp_gpu_runtime, gpu, &device) == DEVPOOL_OK &&
           dp_swap_make_way(device);
}

__attribute__((used, visibility("hidden"), no_sanitize("address"))) CUresult
dp_pass_gate(PARAMETERS)
{
    uint64_t number;
    memcpy(&number, &x7, sizeof number);
    const gated *g = &table[number];
    dp_gate_thread *self = &dp_gate_self;
    __asm__("" : "+r"(self)); /* or the compiler would look it up again after the call */
    if (!dp_gate_enter(self))
        return CUDA_ERROR_ILLEGAL_STATE;
    if (dp_unlikely(g->binds)) {
        has_bound = true;
        a2 = dp_physical_lend(a2);
        a3 = dp_physical_lend(a3);
    }
    CUresult result;
    int tries = 0;
    do
        result = ((any_function *)g->function)(ARGUMENTS);
    while (dp_unlikely(result == CUDA_ERROR_OUT_OF_MEMORY) && g->is_repeatable &&
           tries++ < MOST_RETRIES && dp_make_way_on(g->names_gpu ? (int)a1 : -1));
    dp_gate_leave(self);
    return result;
}

/* A name stands for all its forms, such as cuMemFree_v2. */
static bool is_harmless(const char *name)
{
    size_t length = strcspn(name, "_");
    const char *const *known = harmless;
    while (*known && (strlen(*known) != length || strncmp(name, *known, length) != 0))
        known++;
    return *known;
}

static bool is_repeatable(const char *name)
{
    const char *const *start = repeatable;
    while (*start && strncmp(name, *start, strlen(*start)) != 0)
        start++;
    return *start;
}

void *dp_ungated(void *function)
{
    size_t number = ((uintptr_t)function - (uintptr_t)dp_stubs) / STUB_BYTES;
    return number < STUBS ? table[number].function : function;
}

void *dp_stub_of(const void *function)
{
    for (size_t i = 0, count = stub_count; i < count; i++)
        if (table[i].function == function)
            return dp_stubs[i];
    return NULL;
}

void *dp_gated(const char *name, void *function)
{
    if (!function || !dp_hooks_use_gate() || is_harmless(name))
        return function;
    function = dp_ungated(function);
    DP_LOCK_UNTIL_END(&stubs_lock);
    void *stub = dp_stub_of(function);
    if (stub)
        return stub;
    if (stub_count == STUBS) {
        has_run_out = true;
        return function;
    }
    table[stub_count] =
        (gated){function, is_repeatable(name), !strcmp(name, "cuDevicePrimaryCtxRetain"),
                strstr(name, "BindMem") || strstr(name, "BindAddr")};
    return dp_stubs[stub_count++];
}

bool dp_stubs_suffice(void)
{
    return !has_run_out;
}

bool dp_has_bound_memory(void)
{
    return has_bound;
}
