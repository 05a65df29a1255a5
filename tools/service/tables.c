#include "service/tables.h"
#include "cli/grid.h"
#include "core/size.h"
#include <inttypes.h>

#define HEADINGS(...)                                                                              \
    {                                                                                              \
        .headings = (const char *const[])                                                          \
        {                                                                                          \
            __VA_ARGS__, NULL                                                                      \
        }                                                                                          \
    }

static void add_sizes(grid *g, const json_t *object, const char *const *keys)
{
    for (; *keys; keys++)
        grid_size(g, count_at(object, *keys));
}
#define ADD_SIZES(g, object, ...) add_sizes(g, object, (const char *const[]){__VA_ARGS__, NULL})

static void add_count(grid *g, const json_t *object, const char *key)
{
    grid_add(g, "%" PRIu64, count_at(object, key));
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

static void print_pools(const json_t *report, FILE *to)
{
    grid g = HEADINGS(">PID", "DEVICE", ">LIVE", ">PEAK", ">RESERVED", ">PEAK", ">LIMIT", ">HITS",
                      ">FRAG", ">MOVES", ">FAILS", "USER", "GROUP", "NAME");
    EACH_AT (process, report, "processes") {
        const char *group = text_at(process, "group");
        char note[48] = "";
        if (json_is_false(json_object_get(process, "responsive")))
            snprintf(note, sizeof note, " (silent for %" PRIu64 " s)",
                     count_at(process, "age_ms") / 1000);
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
            grid_add(&g, "%s", text_at(process, "user"));
            grid_add(&g, "%s", *group ? group : "-");
            grid_add(&g, "%.64s%s", text_at(process, "name"), note);
        }
    }
    if (!g.count)
        fputs("No process has a pool.\n", to);
    grid_print(&g, to, false);
}

static void print_groups(const json_t *report, FILE *to, bool spaced)
{
    grid g = HEADINGS("GROUP", "OWNER", ">MEMBERS", ">HELD", ">LIMIT", "SCOPE");
    EACH_AT (group, report, "groups") {
        grid_add(&g, "%s", text_at(group, "name"));
        grid_add(&g, "%s", text_at(group, "owner"));
        add_count(&g, group, "members");
        ADD_SIZES(&g, group, "held_bytes");
        add_limit(&g, group, "held_bytes");
        grid_add(&g, "%s", text_at(group, "scope"));
    }
    grid_print(&g, to, spaced);
}

static void print_scopes(const json_t *report, FILE *to)
{
    grid charges = HEADINGS(">PID", "SCOPE", ">CONTEXT", ">CHARGED", ">HELD IN ALL", ">LIMIT");
    grid copies = HEADINGS(">PID", "DEVICE", ">UPLOADS", ">BYTES", ">DOWNLOADS", ">BYTES",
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

static void print_owners(const json_t *report, bool with_buckets, FILE *to)
{
    grid tags = HEADINGS(">PID", "DEVICE", ">LIVE", ">PEAK", ">BLOCKS", "TAG");
    grid buckets = HEADINGS(">PID", "DEVICE", ">BUCKET FROM", ">LIVE", ">BLOCKS", ">ALLOCATIONS",
                            ">FREE RANGES");
    EACH_AT (process, report, "processes") {
        EACH_AT (pool, process, "pools") {
            EACH_AT (tag, pool, "tags") {
                add_place(&tags, process, pool, "device");
                ADD_SIZES(&tags, tag, "live_bytes", "peak_live_bytes");
                add_count(&tags, tag, "live_blocks");
                grid_add(&tags, "%s", text_at(tag, "tag"));
            }
            EACH_AT (bucket, with_buckets ? pool : NULL, "buckets") {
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

void tables_print(const json_t *report, bool with_buckets, FILE *to)
{
    print_pools(report, to);
    print_groups(report, to, true);
    print_scopes(report, to);
    print_owners(report, with_buckets, to);
}

void tables_print_outcome(const json_t *report)
{
    grid g = HEADINGS("SCOPE", ">HELD", ">LIMIT");
    EACH_AT (scope, report, "scopes") {
        grid_add(&g, "%s", text_at(scope, "scope"));
        ADD_SIZES(&g, scope, "held_bytes");
        add_limit(&g, scope, "held_bytes");
    }
    grid_print(&g, stdout, false);
    print_groups(report, stdout, false);
    printf("\n%s was given back.\n", dp_size_format(count_at(report, "released_bytes")).text);
}
