/* A plan's report. */
#ifndef TOOLS_REPORT_OF_PLAN_H
#define TOOLS_REPORT_OF_PLAN_H

#include "plan/file.h"
#include "report/model.h"

/* Draws the file's offsets. `capacity` may be 0. */
void model_plan(json_t *model, const plan_file *file, size_t lower_bound, size_t capacity,
                const char *outcome);

/* Draws the plan in MiniMalloc's CSV, or the heuristic's if it has no offsets. */
devpool_status model_of_plan(json_t *model, const char *path, size_t capacity);

#endif
