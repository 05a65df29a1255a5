// Dual buffers beside the plain CUDA calls that they stand in for. Every result is checked by a
// kernel or on the host. `--quick` uses a sixteenth of the sizes, for compute-sanitizer.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <devpool/buffer.h>
#include <devpool/limit.h>
#include <devpool/malloc.h>
#include <functional>
#include <vector>

namespace
{

size_t large = size_t{1} << 30;
int repeats = 9, calls = 200000;
devpool_queue *queue;
cudaStream_t stream;

__device__ unsigned long long wrong_on_gpu;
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
            atomicAdd(&wrong_on_gpu, 1);
}

__global__ void stay_busy(uint64_t nanoseconds)
{
    uint64_t start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}

void expect_nothing_wrong()
{
    unsigned long long wrong;
    check(cudaDeviceSynchronize());
    check(cudaMemcpyFromSymbol(&wrong, wrong_on_gpu, sizeof wrong));
    expect(wrong == 0, "a kernel read wrong data");
}

// `run` must itself wait for its work. `prepare` is not timed.
struct Task {
    std::function<void()> run, prepare = [] {};
};

// The median seconds of each task. They take turns, since a link's rate drifts on a shared machine.
// The first round is not counted.
std::vector<double> race(const std::vector<Task> &tasks)
{
    std::vector<std::vector<double>> times(tasks.size());
    for (int round = 0; round <= repeats; round++) {
        for (size_t i = 0; i < tasks.size(); i++) {
            tasks[i].prepare();
            check(cudaDeviceSynchronize());
            auto start = std::chrono::steady_clock::now();
            tasks[i].run();
            std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
            if (round)
                times[i].push_back(taken.count());
        }
    }
    std::vector<double> medians;
    for (auto &each : times) {
        std::sort(each.begin(), each.end());
        medians.push_back(each[each.size() / 2]);
    }
    return medians;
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

enum Way {
    UP = 1,
    DOWN = 2,
    BOTH = 3
};

// Plain copies of `large` bytes, with cudaMallocHost's memory and with devpool's pinned memory.
struct Link {
    void *host[2][2], *device[2];
    cudaStream_t second;

    Link()
    {
        check(cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking));
        for (int i = 0; i < 2; i++) {
            check(cudaMallocHost(&host[0][i], large));
            check(devpool_malloc_host(&host[1][i], large));
            check(cudaMalloc(&device[i], large));
            check(cudaMemset(device[i], 1, large));
            memset(host[0][i], 1, large);
            memset(host[1][i], 1, large);
        }
    }

    void copy(void *const *memory, Way way) const
    {
        if (way & UP)
            check(cudaMemcpyAsync(device[0], memory[0], large, cudaMemcpyHostToDevice, stream));
        if (way & DOWN)
            check(cudaMemcpyAsync(memory[1], device[1], large, cudaMemcpyDeviceToHost, second));
        check(cudaStreamSynchronize(stream));
        check(cudaStreamSynchronize(second));
    }

    // The tasks' times, and last that of the faster plain copy.
    std::vector<double> race_with(Way way, std::vector<Task> tasks) const
    {
        for (auto &memory : host)
            tasks.push_back({[&] { copy(memory, way); }});
        std::vector<double> times = race(tasks);
        times.end()[-2] = std::min(times.end()[-2], times.back());
        times.pop_back();
        return times;
    }
};

void sync_to_device(devpool_buffer *buffer)
{
    check(devpool_buffer_sync(buffer, DEVPOOL_DEVICE, DEVPOOL_READ, queue));
    check(cudaStreamSynchronize(stream));
}

void whole_syncs(devpool_buffer *buffer, const Link &link)
{
    size_t length = large / 4;
    unsigned added = 0;
    auto write_on_host = [&] {
        with(buffer, DEVPOOL_HOST, DEVPOOL_READ_WRITE, 0, length, [](unsigned *) {});
    };
    auto write_on_device = [&] {
        with(buffer, DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, 0, length,
             [&](unsigned *data) { add<<<1024, 256, 0, stream>>>(data, length); });
        added++;
    };
    auto sync_to_host = [&] {
        check(devpool_buffer_sync(buffer, DEVPOOL_HOST, DEVPOOL_READ, queue));
    };
    auto report = [](const char *way, const std::vector<double> &times) {
        printf("sync of %zu MiB %s: %.1f GB/s, %.1f%% of cudaMemcpyAsync (%.1f GB/s)\n",
               large >> 20, way, large / times[0] / 1e9, 100 * times[1] / times[0],
               large / times[1] / 1e9);
    };
    report("up", link.race_with(UP, {{[&] { sync_to_device(buffer); }, write_on_host}}));
    report("down", link.race_with(DOWN, {{sync_to_host, write_on_device}}));
    with(buffer, DEVPOOL_HOST, DEVPOOL_READ, 0, length, [&](unsigned *data) {
        for (size_t i = 0; i < length; i++)
            expect(data[i] == i + added, "the host read wrong data");
    });
}

