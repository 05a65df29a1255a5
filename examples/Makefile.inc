noinst_PROGRAMS += examples/custom_context examples/quickstart
examples_custom_context_LDADD = libdevpool.la
examples_quickstart_LDADD = libdevpool.la

EXTRA_DIST += examples/network.cu examples/out_of_core.cu
# Builds a .cu file against the library in the build tree.
nvcc_with_devpool = $(MKDIR_P) bench examples && $(NVCC) -O2 -std=c++17 -I$(top_srcdir)/include -o $@ \
	$(top_srcdir)/$@.cu -L$(CUDA_LIBDIR) -L.libs -ldevpool -Xlinker -rpath,$(abs_top_builddir)/.libs
if HAVE_NVCC
if !SANITIZED
cuda_examples = examples/network examples/out_of_core
CLEANFILES += $(cuda_examples)
check_SCRIPTS += $(cuda_examples)
examples/network: examples/network.cu
examples/out_of_core: examples/out_of_core.cu
$(cuda_examples): libdevpool.la $(pkginclude_HEADERS)
	$(AM_V_GEN)$(nvcc_with_devpool)
endif
endif
