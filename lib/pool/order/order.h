/* Stream order: which streams may use a freed range, and from when.
 *
 * Every free takes a stamp from the pool's clock. A fence is an event that covers a lane's stamps
 * up to some tick, and a lane's ranges may leave it once their fence has completed. */
#ifndef DP_POOL_ORDER_ORDER_H
#define DP_POOL_ORDER_ORDER_H

#include "pool/range/ranges.h"
#include <devpool/pool.h>

typedef struct dp_fence {
    struct dp_fence *next;
    void *event;
    uint64_t tick;
    uint64_t waiter; /* the serial of the last lane whose stream waited for it */
    unsigned holders;
} dp_fence;

typedef enum dp_lane_kind {
    DP_LANE_IDLE,        /* memory that no work uses */
    DP_LANE_STREAM,      /* memory that this stream may reuse at once */
    DP_LANE_DEVICE_WIDE, /* memory that only an event over the whole device can clear */
    DP_LANE_GRAPH,       /* no ranges: a use that lasts until the graph is gone */
    DP_LANE_BRANCH,      /* memory that one stream of a capture may reuse inside that graph */
    DP_LANE_AWAY         /* see away.c */
} dp_lane_kind;

#define DP_LANE_FENCES 8
#define DP_LANE_TABLE_BITS 10

/* Ids that no driver gives a stream. */
#define DP_NO_LANE_ID UINT64_MAX
#define DP_LEGACY_LANE_ID (UINT64_MAX - 1)

/* A stream that has been silent for this many ticks may well be gone. */
#define DP_LONG_SILENCE 1024

/* Free ranges that become safe together. */
typedef struct dp_lane {
    struct dp_lane *next,
        **link; /* among the pool's lanes; the latest to be made or to miss is first */
    dp_lane_kind kind;
    unsigned arena; /* where it grows, from 1; 0 until it has grown */
    uint64_t serial;
    uint64_t done;       /* stamps up to here are complete */
    uint64_t found_busy; /* the clock when it was seen at work beside another stream, or 0 */
    struct dp_stream_cache *cache;
    size_t holders; /* uses, branches, its cache, and calls that have dropped the lock */
    dp_range *held; /* ranges that wait for a use on this lane */
    uint64_t held_checked;
    struct dp_lane *graph; /* of a branch */
    void *hold;            /* of a graph */
    unsigned fence_count;
    dp_fence *fences[DP_LANE_FENCES]; /* pending, oldest first */

    /* When to fence a raw stream: see dp_lane_batch. */
    uint64_t frees;
    size_t unfenced;
    int64_t balance, low, earlier_low;
    bool due; /* at its next call, whatever the batch */

    unsigned binds;
    uint64_t id; /* the stream's or the capture's; for a branch, its thread or 0 */
    devpool_stream stream;
    struct dp_lane *next_by_id, *next_bound;
    dp_free_set free;
} dp_lane;

/* Work on `lane`, up to `stamp` once the block is freed, that may touch a block. */
typedef struct dp_use {
    struct dp_use *next;
    dp_lane *lane;
    uint64_t stamp;
    bool reuses; /* the block was freed on this stream, which may have it again with no wait */
} dp_use;

typedef struct dp_stream_order {
    /* A call that stays in its stream's cache reads these and `bound` without the lock. */
    bool has_streams;
    bool presumes; /* a raw stream can be asked about its capture alone */
    dp_lane *legacy;
    _Atomic(dp_lane *) bound[1 << DP_LANE_TABLE_BITS];
    dp_lane *by_id[1 << DP_LANE_TABLE_BITS];
    dp_lane *by_handle[1 << DP_LANE_TABLE_BITS]; /* the raw stream last identified under it */

    uint64_t clock;         /* from 1; moves on at every fence, and every free on a stream */
    bool confined;          /* see devpool_pool_confine */
    bool fences_every_free; /* the pool has had to wait for the whole device */
    bool has_many_streams;
    size_t most_unfenced; /* on a raw stream */
    size_t pending;       /* bytes in held ranges */

    dp_lane *lanes; /* all but `idle` */
    size_t lane_count, prune_at;
    uint64_t crowded_misses; /* see dp_lanes_for_miss */
    uint64_t lanes_made;
    uint64_t last_stream; /* the serial of the last one on the slow path */
    dp_fence *spare_fences;
    uint64_t events, device_events, stream_waits, host_waits;
    dp_lane idle, device_wide;
} dp_stream_order;

