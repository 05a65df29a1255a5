/* A pool's options, and how its policy rounds sizes. */
#include "pool/miss.h"

static devpool_status check_unit(const char *name, size_t value, size_t least, size_t most)
{
    if (!value || (dp_is_power2(value) && value >= least && value <= most))
        return DEVPOOL_OK;
    return dp_fail(DEVPOOL_ERROR_INVALID, "%s is %zu, which is not a power of two from %s to %s",
                   name, value, dp_size_format(least).text, dp_size_format(most).text);
}

static devpool_status check(const devpool_pool_options *o, const dp_device *device)
{
    if ((unsigned)o->policy > DEVPOOL_POLICY_UNPOOLED)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not a policy", (int)o->policy);
    if ((unsigned)o->backing > DEVPOOL_BACKING_SEGMENTS)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is not a backing", (int)o->backing);
    if ((unsigned)o->stream_waits > DEVPOOL_STREAM_WAITS_OFF)
        return dp_fail(DEVPOOL_ERROR_INVALID, "%d is no value of stream_waits",
                       (int)o->stream_waits);
    if (o->reserve_percent > 100)
        return dp_fail(DEVPOOL_ERROR_INVALID, "reserve_percent is %u", o->reserve_percent);
    DP_TRY(check_unit("page_size", o->page_size, device->context.page_size, DP_GIB));
    DP_TRY(check_unit("round_page", o->round_page, 32, 16 * DP_GIB));
    DP_TRY(check_unit("round_large", o->round_large, 32, 16 * DP_GIB));
    return check_unit("round_cutoff", o->round_cutoff, 32, 16 * DP_GIB);
}

static size_t or_size(size_t given, dp_option_id id)
{
    return given ? given : dp_option_get(id)->size.bytes;
}

/* A registered context follows the cpu's variables if it is host memory, else the GPU's. */
static void fill_defaults(devpool_pool_options *o, const devpool_pool *pool)
{
    dp_option_id kind = pool->device->kind == DP_DEVICE_PINNED ? DP_OPTION_PINNED
                        : pool->is_host                        ? DP_OPTION_CPU
                                                               : DP_OPTION_GPU;
    if (!o->policy)
        o->policy = DEVPOOL_POLICY_SPLIT + dp_option_get(kind + DP_POLICY)->number;
    if (!o->backing)
        o->backing = DEVPOOL_BACKING_PAGES + dp_option_get(DP_OPTION_GPU_BACKING)->number;
    if (!o->stream_waits)
        o->stream_waits = dp_option_get(DP_OPTION_STREAM_WAITS)->number ? DEVPOOL_STREAM_WAITS_ON
                                                                        : DEVPOOL_STREAM_WAITS_OFF;
    if (!o->reserve_percent)
        o->reserve_percent = (unsigned)dp_option_get(kind + DP_RESERVE)->number;
    o->page_size = or_size(o->page_size, DP_OPTION_GPU_PAGE_SIZE);
    o->round_page = or_size(o->round_page, kind + DP_ROUND_PAGE);
    o->round_large = or_size(o->round_large, kind + DP_ROUND_LARGE);
    o->round_cutoff = or_size(o->round_cutoff, kind + DP_ROUND_CUTOFF);
}

devpool_status dp_policy_configure(devpool_pool *pool, const devpool_pool_options *given)
{
    const devpool_context *context = &pool->device->context;
    devpool_pool_options *o = &pool->options;
    if (given)
        DP_TRY(dp_struct_read(o, sizeof *o, given, "devpool_pool_options"));
    DP_TRY(check(o, pool->device));
    pool->is_host = context->flags & DEVPOOL_CONTEXT_HOST;
    fill_defaults(o, pool);

    pool->alignment =
        dp_max(context->alignment, pool->role == DP_POOL_OWNED || pool->role == DP_POOL_OF_SHIM
                                       ? 0
                                       : pool->device->extras.alignment);
    pool->index.alignment_shift = dp_log2(pool->alignment);
    dp_pack_end(pool);
    if (o->policy != DEVPOOL_POLICY_SPLIT)
        pool->detour |= DP_DETOUR_POLICY;
    return DEVPOOL_OK;
}

size_t dp_policy_round(const devpool_pool *pool, size_t size)
{
    const devpool_pool_options *o = &pool->options;
    if (o->policy == DEVPOOL_POLICY_PAGE)
        return dp_round_up(size, size > o->round_large ? dp_max(o->round_large, o->round_page)
                                                       : o->round_page);
    if (o->policy != DEVPOOL_POLICY_POWER2)
        return size;
    size = dp_max(size, o->round_page);
    return size > o->round_cutoff ? dp_round_up(size, o->round_cutoff)
                                  : (size_t)1 << (dp_log2(size - 1) + 1);
}
