// Starting up: the cards, their pools, and PyTorch's own settings.
#include "allocator.h"
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <dlfcn.h>
#include <pthread.h>

namespace devpool_torch
{

// PyTorch asserts that a `backend:` in its settings is the allocator's name. While it parses them,
// the allocator answers to the name of the one that it replaced.
static thread_local bool parsing_settings;

template <typename Parse> static void as_stock(Parse parse)
{
    bool before = std::exchange(parsing_settings, true);
    auto restore = c10::make_scope_exit([&] { parsing_settings = before; });
    parse();
}

Allocator::Allocator(CUDAAllocator *stock)
    : stock_(stock), shimmed_(dlsym(RTLD_DEFAULT, "devpool_preload_dlsym")),
      saver_is_on_(reinterpret_cast<bool (*)()>(dlsym(RTLD_DEFAULT, "tms_get_interesting_region")))
{
    instance = this;
    // A forked DataLoader worker may drop tensors that it inherited.
    auto lock = [] {
        instance->capture_gate_.lock();
        instance->mutex_.lock();
    };
    auto unlock = [] {
        instance->mutex_.unlock();
        instance->capture_gate_.unlock();
    };
    pthread_atfork(lock, unlock, unlock);
#if PYTORCH_RELEASE >= 210
    c10::CachingAllocator::AcceleratorAllocatorConfig::registerDeviceConfigParserHook(
        [](const std::string &text) {
            as_stock([&] { CUDAAllocatorConfig::instance().parseArgs(text); });
        },
        {});
#endif
}

void Allocator::init(int device_count)
{
    if (initialized())
        return;
    // No sooner, since a script may set the variable after it has imported PyTorch.
    as_stock([] { CUDAAllocatorConfig::instance(); });
    for (int device = 0; device < device_count; device++) {
        gpus_.at(device) = std::make_unique<Card>();
        gpus_[device]->name = "gpu:" + std::to_string(device);
    }
    if (device_count)
        check(devpool_reclaimer_add(reclaim, this));
    gpu_count_ = static_cast<DeviceIndex>(device_count);
}

bool Allocator::initialized()
{
    return gpu_count_ > 0;
}

std::string Allocator::name()
{
    return parsing_settings ? stock_->name() : "devpool";
}

Card &Allocator::gpu(DeviceIndex device)
{
    TORCH_CHECK(device >= 0 && device < gpu_count_, "Invalid device argument ", int(device),
                initialized() ? "" : ": CUDA has not been initialized");
    return *gpus_[device];
}

// Pools are opened on first use, so that other cards get no context.
devpool_pool *Allocator::open(DeviceIndex device)
{
    Card &on = gpu(device);
    devpool_pool *pool = on.pool.load(std::memory_order_acquire);
    if (pool)
        return pool;
    check(devpool_default_pool(on.name.c_str(), &pool));
    check(devpool_pool_confine(pool));
    on.pool = pool;
#if PYTORCH_RELEASE >= 210
    if (double fraction = CUDAAllocatorConfig::per_process_memory_fraction(); fraction < 1)
        setMemoryFraction(fraction, device);
#endif
    return pool;
}

} // namespace devpool_torch
