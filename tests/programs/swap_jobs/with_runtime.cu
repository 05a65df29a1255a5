// Usage: with_runtime [crowded]
//
// An ordinary program with a static cudart, several threads, cudaMallocAsync and graphs. It answers
// "round" and "dump" as rounds.py does, and the other lines that `answer` lists. "crowded" first
// allocates as much again, until "drop".
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

using digest = unsigned long long;

constexpr unsigned THREADS = 4, BLOCKS_EACH = 3, WORDS = 16 << 20, SCRATCH_WORDS = 1 << 20;
constexpr unsigned GROUP = 256, SUMMERS = 64 * GROUP;
constexpr size_t BLOCK_BYTES = WORDS * sizeof(unsigned);
constexpr size_t SCRATCH_BYTES = SCRATCH_WORDS * sizeof(unsigned);

#define TRY(call)                                                                                  \
    if (cudaError_t cause = (call)) {                                                              \
        fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorName(cause));                       \
        _Exit(1);                                                                                  \
    }

__global__ void fill(unsigned *block, unsigned first)
{
    unsigned i = blockIdx.x * GROUP + threadIdx.x;
    block[i] = first + i;
}

__global__ void mix(unsigned *block, const unsigned *other, unsigned salt)
{
    unsigned i = blockIdx.x * GROUP + threadIdx.x;
    block[i] = block[i] * 1664525 + (other[i % SCRATCH_WORDS] >> 7) + salt;
}

__global__ void add_up(const unsigned *block, digest *sum)
{
    digest own = 0;
    for (unsigned i = blockIdx.x * GROUP + threadIdx.x; i < WORDS; i += SUMMERS)
        own += block[i] * (2ull * i + 1);
    atomicAdd(sum, own);
}

enum Spin {
    STARTING,
    SPINNING,
    STOPPING
};

__global__ void spin(volatile Spin *state)
{
    *state = SPINNING;
    __threadfence_system();
    while (*state != STOPPING)
        ;
}

struct Share {
    cudaStream_t stream;
    cudaGraphExec_t graph;
    unsigned *blocks[BLOCKS_EACH];
    digest *sum, result;

    void start(unsigned seed)
    {
        TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        TRY(cudaMalloc(&sum, sizeof *sum));
        for (unsigned n = 0; n < BLOCKS_EACH; n++) {
            TRY(n ? cudaMalloc(&blocks[n], BLOCK_BYTES)
                  : cudaMallocAsync(&blocks[n], BLOCK_BYTES, stream));
            fill<<<WORDS / GROUP, GROUP, 0, stream>>>(blocks[n], seed * BLOCKS_EACH + n);
        }
        cudaGraph_t captured;
        TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        TRY(cudaMemsetAsync(sum, 0, sizeof *sum, stream));
        mix<<<WORDS / GROUP, GROUP, 0, stream>>>(blocks[0], blocks[1], seed);
        for (unsigned *block : blocks)
            add_up<<<SUMMERS / GROUP, GROUP, 0, stream>>>(block, sum);
        TRY(cudaStreamEndCapture(stream, &captured));
        TRY(cudaGraphInstantiate(&graph, captured, 0));
    }

    void advance(unsigned salt)
    {
        for (unsigned *block : blocks) {
            unsigned *scratch;
            TRY(cudaMallocAsync(&scratch, SCRATCH_BYTES, stream));
            TRY(cudaMemcpyAsync(scratch, block, SCRATCH_BYTES, cudaMemcpyDeviceToDevice, stream));
            mix<<<WORDS / GROUP, GROUP, 0, stream>>>(block, scratch, salt);
            TRY(cudaGetLastError());
            TRY(cudaFreeAsync(scratch, stream));
            // So that turns end in the middle of a round.
            std::this_thread::sleep_for(std::chrono::milliseconds(8));
        }
        TRY(cudaGraphLaunch(graph, stream));
        TRY(cudaMemcpyAsync(&result, sum, sizeof result, cudaMemcpyDeviceToHost, stream));
        TRY(cudaStreamSynchronize(stream));
    }
};

static Share shares[THREADS];
static void *crowd;
static Spin *spin_state;

static digest fold(digest so_far, digest next)
{
    return (so_far ^ next) * 0x100000001b3;
}

static digest one_round()
{
    static unsigned number;
    std::vector<std::thread> threads;
    for (Share &share : shares)
        threads.emplace_back(&Share::advance, &share, number++);
    digest result = 0;
    for (unsigned n = 0; n < THREADS; n++) {
        threads[n].join();
        result = fold(result, shares[n].result);
    }
    return result;
}

static digest dump()
{
    std::vector<digest> copy(BLOCK_BYTES / sizeof(digest));
    digest result = 0;
    for (Share &share : shares) {
        for (unsigned *block : share.blocks) {
            TRY(cudaMemcpy(copy.data(), block, BLOCK_BYTES, cudaMemcpyDeviceToHost));
            for (digest word : copy)
                result = fold(result, word);
        }
    }
    return result;
}

static cudaError_t start_spinning()
{
    TRY(cudaMallocHost(&spin_state, sizeof *spin_state));
    volatile Spin *state = spin_state;
    *state = STARTING;
    spin<<<1, 1, 0, shares[0].stream>>>(state);
    TRY(cudaGetLastError());
    while (*state == STARTING)
        std::this_thread::yield();
    return cudaSuccess;
}

static cudaError_t stop_spinning()
{
    volatile Spin *state = spin_state;
    *state = STOPPING;
    return cudaDeviceSynchronize();
}

static cudaError_t take_ipc_handle()
{
    cudaIpcMemHandle_t handle;
    cudaError_t result = cudaIpcGetMemHandle(&handle, shares[0].blocks[1]);
    cudaGetLastError();
    return result;
}

static std::string answer(const std::string &line)
{
    if (line == "round")
        return std::to_string(one_round());
    if (line == "dump")
        return std::to_string(dump());
    if (line == "drop")
        return cudaGetErrorName(cudaFree(crowd));
    if (line == "ipc")
        return cudaGetErrorName(take_ipc_handle());
    if (line == "spin")
        return cudaGetErrorName(start_spinning());
    if (line == "stop")
        return cudaGetErrorName(stop_spinning());
    return "unknown";
}

int main(int argc, char **)
{
    if (argc > 1)
        TRY(cudaMalloc(&crowd, THREADS * BLOCKS_EACH * BLOCK_BYTES));
    for (unsigned n = 0; n < THREADS; n++)
        shares[n].start(n);
    one_round();
    std::cout << "ready" << std::endl;
    for (std::string line; std::getline(std::cin, line);)
        std::cout << answer(line) << std::endl;
}
