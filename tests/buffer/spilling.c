/* Spilling, what is exempt from it, graphs, and several threads. */
#include "buffer/dlpack_abi.h"
#include "buffer/fixture.h"
#include "core/lock.h"
#include "ctx/device/device.h"

#define CHUNK (2 * MIB)

static bool resident(devpool_buffer *buffer)
{
    return info_of(buffer).allocated[DEVICE];
}

/* Buffer i holds i + 1, written on the device. */
static void make_chunks(devpool_buffer **chunks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        set_on(DEVICE, chunks[i] = new_buffer(CHUNK), (unsigned char)(i + 1), NULL);
}

static void check_and_destroy(devpool_buffer **chunks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        check_on(DEVICE, chunks[i], (unsigned char)(i + 1), NULL);
        OK(devpool_buffer_destroy(chunks[i]));
    }
    end();
}

START_TEST(the_least_recently_used_goes_first)
{
    begin(3 * CHUNK);
    devpool_buffer *chunks[3];
    make_chunks(chunks, 3);
    check_on(DEVICE, chunks[0], 1, NULL);
    void *plain = alloc(pool_of(gpu), CHUNK, _i ? stream_of(NULL) : NO_STREAM);
    OK(work->fill(stream_of(NULL), plain, CHUNK, pattern_of(0xee)));
    EXPECT(resident(chunks[0]) && !resident(chunks[1]) && resident(chunks[2]));
    OK(devpool_buffer_prefetch(chunks[1], NULL));
    EXPECT(resident(chunks[0]) && resident(chunks[1]) && !resident(chunks[2]));

    dp_device *device = NULL;
    OK(dp_device_get(gpu, &device));
    EXPECT(device->transfers[DP_SPILL] == 2 && device->transferred_bytes[DP_SPILL] == 2 * CHUNK);
    EXPECT(device->transferred_bytes[DP_DOWNLOAD] == 2 * CHUNK &&
           device->transferred_bytes[DP_UPLOAD] == CHUNK);
    OK(devpool_pool_free(pool_of(gpu), plain, stream_of(NULL)));
    check_and_destroy(chunks, 3);
}
END_TEST

START_TEST(a_spill_copies_only_what_the_host_lacks)
{
    begin(2 * CHUNK);
    devpool_buffer *changed = new_buffer(CHUNK), *zeros = new_buffer(CHUNK);
    set_on(HOST, changed, 1, NULL);
    check_on(DEVICE, changed, 1, NULL);
    set_part(DEVICE, changed, KIB, KIB, 2, NULL);
    check_on(DEVICE, zeros, 0, NULL);
    OK(devpool_limit_charge(gpu, 2 * CHUNK));
    EXPECT(info_of(changed).spills == 1 && info_of(changed).downloaded_bytes == KIB);
    EXPECT(info_of(zeros).spills == 1 && !info_of(zeros).allocated[HOST]);
    OK(devpool_limit_release(gpu, 2 * CHUNK));
    check_part(DEVICE, changed, KIB, KIB, 2, NULL);
    check_on(DEVICE, zeros, 0, NULL);
    OK(devpool_buffer_destroy(changed));
    OK(devpool_buffer_destroy(zeros));
    end();
}
END_TEST

enum {
    BY_LIMIT,
    BY_TOTAL_LIMIT,
    BY_SEGMENTS,
    BY_FULL_GPU
};

START_TEST(four_times_the_room_gives_the_right_answer)
{
    if (_i == BY_FULL_GPU)
        setenv("DEVPOOL_SIM_MEMORY", "8M", 1);
    if (_i == BY_SEGMENTS)
        setenv("DEVPOOL_GPU_BACKING", "segments", 1);
    begin(0);
    if (_i != BY_FULL_GPU || on_gpu)
        OK(devpool_limit_set(_i != BY_TOTAL_LIMIT ? gpu
                             : on_gpu             ? "gpu:all"
                                                  : "sim:all",
                             4 * CHUNK));
    devpool_buffer *chunks[16];
    make_chunks(chunks, 16);
    for (size_t step = 0; step < 5 * 16; step++) {
        size_t i = step % 16, pass = step / 16;
        void *ptr = acquire(chunks[i], DEVICE, READ_WRITE, NULL);
        OK(work->check(stream_of(NULL), ptr, CHUNK,
                       pattern_of((unsigned char)(i + 1 + 20 * pass))));
        OK(work->fill(stream_of(NULL), ptr, CHUNK,
                      pattern_of((unsigned char)(i + 1 + 20 * ((pass + 1) % 5)))));
        OK(devpool_buffer_release(chunks[i], ptr, NULL));
        OK(devpool_buffer_prefetch(chunks[(i + 1) % 16], NULL));
    }
    ck_assert_uint_le(limit_of(gpu).held_bytes, 4 * CHUNK);
    ck_assert_uint_le(info_of(chunks[5]).uploads, 5);
    check_and_destroy(chunks, 16);
}
END_TEST

