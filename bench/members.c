/* What a group's idle members cost. Usage: members [DEVICE [MEMBERS...]]
 *
 * Each idle member is a process with a pool that holds 2 MiB. Their CPU time is summed over five
 * seconds. Then one more member grows its pool by 2 MiB and trims it, again and again; the table
 * has the median growth. A real card has no room for so many contexts, so there the idle members
 * take their seats in the card's group file without a pool. */
#include "core/lock.h"
#include "core/size.h"
#include "limit/context_charge.h"
#include "limit/counter.h"
#include "limit/member.h"
#include "observe/publish.h"
#include <devpool/devpool.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_MEMBERS 2000
#define SETTLE_US 2000000
#define IDLE_US 5000000
#define GROWTHS 2001

static char directory[] = "/dev/shm/devpool-bench-XXXXXX";
static const char *device = "sim:0";
static dp_uuid_text *real_gpu; /* empty for any other device */

static void need(bool condition)
{
    if (!condition) {
        fprintf(stderr, "members: failed: %s\n", devpool_last_error());
        exit(3);
    }
}

static uint64_t cpu_ns(const pid_t *pids, int count)
{
    uint64_t sum = 0;
    for (int i = 0; i < count; i++) {
        clockid_t clock;
        struct timespec used;
        need(!clock_getcpuclockid(pids[i], &clock) && !clock_gettime(clock, &used));
        sum += (uint64_t)used.tv_sec * 1000000000u + (uint64_t)used.tv_nsec;
    }
    return sum;
}

static int ascending(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void time_growth(void)
{
    static uint64_t ns[GROWTHS];
    devpool_pool *pool;
    need(!devpool_default_pool(device, &pool));
    for (int i = 0; i < GROWTHS; i++) {
        void *block;
        uint64_t began = dp_now_ns();
        need(!devpool_pool_alloc(pool, 2 * DP_MIB, DEVPOOL_NO_STREAM, &block));
        ns[i] = dp_now_ns() - began;
        need(!devpool_pool_free(pool, block, DEVPOOL_NO_STREAM) && !devpool_pool_trim(pool, 0));
    }
    qsort(ns, GROWTHS, sizeof *ns, ascending);
    uint64_t median = ns[GROWTHS / 2];
    printf(" %.1f |\n", (double)median / 1000);
}

/* In a child, since a process that has started the driver cannot fork members. */
static void find_gpu(void)
{
    int status;
    dp_device *gpu;
    real_gpu =
        mmap(NULL, sizeof *real_gpu, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    need(real_gpu != MAP_FAILED);
    if (!fork()) {
        need(!dp_device_get(device, &gpu));
        if (gpu->runtime == &dp_gpu_runtime)
            *real_gpu = dp_uuid_of(gpu);
        exit(0);
    }
    need(wait(&status) > 0 && !status);
}

static void join(void)
{
    static dp_counter counter = {.group = "bench"};
    devpool_pool *pool;
    void *block;
    if (!*real_gpu->text) {
        need(!devpool_default_pool(device, &pool) &&
             !devpool_pool_alloc(pool, 2 * DP_MIB, DEVPOOL_NO_STREAM, &block));
        return;
    }
    counter.member = dp_member_new(&counter, real_gpu->text, 8 * DP_GIB, "the benchmark");
    need(counter.member && !dp_member_join(counter.member));
    dp_member_settle(counter.member, 2 * DP_MIB);
    dp_publish_start();
}

static void measure(int members)
{
    static pid_t pids[MOST_MEMBERS];
    int lifeline[2], ready[2], status;
    char byte = 0;
    need(members >= 0 && members <= MOST_MEMBERS && !pipe(lifeline));
    for (int i = 0; i < members; i++) {
        need(!pipe(ready) && (pids[i] = fork()) >= 0);
        if (!pids[i]) {
            close(lifeline[1]);
            join();
            need(write(ready[1], &byte, 1) == 1);
            exit((int)read(lifeline[0], &byte, 1));
        }
        need(!close(ready[1]) && read(ready[0], &byte, 1) == 1 && !close(ready[0]));
    }
    dp_sleep_us(SETTLE_US);
    uint64_t before = cpu_ns(pids, members), began = dp_now_ns();
    dp_sleep_us(IDLE_US);
    printf("| %d | %.2f |", members,
           100 * (double)(cpu_ns(pids, members) - before) / (double)(dp_now_ns() - began));
    fflush(stdout);
    pid_t grower = fork();
    if (!grower) {
        time_growth();
        exit(0);
    }
    need(waitpid(grower, &status, 0) == grower && !status);
    close(lifeline[0]);
    close(lifeline[1]);
    while (wait(NULL) > 0)
        continue;
}

static void remove_directory(void)
{
    DIR *listing = opendir(directory);
    need(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        unlinkat(dirfd(listing), entry->d_name, 0);
    closedir(listing);
    rmdir(directory);
}

int main(int argc, char **argv)
{
    device = argc > 1 ? argv[1] : device;
    need(mkdtemp(directory));
    setenv("DEVPOOL_DIR", directory, 1);
    setenv("DEVPOOL_GROUP", "bench", 1);
    setenv("DEVPOOL_GROUP_GPU_LIMIT", "8G", 1);
    setenv("DEVPOOL_GROUP_HOST_LIMIT", "8G", 1);
    setenv("DEVPOOL_GPU_PAGE_SIZE", "2M", 1);
    find_gpu();
    printf("On %s%s:\n\n| Idle members | Their CPU, %% of a core | A growth, us |\n|--:|--:|--:|\n",
           device, *device == 's' ? " (simulated)" : "");
    fflush(stdout);
    for (int i = 2; i < argc; i++)
        measure((int)strtol(argv[i], NULL, 10));
    if (argc <= 2) {
        measure(25);
        measure(256);
    }
    remove_directory();
    return 0;
}