void scattered_sync(devpool_buffer *buffer, const Link &link)
{
    constexpr size_t ranges = 100;
    size_t stride = large / 4 / ranges, count = stride / 100;
    unsigned value = 0;
    auto offset = [&](size_t i) { return i * stride + i * 7919 % (stride - count); };
    auto scatter = [&] {
        value++;
        for (size_t i = 0; i < ranges; i++)
            with(buffer, DEVPOOL_HOST, DEVPOOL_WRITE, offset(i), count,
                 [&](unsigned *data) { std::fill_n(data, count, value); });
    };
    uint64_t before = info_of(buffer).uploaded_bytes;
    auto times = link.race_with(UP, {{[&] { sync_to_device(buffer); }, scatter}});
    for (size_t i = 0; i < ranges; i++)
        with(buffer, DEVPOOL_DEVICE, DEVPOOL_READ, offset(i), count,
             [&](unsigned *data) { verify<<<64, 256, 0, stream>>>(data, count, value, 0); });
    expect_nothing_wrong();
    printf("1%% in %zu ranges: %.2f MiB in %.0f us, %.1f times as fast as a whole copy (%.1f ms)\n",
           ranges, double(info_of(buffer).uploaded_bytes - before) / value / (1 << 20),
           times[0] * 1e6, times[1] / times[0], times[1] * 1e3);
}

void idle_acquires(devpool_buffer *one)
{
    devpool_buffer *two[] = {one, counting_buffer(1024, 0)};
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    std::vector<const char *> names;
    std::vector<Task> tasks;
    auto enter = [&](const char *name, auto call) {
        names.push_back(name);
        tasks.push_back({[call] {
            for (int i = 0; i < calls; i++)
                call(i);
        }});
    };
    auto pair = [&](devpool_buffer *buffer, devpool_side side, unsigned access) {
        void *data;
        check(devpool_buffer_acquire(buffer, side, access, queue, &data));
        check(devpool_buffer_release(buffer, data, queue));
    };
    enter("cudaEventRecord", [&](int) { check(cudaEventRecord(event, stream)); });
    enter("acquire and release, to read", [&](int) { pair(one, DEVPOOL_DEVICE, DEVPOOL_READ); });
    enter("  to write", [&](int) { pair(one, DEVPOOL_DEVICE, DEVPOOL_READ_WRITE); });
    enter("  two buffers in turn",
          [&](int i) { pair(two[i & 1], DEVPOOL_DEVICE, DEVPOOL_READ_WRITE); });
    enter("  1000 ranges in turn", [&](int i) {
        with(one, DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, i % 1000 * 2, 1, [](unsigned *) {});
    });
    enter("  on the host", [&](int) { pair(two[1], DEVPOOL_HOST, DEVPOOL_READ_WRITE); });
    auto times = race(tasks);
    for (size_t i = 0; i < times.size(); i++)
        printf("%s: %.0f ns\n", names[i], times[i] / calls * 1e9);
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
    auto pass = [&](bool writes, uint64_t work_ns, bool prefetches) {
        for (size_t c = 0; c < chunks.size(); c++) {
            with(chunks[c], DEVPOOL_DEVICE, writes ? DEVPOOL_READ_WRITE : DEVPOOL_READ, 0, length,
                 [&](unsigned *data) {
                     if (writes)
                         add<<<1024, 256, 0, stream>>>(data, length);
                     else
                         verify<<<1024, 256, 0, stream>>>(data, length, unsigned(c) + added, 1);
                     if (work_ns)
                         stay_busy<<<1, 1, 0, stream>>>(work_ns);
                 });
            if (prefetches)
                check(devpool_buffer_prefetch(chunks[(c + 1) % chunks.size()], nullptr));
        }
        added += writes;
        check(cudaDeviceSynchronize());
    };
    auto uploaded = [&] {
        uint64_t sum = 0;
        for (auto chunk : chunks)
            sum += info_of(chunk).uploaded_bytes;
        return sum;
    };
    printf("%zu MiB under a limit of %zu MiB, GB/s each way:\n", 4 * large >> 20, large >> 20);
    for (bool writes : {true, false}) {
        for (uint64_t work_ns : {0, 1000000}) {
            pass(writes, 0, false);
            uint64_t before = uploaded();
            auto times =
                link.race_with(writes ? BOTH : UP, {{[&] { pass(writes, work_ns, true); }},
                                                    {[&] { pass(writes, work_ns, false); }}});
            double bytes = double(uploaded() - before) / 2 / (repeats + 1), rate = large / times[2];
            printf("  %s, %s: %.1f with prefetch (%.0f%% of the link's %.1f), %.1f without\n",
                   writes ? "read and written" : "only read",
                   work_ns ? "1 ms of work a chunk" : "a short kernel", bytes / times[0] / 1e9,
                   100 * bytes / times[0] / rate, rate / 1e9, bytes / times[1] / 1e9);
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
    cudaDeviceProp gpu;
    check(devpool_queue_active("gpu:0", &queue));
    stream = static_cast<cudaStream_t>(devpool_queue_stream(queue));
    check(cudaGetDeviceProperties(&gpu, 0));
    printf("%s\n", gpu.name);
    check(devpool_copy_to_symbol(addend, sizeof one, &one, sizeof one, queue));

    Link link;
    devpool_buffer *buffer = counting_buffer(large / 4, 0);
    whole_syncs(buffer, link);
    scattered_sync(buffer, link);
    idle_acquires(buffer);
    check(devpool_buffer_destroy(buffer));
    out_of_core(link);
    printf("all results are right\n");
}
