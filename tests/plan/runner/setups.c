/* Describing graphs and setting them up: what is refused, the order, the sizes, and the cache. */
#include "plan/runner/fixture.h"

#define NO_OPTIONS ((devpool_runner_options){0})
#define REFUSES_TENSOR(graph, words, ...)                                                          \
    FAILS(devpool_graph_add_tensor(                                                                \
              graph,                                                                               \
              &(devpool_tensor_desc){.struct_size = sizeof(devpool_tensor_desc), __VA_ARGS__},     \
              &(devpool_tensor){0}),                                                               \
          INVALID, words)
#define REFUSES_NODE(graph, words, ...)                                                            \
    FAILS(devpool_graph_add_node(graph,                                                            \
                                 &(devpool_node_desc){.struct_size = sizeof(devpool_node_desc),    \
                                                      .name = "bad",                               \
                                                      __VA_ARGS__},                                \
                                 NULL),                                                            \
          INVALID, words)

static void expect_no_runner(const devpool_graph *graph, devpool_runner_options options,
                             const char *words)
{
    devpool_runner *runner = NULL;
    options.struct_size = sizeof options;
    FAILS(devpool_runner_create(device, graph, &options, &runner), INVALID, words);
    EXPECT(!runner);
}

static void expect_no_setup(devpool_graph *graph, devpool_shape input, const char *words)
{
    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    FAILS(devpool_runner_setup(runner, &input, 1, NULL, NULL), INVALID, words);
    ck_assert_uint_eq(runner_stats(runner).cached_setups, 0);
    OK(devpool_runner_destroy(runner));
}

static void expect_order(devpool_runner *runner, size_t input_bytes, const char *wanted)
{
    char order[4096] = "", *at = order;
    size_t count = set_up(runner, input_bytes).node_count;
    for (size_t i = 0; i < count; i++)
        at += sprintf(at, "%s%s", i ? " " : "", node_stats(runner, i).name);
    ck_assert_str_eq(order, wanted);
}

static devpool_status fill_nothing(const devpool_node_call *call, void *parameters)
{
    (void)call, (void)parameters;
    return DEVPOOL_OK;
}

START_TEST(bad_tensors_and_nodes_are_refused_and_change_nothing)
{
    char long_name[DEVPOOL_MAX_NAME + 2] = "";
    memset(long_name, 'n', sizeof long_name - 1);
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x"), a = TENSOR(graph, "a"), y = OUTPUT(graph, "y");
    devpool_tensor v = TENSOR(graph, "v", .view_of = a), p = TENSOR(graph, "p", .in_place_of = a);
    REFUSES_TENSOR(graph, "has no name", .name = "");
    REFUSES_TENSOR(graph, "longer than 255", .name = long_name);
    REFUSES_TENSOR(graph, "7 is not a role", .name = "t", .role = 7);
    REFUSES_TENSOR(graph, "tensor 6, which is not", .name = "t", .view_of = 6);
    REFUSES_TENSOR(graph, "both", .name = "t", .view_of = a, .in_place_of = a);
    REFUSES_TENSOR(graph, "no view_of", .name = "t", .view = take_slice);
    REFUSES_TENSOR(graph, "input 't'", .name = "t", .role = DEVPOOL_TENSOR_INPUT, .view_of = x);

    REFUSES_NODE(graph, "'bad' has no launch", READS(x));
    REFUSES_NODE(graph, "unknown flag", .launch = launch_copy, .flags = 64);
    REFUSES_NODE(graph, "none to measure", .launch = launch_copy, .fill = fill_nothing);
    REFUSES_NODE(graph, "no infer callback", .launch = launch_copy, WRITES(a));
    REFUSES_NODE(graph, "list of inputs is NULL", .launch = launch_copy, .input_count = 1);
    REFUSES_NODE(graph, "at most", .launch = launch_copy, .input_count = SIZE_MAX);
    REFUSES_NODE(graph, "input 1 is tensor 0", .launch = launch_copy, READS(x, 0));
    REFUSES_NODE(graph, "'x', which is an input", .launch = launch_copy, READS(x), WRITES(a, x));
    REFUSES_NODE(graph, "'v', which is a view", .launch = launch_copy, READS(x), WRITES(y, v));
    REFUSES_NODE(graph, "'a' twice", .launch = launch_copy, READS(x), WRITES(a, a));
    REFUSES_NODE(graph, "not among its inputs", .launch = launch_copy, READS(x), WRITES(p));
    NODE(graph, "first", READS(x), WRITES(a));
    REFUSES_NODE(graph, "'first' writes already", .launch = launch_copy, READS(x), WRITES(y, a));
    devpool_node last = NODE(graph, "last", READS(v), WRITES(y));
    OK(devpool_graph_remove_node(graph, last));
    FAILS(devpool_graph_remove_node(graph, last), INVALID, "'last' has been removed");
    FAILS(devpool_graph_remove_node(graph, 9), INVALID, "not in the graph");
    NODE(graph, long_name + 1, READS(v), WRITES(y));

    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    ck_assert_uint_eq(set_up(runner, 10).node_count, 2);
    ck_assert_str_eq(node_stats(runner, 1).name, long_name + 1);
    OK(devpool_runner_destroy(runner));
}

