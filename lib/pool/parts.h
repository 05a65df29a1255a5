/* The pool's parts, and how they are locked. Only this folder and those below it include this.
 *
 * `lock` guards every part, and is never held across a driver call or a log message. `slow` comes
 * before it. It lets one thread at a time grow, move, take or release, and keeps lanes and spans of
 * pages from going away. A function asserts which it needs: DP_NEEDS_LOCK, or DP_NEEDS_BOTH. Unless
 * its comment says that it keeps the lock, it may drop `lock` for a while. */
#ifndef DP_POOL_PARTS_H
#define DP_POOL_PARTS_H

#include "limit/pressure.h"
#include "pool/cache/cache.h"
#include "pool/debug/debug.h"
#include "pool/order/order.h"
#include "pool/pool.h"
#include "pool/range/index.h"

#define DP_SIZE_LIMIT (DP_RANGE_LIMIT / 4)

/* Reasons to leave the fast path. */
enum {
    DP_DETOUR_POLICY = 1,
    DP_DETOUR_FORKED = 2,
    DP_DETOUR_OVER_LIMIT = 4,
    DP_DETOUR_LARGE_PAGES = 8, /* a block on them was freed under a limit */
    DP_DETOUR_OBSERVED = 16,   /* alone, it leads back to the fast path once the site is known */
    DP_DETOUR_GUARD = 32,
    DP_DETOUR_SHADOWED = 64,       /* a sanitizer is told of every block */
    DP_DETOUR_STREAM_CACHES = 128, /* alone, it leads to cache/cache.c */
    DP_DETOUR_REGIONS = 256        /* an allocation asks whether its thread is in one */
};

/* stats.c and observed.c */
typedef struct dp_counts {
    size_t live, peak_live; /* with every block that a stream's cache has */
    dp_tally tallies[DEVPOOL_BUCKET_COUNT];
    size_t earlier_peak_live;
    uint64_t misses, failures;
    _Atomic uint64_t shortages;
    size_t live_in_regions;
    size_t peak_with_regions; /* up to the last change of that, which began a new `peak_live` */
    dp_tag_usage *tags;       /* by number, with those of the regions */
    size_t tag_count;
} dp_counts;

/* grow.c, pack.c, trim.c and headroom.c */
typedef struct dp_growth {
    unsigned streams_grown;
    unsigned packed_blocks_left[DP_TIERS];
    size_t trimmed_from; /* see dp_need */
    double freed_before_trim;
    dp_range *retired;       /* vacated, and ready to be unmapped */
    unsigned headroom_times; /* that it was given back and taken again */
    uint64_t headroom_given_at, headroom_patience_us;
} dp_growth;

#define DP_WHOLE_CHAIN_BITS 8

/* whole.c: the whole blocks that are cached. */
typedef struct dp_wholes {
    LIST_HEAD(dp_whole_chain, dp_range) by_size[1 << DP_WHOLE_CHAIN_BITS];
    TAILQ_HEAD(, dp_range) by_age; /* the first is the next to go */
    size_t bytes;
    size_t peak_in_use; /* of what the pool held besides them */
} dp_wholes;

/* away.c, errand.c and overflow.c */
typedef struct dp_away {
    dp_lane unsorted, displaced, asleep;
    dp_move move;   /* the one that is under way, or whose undo has failed */
    uint64_t tick;  /* of the wait for the device before the latest */
    size_t copied;  /* by it */
    size_t staying; /* in live blocks that cannot move */
    uint64_t overflowed_us;
    dp_trimmable trimmable; /* of host memory */
    devpool_pool *next_chosen;
} dp_away;

struct devpool_pool {
    /* A call that stays in its stream's cache reads these, and nothing that others keep writing. */
    atomic_uint detour;
    atomic_size_t largest_fast; /* larger blocks take the slow path */
    size_t alignment;
    dp_device *device;
    bool is_host;
    char apart[DP_APART];

