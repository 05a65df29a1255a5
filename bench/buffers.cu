// Dual buffers beside the plain CUDA calls that they stand in for. Every result is checked by a
// kernel or on the host. `--quick` uses a sixteenth of the sizes, for compute-sanitizer.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <devpool/buffer.h>
#include <devpool/limit.h>
#include <vector>

namespace
{

size_t large = size_t{1} << 30;
int repeats = 9, calls = 200000;
devpool_queue *queue;
cudaStream_t stream;

__device__ unsigned long long wrong_on_card;
__constant__ unsigned addend[2];

void expect(bool condition, const char *message)
{
    if (!condition) {
        fprintf(stderr, "failed: %s\n", message);
        exit(1);
    }
}

void check(devpool_status status)
{
    if (status != DEVPOOL_OK)
        expect(false, devpool_last_error());
}

void check(cudaError_t error)
{
    if (error != cudaSuccess)
        expect(false, cudaGetErrorString(error));
}

__device__ size_t first_index()
{
    return blockIdx.x * size_t{blockDim.x} + threadIdx.x;
}

__global__ void add(unsigned *data, size_t count)
{
    for (size_t i = first_index(); i < count; i += gridDim.x * blockDim.x)
        data[i] += addend[1];
}

// Expects first + i * step at index i.
__global__ void verify(const unsigned *data, size_t count, unsigned first, unsigned step)
{
    for (size_t i = first_index(); i < count; i += gridDim.x * blockDim.x)
        if (data[i] != first + unsigned(i) * step)
            atomicAdd(&wrong_on_card, 1);
}

void expect_nothing_wrong()
{
    unsigned long long wrong;
    check(cudaDeviceSynchronize());
    check(cudaMemcpyFromSymbol(&wrong, wrong_on_card, sizeof wrong));
    expect(wrong == 0, "a kernel read wrong data");
}

// The median time of `run`, which must itself wait for its work. The first run is not counted.
template <typename Prepare, typename Run> double seconds(Prepare prepare, Run run)
{
    std::vector<double> times;
    for (int i = 0; i <= repeats; i++) {
        prepare();
        check(cudaDeviceSynchronize());
        auto start = std::chrono::steady_clock::now();
        run();
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        if (i)
            times.push_back(taken.count());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

template <typename Run> double seconds(Run run)
{
    return seconds([] {}, run);
}

template <typename Use>
void with(devpool_buffer *buffer, devpool_side side, unsigned access, size_t offset, size_t count,
          Use use)
{
    void *data;
    check(devpool_buffer_acquire_range(buffer, side, access, offset, count, queue, &data));
    use(static_cast<unsigned *>(data));
    check(devpool_buffer_release(buffer, data, queue));
}

devpool_buffer *counting_buffer(size_t length, unsigned first)
{
    devpool_buffer *buffer;
    check(devpool_buffer_create("gpu:0", DEVPOOL_UINT32, length, nullptr, &buffer));
    with(buffer, DEVPOOL_HOST, DEVPOOL_WRITE, 0, length, [&](unsigned *data) {
        for (size_t i = 0; i < length; i++)
            data[i] = first + unsigned(i);
    });
    return buffer;
}

devpool_buffer_info info_of(devpool_buffer *buffer)
{
    devpool_buffer_info info{};
    info.struct_size = sizeof info;
    check(devpool_buffer_get_info(buffer, &info));
    return info;
}

// Seconds for `large` bytes of cudaMallocHost memory: one way, the other, and both at once.
struct Link {
    double up, down, both;
};

Link measure_link()
{
    void *host[2], *device[2];
    cudaStream_t second;
    check(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
    for (int i = 0; i < 2; i++) {
        check(cudaMallocHost(&host[i], large));
        check(cudaMalloc(&device[i], large));
        check(cudaMemset(device[i], 1, large));
        memset(host[i], 1, large);
    }
    auto copy = [&](bool up, bool down) {
        return seconds([&] {
            if (up)
                check(cudaMemcpyAsync(device[0], host[0], large, cudaMemcpyHostToDevice, stream));
            if (down)
                check(cudaMemcpyAsync(host[1], device[1], large, cudaMemcpyDeviceToHost, second));
            check(cudaStreamSynchronize(stream));
            check(cudaStreamSynchronize(second));
        });
    };
    Link link{copy(true, false), copy(false, true), copy(true, true)};
    for (int i = 0; i < 2; i++) {
        check(cudaFreeHost(host[i]));
        check(cudaFree(device[i]));
    }
    check(cudaStreamDestroy(second));
    printf("cudaMemcpyAsync of %zu MiB, pinned: %.1f GB/s up, %.1f down, %.1f in all both ways\n",
           large >> 20, large / link.up / 1e9, large / link.down / 1e9,
           2 * large / link.both / 1e9);
    return link;
}

void sync_to_device(devpool_buffer *buffer)
{
    check(devpool_buffer_sync(buffer, DEVPOOL_DEVICE, DEVPOOL_READ, queue));
    check(cudaStreamSynchronize(stream));
}

void whole_syncs(devpool_buffer *buffer, const Link &link)
{
    size_t length = large / 4;
    unsigned added = 0;
    double up = seconds(
        [&] { with(buffer, DEVPOOL_HOST, DEVPOOL_READ_WRITE, 0, length, [](unsigned *) {}); },
        [&] { sync_to_device(buffer); });
    double down = seconds(
        [&] {
            with(buffer, DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, 0, length,
                 [&](unsigned *data) { add<<<1024, 256, 0, stream>>>(data, length); });
            added++;
        },
        [&] { check(devpool_buffer_sync(buffer, DEVPOOL_HOST, DEVPOOL_READ, queue)); });
    with(buffer, DEVPOOL_HOST, DEVPOOL_READ, 0, length, [&](unsigned *data) {
        for (size_t i = 0; i < length; i++)
            expect(data[i] == i + added, "the host read wrong data");
    });
    printf("whole sync: %.1f GB/s up (%.1f%% of that), %.1f down (%.1f%%)\n", large / up / 1e9,
           100 * link.up / up, large / down / 1e9, 100 * link.down / down);
}

void scattered_sync(devpool_buffer *buffer, const Link &link)
{
    constexpr size_t ranges = 100;
    size_t stride = large / 4 / ranges, count = stride / 100;
    unsigned value = 0;
    auto offset = [&](size_t i) { return i * stride + i * 7919 % (stride - count); };
    uint64_t before = info_of(buffer).uploaded_bytes;
    double time = seconds(
        [&] {
            value++;
            for (size_t i = 0; i < ranges; i++)
                with(buffer, DEVPOOL_HOST, DEVPOOL_WRITE, offset(i), count,
                     [&](unsigned *data) { std::fill_n(data, count, value); });
        },
        [&] { sync_to_device(buffer); });
    for (size_t i = 0; i < ranges; i++)
        with(buffer, DEVPOOL_DEVICE, DEVPOOL_READ, offset(i), count,
             [&](unsigned *data) { verify<<<64, 256, 0, stream>>>(data, count, value, 0); });
    expect_nothing_wrong();
    printf("1%% in %zu ranges: %.2f MiB in %.0f us, %.1f times as fast as a whole copy (%.1f ms)\n",
           ranges, double(info_of(buffer).uploaded_bytes - before) / value / (1 << 20), time * 1e6,
           link.up / time, link.up * 1e3);
}

void idle_acquires(devpool_buffer *one)
{
    devpool_buffer *two[] = {one, counting_buffer(1024, 0)};
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    auto each = [&](auto call) {
        return seconds([&] {
                   for (int i = 0; i < calls; i++)
                       call(i);
               }) /
               calls * 1e9;
    };
    auto pair = [&](devpool_side side, unsigned access, int mask) {
        return each([&](int i) {
            void *data;
            check(devpool_buffer_acquire(two[i & mask], side, access, queue, &data));
            check(devpool_buffer_release(two[i & mask], data, queue));
        });
    };
    printf("cudaEventRecord: %.0f ns\n", each([&](int) { check(cudaEventRecord(event, stream)); }));
    printf("acquire and release on the device, one buffer: %.0f ns to read",
           pair(DEVPOOL_DEVICE, DEVPOOL_READ, 0));
    printf(", %.0f to write\n", pair(DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, 0));
    printf("  two buffers in turn: %.0f ns\n", pair(DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, 1));
    printf("  1000 ranges in turn: %.0f ns\n", each([&](int i) {
               with(two[1], DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, i % 1000, 1, [](unsigned *) {});
           }));
    printf("  on the host: %.0f ns\n", pair(DEVPOOL_HOST, DEVPOOL_READ_WRITE, 1));
    check(cudaEventDestroy(event));
    check(devpool_buffer_destroy(two[1]));
}

// Passes over 64 chunks, of which 16 fit.
void out_of_core(const Link &link)
{
    std::vector<devpool_buffer *> chunks(64);
    size_t length = large / 16 / 4;
    unsigned added = 0;
    check(devpool_limit_set("gpu:0", large));
    for (size_t c = 0; c < chunks.size(); c++)
        chunks[c] = counting_buffer(length, unsigned(c));
    auto pass = [&](bool writes, bool prefetches) {
        for (size_t c = 0; c < chunks.size(); c++) {
            with(chunks[c], DEVPOOL_DEVICE, writes ? DEVPOOL_READ_WRITE : DEVPOOL_READ, 0, length,
                 [&](unsigned *data) {
                     if (writes)
                         add<<<1024, 256, 0, stream>>>(data, length);
                     else
                         verify<<<1024, 256, 0, stream>>>(data, length, unsigned(c) + added, 1);
                 });
            if (prefetches)
                check(devpool_buffer_prefetch(chunks[(c + 1) % chunks.size()], nullptr));
        }
        added += writes;
        check(cudaDeviceSynchronize());
    };
    auto moved = [&](uint64_t devpool_buffer_info::*bytes) {
        double sum = 0;
        for (auto chunk : chunks)
            sum += double(info_of(chunk).*bytes);
        return sum;
    };
    printf("%zu MiB under a limit of %zu MiB:\n", 4 * large >> 20, large >> 20);
    for (bool writes : {true, false}) {
        for (bool prefetches : {true, false}) {
            pass(writes, prefetches);
            double up = -moved(&devpool_buffer_info::uploaded_bytes);
            double down = -moved(&devpool_buffer_info::downloaded_bytes);
            double time = seconds([&] { pass(writes, prefetches); });
            up = (up + moved(&devpool_buffer_info::uploaded_bytes)) / (repeats + 1) / time;
            down = (down + moved(&devpool_buffer_info::downloaded_bytes)) / (repeats + 1) / time;
            printf("  %s, %s: %.1f GB/s up and %.1f down, %.0f%% of the link %s\n",
                   writes ? "read and written" : "only read",
                   prefetches ? "with prefetch" : "without prefetch", up / 1e9, down / 1e9,
                   100 * up / large * (writes ? link.both : link.up),
                   writes ? "both ways" : "one way");
        }
    }
    expect_nothing_wrong();
    for (auto chunk : chunks)
        check(devpool_buffer_destroy(chunk));
}

} // namespace

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "--quick")) {
        large /= 16;
        repeats = 1;
        calls = 1000;
    } else if (argc > 1) {
        fprintf(stderr, "usage: %s [--quick]\n", argv[0]);
        return 2;
    }
    static const unsigned one = 1;
    cudaDeviceProp card;
    check(devpool_queue_active("gpu:0", &queue));
    stream = static_cast<cudaStream_t>(devpool_queue_stream(queue));
    check(cudaGetDeviceProperties(&card, 0));
    printf("%s\n", card.name);
    check(devpool_copy_to_symbol(addend, sizeof one, &one, sizeof one, queue));

    Link link = measure_link();
    devpool_buffer *buffer = counting_buffer(large / 4, 0);
    whole_syncs(buffer, link);
    scattered_sync(buffer, link);
    idle_acquires(buffer);
    check(devpool_buffer_destroy(buffer));
    out_of_core(link);
    printf("all results are right\n");
}
