#include "service/steer.h"
#include "cli/message.h"
#include "core/lock.h"
#include "core/text.h"
#include "limit/context_charge.h"
#include "limit/ledger.h"
#include "service/census.h"
#include "service/order.h"
#include "service/tables.h"
#include "view/gpus.h"
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PATIENCE_MS 10000

const flag steer_flags[] = {
    [STEER_GROUP] = {"group", "NAME", "act on this group, in place of a process", NULL},
    [STEER_OWNER] = {"owner", "OWNER", "whose group, if several have the name: u1000 or g100",
                     NULL},
    [STEER_DEVICE] = {"device", "SCOPE", "only this one: a GPU's number or UUID, host, pinned, ...",
                      NULL},
    [STEER_TIMEOUT] = {"timeout", "TIME", "how long to wait for an answer (default: 10s)", NULL},
    [STEER_JSON] = {"json", NULL, "print one JSON object", NULL},
};

/* Gives the statistics that hold the answer. */
static devpool_status deliver(const char *pid, const dp_shared_file *file, dp_order order,
                              uint64_t deadline, json_t **record)
{
    DP_TRY(order_post(pid, file, &order, deadline));
    return order_await(pid, file, &order, deadline, NULL, record);
}

devpool_status steer_snapshot(const char *pid, uint64_t patience_ms, char **text)
{
    dp_shared_file file;
    json_t *record;
    size_t size;
    DP_TRY(order_open(pid, &file));
    devpool_status status = deliver(pid, &file, (dp_order){.kind = DP_ORDER_SNAPSHOT},
                                    dp_now_us() + patience_ms * 1000, &record);
    if (status == DEVPOOL_OK) {
        json_decref(record);
        if (!(*text = dp_record_read(&file, DP_SNAPSHOT_AT, INT32_MAX, &size)))
            status = dp_fail(DEVPOOL_ERROR_SYSTEM, "the snapshot of process %s is damaged", pid);
        if (ftruncate(file.fd, DP_SNAPSHOT_AT))
            message("warning: the snapshot stays in DEVPOOL_DIR until the process ends: %m");
    }
    dp_shared_file_close(&file);
    return status;
}

static void warn_if_over(const json_t *part, const char *name)
{
    uint64_t limit = count_at(part, "limit_bytes"), held = count_at(part, "held_bytes");
    if (limit && held > limit)
        message("warning: %s holds %s, so it gets no more until it is under the limit of %s%s",
                name, dp_size_format(held).text, dp_size_format(limit).text,
                limit < DP_MIB ? ". A size with no unit is in bytes" : "");
}

/* `devpool run --limit` makes a group, so a process's own limit is seldom the one that binds. */
static void warn_if_tighter(const json_t *record, const json_t *scope)
{
    uint64_t own = count_at(scope, "limit_bytes");
    EACH_AT (pool, record, "pools") {
        uint64_t tightest = count_at(pool, "limit_bytes");
        if (strcmp(text_at(pool, "device"), text_at(scope, "scope")) != 0 || !tightest ||
            (own && own <= tightest))
            continue;
        message("warning: another limit, of %s, still holds on %s. If it is a group's, 'devpool "
                "stats' lists the group, and 'devpool limit --group NAME' changes it",
                dp_size_format(tightest).text, text_at(scope, "scope"));
        return;
    }
}

static bool is_ordered(const dp_order *order, const json_t *scope)
{
    const char *uuid = text_at(scope, "uuid");
    if (!*order->scope)
        return *uuid;
    return !strcasecmp(order->scope, text_at(scope, "scope")) || !strcasecmp(order->scope, uuid);
}

static devpool_status steer_process(const char *pid, dp_order order, uint64_t deadline,
                                    json_t *report)
{
    dp_shared_file file;
    json_t *record;
    DP_TRY(order_open(pid, &file));
    devpool_status status = deliver(pid, &file, order, deadline, &record);
    dp_shared_file_close(&file);
    DP_TRY(status);
    json_put(report, "released_bytes",
             json_count(count_at(json_object_get(record, "answer"), "released_bytes")));
    json_object_set(report, "scopes", json_object_get(record, "scopes"));
    EACH_AT (scope, order.kind == DP_ORDER_LIMIT ? record : NULL, "scopes") {
        if (is_ordered(&order, scope)) {
            warn_if_over(scope, text_at(scope, "scope"));
            warn_if_tighter(record, scope);
        }
    }
    json_decref(record);
    return DEVPOOL_OK;
}

static bool is_gpu(const char *scope)
{
    return strcmp(scope, "host") != 0 && strcmp(scope, "pinned") != 0;
}

/* A group knows a card only by its UUID; "gpu:1" is the card that this command sees as that. */
static devpool_status name_for_group(dp_order *order)
{
    dp_device *device;
    if (!*order->scope || !is_gpu(order->scope) || strchr(order->scope, '-'))
        return DEVPOOL_OK;
    DP_TRY(dp_device_get(order->scope, &device));
    if (device->kind != DP_DEVICE_GPU)
        return dp_fail(DEVPOOL_ERROR_INVALID, "a group shares cards, host and pinned");
    snprintf(order->scope, sizeof order->scope, "%s", dp_uuid_of(device).text);
    return DEVPOOL_OK;
}

