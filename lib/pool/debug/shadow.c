/* Telling a sanitizer which bytes of a pool are in use: AddressSanitizer for host pools, and
 * compute-sanitizer for a GPU's. The former's functions are weak, so this works whether the library
 * or only the program was built with it. */
#include "pool/parts.h"

__attribute__((weak, visibility("default"))) void
__asan_poison_memory_region(const volatile void *address, size_t size);
__attribute__((weak, visibility("default"))) void
__asan_unpoison_memory_region(const volatile void *address, size_t size);

void dp_debug_configure(devpool_pool *pool)
{
    bool guards = dp_option_get(DP_OPTION_GUARD)->number;
    /* The sanitizer ends the process over addresses that it has no shadow for, which those of a
     * registered context may be. */
    if (pool->is_host && pool->device->kind != DP_DEVICE_CUSTOM && __asan_poison_memory_region &&
        __asan_unpoison_memory_region)
        pool->detour |= DP_DETOUR_SHADOWED;
    /* This one would report the writing of guards, and wants a heap to be one plain allocation. */
    if (pool->device->kind == DP_DEVICE_GPU && !guards && dp_nvtx_is_wanted()) {
        pool->detour |= DP_DETOUR_SHADOWED;
        pool->options.backing = DEVPOOL_BACKING_SEGMENTS;
    }
    if (!guards)
        return;
    if (pool->is_host || pool->device->extras.fill)
        pool->detour |= DP_DETOUR_GUARD | DP_DETOUR_OBSERVED;
    else
        dp_log(DEVPOOL_LOG_WARNING, "%s has no guards (DEVPOOL_GUARD): its memory is out of reach",
               pool->device->name);
}

/* A sanitizer sees an overrun only if the next block does not start at once. A large host block
 * goes without that gap, which could cost it a whole page under a limit. */
size_t dp_room_after(const devpool_pool *pool, size_t size, bool guarded)
{
    if (guarded)
        return DP_GUARD_BYTES;
    if (!(pool->detour & DP_DETOUR_SHADOWED) || pool->options.policy != DEVPOOL_POLICY_SPLIT)
        return 0;
    return !pool->is_host ? DP_GUARD_BYTES : size < DP_LARGE_SIZE / 2 ? 16 : 0;
}

void dp_shadow_bytes(const devpool_pool *pool, uintptr_t address, size_t size, bool allowed)
{
    if (pool->detour & DP_DETOUR_SHADOWED && pool->is_host)
        (allowed ? __asan_unpoison_memory_region
                 : __asan_poison_memory_region)((const void *)address, size);
}

/* compute-sanitizer knows a whole block as the driver's allocation. */
static bool is_heap(const devpool_pool *pool, const dp_span *span)
{
    return pool->detour & DP_DETOUR_SHADOWED && !pool->is_host && span->arena;
}

void dp_shadow_span(const devpool_pool *pool, dp_span *span, bool is_pooled)
{
    dp_shadow_bytes(pool, span->start, span->backed, !is_pooled);
    if (is_heap(pool, span))
        dp_nvtx_heap(span, is_pooled);
}

void dp_shadow_block(const devpool_pool *pool, const dp_range *block, bool is_live)
{
    dp_shadow_bytes(pool, block->start, is_live ? block->asked : block->size, is_live);
    if (is_heap(pool, block->span))
        dp_nvtx_region(block, is_live);
}
