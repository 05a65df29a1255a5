/* Eight processes churn under one limit while they are killed and stopped at random. */
#include "core/lock.h"
#include "peer.h"
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORKERS 8
#define KILLS 1000
#define LIMIT_MIB 100
#define DOOMED 0x80u

/* The test's own account, which the library knows nothing of. One word holds a byte for each
 * worker, so a sum is of one instant. A worker is left out from just before it is killed. */
static struct {
    _Atomic uint64_t mebibytes, highest, refusals, successes[WORKERS];
} * truth;
static unsigned self;

static void count(size_t bytes, bool taken)
{
    uint64_t step = (taken ? bytes / MIB : -(bytes / MIB)) << 8 * self, sum = 0;
    uint64_t all = atomic_fetch_add(&truth->mebibytes, step) + step;
    for (; all; all >>= 8)
        sum += all & DOOMED ? 0 : all & 0xff;
    for (uint64_t seen = truth->highest; sum > seen;)
        atomic_compare_exchange_weak(&truth->highest, &seen, sum);
}

static devpool_status counted_info(void *state, size_t *free_bytes, size_t *total_bytes)
{
    (void)state;
    *free_bytes = *total_bytes = GIB;
    return DEVPOOL_OK;
}

static devpool_status counted_allocate(void *state, size_t size, void **ptr)
{
    static uintptr_t next = GIB;
    (void)state;
    count(size, true);
    *ptr = (void *)(next += GIB);
    return DEVPOOL_OK;
}

static devpool_status counted_free(void *state, void *ptr, size_t size)
{
    (void)state, (void)ptr;
    count(size, false);
    return DEVPOOL_OK;
}

/* On the card the live bytes are counted; on the counted device, all that the pool holds. */
_Noreturn static void churn(bool on_gpu, uint64_t seed)
{
    devpool_context context = {.struct_size = sizeof context,
                               .flags = DEVPOOL_CONTEXT_HOST,
                               .alignment = MIB,
                               .memory_info = counted_info,
                               .allocate = counted_allocate,
                               .free = counted_free};
    OK(devpool_context_register("counted", &context, NULL));
    devpool_pool *pool = new_pool(on_gpu ? gpu : "counted", (devpool_pool_options){0});
    void *blocks[3] = {0};
    for (size_t sizes[COUNT(blocks)];;) {
        size_t i = random_below(&seed, COUNT(blocks));
        if (blocks[i]) {
            count(on_gpu ? sizes[i] : 0, false);
            OK(devpool_pool_free(pool, blocks[i], NULL));
            blocks[i] = NULL;
            if (!random_below(&seed, 3))
                OK(devpool_pool_trim(pool, 0));
            continue;
        }
        sizes[i] = (1 + random_below(&seed, 12)) * 2 * MIB;
        devpool_status status = devpool_pool_alloc(pool, sizes[i], NULL, &blocks[i]);
        EXPECT(status == DEVPOOL_OK || status == DEVPOOL_ERROR_OUT_OF_MEMORY);
        count(on_gpu && blocks[i] ? sizes[i] : 0, true);
        ++*(blocks[i] ? &truth->successes[self] : &truth->refusals);
    }
}

static pid_t start_worker(unsigned number, bool on_gpu, uint64_t seed)
{
    pid_t pid = fork_helper();
    self = number;
    if (!pid)
        churn(on_gpu, seed);
    return pid;
}

