#include "view/gpus.h"
#include "cli/message.h"
#include "core/error.h"
#include <dlfcn.h>
#include <limits.h>
#include <stdbool.h>
#include <stdlib.h>

/* From nvml.h, which many CUDA installations lack. */
#define NVML_INSUFFICIENT_SIZE 7
#define NVML_MEMORY_V2 0x02000028u
#define NVML_NOT_AVAILABLE ULLONG_MAX
#define NVML_TEXT_SIZE 96

typedef struct nvml_memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
} nvml_memory;

typedef struct nvml_process {
    unsigned pid;
    unsigned long long used;
    unsigned gpu_instance, compute_instance;
} nvml_process;

typedef int nvml_lister(void *gpu, unsigned *count, nvml_process *processes);
typedef int nvml_namer(void *gpu, char *text, unsigned capacity);

static struct {
    int (*init)(void);
    const char *(*explain)(int error);
    int (*count)(unsigned *count);
    int (*handle)(unsigned index, void **gpu);
    nvml_namer *name, *uuid;
    int (*memory)(void *gpu, nvml_memory *memory);
    int (*utilization)(void *gpu, unsigned kernels_and_memory[2]);
    nvml_lister *compute, *graphics;
} nvml;

/* Gives NULL, or why NVML cannot be used. */
static json_t *load(void)
{
    static const struct {
        void *function;
        const char *name;
    } wanted[] = {
        {&nvml.init, "nvmlInit_v2"},
        {&nvml.explain, "nvmlErrorString"},
        {&nvml.count, "nvmlDeviceGetCount_v2"},
        {&nvml.handle, "nvmlDeviceGetHandleByIndex_v2"},
        {&nvml.name, "nvmlDeviceGetName"},
        {&nvml.uuid, "nvmlDeviceGetUUID"},
        {&nvml.memory, "nvmlDeviceGetMemoryInfo_v2"},
        {&nvml.utilization, "nvmlDeviceGetUtilizationRates"},
        {&nvml.compute, "nvmlDeviceGetComputeRunningProcesses_v3"},
        {&nvml.graphics, "nvmlDeviceGetGraphicsRunningProcesses_v3"},
    };
    static bool ready;
    if (ready)
        return NULL;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return json_string("NVIDIA's libnvidia-ml.so.1 cannot be loaded");
    /* In a shell that has a cap, the shim's hooks would give the cap as the GPU's size. */
    void *(*find)(void *, const char *);
    *(void **)&find = dlsym(RTLD_DEFAULT, "devpool_preload_dlsym");
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        if (!(*(void **)wanted[i].function = (find ? find : dlsym)(library, wanted[i].name)))
            return json_sprintf("this driver's NVML lacks %s", wanted[i].name);
    int error = nvml.init();
    ready = !error;
    return error ? json_sprintf("NVML: %s", nvml.explain(error)) : NULL;
}

static json_t *text_of(nvml_namer *get, void *gpu)
{
    char text[NVML_TEXT_SIZE + 1] = "";
    return json_text(get(gpu, text, NVML_TEXT_SIZE) ? NULL : text);
}

static json_t *find_process(const json_t *report, const char *list, unsigned pid)
{
    EACH_AT (process, report, list)
        if (count_at(process, "pid") == pid &&
            !json_is_true(json_object_get(process, "other_pid_namespace")))
            return process;
    return NULL;
}

static void add_use(json_t *report, const json_t *gpu, const nvml_process *listed)
{
    json_t *process = find_process(report, "processes", listed->pid);
    if (!process && !(process = find_process(report, "other_processes", listed->pid))) {
        process = json_pack("{sIs[]}", "pid", (json_int_t)listed->pid, "gpus");
        json_array_append_new(json_object_get(report, "other_processes"), process);
    }
    /* A process that both computes and draws is in both lists, each time with all its memory. */
    EACH_AT (use, process, "gpus")
        if (count_at(use, "index") == count_at(gpu, "index"))
            return;
    json_t *used = listed->used == NVML_NOT_AVAILABLE ? json_null() : json_count(listed->used);
    json_array_append_new(json_object_get(process, "gpus"),
                          json_pack("{sOsOso}", "index", json_object_get(gpu, "index"), "uuid",
                                    json_object_get(gpu, "uuid"), "used_bytes", used));
}

static int add_uses(json_t *report, const json_t *gpu, void *handle, nvml_lister *list)
{
    nvml_process *listed = NULL;
    unsigned count = 0;
    int error = NVML_INSUFFICIENT_SIZE;
    /* More may start between two calls. */
    for (int attempt = 0; attempt < 4 && error == NVML_INSUFFICIENT_SIZE; attempt++) {
        count = 2 * count + 64;
        listed = resize_or_exit(listed, count, sizeof *listed);
        error = list(handle, &count, listed);
    }
    for (unsigned i = 0; !error && i < count; i++)
        add_use(report, gpu, &listed[i]);
    free(listed);
    return error;
}

/* A figure that the driver withholds, or that a lost GPU cannot give, is null. */
static void add_gpu(json_t *report, unsigned index)
{
    json_t *gpu = json_pack("{sIsnsnsnsnsnsn}", "index", (json_int_t)index, "name", "uuid",
                            "total_bytes", "used_bytes", "free_bytes", "busy_percent");
    nvml_memory memory = {.version = NVML_MEMORY_V2};
    unsigned busy[2];
    void *handle;
    int error = nvml.handle(index, &handle);
    json_array_append_new(json_object_get(report, "gpus"), gpu);
    if (!error) {
        json_put(gpu, "name", text_of(nvml.name, handle));
        json_put(gpu, "uuid", text_of(nvml.uuid, handle));
        if (!nvml.utilization(handle, busy))
            json_put(gpu, "busy_percent", json_count(busy[0]));
        if (!(error = nvml.memory(handle, &memory))) {
            json_put(gpu, "total_bytes", json_count(memory.total));
            json_put(gpu, "used_bytes", json_count(memory.used));
            json_put(gpu, "free_bytes", json_count(memory.free));
        }
        int unlisted = add_uses(report, gpu, handle, nvml.compute);
        error = error ? error : unlisted;
        add_uses(report, gpu, handle, nvml.graphics);
    }
    json_put(gpu, "error", json_text(error ? nvml.explain(error) : NULL));
}

void gpus_add(json_t *report)
{
    unsigned count = 0;
    json_t *problem = load();
    int error = problem ? 0 : nvml.count(&count);
    if (error)
        problem = json_sprintf("NVML: %s", nvml.explain(error));
    json_put(report, "other_processes", json_array());
    json_put(report, "gpus", json_array());
    json_put(report, "gpus_error", problem ? problem : json_null());
    EACH_AT (process, report, "processes")
        json_put(process, "gpus", json_array());
    for (unsigned index = 0; !error && index < count; index++)
        add_gpu(report, index);
}

devpool_status gpus_find(const char *number, char *uuid, size_t capacity)
{
    json_t *report = json_object();
    gpus_add(report);
    const json_t *gpu = json_array_get(json_object_get(report, "gpus"), strtoul(number, NULL, 10));
    const char *problem = gpu ? text_at(gpu, "error") : text_at(report, "gpus_error");
    devpool_status status = DEVPOOL_OK;
    if (*text_at(gpu, "uuid"))
        snprintf(uuid, capacity, "%s", text_at(gpu, "uuid"));
    else
        status = dp_fail(DEVPOOL_ERROR_NO_DEVICE, "GPU %s cannot be found: %s", number,
                         *problem ? problem : "'devpool stats' lists the GPUs");
    json_decref(report);
    return status;
}
