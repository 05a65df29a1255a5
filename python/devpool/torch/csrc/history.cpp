// PyTorch's memory history and snapshots.
#include "allocator.h"

namespace devpool_torch
{

// What a thread has asked to have written into its trace entries.
static thread_local struct Labels {
    std::vector<std::string> compile_contexts;
    std::string user_metadata;
    ThreadEnd end;
} labels;

bool Allocator::isHistoryEnabled()
{
    return recording_;
}

void Allocator::recordHistory(bool enabled, CreateContextFn gather, size_t most_entries,
                              RecordContext when, bool clear,
                              const std::vector<std::string> &skipped)
{
    std::vector<TraceEntry::Action> actions;
    actions.reserve(skipped.size());
#if PYTORCH_RELEASE >= 211
    for (const std::string &name : skipped)
        actions.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
#else
    (void)skipped;
#endif
    Lock lock(mutex_);
    recording_ = enabled;
    tracing_ = enabled || !trackers_.empty();
    gather_ = enabled ? gather : nullptr;
    gather_when_ = enabled ? when : RecordContext::NEVER;
    most_entries_ = std::max<size_t>(most_entries, 1);
    skipped_ = std::move(actions);
    if (enabled && !clear)
        return;
    annotations_.clear();
    for (int device = 0; device < gpu_count_; device++)
        gpus_[device]->trace.clear();
}

void Allocator::recordHistory(bool enabled, CreateContextFn gather, size_t most_entries,
                              RecordContext when, bool clear)
{
    recordHistory(enabled, gather, most_entries, when, clear, {});
}

void Allocator::attachAllocatorTraceTracker(AllocatorTraceTracker tracker)
{
    Lock lock(mutex_);
    trackers_.push_back(std::move(tracker));
    tracing_ = true;
}

template <typename Entry> static void append(std::deque<Entry> &ring, Entry entry, size_t most)
{
    while (ring.size() >= most)
        ring.pop_front();
    ring.push_back(std::move(entry));
}

void Allocator::recordAnnotation(const std::vector<std::pair<std::string, std::string>> &fields)
{
    if (!recording_)
        return;
    AnnotationEntry entry(c10::cuda::current_device(), c10::getApproximateTime());
    for (const auto &[name, value] : fields)
        entry.recordUserMetadata(name, value);
    Lock lock(mutex_);
    append(annotations_, std::move(entry), most_entries_);
}

void Allocator::pushCompileContext(std::string &context)
{
    if (recording_)
        labels.compile_contexts.push_back(context);
}

void Allocator::popCompileContext()
{
    if (!labels.compile_contexts.empty())
        labels.compile_contexts.pop_back();
}

bool Allocator::supportsUserMetadata()
{
    return true;
}

void Allocator::setUserMetadata(const std::string &metadata)
{
    labels.user_metadata = metadata;
}

std::string Allocator::getUserMetadata()
{
    return labels.user_metadata;
}

// Only the releases that call this have the action.
void Allocator::annotateMemory(const void *ptr, const std::string &metadata)
{
    Context context = gather(RecordContext::ALLOC);
    std::string before = std::exchange(labels.user_metadata, metadata);
    auto restore = c10::make_scope_exit([&] { labels.user_metadata = std::move(before); });
    Lock lock(mutex_);
    auto found = blocks_.find(const_cast<void *>(ptr));
    TORCH_CHECK(found != blocks_.end(), "invalid device pointer: ", ptr);
    [&]<typename Action>(Action) {
        if constexpr (requires { Action::ANNOTATE; })
            note(Action::ANNOTATE, ptr, found->second.requested, found->second, context);
    }(TraceEntry::ALLOC);
}

Context Allocator::getContextForPointer(const void *ptr)
{
    auto address = reinterpret_cast<uintptr_t>(ptr);
    Lock lock(mutex_);
    for (const auto &[start, block] : blocks_)
        if (address - reinterpret_cast<uintptr_t>(start) < block.size())
            return block.context;
    return nullptr;
}

Context Allocator::gather(RecordContext least)
{
    if (C10_LIKELY(gather_when_.load(std::memory_order_relaxed) < least))
        return nullptr;
    CreateContextFn function = gather_;
    return function ? function() : nullptr;
}

void Allocator::trace(TraceEntry::Action action, const void *ptr, size_t size, const Block &block,
                      const Context &context)
{
    TraceEntry entry(action, block.device, reinterpret_cast<size_t>(ptr), size, block.stream,
                     block.pool ? block.pool->id : MempoolId_t{0, 0}, c10::getApproximateTime(),
                     gather_when_ >= RecordContext::ALLOC ? context : nullptr);
    entry.compile_context_ = "N/A";
    if (!ThreadEnd::passed) {
        if (!labels.compile_contexts.empty())
            entry.compile_context_ = labels.compile_contexts.back();
#if PYTORCH_RELEASE >= 210
        entry.user_metadata_ = labels.user_metadata;
#endif
    }
    for (const auto &tracker : trackers_)
        tracker(entry);
    if (recording_ && !std::count(skipped_.begin(), skipped_.end(), action))
        append(gpus_[block.device]->trace, std::move(entry), most_entries_);
}

static SegmentInfo &add_segment(std::vector<SegmentInfo> &segments, DeviceIndex device,
                                uintptr_t start, void *stream, bool small)
{
    SegmentInfo &segment = segments.emplace_back();
    segment.device = device;
    segment.address = start;
    segment.stream = static_cast<cudaStream_t>(stream);
    segment.is_large = !small;
    return segment;
}

static void add_range(SegmentInfo &segment, size_t size, bool taken, const Block *block)
{
    BlockInfo &range = segment.blocks.emplace_back();
    range.size = size;
    range.active = taken;
    segment.total_size += size;
    segment.active_size += taken ? size : 0;
    if (!block)
        return;
    range.allocated = true;
    range.requested_size = block->requested;
    range.context_when_allocated = block->context;
    segment.allocated_size += size;
    segment.requested_size += block->requested;
}

void Allocator::describe(const PrivatePool &pool, DeviceIndex device,
                         std::vector<SegmentInfo> &segments)
{
    for (const auto &[start, segment] : pool.arena.segments()) {
        SegmentInfo &info = add_segment(segments, device, start, segment.stream, segment.small);
        info.owner_private_pool_id = pool.id;
#if PYTORCH_RELEASE >= 211
        info.registration_counter = segment.serial;
#endif
        pool.arena.walk(segment, [&](uintptr_t at, size_t size, bool taken) {
            auto block = blocks_.find(reinterpret_cast<void *>(at));
            add_range(info, size, taken, block == blocks_.end() ? nullptr : &block->second);
        });
    }
}

// Free memory outside private pools belongs to no library, so each run of blocks is a segment.
void Allocator::describe_shared_blocks(std::vector<SegmentInfo> &segments)
{
    std::map<uintptr_t, const Block *> ordered;
    for (const auto &[ptr, block] : blocks_)
        if (!block.pool)
            ordered.emplace(reinterpret_cast<uintptr_t>(ptr), &block);
    SegmentInfo *run = nullptr;
    for (const auto &[start, block] : ordered) {
        if (!run || run->address + run->total_size != start || run->stream != block->stream ||
            run->device != block->device) {
            run = &add_segment(segments, block->device, start, block->stream, block->is_small());
            run->is_expandable = true;
        }
        add_range(*run, block->size(), true, block);
    }
}

SnapshotInfo Allocator::snapshot(MempoolId_t id, bool with_traces)
{
    SnapshotInfo info{};
    bool all = id == MempoolId_t{0, 0};
    auto unix_ns = clock_.makeConverter();
    Lock lock(mutex_);
    if (all)
        describe_shared_blocks(info.segments);
    for (DeviceIndex device = 0; device < gpu_count_; device++) {
        const Card &on = *gpus_[device];
        for (const auto &[pool_id, pool] : on.private_pools)
            if (all || pool_id == id)
                describe(pool, device, info.segments);
        if (!with_traces)
            continue;
        for (TraceEntry &entry : info.device_traces.emplace_back(on.trace.begin(), on.trace.end()))
            entry.time_.t_ = unix_ns(entry.time_.approx_t_) / 1000;
    }
    if (with_traces)
        info.external_annotations.assign(annotations_.begin(), annotations_.end());
    for (AnnotationEntry &entry : info.external_annotations)
        entry.time_.t_ = unix_ns(entry.time_.approx_t_) / 1000;
    info.config_metadata.max_split_size = SIZE_MAX;
    info.config_metadata.expandable_segments = true;
    return info;
}

SnapshotInfo Allocator::snapshot(MempoolId_t id)
{
    return snapshot(id, true);
}

} // namespace devpool_torch
