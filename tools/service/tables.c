#include "service/tables.h"
#include "cli/grid.h"
#include "cli/message.h"
#include "core/options.h"
#include "core/size.h"
#include <inttypes.h>
#include <string.h>

#define BAR_CELLS 20

#define GRID(most, ...)                                                                            \
    {                                                                                              \
        .width = (most), .headings = (const char *const[])                                         \
        {                                                                                          \
            __VA_ARGS__, NULL                                                                      \
        }                                                                                          \
    }

static void add_sizes(grid *g, const json_t *object, const char *const *keys)
{
    for (; *keys; keys++) {
        if (json_is_integer(json_object_get(object, *keys)))
            grid_size(g, count_at(object, *keys));
        else
            grid_add(g, "-");
    }
}
#define ADD_SIZES(g, object, ...) add_sizes(g, object, (const char *const[]){__VA_ARGS__, NULL})

static void add_count(grid *g, const json_t *object, const char *key)
{
    grid_add(g, "%" PRIu64, count_at(object, key));
}

static void add_text(grid *g, const char *text)
{
    grid_add(g, "%s", *text ? text : "-");
}

static void add_limit(grid *g, const json_t *object, const char *held_key)
{
    uint64_t limit = count_at(object, "limit_bytes"), held = count_at(object, held_key);
    grid_limit(g, limit);
    grid_tint(g, !limit ? PLAIN : held > limit ? RED : held > limit / 10 * 9 ? YELLOW : PLAIN);
}

static void add_place(grid *g, const json_t *process, const json_t *part, const char *key)
{
    add_count(g, process, "pid");
    grid_add(g, "%s", text_at(part, key));
}

static void print_note(const char *text, size_t width, FILE *to)
{
    print_line(printable(text).text, width, to);
}

static void add_bar(grid *g, const json_t *gpu)
{
    static const char full[BAR_CELLS + 1] = "####################";
    static const char empty[BAR_CELLS + 1] = "....................";
    uint64_t used = count_at(gpu, "used_bytes"), all = used + count_at(gpu, "free_bytes");
    int cells = all ? (int)((used * BAR_CELLS + all / 2) / all) : 0;
    if (*text_at(gpu, "error"))
        grid_add(g, "%s", text_at(gpu, "error"));
    else
        grid_add(g, "[%.*s%s]", cells, full, empty + cells);
    grid_tint(g, *text_at(gpu, "error") ? RED : used > all / 10 * 9 ? YELLOW : PLAIN);
}

static size_t print_gpus(const json_t *report, size_t width, FILE *to)
{
    grid g = GRID(width, ">GPU", "~NAME", ">TOTAL", ">USED", ">FREE", ">?BUSY", "MEMORY");
    if (*text_at(report, "gpus_error")) {
        char note[256];
        snprintf(note, sizeof note, "No GPU is shown: %s.", text_at(report, "gpus_error"));
        print_note(note, width, to);
        return 1;
    }
    EACH_AT (gpu, report, "gpus") {
        add_count(&g, gpu, "index");
        add_text(&g, text_at(gpu, "name"));
        ADD_SIZES(&g, gpu, "total_bytes", "used_bytes", "free_bytes");
        if (json_is_integer(json_object_get(gpu, "busy_percent")))
            grid_add(&g, "%" PRIu64 "%%", count_at(gpu, "busy_percent"));
        else
            grid_add(&g, "-");
        add_bar(&g, gpu);
    }
    return grid_print(&g, to, false);
}

typedef struct brief_time {
    char text[24];
} brief_time;

static brief_time time_at(const json_t *object, const char *key)
{
    static const unsigned in_next[] = {60, 60, 24};
    uint64_t amount = count_at(object, key) / 1000;
    size_t unit = 0;
    brief_time out = {"-"};
    while (unit < 3 && amount >= 100)
        amount /= in_next[unit++];
    if (json_is_integer(json_object_get(object, key)))
        snprintf(out.text, sizeof out.text, "%" PRIu64 "%c", amount, "smhd"[unit]);
    return out;
}

static bool is_in_state(const json_t *swap, const char *state)
{
    return strcmp(text_at(swap, "state"), state) == 0;
}

