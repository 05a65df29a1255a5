/* Takes the place of cuda_workload.c in a build without the toolkit. Nothing gets past `select`. */
#include "ctx/device.h"
#include "ctx/workload.h"

static devpool_status select_card(int card)
{
    dp_device *device;
    return dp_device_of_card(&dp_cuda_runtime, card, &device);
}

const dp_workload dp_cuda_workload = {.runtime = &dp_cuda_runtime, .select = select_card};
