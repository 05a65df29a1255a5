if HAVE_CHECK
check_LTLIBRARIES += tests/runner/libfixture.la
tests_runner_libfixture_la_SOURCES = tests/runner/fixture.c tests/runner/fixture.h
tests_runner_libfixture_la_CPPFLAGS = $(test_cppflags)
runner_test_ldadd = tests/runner/libfixture.la $(buffer_test_ldadd)

runner_card_tests = tests/runner/checks tests/runner/property tests/runner/runs
runner_tests = $(runner_card_tests) tests/runner/faults tests/runner/setups
check_PROGRAMS += $(runner_tests)
TESTS += $(runner_tests)
gpu_test_programs += $(runner_card_tests)

tests_runner_checks_CPPFLAGS = $(test_cppflags)
tests_runner_checks_LDADD = $(runner_test_ldadd)
tests_runner_faults_CPPFLAGS = $(test_cppflags)
tests_runner_faults_LDADD = $(runner_test_ldadd)
tests_runner_property_CPPFLAGS = $(test_cppflags)
tests_runner_property_LDADD = $(runner_test_ldadd)
tests_runner_runs_CPPFLAGS = $(test_cppflags)
tests_runner_runs_LDADD = $(runner_test_ldadd)
tests_runner_setups_CPPFLAGS = $(test_cppflags)
tests_runner_setups_LDADD = $(runner_test_ldadd)
tests_runner_faults_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=malloc,--wrap=calloc,--wrap=reallocarray
endif

EXTRA_DIST += tests/runner/network.sh tests/runner/test_outputs.py
TESTS += tests/runner/network.sh

if HAVE_PYTEST
TESTS += tests/runner/test_outputs.py
check_PROGRAMS += tests/runner/probe
tests_runner_probe_LDADD = libdevpool.la
check_LTLIBRARIES += tests/runner/profiler.la
tests_runner_profiler_la_SOURCES = tests/runner/profiler.c
tests_runner_profiler_la_LDFLAGS = -module -avoid-version -shared -rpath $(libdir)
endif