    dp_biased_lock lock;
    dp_index index;
    dp_counts counts;
    dp_ranges ranges;
    dp_stream_order order;
    dp_stream_caches caches;
    dp_backing backing;
    dp_growth growth;
    dp_wholes wholes;
    dp_debug debug;
    dp_away away;

    pthread_mutex_t slow;
    _Atomic(void *) slow_holder; /* kept only in debug builds */
    devpool_pool *next;
    uint64_t serial;
    dp_pool_role role;
    devpool_pool_options options; /* with the defaults filled in */
    dp_trimmable trimmable;
    dp_subject subject;

    /* These never change once they can be seen, but for a new first region. */
    _Atomic(devpool_pool *) regions;
    devpool_pool *parent, *next_region;
    uint16_t region; /* its tag, or 0 */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `pool` is being declared */
#define DP_EACH_REGION(pool, parent)                                                               \
    for (devpool_pool *pool = (parent)->regions; pool; (pool) = (pool)->next_region)
#define DP_EACH_OF_FAMILY(pool, head)                                                              \
    for (devpool_pool *pool = (head); pool;                                                        \
         (pool) = (pool) == (head) ? (head)->regions : (pool)->next_region)
/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is a name */
#define DP_POOL_OF(pointer, member)                                                                \
    ((devpool_pool *)((char *)(pointer)-offsetof(devpool_pool, member)))

#define DP_NEEDS_LOCK(pool) DP_ASSERT((pool)->lock.holder == dp_this_thread())
#define DP_NEEDS_BOTH(pool)                                                                        \
    (DP_NEEDS_LOCK(pool), DP_ASSERT((pool)->slow_holder == dp_this_thread()))

/* True if it had to wait. */
DP_INLINE bool dp_pool_lock(devpool_pool *pool)
{
    return dp_biased_take(&pool->lock);
}

DP_INLINE void dp_pool_unlock(devpool_pool *pool)
{
    dp_biased_drop(&pool->lock);
}

/* Trying is the only way to take `slow` with `lock` held. */
static inline bool dp_pool_try_slow(devpool_pool *pool)
{
    if (pthread_mutex_trylock(&pool->slow))
        return false;
    DP_IF_DEBUG(pool->slow_holder = dp_this_thread());
    return true;
}

static inline void dp_pool_drop_slow(devpool_pool *pool)
{
    DP_IF_DEBUG(pool->slow_holder = NULL);
    pthread_mutex_unlock(&pool->slow);
}

/* These take and drop both locks. */
static inline void dp_pool_enter(devpool_pool *pool)
{
    pthread_mutex_lock(&pool->slow);
    DP_IF_DEBUG(pool->slow_holder = dp_this_thread());
    dp_pool_lock(pool);
}

static inline void dp_pool_leave(devpool_pool *pool)
{
    dp_pool_unlock(pool);
    dp_pool_drop_slow(pool);
}

/* Evaluates `call` with the lock dropped. Its arguments must not read what the lock guards. */
#define DP_UNLOCKED(pool, call) dp_relock(pool, (dp_pool_unlock(pool), (call)))
static inline devpool_status dp_relock(devpool_pool *pool, devpool_status status)
{
    dp_pool_lock(pool);
    return status;
}

#define DP_CONTEXT(pool, ...) DP_UNLOCKED(pool, DP_CALL((pool)->device, __VA_ARGS__))

/* The memory that the pool has grown by, and that a trim gives back. */
DP_INLINE size_t dp_reserved(const devpool_pool *pool)
{
    return atomic_load_explicit(&pool->backing.held[DP_PLACE_DEVICE], memory_order_relaxed) +
           atomic_load_explicit(&pool->backing.held[DP_PLACE_OFFLOADED], memory_order_relaxed);
}

/* The same with what has overflowed or sleeps. */
static inline size_t dp_backed(const devpool_pool *pool)
{
    size_t bytes = 0;
    for (dp_place place = 0; place < DP_PLACES; place++)
        bytes += pool->backing.held[place];
    return bytes;
}

/* What its growth is charged to. */
static inline dp_counter *dp_home_counter(const devpool_pool *pool)
{
    return dp_counter_of_place(&pool->backing, pool->backing.home);
}

/* The most that was ever live, once `size` more is. */
static inline size_t dp_peak_with(const devpool_pool *pool, size_t size)
{
    const dp_counts *counts = &pool->counts;
    return dp_max(dp_max(counts->peak_live, counts->earlier_peak_live), counts->live + size);
}

/* Frees a claimed range on a lane, and returns it merged. */
static inline dp_range *dp_lane_put(devpool_pool *pool, dp_lane *lane, dp_range *range,
                                    uint64_t stamp)
{
    return dp_range_release(&pool->ranges, &lane->free, range, stamp);
}

/* pool.c. No lock is held. Calls `visit` on every pool, with the list locked. */
void dp_pools_visit(void (*visit)(devpool_pool *pool, void *arg), void *arg);
/* Only dp_errands_lock is held. */
devpool_status dp_pool_create_region(devpool_pool *parent, uint16_t region, devpool_pool **out);

/* regions.c. No lock is held. */
devpool_status dp_region_find(const char *name, uint16_t *region);
dp_region_state dp_region_state_of(uint16_t region);
/* Of one region, or with 0 of all. Needs dp_errands_lock. */
void dp_regions_set_state(uint16_t region, dp_region_state state);
/* Has a new pool look for regions, if it is to. */
void dp_regions_watch(devpool_pool *pool);
/* Replaces the pool by its region's, if the thread is in one. */
devpool_status dp_pool_of_thread(devpool_pool **pool, devpool_stream stream);
/* The pool of the region that has `ptr`, or else `pool`. */
devpool_pool *dp_pool_holding(devpool_pool *pool, const void *ptr);
/* A region binds a stream that its parent has bound when it first meets it, and unbinds it after.
 */
void dp_region_follow_binding(devpool_pool *pool, devpool_stream stream);
void dp_regions_unbind(devpool_pool *parent, devpool_stream stream);

/* away.c. All but the last two keep the lock. */
/* A bit for each place that has some of a range, or of its pad. None for a segment's. */
unsigned dp_places_under(const dp_range *range);
unsigned dp_flags_of_places(const devpool_pool *pool, unsigned places);
/* Replaces the DP_AWAY flags of a live or held range. */
void dp_range_flag(dp_range *range, unsigned flags);
/* If the range is free, takes the parts that are away from its lane. No work may use those. */
void dp_away_take_from(devpool_pool *pool, dp_range *range);
/* Puts the unsorted ranges on their lanes, and retires whole pages that are away. */
void dp_away_sort(devpool_pool *pool);
/* Gives back the host memory that nothing uses, and perhaps the copies kept for the next sleep. */
devpool_status dp_away_trim(devpool_pool *pool, bool copies_too);
/* Comes before the pool first takes host memory, with no pool's lock held. */
devpool_status dp_pool_open_host(devpool_pool *pool);

/* errand.c */
/* Comes before the lists of pools. */
extern pthread_mutex_t *const dp_errands_lock;
bool dp_errand_concerns(const dp_errand *errand, const devpool_pool *pool);
/* For a pool whose `away.move` has a backing. */
devpool_status dp_errand_finish_undo(devpool_pool *pool);

/* overflow.c. dp_overflow_most, for a request made now. No lock is needed. */
size_t dp_pool_overflow_most(const devpool_pool *pool);
/* After a request that was allowed to overflow: takes its block, or the range that it grew. */
void dp_overflow_note(devpool_pool *pool, dp_range *range);

/* policy.c. No lock is needed. */
devpool_status dp_policy_configure(devpool_pool *pool, const devpool_pool_options *given);
size_t dp_policy_round(const devpool_pool *pool, size_t size);

/* alloc.c, free.c, miss.c. No lock is held. */
/* The fast path past the streams' caches, with the arguments checked. */
devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr);
devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream);
devpool_status dp_alloc_slow(devpool_pool *pool, size_t size, size_t alignment,
                             devpool_stream stream, const dp_site *site, void **ptr);
