/* A run: turn locations into addresses, fill and send the parameters, launch the nodes. */
#include "plan/runner/runner.h"
#include <string.h>

/* NVTX 3 is only headers. A profiler names its library in the environment, and the first call loads
 * it; without one, every call is a test of a null pointer. */
#if defined(HAVE_CUDA) && __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) ((void)0)
#define nvtxRangePop() ((void)0)
#endif

static char *address_of(const dp_pass *run, dp_location location)
{
    char *start = location.area == DP_IN_WORKSPACE ? run->workspace
                  : location.area == DP_IN_INPUT   ? (char *)run->args.inputs[location.port]
                                                   : run->args.outputs[location.port];
    return start + location.offset;
}

static devpool_status check_addresses(const dp_setup *setup, const char *kind,
                                      const devpool_tensor *tensors, const void *const *addresses,
                                      size_t count)
{
    if (count && !addresses)
        return dp_refuse("the list of %ss is NULL", kind);
    for (size_t i = 0; i < count; i++)
        if (!addresses[i] && setup->values[tensors[i]].bytes)
            return dp_refuse("the address of %s '%s' is NULL", kind,
                             dp_tensor_name(setup->graph, tensors[i]));
    return DEVPOOL_OK;
}

static devpool_status check_memory(const dp_setup *setup, const devpool_run_args *args)
{
    if (args->output_count != setup->graph->output_count)
        return dp_refuse("the graph has %zu outputs, but %zu were given",
                         setup->graph->output_count, args->output_count);
    DP_TRY(check_addresses(setup, "input", setup->inputs, args->inputs, args->input_count));
    DP_TRY(check_addresses(setup, "output", setup->outputs, (const void *const *)args->outputs,
                           args->output_count));
    if (!args->workspace)
        return args->workspace_bytes ? dp_refuse("workspace_bytes is set, but workspace is NULL")
                                     : DEVPOOL_OK;
    if (args->workspace_bytes < setup->info.workspace_bytes)
        return dp_refuse("the workspace has %zu bytes, but these shapes need %zu",
                         args->workspace_bytes, setup->info.workspace_bytes);
    if ((uintptr_t)args->workspace % DEVPOOL_RUNNER_ALIGNMENT)
        return dp_refuse("the workspace at %p is not aligned to %d bytes", args->workspace,
                         DEVPOOL_RUNNER_ALIGNMENT);
    return DEVPOOL_OK;
}

static devpool_status find_queue(dp_pass *run)
{
    uint64_t capture;
    if (!run->runner->gpu)
        return run->args.queue ? dp_refuse("a runner on the host takes no queue") : DEVPOOL_OK;
    DP_TRY(dp_queue_resolve(run->args.queue, run->runner->gpu, &run->args.queue));
    DP_TRY(dp_queue_capture(run->args.queue, &capture));
    run->captured = capture != 0;
    if (capture && dp_runner_debugs(run->runner))
        return dp_fail(
            DEVPOOL_ERROR_CAPTURE,
            "a runner with checks or dumps waits for each node, so it cannot be captured");
    return DEVPOOL_OK;
}

static void bind(const dp_pass *run, devpool_node n)
{
    const dp_setup *setup = run->setup;
    const dp_node *node = &setup->graph->nodes[n];
    dp_step *step = &setup->steps[n];
    devpool_node_call *call = &step->call;
    void **addresses = setup->addresses + node->operands;
    for (size_t i = 0; i < dp_node_operand_count(node); i++) {
        const dp_value *value = &setup->values[setup->graph->operands[node->operands + i]];
        addresses[i] = value->bytes ? address_of(run, value->location) : NULL;
    }
    call->inputs = (const void *const *)addresses;
    call->outputs = addresses + call->input_count;
    if (call->scratch_bytes)
        call->scratch = run->workspace + step->scratch_offset;
    if (call->parameter_bytes) {
        call->parameters = run->workspace + setup->parameter_offset + step->parameter_start;
        call->host_parameters = run->host_parameters + step->parameter_start;
    }
    call->queue = run->args.queue;
    call->stream = call->queue ? call->queue->stream : NULL;
    call->run_arg = run->args.arg;
}

