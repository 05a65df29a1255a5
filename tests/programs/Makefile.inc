# Whole programs, under devpool and under their own allocator.
if HAVE_CHECK
if HAVE_PYTEST
check_PROGRAMS += tests/programs/on_sim
tests_programs_on_sim_SOURCES = tests/programs/on_sim.c tests/programs/rules.c \
	tests/programs/rules.h
tests_programs_on_sim_CPPFLAGS = $(test_cppflags)
tests_programs_on_sim_LDADD = $(test_ldadd)
TESTS += tests/programs/test_generated.py
endif
endif

if HAVE_PYTEST
if !SANITIZED
TESTS += tests/programs/test_frameworks.py tests/programs/test_swapping.py
if HAVE_NVCC
check_SCRIPTS += tests/programs/swap_jobs/with_runtime
CLEANFILES += tests/programs/swap_jobs/with_runtime
tests/programs/swap_jobs/with_runtime: tests/programs/swap_jobs/with_runtime.cu
	$(AM_V_GEN)$(MKDIR_P) tests/programs/swap_jobs && $(NVCC) -O2 -L$(CUDA_LIBDIR) -o $@ \
	    $(top_srcdir)/tests/programs/swap_jobs/with_runtime.cu
endif
endif
endif

EXTRA_DIST += \
	tests/programs/frameworks.py \
	tests/programs/generator.py \
	tests/programs/launch.py \
	tests/programs/on_torch.py \
	tests/programs/swap_jobs/rounds.py \
	tests/programs/swap_jobs/with_cupy.py \
	tests/programs/swap_jobs/with_jax.py \
	tests/programs/swap_jobs/with_runtime.cu \
	tests/programs/swap_jobs/with_torch.py \
	tests/programs/swap_jobs/with_triton.py \
	tests/programs/test_frameworks.py \
	tests/programs/test_generated.py \
	tests/programs/test_swapping.py
