/* Eight members swap under a limit that holds two or three, while they are killed and stopped at
 * random. Each keeps checking its blocks. */
#include "core/lock.h"
#include "member.h"
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MEMBERS 8
#define EVENTS 1000
#define LIMIT_MIB 16
#define DOOMED 0x80u

/* The test's own account, from the simulated cards and not from the library's counters. One word
 * holds a byte for each member, so a sum is of one instant. A member is left out from just before
 * it is killed. */
static struct {
    _Atomic uint64_t mebibytes, highest, rounds[MEMBERS], returns, faults;
} * truth;
static unsigned self;
static bool has_gate = true;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*) */
void __real_dp_gate_close(void);
void __wrap_dp_gate_close(void)
{
    if (has_gate)
        __real_dp_gate_close();
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*) */

static void count(size_t used_bytes)
{
    static uint64_t counted;
    uint64_t step = (used_bytes / MIB - counted) << 8 * self, sum = 0;
    counted = used_bytes / MIB;
    for (uint64_t all = atomic_fetch_add(&truth->mebibytes, step) + step; all; all >>= 8)
        sum += all & DOOMED ? 0 : all & 0xff;
    for (uint64_t seen = truth->highest; sum > seen;)
        atomic_compare_exchange_weak(&truth->highest, &seen, sum);
}

typedef struct block {
    void *ptr;
    size_t size;
    uint64_t pattern;
} block;

/* An allocation may be refused while the others are stopped. */
static void step(devpool_pool *pool, block *b, devpool_stream stream, uint64_t *seed)
{
    if (b->ptr)
        OK(work->check(stream, b->ptr, b->size, b->pattern));
    if (b->ptr && !random_below(seed, 16)) {
        OK(devpool_pool_free(pool, b->ptr, stream));
        b->ptr = NULL;
        return;
    }
    if (!b->ptr) {
        b->size = random_below(seed, 2) ? MIB + random_below(seed, MIB)
                                        : 8 + random_below(seed, 64 * KIB);
        devpool_status status = devpool_pool_alloc(pool, b->size, stream, &b->ptr);
        EXPECT(status == DEVPOOL_OK || status == DEVPOOL_ERROR_OUT_OF_MEMORY);
    } else if (random_below(seed, 4)) {
        return;
    }
    b->pattern = random_below(seed, UINT64_MAX);
    if (b->ptr)
        OK(work->fill(stream, b->ptr, b->size, b->pattern));
}

_Noreturn static void churn(uint64_t seed)
{
    block blocks[3] = {0};
    dp_sim_watch_usage(count);
    devpool_pool *pool = gpu_pool(0);
    devpool_stream stream = new_stream();
    for (bool was_away = false;; truth->rounds[self]++) {
        uint64_t faults;
        for (size_t i = 0; i < COUNT(blocks); i++)
            step(pool, &blocks[i], stream, &seed);
        truth->returns += was_away;
        dp_sleep_us(300);
        was_away = stats_of(pool).host_copy_bytes;
        if (random_below(&seed, 4))
            continue;
        OK(work->faults(&faults));
        truth->faults += faults;
    }
}

static pid_t start(unsigned number, uint64_t seed)
{
    pid_t pid = fork_helper();
    self = number;
    if (!pid)
        churn(seed);
    return pid;
}

static void end(unsigned number, pid_t pid)
{
    int status;
    truth->mebibytes |= (uint64_t)DOOMED << 8 * number;
    EXPECT(!kill(pid, SIGKILL) && waitpid(pid, &status, 0) == pid);
    EXPECT(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    truth->mebibytes &= ~((uint64_t)0xff << 8 * number);
}

static void expect_progress(unsigned number)
{
    uint64_t before = truth->rounds[number];
    for (int tries = 0; truth->rounds[number] < before + 2; dp_sleep_us(1000))
        EXPECT(++tries < 120000);
}

static void run(void)
{
    const char *asked = getenv("TEST_SEED");
    uint64_t seed = asked ? strtoull(asked, NULL, 10) : 1;
    pid_t pids[MEMBERS];
    int stopped = -1;
    new_swapping_group("16M");
    setenv("DEVPOOL_SWAP_TURN", "3ms", 1);
    setenv("DEVPOOL_PUBLISH", "off", 1);
    truth = mmap(NULL, sizeof *truth, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (unsigned i = 0; i < MEMBERS; i++)
        pids[i] = start(i, seed + i);
    for (int event = 0; event < EVENTS && !truth->faults; event++) {
        unsigned number = (unsigned)random_below(&seed, MEMBERS);
        dp_sleep_us((long)random_below(&seed, 20000));
        if (stopped >= 0 && random_below(&seed, 2)) {
            EXPECT(!kill(pids[stopped], SIGCONT));
            stopped = -1;
        }
        if (stopped < 0 && random_below(&seed, 2)) {
            EXPECT(!kill(pids[stopped = (int)number], SIGSTOP));
        } else {
            end(number, pids[number]);
            pids[number] = start(number, seed);
            stopped = stopped == (int)number ? -1 : stopped;
        }
        /* Now and then one stays stopped, and all the others must get on without it. */
        for (unsigned i = 0; i < MEMBERS && event % 200 == 199; i++)
            if ((int)i != stopped)
                expect_progress(i);
    }
    for (unsigned i = 0; i < MEMBERS; i++)
        end(i, pids[i]);
}

START_TEST(no_byte_is_lost_no_member_hangs_and_the_limit_holds)
{
    run();
    ck_assert_uint_eq(truth->faults, 0);
    ck_assert_uint_eq(truth->highest, LIMIT_MIB);
    ck_assert_uint_gt(truth->returns, 200);
}

START_TEST(it_fails_without_the_gate)
{
    setenv("DEVPOOL_LOG", "off", 1);
    has_gate = false;
    run();
    ck_assert_uint_gt(truth->faults, 0);
}

int main(void)
{
    const test_case cases[] = {{no_byte_is_lost_no_member_hangs_and_the_limit_holds, SIM_ONLY, 0},
                               {it_fails_without_the_gate, SIM_ONLY, 0}};
    return run_tests("swap kills", cases, COUNT(cases));
}
