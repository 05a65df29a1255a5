/* The runtime behind gpu:N. At its first start it becomes CUDA's or, failing that, HIP's. */
#include "core/error.h"
#include "ctx/runtime/runtime.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pthread_once_t once = PTHREAD_ONCE_INIT;
static int gpu_count;
static char absence[DP_MESSAGE_MAX]; /* why there is no card */

/* Other threads may be reading `name` and `start`, so those stay. */
static bool try_table(const dp_runtime *table)
{
    size_t kept = offsetof(dp_runtime, start) + sizeof table->start;
    if (table->start(&gpu_count) != DEVPOOL_OK)
        return false;
    memcpy((char *)&dp_gpu_runtime + kept, (const char *)table + kept, sizeof *table - kept);
    return true;
}

static void choose(void)
{
    if (try_table(&dp_cuda_table))
        return;
#ifdef HAVE_HIP
    if (dp_hip_is_present() && try_table(&dp_hip_table))
        return;
#endif
    snprintf(absence, sizeof absence, "%s", devpool_last_error());
}

static devpool_status start(int *gpus)
{
    pthread_once(&once, choose);
    if (*absence)
        return dp_fail(DEVPOOL_ERROR_NO_DEVICE, "%s", absence);
    *gpus = gpu_count;
    return DEVPOOL_OK;
}

void dp_destructor_run(void *arg)
{
    dp_destructor *destructor = arg;
    if (destructor->gone)
        destructor->gone(destructor->arg);
    free(destructor);
}

dp_runtime dp_gpu_runtime = {.name = "gpu", .start = start};