START_TEST(steady_spilling_does_not_block_the_host)
{
    begin(4 * CHUNK);
    devpool_buffer *chunks[16];
    make_chunks(chunks, 16);
    stall(stream_of(NULL));
    for (size_t i = 0; i < 16; i++) {
        check_on(DEVICE, chunks[i], (unsigned char)(i + 1), NULL);
        OK(devpool_buffer_prefetch(chunks[(i + 1) % 16], NULL));
    }
    EXPECT(!is_idle(stream_of(NULL)));
    check_and_destroy(chunks, 16);
}
END_TEST

START_TEST(scattered_small_buffers_make_room_for_a_large_block)
{
    enum {
        SMALL = 32 * KIB,
        MANY = 8192
    };
    static devpool_buffer *small[MANY];
    begin((size_t)MANY * SMALL);
    for (size_t i = 0; i < MANY; i++)
        OK(devpool_buffer_sync(small[i] = new_buffer(SMALL), DEVICE, WRITE, NULL));
    /* Each page keeps one of the buffers that were used last. */
    for (size_t i = 0; i < MANY; i += 2 * MIB / SMALL)
        OK(devpool_buffer_sync(small[i], DEVICE, WRITE, NULL));
    OK(devpool_pool_free(pool_of(gpu), alloc(pool_of(gpu), MIB, NO_STREAM), NO_STREAM));
    for (size_t i = 0; i < MANY; i++)
        OK(devpool_buffer_destroy(small[i]));
    end();
}
END_TEST

START_TEST(a_full_host_fails_the_allocation_and_loses_nothing)
{
    begin(2 * CHUNK);
    devpool_buffer *chunks[3], *extra = new_buffer(CHUNK);
    void *ptr = NULL;
    OK(devpool_limit_set("host", CHUNK));
    make_chunks(chunks, 3);
    FAILS(devpool_buffer_acquire(extra, DEVICE, WRITE, NULL, &ptr), OUT_OF_MEMORY,
          "the host has no room to spill to");
    EXPECT(resident(chunks[1]) && resident(chunks[2]) && limit_of("host").held_bytes <= CHUNK);
    OK(devpool_limit_set("host", 0));
    OK(devpool_buffer_destroy(extra));
    check_and_destroy(chunks, 3);
}
END_TEST

static void *capture_check(devpool_buffer *buffer, unsigned char byte, devpool_queue *queue)
{
    void *graph = NULL;
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    check_on(DEVICE, buffer, byte, queue);
    OK(work->capture_end(stream_of(queue), &graph));
    return graph;
}

/* The driver reports a destroyed graph a moment later. */
static void destroy_graph(void *graph, devpool_buffer *buffer)
{
    OK(work->graph_destroy(graph));
    expect_no_faults();
    for (int i = 0; i < 5000 && info_of(buffer).address_out; i++)
        dp_sleep_us(1000);
}

enum {
    ACQUIRED,
    ACQUIRED_ON_HOST,
    RAW_POINTER,
    EXPORTED,
    IN_GRAPH,
    OPTED_OUT,
    EXEMPTIONS
};

START_TEST(a_buffer_in_use_stays_where_it_is)
{
    begin(CHUNK);
    devpool_buffer *buffer, *other = new_buffer(CHUNK);
    struct DLManagedTensor *tensor = NULL;
    void *ptr = NULL, *graph = NULL, *unused;
    make_chunks(&buffer, 1);
    if (_i <= ACQUIRED_ON_HOST)
        ptr = acquire(buffer, _i == ACQUIRED ? DEVICE : HOST, READ, NULL);
    else if (_i == RAW_POINTER)
        OK(devpool_buffer_get_pointer(buffer, DEVICE, NULL, &ptr));
    else if (_i == EXPORTED)
        OK(devpool_buffer_to_legacy_dlpack(buffer, DEVICE, READ, NULL, 0, NULL, &tensor));
    else if (_i == IN_GRAPH)
        graph = capture_check(buffer, 1, new_queue());
    else
        OK(devpool_buffer_set_spillable(buffer, false));

    EXPECT(!info_of(buffer).spillable);
    FAILS(devpool_buffer_acquire(other, DEVICE, WRITE, NULL, &unused), OUT_OF_MEMORY, "limit");
    if (_i != OPTED_OUT) {
        const char *why[] = {"acquired", "acquired", "raw pointer", "DLPack", "graph"};
        FAILS(devpool_buffer_expand(buffer, 2 * CHUNK, NULL), BUSY, why[_i]);
        FAILS(devpool_buffer_migrate(buffer, "cpu", NULL), BUSY, why[_i]);
        FAILS(devpool_buffer_drop(buffer, DEVICE, NULL), BUSY, why[_i]);
    }

    if (_i <= ACQUIRED_ON_HOST)
        OK(devpool_buffer_release(buffer, ptr, NULL));
    else if (_i == RAW_POINTER)
        OK(devpool_buffer_put_pointer(buffer, DEVICE));
    else if (_i == EXPORTED)
        ((dp_dl_legacy *)tensor)->deleter((dp_dl_legacy *)tensor);
    else if (_i == IN_GRAPH)
        destroy_graph(graph, buffer);
    else
        OK(devpool_buffer_set_spillable(buffer, true));
    set_on(DEVICE, other, 9, NULL);
    EXPECT(!resident(buffer));
    OK(devpool_buffer_destroy(other));
    check_and_destroy(&buffer, 1);
}
END_TEST

