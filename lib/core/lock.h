/* The fast path's lock, the library's own threads, and keeping mutexes usable across fork. */
#ifndef DP_CORE_LOCK_H
#define DP_CORE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#define dp_likely(x) __builtin_expect(!!(x), 1)
#define dp_unlikely(x) __builtin_expect(!!(x), 0)
#define DP_INLINE static inline __attribute__((always_inline))
#define DP_NOINLINE __attribute__((noinline))
/* Has a variable worked out here, and once, where the compiler would choose a slower form. */
#define DP_IN_REGISTER(variable) __asm__("" : "+r"(variable))

/* For short bookkeeping only: never held across a driver call. Zero is unlocked. */
typedef struct dp_spin {
    atomic_int taken;
} dp_spin;

void dp_spin_contend(dp_spin *spin);

DP_INLINE void dp_spin_lock(dp_spin *spin)
{
    if (dp_unlikely(atomic_exchange_explicit(&spin->taken, 1, memory_order_acquire)))
        dp_spin_contend(spin);
}

DP_INLINE void dp_spin_unlock(dp_spin *spin)
{
    atomic_store_explicit(&spin->taken, 0, memory_order_release);
}

/* Differs among the threads that are running. */
DP_INLINE void *dp_this_thread(void)
{
#if defined(__x86_64__)
    void *self;
    __asm__("mov %%fs:0, %0" : "=r"(self));
    return self;
#elif defined(__aarch64__)
    return __builtin_thread_pointer();
#else
    return (void *)pthread_self();
#endif
}

/* A seat is one thread's for good: a thread that has lost the favour may still write to it. */
typedef struct dp_latch_seat {
    _Atomic(void *) thread;
    atomic_int inside;
} dp_latch_seat;

#define DP_LATCH_SEATS 8

/* A spin lock that favours a thread which has had it to itself for a while. That thread takes it
 * with plain loads and stores; any other first ends the favour, with a system call. Zero is
 * unlocked. */
typedef struct dp_latch {
    _Atomic(dp_latch_seat *) favoured;
    atomic_int *held_by; /* the holder's seat, or `spin` */
    dp_spin spin;
    unsigned streak;
    void *latest;
    dp_latch_seat seats[DP_LATCH_SEATS];
} dp_latch;

/* No thread is favoured before this is called, or if it gives false: the kernel cannot end a
 * favour quickly. The first call may take some milliseconds. */
bool dp_latch_allow_favours(void);

/* As dp_latch_take, but ends any favour. This is the way to hold the lock over a fork: otherwise a
 * thread that the child lacks may be half way in. */
bool dp_latch_take_plainly(dp_latch *lock);

/* Takes the lock if this thread is favoured. It is then given back by dp_latch_drop. */
DP_INLINE bool dp_latch_take_favoured(dp_latch *lock)
{
    dp_latch_seat *seat = atomic_load_explicit(&lock->favoured, memory_order_relaxed);
    if (dp_unlikely(!seat ||
                    atomic_load_explicit(&seat->thread, memory_order_relaxed) != dp_this_thread()))
        return false;
    atomic_store_explicit(&seat->inside, 1, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (dp_unlikely(atomic_load_explicit(&lock->favoured, memory_order_acquire) != seat)) {
        atomic_store_explicit(&seat->inside, 0, memory_order_release);
        return false;
    }
    lock->held_by = &seat->inside;
    return true;
}

/* True if it had to wait for another thread, or to end its favour. */
DP_INLINE bool dp_latch_take(dp_latch *lock)
{
    return !dp_latch_take_favoured(lock) && dp_latch_take_plainly(lock);
}

DP_INLINE void dp_latch_drop(dp_latch *lock)
{
    atomic_store_explicit(lock->held_by, 0, memory_order_release);
}

void dp_sleep_us(long microseconds);

/* Nanoseconds on a clock that never steps. Inline, since single calls are timed with it. */
static inline uint64_t dp_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

uint64_t dp_now_us(void);

/* Starts a detached thread that takes none of the program's signals. False, with errno set, if it
 * cannot. */
bool dp_thread_start(const char *name, void *(*run)(void *), void *arg);

/* Constructor priorities. Fork handlers take their locks in the reverse order of registration, so
 * the upper layers go first, as the lock order asks. */
#define DP_LAYER_CORE 110
#define DP_LAYER_CTX_LEAF 120
#define DP_LAYER_CTX 130
#define DP_LAYER_GROUP 135
#define DP_LAYER_LIMIT 140
#define DP_LAYER_OBSERVE 150
#define DP_LAYER_POOL 160
#define DP_LAYER_AROUND_POOL 170 /* held by lower layers while they call up into pools */
#define DP_LAYER_ABOVE_POOL 180

/* Defines a static mutex that no other thread holds at a fork. */
#define DP_FORK_SAFE_MUTEX(name, layer)                                                            \
    static pthread_mutex_t name = PTHREAD_MUTEX_INITIALIZER;                                       \
    static void name##_take(void)                                                                  \
    {                                                                                              \
        pthread_mutex_lock(&(name));                                                               \
    }                                                                                              \
    static void name##_drop(void)                                                                  \
    {                                                                                              \
        pthread_mutex_unlock(&(name));                                                             \
    }                                                                                              \
    __attribute__((constructor(layer))) static void name##_guard(void)                             \
    {                                                                                              \
        pthread_atfork(name##_take, name##_drop, name##_drop);                                     \
    }                                                                                              \
    static pthread_mutex_t name

#endif
