#include "ctx/runtime/cuda_driver.h"

#include "core/error.h"
#include "core/options.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

dp_cuda_driver dp_cu;

static PFN_cuGetProcAddress_v12000 get_address;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int gpu_count;
static char absence[256]; /* why there is no card */

static void *(*unwrapped)(void *function);

void dp_driver_unwrap_with(void *(*unwrap)(void *function))
{
    unwrapped = unwrap;
}

devpool_status dp_cuda_fail(CUresult result, const char *name)
{
    const char *error = NULL;
    dp_cu.GetErrorName(result, &error);
    dp_set_error("%s failed: %s (%d)", name, error ? error : "unknown error", (int)result);
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return DEVPOOL_ERROR_OUT_OF_MEMORY;
    case CUDA_ERROR_DEINITIALIZED:
        return DEVPOOL_ERROR_NO_DEVICE;
    case CUDA_ERROR_NOT_SUPPORTED:
        return DEVPOOL_ERROR_UNSUPPORTED;
    case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
    case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
    case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return DEVPOOL_ERROR_CAPTURE;
    default:
        return DEVPOOL_ERROR_DRIVER;
    }
}

devpool_status dp_cuda_find(const char *name, int version, void *slot)
{
    CUdriverProcAddressQueryResult found;
    if (get_address(name, slot, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found) ||
        found != CU_GET_PROC_ADDRESS_SUCCESS)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "the CUDA driver lacks %s", name);
    if (unwrapped)
        *(void **)slot = unwrapped(*(void **)slot);
    return DEVPOOL_OK;
}

void *dp_driver_symbol(void *library, const char *name)
{
    void *(*find)(void *, const char *);
    *(void **)&find = dlsym(RTLD_DEFAULT, "devpool_preload_dlsym");
    void *found = find ? find(library, name) : dlsym(library, name);
    return unwrapped ? unwrapped(found) : found;
}

static devpool_status load(dp_cuda_driver *table)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "the CUDA driver cannot be loaded (%s)", dlerror());
    *(void **)&get_address = dp_driver_symbol(library, "cuGetProcAddress_v2");
    if (!get_address)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "the CUDA driver is older than 12.0");
    DP_CUDA_FUNCTIONS(DP_CUDA_LOAD)
    if (dp_cuda_find("cuCtxRecordEvent", 12050, &table->CtxRecordEvent) != DEVPOOL_OK)
        table->CtxRecordEvent = NULL;
    DP_TRY(DP_CU(Init, 0));
    DP_TRY(DP_CU(DeviceGetCount, &gpu_count));
    if (gpu_count > DP_MAX_GPUS)
        gpu_count = DP_MAX_GPUS;
    return gpu_count ? DEVPOOL_OK : dp_fail(DEVPOOL_ERROR_NO_DEVICE, "the driver sees no card");
}

static void start(void)
{
    if (load(&dp_cu) != DEVPOOL_OK)
        snprintf(absence, sizeof absence, "%s", devpool_last_error());
}

devpool_status dp_cuda_start(int *gpus)
{
    pthread_once(&once, start);
    if (*absence)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "there is no GPU: %s", absence);
    *gpus = gpu_count;
    return DEVPOOL_OK;
}