devpool_status dp_free_slow(devpool_pool *pool, void *ptr, devpool_stream stream);

/* whole.c. The first keeps the lock. The second releases what is too much for the cache. */
void dp_whole_cache(devpool_pool *pool, dp_range *range);
void dp_wholes_shed(devpool_pool *pool);

/* spans.c */
/* Opens a span, as one claimed range. An `arena` of 0 makes it a whole block's. */
devpool_status dp_pool_open_span(devpool_pool *pool, dp_need *need, unsigned arena,
                                 dp_range **whole);
/* Closes a span that is one claimed range. */
devpool_status dp_pool_close_span(devpool_pool *pool, dp_range *whole);
/* Takes the memory from a range that is claimed or retired. */
devpool_status dp_range_vacate(devpool_pool *pool, const dp_range *range);
/* Queues a claimed range, which no work uses, to lose its memory. Keeps the lock. */
void dp_range_retire(devpool_pool *pool, dp_range *range);
/* Takes the memory from the retired ranges. What fails stays for the next time. */
devpool_status dp_pool_flush(devpool_pool *pool);

/* grow.c. The program is about to trim the pool. Keeps the lock. */
void dp_growth_note_trim(devpool_pool *pool);

/* trim.c */
/* Retires pieces of a free range, and returns how many bytes they hold. Keeps the lock. */
size_t dp_retire_pieces(devpool_pool *pool, dp_range *range, size_t bytes, bool unmovable);
/* Releases about `bytes` of what is idle; with `unmovable`, only what does not suit every need. */
devpool_status dp_release_idle(devpool_pool *pool, size_t bytes, bool unmovable);
/* Also drops `slow` while it waits. */
devpool_status dp_pool_trim(devpool_pool *pool, size_t bytes, dp_effort effort, bool unmovable);
/* Before a growth by `size`: gives back the empty segments if they have piled up, here or on
 * `lane`. Also drops `slow` while it waits, which is never for long. */
