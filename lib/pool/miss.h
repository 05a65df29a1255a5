/* An allocation on the slow path. Everything here needs both of the pool's locks. */
#ifndef DP_POOL_MISS_H
#define DP_POOL_MISS_H

#include "pool/block.h"

/* How many of a lane's free ranges a miss looks at, until pages have to move. */
#define DP_RANGES_PER_MISS 256

typedef struct dp_request {
    devpool_pool *pool;
    size_t asked, size, alignment;
    size_t pad; /* room for guard bytes before the block */
    int tier;
    dp_selection useful; /* of what other lanes have */
    devpool_stream stream;
    const dp_site *site;
    dp_lane *caller;  /* the lane of `stream`, if that is in hand and not capturing */
    dp_lane *lane;    /* reused at once: a stream's, a branch or the idle one */
    dp_lane *home;    /* where memory is gathered for it: `lane`, but idle for a branch */
    dp_use *use;      /* ready for the block, in a capture */
    dp_need need;     /* a free range of its size will do, wherever it starts */
    bool wants_fresh; /* all of it is to be new memory */
    bool has_window;  /* at the last growth there were addresses that pages could move to */
    bool grew;

    /* Under pressure. */
    bool is_short;
    bool takes_any_tier, fenced_device;
    unsigned last_tries;
    uint64_t horizon;    /* fences from this tick on are not waited for */
    uint64_t frees_seen; /* when the steps began */
    dp_shortage shortage;
} dp_request;

/* grow.c. Gives a free range on the request's home lane that has the size it needs. */
devpool_status dp_grow(dp_request *request, dp_range **range);

/* pack.c. All but dp_pack_prepare keep the lock. */
void dp_pack_begin(devpool_pool *pool, int tier);
void dp_pack_end(devpool_pool *pool);
/* Comes before a request's first try. */
void dp_pack_prepare(const dp_request *request);
/* A range on the lane that suits the request: the best fit, or while packing a low one. */
dp_range *dp_pack_find(const dp_request *request, const dp_lane *lane, int tier);
/* The same on the request's own lane, or else on the idle one. */
dp_range *dp_pack_find_at_hand(const dp_request *request, int tier);
/* Where in `range` the request is to begin. Counts the block as placed. */
uintptr_t dp_pack_start(const dp_request *request, const dp_range *range);

/* overflow.c */
/* The last pressure step. Drops `slow` too. */
bool dp_request_overflow(dp_request *request);
/* After a request that has taken that step, with no lock held. */
void dp_overflow_follow_up(const dp_request *request);

/* pressure.c. Takes the pressure steps until the request is worth another try; false if none is
 * left. Drops `slow` too. */
bool dp_request_relieve(dp_request *request);
/* Fences every stream that can be reached now. */
void dp_request_fence_streams(const dp_request *request);

#endif
