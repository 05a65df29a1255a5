/* A set-up: all that follows from a graph and its inputs' shapes, and from no address.
 *
 * It is made in four passes. The nodes are ordered by what they read; shapes are inferred in that
 * order; the nodes are ordered again, now that it is known which bytes in-place results overwrite;
 * and the lifetimes in that order are planned. */
#ifndef DP_PLAN_RUNNER_SETUP_H
#define DP_PLAN_RUNNER_SETUP_H

#include "plan/runner/graph.h"

#define DP_PARAMETER_ALIGNMENT 64
/* Kept free on both sides of whatever nodes write, when bounds are checked. */
#define DP_GUARD_BYTES ((size_t)4096)

typedef enum dp_area {
    DP_IN_WORKSPACE,
    DP_IN_INPUT,
    DP_IN_OUTPUT
} dp_area;

/* An address, once a run has given those of the areas. */
typedef struct dp_location {
    dp_area area;
    uint32_t port;
    size_t offset;
} dp_location;

/* A tensor, for these shapes. */
typedef struct dp_value {
    bool used; /* if not, nothing else here is set */
    devpool_shape shape;
    size_t bytes;
    size_t start; /* in its root */
    dp_location location;
} dp_value;

/* A node, for these shapes. */
typedef struct dp_step {
    devpool_node_call call; /* a run fills in the addresses */
    size_t scratch_offset;  /* in the workspace */
    size_t parameter_start; /* among the parameters */
    uint64_t launches, host_ns, timed_launches, device_ns;
} dp_step;

/* A copy that the runner makes itself. */
typedef struct dp_move {
    dp_location to, from;
    size_t bytes;
    bool before; /* the nodes, rather than after them */
} dp_move;

typedef struct dp_setup {
    struct dp_setup *older; /* in the cache */
    const devpool_graph *graph;
    devpool_graph *rewritten; /* the same, if it is this set-up's own */
    devpool_tensor *inputs, *outputs;

    dp_value *values;    /* by tensor */
    dp_step *steps;      /* by node */
    devpool_node *order; /* info.node_count of them */
    /* Beside the graph's operands, for the steps' calls to point into. */
    devpool_shape *shapes;
    void **addresses;

    dp_move *moves;
    size_t move_count, move_capacity;
    size_t parameter_offset; /* in the workspace */
    char *parameters;        /* what every run's start as */
    devpool_setup_info info;
} dp_setup;

/* setup.c */

devpool_status dp_setup_make(const devpool_graph *graph, const devpool_runner_options *options,
                             const devpool_shape *input_shapes, dp_setup **out);
void dp_setup_free(dp_setup *setup);
bool dp_setup_matches(const dp_setup *setup, const devpool_shape *input_shapes);

/* Calls one of the user's callbacks, so that any last error that it leaves is its own. */
#define DP_CALL_USER(call) (dp_forget_error(), (call))
void dp_forget_error(void);

/* Sets the last error after such a call has failed, and gives a known status other than OK. */
devpool_status dp_user_failed(devpool_status status, const char *format, ...) DP_PRINTF(2);

/* Has a node write its part of all the parameters. */
devpool_status dp_step_fill(const dp_setup *setup, devpool_node node, char *parameters);

/* order.c */

/* Lists the nodes so that each comes after those that it reads from. With `values`, it also comes
 * after those that read what it overwrites. `order` has room for every node, or is NULL. */
devpool_status dp_order_nodes(const devpool_graph *graph, const dp_value *values,
                              devpool_node *order, size_t *count);

/* infer.c: gives the values their shapes, and the steps their calls. */
devpool_status dp_infer(dp_setup *setup, const devpool_shape *input_shapes);

/* layout.c: gives everything its location, and the set-up its sizes and moves. */
devpool_status dp_lay_out(dp_setup *setup, const devpool_runner_options *options);

#endif
