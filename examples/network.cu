// A transformer encoder of 50 nodes, run from one planned workspace: directly, and as a CUDA graph
// that outlives the runner. Both must give the bytes that one allocation per tensor gives.
//
//   nvcc network.cu $(pkg-config --cflags --libs devpool) && ./a.out
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <devpool/runner.h>
#include <random>
#include <string>
#include <vector>

constexpr size_t layers = 4, width = 256, heads = 8, hidden = 1024, splits = 4;

static void check(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "%s\n", devpool_last_error());
        exit(status == DEVPOOL_ERROR_NO_DEVICE ? 77 : 1);
    }
}

static void check(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        exit(1);
    }
}

// Kernels, written to be short. Each thread makes one element or one row.

// A batch of products of m x k and k x n matrices, with the strides of each.
struct Tiling {
    size_t batch, m, n, k;
    size_t a_batch, a_row, b_batch, b_row, b_column, c_batch, c_row;
    float scale;
};

__device__ void multiply(size_t i, const Tiling *tiling, const float *a, const float *b, float *c)
{
    const Tiling t = *tiling;
    size_t column = i % t.n, row = i / t.n % t.m, z = i / t.n / t.m;
    a += z * t.a_batch + row * t.a_row;
    b += z * t.b_batch + column * t.b_column;
    float sum = 0;
    for (size_t j = 0; j < t.k; j++)
        sum += a[j] * b[j * t.b_row];
    c[z * t.c_batch + row * t.c_row + column] = sum * t.scale;
}

__device__ void add_parts(size_t i, size_t count, const float *parts, float *y)
{
    float sum = 0;
    for (size_t z = 0; z < splits; z++)
        sum += parts[z * count + i];
    y[i] = sum;
}

__device__ void normalise(size_t row, size_t n, const float *x, float *y)
{
    float squares = 0;
    for (size_t i = row * n; i < (row + 1) * n; i++)
        squares += x[i] * x[i];
    for (size_t i = row * n; i < (row + 1) * n; i++)
        y[i] = x[i] / sqrtf(squares / n + 1e-6f);
}

__device__ void softmax(size_t row, size_t n, const float *x, float *y)
{
    float top = x[row * n], sum = 0;
    for (size_t i = row * n; i < (row + 1) * n; i++)
        top = fmaxf(top, x[i]);
    for (size_t i = row * n; i < (row + 1) * n; i++)
        sum += y[i] = expf(x[i] - top);
    for (size_t i = row * n; i < (row + 1) * n; i++)
        y[i] /= sum;
}

__device__ void silu(size_t i, size_t, const float *x, float *y)
{
    y[i] = x[i] / (1 + expf(-x[i]));
}

__device__ void add(size_t i, const float *a, const float *b, float *y)
{
    y[i] = a[i] + b[i];
}

template <auto body, typename... Arguments>
__global__ void for_each(size_t count, Arguments... arguments)
{
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count)
        body(i, arguments...);
}

// The nodes' callbacks.

using Call = const devpool_node_call;

template <auto body, typename... Arguments>
static devpool_status launch(Call *call, size_t count, Arguments... arguments)
{
    for_each<body>
        <<<(count + 127) / 128, 128, 0, (cudaStream_t)call->stream>>>(count, arguments...);
    return cudaGetLastError() == cudaSuccess ? DEVPOOL_OK : DEVPOOL_ERROR_DRIVER;
}

static const float *in(Call *call, size_t i)
{
    return (const float *)call->inputs[i];
}

static float *out(Call *call)
{
    return (float *)call->outputs[0];
}

static size_t elements(const devpool_shape *shape)
{
    return devpool_shape_bytes(shape) / sizeof(float);
}

template <auto body, bool by_row> static devpool_status launch_map(Call *call)
{
    const devpool_shape *shape = call->output_shapes;
    size_t n = by_row ? shape->dims[shape->rank - 1] : 1;
    return launch<body>(call, elements(shape) / n, n, in(call, 0), out(call));
}

static devpool_status launch_add(Call *call)
{
    return launch<add>(call, elements(call->output_shapes), in(call, 0), in(call, 1), out(call));
}

// A product's `arg`. SPLIT sums its parts in scratch, and QKV makes three results at once.
enum Product : uintptr_t {
    LINEAR,
    SPLIT,
    QKV,
    SCORES,
    MIX
};

