#include "launch.h"

#define ARGUMENTS                                                                                  \
    to, (float)record->reals[0], w[0], w[1], w[2], w[3], w[4], w[5], w[6], record->reals[1], w[7], \
        w[8], w[9], w[10], w[11], w[12], w[13]

CUresult launch(future_launch *function, CUdeviceptr to, const launch_record *record)
{
    const long *w = record->words;
    return function ? function(ARGUMENTS) : cuFutureLaunch(ARGUMENTS);
}
