/* Sharing blocks with another process. */
#include "support.h"
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (9 * MIB + 256)
#define OFFSET (2 * MIB + 512)
#define NOBODY 65534

static void take_turn(int channel)
{
    char byte = 0;
    EXPECT(write(channel, &byte, 1) == 1 && read(channel, &byte, 1) == 1);
}

static void import_and_write(int channel, bool unprivileged)
{
    devpool_share_handle handle;
    void *ptr;
    size_t size;
    char byte = 0;
    OK(work->select(0));
    if (unprivileged && getuid() == 0)
        EXPECT(!setgid(NOBODY) && !setuid(NOBODY));
    EXPECT(read(channel, &handle, sizeof handle) == sizeof handle);
    OK(devpool_share_import(&handle, &ptr, &size));
    ck_assert_uint_eq(size, SIZE - OFFSET);
    OK(work->check(NULL, ptr, size, 1));
    OK(work->fill(NULL, ptr, size, 2));
    expect_no_faults();
    OK(devpool_share_close(ptr));
    FAILS(devpool_share_close(ptr), BAD_POINTER, "not an imported");
    ck_assert_uint_eq(limit_of(card).held_bytes, 0);
    take_turn(channel);
    FAILS(devpool_share_import(&handle, &ptr, NULL), BAD_POINTER, "freed");
    EXPECT(write(channel, &byte, 1) == 1);
}

/* Pages, with an exporter that cannot be traced and an importer with no privileges; or segments.
 * pytorch/pytorch#165685 */
START_TEST(another_process_sees_the_same_bytes)
{
    int channel[2], status = -1;
    char byte;
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    EXPECT(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel));
    pid_t child = fork();
    close(channel[child != 0]);
    if (child == 0) {
        import_and_write(channel[1], _i == 0);
        _exit(0);
    }
    EXPECT(!prctl(PR_SET_DUMPABLE, _i));
    devpool_pool *pool = card_pool(0);
    devpool_share_handle handle;
    OK(devpool_pool_grow(pool, 16 * MIB));
    void *neighbour = alloc(pool, MIB + 256, NULL);
    char *block = alloc(pool, SIZE, NULL);
    OK(work->fill(NULL, neighbour, MIB + 256, 3));
    OK(work->fill(NULL, block, SIZE, 1));
    expect_no_faults();
    OK(devpool_share_export(pool, block + OFFSET, &handle));
    EXPECT(write(channel[0], &handle, sizeof handle) == sizeof handle);
    EXPECT(read(channel[0], &byte, 1) == 1);

    OK(work->check(NULL, neighbour, MIB + 256, 3));
    OK(work->check(NULL, block, OFFSET, 1));
    OK(work->check(NULL, block + OFFSET, SIZE - OFFSET, 2));
    expect_no_faults();
    OK(devpool_pool_free(pool, block, NULL));
    EXPECT(alloc(pool, SIZE, NULL) == block); /* the old handle must not reach the new block */
    take_turn(channel[0]);
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    prctl(PR_SET_DUMPABLE, 1); /* LeakSanitizer traces the process */
}

START_TEST(bad_handles_are_refused)
{
    devpool_pool *pool = card_pool(0), *cpu = new_pool("cpu", (devpool_pool_options){0});
    devpool_share_handle handle = {{0}};
    void *ptr, *block = alloc(pool, 100, NULL);
    FAILS(devpool_share_import(&handle, &ptr, NULL), INVALID, "not a handle");
    FAILS(devpool_share_export(cpu, alloc(cpu, 1, NULL), &handle), UNSUPPORTED, "cpu");
    FAILS(devpool_share_export(pool, &ptr, &handle), BAD_POINTER, NULL);
    OK(devpool_share_export(pool, block, &handle));
    long objects = dp_sim_read(0).objects;
    for (size_t i = 0; i < 64; i += 8) {
        devpool_share_handle damaged = handle;
        damaged.bytes[i + 5] ^= 1;
        EXPECT(devpool_share_import(&damaged, &ptr, NULL) != DEVPOOL_OK);
    }
    ck_assert_int_eq(dp_sim_read(0).objects, objects);
}

int main(void)
{
    const test_case cases[] = {
        {another_process_sees_the_same_bytes, ANYWHERE, 2},
        {bad_handles_are_refused, SIM_ONLY, 0},
    };
    return run_tests("share", cases, COUNT(cases));
}
