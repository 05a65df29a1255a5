/* Shapes and sizes, from the inputs through the nodes. What callbacks answer is checked here. */
#include "plan/runner/setup.h"
#include <limits.h>
#include <stdlib.h>

/* A pass, and for each tensor the next of the used views of its version, which heads the list. */
typedef struct inference {
    dp_setup *setup;
    devpool_tensor *next_view;
} inference;

/* Views that nothing reads, as after a rewrite, need not make sense for these shapes. */
static void find_used(const inference *in)
{
    const devpool_graph *graph = in->setup->graph;
    dp_value *values = in->setup->values;
    for (const dp_node *node = graph->nodes + 1; node < graph->nodes + graph->node_end; node++)
        for (size_t i = 0; i < dp_node_operand_count(node); i++)
            values[graph->operands[node->operands + i]].used = true;
    for (devpool_tensor t = graph->tensor_end; --t;) {
        const dp_tensor *tensor = &graph->tensors[t];
        values[t].used |= tensor->role != DEVPOOL_TENSOR_INTERMEDIATE;
        if (values[t].used && dp_is_view(graph, t)) {
            values[tensor->base].used = true;
            in->next_view[t] = in->next_view[tensor->version];
            in->next_view[tensor->version] = t;
        }
    }
}

static devpool_status set_shape(const dp_setup *setup, devpool_tensor t, const devpool_shape *shape,
                                size_t offset)
{
    const devpool_graph *graph = setup->graph;
    const char *name = dp_tensor_name(graph, t);
    devpool_tensor base = graph->tensors[t].base;
    dp_value *value = &setup->values[t];
    const char *fault = dp_shape_fault(shape, &value->bytes);
    if (fault)
        return dp_refuse("the shape of '%s' %s", name, fault);
    value->shape = (devpool_shape){.type = shape->type, .rank = shape->rank};
    for (unsigned i = 0; i < shape->rank; i++)
        value->shape.dims[i] = shape->dims[i];
    if (!base)
        return DEVPOOL_OK;

    const dp_value *within = &setup->values[base];
    if (offset > within->bytes || value->bytes > within->bytes - offset)
        return dp_refuse("'%s', %s of %zu bytes at offset %zu, does not fit in '%s', %s of %zu",
                         name, dp_shape_format(shape).text, value->bytes, offset,
                         dp_tensor_name(graph, base), dp_shape_format(&within->shape).text,
                         within->bytes);
    value->start = within->start + offset;
    if (value->bytes && value->start % devpool_type_size(shape->type))
        return dp_refuse("'%s', %s, starts at byte %zu of '%s', which is not a whole element", name,
                         dp_shape_format(shape).text, value->start,
                         dp_tensor_name(graph, graph->tensors[t].root));
    return DEVPOOL_OK;
}

static devpool_status infer_views(const inference *in, devpool_tensor version)
{
    const dp_setup *setup = in->setup;
    for (devpool_tensor t = in->next_view[version]; t; t = in->next_view[t]) {
        const dp_tensor *tensor = &setup->graph->tensors[t];
        const devpool_shape *base = &setup->values[tensor->base].shape;
        devpool_shape shape = *base;
        size_t offset = 0;
        devpool_status status = DEVPOOL_OK;
        if (tensor->view)
            status = DP_CALL_USER(tensor->view(tensor->arg, base, &shape, &offset));
        if (status != DEVPOOL_OK)
            return dp_user_failed(status, "view '%s' could not be taken of %s",
                                  dp_tensor_name(setup->graph, t), dp_shape_format(base).text);
        DP_TRY(set_shape(setup, t, &shape, offset));
    }
    return DEVPOOL_OK;
}

static devpool_status node_failed(devpool_status status, const devpool_node_call *call,
                                  const char *task)
{
    char inputs[DP_MESSAGE_MAX / 3] = "no inputs";
    for (size_t i = 0, at = 0; i < call->input_count && at < sizeof inputs; i++)
        at += snprintf(inputs + at, sizeof inputs - at, "%s%s", i ? ", " : "",
                       dp_shape_format(&call->input_shapes[i]).text);
    return dp_user_failed(status, "node '%s' could not %s from %s", call->name, task, inputs);
}

