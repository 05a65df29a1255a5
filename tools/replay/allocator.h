/* The calls that a replay makes. They are devpool's own, so that nothing stands between the timed
 * loop and the pool; the benchmark's peers imitate them. */
#ifndef TOOLS_REPLAY_ALLOCATOR_H
#define TOOLS_REPLAY_ALLOCATOR_H

#include <devpool/pool.h>

typedef struct allocator {
    devpool_status (*limit_set)(const char *device, size_t bytes); /* called while no pool exists */
    devpool_status (*pool_create)(const char *device, const devpool_pool_options *options,
                                  devpool_pool **pool);
    devpool_status (*pool_destroy)(devpool_pool *pool);
    devpool_status (*pool_alloc)(devpool_pool *pool, size_t size, devpool_stream stream,
                                 void **ptr);
    devpool_status (*pool_free)(devpool_pool *pool, void *ptr, devpool_stream stream);
    devpool_status (*pool_get_stats)(devpool_pool *pool, devpool_pool_stats *stats);
    const char *(*last_error)(void);

    /* NULL if the allocator treats all streams alike. */
    devpool_status (*pool_bind_stream)(devpool_pool *pool, devpool_stream stream);
    devpool_status (*pool_unbind_stream)(devpool_pool *pool, devpool_stream stream);

    /* NULL, except in a peer that has to be told a block's size. It then replaces pool_free. */
    devpool_status (*pool_free_sized)(devpool_pool *pool, void *ptr, size_t size,
                                      devpool_stream stream);
} allocator;

/* Each of these is the library's function of that name, after "devpool_". */
#define ALLOCATOR_CALLS(X)                                                                         \
    X(limit_set)                                                                                   \
    X(pool_create)                                                                                 \
    X(pool_destroy)                                                                                \
    X(pool_alloc)                                                                                  \
    X(pool_free)                                                                                   \
    X(pool_get_stats)                                                                              \
    X(last_error)                                                                                  \
    X(pool_bind_stream)                                                                            \
    X(pool_unbind_stream)

/* The library that is linked into this program. */
extern const allocator linked_allocator;

/* Returns `status`, and makes the allocator's last error ours: it may be another copy of the
 * library, or a peer. */
devpool_status allocator_relay(const allocator *calls, devpool_status status);

#endif
