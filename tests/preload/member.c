/* A program for --swap and --overflow on the stand-in. It reads lines of a command and a number,
 * and answers each with a number: what the command is to tell, or else its CUresult. */
#include "launch.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define WRONG (-1)
#define TRY(call)                                                                                  \
    do {                                                                                           \
        long result_ = (call);                                                                     \
        if (result_)                                                                               \
            return result_;                                                                        \
    } while (0)

/* A block begins with the record of its latest launch. */
typedef struct block {
    CUdeviceptr address;
    size_t size;
    CUcontext context;
    launch_record record;
    bool is_ordered;
    CUmemGenericAllocationHandle handle; /* of one that the program has mapped */
} block;

static block blocks[16], *last = blocks; /* the first is not used */
static CUstream stream;
static atomic_long launches;

static CUcontext current(void)
{
    CUcontext context = NULL;
    cuCtxGetCurrent(&context);
    return context;
}

/* Writes the block, or compares it with what was written. No two of its pages are alike. */
static long visit(const block *b, bool writes)
{
    static uint64_t wanted[MIB / 8], found[MIB / 8];
    for (size_t offset = 0; offset < b->size; offset += MIB) {
        size_t size = b->size - offset < MIB ? b->size - offset : MIB;
        memset(wanted, getpid() | 1, MIB);
        for (size_t i = 0; i < MIB / 8; i += 64)
            wanted[i] = b->address + offset + i;
        if (!offset)
            memcpy(wanted, &b->record, sizeof b->record);
        TRY(writes ? cuMemcpy(b->address + offset, (uintptr_t)wanted, size)
                   : cuMemcpy((uintptr_t)found, b->address + offset, size));
        if (!writes && memcmp(wanted, found, size) != 0)
            return WRONG;
    }
    return 0;
}

static long check(size_t unused)
{
    (void)unused;
    for (const block *b = last; b > blocks; b--)
        TRY(visit(b, false));
    return 0;
}

static long keep(CUdeviceptr address, size_t size, bool is_ordered)
{
    *++last = (block){address, size, current(), .is_ordered = is_ordered};
    return visit(last, true);
}

/* It ends inside a page. */
static long plain(size_t mib)
{
    CUdeviceptr address;
    TRY(cuMemAlloc(&address, mib * MIB - 1000));
    return keep(address, mib * MIB - 1000, false);
}

static long pitched(size_t mib)
{
    CUdeviceptr address;
    size_t pitch;
    TRY(cuMemAllocPitch(&address, &pitch, 1000, mib * 1024, 4));
    return keep(address, pitch * mib * 1024, false);
}

static long ordered(size_t mib)
{
    CUdeviceptr address;
    TRY(cuMemAllocAsync(&address, mib * MIB, stream));
    return keep(address, mib * MIB, true);
}

/* As cudart's threads do, which make no context current until a call needs one. */
static long ordered_without_context(size_t mib)
{
    CUdeviceptr scratch, address;
    CUcontext context = current();
    TRY(cuCtxSetCurrent(NULL));
    TRY(cuMemAllocAsync(&scratch, MIB, stream));
    TRY(cuMemFreeAsync(scratch, stream));
    TRY(cuMemAllocAsync(&address, mib * MIB, stream));
    TRY(current() ? WRONG : (long)cuCtxSetCurrent(context));
    return keep(address, mib * MIB, true);
}

static long own_pages(size_t mib)
{
    const CUmemLocation gpu = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = gpu};
    CUmemAccessDesc access = {gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address;
    TRY(cuMemCreate(&handle, mib * MIB, &properties, 0));
    TRY(cuMemAddressReserve(&address, mib * MIB, 0, 0, 0));
    TRY(cuMemMap(address, mib * MIB, 0, handle, 0));
    TRY(cuMemSetAccess(address, mib * MIB, &access, 1));
    TRY(keep(address, mib * MIB, false));
    last->handle = handle;
    return 0;
}

