EXTRA_DIST += tests/redirect/redirect.cu

if !SANITIZED
if HAVE_NVCC
check_SCRIPTS += tests/redirect/redirect
TESTS += tests/redirect/redirect
CLEANFILES += tests/redirect/redirect
tests/redirect/redirect: tests/redirect/redirect.cu libdevpool.la $(pkginclude_HEADERS)
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(NVCC) -I$(top_srcdir)/include -include devpool/cuda_redirect.h -o $@ \
	    $(top_srcdir)/tests/redirect/redirect.cu -L$(CUDA_LIBDIR) -L.libs -ldevpool \
	    -Xlinker -rpath,$(abs_top_builddir)/.libs
endif
endif
