#include "plan/runner/fixture.h"

const char *device;
devpool_queue *queue;

static void *blocks[1024];
static size_t block_count;

void begin_on(int variant)
{
    begin(0);
    device = variant % 2 ? "cpu" : gpu;
    queue = variant % 2 ? NULL : new_queue();
}

void free_device_bytes(void)
{
    while (block_count)
        OK(devpool_pool_free(pool_of(device), blocks[--block_count],
                             queue ? stream_of(queue) : NO_STREAM));
}

void end_all(void)
{
    expect_no_faults();
    free_device_bytes();
    end();
}

char *device_bytes(size_t size, unsigned char byte)
{
    void *ptr = NULL;
    EXPECT(block_count < COUNT(blocks));
    OK(devpool_pool_alloc_aligned(pool_of(device), size, DEVPOOL_RUNNER_ALIGNMENT,
                                  queue ? stream_of(queue) : NO_STREAM, &ptr));
    OK(fill_in(&(devpool_node_call){.queue = queue}, ptr, byte, size));
    return blocks[block_count++] = ptr;
}

static void transfer(void *to, const void *from, size_t size, devpool_direction direction)
{
    if (queue) {
        OK(devpool_copy(to, from, size, direction, queue));
        OK(devpool_queue_wait(queue));
    } else if (size) {
        memcpy(to, from, size);
    }
}

void put(void *to, const void *from, size_t size)
{
    transfer(to, from, size, DEVPOOL_HOST_TO_DEVICE);
}

void *fetch(const void *from, size_t size)
{
    void *bytes = calloc(size + 1, 1);
    EXPECT(bytes);
    transfer(bytes, from, size, DEVPOOL_DEVICE_TO_HOST);
    return bytes;
}

void expect_bytes(const void *on_device, const void *wanted, size_t size)
{
    void *bytes = fetch(on_device, size);
    EXPECT(!size || !memcmp(bytes, wanted, size));
    free(bytes);
}

devpool_status copy_in(const devpool_node_call *call, void *to, const void *from, size_t size)
{
    if (call->queue)
        return devpool_copy(to, from, size, DEVPOOL_DEVICE_TO_DEVICE, call->queue);
    if (size)
        memmove(to, from, size);
    return DEVPOOL_OK;
}

devpool_status fill_in(const devpool_node_call *call, void *to, unsigned char byte, size_t size)
{
    if (size && call->queue)
        return devpool_fill(to, byte, size, call->queue);
    if (size)
        memset(to, byte, size);
    return DEVPOOL_OK;
}

devpool_status launch_copy(const devpool_node_call *call)
{
    size_t size =
        dp_min(devpool_shape_bytes(call->input_shapes), devpool_shape_bytes(call->output_shapes));
    return call->outputs[0] == call->inputs[0]
               ? DEVPOOL_OK
               : copy_in(call, call->outputs[0], call->inputs[0], size);
}

devpool_status launch_nothing(const devpool_node_call *call)
{
    (void)call;
    return DEVPOOL_OK;
}

devpool_shape bytes_shape(size_t size)
{
    return (devpool_shape){DEVPOOL_UINT8, 1, {size}};
}

devpool_graph *new_graph(void)
{
    devpool_graph *graph = NULL;
    OK(devpool_graph_create(&graph));
    return graph;
}

devpool_tensor add_tensor(devpool_graph *graph, devpool_tensor_desc desc)
{
    devpool_tensor tensor = 0;
    desc.struct_size = sizeof desc;
    OK(devpool_graph_add_tensor(graph, &desc, &tensor));
    return tensor;
}

devpool_node add_node(devpool_graph *graph, devpool_node_desc desc)
{
    devpool_node node = 0;
    desc.struct_size = sizeof desc;
    if (!desc.launch)
        desc.launch = launch_copy;
    OK(devpool_graph_add_node(graph, &desc, &node));
    return node;
}

devpool_status take_slice(void *arg, const devpool_shape *base, devpool_shape *view, size_t *offset)
{
    const slice *part = arg;
    *view = (devpool_shape){base->type, 1, {part->size / devpool_type_size(base->type)}};
    *offset = part->offset;
    return DEVPOOL_OK;
}

