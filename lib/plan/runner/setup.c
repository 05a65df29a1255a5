/* Making a set-up, pass by pass, and calling the user's code. */
#include "plan/runner/setup.h"

#include "core/lock.h"
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

void dp_forget_error(void)
{
    if (*devpool_last_error())
        dp_set_error("%s", "");
}

devpool_status dp_user_failed(devpool_status status, const char *format, ...)
{
    char what[DP_MESSAGE_MAX];
    va_list args;
    va_start(args, format);
    vsnprintf(what, sizeof what, format, args);
    va_end(args);
    /* Such as a cudaError_t that was cast. */
    if ((unsigned)status > DEVPOOL_ERROR_SYSTEM)
        return dp_fail(DEVPOOL_ERROR_DRIVER, "%s: the callback gave %d", what, (int)status);
    const char *cause = devpool_last_error();
    return dp_fail(status, "%s: %s", what, *cause ? cause : devpool_status_string(status));
}

devpool_status dp_step_fill(const dp_setup *setup, devpool_node node, char *parameters)
{
    const dp_step *step = &setup->steps[node];
    devpool_status status = DP_CALL_USER(
        setup->graph->nodes[node].desc.fill(&step->call, parameters + step->parameter_start));
    return status == DEVPOOL_OK
               ? status
               : dp_user_failed(status, "node '%s' could not fill its parameters", step->call.name);
}

void dp_setup_free(dp_setup *setup)
{
    dp_graph_free(setup->rewritten);
    free(setup->inputs);
    free(setup->values);
    free(setup->steps);
    free(setup->order);
    free(setup->shapes);
    free(setup->addresses);
    free(setup->moves);
    free(setup->parameters);
    free(setup);
}

bool dp_setup_matches(const dp_setup *setup, const devpool_shape *input_shapes)
{
    for (size_t i = 0; i < setup->graph->input_count; i++)
        if (!dp_shape_equal(&setup->values[setup->inputs[i]].shape, &input_shapes[i]))
            return false;
    return true;
}

/* The callback is promised valid shapes, so they are checked ahead of the inference. */
static devpool_status rewrite(dp_setup *setup, const devpool_runner_options *options,
                              const devpool_shape *input_shapes)
{
    const devpool_graph *graph = setup->graph;
    for (devpool_tensor t = 1; t < graph->tensor_end; t++) {
        size_t bytes;
        const char *fault = graph->tensors[t].role == DEVPOOL_TENSOR_INPUT
                                ? dp_shape_fault(&input_shapes[graph->tensors[t].port], &bytes)
                                : NULL;
        if (fault)
            return dp_refuse("the shape of '%s' %s", dp_tensor_name(graph, t), fault);
    }
    DP_TRY(dp_graph_copy(graph, &setup->rewritten));
    setup->graph = setup->rewritten;
    devpool_status status = DP_CALL_USER(
        options->rewrite(options->rewrite_arg, input_shapes, graph->input_count, setup->rewritten));
    return status == DEVPOOL_OK ? status
                                : dp_user_failed(status, "the graph could not be rewritten");
}

static devpool_status make_room(dp_setup *setup)
{
    const devpool_graph *graph = setup->graph;
    setup->inputs = calloc(graph->input_count + graph->output_count + 1, sizeof *setup->inputs);
    setup->values = calloc(graph->tensor_end, sizeof *setup->values);
    setup->steps = calloc(graph->node_end, sizeof *setup->steps);
    setup->order = calloc(graph->node_end, sizeof *setup->order);
    setup->shapes = calloc(graph->operand_count + 1, sizeof *setup->shapes);
    setup->addresses = calloc(graph->operand_count + 1, sizeof *setup->addresses);
    if (!setup->inputs || !setup->values || !setup->steps || !setup->order || !setup->shapes ||
        !setup->addresses)
        return dp_fail_metadata();
    setup->outputs = setup->inputs + graph->input_count;
    for (devpool_tensor t = 1; t < graph->tensor_end; t++) {
        const dp_tensor *tensor = &graph->tensors[t];
        if (tensor->role == DEVPOOL_TENSOR_INPUT)
            setup->inputs[tensor->port] = t;
        else if (tensor->role == DEVPOOL_TENSOR_OUTPUT)
            setup->outputs[tensor->port] = t;
    }
    return DEVPOOL_OK;
}

static devpool_status fill_once(dp_setup *setup)
{
    if (!setup->info.parameter_bytes)
        return DEVPOOL_OK;
    if (!(setup->parameters = aligned_alloc(DP_PARAMETER_ALIGNMENT, setup->info.parameter_bytes)))
        return dp_fail_metadata();
    memset(setup->parameters, 0, setup->info.parameter_bytes);
    for (size_t i = 0; i < setup->info.node_count; i++) {
        devpool_node n = setup->order[i];
        if (setup->steps[n].call.parameter_bytes &&
            setup->graph->nodes[n].desc.flags & DEVPOOL_NODE_FILL_ONCE)
            DP_TRY(dp_step_fill(setup, n, setup->parameters));
    }
    return DEVPOOL_OK;
}

static devpool_status make(dp_setup *setup, const devpool_runner_options *options,
                           const devpool_shape *input_shapes)
{
    if (options->rewrite)
        DP_TRY(rewrite(setup, options, input_shapes));
    DP_TRY(make_room(setup));
    DP_TRY(dp_order_nodes(setup->graph, NULL, setup->order, &setup->info.node_count));
    DP_TRY(dp_infer(setup, input_shapes));
    DP_TRY(dp_order_nodes(setup->graph, setup->values, setup->order, &setup->info.node_count));
    DP_TRY(dp_lay_out(setup, options));
    return fill_once(setup);
}

devpool_status dp_setup_make(const devpool_graph *graph, const devpool_runner_options *options,
                             const devpool_shape *input_shapes, dp_setup **out)
{
    uint64_t start = dp_now_ns();
    dp_setup *setup = calloc(1, sizeof *setup);
    if (!setup)
        return dp_fail_metadata();
    setup->graph = graph;
    devpool_status status = make(setup, options, input_shapes);
    if (status != DEVPOOL_OK) {
        dp_setup_free(setup);
        return status;
    }
    setup->info.setup_ns = dp_now_ns() - start;
    *out = setup;
    return DEVPOOL_OK;
}
