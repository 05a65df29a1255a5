/* As much of CUDA's runtime as the redirect header calls, over the simulated cards. */
#ifndef TESTS_REDIRECT_CUDART_STAND_IN_H
#define TESTS_REDIRECT_CUDART_STAND_IN_H

#include <stdbool.h>

/* Whether a call has given this thread a current context. */
extern _Thread_local bool stand_in_has_context;

/* Stands for a kernel's fault: from now on cudaFree returns this error. */
extern int stand_in_sticky_error;

#endif
