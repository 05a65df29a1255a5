#include "service/move.h"
#include "cli/message.h"
#include "core/lock.h"
#include "io/number.h"
#include "service/census.h"
#include "service/order.h"
#include "service/tables.h"
#include "view/proc.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* For another command's order, which may be waiting for a process that is stopped. */
#define QUEUE_US 60000000

typedef struct errand {
    json_t *process;
    char pid[24];
    dp_shared_file file;
    dp_order order;
    json_t *outcome;
} errand;

static devpool_status choose_members(const arguments *args, const json_t *census, json_t *chosen)
{
    const char *name = args->flags[MOVE_GROUP], *owner = args->flags[MOVE_OWNER], *first = NULL;
    EACH_AT (process, census, "processes") {
        const char *its_owner = text_at(process, "owner");
        if (!census_is_member(process, name) || (owner && strcmp(its_owner, owner) != 0))
            continue;
        if (first && strcmp(its_owner, first) != 0)
            return dp_fail(DEVPOOL_ERROR_INVALID,
                           "both %s and %s have a group \"%s\": give --owner", first, its_owner,
                           name);
        first = its_owner;
        json_array_append(chosen, process);
    }
    if (first)
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID,
                   "no process is in a group \"%.100s\"; 'devpool stats' lists the groups", name);
}

/* The target need not use devpool: it may be a shell or a launcher. */
static devpool_status choose_family(const char *target, const json_t *census, json_t *chosen)
{
    json_t *named = NULL;
    uint64_t root = 0;
    parse_decimal(target, strlen(target), &root);
    devpool_status status = census_processes(target, &named);
    const json_t *head = json_array_get(named, 0);
    if (json_array_size(named) > 1)
        status = order_open(target, &(dp_shared_file){0});
    else if (head)
        root =
            json_is_true(json_object_get(head, "other_pid_namespace")) ? 0 : count_at(head, "pid");
    EACH_AT (process, json_array_size(named) > 1 ? NULL : census, "processes")
        if ((head && strcmp(text_at(process, "id"), text_at(head, "id")) == 0) ||
            proc_descends_from("/proc", process, root))
            json_array_append(chosen, process);
    json_decref(named);
    if (json_array_size(chosen))
        return DEVPOOL_OK;
    DP_TRY(status);
    return dp_fail(DEVPOOL_ERROR_SYSTEM, "process %.64s has ended", target);
}

/* NULL if it can. A process joins the others when it first uses a card. */
static const char *why_it_cannot_move(const json_t *process)
{
    const json_t *swap = json_object_get(process, "swap");
    if (!json_is_object(swap))
        return "it was not started with 'devpool run --swap', or has not used a card yet";
    return json_is_true(json_object_get(swap, "exempt")) ? "it is exempt from --swap" : NULL;
}

/* A process that cannot obey gets no order, which would replace one that it has yet to read. */
static devpool_status keep_movers(json_t *chosen)
{
    const json_t *process;
    for (size_t i = 0; (process = json_array_get(chosen, i));) {
        const char *cause = why_it_cannot_move(process);
        if (!cause) {
            i++;
            continue;
        }
        if (json_array_size(chosen) == 1)
            return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "process %" PRIu64 " cannot be moved: %s",
                           count_at(process, "pid"), cause);
        message("warning: process %" PRIu64 " is left as it is: %s", count_at(process, "pid"),
                cause);
        json_array_remove(chosen, i);
    }
    return DEVPOOL_OK;
}

static devpool_status choose(const arguments *args, json_t *chosen)
{
    json_t *census;
    DP_TRY(census_take_with_files(&census));
    devpool_status status = args->operand_count ? choose_family(args->operands[0], census, chosen)
                                                : choose_members(args, census, chosen);
    json_decref(census);
    DP_TRY(status);
    return keep_movers(chosen);
}

