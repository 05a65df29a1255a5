/* Sharing blocks with another process. */
#include "ctx/device/device.h"
#include "support.h"
#include <glob.h>
#include <pthread.h>
#include <string.h>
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
    ck_assert_uint_eq(limit_of(gpu).held_bytes, 0);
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
    devpool_pool *pool = gpu_pool(0);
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
    devpool_pool *pool = gpu_pool(0), *cpu = new_pool("cpu", (devpool_pool_options){0});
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

static void *import_of(devpool_pool *pool, const void *block)
{
    devpool_share_handle handle;
    void *ptr;
    OK(devpool_share_export(pool, block, &handle));
    OK(devpool_share_import(&handle, &ptr, NULL));
    return ptr;
}

static int open_page_files(void)
{
    glob_t files;
    int count = 0;
    EXPECT(!glob("/proc/self/fd/*", 0, NULL, &files));
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char target[64] = "";
        count += readlink(files.gl_pathv[i], target, sizeof target - 1) > 0 &&
                 strstr(target, "devpool-sim");
    }
    globfree(&files);
    return count;
}

/* A simulated page has a file of its own once it has been exported. */
START_TEST(one_export_stays_open_until_its_page_goes)
{
    int status = -1;
    devpool_share_handle handle;
    devpool_pool *pool = gpu_pool(0);
    for (int round = 0; round < 2; round++) {
        void *block = alloc(pool, 2 * MIB, NULL);
        OK(devpool_share_export(pool, block, &handle));
        if (round) /* only a span's first export opens a page by itself */
            OK(devpool_share_close(import_of(pool, block)));
        for (int waits = 0; waits < 1000 && open_page_files() > 2; waits++)
            usleep(1000); /* the exporter's thread closes its copy after sending it */
        ck_assert_int_eq(open_page_files(), 2);
        pid_t child = fork();
        if (!child)
            _exit(open_page_files());
        EXPECT(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == 1);
        OK(devpool_pool_free(pool, block, NULL));
        OK(devpool_pool_trim(pool, 0));
        ck_assert_int_eq(open_page_files(), 0);
    }
}

/* Pages, or segments. */
START_TEST(many_imports_need_few_addresses_and_calls)
{
    enum {
        BLOCKS = 100000
    };
    static void *blocks[BLOCKS], *imports[BLOCKS];
    setenv("DEVPOOL_GPU_BACKING", _i ? "segments" : "pages", 1);
    devpool_pool *pool = gpu_pool(0);
    for (size_t i = 0; i < BLOCKS; i++)
        blocks[i] = alloc(pool, 1536, NULL);
    size_t held = stats_of(pool).reserved_bytes;
    dp_sim_limit_addresses(3 * held);
    dp_sim_gauges before = dp_sim_read(0);
    for (size_t i = 0; i < BLOCKS; i++)
        imports[i] = import_of(pool, blocks[i]);
    for (size_t i = 0; i < BLOCKS; i++)
        OK(devpool_share_drop(imports[i]));
    ck_assert_uint_lt(dp_sim_read(0).calls - before.calls, 50 * held / (2 * MIB));
    ck_assert_int_eq(dp_sim_read(0).objects, before.objects);
}

static _Atomic unsigned exports;
static devpool_status (*real_export)(const dp_device *device, uint64_t page, int *fd);

static devpool_status count_export(const dp_device *device, uint64_t page, int *fd)
{
    exports++;
    return real_export(device, page, fd);
}

