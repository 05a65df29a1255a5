// PyTorch's CUDA allocator, over devpool's default pools.
//
// `mutex_` guards every field that is not atomic, unless its comment says otherwise. It is never
// held across a devpool call or while a stack is gathered, since either may run Python or come back
// here to free something.
//
// PYTORCH_RELEASE is 211 for 2.11. The interface differs between releases, so the functions that
// only some of them have go without `override`.
#pragma once

#include "arena.h"
#include "spin_lock.h"
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <deque>
#include <devpool/devpool.h>
#include <mutex>

#ifdef __clang__
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif

namespace devpool_torch
{

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::cuda::CUDAStream;
using Context = std::shared_ptr<c10::GatheredContext>;
using AnnotationEntry = decltype(SnapshotInfo::external_annotations)::value_type; // it has moved
using Lock = std::unique_lock<SpinLock>;
using Gate = std::unique_lock<std::mutex>;

// PyTorch's own figures: kernels may count on the first, and the statistics split at the second.
constexpr size_t ALIGNMENT = 512;
constexpr size_t LARGEST_SMALL = 1 << 20;

// Places in a StatArray.
constexpr auto ALL = static_cast<size_t>(StatType::AGGREGATE);
constexpr auto SMALL = static_cast<size_t>(StatType::SMALL_POOL);
constexpr auto LARGE = static_cast<size_t>(StatType::LARGE_POOL);

constexpr size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

// What a CUDA graph or a torch.cuda.MemPool allocates from.
struct PrivatePool {
    MempoolId_t id;
    int users = 0, routes = 0;
    int growing = 0;         // calls that are fetching a segment, with the lock dropped
    bool for_graphs = false; // a capture has allocated from it
    Arena arena;
    std::shared_ptr<CUDAAllocator> source; // of segments; null for devpool

    bool is_unused() const
    {
        return !users && !growing && !routes;
    }
};

inline bool is_foreign(const Arena::Segment &segment)
{
    return segment.origin == Origin::SOURCE || segment.origin == Origin::SAVER;
}

struct Block {
    size_t requested;
    cudaStream_t stream;
    PrivatePool *pool; // null for a block of devpool's
    DeviceIndex device;
    bool external; // the stream is not PyTorch's, and may be destroyed before the block is freed
    Context context;

    size_t size() const
    {
        return round_up(requested, ALIGNMENT);
    }

    bool is_small() const
    {
        return size() <= LARGEST_SMALL;
    }

    size_t kind() const
    {
        return is_small() ? SMALL : LARGE;
    }
};

// A block on its way back.
struct Freed {
    void *ptr;
    Block block;
    std::vector<CUDAStream> further_streams; // those that devpool has not been told of
    size_t marks_left = 0;
};

// An event that was recorded on one of a block's further streams when it was freed.
struct Mark {
    cudaEvent_t event;
    std::shared_ptr<Freed> freed; // shared by the block's marks
};

// What limits leave of a card.
struct Allowance {
    size_t free = SIZE_MAX, total = SIZE_MAX;
};

struct Card {
    struct Route {
        PrivatePool *pool;
        std::function<bool(cudaStream_t)> takes;
        bool is_capture;
    };

    struct OwnStream {
        std::atomic<bool> bound{false};
        std::atomic<cudaStream_t> handle{nullptr}; // valid once it is bound
    };

    std::string name;
    std::atomic<devpool_pool *> pool{nullptr};
    std::array<OwnStream, 2048> streams; // by PyTorch's id
    std::map<MempoolId_t, PrivatePool> private_pools;
    std::vector<Route> routes;
    DeviceStats stats;
    uint64_t earlier_driver_calls = 0, earlier_shortages = 0;
    size_t source_bytes = 0; // in segments that did not come from devpool
    double fraction = 1;
    size_t fraction_limit = 0, outer_limit = 0; // the limit as last set here, and before that
    std::deque<TraceEntry> trace;

    size_t without_fraction(size_t limit) const
    {
        return limit == fraction_limit ? outer_limit : limit;
    }

    const OwnStream *bound_stream(CUDAStream stream) const
    {
        auto id = static_cast<uint64_t>(stream.id());
        return id < streams.size() && streams[id].bound ? &streams[id] : nullptr;
    }
};

class Allocator final : public CUDAAllocator
{
  public:
    explicit Allocator(CUDAAllocator *stock);

    // start.cpp
    void init(int device_count) override;
    bool initialized() override;
    std::string name() override;

    // blocks.cpp
    c10::DataPtr allocate(size_t size) override;
    c10::DeleterFnPtr raw_deleter() const override;
    void *raw_alloc(size_t size) override;
    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override;
    void raw_delete(void *ptr) override;
    void *getBaseAllocation(void *ptr, size_t *size) override;
    void copy_data(void *to, const void *from, size_t size) const override;
    void enable(bool value) override;
    bool isEnabled() const override;

