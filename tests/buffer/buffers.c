/* Dual buffers: what is copied, who waits, and what is refused. */
#include "buffer/fixture.h"
#include "ctx/queue/queue.h"
#include <stdio.h>

/* deeplearning4j/deeplearning4j#9472 */
START_TEST(one_host_write_is_uploaded_once)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(KIB);
    set_on(HOST, buffer, 1, NULL);
    check_on(DEVICE, buffer, 1, NULL);
    set_part(HOST, buffer, 64, 1, 2, NULL);
    for (int i = 0; i < 2; i++) {
        char *ptr = acquire(buffer, DEVICE, READ, NULL);
        OK(work->check(stream_of(NULL), ptr + 64, 1, pattern_of(2)));
        OK(devpool_buffer_release(buffer, ptr, NULL));
    }
    EXPECT(info_of(buffer).uploads == 2 && info_of(buffer).uploaded_bytes == KIB + 1);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

/* BVLC/caffe#3357 */
START_TEST(device_writes_are_downloaded_and_never_uploaded)
{
    begin(0);
    devpool_buffer *buffer =
        new_buffer_with(MIB, (devpool_buffer_options){.flags = _i ? DEVPOOL_BUFFER_PLAIN_HOST : 0});
    for (unsigned char round = 1; round <= 3; round++) {
        void *ptr = acquire(buffer, DEVICE, READ_WRITE, NULL);
        OK(work->fill(stream_of(NULL), ptr, MIB, pattern_of(round)));
        OK(devpool_buffer_release(buffer, ptr, NULL));
        check_on(HOST, buffer, round, NULL);
    }
    EXPECT(info_of(buffer).downloads == 3 && info_of(buffer).uploads == 0);
    ck_assert_uint_eq(stats_of(pool_of(_i ? "cpu" : "pinned")).live_bytes, MIB);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

/* BVLC/caffe#5822 */
START_TEST(borrowed_memory_is_checked_and_never_freed)
{
    begin(0);
    devpool_side side = _i;
    devpool_pool *pool = pool_of(side == HOST ? "cpu" : gpu);
    void *mine = alloc(pool, MIB, NO_STREAM);
    devpool_buffer *buffer = new_buffer(MIB);
    FAILS(devpool_buffer_adopt(buffer, side, mine, 512 * KIB, NULL, NULL, NULL), INVALID,
          "too few");
    OK(devpool_buffer_adopt(buffer, side, mine, MIB, NULL, NULL, NULL));
    set_on(!side, buffer, 6, NULL);
    EXPECT(acquire(buffer, side, READ, NULL) == mine);
    OK(devpool_buffer_release(buffer, mine, NULL));
    OK(devpool_buffer_destroy(buffer));
    if (side == HOST)
        EXPECT(all_bytes(mine, MIB, 6));
    else
        OK(work->check(NULL, mine, MIB, pattern_of(6)));
    OK(devpool_pool_free(pool, mine, NO_STREAM));
    end();
}
END_TEST

/* deeplearning4j/deeplearning4j#7066 */
START_TEST(only_what_changed_is_copied)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(64 * MIB);
    set_on(DEVICE, buffer, 1, NULL);
    set_part(HOST, buffer, 5 * MIB, 4 * KIB, 2, NULL);
    EXPECT(info_of(buffer).downloads == 0 && info_of(buffer).stale_bytes[DEVICE] == 4 * KIB);
    OK(devpool_buffer_sync(buffer, DEVICE, READ, NULL));
    ck_assert_uint_eq(info_of(buffer).uploaded_bytes, 4 * KIB);
    check_part(DEVICE, buffer, 5 * MIB, 4 * KIB, 2, NULL);
    check_part(HOST, buffer, MIB, 10, 1, NULL);
    ck_assert_uint_eq(info_of(buffer).downloaded_bytes, 10);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(neighbouring_changes_become_one_copy)
{
    enum {
        LENGTH = 1 << 17,
        STEP = 77777
    };
    begin(0);
    devpool_buffer *buffer = new_buffer(LENGTH);
    check_on(DEVICE, buffer, 0, NULL);
    for (size_t i = 0; i < LENGTH; i++) {
        if (i == LENGTH / 2)
            ck_assert_uint_eq(info_of(buffer).stale_bytes[DEVICE], LENGTH / 2);
        set_part(HOST, buffer, i * STEP % LENGTH, 1, 1, NULL);
    }
    check_on(DEVICE, buffer, 1, NULL);
    ck_assert_uint_eq(info_of(buffer).uploads, 1);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(sides_come_on_first_use_and_zeros_are_never_copied)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(MIB);
    EXPECT(!info_of(buffer).allocated[HOST] && !info_of(buffer).allocated[DEVICE]);
    check_on(DEVICE, buffer, 0, NULL);
    EXPECT(!info_of(buffer).allocated[HOST] && info_of(buffer).allocated[DEVICE]);
    set_on(HOST, buffer, 1, NULL);
    OK(devpool_buffer_zero(buffer, NULL));
    check_on(HOST, buffer, 0, NULL);
    check_on(DEVICE, buffer, 0, NULL);
    EXPECT(info_of(buffer).uploads == 0 && info_of(buffer).downloads == 0);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(work_on_one_queue_records_no_event)
{
    begin(0);
    devpool_queue *queue = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    set_on(DEVICE, buffer, 1, queue);
    uint64_t clock = queue->clock;
    for (unsigned char i = 0; i < 100; i++)
        set_on(DEVICE, buffer, i, queue);
    ck_assert_uint_eq(queue->clock, clock);
    check_on(DEVICE, buffer, 99, NULL);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(the_host_waits_only_for_what_it_touches)
{
    begin(0);
    devpool_queue *queue = new_queue();
    devpool_buffer *buffer = new_buffer(2 * KIB);
    set_on(HOST, buffer, 1, NULL);
    set_part(DEVICE, buffer, KIB, KIB, 1, queue);
    set_on(HOST, buffer, 1, NULL);
    stall(stream_of(queue));
    check_part(DEVICE, buffer, 0, KIB, 1, queue);
    check_on(HOST, buffer, 1, NULL);
    set_part(HOST, buffer, KIB, KIB, 2, NULL);
    EXPECT(!is_idle(stream_of(queue)));
    set_part(HOST, buffer, 0, KIB, 3, NULL); /* the upload must still see ones */
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(queues_wait_only_for_what_they_touch)
{
    begin(0);
    devpool_queue *slow = new_queue(), *quick = new_queue();
    devpool_buffer *buffer = new_buffer(2 * KIB);
    set_on(DEVICE, buffer, 1, quick);
    stall(stream_of(slow));
    check_part(DEVICE, buffer, 0, KIB, 1, slow);
    check_part(DEVICE, buffer, 0, KIB, 1, quick);
    set_part(DEVICE, buffer, KIB, KIB, 2, quick);
    OK(devpool_queue_wait(quick));
    EXPECT(!is_idle(stream_of(slow)));
    set_on(DEVICE, buffer, 3, quick);
    OK(devpool_buffer_destroy(buffer));
    EXPECT(!is_idle(stream_of(quick)) && !is_idle(stream_of(slow)));
    end();
}
END_TEST

START_TEST(clashing_acquires_are_busy)
{
    begin(0);
    devpool_queue *first = new_queue(), *second = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    void *ptr = acquire(buffer, DEVICE, READ, first), *other = NULL;
    check_on(HOST, buffer, 0, NULL);
    check_on(DEVICE, buffer, 0, second);
    FAILS(devpool_buffer_acquire(buffer, DEVICE, WRITE, second, &other), BUSY, "for reading");
    EXPECT(acquire(buffer, DEVICE, WRITE, first) == ptr); /* in place */
    FAILS(devpool_buffer_acquire(buffer, HOST, READ, NULL, &other), BUSY, "0 to 1023");
    FAILS(devpool_buffer_zero(buffer, first), BUSY, "for writing");
    FAILS(devpool_buffer_destroy(buffer), BUSY, "release");
    FAILS(devpool_buffer_release(buffer, ptr, second), BAD_POINTER, "on this queue");
    ck_assert_uint_eq(info_of(buffer).acquires, 2);
    OK(devpool_buffer_release(buffer, ptr, first));
    OK(devpool_buffer_release(buffer, ptr, first));
    FAILS(devpool_buffer_release(buffer, ptr, first), BAD_POINTER, "not an address acquired");
    EXPECT(!other);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

static bool is_current(devpool_buffer *buffer, devpool_side side)
{
    bool current = false;
    OK(devpool_buffer_is_current(buffer, side, &current));
    return current;
}

START_TEST(the_explicit_style)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(KIB);
    void *host = NULL, *device = NULL;
    FAILS(devpool_buffer_mark(buffer, HOST, WRITE, 0, 1, NULL), INVALID, "no memory");
    OK(devpool_buffer_get_pointer(buffer, HOST, NULL, &host));
    OK(devpool_buffer_get_pointer(buffer, DEVICE, NULL, &device));
    EXPECT(is_current(buffer, HOST) && is_current(buffer, DEVICE));

    OK(work->fill(stream_of(NULL), device, KIB, pattern_of(1)));
    OK(devpool_buffer_mark(buffer, DEVICE, WRITE, 0, KIB, NULL));
    EXPECT(!is_current(buffer, HOST) && is_current(buffer, DEVICE));
    OK(devpool_buffer_sync(buffer, HOST, READ_WRITE, NULL));
    EXPECT(is_current(buffer, HOST) && all_bytes(host, KIB, 1));

    memset(host, 2, KIB); /* not marked */
    check_on(DEVICE, buffer, 1, NULL);
    OK(devpool_buffer_force_sync(buffer, DEVICE, NULL));
    check_on(DEVICE, buffer, 2, NULL);
    OK(devpool_buffer_zero(buffer, NULL));
    EXPECT(all_bytes(host, KIB, 0));
    OK(devpool_buffer_put_pointer(buffer, HOST));
    FAILS(devpool_buffer_put_pointer(buffer, HOST), INVALID, "no pointer");
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(a_copy_takes_the_side_that_is_current)
{
    begin(0);
    devpool_side side = _i;
    devpool_buffer *from = new_buffer(KIB), *to = new_buffer(KIB), *clone = NULL;
    set_on(!side, from, 9, NULL);
    set_on(side, from, 1, NULL);
    OK(devpool_buffer_copy(to, 8, from, 512, 16, NULL));
    OK(devpool_buffer_clone(to, NULL, &clone));
    set_on(side, to, 2, NULL);
    EXPECT(info_of(from).uploads + info_of(from).downloads == 0);
    EXPECT(!info_of(to).allocated[!side] && !info_of(clone).allocated[!side]);
    check_part(HOST, clone, 0, 8, 0, NULL);
    check_part(HOST, clone, 8, 16, 1, NULL);
    check_part(HOST, clone, 24, KIB - 24, 0, NULL);
    OK(devpool_buffer_destroy(from));
    OK(devpool_buffer_destroy(to));
    OK(devpool_buffer_destroy(clone));
    end();
}
END_TEST

START_TEST(bounds_include_the_offsets)
{
    begin(0);
    devpool_buffer *buffer = NULL, *view = NULL, *other = new_buffer(400);
    float values[100] = {0};
    void *ptr = values;
    OK(devpool_buffer_create(gpu, DEVPOOL_FLOAT32, 100, NULL, &buffer));
    OK(devpool_buffer_view(buffer, 90, 10, &view));
    const size_t bad[][2] = {{1, 10}, {11, 0}, {SIZE_MAX, 2}, {2, SIZE_MAX}, {SIZE_MAX / 4 + 1, 1}};
    for (size_t i = 0; i < COUNT(bad); i++) {
        size_t at = bad[i][0], count = bad[i][1];
        FAILS(devpool_buffer_acquire_range(view, HOST, READ, at, count, NULL, &ptr), INVALID,
              "the view has 10");
        FAILS(devpool_buffer_view(view, at, count, &view), INVALID, "out of bounds");
        FAILS(devpool_buffer_write(view, at, values, count, NULL), INVALID, "out of bounds");
        FAILS(devpool_buffer_read(view, at, values, count, NULL), INVALID, "out of bounds");
        FAILS(devpool_buffer_mark(view, HOST, READ, at, count, NULL), INVALID, "out of bounds");
        FAILS(devpool_buffer_copy(view, at, buffer, 0, count, NULL), INVALID, "out of bounds");
        FAILS(devpool_buffer_copy(buffer, 0, view, at, count, NULL), INVALID, "out of bounds");
    }
    FAILS(devpool_buffer_copy(buffer, 85, view, 0, 10, NULL), INVALID, "overlap");
    FAILS(devpool_buffer_copy(other, 0, buffer, 0, 1, NULL), INVALID, "float32");
    FAILS(devpool_buffer_expand(view, 20, NULL), INVALID, "a view cannot");
    FAILS(devpool_buffer_expand(buffer, SIZE_MAX / 2, NULL), INVALID, "overflow");
    FAILS(devpool_buffer_create(gpu, DEVPOOL_INT64, SIZE_MAX / 4, NULL, &view), INVALID,
          "overflow");
    FAILS(devpool_buffer_create(gpu, 99, 1, NULL, &view), INVALID, "element type");
    FAILS(devpool_buffer_acquire(buffer, 2, READ, NULL, &ptr), INVALID, "not a side");
    FAILS(devpool_buffer_acquire(buffer, HOST, 0, NULL, &ptr), INVALID, "not an access");
    FAILS(devpool_buffer_acquire(NULL, HOST, READ, NULL, &ptr), INVALID, "is NULL");
    FAILS(devpool_buffer_adopt(buffer, HOST, (char *)values + 1, 400, NULL, NULL, NULL), INVALID,
          "not aligned");
    OK(devpool_buffer_acquire_range(view, DEVICE, READ, 10, 0, NULL, &ptr));
    EXPECT(!ptr && !info_of(buffer).allocated[HOST] && !info_of(buffer).allocated[DEVICE]);
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(view));
    OK(devpool_buffer_destroy(other));
}
END_TEST

START_TEST(an_empty_buffer_takes_every_call)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(0), *clone = NULL;
    void *ptr = &ptr;
    EXPECT(!acquire(buffer, DEVICE, READ_WRITE, NULL) && is_current(buffer, HOST));
    OK(devpool_buffer_get_pointer(buffer, HOST, NULL, &ptr));
    OK(devpool_buffer_put_pointer(buffer, HOST));
    OK(devpool_buffer_zero(buffer, NULL));
    OK(devpool_buffer_force_sync(buffer, HOST, NULL));
    OK(devpool_buffer_prefetch(buffer, NULL));
    OK(devpool_buffer_read(buffer, 0, NULL, 0, NULL));
    OK(devpool_buffer_drop(buffer, DEVICE, NULL));
    OK(devpool_buffer_clone(buffer, NULL, &clone));
    OK(devpool_buffer_expand(clone, 8, NULL));
    check_on(DEVICE, clone, 0, NULL);
    EXPECT(!ptr && info_of(clone).length == 8);
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(clone));
    end();
}
END_TEST

START_TEST(a_view_keeps_its_buffer_and_follows_it)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(KIB), *view = NULL, *inner = NULL;
    OK(devpool_buffer_view(buffer, 512, 256, &view));
    OK(devpool_buffer_view(view, 8, 8, &inner));
    set_on(DEVICE, inner, 4, NULL);
    OK(devpool_buffer_expand(buffer, MIB, NULL));
    check_part(HOST, buffer, 520, 8, 4, NULL);
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(view));
    check_on(DEVICE, inner, 4, NULL);
    ck_assert_uint_eq(stats_of(pool_of(gpu)).live_bytes, MIB);
    OK(devpool_buffer_destroy(inner));
    end();
}
END_TEST

