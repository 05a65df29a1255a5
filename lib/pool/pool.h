/* The pool's insides. docs/architecture.md gives the overview.
 *
 * Locks, in order: the list of pools; `slow`; `lock`; stashes. `lock` guards every field and is
 * never held across a driver call. `slow` lets one thread at a time grow, move, take or release,
 * and keeps lanes and regions from going away. Unless a comment says otherwise, a function declared
 * here is called with both held, and may drop `lock` for a while. */
#ifndef DP_POOL_POOL_H
#define DP_POOL_POOL_H

#include "core/error.h"
#include "limit/reclaim.h"
#include "observe/subject.h"
#include "pool/buckets.h"
#include <devpool/pool.h>
#include <sys/queue.h>

/* Small blocks have regions of their own, so that they do not pin pages among the large ones. */
enum {
    DP_SMALL,
    DP_LARGE,
    DP_TIERS
};
#define DP_LARGE_SHIFT 20
#define DP_LARGE_SIZE ((size_t)1 << DP_LARGE_SHIFT)
#define DP_SIZE_LIMIT (DP_RANGE_LIMIT / 4)

/* An event that covers the frees stamped up to `tick`. */
typedef struct dp_fence {
    struct dp_fence *next;
    void *event;
    uint64_t tick;
    uint64_t waiter; /* the serial of the last lane whose stream waited for it */
    unsigned holders;
} dp_fence;

typedef enum dp_lane_kind {
    DP_LANE_IDLE,   /* memory that no work uses */
    DP_LANE_HOLES,  /* addresses with no memory */
    DP_LANE_STREAM, /* memory that this stream may reuse at once */
    DP_LANE_ORPHAN, /* memory that only an event over the whole device can clear */
    DP_LANE_GRAPH,  /* no ranges: a use that lasts until the graph is gone */
    DP_LANE_BRANCH  /* memory that one stream of a capture may reuse inside that graph */
} dp_lane_kind;

#define DP_LANE_FENCES 8

/* Ids that no driver gives a stream. */
#define DP_NO_LANE_ID UINT64_MAX
#define DP_LEGACY_LANE_ID (UINT64_MAX - 1)

/* DEVPOOL_NO_STREAM and DEVPOOL_STREAM_OWNER, which the driver must not see. */
static inline bool dp_stream_is_none(devpool_stream stream)
{
    return (uintptr_t)stream >= (uintptr_t)DEVPOOL_STREAM_OWNER;
}

/* A stream that has been silent for this many ticks of the pool's clock may well be gone. */
#define DP_LONG_SILENCE 1024

/* A set of free ranges that become safe together. */
struct dp_lane {
    devpool_stream stream;
    dp_lane *next_bound;

    uint64_t newest; /* the latest stamp that waits for this lane */
    uint64_t fenced; /* stamps up to here are covered by a fence */
    uint64_t done;   /* stamps up to here are complete */
    uint64_t id;     /* the stream's or the capture's; for a branch, its thread or 0 */
    dp_lane *next_by_id;

    /* When to fence a raw stream: see dp_lane_should_fence. */
    bool due;
    uint64_t frees;
    size_t unfenced;
    int64_t balance, low, earlier_low;

    dp_lane *next; /* among the pool's lanes, newest first */
    dp_lane_kind kind;
    uint64_t serial;
    uint64_t found_busy; /* the clock when it was seen at work beside another stream, or 0 */
    unsigned binds;
    unsigned arena; /* where it grows, from 1; 0 until it has grown */
    dp_stash *stash;
    size_t holders; /* uses, branches, its stash, and calls that have dropped the lock */
    dp_range *held; /* ranges whose first use is on this lane */
    uint64_t held_checked;
    dp_lane *graph; /* of a branch */
    void *hold;     /* of a graph */
    unsigned fence_count;
    dp_fence *fences[DP_LANE_FENCES]; /* pending, oldest first */

    dp_buckets buckets[DP_TIERS];
};

/* Work on `lane`, up to `stamp` once the block is freed, that may touch a block. */
struct dp_use {
    dp_use *next;
    dp_lane *lane;
    uint64_t stamp;
    bool reuses; /* the block was freed on this stream, which may have it again with no wait */
};

