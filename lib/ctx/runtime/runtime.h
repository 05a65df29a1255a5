/* The table through which every GPU call goes. CUDA, HIP and the simulated device each fill one. */
#ifndef DP_CTX_RUNTIME_RUNTIME_H
#define DP_CTX_RUNTIME_RUNTIME_H

#include <devpool/context.h>

typedef enum dp_capture_mode {
    DP_CAPTURE_GLOBAL,
    DP_CAPTURE_THREAD_LOCAL,
    DP_CAPTURE_RELAXED
} dp_capture_mode;

typedef struct dp_gpu_info {
    char description[128];
    unsigned char uuid[16];
    size_t total_bytes;
    size_t page_size; /* 0 if the card cannot map pages */
    bool exports_pages;
} dp_gpu_info;

/* What `enter` changed, for `leave` to put back. */
typedef struct dp_scope {
    int gpu; /* the one that was current */
    int capture_mode;
    bool switched;
} dp_scope;

typedef struct dp_ipc_handle {
    unsigned char bytes[64];
} dp_ipc_handle;

/* A function that fails sets the last error. After the driver has shut down at exit, all fail with
 * NO_DEVICE. */
typedef struct dp_runtime {
    const char *name; /* the first part of its devices' names */

    /* Nothing after this may be read until it has succeeded. It can be repeated. */
    devpool_status (*start)(int *gpus);
    int dlpack_type;  /* DLPack's DLDeviceType for its cards */
    size_t alignment; /* of its plain allocations, if that is more than 256; textures need it */

    /* These, like `start`, need no current card and create no context. */
    devpool_status (*gpu_info)(int gpu, dp_gpu_info *info);
    devpool_status (*gpu_current)(int *gpu);
    bool (*gpu_active)(int gpu);
    void (*gpu_forget)(int gpu); /* its context is about to be reset; may be NULL */
    bool (*can_access_peer)(int gpu, int peer);

    /* Makes a card current, in relaxed capture mode, until `leave`. */
    devpool_status (*enter)(int gpu, dp_scope *scope);
    void (*leave)(const dp_scope *scope);

    /* These need a current card only for the default streams. `stream_identify` gives the id only
     * if there is no capture. `stream_gpu` must not be asked of a capturing stream. */
    devpool_status (*stream_capture)(devpool_stream stream, uint64_t *capture);
    devpool_status (*stream_identify)(devpool_stream stream, uint64_t *id, uint64_t *capture);
    devpool_status (*stream_gpu)(devpool_stream stream, int *gpu);

    /* The rest act on the current card. */
    devpool_status (*memory_info)(size_t *free_bytes, size_t *total_bytes);
    devpool_status (*memory_alloc)(size_t size, void **ptr);
    devpool_status (*memory_free)(void *ptr);
    devpool_status (*peer_enable)(int owner); /* reach what `memory_alloc` gave on `owner` */
    devpool_status (*host_alloc)(size_t size, void **ptr);
    devpool_status (*host_free)(void *ptr);
    devpool_status (*host_register)(void *ptr, size_t size);
    devpool_status (*host_unregister)(void *ptr);

    devpool_status (*address_reserve)(size_t size, void **address);
    devpool_status (*address_free)(void *address, size_t size);
    devpool_status (*page_create)(int gpu, size_t size, uint64_t *page);
    /* A page in host memory near `gpu`, which maps like any other. May be NULL. */
    devpool_status (*host_page_create)(int gpu, size_t size, uint64_t *page);
    devpool_status (*page_release)(uint64_t page);
    devpool_status (*page_map)(void *address, size_t size, uint64_t page);
    devpool_status (*page_access)(void *address, size_t size, int gpu, bool allow);
    devpool_status (*page_unmap)(void *address, size_t size);

    devpool_status (*page_export)(uint64_t page, int *fd);
    devpool_status (*page_import)(int fd, uint64_t *page);
    devpool_status (*ipc_export)(void *ptr, dp_ipc_handle *handle);
    devpool_status (*ipc_open)(const dp_ipc_handle *handle, void **ptr);
    devpool_status (*ipc_close)(void *ptr);

    /* Created streams do not synchronise with the legacy stream. */
    devpool_status (*stream_create)(bool high_priority, devpool_stream *stream);
    devpool_status (*stream_destroy)(devpool_stream stream);
    devpool_status (*stream_synchronize)(devpool_stream stream);
    devpool_status (*stream_query)(devpool_stream stream, bool *done);
    devpool_status (*stream_wait)(devpool_stream stream, void *event);
    devpool_status (*copy)(void *to, const void *from, size_t size, devpool_stream stream);
    devpool_status (*copy_peer)(void *to, int to_gpu, const void *from, int from_gpu, size_t size,
                                devpool_stream stream);
    devpool_status (*fill)(void *to, unsigned char byte, size_t size, devpool_stream stream);
    devpool_status (*event_create)(void **event);
    devpool_status (*event_destroy)(void *event);
    devpool_status (*event_record)(void *event, devpool_stream stream);
    devpool_status (*event_query)(void *event, bool *done);
    devpool_status (*event_synchronize)(void *event);

    /* For events that note when they complete. Both must have completed. */
    devpool_status (*event_create_timed)(void **event);
    devpool_status (*event_elapsed)(void *start, void *end, uint64_t *nanoseconds);

    /* Both cover destroyed streams, and ruin any open capture. */
    devpool_status (*event_record_all)(void *event);
    devpool_status (*synchronize)(void);

    /* Has `gone` called, on any thread, when the graph that `stream` is being captured into, its
     * executables and their launches are all gone. It must not call the runtime. After a failure
     * it is never called. */
    devpool_status (*graph_retain)(devpool_stream stream, void (*gone)(void *), void *arg);
} dp_runtime;

