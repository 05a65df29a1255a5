// The pools of CUDA graphs and of torch.cuda.MemPool. Each is an arena of blocks from devpool.
#include "allocator.h"

namespace devpool_torch
{

constexpr size_t SMALL_SEGMENT = 2 << 20;
constexpr size_t MEDIUM_SEGMENT = 20 << 20; // for blocks under half of that

PrivatePool &Allocator::private_pool(DeviceIndex device, MempoolId_t id)
{
    auto &pools = card(device).private_pools;
    auto found = pools.find(id);
    TORCH_CHECK(found != pools.end() && found->second.users > 0, "devpool: the memory pool (",
                id.first, ", ", id.second, ") is not in use on GPU ", int(device));
    return found->second;
}

static PrivatePool &add_user(Card &card, MempoolId_t id)
{
    PrivatePool &pool = card.private_pools[id];
    pool.id = id;
    pool.users++;
    return pool;
}

void Allocator::createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                                   std::shared_ptr<CUDAAllocator> source)
{
    Card &on = card(device);
    Lock lock(mutex_);
    bool is_new = !on.private_pools.count(id);
    PrivatePool &pool = add_user(on, id);
    if (is_new)
        pool.source = std::move(source);
}

void Allocator::createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator *source)
{
    createOrIncrefPool(device, id, std::shared_ptr<CUDAAllocator>(source, [](auto *) {}));
}

// PyTorch calls this just before a capture begins, and also for routes that are no capture. The two
// look alike, so both are announced.
void Allocator::beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                                    std::function<bool(cudaStream_t)> takes)
{
    Card &on = card(device);
    Lock gate(capture_gate_);
    check(devpool_capture_begin());
    Lock lock(mutex_);
    on.routes.push_back({&add_user(on, id), std::move(takes)});
    open_routes_++;
}

void Allocator::endAllocateToPool(DeviceIndex device, MempoolId_t id)
{
    auto &routes = card(device).routes;
    Lock lock(mutex_);
    auto route = std::find_if(routes.rbegin(), routes.rend(),
                              [&](const Card::Route &r) { return r.pool->id == id; });
    TORCH_CHECK(route != routes.rend(), "endAllocatePool: not currently recording to mempool_id");
    routes.erase(std::next(route).base());
    open_routes_--;
    lock.unlock();
    check(devpool_capture_end());
    release_postponed();
}

// The graph may still be running, so its segments stay until the cache is emptied or memory is
// short.
void Allocator::releasePool(DeviceIndex device, MempoolId_t id)
{
    Lock lock(mutex_);
    private_pool(device, id).users--;
}

int Allocator::getPoolUseCount(DeviceIndex device, MempoolId_t id)
{
    Lock lock(mutex_);
    auto &pools = card(device).private_pools;
    auto found = pools.find(id);
    return found == pools.end() ? 0 : found->second.users;
}

void Allocator::setUseOnOOM(DeviceIndex, MempoolId_t, bool lend)
{
    TORCH_CHECK_NOT_IMPLEMENTED(!lend, "devpool does not support MemPool(use_on_oom=True)");
}

void Allocator::setUseOnOOM(DeviceIndex device, MempoolId_t id)
{
    setUseOnOOM(device, id, true);
}

void Allocator::setNoSplit(DeviceIndex device, MempoolId_t id)
{
    Lock lock(mutex_);
    private_pool(device, id).arena.splits = false;
}

Arena::Segment Allocator::new_segment(const PrivatePool &pool, const Block &block)
{
    bool small = block.is_small();
    size_t least = pool.source ? round_up(block.size(), SMALL_SEGMENT) : block.size();
    size_t size = least;
    if (pool.arena.splits && block.size() < MEDIUM_SEGMENT / 2)
        size = small ? SMALL_SEGMENT : MEDIUM_SEGMENT;

    void *ptr = nullptr;
    if (pool.source) {
        const char *scope = card(block.device).name.c_str();
        if (devpool_status status = devpool_limit_charge(scope, size))
            fail(status, block);
        try {
            c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
            ptr = pool.source->raw_alloc(size);
            TORCH_CHECK_WITH(OutOfMemoryError, ptr, "CUDA out of memory. The MemPool's allocator ",
                             "refused ", c10::CachingAllocator::format_size(size), ".");
        } catch (...) {
            devpool_limit_release(scope, size);
            throw;
        }
    } else {
        // With no stream, since a graph may be replayed on any.
        auto fetch = [&] {
            return devpool_pool_alloc_aligned(open(block.device), size, ALIGNMENT,
                                              DEVPOOL_NO_STREAM, &ptr);
        };
        devpool_status status = fetch();
        if (status == DEVPOOL_ERROR_OUT_OF_MEMORY && size > least) {
            size = least;
            status = fetch();
        }
        if (status != DEVPOOL_OK)
            fail(status, block);
    }
    return {reinterpret_cast<uintptr_t>(ptr), size, block.stream, small};
}

