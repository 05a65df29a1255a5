#include "cli/json.h"
#include "cli/message.h"
#include "commands/commands.h"
#include "ctx/device/device.h"
#include <devpool/limit.h>

enum {
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {[JSON] = {"json", NULL, "print one JSON object", NULL}};

typedef struct listing {
    devpool_device_info info;
    size_t limit_bytes;
    bool simulated;
} listing;

static devpool_status describe(listing *entry)
{
    devpool_limit_info limit = {.struct_size = sizeof limit};
    dp_device *device;
    DP_TRY(devpool_limit_get(entry->info.name, &limit));
    DP_TRY(dp_device_get(entry->info.name, &device));
    entry->limit_bytes = limit.limit_bytes;
    entry->simulated = device->runtime == &dp_sim_runtime;
    return DEVPOOL_OK;
}

static json_t *as_json(const listing *entry)
{
    json_t *object = json_object();
    json_put(object, "device", json_text(entry->info.name));
    json_put(object, "description", json_text(entry->info.description));
    json_put(object, "uuid", json_text(entry->info.uuid[0] ? entry->info.uuid : NULL));
    json_put(object, "total_bytes", json_count(entry->info.total_bytes));
    json_put(object, "limit_bytes", json_count(entry->limit_bytes));
    json_put(object, "simulated", json_boolean(entry->simulated));
    return object;
}

static void print_row(const listing *entry)
{
    printf("%-8s %11s %11s  %s", entry->info.name, dp_size_format(entry->info.total_bytes).text,
           entry->limit_bytes ? dp_size_format(entry->limit_bytes).text : "none",
           printable(entry->info.description).text);
    if (entry->info.uuid[0])
        printf(" (%s)", entry->info.uuid);
    putchar('\n');
}

static devpool_status list(json_t *array)
{
    for (size_t i = 0;; i++) {
        listing entry = {.info.struct_size = sizeof entry.info};
        devpool_status status = devpool_device_at(i, &entry.info);
        if (status == DEVPOOL_ERROR_NO_DEVICE)
            return DEVPOOL_OK;
        DP_TRY(status);
        DP_TRY(describe(&entry));
        if (array) {
            json_array_append_new(array, as_json(&entry));
            continue;
        }
        if (i == 0)
            printf("%-8s %11s %11s  %s\n", "DEVICE", "MEMORY", "LIMIT", "DESCRIPTION");
        print_row(&entry);
    }
}

static int run(const arguments *args)
{
    json_t *report = NULL;
    json_t *array = NULL;
    if (args->flags[JSON]) {
        report = json_report();
        array = json_array();
        json_put(report, "devices", array);
    }
    devpool_status status = list(array);
    if (status != DEVPOOL_OK) {
        json_decref(report);
        return command_failed(status);
    }

    int gpus;
    if (report)
        json_print(report, 2);
    else if (dp_runtime_start(&dp_gpu_runtime, &gpus) != DEVPOOL_OK)
        printf("\nNote: %s\n", printable(devpool_last_error()).text);
    return EXIT_OK;
}

const command devices_command = {
    .name = "devices",
    .summary = "List the devices, with their memory and their own limits",
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
