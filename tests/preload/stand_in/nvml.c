/* A stand-in for libnvidia-ml.so.1, which knows of this process only. */
#include "stand_in.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static const char uuids[GPUS][48] = {"GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0",
                                     "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"};

/* A card's handle is its UUID. */
static size_t used_on(const char *gpu)
{
    size_t (*used)(int) = NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver)
        *(void **)&used = dlsym(driver, "stand_in_used");
    return used ? used(gpu != uuids[0]) : 0;
}

EXPORTED int nvmlInit_v2(void)
{
    return 0;
}

EXPORTED int nvmlDeviceGetHandleByUUID(const char *uuid, const char **gpu)
{
    *gpu = uuids[strcmp(uuid, uuids[0]) != 0];
    return strcmp(uuid, *gpu) != 0;
}

EXPORTED int nvmlDeviceGetHandleByIndex_v2(unsigned index, const char **gpu)
{
    *gpu = uuids[index % GPUS];
    return 0;
}

EXPORTED int nvmlDeviceGetUUID(const char *gpu, char *uuid, unsigned capacity)
{
    snprintf(uuid, capacity, "%s", gpu);
    return 0;
}

EXPORTED int nvmlDeviceGetIndex(const char *gpu, unsigned *index)
{
    *index = gpu != uuids[0];
    return 0;
}

EXPORTED int nvmlDeviceGetMemoryInfo(const char *gpu, unsigned long long memory[3])
{
    memory[0] = GPU_BYTES;
    memory[2] = used_on(gpu);
    memory[1] = memory[0] - memory[2];
    return 0;
}

EXPORTED int nvmlDeviceGetMemoryInfo_v2(const char *gpu, unsigned long long memory[5])
{
    memory[1] = GPU_BYTES + MIB;
    memory[2] = MIB;
    memory[4] = used_on(gpu);
    memory[3] = GPU_BYTES - memory[4];
    return 0;
}

EXPORTED int nvmlDeviceGetComputeRunningProcesses_v3(const char *gpu, unsigned *count,
                                                     unsigned long long process[3])
{
    *count = 1;
    process[0] = (unsigned)getpid();
    process[1] = used_on(gpu);
    return 0;
}
