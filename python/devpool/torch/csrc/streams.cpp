// Which streams use a block, and when it may be used again.
#include "allocator.h"

namespace devpool_torch
{

// PyTorch never destroys its own streams, and beginAllocateToPool announces its captures, which is
// all that binding promises. An external stream's id is its handle.
bool Allocator::bind_if_own(CUDAStream stream)
{
    auto id = static_cast<uint64_t>(stream.id());
    auto &bound = card(stream.device_index()).bound;
    if (C10_LIKELY(id < bound.size() && bound[id].load(std::memory_order_relaxed)))
        return true;
    auto handle = reinterpret_cast<uintptr_t>(stream.stream());
    if (handle && handle == id)
        return false;
    // A capturing stream cannot be bound. It is tried again next time.
    if (id < bound.size() && !open_routes_ &&
        devpool_pool_bind_stream(open(stream.device_index()), stream.stream()) == DEVPOOL_OK)
        bound[id] = true;
    return true;
}

void Allocator::recordStream(const c10::DataPtr &data, CUDAStream stream)
{
    void *ptr = data.get();
    Lock lock(mutex_);
    auto found = blocks_.find(ptr);
    // Memory from another process or library is its owner's to keep.
    if (found == blocks_.end())
        return;
    const Block &block = found->second;
    bool same_card = block.device == stream.device_index();
    // torch.compile's graphs give out tensors that lie over a block without owning it.
    if ((same_card && block.stream == stream.stream()) ||
        (block.pool && data.get_deleter() != delete_block))
        return;
    if (block.pool || !same_card) {
        auto &streams = further_streams_[ptr];
        if (std::find(streams.begin(), streams.end(), stream) == streams.end())
            streams.push_back(stream);
        return;
    }
    lock.unlock();
    bind_if_own(stream);
    check(devpool_pool_use(open(stream.device_index()), ptr, stream.stream()));
}

// PyTorch's allocator reuses a block only on its own stream, and much code leans on that: it drops
// a tensor while working on another stream, and orders the two streams only afterwards. devpool may
// give the block to a third stream, or move its pages, so it must know of the second.
void Allocator::use_on_current_stream(void *ptr, const Block &block)
{
    if (ThreadEnd::passed)
        return;
    CUDAStream current = c10::cuda::getCurrentCUDAStream(block.device);
    static thread_local ThreadEnd end;
    if (C10_UNLIKELY(current.stream() != block.stream) && bind_if_own(current))
        check_cleanup(devpool_pool_use(cards_[block.device]->pool, ptr, current.stream()));
}

static bool is_plain(DeviceIndex device, cudaStream_t stream)
{
    c10::cuda::CUDAGuard guard(device);
    cudaStreamCaptureStatus status{};
    return succeeded(cudaStreamIsCapturing(stream, &status)) &&
           status == cudaStreamCaptureStatusNone;
}

static bool follow(const Block &block, CUDAStream leader)
{
    c10::cuda::CUDAGuard guard(leader.device_index());
    // This block is next used on a stream that may not be named any more, so the host waits for it.
    if (block.pool && block.external)
        return succeeded(cudaStreamSynchronize(leader));
    cudaEvent_t event = nullptr;
    if (!succeeded(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
        return false;
    bool done = succeeded(cudaEventRecord(event, leader));
    guard.set_index(block.device);
    done = done && succeeded(cudaStreamWaitEvent(cudaStream_t(block.freed_on()), event, 0));
    succeeded(cudaEventDestroy(event));
    return done;
}

// Puts the block's own stream after its further ones. That cannot be done inside a capture.
static bool join(const Freed &freed)
{
    const Block &block = freed.block;
    if (!is_plain(block.device, cudaStream_t(block.freed_on())))
        return false;
    for (CUDAStream stream : freed.further_streams)
        if (!is_plain(stream.device_index(), stream))
            return false;
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    return std::all_of(freed.further_streams.begin(), freed.further_streams.end(),
                       [&](CUDAStream stream) { return follow(block, stream); });
}

static bool try_join(const Freed &freed) noexcept
try {
    return join(freed);
} catch (const c10::Error &) { // CUDA has failed or shut down, and this runs in destructors
    return false;
}

void Allocator::release(Freed freed)
{
    const Block &block = freed.block;
    if (C10_UNLIKELY(!freed.further_streams.empty()) && !try_join(freed)) {
        Lock lock(mutex_);
        postponed_.push_back(std::move(freed));
    } else if (block.pool) {
        Lock lock(mutex_);
        block.pool->arena.give(reinterpret_cast<uintptr_t>(freed.ptr));
    } else {
        check_cleanup(devpool_pool_free(cards_[block.device]->pool, freed.ptr, block.freed_on()));
    }
}

void Allocator::release_postponed()
{
    Lock lock(mutex_);
    std::vector<Freed> postponed = std::exchange(postponed_, {});
    lock.unlock();
    for (Freed &freed : postponed)
        release(std::move(freed));
    close_imports(nullptr);
}

} // namespace devpool_torch
