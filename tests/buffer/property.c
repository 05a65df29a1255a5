/* Random operations on buffers, over several queues and two cards that are too small for them all.
 * Every read is compared with a plain byte array. Reads on a card are checked long after they were
 * queued, so the test itself orders nothing. */
#include "buffer/dlpack_abi.h"
#include "buffer/fixture.h"
#include "ctx/device/device.h"
#include <stdio.h>

#define BUFFERS 12
#define QUEUES 3
#define MOST_BYTES (900 * KIB)
#define GPU_LIMIT (2 * MIB)
#define READS_BYTES (16 * MIB)
#define MOST_READS 256

typedef struct subject {
    devpool_buffer *buffer;
    unsigned char *model;
    size_t size;
    int gpu;

    /* An acquire that stays open over other operations. */
    struct span {
        devpool_side side;
        unsigned access;
        size_t offset, count;
        devpool_queue *queue;
        unsigned char *ptr;
    } held;
} subject;

typedef struct span span;

static uint64_t seed;
static int gpus;
static const char *names[2];
static devpool_queue *queues[2][QUEUES];
static subject subjects[BUFFERS];
static unsigned char *noise; /* pinned, and never changed */
static bool sabotaged;
static size_t succeeded, refused;

/* Where reads on a card land, and what they should find. */
static unsigned char *landed, *expected;
static size_t read_bytes, reads;

static size_t below(size_t bound)
{
    return (size_t)random_below(&seed, bound);
}

static void verify_reads(void)
{
    for (int c = gpus; c--;) {
        OK(work->select(c));
        expect_no_faults();
    }
    EXPECT(!memcmp(landed, expected, read_bytes));
    read_bytes = reads = 0;
}

/* Host allocations fail when this counts down to 0. */
static _Thread_local size_t allocations_left;

#define FAILING(name, parameters, arguments)                                                       \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters                                                                 \
    {                                                                                              \
        return allocations_left && !--allocations_left ? NULL : __real_##name arguments;           \
    }
FAILING(malloc, (size_t size), (size))
FAILING(calloc, (size_t count, size_t size), (count, size))
FAILING(reallocarray, (void *ptr, size_t count, size_t size), (ptr, count, size))

/* In the sabotaged runs, the driver or the host's allocator fails somewhere inside many calls. */
static void arm(void)
{
    if (sabotaged && !below(4))
        dp_sim_fail_calls(DEVPOOL_ERROR_DRIVER, below(12), below(2));
    else if (sabotaged && !below(3))
        allocations_left = 1 + below(5);
}

static bool judge(devpool_status status, bool may_be_busy)
{
    bool injected = sabotaged && dp_sim_failed_calls();
    allocations_left = 0;
    if (sabotaged)
        dp_sim_fail_calls(DEVPOOL_OK, 0, false);
    if (!injected && status != DEVPOOL_ERROR_OUT_OF_MEMORY &&
        !(status == DEVPOOL_ERROR_BUSY && may_be_busy))
        OK(status);
    *(status == DEVPOOL_OK ? &succeeded : &refused) += 1;
    return status == DEVPOOL_OK;
}

/* Whether a call on `s` succeeded. If it did not, the model stays as it is. */
#define DONE(s, call) (arm(), judge(call, (s)->held.ptr))

static devpool_queue *any_queue(const subject *s)
{
    return queues[s->gpu][below(QUEUES)];
}

static span any_span(const subject *s)
{
    span part = {.side = below(2), .access = 1 + below(3), .queue = any_queue(s)};
    size_t kind = below(8);
    part.offset = kind ? below(s->size) : 0;
    part.count =
        kind ? 1 + below(dp_min(s->size - part.offset, kind < 5 ? 300 : SIZE_MAX)) : s->size;
    return part;
}

