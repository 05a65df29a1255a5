/* Part of <devpool/cuda_redirect.h>. With -include, that header reads CUDA's and the C library's
 * headers before the source's first line, too early for a macro that the source defines there.
 * DEVPOOL_CHECKED stands before CUDA's calls. It expands to nothing, or to a compile error if such
 * a macro has been defined since. */
#ifndef DEVPOOL_CUDA_REDIRECT_CHECKS_H
#define DEVPOOL_CUDA_REDIRECT_CHECKS_H

/* An undefined macro expands to its own name. Pasted to DEVPOOL_UNSET_, that is one of the macros
 * below, whose comma puts DEVPOOL_IN_TIME in second place. Any value leaves DEVPOOL_TOO_LATE there.
 */
#define DEVPOOL_SECOND_(first, second, ...) second
#define DEVPOOL_SECOND(...) DEVPOOL_SECOND_(__VA_ARGS__)
#define DEVPOOL_VERDICT(value) DEVPOOL_SECOND(DEVPOOL_UNSET_##value, DEVPOOL_TOO_LATE, ~)
#define DEVPOOL_UNSET ~, DEVPOOL_IN_TIME
#define DEVPOOL_APPLY(verdict, message) verdict(message)
#define DEVPOOL_CHECK(macro, message) DEVPOOL_APPLY(DEVPOOL_VERDICT(macro), message)
#define DEVPOOL_IN_TIME(message)
#define DEVPOOL_TOO_LATE(message) DEVPOOL_PRAGMA(GCC error message)
#define DEVPOOL_PRAGMA(text) _Pragma(#text)

/* clang-format off */

/* In a .cu file nvcc itself reads those headers first, so the redirect changes nothing. */
#if defined(__CUDACC__) || defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
#define DEVPOOL_CHECKED_STREAM
#else
#define DEVPOOL_UNSET_CUDA_API_PER_THREAD_DEFAULT_STREAM DEVPOOL_UNSET
#define DEVPOOL_CHECKED_STREAM DEVPOOL_CHECK(CUDA_API_PER_THREAD_DEFAULT_STREAM, \
    "CUDA_API_PER_THREAD_DEFAULT_STREAM is defined after devpool/cuda_redirect.h, too late to take effect. Compile with -DCUDA_API_PER_THREAD_DEFAULT_STREAM= (followed by its value, if any), or include the header after the #define.")
/* A file that never allocates depends on the macro as well. */
#define cudaMemcpy DEVPOOL_CHECKED cudaMemcpy
#define cudaMemcpyAsync DEVPOOL_CHECKED cudaMemcpyAsync
#define cudaMemset DEVPOOL_CHECKED cudaMemset
#define cudaMemsetAsync DEVPOOL_CHECKED cudaMemsetAsync
#define cudaLaunchKernel DEVPOOL_CHECKED cudaLaunchKernel
#define cudaGraphLaunch DEVPOOL_CHECKED cudaGraphLaunch
#define cudaEventRecord DEVPOOL_CHECKED cudaEventRecord
#define cudaStreamWaitEvent DEVPOOL_CHECKED cudaStreamWaitEvent
#define cudaStreamSynchronize DEVPOOL_CHECKED cudaStreamSynchronize
#endif

/* _GNU_SOURCE, which C++ compilers always define, gives all that the others would. */
#ifdef _GNU_SOURCE
#define DEVPOOL_CHECKED_GNU
#else
#define DEVPOOL_UNSET__GNU_SOURCE DEVPOOL_UNSET
#define DEVPOOL_CHECKED_GNU DEVPOOL_CHECK(_GNU_SOURCE, \
    "_GNU_SOURCE is defined after devpool/cuda_redirect.h, too late to take effect. Compile with -D_GNU_SOURCE= (followed by its value, if any), or include the header after the #define.")
#endif

#if defined(_GNU_SOURCE) || defined(_XOPEN_SOURCE)
#define DEVPOOL_CHECKED_XOPEN
#else
#define DEVPOOL_UNSET__XOPEN_SOURCE DEVPOOL_UNSET
#define DEVPOOL_CHECKED_XOPEN DEVPOOL_CHECK(_XOPEN_SOURCE, \
    "_XOPEN_SOURCE is defined after devpool/cuda_redirect.h, too late to take effect. Compile with -D_XOPEN_SOURCE= (followed by its value, if any), or include the header after the #define.")
#endif

#if defined(_GNU_SOURCE) || defined(_POSIX_C_SOURCE)
#define DEVPOOL_CHECKED_POSIX
#else
#define DEVPOOL_UNSET__POSIX_C_SOURCE DEVPOOL_UNSET
#define DEVPOOL_CHECKED_POSIX DEVPOOL_CHECK(_POSIX_C_SOURCE, \
    "_POSIX_C_SOURCE is defined after devpool/cuda_redirect.h, too late to take effect. Compile with -D_POSIX_C_SOURCE= (followed by its value, if any), or include the header after the #define.")
#endif

#if defined(_GNU_SOURCE) || defined(_DEFAULT_SOURCE)
#define DEVPOOL_CHECKED_DEFAULT
#else
#define DEVPOOL_UNSET__DEFAULT_SOURCE DEVPOOL_UNSET
#define DEVPOOL_CHECKED_DEFAULT DEVPOOL_CHECK(_DEFAULT_SOURCE, \
    "_DEFAULT_SOURCE is defined after devpool/cuda_redirect.h, too late to take effect. Compile with -D_DEFAULT_SOURCE= (followed by its value, if any), or include the header after the #define.")
#endif

/* clang-format on */

#define DEVPOOL_CHECKED                                                                            \
    DEVPOOL_CHECKED_STREAM DEVPOOL_CHECKED_GNU DEVPOOL_CHECKED_XOPEN DEVPOOL_CHECKED_POSIX         \
        DEVPOOL_CHECKED_DEFAULT

#endif
