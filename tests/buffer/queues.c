/* Queues, events, callbacks and plain copies. */
#include "buffer/fixture.h"
#include "ctx/queue/queue.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

START_TEST(copies_and_fills_run_in_order_without_blocking)
{
    begin(0);
    devpool_queue *queue = NULL;
    OK(devpool_queue_create(gpu, _i ? DEVPOOL_PRIORITY_HIGH : DEVPOOL_PRIORITY_NORMAL, &queue));
    ck_assert_str_eq(devpool_queue_device(queue), gpu);
    char *host = alloc(pool_of("pinned"), 3 * KIB, NO_STREAM);
    char *device = alloc(pool_of(gpu), 2 * KIB, NO_STREAM);
    memset(host, 1, 3 * KIB);
    bool done = true;

    stall(stream_of(queue));
    OK(devpool_copy(device, host, KIB, DEVPOOL_HOST_TO_DEVICE, queue));
    OK(devpool_fill(device + 3, 2, 100, queue));
    OK(devpool_copy(device + KIB, device, KIB, DEVPOOL_DEVICE_TO_DEVICE, queue));
    OK(devpool_copy_to_symbol(device + KIB, KIB, 1000, host + 2 * KIB, 24, queue));
    OK(devpool_copy(host + KIB, device + KIB, KIB, DEVPOOL_DEVICE_TO_HOST, queue));
    OK(devpool_queue_query(queue, &done));
    EXPECT(!done && all_bytes(host, 3 * KIB, 1));
    OK(devpool_queue_wait(queue));
    OK(devpool_queue_query(queue, &done));
    EXPECT(done && all_bytes(host + KIB + 3, 100, 2) && all_bytes(host + KIB + 103, 900, 1));

    EXPECT(queue->device->transfers[DP_UPLOAD] == 2 &&
           queue->device->transferred_bytes[DP_UPLOAD] == KIB + 24);
    EXPECT(queue->device->transfers[DP_DOWNLOAD] == 1 &&
           queue->device->transfers[DP_PEER_COPY] == 1);
    OK(devpool_queue_destroy(queue));
    expect_no_faults();
}
END_TEST

START_TEST(a_copy_crosses_gpus)
{
    begin(0);
    char *here = alloc(pool_of("sim:0"), KIB, NO_STREAM);
    char *there = alloc(pool_of("sim:1"), KIB, NO_STREAM);
    devpool_queue *other = NULL;
    devpool_event *event = NULL;
    OK(devpool_queue_active("sim:1", &other));
    OK(devpool_event_create("sim:0", &event));
    OK(devpool_fill(here, 7, KIB, NULL));
    FAILS(devpool_event_record(event, other), INVALID, "is on sim:1, not on sim:0");
    OK(devpool_event_record(event, NULL));
    OK(devpool_queue_wait_event(other, event));
    OK(devpool_copy_peer(there, "sim:1", here, "sim:0", KIB, NULL));
    OK(work->check(stream_of(other), there, KIB, pattern_of(7)));
    OK(devpool_queue_wait(other));
    OK(devpool_event_destroy(event));
    expect_no_faults();
}
END_TEST

START_TEST(events_order_queues_and_the_host)
{
    begin(0);
    devpool_queue *first = new_queue(), *second = new_queue();
    char *device = alloc(pool_of(gpu), KIB, NO_STREAM);
    devpool_event *event = NULL;
    bool done = false;
    OK(devpool_event_create(gpu, &event));
    OK(devpool_event_query(event, &done));
    EXPECT(done);

    stall(stream_of(first));
    OK(devpool_fill(device, 5, KIB, first));
    OK(devpool_event_record(event, first));
    OK(devpool_queue_wait_event(second, event));
    OK(work->check(stream_of(second), device, KIB, pattern_of(5)));
    OK(devpool_event_query(event, &done));
    EXPECT(!done);
    OK(devpool_event_wait(event));
    OK(devpool_event_query(event, &done));
    EXPECT(done);
    OK(devpool_event_destroy(event));
    expect_no_faults();
}
END_TEST

static void *note_active(void *place)
{
    OK(devpool_queue_active(gpu, place));
    return NULL;
}

static devpool_queue *active_on_new_thread(void)
{
    devpool_queue *queue = NULL;
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, note_active, &queue) && !pthread_join(thread, NULL));
    return queue;
}

START_TEST(each_thread_has_an_active_queue)
{
    begin(0);
    devpool_queue *own = NULL, *previous = NULL, *now = NULL, *made = new_queue();
    OK(devpool_queue_active(NULL, &own));
    EXPECT(!dp_stream_is_default(stream_of(own)));
    FAILS(devpool_queue_destroy(own), INVALID, "belongs to the library");

    OK(devpool_queue_activate(made, &previous));
    OK(devpool_queue_active(gpu, &now));
    EXPECT(previous == own && now == made);
    devpool_queue *theirs = active_on_new_thread();
    EXPECT(theirs != own && theirs != made);
    EXPECT(active_on_new_thread() == theirs); /* threads that come and go leave no streams behind */

    OK(devpool_queue_destroy(made));
    OK(devpool_queue_destroy(new_queue()));
    OK(devpool_queue_active(gpu, &now));
    EXPECT(now == own);
}
END_TEST

