/* Call stacks as a snapshot keeps them: offsets in files, which the command turns into names. */
#ifndef DP_OBSERVE_FRAMES_H
#define DP_OBSERVE_FRAMES_H

#include "observe/output.h"
#include "observe/site.h"

/* Writes the members "sites" and "modules". False without memory. */
bool dp_describe_sites(dp_json *json, const dp_site *const *sites, size_t count);

#endif
