/* The data behind the report's page. Its size is bounded, however large the input is.
 *
 * A model has "title", "notes" and "sections". The page draws whichever of these a section has:
 *   "title", "facts"  pairs of a label and a text
 *   "chart"           "points" of [live, reserved, limit], each "step" "unit"s wide, and a "mark";
 *                     perhaps a "refusal" at a "point", of "requested_bytes" above "live_bytes",
 *                     and a "group" with its "limit_bytes" and "others_bytes"
 *   "holders"         "title", and "parts" of a group's limit, each with "name" and "bytes"
 *   "map"             "title", and "pieces" of [address, size, owner, ranges, live, gap before,
 *                     asleep, on the host]
 *   "regions"         each with "name", "state", "live_bytes", "reserved_bytes", "asleep_bytes" and
 *                     "host_bytes"
 *   "owners"          each with "name", "stack", "live_bytes", "live_blocks", "asleep_bytes" and
 *                     "host_bytes"
 *   "plan"            "boxes" of [id, lifetime, from, to, offset, size], where time goes from 0 at
 *                     "start" to 1 at "end"; a "grid" for the "others"; "height", "lower_bound"
 *                     and "capacity" */
#ifndef TOOLS_REPORT_MODEL_H
#define TOOLS_REPORT_MODEL_H

#include "cli/json.h"
#include "core/error.h"
#include "core/size.h"

#define MODEL_MAX_POINTS 1200

/* In a map, in place of an owner's rank. */
enum {
    MODEL_FREE = -1,
    MODEL_PENDING = -2
};

typedef struct model_range {
    uint64_t address, size;
    json_t *owner; /* of a live block */
    int kind;      /* otherwise MODEL_FREE or MODEL_PENDING */
    bool is_asleep, is_on_host;
} model_range;

json_t *model_new(const char *path);
void model_note(json_t *model, const char *format, ...) DP_PRINTF(2);
json_t *model_section(json_t *model, const char *title);
void model_fact(json_t *section, const char *label, const char *format, ...) DP_PRINTF(3);
void model_size_fact(json_t *section, const char *label, uint64_t bytes);

/* Takes over `points`. */
void model_chart(json_t *section, json_t *points, double step, const char *unit, size_t mark,
                 const char *mark_label);

/* Adds the map and the list of owners. `ranked` holds the ranges' owners, largest first, each with
 * "tag", "stack", "live_bytes" and "live_blocks". Sorts `ranges`. */
void model_map(json_t *section, const char *title, model_range *ranges, size_t count,
               json_t *ranked);

struct snapshot;
void model_of_snapshot(json_t *model, const struct snapshot *s);
/* `limit` is NULL to keep the one from the environment. */
devpool_status model_of_trace(json_t *model, const char *path, const dp_size *limit);

#endif