START_TEST(a_wrapped_stream_is_the_callers)
{
    begin(0);
    devpool_stream stream = _i ? NULL : new_stream();
    devpool_queue *queue = NULL;
    devpool_buffer *buffer = new_buffer(KIB);
    OK(devpool_queue_wrap(gpu, stream, &queue));
    EXPECT(stream_of(queue) == stream);
    stall(stream);
    set_on(DEVICE, buffer, 9, queue);
    OK(devpool_queue_destroy(queue));
    EXPECT(!is_idle(stream));
    if (stream)
        OK(runtime->stream_destroy(stream));
    check_on(HOST, buffer, 9, NULL);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(nothing_touches_the_default_stream)
{
    begin(4 * MIB);
    devpool_buffer *buffers[4];
    OK(work->spin(NULL, 1000000000));
    for (size_t i = 0; i < COUNT(buffers); i++)
        set_on(DEVICE, buffers[i] = new_buffer(2 * MIB), (unsigned char)i, NULL);
    check_on(HOST, buffers[3], 3, NULL);
    for (size_t i = 0; i < COUNT(buffers); i++)
        OK(devpool_buffer_destroy(buffers[i]));
    EXPECT(!is_idle(NULL));
}
END_TEST

typedef struct errand {
    devpool_queue *queue;
    devpool_buffer *buffer;
    const char *landed;
    pthread_t main;
    int calls;
} errand;

static void run_errand(void *arg, devpool_status status)
{
    errand *e = arg;
    OK(status);
    EXPECT(!pthread_equal(pthread_self(), e->main));
    EXPECT(e->landed[e->calls] == e->calls + 1);
    FAILS(devpool_queue_wait_callbacks(e->queue), BUSY, "its own queue");
    FAILS(devpool_queue_destroy(e->queue), BUSY, "its own queue");
    set_on(DEVICE, e->buffer, (unsigned char)++e->calls, NULL);
}

START_TEST(callbacks_run_in_order_and_may_call_devpool)
{
    begin(0);
    char *host = alloc(pool_of("pinned"), 100, NO_STREAM);
    char *device = alloc(pool_of(gpu), 1, NO_STREAM);
    errand e = {new_queue(), new_buffer(64), memset(host, 0, 100), pthread_self(), 0};
    stall(stream_of(e.queue));
    for (int i = 0; i < 100; i++) {
        OK(devpool_fill(device, (unsigned char)(i + 1), 1, e.queue));
        OK(devpool_copy(host + i, device, 1, DEVPOOL_DEVICE_TO_HOST, e.queue));
        OK(devpool_queue_add_callback(e.queue, run_errand, &e));
    }
    OK(_i ? devpool_queue_destroy(e.queue) : devpool_queue_wait_callbacks(e.queue));
    ck_assert_int_eq(e.calls, 100);
    check_on(HOST, e.buffer, 100, NULL);
    OK(devpool_buffer_destroy(e.buffer));
    expect_no_faults();
}
END_TEST

START_TEST(a_mark_outlasts_its_event)
{
    begin(0);
    devpool_queue *queue = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    stall(stream_of(queue));
    set_on(DEVICE, buffer, 3, queue);
    for (int i = 0; i < 3 * DP_QUEUE_FENCES; i++)
        OK(dp_mark_fence(dp_mark_now(queue)));
    check_on(DEVICE, buffer, 3, NULL);
    OK(devpool_buffer_destroy(buffer));
    end();
}
END_TEST

START_TEST(queues_that_come_and_go_leave_little_behind)
{
    begin(0);
    for (int i = 0; i < 2000; i++) {
        devpool_queue *queue = new_queue();
        OK(work->spin(stream_of(queue), 1));
        OK(devpool_queue_destroy(queue));
    }
    ck_assert_int_lt(dp_sim_read(0).objects, 20 * DP_QUEUE_FENCES);
}
END_TEST

START_TEST(no_call_ruins_a_capture)
{
    begin(0);
    devpool_queue *queue = new_queue(), *branch = new_queue();
    char *device = alloc(pool_of(gpu), KIB, NO_STREAM);
    devpool_event *event = NULL;
    void *graph = NULL;
    bool done;
    OK(devpool_event_create(gpu, &event));
    OK(work->capture_begin(stream_of(queue), DP_CAPTURE_GLOBAL));
    FAILS(devpool_queue_wait(queue), CAPTURE, "captured");
    FAILS(devpool_queue_query(queue, &done), CAPTURE, "captured");
    FAILS(devpool_queue_add_callback(queue, run_errand, NULL), CAPTURE, "captured");
    FAILS(devpool_queue_destroy(queue), CAPTURE, "captured");
    OK(devpool_event_record(event, queue));
    FAILS(devpool_event_query(event, &done), CAPTURE, "in a graph capture");
    FAILS(devpool_event_wait(event), CAPTURE, "in a graph capture");
    OK(devpool_queue_wait_event(branch, event));
    OK(devpool_fill(device, 4, KIB, branch));
    OK(devpool_event_record(event, branch));
    OK(devpool_queue_wait_event(queue, event));
    OK(work->capture_end(stream_of(queue), &graph));
    OK(work->graph_launch(graph, stream_of(queue)));
    OK(work->check(stream_of(queue), device, KIB, pattern_of(4)));
    expect_no_faults();
    OK(work->graph_destroy(graph));
    OK(devpool_event_destroy(event));
}
END_TEST

START_TEST(bad_arguments_are_named)
{
    begin(0);
    devpool_queue *queue = NULL;
    char bytes[8];
    FAILS(devpool_queue_create("cpu", DEVPOOL_PRIORITY_NORMAL, &queue), UNSUPPORTED, "not a card");
    FAILS(devpool_queue_create("sim:9", DEVPOOL_PRIORITY_NORMAL, &queue), NO_DEVICE, "sim:9");
    FAILS(devpool_queue_create(gpu, 7, &queue), INVALID, "priority");
    FAILS(devpool_queue_wrap(gpu, DEVPOOL_STREAM_PER_THREAD, &queue), INVALID, "cannot be wrapped");
    FAILS(devpool_queue_wrap("sim:1", new_stream(), &queue), INVALID, "is on sim:0");
    FAILS(devpool_queue_add_callback(NULL, NULL, NULL), INVALID, "callback is NULL");
    FAILS(devpool_copy(bytes, bytes, 1, 0, NULL), INVALID, "direction");
    FAILS(devpool_copy(NULL, bytes, 1, DEVPOOL_HOST_TO_DEVICE, NULL), INVALID, "target is NULL");
    FAILS(devpool_copy_to_symbol(bytes, 8, 4, bytes, 5, NULL), INVALID, "do not fit");
    FAILS(devpool_copy_to_symbol(bytes, 8, SIZE_MAX, bytes, 2, NULL), INVALID, "do not fit");
    FAILS(devpool_copy_to_symbol(NULL, 8, 0, bytes, 1, NULL), INVALID, "__constant__");
    EXPECT(!queue);
    OK(devpool_copy(NULL, NULL, 0, DEVPOOL_HOST_TO_DEVICE, NULL));
}
END_TEST

START_TEST(a_forked_child_is_refused)
{
    begin(0);
    devpool_queue *queue = new_queue();
    devpool_buffer *buffer = new_buffer(KIB);
    void *ptr;
    int status = 1;
    set_on(DEVICE, buffer, 1, queue);
    pid_t child = fork();
    if (!child)
        _exit(devpool_queue_wait(queue) != DEVPOOL_ERROR_FORKED ||
              devpool_queue_wait(NULL) != DEVPOOL_ERROR_FORKED ||
              devpool_buffer_acquire(buffer, DEVICE, READ, NULL, &ptr) != DEVPOOL_ERROR_FORKED ||
              devpool_buffer_acquire(buffer, HOST, READ, NULL, &ptr) != DEVPOOL_ERROR_FORKED ||
              devpool_buffer_destroy(buffer) != DEVPOOL_OK);
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    check_on(HOST, buffer, 1, NULL);
    OK(devpool_buffer_destroy(buffer));
}
END_TEST

START_TEST(a_reset_ends_queues_and_buffers)
{
    begin(0);
    devpool_queue *queue = new_queue();
    devpool_buffer *old = new_buffer(KIB), *unused = new_buffer(KIB);
    void *ptr;
    set_on(DEVICE, old, 1, queue);
    check_on(HOST, old, 1, NULL);
    OK(devpool_device_reset());
    FAILS(devpool_queue_wait(queue), INVALID, "reset");
    FAILS(devpool_buffer_acquire(old, HOST, READ, NULL, &ptr), INVALID, "reset");
    set_on(DEVICE, unused, 2, NULL);
    OK(devpool_buffer_destroy(old));
    check_on(HOST, unused, 2, NULL);
    OK(devpool_buffer_destroy(unused));
    end();
}
END_TEST

int main(void)
{
    const test_case cases[] = {
        {copies_and_fills_run_in_order_without_blocking, ANYWHERE, 2},
        {a_copy_crosses_gpus, SIM_ONLY, 0},
        {events_order_queues_and_the_host, ANYWHERE, 0},
        {each_thread_has_an_active_queue, ANYWHERE, 0},
        {a_wrapped_stream_is_the_callers, ANYWHERE, 2},
        {nothing_touches_the_default_stream, SIM_ONLY, 0},
        {callbacks_run_in_order_and_may_call_devpool, ANYWHERE, 2},
        {a_mark_outlasts_its_event, ANYWHERE, 0},
        {queues_that_come_and_go_leave_little_behind, SIM_ONLY, 0},
        {no_call_ruins_a_capture, ANYWHERE, 0},
        {bad_arguments_are_named, SIM_ONLY, 0},
        {a_forked_child_is_refused, SIM_ONLY, 0},
        {a_reset_ends_queues_and_buffers, SIM_ONLY, 0},
    };
    return run_tests("queues", cases, COUNT(cases));
}