static void free_to_pool(void *pool, void *ptr)
{
    OK(devpool_pool_free(pool, ptr, stream_of(NULL)));
}

START_TEST(owned_memory_is_spilled_and_borrowed_memory_is_not)
{
    begin(CHUNK);
    bool owned = _i;
    devpool_buffer *buffer = new_buffer(CHUNK), *other = new_buffer(CHUNK);
    void *memory = alloc(pool_of(gpu), CHUNK, NO_STREAM);
    OK(devpool_fill(memory, 1, CHUNK, NULL));
    OK(devpool_buffer_adopt(buffer, DEVICE, memory, CHUNK, owned ? free_to_pool : NULL,
                            pool_of(gpu), NULL));
    ck_assert_int_eq(devpool_buffer_prefetch(other, NULL),
                     owned ? DEVPOOL_OK : DEVPOOL_ERROR_OUT_OF_MEMORY);
    check_on(HOST, buffer, 1, NULL);
    OK(devpool_buffer_destroy(buffer));
    OK(devpool_buffer_destroy(other));
    if (!owned)
        free_to_pool(pool_of(gpu), memory);
    end();
}
END_TEST

START_TEST(a_graph_reads_and_writes_buffers_at_every_launch)
{
    begin(2 * CHUNK);
    devpool_queue *queue = new_queue();
    devpool_buffer *in = new_buffer(CHUNK), *out = new_buffer(CHUNK), *idle;
    void *graph = NULL;
    make_chunks(&idle, 1);
    set_on(HOST, in, 1, NULL);
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    void *from = acquire(in, DEVICE, READ, queue), *to = acquire(out, DEVICE, WRITE, queue);
    OK(devpool_copy(to, from, CHUNK, DEVPOOL_DEVICE_TO_DEVICE, queue));
    OK(devpool_buffer_release(in, from, queue));
    OK(devpool_buffer_release(out, to, queue));
    FAILS(devpool_buffer_zero(out, queue), CAPTURE, "captured");
    OK(work->capture_end(stream_of(queue), &graph));
    EXPECT(!resident(idle));

    for (unsigned char round = 1; round < 4; round++) {
        check_on(HOST, out, round - 1, NULL);
        stall(stream_of(queue));
        OK(work->graph_launch(graph, stream_of(queue)));
        set_on(HOST, in, round + 1, NULL);
        OK(devpool_buffer_sync(in, DEVICE, READ, queue));
    }
    /* The graph keeps the memory of a buffer that is gone. */
    OK(devpool_buffer_destroy(in));
    FAILS(devpool_buffer_prefetch(idle, NULL), OUT_OF_MEMORY, "kept for graphs");
    OK(work->graph_launch(graph, stream_of(queue)));
    destroy_graph(graph, out);
    check_on(HOST, out, 4, NULL);
    OK(devpool_buffer_destroy(out));
    check_and_destroy(&idle, 1);
}
END_TEST

