/* What the C tests share. They run on the simulated device, or with TEST_RUNTIME=gpu on a real
 * card. Each case is a process of its own, so it may set variables before its first devpool call.
 */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include "core/size.h"
#include "ctx/runtime/sim/control.h"
#include "workload/workload.h"
#include <check.h>
#include <devpool/devpool.h>
#include <stdlib.h>

#define KIB DP_KIB
#define MIB DP_MIB
#define GIB DP_GIB
#define NO_STREAM DEVPOOL_NO_STREAM
#define COUNT(array) (sizeof(array) / sizeof *(array))

extern bool on_gpu;
extern const char *gpu; /* "sim:0" or "gpu:0" */
extern const dp_workload *work;
extern const dp_runtime *runtime;

typedef enum test_place {
    SIM_ONLY, /* also for cases that need no card */
    ANYWHERE
} test_place;

typedef struct test_case {
    const TTest *test;
    test_place place;
    int variants; /* values of _i; 0 for a single run */
} test_case;

/* A program's main. Gives 77, which means skipped, if TEST_RUNTIME=gpu and there is no GPU. */
int run_tests(const char *name, const test_case *cases, size_t count);

/* Check's own assertions write to a pipe even when they pass, which is too slow for loops. */
#define EXPECT(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) expect_status(__FILE__, __LINE__, #call, (call), DEVPOOL_OK, NULL)
/* `words` must be part of the message. */
#define FAILS(call, status, words)                                                                 \
    expect_status(__FILE__, __LINE__, #call, (call), DEVPOOL_ERROR_##status, words)
_Noreturn void fail_at(const char *file, int line, const char *message);
void expect_status(const char *file, int line, const char *call, devpool_status got,
                   devpool_status wanted, const char *words);

/* Each fails the case if its call fails. */
devpool_pool *new_pool(const char *device, devpool_pool_options options);
devpool_pool *gpu_pool(size_t limit); /* selects card 0 and sets its limit */
void *alloc(devpool_pool *pool, size_t size, devpool_stream stream);
devpool_pool_stats stats_of(devpool_pool *pool);
devpool_limit_info limit_of(const char *scope);
devpool_stream new_stream(void);
void check_pool(devpool_pool *pool);

/* Holds a stream up: until something blocks on it if simulated, else for 0.2 s. */
void stall(devpool_stream stream);
bool is_idle(devpool_stream stream);
void wait_for(devpool_stream follower, devpool_stream leader);

devpool_stream stream_on(devpool_pool *pool, bool bound);

/* Leaves a freed block whose last use is stuck behind a stall. */
void *free_while_in_use(devpool_pool *pool, size_t size, devpool_stream stream);
/* Allocates on `owner`; then writes, checks and frees on `writer`. */
void *overwrite(devpool_pool *pool, size_t size, devpool_stream owner, devpool_stream writer);

/* Waits for the card, and fails the case if a check found other bytes or the simulation a fault. */
void expect_no_faults(void);

/* Checks the pool, destroys it, and expects its device to hold nothing. */
void finish(devpool_pool *pool, const char *device);

/* A seeded generator: a number below `bound`. */
uint64_t random_below(uint64_t *state, uint64_t bound);

#endif
