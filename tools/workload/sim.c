/* The workload on a simulated card. */
#include "ctx/runtime/sim/sim.h"
#include "ctx/device/device.h"
#include "workload/workload.h"

/* A spin at least this long stalls its stream until something blocks on it. */
#define STALL_NANOSECONDS 1000000

static devpool_status select_gpu(int gpu)
{
    dp_device *device;
    DP_TRY(dp_device_of_gpu(&dp_sim_runtime, gpu, &device));
    dp_sim_gpu = gpu;
    SIM_LOCK();
    dp_sim_gpus[gpu].active = true;
    return DEVPOOL_OK;
}

static devpool_status submit(sim_work_kind kind, devpool_stream stream, const void *ptr,
                             size_t size, uint64_t pattern)
{
    sim_work work = {.kind = kind, .address = (uintptr_t)ptr, .size = size, .pattern = pattern};
    return dp_sim_submit(stream, work);
}

static devpool_status fill(devpool_stream stream, void *ptr, size_t size, uint64_t pattern)
{
    return submit(SIM_FILL, stream, ptr, size, pattern);
}

static devpool_status check(devpool_stream stream, const void *ptr, size_t size, uint64_t pattern)
{
    return submit(SIM_CHECK, stream, ptr, size, pattern);
}

static devpool_status spin(devpool_stream stream, uint64_t nanoseconds)
{
    return submit(nanoseconds < STALL_NANOSECONDS ? SIM_SPIN : SIM_STALL, stream, NULL, 0,
                  nanoseconds);
}

static devpool_status faults(uint64_t *count)
{
    DP_TRY(dp_sim_synchronize());
    SIM_LOCK();
    *count = dp_sim_take_faults();
    return DEVPOOL_OK;
}

const dp_workload dp_sim_workload = {
    .runtime = &dp_sim_runtime,
    .select = select_gpu,
    .fill = fill,
    .check = check,
    .spin = spin,
    .faults = faults,
    .capture_begin = dp_sim_capture_begin,
    .capture_end = dp_sim_capture_end,
    .graph_launch = dp_sim_graph_launch,
    .graph_destroy = dp_sim_graph_destroy,
};
