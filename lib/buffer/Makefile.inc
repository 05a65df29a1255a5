pkginclude_HEADERS += \
	include/devpool/buffer.h \
	include/devpool/dlpack.h \
	include/devpool/queue.h \
	include/devpool/workspace.h

lib_libinternal_la_SOURCES += \
	lib/buffer/access.c \
	lib/buffer/block.c \
	lib/buffer/block.h \
	lib/buffer/buffer.c \
	lib/buffer/copy.c \
	lib/buffer/dlpack.c \
	lib/buffer/dlpack_abi.h \
	lib/buffer/loan.c \
	lib/buffer/print.c \
	lib/buffer/reshape.c \
	lib/buffer/spill.c \
	lib/buffer/state.c \
	lib/buffer/state.h \
	lib/buffer/storage.h \
	lib/buffer/sync.c \
	lib/buffer/touch.c \
	lib/buffer/transfer.c \
	lib/buffer/type.c \
	lib/buffer/type.h \
	lib/buffer/workspace.c

EXTRA_DIST += bench/buffers.cu examples/out_of_core.cu
if HAVE_NVCC
if !SANITIZED
buffer_cuda_programs = bench/buffers examples/out_of_core
CLEANFILES += $(buffer_cuda_programs)
check_SCRIPTS += $(buffer_cuda_programs)
bench/buffers: bench/buffers.cu
examples/out_of_core: examples/out_of_core.cu
$(buffer_cuda_programs): libdevpool.la $(pkginclude_HEADERS)
	@$(MKDIR_P) bench examples
	$(AM_V_GEN)$(NVCC) -O2 -std=c++17 -I$(top_srcdir)/include -o $@ $(top_srcdir)/$@.cu \
	    -L$(CUDA_LIBDIR) -L.libs -ldevpool -Xlinker -rpath,$(abs_top_builddir)/.libs
endif
endif
