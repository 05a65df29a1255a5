/* A program that is linked with -lcuda, and not with devpool. Each case
 * runs in a process of its own, under a limit of 256 MiB, on the stand-in and on a real card. */
#ifndef TESTS_PRELOAD_CASES_H
#define TESTS_PRELOAD_CASES_H

#include <cuda.h>
#include <stdatomic.h>
#include <stdbool.h>

#define MIB ((size_t)1 << 20)
#define LIMIT (256 * MIB)

typedef struct test_case {
    const char *name;
    void (*run)(void);
    bool needs_stand_in; /* for its second card, or its small size */
} test_case;

extern const test_case pooled_cases[], counted_cases[], process_cases[];
extern CUcontext primary; /* of card 0; current when a case begins */
extern bool on_stand_in;

/* A case goes on after a failure, so that one run on a card tells everything. */
void expect_within(long long value, long long least, long long most, const char *what,
                   const char *file, int line);
#define WITHIN(value, least, most)                                                                 \
    expect_within((long long)(value), (long long)(least), (long long)(most), #value, __FILE__,     \
                  __LINE__)
void expect_equal(long long value, long long wanted, const char *what, const char *file, int line);
#define EQUAL(value, wanted)                                                                       \
    expect_equal((long long)(value), (long long)(wanted), #value, __FILE__, __LINE__)
#define OK(call) expect_equal(call, CUDA_SUCCESS, #call, __FILE__, __LINE__)
#define REFUSED(call) expect_equal(call, CUDA_ERROR_OUT_OF_MEMORY, #call, __FILE__, __LINE__)

/* That card 0 is charged this much, and that the driver's own figure agrees. */
void expect_held(size_t least, size_t most, const char *file, int line);
#define HELD_WITHIN(least, most) expect_held(least, most, __FILE__, __LINE__)
#define HELD(bytes) HELD_WITHIN(bytes, bytes)

/* NOLINTBEGIN(bugprone-macro-parentheses) */
/* A function of the library that the shim has brought in; of the driver, past the shim. */
#define DEVPOOL(name) ((__typeof__(name) *)symbol_of(NULL, #name, true))
#define UNHOOKED(name) ((__typeof__(name) *)symbol_of("libcuda.so.1", #name, false))
/* NOLINTEND(bugprone-macro-parentheses) */
void *symbol_of(const char *library, const char *name, bool hooked);

size_t charged(const char *scope);
void *nvml_gpu(void);
CUdeviceptr allocated(size_t size);
CUstream new_stream(void);
CUcontext new_context(CUdevice gpu);
/* Tells one of the driver's allocations from every other. */
unsigned long long identity(CUdeviceptr address);
/* Whether a freed block comes back. */
bool is_pooling(void);
/* Queues work that takes a while, on a stream that nothing else waits for. */
void start_work(atomic_bool *done);
void on_other_thread(void *(*run)(void *), void *arg);

#endif