void dp_shed_segments(devpool_pool *pool, const dp_lane *lane, size_t size);
/* Does what a changed limit has left to do. */
void dp_pool_follow_limit(devpool_pool *pool, dp_effort effort);
/* Fails with DRIVER if the GPU has failed for good, which explains why no wait ends. */
devpool_status dp_pool_probe(devpool_pool *pool);
void dp_pool_init_trimmable(devpool_pool *pool);

/* headroom.c */
/* Whether a block that leaves the GPU this much is to be marked DP_IN_HEADROOM. */
bool dp_headroom_taken(devpool_pool *pool, size_t gpu_free);
/* After the free of such a block. Also drops `slow` while it waits, which is never for long. */
void dp_headroom_restore(devpool_pool *pool);

/* stats.c */
/* Takes the locks of a pool's regions, and then its own. Gives the first of those regions, which
 * the next two take. */
devpool_pool *dp_family_lock(devpool_pool *pool);
void dp_family_unlock(devpool_pool *pool, devpool_pool *regions);
/* Counts them together. Keeps the locks, and leaves `limit_bytes` at 0. */
void dp_family_count(const devpool_pool *pool, const devpool_pool *regions, bool walks_free,
                     devpool_pool_stats *stats);
/* All three, for a pool or a region's parent. No lock is held. */
void dp_pool_count(devpool_pool *pool, bool walks_free, devpool_pool_stats *stats);
/* Adds the figures of one pool alone. Keeps the lock. */
void dp_region_count(const devpool_pool *pool, devpool_region_stats *stats);

/* observed.c. No lock is held. Registers the pool with the layer that observes it, and the reverse.
 */
void dp_pool_show(devpool_pool *pool);
void dp_pool_hide(devpool_pool *pool);

#endif
