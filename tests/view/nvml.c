/* A stand-in for libnvidia-ml.so.1, with three GPUs of 80 GiB. The first two have the simulated
 * cards' UUIDs, the other way round, and the third has fallen off the bus.
 *
 * NVML_PROCESSES lists what is on them, as "KIND GPU PID BYTES" again and again. KIND is C for
 * computing or G for graphics. NVML_INIT_ERROR is what starting gives. */
#include <stdio.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))
#define INSUFFICIENT_SIZE 7
#define GPU_IS_LOST 15
#define VERSION_MISMATCH 25
#define TOTAL (80ull << 30)
#define RESERVED (1ull << 29)

typedef struct process {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} process;

static const unsigned gpus[] = {0, 1};

static int list(char kind, unsigned gpu, unsigned *count, process *found)
{
    unsigned capacity = *count;
    char *at = getenv("NVML_PROCESSES");
    for (*count = 0; at && *at; at += *at == ' ') {
        char its_kind = *at++;
        unsigned long its_gpu = strtoul(at, &at, 10);
        process listed = {.pid = (unsigned)strtoul(at, &at, 10)};
        listed.used = strtoull(at, &at, 10);
        if (its_kind == kind && its_gpu == gpu && ++*count <= capacity)
            found[*count - 1] = listed;
    }
    return *count > capacity ? INSUFFICIENT_SIZE : 0;
}

EXPORTED int nvmlInit_v2(void)
{
    const char *error = getenv("NVML_INIT_ERROR");
    return error ? (int)strtol(error, NULL, 10) : 0;
}

EXPORTED const char *nvmlErrorString(int error)
{
    return error == GPU_IS_LOST ? "GPU is lost" : "Driver/library version mismatch";
}

EXPORTED int nvmlDeviceGetCount_v2(unsigned *count)
{
    *count = 3;
    return 0;
}

EXPORTED int nvmlDeviceGetHandleByIndex_v2(unsigned index, const unsigned **gpu)
{
    *gpu = &gpus[index % 2];
    return index < 2 ? 0 : GPU_IS_LOST;
}

EXPORTED int nvmlDeviceGetName(const unsigned *gpu, char *name, unsigned capacity)
{
    snprintf(name, capacity,
             *gpu ? "NVIDIA H100 80GB HBM3" : "NVIDIA RTX PRO 6000 Blackwell Max-Q");
    return 0;
}

EXPORTED int nvmlDeviceGetUUID(const unsigned *gpu, char *uuid, unsigned capacity)
{
    snprintf(uuid, capacity, "SIM-00000000-0000-0000-0000-00000000000%u", 1 - *gpu);
    return 0;
}

EXPORTED int nvmlDeviceGetMemoryInfo_v2(const unsigned *gpu, unsigned long long memory[5])
{
    if (*(unsigned *)memory != 0x02000028)
        return VERSION_MISMATCH;
    memory[1] = TOTAL;
    memory[2] = RESERVED;
    memory[4] = (*gpu ? 60ull : 10ull) << 30;
    memory[3] = TOTAL - RESERVED - memory[4];
    return 0;
}

EXPORTED int nvmlDeviceGetUtilizationRates(const unsigned *gpu, unsigned rates[2])
{
    rates[0] = *gpu ? 97 : 0;
    rates[1] = 1;
    return 0;
}

EXPORTED int nvmlDeviceGetComputeRunningProcesses_v3(const unsigned *gpu, unsigned *count,
                                                     process *found)
{
    return list('C', *gpu, count, found);
}

EXPORTED int nvmlDeviceGetGraphicsRunningProcesses_v3(const unsigned *gpu, unsigned *count,
                                                      process *found)
{
    return list('G', *gpu, count, found);
}
