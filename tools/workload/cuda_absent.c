/* Takes the place of cuda_workload.c in a build without the toolkit. Nothing gets past `select`. */
#include "core/error.h"
#include "ctx/device/device.h"
#include "workload/workload.h"

static devpool_status select_gpu(int gpu)
{
    dp_device *device;
    DP_TRY(dp_device_of_gpu(&dp_gpu_runtime, gpu, &device));
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "devpool's test kernels need a CUDA card");
}

const dp_workload dp_cuda_workload = {.runtime = &dp_gpu_runtime, .select = select_gpu};