// Null if no route takes the block's stream.
void *Allocator::from_private_pool(Block &block)
{
    Card &on = card(block.device);
    Lock lock(mutex_);
    auto route = std::find_if(on.routes.rbegin(), on.routes.rend(),
                              [&](const Card::Route &r) { return r.takes(block.stream); });
    if (route == on.routes.rend())
        return nullptr;
    PrivatePool &pool = *(block.pool = route->pool);
    uintptr_t start = pool.arena.take(block.size(), block.stream, block.is_small());
    if (!start) {
        Arena::Segment segment{};
        pool.growing++;
        {
            auto relock = c10::make_scope_exit([&] {
                lock.lock();
                pool.growing--;
            });
            lock.unlock();
            segment = new_segment(pool, block);
        }
        pool.arena.add(segment);
        on.source_bytes += pool.source ? segment.size : 0;
        note(TraceEntry::SEGMENT_ALLOC, reinterpret_cast<void *>(segment.start), segment.size,
             block, block.context);
        pool.arena.take_at(start = segment.start, block.size());
    }
    remember(reinterpret_cast<void *>(start), std::move(block));
    return reinterpret_cast<void *>(start);
}

// Gives back the empty segments of pools that no graph or MemPool uses any more. Waits for the
// card.
size_t Allocator::release_unused_pools(DeviceIndex device)
{
    Card &on = card(device);
    std::vector<std::pair<Arena::Segment, std::shared_ptr<CUDAAllocator>>> empty;
    Lock lock(mutex_);
    for (auto at = on.private_pools.begin(); at != on.private_pools.end();) {
        PrivatePool &pool = at->second;
        bool routed = std::any_of(on.routes.begin(), on.routes.end(),
                                  [&](const Card::Route &r) { return r.pool == &pool; });
        // A MemPool's own allocator may free in a way that ruins a capture.
        if (pool.users || pool.growing || routed || (pool.source && open_routes_)) {
            ++at;
            continue;
        }
        for (const Arena::Segment &segment : pool.arena.take_empty_segments()) {
            Block whole{segment.size, cudaStream_t(segment.stream), &pool, device, false, nullptr};
            note(TraceEntry::SEGMENT_FREE, reinterpret_cast<void *>(segment.start), segment.size,
                 whole, nullptr);
            on.source_bytes -= pool.source ? segment.size : 0;
            empty.emplace_back(segment, pool.source);
        }
        at = pool.arena.segments().empty() ? on.private_pools.erase(at) : std::next(at);
    }
    lock.unlock();

    size_t bytes = 0;
    for (const auto &[segment, source] : empty) {
        void *ptr = reinterpret_cast<void *>(segment.start);
        if (source) {
            c10::cuda::CUDAGuard guard(device);
            source->raw_delete(ptr);
            check_cleanup(devpool_limit_release(on.name.c_str(), segment.size));
        } else {
            check_cleanup(devpool_pool_free(on.pool, ptr, DEVPOOL_NO_STREAM));
        }
        bytes += segment.size;
    }
    return bytes;
}

std::vector<void *> Allocator::live_blocks(const PrivatePool &pool)
{
    std::vector<void *> live;
    for (const auto &[start, segment] : pool.arena.segments()) {
        pool.arena.walk(segment, [&](uintptr_t at, size_t, bool taken) {
            if (taken && blocks_.count(reinterpret_cast<void *>(at)))
                live.push_back(reinterpret_cast<void *>(at));
        });
    }
    return live;
}

bool Allocator::checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                         const std::unordered_set<void *> &expected)
{
    Lock lock(mutex_);
    std::vector<void *> live = live_blocks(private_pool(device, id));
    return live.size() == expected.size() &&
           std::all_of(live.begin(), live.end(), [&](void *ptr) { return expected.count(ptr); });
}

// The blocks that are live after a graph has been recorded, and so again after each of its replays.
struct Checkpoint : AllocatorState {
    MempoolId_t id;
    std::vector<std::pair<void *, Block>> blocks;
};

std::shared_ptr<AllocatorState> Allocator::getCheckpointState(DeviceIndex device, MempoolId_t id)
{
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->id = id;
    Lock lock(mutex_);
    for (void *ptr : live_blocks(private_pool(device, id)))
        checkpoint->blocks.emplace_back(ptr, blocks_.at(ptr));
    return checkpoint;
}

// Frees every block of the pool, then makes those of the checkpoint. The caller takes ownership
// from the tensors of the first, and gives it to the tensors of the second.
CheckpointDelta Allocator::setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<AllocatorState> state)
{
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "devpool: this checkpoint is another allocator's");
    CheckpointDelta delta;
    std::vector<Freed> freed;
    Lock lock(mutex_);
    for (void *ptr : live_blocks(private_pool(device, checkpoint->id)))
        freed.push_back(forget(ptr, nullptr));
    lock.unlock();
    for (Freed &one : freed) {
        delta.ptrs_freed.push_back(one.ptr);
        release(std::move(one));
    }
    release_postponed();

    lock.lock();
    PrivatePool &pool = private_pool(device, checkpoint->id);
    for (auto [ptr, block] : checkpoint->blocks) {
        TORCH_CHECK(pool.arena.take_at(reinterpret_cast<uintptr_t>(ptr), block.size()),
                    "devpool: a checkpoint cannot be restored while its memory is in use");
        block.pool = &pool;
        remember(ptr, std::move(block));
    }
    lock.unlock();
    for (const auto &[ptr, block] : checkpoint->blocks)
        delta.dataptrs_allocd.emplace_back(ptr, ptr, delete_block, c10::Device(c10::kCUDA, device));
    return delta;
}

} // namespace devpool_torch
