// Which streams use a block, and when it may be used again. No stream is ever made to wait: a block
// is held until the events that were recorded at its free have completed.
#include "allocator.h"

namespace devpool_torch
{

// PyTorch never destroys its own streams, and beginAllocateToPool announces its captures, which is
// all that binding promises. An external stream's id is its handle.
bool Allocator::bind_if_own(CUDAStream stream)
{
    Card &on = gpu(stream.device_index());
    if (on.bound_stream(stream))
        return true;
    auto id = static_cast<uint64_t>(stream.id());
    auto handle = reinterpret_cast<uintptr_t>(stream.stream());
    if (handle && handle == id)
        return false;
    // A capturing stream cannot be bound. It is tried again next time.
    if (id < on.streams.size() && !open_captures_ &&
        devpool_pool_bind_stream(open(stream.device_index()), stream.stream()) == DEVPOOL_OK) {
        on.streams[id].handle = stream.stream();
        on.streams[id].bound = true;
    }
    return true;
}

bool Allocator::isCaptureContext(DeviceIndex device)
{
    return open_captures_ && !is_outside_capture(device, c10::cuda::getCurrentCUDAStream(device));
}

void Allocator::recordStream(const c10::DataPtr &data, CUDAStream stream)
{
    void *ptr = data.get();
    Lock lock(mutex_);
    auto found = blocks_.find(ptr);
    // Memory from another library is its owner's to keep.
    if (found == blocks_.end())
        return record_import(ptr);
    const Block &block = found->second;
    bool same_gpu = block.device == stream.device_index();
    // torch.compile's graphs give out tensors that lie over a block without owning it.
    if ((same_gpu && block.stream == stream.stream()) ||
        (block.pool && data.get_deleter() != delete_block))
        return;
    if (block.pool || !same_gpu) {
        auto &streams = further_streams_[ptr];
        if (std::find(streams.begin(), streams.end(), stream) == streams.end())
            streams.push_back(stream);
        return;
    }
    lock.unlock();
    bind_if_own(stream);
    check(devpool_pool_use(open(stream.device_index()), ptr, stream.stream()));
}

// A graph may read a tensor at every replay, so it keeps one that is dropped in its capture.
void Allocator::keep_for_graph(void *ptr, const Block &block)
{
    if (ThreadEnd::passed)
        return;
    CUDAStream current = c10::cuda::getCurrentCUDAStream(block.device);
    static thread_local ThreadEnd end;
    cudaStreamCaptureStatus status{};
    if (current.stream() && succeeded(cudaStreamIsCapturing(current, &status)) &&
        status == cudaStreamCaptureStatusActive)
        check_cleanup(devpool_pool_use(gpus_[block.device]->pool, ptr, current.stream()));
}

// Records an event on each further stream, or on none. Called with the gate held.
bool Allocator::record_marks(const std::shared_ptr<Freed> &freed)
try {
    std::vector<cudaEvent_t> events;
    auto undo = c10::make_scope_exit([&] {
        for (cudaEvent_t event : events)
            succeeded(cudaEventDestroy(event));
    });
    for (CUDAStream stream : freed->further_streams) {
        c10::cuda::CUDAGuard guard(stream.device_index());
        cudaEvent_t event = nullptr;
        if (!is_outside_capture(stream.device_index(), stream) ||
            !succeeded(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
            return false;
        events.push_back(event);
        if (!succeeded(cudaEventRecord(event, stream)))
            return false;
    }
    undo.release();
    freed->marks_left = events.size();
    for (size_t i = 0; i < events.size(); i++)
        marks_[freed->further_streams[i]].push_back({events[i], freed});
    return has_marks_ = true;
} catch (const c10::Error &) { // CUDA has failed or shut down, and this runs in destructors
    return false;
}

void Allocator::hold(Freed freed)
{
    auto shared = std::make_shared<Freed>(std::move(freed));
    Gate gate(capture_gate_);
    if (!open_captures_ && record_marks(shared))
        return;
    Lock lock(mutex_);
    postponed_.push_back(std::move(*shared));
}

void Allocator::release(void *ptr, const Block &block)
{
    Lock lock(mutex_);
    auto further = further_streams_.extract(ptr);
    lock.unlock();
    if (further)
        hold({ptr, block, std::move(further.mapped())});
    else
        give_back(ptr, block);
}

// Gives back the blocks whose marks have all completed, and returns their bytes. As in PyTorch,
// events are left alone during a capture.
size_t Allocator::collect(bool wait)
{
    Gate gate = wait ? Gate(capture_gate_) : Gate(capture_gate_, std::try_to_lock);
    if (!gate || open_captures_ || marks_.empty())
        return 0;
    std::vector<std::shared_ptr<Freed>> done;
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    for (auto at = marks_.begin(); at != marks_.end();) {
        std::deque<Mark> &queue = at->second;
        for (; !queue.empty(); queue.pop_front()) {
            Mark &mark = queue.front();
            if (!succeeded(wait ? cudaEventSynchronize(mark.event) : cudaEventQuery(mark.event)))
                break;
            succeeded(cudaEventDestroy(mark.event));
            if (--mark.freed->marks_left == 0)
                done.push_back(std::move(mark.freed));
        }
        at = queue.empty() ? marks_.erase(at) : std::next(at);
    }
    has_marks_ = !marks_.empty();
    gate.unlock();

    size_t bytes = 0;
    for (const auto &freed : done) {
        give_back(freed->ptr, freed->block);
        bytes += freed->block.size();
    }
    return bytes;
}

void Allocator::release_postponed()
{
    Lock lock(mutex_);
    std::vector<Freed> postponed = std::exchange(postponed_, {});
    lock.unlock();
    for (Freed &freed : postponed)
        hold(std::move(freed));
    close_imports();
}

} // namespace devpool_torch
