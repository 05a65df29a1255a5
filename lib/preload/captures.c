/* Announcing the program's graph captures, since waiting for a context would ruin them. */
#include "ctx/runtime/capture.h"
#include "preload/accounts.h"
#include <stdlib.h>

typedef struct capture {
    struct capture *next;
    CUstream stream;  /* on which it began */
    pthread_t thread; /* whose per-thread stream that may be */
    CUcontext context;
} capture;

static pthread_mutex_t captures_lock = PTHREAD_MUTEX_INITIALIZER;
static capture *captures;

static CUresult note_beginning(CUresult result, capture *begun, CUstream stream)
{
    if (result != CUDA_SUCCESS) {
        dp_capture_withdraw();
        free(begun);
        return result;
    }
    *begun = (capture){.stream = stream, .thread = pthread_self()};
    dp_cu.CtxGetCurrent(&begun->context);
    DP_LOCK_UNTIL_END(&captures_lock);
    begun->next = captures;
    captures = begun;
    return result;
}

#define BEGIN(stream, call)                                                                        \
    if (!dp_hooks_active())                                                                        \
        return call;                                                                               \
    capture *begun = malloc(sizeof *begun);                                                        \
    if (!begun)                                                                                    \
        return CUDA_ERROR_OUT_OF_MEMORY;                                                           \
    dp_capture_announce();                                                                         \
    return note_beginning(call, begun, stream)

CUresult dp_hook_StreamBeginCapture(CUstream stream)
{
    BEGIN(stream, dp_next.StreamBeginCapture(stream));
}

CUresult dp_hook_StreamBeginCapture_ptsz(CUstream stream)
{
    BEGIN(dp_per_thread(stream), dp_next.StreamBeginCapture_ptsz(stream));
}

CUresult dp_hook_StreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
    BEGIN(stream, dp_next.StreamBeginCapture_v2(stream, mode));
}

CUresult dp_hook_StreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode)
{
    BEGIN(dp_per_thread(stream), dp_next.StreamBeginCapture_v2_ptsz(stream, mode));
}

CUresult dp_hook_StreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *after,
                                           const void *edges, size_t count,
                                           CUstreamCaptureMode mode)
{
    BEGIN(stream, dp_next.StreamBeginCaptureToGraph(stream, graph, after, edges, count, mode));
}

CUresult dp_hook_StreamBeginCaptureToGraph_ptsz(CUstream stream, CUgraph graph,
                                                const CUgraphNode *after, const void *edges,
                                                size_t count, CUstreamCaptureMode mode)
{
    BEGIN(dp_per_thread(stream),
          dp_next.StreamBeginCaptureToGraph_ptsz(stream, graph, after, edges, count, mode));
}

/* Ends the oldest capture that began on `stream`, or all those of `context`. A newer one is another
 * thread's, on a new stream that has this one's handle. */
static void note_end(CUstream stream, CUcontext context)
{
    bool ended = false;
    pthread_mutex_lock(&captures_lock);
    do {
        capture **oldest = NULL;
        for (capture **link = &captures, *c; (c = *link); link = &c->next)
            if (context ? c->context == context
                        : c->stream == stream && (stream != CU_STREAM_PER_THREAD ||
                                                  pthread_equal(c->thread, pthread_self())))
                oldest = link;
        if (!oldest)
            break;
        capture *over = *oldest;
        *oldest = over->next;
        free(over);
        dp_capture_withdraw();
        ended = true;
    } while (context);
    bool was_last = ended && !captures;
    pthread_mutex_unlock(&captures_lock);
    if (was_last && !context)
        dp_driver_pools_end_captures();
}

void dp_captures_forget(CUcontext context)
{
    note_end(NULL, context);
}

/* A call that fails may have ended the capture, or not. */
static CUresult after_end(CUresult result, CUstream stream)
{
    CUstreamCaptureStatus state;
    if (dp_hooks_active() &&
        (result == CUDA_SUCCESS || (dp_cu.StreamIsCapturing(stream, &state) == CUDA_SUCCESS &&
                                    state == CU_STREAM_CAPTURE_STATUS_NONE)))
        note_end(stream, NULL);
    return result;
}

CUresult dp_hook_StreamEndCapture(CUstream stream, CUgraph *graph)
{
    return after_end(dp_next.StreamEndCapture(stream, graph), stream);
}

CUresult dp_hook_StreamEndCapture_ptsz(CUstream stream, CUgraph *graph)
{
    return after_end(dp_next.StreamEndCapture_ptsz(stream, graph), dp_per_thread(stream));
}

static CUresult destroy(CUresult (*call)(CUstream), CUstream stream)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    if (dp_captures_announced && dp_hooks_active())
        dp_cu.StreamIsCapturing(stream, &state);
    CUresult result = call(stream);
    if (result == CUDA_SUCCESS && state != CU_STREAM_CAPTURE_STATUS_NONE)
        note_end(stream, NULL);
    return result;
}

CUresult dp_hook_StreamDestroy(CUstream stream)
{
    return destroy(dp_next.StreamDestroy, stream);
}

CUresult dp_hook_StreamDestroy_v2(CUstream stream)
{
    return destroy(dp_next.StreamDestroy_v2, stream);
}
