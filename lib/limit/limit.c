/* The public calls on limits. */
#include "limit/limit.h"

#include "core/error.h"
#include "core/lock.h"
#include "limit/context_charge.h"
#include "limit/member.h"
#include "limit/pressure.h"

static void (*start_hook)(void);

devpool_status dp_counter_take(dp_counter *counter, size_t bytes, const char *what,
                               dp_counter **refused_by)
{
    DP_SCOPED_SHORTAGE shortage = {.counter = counter, .bytes = bytes};
    dp_counter *refuser;
    dp_can_never_fit(counter, bytes, &refuser);
    for (bool tries = !refuser; tries; tries = dp_relieve_refusal(&shortage, refuser))
        if (dp_counter_charge(counter, bytes, bytes, &refuser) == bytes)
            return DEVPOOL_OK;
    *refused_by = refuser;
    char reason[DP_REASON_MAX];
    dp_counter_describe(refuser, reason, sizeof reason);
    return dp_fail(DEVPOOL_ERROR_OUT_OF_MEMORY, "%s%s cannot be charged to %s: refused by %s",
                   dp_size_format(bytes).text, what, counter->name, reason);
}

/* For a charge that is no pool's, which would log the refusal itself. */
static devpool_status take_or_log(dp_counter *counter, size_t bytes, const char *what)
{
    dp_counter *refuser;
    devpool_status status = dp_counter_take(counter, bytes, what, &refuser);
    if (status != DEVPOOL_OK)
        dp_counter_refused(counter, bytes, refuser);
    return status;
}

/* Of threads that start at once, one does this and the others go ahead. */
static devpool_status charge_context(dp_counter *counter)
{
    size_t bytes = 0;
    if (!dp_counter_is_gpu(counter) || !dp_counter_begin_context(counter))
        return DEVPOOL_OK;
    devpool_status status = dp_context_size(counter->device, &bytes);
    if (status == DEVPOOL_OK && bytes)
        status = take_or_log(counter, bytes, " for the context (DEVPOOL_CONTEXT_CHARGE)");
    dp_counter_end_context(counter, status == DEVPOOL_OK, bytes);
    return status;
}

void dp_counter_on_start(void (*hook)(void))
{
    start_hook = hook;
}

devpool_status dp_counter_join(const dp_counter *counter)
{
    for (const dp_counter *c = counter; c; c = c->parent)
        if (c->member)
            DP_TRY(dp_member_join(c->member));
    return DEVPOOL_OK;
}

devpool_status dp_counter_start(dp_counter *counter)
{
    DP_TRY(dp_counter_join(counter));
    dp_background_stop_at_exit(counter->device && counter->device->runtime);
    if (start_hook)
        start_hook();
    dp_swap_join(counter);
    return charge_context(counter);
}

devpool_status devpool_limit_get(const char *scope, devpool_limit_info *info)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    if (counter->member) {
        DP_TRY(dp_member_join(counter->member));
        dp_counter_refresh(counter);
    }
    dp_counter now = dp_counter_read(counter);
    devpool_limit_info ours = {.limit_bytes = now.limit,
                               .held_bytes = now.held,
                               .peak_held_bytes = now.peak,
                               .charged_bytes = now.charged,
                               .context_bytes = now.context};
    return dp_struct_write(info, &ours, sizeof ours, "devpool_limit_info");
}

devpool_status devpool_limit_set(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(dp_counter_of_scope(scope, &counter));
    if (counter->member) {
        DP_TRY(dp_member_join(counter->member));
        DP_TRY(dp_member_rule(counter->member, bytes));
    } else {
        dp_counter_set_limit(counter, bytes, "devpool_limit_set");
    }
    for (dp_effort effort = DP_EFFORT_READY; bytes && effort <= DP_EFFORT_ALL; effort++)
        dp_trim_caches(counter, NULL, dp_excess(dp_counter_read(counter).held, bytes), effort);
    dp_notify_caches(counter);
    return DEVPOOL_OK;
}

static devpool_status own_counter(const char *scope, dp_counter **counter)
{
    DP_TRY(dp_counter_of_scope(scope, counter));
    if ((*counter)->member)
        return dp_fail(DEVPOOL_ERROR_INVALID,
                       "a group's scope cannot be charged directly: charge %s itself, which counts "
                       "towards the group",
                       (*counter)->name);
    return DEVPOOL_OK;
}

devpool_status devpool_limit_charge(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(own_counter(scope, &counter));
    DP_TRY(dp_counter_start(counter));
    DP_TRY(take_or_log(counter, bytes, ""));
    dp_counter_note_outside(counter, bytes);
    return DEVPOOL_OK;
}

devpool_status devpool_limit_release(const char *scope, size_t bytes)
{
    dp_counter *counter;
    DP_TRY(own_counter(scope, &counter));
    return dp_counter_release_outside(counter, bytes);
}
