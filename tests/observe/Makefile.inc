observe_tests = tests/observe/test_observe
check_PROGRAMS += $(observe_tests)
TESTS += $(observe_tests)

tests_observe_test_observe_CPPFLAGS = $(test_cppflags)
tests_observe_test_observe_LDADD = $(test_ldadd)
