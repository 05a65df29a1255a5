/* Seeded random graphs, added in a shuffled order, against the same nodes run on the host in the
 * order they were made in, with one allocation for each tensor, view and in-place result.
 *
 * A node first scribbles over its scratch and its fresh outputs, and then copies all that it reads
 * into a log. So any two things that wrongly share bytes change the log. */
#include "plan/runner/fixture.h"

#define MAX_TENSORS 160
#define MAX_NODES 30
#define MAX_OPERANDS 3

/* Sizes are in units, whose bytes change from run to run. */
typedef struct tensor {
    devpool_tensor_role role;
    devpool_tensor base, root;
    bool is_view, overwritten;
    size_t offset, start, units; /* in its base, and in its root */
    char *own, *given;           /* in the reference, and as an input or output of the runner */
} tensor;

typedef struct node {
    devpool_tensor inputs[MAX_OPERANDS], outputs[MAX_OPERANDS];
    size_t input_count, output_count, scratch_units, parameter_bytes, log_start;
    bool fills_once;
} node;

static tensor tensors[MAX_TENSORS];
static node nodes[MAX_NODES];
static devpool_tensor tensor_end;
static size_t node_count, input_count, unit;
static uint64_t state;
static unsigned char salt; /* of a run */

static size_t below(size_t bound)
{
    return random_below(&state, bound);
}

static size_t bytes_of(devpool_tensor t)
{
    return tensors[t].units * unit;
}

static bool overlap(const tensor *a, const tensor *b)
{
    return a->root == b->root &&
           dp_max(a->start, b->start) < dp_min(a->start + a->units, b->start + b->units);
}

static devpool_tensor make_tensor(devpool_tensor base, size_t offset, size_t units)
{
    tensors[tensor_end] = (tensor){.base = base,
                                   .root = base ? tensors[base].root : tensor_end,
                                   .offset = offset,
                                   .start = tensors[base].start + offset,
                                   .units = units};
    return tensor_end++;
}

/* Mostly a recent tensor. The first is never overwritten, so there always is one. */
static devpool_tensor pick(devpool_tensor end)
{
    devpool_tensor t = end - 1 - below(below(4) ? dp_min(4, end - 1) : end - 1);
    while (tensors[t].overwritten)
        t--;
    return t;
}

static void make_view(void)
{
    devpool_tensor base = pick(tensor_end);
    size_t all = tensors[base].units, offset = below(2) ? 0 : below(all + 1);
    size_t units = below(2) ? all - offset : below(all - offset + 1);
    tensors[make_tensor(base, offset, units)].is_view = true;
}

static void make_node(node *n)
{
    devpool_tensor first = tensor_end;
    *n = (node){.input_count = 1 + below(MAX_OPERANDS),
                .output_count = below(8) ? 1 + below(2) * below(MAX_OPERANDS) : 0,
                .scratch_units = below(2) * below(20),
                .parameter_bytes = below(2) * below(100),
                .fills_once = below(3) == 0};
    for (size_t i = 0; i < n->input_count; i++)
        n->inputs[i] = pick(first);
    for (size_t i = 0; i < n->output_count; i++) {
        devpool_tensor base = n->inputs[below(n->input_count)];
        size_t all = tensors[base].units;
        if (below(3) || tensors[base].overwritten || tensors[base].root == 1) {
            n->outputs[i] = make_tensor(0, 0, below(20));
            continue;
        }
        n->outputs[i] = make_tensor(base, 0, below(2) ? all : below(all + 1));
        for (devpool_tensor t = 1; t < first; t++)
            tensors[t].overwritten |= overlap(&tensors[t], &tensors[n->outputs[i]]);
    }
}

static void make_model(void)
{
    tensor_end = 1;
    input_count = 1 + below(3);
    node_count = below(MAX_NODES + 1);
    for (size_t i = 0; i < input_count; i++)
        tensors[make_tensor(0, 0, 1 + below(20))].role = DEVPOOL_TENSOR_INPUT;
    for (size_t i = 0; i < node_count; i++) {
        make_node(&nodes[i]);
        for (size_t views = below(2) * below(3); views--;)
            make_view();
    }
    for (devpool_tensor t = input_count + 1; t < tensor_end; t++)
        if (!tensors[t].overwritten && below(6) == 0)
            tensors[t].role = DEVPOOL_TENSOR_OUTPUT;
}

static devpool_status view(void *arg, const devpool_shape *base, devpool_shape *shape,
                           size_t *offset)
{
    const tensor *t = arg;
    EXPECT(devpool_shape_bytes(base) == bytes_of(t->base));
    *shape = bytes_shape(t->units * unit);
    *offset = t->offset * unit;
    return DEVPOOL_OK;
}

