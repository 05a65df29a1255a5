preload_tests = \
	tests/preload/test_command.py \
	tests/preload/test_hooks.py \
	tests/preload/test_lookup.py \
	tests/preload/test_programs.py \
	tests/preload/test_swap.py
if HAVE_PYTEST
TESTS += $(preload_tests)
endif
EXTRA_DIST += $(preload_tests) tests/preload/conftest.py tests/preload/shimmed.py \
	tests/preload/lookups.py tests/preload/runtime.cu tests/preload/jobs/with_cupy.py \
	tests/preload/jobs/with_jax.py tests/preload/jobs/with_torch.py \
	bench/shim.py bench/shim_loop.cu

if HAVE_SHIM
# Without -rpath, libtool would make only convenience libraries.
stand_in_ldflags = -shared -rpath $(abs_top_builddir)/tests/preload -Wl,-Bsymbolic
check_LTLIBRARIES += tests/preload/libcuda.la tests/preload/libnvidia-ml.la
tests_preload_libcuda_la_SOURCES = tests/preload/stand_in/contents.c \
	tests/preload/stand_in/contexts.c tests/preload/stand_in/events.c \
	tests/preload/stand_in/lookup.c tests/preload/stand_in/memory.c \
	tests/preload/stand_in/stand_in.h
tests_preload_libcuda_la_LDFLAGS = $(stand_in_ldflags) -version-number 1
tests_preload_libnvidia_ml_la_SOURCES = tests/preload/stand_in/nvml.c
tests_preload_libnvidia_ml_la_LDFLAGS = $(stand_in_ldflags) -version-number 1

check_LTLIBRARIES += tests/preload/libfirst.la tests/preload/libsecond.la
tests_preload_libfirst_la_SOURCES = tests/preload/next.c
tests_preload_libfirst_la_CPPFLAGS = $(AM_CPPFLAGS) -DPOSITION=1
tests_preload_libfirst_la_LDFLAGS = $(stand_in_ldflags)
tests_preload_libsecond_la_SOURCES = tests/preload/next.c
tests_preload_libsecond_la_LDFLAGS = $(stand_in_ldflags)

# Named past libtool, so that the program has no path to the stand-in and can run on a real driver.
with_stand_in = -Wl,--no-as-needed,tests/preload/.libs/libcuda.so
check_PROGRAMS += tests/preload/cases
tests_preload_cases_SOURCES = tests/preload/cases.c tests/preload/cases.h \
	tests/preload/cases_counted.c tests/preload/cases_pooled.c tests/preload/cases_process.c
tests_preload_cases_LDFLAGS = $(with_stand_in)
EXTRA_tests_preload_cases_DEPENDENCIES = tests/preload/libcuda.la

# One program, bound to the driver lazily and at once; and a library that it loads later.
member_sources = tests/preload/member.c tests/preload/launch.c tests/preload/launch.h
check_PROGRAMS += tests/preload/member tests/preload/member-now
tests_preload_member_SOURCES = $(member_sources)
tests_preload_member_LDFLAGS = $(with_stand_in) -Wl,-z,lazy
EXTRA_tests_preload_member_DEPENDENCIES = tests/preload/libcuda.la
tests_preload_member_now_SOURCES = $(member_sources)
tests_preload_member_now_CFLAGS = $(AM_CFLAGS) -fno-plt
tests_preload_member_now_LDFLAGS = $(with_stand_in) -Wl,-z,now,-z,relro
EXTRA_tests_preload_member_now_DEPENDENCIES = tests/preload/libcuda.la
check_LTLIBRARIES += tests/preload/liblaunch.la
tests_preload_liblaunch_la_SOURCES = tests/preload/launch.c tests/preload/launch.h
tests_preload_liblaunch_la_CPPFLAGS = $(AM_CPPFLAGS)
tests_preload_liblaunch_la_LDFLAGS = $(stand_in_ldflags) $(with_stand_in) -Wl,-z,now,-z,relro
EXTRA_tests_preload_liblaunch_la_DEPENDENCIES = tests/preload/libcuda.la

if HAVE_NVCC
if !SANITIZED
preload_programs = tests/preload/runtime-static tests/preload/runtime-shared bench/shim_loop
check_SCRIPTS += $(preload_programs)
CLEANFILES += $(preload_programs)
tests/preload/runtime-static: tests/preload/runtime.cu
	$(AM_V_GEN)$(MKDIR_P) tests/preload && $(NVCC) -L$(CUDA_LIBDIR) -o $@ \
	    $(top_srcdir)/tests/preload/runtime.cu
tests/preload/runtime-shared: tests/preload/runtime.cu
	$(AM_V_GEN)$(MKDIR_P) tests/preload && $(NVCC) -L$(CUDA_LIBDIR) -o $@ --cudart shared \
	    --default-stream per-thread -Xlinker -rpath,$(CUDA_LIBDIR) \
	    $(top_srcdir)/tests/preload/runtime.cu
bench/shim_loop: bench/shim_loop.cu
	$(AM_V_GEN)$(MKDIR_P) bench && $(NVCC) -O2 -L$(CUDA_LIBDIR) -o $@ \
	    $(top_srcdir)/bench/shim_loop.cu
endif
endif
endif
