/* Ordering accesses to a block. Work on other bytes, and two reads, do not wait for each other. */
#include "buffer/block.h"

/* Past this many, each queue's reads become one touch, and so do its writes. */
#define MANY_TOUCHES 32

static bool covers(const dp_touch *newer, const dp_touch *older)
{
    return newer->mark.queue == older->mark.queue && newer->mark.tick >= older->mark.tick &&
           (newer->writes || !older->writes) && newer->extent.start <= older->extent.start &&
           older->extent.end <= newer->extent.end;
}

static void condense(dp_block *block)
{
    size_t kept = 0;
    for (size_t i = 0; i < block->touch_count; i++) {
        dp_touch touch = block->touches[i];
        if (dp_mark_poll(touch.mark))
            continue;
        dp_touch *like = block->touches, *end = like + kept;
        while (like < end && (like->mark.queue != touch.mark.queue || like->writes != touch.writes))
            like++;
        if (like < end) {
            touch.extent = dp_hull(touch.extent, like->extent);
            touch.mark.tick = dp_max(touch.mark.tick, like->mark.tick);
            touch.follower = 0;
        } else {
            kept++;
        }
        *like = touch;
    }
    block->touch_count = kept;
}

void dp_block_touch(dp_block *block, dp_extent extent, bool writes, dp_mark mark)
{
    dp_touch added = {.extent = extent, .mark = mark, .writes = writes};
    size_t kept = 0;
    for (size_t i = 0; i < block->touch_count; i++) {
        const dp_touch *touch = &block->touches[i];
        if (covers(&added, touch) || dp_mark_done(touch->mark))
            continue;
        if (kept != i)
            block->touches[kept] = *touch;
        kept++;
    }
    block->touch_count = kept;
    if (dp_unlikely(kept >= MANY_TOUCHES))
        condense(block);
    block->touches[block->touch_count++] = added;
}

static bool is_followed(const dp_touch *touch, const devpool_queue *queue)
{
    return touch->mark.queue == queue || dp_mark_done(touch->mark) ||
           (queue && touch->follower == queue->serial);
}

static bool is_hazard(const dp_touch *touch, dp_extent extent, bool writes,
                      const devpool_queue *queue)
{
    return !is_followed(touch, queue) && (writes || touch->writes) &&
           dp_overlap(touch->extent, extent);
}

dp_touch *dp_block_hazard(dp_block *block, dp_extent extent, bool writes,
                          const devpool_queue *queue)
{
    for (size_t i = 0; block && i < block->touch_count; i++)
        if (is_hazard(&block->touches[i], extent, writes, queue))
            return &block->touches[i];
    return NULL;
}

devpool_status dp_block_order(dp_block *block, dp_extent extent, bool writes, devpool_queue *queue)
{
    for (size_t i = 0; block && i < block->touch_count; i++) {
        dp_touch *touch = &block->touches[i];
        if (!is_hazard(touch, extent, writes, queue))
            continue;
        block->in_demand = true;
        DP_TRY(dp_mark_follow(touch->mark, queue));
        if (queue)
            touch->follower = queue->serial;
    }
    return DEVPOOL_OK;
}

/* What a capturing stream did before its capture comes before any launch on that stream. */
devpool_status dp_block_order_for_capture(dp_block *block, dp_extent extent, bool writes)
{
    for (size_t i = 0; i < block->touch_count; i++) {
        if (!is_hazard(&block->touches[i], extent, writes, NULL))
            continue;
        devpool_status status = dp_mark_wait(block->touches[i].mark);
        DP_TRY(status == DEVPOOL_ERROR_CAPTURE ? DEVPOOL_OK : status);
    }
    return DEVPOOL_OK;
}

devpool_queue *dp_block_last_user(const dp_block *block)
{
    devpool_queue *last =
        block->touch_count ? block->touches[block->touch_count - 1].mark.queue : NULL;
    for (size_t i = 0; i < block->touch_count; i++)
        if (!is_followed(&block->touches[i], last))
            return NULL;
    return last;
}
