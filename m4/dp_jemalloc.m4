# DP_JEMALLOC
# -----------
# A library linked to an ordinary jemalloc cannot be loaded by dlopen, so libdevpool links only a
# prefixed one. Without that it uses a jemalloc that is already in the process, and the command
# brings the system's.
#
# Substitutes JEMALLOC_LOCAL_CPPFLAGS and JEMALLOC_LOCAL_LIBS for the
# library, and JEMALLOC_LIBS for programs; sets $jemalloc_summary.
AC_DEFUN([DP_JEMALLOC], [
AC_ARG_WITH([jemalloc-local],
    [AS_HELP_STRING([--with-jemalloc-local@<:@=DIR@:>@],
        [use a prefixed jemalloc, conda-forge's jemalloc-local @<:@default: if found@:>@])],
    [], [with_jemalloc_local=check])

# Sanitizers see only the memory that comes from their own malloc.
AS_IF([test "$with_jemalloc_local" = check && test "$enable_sanitizer" != no],
    [with_jemalloc_local=no])

have_jemalloc_local=no
AS_IF([test "$with_jemalloc_local" != no], [
    AS_CASE([$with_jemalloc_local],
        [yes|check], [dp_roots="system $CONDA_PREFIX"],
        [dp_roots=$with_jemalloc_local])

    AC_MSG_CHECKING([for a prefixed jemalloc])
    dp_saved_CPPFLAGS=$CPPFLAGS
    dp_saved_LIBS=$LIBS
    for dp_root in $dp_roots; do
        JEMALLOC_LOCAL_CPPFLAGS=
        # The library's references are weak, and those alone do not keep a dependency.
        JEMALLOC_LOCAL_LIBS="-Wl,--push-state,--no-as-needed,-ljemalloclocal,--pop-state"
        AS_IF([test "$dp_root" != system], [
            # Last in the search order: a conda prefix has its own zlib and jansson too.
            JEMALLOC_LOCAL_CPPFLAGS="-idirafter $dp_root/include"
            JEMALLOC_LOCAL_LIBS="-Wl,-rpath,$dp_root/lib,--push-state,--no-as-needed,$dp_root/lib/libjemalloclocal.so,--pop-state"
        ])
        CPPFLAGS="$dp_saved_CPPFLAGS $JEMALLOC_LOCAL_CPPFLAGS"
        LIBS="$JEMALLOC_LOCAL_LIBS $dp_saved_LIBS"
        AC_LINK_IFELSE(
            [AC_LANG_PROGRAM([#include <jemalloc/jemalloclocal.h>], [return !localmallocx(1, 0);])],
            [have_jemalloc_local=yes; break])
    done
    CPPFLAGS=$dp_saved_CPPFLAGS
    LIBS=$dp_saved_LIBS
    AC_MSG_RESULT([$have_jemalloc_local])
    AS_IF([test "$have_jemalloc_local" = no && test "$with_jemalloc_local" != check],
        [AC_MSG_ERROR([--with-jemalloc-local was given, but jemalloc/jemalloclocal.h and libjemalloclocal were not found in: $dp_roots])])
])

JEMALLOC_LIBS=
AS_IF([test "$have_jemalloc_local" = yes], [
    jemalloc_summary="prefixed ($dp_root)"
], [
    JEMALLOC_LOCAL_CPPFLAGS=
    JEMALLOC_LOCAL_LIBS=
    jemalloc_summary="only if the host program brings it"
    AS_IF([test "$enable_sanitizer" = no], [
        AC_CHECK_LIB([jemalloc], [mallocx], [
            # One argument, or libtool would part the library from its flags.
            JEMALLOC_LIBS="-Wl,--push-state,--no-as-needed,-ljemalloc,--pop-state"
            jemalloc_summary="$jemalloc_summary, as the devpool command does"
        ])
    ])
])

AC_SUBST([JEMALLOC_LOCAL_CPPFLAGS])
AC_SUBST([JEMALLOC_LOCAL_LIBS])
AC_SUBST([JEMALLOC_LIBS])
])
