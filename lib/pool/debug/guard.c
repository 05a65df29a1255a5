/* Guard bytes around live blocks, and poison in freed ones. A freed block then sits in quarantine
 * until the pool wants its memory, so that a late write shows and can be blamed on it. */
#include "observe/frames.h"
#include "pool/block.h"
#include <devpool/debug.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTE 0xfd
#define POISON_BYTE 0xff /* a NaN in floats of every width, and -1 in integers */

#define QUARANTINE_BYTES (64 * DP_MIB)
/* Reading a card's memory back is slow, so only the front of a freed block is checked there. */
#define GPU_POISON_CHECKED (64 * DP_KIB)

/* The bytes that differ from what was written, as offsets. Empty if there are none. */
typedef dp_interval damage;

size_t dp_guard_pad(const devpool_pool *pool)
{
    return dp_max(DP_GUARD_BYTES, pool->alignment);
}

/* Work on such a stream would become part of a graph, or ruin one. */
static bool may_be_capturing(const devpool_pool *pool, devpool_stream stream)
{
    uint64_t id, capture;
    return pool->order.has_streams && !dp_stream_is_none(stream) &&
           (DP_CALL(pool->device, stream_identify, stream, &id, &capture) != DEVPOOL_OK || capture);
}

bool dp_guard_wanted(devpool_pool *pool, devpool_stream stream)
{
    return pool->detour & DP_DETOUR_GUARD && !may_be_capturing(pool, stream);
}

/* Reaching the bytes. These are called with `slow` held and `lock` dropped. */

/* In the order of `stream`; with none, and on the host, at once. */
static devpool_status fill(devpool_pool *pool, uintptr_t address, size_t size, unsigned char byte,
                           devpool_stream stream)
{
    if (!pool->is_host)
        return pool->device->extras.fill(pool->device, (void *)address, byte, size, stream);
    dp_shadow_bytes(pool, address, size, true);
    memset((void *)address, byte, size);
    dp_shadow_bytes(pool, address, size, false);
    return DEVPOOL_OK;
}

static damage compare(const unsigned char *bytes, size_t size, unsigned char byte)
{
    if (bytes[0] == byte && !memcmp(bytes, bytes + 1, size - 1))
        return (damage){0, 0};
    damage found = {0, size};
    while (found.start < size && bytes[found.start] == byte)
        found.start++;
    while (found.end > found.start && bytes[found.end - 1] == byte)
        found.end--;
    return found;
}

static devpool_status compare_on_gpu(const dp_device *device, const void *from, size_t size,
                                     unsigned char byte, damage *found)
{
    void *copy = calloc(1, size);
    devpool_status status =
        copy ? device->extras.read(device, copy, from, size) : dp_fail_metadata();
    if (status == DEVPOOL_OK)
        *found = compare(copy, size, byte);
    free(copy);
    return status;
}

static devpool_status find_damage(devpool_pool *pool, uintptr_t address, size_t size,
                                  unsigned char byte, damage *found)
{
    if (!pool->is_host)
        return compare_on_gpu(pool->device, (const void *)address, dp_min(size, GPU_POISON_CHECKED),
                              byte, found);
    dp_shadow_bytes(pool, address, size, true);
    *found = compare((const unsigned char *)address, size, byte);
    dp_shadow_bytes(pool, address, size, false);
    return DEVPOOL_OK;
}

/* A block as its owner knows it. */
typedef struct suspect {
    uintptr_t start;
    size_t size;
    const dp_site *site;
} suspect;

