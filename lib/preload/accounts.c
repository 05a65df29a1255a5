/* Accounts: opening them, and how they give memory back. */
#include "preload/accounts.h"

#include "ctx/runtime/capture.h"
#include "limit/limit.h"
#include <stdlib.h>
#include <string.h>

/* With less than this share of the card free, the driver needs it for code, stacks and graphs. */
#define CROWDED_SHARE 32

pthread_rwlock_t dp_lifetimes = PTHREAD_RWLOCK_INITIALIZER;
dp_span_map dp_account_spans;

static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(dp_account *) accounts[1 + DP_MAX_GPUS]; /* the host's first */

static void release_cached(const dp_account *account, size_t bytes)
{
    pthread_rwlock_rdlock(&dp_lifetimes);
    dp_wholes_release(account->pool, bytes);
    pthread_rwlock_unlock(&dp_lifetimes);
}

static size_t trim(dp_trimmable *trimmable, size_t bytes, dp_effort effort)
{
    const dp_account *account = (dp_account *)trimmable;
    const dp_backing *backing = dp_pool_backing(account->pool);
    if (!dp_hooks_active())
        return 0;
    size_t before = backing->held[DP_PLACE_DEVICE], goal = dp_excess(before, bytes);
    dp_driver_pools_settle(account);
    release_cached(account, dp_excess(backing->held[DP_PLACE_DEVICE], goal));
    if (backing->held[DP_PLACE_DEVICE] > goal)
        dp_driver_pools_trim(account, effort);
    return dp_excess(before, backing->held[DP_PLACE_DEVICE]);
}

static void limit_changed(dp_trimmable *trimmable)
{
    trim(trimmable, dp_counter_room(trimmable->counter).excess, DP_EFFORT_READY);
}

static devpool_status set_up(dp_account *account, int gpu)
{
    dp_device *device;
    DP_TRY(gpu == DP_ON_HOST ? dp_device_get("pinned", &device)
                             : dp_device_of_gpu(&dp_gpu_runtime, gpu, &device));
    devpool_pool_options options = {.struct_size = sizeof options,
                                    .backing = DEVPOOL_BACKING_SEGMENTS};
    DP_TRY(dp_pool_create(device, &options, DP_POOL_OF_SHIM, &dp_account_spans, &account->pool));
    const dp_option *policy =
        dp_option_get((gpu == DP_ON_HOST ? DP_OPTION_PINNED : DP_OPTION_GPU) + DP_POLICY);
    account->caches = DEVPOOL_POLICY_SPLIT + policy->number != DEVPOOL_POLICY_UNPOOLED;
    account->gpu = gpu;
    account->trimmable =
        (dp_trimmable){dp_pool_backing(account->pool)->counter, trim, limit_changed};
    return dp_trimmable_add(&account->trimmable);
}

/* CUDA's errors carry no text, so the cause goes to the log. */
static CUresult complain(devpool_status status)
{
    static char last[DP_MESSAGE_MAX];
    if (strcmp(last, devpool_last_error()) != 0) {
        strncpy(last, devpool_last_error(), sizeof last - 1);
        dp_log(DEVPOOL_LOG_ERROR, "%s", last);
    }
    return status == DEVPOOL_ERROR_OUT_OF_MEMORY ? CUDA_ERROR_OUT_OF_MEMORY
           : status == DEVPOOL_ERROR_SYSTEM      ? CUDA_ERROR_OPERATING_SYSTEM
                                                 : CUDA_ERROR_INVALID_VALUE;
}

dp_account *dp_account_if_open(int gpu)
{
    return gpu >= DP_ON_HOST && gpu < DP_MAX_GPUS ? accounts[1 + gpu] : NULL;
}

CUresult dp_account_open(int gpu, dp_account **out)
{
    if (dp_likely(*out = dp_account_if_open(gpu)))
        return CUDA_SUCCESS;
    if (gpu < DP_ON_HOST || gpu >= dp_hooks_gpus())
        return CUDA_ERROR_INVALID_DEVICE;
    DP_LOCK_UNTIL_END(&opening_lock);
    if ((*out = accounts[1 + gpu]))
        return CUDA_SUCCESS;
    dp_account *account = calloc(1, sizeof *account);
    devpool_status status = account ? set_up(account, gpu) : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(account);
        return complain(status);
    }
    accounts[1 + gpu] = *out = account;
    return CUDA_SUCCESS;
}

int dp_gpu_of_location(CUmemLocation location)
{
    CUdevice gpu = 0;
    if (location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        return location.id < 0 ? DP_MAX_GPUS : location.id;
    if (location.type != CU_MEM_LOCATION_TYPE_INVALID)
        return DP_ON_HOST;
    dp_cu.CtxGetDevice(&gpu);
    return gpu;
}

bool dp_account_charge(dp_account *account, size_t bytes, dp_counter **refuser)
{
    if (dp_counter_take(account->trimmable.counter, bytes, "", refuser) != DEVPOOL_OK)
        return false;
    dp_backing_add(dp_pool_backing(account->pool), DP_PLACE_DEVICE, bytes);
    dp_account_make_way(account, bytes);
    return true;
}

/* Only the current card can be asked. */
void dp_account_make_way(dp_account *account, size_t bytes)
{
    CUdevice gpu;
    size_t free_bytes, total_bytes;
    if (dp_captures_announced || !account->caches || account->gpu == DP_ON_HOST)
        return;
    CUstreamCaptureMode mode = dp_relax();
    if (dp_cu.CtxGetDevice(&gpu) == CUDA_SUCCESS && gpu == account->gpu &&
        dp_cu.MemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS)
        account->crowded = dp_excess(free_bytes, bytes) < total_bytes / CROWDED_SHARE;
    dp_unrelax(mode);
    if (account->crowded)
        release_cached(account, SIZE_MAX);
}
