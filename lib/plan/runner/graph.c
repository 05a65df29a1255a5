/* Building a graph. What one tensor or node can get wrong by itself is refused here. */
#include "plan/runner/graph.h"

#include "buffer/block.h"
#include <stdlib.h>
#include <string.h>

#define MAX_ITEMS ((size_t)1 << 20)
#define MAX_OPERANDS ((size_t)1 << 24)
#define NODE_FLAGS (DEVPOOL_NODE_FILL_ONCE | DEVPOOL_NODE_ALLOW_NONFINITE)

void dp_graph_free(devpool_graph *graph)
{
    if (!graph)
        return;
    free(graph->tensors);
    free(graph->nodes);
    free(graph->operands);
    free(graph->text);
    free(graph);
}

static void *copy_items(const void *items, size_t count, size_t size, size_t *capacity)
{
    *capacity = dp_max(count, 1);
    void *copy = calloc(*capacity, size);
    return copy && items ? memcpy(copy, items, count * size) : copy;
}

devpool_status dp_graph_copy(const devpool_graph *graph, devpool_graph **out)
{
    devpool_graph *copy = malloc(sizeof *copy);
    if (!copy)
        return dp_fail_metadata();
    *copy = *graph;
    copy->of_runner = true;
    copy->tensors =
        copy_items(graph->tensors, graph->tensor_end, sizeof(dp_tensor), &copy->tensor_capacity);
    copy->nodes = copy_items(graph->nodes, graph->node_end, sizeof(dp_node), &copy->node_capacity);
    copy->operands = copy_items(graph->operands, graph->operand_count, sizeof(devpool_tensor),
                                &copy->operand_capacity);
    copy->text = copy_items(graph->text, graph->text_size, 1, &copy->text_capacity);
    if (!copy->tensors || !copy->nodes || !copy->operands || !copy->text) {
        dp_graph_free(copy);
        return dp_fail_metadata();
    }
    *out = copy;
    return DEVPOOL_OK;
}

devpool_status devpool_graph_create(devpool_graph **graph)
{
    if (!graph)
        return dp_fail_null("graph");
    DP_TRY(dp_graph_copy(&(devpool_graph){.tensor_end = 1, .node_end = 1}, graph));
    (*graph)->of_runner = false;
    return DEVPOOL_OK;
}

devpool_status devpool_graph_destroy(devpool_graph *graph)
{
    if (graph && graph->of_runner)
        return dp_refuse("the graph that a rewrite callback is given belongs to the runner");
    dp_graph_free(graph);
    return DEVPOOL_OK;
}

devpool_status dp_check_name(const char *name, const char *of)
{
    if (!name || !*name)
        return dp_refuse("the %s has no name", of);
    if (strnlen(name, DEVPOOL_MAX_NAME + 1) > DEVPOOL_MAX_NAME)
        return dp_refuse("the name of %s '%.40s...' is longer than %d bytes", of, name,
                         DEVPOOL_MAX_NAME);
    return DEVPOOL_OK;
}

static devpool_status reserve_name(devpool_graph *graph, const char *name)
{
    return DP_ARRAY_RESERVE(graph->text, graph->text_capacity, graph->text_size + strlen(name) + 1);
}

static size_t add_name(devpool_graph *graph, const char *name)
{
    size_t at = graph->text_size, size = strlen(name) + 1;
    memcpy(graph->text + at, name, size);
    graph->text_size += size;
    return at;
}

