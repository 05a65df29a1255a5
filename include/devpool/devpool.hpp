/* devpool for C++17: allocators for the standard containers and Thrust, and a stream-ordered memory
 * resource for CCCL and RMM. docs/cpp.md is the guide.
 *
 * These are thread-safe handles to a pool, which must outlive them. Blocking is as in
 * <devpool/pool.h>. The parts that name CCCL's types appear when its headers are on the include
 * path, unless DEVPOOL_NO_CCCL is defined. */
#ifndef DEVPOOL_DEVPOOL_HPP
#define DEVPOOL_DEVPOOL_HPP

#include <cstddef>
#include <devpool/observe.h>
#include <devpool/pool.h>
#include <limits>
#include <new>
#include <stdexcept>
#include <type_traits>
#include <utility>

#if !defined(DEVPOOL_NO_CCCL) && __has_include(<thrust/device_ptr.h>) &&              \
    __has_include(<cuda_runtime_api.h>) && __has_include(<cuda/std/version>)
#define DEVPOOL_HAS_THRUST 1
#include <cuda/std/version>
#include <thrust/device_ptr.h>
#include <thrust/device_reference.h>
#if __has_include(<cuda/memory_resource>) &&                                                       \
    (CCCL_VERSION >= 3001000 || defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE))
#define DEVPOOL_HAS_CCCL_PROPERTIES 1
#include <cuda/memory_resource>
#endif
#endif

namespace devpool
{

/* Any failure but a lack of memory. */
class error : public std::runtime_error
{
  public:
    error(devpool_status status, const char *message) : std::runtime_error(message), status_(status)
    {
    }

    devpool_status status() const noexcept
    {
        return status_;
    }

  private:
    devpool_status status_;
};

/* what() says what is held, and which limit refused. */
class out_of_memory : public std::bad_alloc
{
  public:
    /* NOLINTNEXTLINE(bugprone-throw-keyword-missing): the member only holds the text */
    explicit out_of_memory(const char *message) : message_(message)
    {
    }

    const char *what() const noexcept override
    {
        return message_.what();
    }

  private:
    std::runtime_error message_; /* copying it cannot throw */
};

/* Throws unless the status of this thread's last call is DEVPOOL_OK. */
template <class OutOfMemory = out_of_memory> void check(devpool_status status)
{
    if (status == DEVPOOL_ERROR_OUT_OF_MEMORY)
        throw OutOfMemory(devpool_last_error());
    if (status != DEVPOOL_OK)
        throw error(status, devpool_last_error());
}

/* Tags what this thread allocates while the object lives. */
class tag_scope
{
  public:
    explicit tag_scope(const char *tag)
    {
        check(devpool_tag_push(tag));
    }

    tag_scope(const tag_scope &) = delete;
    tag_scope &operator=(const tag_scope &) = delete;

    ~tag_scope()
    {
        devpool_tag_pop();
    }
};

/* A stream argument: a cudaStream_t, a cuda::stream_ref or an rmm::cuda_stream_view. */
class stream_view
{
  public:
    template <class Stream,
              std::enable_if_t<std::is_convertible_v<Stream, devpool_stream>, int> = 0>
    stream_view(Stream stream) noexcept : stream_(stream)
    {
    }

    template <class Stream, class = decltype(devpool_stream{std::declval<Stream>().get()}),
              std::enable_if_t<!std::is_convertible_v<Stream, devpool_stream>, int> = 0>
    stream_view(Stream stream) noexcept : stream_(stream.get())
    {
    }

    devpool_stream handle() const noexcept
    {
        return stream_;
    }

