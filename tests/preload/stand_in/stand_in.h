/* A stand-in for libcuda.so.1: two cards of 4 GiB that keep the driver's books and rules. Only its
 * own copies and launches reach their data. A launch runs only when something waits for it, and the
 * process aborts at a touch of what is not mapped, or a use of what has ended with its context. */
#ifndef TESTS_PRELOAD_STAND_IN_H
#define TESTS_PRELOAD_STAND_IN_H

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define GPUS 2
#define MIB ((size_t)1 << 20)
#define GPU_BYTES (4096 * MIB)
#define EXPORTED __attribute__((visibility("default")))

/* Defines cu`symbol`, out of the reach of cuda.h's macros. */
#define API(symbol, ...)                                                                           \
    EXPORTED CUresult api_##symbol(__VA_ARGS__) __asm__("cu" #symbol);                             \
    CUresult api_##symbol(__VA_ARGS__)

/* Holds the driver's lock until the function returns. */
#define ENTER                                                                                      \
    __attribute__((cleanup(leave), unused)) int entered = pthread_mutex_lock(&driver_lock);        \
    if (!initialised)                                                                              \
    return CUDA_ERROR_NOT_INITIALIZED
#define ENTER_CONTEXT                                                                              \
    ENTER;                                                                                         \
    if (!current() || !current()->active)                                                          \
    return CUDA_ERROR_INVALID_CONTEXT

struct CUctx_st {
    bool active, reaches_peers;
    int gpu, references;
    unsigned long long id;
    CUcontext owner; /* of its memory and work: itself, unless it is a green context */
};

struct CUstream_st {
    CUcontext context;
    CUstreamCaptureStatus capture;
    CUstreamCaptureMode mode;
    CUgraph graph;
    unsigned long long id, context_id;
};

struct CUgraph_st {
    size_t live, peak;
};

extern pthread_mutex_t driver_lock;
extern bool initialised;

static inline void leave(const int *entered)
{
    (void)entered;
    pthread_mutex_unlock(&driver_lock);
}

static inline void require(bool condition, const char *fault)
{
    if (!condition) {
        fprintf(stderr, "stand-in CUDA: %s\n", fault);
        abort();
    }
}

/* contexts.c. The lock is held. */
CUcontext current(void);
CUstream stream_of(CUstream handle);
/* The same, for a stream whose context must not have ended since it was made. */
CUstream live_stream(CUstream handle);
void queue_work(CUstream handle, CUhostFn run, void *arg);
/* With NULL, that of all contexts. False if there was none. */
bool run_work(CUcontext context, bool peers_too);
/* False if none was open. */
bool ruin_captures(bool only_global);
/* Whether a global capture forbids this thread a call such as cuMemAlloc. If so, it is ruined. */
bool forbidden(void);

/* memory.c */
void free_context_memory(CUcontext context);
void note_synchronised(void);
/* Where the bytes are that a card sees at an address. Lowers `size` to those that lie together. */
char *bytes_at(CUdeviceptr address, int gpu, size_t *size);

#endif
