/* The checks around each node. They read the device's bytes on the host, so they need no kernel.
 *
 * Bounds: what lies on both sides of each thing that the node writes is read before and after it.
 * That is a guard or, beside an in-place result, the rest of its root. */
#include "buffer/type.h"
#include "plan/runner/runner.h"
#include <stdlib.h>
#include <string.h>

#define GUARD_BYTE 0xa5

devpool_status dp_pass_fetch(dp_pass *run, const char *from, size_t size, const char **bytes)
{
    devpool_queue *queue = run->args.queue;
    *bytes = from;
    if (!queue)
        return DEVPOOL_OK;
    if (!run->staging)
        DP_TRY(dp_pinned_block(run->runner->gpu, DP_FETCH_BYTES, &run->staging));
    *bytes = run->staging->ptr;
    DP_TRY(devpool_copy(run->staging->ptr, from, size, DEVPOOL_DEVICE_TO_HOST, queue));
    dp_block_touch(run->staging, dp_block_whole(run->staging), true, dp_mark_now(queue));
    return devpool_queue_wait(queue);
}

void dp_debug_end(dp_pass *run)
{
    dp_block_discard(run->staging, NULL);
    free(run->margins);
}

/* An output of a node or, past those, its scratch. */
typedef struct target {
    devpool_tensor tensor; /* 0 for the scratch */
    char *start;
    size_t bytes;
} target;

static target target_of(const dp_pass *run, devpool_node n, size_t index)
{
    const dp_setup *setup = run->setup;
    const devpool_node_call *call = &setup->steps[n].call;
    if (index == call->output_count)
        return (target){0, call->scratch, call->scratch_bytes};
    devpool_tensor tensor = dp_node_outputs(setup->graph, &setup->graph->nodes[n])[index];
    return (target){tensor, call->outputs[index], setup->values[tensor].bytes};
}

static char *margin_of(target t, bool behind)
{
    return behind ? t.start + t.bytes : t.start - DP_GUARD_BYTES;
}

static char *saved_margin(const dp_pass *run, size_t index, bool behind)
{
    return run->margins + (2 * index + behind) * DP_GUARD_BYTES;
}

static devpool_status paint_guards(const dp_pass *run, target t)
{
    const dp_setup *setup = run->setup;
    if (t.tensor) {
        t.start -= setup->values[t.tensor].start;
        t.bytes = setup->values[setup->graph->tensors[t.tensor].root].bytes;
    }
    for (int behind = 0; behind < 2; behind++) {
        if (run->args.queue)
            DP_TRY(devpool_fill(margin_of(t, behind), GUARD_BYTE, DP_GUARD_BYTES, run->args.queue));
        else
            memset(margin_of(t, behind), GUARD_BYTE, DP_GUARD_BYTES);
    }
    return DEVPOOL_OK;
}

static devpool_status save_margins(dp_pass *run, devpool_node n)
{
    size_t targets = run->setup->steps[n].call.output_count + 1;
    free(run->margins);
    if (!(run->margins = malloc(2 * targets * DP_GUARD_BYTES)))
        return dp_fail_metadata();
    for (size_t i = 0; i < targets; i++) {
        target t = target_of(run, n, i);
        if (!t.bytes)
            continue;
        DP_TRY(paint_guards(run, t));
        for (int behind = 0; behind < 2; behind++) {
            const char *bytes;
            DP_TRY(dp_pass_fetch(run, margin_of(t, behind), DP_GUARD_BYTES, &bytes));
            memcpy(saved_margin(run, i, behind), bytes, DP_GUARD_BYTES);
        }
    }
    return DEVPOOL_OK;
}

/* A node's in-place results may lie side by side. */
static bool may_write(const dp_pass *run, devpool_node n, const char *address)
{
    for (size_t i = 0; i < run->setup->steps[n].call.output_count; i++) {
        target t = target_of(run, n, i);
        if ((uintptr_t)address - (uintptr_t)t.start < t.bytes)
            return true;
    }
    return false;
}

static devpool_status refuse_stray(const dp_pass *run, devpool_node n, target t, bool behind,
                                   ptrdiff_t offset)
{
    const dp_setup *setup = run->setup;
    const char *node = dp_node_name(setup->graph, n);
    const char *where = behind ? "past the end" : "before the start";
    if (!t.tensor)
        return dp_refuse("node '%s' wrote %s of its scratch of %zu bytes, at byte %td", node, where,
                         t.bytes, offset);
    return dp_refuse("node '%s' wrote %s of '%s', %s of %zu bytes, at byte %td", node, where,
                     dp_tensor_name(setup->graph, t.tensor),
                     dp_shape_format(&setup->values[t.tensor].shape).text, t.bytes, offset);
}

