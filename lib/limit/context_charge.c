#include "limit/context_charge.h"

#include "core/error.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_PROCESSES 512
/* For when the driver does not say. Contexts of current cards take about this. */
#define USUAL_CONTEXT (512 * DP_MIB)

/* NVML's nvmlProcessInfo_t. */
typedef struct nvml_process {
    unsigned pid;
    unsigned long long used_bytes;
    unsigned gpu_instance, compute_instance;
} nvml_process;

typedef struct census {
    bool taken;
    unsigned count;
    nvml_process processes[MOST_PROCESSES];
} census;

static void take_census(void *nvml, const dp_device *gpu, census *c)
{
    int (*find)(const char *, void **), (*list)(void *, unsigned *, nvml_process *);
    *(void **)&find = dlsym(nvml, "nvmlDeviceGetHandleByUUID");
    *(void **)&list = dlsym(nvml, "nvmlDeviceGetComputeRunningProcesses_v3");
    dp_uuid_text uuid = dp_uuid_of(gpu), instance = uuid;
    memcpy(instance.text, "MIG", 3);
    void *handle;
    c->count = MOST_PROCESSES;
    c->taken = find && list && (!find(uuid.text, &handle) || !find(instance.text, &handle)) &&
               !list(handle, &c->count, c->processes) && c->count <= MOST_PROCESSES;
}

static const nvml_process *find_process(const census *c, unsigned pid)
{
    for (unsigned i = 0; c->taken && i < c->count; i++)
        if (c->processes[i].pid == pid)
            return &c->processes[i];
    return NULL;
}

/* Some drivers list a container's processes by their ids on the host. If the context has only just
 * been made, and one process has appeared since, that is this one. */
static const nvml_process *find_self(const census *before, const census *after)
{
    const nvml_process *self = find_process(after, (unsigned)getpid());
    if (self && !find_process(before, self->pid))
        return self;
    self = NULL;
    for (unsigned i = 0; before->taken && after->taken && i < after->count; i++) {
        if (find_process(before, after->processes[i].pid))
            continue;
        if (self)
            return NULL;
        self = &after->processes[i];
    }
    return self;
}

static void *started_nvml;

static void start_nvml(void)
{
    int (*start)(void) = NULL;
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (nvml)
        *(void **)&start = dlsym(nvml, "nvmlInit_v2");
    started_nvml = start && !start() ? nvml : NULL;
}

static void *open_nvml(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_nvml);
    return started_nvml;
}

bool dp_gpu_holders(const dp_device *gpu, dp_holders *others)
{
    void *nvml = gpu->runtime == &dp_gpu_runtime ? open_nvml() : NULL;
    census *c = nvml ? calloc(1, sizeof *c) : NULL;
    if (c)
        take_census(nvml, gpu, c);
    /* If it is not listed, the ids are of another PID namespace, and one of them is its own. */
    bool listed = c && find_process(c, (unsigned)getpid());
    for (unsigned i = 0; listed && i < c->count; i++) {
        const nvml_process *p = &c->processes[i];
        if (p->pid != (unsigned)getpid() && p->used_bytes <= gpu->info.total_bytes)
            dp_holders_add(others, (dp_holder){p->used_bytes, (pid_t)p->pid});
    }
    free(c);
    return listed;
}

static devpool_status measure(const dp_device *gpu, census *before, census *after, size_t *bytes)
{
    size_t free_bytes, total_bytes;
    void *nvml = open_nvml();
    if (nvml && !gpu->runtime->gpu_active(gpu->gpu))
        take_census(nvml, gpu, before);
    DP_TRY(DP_CALL(gpu, memory_info, &free_bytes, &total_bytes));
    if (nvml)
        take_census(nvml, gpu, after);

    size_t used = dp_excess(total_bytes, free_bytes);
    const nvml_process *self = find_self(before, after);
    bool known = self && self->used_bytes && self->used_bytes <= total_bytes;
    *bytes = known ? self->used_bytes : dp_min(used, USUAL_CONTEXT);
    if (!known)
        dp_log(DEVPOOL_LOG_WARNING,
               "the driver does not say what the context on %s takes, so %s is charged; "
               "DEVPOOL_CONTEXT_CHARGE can give a size",
               gpu->name, dp_size_format(*bytes).text);
    return DEVPOOL_OK;
}

devpool_status dp_context_size(const dp_device *gpu, size_t *bytes)
{
    const dp_option *option = dp_option_get(DP_OPTION_CONTEXT_CHARGE);
    *bytes = dp_size_resolve(option->size, gpu->info.total_bytes);
    if (!option->number || gpu->runtime == &dp_sim_runtime)
        return DEVPOOL_OK;
    census *two = calloc(2, sizeof *two);
    devpool_status status = two ? measure(gpu, two, two + 1, bytes) : dp_fail_metadata();
    free(two);
    return status;
}