static void read_through(const subject *s, const span *part)
{
    if (part->side == HOST) {
        EXPECT(!memcmp(part->ptr, s->model + part->offset, part->count));
        return;
    }
    if (reads++ == MOST_READS || read_bytes + part->count > READS_BYTES)
        verify_reads();
    memcpy(expected + read_bytes, s->model + part->offset, part->count);
    OK(devpool_copy(landed + read_bytes, part->ptr, part->count, DEVPOOL_DEVICE_TO_HOST,
                    part->queue));
    read_bytes += part->count;
}

static void write_through(const subject *s, const span *part)
{
    const unsigned char *bytes = noise + below(MOST_BYTES);
    unsigned char *model = s->model + part->offset;
    if (part->side == DEVICE && (uintptr_t)part->ptr % 8 == 0) {
        memset(model, *bytes, part->count);
        OK(work->fill(stream_of(part->queue), part->ptr, part->count, pattern_of(*bytes)));
        return;
    }
    memcpy(model, bytes, part->count);
    if (part->side == HOST)
        memcpy(part->ptr, bytes, part->count);
    else
        OK(devpool_copy(part->ptr, bytes, part->count, DEVPOOL_HOST_TO_DEVICE, part->queue));
}

static void use(const subject *s, const span *part)
{
    if (on_gpu && !below(8))
        OK(work->spin(stream_of(part->queue), 100000));
    if (part->access & READ)
        read_through(s, part);
    if (part->access & WRITE)
        write_through(s, part);
}

static void let_go(subject *s)
{
    if (!s->held.ptr)
        return;
    s->held.access |= READ;
    use(s, &s->held);
    OK(devpool_buffer_release(s->buffer, s->held.ptr, s->held.queue));
    s->held.ptr = NULL;
}

static void access_part(subject *s)
{
    span part = any_span(s);
    if (!DONE(s, devpool_buffer_acquire_range(s->buffer, part.side, part.access, part.offset,
                                              part.count, part.queue, (void **)&part.ptr)))
        return;
    use(s, &part);
    if (!s->held.ptr && !below(12))
        s->held = part;
    else
        OK(devpool_buffer_release(s->buffer, part.ptr, part.queue));
}

static void scatter(subject *s)
{
    devpool_side side = below(2);
    for (size_t left = below(90); left--;) {
        span part = {side, WRITE, below(s->size), 1, any_queue(s), NULL};
        if (!DONE(s, devpool_buffer_acquire_range(s->buffer, side, WRITE, part.offset, 1,
                                                  part.queue, (void **)&part.ptr)))
            return;
        use(s, &part);
        OK(devpool_buffer_release(s->buffer, part.ptr, part.queue));
    }
}

static devpool_buffer *view_of(const subject *s, const span *part)
{
    devpool_buffer *view = NULL;
    OK(devpool_buffer_view(s->buffer, part->offset, part->count, &view));
    return view;
}

static void access_explicitly(subject *s)
{
    span part = any_span(s);
    devpool_buffer *view = view_of(s, &part);
    if (DONE(s, devpool_buffer_get_pointer(view, part.side, part.queue, (void **)&part.ptr))) {
        bool current = false;
        OK(devpool_buffer_is_current(view, part.side, &current));
        EXPECT(current);
        use(s, &part);
        OK(devpool_buffer_mark(view, part.side, part.access, 0, part.count, part.queue));
        if (!s->held.ptr && !below(3))
            DONE(s, devpool_buffer_force_sync(view, !part.side, any_queue(s)));
        OK(devpool_buffer_put_pointer(view, part.side));
    }
    OK(devpool_buffer_destroy(view));
}

static void access_by_dlpack(subject *s)
{
    span part = any_span(s);
    devpool_buffer *view = view_of(s, &part);
    struct DLManagedTensorVersioned *lent = NULL;
    let_go(s);
    part.access |= READ;
    bool done =
        DONE(s, devpool_buffer_to_dlpack(view, part.side, part.access, NULL, 0, part.queue, &lent));
    OK(devpool_buffer_destroy(view));
    if (done) {
        dp_dl_versioned *tensor = (dp_dl_versioned *)lent;
        part.ptr = tensor->tensor.data;
        use(s, &part);
        tensor->deleter(tensor);
    }
}

