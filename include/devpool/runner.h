/* The graph runner: describe tensors and nodes once, then run them from one planned workspace.
 * docs/runner.md is the guide.
 *
 * A graph is for one thread at a time. Calls on a runner are thread-safe and take turns, also with
 * those on runners that share its workspace; one made from a callback of such a call fails with
 * BUSY. Any call may fail with INVALID or OUT_OF_MEMORY, and a runner's with DRIVER or FORKED. */
#ifndef DEVPOOL_RUNNER_H
#define DEVPOOL_RUNNER_H

#include <devpool/buffer.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct devpool_graph devpool_graph;
typedef struct devpool_runner devpool_runner;

/* A graph numbers its tensors and its nodes from 1. 0 names none. */
typedef uint32_t devpool_tensor;
typedef uint32_t devpool_node;

#define DEVPOOL_MAX_RANK 8
#define DEVPOOL_MAX_NAME 255 /* bytes */
/* Of a workspace, and of the tensors and scratch in it. */
#define DEVPOOL_RUNNER_ALIGNMENT 256

/* A dense array in row-major order. An element of arrays, so it will never grow. */
typedef struct devpool_shape {
    devpool_type type;
    unsigned rank;                 /* 0 is a single element */
    size_t dims[DEVPOOL_MAX_RANK]; /* those past `rank` are ignored */
} devpool_shape;

/* The bytes of such an array, or SIZE_MAX if the shape is not valid or holds over 256 TiB. */
DEVPOOL_API size_t devpool_shape_bytes(const devpool_shape *shape);

/* Describing a graph. */

typedef enum devpool_tensor_role {
    DEVPOOL_TENSOR_INTERMEDIATE = 0, /* lives in the workspace */
    DEVPOOL_TENSOR_INPUT = 1,        /* a run gives its shape and address; weights are inputs too */
    DEVPOOL_TENSOR_OUTPUT = 2        /* a run gives its address */
} devpool_tensor_role;

/* Says which bytes of `base` a view is. It starts as the whole of it. Called at set-up. */
typedef devpool_status (*devpool_view_callback)(void *arg, const devpool_shape *base,
                                                devpool_shape *view, size_t *offset_bytes);

typedef struct devpool_tensor_desc {
    size_t struct_size; /* set by the caller */
    const char *name;
    devpool_tensor_role role;
    /* Part or all of another tensor's bytes, under another shape. No node writes a view. */
    devpool_tensor view_of;
    devpool_view_callback view; /* NULL for the whole, with the same shape */
    void *arg;                  /* for `view` */
    /* Written over the start of this tensor, which its node must read, and no larger than it. */
    devpool_tensor in_place_of;
} devpool_tensor_desc;

/* What a node's callbacks are told. It and all it points to are valid only during the callback. */
typedef struct devpool_node_call {
    size_t struct_size; /* set by the library */
    const char *name;
    void *arg; /* the node's */
    size_t input_count, output_count;
    const devpool_shape *input_shapes;
    const devpool_shape *output_shapes;    /* from `measure` on */
    size_t scratch_bytes, parameter_bytes; /* from `fill` on */

    /* Only in a run. Whatever has no bytes is at NULL. */
    const void *const *inputs;
    void *const *outputs;
    void *scratch;               /* undefined at the launch, and lost after the node */
    const void *parameters;      /* on the device, aligned to 64 bytes */
    const void *host_parameters; /* the same bytes, for `launch` itself to read */
    devpool_queue *queue;        /* NULL on the host */
    devpool_stream stream;       /* the queue's */
    void *run_arg;
} devpool_node_call;

/* `fill` is called at set-up, with no addresses, and what it wrote serves every run. */
#define DEVPOOL_NODE_FILL_ONCE 0x1u
/* The node's outputs may hold NaN or infinity, as a mask does. */
#define DEVPOOL_NODE_ALLOW_NONFINITE 0x2u

