// The loop of tensor_calls.py, through the call that PyTorch's operators make for each tensor.
#include <c10/cuda/CUDACachingAllocator.h>
#include <vector>

extern "C" void replace_blocks(const size_t *sizes, size_t count, size_t live, size_t passes)
{
    c10::Allocator *allocator = c10::cuda::CUDACachingAllocator::get();
    std::vector<c10::DataPtr> blocks(live);
    for (size_t pass = 0; pass < passes; pass++)
        for (size_t i = 0, slot = 0; i < count; i++, slot = slot + 1 == live ? 0 : slot + 1)
            blocks[slot] = allocator->allocate(sizes[i]);
}