static devpool_status check_tensor(const devpool_graph *graph, const devpool_tensor_desc *desc)
{
    const char *name = desc->name;
    devpool_tensor base = desc->view_of | desc->in_place_of;
    DP_TRY(dp_check_name(name, "tensor"));
    if (graph->tensor_end > MAX_ITEMS)
        return dp_refuse("a graph has at most %zu tensors", MAX_ITEMS);
    if ((unsigned)desc->role > DEVPOOL_TENSOR_OUTPUT)
        return dp_refuse("tensor '%s': %d is not a role", name, (int)desc->role);
    if (graph->of_runner && desc->role != DEVPOOL_TENSOR_INTERMEDIATE)
        return dp_refuse("tensor '%s': a rewrite callback cannot add inputs or outputs", name);
    if (desc->view_of && desc->in_place_of)
        return dp_refuse("tensor '%s' cannot be both a view and an in-place result", name);
    if (desc->view && !desc->view_of)
        return dp_refuse("tensor '%s' has a view callback, but no view_of", name);
    if (base && desc->role == DEVPOOL_TENSOR_INPUT)
        return dp_refuse("input '%s' cannot be a view or an in-place result", name);
    if (base >= graph->tensor_end)
        return dp_refuse("tensor '%s' is based on tensor %u, which is not in the graph", name,
                         base);
    return DEVPOOL_OK;
}

devpool_status devpool_graph_add_tensor(devpool_graph *graph, const devpool_tensor_desc *given,
                                        devpool_tensor *out)
{
    devpool_tensor_desc desc;
    if (!graph || !out)
        return dp_fail_null(graph ? "tensor" : "graph");
    DP_TRY(dp_struct_read(&desc, sizeof desc, given, "devpool_tensor_desc"));
    DP_TRY(check_tensor(graph, &desc));
    DP_TRY(reserve_name(graph, desc.name));
    DP_TRY(DP_ARRAY_RESERVE(graph->tensors, graph->tensor_capacity, graph->tensor_end + 1));

    devpool_tensor number = graph->tensor_end++, base = desc.view_of | desc.in_place_of;
    dp_tensor *tensor = &graph->tensors[number];
    *tensor = (dp_tensor){.name = add_name(graph, desc.name),
                          .role = desc.role,
                          .base = base,
                          .root = base ? graph->tensors[base].root : number,
                          .version = desc.view_of ? graph->tensors[base].version : number,
                          .view = desc.view,
                          .arg = desc.arg};
    if (desc.role == DEVPOOL_TENSOR_INPUT)
        tensor->port = graph->input_count++;
    else if (desc.role == DEVPOOL_TENSOR_OUTPUT)
        tensor->port = graph->output_count++;
    *out = number;
    return DEVPOOL_OK;
}

static devpool_status check_list(const devpool_graph *graph, const char *node, const char *kind,
                                 const devpool_tensor *tensors, size_t count)
{
    if (count && !tensors)
        return dp_refuse("node '%s': the list of %ss is NULL", node, kind);
    for (size_t i = 0; i < count; i++)
        if (!tensors[i] || tensors[i] >= graph->tensor_end)
            return dp_refuse("node '%s': %s %zu is tensor %u, which is not in the graph", node,
                             kind, i, tensors[i]);
    return DEVPOOL_OK;
}

static bool reads(const devpool_node_desc *desc, devpool_tensor tensor)
{
    for (size_t i = 0; i < desc->input_count; i++)
        if (desc->inputs[i] == tensor)
            return true;
    return false;
}

static devpool_status check_node(const devpool_graph *graph, const devpool_node_desc *desc)
{
    const char *name = desc->name;
    size_t room = MAX_OPERANDS - graph->operand_count;
    DP_TRY(dp_check_name(name, "node"));
    if (graph->node_end > MAX_ITEMS)
        return dp_refuse("a graph has at most %zu nodes", MAX_ITEMS);
    if (desc->input_count > room || desc->output_count > room - desc->input_count)
        return dp_refuse("node '%s': a graph's nodes have at most %zu inputs and outputs in all",
                         name, MAX_OPERANDS);
    if (desc->flags & ~NODE_FLAGS)
        return dp_refuse("node '%s': %#x holds an unknown flag", name, desc->flags);
    if (!desc->launch)
        return dp_refuse("node '%s' has no launch callback", name);
    if (desc->fill && !desc->measure)
        return dp_refuse("node '%s' has a fill callback, but none to measure its parameters", name);
    if (!desc->infer && !desc->input_count && desc->output_count)
        return dp_refuse("node '%s' has no input to take a shape from, and no infer callback",
                         name);
    DP_TRY(check_list(graph, name, "input", desc->inputs, desc->input_count));
    return check_list(graph, name, "output", desc->outputs, desc->output_count);
}

