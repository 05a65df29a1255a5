/* Threads that each replay a trace over and over, on a stream of their own and one shared pool. */
#ifndef BENCH_THREADS_H
#define BENCH_THREADS_H

#include "replay/summary.h"

#define MAX_THREADS 256

/* The trace has one stream and frees all its blocks. The report's ns_per_call is the elapsed time
 * over the calls of all threads. A failure leaves the pool behind, so the process should end. */
devpool_status replay_on_threads(const replay_options *options, size_t count, json_t **report);

#endif
