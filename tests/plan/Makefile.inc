if HAVE_CHECK
check_PROGRAMS += tests/plan/test_planner
TESTS += tests/plan/test_planner
tests_plan_test_planner_CPPFLAGS = $(test_cppflags)
tests_plan_test_planner_LDADD = $(test_ldadd)
tests_plan_test_planner_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=calloc -Wl,--wrap=reallocarray
endif

if HAVE_PYTEST
TESTS += tests/plan/test_plan_command.py
endif
EXTRA_DIST += tests/plan/test_plan_command.py
