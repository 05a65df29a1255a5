/* The public calls on limits. */
#include "core/error.h"
#include "limit/reclaim.h"

devpool_status devpool_limit_get(const char *scope, devpool_limit_info *info)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    dp_counter now = dp_counter_read(counter);
    devpool_limit_info ours = {.limit_bytes = now.limit,
                               .held_bytes = now.held,
                               .peak_held_bytes = now.peak,
                               .charged_bytes = now.charged};
    return dp_struct_write(info, &ours, sizeof ours, "devpool_limit_info");
}

devpool_status devpool_limit_set(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    dp_counter_set_limit(counter, bytes);
    for (dp_effort effort = DP_EFFORT_READY; bytes && effort <= DP_EFFORT_ALL; effort++)
        dp_trim_caches(counter, NULL, dp_excess(dp_counter_read(counter).held, bytes), effort);
    dp_notify_caches(counter);
    return DEVPOOL_OK;
}

devpool_status devpool_limit_charge(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    dp_room room = dp_counter_room(counter);
    dp_counter *refuser = room.tightest;
    bool could_fit = !room.limit || bytes <= room.limit;

    dp_effort effort = DP_EFFORT_READY;
    for (unsigned round = 0; could_fit && round < DP_RECLAIM_ROUNDS; round++) {
        if (dp_counter_charge(counter, bytes, bytes, &refuser) == bytes) {
            dp_counter_note_outside(counter, bytes);
            return DEVPOOL_OK;
        }
        room = dp_counter_room(refuser);
        size_t missing = dp_excess(bytes, room.room) + room.excess;
        if (effort <= DP_EFFORT_ALL)
            dp_trim_caches(refuser, NULL, missing, effort++);
        else if (dp_call_reclaimers(refuser, missing))
            effort = DP_EFFORT_READY;
        else
            break;
    }
    char reason[192];
    dp_counter_describe(refuser, reason, sizeof reason);
    return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%s cannot be charged to %s: refused by %s",
                   dp_size_format(bytes).text, counter->name, reason);
}

devpool_status devpool_limit_release(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    return dp_counter_release_outside(counter, bytes);
}
