/* The planner's entry point: first fit, largest buffer first. */
#include "core/error.h"
#include "core/size.h"
#include <devpool/plan.h>
#include <stdlib.h>
#include <string.h>

static int by_size(const void *left, const void *right, void *arg)
{
    const devpool_plan_buffer *buffers = arg;
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    if (buffers[a].size != buffers[b].size)
        return buffers[a].size > buffers[b].size ? -1 : 1;
    return a < b ? -1 : 1;
}

devpool_status devpool_plan_solve(const devpool_plan_buffer *buffers, size_t count,
                                  const devpool_plan_options *options, size_t *offsets,
                                  devpool_plan_result *result)
{
    devpool_plan_options wanted = {0};
    if (options)
        DP_TRY(dp_struct_read(&wanted, sizeof wanted, options, "devpool_plan_options"));
    size_t *order = calloc(count + 1, sizeof *order), total = 0;
    if (!order)
        return dp_fail_metadata();
    for (size_t i = 0; i < count; i++) {
        order[i] = i;
        size_t most = dp_max(buffers[i].size, buffers[i].alignment);
        total += buffers[i].size + buffers[i].alignment;
        if (buffers[i].upper < buffers[i].lower || dp_max(most, total) > DEVPOOL_PLAN_MAX_BYTES) {
            free(order);
            return dp_fail(DEVPOOL_ERROR_INVALID, "buffer %zu is reversed or too large", i);
        }
    }
    qsort_r(order, count, sizeof *order, by_size, (void *)buffers);
    devpool_plan_result found = {0};
    for (size_t i = 0; i < count; i++) { /* order[0..i) is kept sorted by offset */
        size_t index = order[i], offset = 0, live = 0, at = i;
        const devpool_plan_buffer *b = &buffers[index];
        size_t unit = dp_max(b->alignment, 1), size = b->lower < b->upper ? b->size : 0;
        for (size_t j = 0; size && j < i; j++) {
            const devpool_plan_buffer *o = &buffers[order[j]];
            if (o->lower < b->upper && b->lower < o->upper && o->lower < o->upper &&
                offsets[order[j]] < offset + size)
                offset = dp_max(offset, (offsets[order[j]] + o->size + unit - 1) / unit * unit);
        }
        for (size_t j = 0; j < count; j++)
            live +=
                buffers[j].lower <= b->lower && b->lower < buffers[j].upper ? buffers[j].size : 0;
        for (; at && offsets[order[at - 1]] > offset; at--)
            order[at] = order[at - 1];
        order[at] = index;
        offsets[index] = offset;
        found.height = dp_max(found.height, offset + size);
        found.lower_bound = dp_max(found.lower_bound, live);
    }
    free(order);
    found.heuristic_height = found.height;
    if (wanted.capacity && found.lower_bound > wanted.capacity)
        found.outcome = DEVPOOL_PLAN_IMPOSSIBLE;
    else if (found.height == found.lower_bound)
        found.outcome = DEVPOOL_PLAN_OPTIMAL;
    else
        found.outcome =
            found.height <= wanted.capacity ? DEVPOOL_PLAN_FITS : DEVPOOL_PLAN_TIMED_OUT;
    return dp_struct_write(result, &found, sizeof found, "devpool_plan_result");
}