    // streams.cpp
    void recordStream(const c10::DataPtr &data, CUDAStream stream) override;
    bool isCaptureContext(DeviceIndex device);

    // capacity.cpp
    DeviceStats getDeviceStats(DeviceIndex device) override;
    void resetAccumulatedStats(DeviceIndex device) override;
    void resetPeakStats(DeviceIndex device) override;
    double getMemoryFraction(DeviceIndex device) override;
    void setMemoryFraction(double fraction, DeviceIndex device) override;
    void cacheInfo(DeviceIndex device, size_t *largest) override;
    void emptyCache(MempoolId_t id) override;
    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override;
    devpool_status allowance(DeviceIndex device, Allowance &left);
#if PYTORCH_RELEASE >= 210
    std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override;
    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) override
    {
        return {};
    }
#endif
#if PYTORCH_RELEASE >= 212
    // These hear of requests that the stock allocator refuses without trying. devpool always tries.
    void attachOomRejectionObserver(OomRejectionObserver) override
    {
    }
#endif

    // private_pools.cpp
    void beginAllocateToPool(DeviceIndex device, MempoolId_t id,
                             std::function<bool(cudaStream_t)> takes) override;
    void endAllocateToPool(DeviceIndex device, MempoolId_t id) override;
    void releasePool(DeviceIndex device, MempoolId_t id) override;
    int getPoolUseCount(DeviceIndex device, MempoolId_t id) override;
    void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> source);
    void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator *source);
    void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lend);
    void setUseOnOOM(DeviceIndex device, MempoolId_t id);
    void setNoSplit(DeviceIndex device, MempoolId_t id);
    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                  const std::unordered_set<void *> &expected) override;
    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override;
    CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                           std::shared_ptr<AllocatorState> state) override;

    // sharing.cpp
    ShareableHandle shareIpcHandle(void *ptr) override;
    std::shared_ptr<void> getIpcDevPtr(std::string text) override;
    void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override;
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool peers) override;

    // history.cpp
    bool isHistoryEnabled() override;
    void recordHistory(bool enabled, CreateContextFn gather, size_t most_entries,
                       RecordContext when, bool clear, const std::vector<std::string> &skipped);
    void recordHistory(bool enabled, CreateContextFn gather, size_t most_entries,
                       RecordContext when, bool clear);
    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override;
    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &fields) override;
    void pushCompileContext(std::string &context) override;
    void popCompileContext() override;
    bool supportsUserMetadata();
    void setUserMetadata(const std::string &metadata);
    std::string getUserMetadata();
    void annotateMemory(const void *ptr, const std::string &metadata);
    Context getContextForPointer(const void *ptr);
    SnapshotInfo snapshot(MempoolId_t id, bool with_traces);
    SnapshotInfo snapshot(MempoolId_t id);

  private:
    using Choice = std::function<bool(const PrivatePool &, const Arena::Segment &)>;

    Card &gpu(DeviceIndex device);
    C10_NOINLINE devpool_pool *open(DeviceIndex device);
    devpool_pool *pool_of(DeviceIndex device)
    {
        devpool_pool *pool = gpu(device).pool;
        return C10_LIKELY(pool) ? pool : open(device);
    }
    C10_NOINLINE bool bind_if_own(CUDAStream stream);
    void *new_block(size_t size, DeviceIndex device, cudaStream_t stream, bool own);
    C10_NOINLINE void *new_special_block(size_t size, CUDAStream stream, bool own,
                                         const void *caller);
    C10_NOINLINE void keep_for_graph(void *ptr, const Block &block);
    void give_back(void *ptr, const Block &block);
    C10_NOINLINE void release(void *ptr, const Block &block);
    void hold(Freed freed);
    bool record_marks(const std::shared_ptr<Freed> &freed);
    C10_NOINLINE size_t collect(bool wait);
    void release_postponed();
    C10_NOINLINE void report(void *ptr, int64_t change, DeviceIndex device);
    devpool_pool_stats pool_stats(DeviceIndex device, size_t size = sizeof(devpool_pool_stats));
    [[noreturn]] C10_NOINLINE void fail(devpool_status status, const Block &block,
                                        const char *reason = devpool_last_error());
    static size_t reclaim(void *arg, const char *scope, size_t bytes);
    C10_NOINLINE void *from_private_pool(Block &block);
    C10_NOINLINE void to_private_pool(void *ptr, const Block &block);
    devpool_status fetch_segment(const PrivatePool &pool, const Block &block,
                                 Arena::Segment &segment, std::string &why);
    devpool_status fetch_foreign(const PrivatePool &pool, const Block &block,
                                 Arena::Segment &segment, std::string &why);
    size_t release_segments(DeviceIndex device, const Choice &chosen);
    void end_import(void *ptr, bool waits);
    void close_imports();
    void drop_import(void *ptr);
    Context gather(RecordContext least);

    // These are called with the lock held.
    void remember(void *ptr, Block &&block);
    Block forget(void *ptr, const Context &context);
    PrivatePool *routed_pool(const Block &block, bool saver);
    PrivatePool &private_pool(DeviceIndex device, MempoolId_t id);
    void record_import(void *ptr);
    std::vector<void *> live_blocks(const PrivatePool &pool);
    void note(TraceEntry::Action action, const void *ptr, size_t size, const Block &block,
              const Context &context)
    {
        if (C10_UNLIKELY(tracing_))
            trace(action, ptr, size, block, context);
    }
    C10_NOINLINE void trace(TraceEntry::Action action, const void *ptr, size_t size,
                            const Block &block, const Context &context);
    void describe(const PrivatePool &pool, DeviceIndex device, std::vector<SegmentInfo> &segments);
    void describe_shared_blocks(std::vector<SegmentInfo> &segments);

    CUDAAllocator *stock_; // opens what processes without devpool share
    // Under `devpool run`, whose shim charges and reports whatever goes straight to the driver.
    const bool shimmed_;
    // If torch_memory_saver is preloaded: whether it wants this thread's allocations.
    bool (*const saver_is_on_)();

    SpinLock mutex_;
    std::mutex capture_gate_; // taken first; no capture begins while it is held
    std::array<std::unique_ptr<Card>, C10_COMPILE_TIME_MAX_GPUS> gpus_;
    std::atomic<DeviceIndex> gpu_count_{0};
    std::atomic<int> open_routes_{0}, open_captures_{0};
    ska::flat_hash_map<void *, Block> blocks_;
    // Of blocks in private pools, and streams of other cards. devpool keeps track of the rest.
    std::unordered_map<void *, std::vector<CUDAStream>> further_streams_;
    std::vector<Freed> postponed_;                           // until a capture has ended
    std::unordered_map<CUDAStream, std::deque<Mark>> marks_; // guarded by `capture_gate_`
    std::atomic<bool> has_marks_{false};
    std::unordered_multimap<void *, bool> imports_; // whether dropping one waits for the card
    std::vector<void *> unclosed_imports_;
    std::vector<OutOfMemoryObserver> observers_;

    std::atomic<CreateContextFn> gather_{nullptr};
    std::atomic<RecordContext> gather_when_{RecordContext::NEVER};
    std::atomic<bool> recording_{false};
    bool tracing_ = false; // recording, or a tracker listens
    std::deque<AnnotationEntry> annotations_;
    size_t most_entries_ = 1;
    std::vector<TraceEntry::Action> skipped_;
    std::vector<AllocatorTraceTracker> trackers_;
    c10::ApproximateClockToUnixTimeConverter clock_;
};

