/* An imported block is as good for another card as one that cudaIpcOpenMemHandle gives. */
#include "support.h"

START_TEST(a_peer_reaches_an_import_and_closing_waits_for_it)
{
    devpool_share_handle handle;
    void *imported = NULL;
    setenv("DEVPOOL_SIM_MEMORY", "1G,1G", 1);
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    devpool_pool *pool = gpu_pool(0);
    OK(devpool_share_export(pool, alloc(pool, 5 * MIB, NO_STREAM), &handle));
    OK(devpool_share_import(&handle, &imported, NULL));
    OK(devpool_share_close(imported));
    OK(devpool_share_import(&handle, &imported, NULL));
    EXPECT(dp_sim_read(1).calls == 0 && !runtime->gpu_active(1));

    OK(work->select(1));
    OK(runtime->peer_enable(0));
    EXPECT(dp_sim_peer_can_reach((char *)imported + 5 * MIB - 1, 1));
    devpool_stream there = new_stream();
    stall(there);
    OK(work->fill(there, imported, 5 * MIB, 1));
    OK(devpool_share_close(imported));
    EXPECT(is_idle(there));
    expect_no_faults();
}
END_TEST

int main(void)
{
    const test_case cases[] = {{a_peer_reaches_an_import_and_closing_waits_for_it, SIM_ONLY, 2}};
    return run_tests("imports", cases, COUNT(cases));
}