START_TEST(bad_options_are_refused)
{
    begin_on(1);
    devpool_graph *graph = new_chain();
    devpool_runner *other = new_runner(new_chain(), NO_OPTIONS);
    expect_no_runner(graph, (devpool_runner_options){.flags = 256}, "unknown flag");
    expect_no_runner(graph, (devpool_runner_options){.cache_capacity = SIZE_MAX}, "at most 4096");
    expect_no_runner(graph, (devpool_runner_options){.runs_in_flight = SIZE_MAX}, "at most 65536");
    expect_no_runner(graph, (devpool_runner_options){.pool = pool_of(gpu)}, "not on cpu");
    expect_no_runner(graph, (devpool_runner_options){.dump_node = "link0"}, "dump_directory");
    expect_no_runner(graph, (devpool_runner_options){.dump_directory = ""}, "empty");
    expect_no_runner(graph, (devpool_runner_options){.dump_directory = ".", .dump_node = "link9"},
                     "no node 'link9'");
    device = gpu;
    expect_no_runner(graph, (devpool_runner_options){.share_workspace_with = other}, "is on cpu");
    expect_no_runner(graph,
                     (devpool_runner_options){.share_workspace_with = other, .pool = pool_of(gpu)},
                     "same pool");
    FAILS(devpool_runner_create("gpu:99", graph, NULL, &other), NO_DEVICE, NULL);
    FAILS(devpool_runner_setup(NULL, NULL, 0, NULL, NULL), INVALID, "NULL");
    FAILS(devpool_runner_setup(other, NULL, 0, NULL, NULL), INVALID, "1 inputs, but 0");
    FAILS(devpool_runner_get_node_stats(other, 0, NULL), INVALID, "no set-up");
    OK(devpool_runner_destroy(other));
    OK(devpool_graph_destroy(graph));
}

START_TEST(a_read_before_any_write_names_the_node)
{
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x"), a = TENSOR(graph, "a"), y = OUTPUT(graph, "y");
    expect_no_runner(graph, NO_OPTIONS, "output 'y' would hold nothing");
    NODE(graph, "hasty\033[2J", READS(x, TENSOR(graph, "v", .view_of = a)), WRITES(y));
    expect_no_runner(graph, NO_OPTIONS,
                     "node 'hasty?[2J' reads 'v' before any write: no node writes 'a'");
    OK(devpool_graph_destroy(graph));
}

START_TEST(a_cycle_names_its_nodes)
{
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x"), a = TENSOR(graph, "a"), b = TENSOR(graph, "b");
    NODE(graph, "outside", READS(b), WRITES(OUTPUT(graph, "y")));
    devpool_node add = NODE(graph, "add", READS(x, b), WRITES(a));
    NODE(graph, "mul", READS(a), WRITES(b));
    expect_no_runner(graph, NO_OPTIONS,
                     "node 'mul' is in a cycle: it reads 'a' from node 'add', which reads 'b' from "
                     "node 'mul'");
    OK(devpool_graph_remove_node(graph, add));
    NODE(graph, "self", READS(a), WRITES(a));
    expect_no_runner(graph, NO_OPTIONS, "node 'self' is in a cycle");
    OK(devpool_graph_destroy(graph));
}

