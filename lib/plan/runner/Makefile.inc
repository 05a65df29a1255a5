pkginclude_HEADERS += include/devpool/runner.h

lib_libinternal_la_SOURCES += \
	lib/plan/runner/debug.c \
	lib/plan/runner/dump.c \
	lib/plan/runner/graph.c \
	lib/plan/runner/graph.h \
	lib/plan/runner/infer.c \
	lib/plan/runner/layout.c \
	lib/plan/runner/memory.c \
	lib/plan/runner/nvtx.c \
	lib/plan/runner/order.c \
	lib/plan/runner/run.c \
	lib/plan/runner/runner.c \
	lib/plan/runner/runner.h \
	lib/plan/runner/setup.c \
	lib/plan/runner/setup.h \
	lib/plan/runner/shape.c \
	lib/plan/runner/timers.c

EXTRA_DIST += examples/network.cu
if HAVE_NVCC
if !SANITIZED
CLEANFILES += examples/network
check_SCRIPTS += examples/network
examples/network: examples/network.cu libdevpool.la $(pkginclude_HEADERS)
	@$(MKDIR_P) examples
	$(AM_V_GEN)$(NVCC) -O2 -std=c++17 -I$(top_srcdir)/include -o $@ $(top_srcdir)/$@.cu \
	    -L$(CUDA_LIBDIR) -L.libs -ldevpool -Xlinker -rpath,$(abs_top_builddir)/.libs
endif
endif
