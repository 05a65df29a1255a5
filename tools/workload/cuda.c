/* The workload on a real card. The kernels are PTX, which the driver compiles, so building this
 * needs no nvcc. */
#include "core/error.h"
#include "core/lock.h"
#include "core/options.h"
#include "ctx/device/device.h"
#include "ctx/runtime/cuda_driver.h"
#include "workload/workload.h"

/* Walks the 8-byte words with the whole grid, then the odd bytes with thread 0. */
#define WALK(name, word_step, byte_step)                                                           \
    ".visible .entry " name "(.param .u64 ptr, .param .u64 size, .param .u64 pattern) {\n"         \
    "  .reg .u64 base, end, words_end, at, stride, value, seen, first;\n"                          \
    "  .reg .u32 block, width, thread, blocks; .reg .pred stop, bad;\n"                            \
    "  ld.param.u64 base, [ptr]; ld.param.u64 end, [size]; ld.param.u64 value, [pattern];\n"       \
    "  add.u64 end, base, end; and.b64 words_end, end, -8; setp.ne.u64 bad, base, base;\n"         \
    "  mov.u32 block, %ctaid.x; mov.u32 width, %ntid.x; mov.u32 thread, %tid.x;\n"                 \
    "  mov.u32 blocks, %nctaid.x; mad.lo.u32 thread, block, width, thread;\n"                      \
    "  mul.lo.u32 blocks, blocks, width; mul.wide.u32 stride, blocks, 8;\n"                        \
    "  mul.wide.u32 first, thread, 8; add.u64 at, base, first;\n"                                  \
    "words: setp.ge.u64 stop, at, words_end; @stop bra tail;\n" word_step                          \
    "  add.u64 at, at, stride; bra words;\n"                                                       \
    "tail: setp.ne.u32 stop, thread, 0; @stop bra done; mov.u64 at, words_end;\n"                  \
    "bytes: setp.ge.u64 stop, at, end; @stop bra done;\n" byte_step                                \
    "  shr.u64 value, value, 8; add.u64 at, at, 1; bra bytes;\n"                                   \
    "done: @bad red.global.add.u64 [faults], 1; ret;\n}\n"

/* clang-format off */
static const char kernels[] =
    ".version 7.0\n.target sm_52\n.address_size 64\n"
    ".visible .global .u64 faults;\n"
    WALK("fill", "  st.u64 [at], value;\n", "  st.u8 [at], value;\n")
    WALK("check", "  ld.u64 seen, [at]; setp.ne.or.u64 bad, seen, value, bad;\n",
         "  ld.u8 seen, [at]; and.b64 first, value, 255; setp.ne.or.u64 bad, seen, first, bad;\n")
    ".visible .entry spin(.param .u64 span) {\n"
    "  .reg .u64 now, until; .reg .pred early;\n"
    "  ld.param.u64 until, [span]; mov.u64 now, %globaltimer; add.u64 until, until, now;\n"
    "again: mov.u64 now, %globaltimer; setp.lt.u64 early, now, until; @early bra again;\n"
    "  ret;\n}\n";
/* clang-format on */

#define WORKLOAD_FUNCTIONS(X)                                                                      \
    X(ModuleLoadData, 2000)                                                                        \
    X(ModuleGetFunction, 2000)                                                                     \
    X(ModuleGetGlobal, 3020)                                                                       \
    X(LaunchKernel, 4000)                                                                          \
    X(MemcpyDtoH, 3020)                                                                            \
    X(MemsetD8, 3020)                                                                              \
    X(StreamBeginCapture, 10010)                                                                   \
    X(StreamEndCapture, 10000)                                                                     \
    X(GraphInstantiateWithFlags, 11040)                                                            \
    X(GraphLaunch, 10000)                                                                          \
    X(GraphDestroy, 10000)                                                                         \
    X(GraphExecDestroy, 10000)

static struct driver {
    WORKLOAD_FUNCTIONS(DP_CUDA_MEMBER)
} cu;

#define CU(name, ...) DP_CU_IN(cu, name, __VA_ARGS__)

typedef struct module {
    CUfunction fill, check, spin;
    CUdeviceptr faults;
} module;

static pthread_mutex_t modules_lock = PTHREAD_MUTEX_INITIALIZER;
static module modules[DP_MAX_GPUS];