/* Reports changes to `size` bytes at `offset` in the block, and mends them so as to report once. */
static devpool_status inspect(devpool_pool *pool, suspect block, ptrdiff_t offset, size_t size,
                              unsigned char byte, const char *verdict)
{
    char origin[DP_MESSAGE_MAX / 2];
    uintptr_t address = block.start + (uintptr_t)offset;
    damage found = {0, 0};
    DP_TRY(find_damage(pool, address, size, byte, &found));
    if (!dp_interval_size(found))
        return DEVPOOL_OK;
    dp_site_describe(block.site, origin, sizeof origin);
    snprintf(pool->debug.latest, sizeof pool->debug.latest,
             "the block of %zu bytes at %p on %s was %s: offsets %td to %td have changed%s",
             block.size, (void *)block.start, pool->device->name, verdict,
             offset + (ptrdiff_t)found.start, offset + (ptrdiff_t)found.end - 1, origin);
    pool->debug.found++;
    dp_log(DEVPOOL_LOG_ERROR, "%s", pool->debug.latest);
    return fill(pool, address, size, byte, DEVPOOL_NO_STREAM);
}

static devpool_status inspect_guards(devpool_pool *pool, suspect block)
{
    DP_TRY(inspect(pool, block, (ptrdiff_t)block.size, DP_GUARD_BYTES, GUARD_BYTE, "overrun"));
    return inspect(pool, block, -(ptrdiff_t)DP_GUARD_BYTES, DP_GUARD_BYTES, GUARD_BYTE, "underrun");
}

static devpool_status inspect_poison(devpool_pool *pool, const dp_range *freed)
{
    suspect block = {freed->start + dp_guard_pad(pool), freed->asked, freed->site};
    return inspect(pool, block, 0, block.size, POISON_BYTE, "written after it was freed");
}

static devpool_status write_guards(devpool_pool *pool, suspect block, devpool_stream stream)
{
    DP_TRY(fill(pool, block.start - DP_GUARD_BYTES, DP_GUARD_BYTES, GUARD_BYTE, stream));
    return fill(pool, block.start + block.size, DP_GUARD_BYTES, GUARD_BYTE, stream);
}

/* The rest is called with both locks, or takes them. */

static suspect suspect_of(const dp_range *block)
{
    return (suspect){block->start, block->asked, dp_block_site(block)};
}

void dp_guard_arm(devpool_pool *pool, dp_range *block, devpool_stream stream)
{
    DP_NEEDS_BOTH(pool);
    suspect s = suspect_of(block);
    if (DP_UNLOCKED(pool, write_guards(pool, s, stream)) == DEVPOOL_OK)
        block->flags |= DP_GUARDED;
}

static void release_oldest(devpool_pool *pool)
{
    dp_range *oldest = pool->debug.oldest;
    (void)DP_UNLOCKED(pool, inspect_poison(pool, oldest));
    pool->debug.oldest = oldest->next;
    pool->debug.bytes -= oldest->size;
    pool->order.pending -= oldest->size;
    dp_lane_put(pool, &pool->order.idle, oldest, 0);
}

void dp_guard_drain(devpool_pool *pool)
{
    DP_NEEDS_BOTH(pool);
    while (pool->debug.oldest)
        release_oldest(pool);
}

static void quarantine(devpool_pool *pool, dp_range *range, const dp_site *site)
{
    dp_uses_clear(range);
    range->state = DP_HELD;
    range->site = site;
    range->next = NULL;
    *(pool->debug.oldest ? &pool->debug.newest->next : &pool->debug.oldest) = range;
    pool->debug.newest = range;
    pool->debug.bytes += range->size;
    pool->order.pending += range->size;
    while (pool->debug.bytes > QUARANTINE_BYTES)
        release_oldest(pool);
}

static devpool_status wait_for_stream(const dp_device *device, devpool_stream stream)
{
    void *event;
    DP_TRY(DP_CALL(device, event_create, &event));
    devpool_status status = DP_CALL(device, event_record, event, stream);
    if (status == DEVPOOL_OK)
        status = DP_CALL(device, event_synchronize, event);
    device->context.event_destroy(device->state, event);
    return status;
}