static devpool_status bind_and_fill(const dp_pass *run)
{
    const dp_setup *setup = run->setup;
    if (setup->info.parameter_bytes)
        memcpy(run->host_parameters, setup->parameters, setup->info.parameter_bytes);
    for (size_t i = 0; i < setup->info.node_count; i++) {
        devpool_node n = setup->order[i];
        bind(run, n);
        if (setup->steps[n].call.parameter_bytes &&
            !(setup->graph->nodes[n].desc.flags & DEVPOOL_NODE_FILL_ONCE))
            DP_TRY(dp_step_fill(setup, n, run->host_parameters));
    }
    return DEVPOOL_OK;
}

static devpool_status make_moves(const dp_pass *run, bool before)
{
    for (size_t i = 0; i < run->setup->move_count; i++) {
        const dp_move *move = &run->setup->moves[i];
        char *to = address_of(run, move->to), *from = address_of(run, move->from);
        if (move->before != before || to == from)
            continue;
        if (run->args.queue)
            DP_TRY(devpool_copy(to, from, move->bytes, DEVPOOL_DEVICE_TO_DEVICE, run->args.queue));
        else
            memmove(to, from, move->bytes);
    }
    return DEVPOOL_OK;
}

static devpool_status launch(const dp_setup *setup, devpool_node n)
{
    dp_step *step = &setup->steps[n];
    nvtxRangePushA(step->call.name);
    uint64_t start = dp_now_ns();
    devpool_status status = DP_CALL_USER(setup->graph->nodes[n].desc.launch(&step->call));
    step->host_ns += dp_now_ns() - start;
    step->launches++;
    nvtxRangePop();
    return status == DEVPOOL_OK
               ? status
               : dp_user_failed(status, "node '%s' could not be launched", step->call.name);
}

static devpool_status launch_all(dp_pass *run, bool timed)
{
    bool debugs = dp_runner_debugs(run->runner);
    for (size_t position = 0; position < run->setup->info.node_count; position++) {
        if (debugs)
            DP_TRY(dp_debug_before(run, position));
        if (timed)
            DP_TRY(dp_timers_record(run, position, false));
        DP_TRY(launch(run->setup, run->setup->order[position]));
        if (timed)
            DP_TRY(dp_timers_record(run, position, true));
        if (debugs)
            DP_TRY(dp_debug_after(run, position));
    }
    return DEVPOOL_OK;
}

static devpool_status queue_all(dp_pass *run)
{
    bool timed;
    DP_TRY(dp_timers_begin(run, &timed));
    DP_TRY(dp_pass_take_memory(run));
    DP_TRY(bind_and_fill(run));
    DP_TRY(dp_pass_send_parameters(run));
    DP_TRY(make_moves(run, true));
    DP_TRY(launch_all(run, timed));
    return make_moves(run, false);
}

devpool_status devpool_runner_run(devpool_runner *runner, const devpool_run_args *args)
{
    dp_pass pass = {.runner = runner}, *run = &pass;
    DP_TRY(dp_struct_read(&run->args, sizeof run->args, args, "devpool_run_args"));
    DP_LOCK_RUNNER(runner);
    DP_TRY(find_queue(run));
    DP_TRY(dp_runner_choose(runner, run->args.input_shapes, run->args.input_count));
    run->setup = runner->newest;
    DP_TRY(check_memory(run->setup, &run->args));

    run->number = ++runner->runs_begun;
    nvtxRangePushA(runner->name);
    devpool_status status = queue_all(run);
    dp_debug_end(run);
    dp_pass_leave_memory(run);
    nvtxRangePop();
    runner->stats.runs += status == DEVPOOL_OK;
    runner->stats.captured_runs += status == DEVPOOL_OK && run->captured;
    return status;
}
