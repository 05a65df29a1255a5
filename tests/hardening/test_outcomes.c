/* What happens when the process ends or forks, and when the card fails or fills. */
#include "core/lock.h"
#include "support.h"
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static char directory[] = "/tmp/devpool-test-XXXXXX";

/* With all that the library does in the background and at exit switched on. */
static void use_every_service(void)
{
    char path[sizeof directory + 16];
    memset(directory + strlen(directory) - 6, 'X', 6);
    EXPECT(mkdtemp(directory));
    setenv("DEVPOOL_DIR", directory, 1);
    setenv("DEVPOOL_GROUP", "outcomes", 1);
    setenv("DEVPOOL_GROUP_GPU_LIMIT", "256M", 1);
    snprintf(path, sizeof path, "%s/trace.csv", directory);
    setenv("DEVPOOL_TRACE", path, 1);
    snprintf(path, sizeof path, "%s/snapshot.json", directory);
    setenv("DEVPOOL_SNAPSHOT", path, 1);
}

/* Counts the files with `part` in their names, and may remove them. */
static int count_files(const char *part, bool remove)
{
    int count = 0;
    DIR *listing = opendir(directory);
    EXPECT(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        bool matches = *entry->d_name != '.' && strstr(entry->d_name, part);
        count += matches;
        if (matches && remove)
            EXPECT(!unlinkat(dirfd(listing), entry->d_name, 0));
    }
    closedir(listing);
    return count;
}

static void clean_up(void)
{
    count_files("", true);
    EXPECT(!rmdir(directory));
}

static void expect_exit(pid_t child, int code)
{
    int status = -1;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child);
    ck_assert_msg(WIFEXITED(status) && WEXITSTATUS(status) == code, "wait gave %#x", status);
}

static atomic_int rounds[3];
static atomic_bool stopping;

/* Once the driver has shut down calls fail, but only with NO_DEVICE. */
static void *churn(void *arg)
{
    atomic_int *count = arg;
    const char *const devices[] = {gpu, "pinned", "cpu"};
    devpool_stream stream = DEVPOOL_STREAM_PER_THREAD;
    devpool_pool *pool;
    OK(devpool_default_pool(devices[count - rounds], &pool));
    for (; !stopping; ++*count) {
        void *ptr = NULL;
        devpool_status status = devpool_pool_alloc(pool, 1 + *count % 5 * MIB, stream, &ptr);
        if (status == DEVPOOL_OK)
            status = devpool_pool_free(pool, ptr, stream);
        if (status == DEVPOOL_OK && *count % 16 == 0)
            status = devpool_pool_trim(pool, 0);
        if (status != DEVPOOL_OK)
            FAILS(status, NO_DEVICE, NULL);
        dp_sleep_us(20);
    }
    return NULL;
}

static void start_churning(pthread_t threads[COUNT(rounds)])
{
    stopping = false;
    for (size_t t = 0; t < COUNT(rounds); t++) {
        rounds[t] = 0;
        EXPECT(!pthread_create(&threads[t], NULL, churn, &rounds[t]));
    }
    for (size_t t = 0; t < COUNT(rounds); t++)
        while (rounds[t] < 20)
            dp_sleep_us(200);
}

START_TEST(exit_with_blocks_live_and_threads_running_keeps_its_status)
{
    int exits = on_gpu ? 1 : 8;
    use_every_service();
    for (int round = 0; round < exits; round++) {
        pid_t child = fork();
        if (child == 0) {
            pthread_t threads[COUNT(rounds)];
            static void *live[2];
            OK(work->select(0));
            OK(devpool_malloc(&live[0], 64 * MIB));
            OK(devpool_malloc_host(&live[1], MIB));
            stall(new_stream());
            start_churning(threads);
            for (size_t t = 0; t < COUNT(threads); t++)
                pthread_detach(threads[t]);
            exit(42);
        }
        expect_exit(child, 42);
        ck_assert_int_eq(count_files(".process.", false), 0);
    }
    ck_assert_int_eq(count_files("snapshot", false), exits);
    clean_up();
}