START_TEST(a_page_is_sent_once_and_goes_with_its_last_import)
{
    void *blocks[6], *imports[COUNT(blocks)];
    dp_device *device;
    OK(work->select(0));
    devpool_pool *pool = new_pool(gpu, (devpool_pool_options){.page_size = 8 * MIB});
    OK(dp_device_get(gpu, &device));
    real_export = device->extras.page_export;
    device->extras.page_export = count_export;
    for (size_t i = 0; i < COUNT(imports); i++)
        blocks[i] = alloc(pool, 3 * MIB, NULL); /* 0 1 2 | 2 3 4 5 | 5 */
    OK(devpool_share_close(import_of(pool, blocks[0])));
    exports = 0;
    long objects = dp_sim_read(0).objects;
    for (size_t i = 0; i < COUNT(imports); i++)
        imports[i] = import_of(pool, blocks[i]);
    ck_assert_uint_eq(exports, 3);

    devpool_stream busy = new_stream();
    long with_all = dp_sim_read(0).objects;
    stall(busy);
    OK(work->fill(busy, imports[2], 3 * MIB, 1));
    for (size_t i = 1; i < 4; i++)
        OK(devpool_share_drop(imports[i]));
    EXPECT(!is_idle(busy) && dp_sim_read(0).objects == with_all);
    OK(devpool_share_drop(imports[0]));
    EXPECT(is_idle(busy));
    /* The first page, its own view, and that of the block which reached into the second. */
    ck_assert_int_eq(dp_sim_read(0).objects, with_all - 3);
    OK(devpool_share_drop(imports[4]));
    OK(devpool_share_drop(imports[5]));
    OK(runtime->stream_destroy(busy));
    ck_assert_int_eq(dp_sim_read(0).objects, objects);
    expect_no_faults();
}

START_TEST(closing_waits_even_if_the_page_stays)
{
    devpool_pool *pool = gpu_pool(0);
    void *block = alloc(pool, KIB, NULL), *first = import_of(pool, block);
    void *second = import_of(pool, block);
    devpool_stream busy = new_stream();
    stall(busy);
    OK(work->fill(busy, first, KIB, 1));
    OK(devpool_share_close(first));
    EXPECT(is_idle(busy));

    devpool_capture_begin();
    FAILS(devpool_share_drop(second), CAPTURE, "capture");
    OK(devpool_capture_end());
    OK(work->check(NULL, second, KIB, 1));
    OK(devpool_share_drop(second));
    FAILS(devpool_share_drop(second), BAD_POINTER, "not an imported");
    expect_no_faults();
}

/* Blocks come and go, and pages move or are replaced, while the importer keeps others. */
START_TEST(an_import_shows_its_own_block_or_is_refused)
{
    struct {
        char *block, *import;
        size_t size, offset;
        devpool_share_handle handle;
    } slots[12] = {0}, *s;
    uint64_t seed = 1;
    setenv("DEVPOOL_GPU_BACKING", _i == 2 ? "segments" : "pages", 1);
    devpool_pool *pool = gpu_pool(_i == 1 ? 48 * MIB : 0);
    void *ptr;
    for (unsigned step = 0; step < 200; step++) {
        unsigned char byte = (unsigned char)random_below(&seed, COUNT(slots));
        if ((s = &slots[byte])->block) {
            OK(work->check(NULL, s->import, s->size - s->offset, byte));
            expect_no_faults();
            OK(devpool_share_drop(s->import));
            OK(devpool_pool_free(pool, s->block, NULL));
            FAILS(devpool_share_import(&s->handle, &ptr, NULL), BAD_POINTER, "freed");
        }
        if (step % 16 == 0)
            OK(devpool_pool_trim(pool, 0));
        s->size = 512 * (1 + random_below(&seed, step % 2 ? 1500 : 6000));
        s->offset = step % 3 ? 0 : 256 * random_below(&seed, s->size / 256);
        s->block = alloc(pool, s->size, NULL);
        OK(work->fill(NULL, s->block, s->size, byte));
        expect_no_faults();
        /* A view from the middle of the block on must not serve a handle from before that. */
        void *later = import_of(pool, s->block + (s->offset + s->size) / 2);
        OK(devpool_share_export(pool, s->block + s->offset, &s->handle));
        OK(devpool_share_import(&s->handle, (void **)&s->import, NULL));
        OK(devpool_share_drop(later));
    }
}

