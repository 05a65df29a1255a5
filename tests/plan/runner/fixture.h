/* What the runner's tests share. Their nodes only fill and copy bytes, which the host, the
 * simulated card and a real one can all do. Each function fails the case if its call fails. */
#ifndef TESTS_RUNNER_FIXTURE_H
#define TESTS_RUNNER_FIXTURE_H

#include "buffer/fixture.h"
#include "core/error.h"
#include <devpool/runner.h>

/* The device under test, and a queue of it; NULL on the host. */
extern const char *device;
extern devpool_queue *queue;

/* Starts a case on the card, for an even `variant`, or else on the cpu. */
void begin_on(int variant);

/* Waits for the card, frees all that `device_bytes` gave, and then does as `end`. */
void end_all(void);

/* Memory of the device, set to `byte`. */
char *device_bytes(size_t size, unsigned char byte);
void free_device_bytes(void);
/* These wait for the queue. The caller frees what `fetch` gives. */
void put(void *to, const void *from, size_t size);
void *fetch(const void *from, size_t size);
void expect_bytes(const void *on_device, const void *wanted, size_t size);

/* The work of a node. */
devpool_status copy_in(const devpool_node_call *call, void *to, const void *from, size_t size);
devpool_status fill_in(const devpool_node_call *call, void *to, unsigned char byte, size_t size);
devpool_status launch_copy(const devpool_node_call *call); /* input 0 to output 0, as fits */
devpool_status launch_nothing(const devpool_node_call *call);

devpool_shape bytes_shape(size_t size);
devpool_graph *new_graph(void);
devpool_tensor add_tensor(devpool_graph *graph, devpool_tensor_desc desc);
devpool_node add_node(devpool_graph *graph, devpool_node_desc desc); /* launch_copy by default */

#define INPUT(graph, text)                                                                         \
    add_tensor(graph, (devpool_tensor_desc){.name = (text), .role = DEVPOOL_TENSOR_INPUT})
#define OUTPUT(graph, text, ...)                                                                   \
    add_tensor(graph,                                                                              \
               (devpool_tensor_desc){.role = DEVPOOL_TENSOR_OUTPUT, .name = text, __VA_ARGS__})
#define TENSOR(graph, text, ...) add_tensor(graph, (devpool_tensor_desc){.name = text, __VA_ARGS__})
#define NODE(graph, text, ...) add_node(graph, (devpool_node_desc){.name = text, __VA_ARGS__})
#define TENSORS(...) ((const devpool_tensor[]){__VA_ARGS__})
#define READS(...) .inputs = TENSORS(__VA_ARGS__), .input_count = COUNT(TENSORS(__VA_ARGS__))
#define WRITES(...) .outputs = TENSORS(__VA_ARGS__), .output_count = COUNT(TENSORS(__VA_ARGS__))

/* A view callback, whose `arg` is a slice in bytes. */
typedef struct slice {
    size_t offset, size;
} slice;
devpool_status take_slice(void *arg, const devpool_shape *base, devpool_shape *view,
                          size_t *offset);

/* An infer callback that gives output 0 the shape at the node's `arg`. */
devpool_status infer_given(const devpool_node_call *call, devpool_shape *outputs);

/* Destroys the graph, which the runner has copied. */
devpool_runner *new_runner(devpool_graph *graph, devpool_runner_options options);
devpool_runner_stats runner_stats(devpool_runner *runner);
devpool_node_stats node_stats(devpool_runner *runner, size_t position);
devpool_setup_info set_up(devpool_runner *runner, size_t input_bytes);

/* Runs a graph of one input and one output, on `queue` unless `args` names another. */
devpool_status run_with(devpool_runner *runner, size_t size, const void *input, void *output,
                        devpool_run_args args);
devpool_status run(devpool_runner *runner, size_t size, const void *input, void *output);

/* A chain of nodes "link0" and on. Each passes its input on through its scratch, and then stamps
 * word i of it with its parameters: the run's `arg`, plus i. */
#define LINKS 6
devpool_graph *new_chain(void);
devpool_status run_chain(devpool_runner *runner, size_t size, const void *input, void *output,
                         uintptr_t stamp);
/* For an input that held only `byte`. */
void expect_chain(const void *output, size_t size, unsigned char byte, uintptr_t stamp);

#endif