START_TEST(an_in_place_result_cannot_destroy_what_is_needed)
{
    static const char *const words[] = {
        ("node 'relu' is in a cycle: it overwrites 'a' that is still needed by node 'add', which "
         "reads 'p' from node 'relu'"),
        "node 'relu' writes 'p' in place, over output 'y'", "still needed by node 'gelu'",
        "node 'relu' writes 'p' and 'q' over the same bytes"};
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor a = TENSOR(graph, "a"), p = TENSOR(graph, "p", .in_place_of = a);
    devpool_tensor q = TENSOR(graph, "q", .in_place_of = a);
    NODE(graph, "make", READS(INPUT(graph, "x")), WRITES(a));
    NODE(graph, "relu", READS(a), .outputs = TENSORS(p, q), .output_count = _i == 3 ? 2 : 1);
    if (_i == 0)
        NODE(graph, "add", READS(p, a), WRITES(OUTPUT(graph, "y")));
    else if (_i == 1)
        OUTPUT(graph, "y", .view_of = a);
    else if (_i == 2)
        NODE(graph, "gelu", READS(a), WRITES(q));
    expect_no_setup(graph, bytes_shape(100), words[_i]);
}

START_TEST(nodes_keep_their_order_unless_one_needs_another)
{
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x"), a = TENSOR(graph, "a"), b = TENSOR(graph, "b");
    devpool_tensor q = TENSOR(graph, "q", .view_of = a, .view = take_slice, .arg = &(slice){0, 8});
    devpool_tensor k = TENSOR(graph, "k", .view_of = a, .view = take_slice, .arg = &(slice){8, 8});
    NODE(graph, "early", READS(x), WRITES(TENSOR(graph, "unread")));
    NODE(graph, "rotate", READS(q, b), WRITES(TENSOR(graph, "p", .in_place_of = q)));
    NODE(graph, "reads_k", READS(k), .launch = launch_nothing);
    NODE(graph, "reads_q", READS(q), .launch = launch_nothing);
    NODE(graph, "make_b", READS(x), WRITES(b));
    NODE(graph, "make_a", READS(x), WRITES(a));
    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    expect_order(runner, 16, "early make_a reads_q make_b rotate reads_k");
    OK(devpool_runner_destroy(runner));
}

START_TEST(bad_shapes_are_refused_by_name)
{
    struct {
        devpool_shape shape;
        slice part;
        const char *words;
    } bad[] = {
        {{DEVPOOL_UINT8, 9, {1}}, {0, 0}, "node 'n': the shape of 'a' has no rank"},
        {{99, 1, {1}}, {0, 0}, "no known type"},
        {{DEVPOOL_FLOAT32, 2, {1ull << 32, 1ull << 32}}, {0, 0}, "256 TiB"},
        {{DEVPOOL_UINT8, 2, {0, SIZE_MAX}}, {0, 0}, "negative"},
        {{DEVPOOL_INT32, 1, {4}}, {8, 12}, "'v', int32[3] of 12 bytes at offset 8, does not fit"},
        {{DEVPOOL_INT32, 1, {4}}, {SIZE_MAX - 3, 8}, "does not fit"},
        {{DEVPOOL_INT32, 1, {4}}, {2, 4}, "not a whole element"}};
    begin_on(1);
    for (size_t i = 0; i < COUNT(bad); i++) {
        devpool_graph *graph = new_graph();
        devpool_tensor a = TENSOR(graph, "a");
        NODE(graph, "n", READS(INPUT(graph, "x")), WRITES(a), .infer = infer_given,
             .arg = &bad[i].shape);
        OUTPUT(graph, "v", .view_of = a, .view = take_slice, .arg = &bad[i].part);
        expect_no_setup(graph, bytes_shape(1), bad[i].words);
        EXPECT((devpool_shape_bytes(&bad[i].shape) == SIZE_MAX) == (i < 4));
    }
    expect_no_setup(new_chain(), bad[2].shape, "the shape of 'x' holds more than");

    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x");
    NODE(graph, "grow", READS(x), WRITES(TENSOR(graph, "p", .in_place_of = x)),
         .infer = infer_given, .arg = &bad[4].shape);
    expect_no_setup(graph, bytes_shape(15), "node 'grow': 'p', int32[4] of 16 bytes");
}

static devpool_status infer_picky(const devpool_node_call *call, devpool_shape *outputs)
{
    (void)outputs;
    return call->input_shapes->dims[0] == 1 ? DEVPOOL_ERROR_INVALID : DEVPOOL_OK;
}

static devpool_status measure_picky(const devpool_node_call *call, size_t *scratch,
                                    size_t *parameters)
{
    size_t size = call->output_shapes->dims[0];
    *scratch = size == 2 ? SIZE_MAX : 0;
    *parameters = size == 3 ? SIZE_MAX : size == 4;
    return size == 5 ? devpool_graph_create(NULL) : DEVPOOL_OK;
}

