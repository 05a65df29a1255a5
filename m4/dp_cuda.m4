# DP_CUDA
# -------
# The library opens the driver at run time, so cuda.h is all that it needs. cudart and nvcc serve
# only examples and benchmarks.
#
# Defines HAVE_CUDA; substitutes CUDA_CPPFLAGS, CUDA_LIBDIR and NVCC; sets the conditionals
# HAVE_CUDA, HAVE_CUDART and HAVE_NVCC, and $cuda_summary.
AC_DEFUN([DP_CUDA], [
AC_ARG_WITH([cuda],
    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@],
        [use the CUDA toolkit, 12.0 or newer @<:@default: if found@:>@])],
    [], [with_cuda=check])
AC_ARG_VAR([NVCC], [the CUDA compiler, for examples])

have_cuda=no
cuda_summary="no (--without-cuda); the cpu, pinned and sim devices work"
AS_IF([test "$with_cuda" != no], [
    AS_CASE([$with_cuda],
        [yes|check], [
            dp_nvcc=`command -v "${NVCC:-nvcc}"` && dp_nvcc=`readlink -f "$dp_nvcc"`
            dp_roots="$CUDA_HOME $CUDA_PATH ${dp_nvcc%/bin/*} /usr/local/cuda /opt/cuda /usr"],
        [dp_roots=$with_cuda])

    AC_MSG_CHECKING([for cuda.h of CUDA 12.0 or newer])
    dp_saved_CPPFLAGS=$CPPFLAGS
    for dp_root in $dp_roots; do
        # conda keeps the toolkit under targets/.
        for cuda_dir in "$dp_root" "$dp_root"/targets/*-linux; do
            test -f "$cuda_dir/include/cuda.h" || continue
            # Naming /usr/include would break the order of #include_next.
            CUDA_CPPFLAGS=
            test "$cuda_dir" = /usr || CUDA_CPPFLAGS="-isystem $cuda_dir/include"
            CPPFLAGS="$dp_saved_CPPFLAGS $CUDA_CPPFLAGS"
            AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[
#include <cuda.h>
#if CUDA_VERSION < 12000
#error too old
#endif
]])], [have_cuda=yes; break 2])
        done
    done
    CPPFLAGS=$dp_saved_CPPFLAGS

    AS_IF([test "$have_cuda" = yes], [AC_MSG_RESULT([$cuda_dir/include])], [
        AC_MSG_RESULT([no])
        AS_IF([test "$with_cuda" != check],
            [AC_MSG_ERROR([--with-cuda was given, but there is no include/cuda.h of CUDA 12.0 or newer under: $dp_roots])])
        cuda_summary="no (no toolkit of 12.0 or newer found); the cpu, pinned and sim devices work"
    ])
])

CUDA_LIBDIR=
AS_IF([test "$have_cuda" = yes], [
    AC_DEFINE([HAVE_CUDA], [1], [Define to 1 if cuda.h of CUDA 12.0 or newer is there.])
    cuda_summary="yes ($cuda_dir)"
    for dp_dir in lib64 lib "lib/`$CC -print-multiarch 2>/dev/null`"; do
        AS_IF([test -f "$cuda_dir/$dp_dir/libcudart.so"], [CUDA_LIBDIR=$cuda_dir/$dp_dir; break])
    done
    AC_PATH_PROG([NVCC], [nvcc], [], [$dp_root/bin])
], [
    CUDA_CPPFLAGS=
    NVCC=
])

dnl The shim's dlsym is written in assembly.
have_shim=no
AS_CASE([$have_cuda-$host_cpu], [yes-x86_64|yes-aarch64], [
    have_shim=yes
    AC_DEFINE([HAVE_SHIM], [1], [Define to 1 if the shim behind devpool run is built.])
])
AM_CONDITIONAL([HAVE_SHIM], [test "$have_shim" = yes])

AC_SUBST([CUDA_CPPFLAGS])
AC_SUBST([CUDA_LIBDIR])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
AM_CONDITIONAL([HAVE_CUDART], [test -n "$CUDA_LIBDIR"])
AM_CONDITIONAL([HAVE_NVCC], [test -n "$NVCC"])
])