/* NOLINTBEGIN(bugprone-macro-parentheses): `lane` is being declared */
#define DP_EACH_LANE(lane, pool)                                                                   \
    for (dp_lane *lane = (pool)->order.lanes; lane; (lane) = (lane)->next)
#define DP_FIRST_LANES(lane, pool, count)                                                          \
    for (size_t left_ = (count); left_; left_ = 0)                                                 \
        for (dp_lane *lane = (pool)->order.lanes; (lane) && left_--; (lane) = (lane)->next)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The lane of a free range that is no hole. */
DP_INLINE dp_lane *dp_lane_of(const dp_range *range)
{
    return (dp_lane *)((char *)range->set - offsetof(dp_lane, free));
}

DP_INLINE size_t dp_lane_slot(uint64_t key)
{
    return key * DP_GOLDEN_RATIO >> (64 - DP_LANE_TABLE_BITS);
}

/* Without the lock, NULL still means that the stream is not bound. */
DP_INLINE dp_lane *dp_bound_chain(dp_stream_order *order, devpool_stream stream)
{
    return atomic_load_explicit(&order->bound[dp_lane_slot((uintptr_t)stream)],
                                memory_order_relaxed);
}

DP_INLINE dp_lane *dp_lane_if_bound(dp_stream_order *order, devpool_stream stream)
{
    dp_lane *lane = dp_bound_chain(order, stream);
    while (lane && dp_unlikely(lane->stream != stream))
        lane = lane->next_bound;
    return lane;
}

DP_INLINE dp_lane *dp_lane_by_id(dp_stream_order *order, dp_lane_kind kind, uint64_t id)
{
    dp_lane *lane = order->by_id[dp_lane_slot(id)];
    while (lane && dp_unlikely(lane->id != id || lane->kind != kind))
        lane = lane->next_by_id;
    return lane;
}

/* What was freed on the lane up to this tick may go to any stream. Programs for PyTorch and CuPy
 * free first and order their streams later, so there the lane's own fences do not show that. */
static inline uint64_t dp_lane_settled(const dp_stream_order *order, const dp_lane *lane)
{
    return order->confined && lane->kind == DP_LANE_STREAM ? order->device_wide.done : lane->done;
}

/* Notes that a raw stream is about to take `size` bytes at `start` in a free range. What it reuses
 * of its latest frees needs no fence any more. */
DP_INLINE void dp_lane_note_reuse(dp_lane *lane, const dp_range *range, uintptr_t start,
                                  size_t size)
{
    dp_interval reused = dp_range_recent(range, range->set);
    reused = (dp_interval){dp_max(reused.start, start), dp_min(reused.end, start + size)};
    lane->unfenced = dp_excess(lane->unfenced, dp_interval_size(reused));
    lane->balance += (int64_t)size;
}

/* A stream's first frees are all fenced, so a short-lived stream leaves nothing behind. */
#define DP_YOUNG_FREES 64
/* A raw stream's lowest balance is kept for one to two windows of this many frees. */
#define DP_LOW_WINDOW 256
/* The only stream of a small pool still gets batches of this size. */
#define DP_LEAST_BATCH (16 * DP_MIB)

/* How much a raw stream may leave unfenced once it has freed `size` more.
 *
 * An event costs as much as several calls, so frees are fenced in batches. But what is unfenced
 * when the stream goes quiet is lost to the others. A stream that holds far more than its recent
 * low will be back to free it; as it nears that low, its work is ending, and the batches shrink. */
DP_INLINE size_t dp_lane_batch(const dp_stream_order *order, const dp_lane *lane, size_t size,
                               size_t reserved)
{
    if (dp_unlikely(lane->due || lane->frees < DP_YOUNG_FREES || order->fences_every_free))
        return 0;
    size_t batch = dp_max(reserved / 8, DP_LEAST_BATCH);
    if (order->has_many_streams) {
        int64_t low = lane->low < lane->earlier_low ? lane->low : lane->earlier_low;
        size_t above = lane->balance > low ? dp_excess((size_t)(lane->balance - low), size) : 0;
        batch = dp_min(reserved / 2, above + DP_LARGE_SIZE / 4);
    }
    return dp_min(batch, order->most_unfenced);
}

/* Notes a free on a raw stream, and tells whether to fence while its handle is in hand. `batch` is
 * from before the free. */
DP_INLINE bool dp_lane_should_fence(dp_lane *lane, size_t size, size_t batch)
{
    lane->balance -= (int64_t)size;
    if (dp_unlikely(++lane->frees % DP_LOW_WINDOW == 0)) {
        lane->earlier_low = lane->low;
        lane->low = lane->balance;
    }
    lane->low = lane->balance < lane->low ? lane->balance : lane->low;
    return lane->unfenced > batch || !batch;
}