static long use_handle(size_t use)
{
    enum {
        RETAIN,
        REMAP,
        MAP_TWICE,
        EXPORT,
        BIND
    };
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult (*bind)(uint64_t, size_t, uint64_t) = dlsym(RTLD_DEFAULT, "cuMulticastBindMem");
    CUmemGenericAllocationHandle handle;
    CUdeviceptr address = last->address;
    if (use == EXPORT)
        return cuMemExportToShareableHandle(&(int){0}, last->handle,
                                            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (use == BIND)
        return bind(0, 0, last->handle);
    if (use == RETAIN) {
        TRY(cuMemRetainAllocationHandle(&handle, (void *)address));
        TRY(cuMemGetAllocationPropertiesFromHandle(&(CUmemAllocationProp){0}, handle));
        return handle == last->handle ? (long)cuMemRelease(handle) : WRONG;
    }
    TRY(use == REMAP ? cuMemUnmap(address, last->size)
                     : cuMemAddressReserve(&address, last->size, 0, 0, 0));
    TRY(cuMemMap(address, last->size, 0, last->handle, 0));
    return cuMemSetAccess(address, last->size, &access, 1);
}

static long open_other_driver(size_t unused)
{
    char path[] = "/dev/shm/gdrdrvXXXXXX";
    (void)unused;
    return mkstemp(path) < 0 || unlink(path);
}

static long load_module(size_t mib)
{
    CUmodule module;
    return cuModuleLoadData(&module, &(size_t){mib * MIB});
}

/* Frees the block that has this many after it. */
static long free_block(size_t later)
{
    block *b = last - later;
    TRY(b->handle ? cuMemRelease(b->handle) : CUDA_SUCCESS);
    TRY(b->handle       ? cuMemUnmap(b->address, b->size)
        : b->is_ordered ? cuMemFreeAsync(b->address, stream)
                        : cuMemFree(b->address));
    memmove(b, b + 1, later * sizeof *b);
    last--;
    return 0;
}

static long free_mib(size_t unused)
{
    size_t free_bytes, total_bytes;
    (void)unused;
    return cuMemGetInfo(&free_bytes, &total_bytes) ? WRONG : (long)(free_bytes / MIB);
}

/* By the driver's own books, which it takes no call through the gate to read. */
static long resident_mib(size_t gpu)
{
    size_t (*used)(int) = dlsym(RTLD_DEFAULT, "stand_in_used");
    return (long)(used((int)gpu) / MIB);
}

static long use_primary(size_t gpu)
{
    CUcontext context;
    TRY(cuDevicePrimaryCtxRetain(&context, (int)gpu));
    TRY(cuCtxSetCurrent(context));
    return cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
}

static long make_context(size_t gpu)
{
    CUresult (*create)(CUcontext *, unsigned, CUdevice) = dlsym(RTLD_DEFAULT, "cuCtxCreate_v2");
    CUcontext context;
    TRY(create(&context, 0, (int)gpu));
    return cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
}

/* Resets the primary context, or destroys another. */
static long end_context(size_t resets)
{
    CUcontext context = current();
    while (last > blocks && last->context == context)
        last--;
    return resets ? cuDevicePrimaryCtxReset(0) : cuCtxDestroy(context);
}

static long reach_last_block(size_t unused)
{
    (void)unused;
    return cuCtxEnablePeerAccess(last->context, 0);
}

static long open_ordered_memory(size_t peer)
{
    CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = (int)peer},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemoryPool pool;
    TRY(cuDeviceGetDefaultMemPool(&pool, 0));
    return cuMemPoolSetAccess(pool, &access, 1);
}

static long launch_on(block *b, __typeof__(launch) *caller, future_launch *function)
{
    long serial = ++launches;
    for (size_t i = 0; i < sizeof b->record.words / sizeof(long); i++)
        b->record.words[i] = -(serial << 40) - (long)i;
    b->record.reals[0] = (double)(serial % 1000) + 0.5;
    b->record.reals[1] = (double)serial / 7;
    return caller ? (long)caller(function, b->address, &b->record) : WRONG;
}

/* By one of the ways in which a program comes by a function. */
static long launch_by(size_t way)
{
    enum {
        LINKED,
        LIBRARY,
        DLSYM,
        DLSYM_NEXT,
        PROC_ADDRESS
    };
    void *function = NULL;
    if (way == LIBRARY)
        return launch_on(last, dlsym(dlopen("liblaunch.so", RTLD_NOW), "launch"), NULL);
    if (way == PROC_ADDRESS)
        TRY(cuGetProcAddress("cuFutureLaunch", &function, 12000, 0, NULL));
    else if (way != LINKED)
        function =
            dlsym(way == DLSYM ? dlopen("libcuda.so.1", RTLD_NOW) : RTLD_NEXT, "cuFutureLaunch");
    return function || way == LINKED ? launch_on(last, launch, function) : WRONG;
}

static atomic_bool is_spinning;

