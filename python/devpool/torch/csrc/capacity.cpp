// How much is held and may be held: statistics, the cap, the cache, and running out.
#include "allocator.h"
#include <cstring>

namespace devpool_torch
{

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;

devpool_pool_stats Allocator::pool_stats(DeviceIndex device, size_t size)
{
    devpool_pool_stats stats{};
    stats.struct_size = size;
    if (devpool_pool *pool = gpu(device).pool)
        check(devpool_pool_get_stats(pool, &stats));
    return stats;
}

// devpool gives levels, not every change, so the running totals move by what was seen to change.
// It has no small pool of reserved memory.
static void follow_level(StatArray &stats, size_t level, size_t peak)
{
    Stat &stat = stats[ALL];
    for (size_t step : {peak > size_t(stat.peak) ? peak : level, level}) {
        if (step > size_t(stat.current))
            stat.increase(step - stat.current);
        else
            stat.decrease(stat.current - step);
    }
    stats[LARGE] = stat;
}

static void add_up(DeviceStats &stats)
{
    for (StatArray *array : {&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes})
        for (int64_t Stat::*field : {&Stat::current, &Stat::allocated, &Stat::freed})
            (*array)[ALL].*field = (*array)[SMALL].*field + (*array)[LARGE].*field;
}

DeviceStats Allocator::getDeviceStats(DeviceIndex device)
{
    devpool_pool_stats pool = pool_stats(device);
    Card &on = gpu(device);
    Lock lock(mutex_);
    DeviceStats &stats = on.stats;
    add_up(stats);
    size_t reserved = pool.reserved_bytes + on.source_bytes;
    follow_level(stats.reserved_bytes, reserved, pool.peak_reserved_bytes);
    follow_level(stats.segment, reserved > 0, 0);
    follow_level(stats.inactive_split_bytes, pool.stranded_bytes, 0);
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.num_device_alloc = static_cast<int64_t>(pool.driver_calls - on.earlier_driver_calls);
    stats.num_alloc_retries = static_cast<int64_t>(pool.shortages - on.earlier_shortages);
    stats.max_split_size = -1;
    return stats;
}

static void reset(DeviceStats &stats, void (Stat::*what)())
{
    add_up(stats);
    for (StatArray *array : {&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes,
                             &stats.reserved_bytes, &stats.segment, &stats.inactive_split_bytes})
        for (Stat &stat : *array)
            (stat.*what)();
}

void Allocator::resetAccumulatedStats(DeviceIndex device)
{
    DeviceStats now = getDeviceStats(device);
    Card &on = gpu(device);
    Lock lock(mutex_);
    reset(on.stats, &Stat::reset_accumulated);
    on.stats.num_ooms = 0;
    on.earlier_driver_calls += now.num_device_alloc;
    on.earlier_shortages += now.num_alloc_retries;
}

void Allocator::resetPeakStats(DeviceIndex device)
{
    getDeviceStats(device);
    Card &on = gpu(device);
    if (devpool_pool *pool = on.pool)
        check(devpool_pool_reset_peaks(pool));
    Lock lock(mutex_);
    reset(on.stats, &Stat::reset_peak);
}

double Allocator::getMemoryFraction(DeviceIndex device)
{
    Card &on = gpu(device);
    Lock lock(mutex_);
    return on.fraction;
}

// Under `devpool run`, CUDA gives the limit as the card's size.
static size_t size_of_gpu(const std::string &name)
{
    devpool_device_info info{};
    info.struct_size = sizeof info;
    for (size_t index = 0; name != info.name; index++)
        check(devpool_device_at(index, &info));
    return info.total_bytes;
}

// A program may tighten the limit that its operator gave it, but not lift it.
void Allocator::setMemoryFraction(double fraction, DeviceIndex device)
{
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Please set within [0, 1].");
    open(device);
    Card &on = gpu(device);
    size_t total = size_of_gpu(on.name);
    devpool_limit_info info{};
    info.struct_size = sizeof info;
    check(devpool_limit_get(on.name.c_str(), &info));

    Lock lock(mutex_);
    size_t outer = on.without_fraction(info.limit_bytes);
    lock.unlock();
    size_t limit = outer;
    if (fraction < 1)
        limit = std::clamp<size_t>(size_t(fraction * double(total)), 1, outer ? outer : SIZE_MAX);
    check(devpool_limit_set(on.name.c_str(), limit));
    lock.lock();
    on.fraction = fraction;
    on.fraction_limit = limit;
    on.outer_limit = outer;
}

// What the limits from outside leave. As in PyTorch, the program's own fraction is not among them,
// and the cache is not free: programs add `reserved - allocated` themselves. Makes no context.
devpool_status Allocator::allowance(DeviceIndex device, Allowance &left)
{
    if (shimmed_ || device < 0 || device >= gpu_count_)
        return DEVPOOL_OK;
    Card &on = *gpus_[device];
    for (const std::string &scope : {on.name, std::string("gpu:all"), "group/" + on.name}) {
        devpool_limit_info info{};
        info.struct_size = sizeof info;
        devpool_status status = devpool_limit_get(scope.c_str(), &info);
        if (status == DEVPOOL_ERROR_INVALID) // the process is in no group
            continue;
        if (status != DEVPOOL_OK)
            return status;
        Lock lock(mutex_);
        size_t limit = scope == on.name ? on.without_fraction(info.limit_bytes) : info.limit_bytes;
        if (limit) {
            left.total = std::min(left.total, limit);
            left.free = std::min(left.free, limit - std::min(limit, info.held_bytes));
        }
    }
    return DEVPOOL_OK;
}

#if PYTORCH_RELEASE >= 210
std::pair<size_t, size_t> Allocator::getMemoryInfo(DeviceIndex device)
{
    auto [free, total] = CUDAAllocator::getMemoryInfo(device);
    Allowance left{free, total};
    check(allowance(device, left));
    return {left.free, left.total};
}
#endif

// cuDNN's benchmark mode asks how large a workspace it may try.
void Allocator::cacheInfo(DeviceIndex device, size_t *largest)
{
    c10::cuda::CUDAGuard guard(device);
    open(device);
    check(devpool_mem_get_info(largest, nullptr));
    seeks_workspace = true;
}

// A trim to nothing would also give up the copies that make the next sleep fast.
constexpr size_t KEEPING_HOST_COPIES = 1;

void Allocator::emptyCache(MempoolId_t id)
{
    bool all = id == MempoolId_t{0, 0};
    release_postponed();
    collect(all);
    for (DeviceIndex device = 0; device < gpu_count_; device++) {
        release_segments(device, [](const PrivatePool &pool, auto &) { return pool.is_unused(); });
        devpool_pool_stats stats = pool_stats(device);
        // A trim waits for the card, which PyTorch too does only if it has something to give back.
        if (all && !open_captures_ && stats.free_bytes + stats.pending_bytes > stats.stranded_bytes)
            check(devpool_pool_trim(open(device), KEEPING_HOST_COPIES));
    }
}

// devpool's last step before it refuses, whichever library in the process is short.
size_t Allocator::reclaim(void *arg, const char *scope, size_t)
try {
    auto *self = static_cast<Allocator *>(arg);
    if (!std::strstr(scope, "gpu"))
        return 0;
    // These free what was sent to other processes, once they have let go of it.
    size_t freed = 0;
    for (const auto &name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
        freed += c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    self->release_postponed();
    freed += self->collect(true);
    for (DeviceIndex device = 0; device < self->gpu_count_; device++)
        freed += self->release_segments(device, [](const PrivatePool &pool, auto &segment) {
            return pool.is_unused() || segment.origin == Origin::PAGES;
        });
    return freed;
} catch (const std::exception &) { // C frames lie between here and any handler
    return 0;
}

void Allocator::attachOutOfMemoryObserver(OutOfMemoryObserver observer)
{
    Lock lock(mutex_);
    observers_.push_back(std::move(observer));
}

void Allocator::fail(devpool_status status, const Block &block, const char *reason)
{
    std::string why = reason; // before another call overwrites it
    TORCH_CHECK(status == DEVPOOL_ERROR_OUT_OF_MEMORY, "devpool: ", why);
    size_t free = 0, total = 0;
    {
        c10::cuda::CUDAGuard guard(block.device);
        devpool_mem_get_info(&free, &total);
    }
    DeviceStats stats = getDeviceStats(block.device);
    size_t allocated = stats.allocated_bytes[0].current;
    Lock lock(mutex_);
    gpus_[block.device]->stats.num_ooms++;
    note(TraceEntry::OOM, reinterpret_cast<void *>(free), block.requested, block, block.context);
    auto observers = observers_;
    lock.unlock();

    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(block.size()), allocated,
                                     stats.reserved_bytes[0].current, {c10::kCUDA, block.device});
    for (const auto &observer : observers)
        observer(block.device, block.size(), total, free);
    // Libraries that look for a batch size match the first sentence.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ", format_size(block.size()),
                             " on GPU ", int(block.device), ", where PyTorch has ",
                             format_size(allocated), " allocated. devpool: ", why));
}

} // namespace devpool_torch
