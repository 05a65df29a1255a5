#include "view/view.h"
#include "core/text.h"
#include "service/census.h"
#include "view/gpus.h"
#include "view/proc.h"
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

devpool_status view_take(const char *target, json_t **report)
{
    DP_TRY(census_take(target, report));
    gpus_add(*report);
    if (target)
        json_array_clear(json_object_get(*report, "other_processes"));
    EACH_AT (process, *report, "processes")
        proc_describe("/proc", process);
    EACH_AT (process, *report, "other_processes")
        proc_describe("/proc", process);
    return DEVPOOL_OK;
}
