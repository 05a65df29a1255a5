// Works on four times as much data as the GPU limit allows. devpool spills the chunks that were
// used longest ago, and a prefetch brings the next one back while this one is worked on.
//
//   nvcc out_of_core.cu $(pkg-config --cflags --libs devpool) && ./a.out
#include <cstdio>
#include <cstdlib>
#include <devpool/buffer.h>
#include <devpool/limit.h>

constexpr int chunks = 64, passes = 3;
constexpr unsigned length = 16 << 20; // 64 MiB a chunk, 4 GiB in all

__global__ void add_index(unsigned *data)
{
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    data[i] += i;
}

static void check(devpool_status status)
{
    if (status != DEVPOOL_OK) {
        fprintf(stderr, "%s\n", devpool_last_error());
        exit(1);
    }
}

int main()
{
    devpool_queue *queue;
    devpool_buffer *chunk[chunks];
    void *data;
    check(devpool_limit_set("gpu:0", 1 << 30));
    check(devpool_queue_active("gpu:0", &queue));
    for (auto &c : chunk) // zeros, with no memory yet
        check(devpool_buffer_create("gpu:0", DEVPOOL_UINT32, length, nullptr, &c));

    for (int step = 0; step < passes * chunks; step++) {
        devpool_buffer *c = chunk[step % chunks];
        check(devpool_buffer_acquire(c, DEVPOOL_DEVICE, DEVPOOL_READ_WRITE, queue, &data));
        add_index<<<length / 256, 256, 0, (cudaStream_t)devpool_queue_stream(queue)>>>(
            (unsigned *)data);
        check(devpool_buffer_release(c, data, queue));
        check(devpool_buffer_prefetch(chunk[(step + 1) % chunks], nullptr));
    }

    size_t wrong = 0;
    for (auto c : chunk) {
        check(devpool_buffer_acquire(c, DEVPOOL_HOST, DEVPOOL_READ, queue, &data));
        for (unsigned i = 0; i < length; i++)
            wrong += ((unsigned *)data)[i] != passes * i;
        check(devpool_buffer_release(c, data, queue));
        check(devpool_buffer_destroy(c));
    }
    printf("4 GiB under a limit of 1 GiB: %zu elements are wrong\n", wrong);
    return wrong != 0;
}
