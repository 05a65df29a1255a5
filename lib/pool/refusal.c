/* The message of an allocation that has failed for lack of memory. */
#include "ctx/runtime/capture.h"
#include "observe/trace.h"
#include "pool/parts.h"
#include <stdio.h>

static void blame_device(devpool_pool *pool, size_t asked, char *reason, size_t capacity)
{
    dp_size_text total = dp_size_format(pool->backing.device_bytes);
    size_t free_bytes, total_bytes, others = 0;
    char share[96] = "";
    bool is_gpu = pool->device->kind == DP_DEVICE_GPU;
    if (asked > (is_gpu ? pool->backing.device_bytes : DP_SIZE_LIMIT)) {
        snprintf(reason, capacity, "the device, which has %s in all", total.text);
        return;
    }
    if (is_gpu && DP_CALL(pool->device, memory_info, &free_bytes, &total_bytes) == DEVPOOL_OK)
        others = dp_excess(total_bytes, free_bytes + dp_counter_read(pool->backing.counter).held);
    if (others)
        snprintf(share, sizeof share, ", %s of it held by other processes or outside devpool",
                 dp_size_format(others).text);
    snprintf(reason, capacity, "the device (%s in all%s), not by a limit", total.text, share);
}

/* Leaves out the parts that are zero. */
static void describe_holdings(const devpool_pool *pool, const devpool_pool_stats *s, char *text,
                              size_t capacity)
{
    char live[64] = "", stranded[64] = "", cached[160] = "", pending[72] = "", parts[296];
    if (s->live_blocks)
        snprintf(live, sizeof live, ", %s live in %zu block%s", dp_size_format(s->live_bytes).text,
                 (size_t)s->live_blocks, s->live_blocks == 1 ? "" : "s");
    if (s->stranded_bytes)
        snprintf(stranded, sizeof stranded, "%s of it stranded in partly used %s, ",
                 dp_size_format(s->stranded_bytes).text, pool->backing.kind->name);
    if (s->free_bytes)
        snprintf(cached, sizeof cached, ", %s cached (%sthe largest range %s)",
                 dp_size_format(s->free_bytes).text, stranded,
                 dp_size_format(s->largest_free_bytes).text);
    if (s->pending_bytes)
        snprintf(pending, sizeof pending, ", %s waiting for streams or kept for graphs",
                 dp_size_format(s->pending_bytes).text);
    if (snprintf(parts, sizeof parts, "%s%s%s", live, cached, pending))
        parts[0] = ':';
    snprintf(text, capacity, "%s%s",
             s->reserved_bytes ? dp_size_format(s->reserved_bytes).text : "nothing", parts);
}

/* Adds to the last error. */
static void describe_away(const devpool_pool *pool, const devpool_pool_stats *s, size_t asked)
{
    if (s->asleep_bytes || s->host_bytes)
        dp_set_error("%s. Off the GPU it has %s asleep and %s on the host", devpool_last_error(),
                     dp_size_format(s->asleep_bytes).text, dp_size_format(s->host_bytes).text);
    if (*dp_swap_hindrance)
        dp_set_error("%s. --swap cannot make room: %s", devpool_last_error(), dp_swap_hindrance);
    *dp_swap_hindrance = '\0';
    if (!dp_overflow_limit() || pool->device->kind != DP_DEVICE_GPU)
        return;
    const char *why = pool->backing.kind != &dp_pages ? "needs a pool of pages"
                      : dp_captures_announced         ? "is not for graph captures"
                      : dp_overflow_held() + asked > dp_overflow_limit()
                          ? "has too little left"
                          : "was refused by the host or its limits, or does not apply here";
    dp_set_error("%s. Overflow, with %s of %s used, %s", devpool_last_error(),
                 dp_size_format(dp_overflow_held()).text, dp_size_format(dp_overflow_limit()).text,
                 why);
}

devpool_status dp_pool_refuse(devpool_pool *pool, size_t asked, devpool_stream stream,
                              const dp_counter *refuser)
{
    char reason[DP_REASON_MAX], holdings[320];
    devpool_pool_stats s;
    if (refuser)
        dp_counter_describe(refuser, reason, sizeof reason);
    else if (pool->backing.home != DP_PLACE_DEVICE)
        snprintf(reason, sizeof reason, "the host, where its blocks are offloaded to");
    else
        blame_device(pool, asked, reason, sizeof reason);
    dp_pool_count(pool, true, &s);
    dp_pool_lock(pool);
    pool->counts.failures++;
    if (pool->subject.trace)
        dp_trace_add(pool->subject.trace, DP_ACTION_FAILURE, 0, asked, stream);
    dp_pool_unlock(pool);
    dp_trace_relieve(pool->subject.trace);

    describe_holdings(pool, &s, holdings, sizeof holdings);
    dp_set_error("%s is out of memory: asked for %s (%zu bytes), refused by %s. The pool holds %s",
                 pool->device->name, dp_size_format(asked).text, asked, reason, holdings);
    describe_away(pool, &s, asked);
    dp_subject_refused(&pool->subject, asked, refuser);
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}
