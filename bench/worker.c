/* Replays traces through one allocator for run.py, which keeps it alive because CUDA takes about a
 * second to start. Each line of standard input is a job in JSON, and gets a line in answer. The
 * first line of output describes the device. */
#include "cli/command.h"
#include "cli/message.h"
#include "peers/peer.h"
#include "replay/summary.h"
#include "threads.h"
#include "workload/workload.h"
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

typedef struct loaded_trace {
    struct loaded_trace *next;
    trace trace;
    char path[];
} loaded_trace;

static loaded_trace *loaded_traces;

static devpool_status trace_at(const char *path, const trace **found)
{
    loaded_trace *entry = loaded_traces;
    while (entry && strcmp(entry->path, path) != 0)
        entry = entry->next;
    if (!entry) {
        size_t path_size = strlen(path) + 1;
        entry = malloc(sizeof *entry + path_size);
        devpool_status status =
            entry ? trace_read_rmm(path, NULL, &entry->trace) : dp_fail_metadata();
        if (status != DEVPOOL_OK) {
            free(entry);
            return status;
        }
        memcpy(entry->path, path, path_size);
        entry->next = loaded_traces;
        loaded_traces = entry;
    }
    *found = &entry->trace;
    return DEVPOOL_OK;
}

static devpool_status look_up(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    if (!address)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s", dlerror());
    memcpy(function, &address, sizeof address);
    return DEVPOOL_OK;
}

/* The copy of the library that is linked in here only makes streams and queues work. What is
 * measured is the shared library, as users get it. */
static devpool_status load(const char *path, const char *peer, int gpu, allocator *calls)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%s", dlerror());
    if (!peer) {
#define LOOK_UP(name) DP_TRY(look_up(library, "devpool_" #name, &calls->name));
        ALLOCATOR_CALLS(LOOK_UP)
        return DEVPOOL_OK;
    }
    peer_open_function *open_peer;
    DP_TRY(look_up(library, "peer_open", &open_peer));
    const char *problem = open_peer(peer, gpu, calls);
    return problem ? dp_fail(DEVPOOL_ERROR_DRIVER, "%s: %s", peer, problem) : DEVPOOL_OK;
}

static void answer(json_t *report)
{
    json_print(report, 0);
    fflush(stdout);
}

/* Lets all workers read side by side. A trace that cannot be read fails its own job later. */
static void read_ahead(const json_t *job)
{
    const trace *ignored;
    EACH_AT (path, job, "read")
        if (json_is_string(path))
            trace_at(json_string_value(path), &ignored);
    answer(json_report());
}

static devpool_status run_job(json_t *job, replay_options options)
{
    const char *path;
    double limit_ratio;
    int passes, raw, verify, busy_us, tail, threads, pinned;
    json_error_t error;
    if (json_unpack_ex(job, &error, JSON_STRICT, "{ss sF si sb sb si sb si sb}", "trace", &path,
                       "limit_ratio", &limit_ratio, "passes", &passes, "raw", &raw, "verify",
                       &verify, "busy_us", &busy_us, "tail", &tail, "threads", &threads, "pinned",
                       &pinned) != 0)
        return dp_fail(DEVPOOL_ERROR_INVALID, "bad job: %s", error.text);
    if (limit_ratio < 0 || passes < 1 || passes > REPLAY_MAX_PASSES || busy_us < 0 || threads < 0 ||
        threads > MAX_THREADS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "bad job: a number is out of range");

    DP_TRY(trace_at(path, &options.trace));
    if (pinned)
        DP_TRY(dp_device_get("pinned", &options.device));
    options.sets_limit = true;
    options.limit_bytes = (size_t)(limit_ratio * (double)options.trace->peak_live_bytes);
    options.passes = (size_t)passes;
    options.raw_streams = raw;
    options.verify = verify;
    options.tail = tail;
    options.busy_ns = (uint64_t)busy_us * 1000;

    if (threads) {
        json_t *report;
        DP_TRY(replay_on_threads(&options, (size_t)threads, &report));
        answer(report);
        return DEVPOOL_OK;
    }
    replay_result result;
    replay_run(&options, &result);
    answer(replay_json(path, &options, &result));
    return DEVPOOL_OK;
}

static devpool_status serve(const replay_options *options)
{
    devpool_status status = DEVPOOL_OK;
    char *line = NULL;
    size_t capacity = 0;
    while (status == DEVPOOL_OK && getline(&line, &capacity, stdin) > 0) {
        json_t *job = json_loads(line, 0, NULL);
        if (json_object_get(job, "read"))
            read_ahead(job);
        else
            status = run_job(job, *options);
        json_decref(job);
    }
    free(line);
    return status;
}

static devpool_status start(int argc, char **argv, replay_options *options, allocator *calls)
{
    size_t total_bytes;
    DP_TRY(dp_device_get(argv[1], &options->device));
    const dp_device *device = options->device;
    DP_TRY(dp_device_total(device, &total_bytes));
    if (device->runtime == &dp_gpu_runtime)
        DP_TRY(dp_cuda_workload.select(device->gpu));
    if (argc > 2)
        DP_TRY(load(argv[2], argv[3], device->gpu, calls));

    json_t *report = json_report();
    json_put(report, "description", json_text(device->info.description));
    json_put(report, "total_bytes", json_count(total_bytes));
    answer(report);
    return DEVPOOL_OK;
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 4) {
        message("usage: worker DEVICE [LIBDEVPOOL | PLUGIN PEER]; bench/run.py starts it");
        return EXIT_USAGE;
    }
    allocator calls = linked_allocator;
    replay_options options = {.allocator = &calls};
    devpool_status status = start(argc, argv, &options, &calls);
    if (status == DEVPOOL_OK)
        status = serve(&options);
    if (status == DEVPOOL_OK)
        return EXIT_OK;

    json_t *report = json_report();
    json_put(report, "fatal", json_text(devpool_last_error()));
    answer(report);
    return EXIT_FAULT;
}
