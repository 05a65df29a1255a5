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
TESTS += tests/programs/test_frameworks.py
endif
endif

EXTRA_DIST += \
	tests/programs/frameworks.py \
	tests/programs/generator.py \
	tests/programs/launch.py \
	tests/programs/on_torch.py \
	tests/programs/test_frameworks.py \
	tests/programs/test_generated.py
