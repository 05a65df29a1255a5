/* Reading the event logs in DEVPOOL_DIR. Nothing read there is trusted. */
#ifndef TOOLS_SERVICE_EVENTS_H
#define TOOLS_SERVICE_EVENTS_H

#include "cli/json.h"
#include <devpool/status.h>

/* Adds to a report "events", oldest first, and "totals", one for each log that can be opened.
 * Errors: CONFIG. */
devpool_status events_read(json_t *report);

#endif