typedef struct dp_page {
    struct dp_page *next;
    uint64_t handle;
    size_t size;
    unsigned mappings;
} dp_page;

/* A segment, or a reserved stretch of addresses. */
struct dp_region {
    dp_region *next, **link;
    uintptr_t start;
    size_t size;
    size_t charged;  /* of a segment */
    unsigned arena;  /* of reserved addresses: which streams grow there */
    dp_page **slots; /* for each granule, the page whose mapping starts there; NULL in a segment */
    dp_range first, last;
    size_t whole_size; /* what the driver was asked for, if the segment is a whole block; else 0 */
    LIST_ENTRY(dp_region) same_size;
    TAILQ_ENTRY(dp_region) by_age;
};

/* Reasons to leave the fast path. */
enum {
    DP_DETOUR_POLICY = 1,
    DP_DETOUR_FORKED = 2,
    DP_DETOUR_OVER_LIMIT = 4,
    DP_DETOUR_LARGE_PAGES = 8, /* a block on them was freed under a limit */
    DP_DETOUR_OBSERVED = 16,   /* alone, it leads to a copy of the fast path that takes notes */
    DP_DETOUR_GUARD = 32,
    DP_DETOUR_SHADOWED = 64, /* cpu or pinned, in a process with AddressSanitizer */
    DP_DETOUR_STASHES = 128  /* alone, it leads to the fast path in stash.c */
};

#define DP_LANE_TABLE_BITS 8

/* With this many chains of the index for each block, few are longer than one. */
#define DP_CHAINS_PER_BLOCK 4

typedef struct dp_tally {
    uint64_t allocations, frees, live_bytes;
} dp_tally;

static inline void dp_tally_add(dp_tally *sum, const dp_tally *more)
{
    sum->allocations += more->allocations;
    sum->frees += more->frees;
    sum->live_bytes += more->live_bytes;
}

/* Fields with this many bytes between them share no cache line, nor a pair that is fetched as one.
 */
#define DP_APART 128

#define DP_STASH_SLOT_BITS 7
#define DP_STASH_SLOTS (1u << DP_STASH_SLOT_BITS)
#define DP_MOST_STASHES (DP_STASH_SLOTS / 2)

typedef struct dp_stash_slot {
    _Atomic uint64_t key;
    _Atomic(dp_stash *) stash;
} dp_stash_slot;

/* What stashes.c keeps. */
typedef struct dp_stashes {
    dp_stash_slot slots[2][DP_STASH_SLOTS]; /* of bound and of raw streams; read without a lock */
    dp_stash *first;                        /* open or closed */
    size_t budget;
    unsigned open, suspended;
    unsigned waits; /* for the pool's lock */
    uint64_t since; /* the time when they began to be counted, or of the last review */
} dp_stashes;

typedef struct dp_slab {
    struct dp_slab *next;
    dp_range ranges[255];
} dp_slab;

/* What guard.c keeps, under `slow`. */
typedef struct dp_guard {
    dp_range *oldest, *newest; /* the quarantine */
    size_t bytes;
    devpool_stream stream; /* for reaching a card's memory */
    void *copy;
    uint64_t found;
    char latest[DP_MESSAGE_MAX];
} dp_guard;

#define DP_WHOLE_CHAIN_BITS 8

/* What whole.c keeps: the whole blocks that are cached. */
typedef struct dp_wholes {
    LIST_HEAD(dp_whole_chain, dp_region) by_size[1 << DP_WHOLE_CHAIN_BITS];
    TAILQ_HEAD(, dp_region) by_age; /* oldest first */
    size_t bytes;
    size_t peak_in_use; /* of what the pool held besides them */
} dp_wholes;

/* What headroom.c keeps. */
typedef struct dp_headroom {
    unsigned times; /* that it was given back and taken again */
    uint64_t given_at, waited_us;
} dp_headroom;

struct devpool_pool {
    /* A call that stays in its stash reads these, and nothing that other threads keep writing. */
    atomic_uint detour;
    atomic_size_t largest_fast; /* larger blocks take the slow path */
    size_t alignment;
    dp_device *device;
    dp_lane *legacy;
    char apart[DP_APART];