static devpool_status infer(const devpool_node_call *call, devpool_shape *outputs)
{
    const node *n = call->arg;
    for (size_t i = 0; i < n->input_count; i++)
        EXPECT(devpool_shape_bytes(&call->input_shapes[i]) == bytes_of(n->inputs[i]));
    for (size_t i = 0; i < n->output_count; i++)
        outputs[i] = bytes_shape(bytes_of(n->outputs[i]));
    return DEVPOOL_OK;
}

static devpool_status measure(const devpool_node_call *call, size_t *scratch, size_t *parameters)
{
    const node *n = call->arg;
    *scratch = n->scratch_units * unit;
    *parameters = n->parameter_bytes;
    return DEVPOOL_OK;
}

static devpool_status fill(const devpool_node_call *call, void *parameters)
{
    const node *n = call->arg;
    for (size_t i = 0; i < n->parameter_bytes; i++)
        ((unsigned char *)parameters)[i] = 7 * (n - nodes) + i + (n->fills_once ? unit : salt);
    return DEVPOOL_OK;
}

static char *log_bytes(const devpool_node_call *call, char *log, const void *from, size_t size)
{
    OK(copy_in(call, log, from, size));
    return log + size;
}

static devpool_status launch(const devpool_node_call *call)
{
    const node *n = call->arg;
    char *log = (char *)call->run_arg + n->log_start;
    OK(fill_in(call, call->scratch, 200 + (n - nodes), call->scratch_bytes));
    for (size_t i = 0; i < n->output_count; i++) {
        devpool_tensor t = n->outputs[i];
        if (tensors[t].base)
            continue;
        OK(fill_in(call, call->outputs[i], t, bytes_of(t)));
        OK(copy_in(call, call->outputs[i], call->inputs[0],
                   dp_min(bytes_of(t), bytes_of(n->inputs[0])) / 2));
    }
    for (size_t i = 0; i < n->input_count; i++)
        log = log_bytes(call, log, call->inputs[i], bytes_of(n->inputs[i]));
    for (size_t i = 0; i < n->output_count; i++)
        if (tensors[n->outputs[i]].base)
            OK(fill_in(call, call->outputs[i], n->outputs[i], (bytes_of(n->outputs[i]) + 1) / 2));
    log = log_bytes(call, log, call->scratch, call->scratch_bytes);
    log_bytes(call, log, call->parameters, call->parameter_bytes);
    return DEVPOOL_OK;
}

