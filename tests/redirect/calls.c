/* The redirect header on two simulated cards, with a stand-in for cudart. */
#include "cudart_stand_in.h"
#include "support.h"
#include <devpool/cuda_redirect.h>
#include <stdio.h>

#define GIVES(call, error) ck_assert_int_eq(call, error)
#define WORKS(call) GIVES(call, cudaSuccess)
/* The error is left for cudaGetLastError too. */
#define REFUSED(call, error)                                                                       \
    do {                                                                                           \
        GIVES(call, error);                                                                        \
        GIVES(cudaGetLastError(), error);                                                          \
    } while (0)

static devpool_pool_stats default_stats(void)
{
    devpool_pool *pool = NULL;
    OK(devpool_default_pool(gpu, &pool));
    return stats_of(pool);
}

static devpool_status export_legacy(void *ptr, dp_ipc_handle *handle)
{
    DP_RETURN_ON_GPU(runtime, 0, runtime->ipc_export(ptr, handle));
}

/* The simulated card gives a legacy handle only for the start of a plain allocation. */
START_TEST(synchronous_blocks_are_whole_allocations)
{
    void *blocks[3], *mapped, *again;
    size_t pitch = 0;
    dp_ipc_handle handle;
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    WORKS(cudaMalloc(&blocks[0], 64 * MIB));
    EXPECT(stand_in_has_context);
    WORKS(cudaFree(blocks[0]));
    WORKS(cudaMalloc(&blocks[0], 100));
    WORKS(cudaMalloc(&blocks[1], 4 * MIB));
    WORKS(cudaMallocPitch(&blocks[2], &pitch, 513, 7));
    ck_assert_uint_eq(pitch, 1024);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        OK(work->fill(NULL, blocks[i], 96, i + 1));
        expect_no_faults();
        OK(export_legacy(blocks[i], &handle));
        OK(runtime->ipc_open(&handle, &mapped));
        OK(work->check(NULL, mapped, 96, i + 1));
        expect_no_faults();
    }
    uint64_t driver_calls = default_stats().driver_calls;
    WORKS(cudaFree(blocks[1]));
    WORKS(cudaMalloc(&again, 4 * MIB));
    EXPECT(again == blocks[1] && default_stats().driver_calls == driver_calls);
    WORKS(cudaMalloc(&again, 0));
    EXPECT(!again);
    WORKS(cudaGetLastError());
}
END_TEST

/* A texture needs that much. */
START_TEST(small_blocks_are_aligned_to_512)
{
    for (size_t size = 1; size < 3000; size += 255) {
        void *blocks[4];
        WORKS(cudaMalloc(&blocks[0], size));
        WORKS(cudaMallocAsync(&blocks[1], size, NULL));
        OK(devpool_malloc(&blocks[2], size));
        OK(devpool_malloc_async(&blocks[3], size, NULL));
        for (size_t i = 0; i < COUNT(blocks); i++)
            ck_assert_uint_eq((uintptr_t)blocks[i] % 512, 0);
    }
}
END_TEST

START_TEST(devpools_calls_work_on_redirected_blocks)
{
    char *block, *host;
    void *start = NULL, *own = NULL;
    size_t size = 0;
    devpool_share_handle handle;
    devpool_pool *pool = NULL;
    devpool_stream stream = new_stream();
    WORKS(cudaMalloc((void **)&block, 3 * MIB));
    OK(devpool_find(block + MIB, &start, &size));
    EXPECT(devpool_owns(block) && start == block && size == 3 * MIB);
    OK(devpool_tag(block, "weights"));
    OK(devpool_default_pool(NULL, &pool));
    OK(devpool_share_export(pool, block, &handle));
    OK(devpool_use(block, stream));
    stall(stream);
    OK(work->fill(stream, block, 3 * MIB, 1));
    OK(devpool_free_async(block, NULL));
    WORKS(cudaMalloc((void **)&block, 3 * MIB));
    OK(work->fill(NULL, block, 3 * MIB, 2));
    OK(devpool_free(block));

    /* And the other way round, as between files compiled with this header and an earlier one. */
    OK(devpool_malloc(&own, 100));
    WORKS(cudaFree(own));
    for (size = 100; size < 16 * MIB; size *= 300) {
        WORKS(cudaMallocHost((void **)&host, size));
        EXPECT((uintptr_t)host % (size > MIB ? 4096 : 512) == 0);
        host[size - 1] = 1;
        OK(devpool_free_host(host));
    }
    expect_no_faults();
    ck_assert_uint_eq(default_stats().live_blocks, 0);
}
END_TEST

