pkginclude_HEADERS += include/devpool/devpool.hpp
EXTRA_DIST += tests/cpp/rmm.cpp tests/cpp/rmm.sh tests/cpp/thrust.cu

if HAVE_CXX
check_PROGRAMS += tests/cpp/containers
TESTS += tests/cpp/containers
tests_cpp_containers_SOURCES = tests/cpp/containers.cpp tests/cpp/expect.hpp
tests_cpp_containers_CPPFLAGS = -I$(top_srcdir)/include -DDEVPOOL_NO_CCCL
tests_cpp_containers_LDADD = lib/libinternal.la

if !SANITIZED
if HAVE_CUDART
# CUDA 13 keeps CCCL in a folder of its own.
check_PROGRAMS += tests/cpp/cccl
TESTS += tests/cpp/cccl tests/cpp/rmm.sh
tests_cpp_cccl_SOURCES = tests/cpp/cccl.cpp
tests_cpp_cccl_CPPFLAGS = $(AM_CPPFLAGS) -isystem $(CUDA_LIBDIR)/../include/cccl
tests_cpp_cccl_LDADD = libdevpool.la -L$(CUDA_LIBDIR) -lcudart_static -lrt
AM_TESTS_ENVIRONMENT += CUDA_CPPFLAGS='$(CUDA_CPPFLAGS)' CUDA_LIBDIR='$(CUDA_LIBDIR)' CXX='$(CXX)'; \
	export CUDA_CPPFLAGS CUDA_LIBDIR CXX;
CLEANFILES += tests/cpp/rmm
endif

if HAVE_NVCC
check_SCRIPTS += tests/cpp/thrust
TESTS += tests/cpp/thrust
CLEANFILES += tests/cpp/thrust
tests/cpp/thrust: tests/cpp/thrust.cu tests/cpp/expect.hpp libdevpool.la $(pkginclude_HEADERS)
	@$(MKDIR_P) tests/cpp
	$(AM_V_GEN)$(NVCC) -std=c++17 -I$(top_srcdir)/include -o $@ \
	    $(top_srcdir)/tests/cpp/thrust.cu -L$(CUDA_LIBDIR) -L.libs -ldevpool \
	    -Xlinker -rpath,$(abs_top_builddir)/.libs
endif
endif
endif
