/* Where everything lives. Only roots own bytes: each is in the caller's memory, or is a buffer of
 * the plan from its writer to the last node that uses any tensor based on it. */
#include "buffer/block.h"
#include "plan/runner/setup.h"
#include <devpool/plan.h>
#include <stdlib.h>

typedef struct root {
    dp_location home; /* in the caller's memory, if it has a place there */
    bool written;
} root;

/* Buffers are those of the tensors by number, then of the nodes' scratch. Number 0 names no
 * tensor, so that buffer is the parameters'. Time is a node's position. */
typedef struct layout {
    dp_setup *setup;
    size_t guard;
    root *roots; /* by tensor */
    devpool_plan_buffer *buffers;
    size_t *offsets;
} layout;

static void keep_alive(devpool_plan_buffer *buffer, int64_t from, int64_t to)
{
    if (!buffer->upper)
        buffer->lower = from;
    buffer->lower = from < buffer->lower ? from : buffer->lower;
    buffer->upper = to >= buffer->upper ? to + 1 : buffer->upper;
}

static size_t guarded(const layout *l, size_t bytes)
{
    return bytes ? dp_round_up(bytes, DEVPOOL_RUNNER_ALIGNMENT) + 2 * l->guard : 0;
}

static devpool_status follow_nodes(const layout *l)
{
    dp_setup *setup = l->setup;
    const devpool_graph *graph = setup->graph;
    for (int64_t time = 0; time < (int64_t)setup->info.node_count; time++) {
        devpool_node n = setup->order[time];
        const dp_node *node = &graph->nodes[n];
        dp_step *step = &setup->steps[n];
        for (size_t i = 0; i < dp_node_operand_count(node); i++) {
            devpool_tensor owner = graph->tensors[graph->operands[node->operands + i]].root;
            keep_alive(&l->buffers[owner], time, time);
            l->roots[owner].written |= i >= node->desc.input_count;
        }
        l->buffers[graph->tensor_end + n] =
            (devpool_plan_buffer){time, time + 1, guarded(l, step->call.scratch_bytes), 0};
        if (step->call.parameter_bytes) {
            step->parameter_start = setup->info.parameter_bytes;
            setup->info.parameter_bytes +=
                dp_round_up(step->call.parameter_bytes, DP_PARAMETER_ALIGNMENT);
            keep_alive(&l->buffers[0], 0, time);
        }
    }
    if (setup->info.parameter_bytes > DP_GIB)
        return dp_refuse("the nodes ask for %zu bytes of parameters, which is more than 1 GiB",
                         setup->info.parameter_bytes);
    l->buffers[0].size = dp_round_up(setup->info.parameter_bytes, DEVPOOL_RUNNER_ALIGNMENT);
    return DEVPOOL_OK;
}

/* An output that is the whole of an intermediate takes it in. Any other that is based on something
 * is copied out at the end. A root has a lower number than what is based on it, so an output that
 * is a root has claimed itself by then. */
static void find_homes(const layout *l)
{
    const dp_setup *setup = l->setup;
    const devpool_graph *graph = setup->graph;
    int64_t end = (int64_t)setup->info.node_count;
    for (uint32_t port = 0; port < graph->input_count; port++)
        l->roots[setup->inputs[port]].home = (dp_location){DP_IN_INPUT, port, 0};
    for (uint32_t port = 0; port < graph->output_count; port++) {
        devpool_tensor output = setup->outputs[port], owner = graph->tensors[output].root;
        dp_location *home = &l->roots[owner].home;
        if (home->area == DP_IN_WORKSPACE &&
            setup->values[output].bytes == setup->values[owner].bytes)
            *home = (dp_location){DP_IN_OUTPUT, port, 0};
        keep_alive(&l->buffers[owner], end, end);
    }
}

/* The caller's memory has no room for guards, so with them nodes write to a copy of it. */
static bool is_staged(const layout *l, devpool_tensor t)
{
    return l->guard && l->roots[t].written && l->roots[t].home.area != DP_IN_WORKSPACE;
}

static bool is_planned(const layout *l, devpool_tensor t)
{
    return l->roots[t].written && (l->guard || l->roots[t].home.area == DP_IN_WORKSPACE);
}

