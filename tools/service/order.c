#include "service/order.h"
#include "cli/message.h"
#include "core/lock.h"
#include "service/census.h"
#include "view/proc.h"

/* A traced process stops at every system call, so one look proves nothing. */
#define LOOK_US 100000
#define STOPPED_LOOKS 10

devpool_status order_open(const char *pid, dp_shared_file *file)
{
    json_t *found;
    DP_TRY(census_processes(pid, &found));
    devpool_status status =
        json_array_size(found) == 1
            ? dp_shared_file_open(text_at(json_array_get(found, 0), "file"), file)
            : dp_fail(DEVPOOL_ERROR_INVALID,
                      "several containers have a process %s: name one by the id that 'devpool "
                      "stats --json' gives, such as %s",
                      pid, text_at(json_array_get(found, 0), "id"));
    json_decref(found);
    return status;
}

devpool_status order_post(const char *pid, const dp_shared_file *file, dp_order *order,
                          uint64_t deadline)
{
    for (; !dp_shared_file_lock(file, DP_ORDER_LOCK, 1); dp_sleep_us(ORDER_POLL_US))
        if (dp_now_us() > deadline)
            return dp_fail(DEVPOOL_ERROR_BUSY, "another command is steering process %s", pid);
    order->id = dp_random() >> 2 | 1;
    if (!dp_record_write(file, DP_ORDER_AT, order, sizeof *order))
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the order cannot be written: %m");
    dp_futex_signal(file);
    return DEVPOOL_OK;
}

typedef struct watch {
    uint64_t next_look;
    unsigned stopped_looks; /* in a row */
} watch;

static bool stays_stopped(watch *w, const char *pid, json_t *process)
{
    if (dp_now_us() < w->next_look)
        return false;
    w->next_look = dp_now_us() + LOOK_US;
    progress("waiting for process %s", pid);
    proc_describe("/proc", process);
    w->stopped_looks = json_is_true(json_object_get(process, "stopped")) ? w->stopped_looks + 1 : 0;
    return w->stopped_looks >= STOPPED_LOOKS;
}

devpool_status order_await(const char *pid, const dp_shared_file *file, const dp_order *order,
                           uint64_t deadline, json_t *watched, json_t **record)
{
    const char *cause =
        watched ? "it may still be moving its memory" : "it is stopped, or waits for a kernel";
    for (watch w = {0};; dp_sleep_us(ORDER_POLL_US)) {
        json_t *latest = census_read(file);
        const json_t *answer = json_object_get(latest, "answer");
        devpool_status status = (devpool_status)count_at(answer, "status");
        bool answered = count_at(answer, "id") == order->id;
        if (answered && status == DEVPOOL_OK) {
            *record = latest;
            return DEVPOOL_OK;
        }
        if (answered)
            dp_set_error("process %s: %s", pid, text_at(answer, "error"));
        json_decref(latest);
        if (answered)
            return status;
        if (!dp_shared_file_find_lock(file, 0, 1, &(dp_found_lock){0}))
            return dp_fail(DEVPOOL_ERROR_SYSTEM, "process %s has ended", pid);
        bool is_stopped = watched && stays_stopped(&w, pid, watched);
        if (is_stopped || dp_now_us() > deadline)
            return dp_fail(DEVPOOL_ERROR_BUSY,
                           "process %s did not answer: %s. It will obey when it goes on, unless "
                           "another order comes first",
                           pid, is_stopped ? "it is stopped" : cause);
    }
}
