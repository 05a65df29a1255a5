/* The search for the tightest limit. */
#include "replay/replay.h"

/* Limits between two multiples of the device's page size all give the same run. */
static size_t step_of(const replay_options *options)
{
    if (options->device->context.page_size)
        return options->device->context.page_size;
    return (size_t)1 << dp_log2(dp_max(options->trace->peak_live_bytes / 2048, 4 * DP_KIB));
}

static devpool_status try_limit(replay_options *options, size_t limit, replay_result *result)
{
    options->sets_limit = true;
    options->limit_bytes = limit;
    replay_run(options, result);
    return result->status;
}

void replay_find_limit(replay_options *options, size_t ceiling, replay_result *result)
{
    size_t step = step_of(options);
    size_t peak = options->trace->peak_live_bytes;

    /* The answer is usually just above the peak, so climb from there in growing strides. */
    size_t fails = dp_round_down(dp_excess(peak, 1), step);
    size_t fits;
    for (size_t stride = dp_round_up(peak / 256 + 1, step);; stride *= 2) {
        fits = stride < dp_excess(ceiling, fails) ? fails + stride : ceiling;
        if (try_limit(options, fits, result) == DEVPOOL_OK)
            break;
        if (result->status != DEVPOOL_ERROR_OUT_OF_MEMORY || fits == ceiling)
            return;
        fails = fits;
    }

    while (dp_excess(fits, fails) > step) {
        size_t middle = fails + dp_round_up((fits - fails) / 2, step);
        replay_result attempt;
        if (try_limit(options, middle, &attempt) == DEVPOOL_ERROR_OUT_OF_MEMORY) {
            fails = middle;
            continue;
        }
        *result = attempt;
        if (attempt.status != DEVPOOL_OK)
            return;
        fits = middle;
    }
    options->limit_bytes = fits;
}
