/* The card's size, as CUDA and NVML tell it: the limit, with what is cached counted as free. */
#include "limit/limit.h"
#include "limit/pressure.h"
#include "preload/accounts.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NVML_SUCCESS 0
#define NVML_UUID_MAX 96

/* What the program is to see of a card. */
typedef struct allowance {
    dp_counter *counter; /* NULL if the process has none for the card */
    dp_room room;
    size_t idle; /* held, and given back if it is needed */
} allowance;

static allowance allowance_on(int gpu)
{
    allowance a = {.room.room = SIZE_MAX};
    const dp_account *account = dp_account_if_open(gpu);
    dp_device *device;
    dp_counter *counter;
    if (account) {
        counter = account->trimmable.counter;
        a.idle = dp_driver_pools_settle(account) + dp_wholes_cached(account->pool) +
                 dp_cuda_contexts_cached(gpu);
    } else if (dp_device_of_gpu(&dp_gpu_runtime, gpu, &device) == DEVPOOL_OK &&
               dp_counter_of_device(device, &counter) == DEVPOOL_OK) {
        dp_counter_join(counter);
    } else {
        return a; /* the first allocation will say why */
    }
    dp_counter_refresh(counter);
    a.counter = counter;
    a.room = dp_counter_room(counter);
    return a;
}

static size_t total_under(allowance a, size_t total_bytes)
{
    return a.room.limit ? dp_min(a.room.limit, total_bytes) : total_bytes;
}

static size_t free_under(allowance a, size_t free_bytes, size_t total_bytes)
{
    size_t room =
        a.counter ? dp_counter_free(a.counter, free_bytes) : dp_min(free_bytes, a.room.room);
    return dp_min(room + dp_excess(a.idle, a.room.excess), total_under(a, total_bytes));
}

CUresult dp_hook_MemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
    size_t gpu_free, gpu_total;
    dp_account *account;
    dp_cuda_context *context;
    bool is_own;
    int gpu;
    if (!dp_hooks_active() || !dp_cuda_context_current(&context, &gpu, &is_own))
        return dp_next.MemGetInfo_v2(free_bytes, total_bytes);
    dp_account_open(gpu, &account); /* which may charge the context */
    allowance a = allowance_on(gpu);
    CUresult result = dp_next.MemGetInfo_v2(&gpu_free, &gpu_total);
    if (result == CUDA_SUCCESS && free_bytes)
        *free_bytes = free_under(a, gpu_free, gpu_total);
    if (result == CUDA_SUCCESS && total_bytes)
        *total_bytes = total_under(a, gpu_total);
    return result;
}

CUresult dp_hook_DeviceTotalMem_v2(size_t *total_bytes, CUdevice gpu)
{
    CUresult result = dp_next.DeviceTotalMem_v2(total_bytes, gpu);
    if (result == CUDA_SUCCESS && dp_hooks_active())
        *total_bytes = total_under(allowance_on(gpu), *total_bytes);
    return result;
}

/* NVML's nvmlMemory_t and nvmlMemory_v2_t. */
typedef struct nvml_memory {
    unsigned long long total, free, used;
} nvml_memory;

typedef struct nvml_memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
} nvml_memory_v2;

static _Atomic(void *) nvml_info, nvml_info_v2, nvml_uuid, nvml_index;

/* The number that CUDA would give a card, or -1. It is taken to order cards as NVML does. */
static int visible_number(unsigned index, const char *uuid)
{
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    if (!entry)
        return (int)index;
    for (int gpu = 0; *(entry += strspn(entry, ", ")); gpu++) {
        char *end;
        size_t length = strcspn(entry, ", ");
        unsigned long number = strtoul(entry, &end, 10);
        if (end == entry + length ? number == index : !strncmp(entry, uuid, length))
            return gpu;
        entry += length;
    }
    return -1;
}

/* Programs ask NVML so that CUDA need not start, and they can still fork. So it is not started. */
static allowance allowance_of(void *handle, size_t total_bytes)
{
    int (*get_uuid)(void *, char *, unsigned) = nvml_uuid;
    int (*get_index)(void *, unsigned *) = nvml_index;
    char uuid[NVML_UUID_MAX] = "", scope[NVML_UUID_MAX];
    unsigned index = ~0u;
    dp_device *device;
    if (!get_uuid || get_uuid(handle, uuid, sizeof uuid) != NVML_SUCCESS ||
        dp_options_check() != DEVPOOL_OK)
        return (allowance){0};
    snprintf(scope, sizeof scope, "GPU%s", uuid + 3); /* in place of MIG */
    for (int gpu = 0; dp_hooks_active() && gpu < dp_hooks_gpus(); gpu++)
        if (dp_device_of_gpu(&dp_gpu_runtime, gpu, &device) == DEVPOOL_OK &&
            !strcmp(dp_uuid_of(device).text, scope))
            return allowance_on(gpu);
    if (get_index)
        get_index(handle, &index);
    return (allowance){.room = dp_gpu_room_unused(scope, visible_number(index, uuid), total_bytes)};
}

/* Without a limit or --swap, the figures are the whole card's, as ever. */
static bool restrict_to_limit(void *handle, nvml_memory *memory)
{
    allowance a = allowance_of(handle, memory->total);
    if (!a.room.limit && !(a.counter && dp_option_get(DP_OPTION_SWAP)->number))
        return false;
    memory->free = free_under(a, memory->free, memory->total);
    memory->total = total_under(a, memory->total);
    memory->used = memory->total - memory->free;
    return true;
}

static int hook_memory_info(void *handle, nvml_memory *memory)
{
    int (*original)(void *, nvml_memory *) = nvml_info;
    int result = original(handle, memory);
    if (result == NVML_SUCCESS)
        restrict_to_limit(handle, memory);
    return result;
}

static int hook_memory_info_v2(void *handle, nvml_memory_v2 *memory)
{
    int (*original)(void *, nvml_memory_v2 *) = nvml_info_v2;
    int result = original(handle, memory);
    if (result != NVML_SUCCESS)
        return result;
    nvml_memory seen = {memory->total, memory->free, memory->used};
    if (restrict_to_limit(handle, &seen))
        *memory = (nvml_memory_v2){memory->version, seen.total, 0, seen.free, seen.used};
    return result;
}

void *dp_nvml_hook(const char *symbol, void **original)
{
    void *nvml = dp_loaded_library("libnvidia-ml.so.1");
    if (!nvml)
        return NULL;
    nvml_uuid = dp_driver_symbol(nvml, "nvmlDeviceGetUUID");
    nvml_index = dp_driver_symbol(nvml, "nvmlDeviceGetIndex");
    if (!(*original = dp_driver_symbol(nvml, symbol)))
        return NULL;
    if (strcmp(symbol, "nvmlDeviceGetMemoryInfo") == 0) {
        nvml_info = *original;
        return (void *)hook_memory_info;
    }
    nvml_info_v2 = *original;
    return (void *)hook_memory_info_v2;
}
