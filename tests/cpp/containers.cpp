// The C++ header with no CUDA headers, on the host and on a simulated card.
#include "expect.hpp"
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

static void containers_use_the_pool()
{
    devpool_pool *pool = devpool::host_resource().pool();
    {
        std::vector<int, devpool::allocator<int>> numbers(1000);
        std::iota(numbers.begin(), numbers.end(), 0);
        EXPECT(stats_of(pool).live_bytes == 1000 * sizeof(int));
        std::map<int, int, std::less<>, devpool::allocator<std::pair<const int, int>>> squares;
        for (int number : numbers)
            squares[number] = number * number;
        EXPECT(squares.at(999) == 998001 && stats_of(pool).live_blocks == 1001);
        auto shared = std::allocate_shared<double>(devpool::allocator<double>(), 2.5);
        EXPECT(devpool_owns(shared.get()));
    }
    EXPECT(stats_of(pool).live_blocks == 0);

    struct alignas(4096) page {
        char byte;
    };
    std::vector<char, devpool::pinned_allocator<char>> before(1);
    std::vector<page, devpool::pinned_allocator<page>> pages(3);
    EXPECT(reinterpret_cast<std::uintptr_t>(pages.data()) % 4096 == 0);
    EXPECT(stats_of(devpool::pinned_resource().pool()).live_bytes == 3 * 4096 + 1);
}

static void contents_go_back_to_their_own_pool()
{
    devpool_pool *own = nullptr;
    devpool::check(devpool_pool_create("cpu", nullptr, &own));
    {
        using vector = std::vector<int, devpool::allocator<int>>;
        vector first(10, 1, devpool::allocator<int>(own)), second(20, 2), third(30, 3);
        EXPECT(first.get_allocator() != second.get_allocator());
        first.swap(second);
        third = std::move(second);
        EXPECT(third.size() == 10 && third.get_allocator() == devpool::allocator<char>(own));
        EXPECT(stats_of(own).live_bytes == 10 * sizeof(int));
    }
    devpool::check(devpool_pool_destroy(own));
}

static void a_resource_reuses_in_stream_order()
{
    struct like_cccl {
        devpool_stream get() const
        {
            return stream;
        }
        devpool_stream stream;
    };
    devpool_queue *queue = nullptr;
    devpool::check(devpool_queue_create("sim:0", DEVPOOL_PRIORITY_NORMAL, &queue));
    like_cccl stream{devpool_queue_stream(queue)};
    devpool::device_resource gpu;
    EXPECT(gpu == devpool::device_resource("sim:0") && gpu.allocate(stream, 0) == nullptr);

    // The simulated card runs the copy only once something waits for it.
    std::vector<char, devpool::pinned_allocator<char>> copied(1, 0);
    void *block = gpu.allocate(stream, 8 * MIB);
    devpool::check(devpool_fill(block, 1, 8 * MIB, queue));
    devpool::check(devpool_copy(copied.data(), block, 1, DEVPOOL_DEVICE_TO_HOST, queue));
    gpu.deallocate(stream, block, 8 * MIB);
    EXPECT(gpu.allocate_async(8 * MIB, 256, stream.get()) == block && copied[0] == 0);
    gpu.deallocate_async(block, 8 * MIB, 256, stream.get());

    gpu.deallocate_sync(gpu.allocate_sync(1), 1);
    EXPECT(copied[0] == 1 && stats_of(gpu.pool()).live_blocks == 0);
    devpool::check(devpool_queue_destroy(queue));
}

static void failures_are_exceptions()
{
    devpool::device_resource gpu;
    devpool::check(devpool_limit_set("sim:0", 16 * MIB));
    EXPECT(throws<std::bad_alloc>("16 MiB", [&] { return gpu.allocate(nullptr, 17 * MIB); }));
    EXPECT(throws<std::length_error>("16 MiB", [] {
        return devpool::resource<devpool::memory::device, std::length_error>().allocate(17 * MIB);
    }));
    EXPECT(throws<devpool::error>("power of two", [&] { return gpu.allocate_sync(1, 3); }));
    EXPECT(throws<devpool::error>("tpu", [] { return devpool::device_resource("tpu"); }));
    EXPECT(throws<std::bad_array_new_length>(
        "", [] { return devpool::allocator<long>().allocate(SIZE_MAX / 4); }));
    gpu.deallocate(gpu.allocate(16 * MIB), 16 * MIB);
}

static void a_tag_ends_with_its_scope()
{
    auto tagged = [] {
        devpool::tag_scope scope("weights");
        return std::vector<char, devpool::allocator<char>>(100);
    }();
    std::vector<char, devpool::allocator<char>> other(50);
    devpool_tag_stats stats{};
    stats.struct_size = sizeof stats;
    devpool::check(devpool_pool_get_tag_stats(devpool::host_resource().pool(), 0, &stats));
    EXPECT(std::string(stats.tag) == "weights" && stats.live_bytes == 100);
}

int main() // NOLINT(bugprone-exception-escape): that fails the test
{
    setenv("DEVPOOL_RUNTIME", "sim", 1);
    containers_use_the_pool();
    contents_go_back_to_their_own_pool();
    a_resource_reuses_in_stream_order();
    failures_are_exceptions();
    a_tag_ends_with_its_scope();
}
