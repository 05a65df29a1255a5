// PyTorch's allocator of pinned host memory, over devpool's default pinned pool. It is a library of
// its own, so that only jobs that ask for it depend on this interface of PyTorch's.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <devpool/devpool.h>
#include <pthread.h>

namespace
{

// PyTorch's blocks of this size or more start on a page, and O_DIRECT readers count on it.
constexpr size_t PAGE = 4096;

void check(devpool_status status)
{
    TORCH_CHECK_WITH(
        OutOfMemoryError, status != DEVPOOL_ERROR_OUT_OF_MEMORY,
        "CUDA pinned host allocation is out of memory. devpool: ", devpool_last_error());
    TORCH_CHECK(status == DEVPOOL_OK, "devpool: ", devpool_last_error());
}

class PinnedAllocator final : public at::HostAllocator
{
  public:
    // Never destroyed: tensors are freed until the very end of the process.
    static inline PinnedAllocator *instance;

    PinnedAllocator();
    c10::DataPtr allocate(size_t size) override;
    bool record_event(void *ptr, void *context, c10::Stream stream) override;
    void empty_cache() override;
    at::HostStats get_stats() override;
    void reset_accumulated_stats() override;
    void reset_peak_stats() override;

    void copy_data(void *to, const void *from, size_t size) const override
    {
        default_copy_data(to, from, size);
    }

    // Since PyTorch 2.11. The pool itself keeps a graph's blocks until that graph is gone.
    void begin_allocate_to_pool(c10::MempoolId_t, std::function<bool(c10::Stream)>)
    {
        open_captures_++;
    }
    void end_allocate_to_pool(c10::MempoolId_t)
    {
        open_captures_--;
    }
    void release_pool(c10::MempoolId_t)
    {
    }

  private:
    struct Block {
        size_t size;
        c10::DeviceIndex gpu; // of its latest copy, or -1
    };
    using Lock = std::unique_lock<std::mutex>;

    void *take(devpool_pool *pool, size_t size);
    static void give_back(void *ptr);
    void follow_pool();

    at::HostAllocator *const stock_ = at::getHostAllocator(at::kCUDA); // keeps what it gave out
    std::atomic<devpool_pool *> pool_{nullptr};                        // once it has memory
    std::atomic<int> open_captures_{0};
    bool cuda_is_lost_ = false; // in the child of a process that had used the pool

    std::mutex mutex_; // guards the rest, and is held across no call that may block
    ska::flat_hash_map<void *, Block> blocks_;
    at::Stat live_blocks_, live_bytes_, segments_, held_bytes_;
    uint64_t growths_ = 0, releases_ = 0; // of the pool, when it was last read
};

// A forked DataLoader worker may drop tensors that it inherited.
PinnedAllocator::PinnedAllocator()
{
    instance = this;
    pthread_atfork([] { instance->mutex_.lock(); }, [] { instance->mutex_.unlock(); },
                   [] {
                       instance->cuda_is_lost_ = instance->pool_;
                       instance->mutex_.unlock();
                   });
}

void *PinnedAllocator::take(devpool_pool *pool, size_t size)
{
    // A block from a capturing stream belongs to the graph, whose kernels may read it directly.
    devpool_stream stream = DEVPOOL_NO_STREAM;
    if (open_captures_ && !cuda_is_lost_)
        if (cudaStream_t current = c10::cuda::getCurrentCUDAStream())
            stream = current;
    void *ptr = nullptr;
    check(devpool_pool_alloc(pool, size, stream, &ptr));
    // Asking for the alignment at once would need a larger hole. Blocks of whole pages mostly have
    // it anyway.
    if (size >= PAGE && reinterpret_cast<uintptr_t>(ptr) % PAGE) {
        check(devpool_pool_free(pool, ptr, DEVPOOL_STREAM_USES));
        check(devpool_pool_alloc_aligned(pool, size, PAGE, stream, &ptr));
    }
    return ptr;
}

c10::DataPtr PinnedAllocator::allocate(size_t size)
{
    if (!size)
        return {nullptr, nullptr, give_back, c10::kCPU};
    if (size > PAGE)
        size = std::max(size, (size + PAGE - 1) / PAGE * PAGE);
    devpool_pool *pool = pool_;
    c10::cuda::OptionalCUDAGuard guard;
    // The pool stays with the card of its first growth. As in PyTorch, that is one with a context.
    if (!pool) {
        guard.set_index(
            c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device()));
        check(devpool_default_pool("pinned", &pool));
    }
    void *ptr = take(pool, size);
    pool_ = pool;
    Lock lock(mutex_);
    blocks_.emplace(ptr, Block{size, -1});
    live_blocks_.increase(1);
    live_bytes_.increase(size);
    return {ptr, ptr, give_back, c10::kCPU};
}

