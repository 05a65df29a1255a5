/* The cudaMalloc-style calls, and the life of a process. */
#include "support.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void expect_success(pid_t child)
{
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child);
    ck_assert_int_eq(status, 0);
}

START_TEST(the_counterparts_need_no_set_up)
{
    setenv("DEVPOOL_GPU_LIMIT", "1G", 1);
    char *block, *rows, *host;
    void *start = &start;
    size_t pitch, free_bytes, total, usable;
    OK(devpool_malloc((void **)&block, 100 * MIB));
    OK(devpool_mem_get_info(&free_bytes, &total));
    EXPECT(total == GIB && free_bytes == GIB - 100 * MIB);
    OK(devpool_malloc_host((void **)&host, 100));
    OK(devpool_free(NULL));
    OK(devpool_free_host(NULL));
    OK(devpool_free_async(NULL, NULL));
    OK(devpool_malloc(&start, 0));
    EXPECT(start == NULL);

    OK(devpool_malloc(&start, 1));
    OK(devpool_malloc_pitch((void **)&rows, &pitch, 513, 3));
    OK(devpool_free(start));
    OK(devpool_find(rows + 3000, &start, &usable));
    EXPECT(pitch == 1024 && (uintptr_t)rows % 512 == 0 && start == rows && usable == 3072);
    FAILS(devpool_malloc_pitch(&start, &pitch, SIZE_MAX / 2, 4), OUT_OF_MEMORY, "overflow");
    FAILS(devpool_malloc_pitch(&start, &pitch, SIZE_MAX, 1), OUT_OF_MEMORY, "overflow");

    EXPECT(devpool_owns(block + 1) && devpool_owns(host) && !devpool_owns(&start));
    FAILS(devpool_free(host), BAD_POINTER, "GPU memory");
    FAILS(devpool_free_host(block), BAD_POINTER, "host memory");
    FAILS(devpool_free(&start), BAD_POINTER, "not from");
    FAILS(devpool_free(block + 256), BAD_POINTER, "interior");
    OK(devpool_use(block, DEVPOOL_STREAM_PER_THREAD));
    OK(devpool_free(block));
    FAILS(devpool_free(block), BAD_POINTER, "twice");
    OK(devpool_free_async(rows, NULL));
    OK(devpool_free_async(host, NULL));
    OK(devpool_mem_get_info(&free_bytes, NULL));
    EXPECT(free_bytes == GIB);
}

/* rapidsai/rmm#1306 */
START_TEST(blocks_find_their_gpu_whichever_is_current)
{
    setenv("DEVPOOL_SIM_CARDS", "2", 1);
    void *first, *second, *third;
    int current;
    OK(work->select(0));
    devpool_stream stream = new_stream();
    OK(devpool_malloc(&first, MIB));
    OK(work->select(1));
    OK(devpool_malloc(&second, 4 * MIB));
    OK(devpool_malloc_async(&third, 8 * MIB, stream));
    EXPECT(limit_of("sim:0").held_bytes == 10 * MIB && limit_of("sim:1").held_bytes == 4 * MIB);
    OK(devpool_free(first));
    OK(devpool_free(second));
    OK(devpool_free_async(third, stream));
    OK(runtime->gpu_current(&current));
    ck_assert_int_eq(current, 1);
    for (int i = 0; i < 2; i++) {
        devpool_pool *pool;
        OK(devpool_default_pool(i ? "sim:1" : "sim:0", &pool));
        FAILS(devpool_pool_destroy(pool), INVALID, "default");
        OK(devpool_pool_trim(pool, 0));
        ck_assert_uint_eq(stats_of(pool).live_bytes, 0);
    }
    ck_assert_uint_eq(limit_of("sim:all").held_bytes, 0);
}

