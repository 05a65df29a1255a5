/* The cpu context: 64-byte aligned memory from jemalloc.
 *
 * Linking an unprefixed jemalloc would replace the host program's malloc, and fails under dlopen.
 * So this uses a prefixed build if configure found one, else a jemalloc that is already in the
 * process, else libc. */
#include "core/error.h"
#include "ctx/device.h"
#include <stdio.h>
#include <stdlib.h>

enum {
    LOG2_ALIGNMENT = 6, /* also jemalloc's flag for this alignment, MALLOCX_LG_ALIGN(6) */
    ALIGNMENT = 1 << LOG2_ALIGNMENT
};

#ifdef HAVE_JEMALLOC_LOCAL
#include <jemalloc/jemalloclocal.h>
#define jemalloc_allocate localmallocx
#define jemalloc_free localdallocx
#define JEMALLOC_NAME "jemalloc (prefixed)"
static bool has_jemalloc(void)
{
    return true;
}
#else
__attribute__((weak, visibility("default"))) void *mallocx(size_t size, int flags);
__attribute__((weak, visibility("default"))) void dallocx(void *ptr, int flags);
#define jemalloc_allocate mallocx
#define jemalloc_free dallocx
#define JEMALLOC_NAME "jemalloc (in the process)"
static bool has_jemalloc(void)
{
    return mallocx && dallocx;
}
#endif

const char *dp_cpu_allocator_name(void)
{
    return has_jemalloc() ? JEMALLOC_NAME : "libc";
}

static devpool_status cpu_memory_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    (void)state;
    return dp_host_memory(free_bytes, total_bytes);
}

static devpool_status cpu_allocate(void *state, size_t size, void **ptr)
{
    (void)state;
    void *memory = has_jemalloc() ? jemalloc_allocate(size, LOG2_ALIGNMENT)
                                  : aligned_alloc(ALIGNMENT, dp_round_up(size, ALIGNMENT));
    if (!memory)
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%s refused %s", dp_cpu_allocator_name(),
                       dp_size_format(size).text);
    *ptr = memory;
    return DEVPOOL_OK;
}

static devpool_status cpu_free(void *state, void *ptr, size_t size)
{
    (void)state;
    (void)size;
    if (has_jemalloc())
        jemalloc_free(ptr, LOG2_ALIGNMENT);
    else
        free(ptr);
    return DEVPOOL_OK;
}

devpool_status dp_cpu_init(dp_device *device)
{
    device->kind = DP_DEVICE_CPU;
    device->context = (devpool_context){.struct_size = sizeof(devpool_context),
                                        .flags = DEVPOOL_CONTEXT_HOST,
                                        .alignment = ALIGNMENT,
                                        .memory_info = cpu_memory_info,
                                        .allocate = cpu_allocate,
                                        .free = cpu_free};
    snprintf(device->info.description, sizeof device->info.description, "host memory from %s",
             dp_cpu_allocator_name());
    return DEVPOOL_OK;
}
