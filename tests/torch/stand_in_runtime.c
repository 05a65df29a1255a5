/* As much of CUDA's runtime as PyTorch needs to make, copy and capture tensors. Each function takes
 * the leading arguments of the real one. */
#include "stand_in.h"
#include <driver_types.h>
#include <stdio.h>
#include <string.h>

static atomic_uint_fast64_t last_id = 2;
static atomic_int open_captures;
/* Stalls are numbered, and end in order when the host waits. */
static atomic_uint_fast64_t last_stall, last_ended;
static stream default_stream;

EXPORT atomic_int stand_in_stream_waits;

static void require(bool condition, const char *fault)
{
    if (!condition) {
        fprintf(stderr, "stand-in CUDA: %s\n", fault);
        abort();
    }
}

stream *alive(stream *s)
{
    require(!s->destroyed, "a destroyed stream was used");
    return s;
}

graph *capture_of(stream *s)
{
    graph *g = is_default(s) ? NULL : alive(s)->capture;
    return g && g->open ? g : NULL;
}

static uint64_t *stall_of(stream *s)
{
    return &(is_default(s) ? &default_stream : alive(s))->stall;
}

EXPORT void stand_in_stall(stream *s)
{
    *stall_of(s) = ++last_stall;
}

static int end_stalls(uint64_t last)
{
    if (last > last_ended)
        last_ended = last;
    return 0;
}

static int nothing(void)
{
    return 0;
}

ALIAS(cudaGetLastError, nothing);
ALIAS(cudaPeekAtLastError, nothing);
ALIAS(cudaSetDevice, nothing);
ALIAS(cudaFree, nothing);
ALIAS(cudaFreeHost, nothing);
ALIAS(cudaEventDestroy, nothing);
ALIAS(cudaGraphLaunch, nothing);
ALIAS(cudaIpcGetEventHandle, nothing);
ALIAS(cudaThreadExchangeStreamCaptureMode, nothing);
ALIAS(cudaFuncSetAttribute, nothing);
ALIAS(cudaLaunchKernel, nothing);
ALIAS(cudaLaunchKernelExC, nothing);
/* NOLINTBEGIN(bugprone-reserved-identifier): nvcc's launches call these */
ALIAS(__cudaGetKernel, nothing);
ALIAS(__cudaLaunchKernel, nothing);
ALIAS(__cudaPushCallConfiguration, nothing);
ALIAS(__cudaPopCallConfiguration, nothing);
/* NOLINTEND(bugprone-reserved-identifier) */

EXPORT int cudaGetDevice(int *gpu)
{
    *gpu = 0;
    return 0;
}

EXPORT int cudaGetDeviceCount(int *count)
{
    *count = 1;
    return 0;
}

EXPORT int cudaDriverGetVersion(int *version)
{
    *version = 13000;
    return 0;
}

EXPORT int cudaGetDriverEntryPointByVersion(const char *name, void (**function)(void),
                                            unsigned version, uint64_t flags, int *result)
{
    return cuGetProcAddress_v2(name, function, (int)version, flags, result);
}

EXPORT int cudaGetDeviceProperties(struct cudaDeviceProp *gpu)
{
    *gpu = (struct cudaDeviceProp){.name = "stand-in",
                                   .totalGlobalMem = GPU_BYTES,
                                   .major = 9,
                                   .warpSize = 32,
                                   .multiProcessorCount = 1,
                                   .maxThreadsPerBlock = 1024,
                                   .maxThreadsPerMultiProcessor = 2048,
                                   .maxThreadsDim = {1024, 1024, 64},
                                   .maxGridSize = {INT32_MAX, 65535, 65535}};
    return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest)
{
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaDeviceSynchronize(void)
{
    require(!open_captures, "the card was waited for during a capture");
    return end_stalls(last_stall);
}

int record_over_gpu(void *context, event *e)
{
    (void)context;
    require(!open_captures, "an event was recorded over the card during a capture");
    *e = (event){.stall = last_stall};
    return 0;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = gpu_free();
    *total_bytes = GPU_BYTES;
    return 0;
}

EXPORT int cudaMalloc(void **ptr, size_t size)
{
    return posix_memalign(ptr, 512, size) ? CUDA_ERROR_OUT_OF_MEMORY : 0;
}

ALIAS(cudaHostAlloc, cudaMalloc);
ALIAS(cudaMallocHost, cudaMalloc);

/* PyTorch asks only about host memory, and all of that counts as pinned here. */
EXPORT int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes)
{
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeHost};
    return 0;
}