/* Goes outwards from the target, so the nearest stray byte is the one that is named. */
static devpool_status check_margin(dp_pass *run, devpool_node n, size_t index, bool behind)
{
    target t = target_of(run, n, index);
    const char *now, *saved = saved_margin(run, index, behind);
    if (!t.bytes)
        return DEVPOOL_OK;
    const char *margin = margin_of(t, behind);
    DP_TRY(dp_pass_fetch(run, margin, DP_GUARD_BYTES, &now));
    if (!memcmp(now, saved, DP_GUARD_BYTES))
        return DEVPOOL_OK;
    for (size_t distance = 0; distance < DP_GUARD_BYTES; distance++) {
        size_t i = behind ? distance : DP_GUARD_BYTES - 1 - distance;
        if (now[i] != saved[i] && !may_write(run, n, margin + i))
            return refuse_stray(run, n, t, behind, margin + i - t.start);
    }
    return DEVPOOL_OK;
}

/* A floating-point number is not finite if all the bits of its exponent are set. */
typedef struct float_format {
    size_t size;
    uint64_t exponent;
} float_format;

static float_format format_of(devpool_type type)
{
    switch (type) {
    case DEVPOOL_FLOAT16:
        return (float_format){2, 0x7c00};
    case DEVPOOL_BFLOAT16:
        return (float_format){2, 0x7f80};
    case DEVPOOL_FLOAT32:
    case DEVPOOL_COMPLEX64:
        return (float_format){4, 0x7f800000};
    case DEVPOOL_FLOAT64:
    case DEVPOOL_COMPLEX128:
        return (float_format){8, 0x7ff0000000000000};
    default:
        return (float_format){0, 0};
    }
}

static uint64_t bits_at(const char *bytes, size_t size)
{
    uint16_t half;
    uint32_t single;
    uint64_t whole;
    if (size == sizeof half)
        return memcpy(&half, bytes, sizeof half), half;
    if (size == sizeof single)
        return memcpy(&single, bytes, sizeof single), single;
    return memcpy(&whole, bytes, sizeof whole), whole;
}

static devpool_status check_finite(dp_pass *run, devpool_node n, target t)
{
    const devpool_graph *graph = run->setup->graph;
    const devpool_shape *shape = &run->setup->values[t.tensor].shape;
    float_format format = format_of(shape->type);
    for (size_t done = 0; format.size && done < t.bytes; done += DP_FETCH_BYTES) {
        size_t size = dp_min(t.bytes - done, DP_FETCH_BYTES);
        const char *bytes;
        DP_TRY(dp_pass_fetch(run, t.start + done, size, &bytes));
        for (size_t at = 0; at < size; at += format.size) {
            uint64_t bits = bits_at(bytes + at, format.size);
            if ((bits & format.exponent) != format.exponent)
                continue;
            uint64_t fraction = bits & (format.exponent - 1) & ~format.exponent;
            return dp_refuse("node '%s' is the first whose output is not finite: '%s', %s, holds "
                             "%s at element %zu",
                             dp_node_name(graph, n), dp_tensor_name(graph, t.tensor),
                             dp_shape_format(shape).text, fraction ? "NaN" : "infinity",
                             (done + at) / dp_types[shape->type].size);
        }
    }
    return DEVPOOL_OK;
}

devpool_status dp_debug_before(dp_pass *run, size_t position)
{
    DP_TRY(dp_dump_node(run, position, false));
    return run->runner->options.flags & DEVPOOL_RUNNER_CHECK_BOUNDS
               ? save_margins(run, run->setup->order[position])
               : DEVPOOL_OK;
}

/* The dump comes before the checks, so that the node which fails one can be looked at. */
devpool_status dp_debug_after(dp_pass *run, size_t position)
{
    devpool_node n = run->setup->order[position];
    const devpool_node_call *call = &run->setup->steps[n].call;
    unsigned flags = run->runner->options.flags;
    if (run->setup->graph->nodes[n].desc.flags & DEVPOOL_NODE_ALLOW_NONFINITE)
        flags &= ~DEVPOOL_RUNNER_CHECK_FINITE;

    devpool_status status = run->args.queue ? devpool_queue_wait(run->args.queue) : DEVPOOL_OK;
    if (status != DEVPOOL_OK)
        return dp_fail(status, "node '%s' did not complete: %s", call->name, devpool_last_error());
    DP_TRY(dp_dump_node(run, position, true));
    for (size_t i = 0; flags & DEVPOOL_RUNNER_CHECK_BOUNDS && i <= call->output_count; i++) {
        DP_TRY(check_margin(run, n, i, true));
        DP_TRY(check_margin(run, n, i, false));
    }
    for (size_t i = 0; flags & DEVPOOL_RUNNER_CHECK_FINITE && i < call->output_count; i++)
        DP_TRY(check_finite(run, n, target_of(run, n, i)));
    return DEVPOOL_OK;
}
