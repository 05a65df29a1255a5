# DP_HIP
# ------
# The library opens HIP's runtime at run time, so the headers are all that it needs.
#
# Defines HAVE_HIP; substitutes HIP_CPPFLAGS and HIP_MAJOR; sets the conditional HAVE_HIP, and
# $hip_summary.
AC_DEFUN([DP_HIP], [
AC_ARG_WITH([hip],
    [AS_HELP_STRING([--with-hip@<:@=DIR@:>@],
        [support AMD cards through HIP, 5.2 or newer @<:@default: if found@:>@])],
    [], [with_hip=check])

have_hip=no
AS_IF([test "$with_hip" != no], [
    AS_CASE([$with_hip], [yes|check], [dp_roots="$ROCM_PATH /opt/rocm /usr"], [dp_roots=$with_hip])
    AC_MSG_CHECKING([for the headers of HIP 5.2 or newer])
    dp_saved_CPPFLAGS=$CPPFLAGS
    for hip_dir in $dp_roots; do
        test -f "$hip_dir/include/hip/hip_runtime_api.h" || continue
        HIP_CPPFLAGS=
        test "$hip_dir" = /usr || HIP_CPPFLAGS="-isystem $hip_dir/include"
        CPPFLAGS="$dp_saved_CPPFLAGS $HIP_CPPFLAGS"
        AC_COMPILE_IFELSE([AC_LANG_PROGRAM([[
#define __HIP_PLATFORM_AMD__ 1
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#if HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR < 502
#error too old
#endif
]])], [
            AC_COMPUTE_INT([HIP_MAJOR], [HIP_VERSION_MAJOR], [#include <hip/hip_version.h>])
            have_hip=yes
            break
        ])
    done
    CPPFLAGS=$dp_saved_CPPFLAGS
    AC_MSG_RESULT([$have_hip])
    AS_IF([test "$have_hip" = no && test "$with_hip" != check],
        [AC_MSG_ERROR([--with-hip was given, but there is no include/hip/hip_runtime_api.h of HIP 5.2 or newer under: $dp_roots (Debian: libamdhip64-dev)])])
])

AS_IF([test "$have_hip" = yes], [
    AC_DEFINE([HAVE_HIP], [1], [Define to 1 if the headers of HIP 5.2 or newer are there.])
    hip_summary="yes ($hip_dir); it has not run on AMD hardware"
], [
    HIP_CPPFLAGS=
    hip_summary=no
])
AC_SUBST([HIP_CPPFLAGS])
AC_SUBST([HIP_MAJOR])
AM_CONDITIONAL([HAVE_HIP], [test "$have_hip" = yes])
])