EXPORT int cudaMemcpyAsync(void *to, const void *from, size_t size)
{
    memmove(to, from, size);
    return 0;
}
ALIAS(cudaMemcpy, cudaMemcpyAsync);

EXPORT int cudaMemsetAsync(void *to, int byte, size_t size)
{
    memset(to, byte, size);
    return 0;
}

int cudaStreamCreate(stream **s)
{
    *s = calloc(1, sizeof **s);
    (*s)->id = ++last_id;
    return 0;
}

ALIAS(cudaStreamCreateWithPriority, cudaStreamCreate);

int cudaStreamDestroy(stream *s)
{
    alive(s)->destroyed = true;
    return 0;
}

int cudaStreamSynchronize(stream *s)
{
    require(!capture_of(s), "a capturing stream was waited for");
    return end_stalls(*stall_of(s));
}

int cudaStreamQuery(stream *s)
{
    return *stall_of(s) > last_ended ? CUDA_ERROR_NOT_READY : 0;
}

int cudaEventQuery(event *e)
{
    return e->stall > last_ended ? CUDA_ERROR_NOT_READY : 0;
}

int cudaEventSynchronize(event *e)
{
    return end_stalls(e->stall);
}

int cudaEventCreate(event **e)
{
    *e = calloc(1, sizeof **e);
    return 0;
}

ALIAS(cudaEventCreateWithFlags, cudaEventCreate);
ALIAS(cudaIpcOpenEventHandle, cudaEventCreate);

int cudaEventRecord(event *e, stream *s)
{
    *e = (event){capture_of(s), *stall_of(s)};
    return 0;
}

ALIAS(cudaEventRecordWithFlags, cudaEventRecord);

int cudaStreamWaitEvent(stream *s, event *e)
{
    require(!e->capture || e->capture->open, "an event of an ended capture was waited for");
    require(e->capture || !capture_of(s), "a capture waited for an event from outside it");
    if (e->capture)
        alive(s)->capture = e->capture;
    if (e->stall > *stall_of(s))
        *stall_of(s) = e->stall;
    stand_in_stream_waits++;
    return 0;
}

int cudaStreamIsCapturing(stream *s, int *status)
{
    *status = capture_of(s) != NULL;
    return 0;
}

EXPORT int cudaStreamGetCaptureInfo(stream *s, int *status, uint64_t *id)
{
    const graph *g = capture_of(s);
    if (id)
        *id = g ? g->id : 0;
    return cudaStreamIsCapturing(s, status);
}

EXPORT int cudaStreamBeginCapture(stream *s)
{
    alive(s)->capture = calloc(1, sizeof(graph));
    *s->capture = (graph){.id = ++last_id, .open = true, .holders = 1};
    open_captures++;
    return 0;
}

EXPORT int cudaStreamEndCapture(stream *s, graph **g)
{
    *g = s->capture;
    (*g)->open = false;
    open_captures--;
    return 0;
}

EXPORT int cudaGraphGetNodes(graph *g, void *nodes, size_t *count)
{
    (void)g, (void)nodes;
    *count = 1;
    return 0;
}

EXPORT int cudaGraphInstantiateWithFlags(graph **executable, graph *g)
{
    *executable = g;
    g->holders++;
    return 0;
}

EXPORT int cudaGraphDestroy(graph *g)
{
    for (user_object *object = --g->holders ? NULL : g->objects; object; object = object->next)
        object->destroy(object->arg);
    return 0;
}

ALIAS(cudaGraphExecDestroy, cudaGraphDestroy);
