// How much is held and may be held: statistics, the cap, the cache, and running out.
#include "allocator.h"
#include <cstring>

namespace devpool_torch
{

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

devpool_pool_stats Allocator::pool_stats(DeviceIndex device, size_t size)
{
    devpool_pool_stats stats{};
    stats.struct_size = size;
    if (devpool_pool *pool = card(device).pool)
        check(devpool_pool_get_stats(pool, &stats));
    return stats;
}

// devpool gives levels, not every change, so the running totals move by what was seen to change.
// It has no small pool of reserved memory.
static void follow_level(StatArray &stats, size_t level, size_t peak)
{
    Stat &stat = stats[static_cast<size_t>(StatType::AGGREGATE)];
    for (size_t step : {peak > size_t(stat.peak) ? peak : level, level}) {
        if (step > size_t(stat.current))
            stat.increase(step - stat.current);
        else
            stat.decrease(stat.current - step);
    }
    stats[static_cast<size_t>(StatType::LARGE_POOL)] = stat;
}

DeviceStats Allocator::getDeviceStats(DeviceIndex device)
{
    devpool_pool_stats pool = pool_stats(device);
    Card &on = card(device);
    Lock lock(mutex_);
    DeviceStats &stats = on.stats;
    size_t reserved = pool.reserved_bytes + on.source_bytes;
    follow_level(stats.reserved_bytes, reserved, pool.peak_reserved_bytes);
    follow_level(stats.segment, reserved > 0, 0);
    follow_level(stats.inactive_split_bytes, pool.stranded_bytes, 0);
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    stats.num_device_alloc = static_cast<int64_t>(pool.driver_calls - on.earlier_driver_calls);
    stats.max_split_size = -1;
    return stats;
}

static void reset(DeviceStats &stats, void (Stat::*what)())
{
    for (StatArray *array : {&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes,
                             &stats.reserved_bytes, &stats.segment, &stats.inactive_split_bytes})
        for (Stat &stat : *array)
            (stat.*what)();
}

void Allocator::resetAccumulatedStats(DeviceIndex device)
{
    DeviceStats now = getDeviceStats(device);
    Card &on = card(device);
    Lock lock(mutex_);
    reset(on.stats, &Stat::reset_accumulated);
    on.stats.num_ooms = 0;
    on.earlier_driver_calls += now.num_device_alloc;
}

void Allocator::resetPeakStats(DeviceIndex device)
{
    getDeviceStats(device);
    Card &on = card(device);
    if (devpool_pool *pool = on.pool)
        check(devpool_pool_reset_peaks(pool));
    Lock lock(mutex_);
    reset(on.stats, &Stat::reset_peak);
}

double Allocator::getMemoryFraction(DeviceIndex device)
{
    Card &on = card(device);
    Lock lock(mutex_);
    return on.fraction;
}

// A program may tighten the limit that its operator gave it, but not lift it.
void Allocator::setMemoryFraction(double fraction, DeviceIndex device)
{
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                ". Please set within [0, 1].");
    open(device);
    Card &on = card(device);
    size_t free = 0, total = 0;
    c10::cuda::CUDAGuard guard(device);
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    devpool_limit_info info{};
    info.struct_size = sizeof info;
    check(devpool_limit_get(on.name.c_str(), &info));

    Lock lock(mutex_);
    size_t outer = info.limit_bytes == on.fraction_limit ? on.outer_limit : info.limit_bytes;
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

// cuDNN's benchmark mode asks how large a workspace it may try.
void Allocator::cacheInfo(DeviceIndex device, size_t *largest)
{
    c10::cuda::CUDAGuard guard(device);
    open(device);
    check(devpool_mem_get_info(largest, nullptr));
}

void Allocator::emptyCache(MempoolId_t id)
{
    release_postponed();
    for (DeviceIndex device = 0; device < card_count_; device++) {
        release_unused_pools(device);
        devpool_pool_stats stats = pool_stats(device);
        if (id != MempoolId_t{0, 0} ||
            stats.free_bytes + stats.pending_bytes <= stats.stranded_bytes)
            continue;
        // As cudaFree would. Code that is right with PyTorch's allocator may still be reading a
        // freed block on a stream that it never recorded.
        Lock gate(capture_gate_);
        if (open_routes_)
            continue;
        c10::cuda::CUDAGuard guard(device);
        C10_CUDA_CHECK(cudaDeviceSynchronize());
        check(devpool_pool_trim(open(device), 0));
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
    for (DeviceIndex device = 0; device < self->card_count_; device++)
        freed += self->release_unused_pools(device);
    return freed;
} catch (const std::exception &) { // C frames lie between here and any handler
    return 0;
}

void Allocator::attachOutOfMemoryObserver(OutOfMemoryObserver observer)
{
    Lock lock(mutex_);
    observers_.push_back(std::move(observer));
}

void Allocator::fail(devpool_status status, const Block &block)
{
    std::string why = devpool_last_error();
    TORCH_CHECK(status == DEVPOOL_ERROR_OUT_OF_MEMORY, "devpool: ", why);
    size_t free = 0, total = 0;
    {
        c10::cuda::CUDAGuard guard(block.device);
        devpool_mem_get_info(&free, &total);
    }
    DeviceStats stats = getDeviceStats(block.device);
    size_t allocated = stats.allocated_bytes[0].current;
    Lock lock(mutex_);
    cards_[block.device]->stats.num_ooms++;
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