static void write_or_read(subject *s)
{
    static unsigned char bytes[MOST_BYTES];
    span part = any_span(s);
    if (part.access & WRITE) {
        memcpy(bytes, noise + below(MOST_BYTES), part.count);
        if (DONE(s, devpool_buffer_write(s->buffer, part.offset, bytes, part.count, part.queue)))
            memcpy(s->model + part.offset, bytes, part.count);
        memset(bytes, 0xee, part.count);
    } else if (DONE(s,
                    devpool_buffer_read(s->buffer, part.offset, bytes, part.count, part.queue))) {
        EXPECT(!memcmp(bytes, s->model + part.offset, part.count));
    }
}

static void copy_between(subject *to)
{
    const subject *from = &subjects[below(BUFFERS)];
    span part = any_span(to);
    part.count = dp_min(part.count, from->size);
    size_t offset = below(from->size - part.count + 1);
    if (from == to && offset < part.offset + part.count && part.offset < offset + part.count)
        return;
    devpool_queue *queue = below(2) ? part.queue : any_queue(from);
    arm();
    if (judge(devpool_buffer_copy(to->buffer, part.offset, from->buffer, offset, part.count, queue),
              to->held.ptr || from->held.ptr))
        memcpy(to->model + part.offset, from->model + offset, part.count);
}

static void zero_part(subject *s)
{
    span part = any_span(s);
    devpool_buffer *view = view_of(s, &part);
    if (DONE(s, devpool_buffer_zero(view, part.queue)))
        memset(s->model + part.offset, 0, part.count);
    OK(devpool_buffer_destroy(view));
}

static void sync_or_prefetch(subject *s)
{
    if (below(2))
        DONE(s, devpool_buffer_sync(s->buffer, below(2), 1 + below(3), any_queue(s)));
    else
        DONE(s, devpool_buffer_prefetch(s->buffer, below(2) ? any_queue(s) : NULL));
}

static void move(subject *s)
{
    size_t size = dp_min(s->size + below(40 * KIB), MOST_BYTES);
    int to = (int)below(gpus);
    switch (below(3)) {
    case 0:
        if (DONE(s, devpool_buffer_expand(s->buffer, size, any_queue(s)))) {
            memset(s->model + s->size, 0, size - s->size);
            s->size = size;
        }
        break;
    case 1:
        DONE(s, devpool_buffer_drop(s->buffer, below(2), any_queue(s)));
        break;
    default:
        if (DONE(s, devpool_buffer_migrate(s->buffer, names[to],
                                           below(2) ? any_queue(s) : queues[to][0])))
            s->gpu = to;
    }
}

static void free_adopted(void *arg, void *ptr)
{
    (void)arg;
    free(ptr);
}

static void adopt(subject *s)
{
    unsigned char *memory = malloc(s->size);
    const unsigned char *bytes = noise + below(MOST_BYTES);
    EXPECT(memory);
    memcpy(memory, bytes, s->size);
    if (DONE(s, devpool_buffer_adopt(s->buffer, HOST, memory, s->size, free_adopted, NULL, NULL)))
        memcpy(s->model, bytes, s->size);
    else
        free(memory);
}

static void start_anew(subject *s)
{
    devpool_buffer_options options = {.struct_size = sizeof options,
                                      .flags = below(4) ? 0 : DEVPOOL_BUFFER_PLAIN_HOST};
    s->size = 1 + below(below(4) ? MOST_BYTES : 100);
    s->gpu = (int)below(gpus);
    memset(s->model, 0, s->size);
    OK(devpool_buffer_create(names[s->gpu], DEVPOOL_UINT8, s->size, &options, &s->buffer));
}

static void replace(subject *s)
{
    devpool_buffer *old = s->buffer;
    let_go(s);
    if (!below(3))
        start_anew(s);
    else if (!DONE(s, devpool_buffer_clone(old, any_queue(s), &s->buffer)))
        return;
    EXPECT(DONE(s, devpool_buffer_destroy(old)));
}

