// The pools of CUDA graphs and of torch.cuda.MemPool. Each is an arena of segments.
#include "allocator.h"

namespace devpool_torch
{

PrivatePool &Allocator::private_pool(DeviceIndex device, MempoolId_t id)
{
    auto &pools = gpu(device).private_pools;
    auto found = pools.find(id);
    TORCH_CHECK(found != pools.end() && found->second.users > 0, "devpool: the memory pool (",
                id.first, ", ", id.second, ") is not in use on GPU ", int(device));
    return found->second;
}

static PrivatePool &add_user(Card &gpu, MempoolId_t id)
{
    PrivatePool &pool = gpu.private_pools[id];
    pool.id = id;
    pool.users++;
    return pool;
}

void Allocator::createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                                   std::shared_ptr<CUDAAllocator> source)
{
    Card &on = gpu(device);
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

// PyTorch calls this just before a capture begins, and also for use_mem_pool. A capture's filter
// takes only the streams of that capture, so it takes none yet, unless it is nested in another.
void Allocator::beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                                    std::function<bool(cudaStream_t)> takes)
{
    Card &on = gpu(device);
    CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    bool is_capture = !takes(current) || !is_outside_capture(device, current);
    if (is_capture && !open_captures_) {
        collect(false);
        // The graph will not use pages that a MemPool has had so far, and may need their room.
        release_segments(device, [&](const PrivatePool &pool, const Arena::Segment &segment) {
            return pool.id == id && segment.origin == Origin::PAGES;
        });
    }
    Gate gate(capture_gate_);
    if (is_capture)
        check(devpool_capture_begin());
    Lock lock(mutex_);
    PrivatePool &pool = add_user(on, id);
    on.routes.push_back({&pool, std::move(takes), is_capture});
    pool.routes++;
    open_routes_++;
    if (!is_capture)
        return;
    open_captures_++;
    pool.for_graphs = true;
    for (auto &[other_id, other] : on.private_pools)
        if (!other.for_graphs || &other == &pool)
            other.arena.mark_captured();
}

void Allocator::endAllocateToPool(DeviceIndex device, MempoolId_t id)
{
    auto &routes = gpu(device).routes;
    Lock lock(mutex_);
    auto route = std::find_if(routes.rbegin(), routes.rend(),
                              [&](const Card::Route &r) { return r.pool->id == id; });
    TORCH_CHECK(route != routes.rend(), "endAllocatePool: not currently recording to mempool_id");
    bool was_capture = route->is_capture;
    route->pool->routes--;
    routes.erase(std::next(route).base());
    open_routes_--;
    open_captures_ -= was_capture;
    lock.unlock();
    if (was_capture)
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
    auto &pools = gpu(device).private_pools;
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

// Null if the block belongs in devpool's own pool.
PrivatePool *Allocator::routed_pool(const Block &block, bool saver)
{
    Card &on = *gpus_[block.device];
    auto route = std::find_if(on.routes.rbegin(), on.routes.rend(),
                              [&](const Card::Route &r) { return r.takes(block.stream); });
    // torch_memory_saver can also be on outside its regions. A pool with no users then works as
    // PyTorch's own cache would.
    if (route == on.routes.rend())
        return saver ? &on.private_pools[{0, 0}] : nullptr;
    PrivatePool &pool = *route->pool;
    // Another library may be capturing.
    pool.for_graphs = pool.for_graphs || !is_outside_capture(block.device, block.stream);
    return &pool;
}

void *Allocator::from_private_pool(Block &block)
{
    bool saver = saver_is_on_ && saver_is_on_();
    Card &on = gpu(block.device);
    const char *region = devpool_region_current();
    void *nothing = nullptr;
    if (region) // which fails if it sleeps, as the arena's spare room then does
        check(devpool_pool_alloc(open(block.device), 0, DEVPOOL_NO_STREAM, &nothing));
    Lock lock(mutex_);
    if (!(block.pool = routed_pool(block, saver)))
        return nullptr;
    PrivatePool &pool = *block.pool;
    // Programs take legacy IPC handles of graph memory, which pages do not have.
    Origin origin = pool.source       ? Origin::SOURCE
                    : saver           ? Origin::SAVER
                    : pool.for_graphs ? Origin::WHOLE
                                      : Origin::PAGES;
    uintptr_t start = 0;
    for (bool last = false;
         !(start = pool.arena.take(block.size(), block.stream, block.is_small(), origin, region));
         last = true) {
        Arena::Segment segment{0, 0, block.stream, block.is_small(), origin, region};
        {
            pool.growing++;
            auto relock = c10::make_scope_exit([&] {
                lock.lock();
                pool.growing--;
            });
            lock.unlock();
            std::string why;
            if (devpool_status status = fetch_segment(pool, block, segment, why)) {
                if (last || status != DEVPOOL_ERROR_OUT_OF_MEMORY)
                    fail(status, block, why.c_str());
                // Another allocator is asked to free only here, where the program is using it.
                collect(true);
                release_segments(block.device, [&](const PrivatePool &its, const auto &) {
                    return its.is_unused() || (&its == &pool && !pool.for_graphs);
                });
                continue;
            }
        }
        pool.arena.add(segment);
        on.source_bytes += is_foreign(segment) ? segment.size : 0;
        note(TraceEntry::SEGMENT_ALLOC, reinterpret_cast<void *>(segment.start), segment.size,
             block, block.context);
        pool.arena.take_at(start = segment.start, block.size());
        break;
    }
    if (open_captures_ && !pool.for_graphs)
        pool.arena.mark_captured();
    remember(reinterpret_cast<void *>(start), std::move(block));
    return reinterpret_cast<void *>(start);
}

void Allocator::to_private_pool(void *ptr, const Block &block)
{
    Lock lock(mutex_);
    block.pool->arena.give(reinterpret_cast<uintptr_t>(ptr));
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
    std::vector<std::pair<void *, Block>> freed;
    Lock lock(mutex_);
    for (void *ptr : live_blocks(private_pool(device, checkpoint->id)))
        freed.emplace_back(ptr, forget(ptr, nullptr));
    lock.unlock();
    for (const auto &[ptr, block] : freed) {
        delta.ptrs_freed.push_back(ptr);
        release(ptr, block);
    }
    release_postponed();
    collect(true);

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
