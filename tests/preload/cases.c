/* Usage: cases CASE | cases list [stand-in] | cases obey | cases read-ipc HANDLE */
#include "cases.h"
#include <devpool/limit.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A real context's own memory moves by this much, as the driver loads code and page tables. */
#define DRIFT (24 * MIB)

CUcontext primary;
bool on_stand_in;

static const char *running;
static atomic_int failures;
static long long context_bytes; /* negative if the driver does not tell */

void expect_within(long long value, long long least, long long most, const char *what,
                   const char *file, int line)
{
    if (value >= least && value <= most)
        return;
    fprintf(stderr, "%s: %s:%d: %s is %lld, not %lld to %lld\n", running, basename(file), line,
            what, value, least, most);
    failures++;
}

void expect_equal(long long value, long long wanted, const char *what, const char *file, int line)
{
    expect_within(value, wanted, wanted, what, file, line);
}

void *symbol_of(const char *library, const char *name, bool hooked)
{
    void *(*find)(void *, const char *) = dlsym, *handle = dlopen(library, RTLD_NOW);
    if (!hooked)
        *(void **)&find = dlsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
    return handle ? find(handle, name) : NULL;
}

void *nvml_gpu(void)
{
    int (*start)(void) = symbol_of("libnvidia-ml.so.1", "nvmlInit_v2", false);
    int (*find)(char *, void **) =
        symbol_of("libnvidia-ml.so.1", "nvmlDeviceGetHandleByUUID", false);
    char text[48] = "GPU", *end = text + 3;
    void *gpu;
    CUuuid uuid;
    OK(cuDeviceGetUuid_v2(&uuid, 0));
    for (int i = 0; i < 16; i++)
        end += sprintf(end, !i || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x",
                       (unsigned char)uuid.bytes[i]);
    return start && !start() && !find(text, &gpu) ? gpu : NULL;
}

/* What the driver says that this process has on card 0, or -1. */
static long long driver_figure(void)
{
    struct {
        unsigned pid;
        unsigned long long used, instances;
    } processes[512];
    unsigned count = 512;
    int (*list)(void *, unsigned *, void *) =
        symbol_of("libnvidia-ml.so.1", "nvmlDeviceGetComputeRunningProcesses_v3", false);
    void *gpu = nvml_gpu();
    if (gpu && !list(gpu, &count, processes))
        for (unsigned i = 0; i < count; i++)
            if (processes[i].pid == (unsigned)getpid())
                return (long long)processes[i].used;
    return -1;
}

size_t charged(const char *scope)
{
    devpool_limit_info info = {.struct_size = sizeof info};
    OK(DEVPOOL(devpool_limit_get)(scope, &info));
    return info.held_bytes;
}

void expect_held(size_t least, size_t most, const char *file, int line)
{
    long long drift = on_stand_in ? 0 : DRIFT;
    expect_within((long long)charged("gpu:0"), (long long)least, (long long)most, "the charge",
                  file, line);
    if (context_bytes >= 0)
        expect_within(driver_figure() - context_bytes, (long long)least - drift,
                      (long long)most + drift, "the driver's figure", file, line);
}

CUdeviceptr allocated(size_t size)
{
    CUdeviceptr address = 0;
    OK(cuMemAlloc(&address, size));
    return address;
}

CUstream new_stream(void)
{
    CUstream stream = NULL;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    return stream;
}

CUcontext new_context(CUdevice gpu)
{
    CUresult (*create)(CUcontext *, unsigned, CUdevice) =
        symbol_of("libcuda.so.1", "cuCtxCreate_v2", true);
    CUcontext context = NULL;
    OK(create(&context, 0, gpu));
    return context;
}

unsigned long long identity(CUdeviceptr address)
{
    unsigned long long id = 0;
    OK(cuPointerGetAttribute(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, address));
    return id;
}

bool is_pooling(void)
{
    unsigned long long ids[2];
    for (int i = 0; i < 2; i++) {
        CUdeviceptr block = allocated(2 * MIB);
        ids[i] = identity(block);
        OK(cuMemFree(block));
    }
    return ids[0] == ids[1];
}

static void finish_late(void *done)
{
    usleep(on_stand_in ? 0 : 50000);
    *(atomic_bool *)done = true;
}

void start_work(atomic_bool *done)
{
    *done = false;
    OK(cuLaunchHostFunc(new_stream(), finish_late, done));
}

void on_other_thread(void *(*run)(void *), void *arg)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, run, arg));
    OK(pthread_join(thread, NULL));
}

/* Lines of "alloc MIB", "create MIB", "free" (the last block) or "info"; each gets a line back. */
static void obey(void)
{
    CUmemAllocationProp on_gpu = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr block = 0, last = 0;
    for (char line[64]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        size_t size = strtoul(line + strcspn(line, " "), NULL, 10) * MIB, total;
        if (*line == 'i' && cuMemGetInfo(&size, &total) == CUDA_SUCCESS)
            printf("%zu %zu\n", size / MIB, total / MIB);
        else
            printf("%d\n", *line == 'a'   ? cuMemAlloc(&block, size)
                           : *line == 'c' ? cuMemCreate(&handle, size, &on_gpu, 0)
                                          : cuMemFree(last));
        last = block ? block : last;
    }
}

static void read_ipc(const char *text)
{
    CUresult (*open_handle)(CUdeviceptr *, CUipcMemHandle, unsigned) =
        symbol_of("libcuda.so.1", "cuIpcOpenMemHandle_v2", true);
    CUresult (*copy)(void *, CUdeviceptr, size_t) =
        symbol_of("libcuda.so.1", "cuMemcpyDtoH_v2", true);
    CUipcMemHandle handle;
    CUdeviceptr address = 0;
    unsigned char bytes[2] = {0};
    for (size_t i = 0; i < sizeof handle.reserved; i++)
        handle.reserved[i] = (char)((text[2 * i] - 'a') << 4 | (text[2 * i + 1] - 'a'));
    OK(open_handle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    OK(copy(bytes, address, 1));
    OK(copy(bytes + 1, address + 3 * MIB - 1, 1));
    EQUAL(bytes[0] * 256 + bytes[1], 0x5a5a);
}

static bool visit_cases(const char *name, bool lists, bool with_stand_in)
{
    const test_case *const lists_of_cases[] = {pooled_cases, counted_cases, process_cases};
    for (size_t i = 0; i < sizeof lists_of_cases / sizeof *lists_of_cases; i++) {
        for (const test_case *c = lists_of_cases[i]; c->name; c++) {
            if (lists && (with_stand_in || !c->needs_stand_in))
                puts(c->name);
            if (!lists && !strcmp(c->name, name))
                return c->run(), true;
        }
    }
    return lists;
}

int main(int argc, char **argv)
{
    running = argc > 1 ? argv[1] : "";
    if (!strcmp(running, "list"))
        return !visit_cases(NULL, true, argc > 2);
    if (cuInit(0) != CUDA_SUCCESS)
        return 77;
    on_stand_in = symbol_of("libcuda.so.1", "stand_in_used", true);
    OK(cuDevicePrimaryCtxRetain(&primary, 0));
    OK(cuCtxSetCurrent(primary));
    if (!strcmp(running, "obey")) {
        obey();
    } else if (!strcmp(running, "read-ipc") && argc > 2) {
        read_ipc(argv[2]);
    } else {
        context_bytes = driver_figure();
        EQUAL(visit_cases(running, false, false), true);
        printf("%s: %s%s\n", running, failures ? "FAILED" : "passed",
               context_bytes < 0 ? ", without the driver's figures" : "");
    }
    return failures > 0;
}
