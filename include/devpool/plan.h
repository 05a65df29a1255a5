/* The static planner: offsets in one block for buffers whose lifetimes are known ahead of time.
 *
 * These calls need no device and keep no state, so any thread may make them at any time. They work
 * on the calling thread alone, and keep none of the caller's pointers. */
#ifndef DEVPOOL_PLAN_H
#define DEVPOOL_PLAN_H

#include <devpool/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The most buffers in one problem, and the most that their sizes and alignments may add up to. */
#define DEVPOOL_PLAN_MAX_BUFFERS ((size_t)1 << 24)
#define DEVPOOL_PLAN_MAX_BYTES ((size_t)1 << 62)

/* An element of arrays, so it will never grow. A buffer with no bytes or an empty lifetime is in
 * nobody's way: it gets offset 0 and adds nothing to the height. */
typedef struct devpool_plan_buffer {
    int64_t lower, upper; /* alive from `lower` up to but not including `upper` */
    size_t size;
    size_t alignment; /* the offset is a multiple of it; any number, and 0 is 1 */
} devpool_plan_buffer;

/* All zero but struct_size asks for the heuristic's plan. */
typedef struct devpool_plan_options {
    size_t struct_size;     /* set by the caller */
    size_t capacity;        /* any plan this high or lower will do; 0 asks for the lowest */
    uint64_t time_limit_ms; /* for the exact search; 0 leaves it out, UINT64_MAX never stops it */
} devpool_plan_options;

typedef enum devpool_plan_outcome {
    DEVPOOL_PLAN_OPTIMAL = 1,    /* no plan is lower, and it is within the capacity, if any */
    DEVPOOL_PLAN_FITS = 2,       /* within the capacity; a lower plan may exist */
    DEVPOOL_PLAN_IMPOSSIBLE = 3, /* no plan is within the capacity */
    DEVPOOL_PLAN_TIMED_OUT = 4   /* not known to be the lowest, or over the capacity, if any */
} devpool_plan_outcome;

typedef struct devpool_plan_result {
    size_t struct_size;      /* set by the caller */
    size_t height;           /* where the highest buffer ends: the size of the block */
    size_t lower_bound;      /* no plan is lower; at least the most bytes alive at once */
    size_t heuristic_height; /* before the exact search */
    uint64_t search_steps;
    devpool_plan_outcome outcome;
} devpool_plan_result;

/* Writes `count` offsets such that buffers alive together share no byte. The plan is valid whatever
 * the outcome: one that misses the capacity is the lowest found. The heuristic always runs to its
 * end, and the same problem gives the same plan unless time runs out. A search that would need
 * more than 256 MiB for one of its arrays ends as if time had. `options` may be NULL.
 * Errors: INVALID (a reversed lifetime, or a limit above is passed), OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_plan_solve(const devpool_plan_buffer *buffers, size_t count,
                                              const devpool_plan_options *options, size_t *offsets,
                                              devpool_plan_result *result);

typedef enum devpool_plan_fault {
    DEVPOOL_PLAN_VALID = 0,
    DEVPOOL_PLAN_OVERLAP = 1,    /* `buffer` and `other` are alive together and share a byte */
    DEVPOOL_PLAN_MISALIGNED = 2, /* `buffer` is */
    DEVPOOL_PLAN_TOO_HIGH = 3    /* `buffer` ends past the capacity, or past SIZE_MAX */
} devpool_plan_fault;

typedef struct devpool_plan_verdict {
    size_t struct_size;   /* set by the caller */
    size_t height;        /* of a valid plan */
    size_t buffer, other; /* indexes of those at fault */
    devpool_plan_fault fault;
} devpool_plan_verdict;

/* Checks anyone's plan, with none of the planner's code. Capacity 0 is no limit. With a `verdict`,
 * a wrong plan is OK and its first fault is written there. With NULL, it is INVALID and the last
 * error names the fault. Errors: INVALID (a reversed lifetime, too many buffers), OUT_OF_MEMORY. */
DEVPOOL_API devpool_status devpool_plan_check(const devpool_plan_buffer *buffers, size_t count,
                                              const size_t *offsets, size_t capacity,
                                              devpool_plan_verdict *verdict);

#ifdef __cplusplus
}
#endif
#endif
