/* The search for the tightest limit. */
#ifndef TOOLS_REPLAY_SEARCH_H
#define TOOLS_REPLAY_SEARCH_H

#include "replay/replay.h"

/* Searches for the tightest limit under which the replay finishes, up to `ceiling`. Sets the limit
 * in `options`, and gives the run under it; if there is none, the run that failed. */
void replay_find_limit(replay_options *options, size_t ceiling, replay_result *result);

/* The same, for a job that repeats its trace: raises that limit until many passes finish. */
void replay_find_lasting_limit(replay_options *options, size_t ceiling, replay_result *result);

/* How much overflow lets a replay that ran out finish, or 0 if none does. It replays once more, and
 * leaves overflow unbounded. */
size_t replay_find_overflow(const replay_options *options);

/* Before the library first reads its options: makes the simulated cards large enough for the trace
 * and the limit, unless the user has sized them. A limit of SIZE_MAX bytes is yet to be found.
 */
void replay_size_simulated_gpus(const trace *t, const dp_size *limit);

#endif