START_TEST(a_refused_expand_or_migration_changes_nothing)
{
    begin(8 * MIB);
    devpool_buffer *buffer = new_buffer(4 * MIB);
    set_on(DEVICE, buffer, 1, NULL);
    set_part(HOST, buffer, 0, MIB, 2, NULL);
    FAILS(devpool_buffer_expand(buffer, 6 * MIB, NULL), OUT_OF_MEMORY, "limit of 8 MiB");
    OK(devpool_limit_set("sim:1", 2 * MIB));
    FAILS(devpool_buffer_migrate(buffer, "sim:1", NULL), OUT_OF_MEMORY, "limit of 2 MiB");
    EXPECT(info_of(buffer).length == 4 * MIB && !strcmp(info_of(buffer).device, gpu));
    ck_assert_uint_eq(stats_of(pool_of("pinned")).live_bytes, 4 * MIB);

    OK(devpool_limit_set("sim:1", 4 * MIB));
    OK(devpool_buffer_migrate(buffer, "sim:1", NULL));
    EXPECT(stats_of(pool_of("sim:1")).live_bytes == 4 * MIB && !stats_of(pool_of(gpu)).live_bytes);
    EXPECT(info_of(buffer).downloads == 0);
    void *ptr = NULL;
    FAILS(devpool_buffer_acquire(buffer, DEVICE, READ, new_queue(), &ptr), INVALID, "not on sim:1");
    OK(devpool_buffer_migrate(buffer, "cpu", NULL));
    FAILS(devpool_buffer_acquire(buffer, DEVICE, READ, NULL, &ptr), INVALID, "host side only");
    FAILS(devpool_buffer_drop(buffer, HOST, NULL), INVALID, "only one");
    check_part(HOST, buffer, 0, MIB, 2, NULL);
    check_part(HOST, buffer, MIB, 3 * MIB, 1, NULL);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(a_host_buffer_needs_no_gpu)
{
    devpool_buffer *buffer = NULL, *clone = NULL;
    int32_t values[] = {1, 2, 3}, seen[5];
    OK(devpool_buffer_create("cpu", DEVPOOL_INT32, 3, NULL, &buffer));
    OK(devpool_buffer_write(buffer, 0, values, 3, NULL));
    OK(devpool_buffer_expand(buffer, 5, NULL));
    OK(devpool_buffer_clone(buffer, NULL, &clone));
    OK(devpool_buffer_read(clone, 0, seen, 5, NULL));
    EXPECT(!memcmp(seen, (int32_t[]){1, 2, 3, 0, 0}, sizeof seen));
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(clone));
    ck_assert_uint_eq(dp_sim_read(0).calls, 0);
}
END_TEST

