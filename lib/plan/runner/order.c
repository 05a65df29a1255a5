/* The order in which nodes run: a depth-first walk from each in turn to those that it needs. So a
 * valid order of adding is kept, and a node that was added late runs just before its first reader.
 */
#include "buffer/block.h"
#include "plan/runner/setup.h"
#include <stdlib.h>
#include <string.h>

/* That a node must run after `node`, or that `node` reads `tensor`. Lists end at index 0. */
typedef struct entry {
    size_t next;
    devpool_node node;
    devpool_tensor tensor;
    bool overwrites; /* the tensor, which `node` reads; or else reads it from `node` */
} entry;

typedef enum progress {
    UNSEEN,
    ON_PATH,
    PLACED
} progress;

typedef struct visit {
    size_t needs; /* while it is on the path, the first is the one being followed */
    devpool_node reached_from;
    progress progress;
} visit;

typedef struct sorter {
    const devpool_graph *graph;
    const dp_value *values;
    visit *visits;   /* by node */
    size_t *readers; /* by version, of it or its views. An output is read by node 0. */
    entry *entries;
    size_t entry_end, entry_capacity;
} sorter;

static devpool_status prepend(sorter *s, size_t *list, entry added)
{
    DP_TRY(DP_ARRAY_RESERVE(s->entries, s->entry_capacity, s->entry_end + 1));
    added.next = *list;
    *list = s->entry_end++;
    s->entries[*list] = added;
    return DEVPOOL_OK;
}

static devpool_status refuse_unwritten(const devpool_graph *graph, devpool_node reader,
                                       devpool_tensor tensor)
{
    const char *name = dp_tensor_name(graph, tensor);
    const char *missing = dp_tensor_name(graph, graph->tensors[tensor].version);
    if (reader)
        return dp_refuse("node '%s' reads '%s' before any write: no node writes '%s'",
                         dp_node_name(graph, reader), name, missing);
    return dp_refuse("output '%s' would hold nothing: no node writes '%s'", name, missing);
}

static devpool_status note_read(sorter *s, devpool_node reader, devpool_tensor tensor)
{
    devpool_tensor version = s->graph->tensors[tensor].version;
    const dp_tensor *source = &s->graph->tensors[version];
    if (!source->writer && source->role != DEVPOOL_TENSOR_INPUT)
        return refuse_unwritten(s->graph, reader, tensor);
    if (reader && source->writer)
        DP_TRY(prepend(s, &s->visits[reader].needs,
                       (entry){.node = source->writer, .tensor = tensor}));
    return prepend(s, &s->readers[version], (entry){.node = reader, .tensor = tensor});
}

static devpool_status note_reads(sorter *s)
{
    const devpool_graph *graph = s->graph;
    for (devpool_node n = 1; n < graph->node_end; n++)
        for (size_t i = graph->nodes[n].desc.input_count; i--;)
            DP_TRY(note_read(s, n, dp_node_inputs(graph, &graph->nodes[n])[i]));
    for (devpool_tensor t = 1; t < graph->tensor_end; t++)
        if (graph->tensors[t].role == DEVPOOL_TENSOR_OUTPUT)
            DP_TRY(note_read(s, 0, t));
    return DEVPOOL_OK;
}

/* Of two tensors with one root. */
static bool overlap(const sorter *s, devpool_tensor first, devpool_tensor second)
{
    const dp_value *a = &s->values[first], *b = &s->values[second];
    return dp_max(a->start, b->start) < dp_min(a->start + a->bytes, b->start + b->bytes);
}

static devpool_status check_apart(const sorter *s, devpool_tensor result)
{
    const devpool_graph *graph = s->graph;
    const dp_tensor *tensor = &graph->tensors[result];
    const devpool_tensor *other = dp_node_outputs(graph, &graph->nodes[tensor->writer]);
    for (; *other != result; other++)
        if (graph->tensors[*other].root == tensor->root && overlap(s, *other, result))
            return dp_refuse("node '%s' writes '%s' and '%s' over the same bytes",
                             dp_node_name(graph, tensor->writer), dp_tensor_name(graph, *other),
                             dp_tensor_name(graph, result));
    return DEVPOOL_OK;
}