static Tiling tile(Call *call, devpool_shape *result)
{
    const devpool_shape &a = call->input_shapes[0], &b = call->input_shapes[1];
    size_t m = a.dims[a.rank - 2], k = a.dims[a.rank - 1], n = b.dims[b.rank - 1], d = n / heads;
    *result = {DEVPOOL_FLOAT32, 2, {m, n}};
    switch ((Product)(uintptr_t)call->arg) {
    case SPLIT:
        return {splits, m, n, k / splits, k / splits, k, k / splits * n, n, 1, m * n, n, 1};
    case QKV:
        *result = {DEVPOOL_FLOAT32, 3, {3, m, n}};
        return {3, m, n, k, 0, k, k * n, n, 1, m * n, n, 1};
    case SCORES:
        *result = {DEVPOOL_FLOAT32, 3, {heads, m, m}};
        return {heads, m, m, d, d, n, d, 1, n, m * m, m, 1 / std::sqrt((float)d)};
    case MIX:
        return {heads, m, d, m, m * m, m, d, n, 1, d, n, 1};
    default:
        return {1, m, n, k, 0, k, 0, n, 1, 0, n, 1};
    }
}

static devpool_status infer_product(Call *call, devpool_shape *outputs)
{
    tile(call, outputs);
    return DEVPOOL_OK;
}

static devpool_status measure_product(Call *call, size_t *scratch, size_t *parameters)
{
    if ((uintptr_t)call->arg == SPLIT)
        *scratch = splits * devpool_shape_bytes(call->output_shapes);
    *parameters = sizeof(Tiling);
    return DEVPOOL_OK;
}

static devpool_status fill_product(Call *call, void *parameters)
{
    devpool_shape result;
    *(Tiling *)parameters = tile(call, &result);
    return DEVPOOL_OK;
}

static devpool_status launch_product(Call *call)
{
    const Tiling *t = (const Tiling *)call->host_parameters;
    float *parts = (float *)call->scratch;
    devpool_status status =
        launch<multiply>(call, t->batch * t->m * t->n, (const Tiling *)call->parameters,
                         in(call, 0), in(call, 1), parts ? parts : out(call));
    if (status != DEVPOOL_OK || !parts)
        return status;
    return launch<add_parts>(call, t->m * t->n, t->m * t->n, parts, out(call));
}

static devpool_status take_third(void *arg, const devpool_shape *base, devpool_shape *view,
                                 size_t *offset)
{
    *view = {base->type, 2, {base->dims[1], base->dims[2]}};
    *offset = (uintptr_t)arg * devpool_shape_bytes(view);
    return DEVPOOL_OK;
}

// The network. It keeps what it tells the graph, so that it can also be run without a runner.

static void *upload(const void *bytes, size_t size)
{
    void *ptr;
    check(cudaMalloc(&ptr, size));
    check(cudaMemcpy(ptr, bytes, size, cudaMemcpyHostToDevice));
    check(cudaDeviceSynchronize());
    return ptr;
}

struct Network {
    struct Tensor {
        devpool_tensor_desc desc;
        devpool_node_desc writer;
        std::vector<devpool_tensor> sources;
    };
    devpool_graph *graph;
    std::vector<Tensor> tensors{1}; // by number
    std::vector<devpool_shape> input_shapes;
    std::vector<const void *> inputs;
    std::mt19937 random{1};

    devpool_tensor tensor(const std::string &name, devpool_tensor_desc desc)
    {
        devpool_tensor number;
        desc.struct_size = sizeof desc;
        desc.name = name.c_str();
        check(devpool_graph_add_tensor(graph, &desc, &number));
        desc.name = nullptr;
        tensors.push_back({desc, {}, {}});
        return number;
    }

    devpool_tensor input(const std::string &name, devpool_shape shape)
    {
        std::vector<float> values(elements(&shape));
        for (float &value : values)
            value = std::uniform_real_distribution<float>(-0.1f, 0.1f)(random);
        input_shapes.push_back(shape);
        inputs.push_back(upload(values.data(), devpool_shape_bytes(&shape)));
        devpool_tensor_desc desc = {};
        desc.role = DEVPOOL_TENSOR_INPUT;
        return tensor(name, desc);
    }

    devpool_tensor third(const std::string &name, devpool_tensor base, uintptr_t index)
    {
        devpool_tensor_desc desc = {};
        desc.view_of = base;
        desc.view = take_third;
        desc.arg = (void *)index;
        return tensor(name, desc);
    }

    devpool_tensor node(const std::string &name, std::vector<devpool_tensor> sources,
                        devpool_node_desc desc, devpool_tensor_desc result_desc = {})
    {
        devpool_tensor result = tensor(name, result_desc);
        tensors[result].writer = desc;
        tensors[result].sources = sources;
        desc.struct_size = sizeof desc;
        desc.name = name.c_str();
        desc.inputs = sources.data();
        desc.input_count = sources.size();
        desc.outputs = &result;
        desc.output_count = 1;
        check(devpool_graph_add_node(graph, &desc, nullptr));
        return result;
    }

