/* The public calls that move live blocks, and the pressure steps for the room that they need. */
#include "ctx/runtime/gate.h"
#include "pool/parts.h"
#include <devpool/sleep.h>
#include <stdio.h>

#define PLACE(name) (1u << DP_PLACE_##name)
/* A call on several GPUs may be short on one after another. */
#define MOST_SHORTAGES (2 * DP_MAX_GPUS)

typedef struct sum {
    const dp_errand *errand;
    devpool_region_stats stats;
} sum;

static void add_pool(devpool_pool *pool, void *arg)
{
    sum *s = arg;
    if (!dp_errand_concerns(s->errand, pool))
        return;
    dp_pool_lock(pool);
    dp_region_count(pool, &s->stats);
    dp_pool_unlock(pool);
}

static devpool_region_stats stats_of(const dp_errand *errand)
{
    sum s = {.errand = errand};
    dp_pools_visit(add_pool, &s);
    return s.stats;
}

typedef struct name {
    char text[DEVPOOL_TAG_MAX + 48];
} name;

static name name_of(const dp_errand *errand)
{
    name n = {"the default pools"};
    if (errand->region)
        snprintf(n.text, sizeof n.text, "region \"%s\"", dp_tag_name(errand->region));
    else if (errand->pool)
        snprintf(n.text, sizeof n.text, "the %s pool", errand->pool->device->name);
    return n;
}

static devpool_status try_until_room(dp_errand *errand)
{
    DP_SCOPED_SHORTAGE shortage = {0};
    for (int shortages = 0;;) {
        devpool_status status = dp_errand_try(errand);
        dp_counter *too_tight;
        if (!errand->short_of || errand->is_stuck ||
            dp_can_never_fit(errand->short_of, errand->needed, &too_tight))
            return status;
        DP_KEEP_LAST_ERROR();
        if (shortage.counter != errand->short_of) {
            dp_shortage_end(&shortage);
            shortage = (dp_shortage){.counter = errand->short_of};
            shortages++;
        }
        shortage.bytes = errand->needed;
        if (shortages > MOST_SHORTAGES || !dp_relieve_refusal(&shortage, errand->refuser))
            return status;
    }
}

static void note_state(const dp_errand *errand)
{
    dp_place to = errand->route.to;
    dp_regions_set_state(errand->region, to == DP_PLACE_DEVICE   ? DP_REGION_AWAKE
                                         : to == DP_PLACE_ASLEEP ? DP_REGION_ASLEEP
                                                                 : DP_REGION_OFFLOADED);
}

static void warn_of_rest(const dp_errand *errand)
{
    size_t stayed = stats_of(errand).reserved_bytes;
    if (stayed)
        dp_log(DEVPOOL_LOG_WARNING,
               "%s of %s could not leave the GPU: segments, whole blocks, the memory of graphs "
               "outside regions, exported blocks and dual buffers stay",
               dp_size_format(stayed).text, name_of(errand).text);
}

static devpool_status run(dp_errand *errand, const char *verb)
{
    char room[96] = "";
    DP_INSIDE_GATE();
    errand->route.most = SIZE_MAX;
    errand->on_success = errand->pool ? NULL : note_state;
    devpool_status status = try_until_room(errand);
    if (status == DEVPOOL_OK && errand->route.to != DP_PLACE_DEVICE)
        warn_of_rest(errand);
    if (status == DEVPOOL_OK)
        return status;
    if (errand->short_of)
        snprintf(room, sizeof room, " for lack of %s on %s", dp_size_format(errand->needed).text,
                 dp_counter_is_gpu(errand->short_of) ? errand->short_of->name : "the host");
    dp_set_error("%s cannot %s%s: %s. %s", name_of(errand).text, verb, room, devpool_last_error(),
                 errand->is_stuck ? "No byte is lost, but some cannot be used until a wake succeeds"
                                  : "Nothing has moved");
    if (errand->short_of)
        dp_counter_refused(errand->short_of, errand->needed, errand->refuser);
    return status;
}

static devpool_status put_to_sleep(dp_errand errand, unsigned flags)
{
    if (flags & ~(DEVPOOL_SLEEP_DISCARD | DEVPOOL_SLEEP_UNCHANGED))
        return dp_fail(DEVPOOL_ERROR_INVALID, "%#x has unknown flags for a sleep", flags);
    if (flags & DEVPOOL_SLEEP_DISCARD && flags & DEVPOOL_SLEEP_UNCHANGED)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "a sleep cannot both discard the contents and keep them unchanged");
    errand.route =
        (dp_route){PLACE(DEVICE), DP_PLACE_ASLEEP, .discards = flags & DEVPOOL_SLEEP_DISCARD};
    errand.is_unchanged = flags & DEVPOOL_SLEEP_UNCHANGED;
    return run(&errand, "sleep");
}

static devpool_status offload(dp_errand errand)
{
    errand.route.from = PLACE(DEVICE) | PLACE(OVERFLOWED) | PLACE(ASLEEP);
    errand.route.to = DP_PLACE_OFFLOADED;
    return run(&errand, "be offloaded");
}

static devpool_status wake(dp_errand errand)
{
    errand.route.from = PLACE(OFFLOADED) | PLACE(OVERFLOWED) | PLACE(ASLEEP);
    errand.route.to = DP_PLACE_DEVICE;
    return run(&errand, "wake");
}

static void find_forked(devpool_pool *pool, void *arg)
{
    *(bool *)arg |= pool->role == DP_POOL_DEFAULT && pool->device->kind == DP_DEVICE_GPU &&
                    pool->detour & DP_DETOUR_FORKED;
}

static devpool_status of_region(const char *region, dp_errand *errand)
{
    bool is_forked = false;
    *errand = (dp_errand){0};
    dp_pools_visit(find_forked, &is_forked);
    return is_forked ? dp_fail_forked() : dp_region_find(region, &errand->region);
}

static devpool_status of_pool(const devpool_pool *pool, dp_errand *errand)
{
    DP_TRY(dp_pool_usable(pool));
    *errand = (dp_errand){.pool = pool};
    if (pool->device->kind != DP_DEVICE_GPU)
        return dp_fail(DEVPOOL_ERROR_UNSUPPORTED, "only a GPU's memory can move, and %s is none",
                       pool->device->name);
    return DEVPOOL_OK;
}

devpool_status devpool_sleep(const char *region, unsigned flags)
{
    dp_errand errand;
    DP_TRY(of_region(region, &errand));
    return put_to_sleep(errand, flags);
}

devpool_status devpool_offload(const char *region)
{
    dp_errand errand;
    DP_TRY(of_region(region, &errand));
    return offload(errand);
}

devpool_status devpool_wake(const char *region)
{
    dp_errand errand;
    DP_TRY(of_region(region, &errand));
    return wake(errand);
}

devpool_status devpool_pool_sleep(devpool_pool *pool, unsigned flags)
{
    dp_errand errand;
    DP_TRY(of_pool(pool, &errand));
    return put_to_sleep(errand, flags);
}

devpool_status devpool_pool_offload(devpool_pool *pool)
{
    dp_errand errand;
    DP_TRY(of_pool(pool, &errand));
    return offload(errand);
}

devpool_status devpool_pool_wake(devpool_pool *pool)
{
    dp_errand errand;
    DP_TRY(of_pool(pool, &errand));
    return wake(errand);
}

devpool_status devpool_region_get_stats(const char *region, devpool_region_stats *stats)
{
    dp_errand errand;
    DP_TRY(of_region(region, &errand));
    devpool_region_stats ours = stats_of(&errand);
    return dp_struct_write(stats, &ours, sizeof ours, "devpool_region_stats");
}
