/* Telling AddressSanitizer which bytes of a host pool are in use. Its functions are weak, so this
 * works whether the library or only the program was built with it. */
#include "pool/parts.h"

__attribute__((weak, visibility("default"))) void
__asan_poison_memory_region(const volatile void *address, size_t size);
__attribute__((weak, visibility("default"))) void
__asan_unpoison_memory_region(const volatile void *address, size_t size);

void dp_debug_configure(devpool_pool *pool)
{
    /* The sanitizer ends the process over addresses that it has no shadow for, which those of a
     * registered context may be. */
    if (pool->is_host && pool->device->kind != DP_DEVICE_CUSTOM && __asan_poison_memory_region &&
        __asan_unpoison_memory_region)
        pool->detour |= DP_DETOUR_SHADOWED;
    if (!dp_option_get(DP_OPTION_GUARD)->number)
        return;
    if (pool->is_host || pool->device->extras.fill)
        pool->detour |= DP_DETOUR_GUARD | DP_DETOUR_OBSERVED;
    else
        dp_log(DEVPOOL_LOG_WARNING, "%s has no guards (DEVPOOL_GUARD): its memory is out of reach",
               pool->device->name);
}

/* AddressSanitizer sees an overrun only if the next block does not start at once. A large block
 * goes without that gap, which could cost it a whole page under a limit. */
size_t dp_room_after(const devpool_pool *pool, size_t size, bool guarded)
{
    bool gap = pool->detour & DP_DETOUR_SHADOWED && pool->options.policy == DEVPOOL_POLICY_SPLIT &&
               size < DP_LARGE_SIZE / 2;
    return guarded ? DP_GUARD_BYTES : gap ? 16 : 0;
}

void dp_shadow_forbid(const devpool_pool *pool, uintptr_t address, size_t size)
{
    if (pool->detour & DP_DETOUR_SHADOWED)
        __asan_poison_memory_region((const void *)address, size);
}

void dp_shadow_allow(const devpool_pool *pool, uintptr_t address, size_t size)
{
    if (pool->detour & DP_DETOUR_SHADOWED)
        __asan_unpoison_memory_region((const void *)address, size);
}