static devpool_status send_off(errand *e, uint64_t deadline)
{
    snprintf(e->pid, sizeof e->pid, "%" PRIu64, count_at(e->process, "pid"));
    e->outcome = json_object();
    for (const char *const *key = (const char *const[]){"pid", "id", "name", "swap", NULL}; *key;
         key++)
        json_object_set(e->outcome, *key, json_object_get(e->process, *key));
    json_put(e->outcome, "moved_bytes", json_count(0));
    json_put(e->outcome, "error", json_null());
    DP_TRY(dp_shared_file_open(text_at(e->process, "file"), &e->file));
    return order_post(e->pid, &e->file, &e->order, dp_min(deadline, dp_now_us() + QUEUE_US));
}

static devpool_status await(errand *e, uint64_t deadline)
{
    json_t *record = NULL;
    devpool_status status = order_await(e->pid, &e->file, &e->order, deadline, e->process, &record);
    json_put(e->outcome, "moved_bytes",
             json_count(count_at(json_object_get(record, "answer"), "released_bytes")));
    record = record ? record : census_read(&e->file);
    json_object_set(e->outcome, "swap", json_object_get(record, "swap"));
    json_decref(record);
    return status;
}

/* Keeps the first failure's exit status. */
static void note(errand *e, devpool_status status, int *exit_status)
{
    if (status == DEVPOOL_OK)
        return;
    json_put(e->outcome, "error", json_text(devpool_last_error()));
    int its_status = command_failed(status);
    *exit_status = *exit_status == EXIT_OK ? its_status : *exit_status;
}

static void add_outcome(json_t *report, const errand *e)
{
    const json_t *swap = json_object_get(e->outcome, "swap");
    json_put(e->outcome, "stayed_bytes",
             json_count(e->order.kind == DP_ORDER_WAKE
                            ? count_at(swap, "away_bytes")
                            : count_at(swap, "movable_bytes") + count_at(swap, "fixed_bytes")));
    json_add(report, "moved_bytes", count_at(e->outcome, "moved_bytes"));
    json_add(report, "stayed_bytes", count_at(e->outcome, "stayed_bytes"));
    json_array_append_new(json_object_get(report, "processes"), e->outcome);
}

/* All orders are out before the first answer is awaited. The ranks of one job wait for each other's
 * kernels, so one that is held long before the rest could keep them from ever draining. */
static int move_all(const json_t *chosen, dp_order order, uint64_t deadline, json_t *report)
{
    size_t count = json_array_size(chosen);
    errand *errands = resize_or_exit(NULL, count, sizeof *errands);
    int exit_status = EXIT_OK;
    json_put(report, "processes", json_array());
    for (size_t i = 0; i < count; i++) {
        errands[i] = (errand){.process = json_array_get(chosen, i), .order = order};
        note(&errands[i], send_off(&errands[i], deadline), &exit_status);
    }
    for (errand *e = errands; e < errands + count; e++) {
        if (json_is_null(json_object_get(e->outcome, "error")))
            note(e, await(e, deadline), &exit_status);
        dp_shared_file_close(&e->file);
        add_outcome(report, e);
    }
    free(errands);
    progress_clear();
    return exit_status;
}

int move(const arguments *args, dp_order order)
{
    uint64_t patience_ms = 0;
    const char *group = args->flags[MOVE_GROUP];
    if (!args->operand_count == !group)
        return usage_error(args->command, "give either a PID or --group");
    if (!group && args->flags[MOVE_OWNER])
        return usage_error(args->command, "--owner needs --group");
    /* An empty name would match every process that is in no group. */
    if (group && !*group)
        return usage_error(args->command, "--group '' names nothing");
    if (!flag_time(args, MOVE_TIMEOUT, 1, &patience_ms))
        return EXIT_USAGE;

    json_t *chosen = json_array();
    devpool_status status = choose(args, chosen);
    if (status != DEVPOOL_OK) {
        json_decref(chosen);
        return command_failed(status);
    }
    json_t *report = json_report();
    uint64_t deadline = patience_ms ? dp_now_us() + patience_ms * 1000 : UINT64_MAX;
    int exit_status = move_all(chosen, order, deadline, report);
    if (args->flags[MOVE_JSON])
        json_write(report, 2, stdout);
    else
        tables_print_move(report, order.kind == DP_ORDER_WAKE);
    json_decref(report);
    json_decref(chosen);
    return exit_status;
}
