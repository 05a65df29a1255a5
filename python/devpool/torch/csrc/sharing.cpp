// Tensors in other processes and on other cards.
#include "allocator.h"
#include <cstring>

namespace devpool_torch
{

// PyTorch's own handles begin with a small version number, so it refuses this with a message.
constexpr std::string_view HANDLE_PREFIX = "devpool1";

ShareableHandle Allocator::shareIpcHandle(void *ptr)
{
    Lock lock(mutex_);
    auto found = blocks_.find(ptr);
    // PyTorch makes the storage's device current. torch.compile's outputs have no block of their
    // own.
    DeviceIndex device =
        found != blocks_.end() ? found->second.device : c10::cuda::current_device();
    lock.unlock();
    devpool_share_handle handle;
    TORCH_CHECK(devpool_share_export(open(device), ptr, &handle) == DEVPOOL_OK,
                "devpool: this tensor cannot be sent to another process: ", devpool_last_error());
    return {0, std::string(HANDLE_PREFIX).append(std::begin(handle.bytes), std::end(handle.bytes))};
}

// Closing waits for the card, which is not possible during a capture; then it is done later.
void Allocator::close_imports(void *another)
{
    Lock lock(mutex_);
    std::vector<void *> imports = std::exchange(unclosed_imports_, {});
    lock.unlock();
    if (another)
        imports.push_back(another);
    for (void *ptr : imports) {
        devpool_status status = devpool_share_close(ptr);
        if (status == DEVPOOL_ERROR_CAPTURE) {
            Lock again(mutex_);
            unclosed_imports_.push_back(ptr);
        } else {
            check_cleanup(status);
        }
    }
}

std::shared_ptr<void> Allocator::getIpcDevPtr(std::string text)
{
    devpool_share_handle handle;
    if (text.size() != HANDLE_PREFIX.size() + sizeof handle || text.find(HANDLE_PREFIX) != 0) {
        static std::once_flag once;
        std::call_once(once, [this] { stock_->init(card_count_); });
        return stock_->getIpcDevPtr(std::move(text));
    }
    std::memcpy(&handle, text.data() + HANDLE_PREFIX.size(), sizeof handle);
    void *ptr = nullptr;
    TORCH_CHECK(devpool_share_import(&handle, &ptr, nullptr) == DEVPOOL_OK,
                "devpool: a tensor from another process cannot be opened: ", devpool_last_error());
    return {ptr, [this](void *import) { close_imports(import); }};
}

void Allocator::enablePeerAccess(DeviceIndex device, DeviceIndex owner)
{
    c10::cuda::CUDAGuard guard(device);
    // For memory that is not devpool's. Pages need their own grant.
    cudaError_t error = cudaDeviceEnablePeerAccess(owner, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled)
        (void)cudaGetLastError();
    else
        C10_CUDA_CHECK(error);
    check(devpool_pool_grant_peer(open(owner), card(device).name.c_str()));
}

cudaError_t Allocator::memcpyAsync(void *to, int to_device, const void *from, int from_device,
                                   size_t size, cudaStream_t stream, bool peers)
{
    // Between cards that are not peers, only the second call copies mapped pages.
    if (peers || to_device == from_device)
        return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
}

} // namespace devpool_torch