START_TEST(a_buffer_on_one_gpu_leaves_the_other_alone)
{
    setenv("DEVPOOL_SIM_CARDS", "2", 1);
    OK(work->select(1));
    devpool_buffer *buffer = NULL;
    OK(devpool_buffer_create(NULL, DEVPOOL_UINT8, KIB, NULL, &buffer));
    set_on(HOST, buffer, 1, NULL);
    OK(devpool_buffer_prefetch(buffer, NULL));
    OK(devpool_buffer_destroy(buffer));
    EXPECT(dp_sim_read(1).calls > 0 && dp_sim_read(0).calls == 0);
}
END_TEST

static void count_and_free(void *count, void *ptr)
{
    ++*(int *)count;
    free(ptr);
}

START_TEST(owned_memory_is_charged_and_freed_after_its_copies)
{
    begin(0);
    int frees = 0;
    devpool_buffer *buffer = new_buffer(MIB);
    void *memory = malloc(MIB);
    EXPECT(memory);
    memset(memory, 5, MIB);
    OK(devpool_limit_set("host", MIB / 2));
    FAILS(devpool_buffer_adopt(buffer, HOST, memory, MIB, count_and_free, &frees, NULL),
          OUT_OF_MEMORY, "host");
    OK(devpool_limit_set("host", 0));
    OK(devpool_buffer_adopt(buffer, HOST, memory, MIB, count_and_free, &frees, NULL));
    FAILS(devpool_buffer_adopt(buffer, HOST, memory, MIB, NULL, NULL, NULL), INVALID, "already");
    ck_assert_uint_eq(limit_of("host").held_bytes, MIB);
    stall(stream_of(NULL));
    OK(devpool_buffer_drop(buffer, HOST, NULL));
    EXPECT(frees == 1 && limit_of("host").held_bytes == 0);
    check_on(DEVICE, buffer, 5, NULL);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(a_buffer_can_use_the_callers_pools)
{
    begin(0);
    devpool_pool *host = new_pool("pinned", (devpool_pool_options){0});
    devpool_pool *device =
        new_pool(gpu, (devpool_pool_options){.backing = DEVPOOL_BACKING_SEGMENTS});
    devpool_buffer_options options = {sizeof options, .host_pool = device};
    devpool_buffer *buffer = NULL;
    FAILS(devpool_buffer_create(gpu, DEVPOOL_UINT8, 1, &options, &buffer), INVALID, "host_pool");
    buffer =
        new_buffer_with(KIB, (devpool_buffer_options){.host_pool = host, .device_pool = device});
    set_on(DEVICE, buffer, 1, NULL);
    check_on(HOST, buffer, 1, NULL);
    EXPECT(stats_of(host).live_bytes == KIB && stats_of(device).live_bytes == KIB);
    OK(devpool_buffer_destroy(buffer));
    finish(host, "pinned");
    finish(device, gpu);
}
END_TEST

static void expect_printed(devpool_buffer *buffer, size_t count, const char *words)
{
    char text[512] = "";
    FILE *file = fmemopen(text, sizeof text, "w");
    OK(devpool_buffer_print(buffer, count, file));
    fclose(file);
    ck_assert_msg(strstr(text, words), "\"%s\" lacks \"%s\"", text, words);
}

START_TEST(printing_shows_both_sides_and_syncs_nothing)
{
    begin(0);
    devpool_buffer *buffer = NULL;
    OK(devpool_buffer_create(gpu, DEVPOOL_INT8, 16, NULL, &buffer));
    set_on(DEVICE, buffer, 0xff, NULL);
    expect_printed(buffer, 2, "  host: not allocated\n");
    set_part(HOST, buffer, 1, 2, 7, NULL);
    expect_printed(buffer, 4,
                   "int8[16] on sim:0\n"
                   "  host: pinned, stale in [0, 1) [3, 16): _ 7 7 _ ...\n"
                   "  device: sim:0, stale in [1, 3): -1 _ _ -1 ...\n");
    EXPECT(info_of(buffer).uploads + info_of(buffer).downloads == 0);
    void *ptr = acquire(buffer, DEVICE, WRITE, NULL);
    expect_printed(buffer, 4, "device: sim:0, current, being written\n");
    OK(devpool_buffer_release(buffer, ptr, NULL));
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(printing_knows_every_type)
{
    const struct {
        devpool_type type;
        const void *values;
        const char *text;
    } rows[] = {
        {DEVPOOL_UINT8, (uint8_t[]){0, 255}, ": 0 255\n"},
        {DEVPOOL_UINT16, (uint16_t[]){1, 65535}, ": 1 65535\n"},
        {DEVPOOL_UINT32, (uint32_t[]){1, UINT32_MAX}, ": 1 4294967295\n"},
        {DEVPOOL_UINT64, (uint64_t[]){1, UINT64_MAX}, ": 1 18446744073709551615\n"},
        {DEVPOOL_INT16, (int16_t[]){-32768, 5}, ": -32768 5\n"},
        {DEVPOOL_INT32, (int32_t[]){-2, INT32_MAX}, ": -2 2147483647\n"},
        {DEVPOOL_INT64, (int64_t[]){INT64_MIN, 3}, ": -9223372036854775808 3\n"},
        {DEVPOOL_FLOAT16, (uint16_t[]){0xc100, 0x7bff}, ": -2.5 65504\n"},
        {DEVPOOL_FLOAT16, (uint16_t[]){0x0001, 0xfc00}, ": 5.960464e-08 -inf\n"},
        {DEVPOOL_BFLOAT16, (uint16_t[]){0x3fc0, 0xc2c8}, ": 1.5 -100\n"},
        {DEVPOOL_FLOAT32, (float[]){0.1f, -3}, ": 0.1 -3\n"},
        {DEVPOOL_FLOAT64, (double[]){0.1, 1e300}, ": 0.1 1e+300\n"},
        {DEVPOOL_COMPLEX64, (float[]){1, -2, 0, 1}, ": 1-2i 0+1i\n"},
        {DEVPOOL_COMPLEX128, (double[]){1, -2, 0, 1}, ": 1-2i 0+1i\n"},
        {DEVPOOL_BOOL, (uint8_t[]){1, 0}, ": true false\n"},
    };
    for (size_t i = 0; i < COUNT(rows); i++) {
        devpool_buffer *buffer = NULL;
        OK(devpool_buffer_create("cpu", rows[i].type, 2, NULL, &buffer));
        OK(devpool_buffer_write(buffer, 0, rows[i].values, 2, NULL));
        expect_printed(buffer, SIZE_MAX, rows[i].text);
        OK(devpool_buffer_destroy(buffer));
    }
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {one_host_write_is_uploaded_once, ANYWHERE, 0},
        {device_writes_are_downloaded_and_never_uploaded, ANYWHERE, 2},
        {borrowed_memory_is_checked_and_never_freed, ANYWHERE, 2},
        {only_what_changed_is_copied, ANYWHERE, 0},
        {neighbouring_changes_become_one_copy, SIM_ONLY, 0},
        {sides_come_on_first_use_and_zeros_are_never_copied, ANYWHERE, 0},
        {work_on_one_queue_records_no_event, ANYWHERE, 0},
        {the_host_waits_only_for_what_it_touches, ANYWHERE, 0},
        {queues_wait_only_for_what_they_touch, SIM_ONLY, 0},
        {clashing_acquires_are_busy, SIM_ONLY, 0},
        {the_explicit_style, ANYWHERE, 0},
        {a_copy_takes_the_side_that_is_current, ANYWHERE, 2},
        {bounds_include_the_offsets, SIM_ONLY, 0},
        {an_empty_buffer_takes_every_call, SIM_ONLY, 0},
        {a_view_keeps_its_buffer_and_follows_it, ANYWHERE, 0},
        {a_refused_expand_or_migration_changes_nothing, SIM_ONLY, 0},
        {a_host_buffer_needs_no_gpu, SIM_ONLY, 0},
        {a_buffer_on_one_gpu_leaves_the_other_alone, SIM_ONLY, 0},
        {owned_memory_is_charged_and_freed_after_its_copies, ANYWHERE, 0},
        {a_buffer_can_use_the_callers_pools, ANYWHERE, 0},
        {printing_shows_both_sides_and_syncs_nothing, SIM_ONLY, 0},
        {printing_knows_every_type, SIM_ONLY, 0},
    };
    return run_tests("buffers", cases, COUNT(cases));
}
