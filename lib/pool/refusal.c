/* The message of an allocation that has failed for lack of memory. */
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

devpool_status dp_pool_refuse(devpool_pool *pool, size_t asked, devpool_stream stream,
                              const dp_counter *refuser)
{
    char reason[DP_REASON_MAX], holdings[320];
    devpool_pool_stats s;
    if (refuser)
        dp_counter_describe(refuser, reason, sizeof reason);
    else
        blame_device(pool, asked, reason, sizeof reason);
    dp_pool_lock(pool);
    dp_pool_count(pool, true, &s);
    pool->counts.failures++;
    if (pool->subject.trace)
        dp_trace_add(pool->subject.trace, DP_ACTION_FAILURE, 0, asked, stream);
    dp_pool_unlock(pool);
    dp_trace_relieve(pool->subject.trace);

    describe_holdings(pool, &s, holdings, sizeof holdings);
    dp_set_error("%s is out of memory: asked for %s (%zu bytes), refused by %s. The pool holds %s",
                 pool->device->name, dp_size_format(asked).text, asked, reason, holdings);
    dp_subject_refused(&pool->subject, asked, refuser);
    return DEVPOOL_ERROR_OUT_OF_MEMORY;
}
