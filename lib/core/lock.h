/* The fast path's lock, the library's own threads, and keeping mutexes usable across fork. */
#ifndef DP_CORE_LOCK_H
#define DP_CORE_LOCK_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define dp_likely(x) __builtin_expect(!!(x), 1)
#define dp_unlikely(x) __builtin_expect(!!(x), 0)
#define DP_INLINE static inline __attribute__((always_inline))
#define DP_NOINLINE __attribute__((noinline))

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

void dp_sleep_us(long microseconds);

/* Microseconds on a clock that never steps. */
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
