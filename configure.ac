AC_PREREQ([2.69])
AC_INIT([devpool], [0.1.0])
AC_CONFIG_SRCDIR([include/devpool/devpool.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AC_CONFIG_HEADERS([config.h])

AM_INIT_AUTOMAKE([1.15 foreign subdir-objects dist-xz no-dist-gzip tar-ustar -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AC_SYS_LARGEFILE
AM_PROG_AR
LT_INIT([pic-only])
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AC_SEARCH_LIBS([dlopen], [dl], [], [AC_MSG_ERROR([dlopen was not found])])

dnl AC_PROG_CXX names a compiler even when there is none. Only tests and benchmarks need one.
AC_LANG_PUSH([C++])
AC_MSG_CHECKING([whether $CXX links programs])
AC_LINK_IFELSE([AC_LANG_PROGRAM([#include <vector>])], [have_cxx=yes], [have_cxx=no])
AC_MSG_RESULT([$have_cxx])
AC_LANG_POP([C++])
AM_CONDITIONAL([HAVE_CXX], [test "$have_cxx" = yes])

AC_ARG_ENABLE([werror],
    [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
AS_IF([test "$enable_werror" = yes], [WERROR_CFLAGS=-Werror])
AC_SUBST([WERROR_CFLAGS])

AC_ARG_ENABLE([sanitizer],
    [AS_HELP_STRING([--enable-sanitizer=LIST],
        [build with -fsanitize=LIST, such as address,undefined or thread])],
    [], [enable_sanitizer=no])
AS_IF([test "$enable_sanitizer" = yes], [enable_sanitizer=address,undefined])
AS_IF([test "$enable_sanitizer" != no],
    [SANITIZER_FLAGS="-fsanitize=$enable_sanitizer -fno-sanitize-recover=all -fno-omit-frame-pointer"])
AC_SUBST([SANITIZER_FLAGS])
AM_CONDITIONAL([SANITIZED], [test "$enable_sanitizer" != no])

DP_CUDA
DP_HIP
DP_JEMALLOC

dnl The command's libraries. libdevpool needs none of them.
PKG_CHECK_MODULES([TOOL], [jansson >= 2.11 zlib liblzma libdw])
AC_CHECK_HEADER([csv.h], [], [AC_MSG_ERROR([libcsv was not found (Debian: libcsv-dev)])])
AC_CHECK_LIB([csv], [csv_parse], [TOOL_LIBS="$TOOL_LIBS -lcsv"],
    [AC_MSG_ERROR([libcsv was not found (Debian: libcsv-dev)])])

PKG_CHECK_MODULES([CHECK], [check >= 0.15], [have_check=yes], [have_check=no])
AM_CONDITIONAL([HAVE_CHECK], [test "$have_check" = yes])
AC_ARG_VAR([PYTEST], [the pytest command, which tests the devpool command])
AC_PATH_PROGS([PYTEST], [pytest pytest-3])
AM_CONDITIONAL([HAVE_PYTEST], [test -n "$PYTEST"])

AC_CONFIG_FILES([Makefile devpool.pc])
AC_OUTPUT

AC_MSG_NOTICE([

devpool $PACKAGE_VERSION
  prefix:         $prefix
  CUDA:           $cuda_summary
  HIP:            $hip_summary
  nvcc:           ${NVCC:-no}
  jemalloc:       $jemalloc_summary
  sanitizer:      $enable_sanitizer
  library tests:  $have_check (Check)
  command tests:  ${PYTEST:-no (pytest)}
])
