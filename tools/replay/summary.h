/* A replay's figures, for scripts and for people. */
#ifndef TOOLS_REPLAY_SUMMARY_H
#define TOOLS_REPLAY_SUMMARY_H

#include "cli/json.h"
#include "replay/replay.h"

json_t *replay_json(const char *path, const replay_options *options, const replay_result *result);

void replay_put_tail(json_t *report, call_tail tail);

/* For a replay that finished. */
void replay_print(const char *path, const replay_options *options, const replay_result *result);

/* One line of that summary: a size, and its ratio to the peak of live bytes. */
void replay_print_size(const char *label, size_t bytes, const trace *t);

/* Reads a trace, with progress, and warns of the rows that cannot be replayed. */
devpool_status replay_load(const char *path, trace *loaded);

#endif