START_TEST(adopted_memory_outlasts_the_graph_that_has_it)
{
    begin(0);
    devpool_buffer *buffer = new_buffer(KIB);
    OK(devpool_buffer_adopt(buffer, DEVICE, alloc(pool_of(gpu), KIB, NO_STREAM), KIB, free_to_pool,
                            pool_of(gpu), NULL));
    set_on(HOST, buffer, 1, NULL);
    void *graph = capture_check(buffer, 1, new_queue());
    OK(devpool_buffer_destroy(buffer));
    ck_assert_uint_eq(stats_of(pool_of(gpu)).live_blocks, 1);
    OK(work->graph_launch(graph, stream_of(NULL)));
    destroy_graph(graph, buffer = new_buffer(1));
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(work_from_before_a_capture_cannot_be_fenced_in_it)
{
    begin(0);
    bool announced = _i;
    devpool_queue *queue = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    void *graph = NULL, *ptr = NULL;
    set_on(DEVICE, buffer, 1, queue);
    set_on(DEVICE, buffer, 2, queue);
    if (announced)
        OK(devpool_capture_begin());
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    if (announced)
        check_on(HOST, buffer, 2, NULL);
    else
        FAILS(devpool_buffer_acquire(buffer, HOST, READ, NULL, &ptr), CAPTURE,
              "devpool_capture_begin");
    OK(devpool_buffer_destroy(buffer));
    OK(work->capture_end(stream_of(queue), &graph));
    OK(work->graph_destroy(graph));
    OK(devpool_buffer_destroy(new_buffer(1)));
    end();
}
END_TEST

static size_t destroy_other(void *arg, const char *scope, size_t bytes)
{
    devpool_buffer **pair = arg;
    (void)scope;
    FAILS(devpool_buffer_zero(pair[0], NULL), BUSY, "a reclaimer");
    OK(devpool_buffer_destroy(pair[1]));
    pair[1] = NULL;
    return bytes;
}

START_TEST(a_reclaimer_may_use_buffers)
{
    begin(CHUNK);
    devpool_buffer *pair[] = {
        new_buffer(CHUNK),
        new_buffer_with(CHUNK, (devpool_buffer_options){.flags = DEVPOOL_BUFFER_NO_SPILL})};
    set_on(DEVICE, pair[1], 2, NULL);
    OK(devpool_reclaimer_add(destroy_other, pair));
    set_on(DEVICE, pair[0], 1, NULL);
    EXPECT(!pair[1]);
    check_and_destroy(pair, 1);
}
END_TEST

#define THREADS 4
#define SHARED 24
#define ROUNDS 300

static devpool_buffer *shared[SHARED];
static unsigned char values[SHARED]; /* guarded by holding the buffer for writing */
static atomic_int next_seed;

static void *increment(void *arg)
{
    uint64_t seed = (uint64_t)++next_seed;
    (void)arg;
    OK(work->select(0));
    for (int round = 0; round < ROUNDS; round++) {
        size_t i = random_below(&seed, SHARED);
        devpool_side side = random_below(&seed, 4) ? DEVICE : HOST;
        void *ptr = acquire(shared[i], side, READ_WRITE | DEVPOOL_WAIT_IF_BUSY, NULL);
        if (side == HOST) {
            EXPECT(all_bytes(ptr, CHUNK / 2, values[i]));
            memset(ptr, ++values[i], CHUNK / 2);
        } else {
            OK(work->check(stream_of(NULL), ptr, CHUNK / 2, pattern_of(values[i])));
            OK(work->fill(stream_of(NULL), ptr, CHUNK / 2, pattern_of(++values[i])));
        }
        OK(devpool_buffer_release(shared[i], ptr, NULL));
        if (round % 8 == 0) {
            devpool_buffer *own = new_buffer(CHUNK / 2);
            set_on(DEVICE, own, 1, NULL);
            OK(devpool_buffer_destroy(own));
        }
    }
    return NULL;
}

START_TEST(threads_share_buffers_under_pressure)
{
    begin(6 * CHUNK);
    pthread_t threads[THREADS];
    int total = 0;
    for (int i = 0; i < SHARED; i++)
        shared[i] = new_buffer(CHUNK / 2);
    for (int i = 0; i < THREADS; i++)
        EXPECT(!pthread_create(&threads[i], NULL, increment, NULL));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < SHARED; i++) {
        check_on(HOST, shared[i], values[i], NULL);
        total += values[i];
        OK(devpool_buffer_destroy(shared[i]));
    }
    ck_assert_int_eq(total, THREADS * ROUNDS);
    end();
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {the_least_recently_used_goes_first, ANYWHERE, 2},
        {a_spill_copies_only_what_the_host_lacks, ANYWHERE, 0},
        {four_times_the_room_gives_the_right_answer, ANYWHERE, 4},
        {steady_spilling_does_not_block_the_host, SIM_ONLY, 0},
        {scattered_small_buffers_make_room_for_a_large_block, SIM_ONLY, 0},
        {a_full_host_fails_the_allocation_and_loses_nothing, ANYWHERE, 0},
        {a_buffer_in_use_stays_where_it_is, ANYWHERE, EXEMPTIONS},
        {owned_memory_is_spilled_and_borrowed_memory_is_not, ANYWHERE, 2},
        {a_graph_reads_and_writes_buffers_at_every_launch, ANYWHERE, 0},
        {adopted_memory_outlasts_the_graph_that_has_it, SIM_ONLY, 0},
        {work_from_before_a_capture_cannot_be_fenced_in_it, ANYWHERE, 2},
        {a_reclaimer_may_use_buffers, SIM_ONLY, 0},
        {threads_share_buffers_under_pressure, ANYWHERE, 0},
    };
    return run_tests("spilling", cases, COUNT(cases));
}
