/* Telling AddressSanitizer which bytes of a host pool are in use. Its functions are weak, so this
 * works whether the library or only the program was built with it. */
#ifndef DP_POOL_SHADOW_H
#define DP_POOL_SHADOW_H

#include "pool/pool.h"

__attribute__((weak, visibility("default"))) void
__asan_poison_memory_region(const volatile void *address, size_t size);
__attribute__((weak, visibility("default"))) void
__asan_unpoison_memory_region(const volatile void *address, size_t size);

static inline bool dp_shadow_exists(void)
{
    return __asan_poison_memory_region && __asan_unpoison_memory_region;
}

static inline void dp_shadow_forbid(const devpool_pool *pool, uintptr_t address, size_t size)
{
    if (pool->detour & DP_DETOUR_SHADOWED)
        __asan_poison_memory_region((const void *)address, size);
}

static inline void dp_shadow_allow(const devpool_pool *pool, uintptr_t address, size_t size)
{
    if (pool->detour & DP_DETOUR_SHADOWED)
        __asan_unpoison_memory_region((const void *)address, size);
}

#endif
