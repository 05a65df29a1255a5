/* A function of the stand-in's that devpool has never heard of. Like a kernel's launch, it has more
 * arguments than there are registers, and its work is done later: it writes them at `to`. */
#ifndef TESTS_PRELOAD_LAUNCH_H
#define TESTS_PRELOAD_LAUNCH_H

#include <cuda.h>

typedef struct launch_record {
    long words[14];
    double reals[2];
} launch_record;

typedef CUresult future_launch(CUdeviceptr to, float single, long a, long b, long c, long d, long e,
                               long f, long g, double twice, long h, long i, long j, long k, long l,
                               long m, long n);
future_launch cuFutureLaunch;

/* Calls `function`, or if that is NULL the one that this object is linked to. */
__attribute__((visibility("default"))) CUresult launch(future_launch *function, CUdeviceptr to,
                                                       const launch_record *record);

#endif
