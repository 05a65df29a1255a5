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

/* Builds with a sanitizer, or with -DDP_DEBUG, check which locks are held. Only they ever abort. */
#if defined(DP_DEBUG) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#include <assert.h>
#define DP_ASSERT(condition) assert(condition)
#define DP_IF_DEBUG(statement) statement
#else
#define DP_ASSERT(condition) ((void)sizeof(condition))
#define DP_IF_DEBUG(statement)
#endif

/* How many biased locks this thread holds. Counted only in those builds. */
extern _Thread_local unsigned dp_locks_held;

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

/* A seat is one thread's for good: a thread that has lost the bias may still write to it. */
typedef struct dp_bias_seat {
    _Atomic(void *) thread;
    atomic_int inside;
} dp_bias_seat;

#define DP_BIAS_SEATS 8

/* A spin lock that becomes biased to a thread which has had it to itself for a while. That thread
 * takes it with plain loads and stores; any other first revokes the bias, with a system call. Zero
 * is unlocked. */
typedef struct dp_biased_lock {
    _Atomic(dp_bias_seat *) biased_to;
    atomic_int *held_by; /* the holder's seat, or `spin` */
    dp_spin spin;
    unsigned streak;
    void *latest;
    void *holder; /* kept only in debug builds */
    dp_bias_seat seats[DP_BIAS_SEATS];
} dp_biased_lock;

/* No lock is biased before this is called, or if it gives false: the kernel cannot revoke a bias
 * quickly. The first call may take some milliseconds. */
bool dp_bias_allow(void);
/* Makes every running thread of the process pass a full memory barrier. */
void dp_barrier_on_all_threads(void);

/* As dp_biased_take, but revokes any bias. This is the way to hold the lock over a fork: otherwise
 * a thread that the child lacks may be half way in. */
bool dp_biased_take_plainly(dp_biased_lock *lock);

/* Takes the lock if it is biased to this thread. It is then given back by dp_biased_drop. */
DP_INLINE bool dp_biased_take_quickly(dp_biased_lock *lock)
{
    dp_bias_seat *seat = atomic_load_explicit(&lock->biased_to, memory_order_relaxed);
    if (dp_unlikely(!seat ||
                    atomic_load_explicit(&seat->thread, memory_order_relaxed) != dp_this_thread()))
        return false;
    atomic_store_explicit(&seat->inside, 1, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (dp_unlikely(atomic_load_explicit(&lock->biased_to, memory_order_acquire) != seat)) {
        atomic_store_explicit(&seat->inside, 0, memory_order_release);
        return false;
    }
    lock->held_by = &seat->inside;
    DP_IF_DEBUG(lock->holder = dp_this_thread(); dp_locks_held++);
    return true;
}

/* True if it had to wait for another thread, or to revoke its bias. */
DP_INLINE bool dp_biased_take(dp_biased_lock *lock)
{
    return !dp_biased_take_quickly(lock) && dp_biased_take_plainly(lock);
}

DP_INLINE void dp_biased_drop(dp_biased_lock *lock)
{
    DP_IF_DEBUG(lock->holder = NULL; dp_locks_held--);
    atomic_store_explicit(lock->held_by, 0, memory_order_release);
}

static inline void dp_unlock_held(pthread_mutex_t *const *held)
{
    pthread_mutex_unlock(*held);
}

/* Unlocks a mutex, which is held, whichever way the enclosing block is left. */
#define DP_UNLOCK_AT_END(mutex)                                                                    \
    pthread_mutex_t *const held_ __attribute__((cleanup(dp_unlock_held), unused)) = (mutex)

/* Holds a mutex until the end of the enclosing block. */
#define DP_LOCK_UNTIL_END(mutex)                                                                   \
    pthread_mutex_lock(mutex);                                                                     \
    DP_UNLOCK_AT_END(mutex)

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
#define DP_LAYER_BACKING 145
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

/* Begins the definition of a function that runs in the child after each fork. */
#define DP_IN_FORKED_CHILD(name, layer)                                                            \
    static void name(void);                                                                        \
    __attribute__((constructor(layer))) static void name##_register(void)                          \
    {                                                                                              \
        pthread_atfork(NULL, NULL, name);                                                          \
    }                                                                                              \
    static void name(void)

#endif