static void act_as_child(devpool_pool *cpu, char *inherited, void *gpu_block)
{
    void *ptr;
    EXPECT(!strcmp(inherited, "parent"));
    memcpy(inherited, "child", sizeof "child");
    OK(devpool_pool_free(cpu, inherited, NULL));
    OK(devpool_pool_free(cpu, alloc(cpu, 8 * MIB, NULL), NULL));
    check_pool(cpu);
    FAILS(devpool_free(gpu_block), FORKED, "exec or spawn");
    FAILS(devpool_malloc(&ptr, 1), FORKED, NULL);
    FAILS(devpool_malloc_host(&ptr, 1), FORKED, NULL);
    FAILS(devpool_mem_get_info(NULL, NULL), FORKED, NULL);
    /* Sanitizers would miss the other threads, and the driver's exit handlers are its own. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    if (!on_gpu)
        exit(0);
#endif
    _exit(0);
}

static void fork_among_busy_threads(void)
{
    pthread_t threads[COUNT(rounds)];
    devpool_pool *cpu;
    void *gpu_block;
    OK(work->select(0));
    OK(devpool_default_pool("cpu", &cpu));
    OK(devpool_malloc(&gpu_block, 64 * MIB));
    OK(work->fill(NULL, gpu_block, 64 * MIB, 5));
    char *on_host = memcpy(alloc(cpu, 100, NULL), "parent", sizeof "parent");
    start_churning(threads);
    for (int round = 0; round < (on_gpu ? 3 : 20); round++) {
        pid_t child = fork();
        if (child == 0)
            act_as_child(cpu, on_host, gpu_block);
        expect_exit(child, 0);
    }
    stopping = true;
    for (size_t t = 0; t < COUNT(threads); t++)
        EXPECT(!pthread_join(threads[t], NULL));

    char own_file[32];
    snprintf(own_file, sizeof own_file, ".process.%d.", getpid());
    EXPECT(count_files(own_file, false) == 1 && !strcmp(on_host, "parent"));
    OK(work->check(NULL, gpu_block, 64 * MIB, 5));
    expect_no_faults();
    OK(devpool_free(gpu_block));
}

START_TEST(a_fork_among_busy_threads_harms_neither_side)
{
    use_every_service();
    pid_t parent = fork(); /* so that it writes no more files when they are removed */
    if (parent == 0) {
        fork_among_busy_threads();
        _exit(0);
    }
    expect_exit(parent, 0);
    clean_up();
}

START_TEST(a_fork_before_the_first_gpu_call_leaves_the_child_the_gpu)
{
    devpool_pool *cpu = new_pool("cpu", (devpool_pool_options){0});
    void *block = alloc(cpu, MIB, NULL);
    pid_t child = fork();
    if (child == 0) {
        OK(devpool_malloc(&block, MIB));
        OK(devpool_free(block));
        _exit(0);
    }
    expect_exit(child, 0);
    OK(devpool_pool_free(cpu, block, NULL));
}

static const char *break_the_gpu(devpool_stream stream)
{
    if (!on_gpu) {
        dp_sim_fail_calls(DEVPOOL_ERROR_DRIVER, 0, true);
        return "on purpose";
    }
    OK(work->fill(stream, (void *)(4 * KIB), 8, 0));
    FAILS(runtime->stream_synchronize(stream), DRIVER, "CUDA_ERROR_ILLEGAL_ADDRESS");
    return "CUDA_ERROR_ILLEGAL_ADDRESS";
}

static size_t count_calls(void *calls, const char *scope, size_t bytes)
{
    (void)scope;
    (void)bytes;
    ++*(int *)calls;
    return 0;
}

