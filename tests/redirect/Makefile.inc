EXTRA_DIST += tests/redirect/redirect.cu tests/redirect/test_compiling.py \
	tests/redirect/test_shim.py

if HAVE_CHECK
check_PROGRAMS += tests/redirect/forks tests/redirect/imports
TESTS += tests/redirect/forks tests/redirect/imports
gpu_test_programs += tests/redirect/forks
tests_redirect_forks_CPPFLAGS = $(test_cppflags)
tests_redirect_forks_LDADD = $(test_ldadd)
tests_redirect_imports_CPPFLAGS = $(test_cppflags)
tests_redirect_imports_LDADD = $(test_ldadd)

if HAVE_CUDART
check_PROGRAMS += tests/redirect/calls
TESTS += tests/redirect/calls
tests_redirect_calls_SOURCES = tests/redirect/calls.c tests/redirect/cudart_stand_in.c \
	tests/redirect/cudart_stand_in.h
tests_redirect_calls_CPPFLAGS = $(test_cppflags)
tests_redirect_calls_LDADD = $(test_ldadd)
endif
endif

if !SANITIZED
if HAVE_PYTEST
if HAVE_CUDART
TESTS += tests/redirect/test_compiling.py
endif
if HAVE_SHIM
TESTS += tests/redirect/test_shim.py
endif
endif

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
