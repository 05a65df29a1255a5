/* The default pools, and the cudaMalloc-style calls over them. */
#include "core/lock.h"
#include "ctx/queue/queue.h"
#include "ctx/runtime/gate.h"
#include "limit/pressure.h"
#include "pool/pool.h"
#include <devpool/malloc.h>
#include <stdlib.h>

#define PITCH_ALIGNMENT 512

typedef struct entry {
    struct entry *next;
    const dp_device *device;
    devpool_pool *pool;
} entry;

/* Default pools are never destroyed, so these are read without a lock. */
DP_FORK_SAFE_MUTEX(defaults_lock, DP_LAYER_ABOVE_POOL);
static _Atomic(entry *) defaults;
static _Atomic(devpool_pool *) of_gpu[DP_MAX_GPUS]; /* of the default runtime */
static _Atomic(devpool_pool *) of_only_gpu;
static dp_span_map spans;

static devpool_pool *find_default(const dp_device *device)
{
    const entry *e = defaults;
    while (e && e->device != device)
        e = e->next;
    return e ? e->pool : NULL;
}

static devpool_status add_default(dp_device *device)
{
    entry *e = calloc(1, sizeof *e);
    devpool_status status =
        e ? dp_pool_create(device, NULL, DP_POOL_DEFAULT, &spans, &e->pool) : dp_fail_metadata();
    if (status != DEVPOOL_OK) {
        free(e);
        return status;
    }
    e->device = device;
    e->next = defaults;
    defaults = e;
    return DEVPOOL_OK;
}

static devpool_status default_of(dp_device *device, devpool_pool **out)
{
    if (!find_default(device)) {
        pthread_mutex_lock(&defaults_lock);
        devpool_status status = find_default(device) ? DEVPOOL_OK : add_default(device);
        pthread_mutex_unlock(&defaults_lock);
        DP_TRY(status);
    }
    *out = find_default(device);
    return DEVPOOL_OK;
}

static devpool_status gpu_of_stream(const dp_runtime *runtime, devpool_stream stream, int *gpu)
{
    uint64_t capture = 1;
    if (!dp_stream_is_none(stream) && !dp_stream_is_default(stream))
        DP_TRY(runtime->stream_capture(stream, &capture));
    return capture ? runtime->gpu_current(gpu) : runtime->stream_gpu(stream, gpu);
}

static DP_NOINLINE devpool_status choose_gpu(devpool_stream stream, devpool_pool **pool)
{
    const dp_runtime *runtime = dp_default_runtime();
    dp_device *device;
    int gpus, gpu = 0;
    DP_TRY(dp_runtime_start(runtime, &gpus));
    if (gpus > 1)
        DP_TRY(gpu_of_stream(runtime, stream, &gpu));
    if (gpu < gpus && (*pool = of_gpu[gpu]))
        return DEVPOOL_OK;
    DP_TRY(dp_device_of_gpu(runtime, gpu, &device));
    DP_TRY(default_of(device, pool));
    of_gpu[gpu] = *pool;
    if (gpus == 1)
        of_only_gpu = *pool;
    return DEVPOOL_OK;
}

DP_INLINE devpool_status pool_of_stream(devpool_stream stream, devpool_pool **pool)
{
    return (*pool = of_only_gpu) ? DEVPOOL_OK : choose_gpu(stream, pool);
}

devpool_status devpool_default_pool(const char *name, devpool_pool **out)
{
    dp_device *device;
    devpool_pool *pool;
    if (!out)
        return dp_fail_null("pool");
    if (name) {
        DP_TRY(dp_device_get(name, &device));
        return default_of(device, out);
    }
    DP_TRY(pool_of_stream(DEVPOOL_NO_STREAM, &pool));
    *out = pool;
    return DEVPOOL_OK;
}

/* A lone pool is left to find out for itself. */
static devpool_status pool_of_pointer(const void *ptr, devpool_pool **pool)
{
    const entry *first = defaults;
    *pool = first && !first->next ? first->pool : dp_pool_around(&spans, ptr, NULL);
    return *pool ? DEVPOOL_OK
                 : dp_fail(DEVPOOL_ERROR_BAD_POINTER,
                           "%p is not from a default pool, or was freed and given back", ptr);
}

static const dp_device *device_of(devpool_pool *pool)
{
    return dp_pool_backing(pool)->device;
}

bool devpool_owns(const void *ptr)
{
    return dp_pool_around(&spans, ptr, NULL) != NULL;
}

devpool_status devpool_malloc_async(void **ptr, size_t size, devpool_stream stream)
{
    devpool_pool *pool;
    DP_TRY(pool_of_stream(stream, &pool));
    return devpool_pool_alloc(pool, size, stream, ptr);
}

devpool_status devpool_malloc(void **ptr, size_t size)
{
    return devpool_malloc_async(ptr, size, DEVPOOL_NO_STREAM);
}

/* A default stream's handle means the current card's, which need not be the block's. */
static bool is_other_gpus_default(devpool_pool *pool, devpool_stream stream)
{
    int gpu;
    return dp_stream_is_default(stream) && pool != of_only_gpu &&
           device_of(pool)->kind == DP_DEVICE_GPU && dp_pool_usable(pool) == DEVPOOL_OK &&
           device_of(pool)->runtime->gpu_current(&gpu) == DEVPOOL_OK && gpu != device_of(pool)->gpu;
}

