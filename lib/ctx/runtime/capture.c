#include "ctx/runtime/capture.h"

#include "core/error.h"
#include "core/lock.h"
#include <stdlib.h>

/* The caller's stream cannot be asked later whether its capture is still open, since it may be gone
 * by then. So a stream of our own, the probe, joins the capture; it leaves when the capture ends.
 */
typedef struct hold {
    struct hold *next; /* among those with a probe */
    const dp_runtime *runtime;
    int gpu;
    devpool_stream probe;
    atomic_bool gone;
    atomic_int owners; /* the pool, the graph, and the list of probes */
} hold;

atomic_uint dp_captures_announced;

static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
DP_FORK_SAFE_MUTEX(probes_lock, DP_LAYER_CTX);
static hold *probes;

DP_IN_FORKED_CHILD(reset_gate, DP_LAYER_CTX)
{
    pthread_rwlock_init(&gate, NULL);
}

void dp_capture_announce(void)
{
    dp_captures_announced++;
    /* Wait out the calls that began before they could see the announcement. */
    pthread_rwlock_wrlock(&gate);
    pthread_rwlock_unlock(&gate);
}

devpool_status dp_capture_withdraw(void)
{
    unsigned open = dp_captures_announced;
    do {
        if (!open)
            return dp_fail(DEVPOOL_ERROR_INVALID, "no capture has been announced");
    } while (!atomic_compare_exchange_weak(&dp_captures_announced, &open, open - 1));
    return DEVPOOL_OK;
}

bool dp_capture_suspend(void)
{
    if (dp_captures_announced)
        return false;
    pthread_rwlock_rdlock(&gate);
    if (!dp_captures_announced)
        return true;
    pthread_rwlock_unlock(&gate);
    return false;
}

void dp_capture_resume(void)
{
    pthread_rwlock_unlock(&gate);
}

static void drop(hold *h)
{
    if (--h->owners == 0)
        free(h);
}

static void graph_gone(void *arg)
{
    hold *h = arg;
    h->gone = true;
    drop(h);
}

/* Forgets the card's captures that have ended, and tells whether any is open. It is current. */
static bool sweep_probes(const dp_runtime *runtime, int gpu)
{
    bool open = false;
    DP_LOCK_UNTIL_END(&probes_lock);
    for (hold **slot = &probes; *slot;) {
        hold *h = *slot;
        uint64_t capture = 0;
        bool here = h->runtime == runtime && h->gpu == gpu;
        bool capturing =
            here &&
            (runtime->stream_capture(h->probe, &capture) == DEVPOOL_OK ? capture != 0 : !h->gone);
        open |= capturing;
        if (!here || capturing || runtime->stream_destroy(h->probe) != DEVPOOL_OK) {
            slot = &h->next;
        } else {
            *slot = h->next;
            drop(h);
        }
    }
    return open;
}

static devpool_status follow(const dp_runtime *runtime, devpool_stream follower,
                             devpool_stream leader, void *event)
{
    DP_TRY(runtime->event_record(event, leader));
    return runtime->stream_wait(follower, event);
}

/* The probe forks from the stream and joins it again, which adds no node to the graph. */
static devpool_status start_probe(hold *h, devpool_stream stream)
{
    const dp_runtime *runtime = h->runtime;
    void *event;
    DP_TRY(runtime->event_create(&event));
    devpool_status status = runtime->stream_create(false, &h->probe);
    if (status == DEVPOOL_OK) {
        status = follow(runtime, h->probe, stream, event);
        if (status == DEVPOOL_OK)
            status = follow(runtime, stream, h->probe, event);
        h->owners++;
        pthread_mutex_lock(&probes_lock);
        h->next = probes;
        probes = h;
        pthread_mutex_unlock(&probes_lock);
    }
    runtime->event_destroy(event);
    return status;
}

static devpool_status start_hold(hold *h, devpool_stream stream)
{
    sweep_probes(h->runtime, h->gpu);
    h->owners++;
    devpool_status status = h->runtime->graph_retain(stream, graph_gone, h);
    if (status == DEVPOOL_OK)
        return start_probe(h, stream);
    h->owners--;
    return status;
}

devpool_status dp_graph_hold(const dp_runtime *runtime, int gpu, devpool_stream stream, void **out)
{
    hold *h = calloc(1, sizeof *h);
    if (!h)
        return dp_fail_metadata();
    h->runtime = runtime;
    h->gpu = gpu;
    h->owners = 1;
    devpool_status status = DP_ON_GPU(runtime, gpu, start_hold(h, stream));
    if (status == DEVPOOL_OK)
        *out = h;
    else
        drop(h);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): it cannot count atomically */
}

bool dp_graph_done(void *state, void *arg)
{
    (void)state;
    return ((hold *)arg)->gone;
}

void dp_graph_release(void *state, void *arg)
{
    hold *h = arg;
    dp_scope scope;
    (void)state;
    if (h->runtime->enter(h->gpu, &scope) == DEVPOOL_OK) {
        sweep_probes(h->runtime, h->gpu);
        h->runtime->leave(&scope);
    }
    drop(h);
}

static devpool_status fence_all(const dp_runtime *runtime, int gpu, void *event)
{
    if (sweep_probes(runtime, gpu) || !dp_capture_suspend())
        return dp_fail(DEVPOOL_ERROR_CAPTURE,
                       "%s:%d cannot be waited for while a graph capture is open", runtime->name,
                       gpu);
    devpool_status status = event ? runtime->event_record_all(event) : runtime->synchronize();
    dp_capture_resume();
    return status;
}

devpool_status dp_gpu_fence_all(const dp_runtime *runtime, int gpu, void *event)
{
    return DP_ON_GPU(runtime, gpu, fence_all(runtime, gpu, event));
}

devpool_status dp_stream_follow(const dp_runtime *runtime, int gpu, devpool_stream follower,
                                devpool_stream leader)
{
    void *event;
    DP_TRY(runtime->event_create(&event));
    devpool_status status = leader == DEVPOOL_NO_STREAM ? fence_all(runtime, gpu, event)
                                                        : runtime->event_record(event, leader);
    if (status == DEVPOOL_OK)
        status = runtime->stream_wait(follower, event);
    runtime->event_destroy(event);
    return status;
}