    devpool_tensor product(const std::string &name, Product kind, devpool_tensor a,
                           devpool_tensor b)
    {
        devpool_node_desc desc = {};
        desc.infer = infer_product;
        desc.measure = measure_product;
        desc.fill = fill_product;
        desc.launch = launch_product;
        desc.arg = (void *)kind;
        return node(name, {a, b}, desc);
    }

    devpool_tensor linear(const std::string &name, Product kind, devpool_tensor x, size_t k,
                          size_t n)
    {
        devpool_shape weights = {DEVPOOL_FLOAT32, 3, {kind == QKV ? 3u : 1u, k, n}};
        return product(name, kind, x, input(name + ".weights", weights));
    }

    devpool_tensor in_place(const std::string &name, devpool_status (*launch)(Call *),
                            std::vector<devpool_tensor> sources)
    {
        devpool_node_desc desc = {};
        devpool_tensor_desc result = {};
        desc.launch = launch;
        result.in_place_of = sources[0];
        return node(name, sources, desc, result);
    }

    devpool_tensor norm(const std::string &name, devpool_tensor x,
                        devpool_tensor_role role = DEVPOOL_TENSOR_INTERMEDIATE)
    {
        devpool_node_desc desc = {};
        devpool_tensor_desc result = {};
        desc.launch = launch_map<normalise, true>;
        result.role = role;
        return node(name, {x}, desc, result);
    }

    devpool_tensor layer(const std::string &at, devpool_tensor x)
    {
        devpool_tensor qkv = linear(at + "qkv", QKV, norm(at + "norm1", x), width, width);
        devpool_tensor q = third(at + "q", qkv, 0), k = third(at + "k", qkv, 1);
        devpool_tensor t = product(at + "scores", SCORES, q, k);
        t = in_place(at + "softmax", launch_map<softmax, true>, {t});
        t = product(at + "mix", MIX, t, third(at + "v", qkv, 2));
        x = in_place(at + "add1", launch_add, {x, linear(at + "project", LINEAR, t, width, width)});
        t = linear(at + "up", LINEAR, norm(at + "norm2", x), width, hidden);
        t = in_place(at + "silu", launch_map<silu, false>, {t});
        return in_place(at + "add2", launch_add, {x, linear(at + "down", SPLIT, t, hidden, width)});
    }

    explicit Network(size_t tokens)
    {
        check(devpool_graph_create(&graph));
        devpool_tensor x = input("tokens", {DEVPOOL_FLOAT32, 2, {tokens, width}});
        x = linear("embed", LINEAR, x, width, width);
        for (size_t i = 0; i < layers; i++)
            x = layer("layer" + std::to_string(i) + ".", x);
        norm("result", x, DEVPOOL_TENSOR_OUTPUT);
    }

    // Gives the bytes that it allocated: for each intermediate, scratch and set of parameters.
    size_t run_with_one_allocation_each(void *output) const
    {
        std::vector<devpool_shape> shapes(tensors.size());
        std::vector<void *> addresses(tensors.size()), blocks;
        size_t total = 0, next_input = 0;
        auto allocate = [&](size_t size) {
            blocks.push_back(nullptr);
            if (size)
                check(cudaMalloc(&blocks.back(), size));
            total += size;
            return blocks.back();
        };
        for (size_t t = 1; t < tensors.size(); t++) {
            const auto &[desc, writer, sources] = tensors[t];
            if (desc.role == DEVPOOL_TENSOR_INPUT) {
                shapes[t] = input_shapes[next_input];
                addresses[t] = (void *)inputs[next_input++];
                continue;
            }
            if (desc.view_of) {
                size_t offset;
                check(desc.view(desc.arg, &shapes[desc.view_of], &shapes[t], &offset));
                addresses[t] = (char *)addresses[desc.view_of] + offset;
                continue;
            }
            devpool_shape from_shapes[] = {shapes[sources[0]], shapes[sources.back()]};
            const void *from[] = {addresses[sources[0]], addresses[sources.back()]};
            devpool_node_call call = {};
            Tiling tiling;
            call.arg = writer.arg;
            call.input_shapes = from_shapes;
            call.output_shapes = &(shapes[t] = from_shapes[0]);
            call.inputs = from;
            call.outputs = &addresses[t];
            if (writer.fill) {
                check(writer.infer(&call, &shapes[t]));
                check(writer.measure(&call, &call.scratch_bytes, &call.parameter_bytes));
                check(writer.fill(&call, &tiling));
                call.scratch = allocate(call.scratch_bytes);
                call.parameters = allocate(sizeof tiling);
                call.host_parameters = &tiling;
                check(cudaMemcpy(blocks.back(), &tiling, sizeof tiling, cudaMemcpyHostToDevice));
            }
            bool is_output = desc.role == DEVPOOL_TENSOR_OUTPUT;
            addresses[t] = is_output ? output : allocate(devpool_shape_bytes(&shapes[t]));
            check(writer.launch(&call));
        }
        check(cudaDeviceSynchronize());
        for (void *block : blocks)
            check(cudaFree(block));
        return total;
    }
};

