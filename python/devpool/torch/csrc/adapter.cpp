// The adapter is one translation unit, since PyTorch's headers take most of the compile time.
// NOLINTBEGIN(bugprone-suspicious-include)
#include "blocks.cpp"
#include "capacity.cpp"
#include "history.cpp"
#include "private_pools.cpp"
#include "sharing.cpp"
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