/* A callback that fails ends the set-up or the run with its status, and the node is named. */
typedef struct devpool_node_desc {
    size_t struct_size; /* set by the caller */
    const char *name;
    const devpool_tensor *inputs;
    size_t input_count;
    const devpool_tensor *outputs;
    size_t output_count;

    /* At set-up, and optional. Each output starts with the shape of the tensor that it overwrites,
     * or else of the first input. Both sizes start at 0. */
    devpool_status (*infer)(const devpool_node_call *call, devpool_shape *outputs);
    devpool_status (*measure)(const devpool_node_call *call, size_t *scratch_bytes,
                              size_t *parameter_bytes);
    /* In each run before any launch, if the node has parameter bytes. They start as zeros. */
    devpool_status (*fill)(const devpool_node_call *call, void *parameters);
    /* Queues the node's work on `call->stream` or, on the host, does it. */
    devpool_status (*launch)(const devpool_node_call *call);
    void *arg;
    unsigned flags;
} devpool_node_desc;

/* Makes an empty graph, which the caller owns. It takes up to 2^20 tensors and as many nodes. */
DEVPOOL_API devpool_status devpool_graph_create(devpool_graph **graph);

/* NULL is allowed. */
DEVPOOL_API devpool_status devpool_graph_destroy(devpool_graph *graph);

/* Adds a tensor, and copies its name. Runs list inputs, and outputs, in the order of adding. */
DEVPOOL_API devpool_status devpool_graph_add_tensor(devpool_graph *graph,
                                                    const devpool_tensor_desc *desc,
                                                    devpool_tensor *tensor);

/* Adds a node, and copies its name and lists. A tensor has one writer. Nodes run in the order of
 * adding, except that one goes ahead of any that needs it. `node` may be NULL. */
DEVPOOL_API devpool_status devpool_graph_add_node(devpool_graph *graph,
                                                  const devpool_node_desc *desc,
                                                  devpool_node *node);

/* Takes a node out, so that others may write its outputs. No number changes. */
DEVPOOL_API devpool_status devpool_graph_remove_node(devpool_graph *graph, devpool_node node);

/* Runners. */

/* Changes a copy of the graph that serves these shapes alone, at their set-up. It may remove and
 * add nodes, and add intermediates. The copy belongs to the runner. */
typedef devpool_status (*devpool_rewrite_callback)(void *arg, const devpool_shape *input_shapes,
                                                   size_t input_count, devpool_graph *graph);

/* Measures each node's time on the card with events. */
#define DEVPOOL_RUNNER_TIME_NODES 0x1u
/* A run fails with INVALID at the first node that writes just outside an output or its scratch. */
#define DEVPOOL_RUNNER_CHECK_BOUNDS 0x2u
/* A run fails with INVALID at the first node whose output holds NaN or infinity. */
#define DEVPOOL_RUNNER_CHECK_FINITE 0x4u

/* In every option, zero is the default. */
typedef struct devpool_runner_options {
    size_t struct_size; /* set by the caller */
    const char *name;   /* of a run's NVTX range, and the start of dumps' names; "graph" */
    unsigned flags;
    devpool_pool *pool; /* of the device, which must outlive the runner; its default pool */
    /* Uses one workspace with this runner, from its pool. Either may be destroyed first. */
    devpool_runner *share_workspace_with;
    size_t cache_capacity; /* set-ups kept, up to 4096; 16 */
    /* Runs that can be queued before one waits for a place for its parameters, up to 65536. The
     * default is 128, or as many as fit in 16 MiB, but at least 2. */
    size_t runs_in_flight;
    uint64_t search_ms; /* for the planner's exact search in each set-up; the heuristic alone */
    devpool_rewrite_callback rewrite;
    void *rewrite_arg;
    const char *dump_directory; /* each run writes tensors and parameters here as .npy; none */
    const char *dump_node;      /* only those of the nodes of this name; all */
} devpool_runner_options;

/* Makes a runner, which the caller owns, of a copy of `graph`. The device is a card, "cpu" or
 * "pinned"; NULL is the current GPU. `options` may be NULL. A read before any write, a cycle or an
 * output with no writer is refused here or, with `rewrite`, at set-up.
 * Errors: NO_DEVICE, UNSUPPORTED (a registered context), SYSTEM (the dump directory). */