/* The calls that every runtime has under their own names, for filling in its table. */
/* clang-format off */
#define DP_RUNTIME_CALLS(X) \
    X(stream_capture) X(stream_gpu) X(memory_info) X(memory_alloc) X(memory_free) X(peer_enable) \
    X(host_alloc) X(host_free) X(host_register) X(address_reserve) X(page_import) X(ipc_export) \
    X(ipc_open) X(stream_create) X(stream_destroy) X(stream_synchronize) X(stream_wait) \
    X(stream_query) X(copy) X(copy_peer) X(fill) X(event_create) X(event_destroy) \
    X(event_record) X(event_query) X(event_synchronize) X(event_elapsed) X(event_record_all) \
    X(synchronize) X(graph_retain)
/* clang-format on */
#define DP_OWN_CALL(name) .name = (name),

/* Gives the result of `call`, made with `gpu` current. */
#define DP_ON_GPU(runtime, gpu, call)                                                              \
    __extension__({                                                                                \
        dp_scope scope_;                                                                           \
        devpool_status status_ = (runtime)->enter(gpu, &scope_);                                   \
        if (status_ == DEVPOOL_OK) {                                                               \
            status_ = (call);                                                                      \
            (runtime)->leave(&scope_);                                                             \
        }                                                                                          \
        status_;                                                                                   \
    })
#define DP_RETURN_ON_GPU(runtime, gpu, call) return DP_ON_GPU(runtime, gpu, call)

/* The legacy and per-thread streams, whose handles mean something else on every card. */
static inline bool dp_stream_is_default(devpool_stream stream)
{
    return (uintptr_t)stream <= (uintptr_t)DEVPOOL_STREAM_PER_THREAD;
}

/* DEVPOOL_NO_STREAM, DEVPOOL_STREAM_OWNER and DEVPOOL_STREAM_USES, which the driver must not see.
 */
static inline bool dp_stream_is_none(devpool_stream stream)
{
    return (uintptr_t)stream >= UINTPTR_MAX - 2;
}

/* Drivers give the time between events in milliseconds. */
static inline uint64_t dp_nanoseconds_of(float milliseconds)
{
    return milliseconds > 0 ? (uint64_t)(milliseconds * 1e6) : 0;
}

/* Defines a runtime's stream_identify, as one function because it is on the fast path. Asking a
 * capturing stream for its id would ruin the capture, so the order matters. */
#define DP_DEFINE_STREAM_IDENTIFY(ask_capture, ask_id)                                             \
    static devpool_status stream_identify(devpool_stream stream, uint64_t *id, uint64_t *capture)  \
    {                                                                                              \
        devpool_status status = ask_capture(stream, capture);                                      \
        return status != DEVPOOL_OK || *capture ? status : ask_id(stream, id);                     \
    }

/* Without a toolkit at build time, or its driver at run time, `start` fails with NO_DEVICE. */
extern dp_runtime dp_gpu_runtime;
extern const dp_runtime dp_sim_runtime;

/* What dp_gpu_runtime is filled from. */
extern const dp_runtime dp_cuda_table, dp_hip_table;

/* Whether the machine has AMD's driver, or the process HIP. Loading HIP to find out is slow. */
bool dp_hip_is_present(void);

/* For `graph_retain`. A user object's destructor runs even if the graph never took the object, so
 * it is armed only once the graph has. Running it frees it. */
typedef struct dp_destructor {
    void (*gone)(void *);
    void *arg;
} dp_destructor;
void dp_destructor_run(void *arg);

#endif
