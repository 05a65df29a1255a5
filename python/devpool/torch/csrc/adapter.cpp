// The adapter is one translation unit, since PyTorch's headers take most of the compile time.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "blocks.cpp"
#include "capacity.cpp"
#include "history.cpp"
#include "private_pools.cpp"
#include "regions.cpp"
#include "segments.cpp"
#include "sharing.cpp"
#include "start.cpp"
#include "streams.cpp"
// NOLINTEND(bugprone-suspicious-include)

// False if it is too late.
extern "C" __attribute__((visibility("default"))) bool devpool_torch_install()
{
    using namespace devpool_torch;
    CUDAAllocator *stock = c10::cuda::CUDACachingAllocator::get();
    if (stock->name() == "devpool")
        return true;
    if (stock->initialized())
        return false;
    static thread_local ThreadEnd end;
    auto *ours = new Allocator(stock);
    // PyTorch's changeCurrentAllocator does only the first, and torch.accelerator reads the second.
    c10::cuda::CUDACachingAllocator::allocator.store(ours);
    c10::SetAllocator(c10::kCUDA, ours, UINT8_MAX);
    return true;
}

// Lowers CUDA's figures for a card to what the limits leave.
extern "C" __attribute__((visibility("default"))) devpool_status
devpool_torch_restrict(int device, size_t *free_bytes, size_t *total_bytes)
{
    using namespace devpool_torch;
    Allowance left{*free_bytes, *total_bytes};
    devpool_status status =
        instance ? instance->allowance(static_cast<DeviceIndex>(device), left) : DEVPOOL_OK;
    *free_bytes = left.free;
    *total_bytes = left.total;
    return status;
}