/* lane.c */
/* No lock is held. */
devpool_status dp_order_init(devpool_pool *pool);
void dp_lane_bind(devpool_pool *pool, dp_lane *lane, devpool_stream stream);
void dp_lane_unbind(devpool_pool *pool, dp_lane *lane);
/* The lane of a stream that is in hand, or its branch if it is capturing; the idle lane if there is
 * no stream. The caller must not hold `slow`, and lowers the lane's `holders` later. */
devpool_status dp_lane_of_stream(devpool_pool *pool, devpool_stream stream, dp_lane **out);
/* Of the first `count` lanes, deletes those that are of no more use. */
void dp_lanes_prune(devpool_pool *pool, size_t count, bool all);
/* Notes a miss on `lane`, which may be NULL, and tells how many lanes to look at: SIZE_MAX while
 * there are few, and else all of them only as often as leaves the mean time flat. */
size_t dp_lanes_for_miss(devpool_pool *pool, dp_lane *lane);

/* fence.c */
devpool_status dp_lane_fence(devpool_pool *pool, dp_lane *lane, devpool_stream stream);
/* Fences a stream that is not in hand but is known to exist, if that is safe. */
void dp_lane_fence_by_handle(devpool_pool *pool, dp_lane *lane);
/* Fences a bound stream that is not in hand, if that is needed and safe. */
void dp_lane_fence_late(devpool_pool *pool, dp_lane *lane);
/* Fences the whole device if some memory has no other fence. True if it did. */
bool dp_fence_device(devpool_pool *pool);
void dp_fence_drop(devpool_pool *pool, dp_fence *fence);
void dp_lane_poll(devpool_pool *pool, dp_lane *lane);
/* Waits for the whole device. Gives the tick that is complete by then. */
devpool_status dp_wait_for_device(devpool_pool *pool, uint64_t *tick);
/* Polls an event over the whole device, with both locks dropped, and takes the time off
 * `patience_us`. For calls that must end even if a stream never does. True if it completed. */
#define DP_PATIENCE_US 500000
bool dp_await_device(devpool_pool *pool, uint64_t *patience_us);
/* Waits, with both locks dropped, for the lane whose fences end first, if they began before
 * `horizon`. False if there is none, or the wait fails. */
bool dp_wait_for_a_lane(devpool_pool *pool, uint64_t horizon);
void dp_fences_destroy(devpool_pool *pool);

/* uses.c. These keep the lock. */
dp_use *dp_use_new(void);
/* Adds `use` to a range, or frees it if the range has a use on that lane already. */
void dp_use_attach(dp_range *range, dp_use *use, dp_lane *lane, bool reuses);
void dp_uses_clear(dp_range *range);
/* Keeps a range out of the free sets until its uses, up to `stamp`, are over. */
void dp_range_hold(devpool_pool *pool, dp_range *range, dp_state state, uint64_t stamp);
void dp_lane_advance_held(devpool_pool *pool, dp_lane *lane);
/* The stream of `to` has waited for `from` up to `tick`, and so stands in for it. True if it
 * did so for any range. */
bool dp_lane_take_held(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick);

/* transfer.c */
/* Which free ranges a call looks at: on each of the first `lanes`, the `count` largest of a tier,
 * from `least` up. */
typedef struct dp_selection {
    int tier;
    size_t least, count, lanes;
} dp_selection;
#define DP_ALL_TIERS (-1)
#define DP_EVERY_RANGE ((dp_selection){DP_ALL_TIERS, 0, SIZE_MAX, SIZE_MAX})

/* Moves what is covered up to `tick` from one lane to another. True if any. Keeps the lock. */
bool dp_lane_transfer(devpool_pool *pool, dp_lane *from, dp_lane *to, uint64_t tick,
                      dp_selection which);
/* Makes idle what has completed, except on the lane `taker`, which may be NULL. With `has_room` it
 * also leaves alone the streams that work side by side. Never blocks. */
void dp_lanes_collect(devpool_pool *pool, const dp_lane *taker, dp_selection which, bool has_room);
/* Gives `to`, whose stream is in hand, another lane's memory behind an event wait. True if any. */
bool dp_lane_take(devpool_pool *pool, dp_lane *to, devpool_stream stream, dp_lane *from,
                  dp_selection which);
/* Gives the driver a moment to report graphs that have just been destroyed. */
void dp_await_graphs(devpool_pool *pool);

#endif
