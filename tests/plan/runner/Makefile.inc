if HAVE_CHECK
check_LTLIBRARIES += tests/plan/runner/libfixture.la
tests_plan_runner_libfixture_la_SOURCES = tests/plan/runner/fixture.c tests/plan/runner/fixture.h
tests_plan_runner_libfixture_la_CPPFLAGS = $(test_cppflags)
runner_test_ldadd = tests/plan/runner/libfixture.la $(buffer_test_ldadd)

runner_gpu_tests = tests/plan/runner/checks tests/plan/runner/property tests/plan/runner/runs
runner_tests = $(runner_gpu_tests) tests/plan/runner/faults tests/plan/runner/setups
check_PROGRAMS += $(runner_tests)
TESTS += $(runner_tests)
gpu_test_programs += $(runner_gpu_tests)

tests_plan_runner_checks_CPPFLAGS = $(test_cppflags)
tests_plan_runner_checks_LDADD = $(runner_test_ldadd)
tests_plan_runner_faults_CPPFLAGS = $(test_cppflags)
tests_plan_runner_faults_LDADD = $(runner_test_ldadd)
tests_plan_runner_property_CPPFLAGS = $(test_cppflags)
tests_plan_runner_property_LDADD = $(runner_test_ldadd)
tests_plan_runner_runs_CPPFLAGS = $(test_cppflags)
tests_plan_runner_runs_LDADD = $(runner_test_ldadd)
tests_plan_runner_setups_CPPFLAGS = $(test_cppflags)
tests_plan_runner_setups_LDADD = $(runner_test_ldadd)
tests_plan_runner_faults_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=malloc,--wrap=calloc,--wrap=reallocarray
endif

EXTRA_DIST += tests/plan/runner/network.sh tests/plan/runner/test_outputs.py
TESTS += tests/plan/runner/network.sh

if HAVE_PYTEST
TESTS += tests/plan/runner/test_outputs.py
check_PROGRAMS += tests/plan/runner/probe
tests_plan_runner_probe_LDADD = libdevpool.la
check_LTLIBRARIES += tests/plan/runner/profiler.la
tests_plan_runner_profiler_la_SOURCES = tests/plan/runner/profiler.c
tests_plan_runner_profiler_la_LDFLAGS = -module -avoid-version -shared -rpath $(libdir)
endif
