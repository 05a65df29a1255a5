/* What reaches the data of the stand-in's cards. */
#include "../launch.h"
#include "stand_in.h"
#include <stdint.h>
#include <string.h>

static void copy(CUdeviceptr to, CUdeviceptr from, size_t size, int gpu)
{
    for (size_t done = 0, run; done < size; done += run) {
        run = size - done;
        char *target = bytes_at(to + done, gpu, &run);
        const char *source = bytes_at(from + done, gpu, &run);
        memmove(target, source, run);
    }
}

/* At once, so it overtakes any launch that nothing has waited for. */
API(MemcpyAsync, CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
    ENTER_CONTEXT;
    copy(to, from, size, live_stream(stream)->context->gpu);
    return CUDA_SUCCESS;
}

API(Memcpy, CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER_CONTEXT;
    run_work(current(), false);
    copy(to, from, size, current()->gpu);
    return CUDA_SUCCESS;
}

typedef struct kernel {
    CUdeviceptr to;
    int gpu;
    launch_record record;
} kernel;

static void run_kernel(void *arg)
{
    const kernel *k = arg;
    copy(k->to, (uintptr_t)&k->record, sizeof k->record, k->gpu);
    free(arg);
}

EXPORTED CUresult cuFutureLaunch(CUdeviceptr to, float single, long a, long b, long c, long d,
                                 long e, long f, long g, double twice, long h, long i, long j,
                                 long k, long l, long m, long n)
{
    ENTER_CONTEXT;
    kernel *queued = malloc(sizeof *queued);
    if (!queued)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *queued =
        (kernel){to, current()->gpu, {{a, b, c, d, e, f, g, h, i, j, k, l, m, n}, {single, twice}}};
    queue_work(NULL, run_kernel, queued);
    return CUDA_SUCCESS;
}