/* Waiting for memory is on, so a failure that was taken for a shortage would hang. */
START_TEST(a_sticky_error_is_named_and_never_taken_for_a_shortage)
{
    setenv("DEVPOOL_WAIT", "1h", 1);
    setenv("DEVPOOL_GUARD", _i ? "on" : "off", 1);
    devpool_pool *pool = gpu_pool(64 * MIB), *cpu = new_pool("cpu", (devpool_pool_options){0});
    devpool_pool *idle = new_pool(gpu, (devpool_pool_options){0});
    devpool_pool *pinned = new_pool("pinned", (devpool_pool_options){0});
    devpool_stream stream = new_stream();
    int reclaims = 0;
    OK(devpool_limit_set("pinned", 4 * MIB));
    OK(devpool_reclaimer_add(count_calls, &reclaims));
    OK(devpool_pool_bind_stream(pool, stream));
    void *live = alloc(pool, 20 * MIB, stream), *other = alloc(pool, 20 * MIB, stream), *ptr = &ptr;
    OK(devpool_pool_free(idle, alloc(idle, 20 * MIB - 512, stream), stream));
    alloc(pinned, 3 * MIB, NO_STREAM);

    const char *cause = break_the_gpu(stream);
    FAILS(devpool_pool_alloc(pool, 30 * MIB, stream, &ptr), DRIVER, cause);
    FAILS(devpool_pool_alloc(pool, 100, NO_STREAM, &ptr), DRIVER, cause);
    FAILS(devpool_pool_alloc(pinned, 3 * MIB, NO_STREAM, &ptr), DRIVER, cause);
    FAILS(devpool_pool_free(pool, live, NO_STREAM), DRIVER, cause);
    EXPECT(ptr == &ptr && reclaims == 0 && stats_of(pool).live_bytes == 40 * MIB);
    OK(devpool_pool_free(pool, other, stream));
    FAILS(devpool_pool_trim(pool, 0), DRIVER, cause);
    /* Memory whose work had ended may still go back, if the driver takes it. */
    devpool_status status = devpool_pool_destroy(idle);
    if (status != DEVPOOL_OK)
        FAILS(status, DRIVER, cause);
    check_pool(pool);
    OK(devpool_pool_free(cpu, alloc(cpu, MIB, NULL), NULL));
    finish(cpu, "cpu");
    OK(devpool_reclaimer_remove(count_calls, &reclaims));
}

static void *leave_the_gpu(void *held)
{
    dp_sleep_us(20000);
    OK(runtime->memory_free(held));
    return NULL;
}

/* Memory taken straight from the simulated driver stands for another process's. */
START_TEST(a_gpu_that_another_process_fills_is_a_shortage_that_passes)
{
    setenv("DEVPOOL_SIM_MEMORY", "1G", 1);
    setenv("DEVPOOL_GPU_BACKING", _i % 2 ? "segments" : "pages", 1);
    setenv("DEVPOOL_WAIT", _i / 2 ? "1h" : "0", 1);
    devpool_pool *pool = gpu_pool(0);
    void *live = alloc(pool, 100 * MIB, NULL), *theirs, *ptr;
    void *cached[] = {alloc(pool, 50 * MIB, NULL), alloc(pool, 50 * MIB, NULL)};
    OK(work->fill(NULL, live, 100 * MIB, 1));
    OK(devpool_pool_free(pool, cached[0], NULL));
    OK(devpool_pool_free(pool, cached[1], NULL));
    OK(runtime->memory_alloc(824 * MIB, &theirs));
    OK(devpool_pool_free(pool, alloc(pool, 100 * MIB, NULL), NULL));

    pthread_t thread;
    if (_i < 2)
        FAILS(devpool_pool_alloc(pool, 102 * MIB, NULL, &ptr), OUT_OF_MEMORY,
              "(1 GiB in all, 824 MiB of it held by other processes or outside devpool)");
    EXPECT(!pthread_create(&thread, NULL, leave_the_gpu, theirs));
    if (_i < 2)
        EXPECT(!pthread_join(thread, NULL));
    OK(devpool_pool_free(pool, alloc(pool, 924 * MIB, NULL), NULL));
    if (_i >= 2)
        EXPECT(!pthread_join(thread, NULL));
    OK(work->check(NULL, live, 100 * MIB, 1));
    OK(devpool_pool_free(pool, live, NULL));
    expect_no_faults();
    finish(pool, gpu);
}

int main(void)
{
    const test_case cases[] = {
        {exit_with_blocks_live_and_threads_running_keeps_its_status, ANYWHERE, 0},
        {a_fork_among_busy_threads_harms_neither_side, ANYWHERE, 0},
        {a_fork_before_the_first_gpu_call_leaves_the_child_the_gpu, ANYWHERE, 0},
        {a_sticky_error_is_named_and_never_taken_for_a_shortage, ANYWHERE, 2},
        {a_gpu_that_another_process_fills_is_a_shortage_that_passes, SIM_ONLY, 4},
    };
    return run_tests("outcomes", cases, COUNT(cases));
}
