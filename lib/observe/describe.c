#include "observe/describe.h"

#include "limit/groups.h"
#include "limit/holders.h"
#include "limit/member.h"
#include "limit/reclaim.h"
#include "observe/identity.h"
#include <errno.h>

#define FIELD(json, from, name) dp_json_number(json, #name, (from)->name)

static void (*describe_more)(dp_json *json);

void dp_describe_process_with(void (*more)(dp_json *json))
{
    describe_more = more;
}

void dp_describe_process(dp_json *json)
{
    char name[128];
    dp_identity self = dp_own_identity();
    snprintf(name, sizeof name, "%s", program_invocation_short_name);
    dp_json_text(json, "version", devpool_version());
    dp_json_number(json, "time_ms", dp_wall_clock_ms());
    FIELD(json, &self, pid);
    dp_json_text(json, "name", name);
    FIELD(json, &self, started_ms);
    dp_json_text(json, "group", dp_main_group());
    dp_json_open(json, "outer_groups", '[');
    for (const char *const *group = dp_groups(); *group != dp_main_group(); group++)
        dp_json_text(json, NULL, *group);
    dp_json_close(json, ']');
    const char *const *inner = dp_groups();
    while (*inner && !dp_is_subgroup(*inner))
        inner++;
    dp_json_text(json, "subgroup", *inner);
    dp_json_text(json, "slurm_job", *self.slurm_job ? self.slurm_job : NULL);
    dp_json_flag(json, "waiting", dp_requests_waiting());
    if (describe_more)
        describe_more(json);
}