START_TEST(a_failure_is_cudas_last_error_and_nulls_the_pointer)
{
    void *ptr = &ptr, *block, *graph;
    size_t pitch;
    devpool_stream stream = new_stream();
    OK(devpool_limit_set(gpu, 8 * MIB));
    OK(devpool_limit_set("pinned", 8 * MIB));
    FAILS(devpool_malloc(&ptr, 9 * MIB), OUT_OF_MEMORY, "limit");
    EXPECT(ptr == &ptr && cudaGetLastError() == cudaSuccess);

    REFUSED(cudaMalloc(&ptr, 9 * MIB), cudaErrorMemoryAllocation);
    EXPECT(!ptr);
    ptr = &ptr;
    REFUSED(cudaMallocHost(&ptr, 9 * MIB), cudaErrorMemoryAllocation);
    EXPECT(!ptr);
    ptr = &ptr;
    REFUSED(cudaMallocPitch(&ptr, &pitch, SIZE_MAX / 2, 4), cudaErrorMemoryAllocation);
    EXPECT(!ptr);
    REFUSED(cudaMallocPitch(&ptr, &pitch, SIZE_MAX - 3, 1), cudaErrorMemoryAllocation);
    REFUSED(cudaMallocPitch(&ptr, NULL, 1, 1), cudaErrorInvalidValue);
    REFUSED(cudaMalloc(NULL, 1), cudaErrorInvalidValue);
    WORKS(cudaMalloc(&block, 100));
    REFUSED(cudaFreeHost(block), cudaErrorInvalidValue);
    WORKS(cudaFree(block));
    REFUSED(cudaFree(block), cudaErrorInvalidValue);

    /* Telling cudart of it leaves a capture whole. */
    ptr = &ptr;
    OK(work->capture_begin(stream, DP_CAPTURE_GLOBAL));
    REFUSED(cudaMallocAsync(&ptr, 9 * MIB, stream), cudaErrorMemoryAllocation);
    EXPECT(!ptr);
    OK(work->capture_end(stream, &graph));
    OK(work->graph_destroy(graph));

    WORKS(cudaMalloc(&block, 100));
    stand_in_sticky_error = cudaErrorIllegalAddress;
    dp_sim_fail_calls(DEVPOOL_ERROR_DRIVER, 0, true);
    REFUSED(cudaFree(block), cudaErrorIllegalAddress);
}
END_TEST

static void keep_message(void *log, devpool_log_level level, const char *message)
{
    fprintf(log, "%d %s\n", level, message);
}

START_TEST(a_bad_variable_is_logged_once)
{
    char text[2048] = "";
    void *ptr;
    size_t bytes;
    FILE *log = fmemopen(text, sizeof text, "w");
    setenv("DEVPOOL_GPU_LIMIT", "8X", 1);
    devpool_set_log_hook(keep_message, log);
    GIVES(cudaMalloc(&ptr, 1), cudaErrorInitializationError);
    EXPECT(cudaGetLastError() != cudaSuccess);
    GIVES(cudaMallocAsync(&ptr, 1, NULL), cudaErrorInitializationError);
    GIVES(cudaMemGetInfo(&bytes, &bytes), cudaErrorInitializationError);
    devpool_set_log_hook(NULL, NULL);
    fclose(log);
    EXPECT(text[0] == '1' && strstr(text, "DEVPOOL_GPU_LIMIT") && strstr(text, "8X"));
    ck_assert_str_eq(strchr(text, '\n'), "\n");
}
END_TEST

START_TEST(enabling_peer_access_reaches_blocks_and_a_free_waits_for_the_peer)
{
    void *before, *after, *ordered;
    setenv("DEVPOOL_SIM_MEMORY", "1G,1G", 1);
    WORKS(cudaMalloc(&before, 4 * MIB));
    WORKS(cudaMallocAsync(&ordered, 4 * MIB, NULL));
    EXPECT(!dp_sim_peer_can_reach(before, 1) && dp_sim_read(1).calls == 0);
    OK(work->select(1));
    devpool_stream there = new_stream();
    REFUSED(cudaDeviceEnablePeerAccess(1, 0), cudaErrorInvalidDevice);
    WORKS(cudaDeviceEnablePeerAccess(0, 0));
    REFUSED(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
    stall(there);
    OK(work->fill(there, before, 4 * MIB, 1));
    OK(work->select(0));
    WORKS(cudaFree(before));
    WORKS(cudaMalloc(&after, 4 * MIB));
    OK(work->fill(NULL, after, 4 * MIB, 2));
    EXPECT(after == before);
    WORKS(cudaMalloc(&after, 6 * MIB));
    EXPECT(dp_sim_peer_can_reach(after, 1) && dp_sim_peer_can_reach(ordered, 1));
    expect_no_faults();
}
END_TEST

/* Access is set on the card's current pool, or on a pool that then becomes it. */
START_TEST(pool_access_reaches_stream_ordered_blocks)
{
    struct cudaMemAccessDesc access = {.location = {.type = cudaMemLocationTypeDevice, .id = 1},
                                       .flags = cudaMemAccessFlagsProtReadWrite};
    cudaMemPool_t pool;
    void *before, *after;
    setenv("DEVPOOL_SIM_MEMORY", "1G,1G", 1);
    WORKS(cudaMallocAsync(&before, 4 * MIB, NULL));
    EXPECT(stand_in_has_context);
    WORKS(_i ? cudaMemPoolCreate(&pool, NULL) : cudaDeviceGetMemPool(&pool, 0));
    WORKS(cudaMemPoolSetAccess(pool, &access, 1));
    EXPECT(dp_sim_peer_can_reach(before, 1) == !_i);
    WORKS(cudaDeviceSetMemPool(0, pool));
    WORKS(cudaMallocAsync(&after, 64 * MIB, NULL));
    EXPECT(dp_sim_peer_can_reach(before, 1) && dp_sim_peer_can_reach(after, 1));
    WORKS(cudaFreeAsync(after, NULL));

    OK(work->select(1));
    WORKS(cudaDeviceEnablePeerAccess(0, 0));
    WORKS(cudaGetLastError());
    REFUSED(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {synchronous_blocks_are_whole_allocations, SIM_ONLY, 2},
        {small_blocks_are_aligned_to_512, SIM_ONLY, 0},
        {devpools_calls_work_on_redirected_blocks, SIM_ONLY, 0},
        {a_failure_is_cudas_last_error_and_nulls_the_pointer, SIM_ONLY, 0},
        {a_bad_variable_is_logged_once, SIM_ONLY, 0},
        {enabling_peer_access_reaches_blocks_and_a_free_waits_for_the_peer, SIM_ONLY, 0},
        {pool_access_reaches_stream_ordered_blocks, SIM_ONLY, 2},
    };
    return run_tests("redirect", cases, COUNT(cases));
}