/* Waits for all that may touch a block, holding no lock. False if it cannot. */
static bool wait_for_users(devpool_pool *pool, devpool_stream stream, bool others_too)
{
    const dp_device *device = pool->device;
    if (!pool->order.has_streams)
        return true;
    if (may_be_capturing(pool, stream))
        return false;
    return (others_too || dp_stream_is_none(stream)
                ? device->context.synchronize(device->state)
                : wait_for_stream(device, stream)) == DEVPOOL_OK;
}

static bool belongs_to_graph(const dp_range *block)
{
    const dp_use *use = block->uses;
    while (use && use->lane->kind != DP_LANE_GRAPH)
        use = use->next;
    return use != NULL;
}

static bool check_and_free(devpool_pool *pool, void *ptr, devpool_stream stream, bool is_quiet)
{
    dp_range *block = *dp_block_at(pool, ptr);
    if (!block || !(block->flags & DP_GUARDED))
        return false;
    suspect s = suspect_of(block);
    bool freed = is_quiet && DP_UNLOCKED(pool, inspect_guards(pool, s)) == DEVPOOL_OK &&
                 !belongs_to_graph(block) &&
                 DP_UNLOCKED(pool, fill(pool, s.start, s.size, POISON_BYTE, DEVPOOL_NO_STREAM)) ==
                     DEVPOOL_OK;
    block->flags &= (uint16_t)~DP_GUARDED;
    if (!freed)
        return false;
    if (block->flags & DP_ON_LARGE_PAGES)
        pool->detour |= DP_DETOUR_LARGE_PAGES;
    quarantine(pool, dp_block_end(pool, dp_index_find(&pool->index, s.start), stream), s.site);
    return true;
}

bool dp_guard_free(devpool_pool *pool, void *ptr, devpool_stream stream)
{
    dp_pool_lock(pool);
    const dp_range *block = *dp_block_at(pool, ptr);
    unsigned flags = block ? block->flags : 0;
    bool others_too = flags & DP_HAS_USES || pool->order.confined;
    dp_pool_unlock(pool);
    if (!(flags & DP_GUARDED))
        return false;
    bool is_quiet = wait_for_users(pool, stream, others_too);
    dp_pool_enter(pool);
    bool freed = check_and_free(pool, ptr, stream, is_quiet);
    dp_pool_leave(pool);
    return freed;
}

/* The walk can go on from a guarded block after dropping the lock, since that stays live. */
static devpool_status check_all(devpool_pool *pool)
{
    uint64_t tick;
    DP_TRY(dp_wait_for_device(pool, &tick));
    DP_EACH_RANGE (range, &pool->ranges) {
        if (range->state != DP_LIVE || !(range->flags & DP_GUARDED))
            continue;
        suspect s = suspect_of(range);
        DP_TRY(DP_UNLOCKED(pool, inspect_guards(pool, s)));
    }
    for (const dp_range *freed = pool->debug.oldest; freed; freed = freed->next)
        DP_TRY(DP_UNLOCKED(pool, inspect_poison(pool, freed)));
    return DEVPOOL_OK;
}

devpool_status devpool_pool_check_guards(devpool_pool *pool, uint64_t *found)
{
    DP_TRY(dp_pool_usable(pool));
    if (!found)
        return dp_fail_null("found");
    if (!(pool->detour & DP_DETOUR_GUARD))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "the %s pool has no guards: %s",
                       pool->device->name,
                       dp_option_get(DP_OPTION_GUARD)->number ? "its memory is out of reach"
                                                              : "set DEVPOOL_GUARD=on");
    uint64_t sum = 0;
    DP_EACH_OF_FAMILY (member, pool) {
        dp_pool_enter(member);
        devpool_status status = check_all(member);
        sum += member->debug.found;
        if (status == DEVPOOL_OK && member->debug.found)
            dp_set_error("%s", member->debug.latest);
        dp_pool_leave(member);
        DP_TRY(status);
    }
    *found = sum;
    return DEVPOOL_OK;
}