// Never destroyed: tensors are freed until the very end of the process.
inline Allocator *instance;

// Tensors are also freed after a thread's locals are gone, PyTorch's current streams among them.
// One of these, made after those, is destroyed before them.
struct ThreadEnd {
    static inline thread_local bool passed;

    ~ThreadEnd()
    {
        passed = true;
    }
};

void delete_block(void *ptr);

// regions.cpp: whether the block that `caller` is asking for must stay out of the thread's region.
C10_NOINLINE bool is_for_all_code(size_t size, const void *caller);

// cuDNN's search has asked how much there is, and will now try sizes until a workspace fits.
inline thread_local bool seeks_workspace;

inline void check(devpool_status status)
{
    TORCH_CHECK(status == DEVPOOL_OK, "devpool: ", devpool_last_error());
}

// Leaves no error pending.
inline bool succeeded(cudaError_t error)
{
    if (error != cudaSuccess)
        (void)cudaGetLastError();
    return error == cudaSuccess;
}

// False too if CUDA cannot tell.
inline bool is_outside_capture(DeviceIndex device, cudaStream_t stream)
{
    c10::cuda::CUDAGuard guard(device);
    cudaStreamCaptureStatus status{};
    return succeeded(cudaStreamIsCapturing(stream, &status)) &&
           status == cudaStreamCaptureStatusNone;
}

// For calls that destructors make. In a forked child, or at exit, there is nothing to give back to.
C10_NOINLINE inline void check_cleanup(devpool_status status)
{
    if (status == DEVPOOL_OK || status == DEVPOOL_ERROR_FORKED || status == DEVPOOL_ERROR_NO_DEVICE)
        return;
    TORCH_WARN_ONCE("devpool: ", devpool_last_error());
}

} // namespace devpool_torch
