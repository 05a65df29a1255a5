#include "cli/message.h"
#include "commands/commands.h"
#include "core/lock.h"
#include "report/of_plan.h"
#include "report/write.h"
#include <string.h>

/* A search for the lowest plan often uses all its time, and one within a capacity seldom does. */
#define LOWEST_TIME_LIMIT_MS 10000
#define CAPACITY_TIME_LIMIT_MS 60000
/* With more buffers, that search would not get through them once in its default time. */
#define MOST_SEARCHED_BY_DEFAULT 50000
/* A search that is over by then is not announced. */
#define QUIET_MS 250

enum {
    CAPACITY,
    TIME_LIMIT,
    ALIGNMENT,
    OUTPUT,
    REPORT,
    CHECK,
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {
    [CAPACITY] = {"capacity", "SIZE", "stop at a plan this high (default: find the lowest)", NULL},
    [TIME_LIMIT] = {"time-limit", "TIME",
                    "for the exact search, or 0 (default: 10s; 60s with --capacity)", NULL},
    [ALIGNMENT] = {"alignment", "SIZE", "of buffers that have none (default: 1; 256 in a trace)",
                   NULL},
    [OUTPUT] = {"output", "FILE", "write the plan as CSV to this file, or -", NULL},
    [REPORT] = {"report", "FILE", "draw the plan as an HTML page in this file, or -", NULL},
    [CHECK] = {"check", NULL, "check the file's own offsets instead", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
};

static const struct {
    const char *key, *words;
} outcomes[] = {
    [DEVPOOL_PLAN_OPTIMAL] = {"optimal", "optimal"},
    [DEVPOOL_PLAN_FITS] = {"fits", "within the capacity"},
    [DEVPOOL_PLAN_IMPOSSIBLE] = {"impossible", "the capacity is impossible"},
    [DEVPOOL_PLAN_TIMED_OUT] = {"timed_out", "time ran out"},
};

static bool flag_bytes(const arguments *args, int index, size_t *bytes)
{
    dp_size size = {0};
    const char *text = args->flags[index], *problem = text ? dp_size_parse(text, &size) : NULL;
    if (size.percent > 0)
        problem = "a plan has no device to take a share of";
    if (problem)
        command_complain(args->command, "--%s '%s': %s", flags[index].name, text, problem);
    *bytes = size.bytes;
    return !problem;
}

static int to_standard_output(const char *path)
{
    return path && strcmp(path, "-") == 0;
}

static const char *clash_of(const arguments *args)
{
    const char *input = args->operands[0], *output = args->flags[OUTPUT];
    const char *report = args->flags[REPORT];
    if ((output && !*output) || (report && !*report))
        return "the name of the file to write is empty";
    if (args->flags[CHECK] && (output || report || args->flags[TIME_LIMIT]))
        return "--check makes no plan: leave out --output, --report and --time-limit";
    if (to_standard_output(output) + to_standard_output(report) + !!args->flags[JSON] > 1)
        return "only one of --output, --report and --json can have standard output";
    if (output && is_same_file(input, output))
        return "--output would replace the input";
    if (report && is_same_file(input, report))
        return "--report would replace the input";
    if (output && report && (strcmp(output, report) == 0 || is_same_file(output, report)))
        return "--output and --report name the same file";
    return NULL;
}

static json_t *json_of(const plan_file *file, size_t capacity)
{
    json_t *json = json_report();
    json_put(json, "buffers", json_count(file->count));
    json_put(json, "capacity_bytes", json_count(capacity));
    return json;
}

static int check(const arguments *args, const plan_file *file, size_t capacity)
{
    static const char *const faults[] = {[DEVPOOL_PLAN_OVERLAP] = "overlap",
                                         [DEVPOOL_PLAN_MISALIGNED] = "misaligned",
                                         [DEVPOOL_PLAN_TOO_HIGH] = "too_high"};
    devpool_plan_verdict verdict = {.struct_size = sizeof verdict};
    devpool_status status =
        devpool_plan_check(file->buffers, file->count, file->offsets, capacity, &verdict);
    if (status != DEVPOOL_OK)
        return command_failed(status);
    if (verdict.fault)
        message("the plan is not valid: %s", plan_describe_fault(file, &verdict).text);
    if (args->flags[JSON]) {
        json_t *json = json_of(file, capacity), *ids = json_array();
        if (verdict.fault)
            json_array_append_new(ids, json_text(plan_id(file, verdict.buffer)));
        if (verdict.fault == DEVPOOL_PLAN_OVERLAP)
            json_array_append_new(ids, json_text(plan_id(file, verdict.other)));
        json_put(json, "valid", json_boolean(!verdict.fault));
        json_put(json, "height_bytes", verdict.fault ? json_null() : json_count(verdict.height));
        json_put(json, "fault", json_text(faults[verdict.fault]));
        json_put(json, "ids", ids);
        json_print(json, 2);
    } else if (!verdict.fault) {
        printf("The plan is valid: %zu buffers in %zu bytes.\n", file->count, verdict.height);
    }
    return verdict.fault ? EXIT_NO_MEMORY : EXIT_OK;
}

/* A first short call settles most problems. Otherwise the user hears what the wait is for. */
static devpool_status solve(plan_file *file, devpool_plan_options options,
                            devpool_plan_result *result)
{
    uint64_t limit_ms = options.time_limit_ms;
    bool is_long = limit_ms > 16 * QUIET_MS;
    options.time_limit_ms = is_long ? QUIET_MS : limit_ms;
    DP_TRY(devpool_plan_solve(file->buffers, file->count, &options, file->offsets, result));
    if (is_long && result->outcome == DEVPOOL_PLAN_TIMED_OUT) {
        message("a plan of %zu bytes is %zu over the lower bound; searching for up to %.0f s "
                "(--time-limit)",
                result->height, result->height - result->lower_bound, (double)limit_ms / 1000);
        options.time_limit_ms = limit_ms - options.time_limit_ms;
        DP_TRY(devpool_plan_solve(file->buffers, file->count, &options, file->offsets, result));
    }
    if (devpool_plan_check(file->buffers, file->count, file->offsets, result->height, NULL) ==
        DEVPOOL_ERROR_INVALID)
        return dp_fail(DEVPOOL_ERROR_SYSTEM, "the checker refuses the planner's plan: %s",
                       devpool_last_error());
    return DEVPOOL_OK;
}

static void print_size(FILE *to, const char *label, size_t bytes)
{
    fprintf(to, "%-12s %zu (%s)\n", label, bytes, dp_size_format(bytes).text);
}

/* The planner also reports a search that was given no time as timed out. */
static const char *outcome_words(const devpool_plan_options *options,
                                 const devpool_plan_result *result)
{
    bool unsearched = result->outcome == DEVPOOL_PLAN_TIMED_OUT && !options->time_limit_ms;
    return unsearched ? "the heuristic's, with no search" : outcomes[result->outcome].words;
}

static void summarise(const arguments *args, const plan_file *file, size_t capacity,
                      const devpool_plan_result *result, const char *words, double seconds)
{
    if (args->flags[JSON]) {
        json_t *json = json_of(file, capacity);
        json_put(json, "outcome", json_text(outcomes[result->outcome].key));
        json_put(json, "height_bytes", json_count(result->height));
        json_put(json, "lower_bound_bytes", json_count(result->lower_bound));
        json_put(json, "heuristic_height_bytes", json_count(result->heuristic_height));
        json_put(json, "search_steps", json_count(result->search_steps));
        json_put(json, "seconds", json_real(seconds));
        json_print(json, 2);
        return;
    }
    bool taken = to_standard_output(args->flags[OUTPUT]) || to_standard_output(args->flags[REPORT]);
    FILE *to = taken ? stderr : stdout;
    fprintf(to, "%-12s %zu\n", "buffers", file->count);
    if (capacity)
        print_size(to, "capacity", capacity);
    print_size(to, "lower bound", result->lower_bound);
    print_size(to, "heuristic", result->heuristic_height);
    print_size(to, "height", result->height);
    fprintf(to, "%-12s %s, after %.3f s\n", "outcome", words, seconds);
}

static devpool_status draw(const arguments *args, const plan_file *file, size_t capacity,
                           const devpool_plan_result *result, const char *words)
{
    json_t *model = model_new(args->operands[0]);
    model_plan(model, file, result->lower_bound, capacity, words);
    devpool_status status = write_result(args->flags[REPORT], report_print_page, model);
    json_decref(model);
    return status;
}

static int plan(const arguments *args, plan_file *file, devpool_plan_options options)
{
    bool skips =
        !options.capacity && !args->flags[TIME_LIMIT] && file->count > MOST_SEARCHED_BY_DEFAULT;
    if (skips)
        options.time_limit_ms = 0;
    if (file->offset_rows)
        message("warning: the file's offsets are not kept; --check checks them");
    devpool_plan_result result = {.struct_size = sizeof result};
    uint64_t start = dp_now_ns();
    devpool_status status = solve(file, options, &result);
    double seconds = (double)(dp_now_ns() - start) / 1e9;
    size_t capacity = options.capacity;
    bool fits = !capacity || result.height <= capacity;
    const char *words = outcome_words(&options, &result);
    if (status == DEVPOOL_OK && fits && args->flags[OUTPUT])
        status = write_result(args->flags[OUTPUT], plan_file_print, file);
    if (status == DEVPOOL_OK && args->flags[REPORT])
        status = draw(args, file, capacity, &result, words);
    if (status != DEVPOOL_OK)
        return command_failed(status);
    summarise(args, file, capacity, &result, words, seconds);
    if (result.outcome == DEVPOOL_PLAN_IMPOSSIBLE)
        message("no plan fits in %zu bytes: each needs at least %zu", capacity, result.lower_bound);
    else if (!fits && !options.time_limit_ms)
        message("the heuristic's plan of %zu bytes is not within %zu; give --time-limit to search",
                result.height, capacity);
    else if (!fits)
        message("time ran out before a plan within %zu bytes was found; the lowest found has %zu",
                capacity, result.height);
    else if (skips && result.outcome == DEVPOOL_PLAN_TIMED_OUT)
        message("more than %d buffers are searched only with --time-limit or --capacity",
                MOST_SEARCHED_BY_DEFAULT);
    return fits ? EXIT_OK : EXIT_NO_MEMORY;
}

static int run(const arguments *args)
{
    devpool_plan_options options = {.struct_size = sizeof options};
    plan_reading how = {.needs_offsets = args->flags[CHECK]};
    if (!flag_bytes(args, CAPACITY, &options.capacity) ||
        !flag_bytes(args, ALIGNMENT, &how.alignment))
        return EXIT_USAGE;
    options.time_limit_ms = options.capacity ? CAPACITY_TIME_LIMIT_MS : LOWEST_TIME_LIMIT_MS;
    if (!flag_time(args, TIME_LIMIT, 0, &options.time_limit_ms))
        return EXIT_USAGE;
    const char *clash = clash_of(args);
    if (clash)
        return usage_error(args->command, "%s", clash);

    plan_file file;
    devpool_status status = plan_file_read(args->operands[0], &how, &file);
    progress_clear();
    int exit_status = status != DEVPOOL_OK ? command_failed(status)
                      : how.needs_offsets  ? check(args, &file, options.capacity)
                                           : plan(args, &file, options);
    plan_file_destroy(&file);
    return exit_status;
}

const command plan_command = {
    .name = "plan",
    .summary = "Plan the offsets of buffers ahead of time",
    .details = "FILE is MiniMalloc's CSV (id,lower,upper,size and perhaps alignment) or a trace.\n"
               "A heuristic answers first, and an exact search then improves on it. The exit\n"
               "status is 1 if no plan was found within the capacity, or --check finds a fault.",
    .operands = "FILE",
    .min_operands = 1,
    .max_operands = 1,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