static devpool_status check_output(const devpool_graph *graph, const devpool_node_desc *desc,
                                   devpool_tensor output)
{
    const dp_tensor *tensor = &graph->tensors[output];
    const char *node = desc->name, *name = dp_tensor_name(graph, output);
    if (tensor->role == DEVPOOL_TENSOR_INPUT || dp_is_view(graph, output))
        return dp_refuse("node '%s' cannot write '%s', which is %s: write a tensor that is "
                         "in_place_of it",
                         node, name, tensor->base ? "a view" : "an input");
    if (tensor->writer == graph->node_end)
        return dp_refuse("node '%s' writes '%s' twice", node, name);
    if (tensor->writer)
        return dp_refuse(
            "node '%s' writes '%s', which node '%s' writes already: write a tensor that "
            "is in_place_of it",
            node, name, dp_node_name(graph, tensor->writer));
    if (tensor->base && !reads(desc, tensor->base))
        return dp_refuse("node '%s' writes '%s' in place of '%s', which is not among its inputs",
                         node, name, dp_tensor_name(graph, tensor->base));
    return DEVPOOL_OK;
}

static void disown(devpool_graph *graph, const devpool_tensor *outputs, size_t count)
{
    for (size_t i = 0; i < count; i++)
        graph->tensors[outputs[i]].writer = 0;
}

static devpool_status claim_outputs(devpool_graph *graph, const devpool_node_desc *desc)
{
    for (size_t i = 0; i < desc->output_count; i++) {
        devpool_status status = check_output(graph, desc, desc->outputs[i]);
        if (status != DEVPOOL_OK) {
            disown(graph, desc->outputs, i);
            return status;
        }
        graph->tensors[desc->outputs[i]].writer = graph->node_end;
    }
    return DEVPOOL_OK;
}

static void add_operands(devpool_graph *graph, const devpool_tensor *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        graph->operands[graph->operand_count++] = tensors[i];
}

devpool_status devpool_graph_add_node(devpool_graph *graph, const devpool_node_desc *given,
                                      devpool_node *out)
{
    devpool_node_desc desc;
    if (!graph)
        return dp_fail_null("graph");
    DP_TRY(dp_struct_read(&desc, sizeof desc, given, "devpool_node_desc"));
    DP_TRY(check_node(graph, &desc));
    DP_TRY(reserve_name(graph, desc.name));
    DP_TRY(DP_ARRAY_RESERVE(graph->nodes, graph->node_capacity, graph->node_end + 1));
    DP_TRY(DP_ARRAY_RESERVE(graph->operands, graph->operand_capacity,
                            graph->operand_count + desc.input_count + desc.output_count));
    DP_TRY(claim_outputs(graph, &desc));

    devpool_node number = graph->node_end++;
    dp_node *node = &graph->nodes[number];
    *node = (dp_node){desc, add_name(graph, desc.name), graph->operand_count, false};
    add_operands(graph, desc.inputs, desc.input_count);
    add_operands(graph, desc.outputs, desc.output_count);
    node->desc.name = NULL;
    node->desc.inputs = node->desc.outputs = NULL;
    if (out)
        *out = number;
    return DEVPOOL_OK;
}

devpool_status devpool_graph_remove_node(devpool_graph *graph, devpool_node number)
{
    if (!graph)
        return dp_fail_null("graph");
    if (!number || number >= graph->node_end)
        return dp_refuse("node %u is not in the graph", number);
    dp_node *node = &graph->nodes[number];
    if (node->removed)
        return dp_refuse("node '%s' has been removed already", dp_node_name(graph, number));
    disown(graph, dp_node_outputs(graph, node), node->desc.output_count);
    node->removed = true;
    node->desc.input_count = node->desc.output_count = 0;
    return DEVPOOL_OK;
}