    dp_latch lock;
    uint64_t clock; /* from 1; moves on at every fence, and every free on a stream */
    dp_range *spare_ranges;
    size_t live, peak_live, live_blocks; /* with every block that a stash has */

    /* Live blocks by address. */
    dp_range **index;
    size_t index_capacity;
    uint64_t index_factor;
    unsigned index_shift, alignment_shift;
    uintptr_t small_start, small_size; /* where small blocks are likely to be */

    bool has_streams;
    bool is_host;
    bool presumes;          /* a raw stream can be asked about its capture alone */
    bool fences_every_free; /* the pool has had to wait for the whole device */
    bool confined;          /* see devpool_pool_confine */
    bool has_many_streams;
    size_t most_unfenced; /* on a raw stream */
    size_t reserved;
    dp_tally tallies[DEVPOOL_BUCKET_COUNT];
    _Atomic(dp_lane *) bound[1 << DP_LANE_TABLE_BITS];
    dp_lane *by_id[1 << DP_LANE_TABLE_BITS];
    dp_lane *by_handle[1 << DP_LANE_TABLE_BITS]; /* the raw stream last identified under it */
    dp_stashes stashes;

    pthread_mutex_t slow;
    devpool_pool *next, *next_default;
    uint64_t serial;
    dp_cache cache;
    devpool_pool_options options; /* with the defaults filled in */
    bool is_default;
    bool paged;
    size_t granule; /* the smallest page */
    size_t device_bytes;
    uint64_t peers;

    dp_region *regions;
    dp_lane *lanes; /* all but `idle` and `holes` */
    size_t lane_count, prune_at;
    uint64_t lanes_made;
    unsigned streams_grown;
    uint64_t last_stream; /* the serial of the last one on the slow path */
    dp_range *retired;    /* vacated, and ready to be unmapped */
    dp_page *loose_pages; /* mapped nowhere, and ready to be released */
    size_t large_pages;   /* how many are larger than the granule */
    size_t pending;
    unsigned packed_blocks_left;
    dp_slab *slabs;
    dp_fence *spare_fences;

    size_t peak_reserved, earlier_peak_live;
    uint64_t misses, shortages, failures, driver_calls, page_moves;
    uint64_t events, device_events, stream_waits, host_waits;

    dp_lane idle, holes, orphans;

    dp_tag_usage *tags; /* by number */
    size_t tag_count;
    dp_subject subject;
    dp_guard guard;
    dp_wholes wholes;
    dp_headroom headroom;
};

/* An allocation on the slow path. */
typedef struct dp_request {
    size_t asked, size, alignment;
    size_t pad;  /* room for guard bytes before the block */
    size_t span; /* a free range of this size will do, wherever it starts */
    int tier;
    devpool_stream stream;
    const dp_site *site;
    dp_lane *caller;     /* the lane of `stream`, if that is in hand and not capturing */
    dp_lane *lane;       /* reused at once: a stream's, a branch or the idle one */
    dp_lane *home;       /* where memory is gathered for it: `lane`, but idle for a branch */
    dp_use *use;         /* ready for the block, in a capture */
    size_t card_room;    /* what the card really gave when it last refused */
    dp_counter *refuser; /* NULL if it was the device */
    bool wants_fresh;    /* the whole span is to be new memory */
    bool out_of_addresses;
    bool is_whole;
    bool grew, was_short, took_headroom;
    void *result;
} dp_request;

/* Whether the request can be served from pages. */
static inline bool dp_request_maps(const devpool_pool *pool, const dp_request *request)
{
    return pool->paged && !request->out_of_addresses && !request->is_whole;
}

/* Whether its stream may be made to wait for another, when memory is short. */
static inline bool dp_request_may_wait(const devpool_pool *pool, const dp_request *request)
{
    return request->lane->kind == DP_LANE_STREAM && !pool->confined &&
           pool->options.stream_waits == DEVPOOL_STREAM_WAITS_ON;
}