static devpool_status resolve(const dp_order *order, const char *scope, size_t *bytes)
{
    devpool_device_info info = {.struct_size = sizeof info};
    for (size_t i = 0; order->percent > 0; i++) {
        if (devpool_device_at(i, &info) != DEVPOOL_OK)
            return dp_fail(DEVPOOL_ERROR_INVALID, "%s is not visible here: give a size", scope);
        if (!is_gpu(scope) || strcmp(info.uuid, scope) == 0)
            break;
    }
    *bytes = dp_min(dp_size_resolve((dp_size){order->bytes, order->percent}, info.total_bytes),
                    DP_LEDGER_MOST);
    return DEVPOOL_OK;
}

static devpool_status post_order(const dp_shared_file *file, const dp_order *order,
                                 const char *scope)
{
    size_t limit;
    if (order->kind == DP_ORDER_LIMIT) {
        DP_TRY(resolve(order, scope, &limit));
        return dp_ledger_write_ruling(file, (dp_ruling){true, limit});
    }
    for (unsigned seat = DP_MEMBER_SEATS; seat < DP_SEATS; seat++)
        if (dp_ledger_post(file, DP_COLUMN_WANTED, seat, DP_LEDGER_MOST))
            return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_BUSY, "too many commands are steering the group");
}

static devpool_status steer_ledger(json_t *group, const dp_order *order, uint64_t deadline)
{
    dp_shared_file file;
    DP_TRY(dp_shared_file_open(text_at(group, "file"), &file));
    devpool_status status = post_order(&file, order, text_at(group, "scope"));
    if (status == DEVPOOL_OK) {
        dp_holder silent;
        uint32_t ticket = dp_futex_signal(&file);
        deadline = dp_max(deadline, dp_now_us() + 250000);
        while ((silent = dp_ledger_largest(&file, &ticket, NULL)).bytes && dp_now_us() < deadline)
            dp_sleep_us(ORDER_POLL_US);
        if (silent.bytes)
            message("warning: process %d, which holds %s, did not answer", (int)silent.pid,
                    dp_size_format(silent.bytes).text);
        census_measure_group(group, &file);
    }
    dp_shared_file_close(&file);
    return status;
}

static devpool_status choose_ledgers(const arguments *args, const dp_order *order, json_t *chosen)
{
    const char *name = args->flags[STEER_GROUP], *owner = args->flags[STEER_OWNER];
    json_t *all, *group;
    size_t i;
    DP_TRY(census_groups(&all));
    json_array_foreach (all, i, group) {
        const char *scope = text_at(group, "scope");
        if (strcmp(text_at(group, "name"), name) == 0 &&
            (!owner || strcmp(text_at(group, "owner"), owner) == 0) &&
            (*order->scope ? strcasecmp(scope, order->scope) == 0
                           : order->kind == DP_ORDER_TRIM || is_gpu(scope)))
            json_array_append(chosen, group);
    }
    json_decref(all);
    if (!json_array_size(chosen))
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "no member of a group \"%.100s\" uses %s; 'devpool stats' lists the groups",
                       name, *order->scope ? order->scope : "a card");
    const char *first = text_at(json_array_get(chosen, 0), "owner");
    json_array_foreach (chosen, i, group)
        if (strcmp(text_at(group, "owner"), first) != 0)
            return dp_fail(DEVPOOL_ERROR_INVALID,
                           "both %s and %s have a group \"%s\": give --owner", first,
                           text_at(group, "owner"), name);
    return DEVPOOL_OK;
}

static devpool_status steer_group(const arguments *args, dp_order order, uint64_t deadline,
                                  json_t *report)
{
    json_t *chosen = json_array();
    size_t released = 0, limit;
    json_put(report, "groups", chosen);
    DP_TRY(name_for_group(&order));
    DP_TRY(choose_ledgers(args, &order, chosen));
    EACH_AT (group, report, "groups")
        DP_TRY(resolve(&order, text_at(group, "scope"), &limit));
    EACH_AT (group, report, "groups") {
        size_t before = count_at(group, "held_bytes");
        DP_TRY(steer_ledger(group, &order, deadline));
        released += dp_excess(before, count_at(group, "held_bytes"));
        if (order.kind == DP_ORDER_LIMIT)
            warn_if_over(group, text_at(group, "name"));
        json_object_del(group, "file");
    }
    json_put(report, "released_bytes", json_count(released));
    return DEVPOOL_OK;
}

int steer(const arguments *args, const char *pid, dp_order order)
{
    uint64_t patience_ms = PATIENCE_MS;
    const char *scope = args->flags[STEER_DEVICE];
    if (!pid == !args->flags[STEER_GROUP])
        return usage_error(args->command, "give either a PID or --group");
    if (pid && args->flags[STEER_OWNER])
        return usage_error(args->command, "--owner needs --group");
    if (scope && (!dp_text_clean(scope, order.scope, sizeof order.scope) || !*order.scope))
        return usage_error(args->command, "--device '%s' names nothing", scope);
    if (!flag_time(args, STEER_TIMEOUT, 1, &patience_ms))
        return EXIT_USAGE;
    /* A bare number is the one in the GPU column, which the process may know by another. */
    if (scope && !order.scope[strspn(order.scope, "0123456789")] &&
        gpus_find(order.scope, order.scope, sizeof order.scope) != DEVPOOL_OK)
        return command_failed(DEVPOOL_ERROR_NO_DEVICE);

    json_t *report = json_report();
    uint64_t deadline = dp_now_us() + patience_ms * 1000;
    devpool_status status = pid ? steer_process(pid, order, deadline, report)
                                : steer_group(args, order, deadline, report);
    if (status == DEVPOOL_OK && args->flags[STEER_JSON])
        json_print(json_incref(report), 2);
    else if (status == DEVPOOL_OK)
        tables_print_outcome(report);
    json_decref(report);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}