/* A process publishes nothing while its memory moves, so that silence is no fault. */
static void add_state(grid *g, const json_t *process)
{
    const json_t *swap = json_object_get(process, "swap");
    bool moves = is_in_state(swap, "leaving") || is_in_state(swap, "entering");
    if (json_is_true(json_object_get(process, "stopped")))
        grid_add(g, "stopped");
    else if (!moves && json_is_false(json_object_get(process, "responsive")))
        grid_add(g, "silent %s", time_at(process, "age_ms").text);
    else if (json_is_true(json_object_get(process, "waiting")))
        grid_add(g, "waiting");
    else if (*text_at(swap, "state") && !is_in_state(swap, "on_card"))
        grid_add(g, "%.16s", text_at(swap, "state"));
    else {
        grid_add(g, "-");
        return;
    }
    grid_tint(g, YELLOW);
}

/* Without the program's folder, which would take all the room. */
static const char *command_of(const json_t *process)
{
    const char *command = text_at(process, *text_at(process, "command") ? "command" : "name");
    const char *slash = memrchr(command, '/', strcspn(command, " "));
    return slash ? slash + 1 : *command ? command : "(not visible from here)";
}

size_t tables_most_shift(const json_t *report)
{
    size_t longest = 0;
    EACH_AT (row, report, "rows")
        longest = dp_max(longest, strlen(command_of(json_object_get(row, "process"))));
    return dp_excess(longest, 8);
}

static void print_processes(const json_t *report, const table_style *style, FILE *to, bool spaced)
{
    grid g = GRID(style->width, ">PID", "~USER", ">GPU", ">USED", ">?*LIVE", ">?*LIMIT", ">AGE",
                  "?STATE", "?~GROUP", "?~JOB", "~COMMAND");
    EACH_AT (row, report, "rows") {
        const json_t *process = json_object_get(row, "process");
        const char *command = command_of(process), *job = text_at(process, "slurm_job");
        add_count(&g, process, "pid");
        add_text(&g, text_at(process, "user"));
        add_text(&g, text_at(row, "device"));
        ADD_SIZES(&g, row, "used_bytes", "live_bytes");
        if (count_at(row, "limit_bytes"))
            add_limit(&g, row, "held_bytes");
        else
            grid_add(&g, "-");
        add_text(&g, time_at(process, "running_ms").text);
        add_state(&g, process);
        add_text(&g, text_at(process, "group"));
        if (*job || !*text_at(process, "container"))
            add_text(&g, job);
        else
            grid_add(&g, "%.12s", text_at(process, "container"));
        for (command += strnlen(command, style->shift); (*command & 0xc0) == 0x80;)
            command++;
        grid_add(&g, "%s", command);
    }
    spaced |= grid_print(&g, to, spaced) > 0;
    if (json_array_size(json_object_get(report, "processes")))
        return;
    char note[512];
    snprintf(note, sizeof note, "No process %s was found in %s (DEVPOOL_DIR).",
             json_is_true(json_object_get(report, "filtered")) ? "that matches and uses devpool"
                                                               : "that uses devpool",
             dp_option_get(DP_OPTION_DIR)->word);
    fputs(spaced ? "\n" : "", to);
    print_note(note, style->width, to);
}

static void add_swap_state(grid *g, const json_t *swap)
{
    if (is_in_state(swap, "on_card"))
        add_text(g, json_is_true(json_object_get(swap, "exempt")) ? "exempt" : "on card");
    else
        add_text(g, text_at(swap, "state"));
}

/* A swap takes a fraction of a second. */
static void add_duration(grid *g, const json_t *swap, const char *key)
{
    if (count_at(swap, key) < 99950)
        grid_add(g, "%.1fs", (double)count_at(swap, key) / 1000);
    else
        add_text(g, time_at(swap, key).text);
}

/* The name comes last, since a narrow screen cuts the end. */
static void add_blocker(grid *g, const json_t *swap)
{
    const json_t *blocker = json_object_get(swap, "blocker");
    const char *cause = text_at(swap, "waits_for"), *name = text_at(blocker, "name");
    if (json_is_object(blocker))
        grid_add(g, "%s: %" PRIu64 "%s%s", cause, count_at(blocker, "pid"), *name ? " " : "", name);
    else
        add_text(g, strcmp(cause, "host") == 0 ? "host memory" : cause);
    grid_tint(g, !*cause || strcmp(cause, "turn") == 0 ? PLAIN : RED);
}

