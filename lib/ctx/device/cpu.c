/* The cpu context: 64-byte aligned memory from jemalloc.
 *
 * Linking an unprefixed jemalloc would replace the host program's malloc, and fails under dlopen.
 * So this uses a prefixed build if configure found one, else a jemalloc that is already in the
 * process, else libc. */
#include "core/error.h"
#include "ctx/device/device.h"
#include <stdio.h>
#include <stdlib.h>

enum {
    LOG2_ALIGNMENT = 6, /* also jemalloc's flag for this alignment, MALLOCX_LG_ALIGN(6) */
    ALIGNMENT = 1 << LOG2_ALIGNMENT
};

/* Weak, so that a program can link libdevpool.a with either jemalloc or none. */
#define OPTIONAL __attribute__((weak, visibility("default")))
OPTIONAL void *localmallocx(size_t size, int flags);
OPTIONAL void localdallocx(void *ptr, int flags);
OPTIONAL void *mallocx(size_t size, int flags);
OPTIONAL void dallocx(void *ptr, int flags);

typedef struct allocator {
    const char *name;
    void *(*allocate)(size_t size, int flags); /* NULL for libc */
    void (*free)(void *ptr, int flags);
} allocator;

static allocator chosen(void)
{
    if (localmallocx && localdallocx)
        return (allocator){"jemalloc (prefixed)", localmallocx, localdallocx};
    if (mallocx && dallocx)
        return (allocator){"jemalloc (in the process)", mallocx, dallocx};
    return (allocator){.name = "libc"};
}

const char *dp_cpu_allocator_name(void)
{
    return chosen().name;
}

static devpool_status cpu_memory_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    (void)state;
    return dp_host_memory(free_bytes, total_bytes);
}

static devpool_status cpu_allocate(void *state, size_t size, void **ptr)
{
    (void)state;
    void *memory = chosen().allocate ? chosen().allocate(size, LOG2_ALIGNMENT)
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
    if (chosen().free)
        chosen().free(ptr, LOG2_ALIGNMENT);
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
