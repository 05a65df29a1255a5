#include "core/lock.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

void dp_sleep_us(long microseconds)
{
    struct timespec span = {microseconds / 1000000, microseconds % 1000000 * 1000};
    nanosleep(&span, NULL);
}

uint64_t dp_now_us(void)
{
    return dp_now_ns() / 1000;
}

/* The library's threads and the driver's callbacks run this code for as long as the process lives.
 * So whatever holds it stays loaded, a plug-in that was linked with the static library too. */
__attribute__((constructor(DP_LAYER_CORE))) static void stay_loaded(void)
{
    static char somewhere;
    struct link_map *map;
    Dl_info about;
    if (dladdr1(&somewhere, &about, (void **)&map, RTLD_DL_LINKMAP) && *map->l_name)
        dlopen(map->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

bool dp_thread_start(const char *name, void *(*run)(void *), void *arg)
{
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer ends a process that starts a thread after a fork that had several. */
    static _Atomic pid_t first;
    pid_t starter = 0;
    if (!atomic_compare_exchange_strong(&first, &starter, getpid()) && starter != getpid()) {
        errno = ENOTSUP;
        return false;
    }
#endif
    pthread_t thread;
    sigset_t all, earlier;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &earlier);
    int error = pthread_create(&thread, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &earlier, NULL);
    if (!error) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    errno = error;
    return !error;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The holder may have lost its core, perhaps to this very thread, so spinning gives way to
 * yielding, and yielding to sleeping, which works across scheduling classes too. */
static void back_off(unsigned round)
{
    if (round < 8)
        for (unsigned i = 0; i < 1u << round; i++)
            relax();
    else if (round < 64)
        sched_yield();
    else
        dp_sleep_us(50);
}

void dp_spin_contend(dp_spin *spin)
{
    for (unsigned round = 0;; round++) {
        if (!atomic_load_explicit(&spin->taken, memory_order_relaxed) &&
            !atomic_exchange_explicit(&spin->taken, 1, memory_order_acquire))
            return;
        back_off(round);
    }
}

/* The biased lock. */

_Thread_local unsigned dp_locks_held;

/* Revoking a bias takes microseconds, so it is first earned by this many turns in a row. */
#define STREAK 2048

/* gVisor serves the barrier with one over its whole host, which takes milliseconds. */
#define SLOW_BARRIER_US 500

static atomic_bool has_barrier;

static bool barrier_call(int command)
{
    int saved = errno;
    bool done = syscall(SYS_membarrier, command, 0, 0) == 0;
    errno = saved;
    return done;
}

static void find_barrier(void)
{
    if (!barrier_call(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
        return;
    for (int tries = 0; tries < 3 && !has_barrier; tries++) {
        uint64_t began = dp_now_us();
        has_barrier =
            barrier_call(MEMBARRIER_CMD_PRIVATE_EXPEDITED) && dp_now_us() - began < SLOW_BARRIER_US;
    }
}

bool dp_bias_allow(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_barrier);
    return has_barrier;
}

void dp_barrier_on_all_threads(void)
{
    dp_bias_allow();
    if (barrier_call(MEMBARRIER_CMD_PRIVATE_EXPEDITED))
        return;
    /* A sandbox forbids the call. No more locks are biased, and a wait takes its place that is far
     * longer than any core keeps a store to itself. */
    has_barrier = false;
    for (uint64_t until = dp_now_us() + 20000; dp_now_us() < until;)
        dp_sleep_us(1000);
}

/* The thread with the bias marks its seat and then looks at `biased_to`; this does the reverse.
 * With the barrier between the steps of both, at least one sees what the other wrote. */
static void revoke_bias(dp_biased_lock *lock, const dp_bias_seat *seat)
{
    atomic_store(&lock->biased_to, NULL);
    dp_barrier_on_all_threads();
    for (unsigned round = 0; atomic_load_explicit(&seat->inside, memory_order_acquire); round++)
        back_off(round);
}

static void grant_bias(dp_biased_lock *lock, void *self)
{
    for (dp_bias_seat *seat = lock->seats; seat < lock->seats + DP_BIAS_SEATS; seat++) {
        if (!seat->thread)
            seat->thread = self;
        if (seat->thread == self) {
            seat->inside = 0; /* a fork may have caught the seat's last thread trying it */
            lock->biased_to = seat;
            return;
        }
    }
}

bool dp_biased_take_plainly(dp_biased_lock *lock)
{
    void *self = dp_this_thread();
    bool waited = atomic_exchange_explicit(&lock->spin.taken, 1, memory_order_acquire);
    if (waited)
        dp_spin_contend(&lock->spin);
    const dp_bias_seat *seat = atomic_load_explicit(&lock->biased_to, memory_order_relaxed);
    if (seat)
        revoke_bias(lock, seat);
    lock->held_by = &lock->spin.taken;
    DP_IF_DEBUG(lock->holder = self; dp_locks_held++);
    lock->streak = lock->latest == self && !seat ? lock->streak + 1 : 0;
    lock->latest = self;
    if (lock->streak == STREAK && has_barrier)
        grant_bias(lock, self);
    return waited || seat;
}
