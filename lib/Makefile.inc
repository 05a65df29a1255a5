lib_LTLIBRARIES += libdevpool.la
noinst_LTLIBRARIES += lib/libinternal.la lib/libworkload.la
EXTRA_DIST += lib/devpool.map

pkginclude_HEADERS += \
	include/devpool/context.h \
	include/devpool/cuda_redirect.h \
	include/devpool/devpool.h \
	include/devpool/limit.h \
	include/devpool/malloc.h \
	include/devpool/pool.h \
	include/devpool/share.h \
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
	lib/core/lock.c \
	lib/core/lock.h \
	lib/core/options.c \
	lib/core/options.h \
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
	lib/ctx/sim/stream.c \
	lib/limit/counter.c \
	lib/limit/counter.h \
	lib/limit/limit.c \
	lib/limit/reclaim.c \
	lib/limit/reclaim.h \
	lib/pool/alloc.c \
	lib/pool/bind.c \
	lib/pool/buckets.h \
	lib/pool/fence.c \
	lib/pool/free.c \
	lib/pool/grow.c \
	lib/pool/hot.h \
	lib/pool/index.c \
	lib/pool/lane.c \
	lib/pool/malloc.c \
	lib/pool/pack.c \
	lib/pool/pages.c \
	lib/pool/place.c \
	lib/pool/policy.c \
	lib/pool/pool.c \
	lib/pool/pool.h \
	lib/pool/pressure.c \
	lib/pool/range.h \
	lib/pool/ranges.c \
	lib/pool/segments.c \
	lib/pool/share.h \
	lib/pool/share_export.c \
	lib/pool/share_import.c \
	lib/pool/share_socket.c \
	lib/pool/stash.c \
	lib/pool/stash.h \
	lib/pool/stashes.c \
	lib/pool/stats.c \
	lib/pool/transfer.c \
	lib/pool/trim.c \
	lib/pool/uses.c

# What only the command, the tests and the benchmarks need.
lib_libworkload_la_SOURCES = lib/ctx/workload.h lib/ctx/sim/workload.c lib/pool/check.c

if HAVE_CUDA
lib_libinternal_la_SOURCES += lib/ctx/cuda.c lib/ctx/cuda_driver.c lib/ctx/cuda_driver.h
lib_libworkload_la_SOURCES += lib/ctx/cuda_workload.c
else
lib_libinternal_la_SOURCES += lib/ctx/cuda_absent.c
lib_libworkload_la_SOURCES += lib/ctx/cuda_absent_workload.c
endif

include lib/observe/Makefile.inc
include lib/buffer/Makefile.inc
include lib/plan/planner.inc
include lib/plan/runner.inc
include lib/preload/Makefile.inc
