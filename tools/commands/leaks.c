#include "cli/grid.h"
#include "cli/message.h"
#include "commands/commands.h"
#include "core/size.h"
#include "snapshot/owners.h"
#include "snapshot/source.h"
#include "snapshot/symbols.h"
#include <stdlib.h>

enum {
    TOP,
    FRAMES,
    JSON,
    FLAG_COUNT
};

static const flag flags[] = {
    [TOP] = {"top", "N", "show the N largest sites (default: 20; all with --json)", NULL},
    [FRAMES] = {"frames", "N", "show N frames of each stack (default: 8)", NULL},
    [JSON] = {"json", NULL, "print one JSON object", NULL},
};

static devpool_status add_snapshot(const char *operand, json_t *owners, const char *prefix)
{
    snapshot s;
    DP_TRY(snapshot_source_read(operand, &s));
    symbols_name_sites(s.root);
    for (size_t i = 0; i < json_array_size(json_object_get(s.root, "pools")); i++)
        free(owners_add(owners, &s, i, prefix));
    snapshot_destroy(&s);
    return DEVPOOL_OK;
}

static json_int_t signed_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

/* The totals, and the sites that have changed: against nothing, that is all of them. */
static json_t *summarise(const json_t *ranked, bool compares, uint64_t top)
{
    static const char *const keys[] = {"live_bytes", "live_blocks", "change_bytes",
                                       "change_blocks"};
    json_t *report = json_report(), *sites = json_array(), *owner;
    json_int_t totals[4] = {0};
    uint64_t asleep = 0, on_host = 0;
    size_t i, changed = 0;
    json_array_foreach (ranked, i, owner) {
        asleep += count_at(owner, "asleep_bytes");
        on_host += count_at(owner, "host_bytes");
        for (size_t k = 0; k < 4; k++)
            totals[k] += signed_at(owner, keys[k]);
        if ((signed_at(owner, "change_bytes") || signed_at(owner, "change_blocks")) &&
            changed++ < top)
            json_array_append(sites, owner);
        for (size_t k = 2; k < 4 && !compares; k++)
            json_object_del(owner, keys[k]);
    }
    for (size_t k = 0; k < (compares ? 4u : 2u); k++)
        json_put(report, keys[k], json_integer(totals[k]));
    json_put(report, "asleep_bytes", json_count(asleep));
    json_put(report, "host_bytes", json_count(on_host));
    json_put(report, "site_count", json_count(changed));
    json_put(report, "sites", sites);
    return report;
}

static void print_amount(const json_t *of)
{
    json_int_t change = signed_at(of, "change_bytes"), blocks = signed_at(of, "live_blocks");
    if (json_object_get(of, "change_bytes"))
        printf("%c%s (blocks: %+lld), now ", change < 0 ? '-' : '+',
               dp_size_format((size_t)llabs(change)).text, signed_at(of, "change_blocks"));
    printf("%s in %lld block%s", dp_size_format(count_at(of, "live_bytes")).text, blocks,
           blocks == 1 ? "" : "s");
    uint64_t asleep = count_at(of, "asleep_bytes"), on_host = count_at(of, "host_bytes");
    if (asleep)
        printf(" (%s asleep%s", dp_size_format(asleep).text, on_host ? "," : ")");
    if (on_host)
        printf(" %s%s on the host)", asleep ? "" : "(", dp_size_format(on_host).text);
}

static void print_text(const json_t *report, uint64_t frames)
{
    bool coloured = wants_colour(), has_stacks = false;
    size_t shown = json_array_size(json_object_get(report, "sites"));
    fputs("In all: ", stdout);
    print_amount(report);
    puts(".");
    EACH_AT (site, report, "sites") {
        printf("\n%s%zu. ", coloured ? "\33[1m" : "", site_at + 1);
        print_amount(site);
        printf(" on %s", printable(text_at(site, "device")).text);
        if (*text_at(site, "tag"))
            printf(", tag \"%s\"", printable(text_at(site, "tag")).text);
        puts(coloured ? "\33[0m" : "");
        EACH_AT (frame, site, "stack") {
            has_stacks = true;
            if (frame_at <= frames)
                printf("     %s\n",
                       frame_at < frames ? printable(json_string_value(frame)).text : "...");
        }
    }
    if (count_at(report, "site_count") > shown)
        printf("\n--top shows %zu more.\n", (size_t)count_at(report, "site_count") - shown);
    if (shown && !has_stacks)
        puts("\nTo see where blocks were allocated, run the program with DEVPOOL_STACKS=on.");
}

static int run(const arguments *args)
{
    uint64_t top = args->flags[JSON] ? UINT64_MAX : 20, frames = 8;
    if (!flag_number(args, TOP, 1, INT64_MAX, &top) ||
        !flag_number(args, FRAMES, 0, 10000, &frames))
        return EXIT_USAGE;
    bool compares = args->operand_count == 2;
    json_t *owners = json_object();
    devpool_status status =
        compares ? add_snapshot(args->operands[0], owners, "earlier_") : DEVPOOL_OK;
    if (status == DEVPOOL_OK)
        status = add_snapshot(args->operands[compares], owners, "");
    if (status == DEVPOOL_OK) {
        json_t *ranked = owners_rank(owners), *report = summarise(ranked, compares, top);
        if (args->flags[JSON])
            json_write(report, 2, stdout);
        else
            print_text(report, frames);
        json_decref(report);
        json_decref(ranked);
    }
    json_decref(owners);
    return status == DEVPOOL_OK ? EXIT_OK : command_failed(status);
}

const command leaks_command = {
    .name = "leaks",
    .summary = "Rank the allocation sites of a snapshot or a process, or compare two",
    .details = "A running process's PID can stand for a snapshot. With two, the sites that grew\n"
               "most come first. To see what a program never frees:\n\n"
               "  DEVPOOL_STACKS=on DEVPOOL_SNAPSHOT=job.json ./program\n"
               "  devpool leaks job.*.exit.json",
    .operands = "[EARLIER] SNAPSHOT|PID",
    .min_operands = 1,
    .max_operands = 2,
    .flags = flags,
    .flag_count = FLAG_COUNT,
    .run = run,
};
