core_tests = tests/core/test_core
check_PROGRAMS += $(core_tests)
TESTS += $(core_tests)

tests_core_test_core_CPPFLAGS = $(test_cppflags)
tests_core_test_core_LDADD = $(test_ldadd)