/* rapidsai/rmm#1405 */
START_TEST(an_unused_gpu_gets_no_call)
{
    setenv("DEVPOOL_SIM_CARDS", "2", 1);
    setenv("DEVPOOL_GPU_TOTAL_LIMIT", "50%", 1);
    void *block, *host;
    OK(work->select(1));
    OK(devpool_malloc(&block, MIB));
    OK(devpool_malloc_host(&host, MIB));
    OK(devpool_mem_get_info(NULL, NULL));
    OK(devpool_free_host(host));
    OK(devpool_free(block));
    EXPECT(dp_sim_read(0).calls == 0 && !runtime->gpu_active(0));
}

static void *churn_on_cpu(void *pool)
{
    for (size_t i = 0; i < 20000; i++)
        OK(devpool_pool_free(pool, alloc(pool, 1 + i % 7 * MIB, NULL), NULL));
    return NULL;
}

START_TEST(a_forked_child_is_refused_the_gpu_but_keeps_the_cpu)
{
    devpool_pool *pool = gpu_pool(0), *cpu = new_pool("cpu", (devpool_pool_options){0});
    void *block = alloc(pool, MIB, NULL), *ptr;
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, churn_on_cpu, cpu));
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        if (child == 0) {
            FAILS(devpool_pool_alloc(pool, 1, NULL, &ptr), FORKED, "spawn");
            FAILS(devpool_pool_free(pool, block, NULL), FORKED, NULL);
            FAILS(devpool_pool_trim(pool, 0), FORKED, NULL);
            FAILS(devpool_malloc(&ptr, 1), FORKED, NULL);
            OK(devpool_pool_free(cpu, alloc(cpu, 100 * MIB, NULL), NULL));
            _exit(0);
        }
        expect_success(child);
    }
    EXPECT(!pthread_join(thread, NULL));
    OK(devpool_pool_free(pool, block, NULL));
    finish(pool, gpu);
}

static void *freed_at_exit[2];

static void free_at_exit(void)
{
    if (devpool_free(freed_at_exit[0]) || devpool_free_async(freed_at_exit[1], NULL))
        _exit(3);
}

/* rapidsai/rmm#2366 */
START_TEST(a_free_from_an_exit_handler_works)
{
    for (int round = 0; round < 3; round++) {
        pid_t child = fork();
        if (child == 0) {
            void *live, *cached;
            atexit(free_at_exit);
            OK(devpool_malloc(&freed_at_exit[0], MIB));
            OK(devpool_malloc_host(&freed_at_exit[1], MIB));
            OK(devpool_malloc(&live, MIB));
            OK(devpool_malloc(&cached, MIB));
            OK(devpool_free_async(cached, NULL));
            exit(0);
        }
        expect_success(child);
    }
}

START_TEST(a_reset_drops_everything)
{
    void *block, *host;
    OK(devpool_malloc_async(&block, 3 * MIB, DEVPOOL_STREAM_PER_THREAD));
    OK(devpool_free_async(block, DEVPOOL_STREAM_PER_THREAD));
    OK(devpool_malloc(&block, 100));
    OK(devpool_malloc_host(&host, 100));
    OK(devpool_device_reset());
    EXPECT(dp_sim_read(0).objects == 0 && limit_of("host").held_bytes == 0);
    FAILS(devpool_free(block), BAD_POINTER, NULL);
    OK(devpool_malloc(&block, 100));
    OK(devpool_free(block));
}

int main(void)
{
    const test_case cases[] = {
        {the_counterparts_need_no_set_up, ANYWHERE, 0},
        {blocks_find_their_gpu_whichever_is_current, SIM_ONLY, 0},
        {an_unused_gpu_gets_no_call, SIM_ONLY, 0},
        {a_forked_child_is_refused_the_gpu_but_keeps_the_cpu, ANYWHERE, 0},
        {a_free_from_an_exit_handler_works, ANYWHERE, 0},
        {a_reset_drops_everything, SIM_ONLY, 0},
    };
    return run_tests("malloc", cases, COUNT(cases));
}