START_TEST(callbacks_that_fail_name_their_node)
{
    static const char *const words[] = {
        "node 'picky' could not infer its outputs from uint8[1]: invalid argument",
        "bytes of scratch", "more than 1 GiB", "no fill callback",
        "its scratch and parameters from uint8[5]: devpool_graph_create: graph is NULL"};
    begin_on(1);
    for (size_t i = 0; i < COUNT(words); i++) {
        devpool_graph *graph = new_graph();
        NODE(graph, "picky", READS(INPUT(graph, "x")), WRITES(OUTPUT(graph, "y")),
             .infer = infer_picky, .measure = measure_picky);
        expect_no_setup(graph, bytes_shape(i + 1), words[i]);
    }
}

START_TEST(a_chain_needs_two_tensors_and_one_scratch)
{
    begin_on(0);
    devpool_shape input = {DEVPOOL_FLOAT32, 2, {512, 512, 77}}, output;
    devpool_setup_info info = {.struct_size = sizeof info};
    devpool_runner *runner =
        new_runner(new_chain(), (devpool_runner_options){.search_ms = _i * 500ull});
    uint64_t calls = dp_sim_read(0).calls;
    OK(devpool_runner_setup(runner, &input, 1, &output, &info));
    EXPECT(output.type == input.type && output.rank == 2 && output.dims[1] == 512);
    ck_assert_uint_eq(info.parameter_bytes, LINKS * 64);
    ck_assert_uint_eq(info.workspace_bytes, 3 * MIB + 512);
    ck_assert_uint_eq(info.lower_bound_bytes, info.workspace_bytes);
    ck_assert_uint_eq(info.unshared_bytes, (2 * LINKS - 1) * MIB + 512);
    ck_assert_uint_eq(node_stats(runner, 2).scratch_bytes, MIB);
    EXPECT(info.setup_ns > 0 && info.setup_ns == runner_stats(runner).setup_ns);
    ck_assert_uint_eq(dp_sim_read(0).calls, calls);
    FAILS(devpool_runner_get_node_stats(runner, LINKS, NULL), INVALID, "has 6");
    OK(devpool_runner_destroy(runner));
    end_all();
}

START_TEST(an_output_that_is_a_whole_intermediate_holds_it)
{
    begin_on(1);
    devpool_graph *graph = new_graph();
    devpool_tensor a = TENSOR(graph, "a"), p = TENSOR(graph, "p", .in_place_of = a);
    NODE(graph, "make", READS(INPUT(graph, "x")), WRITES(a));
    NODE(graph, "relu", READS(a), WRITES(p));
    OUTPUT(graph, "y", .view_of = p);
    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    ck_assert_uint_eq(set_up(runner, MIB).workspace_bytes, 0);
    OK(devpool_runner_destroy(runner));
}

START_TEST(the_cache_drops_the_shape_that_was_used_longest_ago)
{
    static const struct {
        size_t size, hits, evictions;
    } steps[] = {{100, 0, 0}, {200, 0, 0}, {100, 1, 0}, {300, 1, 1}, {100, 2, 1}, {200, 2, 2}};
    begin_on(1);
    devpool_runner *runner = new_runner(new_chain(), (devpool_runner_options){.cache_capacity = 2});
    for (size_t i = 0; i < COUNT(steps); i++) {
        set_up(runner, steps[i].size);
        devpool_runner_stats stats = runner_stats(runner);
        EXPECT(stats.cache_hits == steps[i].hits && stats.cache_misses == i + 1 - steps[i].hits);
        EXPECT(stats.cache_evictions == steps[i].evictions && stats.cached_setups <= 2);
    }
    /* Dimensions past the rank do not count, a type does, and a failure evicts nothing. */
    OK(devpool_runner_setup(runner, &(devpool_shape){DEVPOOL_UINT8, 1, {200, 5}}, 1, NULL, NULL));
    FAILS(devpool_runner_setup(runner, &(devpool_shape){.rank = 99}, 1, NULL, NULL), INVALID, NULL);
    set_up(runner, 100);
    ck_assert_uint_eq(runner_stats(runner).cache_hits, 4);
    OK(devpool_runner_setup(runner, &(devpool_shape){DEVPOOL_INT8, 1, {100}}, 1, NULL, NULL));
    ck_assert_uint_eq(runner_stats(runner).cache_hits, 4);
    OK(devpool_runner_destroy(runner));
}

