/* The JSON that published statistics and snapshots share. */
#ifndef DP_OBSERVE_DESCRIBE_H
#define DP_OBSERVE_DESCRIBE_H

#include "observe/output.h"
#include "observe/subject.h"

/* Each writes members of an object that is open. */
void dp_describe_process(dp_json *json);
/* Has `more` add to that. */
void dp_describe_process_with(void (*more)(dp_json *json));
void dp_describe_pool(dp_json *json, const dp_subject *subject, const dp_view *view);
/* "scopes": each scope's figures, and each device's copies. */
void dp_describe_limits(dp_json *json);
/* "groups": what the other members hold. `refuser` may be NULL. */
void dp_describe_groups(dp_json *json, const dp_counter *refuser);

#endif
