// Allocating and freeing.
#include "allocator.h"
#include <pthread.h>

namespace devpool_torch
{

Allocator::Allocator(CUDAAllocator *stock) : stock_(stock)
{
    // A forked DataLoader worker may drop tensors that it inherited.
    auto unlock = [] { instance->mutex_.unlock(); };
    instance = this;
    pthread_atfork([] { instance->mutex_.lock(); }, unlock, unlock);
}

void Allocator::init(int device_count)
{
    if (initialized())
        return;
    for (int device = 0; device < device_count; device++) {
        cards_.at(device) = std::make_unique<Card>();
        cards_[device]->name = "gpu:" + std::to_string(device);
    }
    if (device_count)
        check(devpool_reclaimer_add(reclaim, this));
    card_count_ = static_cast<DeviceIndex>(device_count);
}

bool Allocator::initialized()
{
    return card_count_ > 0;
}

std::string Allocator::name()
{
    return "devpool";
}

Card &Allocator::card(DeviceIndex device)
{
    TORCH_CHECK(device >= 0 && device < card_count_, "Invalid device argument ", int(device),
                initialized() ? "" : ": CUDA has not been initialized");
    return *cards_[device];
}

// Pools are opened on first use, so that other cards get no context.
devpool_pool *Allocator::open(DeviceIndex device)
{
    Card &on = card(device);
    devpool_pool *pool = on.pool.load(std::memory_order_acquire);
    if (C10_LIKELY(pool))
        return pool;
    check(devpool_default_pool(on.name.c_str(), &pool));
    on.pool = pool;
#if PYTORCH_RELEASE >= 210
    if (double fraction = CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1)
        setMemoryFraction(fraction, device);
#endif
    return pool;
}

void *Allocator::from_devpool(const Block &block)
{
    devpool_pool *pool = open(block.device);
    void *ptr = nullptr;
    devpool_status status = devpool_pool_alloc(pool, block.size(), block.stream, &ptr);
    if (C10_UNLIKELY(reinterpret_cast<uintptr_t>(ptr) % ALIGNMENT)) {
        // Another library in the process has cut the pool finer than PyTorch does.
        check(devpool_pool_free(pool, ptr, block.stream));
        status = devpool_pool_alloc_aligned(pool, block.size(), ALIGNMENT, block.stream, &ptr);
    }
    // The free cannot name a stream that may be gone by then, so its use is noted now.
    if (block.external && status == DEVPOOL_OK &&
        (status = devpool_pool_use(pool, ptr, block.stream)) != DEVPOOL_OK) {
        std::string why = devpool_last_error();
        devpool_pool_free(pool, ptr, block.stream);
        TORCH_CHECK(false, "devpool: ", why);
    }
    if (C10_UNLIKELY(status != DEVPOOL_OK))
        fail(status, block);
    return ptr;
}

template <typename Change> static void count(DeviceStats &stats, const Block &block, Change change)
{
    using c10::CachingAllocator::StatType;
    StatType kind = block.is_small() ? StatType::SMALL_POOL : StatType::LARGE_POOL;
    for (StatType type : {StatType::AGGREGATE, kind}) {
        auto i = static_cast<size_t>(type);
        (stats.allocation[i].*change)(1);
        (stats.allocated_bytes[i].*change)(block.size());
        (stats.requested_bytes[i].*change)(block.requested);
    }
}

void Allocator::remember(void *ptr, Block block)
{
    count(cards_[block.device]->stats, block, &c10::CachingAllocator::Stat::increase);
    note(TraceEntry::ALLOC, ptr, block.requested, block, block.context);
    blocks_[ptr] = std::move(block);
}

Freed Allocator::forget(void *ptr, const Context &context)
{
    auto found = blocks_.find(ptr);
    TORCH_CHECK(found != blocks_.end(), "invalid device pointer: ", ptr);
    Block block = std::move(found->second);
    blocks_.erase(found);
    count(cards_[block.device]->stats, block, &c10::CachingAllocator::Stat::decrease);
    for (auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
        note(action, ptr, block.requested, block, context ? context : block.context);
    Freed freed{ptr, std::move(block), {}};
    if (C10_UNLIKELY(!further_streams_.empty())) {
        if (auto streams = further_streams_.find(ptr); streams != further_streams_.end()) {
            freed.further_streams = std::move(streams->second);
            further_streams_.erase(streams);
        }
    }
    return freed;
}

// Tells PyTorch's profiler and its stream sanitizer.
void Allocator::report(void *ptr, int64_t change, DeviceIndex device)
{
    if (const auto *tracer = c10::impl::GPUTrace::get_trace(); C10_UNLIKELY(tracer)) {
        if (change > 0)
            (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
        else
            (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(ptr));
    }
    if (C10_UNLIKELY(c10::memoryProfilingEnabled())) {
        size_t held = pool_stats(device, offsetof(devpool_pool_stats, free_bytes)).reserved_bytes;
        Card &on = card(device);
        Lock lock(mutex_);
        size_t allocated = on.stats.allocated_bytes[0].current, reserved = held + on.source_bytes;
        lock.unlock();
        c10::reportMemoryUsageToProfiler(ptr, change, allocated, reserved, {c10::kCUDA, device});
    }
}

void *Allocator::new_block(size_t size, DeviceIndex device, cudaStream_t stream, bool own)
{
    if (!size)
        return nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, size < size_t{1} << 60,
                     "CUDA out of memory. Tried to allocate more than 1EB memory.");
    Block block{size, stream, nullptr, device, !own, gather(RecordContext::STATE)};
    void *ptr = C10_UNLIKELY(open_routes_) ? from_private_pool(block) : nullptr;
    if (!ptr) {
        ptr = from_devpool(block);
        Lock lock(mutex_);
        remember(ptr, std::move(block));
    }
    report(ptr, static_cast<int64_t>(round_up(size, ALIGNMENT)), device);
    return ptr;
}

// With PyTorch's allocator a thread's first cudaMalloc does this, and libraries that call the
// driver count on it. Asking a stream about captures does it too, and is allowed during one.
static void give_thread_a_context(CUDAStream stream)
{
    static thread_local bool given;
    cudaStreamCaptureStatus status{};
    if (C10_UNLIKELY(!std::exchange(given, true)))
        succeeded(cudaStreamIsCapturing(stream, &status));
}

c10::DataPtr Allocator::allocate(size_t size)
{
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    static thread_local ThreadEnd end;
    if (size)
        give_thread_a_context(stream);
    void *ptr = new_block(size, stream.device_index(), stream, size && bind_if_own(stream));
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
    Freed freed = forget(ptr, context);
    lock.unlock();
    // Once it is released, another thread may report the same address as allocated.
    report(ptr, -static_cast<int64_t>(freed.block.size()), freed.block.device);
    if (!freed.block.pool)
        use_on_current_stream(ptr, freed.block);
    release(std::move(freed));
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