DEVPOOL_API devpool_status devpool_runner_create(const char *device, const devpool_graph *graph,
                                                 const devpool_runner_options *options,
                                                 devpool_runner **runner);

/* Queued runs still complete, and captured ones can still be launched. NULL is allowed. */
DEVPOOL_API devpool_status devpool_runner_destroy(devpool_runner *runner);

typedef struct devpool_setup_info {
    size_t struct_size;       /* set by the caller */
    size_t workspace_bytes;   /* for the intermediates, the scratch and the parameters */
    size_t lower_bound_bytes; /* no plan for this order of nodes is smaller */
    size_t unshared_bytes;    /* what the same would take if nothing were reused */
    size_t parameter_bytes;   /* in each run's one copy */
    size_t node_count;
    uint64_t setup_ns; /* what making this set-up took */
} devpool_setup_info;

/* Finds the set-up for these shapes in the cache, or makes it. Touches no device. A run does this
 * by itself. `output_shapes` has room for the graph's outputs; it and `info` may be NULL. */
DEVPOOL_API devpool_status devpool_runner_setup(devpool_runner *runner,
                                                const devpool_shape *input_shapes,
                                                size_t input_count, devpool_shape *output_shapes,
                                                devpool_setup_info *info);

typedef struct devpool_run_args {
    size_t struct_size; /* set by the caller */
    const devpool_shape *input_shapes;
    const void *const *inputs; /* changed only by results that are in place of them */
    size_t input_count;
    void *const *outputs; /* each with room for the shape that set-up gives */
    size_t output_count;
    /* The caller's workspace, which must last as long as the run or the CUDA graph that it is
     * captured into. NULL takes one from the pool. */
    void *workspace;
    size_t workspace_bytes;
    devpool_queue *queue; /* NULL is the active queue of the runner's card, or the host */
    void *arg;            /* the callbacks' `run_arg` */
} devpool_run_args;

/* Queues the parameters' copy and every node. Blocks only when `runs_in_flight` runs are queued,
 * with a check or dumps, and as an allocation does. In a capture, the CUDA graph gets parameters
 * and a pool workspace of its own. If it fails at a node, those before it have been queued.
 * Errors: a callback's, CAPTURE (with a check or dumps), SYSTEM (a dump cannot be written). */
DEVPOOL_API devpool_status devpool_runner_run(devpool_runner *runner, const devpool_run_args *args);

/* Gives the workspace and the pinned buffer back to their pools, after the queued runs. */
DEVPOOL_API devpool_status devpool_runner_trim(devpool_runner *runner);

typedef struct devpool_runner_stats {
    size_t struct_size; /* set by the caller */
    uint64_t runs;      /* that succeeded, captured ones too */
    uint64_t captured_runs;
    uint64_t cache_hits, cache_misses; /* of set-ups and runs */
    uint64_t cache_evictions;
    uint64_t setup_ns;        /* spent on the misses */
    uint64_t allocations;     /* of workspaces and pinned buffers */
    uint64_t parameter_waits; /* runs that found `runs_in_flight` runs queued */
    size_t cached_setups;
    size_t workspace_bytes, pinned_bytes; /* held now */
} devpool_runner_stats;

DEVPOOL_API devpool_status devpool_runner_get_stats(devpool_runner *runner,
                                                    devpool_runner_stats *stats);

typedef struct devpool_node_stats {
    size_t struct_size; /* set by the caller */
    char name[DEVPOOL_MAX_NAME + 1];
    size_t scratch_bytes, parameter_bytes;
    uint64_t launches, host_ns;         /* calls of `launch`, and the time in them */
    uint64_t timed_launches, device_ns; /* on a card, those that were measured with events */
} devpool_node_stats;

/* Of the node that runs at `position`, from 0, in the set-up that was used last, and summed over
 * that set-up's runs. Blocks until a run that is being measured has completed. */
DEVPOOL_API devpool_status devpool_runner_get_node_stats(devpool_runner *runner, size_t position,
                                                         devpool_node_stats *stats);

#ifdef __cplusplus
}
#endif
#endif
