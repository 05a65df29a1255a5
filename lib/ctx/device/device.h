/* The devices of a process. They are made on first use and never destroyed. */
#ifndef DP_CTX_DEVICE_DEVICE_H
#define DP_CTX_DEVICE_DEVICE_H

#include "core/options.h"
#include "ctx/runtime/runtime.h"
#include <stdatomic.h>

typedef enum dp_device_kind {
    DP_DEVICE_CPU,
    DP_DEVICE_PINNED,
    DP_DEVICE_GPU,
    DP_DEVICE_CUSTOM
} dp_device_kind;

typedef struct dp_device dp_device;

/* What the built-in contexts can do beyond devpool_context. Each member may be missing. */
typedef struct dp_context_extras {
    size_t alignment; /* that programs expect of the runtime's own allocations */
    /* Fails with DRIVER if the GPU has failed for good. */
    devpool_status (*probe)(const dp_device *device);
    /* In the order of `stream`; with none, at once. */
    devpool_status (*fill)(const dp_device *device, void *to, unsigned char byte, size_t size,
                           devpool_stream stream);
    devpool_status (*read)(const dp_device *device, void *to, const void *from, size_t size);
    /* Fails unless a GPU can be given access: to all plain allocations by the next function, which
     * creates a context on it, and to pages by the one after. Without those, it has access. */
    devpool_status (*admit_peer)(const dp_device *device, const dp_device *peer);
    devpool_status (*enable_peer)(const dp_device *device, int peer);
    devpool_status (*page_access)(const dp_device *device, void *address, size_t size, int peer,
                                  bool allow);
    devpool_status (*page_export)(const dp_device *device, uint64_t page, int *fd);
    devpool_status (*ipc_export)(const dp_device *device, void *ptr, dp_ipc_handle *handle);
    /* For moving live pages. The stream waits for no other, and no gate holds its copies up. */
    devpool_status (*host_page_create)(const dp_device *device, size_t size, uint64_t *page);
    devpool_status (*stream_create)(const dp_device *device, devpool_stream *stream);
    devpool_status (*stream_destroy)(const dp_device *device, devpool_stream stream);
    devpool_status (*copy)(const dp_device *device, void *to, const void *from, size_t size,
                           devpool_stream stream);
    bool is_pageable; /* it stands in for pinned memory, for lack of a GPU */
} dp_context_extras;

typedef enum dp_transfer_kind {
    DP_UPLOAD,
    DP_DOWNLOAD,
    DP_PEER_COPY, /* to the device, from a device */
    DP_SPILL,     /* device memory given up under pressure; its copy counts as a download too */
    DP_TRANSFER_KINDS
} dp_transfer_kind;

struct dp_device {
    struct dp_device *next;
    char name[32]; /* in its usual spelling */
    dp_device_kind kind;
    devpool_context context;
    dp_context_extras extras;
    void *state;
    const dp_runtime *runtime; /* of a card, or of pinned memory that is really page-locked */
    int gpu;
    dp_gpu_info info;
    _Atomic uint64_t transfers[DP_TRANSFER_KINDS], transferred_bytes[DP_TRANSFER_KINDS];
};

/* The counts are all that changes in a device once it is made, so its users hold it as const. */
static inline void dp_transfer_count(const dp_device *device, dp_transfer_kind kind, size_t bytes)
{
    ((dp_device *)device)->transfers[kind]++;
    ((dp_device *)device)->transferred_bytes[kind] += bytes;
}

dp_context_extras dp_extras_of(const dp_device *device);

/* Takes names in any letter case, with blanks around them; "gpu" and "sim" mean card 0, and
 * "cuda:N" means "gpu:N". Errors: NO_DEVICE, CONFIG, FORKED. */
devpool_status dp_device_get(const char *name, dp_device **device);
devpool_status dp_device_of_gpu(const dp_runtime *runtime, int gpu, dp_device **device);

/* Calls a function of the device's context. Users' contexts set no message, so one is made. */
#define DP_CALL(device, function, ...)                                                             \
    dp_device_explain(device, (device)->context.function((device)->state, __VA_ARGS__), #function)
devpool_status dp_device_explain(const dp_device *device, devpool_status status, const char *call);

/* Calls a function of a card's runtime, with that card current. */
#define DP_CALL_RUNTIME(device, function, ...)                                                     \
    DP_ON_GPU((device)->runtime, (device)->gpu, (device)->runtime->function(__VA_ARGS__))

typedef struct dp_uuid_text {
    char text[48];
} dp_uuid_text;

/* "GPU-...", "SIM-...", or nothing for a device that is not a card. */
dp_uuid_text dp_uuid_of(const dp_device *device);

/* The device's size. Creates no CUDA context. */
devpool_status dp_device_total(const dp_device *device, size_t *total_bytes);

devpool_status dp_fail_forked(void);
/* Fails with FORKED if the device did not survive a fork. */
devpool_status dp_device_usable(const dp_device *device);

/* Starts a runtime and counts its cards. Fails with FORKED in the child of a process that had
 * started it. */
devpool_status dp_runtime_start(const dp_runtime *runtime, int *gpus);

/* The runtime behind pinned memory and the cudaMalloc-style calls: DEVPOOL_RUNTIME. */
const dp_runtime *dp_default_runtime(void);

/* "jemalloc (prefixed)", "jemalloc (in the process)" or "libc". */
const char *dp_cpu_allocator_name(void);

/* The host's memory, or its cgroup's if that is less. */
devpool_status dp_host_memory(size_t *free_bytes, size_t *total_bytes);

/* Linux kills a process rather than refuse it memory, and locked pages cannot be reclaimed. So this
 * fails with OUT_OF_MEMORY unless that many can be locked, with some to spare. */
devpool_status dp_host_check_room(size_t bytes);

/* dp_host_memory, with /proc and /sys looked for under `root`. */
devpool_status dp_host_memory_under(const char *root, size_t *free_bytes, size_t *total_bytes);

#define DP_HUGE_PAGE (2 * DP_MIB)
/* MADV_POPULATE_WRITE of Linux 5.14, which older headers lack. */
#define DP_POPULATE_WRITE 23
#define DP_COLLAPSE 25

/* Brings in the pages of a new shared mapping as huge ones, on several cores if there are some.
 * Contents stay. No thread touches the area once this returns. */
void dp_prefault(void *area, size_t size);

/* Each fills in a zeroed device; a card's has its runtime and number set. */
devpool_status dp_cpu_init(dp_device *device);
devpool_status dp_pinned_init(dp_device *device);
devpool_status dp_gpu_init(dp_device *device);

#endif