static devpool_status wait_for_default(const dp_runtime *runtime, devpool_stream stream)
{
    int gpu;
    DP_TRY(runtime->gpu_current(&gpu));
    DP_RETURN_ON_GPU(runtime, gpu, runtime->stream_synchronize(stream));
}

devpool_status devpool_free_async(void *ptr, devpool_stream stream)
{
    devpool_pool *pool;
    if (!ptr)
        return DEVPOOL_OK;
    DP_TRY(pool_of_pointer(ptr, &pool));
    if (is_other_gpus_default(pool, stream))
        DP_TRY(wait_for_default(device_of(pool)->runtime, stream));
    return devpool_pool_free(pool, ptr, stream);
}

static devpool_status free_now(void *ptr, bool on_host)
{
    devpool_pool *pool;
    if (!ptr)
        return DEVPOOL_OK;
    DP_TRY(pool_of_pointer(ptr, &pool));
    if (!(device_of(pool)->context.flags & DEVPOOL_CONTEXT_HOST) == on_host)
        return dp_fail(DEVPOOL_ERROR_BAD_POINTER, "%p is not a live block of %s memory", ptr,
                       on_host ? "host" : "GPU");
    return devpool_pool_free(pool, ptr, DEVPOOL_NO_STREAM);
}

devpool_status devpool_free(void *ptr)
{
    return free_now(ptr, false);
}

devpool_status devpool_free_host(void *ptr)
{
    return free_now(ptr, true);
}

devpool_status devpool_malloc_pitch(void **ptr, size_t *pitch, size_t width, size_t height)
{
    devpool_pool *pool;
    size_t row = dp_round_up(width, PITCH_ALIGNMENT), size;
    if (!pitch)
        return dp_fail_null("pitch");
    if (row < width || __builtin_mul_overflow(row, height, &size))
        return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%zu rows of %zu bytes overflow a size", height,
                       width);
    DP_TRY(pool_of_stream(DEVPOOL_NO_STREAM, &pool));
    DP_TRY(devpool_pool_alloc_aligned(pool, size, PITCH_ALIGNMENT, DEVPOOL_NO_STREAM, ptr));
    *pitch = row;
    return DEVPOOL_OK;
}

devpool_status devpool_malloc_host(void **ptr, size_t size)
{
    devpool_pool *pool;
    DP_TRY(devpool_default_pool("pinned", &pool));
    return devpool_pool_alloc(pool, size, DEVPOOL_NO_STREAM, ptr);
}

devpool_status devpool_mem_get_info(size_t *free_bytes, size_t *total_bytes)
{
    devpool_pool *pool;
    devpool_pool_stats stats = {.struct_size = sizeof stats};
    size_t gpu_free, gpu_total;
    DP_TRY(pool_of_stream(DEVPOOL_NO_STREAM, &pool));
    DP_TRY(dp_pool_usable(pool));
    DP_TRY(DP_CALL(device_of(pool), memory_info, &gpu_free, &gpu_total));
    DP_TRY(devpool_pool_get_stats(pool, &stats));
    dp_counter_refresh(dp_pool_backing(pool)->counter);
    dp_room room = dp_counter_room(dp_pool_backing(pool)->counter);
    size_t total = room.limit ? dp_min(room.limit, gpu_total) : gpu_total;
    size_t cached = dp_excess(stats.free_bytes, room.excess);
    if (free_bytes)
        *free_bytes =
            dp_min(total, dp_counter_free(dp_pool_backing(pool)->counter, gpu_free) + cached);
    if (total_bytes)
        *total_bytes = total;
    return DEVPOOL_OK;
}

devpool_status devpool_use(const void *ptr, devpool_stream stream)
{
    devpool_pool *pool;
    if (!ptr)
        return DEVPOOL_OK;
    DP_TRY(pool_of_pointer(ptr, &pool));
    if (is_other_gpus_default(pool, stream))
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "a block of %s cannot be marked for another card's default stream",
                       device_of(pool)->name);
    return devpool_pool_use(pool, ptr, stream);
}

devpool_status devpool_find(const void *ptr, void **start, size_t *usable_size)
{
    devpool_pool *pool;
    DP_TRY(pool_of_pointer(ptr, &pool));
    return devpool_pool_find(pool, ptr, start, usable_size);
}

devpool_status devpool_tag(const void *ptr, const char *tag)
{
    devpool_pool *pool;
    if (!ptr)
        return DEVPOOL_OK;
    DP_TRY(pool_of_pointer(ptr, &pool));
    return devpool_pool_tag(pool, ptr, tag);
}

devpool_status devpool_device_reset(void)
{
    devpool_pool *gpu;
    DP_INSIDE_GATE();
    DP_TRY(pool_of_stream(DEVPOOL_NO_STREAM, &gpu));
    DP_TRY(dp_pool_reset(gpu));
    for (const entry *e = defaults; e; e = e->next)
        if (e->device->kind == DP_DEVICE_PINNED)
            DP_TRY(dp_pool_reset(e->pool));
    const dp_device *device = device_of(gpu);
    dp_queues_forget(device);
    if (device->runtime->gpu_forget)
        device->runtime->gpu_forget(device->gpu);
    return DEVPOOL_OK;
}