  private:
    devpool_stream stream_;
};

enum class memory {
    device,
    pinned,
    host
};

/* A stream-ordered resource, with the calls of CCCL's old and new concepts. `OutOfMemory` is what
 * it throws when memory is short; RMM's failure handlers expect rmm::out_of_memory. */
template <memory Kind, class OutOfMemory = out_of_memory> class resource
{
  public:
    static constexpr std::size_t default_alignment = 256;

    /* The default pool of the GPU that is current now, of pinned memory, or of the host. */
    resource()
        : resource(Kind == memory::device ? nullptr
                   : Kind == memory::host ? "cpu"
                                          : "pinned")
    {
    }

    /* The device or the pool must have memory of this kind. */
    explicit resource(const char *device)
    {
        check<OutOfMemory>(devpool_default_pool(device, &pool_));
    }

    explicit resource(devpool_pool *pool) noexcept : pool_(pool)
    {
    }

    devpool_pool *pool() const noexcept
    {
        return pool_;
    }

    /* Size 0 gives a null pointer. */
    [[nodiscard]] void *allocate(stream_view stream, std::size_t bytes,
                                 std::size_t alignment = default_alignment) const
    {
        void *block = nullptr;
        check<OutOfMemory>(
            devpool_pool_alloc_aligned(pool_, bytes, alignment, stream.handle(), &block));
        return block;
    }

    /* A failure, such as a double free, changes nothing and shows only in devpool_last_error. */
    void deallocate(stream_view stream, void *block, std::size_t,
                    std::size_t = default_alignment) const noexcept
    {
        devpool_pool_free(pool_, block, stream.handle());
    }

    /* For use on any stream. The free waits for the device, as cudaFree does. */
    [[nodiscard]] void *allocate_sync(std::size_t bytes,
                                      std::size_t alignment = default_alignment) const
    {
        return allocate(stream_view(DEVPOOL_NO_STREAM), bytes, alignment);
    }

    void deallocate_sync(void *block, std::size_t bytes,
                         std::size_t alignment = default_alignment) const noexcept
    {
        deallocate(stream_view(DEVPOOL_NO_STREAM), block, bytes, alignment);
    }

    /* The same four, as CCCL named them before 3.1. */
    [[nodiscard]] void *allocate_async(std::size_t bytes, std::size_t alignment,
                                       stream_view stream) const
    {
        return allocate(stream, bytes, alignment);
    }

    void deallocate_async(void *block, std::size_t bytes, std::size_t alignment,
                          stream_view stream) const noexcept
    {
        deallocate(stream, block, bytes, alignment);
    }

    [[nodiscard]] void *allocate(std::size_t bytes, std::size_t alignment = default_alignment) const
    {
        return allocate_sync(bytes, alignment);
    }

    void deallocate(void *block, std::size_t bytes,
                    std::size_t alignment = default_alignment) const noexcept
    {
        deallocate_sync(block, bytes, alignment);
    }

    bool operator==(const resource &other) const noexcept
    {
        return pool_ == other.pool_;
    }

    bool operator!=(const resource &other) const noexcept
    {
        return pool_ != other.pool_;
    }

  private:
    devpool_pool *pool_ = nullptr;
};

using device_resource = resource<memory::device>;
using pinned_resource = resource<memory::pinned>;
using host_resource = resource<memory::host>;

#ifdef DEVPOOL_HAS_CCCL_PROPERTIES
template <memory Kind, class OutOfMemory, std::enable_if_t<Kind != memory::host, int> = 0>
constexpr void get_property(const resource<Kind, OutOfMemory> &,
                            cuda::mr::device_accessible) noexcept
{
}

template <memory Kind, class OutOfMemory, std::enable_if_t<Kind != memory::device, int> = 0>
constexpr void get_property(const resource<Kind, OutOfMemory> &, cuda::mr::host_accessible) noexcept
{
}
#endif

/* What the allocators share. The pool and the stream go with a container's contents. */
template <class T, memory Kind> class basic_allocator
{
  public:
    using value_type = T;
    using propagate_on_container_copy_assignment = std::true_type;
    using propagate_on_container_move_assignment = std::true_type;
    using propagate_on_container_swap = std::true_type;
    using is_always_equal = std::false_type;

    template <class U> struct rebind {
        using other = basic_allocator<U, Kind>;
    };

    basic_allocator() = default;

    /* With a stream, which must outlive the blocks, they are allocated and freed in its order. */
    explicit basic_allocator(stream_view stream) : stream_(stream)
    {
    }

    explicit basic_allocator(resource<Kind> from, stream_view stream = DEVPOOL_NO_STREAM) noexcept
        : resource_(from), stream_(stream)
    {
    }

    /* Without this, a pool would be taken for a stream. */
    explicit basic_allocator(devpool_pool *pool) noexcept : resource_(pool)
    {
    }

    template <class U>
    basic_allocator(const basic_allocator<U, Kind> &other) noexcept
        : resource_(other.get_resource()), stream_(other.stream())
    {
    }

    [[nodiscard]] T *allocate(std::size_t count) const
    {
        if (count > std::numeric_limits<std::size_t>::max() / sizeof(T))
            throw std::bad_array_new_length();
        return static_cast<T *>(resource_.allocate(stream_, count * sizeof(T), alignof(T)));
    }

    void deallocate(T *block, std::size_t count) const noexcept
    {
        resource_.deallocate(stream_, block, count * sizeof(T), alignof(T));
    }

    resource<Kind> get_resource() const noexcept
    {
        return resource_;
    }

    devpool_stream stream() const noexcept
    {
        return stream_.handle();
    }

    template <class U> bool operator==(const basic_allocator<U, Kind> &other) const noexcept
    {
        return resource_ == other.get_resource() && stream() == other.stream();
    }

    template <class U> bool operator!=(const basic_allocator<U, Kind> &other) const noexcept
    {
        return !(*this == other);
    }

  private:
    resource<Kind> resource_;
    stream_view stream_{DEVPOOL_NO_STREAM};
};

/* For the standard containers and thrust::host_vector. */
template <class T> using allocator = basic_allocator<T, memory::host>;
template <class T> using pinned_allocator = basic_allocator<T, memory::pinned>;

#ifdef DEVPOOL_HAS_THRUST
/* For thrust::device_vector, and for temporaries: thrust::cuda::par(allocator).on(stream). */
template <class T> class device_allocator : public basic_allocator<T, memory::device>
{
    using base = basic_allocator<T, memory::device>;

  public:
    using pointer = thrust::device_ptr<T>;
    using const_pointer = thrust::device_ptr<const T>;
    using reference = thrust::device_reference<T>;
    using const_reference = thrust::device_reference<const T>;
    using size_type = std::size_t;
    using difference_type = std::ptrdiff_t;

    template <class U> struct rebind {
        using other = device_allocator<U>;
    };

    using base::base;

    [[nodiscard]] pointer allocate(std::size_t count) const
    {
        return pointer(base::allocate(count));
    }

    void deallocate(pointer block, std::size_t count) const noexcept
    {
        base::deallocate(block.get(), count);
    }
};
#endif

} // namespace devpool

#endif
