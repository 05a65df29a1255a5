#include "observe/orders.h"

#include "core/error.h"
#include "core/text.h"
#include "limit/reclaim.h"
#include <stdio.h>
#include <string.h>
#include <strings.h>

static devpool_status (*move)(const dp_order *order, size_t *moved);

void dp_orders_to_move_go_to(devpool_status (*obey)(const dp_order *order, size_t *moved))
{
    move = obey;
}

/* Only scopes in use can be named: an order must not start a driver. */
static bool is_meant(const dp_counter *c, const dp_order *order, const char *scope)
{
    if (c->member)
        return false;
    if (*scope)
        return !strcmp(c->name, scope) ||
               (c->device && !strcasecmp(dp_uuid_of(c->device).text, scope));
    return order->kind == DP_ORDER_TRIM ? c->device != NULL : dp_counter_is_gpu(c);
}

static devpool_status total_of(const dp_counter *scope, size_t *total)
{
    size_t free_bytes;
    *total = 0;
    for (const dp_counter *c = dp_counters(); c; c = c->next)
        if (dp_counter_is_gpu(c) && dp_counter_within(c, scope))
            *total += c->device->info.total_bytes;
    if (*total)
        return DEVPOOL_OK;
    return scope->device ? dp_device_total(scope->device, total)
                         : dp_host_memory(&free_bytes, total);
}

static devpool_status set_limit(dp_counter *counter, const dp_order *order, size_t *released)
{
    size_t total = 0;
    if (order->percent > 0)
        DP_TRY(total_of(counter, &total));
    size_t bytes = dp_size_resolve((dp_size){order->bytes, order->percent}, total);
    dp_counter_set_limit(counter, bytes, "devpool limit");
    if (bytes)
        *released +=
            dp_trim_in_background(counter, dp_excess(dp_counter_read(counter).held, bytes));
    dp_notify_in_background(counter);
    return DEVPOOL_OK;
}

static devpool_status fail_scope(const char *scope)
{
    char known[256] = "";
    for (const dp_counter *c = dp_counters(); c; c = c->next)
        if (!c->member)
            snprintf(known + strlen(known), sizeof known - strlen(known), " %s", c->name);
    return dp_fail(DEVPOOL_ERROR_INVALID, "it does not use %s; --device takes:%s",
                   *scope ? scope : "any card", known);
}

devpool_status dp_order_obey(const dp_order *order, size_t *released)
{
    char given[sizeof order->scope + 1] = "", scope[sizeof given];
    bool found = false;
    if (move && (order->kind == DP_ORDER_SLEEP || order->kind == DP_ORDER_WAKE))
        return move(order, released);
    if ((order->kind != DP_ORDER_LIMIT && order->kind != DP_ORDER_TRIM) || order->percent > 100)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED,
                       "it runs devpool %s, which does not support this request",
                       devpool_version());
    memcpy(given, order->scope, sizeof order->scope);
    dp_text_clean(given, scope, sizeof scope);
    for (dp_counter *c = dp_counters(); c; c = c->next) {
        if (!is_meant(c, order, scope))
            continue;
        found = true;
        if (order->kind == DP_ORDER_TRIM)
            *released += dp_trim_in_background(c, SIZE_MAX);
        else
            DP_TRY(set_limit(c, order, released));
    }
    return found ? DEVPOOL_OK : fail_scope(scope);
}
