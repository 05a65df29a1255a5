/* The library's side of the redirect header. */
#include "core/error.h"
#include "ctx/device/device.h"
#include "ctx/runtime/capture.h"
#include "pool/pool.h"
#include <devpool/malloc.h>
#include <devpool/pool.h>
#include <devpool/redirect.h>

/* CUDA packs smaller pinned allocations too, and locking each alone would be far slower. */
#define LARGEST_PACKED DP_MIB

/* For each owner, a bit for each peer. */
static _Atomic uint64_t granted[DP_MAX_GPUS], enabled_unasked[DP_MAX_GPUS];

devpool_status devpool_redirect_malloc(void **ptr, size_t size, bool pinned)
{
    devpool_pool *pool;
    DP_TRY(devpool_default_pool(pinned ? "pinned" : NULL, &pool));
    return pinned && size <= LARGEST_PACKED ? devpool_pool_alloc(pool, size, DEVPOOL_NO_STREAM, ptr)
                                            : devpool_pool_alloc_whole(pool, size, ptr);
}

static devpool_status pool_of_gpu(int gpu, devpool_pool **pool)
{
    dp_device *device;
    DP_TRY(dp_device_of_gpu(dp_default_runtime(), gpu, &device));
    return devpool_default_pool(device->name, pool);
}

static devpool_status wait_for_peers(int owner, const void *ptr)
{
    devpool_pool *pool;
    DP_TRY(pool_of_gpu(owner, &pool));
    if (devpool_pool_find(pool, ptr, NULL, NULL) != DEVPOOL_OK)
        return DEVPOOL_OK;
    const dp_runtime *runtime = dp_default_runtime();
    for (uint64_t peers = granted[owner]; peers; peers &= peers - 1)
        if (runtime->gpu_active(__builtin_ctzll(peers)))
            DP_TRY(dp_gpu_fence_all(runtime, __builtin_ctzll(peers), NULL));
    return DEVPOOL_OK;
}

devpool_status devpool_redirect_free(void *ptr)
{
    for (int owner = 0; owner < DP_MAX_GPUS; owner++)
        if (granted[owner])
            DP_TRY(wait_for_peers(owner, ptr));
    return devpool_free(ptr);
}

devpool_status devpool_redirect_grant(int owner, int peer, bool *unasked)
{
    devpool_pool *pool;
    dp_device *device;
    DP_TRY(dp_device_of_gpu(dp_default_runtime(), peer, &device));
    DP_TRY(pool_of_gpu(owner, &pool));
    DP_TRY(devpool_pool_grant_peer(pool, device->name));
    uint64_t bit = 1ull << peer;
    if (unasked && peer != owner)
        DP_TRY(dp_backing_enable_peers(dp_pool_backing(pool), bit));
    bool is_first = !(atomic_fetch_or(&granted[owner], bit) & bit);
    if (unasked)
        *unasked = atomic_fetch_and(&enabled_unasked[owner], ~bit) & bit;
    else if (is_first)
        enabled_unasked[owner] |= bit;
    return DEVPOOL_OK;
}

void devpool_redirect_report(devpool_status status)
{
    static atomic_uint reported;
    unsigned bit = 1u << status % 32;
    if (status != DEVPOOL_ERROR_CONFIG && status != DEVPOOL_ERROR_SYSTEM &&
        status != DEVPOOL_ERROR_UNSUPPORTED)
        dp_log(DEVPOOL_LOG_INFO, "%s", devpool_last_error());
    else if (!(atomic_fetch_or(&reported, bit) & bit))
        dp_log(DEVPOOL_LOG_ERROR, "%s", devpool_last_error());
}