/* The first release's tickets end early, and it takes them for requests. */
START_TEST(a_handle_of_the_first_release_opens)
{
    devpool_share_handle handle;
    void *imports[2];
    devpool_pool *pool = gpu_pool(0);
    for (unsigned char i = 0; i < 2; i++) {
        void *block = alloc(pool, KIB, NULL);
        OK(work->fill(NULL, block, KIB, i));
        OK(devpool_share_export(pool, block, &handle));
        memset(handle.bytes + 96, 0, sizeof handle - 96);
        OK(devpool_share_import(&handle, &imports[i], NULL));
    }
    for (unsigned char i = 0; i < 2; i++) {
        OK(work->check(NULL, imports[i], KIB, i));
        OK(devpool_share_close(imports[i]));
    }
    expect_no_faults();
}

static void *import_and_drop(void *handles)
{
    for (size_t i = 0; i < 300; i++) {
        void *ptr;
        OK(devpool_share_import((devpool_share_handle *)handles + i % 3, &ptr, NULL));
        OK(work->fill(NULL, ptr, KIB, 1));
        OK(i % 5 ? devpool_share_drop(ptr) : devpool_share_close(ptr));
    }
    return NULL;
}

START_TEST(threads_share_pages)
{
    devpool_share_handle handles[3];
    pthread_t threads[4];
    OK(work->select(0));
    devpool_pool *pool = new_pool(gpu, (devpool_pool_options){.page_size = 4 * MIB});
    for (size_t i = 0; i < COUNT(handles); i++)
        OK(devpool_share_export(pool, alloc(pool, 5 * MIB / 2, NULL), &handles[i]));
    long objects = dp_sim_read(0).objects;
    for (size_t i = 0; i < COUNT(threads); i++)
        EXPECT(!pthread_create(&threads[i], NULL, import_and_drop, handles));
    for (size_t i = 0; i < COUNT(threads); i++)
        EXPECT(!pthread_join(threads[i], NULL));
    expect_no_faults();
    OK(devpool_share_close(import_of(pool, alloc(pool, KIB, NULL))));
    OK(devpool_pool_trim(pool, 0));
    ck_assert_int_le(dp_sim_read(0).objects, objects + 2); /* that block's page and addresses */
}

/* The program's own call to enable peer access would answer "already enabled". */
START_TEST(a_grant_leaves_the_peer_alone_until_there_is_a_segment)
{
    void *whole, *foreign;
    setenv("DEVPOOL_SIM_CARDS", "2", 1);
    devpool_pool *pool = gpu_pool(0);
    OK(runtime->memory_alloc(MIB, &foreign));
    if (_i)
        OK(devpool_pool_alloc_whole(pool, MIB, &whole));
    OK(devpool_pool_grant_peer(pool, "sim:1"));
    EXPECT(dp_sim_peer_can_reach(alloc(pool, 8 * MIB, NULL), 1));
    if (!_i) {
        EXPECT(!runtime->gpu_active(1) && !dp_sim_peer_can_reach(foreign, 1));
        OK(devpool_pool_alloc_whole(pool, MIB, &whole));
    }
    EXPECT(dp_sim_peer_can_reach(whole, 1));
}

int main(void)
{
    const test_case cases[] = {
        {another_process_sees_the_same_bytes, ANYWHERE, 2},
        {bad_handles_are_refused, SIM_ONLY, 0},
        {one_export_stays_open_until_its_page_goes, SIM_ONLY, 0},
        {many_imports_need_few_addresses_and_calls, SIM_ONLY, 2},
        {a_page_is_sent_once_and_goes_with_its_last_import, SIM_ONLY, 0},
        {closing_waits_even_if_the_page_stays, SIM_ONLY, 0},
        {an_import_shows_its_own_block_or_is_refused, SIM_ONLY, 3},
        {a_handle_of_the_first_release_opens, SIM_ONLY, 0},
        {threads_share_pages, SIM_ONLY, 0},
        {a_grant_leaves_the_peer_alone_until_there_is_a_segment, SIM_ONLY, 2},
    };
    return run_tests("share", cases, COUNT(cases));
}