static devpool_status infer_outputs(const inference *in, const dp_node *node,
                                    const devpool_node_call *call)
{
    const dp_setup *setup = in->setup;
    const devpool_tensor *outputs = dp_node_outputs(setup->graph, node);
    devpool_shape *shapes = setup->shapes + node->operands + call->input_count;
    for (size_t i = 0; i < call->output_count; i++) {
        devpool_tensor base = setup->graph->tensors[outputs[i]].base;
        shapes[i] = base                ? setup->values[base].shape
                    : call->input_count ? call->input_shapes[0]
                                        : (devpool_shape){.rank = UINT_MAX};
    }
    devpool_status status =
        node->desc.infer ? DP_CALL_USER(node->desc.infer(call, shapes)) : DEVPOOL_OK;
    if (status != DEVPOOL_OK)
        return node_failed(status, call, "infer its outputs");
    for (size_t i = 0; i < call->output_count; i++) {
        if (set_shape(setup, outputs[i], &shapes[i], 0) != DEVPOOL_OK)
            return dp_refuse("node '%s': %s", call->name, devpool_last_error());
        shapes[i] = setup->values[outputs[i]].shape;
        DP_TRY(infer_views(in, outputs[i]));
    }
    return DEVPOOL_OK;
}

static devpool_status measure(const dp_node *node, devpool_node_call *call)
{
    size_t scratch = 0, parameters = 0;
    if (!node->desc.measure)
        return DEVPOOL_OK;
    devpool_status status = DP_CALL_USER(node->desc.measure(call, &scratch, &parameters));
    if (status != DEVPOOL_OK)
        return node_failed(status, call, "measure its scratch and parameters");
    if (scratch > DP_MAX_TENSOR_BYTES)
        return dp_refuse("node '%s' asks for %zu bytes of scratch, which is more than 256 TiB",
                         call->name, scratch);
    if (parameters > DP_GIB)
        return dp_refuse("node '%s' asks for %zu bytes of parameters, which is more than 1 GiB",
                         call->name, parameters);
    if (parameters && !node->desc.fill)
        return dp_refuse("node '%s' has parameters, but no fill callback", call->name);
    call->scratch_bytes = scratch;
    call->parameter_bytes = parameters;
    return DEVPOOL_OK;
}

static devpool_status infer_node(const inference *in, devpool_node n)
{
    const dp_setup *setup = in->setup;
    const dp_node *node = &setup->graph->nodes[n];
    devpool_shape *shapes = setup->shapes + node->operands;
    devpool_node_call *call = &setup->steps[n].call;
    *call = (devpool_node_call){.struct_size = sizeof *call,
                                .name = dp_node_name(setup->graph, n),
                                .arg = node->desc.arg,
                                .input_count = node->desc.input_count,
                                .output_count = node->desc.output_count,
                                .input_shapes = shapes};
    for (size_t i = 0; i < call->input_count; i++)
        shapes[i] = setup->values[dp_node_inputs(setup->graph, node)[i]].shape;
    DP_TRY(infer_outputs(in, node, call));
    call->output_shapes = shapes + call->input_count;
    return measure(node, call);
}

static devpool_status infer_all(const inference *in, const devpool_shape *input_shapes)
{
    const dp_setup *setup = in->setup;
    find_used(in);
    for (size_t i = 0; i < setup->graph->input_count; i++) {
        DP_TRY(set_shape(setup, setup->inputs[i], &input_shapes[i], 0));
        DP_TRY(infer_views(in, setup->inputs[i]));
    }
    for (size_t i = 0; i < setup->info.node_count; i++)
        DP_TRY(infer_node(in, setup->order[i]));
    return DEVPOOL_OK;
}

devpool_status dp_infer(dp_setup *setup, const devpool_shape *input_shapes)
{
    inference in = {setup, calloc(setup->graph->tensor_end, sizeof(devpool_tensor))};
    devpool_status status = in.next_view ? infer_all(&in, input_shapes) : dp_fail_metadata();
    free(in.next_view);
    return status;
}
