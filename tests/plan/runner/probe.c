/* Runs a small graph twice through the shared library, for test_outputs.py to look at.
 *
 * Usage: probe DEVICE [DUMP_DIRECTORY [DUMP_NODE]]
 * Node "source" writes a tensor of each type and some odd shapes, whose byte i is i % 59. The next
 * zeroes the first of them in place, and has a name that must not reach a path. */
#include <devpool/runner.h>
#include <stdlib.h>
#include <string.h>

#define TYPES (DEVPOOL_BOOL + 1)
#define OUTPUTS (TYPES + 3)

static const devpool_shape odd_shapes[] = {{DEVPOOL_FLOAT64, 0, {0}},
                                           {DEVPOOL_INT32, 3, {2, 0, 3}},
                                           {DEVPOOL_BFLOAT16, 8, {1, 1, 1, 1, 1, 1, 3, 200000}}};

static void check(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "%s\n", devpool_last_error());
        exit(status == DEVPOOL_ERROR_NO_DEVICE ? 77 : 1);
    }
}

static devpool_status infer(const devpool_node_call *call, devpool_shape *outputs)
{
    for (size_t i = 0; i < call->output_count; i++)
        outputs[i] = i < TYPES ? (devpool_shape){i, 2, {2, 3}} : odd_shapes[i - TYPES];
    return DEVPOOL_OK;
}

static devpool_status measure(const devpool_node_call *call, size_t *scratch, size_t *parameters)
{
    (void)scratch;
    *parameters = devpool_shape_bytes(&call->output_shapes[OUTPUTS - 1]);
    return DEVPOOL_OK;
}

static devpool_status fill(const devpool_node_call *call, void *parameters)
{
    for (size_t i = 0; i < call->parameter_bytes; i++)
        ((char *)parameters)[i] = (char)(i % 59);
    return DEVPOOL_OK;
}

static devpool_status launch_source(const devpool_node_call *call)
{
    for (size_t i = 0; i < call->output_count; i++) {
        size_t size = devpool_shape_bytes(&call->output_shapes[i]);
        if (call->queue)
            check(devpool_copy(call->outputs[i], call->parameters, size, DEVPOOL_DEVICE_TO_DEVICE,
                               call->queue));
        else if (size)
            memcpy(call->outputs[i], call->parameters, size);
    }
    return DEVPOOL_OK;
}

static devpool_status launch_zero(const devpool_node_call *call)
{
    size_t size = devpool_shape_bytes(call->output_shapes);
    if (call->queue)
        return devpool_fill(call->outputs[0], 0, size, call->queue);
    memset(call->outputs[0], 0, size);
    return DEVPOOL_OK;
}

static void describe(devpool_graph *graph)
{
    devpool_tensor made[OUTPUTS], zeroed;
    devpool_tensor_desc tensor = {.struct_size = sizeof tensor, .name = "t"};
    for (size_t i = 0; i < OUTPUTS; i++)
        check(devpool_graph_add_tensor(graph, &tensor, &made[i]));
    tensor.name = "/a/very/long/path/of/layers/that/does/not/fit/in/a/file/name/zeroed:0";
    tensor.in_place_of = made[0];
    check(devpool_graph_add_tensor(graph, &tensor, &zeroed));
    devpool_node_desc source = {.struct_size = sizeof source,
                                .name = "source",
                                .outputs = made,
                                .output_count = OUTPUTS,
                                .infer = infer,
                                .measure = measure,
                                .fill = fill,
                                .launch = launch_source};
    devpool_node_desc zero = {.struct_size = sizeof zero,
                              .name = "../$(zero) %s",
                              .inputs = made,
                              .input_count = 1,
                              .outputs = &zeroed,
                              .output_count = 1,
                              .launch = launch_zero};
    check(devpool_graph_add_node(graph, &source, NULL));
    check(devpool_graph_add_node(graph, &zero, NULL));
}

int main(int argc, char **argv)
{
    devpool_graph *graph;
    devpool_runner *runner;
    devpool_runner_options options = {.struct_size = sizeof options,
                                      .name = "probe",
                                      .dump_directory = argc > 2 ? argv[2] : NULL,
                                      .dump_node = argc > 3 ? argv[3] : NULL};
    check(devpool_graph_create(&graph));
    describe(graph);
    check(devpool_runner_create(argc > 1 ? argv[1] : NULL, graph, &options, &runner));
    check(devpool_graph_destroy(graph));
    for (int i = 0; i < 2; i++)
        check(devpool_runner_run(runner,
                                 &(devpool_run_args){.struct_size = sizeof(devpool_run_args)}));
    check(devpool_runner_destroy(runner));
    return 0;
}