devpool_status infer_given(const devpool_node_call *call, devpool_shape *outputs)
{
    outputs[0] = *(const devpool_shape *)call->arg;
    return DEVPOOL_OK;
}

devpool_runner *new_runner(devpool_graph *graph, devpool_runner_options options)
{
    devpool_runner *runner = NULL;
    options.struct_size = sizeof options;
    OK(devpool_runner_create(device, graph, &options, &runner));
    OK(devpool_graph_destroy(graph));
    return runner;
}

devpool_runner_stats runner_stats(devpool_runner *runner)
{
    devpool_runner_stats stats = {.struct_size = sizeof stats};
    OK(devpool_runner_get_stats(runner, &stats));
    return stats;
}

devpool_node_stats node_stats(devpool_runner *runner, size_t position)
{
    devpool_node_stats stats = {.struct_size = sizeof stats};
    OK(devpool_runner_get_node_stats(runner, position, &stats));
    return stats;
}

devpool_setup_info set_up(devpool_runner *runner, size_t input_bytes)
{
    devpool_shape shape = bytes_shape(input_bytes);
    devpool_setup_info info = {.struct_size = sizeof info};
    OK(devpool_runner_setup(runner, &shape, 1, NULL, &info));
    return info;
}

devpool_status run_with(devpool_runner *runner, size_t size, const void *input, void *output,
                        devpool_run_args args)
{
    devpool_shape shape = bytes_shape(size);
    args.struct_size = sizeof args;
    args.input_shapes = args.input_shapes ? args.input_shapes : &shape;
    args.inputs = &input;
    args.outputs = &output;
    args.input_count = args.output_count = 1;
    args.queue = args.queue ? args.queue : queue;
    return devpool_runner_run(runner, &args);
}

devpool_status run(devpool_runner *runner, size_t size, const void *input, void *output)
{
    return run_with(runner, size, input, output, (devpool_run_args){0});
}

static devpool_status measure_link(const devpool_node_call *call, size_t *scratch,
                                   size_t *parameters)
{
    *scratch = devpool_shape_bytes(call->input_shapes);
    *parameters = sizeof(uint64_t);
    return DEVPOOL_OK;
}

static devpool_status fill_link(const devpool_node_call *call, void *parameters)
{
    *(uint64_t *)parameters = (uintptr_t)call->run_arg + (uintptr_t)call->arg;
    return DEVPOOL_OK;
}

static devpool_status launch_link(const devpool_node_call *call)
{
    uint64_t *words = call->outputs[0];
    DP_TRY(copy_in(call, call->scratch, call->inputs[0], call->scratch_bytes));
    DP_TRY(copy_in(call, words, call->scratch, call->scratch_bytes));
    return copy_in(call, words + (uintptr_t)call->arg, call->parameters, sizeof *words);
}

devpool_graph *new_chain(void)
{
    devpool_graph *graph = new_graph();
    devpool_tensor last = INPUT(graph, "x");
    for (uintptr_t i = 0; i < LINKS; i++) {
        char name[16];
        snprintf(name, sizeof name, "link%d", (int)i);
        devpool_tensor next = i + 1 < LINKS ? TENSOR(graph, name) : OUTPUT(graph, "y");
        NODE(graph, name, READS(last), WRITES(next), .measure = measure_link, .fill = fill_link,
             .launch = launch_link, .arg = (void *)i);
        last = next;
    }
    return graph;
}

devpool_status run_chain(devpool_runner *runner, size_t size, const void *input, void *output,
                         uintptr_t stamp)
{
    return run_with(runner, size, input, output, (devpool_run_args){.arg = (void *)stamp});
}

void expect_chain(const void *output, size_t size, unsigned char byte, uintptr_t stamp)
{
    EXPECT(size >= LINKS * sizeof(uint64_t));
    uint64_t *words = fetch(output, size);
    for (size_t i = 0; i < LINKS; i++)
        if (words[i] != stamp + i)
            ck_abort_msg("word %zu is %#zx, not %#zx", i, (size_t)words[i], (size_t)(stamp + i));
    EXPECT(all_bytes(words + LINKS, size - LINKS * sizeof *words, byte));
    free(words);
}