static devpool_status find_functions(struct driver *table)
{
    WORKLOAD_FUNCTIONS(DP_CUDA_LOAD)
    return DEVPOOL_OK;
}

static devpool_status load(module *m)
{
    CUmodule code;
    if (m->faults)
        return DEVPOOL_OK;
    if (!cu.GraphExecDestroy)
        DP_TRY(find_functions(&cu));
    DP_TRY(CU(ModuleLoadData, &code, kernels));
    DP_TRY(CU(ModuleGetFunction, &m->fill, code, "fill"));
    DP_TRY(CU(ModuleGetFunction, &m->check, code, "check"));
    DP_TRY(CU(ModuleGetFunction, &m->spin, code, "spin"));
    return CU(ModuleGetGlobal, &m->faults, NULL, code, "faults");
}

static devpool_status select_gpu(int gpu)
{
    dp_device *device;
    CUcontext context;
    DP_TRY(dp_device_of_gpu(&dp_gpu_runtime, gpu, &device));
    if (dp_gpu_runtime.enter != dp_cuda_table.enter)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "devpool's test kernels need a CUDA card");
    DP_TRY(DP_CU(DevicePrimaryCtxRetain, &context, gpu));
    DP_TRY(DP_CU(CtxSetCurrent, context));
    pthread_mutex_lock(&modules_lock);
    devpool_status status = load(&modules[gpu]);
    pthread_mutex_unlock(&modules_lock);
    return status;
}

static const module *current(void)
{
    CUdevice gpu = 0;
    dp_cu.CtxGetDevice(&gpu);
    return &modules[gpu];
}

static devpool_status walk(CUfunction kernel, devpool_stream stream, const void *ptr, size_t size,
                           uint64_t pattern)
{
    void *arguments[] = {&ptr, &size, &pattern};
    unsigned blocks = (unsigned)dp_min(size / (8 * DP_KIB) + 1, 8192);
    return CU(LaunchKernel, kernel, blocks, 1, 1, 256, 1, 1, 0, stream, arguments, NULL);
}

static devpool_status fill(devpool_stream stream, void *ptr, size_t size, uint64_t pattern)
{
    return walk(current()->fill, stream, ptr, size, pattern);
}

static devpool_status check(devpool_stream stream, const void *ptr, size_t size, uint64_t pattern)
{
    return walk(current()->check, stream, ptr, size, pattern);
}

static devpool_status spin(devpool_stream stream, uint64_t nanoseconds)
{
    void *arguments[] = {&nanoseconds};
    return CU(LaunchKernel, current()->spin, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}

static devpool_status faults(uint64_t *count)
{
    DP_TRY(dp_gpu_runtime.synchronize());
    DP_TRY(CU(MemcpyDtoH, count, current()->faults, sizeof *count));
    if (!*count)
        return DEVPOOL_OK;
    DP_TRY(CU(MemsetD8, current()->faults, 0, sizeof *count));
    dp_set_error("a block did not hold the bytes that were written to it");
    return dp_gpu_runtime.synchronize();
}

static devpool_status capture_begin(devpool_stream stream, dp_capture_mode mode)
{
    static const CUstreamCaptureMode modes[] = {
        [DP_CAPTURE_GLOBAL] = CU_STREAM_CAPTURE_MODE_GLOBAL,
        [DP_CAPTURE_THREAD_LOCAL] = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        [DP_CAPTURE_RELAXED] = CU_STREAM_CAPTURE_MODE_RELAXED};
    return CU(StreamBeginCapture, stream, modes[mode]);
}

static devpool_status capture_end(devpool_stream stream, void **out)
{
    CUgraph graph;
    CUgraphExec executable;
    DP_TRY(CU(StreamEndCapture, stream, &graph));
    devpool_status status = CU(GraphInstantiateWithFlags, &executable, graph, 0);
    cu.GraphDestroy(graph);
    if (status == DEVPOOL_OK)
        *out = executable;
    return status;
}

static devpool_status graph_launch(void *graph, devpool_stream stream)
{
    return CU(GraphLaunch, graph, stream);
}

static devpool_status graph_destroy(void *graph)
{
    return CU(GraphExecDestroy, graph);
}

const dp_workload dp_cuda_workload = {
    .runtime = &dp_gpu_runtime,
    .select = select_gpu,
    .fill = fill,
    .check = check,
    .spin = spin,
    .faults = faults,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};
