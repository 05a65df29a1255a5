backing_tests = tests/backing/test_pages
check_PROGRAMS += $(backing_tests)
TESTS += $(backing_tests)
gpu_test_programs += $(backing_tests)

tests_backing_test_pages_CPPFLAGS = $(test_cppflags)
tests_backing_test_pages_LDADD = $(test_ldadd)