/* The old queue's work is still to run, and its handle is likely to be the new one's. */
static void renew_queue(subject *s)
{
    devpool_queue **queue = &queues[s->gpu][below(QUEUES)];
    for (int i = 0; i < BUFFERS; i++)
        if (subjects[i].held.queue == *queue)
            let_go(&subjects[i]);
    OK(devpool_queue_destroy(*queue));
    OK(devpool_queue_create(names[s->gpu], below(2), queue));
}

static void (*const operations[])(subject *) = {
    access_part,      access_part,   access_part,      access_part,
    access_part,      access_part,   access_part,      access_explicitly,
    access_by_dlpack, write_or_read, write_or_read,    copy_between,
    copy_between,     zero_part,     sync_or_prefetch, move,
    sync_or_prefetch, move,          let_go,           let_go,
    let_go,           let_go};
static void (*const rare_operations[])(subject *) = {scatter, adopt, replace, replace, renew_queue};

static void set_up(void)
{
    gpus = on_gpu ? 1 : 2;
    names[0] = gpu;
    names[1] = "sim:1";
    begin(0);
    for (int c = 0; c < gpus; c++) {
        OK(devpool_limit_set(names[c], GPU_LIMIT));
        for (int i = 0; i < QUEUES; i++)
            OK(devpool_queue_create(names[c], DEVPOOL_PRIORITY_NORMAL, &queues[c][i]));
    }
    noise = alloc(pool_of("pinned"), 2 * MOST_BYTES, NO_STREAM);
    landed = alloc(pool_of("pinned"), READS_BYTES, NO_STREAM);
    expected = malloc(READS_BYTES);
    for (size_t i = 0; i < 2 * MOST_BYTES; i++)
        noise[i] = (unsigned char)below(256);
    for (int i = 0; i < BUFFERS; i++) {
        subjects[i].model = malloc(MOST_BYTES);
        start_anew(&subjects[i]);
    }
}

static void tear_down(void)
{
    for (subject *s = subjects; s < subjects + BUFFERS; s++) {
        let_go(s);
        unsigned char *ptr = acquire(s->buffer, HOST, READ, NULL);
        EXPECT(!memcmp(ptr, s->model, s->size));
        OK(devpool_buffer_release(s->buffer, ptr, NULL));
        OK(devpool_buffer_destroy(s->buffer));
        free(s->model);
    }
    verify_reads();
    OK(devpool_pool_free(pool_of("pinned"), noise, NO_STREAM));
    OK(devpool_pool_free(pool_of("pinned"), landed, NO_STREAM));
    free(expected);
    ck_assert_uint_eq(limit_of("cpu").charged_bytes, 0);
    end();
}

START_TEST(every_read_matches_a_byte_array)
{
    char text[16];
    const char *first = getenv("TEST_SEED");
    seed = (first ? strtoull(first, NULL, 10) : 1) + (uint64_t)_i;
    snprintf(text, sizeof text, "%u", (unsigned)seed);
    setenv("DEVPOOL_SIM_SEED", text, 1);
    sabotaged = !on_gpu && _i % 3 == 2;
    set_up();
    for (int step = 0; step < 4000; step++) {
        subject *s = &subjects[below(BUFFERS)];
        if (below(12))
            operations[below(COUNT(operations))](s);
        else
            rare_operations[below(COUNT(rare_operations))](s);
    }
    for (int c = 0; c < gpus; c++) {
        dp_device *device = NULL;
        OK(dp_device_get(names[c], &device));
        ck_assert_uint_gt(device->transfers[DP_SPILL], 0);
        ck_assert_uint_le(limit_of(names[c]).peak_held_bytes, GPU_LIMIT);
    }
    ck_assert_uint_gt(succeeded, 4 * refused);
    tear_down();
}
END_TEST

int main(void)
{
    const test_case cases[] = {{every_read_matches_a_byte_array, ANYWHERE, 9}};
    return run_tests("buffer properties", cases, COUNT(cases));
}
