/* Stands in for CUDA's driver and runtime, so that the real PyTorch can be tested without a GPU.
 * Copies happen at once and kernels do nothing, but a test can stall a stream. Captures are
 * followed, and the process aborts if a destroyed stream is used, or the card is waited for during
 * a capture. */
#ifndef TESTS_TORCH_STAND_IN_H
#define TESTS_TORCH_STAND_IN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))
#define ALIAS(name, other) EXPORT extern __typeof__(other)(name) __attribute__((alias(#other)))
#define GPU_BYTES ((size_t)8 << 30)
#define CUDA_ERROR_OUT_OF_MEMORY 2
#define CUDA_ERROR_INVALID_VALUE 1
#define CUDA_ERROR_NOT_READY 600
#define CUDA_ERROR_NOT_SUPPORTED 801

typedef struct gpu_uuid {
    char bytes[16];
} gpu_uuid;

typedef struct user_object {
    struct user_object *next;
    void *arg;
    void (*destroy)(void *arg);
} user_object;

typedef struct graph {
    uint64_t id;
    bool open;
    int holders; /* the graph and its executables */
    user_object *objects;
} graph;

/* Streams and events are never freed, so that a late use is seen. */
typedef struct stream {
    uint64_t id;
    graph *capture;
    bool destroyed;
    uint64_t stall; /* the latest one that its work is behind, or 0 */
} stream;

typedef struct event {
    graph *capture;
    uint64_t stall;
} event;

static inline bool is_default(const stream *s)
{
    return (uintptr_t)s <= 2;
}

stream *alive(stream *s);
graph *capture_of(stream *s);
size_t gpu_free(void);
int record_over_gpu(void *context, event *e);

EXPORT int cuGetProcAddress_v2(const char *name, void (**function)(void), int version,
                               uint64_t flags, int *result);
EXPORT int cudaDeviceSynchronize(void);
EXPORT int cudaDeviceGetStreamPriorityRange(int *least, int *greatest);
EXPORT int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);
EXPORT int cudaStreamCreate(stream **s);
EXPORT int cudaStreamDestroy(stream *s);
EXPORT int cudaStreamIsCapturing(stream *s, int *status);
EXPORT int cudaStreamWaitEvent(stream *s, event *e);
EXPORT int cudaEventCreate(event **e);
EXPORT int cudaEventRecord(event *e, stream *s);
EXPORT int cudaEventQuery(event *e);
EXPORT int cudaEventSynchronize(event *e);
EXPORT int cudaStreamQuery(stream *s);
EXPORT int cudaStreamSynchronize(stream *s);

#endif
