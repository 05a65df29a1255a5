#include "member.h"

#include "core/error.h"
#include "core/lock.h"
#include "observe/describe.h"
#include "observe/orders.h"
#include <poll.h>
#include <string.h>
#include <unistd.h>

typedef struct message {
    task what;
    size_t size;
} message;

static devpool_pool *pool;
static struct {
    void *ptr;
    size_t size;
} blocks[64];
static size_t block_count;
static devpool_stream stream;
static bool is_capturing;
static report latest;

void new_swapping_group(const char *limit)
{
    new_group();
    setenv("DEVPOOL_GROUP_GPU_LIMIT", limit, 1);
    setenv("DEVPOOL_SWAP", "on", 1);
}

static devpool_status grow(size_t size)
{
    void *ptr;
    DP_TRY(devpool_pool_alloc(pool, size, NULL, &ptr));
    blocks[block_count].ptr = ptr;
    blocks[block_count++].size = size;
    return work->fill(NULL, ptr, size, (uintptr_t)ptr + (uint64_t)getpid());
}

static devpool_status touch(void)
{
    uint64_t faults;
    for (size_t i = 0; i < block_count; i++)
        DP_TRY(work->check(NULL, blocks[i].ptr, blocks[i].size,
                           (uintptr_t)blocks[i].ptr + (uint64_t)getpid()));
    DP_TRY(work->faults(&faults));
    return faults ? DEVPOOL_ERROR_DRIVER : DEVPOOL_OK;
}

/* It never rests for long enough to seem idle. */
static devpool_status keep_working(int orders)
{
    latest.rounds = latest.gaps = 0;
    for (size_t copies = 0; !poll(&(struct pollfd){orders, POLLIN, 0}, 1, 1); latest.rounds++) {
        size_t calls = stats_of(pool).driver_calls;
        latest.gaps += copies && calls != copies;
        copies = calls;
        DP_TRY(
            work->check(NULL, blocks[0].ptr, KIB, (uintptr_t)blocks[0].ptr + (uint64_t)getpid()));
    }
    return touch();
}

static devpool_status finish_work(void)
{
    void *graph;
    if (!is_capturing)
        return runtime->stream_synchronize(stream);
    is_capturing = false;
    DP_TRY(work->capture_end(stream, &graph));
    return devpool_capture_end();
}

static devpool_status carry_out(message m, int orders)
{
    size_t moved;
    switch (m.what) {
    case GROW:
        return grow(m.size);
    case TOUCH:
        return touch();
    case WORK:
        return keep_working(orders);
    case RELEASE:
        while (block_count)
            DP_TRY(devpool_pool_free(pool, blocks[--block_count].ptr, NULL));
        return DEVPOOL_OK;
    case STALL:
        return work->spin(stream, 1000000000);
    case CAPTURE:
        is_capturing = true;
        DP_TRY(devpool_capture_begin());
        return work->capture_begin(stream, DP_CAPTURE_GLOBAL);
    case FINISH:
        return finish_work();
    case EXPORT:
        return devpool_share_export(pool, blocks[block_count - 1].ptr, &(devpool_share_handle){0});
    case ORDER_SLEEP:
    case ORDER_WAKE:
        return dp_order_obey(
            &(dp_order){.kind = m.what == ORDER_WAKE ? DP_ORDER_WAKE : DP_ORDER_SLEEP,
                        .bytes = m.size},
            &moved);
    default:
        return DEVPOOL_OK;
    }
}

static void describe(void)
{
    char text[4096] = "";
    dp_json json = {fmemopen(text, sizeof text, "w"), false};
    dp_describe_process(&json);
    fclose(json.out);
    snprintf(latest.swap, sizeof latest.swap, "%s", strstr(text, "\"swap\""));
    latest.reserved = stats_of(pool).reserved_bytes;
    latest.away = stats_of(pool).asleep_bytes;
    OK(devpool_mem_get_info(&latest.free_bytes, NULL));
}

_Noreturn static void serve(int orders, int answers)
{
    OK(work->select(0));
    OK(devpool_default_pool(gpu, &pool));
    stream = new_stream();
    for (message m; read(orders, &m, sizeof m) == sizeof m;) {
        latest.status = carry_out(m, orders);
        snprintf(latest.error, sizeof latest.error, "%s", devpool_last_error());
        describe();
        EXPECT(write(answers, &latest, sizeof latest) == sizeof latest);
    }
    _exit(0);
}

peer start_member(const char *setting)
{
    int down[2], up[2];
    EXPECT(!pipe(down) && !pipe(up));
    pid_t pid = fork_helper();
    if (!pid) {
        if (setting)
            putenv((char *)setting);
        serve(down[0], up[1]);
    }
    close(down[0]);
    close(up[1]);
    return (peer){pid, down[1], up[0]};
}

void order(const peer *member, task what, size_t size)
{
    message m;
    memset(&m, 0, sizeof m);
    m.what = what;
    m.size = size;
    EXPECT(write(member->orders, &m, sizeof m) == sizeof m);
}

bool has_report(const peer *member, int milliseconds)
{
    return poll(&(struct pollfd){member->answers, POLLIN, 0}, 1, milliseconds) > 0;
}

report await_report(const peer *member)
{
    report r;
    EXPECT(has_report(member, 120000) && read(member->answers, &r, sizeof r) == sizeof r);
    return r;
}

report have(const peer *member, task what, size_t size)
{
    order(member, what, size);
    report r = await_report(member);
    ck_assert_msg(r.status == DEVPOOL_OK, "task %d failed: %s", what, r.error);
    return r;
}
