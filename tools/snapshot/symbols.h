/* Turning a snapshot's offsets into functions, files and lines. */
#ifndef TOOLS_SNAPSHOT_SYMBOLS_H
#define TOOLS_SNAPSHOT_SYMBOLS_H

#include "cli/json.h"

/* Gives each site a "stack": an array of strings, innermost first, such as "load (model.c:12)".
 * A file that is missing or has been rebuilt gets a warning, and its frames keep the names that the
 * process knew. */
void symbols_name_sites(json_t *snapshot);

#endif