void PinnedAllocator::give_back(void *ptr)
{
    PinnedAllocator &self = *instance;
    Lock lock(self.mutex_);
    auto found = self.blocks_.find(ptr);
    if (found == self.blocks_.end())
        return;
    Block block = found->second;
    self.blocks_.erase(found);
    self.live_blocks_.decrease(1);
    self.live_bytes_.decrease(block.size);
    lock.unlock();
    if (self.cuda_is_lost_)
        return;
    // The default stream is the current card's, and this thread may never have chosen one.
    c10::cuda::OptionalCUDAGuard guard;
    try {
        if (block.gpu >= 0)
            guard.set_index(block.gpu);
    } catch (const c10::Error &) { // NOLINT(bugprone-empty-catch): CUDA has failed or shut down
    }
    if (devpool_pool_free(self.pool_, ptr, DEVPOOL_STREAM_USES) != DEVPOOL_OK)
        TORCH_WARN_ONCE("devpool: ", devpool_last_error());
}

// PyTorch calls this after every non-blocking copy, also of memory that is not pinned. `context` is
// the start of the tensor's storage, unless the tensor only borrows the memory.
bool PinnedAllocator::record_event(void *ptr, void *context, c10::Stream stream)
{
    Lock lock(mutex_);
    auto found = blocks_.find(context);
    if (found == blocks_.end() && (found = blocks_.find(ptr)) == blocks_.end()) {
        lock.unlock();
        return stock_->record_event(ptr, context, stream);
    }
    found->second.gpu = stream.device_index();
    void *start = found->first;
    lock.unlock();
    c10::cuda::CUDAGuard guard(stream.device_index());
    check(devpool_pool_use(pool_, start, c10::cuda::CUDAStream(stream).stream()));
    return true;
}

void PinnedAllocator::empty_cache()
{
    stock_->empty_cache();
    if (!pool_ || open_captures_ || cuda_is_lost_)
        return;
    follow_pool();
    check(devpool_pool_trim(pool_, 0));
    follow_pool();
}

// Brings the figures of what is held up to date.
void PinnedAllocator::follow_pool()
{
    devpool_pool_stats now{};
    now.struct_size = sizeof now;
    if (!pool_ || cuda_is_lost_)
        return;
    check(devpool_pool_get_stats(pool_, &now));
    Lock lock(mutex_);
    uint64_t growths = std::max(growths_, now.allocations - now.hits);
    segments_.increase(growths - std::exchange(growths_, growths));
    uint64_t releases = std::max(releases_, std::max(now.driver_calls, growths) - growths);
    segments_.decrease(
        std::min<uint64_t>(segments_.current, releases - std::exchange(releases_, releases)));
    size_t held = held_bytes_.current;
    held_bytes_.increase(now.reserved_bytes - std::min(held, now.reserved_bytes));
    held_bytes_.decrease(held - std::min(held, now.reserved_bytes));
    held_bytes_.peak = static_cast<int64_t>(now.peak_reserved_bytes);
}

at::HostStats PinnedAllocator::get_stats()
{
    follow_pool();
    at::HostStats stats;
    Lock lock(mutex_);
    // Earlier releases give the same figures other names.
    [&](auto &out) {
        if constexpr (requires { out.active_requests; })
            std::tie(out.active_requests, out.active_bytes, out.allocations, out.allocated_bytes) =
                std::tie(live_blocks_, live_bytes_, segments_, held_bytes_);
        else
            std::tie(out.allocation, out.allocated_bytes, out.segment, out.reserved_bytes) =
                std::tie(live_blocks_, live_bytes_, segments_, held_bytes_);
    }(stats);
    stats.num_host_alloc = segments_.allocated;
    stats.num_host_free = segments_.freed;
    return stats;
}

void PinnedAllocator::reset_accumulated_stats()
{
    follow_pool();
    Lock lock(mutex_);
    for (at::Stat *stat : {&live_blocks_, &live_bytes_, &segments_, &held_bytes_})
        stat->reset_accumulated();
}

void PinnedAllocator::reset_peak_stats()
{
    if (pool_ && !cuda_is_lost_)
        check(devpool_pool_reset_peaks(pool_));
    follow_pool();
    Lock lock(mutex_);
    for (at::Stat *stat : {&live_blocks_, &live_bytes_, &segments_})
        stat->reset_peak();
}

} // namespace

extern "C" __attribute__((visibility("default"))) void devpool_torch_install_pinned()
{
    if (!PinnedAllocator::instance)
        at::setHostAllocator(at::kCUDA, new PinnedAllocator, UINT8_MAX);
}