static devpool_status plan(const layout *l, size_t count, uint64_t search_ms)
{
    devpool_setup_info *info = &l->setup->info;
    for (devpool_tensor t = 1; t < l->setup->graph->tensor_end; t++) {
        if (is_staged(l, t))
            keep_alive(&l->buffers[t], 0, (int64_t)info->node_count);
        if (is_planned(l, t))
            l->buffers[t].size = guarded(l, l->setup->values[t].bytes);
    }
    /* The planner works in units of the alignment, so that every offset meets it. */
    for (size_t i = 0; i < count; i++) {
        if (__builtin_add_overflow(info->unshared_bytes, l->buffers[i].size, &info->unshared_bytes))
            return dp_refuse("the graph's tensors add up to more bytes than a size can hold");
        l->buffers[i].size /= DEVPOOL_RUNNER_ALIGNMENT;
    }
    devpool_plan_options options = {.struct_size = sizeof options, .time_limit_ms = search_ms};
    devpool_plan_result result = {.struct_size = sizeof result};
    DP_TRY(devpool_plan_solve(l->buffers, count, &options, l->offsets, &result));
    info->workspace_bytes = result.height * DEVPOOL_RUNNER_ALIGNMENT;
    info->lower_bound_bytes = result.lower_bound * DEVPOOL_RUNNER_ALIGNMENT;
    return DEVPOOL_OK;
}

static size_t offset_of(const layout *l, size_t buffer)
{
    return l->offsets[buffer] * DEVPOOL_RUNNER_ALIGNMENT + (buffer ? l->guard : 0);
}

static void locate(const layout *l)
{
    dp_setup *setup = l->setup;
    const devpool_graph *graph = setup->graph;
    setup->parameter_offset = offset_of(l, 0);
    for (devpool_node n = 1; n < graph->node_end; n++)
        setup->steps[n].scratch_offset = offset_of(l, graph->tensor_end + n);
    for (devpool_tensor t = 1; t < graph->tensor_end; t++) {
        devpool_tensor owner = graph->tensors[t].root;
        dp_value *value = &setup->values[t];
        value->location = is_planned(l, owner)
                              ? (dp_location){DP_IN_WORKSPACE, 0, offset_of(l, owner)}
                              : l->roots[owner].home;
        value->location.offset += value->start;
    }
}

static devpool_status add_move(dp_setup *setup, dp_move move)
{
    if (!move.bytes)
        return DEVPOOL_OK;
    DP_TRY(DP_ARRAY_RESERVE(setup->moves, setup->move_capacity, setup->move_count + 1));
    setup->moves[setup->move_count++] = move;
    return DEVPOOL_OK;
}

static devpool_status list_moves(const layout *l)
{
    dp_setup *setup = l->setup;
    const devpool_graph *graph = setup->graph;
    for (devpool_tensor t = 1; t < graph->tensor_end; t++) {
        const dp_value *value = &setup->values[t];
        if (!is_staged(l, t))
            continue;
        DP_TRY(add_move(setup, (dp_move){value->location, l->roots[t].home, value->bytes, true}));
        DP_TRY(add_move(setup, (dp_move){l->roots[t].home, value->location, value->bytes, false}));
    }
    for (uint32_t port = 0; port < graph->output_count; port++) {
        const dp_value *value = &setup->values[setup->outputs[port]];
        dp_location home = l->roots[graph->tensors[setup->outputs[port]].root].home;
        dp_location own = {DP_IN_OUTPUT, port, 0};
        if (home.area != own.area || home.port != own.port)
            DP_TRY(add_move(setup, (dp_move){own, value->location, value->bytes, false}));
    }
    return DEVPOOL_OK;
}

static devpool_status lay_out(const layout *l, size_t count, uint64_t search_ms)
{
    DP_TRY(follow_nodes(l));
    find_homes(l);
    DP_TRY(plan(l, count, search_ms));
    locate(l);
    return list_moves(l);
}

devpool_status dp_lay_out(dp_setup *setup, const devpool_runner_options *options)
{
    size_t count = setup->graph->tensor_end + setup->graph->node_end;
    layout l = {.setup = setup,
                .guard = options->flags & DEVPOOL_RUNNER_CHECK_BOUNDS ? DP_GUARD_BYTES : 0,
                .roots = calloc(setup->graph->tensor_end, sizeof(root)),
                .buffers = calloc(count, sizeof(devpool_plan_buffer)),
                .offsets = calloc(count, sizeof(size_t))};
    devpool_status status = l.roots && l.buffers && l.offsets
                                ? lay_out(&l, count, options->search_ms)
                                : dp_fail_metadata();
    free(l.roots);
    free(l.buffers);
    free(l.offsets);
    return status;
}
