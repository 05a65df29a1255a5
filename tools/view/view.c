#include "view/view.h"
#include "core/text.h"
#include "io/number.h"
#include "service/census.h"
#include "view/blockers.h"
#include "view/gpus.h"
#include "view/proc.h"
#include <string.h>
#include <strings.h>

bool view_read_flags(const arguments *args, selection *s)
{
    for (int i = 0; i < FILTER_COUNT; i++) {
        const char *text = args->flags[i];
        if (text && (!dp_text_trim(text, s->only[i], sizeof s->only[i]) || !*s->only[i])) {
            command_complain(args->command, "--%s '%s' names nothing", args->command->flags[i].name,
                             text);
            return false;
        }
    }
    if (strpbrk(s->only[ONLY_DEVICE], ", ")) {
        command_complain(args->command,
                         "--device takes one GPU's number or UUID, cpu, pinned or sim:N, not '%s'",
                         args->flags[ONLY_DEVICE]);
        return false;
    }
    s->reversed = args->flags[VIEW_REVERSE];
    if (!args->flags[VIEW_SORT])
        return true;
    for (s->sort = 0; s->sort < SORT_KEY_COUNT; s->sort++)
        if (strcasecmp(args->flags[VIEW_SORT], sort_key_names[s->sort]) == 0)
            return true;
    command_complain(args->command,
                     "--sort takes memory, user, group, device, age or pid, not '%s'",
                     args->flags[VIEW_SORT]);
    return false;
}

/* Gives how many are left. */
static size_t keep_other(json_t *report, const char *target)
{
    json_t *others = json_object_get(report, "other_processes");
    uint64_t pid;
    bool is_pid = parse_decimal(target, strlen(target), &pid);
    for (size_t i = json_array_size(others); i--;)
        if (!is_pid || count_at(json_array_get(others, i), "pid") != pid)
            json_array_remove(others, i);
    return json_array_size(others);
}

static devpool_status look(const char *target, json_t **report)
{
    devpool_status status = census_take(target, report);
    if (status == DEVPOOL_ERROR_INVALID && target) {
        *report = json_report();
        json_put(*report, "processes", json_array());
        json_put(*report, "groups", json_array());
        json_put(*report, "filtered", json_true());
    } else {
        DP_TRY(status);
    }
    gpus_add(*report);
    if (target && !keep_other(*report, target) && status != DEVPOOL_OK) {
        json_decref(*report);
        return status;
    }
    EACH_AT (process, *report, "processes")
        proc_describe("/proc", process);
    EACH_AT (process, *report, "other_processes")
        proc_describe("/proc", process);
    return DEVPOOL_OK;
}

devpool_status view_take(const char *target, json_t **report)
{
    json_t *machine;
    DP_TRY(look(target, report));
    if (!target || !blockers_are_wanted(*report) || look(NULL, &machine) != DEVPOOL_OK)
        machine = json_incref(*report);
    blockers_name(*report, machine);
    json_decref(machine);
    return DEVPOOL_OK;
}
