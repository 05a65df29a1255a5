#include "core/lock.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

void dp_sleep_us(long microseconds)
{
    struct timespec span = {microseconds / 1000000, microseconds % 1000000 * 1000};
    nanosleep(&span, NULL);
}

uint64_t dp_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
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
void dp_spin_contend(dp_spin *spin)
{
    for (unsigned round = 0;; round++) {
        if (!atomic_load_explicit(&spin->taken, memory_order_relaxed) &&
            !atomic_exchange_explicit(&spin->taken, 1, memory_order_acquire))
            return;
        if (round < 8)
            for (unsigned i = 0; i < 1u << round; i++)
                relax();
        else if (round < 64)
            sched_yield();
        else
            dp_sleep_us(50);
    }
}