static void print_swaps(const json_t *report, size_t width, FILE *to)
{
    grid g = GRID(width, ">PID", "SWAP", ">MOVABLE", ">FIXED", ">AWAY", ">*SWAPS", ">MOVING",
                  ">WAITED", "~WAITS FOR");
    EACH_AT (process, report, "processes") {
        const json_t *swap = json_object_get(process, "swap");
        if (!json_is_object(swap))
            continue;
        add_count(&g, process, "pid");
        add_swap_state(&g, swap);
        ADD_SIZES(&g, swap, "movable_bytes", "fixed_bytes", "away_bytes");
        add_count(&g, swap, "swaps_out");
        add_duration(&g, swap, "swap_ms");
        add_duration(&g, swap, "wait_ms");
        add_blocker(&g, swap);
    }
    grid_print(&g, to, true);
}

static void print_pools(const json_t *report, size_t width, FILE *to)
{
    grid g = GRID(width, ">PID", "DEVICE", ">LIVE", ">PEAK LIVE", ">RESERVED", ">PEAK RESERVED",
                  ">LIMIT", ">*HITS", ">*FRAG", ">*MOVES", ">FAILS");
    EACH_AT (process, report, "processes") {
        EACH_AT (pool, process, "pools") {
            add_place(&g, process, pool, "device");
            ADD_SIZES(&g, pool, "live_bytes", "peak_live_bytes", "reserved_bytes",
                      "peak_reserved_bytes");
            add_limit(&g, pool, "reserved_bytes");
            grid_share(&g, json_real_value(json_object_get(pool, "hit_rate")));
            grid_share(&g, json_real_value(json_object_get(pool, "fragmentation")));
            add_count(&g, pool, "page_moves");
            add_count(&g, pool, "failures");
            grid_tint(&g, count_at(pool, "failures") ? RED : PLAIN);
        }
    }
    grid_print(&g, to, true);
}

static void print_places(const json_t *report, size_t width, FILE *to)
{
    grid pools = GRID(width, ">PID", "DEVICE", ">ASLEEP", ">ON HOST", ">OVERFLOW", ">PEAK OVERFLOW",
                      ">HOST COPY");
    grid regions = GRID(width, ">PID", "DEVICE", "STATE", ">LIVE", ">RESERVED", ">ASLEEP",
                        ">ON HOST", "~REGION");
    EACH_AT (process, report, "processes") {
        EACH_AT (pool, process, "pools") {
            if (count_at(pool, "asleep_bytes") || count_at(pool, "host_bytes") ||
                count_at(pool, "peak_overflow_bytes") || count_at(pool, "host_copy_bytes")) {
                add_place(&pools, process, pool, "device");
                ADD_SIZES(&pools, pool, "asleep_bytes", "host_bytes", "overflow_bytes");
                grid_tint(&pools, count_at(pool, "overflow_bytes") ? YELLOW : PLAIN);
                ADD_SIZES(&pools, pool, "peak_overflow_bytes", "host_copy_bytes");
            }
            EACH_AT (region, pool, "regions") {
                add_place(&regions, process, pool, "device");
                add_text(&regions, text_at(region, "state"));
                ADD_SIZES(&regions, region, "live_bytes", "reserved_bytes", "asleep_bytes",
                          "host_bytes");
                add_text(&regions, text_at(region, "name"));
            }
        }
    }
    grid_print(&pools, to, true);
    grid_print(&regions, to, true);
}

static void add_group_scope(grid *g, const json_t *report, const char *scope)
{
    EACH_AT (gpu, report, "gpus") {
        if (strcmp(text_at(gpu, "uuid"), scope) == 0) {
            grid_add(g, "GPU %" PRIu64, count_at(gpu, "index"));
            return;
        }
    }
    grid_add(g, "%s", scope);
}

static void print_groups(const json_t *report, size_t width, FILE *to, bool spaced)
{
    grid g = GRID(width, "~GROUP", "OWNER", ">MEMBERS", ">HELD", ">LIMIT", "~SCOPE");
    EACH_AT (group, report, "groups") {
        grid_add(&g, "%s", text_at(group, "name"));
        grid_add(&g, "%s", text_at(group, "owner"));
        add_count(&g, group, "members");
        ADD_SIZES(&g, group, "held_bytes");
        add_limit(&g, group, "held_bytes");
        add_group_scope(&g, report, text_at(group, "scope"));
    }
    grid_print(&g, to, spaced);
}

