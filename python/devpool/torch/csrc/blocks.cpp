// Allocating and freeing. `allocate` and `delete_block` are each compiled as one function, without
// the rare steps that the header marks C10_NOINLINE.
#include "allocator.h"

namespace devpool_torch
{

// Of the aggregates only the peak is kept up. getDeviceStats adds up the rest.
static void count(StatArray &stats, const Block &block, size_t amount)
{
    stats[block.kind()].increase(amount);
    stats[ALL].peak = std::max(stats[ALL].peak, stats[SMALL].current + stats[LARGE].current);
}

void Allocator::remember(void *ptr, Block &&block)
{
    DeviceStats &stats = gpus_[block.device]->stats;
    count(stats.allocation, block, 1);
    count(stats.allocated_bytes, block, block.size());
    count(stats.requested_bytes, block, block.requested);
    note(TraceEntry::ALLOC, ptr, block.requested, block, block.context);
    blocks_.emplace(ptr, std::move(block));
}

Block Allocator::forget(void *ptr, const Context &context)
{
    auto found = blocks_.find(ptr);
    TORCH_CHECK(found != blocks_.end(), "invalid device pointer: ", ptr);
    Block block = std::move(found->second);
    blocks_.erase(found);
    DeviceStats &stats = gpus_[block.device]->stats;
    stats.allocation[block.kind()].decrease(1);
    stats.allocated_bytes[block.kind()].decrease(block.size());
    stats.requested_bytes[block.kind()].decrease(block.requested);
    if (C10_UNLIKELY(tracing_))
        for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
            trace(action, ptr, block.requested, block, context ? context : block.context);
    return block;
}

static bool is_watched()
{
    return C10_UNLIKELY(c10::impl::GPUTrace::get_trace() || c10::memoryProfilingEnabled());
}

// Tells PyTorch's profiler and its stream sanitizer.
void Allocator::report(void *ptr, int64_t change, DeviceIndex device)
{
    if (const auto *tracer = c10::impl::GPUTrace::get_trace()) {
        if (change > 0)
            (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        else
            (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
    }
    if (c10::memoryProfilingEnabled()) {
        size_t held = pool_stats(device, offsetof(devpool_pool_stats, free_bytes)).reserved_bytes;
        Card &on = gpu(device);
        Lock lock(mutex_);
        const StatArray &bytes = on.stats.allocated_bytes;
        size_t allocated = bytes[SMALL].current + bytes[LARGE].current;
        size_t reserved = held + on.source_bytes;
        lock.unlock();
        c10::reportMemoryUsageToProfiler(ptr, change, allocated, reserved, {c10::kCUDA, device});
    }
}

// compute-sanitizer is told the size that the pool was asked for.
static const bool is_sanitized = std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") != nullptr;

void *Allocator::new_block(size_t size, DeviceIndex device, cudaStream_t stream, bool own)
{
    if (!size)
        return nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, size < size_t{1} << 60,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    Block block{size, stream, nullptr, device, !own, gather(RecordContext::STATE)};
    if (C10_UNLIKELY(has_marks_))
        collect(false);
    void *ptr = C10_UNLIKELY(open_routes_ || saver_is_on_) ? from_private_pool(block) : nullptr;
    if (!ptr) {
        size_t asked = is_sanitized ? size : block.size();
        if (devpool_status status = devpool_pool_alloc(pool_of(device), asked, stream, &ptr))
            fail(status, block);
        Lock lock(mutex_);
        remember(ptr, std::move(block));
    }
    if (is_watched())
        report(ptr, static_cast<int64_t>(round_up(size, ALIGNMENT)), device);
    return ptr;
}

void *Allocator::new_special_block(size_t size, CUDAStream stream, bool own, const void *caller)
{
    bool leaves = size && devpool_region_current() && is_for_all_code(size, caller);
    if (leaves)
        check(devpool_region_push_none());
    if (seeks_workspace)
        devpool_overflow_hide(true);
    auto restore = c10::make_scope_exit([leaves, hid = seeks_workspace] {
        if (leaves)
            devpool_region_pop();
        if (hid)
            devpool_overflow_hide(false);
    });
    // The search halves a size that fails, and may give up before the next try.
    bool goes_on = std::exchange(seeks_workspace, false) && size > 1;
    try {
        return new_block(size, stream.device_index(), stream.stream(), own);
    } catch (const c10::OutOfMemoryError &) {
        seeks_workspace = goes_on;
        throw;
    }
}

// With PyTorch's allocator a thread's first cudaMalloc gives it a context, and libraries that call
// the driver count on that. Asking a stream about captures does it too, and is allowed during one.
C10_NOINLINE static void start_thread(CUDAStream stream)
{
    static thread_local ThreadEnd end;
    cudaStreamCaptureStatus status{};
    succeeded(cudaStreamIsCapturing(stream, &status));
}

[[gnu::flatten]] c10::DataPtr Allocator::allocate(size_t size)
{
    // With one card there is no need to ask CUDA which is current.
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(gpu_count_ == 1 ? 0 : -1);
    DeviceIndex device = stream.device_index();
    static thread_local bool started;
    if (C10_UNLIKELY(size && !std::exchange(started, true)))
        start_thread(stream);
    const Card::OwnStream *known = size ? gpu(device).bound_stream(stream) : nullptr;
    bool own = known || (size && bind_if_own(stream));
    void *ptr = C10_UNLIKELY(seeks_workspace || devpool_region_current())
                    ? new_special_block(size, stream, own, __builtin_return_address(0))
                    : new_block(size, device, known ? known->handle.load() : stream.stream(), own);
    return {ptr, ptr, delete_block, stream.device()};
}

c10::DeleterFnPtr Allocator::raw_deleter() const
{
    return delete_block;
}

void *Allocator::raw_alloc(size_t size)
{
    return allocate(size).release_context();
}

void *Allocator::raw_alloc_with_stream(size_t size, cudaStream_t stream)
{
    CUDAStream current = c10::cuda::getCurrentCUDAStream();
    bool own = stream == current.stream() ? bind_if_own(current) : !stream;
    return new_block(size, current.device_index(), stream, own);
}

void Allocator::raw_delete(void *ptr)
{
    if (!ptr)
        return;
    Context context = gather(RecordContext::ALL);
    Lock lock(mutex_);
    Block block = forget(ptr, context);
    bool may_be_held = !further_streams_.empty();
    lock.unlock();
    // Once it is released, another thread may report the same address as allocated.
    if (is_watched())
        report(ptr, -static_cast<int64_t>(block.size()), block.device);
    if (C10_UNLIKELY(may_be_held))
        release(ptr, block);
    else
        give_back(ptr, block);
}

[[gnu::flatten]] void delete_block(void *ptr)
{
    instance->raw_delete(ptr);
}

void Allocator::give_back(void *ptr, const Block &block)
{
    if (C10_UNLIKELY(block.pool))
        return to_private_pool(ptr, block);
    if (C10_UNLIKELY(open_captures_))
        keep_for_graph(ptr, block);
    // An external stream may have been destroyed, even while it is the current one.
    devpool_stream stream = block.external ? DEVPOOL_STREAM_OWNER : block.stream;
    if (devpool_status status = devpool_pool_free(gpus_[block.device]->pool, ptr, stream))
        check_cleanup(status);
}

// A block is its own allocation: the pages under it are no single one of the driver's.
void *Allocator::getBaseAllocation(void *ptr, size_t *size)
{
    Lock lock(mutex_);
    auto found = blocks_.find(ptr);
    TORCH_CHECK(found != blocks_.end(), "invalid device pointer: ", ptr);
    if (size)
        *size = found->second.size();
    return ptr;
}

void Allocator::copy_data(void *to, const void *from, size_t size) const
{
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice,
                                   c10::cuda::getCurrentCUDAStream()));
}

void Allocator::enable(bool value)
{
    TORCH_CHECK_NOT_IMPLEMENTED(value, "devpool: caching cannot be turned off in a running "
                                       "process; start it with DEVPOOL_GPU_POLICY=unpooled");
}

bool Allocator::isEnabled() const
{
    return true;
}

} // namespace devpool_torch