/* In the chain, node n reads tensor n and writes the next. */
static devpool_status rewrite_chain(void *arg, const devpool_shape *shapes, size_t count,
                                    devpool_graph *graph)
{
    ++*(int *)arg;
    EXPECT(count == 1);
    FAILS(devpool_graph_destroy(graph), INVALID, "belongs to the runner");
    REFUSES_TENSOR(graph, "cannot add inputs", .name = "z", .role = DEVPOOL_TENSOR_OUTPUT);
    if (shapes->dims[0] > 1000)
        return DEVPOOL_OK;
    OK(devpool_graph_remove_node(graph, 2));
    OK(devpool_graph_remove_node(graph, 3));
    if (shapes->dims[0] == 1)
        return devpool_graph_remove_node(graph, 3);
    if (shapes->dims[0] > 2)
        NODE(graph, "fused", READS(TENSOR(graph, "flat", .view_of = 2)), WRITES(4));
    return DEVPOOL_OK;
}

START_TEST(a_callback_changes_the_graph_for_some_shapes)
{
    int calls = 0;
    begin_on(_i);
    devpool_runner *runner = new_runner(
        new_chain(), (devpool_runner_options){.rewrite = rewrite_chain, .rewrite_arg = &calls});
    char *x = device_bytes(2 * KIB, 0), *y = device_bytes(2 * KIB, 9);
    for (int round = 0; round < 2; round++) {
        expect_order(runner, 64, "link0 fused link3 link4 link5");
        OK(run_chain(runner, 64, x, y, 10));
        expect_bytes(y, (uint64_t[]){10, 0, 0, 13, 14, 15, 0, 0}, 64);
        OK(run_chain(runner, 2 * KIB, x, y, 20));
        expect_chain(y, 2 * KIB, 0, 20);
    }
    ck_assert_int_eq(calls, 2);
    FAILS(run(runner, 1, x, y), INVALID, "could not be rewritten: node 'link2' has been removed");
    FAILS(run(runner, 2, x, y), INVALID, "node 'link3' reads 'link2' before any write");
    FAILS(run(runner, SIZE_MAX, x, y), INVALID, "the shape of 'x'");
    ck_assert_int_eq(calls, 4);
    OK(devpool_runner_destroy(runner));
    end_all();
}

START_TEST(a_long_graph_added_backwards_is_ordered)
{
    const devpool_tensor length = 20000;
    begin_on(1);
    devpool_graph *graph = new_graph();
    INPUT(graph, "x");
    for (devpool_tensor t = 1; t <= length; t++)
        TENSOR(graph, "t", .in_place_of = t % 1000 == 1 ? 0 : t);
    for (devpool_tensor t = length; t; t--)
        NODE(graph, t == 1 ? "first" : "later", READS(t), WRITES(t + 1));
    devpool_runner *runner = new_runner(graph, NO_OPTIONS);
    ck_assert_uint_eq(set_up(runner, KIB).workspace_bytes, 2 * KIB);
    ck_assert_str_eq(node_stats(runner, 0).name, "first");
    OK(devpool_runner_destroy(runner));
}

int main(void)
{
    const test_case cases[] = {
        {bad_tensors_and_nodes_are_refused_and_change_nothing, SIM_ONLY, 0},
        {bad_options_are_refused, SIM_ONLY, 0},
        {a_read_before_any_write_names_the_node, SIM_ONLY, 0},
        {a_cycle_names_its_nodes, SIM_ONLY, 0},
        {an_in_place_result_cannot_destroy_what_is_needed, SIM_ONLY, 4},
        {nodes_keep_their_order_unless_one_needs_another, SIM_ONLY, 0},
        {bad_shapes_are_refused_by_name, SIM_ONLY, 0},
        {callbacks_that_fail_name_their_node, SIM_ONLY, 0},
        {a_chain_needs_two_tensors_and_one_scratch, SIM_ONLY, 2},
        {an_output_that_is_a_whole_intermediate_holds_it, SIM_ONLY, 0},
        {the_cache_drops_the_shape_that_was_used_longest_ago, SIM_ONLY, 0},
        {a_callback_changes_the_graph_for_some_shapes, SIM_ONLY, 2},
        {a_long_graph_added_backwards_is_ordered, SIM_ONLY, 0},
    };
    return run_tests("runner set-ups", cases, COUNT(cases));
}
