lib_LTLIBRARIES += libdevpool.la
noinst_LTLIBRARIES += lib/libinternal.la
EXTRA_DIST += lib/devpool.map

pkginclude_HEADERS += \
	include/devpool/context.h \
	include/devpool/debug.h \
	include/devpool/devpool.h \
	include/devpool/limit.h \
	include/devpool/pool.h \
	include/devpool/sleep.h \
	include/devpool/status.h

# The library is never unloaded: fork handlers and graph destructors point into it.
libdevpool_la_SOURCES =
libdevpool_la_LIBADD = lib/libinternal.la
libdevpool_la_LDFLAGS = $(AM_LDFLAGS) -version-info 0:0:0 -Wl,-z,nodelete \
	-Wl,--version-script=$(top_srcdir)/lib/devpool.map
EXTRA_libdevpool_la_DEPENDENCIES = lib/devpool.map

lib_libinternal_la_SOURCES =

include lib/core/Makefile.inc
include lib/ctx/Makefile.inc
include lib/limit/Makefile.inc
include lib/observe/Makefile.inc
include lib/backing/Makefile.inc
include lib/pool/Makefile.inc
include lib/malloc/Makefile.inc
include lib/share/Makefile.inc
include lib/buffer/Makefile.inc
include lib/plan/Makefile.inc
include lib/plan/runner/Makefile.inc
include lib/swap/Makefile.inc
include lib/preload/Makefile.inc
