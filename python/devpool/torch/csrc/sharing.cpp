// Tensors in other processes and on other cards.
#include "allocator.h"
#include <cstring>

namespace devpool_torch
{

// PyTorch's own handles begin with a small version number, so it refuses this with a message.
constexpr std::string_view HANDLE_PREFIX = "devpool1";
// PyTorch's own allocator waits for the card when it drops the last received tensor of a segment.
// So a program may use a tensor this large on any stream, and drop it without waiting.
constexpr size_t LEAST_WITH_OWN_SEGMENT = 10 << 20;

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

// Waiting for the card is not possible during a capture; then the import is closed later.
void Allocator::end_import(void *ptr, bool waits)
{
    devpool_status status = waits ? devpool_share_close(ptr) : devpool_share_drop(ptr);
    if (status != DEVPOOL_ERROR_CAPTURE)
        return check_cleanup(status);
    Lock lock(mutex_);
    unclosed_imports_.push_back(ptr);
}

void Allocator::close_imports()
{
    Lock lock(mutex_);
    std::vector<void *> imports = std::exchange(unclosed_imports_, {});
    lock.unlock();
    for (void *ptr : imports)
        end_import(ptr, true);
}

// After this, PyTorch waits for the current stream and lets the sender reuse the memory.
void Allocator::drop_import(void *ptr)
{
    Lock lock(mutex_);
    auto import = imports_.extract(ptr);
    lock.unlock();
    end_import(ptr, import.mapped());
}

void Allocator::record_import(void *ptr)
{
    for (auto [at, end] = imports_.equal_range(ptr); at != end; ++at)
        at->second = true;
}

std::shared_ptr<void> Allocator::getIpcDevPtr(std::string text)
{
    devpool_share_handle handle;
    if (text.size() != HANDLE_PREFIX.size() + sizeof handle || text.find(HANDLE_PREFIX) != 0) {
        static std::once_flag once;
        std::call_once(once, [this] { stock_->init(gpu_count_); });
        return stock_->getIpcDevPtr(std::move(text));
    }
    std::memcpy(&handle, text.data() + HANDLE_PREFIX.size(), sizeof handle);
    void *ptr = nullptr;
    size_t size = 0;
    TORCH_CHECK(devpool_share_import(&handle, &ptr, &size) == DEVPOOL_OK,
                "devpool: a tensor from another process cannot be opened: ", devpool_last_error());
    Lock lock(mutex_);
    imports_.emplace(ptr, size >= LEAST_WITH_OWN_SEGMENT);
    lock.unlock();
    return {ptr, [this](void *import) { drop_import(import); }};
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
    check(devpool_pool_grant_peer(open(owner), gpu(device).name.c_str()));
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
