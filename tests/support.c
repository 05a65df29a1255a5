#include "support.h"

#include "pool/pool.h"
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

bool on_gpu;
const char *gpu = "sim:0";
const dp_workload *work = &dp_sim_workload;
const dp_runtime *runtime = &dp_sim_runtime;

/* Asked in a child, because the cases are forked and CUDA does not survive that. */
static bool has_gpu(void)
{
    int gpus, status = 1;
    pid_t child = fork();
    if (child == 0)
        _exit(dp_gpu_runtime.start(&gpus) != DEVPOOL_OK);
    waitpid(child, &status, 0);
    return status == 0;
}

int run_tests(const char *name, const test_case *cases, size_t count)
{
    const char *asked = getenv("TEST_RUNTIME");
    on_gpu = asked && !strcmp(asked, "gpu");
    setenv("DEVPOOL_RUNTIME", on_gpu ? "gpu" : "sim", 1);
    if (on_gpu) {
        if (!has_gpu()) {
            printf("%s: skipped, there is no GPU\n", name);
            return 77;
        }
        gpu = "gpu:0";
        work = &dp_cuda_workload;
        runtime = &dp_gpu_runtime;
    }
    Suite *suite = suite_create(name);
    for (size_t i = 0; i < count; i++) {
        if (on_gpu && cases[i].place == SIM_ONLY)
            continue;
        TCase *group = tcase_create(cases[i].test->name);
        tcase_set_timeout(group, on_gpu ? 60 : 600);
        tcase_add_loop_test(group, cases[i].test, 0, cases[i].variants ? cases[i].variants : 1);
        suite_add_tcase(suite, group);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}

void fail_at(const char *file, int line, const char *message)
{
    _ck_assert_failed(file, line, message, NULL);
    abort();
}

void expect_status(const char *file, int line, const char *call, devpool_status got,
                   devpool_status wanted, const char *words)
{
    char message[2048];
    if (got == wanted && (!words || strstr(devpool_last_error(), words)))
        return;
    snprintf(message, sizeof message, "%s gave \"%s\", not \"%s\" %s: %s", call,
             devpool_status_string(got), devpool_status_string(wanted), words ? words : "",
             devpool_last_error());
    fail_at(file, line, message);
}

devpool_pool *new_pool(const char *device, devpool_pool_options options)
{
    devpool_pool *pool = NULL;
    options.struct_size = sizeof options;
    OK(devpool_pool_create(device, &options, &pool));
    return pool;
}

devpool_pool *gpu_pool(size_t limit)
{
    OK(work->select(0));
    OK(devpool_limit_set(gpu, limit));
    return new_pool(gpu, (devpool_pool_options){0});
}

void *alloc(devpool_pool *pool, size_t size, devpool_stream stream)
{
    void *ptr = NULL;
    OK(devpool_pool_alloc(pool, size, stream, &ptr));
    return ptr;
}

devpool_pool_stats stats_of(devpool_pool *pool)
{
    devpool_pool_stats stats = {.struct_size = sizeof stats};
    OK(devpool_pool_get_stats(pool, &stats));
    return stats;
}

devpool_limit_info limit_of(const char *scope)
{
    devpool_limit_info info = {.struct_size = sizeof info};
    OK(devpool_limit_get(scope, &info));
    return info;
}

devpool_stream new_stream(void)
{
    devpool_stream stream = NULL;
    OK(runtime->stream_create(false, &stream));
    return stream;
}

void check_pool(devpool_pool *pool)
{
    const char *broken = dp_pool_check(pool);
    if (broken)
        fail_at(__FILE__, __LINE__, broken);
}

void stall(devpool_stream stream)
{
    OK(work->spin(stream, 200000000));
}

bool is_idle(devpool_stream stream)
{
    void *event = NULL;
    bool done = false;
    OK(runtime->event_create(&event));
    OK(runtime->event_record(event, stream));
    for (int i = 0; i < 1000 && !done; i++)
        OK(runtime->event_query(event, &done));
    OK(runtime->event_destroy(event));
    return done;
}

void wait_for(devpool_stream follower, devpool_stream leader)
{
    void *event = NULL;
    OK(runtime->event_create(&event));
    OK(runtime->event_record(event, leader));
    OK(runtime->stream_wait(follower, event));
    OK(runtime->event_destroy(event));
}

void expect_no_faults(void)
{
    uint64_t faults = 0;
    OK(work->faults(&faults));
    ck_assert_msg(faults == 0, "%llu faults: %s", (unsigned long long)faults, devpool_last_error());
}

void finish(devpool_pool *pool, const char *device)
{
    check_pool(pool);
    OK(devpool_pool_destroy(pool));
    ck_assert_uint_eq(limit_of(device).held_bytes, 0);
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 16 ^ *state >> 40) % bound;
}

void *free_while_in_use(devpool_pool *pool, size_t size, devpool_stream stream)
{
    void *ptr = alloc(pool, size, stream);
    OK(work->fill(stream, ptr, size, 1));
    stall(stream);
    OK(work->check(stream, ptr, size, 1));
    OK(devpool_pool_free(pool, ptr, stream));
    return ptr;
}

void *overwrite(devpool_pool *pool, size_t size, devpool_stream owner, devpool_stream writer)
{
    void *ptr = alloc(pool, size, owner);
    OK(work->fill(writer, ptr, size, 2));
    OK(work->check(writer, ptr, size, 2));
    OK(devpool_pool_free(pool, ptr, writer));
    return ptr;
}

devpool_stream stream_on(devpool_pool *pool, bool bound)
{
    devpool_stream stream = new_stream();
    if (bound)
        OK(devpool_pool_bind_stream(pool, stream));
    return stream;
}
