/* Naming the process that a waiting member of --swap waits for. */
#ifndef TOOLS_VIEW_BLOCKERS_H
#define TOOLS_VIEW_BLOCKERS_H

#include "cli/json.h"
#include <stdbool.h>

bool blockers_are_wanted(const json_t *report);

/* Gives each "swap" in `report` a "blocker": null, or its "pid" and "name". `machine` is a view of
 * all processes, and may be `report`. */
void blockers_name(json_t *report, const json_t *machine);

#endif
