if HAVE_CHECK
check_PROGRAMS += tests/plan/test_planner
TESTS += tests/plan/test_planner
tests_plan_test_planner_CPPFLAGS = $(test_cppflags)
tests_plan_test_planner_LDADD = $(test_ldadd)
tests_plan_test_planner_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc -Wl,--wrap=reallocarray
endif

# Built beside the other fuzz targets, where scripts/fuzz looks for it.
check_PROGRAMS += tests/hardening/fuzz/plan
tests_hardening_fuzz_plan_SOURCES = tests/plan/fuzz.c tools/report/of_plan.c
tests_hardening_fuzz_plan_CPPFLAGS = $(tool_cppflags) -I$(top_srcdir)/tests
tests_hardening_fuzz_plan_LDFLAGS = $(fuzz_ldflags)
tests_hardening_fuzz_plan_LDADD = $(fuzz_ldadd)

if HAVE_PYTEST
TESTS += tests/plan/test_plan_command.py
endif
EXTRA_DIST += tests/plan/corpus tests/plan/test_plan_command.py
