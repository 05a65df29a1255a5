/* The stand-in's cards, contexts, streams and captures. */
#include "stand_in.h"
#include <stdint.h>
#include <string.h>

#define MOST 256

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
bool initialised;

static struct CUctx_st contexts[MOST]; /* the primary ones first */
static struct CUstream_st streams[MOST];
static struct CUgraph_st graphs[MOST];
static int context_count = GPUS, stream_count, graph_count, work_count;
static unsigned long long ids;
static struct work {
    CUcontext context;
    CUhostFn run;
    void *arg;
} works[MOST];

static _Thread_local CUcontext stack[16];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode thread_mode;
static _Thread_local CUstream per_thread;

CUcontext current(void)
{
    return stack[depth];
}

CUstream stream_of(CUstream handle)
{
    static struct CUstream_st legacy;
    if (handle == CU_STREAM_PER_THREAD && !per_thread)
        per_thread = &streams[stream_count++];
    if (handle > CU_STREAM_PER_THREAD)
        return handle;
    handle = handle == CU_STREAM_PER_THREAD ? per_thread : &legacy;
    handle->context = current();
    return handle;
}

CUstream live_stream(CUstream handle)
{
    CUstream stream = stream_of(handle);
    require(!stream->id || (stream->context->active && stream->context->id == stream->context_id),
            "a stream has outlived its context");
    return stream;
}

void queue_work(CUstream handle, CUhostFn run, void *arg)
{
    require(work_count < MOST, "too much work is queued");
    works[work_count++] = (struct work){stream_of(handle)->context, run, arg};
}

bool run_work(CUcontext context, bool peers_too)
{
    int kept = 0, before = work_count;
    for (int i = 0; i < work_count; i++) {
        CUcontext its = works[i].context;
        if (!context || its == context || its->owner == context ||
            (peers_too && its->reaches_peers))
            works[i].run(works[i].arg);
        else
            works[kept++] = works[i];
    }
    work_count = kept;
    return kept < before;
}

bool ruin_captures(bool only_global)
{
    bool any = false;
    for (CUstream s = streams; s < streams + stream_count; s++) {
        if (s->capture && (!only_global || s->mode == CU_STREAM_CAPTURE_MODE_GLOBAL)) {
            s->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
            any = true;
        }
    }
    return any;
}

bool forbidden(void)
{
    return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && ruin_captures(true);
}

static void note_fork(void)
{
    pthread_mutex_init(&driver_lock, NULL);
    initialised = false;
}

void report_lookups(void);

