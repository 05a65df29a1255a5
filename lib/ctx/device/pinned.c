/* The pinned context: page-locked memory that every card can copy from. */
#include "core/error.h"
#include "core/lock.h"
#include "ctx/device/device.h"
#include "ctx/runtime/capture.h"
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* An event can be recorded only on its own card's streams, so there is one for each card. */
typedef struct any_gpu_event {
    uint64_t recorded; /* a bit for each card */
    void *events[DP_MAX_GPUS];
} any_gpu_event;

static const dp_runtime *runtime;
static int gpus;
static atomic_int home = -1; /* the card that was current at first use: no other is touched */

DP_FORK_SAFE_MUTEX(from_driver_lock, DP_LAYER_CTX_LEAF);
static void *from_driver; /* a search tree of the areas that could not be mapped and registered */

#define CALL_ON(gpu, function, ...) DP_ON_GPU(runtime, gpu, runtime->function(__VA_ARGS__))

static size_t pinned_footprint(void *state, size_t size)
{
    (void)state;
    return dp_round_up(size, (size_t)sysconf(_SC_PAGESIZE));
}

static int compare(const void *a, const void *b)
{
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

/* The mapping is shared with forked children, as cudaMallocHost's is: a fork would copy every
 * locked page of a private one at once. Huge pages take far less time to lock, and shared memory
 * can have them only if it starts on one, so the addresses are chosen first. */
static void *map_huge(size_t size)
{
    char *room = mmap(NULL, size + DP_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t lead = dp_round_up((uintptr_t)room, DP_HUGE_PAGE) - (uintptr_t)room;
    char *area = room + lead;
    if (lead)
        munmap(room, lead);
    munmap(area + size, DP_HUGE_PAGE - lead);
    if (mmap(area, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        MAP_FAILED) {
        munmap(area, size);
        return NULL;
    }
    madvise(area, size, MADV_HUGEPAGE);
    return area;
}

static devpool_status allocate(size_t size, void **ptr)
{
    void *area = map_huge(size);
    if (area && runtime != &dp_sim_runtime) /* which needs no real memory */
        dp_prefault(area, size);
    if (area && runtime->host_register(area, size) == DEVPOOL_OK) {
        *ptr = area;
        return DEVPOOL_OK;
    }
    if (area)
        munmap(area, size);

    DP_TRY(runtime->host_alloc(size, &area));
    pthread_mutex_lock(&from_driver_lock);
    bool noted = tsearch(area, &from_driver, compare);
    pthread_mutex_unlock(&from_driver_lock);
    if (!noted) {
        runtime->host_free(area);
        return dp_fail_metadata();
    }
    *ptr = area;
    return DEVPOOL_OK;
}

static devpool_status give_back(void *ptr, size_t size)
{
    pthread_mutex_lock(&from_driver_lock);
    bool is_drivers = tfind(ptr, &from_driver, compare);
    devpool_status status = is_drivers ? runtime->host_free(ptr) : DEVPOOL_OK;
    if (is_drivers && status == DEVPOOL_OK)
        tdelete(ptr, &from_driver, compare);
    pthread_mutex_unlock(&from_driver_lock);
    if (!is_drivers && (status = runtime->host_unregister(ptr)) == DEVPOOL_OK)
        munmap(ptr, size);
    return status;
}

static devpool_status pinned_allocate(void *state, size_t size, void **ptr)
{
    DP_TRY(dp_host_check_room(size));
    int gpu, none = -1;
    DP_TRY(runtime->gpu_current(&gpu));
    atomic_compare_exchange_strong(&home, &none, gpu);
    return DP_ON_GPU(runtime, home, allocate(pinned_footprint(state, size), ptr));
}

static devpool_status pinned_free(void *state, void *ptr, size_t size)
{
    return DP_ON_GPU(runtime, home, give_back(ptr, pinned_footprint(state, size)));
}

static devpool_status gpu_of(devpool_stream stream, int *gpu)
{
    return dp_stream_is_default(stream) || gpus == 1 ? runtime->gpu_current(gpu)
                                                     : runtime->stream_gpu(stream, gpu);
}

static devpool_status pinned_identify(void *state, devpool_stream stream, uint64_t *id,
                                      uint64_t *capture)
{
    int gpu;
    (void)state;
    if (!dp_stream_is_default(stream))
        return runtime->stream_identify(stream, id, capture);
    DP_TRY(runtime->gpu_current(&gpu));
    return CALL_ON(gpu, stream_identify, stream, id, capture);
}

static devpool_status pinned_event_create(void *state, void **event)
{
    (void)state;
    *event = calloc(1, sizeof(any_gpu_event));
    return *event ? DEVPOOL_OK : dp_fail_metadata();
}

static void pinned_event_destroy(void *state, void *arg)
{
    any_gpu_event *event = arg;
    (void)state;
    for (int gpu = 0; gpu < gpus; gpu++)
        if (event->events[gpu])
            (void)CALL_ON(gpu, event_destroy, event->events[gpu]);
    free(event);
}

static devpool_status record(any_gpu_event *event, int gpu, devpool_stream stream)
{
    if (!event->events[gpu])
        DP_TRY(CALL_ON(gpu, event_create, &event->events[gpu]));
    event->recorded |= 1ull << gpu;
    return stream == DEVPOOL_NO_STREAM ? dp_gpu_fence_all(runtime, gpu, event->events[gpu])
                                       : CALL_ON(gpu, event_record, event->events[gpu], stream);
}

static devpool_status pinned_event_record(void *state, void *arg, devpool_stream stream)
{
    any_gpu_event *event = arg;
    int gpu;
    (void)state;
    event->recorded = 0;
    if (stream != DEVPOOL_NO_STREAM) {
        DP_TRY(gpu_of(stream, &gpu));
        return record(event, gpu, stream);
    }
    for (gpu = 0; gpu < gpus; gpu++)
        if (runtime->gpu_active(gpu))
            DP_TRY(record(event, gpu, stream));
    return DEVPOOL_OK;
}

static devpool_status pinned_event_query(void *state, void *arg, bool *done)
{
    const any_gpu_event *event = arg;
    (void)state;
    *done = true;
    for (int gpu = 0; gpu < gpus && *done; gpu++)
        if (event->recorded >> gpu & 1)
            DP_TRY(CALL_ON(gpu, event_query, event->events[gpu], done));
    return DEVPOOL_OK;
}

static devpool_status pinned_event_synchronize(void *state, void *arg)
{
    const any_gpu_event *event = arg;
    (void)state;
    for (int gpu = 0; gpu < gpus; gpu++)
        if (event->recorded >> gpu & 1)
            DP_TRY(CALL_ON(gpu, event_synchronize, event->events[gpu]));
    return DEVPOOL_OK;
}

static devpool_status pinned_synchronize(void *state)
{
    (void)state;
    for (int gpu = 0; gpu < gpus; gpu++)
        if (runtime->gpu_active(gpu))
            DP_TRY(dp_gpu_fence_all(runtime, gpu, NULL));
    return DEVPOOL_OK;
}

static devpool_status pinned_graph_hold(void *state, devpool_stream stream, void **hold)
{
    int gpu;
    (void)state;
    DP_TRY(runtime->gpu_current(&gpu));
    return dp_graph_hold(runtime, gpu, stream, hold);
}

devpool_status dp_pinned_init(dp_device *device)
{
    devpool_status status = dp_runtime_start(dp_default_runtime(), &gpus);
    if (status != DEVPOOL_OK && status != DEVPOOL_ERROR_NO_DEVICE)
        return status;
    DP_TRY(dp_cpu_init(device));
    device->kind = DP_DEVICE_PINNED;
    snprintf(device->info.description, sizeof device->info.description, "%s",
             status == DEVPOOL_OK ? "page-locked host memory"
                                  : "ordinary host memory, for lack of a GPU");
    if (status != DEVPOOL_OK)
        return DEVPOOL_OK;

    device->runtime = runtime = dp_default_runtime();
    devpool_context *context = &device->context;
    context->alignment = 256;
    context->allocate = pinned_allocate;
    context->free = pinned_free;
    context->footprint = pinned_footprint;
    /* No stream_wait: host blocks are only ever reused after their events have completed. */
    context->stream_identify = pinned_identify;
    context->event_create = pinned_event_create;
    context->event_destroy = pinned_event_destroy;
    context->event_record = pinned_event_record;
    context->event_query = pinned_event_query;
    context->event_synchronize = pinned_event_synchronize;
    context->synchronize = pinned_synchronize;
    context->graph_hold = pinned_graph_hold;
    context->graph_done = dp_graph_done;
    context->graph_release = dp_graph_release;
    return DEVPOOL_OK;
}