// Reads the output, and spoils it for the next run.
static std::vector<float> collect(void *output, size_t count)
{
    std::vector<float> values(count);
    check(cudaDeviceSynchronize());
    check(cudaMemcpy(values.data(), output, count * sizeof(float), cudaMemcpyDeviceToHost));
    check(cudaMemset(output, 0xff, count * sizeof(float)));
    check(cudaDeviceSynchronize());
    return values;
}

static bool compare(const char *how, void *output, const std::vector<float> &wanted)
{
    size_t count = wanted.size();
    bool same = !memcmp(collect(output, count).data(), wanted.data(), count * sizeof(float));
    printf("  %s: %s\n", how, same ? "the same bytes" : "OTHER BYTES");
    return same;
}

// Every row has been normalised, so the mean square is 1. NaN or zeros would compare equal too.
static bool is_sound(const std::vector<float> &values)
{
    double squares = 0;
    for (float value : values)
        squares += value * value;
    printf("  mean square of the result: %.4f\n", squares / values.size());
    return std::fabs(squares / values.size() - 1) < 1e-3;
}

static void print_slowest(devpool_runner *runner, size_t node_count)
{
    devpool_node_stats node = {}, slowest = {};
    node.struct_size = sizeof node;
    for (size_t i = 0; i < node_count; i++) {
        check(devpool_runner_get_node_stats(runner, i, &node));
        if (node.device_ns >= slowest.device_ns)
            slowest = node;
    }
    printf("  slowest node: %s, %.0f us\n", slowest.name,
           1e-3 * slowest.device_ns / slowest.timed_launches);
}

int main()
{
    constexpr size_t most_tokens = 512, fewest_tokens = 77;
    devpool_queue *queue;
    devpool_runner *runner;
    void *output;
    check(devpool_queue_active("gpu:0", &queue));
    check(cudaMalloc(&output, most_tokens * width * sizeof(float)));
    cudaStream_t stream = (cudaStream_t)devpool_queue_stream(queue);

    Network network(most_tokens);
    devpool_runner_options options = {};
    options.struct_size = sizeof options;
    options.flags = DEVPOOL_RUNNER_TIME_NODES;
    options.cache_capacity = 1; // so that the second shape evicts the first
    check(devpool_runner_create("gpu:0", network.graph, &options, &runner));
    check(devpool_graph_destroy(network.graph));

    devpool_run_args run = {};
    run.struct_size = sizeof run;
    run.input_shapes = network.input_shapes.data();
    run.inputs = network.inputs.data();
    run.input_count = network.inputs.size();
    run.outputs = &output;
    run.output_count = 1;
    run.queue = queue;

    bool right = true;
    std::vector<std::pair<cudaGraphExec_t, std::vector<float>>> captured;
    for (size_t tokens : {most_tokens, fewest_tokens}) {
        network.input_shapes[0].dims[0] = tokens;
        devpool_setup_info info = {};
        info.struct_size = sizeof info;
        check(devpool_runner_setup(runner, run.input_shapes, run.input_count, nullptr, &info));
        printf("%zu nodes, %zu tokens, set up in %.0f us\n", info.node_count, tokens,
               1e-3 * info.setup_ns);
        printf("  one allocation per tensor: %zu bytes\n",
               network.run_with_one_allocation_each(output));
        printf("  one workspace: %zu bytes (lower bound %zu)\n", info.workspace_bytes,
               info.lower_bound_bytes);
        std::vector<float> wanted = collect(output, tokens * width);
        right &= is_sound(wanted);

        for (int i = 0; i < 3; i++)
            check(devpool_runner_run(runner, &run));
        right &= compare("three runs back to back", output, wanted);
        print_slowest(runner, info.node_count);

        cudaGraph_t graph;
        cudaGraphExec_t executable;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        check(devpool_runner_run(runner, &run));
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiate(&executable, graph, 0));
        check(cudaGraphDestroy(graph));
        captured.emplace_back(executable, wanted);
    }

    check(devpool_runner_destroy(runner));
    printf("after the runner is destroyed\n");
    for (const auto &[executable, wanted] : captured) {
        check(cudaGraphLaunch(executable, stream));
        std::string how = "the CUDA graph of " + std::to_string(wanted.size() / width) + " tokens";
        right &= compare(how.c_str(), output, wanted);
        check(cudaGraphExecDestroy(executable));
    }
    return !right;
}
