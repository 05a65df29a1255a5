/* What the rest of the library may do with a pool, beyond <devpool/pool.h>. Every call takes the
 * pool's locks itself. */
#ifndef DP_POOL_POOL_H
#define DP_POOL_POOL_H

#include "backing/move.h"
#include "observe/subject.h"

typedef enum dp_pool_role {
    DP_POOL_OWNED,        /* by the caller of devpool_pool_create */
    DP_POOL_DEFAULT,      /* aligned as its runtime's allocations are, and never destroyed */
    DP_POOL_REGION,       /* behind a default pool */
    DP_POOL_OF_SHIM,      /* has only whole blocks; its owner makes it trimmable */
    DP_POOL_OF_SHIM_PAGES /* serves the program's cudaMalloc where its memory is to move */
} dp_pool_role;

/* The pool's spans are entered in `map`, which may be NULL. */
devpool_status dp_pool_create(dp_device *device, const devpool_pool_options *options,
                              dp_pool_role role, dp_span_map *map, devpool_pool **out);
/* Fails for NULL, and for a pool that did not survive a fork. */
devpool_status dp_pool_usable(const devpool_pool *pool);
/* Drops everything, live blocks too. */
devpool_status dp_pool_reset(devpool_pool *pool);

/* The pool's device, counter and reserved bytes. */
dp_backing *dp_pool_backing(devpool_pool *pool);
struct dp_trimmable *dp_pool_trimmable(devpool_pool *pool);
dp_subject *dp_pool_subject(devpool_pool *pool);
/* The pool whose span lies around `ptr`, or NULL. `start`, if given, is that span's. */
devpool_pool *dp_pool_around(dp_span_map *map, const void *ptr, void **start);

/* The start of the live block around `ptr`, and the size that was asked for; or NULL. */
void *dp_pool_block_around(devpool_pool *pool, const void *ptr, size_t *asked);

/* Where an allocation comes from, if the pool is observed. Without `asks_script`, no interpreter is
 * asked, since the caller may hold a lock that it wants. */
const dp_site *dp_pool_site(devpool_pool *pool, void *caller, bool asks_script);
/* Counts and reports a request that failed for lack of memory, and gives that status. `refuser` is
 * NULL if it was the device. */
devpool_status dp_pool_refuse(devpool_pool *pool, size_t asked, devpool_stream stream,
                              const dp_counter *refuser);

/* errand.c: moving live blocks. */
typedef struct dp_errand {
    /* It concerns this pool and its regions; or every pool of this device; or else the GPUs'
     * default pools, and of those only one region's if that is not 0. */
    const devpool_pool *pool;
    const dp_device *device;
    uint16_t region;
    dp_route route;
    bool is_unchanged;
    void (*on_success)(const struct dp_errand *errand); /* before another can begin; may be NULL */

    size_t moved;
    dp_counter *short_of,
        *refuser; /* if it lacked room; the second is NULL unless a limit refused */
    size_t needed;
    bool is_stuck; /* it could not be undone: the next one goes on with that */
} dp_errand;

/* Takes no pressure step. */
devpool_status dp_errand_try(dp_errand *errand);

/* Sums over the pools of a GPU. */
typedef struct dp_movable {
    size_t on_device, swapped, overflowed, copies;
    size_t idle;            /* at most */
    uint64_t overflowed_us; /* when a block last overflowed */
} dp_movable;
dp_movable dp_movable_on(const dp_device *device);

/* From now on, the live block around `ptr` never moves. */
void dp_pool_keep_in_place(devpool_pool *pool, const void *ptr);
/* The same in whichever GPU's pool has it. */
void dp_keep_in_place(const void *ptr);

/* export.c: a live block as other processes name it. */
typedef struct dp_export {
    uint64_t pool, block, id;
} dp_export;
/* Where the part of a block from some address on lies. */
typedef struct dp_export_extent {
    uint64_t first, last; /* the names of the pieces at its ends */
    uint64_t tail;        /* how far the last reaches past it */
    uint64_t frees;       /* its entry in the table below, which changes when it is freed */
} dp_export_extent;
/* Counts the frees of exported blocks, by their ids. It must be set before the first export. */
#define DP_FREE_COUNTS 16384
extern _Atomic uint32_t *dp_export_frees;
/* Marks the block around `ptr`, with `named->id` unless it has one. `size` is from `ptr` on. */
devpool_status dp_pool_export(devpool_pool *pool, const void *ptr, dp_export *named, size_t *size,
                              dp_export_extent *extent);
/* The piece around an address of that block. It is only named, and not exported, if its name is one
 * of the two in `known`, or that is NULL. Fails with BAD_POINTER once the block has been freed. */
devpool_status dp_export_piece(const dp_export *named, uintptr_t address, const uint64_t *known,
                               dp_exported_piece *piece);

/* whole.c: blocks that are each one allocation of the driver's. */
typedef struct dp_whole_block {
    size_t asked, size; /* by the program, and of the driver */
    dp_source *source;  /* NULL for the context; a block is reused only within its source */
    void *source_arg;
    devpool_stream stream; /* for the trace */
    const dp_site *site;
    struct dp_range *withdrawn;
    bool is_reusable;
} dp_whole_block;

devpool_status dp_whole_alloc(devpool_pool *pool, const dp_whole_block *block, void **ptr);
/* Each of these gives false, or does nothing, unless a live block starts at `ptr`. */
bool dp_whole_find(devpool_pool *pool, const void *ptr, dp_whole_block *block);
void dp_whole_forbid_reuse(devpool_pool *pool, const void *ptr);
/* Begins a free that the caller makes safe itself. One of the next two must follow. */
bool dp_whole_withdraw(devpool_pool *pool, const void *ptr, devpool_stream stream,
                       dp_whole_block *block);
/* No work uses the block any more. Releases older ones if the cache is then too large. */
void dp_whole_keep(devpool_pool *pool, const dp_whole_block *block);
/* Has `call` give the block back, and makes it live again if that returns false. */
void dp_whole_end(devpool_pool *pool, const dp_whole_block *block, bool (*call)(void *arg),
                  void *arg);
/* Releases about `bytes` of the cache, oldest first. */
devpool_status dp_wholes_release(devpool_pool *pool, size_t bytes);
size_t dp_wholes_cached(devpool_pool *pool);
/* Drops the blocks of a source whose memory is gone. Live ones may stay, to be shown as leaks. */
void dp_wholes_forget(devpool_pool *pool, const dp_source *source, bool live_too);

/* debug/check.c, for tests. Returns NULL, or the invariant that is broken. */
const char *dp_pool_check(devpool_pool *pool);
/* The host memory that the pool's records take, in use or spare. */
size_t dp_pool_metadata(devpool_pool *pool);

#endif
