/* A graph as its user described it. Nothing in it points into it, so a copy is four arrays. */
#ifndef DP_PLAN_RUNNER_GRAPH_H
#define DP_PLAN_RUNNER_GRAPH_H

#include "core/error.h"
#include "core/size.h"
#include <devpool/runner.h>

#define DP_MAX_TENSOR_BYTES ((size_t)1 << 48)

#define dp_refuse(...) dp_fail(DEVPOOL_ERROR_INVALID, __VA_ARGS__)

/* A view or an in-place result has a base with a lower number. Its root is the end of that chain,
 * and owns the bytes. Its version is the first in the chain, from itself on, that is not a view:
 * the tensor whose writer gives it its contents. */
typedef struct dp_tensor {
    size_t name; /* in `text` */
    devpool_tensor_role role;
    uint32_t port; /* its index among the inputs, or the outputs */
    devpool_tensor base, root, version;
    devpool_node writer;
    devpool_view_callback view;
    void *arg;
} dp_tensor;

typedef struct dp_node {
    devpool_node_desc desc; /* with no name and no lists */
    size_t name;
    size_t operands; /* where its inputs, and then its outputs, start */
    bool removed;
} dp_node;

struct devpool_graph {
    dp_tensor *tensors; /* by number, so the first is blank; the same for nodes */
    dp_node *nodes;
    devpool_tensor *operands;
    char *text;
    size_t tensor_end, node_end, operand_count, text_size;
    size_t tensor_capacity, node_capacity, operand_capacity, text_capacity;
    size_t input_count, output_count;
    bool of_runner;
};

static inline const char *dp_tensor_name(const devpool_graph *graph, devpool_tensor tensor)
{
    return graph->text + graph->tensors[tensor].name;
}

static inline const char *dp_node_name(const devpool_graph *graph, devpool_node node)
{
    return graph->text + graph->nodes[node].name;
}

static inline const devpool_tensor *dp_node_inputs(const devpool_graph *graph, const dp_node *node)
{
    return graph->operands + node->operands;
}

static inline const devpool_tensor *dp_node_outputs(const devpool_graph *graph, const dp_node *node)
{
    return dp_node_inputs(graph, node) + node->desc.input_count;
}

static inline size_t dp_node_operand_count(const dp_node *node)
{
    return node->desc.input_count + node->desc.output_count;
}

static inline bool dp_is_view(const devpool_graph *graph, devpool_tensor tensor)
{
    return graph->tensors[tensor].version != tensor;
}

static inline bool dp_is_in_place(const devpool_graph *graph, devpool_tensor tensor)
{
    return graph->tensors[tensor].base && !dp_is_view(graph, tensor);
}

/* The copy belongs to a runner. */
devpool_status dp_graph_copy(const devpool_graph *graph, devpool_graph **out);
void dp_graph_free(devpool_graph *graph);

devpool_status dp_check_name(const char *name, const char *of);

/* shape.c */

/* For messages, such as "float32[8, 128]". The shape is valid. */
typedef struct dp_shape_text {
    char text[16 + 22 * DEVPOOL_MAX_RANK];
} dp_shape_text;
dp_shape_text dp_shape_format(const devpool_shape *shape);

/* NULL, or a static phrase that says what is wrong. */
const char *dp_shape_fault(const devpool_shape *shape, size_t *bytes);

/* `known` is valid; `other` may be anything. */
bool dp_shape_equal(const devpool_shape *known, const devpool_shape *other);

#endif
