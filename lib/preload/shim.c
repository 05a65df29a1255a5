/* libdevpool-preload.so: catches the driver's symbols, whether they are linked to or looked up.
 * Without
 * --swap or --overflow, it does nothing until one of them is used. */
#include "preload/names.h"
#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define CUDA_ERROR_NOT_FOUND 500
#define NVML_ERROR_FUNCTION_NOT_FOUND 13

/* Sanitizers and allocators call dlsym before they, or libc's wrappers, can run. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

/* Every hooked function has its parameters in registers, so one signature passes all of them on. */
#define WORDS uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f
typedef int any_hook(WORDS);
typedef void *finder(void *handle, const char *symbol);

static any_hook *hook_of(const char *symbol, _Atomic(void *) *known)
{
    void *original, *hook = *known;
    if (!hook)
        *known = hook = devpool_preload_hook(symbol, &original);
    return (any_hook *)hook;
}

#define EXPORT(symbol, absent)                                                                     \
    DEVPOOL_API int symbol(WORDS)                                                                  \
    {                                                                                              \
        static _Atomic(void *) known;                                                              \
        any_hook *hook = hook_of(#symbol, &known);                                                 \
        return hook ? hook(a, b, c, d, e, f) : (absent);                                           \
    }
#define EXPORT_CUDA(symbol, ...) EXPORT(cu##symbol, CUDA_ERROR_NOT_FOUND)
#define EXPORT_NVML(symbol) EXPORT(symbol, NVML_ERROR_FUNCTION_NOT_FOUND)
DP_CUDA_HOOKS(EXPORT_CUDA)
DP_NVML_HOOKS(EXPORT_NVML)

/* AddressSanitizer ends a program in which any library comes before it, lest that replace malloc.
 * This one does not. */
DEVPOOL_API EARLY const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

/* dlsym takes the meaning of RTLD_NEXT and RTLD_DEFAULT from its return address. So the hook asks
 * dp_choose_dlsym where to go, and jumps there with the caller's frame as it was. */
#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#define DLSYM_BODY                                                                                 \
    "endbr64\n"                                                                                    \
    "sub $24, %rsp\n"                                                                              \
    ".cfi_adjust_cfa_offset 24\n"                                                                  \
    "mov %rdi, (%rsp)\n"                                                                           \
    "mov %rsi, 8(%rsp)\n"                                                                          \
    "call dp_choose_dlsym\n"                                                                       \
    "mov (%rsp), %rdi\n"                                                                           \
    "mov 8(%rsp), %rsi\n"                                                                          \
    "add $24, %rsp\n"                                                                              \
    ".cfi_adjust_cfa_offset -24\n"                                                                 \
    "jmp *%rax\n"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#define DLSYM_BODY                                                                                 \
    "hint #34\n" /* bti c */                                                                       \
    "stp x29, x30, [sp, #-32]!\n"                                                                  \
    ".cfi_adjust_cfa_offset 32\n"                                                                  \
    ".cfi_rel_offset x29, 0\n"                                                                     \
    ".cfi_rel_offset x30, 8\n"                                                                     \
    "mov x29, sp\n"                                                                                \
    "stp x0, x1, [sp, #16]\n"                                                                      \
    "bl dp_choose_dlsym\n"                                                                         \
    "mov x16, x0\n"                                                                                \
    "ldp x0, x1, [sp, #16]\n"                                                                      \
    "ldp x29, x30, [sp], #32\n"                                                                    \
    ".cfi_adjust_cfa_offset -32\n"                                                                 \
    ".cfi_restore x29\n"                                                                           \
    ".cfi_restore x30\n"                                                                           \
    "br x16\n"
#else
#error "the shim runs on x86-64 and aarch64"
#endif

__asm__(".pushsection .text\n"
        ".globl dlsym\n"
        ".type dlsym, %function\n"
        ".p2align 4\n"
        "dlsym:\n"
        ".cfi_startproc\n" DLSYM_BODY ".cfi_endproc\n"
        ".size dlsym, . - dlsym\n"
        ".popsection\n");

/* libc's, or that of another library that hooks it. */
static EARLY finder *next_dlsym(void)
{
    static _Atomic(finder *) known;
    finder *next = known;
    if (!next) {
        finder *of_libc = (finder *)dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC);
        known = next = (finder *)of_libc(RTLD_NEXT, "dlsym");
    }
    return next;
}

void *devpool_preload_dlsym(void *handle, const char *symbol)
{
    /* Not a jump: RTLD_NEXT is to mean the libraries after this one. */
    void *volatile found = next_dlsym()(handle, symbol);
    return found;
}

static int is_ours(const void *function)
{
    Dl_info its, ours;
    return dladdr(function, &its) && dladdr((void *)is_ours, &ours) &&
           its.dli_fbase == ours.dli_fbase;
}

/* The program's own look-up comes last, so dlerror tells of that. */
static void *find_hooked(void *handle, const char *symbol)
{
    void *original = NULL, *hook = devpool_preload_hook(symbol, &original);
    void *found = devpool_preload_dlsym(handle, symbol);
    if (hook)
        return found == original ? hook : found;
    /* With no driver behind it, our export must not look like one. */
    return found && is_ours(found) ? devpool_preload_dlsym(RTLD_NEXT, symbol) : found;
}

static EARLY int is_hooked(const char *symbol)
{
#define NAME_CUDA(symbol, ...) "cu" #symbol,
#define NAME_NVML(symbol) #symbol,
    static const char *const names[] = {DP_CUDA_HOOKS(NAME_CUDA) DP_NVML_HOOKS(NAME_NVML) NULL};
    if (!symbol || (*symbol != 'c' && *symbol != 'n'))
        return 0;
    for (const char *const *name = names; *name; name++)
        for (size_t i = 0; (*name)[i] == symbol[i]; i++)
            if (!symbol[i])
                return 1;
    return 0;
}

/* Before the program can keep the address of a function that it links to, or looks up. */
__attribute__((constructor)) static void put_gate_in_place(void)
{
    devpool_preload_hook(DP_ONLY_GATE, NULL);
}

__attribute__((used, visibility("hidden"))) EARLY finder *dp_choose_dlsym(void *handle,
                                                                          const char *symbol)
{
    if (handle != RTLD_NEXT && is_hooked(symbol))
        return find_hooked;
    if (symbol && dp_is_driver_name(symbol))
        put_gate_in_place();
    return next_dlsym();
}