/* Evaluates `call` with the lock dropped. */
#define DP_UNLOCKED(pool, call) dp_relock(pool, (dp_latch_drop(&(pool)->lock), (call)))
static inline devpool_status dp_relock(devpool_pool *pool, devpool_status status)
{
    dp_latch_take(&pool->lock);
    return status;
}

/* Calls the context with the lock dropped. The arguments must not read what the lock guards. */
#define DP_CONTEXT(pool, ...) DP_UNLOCKED(pool, DP_CALL((pool)->device, __VA_ARGS__))
#define DP_MEMORY_CALL(pool, ...) ((pool)->driver_calls++, DP_CONTEXT(pool, __VA_ARGS__))

static inline void dp_pool_enter(devpool_pool *pool)
{
    pthread_mutex_lock(&pool->slow);
    dp_latch_take(&pool->lock);
}

static inline void dp_pool_leave(devpool_pool *pool)
{
    dp_latch_drop(&pool->lock);
    pthread_mutex_unlock(&pool->slow);
}

static inline void dp_pool_add_reserved(devpool_pool *pool, size_t bytes)
{
    pool->reserved += bytes;
    pool->peak_reserved = dp_max(pool->peak_reserved, pool->reserved);
}

/* What was freed on the lane up to this tick may go to any stream. Programs for PyTorch and CuPy
 * free first and order their streams later, so there the lane's own fences do not show that. */
