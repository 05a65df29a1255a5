/* What the process knows of open graph captures, so that nothing it does ruins one. */
#ifndef DP_CTX_RUNTIME_CAPTURE_H
#define DP_CTX_RUNTIME_CAPTURE_H

#include "ctx/runtime/runtime.h"
#include <stdatomic.h>

/* How many announced captures are open. */
extern atomic_uint dp_captures_announced;

void dp_capture_announce(void);
devpool_status dp_capture_withdraw(void);

/* Holds announcements off until dp_capture_resume. False, with nothing held, if one is open. */
bool dp_capture_suspend(void);
void dp_capture_resume(void);

/* The graph group of a context, for a capturing stream of `gpu`. */
devpool_status dp_graph_hold(const dp_runtime *runtime, int gpu, devpool_stream stream, void **out);
bool dp_graph_done(void *state, void *arg);
void dp_graph_release(void *state, void *arg);

/* Records `event` over the whole card or, if it is NULL, waits for the card. Fails with CAPTURE,
 * doing nothing, while a capture is open that was announced or that a graph hold was taken in. */
devpool_status dp_gpu_fence_all(const dp_runtime *runtime, int gpu, void *event);

/* Makes `follower` wait for the work on `leader` so far or, with DEVPOOL_NO_STREAM, for all of the
 * card's, as dp_gpu_fence_all allows. The card is current. */
devpool_status dp_stream_follow(const dp_runtime *runtime, int gpu, devpool_stream follower,
                                devpool_stream leader);

#endif
