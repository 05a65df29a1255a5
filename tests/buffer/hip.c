/* The HIP table, against a stand-in for HIP's runtime that this program is linked with. */
#define __HIP_PLATFORM_AMD__ 1

#include "buffer/dlpack_abi.h"
#include "buffer/fixture.h"
#include <hip/hip_runtime_api.h>

START_TEST(buffers_spill_and_migrate_on_hip)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("DEVPOOL_RUNTIME", "gpu", 1);
    gpu = "gpu:0";
    devpool_device_info device = {.struct_size = sizeof device};
    OK(devpool_device_at(3, &device));
    EXPECT(!strcmp(device.name, "gpu:1") && !strcmp(device.description, "stand-in 1"));

    devpool_buffer *chunks[8];
    for (size_t i = 0; i < COUNT(chunks); i++) {
        void *ptr = acquire(chunks[i] = new_buffer(2 * MIB), DEVICE, WRITE, NULL);
        OK(devpool_fill(ptr, (unsigned char)i, 2 * MIB, NULL));
        OK(devpool_buffer_release(chunks[i], ptr, NULL));
    }
    EXPECT(info_of(chunks[0]).spills == 1 && hipGetLastError() == hipSuccess);
    OK(devpool_buffer_migrate(chunks[7], "gpu:1", NULL));
    int current = -1;
    EXPECT(hipGetDevice(&current) == hipSuccess && current == 0);

    struct DLManagedTensor *lent = NULL;
    OK(devpool_buffer_to_legacy_dlpack(chunks[7], DEVICE, READ, NULL, 0, NULL, &lent));
    dp_dl_legacy *tensor = (dp_dl_legacy *)lent;
    EXPECT(tensor->tensor.device_type == DP_DL_ROCM && tensor->tensor.device_id == 1);
    tensor->deleter(tensor);

    /* A real and a simulated card share nothing but the host. */
    devpool_buffer *simulated = NULL;
    OK(devpool_buffer_create("sim:0", DEVPOOL_UINT8, 2 * MIB, NULL, &simulated));
    OK(devpool_buffer_copy(simulated, 0, chunks[6], 0, 2 * MIB, NULL));
    OK(devpool_buffer_migrate(simulated, "gpu:1", NULL));
    check_on(HOST, simulated, 6, NULL);
    OK(devpool_buffer_destroy(simulated));

    for (size_t i = 0; i < COUNT(chunks); i++) {
        check_on(HOST, chunks[i], (unsigned char)i, NULL);
        OK(devpool_buffer_destroy(chunks[i]));
    }
    OK(devpool_pool_trim(pool_of(gpu), 0));
    ck_assert_uint_eq(limit_of(gpu).held_bytes, 0);
}
END_TEST

/* Both releases have user objects, but the executables of 6.1 do not keep them. */
START_TEST(a_capture_allocates_only_from_hip_6_2)
{
    hipStream_t stream;
    void *ptr = NULL;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("DEVPOOL_RUNTIME", "gpu", 1);
    setenv("TEST_HIP_VERSION", _i ? "60241133" : "60140093", 1);
    EXPECT(hipStreamCreateWithPriority(&stream, hipStreamNonBlocking, 0) == hipSuccess);
    EXPECT(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal) == hipSuccess);
    if (_i)
        OK(devpool_malloc_async(&ptr, MIB, stream));
    else
        FAILS(devpool_malloc_async(&ptr, MIB, stream), UNSUPPORTED, "HIP 6.1 cannot");
    EXPECT(!ptr == !_i);
    EXPECT(hipStreamDestroy(stream) == hipSuccess);
}
END_TEST

int main(void)
{
    const test_case cases[] = {{buffers_spill_and_migrate_on_hip, SIM_ONLY, 0},
                               {a_capture_allocates_only_from_hip_6_2, SIM_ONLY, 2}};
    return run_tests("HIP", cases, COUNT(cases));
}
