/* Call stacks as a snapshot keeps them: offsets in files, which the command turns into names. */
#ifndef DP_OBSERVE_FRAMES_H
#define DP_OBSERVE_FRAMES_H

#include "observe/output.h"
#include "observe/site.h"

/* Writes the members "sites" and "modules". False without memory. */
bool dp_describe_sites(dp_json *json, const dp_site *const *sites, size_t count);

/* For the end of a message: its tag and as many frames as fit, or "". `site` may be NULL. */
void dp_site_describe(const dp_site *site, char *text, size_t capacity);

/* The two innermost frames of a native stack that are not an allocator's or a runtime's. */
void dp_site_name_callers(const dp_site *site, char *text, size_t capacity);

#endif
