#include "replay/search.h"
#include "ctx/runtime/sim/control.h"
#include <devpool/sleep.h>
#include <stdlib.h>

#define LASTING_PASSES 10
/* DEVPOOL_SIM_MEMORY's default, and its most. */
#define USUAL_GPU (80 * DP_GIB)
#define LARGEST_GPU "16T"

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
    /* Each attempt must go as a later `devpool replay --limit` will. */
    dp_sim_reseed();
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

void replay_find_lasting_limit(replay_options *options, size_t ceiling, replay_result *result)
{
    replay_find_limit(options, ceiling, result);
    if (result->status != DEVPOOL_OK)
        return;
    /* With several streams, where a block goes depends on timing, so no two passes are alike. */
    const trace *t = options->trace;
    size_t step = step_of(options), limit = options->limit_bytes;
    size_t spread = dp_min(dp_excess(limit, t->peak_live_bytes) / 2, t->peak_live_bytes / 500);
    size_t margin = t->stream_count - !t->uses_legacy_stream > 1 ? dp_round_up(spread, step) : 0;
    options->passes = LASTING_PASSES;
    for (;; margin = dp_max(2 * margin, step)) {
        bool is_last = margin >= ceiling - limit;
        if (try_limit(options, is_last ? ceiling : limit + margin, result) !=
                DEVPOOL_ERROR_OUT_OF_MEMORY ||
            is_last)
            return;
    }
}

size_t replay_find_overflow(const replay_options *options)
{
    replay_result result;
    if (devpool_overflow_set(SIZE_MAX, NULL) != DEVPOOL_OK)
        return 0;
    dp_sim_reseed();
    replay_run(options, &result);
    return result.status == DEVPOOL_OK ? result.stats.peak_overflow_bytes : 0;
}

/* A search and a replay under its answer must get the same card. */
void replay_size_simulated_gpus(const trace *t, const dp_size *limit)
{
    const char *chosen = getenv("DEVPOOL_SIM_MEMORY");
    size_t bytes = limit->bytes;
    bool is_outgrown = t->peak_live_bytes > (bytes ? USUAL_GPU / 2 : USUAL_GPU) ||
                       (bytes > USUAL_GPU && bytes != SIZE_MAX);
    if (is_outgrown && !(chosen && *chosen) && !(limit->percent > 0))
        setenv("DEVPOOL_SIM_MEMORY", LARGEST_GPU, 1);
}