API(Init, unsigned flags)
{
    report_lookups();
    pthread_mutex_lock(&driver_lock);
    if (!initialised)
        pthread_atfork(NULL, NULL, note_fork);
    initialised = true;
    pthread_mutex_unlock(&driver_lock);
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

API(DriverGetVersion, int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

API(GetErrorName, CUresult error, const char **name)
{
    *name = error ? "a stand-in's error" : "CUDA_SUCCESS";
    return CUDA_SUCCESS;
}

API(DeviceGetCount, int *count)
{
    ENTER;
    *count = GPUS;
    return CUDA_SUCCESS;
}

API(DeviceGetName, char *name, int capacity, CUdevice gpu)
{
    snprintf(name, (size_t)capacity, "Stand-in %d", gpu);
    return CUDA_SUCCESS;
}

API(DeviceGetUuid_v2, CUuuid *uuid, CUdevice gpu)
{
    memset(uuid, 0xa0 + gpu, sizeof *uuid);
    return CUDA_SUCCESS;
}

API(DeviceTotalMem_v2, size_t *bytes, CUdevice gpu)
{
    ENTER;
    *bytes = GPU_BYTES;
    return gpu < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

API(DeviceGetAttribute, int *value, CUdevice_attribute attribute, CUdevice gpu)
{
    (void)gpu;
    *value = attribute == CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT
                 ? 512
                 : attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
                       attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    return CUDA_SUCCESS;
}

API(DeviceCanAccessPeer, int *can, CUdevice gpu, CUdevice peer)
{
    *can = gpu != peer;
    return CUDA_SUCCESS;
}

static CUcontext begin(CUcontext context, int gpu)
{
    if (!context->active)
        *context = (struct CUctx_st){true, false, gpu, context->references, ++ids, context};
    return context;
}

static void end(CUcontext context)
{
    run_work(context, false);
    free_context_memory(context);
    for (CUstream s = streams; s < streams + stream_count; s++)
        if (s->context == context)
            s->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    context->active = false;
}

API(DevicePrimaryCtxRetain, CUcontext *context, CUdevice gpu)
{
    ENTER;
    (*context = begin(&contexts[gpu], gpu))->references++;
    return CUDA_SUCCESS;
}

API(DevicePrimaryCtxRelease_v2, CUdevice gpu)
{
    ENTER;
    if (!contexts[gpu].references)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!--contexts[gpu].references)
        end(&contexts[gpu]);
    return CUDA_SUCCESS;
}

API(DevicePrimaryCtxReset_v2, CUdevice gpu)
{
    ENTER;
    end(&contexts[gpu]);
    return CUDA_SUCCESS;
}

API(DevicePrimaryCtxGetState, CUdevice gpu, unsigned *flags, int *active)
{
    ENTER;
    *flags = 0;
    *active = contexts[gpu].active;
    return CUDA_SUCCESS;
}

API(CtxCreate_v2, CUcontext *context, unsigned flags, CUdevice gpu)
{
    ENTER;
    (void)flags;
    stack[++depth] = *context = begin(&contexts[context_count++], gpu);
    return CUDA_SUCCESS;
}

API(CtxDestroy_v2, CUcontext context)
{
    ENTER;
    end(context);
    depth -= current() == context;
    return CUDA_SUCCESS;
}

/* A green context needs resources and a description of them, but the stand-in has no use for one.
 */
API(DeviceGetDevResource, void)
{
    return CUDA_SUCCESS;
}

API(DevResourceGenerateDesc, void)
{
    return CUDA_SUCCESS;
}

API(GreenCtxCreate, CUcontext *green, void *description, CUdevice gpu)
{
    ENTER;
    (void)description;
    (*green = begin(&contexts[context_count++], gpu))->owner = begin(&contexts[gpu], gpu);
    return CUDA_SUCCESS;
}

API(CtxFromGreenCtx, CUcontext *context, CUcontext green)
{
    *context = green;
    return CUDA_SUCCESS;
}

API(GreenCtxDestroy, CUcontext green)
{
    ENTER;
    green->active = false;
    return CUDA_SUCCESS;
}

API(CtxGetCurrent, CUcontext *context)
{
    ENTER;
    *context = current();
    return CUDA_SUCCESS;
}

API(CtxSetCurrent, CUcontext context)
{
    stack[depth] = context;
    return CUDA_SUCCESS;
}

API(CtxPushCurrent_v2, CUcontext context)
{
    stack[++depth] = context;
    return CUDA_SUCCESS;
}

API(CtxPopCurrent_v2, CUcontext *context)
{
    *context = stack[depth--];
    return CUDA_SUCCESS;
}

API(CtxGetDevice, CUdevice *gpu)
{
    ENTER_CONTEXT;
    *gpu = current()->gpu;
    return CUDA_SUCCESS;
}

API(CtxGetId, CUcontext context, unsigned long long *id)
{
    ENTER;
    *id = context->id;
    return context->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

API(CtxEnablePeerAccess, CUcontext peer, unsigned flags)
{
    ENTER_CONTEXT;
    current()->reaches_peers = true;
    return peer && !flags ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(CtxSynchronize, void)
{
    ENTER_CONTEXT;
    if (ruin_captures(false))
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    run_work(current(), false);
    note_synchronised();
    return CUDA_SUCCESS;
}

API(StreamCreate, CUstream *stream, unsigned flags)
{
    ENTER_CONTEXT;
    (void)flags;
    require(stream_count < MOST, "too many streams were made");
    *(*stream = &streams[stream_count++]) =
        (struct CUstream_st){current(), .id = ++ids, .context_id = current()->id};
    return CUDA_SUCCESS;
}

API(CtxGetStreamPriorityRange, int *least, int *greatest)
{
    *least = *greatest = 0;
    return CUDA_SUCCESS;
}

API(StreamGetId, CUstream stream, unsigned long long *id)
{
    ENTER;
    *id = live_stream(stream)->id;
    return CUDA_SUCCESS;
}

API(StreamDestroy_v2, CUstream stream)
{
    ENTER;
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

API(StreamSynchronize, CUstream stream)
{
    ENTER;
    run_work(stream_of(stream)->context, false);
    note_synchronised();
    return CUDA_SUCCESS;
}

API(StreamGetCtx, CUstream stream, CUcontext *context)
{
    ENTER;
    *context = stream_of(stream)->context;
    return stream_of(stream)->capture && ruin_captures(false)
               ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
               : CUDA_SUCCESS;
}

API(LaunchHostFunc, CUstream stream, CUhostFn run, void *arg)
{
    ENTER;
    queue_work(stream, run, arg);
    return CUDA_SUCCESS;
}

API(ThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return CUDA_SUCCESS;
}

API(StreamIsCapturing, CUstream stream, CUstreamCaptureStatus *state)
{
    ENTER;
    *state = stream_of(stream)->capture;
    return CUDA_SUCCESS;
}

API(StreamGetCaptureInfo, CUstream stream, CUstreamCaptureStatus *state, cuuint64_t *id)
{
    ENTER;
    *state = stream_of(stream)->capture;
    if (id)
        *id = (uintptr_t)stream_of(stream)->graph;
    return CUDA_SUCCESS;
}

API(GraphCreate, CUgraph *graph, unsigned flags)
{
    ENTER;
    (void)flags;
    *graph = &graphs[graph_count++];
    return CUDA_SUCCESS;
}

API(StreamBeginCapture_v2, CUstream handle, CUstreamCaptureMode mode)
{
    ENTER;
    CUstream stream = stream_of(handle);
    if (handle < CU_STREAM_PER_THREAD || stream->capture)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->mode = mode;
    stream->graph = &graphs[graph_count++];
    return CUDA_SUCCESS;
}

API(StreamEndCapture, CUstream handle, CUgraph *graph)
{
    ENTER;
    CUstream stream = stream_of(handle);
    CUstreamCaptureStatus was = stream->capture;
    stream->capture = CU_STREAM_CAPTURE_STATUS_NONE;
    *graph = stream->graph;
    return was == CU_STREAM_CAPTURE_STATUS_ACTIVE ? CUDA_SUCCESS
           : was                                  ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                                  : CUDA_ERROR_ILLEGAL_STATE;
}

/* Other forms of the above. */
#define FORM(symbol, parameters, call)                                                             \
    API(symbol, UNPACK parameters)                                                                 \
    {                                                                                              \
        return api_##call;                                                                         \
    }
#define UNPACK(...) __VA_ARGS__
#define PER_THREAD(stream) ((stream) ? (stream) : CU_STREAM_PER_THREAD)
#define IGNORED __attribute__((unused))

/* clang-format off */
FORM(DevicePrimaryCtxRelease, (CUdevice gpu), DevicePrimaryCtxRelease_v2(gpu))
FORM(DevicePrimaryCtxReset, (CUdevice gpu), DevicePrimaryCtxReset_v2(gpu))
FORM(CtxCreate_v3, (CUcontext *c, IGNORED void *p, IGNORED int n, unsigned flags, CUdevice gpu),
     CtxCreate_v2(c, flags, gpu))
FORM(CtxCreate_v4, (CUcontext *c, IGNORED void *p, unsigned flags, CUdevice gpu),
     CtxCreate_v2(c, flags, gpu))
FORM(CtxDestroy, (CUcontext c), CtxDestroy_v2(c))
FORM(CtxDetach, (CUcontext c), CtxDestroy_v2(c))
FORM(StreamCreateWithPriority, (CUstream *s, unsigned flags), StreamCreate(s, flags))
FORM(StreamDestroy, (CUstream s), StreamDestroy_v2(s))
FORM(StreamBeginCapture, (CUstream s), StreamBeginCapture_v2(s, 0))
FORM(StreamBeginCapture_ptsz, (CUstream s), StreamBeginCapture_v2(PER_THREAD(s), 0))
FORM(StreamBeginCapture_v2_ptsz, (CUstream s, CUstreamCaptureMode mode),
     StreamBeginCapture_v2(PER_THREAD(s), mode))
FORM(StreamBeginCaptureToGraph, (CUstream s, IGNORED CUgraph g, IGNORED void *after,
     IGNORED void *edges, IGNORED size_t n, CUstreamCaptureMode mode),
     StreamBeginCapture_v2(s, mode))
FORM(StreamBeginCaptureToGraph_ptsz, (CUstream s, IGNORED CUgraph g, IGNORED void *after,
     IGNORED void *edges, IGNORED size_t n, CUstreamCaptureMode mode),
     StreamBeginCapture_v2(PER_THREAD(s), mode))
FORM(StreamEndCapture_ptsz, (CUstream s, CUgraph *graph), StreamEndCapture(PER_THREAD(s), graph))
/* clang-format on */
