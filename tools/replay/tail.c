#include "replay/tail.h"
#include "core/lock.h"
#include <stdlib.h>

#define CLOCK_RUNS 101
#define CLOCK_READINGS 32 /* in a run, since one may be shorter than a step of the clock */

static int by_value(const void *a, const void *b)
{
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

double call_quantile(uint32_t *ns, size_t count, double share)
{
    qsort(ns, count, sizeof *ns, by_value);
    return ns[(size_t)((double)count * share)];
}

static double clock_cost(void)
{
    uint32_t runs[CLOCK_RUNS] = {0};
    for (int i = 0; i < CLOCK_RUNS * CLOCK_READINGS; i++) {
        uint64_t start = dp_now_ns();
        runs[i / CLOCK_READINGS] += (uint32_t)(dp_now_ns() - start);
    }
    return call_quantile(runs, CLOCK_RUNS, 0.5) / CLOCK_READINGS;
}

call_tail call_tail_of(uint32_t *ns, size_t count)
{
    double cost = clock_cost();
    double slow = call_quantile(ns, count, 0.999);
    return (call_tail){.p999_ns = slow > cost ? slow - cost : 0, .clock_ns = cost};
}
