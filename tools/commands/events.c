#include "service/events.h"
#include "cli/message.h"
#include "commands/commands.h"
#include "core/options.h"
#include "core/text.h"
#include "io/number.h"
#include "observe/identity.h"
#include "service/census.h"
#include <inttypes.h>
#include <string.h>
#include <time.h>

enum {
    OUT_OF_MEMORY,
    SINCE,
    USER,
    JOB,
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {
    [OUT_OF_MEMORY] = {"out-of-memory", NULL, "leave out the exits and swaps", NULL},
    [SINCE] = {"since", "TIME", "only events of the last TIME: 10m, 2h, 7d", NULL},
    [USER] = {"user", "USER", "only this user's, by name or number", NULL},
    [JOB] = {"job", "ID", "only this Slurm job's", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
};

static bool is_kind(const json_t *event, const char *kind)
{
    return strcmp(text_at(event, "kind"), kind) == 0;
}

static bool is_given_as(const char *wanted, const json_t *event, const char *key)
{
    char number[24];
    snprintf(number, sizeof number, "%" PRIu64, count_at(event, key));
    bool is_number = json_is_integer(json_object_get(event, key));
    return !wanted || strcmp(wanted, is_number ? number : text_at(event, key)) == 0;
}

static bool is_wanted(const arguments *args, const json_t *event)
{
    return (!args->flags[OUT_OF_MEMORY] || is_kind(event, "out_of_memory")) &&
           is_given_as(args->operand_count ? args->operands[0] : NULL, event, "pid") &&
           is_given_as(args->flags[JOB], event, "slurm_job") &&
           (is_given_as(args->flags[USER], event, "user") ||
            is_given_as(args->flags[USER], event, "uid"));
}

static dp_size_text size_at(const json_t *object, const char *key)
{
    return dp_size_format(count_at(object, key));
}

static void print_part(const char *format, const json_t *object, const char *key)
{
    if (*text_at(object, key))
        printf(format, printable(text_at(object, key)).text);
}

static void print_refusal(const json_t *event)
{
    const json_t *limit = json_object_get(event, "limit");
    printf("    asked for %s while it held %s", size_at(event, "requested_bytes").text,
           size_at(event, "held_bytes").text);
    if (count_at(event, "refusals") > 1)
        printf(" (the last of %" PRIu64 " refusals)", count_at(event, "refusals"));
    if (json_is_object(limit)) {
        printf("\n    refused by the limit of %s", size_at(limit, "limit_bytes").text);
        print_part(" on %s", limit, "scope");
        print_part(" of group %s", limit, "group");
        print_part(" (%s)", limit, "source");
    } else {
        printf("\n    refused by the device, not by a limit");
    }
    putchar('\n');
    EACH_AT (holder, event, "other_holders") {
        printf("    %s held by ", size_at(holder, "held_bytes").text);
        if (count_at(holder, "pid"))
            printf("process %" PRIu64, count_at(holder, "pid"));
        else
            printf("a process in another PID namespace");
        print_part(" (%s)", holder, "name");
        putchar('\n');
    }
}

static void print_swap(const json_t *event)
{
    bool is_in = is_kind(event, "swap_in");
    printf("    %s %s in %" PRIu64 " ms", size_at(event, "moved_bytes").text,
           is_in ? "came back" : "left", count_at(event, "swap_ms"));
    if (count_at(event, "wait_ms") || (is_in && count_at(event, "other_pid")))
        printf(", after a wait of %" PRIu64 " ms", count_at(event, "wait_ms"));
    if (count_at(event, "other_pid"))
        printf("%s for process %" PRIu64, is_in ? "" : ",", count_at(event, "other_pid"));
    print_part(" (%s)", event, "other_name");
    putchar('\n');
}

static const char *title_of(const json_t *event)
{
    if (is_kind(event, "out_of_memory"))
        return "OUT OF MEMORY";
    return is_kind(event, "exit") ? "exit" : is_kind(event, "swap_in") ? "swap in" : "swap out";
}

static void print_event(const json_t *event)
{
    char when[32] = "?";
    struct tm local;
    if (localtime_r(&(time_t){(time_t)(count_at(event, "time_ms") / 1000)}, &local))
        strftime(when, sizeof when, "%F %T", &local);
    printf("%s  %s", when, title_of(event));
    print_part("  %s", event, "device");
    print_part("  %s", event, "user");
    printf("  pid %" PRIu64, count_at(event, "pid"));
    print_part("  job %s", event, "slurm_job");
    print_part("  group %s", event, "group");
    print_part("\n    %s", event, "command");
    putchar('\n');
    if (is_kind(event, "out_of_memory"))
        print_refusal(event);
    else if (!is_kind(event, "exit"))
        print_swap(event);
    else if (json_is_true(json_object_get(event, "abrupt")))
        printf("    ended abruptly; its peak until the time above was %s\n",
               size_at(event, "peak_reserved_bytes").text);
    else
        printf("    its peak was %s\n", size_at(event, "peak_reserved_bytes").text);
}

/* The census removes the files of killed processes, which logs their peaks. */
static devpool_status gather(json_t *report)
{
    json_t *living;
    DP_TRY(census_processes(NULL, &living));
    json_decref(living);
    return events_read(report);
}

/* Other times are at most a day, but the log may reach back for weeks. */
static bool read_since(const arguments *args, uint64_t *milliseconds)
{
    char text[12] = "";
    uint64_t number;
    if (args->flags[SINCE] && dp_text_clean(args->flags[SINCE], text, sizeof text)) {
        size_t digits = strspn(text, "0123456789");
        const char *unit = text + digits + strspn(text + digits, " ");
        uint64_t hours = strcmp(unit, "d") == 0 ? 24 : strcmp(unit, "h") == 0;
        if (hours && parse_decimal(text, digits, &number) && number) {
            *milliseconds = number * hours * 3600 * 1000;
            return true;
        }
    }
    return flag_time(args, SINCE, 1, milliseconds);
}

static int run(const arguments *args)
{
    uint64_t span_ms = UINT64_MAX;
    if (!read_since(args, &span_ms))
        return EXIT_USAGE;
    if (args->operand_count && args->operands[0][strspn(args->operands[0], "0123456789")])
        return usage_error(args->command, "'%s' is not a PID", args->operands[0]);
    json_t *report = json_report();
    devpool_status status = gather(report);
    json_t *shown = json_array();
    uint64_t from_ms = dp_excess(dp_wall_clock_ms(), span_ms);
    EACH_AT (event, report, "events")
        if (count_at(event, "time_ms") >= from_ms && is_wanted(args, event))
            json_array_append(shown, event);
    json_put(report, "events", shown);
    if (status == DEVPOOL_OK && args->flags[JSON])
        json_write(report, 2, stdout);
    else if (status == DEVPOOL_OK && !json_array_size(shown))
        printf("No such event is logged in %s (DEVPOOL_DIR).\n",
               printable(dp_option_get(DP_OPTION_DIR)->text).text);
    else if (status == DEVPOOL_OK)
        EACH_AT (event, report, "events")
            print_event(event);
    json_decref(report);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command events_command = {
    .name = "events",
    .summary = "Show who ran out of memory and why, who swapped, and final peaks",
    .details = "Lists the user's own events, or every user's for root, oldest first.\n\n"
               "  devpool events --out-of-memory --since 2h",
    .operands = "[PID]",
    .max_operands = 1,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
