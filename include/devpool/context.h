/* Devices, and the helper table that stands behind each of them.
 *
 * A device is named "cpu", "pinned", "gpu:N", "sim:N", or as it was registered. */
#ifndef DEVPOOL_CONTEXT_H
#define DEVPOOL_CONTEXT_H

#include <devpool/status.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cudaStream_t, or a stream of another context. NULL is the legacy default stream. */
typedef void *devpool_stream;

#define DEVPOOL_STREAM_LEGACY ((devpool_stream)0x1)
#define DEVPOOL_STREAM_PER_THREAD ((devpool_stream)0x2)
/* Names no stream: the call behaves like cudaMalloc or cudaFree. */
#define DEVPOOL_NO_STREAM ((devpool_stream)UINTPTR_MAX)

/* The host uses the memory directly. It counts towards the host limit, and a block is reused only
 * after the work on it has completed. */
#define DEVPOOL_CONTEXT_HOST 0x1u
/* NULL and DEVPOOL_STREAM_LEGACY name one stream that always exists and is never captured. */
#define DEVPOOL_CONTEXT_LEGACY_STREAM 0x2u

/* A context helper. Zero it, set struct_size, and fill the first group; each later group is given
 * whole or not at all. Functions may run on several threads at once and must not call devpool.
 * They return DEVPOOL_ERROR_OUT_OF_MEMORY when memory is short, which starts the pressure steps. */
typedef struct devpool_context {
    size_t struct_size;
    unsigned flags;

    /* Memory. Every result of `allocate` meets `alignment`, a power of two from 32 to 1 MiB. */
    size_t alignment;
    devpool_status (*memory_info)(void *state, size_t *free_bytes, size_t *total_bytes);
    devpool_status (*allocate)(void *state, size_t size, void **ptr);
    devpool_status (*free)(void *state, void *ptr, size_t size);

    /* Optional: what `allocate(size)` really takes from the device. Limits are charged this. */
    size_t (*footprint)(void *state, size_t size);

    /* Streams. `identify` gives a capturing stream's nonzero capture id; for any other stream it
     * gives capture 0 and an id that no other stream ever has. */
    devpool_status (*stream_identify)(void *state, devpool_stream stream, uint64_t *id,
                                      uint64_t *capture);
    devpool_status (*stream_wait)(void *state, devpool_stream stream, void *event);
    devpool_status (*event_create)(void *state, void **event);
    void (*event_destroy)(void *state, void *event);
    /* With DEVPOOL_NO_STREAM, covers the work of every stream, destroyed ones too. */
    devpool_status (*event_record)(void *state, void *event, devpool_stream stream);
    devpool_status (*event_query)(void *state, void *event, bool *done);
    devpool_status (*event_synchronize)(void *state, void *event);
    devpool_status (*synchronize)(void *state);

    /* Graphs. A hold is done once the graph that `stream` is being captured into, its executables
     * and their launches are all gone. */
    devpool_status (*graph_hold)(void *state, devpool_stream stream, void **hold);
    bool (*graph_done)(void *state, void *hold);
    void (*graph_release)(void *state, void *hold);

    /* Pages. Sizes and addresses are multiples of `page_size`, a power of two. A page may be
     * mapped at several addresses at once. `page_enable` makes newly mapped pages usable. It and
     * `page_unmap` may cover several whole, adjacent mappings. */
    size_t page_size;
    devpool_status (*address_reserve)(void *state, size_t size, void **address);
    devpool_status (*address_free)(void *state, void *address, size_t size);
    devpool_status (*page_create)(void *state, size_t size, uint64_t *page);
    devpool_status (*page_release)(void *state, uint64_t page);
    devpool_status (*page_map)(void *state, void *address, size_t size, uint64_t page);
    devpool_status (*page_enable)(void *state, void *address, size_t size);
    devpool_status (*page_unmap)(void *state, void *address, size_t size);

    /* Optional: the capture id alone, if that is cheaper than `stream_identify`. */
    devpool_status (*stream_capture)(void *state, devpool_stream stream, uint64_t *capture);
} devpool_context;

/* Adds a device. The table is copied; `state` must last as long as the process. The name is up to
 * 31 lower-case letters, digits, '_', '-' and ':', starting with a letter. Thread-safe.
 * Errors: INVALID (a bad or taken name, an incomplete group). */
DEVPOOL_API devpool_status devpool_context_register(const char *name,
                                                    const devpool_context *context, void *state);

typedef struct devpool_device_info {
    size_t struct_size; /* set by the caller */
    size_t total_bytes;
    char name[32];
    char description[128];
    char uuid[48]; /* "GPU-...", or empty */
} devpool_device_info;

/* Describes device number `index`, counting from 0: cpu, pinned, the GPUs, the simulated cards,
 * then registered ones. Creates no CUDA context. Thread-safe.
 * Errors: NO_DEVICE (past the last one), CONFIG. */
DEVPOOL_API devpool_status devpool_device_at(size_t index, devpool_device_info *info);

#ifdef __cplusplus
}
#endif
#endif