static void describe_buckets(dp_json *json, const devpool_pool_stats *s)
{
    dp_json_open(json, "buckets", '[');
    for (int i = 0; i < DEVPOOL_BUCKET_COUNT; i++) {
        if (!s->bucket_allocations[i] && !s->bucket_free_ranges[i])
            continue;
        dp_json_open(json, NULL, '{');
        dp_json_number(json, "from_bytes", (uint64_t)1 << i);
        dp_json_number(json, "allocations", s->bucket_allocations[i]);
        dp_json_number(json, "live_blocks", s->bucket_live_blocks[i]);
        dp_json_number(json, "live_bytes", s->bucket_live_bytes[i]);
        dp_json_number(json, "free_ranges", s->bucket_free_ranges[i]);
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
}

static void describe_tags(dp_json *json, const dp_view *view)
{
    dp_json_open(json, "tags", '[');
    for (size_t tag = 1; tag < view->tag_count; tag++) {
        if (!view->tags[tag].peak_live_bytes)
            continue;
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "tag", dp_tag_name(tag));
        FIELD(json, &view->tags[tag], live_bytes);
        FIELD(json, &view->tags[tag], peak_live_bytes);
        FIELD(json, &view->tags[tag], live_blocks);
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
}

static void describe_region(const char *name, dp_region_state state,
                            const devpool_region_stats *stats, void *json)
{
    dp_json_open(json, NULL, '{');
    dp_json_text(json, "name", name);
    dp_json_text(json, "state",
                 state == DP_REGION_ASLEEP      ? "asleep"
                 : state == DP_REGION_OFFLOADED ? "offloaded"
                                                : "awake");
    FIELD(json, stats, live_bytes);
    FIELD(json, stats, reserved_bytes);
    FIELD(json, stats, asleep_bytes);
    FIELD(json, stats, host_bytes);
    dp_json_close(json, '}');
}

void dp_describe_pool(dp_json *json, const dp_subject *subject, const dp_view *view)
{
    const devpool_pool_stats *s = &view->stats;
    dp_json_number(json, "pool", subject->number);
    dp_json_text(json, "device", subject->device->name);
    dp_json_text(json, "uuid", dp_uuid_of(subject->device).text);
    dp_json_flag(json, "simulated", subject->device->runtime == &dp_sim_runtime);
    FIELD(json, s, live_bytes);
    FIELD(json, s, peak_live_bytes);
    FIELD(json, s, reserved_bytes);
    FIELD(json, s, peak_reserved_bytes);
    FIELD(json, s, limit_bytes);
    FIELD(json, s, free_bytes);
    FIELD(json, s, largest_free_bytes);
    FIELD(json, s, stranded_bytes);
    FIELD(json, s, pending_bytes);
    FIELD(json, s, live_blocks);
    FIELD(json, s, allocations);
    FIELD(json, s, hits);
    FIELD(json, s, failures);
    FIELD(json, s, driver_calls);
    FIELD(json, s, page_moves);
    FIELD(json, s, stream_waits);
    FIELD(json, s, host_waits);
    FIELD(json, s, asleep_bytes);
    FIELD(json, s, host_bytes);
    FIELD(json, s, host_copy_bytes);
    FIELD(json, s, overflow_bytes);
    FIELD(json, s, peak_overflow_bytes);
    dp_json_number(json, "context_bytes", dp_counter_read(subject->counter).context);
    describe_buckets(json, s);
    describe_tags(json, view);
    dp_json_open(json, "regions", '[');
    subject->visit_regions(subject, describe_region, json);
    dp_json_close(json, ']');
}

static void describe_transfers(dp_json *json, const dp_device *device)
{
    static const char *const keys[][2] = {[DP_UPLOAD] = {"uploads", "uploaded_bytes"},
                                          [DP_DOWNLOAD] = {"downloads", "downloaded_bytes"},
                                          [DP_PEER_COPY] = {"peer_copies", "peer_bytes"},
                                          [DP_SPILL] = {"spills", "spilled_bytes"}};
    for (dp_transfer_kind kind = 0; kind < DP_TRANSFER_KINDS; kind++) {
        dp_json_number(json, keys[kind][0], device->transfers[kind]);
        dp_json_number(json, keys[kind][1], device->transferred_bytes[kind]);
    }
}

void dp_describe_limits(dp_json *json)
{
    dp_json_open(json, "scopes", '[');
    for (const dp_counter *counter = dp_counters(); counter; counter = counter->next) {
        if (counter->member)
            continue;
        dp_counter now = dp_counter_read(counter);
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "scope", now.name);
        dp_json_text(json, "uuid", now.device ? dp_uuid_of(now.device).text : "");
        dp_json_number(json, "limit_bytes", now.limit);
        dp_json_text(json, "limit_source", now.origin);
        dp_json_number(json, "held_bytes", now.held);
        dp_json_number(json, "peak_held_bytes", now.peak);
        dp_json_number(json, "charged_bytes", now.charged);
        dp_json_number(json, "context_bytes", now.context);
        if (now.device)
            describe_transfers(json, now.device);
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
}

static void describe_members(dp_json *json, dp_holders holders)
{
    dp_json_open(json, "members", '[');
    for (size_t i = 0; i < DP_MOST_HOLDERS && holders.largest[i].bytes; i++) {
        dp_json_open(json, NULL, '{');
        dp_json_number(json, "pid", (uint64_t)holders.largest[i].pid);
        dp_json_text(json, "name", dp_process_name(holders.largest[i].pid).text);
        dp_json_number(json, "held_bytes", holders.largest[i].bytes);
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
}

void dp_describe_groups(dp_json *json, const dp_counter *refuser)
{
    dp_json_open(json, "groups", '[');
    for (const dp_counter *counter = dp_counters(); counter; counter = counter->next) {
        if (!counter->member)
            continue;
        dp_standing now = (counter == refuser ? dp_member_recall : dp_member_look)(counter->member);
        dp_json_open(json, NULL, '{');
        dp_json_text(json, "name", counter->group);
        dp_json_text(json, "scope", counter->name);
        dp_json_number(json, "limit_bytes", now.limit);
        dp_json_number(json, "own_bytes", now.held);
        dp_json_number(json, "others_bytes", now.others.bytes);
        dp_json_number(json, "other_members", now.others.members);
        dp_json_flag(json, "refused", counter == refuser);
        describe_members(json, dp_member_holders(counter->member));
        dp_json_close(json, '}');
    }
    dp_json_close(json, ']');
}
