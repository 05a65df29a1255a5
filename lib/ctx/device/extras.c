/* What the contexts of GPUs and of pinned memory can do beyond devpool_context. */
#include "core/error.h"
#include "ctx/device/device.h"
#include "ctx/runtime/gate.h"

/* A pool makes these calls under its lock, and only on pages that it knows to be there. */
#define PAST_GATE(device, call)                                                                    \
    __extension__({                                                                                \
        dp_gate_bypass_begin();                                                                    \
        devpool_status past_ = DP_ON_GPU((device)->runtime, (device)->gpu, call);                  \
        dp_gate_bypass_end();                                                                      \
        past_;                                                                                     \
    })

static devpool_status probe(const dp_device *device)
{
    const dp_runtime *runtime = device->runtime;
    size_t free_bytes, total_bytes;
    int gpu = device->gpu;
    if (device->kind == DP_DEVICE_PINNED)
        DP_TRY(runtime->gpu_current(&gpu));
    if (!runtime->gpu_active(gpu))
        return DEVPOOL_OK;
    return DP_ON_GPU(runtime, gpu, runtime->memory_info(&free_bytes, &total_bytes));
}

/* Copies to `to`, or without `from` fills it, on a stream that waits for no other. */
static devpool_status write_now(const dp_runtime *runtime, void *to, const void *from,
                                unsigned char byte, size_t size)
{
    devpool_stream stream;
    DP_TRY(runtime->stream_create(false, &stream));
    devpool_status status =
        from ? runtime->copy(to, from, size, stream) : runtime->fill(to, byte, size, stream);
    if (status == DEVPOOL_OK)
        status = runtime->stream_synchronize(stream);
    runtime->stream_destroy(stream);
    return status;
}

static devpool_status fill(const dp_device *device, void *to, unsigned char byte, size_t size,
                           devpool_stream stream)
{
    return PAST_GATE(device, dp_stream_is_none(stream)
                                 ? write_now(device->runtime, to, NULL, byte, size)
                                 : device->runtime->fill(to, byte, size, stream));
}

static devpool_status read_back(const dp_device *device, void *to, const void *from, size_t size)
{
    return PAST_GATE(device, write_now(device->runtime, to, from, 0, size));
}

static devpool_status admit_peer(const dp_device *device, const dp_device *peer)
{
    bool is_gpu = peer->kind == DP_DEVICE_GPU && peer->runtime == device->runtime;
    if (is_gpu && (peer == device || device->kind == DP_DEVICE_PINNED ||
                   device->runtime->can_access_peer(peer->gpu, device->gpu)))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "%s cannot reach the memory of %s", peer->name,
                   device->name);
}

static devpool_status enable_peer(const dp_device *device, int peer)
{
    return DP_ON_GPU(device->runtime, peer, device->runtime->peer_enable(device->gpu));
}

static devpool_status page_access(const dp_device *device, void *address, size_t size, int peer,
                                  bool allow)
{
    return DP_CALL_RUNTIME(device, page_access, address, size, peer, allow);
}

static devpool_status page_export(const dp_device *device, uint64_t page, int *fd)
{
    return DP_CALL_RUNTIME(device, page_export, page, fd);
}

static devpool_status ipc_export(const dp_device *device, void *ptr, dp_ipc_handle *handle)
{
    return DP_CALL_RUNTIME(device, ipc_export, ptr, handle);
}

/* The simulated card's pages take no real memory. */
static devpool_status host_page_create(const dp_device *device, size_t size, uint64_t *page)
{
    if (device->runtime != &dp_sim_runtime)
        DP_TRY(dp_host_check_room(size));
    return DP_CALL_RUNTIME(device, host_page_create, device->gpu, size, page);
}

static devpool_status stream_create(const dp_device *device, devpool_stream *stream)
{
    return DP_CALL_RUNTIME(device, stream_create, false, stream);
}

static devpool_status stream_destroy(const dp_device *device, devpool_stream stream)
{
    return DP_CALL_RUNTIME(device, stream_destroy, stream);
}

static devpool_status copy(const dp_device *device, void *to, const void *from, size_t size,
                           devpool_stream stream)
{
    return PAST_GATE(device, device->runtime->copy(to, from, size, stream));
}

dp_context_extras dp_extras_of(const dp_device *device)
{
    if (!device->runtime)
        return (dp_context_extras){.is_pageable = device->kind == DP_DEVICE_PINNED};
    size_t alignment = device->runtime->alignment;
    if (device->kind == DP_DEVICE_PINNED)
        return (dp_context_extras){
            .alignment = alignment, .probe = probe, .admit_peer = admit_peer};
    return (dp_context_extras){
        .alignment = alignment,
        .probe = probe,
        .fill = fill,
        .read = read_back,
        .admit_peer = admit_peer,
        .enable_peer = enable_peer,
        .page_access = page_access,
        .page_export = page_export,
        .ipc_export = ipc_export,
        .host_page_create = device->runtime->host_page_create ? host_page_create : NULL,
        .stream_create = stream_create,
        .stream_destroy = stream_destroy,
        .copy = copy,
    };
}