/* A result lies within its base's version, whose own writer has waited for the readers of older
 * ones. So only that version's readers matter. */
static devpool_status note_overwrite(sorter *s, devpool_tensor result)
{
    const devpool_graph *graph = s->graph;
    const dp_tensor *tensor = &graph->tensors[result];
    DP_TRY(check_apart(s, result));
    for (size_t i = s->readers[graph->tensors[tensor->base].version]; i; i = s->entries[i].next) {
        entry read = s->entries[i];
        if (read.node == tensor->writer || !overlap(s, read.tensor, result))
            continue;
        if (!read.node)
            return dp_refuse("node '%s' writes '%s' in place, over output '%s'",
                             dp_node_name(graph, tensor->writer), dp_tensor_name(graph, result),
                             dp_tensor_name(graph, read.tensor));
        read.overwrites = true;
        DP_TRY(prepend(s, &s->visits[tensor->writer].needs, read));
    }
    return DEVPOOL_OK;
}

static devpool_status refuse_cycle(const sorter *s, devpool_node first)
{
    const devpool_graph *graph = s->graph;
    devpool_node n = first;
    dp_set_error("node '%s' is in a cycle: it", dp_node_name(graph, first));
    do {
        const entry *need = &s->entries[s->visits[n].needs];
        dp_set_error("%s%s %s '%s' %s node '%s'", devpool_last_error(), n == first ? "" : ", which",
                     need->overwrites ? "overwrites" : "reads", dp_tensor_name(graph, need->tensor),
                     need->overwrites ? "that is still needed by" : "from",
                     dp_node_name(graph, need->node));
        n = need->node;
    } while (n != first && strlen(devpool_last_error()) < DP_MESSAGE_MAX - 1);
    return DEVPOOL_ERROR_INVALID;
}

static devpool_status place(sorter *s, devpool_node n, devpool_node *order, size_t *count)
{
    while (n) {
        visit *here = &s->visits[n];
        here->progress = ON_PATH;
        if (!here->needs) {
            here->progress = PLACED;
            if (order)
                order[*count] = n;
            ++*count;
            n = here->reached_from;
            continue;
        }
        const entry *need = &s->entries[here->needs];
        visit *next = &s->visits[need->node];
        if (next->progress == ON_PATH)
            return refuse_cycle(s, need->node);
        if (next->progress == PLACED) {
            here->needs = need->next;
        } else {
            next->reached_from = n;
            n = need->node;
        }
    }
    return DEVPOOL_OK;
}

static devpool_status sort(sorter *s, devpool_node *order, size_t *count)
{
    const devpool_graph *graph = s->graph;
    DP_TRY(DP_ARRAY_RESERVE(s->entries, s->entry_capacity, 1 + 2 * graph->operand_count));
    DP_TRY(note_reads(s));
    for (devpool_tensor t = 1; s->values && t < graph->tensor_end; t++)
        if (dp_is_in_place(graph, t) && graph->tensors[t].writer)
            DP_TRY(note_overwrite(s, t));
    *count = 0;
    for (devpool_node n = 1; n < graph->node_end; n++)
        if (!graph->nodes[n].removed && s->visits[n].progress == UNSEEN)
            DP_TRY(place(s, n, order, count));
    return DEVPOOL_OK;
}

devpool_status dp_order_nodes(const devpool_graph *graph, const dp_value *values,
                              devpool_node *order, size_t *count)
{
    sorter s = {.graph = graph,
                .values = values,
                .visits = calloc(graph->node_end, sizeof(visit)),
                .readers = calloc(graph->tensor_end, sizeof(size_t)),
                .entry_end = 1};
    devpool_status status = s.visits && s.readers ? sort(&s, order, count) : dp_fail_metadata();
    free(s.visits);
    free(s.readers);
    free(s.entries);
    return status;
}
