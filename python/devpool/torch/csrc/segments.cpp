// Where the segments of private pools come from, and how they go back.
#include "allocator.h"

namespace devpool_torch
{

constexpr size_t SMALL_SEGMENT = 2 << 20;
constexpr size_t MEDIUM_SEGMENT = 20 << 20; // for blocks under half of that

devpool_status Allocator::fetch_foreign(const PrivatePool &pool, const Block &block,
                                        Arena::Segment &segment, std::string &why)
{
    // The shim's own charge follows the memory, also while its allocator has it unmapped.
    const char *scope = gpu(block.device).name.c_str();
    if (devpool_status status = shimmed_ ? DEVPOOL_OK : devpool_limit_charge(scope, segment.size)) {
        why = devpool_last_error();
        return status;
    }
    void *ptr = nullptr;
    auto undo = c10::make_scope_exit([&] {
        if (!ptr && !shimmed_)
            devpool_limit_release(scope, segment.size);
    });
    c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    if (pool.source)
        ptr = pool.source->raw_alloc(segment.size);
    else if (!succeeded(cudaMalloc(&ptr, segment.size)))
        ptr = nullptr;
    segment.start = reinterpret_cast<uintptr_t>(ptr);
    if (ptr)
        return DEVPOOL_OK;
    why = c10::str(pool.source ? "the MemPool's own allocator" : "torch_memory_saver", " refused ",
                   c10::CachingAllocator::format_size(segment.size));
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}

// Fills in the start and size of a segment for the block, or says why not.
devpool_status Allocator::fetch_segment(const PrivatePool &pool, const Block &block,
                                        Arena::Segment &segment, std::string &why)
{
    bool paged = segment.origin == Origin::PAGES;
    size_t least = paged ? block.size() : round_up(block.size(), SMALL_SEGMENT);
    segment.size = least;
    if (pool.arena.splits && block.size() < MEDIUM_SEGMENT / 2)
        segment.size = block.is_small() ? SMALL_SEGMENT : MEDIUM_SEGMENT;
    if (is_foreign(segment))
        return fetch_foreign(pool, block, segment, why);

    void *ptr = nullptr;
    auto fetch = [&] {
        return paged ? devpool_pool_alloc(open(block.device), segment.size, block.stream, &ptr)
                     : devpool_pool_alloc_whole(open(block.device), segment.size, &ptr);
    };
    devpool_status status = fetch();
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY && segment.size > least) {
        segment.size = least;
        status = fetch();
    }
    if (status != DEVPOOL_OK)
        why = devpool_last_error();
    segment.start = reinterpret_cast<uintptr_t>(ptr);
    return status;
}

// Gives back the empty segments that are chosen, and returns their bytes. A segment that a graph
// may use stays as long as its pool has users. Like cudaFree, this waits for the card.
size_t Allocator::release_segments(DeviceIndex device, const Choice &chosen)
{
    Card &on = gpu(device);
    std::vector<std::pair<Arena::Segment, std::shared_ptr<CUDAAllocator>>> empty;
    Gate gate(capture_gate_);
    Lock lock(mutex_);
    for (auto at = on.private_pools.begin(); at != on.private_pools.end();) {
        PrivatePool &pool = at->second;
        auto may_go = [&](const Arena::Segment &segment) {
            // Another allocator may free in a way that ruins a capture.
            return (pool.is_unused() || !segment.captured) &&
                   !(is_foreign(segment) && open_captures_) && chosen(pool, segment);
        };
        for (const Arena::Segment &segment : pool.arena.take_empty_segments(may_go)) {
            Block whole{segment.size, cudaStream_t(segment.stream), &pool, device, false, nullptr};
            note(TraceEntry::SEGMENT_FREE, reinterpret_cast<void *>(segment.start), segment.size,
                 whole, nullptr);
            on.source_bytes -= is_foreign(segment) ? segment.size : 0;
            empty.emplace_back(segment, pool.source);
        }
        bool gone = pool.is_unused() && pool.arena.segments().empty();
        at = gone ? on.private_pools.erase(at) : std::next(at);
    }
    lock.unlock();
    c10::cuda::OptionalCUDAGuard guard;
    if (std::any_of(empty.begin(), empty.end(), [](auto &one) { return is_foreign(one.first); })) {
        guard.set_index(device);
        succeeded(cudaDeviceSynchronize());
    }
    gate.unlock();

    size_t bytes = 0;
    for (const auto &[segment, source] : empty) {
        void *ptr = reinterpret_cast<void *>(segment.start);
        if (source)
            source->raw_delete(ptr);
        else if (segment.origin == Origin::SAVER)
            succeeded(cudaFree(ptr));
        else
            check_cleanup(devpool_pool_free(on.pool, ptr, DEVPOOL_NO_STREAM));
        if (is_foreign(segment) && !shimmed_)
            check_cleanup(devpool_limit_release(on.name.c_str(), segment.size));
        bytes += segment.size;
    }
    return bytes;
}

} // namespace devpool_torch