static devpool_graph *describe(void)
{
    devpool_graph *graph = new_graph();
    size_t order[MAX_NODES] = {0};
    for (tensor *t = tensors + 1; t < tensors + tensor_end; t++)
        TENSOR(graph, "t", .role = t->role, .view_of = t->is_view ? t->base : 0,
               .in_place_of = t->is_view ? 0 : t->base, .view = t->is_view ? view : NULL, .arg = t);
    for (size_t i = 0; i < node_count; i++) {
        size_t other = below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (size_t i = 0; i < node_count; i++) {
        node *n = &nodes[order[i]];
        NODE(graph, "n", .inputs = n->inputs, .input_count = n->input_count, .outputs = n->outputs,
             .output_count = n->output_count, .infer = infer, .measure = measure, .fill = fill,
             .launch = launch, .arg = n, .flags = n->fills_once ? DEVPOOL_NODE_FILL_ONCE : 0);
    }
    return graph;
}

static size_t lay_out_log(void)
{
    size_t size = 1;
    for (node *n = nodes; n < nodes + node_count; n++) {
        n->log_start = size;
        size += n->scratch_units * unit + n->parameter_bytes;
        for (size_t i = 0; i < n->input_count; i++)
            size += bytes_of(n->inputs[i]);
    }
    return size;
}

/* Gives tensors their own memory up to `end`, with a copy of what they are based on. */
static void materialise(devpool_tensor *next, devpool_tensor end)
{
    for (; *next < end; ++*next) {
        tensor *t = &tensors[*next];
        EXPECT((t->own = malloc(bytes_of(*next) + 1)));
        if (t->base)
            memcpy(t->own, tensors[t->base].own + t->offset * unit, bytes_of(*next));
    }
}

static void run_reference(devpool_tensor next, char *log)
{
    for (node *n = nodes; n < nodes + node_count; n++) {
        const void *inputs[MAX_OPERANDS];
        void *outputs[MAX_OPERANDS];
        char parameters[100];
        for (size_t i = 0; i < n->input_count; i++) {
            materialise(&next, n->inputs[i] + 1);
            inputs[i] = tensors[n->inputs[i]].own;
        }
        for (size_t i = 0; i < n->output_count; i++) {
            materialise(&next, n->outputs[i] + 1);
            outputs[i] = tensors[n->outputs[i]].own;
        }
        devpool_node_call call = {.arg = n,
                                  .inputs = inputs,
                                  .outputs = outputs,
                                  .parameters = parameters,
                                  .run_arg = log};
        OK(measure(&call, &call.scratch_bytes, &call.parameter_bytes));
        EXPECT((call.scratch = malloc(call.scratch_bytes + 1)));
        OK(fill(&call, parameters));
        OK(launch(&call));
        free(call.scratch);
    }
    materialise(&next, tensor_end);
}

/* An input ends up under the results that were written over it, in the order of their making. */
static void compare_tensors(void)
{
    for (tensor *t = tensors + 1; t < tensors + tensor_end; t++)
        if (t->base && !t->is_view && t->root <= input_count)
            memcpy(tensors[t->root].own + t->start * unit, t->own, t->units * unit);
    for (tensor *t = tensors + 1; t < tensors + tensor_end; t++) {
        if (t->role != DEVPOOL_TENSOR_INTERMEDIATE)
            expect_bytes(t->given, t->own, t->units * unit);
        free(t->own);
    }
}

static void run_maybe_captured(devpool_runner *runner, const devpool_run_args *args, bool captured)
{
    void *graph;
    if (captured)
        OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    OK(devpool_runner_run(runner, args));
    if (captured) {
        OK(work->capture_end(stream_of(queue), &graph));
        OK(work->graph_launch(graph, stream_of(queue)));
        OK(work->graph_destroy(graph));
    }
}

static devpool_setup_info compare_one_run(devpool_runner *runner, bool captured)
{
    devpool_shape shapes[MAX_OPERANDS];
    const void *inputs[MAX_OPERANDS];
    void *outputs[MAX_TENSORS];
    devpool_tensor next = 1;
    size_t log_size = lay_out_log();
    devpool_run_args args = {.struct_size = sizeof args,
                             .input_shapes = shapes,
                             .inputs = inputs,
                             .input_count = input_count,
                             .outputs = outputs,
                             .queue = queue,
                             .arg = device_bytes(log_size, 0)};
    materialise(&next, input_count + 1);
    for (devpool_tensor t = 1; t <= input_count; t++) {
        for (size_t i = 0; i < bytes_of(t); i++)
            tensors[t].own[i] = (char)below(256);
        shapes[t - 1] = bytes_shape(bytes_of(t));
        inputs[t - 1] = tensors[t].given = device_bytes(bytes_of(t), 0);
        put(tensors[t].given, tensors[t].own, bytes_of(t));
    }
    for (devpool_tensor t = 1; t < tensor_end; t++)
        if (tensors[t].role == DEVPOOL_TENSOR_OUTPUT)
            outputs[args.output_count++] = tensors[t].given = device_bytes(bytes_of(t), 0xdd);

    devpool_setup_info info = {.struct_size = sizeof info};
    OK(devpool_runner_setup(runner, shapes, input_count, NULL, &info));
    EXPECT(info.lower_bound_bytes <= info.workspace_bytes);
    EXPECT(info.workspace_bytes <= info.unshared_bytes && info.node_count == node_count);
    if (below(2)) {
        args.workspace_bytes = info.workspace_bytes;
        args.workspace = device_bytes(info.workspace_bytes, 0xee);
    }
    run_maybe_captured(runner, &args, captured);

    char *log = calloc(1, log_size);
    EXPECT(log);
    run_reference(next, log);
    expect_bytes(args.arg, log, log_size);
    compare_tensors();
    free(log);
    free_device_bytes();
    return info;
}

/* Variants: on the card and on the cpu, then both with the bounds checked. */
START_TEST(random_graphs_give_the_bytes_of_one_allocation_per_tensor)
{
    static const size_t units[] = {1, 37, 256};
    const char *seed = getenv("TEST_SEED");
    bool checked = _i >= 2;
    size_t planned = 0, unshared = 0;
    begin_on(_i);
    for (int round = 0; round < (on_gpu ? 20 : 400) / (checked ? 4 : 1); round++) {
        state = (seed ? strtoull(seed, NULL, 0) : 1) * 1000003 + _i * 1000 + round;
        make_model();
        devpool_runner *runner = new_runner(
            describe(), (devpool_runner_options){.flags = checked ? DEVPOOL_RUNNER_CHECK_BOUNDS : 0,
                                                 .cache_capacity = 2,
                                                 .runs_in_flight = 2});
        for (salt = 0; salt < 4; salt++) {
            unit = units[below(COUNT(units))];
            devpool_setup_info info = compare_one_run(runner, _i == 0 && below(3) == 0);
            planned += info.workspace_bytes;
            unshared += info.unshared_bytes;
        }
        OK(devpool_runner_destroy(runner));
    }
    ck_assert_uint_lt(planned, unshared * 3 / 4);
    end_all();
}

int main(void)
{
    const test_case cases[] = {
        {random_graphs_give_the_bytes_of_one_allocation_per_tensor, ANYWHERE, 4}};
    return run_tests("runner property", cases, COUNT(cases));
}
