lib_LTLIBRARIES += libdevpool.la
noinst_LTLIBRARIES += lib/libinternal.la lib/libworkload.la
EXTRA_DIST += lib/devpool.map

pkginclude_HEADERS += \
	include/devpool/context.h \
	include/devpool/debug.h \
	include/devpool/devpool.h \
	include/devpool/limit.h \
	include/devpool/pool.h \
	include/devpool/status.h

# The library is never unloaded: fork handlers and graph destructors point into it.
libdevpool_la_SOURCES =
libdevpool_la_LIBADD = lib/libinternal.la
libdevpool_la_LDFLAGS = $(AM_LDFLAGS) -version-info 0:0:0 -Wl,-z,nodelete \
	-Wl,--version-script=$(top_srcdir)/lib/devpool.map
EXTRA_libdevpool_la_DEPENDENCIES = lib/devpool.map

lib_libinternal_la_SOURCES = \
	lib/core/error.c \
	lib/core/error.h \
	lib/core/foreign.c \
	lib/core/foreign.h \
	lib/core/lock.c \
	lib/core/lock.h \
	lib/core/meeting.c \
	lib/core/meeting.h \
	lib/core/options.c \
	lib/core/options.h \
	lib/core/outer.c \
	lib/core/outer.h \
	lib/core/size.c \
	lib/core/size.h \
	lib/core/text.c \
	lib/core/text.h \
	lib/ctx/capture.c \
	lib/ctx/capture.h \
	lib/ctx/card.c \
	lib/ctx/cpu.c \
	lib/ctx/device.c \
	lib/ctx/device.h \
	lib/ctx/extras.c \
	lib/ctx/host_memory.c \
	lib/ctx/pinned.c \
	lib/ctx/prefault.c \
	lib/ctx/runtime.h \
	lib/ctx/sim/contents.c \
	lib/ctx/sim/control.h \
	lib/ctx/sim/graph.c \
	lib/ctx/sim/memory.c \
	lib/ctx/sim/queue.c \
	lib/ctx/sim/runtime.c \
	lib/ctx/sim/sim.h \
	lib/ctx/sim/stream.c

# What only the command, the tests and the benchmarks need.
lib_libworkload_la_SOURCES = lib/ctx/workload.h lib/ctx/sim/workload.c

if HAVE_CUDA
lib_libinternal_la_SOURCES += lib/ctx/cuda.c lib/ctx/cuda_driver.c lib/ctx/cuda_driver.h
lib_libworkload_la_SOURCES += lib/ctx/cuda_workload.c
else
lib_libinternal_la_SOURCES += lib/ctx/cuda_absent.c
lib_libworkload_la_SOURCES += lib/ctx/cuda_absent_workload.c
endif

include lib/limit/Makefile.inc
include lib/observe/Makefile.inc
include lib/backing/Makefile.inc
include lib/pool/Makefile.inc
include lib/malloc/Makefile.inc
include lib/share/Makefile.inc
include lib/buffer/Makefile.inc
include lib/plan/planner.inc
include lib/plan/runner.inc
include lib/preload/Makefile.inc
