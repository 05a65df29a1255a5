/* The stand-in's events. Each stands for all the work of its context. Polling is a way of waiting:
 * the first query that finds work has it run, and says that it is not ready. */
#include "stand_in.h"

struct CUevent_st {
    CUcontext context;
    unsigned long long context_id;
    bool is_recorded;
};

static CUevent live_event(CUevent event)
{
    require(event->context->active && event->context->id == event->context_id,
            "an event has outlived its context");
    return event;
}

static CUresult poll_work(CUcontext context)
{
    return run_work(context, false) ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

static CUresult record(CUevent event, CUcontext context)
{
    if (live_event(event)->context != context)
        return CUDA_ERROR_INVALID_HANDLE;
    event->is_recorded = true;
    return CUDA_SUCCESS;
}

API(EventCreate, CUevent *event)
{
    ENTER_CONTEXT;
    if (!(*event = malloc(sizeof **event)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    **event = (struct CUevent_st){current(), current()->id, false};
    return CUDA_SUCCESS;
}

API(EventDestroy, CUevent event)
{
    ENTER;
    free(live_event(event));
    return CUDA_SUCCESS;
}

API(EventRecord, CUevent event, CUstream stream)
{
    ENTER;
    return record(event, live_stream(stream)->context);
}

API(CtxRecordEvent, CUcontext context, CUevent event)
{
    ENTER;
    return ruin_captures(false) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : record(event, context);
}

API(EventQuery, CUevent event)
{
    ENTER;
    return live_event(event)->is_recorded ? poll_work(event->context) : CUDA_SUCCESS;
}

API(EventSynchronize, CUevent event)
{
    CUresult result = api_EventQuery(event);
    return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
}

API(StreamWaitEvent, CUstream stream, CUevent event)
{
    (void)stream;
    return api_EventSynchronize(event);
}

API(StreamQuery, CUstream stream)
{
    ENTER;
    return poll_work(live_stream(stream)->context);
}