static inline uint64_t dp_lane_settled(const devpool_pool *pool, const dp_lane *lane)
{
    return pool->confined && lane->kind == DP_LANE_STREAM ? pool->orphans.done : lane->done;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `range` is being declared */
#define DP_EACH_RANGE(range, lane, tier)                                                           \
    for (dp_range *range = dp_buckets_first(&(lane)->buckets[tier], 0); range;                     \
         (range) = dp_buckets_next(&(lane)->buckets[tier], range))
/* NOLINTEND(bugprone-macro-parentheses) */

/* pool.c. No lock is held. */
devpool_status dp_pool_usable(const devpool_pool *pool);
/* Calls `visit` on every pool, with the list locked. */
void dp_pools_visit(void (*visit)(devpool_pool *pool, void *arg), void *arg);
devpool_status dp_pool_create(dp_device *device, const devpool_pool_options *options,
                              bool is_default, devpool_pool **out);
/* Drops everything, live blocks too. */
devpool_status dp_pool_reset(devpool_pool *pool);

/* policy.c. No lock is needed. */
devpool_status dp_policy_configure(devpool_pool *pool, const devpool_pool_options *given);
size_t dp_policy_round(const devpool_pool *pool, size_t size);

/* ranges.c. These need only `lock`, and keep it. */
bool dp_ranges_reserve(devpool_pool *pool, unsigned count);
void dp_ranges_destroy(devpool_pool *pool);
void dp_range_claim(dp_range *range);
/* Cuts a claimed range at `address`, using a reserved record; returns the upper part. */
dp_range *dp_range_cut(devpool_pool *pool, dp_range *range, uintptr_t address);
/* Claims part of a free range and leaves the rest free, using up to two reserved records. */
dp_range *dp_range_claim_part(devpool_pool *pool, dp_range *range, uintptr_t start, uintptr_t end);
/* Both return the coalesced range. Restoring keeps the stamp that the range had. */
dp_range *dp_range_release(devpool_pool *pool, dp_lane *lane, dp_range *range, uint64_t stamp);
dp_range *dp_range_restore(devpool_pool *pool, dp_lane *lane, dp_range *range);
/* dp_range_release for a range that may be a whole block, which must then be idle. */
void dp_range_return(devpool_pool *pool, dp_lane *lane, dp_range *range, uint64_t stamp);
/* Makes a block that is ending one range with its pad. */
void dp_range_unpad(devpool_pool *pool, dp_range *block);
/* Links a region, as one claimed range made from a reserved record. */
dp_range *dp_region_add(devpool_pool *pool, dp_region *region, int tier);
void dp_region_remove(devpool_pool *pool, dp_range *whole);

/* index.c. These need only `lock`, and keep it. */
bool dp_index_reserve(devpool_pool *pool);
/* The block is recalled if a stash has it. */
dp_range *dp_index_find_inside(devpool_pool *pool, uintptr_t address);
bool dp_pool_covers(const devpool_pool *pool, uintptr_t address);
/* Sets the last error to why `ptr` is not the start of a live block. */
void dp_explain_pointer(devpool_pool *pool, const void *ptr);
#define dp_fail_pointer(pool, ptr) (dp_explain_pointer(pool, ptr), DEVPOOL_ERROR_BAD_POINTER)

/* lane.c. These need only `lock`, unless noted. */
void dp_lane_init(devpool_pool *pool, dp_lane *lane, dp_lane_kind kind);
dp_lane *dp_lane_new(devpool_pool *pool, dp_lane_kind kind, uint64_t id);
void dp_lane_bind(devpool_pool *pool, dp_lane *lane, devpool_stream stream);
void dp_lane_unbind(devpool_pool *pool, dp_lane *lane);
/* The lane of a stream that is in hand, or its branch if it is capturing; the idle lane if there is
 * no stream. The caller holds `lock` but not `slow`, and must lower the lane's `holders` later. */
devpool_status dp_lane_of_stream(devpool_pool *pool, devpool_stream stream, dp_lane **out);
/* Deletes lanes that are of no more use. Needs `slow`. */
void dp_lanes_prune(devpool_pool *pool, bool all);

/* fence.c. The first three need only `lock`. */
devpool_status dp_lane_fence(devpool_pool *pool, dp_lane *lane, devpool_stream stream);
/* Waits for the whole device. Gives the tick that is complete by then. */
devpool_status dp_pool_synchronize(devpool_pool *pool, uint64_t *tick);
void dp_fence_drop(devpool_pool *pool, dp_fence *fence);
/* Fails with DRIVER if the card has failed for good, which explains why no wait ends. */
devpool_status dp_pool_probe(devpool_pool *pool);
/* Fences a bound stream that is not in hand, if that is needed and safe. */
void dp_lane_fence_late(devpool_pool *pool, dp_lane *lane);
/* Fences the whole device if some memory has no other fence. True if it did. */
bool dp_pool_fence_all(devpool_pool *pool);
void dp_lane_poll(devpool_pool *pool, dp_lane *lane);
/* Waits, with both locks dropped, for the lane whose fences end first, if they began before
 * `horizon`. False if there is none, or the wait fails. */
bool dp_pool_wait_one(devpool_pool *pool, uint64_t horizon);
void dp_fences_destroy(devpool_pool *pool);

/* uses.c. These need only `lock`, and keep it. */
dp_use *dp_use_new(void);
/* Adds `use` to a range, or frees it if the range has a use on that lane already. */
void dp_use_attach(dp_range *range, dp_use *use, dp_lane *lane, bool reuses);
void dp_uses_clear(dp_range *range);
/* Keeps a range out of the buckets until its uses, up to `stamp`, are over. */
void dp_range_hold(devpool_pool *pool, dp_range *range, dp_state state, uint64_t stamp);
void dp_lane_advance_held(devpool_pool *pool, dp_lane *lane);
/* The stream of `to` has waited for `from` up to `tick`, and so stands in for it. */
void dp_lane_take_held(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick);

/* transfer.c */
#define DP_ALL_TIERS (-1)
/* Moves what is covered up to `tick` from one lane to another. Keeps `lock`. */
void dp_lane_transfer(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick, int tier);
/* Makes idle what has completed. For a request, this leaves alone its own lane and, while there is
 * room, the streams that work side by side. Never blocks. */
void dp_pool_collect(devpool_pool *pool, const dp_request *request, int tier);
/* Gives the request's stream another lane's memory, behind an event wait. True if it tried. */
bool dp_take_all(devpool_pool *pool, const dp_request *request, dp_lane *from, int tier);
/* Gives the driver a moment to report graphs that have just been destroyed. */
void dp_pool_await_graphs(devpool_pool *pool);

/* pages.c */
devpool_status dp_page_create(devpool_pool *pool, size_t size, dp_page **out);
devpool_status dp_page_map(devpool_pool *pool, dp_region *region, uintptr_t address, dp_page *page);
devpool_status dp_pages_enable(devpool_pool *pool, uintptr_t address, size_t size);
/* Reserves addresses for at least `size`. */
devpool_status dp_pages_reserve(devpool_pool *pool, int tier, unsigned arena, size_t size);
/* The first page that lies whole between `*address` and `end`; moves `*address` to it. */
dp_page *dp_page_within(const devpool_pool *pool, const dp_region *region, uintptr_t *address,
                        uintptr_t end);
void dp_range_retire(devpool_pool *pool, dp_range *range);
/* Unmaps the retired ranges and releases the loose pages. What fails stays for the next time. */
devpool_status dp_pages_flush(devpool_pool *pool);

/* grow.c, segments.c. Each gives a free range on the request's home lane that has its span. */
devpool_status dp_grow_pages(devpool_pool *pool, dp_request *request, bool may_move,
                             dp_range **range);
devpool_status dp_grow_segment(devpool_pool *pool, dp_request *request, dp_range **range);
devpool_status dp_segment_release(devpool_pool *pool, dp_range *whole);

/* whole.c. All but the last need only `lock`. */
void dp_whole_cache(devpool_pool *pool, dp_range *range);
/* A claimed range, or NULL. */
dp_range *dp_whole_take(devpool_pool *pool, size_t size);
/* By how much the cache is too large. */
size_t dp_wholes_surplus(const devpool_pool *pool);
/* Releases about `bytes` of the cache, oldest first. */
devpool_status dp_wholes_release(devpool_pool *pool, size_t bytes);

/* headroom.c */
/* Whether a block that leaves the card this much is to be marked DP_IN_HEADROOM. */
bool dp_headroom_taken(devpool_pool *pool, size_t card_free);
/* After the free of such a block. Also drops `slow` while it waits, which is never for long. */
void dp_headroom_restore(devpool_pool *pool);

/* trim.c */
/* Releases about `bytes` of idle segments, and of idle pages of at least `least_page`. */
devpool_status dp_release_idle(devpool_pool *pool, size_t bytes, size_t least_page);
/* Also drops `slow` while it waits. */
devpool_status dp_pool_trim(devpool_pool *pool, size_t bytes, dp_effort effort, size_t least_page);
/* Does what a changed limit has left to do. */
void dp_pool_follow_limit(devpool_pool *pool, dp_effort effort);
void dp_pool_init_cache(devpool_pool *pool);

/* pack.c. These keep `lock`. */
void dp_pack_begin(devpool_pool *pool);
void dp_pack_end(devpool_pool *pool);
/* A range that has the request's span: the best fit, or while packing a low one. */
dp_range *dp_pack_find(const devpool_pool *pool, const dp_request *request,
                       const dp_buckets *buckets);
/* Where in `range` the request's span is to begin. Counts the block as placed. */
uintptr_t dp_pack_start(devpool_pool *pool, const dp_request *request, const dp_range *range);

/* place.c */
/* Takes every step that the pool can take alone without blocking. */
devpool_status dp_place(devpool_pool *pool, dp_request *request);

/* alloc.c: the fast path past the stashes. No lock is held, and the arguments have been checked. */
devpool_status dp_alloc_shared(devpool_pool *pool, size_t size, devpool_stream stream, void **ptr);
devpool_status dp_free_shared(devpool_pool *pool, void *ptr, devpool_stream stream);

/* In place of an alignment. */
#define DP_WHOLE_BLOCK 0

/* pressure.c, free.c. No lock is held. */
devpool_status dp_alloc_slow(devpool_pool *pool, size_t size, size_t alignment,
                             devpool_stream stream, const dp_site *site, void **ptr);
devpool_status dp_free_slow(devpool_pool *pool, void *ptr, devpool_stream stream);

/* stats.c. Needs only `lock`, and leaves `limit_bytes` at 0. */
void dp_pool_count(const devpool_pool *pool, bool walks_free, devpool_pool_stats *stats);

/* check.c. No lock is held. Returns NULL, or the invariant that is broken. */
const char *dp_pool_check(devpool_pool *pool);
/* The host memory that the pool's records take, in use or spare. */
size_t dp_pool_metadata(devpool_pool *pool);

#endif