static void print_scopes(const json_t *report, size_t width, FILE *to)
{
    grid charges =
        GRID(width, ">PID", "SCOPE", ">CONTEXT", ">CHARGED", ">HELD IN ALL", ">OWN LIMIT");
    grid copies = GRID(width, ">PID", "DEVICE", ">UPLOADS", ">BYTES", ">DOWNLOADS", ">BYTES",
                       ">PEER COPIES", ">BYTES", ">SPILLS", ">BYTES");
    static const char *const kinds[][2] = {{"uploads", "uploaded_bytes"},
                                           {"downloads", "downloaded_bytes"},
                                           {"peer_copies", "peer_bytes"},
                                           {"spills", "spilled_bytes"}};
    const size_t kind_count = sizeof kinds / sizeof *kinds;
    EACH_AT (process, report, "processes") {
        EACH_AT (scope, process, "scopes") {
            if (count_at(scope, "context_bytes") || count_at(scope, "charged_bytes")) {
                add_place(&charges, process, scope, "scope");
                ADD_SIZES(&charges, scope, "context_bytes", "charged_bytes", "held_bytes");
                add_limit(&charges, scope, "held_bytes");
            }
            bool any = false;
            for (size_t i = 0; i < kind_count; i++)
                any |= count_at(scope, kinds[i][0]) > 0;
            if (any)
                add_place(&copies, process, scope, "scope");
            for (size_t i = 0; any && i < kind_count; i++) {
                add_count(&copies, scope, kinds[i][0]);
                ADD_SIZES(&copies, scope, kinds[i][1]);
            }
        }
    }
    grid_print(&charges, to, true);
    grid_print(&copies, to, true);
}

static void print_owners(const json_t *report, const table_style *style, FILE *to)
{
    grid tags = GRID(style->width, ">PID", "DEVICE", ">LIVE", ">PEAK", ">BLOCKS", "~TAG");
    grid buckets = GRID(style->width, ">PID", "DEVICE", ">BUCKET FROM", ">LIVE", ">BLOCKS",
                        ">ALLOCATIONS", ">FREE RANGES");
    EACH_AT (process, report, "processes") {
        EACH_AT (pool, process, "pools") {
            EACH_AT (tag, pool, "tags") {
                add_place(&tags, process, pool, "device");
                ADD_SIZES(&tags, tag, "live_bytes", "peak_live_bytes");
                add_count(&tags, tag, "live_blocks");
                grid_add(&tags, "%s", text_at(tag, "tag"));
            }
            EACH_AT (bucket, style->buckets ? pool : NULL, "buckets") {
                add_place(&buckets, process, pool, "device");
                ADD_SIZES(&buckets, bucket, "from_bytes", "live_bytes");
                add_count(&buckets, bucket, "live_blocks");
                add_count(&buckets, bucket, "allocations");
                add_count(&buckets, bucket, "free_ranges");
            }
        }
    }
    grid_print(&tags, to, true);
    grid_print(&buckets, to, true);
}

size_t tables_print(const json_t *report, const table_style *style, FILE *to)
{
    size_t head = print_gpus(report, style->width, to);
    print_processes(report, style, to, head > 0);
    print_swaps(report, style->width, to);
    print_groups(report, style->width, to, true);
    print_pools(report, style->width, to);
    print_places(report, style->width, to);
    print_scopes(report, style->width, to);
    print_owners(report, style, to);
    return head + (head > 0);
}

void tables_print_outcome(const json_t *report)
{
    grid g = GRID(0, "SCOPE", ">HELD", ">OWN LIMIT");
    EACH_AT (scope, report, "scopes") {
        grid_add(&g, "%s", text_at(scope, "scope"));
        ADD_SIZES(&g, scope, "held_bytes");
        add_limit(&g, scope, "held_bytes");
    }
    grid_print(&g, stdout, false);
    print_groups(report, 0, stdout, false);
    printf("\n%s was given back.\n", dp_size_format(count_at(report, "released_bytes")).text);
}

void tables_print_move(const json_t *report, bool is_wake)
{
    grid g = GRID(0, ">PID", "SWAP", ">MOVED", ">STAYED", "NAME");
    EACH_AT (process, report, "processes") {
        add_count(&g, process, "pid");
        add_swap_state(&g, json_object_get(process, "swap"));
        ADD_SIZES(&g, process, "moved_bytes", "stayed_bytes");
        add_text(&g, text_at(process, "name"));
    }
    grid_print(&g, stdout, false);
    printf("\n%s %s the card, and %s stayed%s.\n",
           dp_size_format(count_at(report, "moved_bytes")).text, is_wake ? "came back to" : "left",
           dp_size_format(count_at(report, "stayed_bytes")).text, is_wake ? " away" : "");
}