static void end_worker(unsigned number, pid_t pid)
{
    int status;
    truth->mebibytes |= (uint64_t)DOOMED << 8 * number;
    EXPECT(!kill(pid, SIGKILL) && waitpid(pid, &status, 0) == pid);
    EXPECT(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    truth->mebibytes &= ~((uint64_t)0xff << 8 * number);
}

static void expect_progress(unsigned number)
{
    uint64_t before = truth->successes[number];
    for (int tries = 0; truth->successes[number] == before; dp_sleep_us(1000))
        EXPECT(++tries < 120000);
}

START_TEST(the_sum_never_passes_the_limit)
{
    pid_t workers[WORKERS];
    uint64_t seed = 7, successes = 0;
    new_group();
    setenv(_i ? "DEVPOOL_GROUP_GPU_LIMIT" : "DEVPOOL_GROUP_HOST_LIMIT", "100M", 1);
    truth = mmap(NULL, sizeof *truth, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(truth != MAP_FAILED);
    for (unsigned i = 0; i < WORKERS; i++)
        workers[i] = start_worker(i, _i, i + 1);

    for (unsigned kills = 1; kills <= KILLS; kills++) {
        unsigned victim = (unsigned)random_below(&seed, WORKERS);
        dp_sleep_us((long)random_below(&seed, 4000));
        if (kills % 200 == 0) {
            EXPECT(!kill(workers[victim], SIGSTOP));
            expect_progress((victim + 1) % WORKERS);
        }
        end_worker(victim, workers[victim]);
        workers[victim] = start_worker(victim, _i, WORKERS + kills);
    }
    for (unsigned i = 0; i < WORKERS; i++)
        expect_progress(i);
    for (unsigned i = 0; i < WORKERS; i++) {
        end_worker(i, workers[i]);
        successes += truth->successes[i];
    }
    printf("%d kills, %zu allocations, %zu refusals: at most %zu of %d MiB\n", KILLS,
           (size_t)successes, (size_t)truth->refusals, (size_t)truth->highest, LIMIT_MIB);
    EXPECT(truth->highest == LIMIT_MIB && truth->refusals > 0);
    EXPECT(limit_of(_i ? "group/sim:0" : "group/host").held_bytes == 0);
    OK(devpool_limit_charge(_i ? "sim:0" : "host", LIMIT_MIB * MIB));
}
END_TEST

/* A worker asks only for what keeps all that is live, or about to be, within 768 MiB. */
_Noreturn static void share_fairly(uint64_t seed, uint64_t allocations)
{
    devpool_pool *pool = new_pool(gpu, (devpool_pool_options){0});
    for (void *block; truth->successes[0] + truth->refusals < allocations;) {
        uint64_t size = 1 + random_below(&seed, 512), live = truth->mebibytes;
        if (live + size > 768 ||
            !atomic_compare_exchange_strong(&truth->mebibytes, &live, live + size)) {
            dp_sleep_us(20);
            continue;
        }
        bool served = devpool_pool_alloc(pool, size * MIB, NULL, &block) == DEVPOOL_OK;
        ++*(served ? &truth->successes[0] : &truth->refusals);
        if (!served)
            printf("%s\n", devpool_last_error());
        dp_sleep_us((long)random_below(&seed, 200));
        OK(devpool_pool_free(pool, served ? block : NULL, NULL));
        truth->mebibytes -= size;
    }
    _exit(fflush(stdout));
}

/* TEST_ALLOCATIONS=1000000 gives a longer run. */
START_TEST(no_request_fails_while_a_quarter_of_the_limit_is_not_live)
{
    const char *given = getenv("TEST_ALLOCATIONS");
    int status;
    new_group();
    setenv("DEVPOOL_GROUP_GPU_LIMIT", "1G", 1);
    truth = mmap(NULL, sizeof *truth, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(truth != MAP_FAILED);
    for (unsigned i = 0; i < WORKERS; i++)
        if (!fork_helper())
            share_fairly(i + 1, given ? strtoull(given, NULL, 10) : 3000);
    for (unsigned i = 0; i < WORKERS; i++)
        EXPECT(wait(&status) > 0 && status == 0);
    printf("%zu allocations, %zu refusals\n", (size_t)truth->successes[0], (size_t)truth->refusals);
    EXPECT(truth->refusals == 0);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {the_sum_never_passes_the_limit, SIM_ONLY, 2},
        {no_request_fails_while_a_quarter_of_the_limit_is_not_live, SIM_ONLY, 0}};
    return run_tests("kills", cases, COUNT(cases));
}
