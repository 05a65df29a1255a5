/* The checks for stray writes and for NaN and infinity, on the card and then on the cpu. */
#include "plan/runner/fixture.h"

#define SIZE 1001

/* The node that is to blame, and where it writes one byte. */
typedef struct stray {
    const char *node;
    bool in_scratch;
    ptrdiff_t offset;
    const char *words;
} stray;

static devpool_status measure_some(const devpool_node_call *call, size_t *scratch,
                                   size_t *parameters)
{
    (void)call, (void)parameters;
    *scratch = 100;
    return DEVPOOL_OK;
}

static devpool_status launch_stray(const devpool_node_call *call)
{
    const stray *s = call->run_arg;
    OK(fill_in(call, call->scratch, 3, call->scratch_bytes));
    for (size_t i = 0; i < call->output_count; i++)
        OK(fill_in(call, call->outputs[i], *call->name,
                   devpool_shape_bytes(&call->output_shapes[i])));
    if (strcmp(s->node, call->name) != 0)
        return DEVPOOL_OK;
    return fill_in(call, (char *)(s->in_scratch ? call->scratch : call->outputs[0]) + s->offset, 0,
                   1);
}

START_TEST(a_stray_write_names_its_node)
{
    static const stray strays[] = {
        {"make", false, SIZE, "node 'make' wrote past the end of 'a', uint8[1001] of 1001 bytes"},
        {"make", false, SIZE + 4095, "at byte 5096"},
        {"make", false, -1, "node 'make' wrote before the start of 'a'"},
        {"make", true, 100, "node 'make' wrote past the end of its scratch of 100 bytes"},
        {"halves", false, 20, "node 'halves' wrote past the end of 'q2'"},
        {"halves", false, -1, "before the start of 'q2'"},
        {"update", false, SIZE, "node 'update' wrote past the end of 'x2'"},
        {"last", false, SIZE, "node 'last' wrote past the end of 'y'"}};
    begin_on(_i);
    devpool_graph *graph = new_graph();
    devpool_tensor x = INPUT(graph, "x"), a = TENSOR(graph, "a");
    devpool_tensor q = TENSOR(graph, "q", .view_of = a, .view = take_slice, .arg = &(slice){5, 10});
    devpool_tensor k =
        TENSOR(graph, "k", .view_of = a, .view = take_slice, .arg = &(slice){15, 10});
    devpool_tensor q2 = TENSOR(graph, "q2", .in_place_of = q),
                   k2 = TENSOR(graph, "k2", .in_place_of = k);
    devpool_tensor x2 = TENSOR(graph, "x2", .in_place_of = x);
    NODE(graph, "make", READS(x), WRITES(a), .measure = measure_some, .launch = launch_stray);
    NODE(graph, "halves", READS(q, k), WRITES(q2, k2), .launch = launch_stray);
    NODE(graph, "update", READS(x), WRITES(x2), .launch = launch_stray);
    NODE(graph, "last", READS(x2, q2), WRITES(OUTPUT(graph, "y")), .launch = launch_stray);
    devpool_runner *runner =
        new_runner(graph, (devpool_runner_options){.flags = DEVPOOL_RUNNER_CHECK_BOUNDS});

    char *input = device_bytes(SIZE + 1, 1), *output = device_bytes(SIZE + 1, 2);
    for (size_t i = 0; i < COUNT(strays); i++)
        FAILS(run_chain(runner, SIZE, input, output, (uintptr_t)&strays[i]), INVALID,
              strays[i].words);
    OK(run_chain(runner, SIZE, input, output, (uintptr_t) & (stray){.node = "nobody"}));
    expect_bytes(input + SIZE - 2, "uu\1", 3);
    expect_bytes(output + SIZE - 2, "ll\2", 3);
    OK(devpool_runner_destroy(runner));
    end_all();
}

static devpool_runner *new_copies(unsigned first_flags)
{
    devpool_graph *graph = new_graph();
    devpool_tensor a = TENSOR(graph, "a");
    NODE(graph, "second", READS(a), WRITES(OUTPUT(graph, "y")));
    NODE(graph, "first", READS(INPUT(graph, "x")), WRITES(a), .flags = first_flags);
    return new_runner(graph, (devpool_runner_options){.flags = DEVPOOL_RUNNER_CHECK_FINITE});
}

/* The number is the last of a tensor that takes more than one read. */
START_TEST(the_first_node_that_is_not_finite_is_named)
{
    static const struct {
        devpool_type type;
        size_t size;
        uint64_t largest, infinity, nan;
    } formats[] = {{DEVPOOL_FLOAT16, 2, 0x7bff, 0xfc00, 0x7c01},
                   {DEVPOOL_BFLOAT16, 2, 0x7f7f, 0x7f80, 0xffc0},
                   {DEVPOOL_FLOAT32, 4, 0xff7fffff, 0xff800000, 0x7f800001},
                   {DEVPOOL_COMPLEX64, 4, 0x7f7fffff, 0x7f800000, 0x7fc00000},
                   {DEVPOOL_FLOAT64, 8, 0x7fefffffffffffff, 0xfff0ull << 48, 0x7ff8ull << 48},
                   {DEVPOOL_COMPLEX128, 8, 0x7fefffffffffffff, 0x7ff0ull << 48, UINT64_MAX}};
    const size_t size = MIB + 32;
    char words[64];
    begin_on(_i);
    devpool_runner *strict = new_copies(0), *lenient = new_copies(DEVPOOL_NODE_ALLOW_NONFINITE);
    char *y = device_bytes(size, 0);
    for (size_t i = 0; i < COUNT(formats); i++) {
        size_t part = formats[i].size, count = size / devpool_type_size(formats[i].type);
        devpool_run_args args = {.input_shapes = &(devpool_shape){formats[i].type, 1, {count}}};
        char *x = device_bytes(size, 0), *last = x + size - part;
        put(last, &formats[i].largest, part);
        OK(run_with(strict, 0, x, y, args));
        put(last, &formats[i].infinity, part);
        snprintf(words, sizeof words, "holds infinity at element %zu", count - 1);
        FAILS(run_with(strict, 0, x, y, args), INVALID, words);
        put(last, &formats[i].nan, part);
        FAILS(run_with(strict, 0, x, y, args), INVALID, "holds NaN");
        FAILS(run_with(strict, 0, x, y, args), INVALID, "node 'first' is the first whose output");
        FAILS(run_with(lenient, 0, x, y, args), INVALID, "node 'second'");
        OK(run(strict, size, x, y)); /* as integers */
    }
    OK(devpool_runner_destroy(strict));
    OK(devpool_runner_destroy(lenient));
    end_all();
}

START_TEST(checks_refuse_a_capture_and_leave_it_whole)
{
    void *graph;
    begin_on(0);
    devpool_runner *runner = new_copies(0);
    char *x = device_bytes(KIB, 0);
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    FAILS(run(runner, KIB, x, x), CAPTURE, "cannot be captured");
    OK(work->capture_end(stream_of(queue), &graph));
    OK(work->graph_destroy(graph));
    OK(devpool_runner_destroy(runner));
    end_all();
}

int main(void)
{
    const test_case cases[] = {
        {a_stray_write_names_its_node, ANYWHERE, 2},
        {the_first_node_that_is_not_finite_is_named, ANYWHERE, 2},
        {checks_refuse_a_capture_and_leave_it_whole, SIM_ONLY, 0},
    };
    return run_tests("runner checks", cases, COUNT(cases));
}