static long launch_and_compare(block *b)
{
    launch_record found;
    TRY(cuCtxSetCurrent(b->context));
    do {
        TRY(launch_on(b, launch, NULL));
        usleep(100);
        TRY(cuMemcpy((uintptr_t)&found, b->address, sizeof found));
        TRY(memcmp(found.words, b->record.words, sizeof found.words) ? WRONG : 0);
    } while (is_spinning);
    return 0;
}

static void *run_spinner(void *b)
{
    return (void *)launch_and_compare(b);
}

/* Starts or ends a thread for each block, which keeps launching work on it. */
static long spin(size_t starts)
{
    static pthread_t threads[sizeof blocks / sizeof *blocks];
    is_spinning = starts;
    for (block *b = last; b > blocks; b--) {
        void *result = NULL;
        TRY(starts ? pthread_create(&threads[b - blocks], NULL, run_spinner, b)
                   : pthread_join(threads[b - blocks], &result));
        TRY((long)result);
    }
    return 0;
}

static long capture(size_t begins)
{
    CUgraph graph;
    return begins ? cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)
                  : cuStreamEndCapture(stream, &graph);
}

static long describe_at(const block *b, CUdeviceptr address)
{
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                   CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_CONTEXT,
                                   CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    CUdeviceptr base, start;
    size_t size, range;
    CUcontext context;
    unsigned type, type_alone;
    int gpu;
    TRY(cuMemGetAddressRange(&base, &size, address));
    TRY(cuPointerGetAttributes(5, asked, (void *[]){&start, &range, &context, &type, &gpu},
                               address));
    TRY(cuPointerGetAttribute(&type_alone, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address));
    return base == b->address && start == base && size == b->size && range == size &&
                   context == b->context && type == CU_MEMORYTYPE_DEVICE && type_alone == type &&
                   gpu == 0
               ? 0
               : WRONG;
}

/* Whether the driver seems to know each block as one allocation on card 0. */
static long describe(size_t unused)
{
    (void)unused;
    for (const block *b = last; b > blocks; b--) {
        TRY(describe_at(b, b->address));
        TRY(describe_at(b, b->address + b->size - 1));
    }
    return 0;
}

/* Takes a handle for legacy IPC, or one for another device. */
static long export_last(size_t as_dma_buf)
{
    CUipcMemHandle handle;
    return as_dma_buf ? cuMemGetHandleForAddressRange(&handle, last->address, last->size,
                                                      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0)
                      : cuIpcGetMemHandle(&handle, last->address);
}

/* What a launch gives in a forked child. */
static long launch_in_child(size_t unused)
{
    int status;
    pid_t child = fork();
    (void)unused;
    if (!child)
        _exit((int)launch_on(last, launch, NULL));
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : WRONG;
}

/* How many of the ways to a function that is not hooked lead straight into the driver. */
static long count_direct(size_t unused)
{
    void *found[] = {(void *)cuMemcpy, dlsym(RTLD_DEFAULT, "cuMemcpy"), NULL};
    long count = 0;
    Dl_info info;
    (void)unused;
    TRY(cuGetProcAddress("cuMemcpy", &found[2], 12000, 0, NULL) ? WRONG : 0);
    for (size_t i = 0; i < 3; i++)
        count += dladdr(found[i], &info) && !strstr(info.dli_fname, "libdevpool");
    return count;
}

static const struct {
    const char *name;
    long (*run)(size_t number);
} commands[] = {
    {"alloc", plain},           {"pitch", pitched},
    {"async", ordered},         {"create", own_pages},
    {"module", load_module},    {"free", free_block},
    {"check", check},           {"info", free_mib},
    {"resident", resident_mib}, {"primary", use_primary},
    {"context", make_context},  {"end", end_context},
    {"peer", reach_last_block}, {"access", open_ordered_memory},
    {"launch", launch_by},      {"spin", spin},
    {"capture", capture},       {"describe", describe},
    {"export", export_last},    {"fork", launch_in_child},
    {"direct", count_direct},   {"bare", ordered_without_context},
    {"handle", use_handle},     {"open", open_other_driver},
};

int main(void)
{
    if (cuInit(0) || use_primary(0))
        return 1;
    for (char line[64]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        size_t length = strcspn(line, " \n"), i = 0;
        size_t number = strtoul(line + length, NULL, 10);
        line[length] = '\0';
        while (strcmp(commands[i].name, line) != 0)
            if (++i == sizeof commands / sizeof *commands)
                return 1;
        printf("%ld\n", commands[i].run(number));
    }
    return 0;
}
