/* Finding the processes and groups in DEVPOOL_DIR. Nothing read there is trusted. */
#ifndef TOOLS_SERVICE_CENSUS_H
#define TOOLS_SERVICE_CENSUS_H

#include "cli/json.h"
#include "core/shared_file.h"

/* The living processes whose files can be opened, by rising pid. Each has "file", "id", "pid",
 * "owner", "uid" and "user". `target` is a pid or an id, or NULL for all. Removes the files of the
 * dead. Errors: CONFIG, SYSTEM, INVALID (there is no such process). */
devpool_status census_processes(const char *target, json_t **processes);

/* One entry for each scope of each group, with "file", "owner", "name", "scope" and its figures. */
devpool_status census_groups(json_t **groups);
void census_measure_group(json_t *group, const dp_shared_file *file);

bool census_is_member(const json_t *process, const char *group);

/* What a process has last published, or NULL. */
json_t *census_read(const dp_shared_file *file);

/* The object that `devpool stats --json` prints. Gives the processes a moment to publish afresh. */
devpool_status census_take(const char *target, json_t **report);

/* Only its "processes", and each keeps its "file". */
devpool_status census_take_with_files(json_t **report);

#endif
